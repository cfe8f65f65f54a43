"""The glTF container: a JSON document and binary buffers, which the document's accessors expose as typed arrays."""

import json
import os
import re
import struct
from collections import defaultdict
from dataclasses import dataclass, field
from functools import cached_property
from pathlib import Path
from typing import Any, Self

import numpy as np

from hhi_core.formats.glb.buffers import check_byte_count, read_buffers
from hhi_core.formats.text import CORRUPT_FILE_HINT, MAX_FILE_MEGABYTES
from hhi_core.geometry.mesh_files import MAX_GLB_JSON_MEGABYTES
from hhi_core.settings import require

ARRAY_BUFFER = 34962
ELEMENT_ARRAY_BUFFER = 34963
"""Values of `bufferView.target`, for vertex attributes and vertex indices respectively."""

_COMPONENT_DTYPES = {5120: "i1", 5121: "u1", 5122: "<i2", 5123: "<u2", 5125: "<u4", 5126: "<f4"}
_COMPONENT_COUNTS = {"SCALAR": 1, "VEC2": 2, "VEC3": 3, "VEC4": 4, "MAT4": 16}
_FILE_HEADER = struct.Struct("<4sII")
_CHUNK_HEADER = struct.Struct("<I4s")
_INVALID_VIEW_MESSAGE = f"a buffer view has a negative offset or length, or its elements overlap; {CORRUPT_FILE_HINT}"


def get_checked_item(entries: list[Any], index: int) -> Any:
    """Return `entries[index]`, raising `InputError` if `index` is negative or out of range."""
    require(0 <= index < len(entries), f"it refers to entry {index} of a list of {len(entries)}; {CORRUPT_FILE_HINT}")
    return entries[index]


def _check_json_size(byte_count: int) -> None:
    require(
        byte_count <= MAX_GLB_JSON_MEGABYTES * 2**20,
        f"its JSON document is over the limit of {MAX_GLB_JSON_MEGABYTES} MB; export only the people and objects",
    )


def _read_json_document(path: Path) -> dict[str, Any]:
    """Parse the .gltf file `path`. Data URIs do not count towards the JSON size limit."""
    require(
        path.stat().st_size <= MAX_FILE_MEGABYTES * 2**20,
        f"it is over the limit of {MAX_FILE_MEGABYTES} MB; export it as .glb",
    )
    json_bytes = path.read_bytes()
    data_uris = re.finditer(rb'"data:[^"]*', json_bytes)
    embedded_byte_count = sum(max(0, uri.end() - uri.start() - 64) for uri in data_uris)
    _check_json_size(len(json_bytes) - embedded_byte_count)
    document = json.loads(json_bytes)
    require(str(document["asset"]["version"]).startswith("2."), "not a glTF 2.0 file; export it again as glTF 2.0")
    return document


@dataclass
class GltfContainer:
    """A glTF document with its buffers, for reading or writing."""

    document: dict[str, Any] = field(default_factory=lambda: defaultdict(list))
    binary_chunk: bytearray = field(default_factory=bytearray)
    uri_buffers: dict[int, bytes] = field(default_factory=dict)
    """Buffer contents by buffer index. The buffer without a URI is `binary_chunk`."""
    _accessor_cache: dict[int, np.ndarray] = field(default_factory=dict)
    _bytes_read: int = 0

    @classmethod
    def from_file(cls, path: Path) -> Self:
        """Read `path`, a binary glTF file, or a JSON .gltf file and the buffers that it references."""
        file_size = path.stat().st_size
        check_byte_count(file_size)
        with path.open("rb") as file:
            magic, version, declared_size = _FILE_HEADER.unpack(file.read(_FILE_HEADER.size).ljust(_FILE_HEADER.size))
            if magic != b"glTF" and path.suffix.lower() == ".gltf":
                document = _read_json_document(path)
                return cls(document, uri_buffers=read_buffers(document, path.parent))
            require((magic, version) == (b"glTF", 2), "not a binary glTF 2.0 file; export it as .glb")
            require(declared_size <= file_size, f"truncated: it declares {declared_size:,} bytes; {CORRUPT_FILE_HINT}")
            json_size = min(declared_size, _CHUNK_HEADER.unpack(file.read(_CHUNK_HEADER.size))[0])
            _check_json_size(json_size)
            document = json.loads(file.read(json_size))
            binary_offset = file.seek(_CHUNK_HEADER.size, os.SEEK_CUR)
            binary_chunk = bytearray(max(0, file_size - binary_offset))
            file.readinto(binary_chunk)
        return cls(document, binary_chunk, read_buffers(document, path.parent))

    def write(self, path: Path) -> None:
        """Write the document and `binary_chunk` to `path` as binary glTF."""
        document = self.document | {"buffers": [{"byteLength": len(self.binary_chunk)}]}
        json_bytes = json.dumps(document, separators=(",", ":")).encode()
        json_bytes += b" " * (-len(json_bytes) % 4)
        file_header = _FILE_HEADER.pack(
            b"glTF", 2, _FILE_HEADER.size + 2 * _CHUNK_HEADER.size + len(json_bytes) + len(self.binary_chunk)
        )
        segments = (
            file_header,
            _CHUNK_HEADER.pack(len(json_bytes), b"JSON"),
            json_bytes,
            _CHUNK_HEADER.pack(len(self.binary_chunk), b"BIN\0"),
            self.binary_chunk,
        )
        with path.open("wb") as file:
            file.writelines(segments)

    @cached_property
    def _buffer_size(self) -> int:
        return len(self.binary_chunk) + sum(map(len, self.uri_buffers.values()))

    def get_entry(self, collection_name: str, index: int) -> dict[str, Any]:
        """Return entry `index` of the document's top-level list `collection_name`."""
        return get_checked_item(self.document[collection_name], index)

    def get_view_bytes(self, view_index: int) -> memoryview:
        """Return the bytes of the buffer view `view_index`, without copying them."""
        buffer_view = self.get_entry("bufferViews", view_index)
        buffer = (
            self.uri_buffers[buffer_view["buffer"]]
            if "uri" in self.get_entry("buffers", buffer_view["buffer"])
            else self.binary_chunk
        )
        byte_offset = buffer_view.get("byteOffset", 0)
        require(byte_offset >= 0 and buffer_view["byteLength"] >= 0, _INVALID_VIEW_MESSAGE)
        return memoryview(buffer)[byte_offset : byte_offset + buffer_view["byteLength"]]

    def _read_buffer_view(
        self, view_reference: dict[str, Any], component_type: int, element_count: int, component_count: int
    ) -> np.ndarray:
        view_bytes = self.get_view_bytes(view_reference["bufferView"])
        dtype = np.dtype(_COMPONENT_DTYPES[component_type])
        element_size = component_count * dtype.itemsize
        stride = self.get_entry("bufferViews", view_reference["bufferView"]).get("byteStride") or element_size
        require(stride >= element_size, _INVALID_VIEW_MESSAGE)
        require(
            stride * (element_count - 1) + element_size <= len(view_bytes),
            f"an accessor is longer than its buffer view; {CORRUPT_FILE_HINT}",
        )
        return np.ndarray(
            (element_count, component_count),
            dtype,
            view_bytes,
            view_reference.get("byteOffset", 0),
            (stride, dtype.itemsize),
        )

    def read_accessor(self, accessor_index: int, expected_width: int | None = None) -> np.ndarray:
        """Return an accessor as [elements, components], checking the component count against `expected_width`.

        The array is cached, so callers must not modify it.
        """
        if accessor_index not in self._accessor_cache:
            self._accessor_cache[accessor_index] = self._decode_accessor(self.get_entry("accessors", accessor_index))
        require(
            expected_width in (None, self._accessor_cache[accessor_index].shape[1]),
            f"accessor {accessor_index} does not have {expected_width} components per element; {CORRUPT_FILE_HINT}",
        )
        return self._accessor_cache[accessor_index]

    def _decode_accessor(self, accessor: dict[str, Any]) -> np.ndarray:
        component_type = accessor["componentType"]
        element_count = int(accessor["count"])
        component_count = _COMPONENT_COUNTS[accessor["type"]]
        # Accessors may overlap or have no buffer view, so their total size needs a limit in addition to each one's.
        self._bytes_read += abs(element_count) * component_count * np.dtype(_COMPONENT_DTYPES[component_type]).itemsize
        require(
            self._bytes_read <= 2 * self._buffer_size + 2**24,
            f"its accessors are longer than the file; {CORRUPT_FILE_HINT}",
        )
        if "bufferView" in accessor:
            elements = self._read_buffer_view(accessor, component_type, element_count, component_count)
        else:
            elements = np.zeros((element_count, component_count), _COMPONENT_DTYPES[component_type])
        if sparse_storage := accessor.get("sparse"):
            sparse_indices = self._read_buffer_view(
                sparse_storage["indices"], sparse_storage["indices"]["componentType"], sparse_storage["count"], 1
            )
            elements = elements.copy()
            elements[sparse_indices[:, 0]] = self._read_buffer_view(
                sparse_storage["values"], component_type, sparse_storage["count"], component_count
            )
        require(bool(np.isfinite(elements).all()), "it holds NaN or infinity; repair or cut those frames")
        return np.maximum(elements / np.iinfo(elements.dtype).max, -1) if accessor.get("normalized") else elements

    def add_entry(self, collection_name: str, **entry: Any) -> int:
        """Append `entry` to the document's top-level list `collection_name` and return its index."""
        self.document[collection_name].append(entry)
        return len(self.document[collection_name]) - 1

    def add_buffer_view(self, view_bytes: bytes | memoryview, **view_fields: Any) -> int:
        """Append `view_bytes` to `binary_chunk`, and return the index of a buffer view with `view_fields`."""
        location = {"buffer": 0, "byteOffset": len(self.binary_chunk), "byteLength": len(view_bytes)}
        self.binary_chunk += view_bytes
        self.binary_chunk += bytes(-len(view_bytes) % 4)
        return self.add_entry("bufferViews", **location, **view_fields)

    def add_accessor(
        self, source_array: np.ndarray, dtype: str = "<f4", target: int | None = None, include_bounds: bool = False
    ) -> int:
        """Append `source_array` to `binary_chunk` as `dtype`, one element per row, and return the accessor index."""
        elements = np.ascontiguousarray(source_array, dtype).reshape(len(source_array), -1)
        return self.add_entry(
            "accessors",
            bufferView=self.add_buffer_view(elements.tobytes(), **({"target": target} if target else {})),
            componentType=next(component_type for component_type, name in _COMPONENT_DTYPES.items() if name == dtype),
            type=next(
                name for name, component_count in _COMPONENT_COUNTS.items() if component_count == elements.shape[1]
            ),
            count=len(elements),
            **({"min": elements.min(axis=0).tolist(), "max": elements.max(axis=0).tolist()} if include_bounds else {}),
        )

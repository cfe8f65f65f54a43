"""Copy meshes and skins, with everything that they refer to, from a rig into another glTF document."""

from typing import Any

from hhi_core.characters.rig import Rig
from hhi_core.characters.tangents import compute_tangents
from hhi_core.formats.glb.container import ARRAY_BUFFER, GltfContainer
from hhi_core.formats.glb.reader import read_faces

_MIME_TYPES = {b"\x89PNG": "image/png", b"RIFF": "image/webp", b"\xabKTX": "image/ktx2"}
# These refer to lists of the source document that are not copied.
_DROPPED_EXTENSIONS = {
    *("KHR_materials_variants", "KHR_xmp_json_ld", "KHR_xmp"),
    *("KHR_draco_mesh_compression", "EXT_meshopt_compression", "KHR_meshopt_compression"),
}
_MTOON_EXTENSION = "VRMC_materials_mtoon"
_REFERENCE_FIELDS = {
    "accessors": {"bufferView": "bufferViews"},
    "materials": {"index": "textures"},
    "textures": {"source": "images", "sampler": "samplers"},
    "meshes": {"indices": "accessors", "material": "materials"},
    "skins": {"inverseBindMatrices": "accessors"},
}
"""For each top-level list, the fields of its entries, at any depth, that hold an index into another list."""


class GltfCopier:
    """Copies entries of `rig` into `target` on demand, each once, so that unused data is left behind."""

    def __init__(self, rig: Rig, target: GltfContainer) -> None:
        self._rig = rig
        self._target = target
        self._target_indices: dict[tuple[str, int], int] = {}
        self._add_extension_names({"KHR_mesh_quantization"}.intersection(rig.document.get("extensionsUsed", [])))

    def _add_extension_names(self, names: set[str]) -> None:
        required_names = names.intersection(self._rig.document.get("extensionsRequired", []))
        for list_name, listed_names in (("extensionsUsed", names), ("extensionsRequired", required_names)):
            if listed_names:
                self._target.document[list_name] = sorted({*self._target.document[list_name], *listed_names})

    def copy_fields(self, collection_name: str, json_value: Any) -> Any:
        """Return `json_value`, part of an entry of `collection_name`, after copying the entries that it refers to."""
        if isinstance(json_value, list):
            return [self.copy_fields(collection_name, element) for element in json_value]
        if not isinstance(json_value, dict):
            return json_value
        reference_fields = _REFERENCE_FIELDS.get(collection_name, {})
        fields = {}
        for key, field_value in json_value.items():
            if key == "extras":
                fields[key] = field_value
            elif key in reference_fields:
                fields[key] = self.copy_entry(reference_fields[key], field_value)
            elif key == "attributes":
                fields[key] = self._copy_attributes(field_value)
            elif key == "targets":
                fields[key] = [*map(self._copy_attributes, field_value)]
            elif key == "extensions":
                extensions = {name: body for name, body in field_value.items() if name not in _DROPPED_EXTENSIONS}
                self._add_extension_names(set(extensions) - {_MTOON_EXTENSION})
                fields |= {key: self.copy_fields(collection_name, extensions)} if extensions else {}
            else:
                fields[key] = self.copy_fields(collection_name, field_value)
        return fields

    def _copy_attributes(self, attributes: dict[str, int]) -> dict[str, int]:
        return {name: self.copy_entry("accessors", index) for name, index in attributes.items()}

    def _add_missing_tangents(self, primitive: dict[str, Any]) -> dict[str, int]:
        """Return a TANGENT attribute if `primitive` has a normal map but no tangents, which viewers would guess."""
        container = self._rig.container
        material = container.get_entry("materials", primitive["material"]) if "material" in primitive else {}
        attributes = primitive["attributes"]
        if "normalTexture" not in material or "TANGENT" in attributes or primitive.get("mode", 4) != 4:
            return {}
        names = ("POSITION", "NORMAL", f"TEXCOORD_{material['normalTexture'].get('texCoord', 0)}")
        if not all(name in attributes for name in names):
            return {}
        positions, normals, uvs = (container.read_accessor(attributes[name]) for name in names)
        tangents = compute_tangents(positions, normals, uvs, read_faces(container, primitive, len(positions)))
        return {"TANGENT": self._target.add_accessor(tangents, target=ARRAY_BUFFER)}

    def _add_entry(self, collection_name: str, index: int) -> int:
        entry = self._rig.container.get_entry(collection_name, index)
        if collection_name == "bufferViews":
            view_fields = {key: entry[key] for key in ("byteStride", "target") if key in entry}
            return self._target.add_buffer_view(self._rig.container.get_view_bytes(index), **view_fields)
        if collection_name == "images":
            image_bytes = self._rig.read_image(index)
            return self._target.add_entry(
                "images",
                bufferView=self._target.add_buffer_view(image_bytes),
                mimeType=_MIME_TYPES.get(bytes(image_bytes[:4]), "image/jpeg"),
                **{key: entry[key] for key in ("name", "extras") if key in entry},
            )
        fields = self.copy_fields(collection_name, entry)
        if collection_name == "meshes":
            for source_primitive, primitive in zip(entry["primitives"], fields["primitives"], strict=True):
                primitive["attributes"] |= self._add_missing_tangents(source_primitive)
        # MToon applies only within a VRM file, and may not accompany its unlit fallback elsewhere.
        elif mtoon_parameters := fields.get("extensions", {}).pop(_MTOON_EXTENSION, None):
            fields["extras"] = {**fields.get("extras", {}), _MTOON_EXTENSION: mtoon_parameters}
            fields = {key: field_value for key, field_value in fields.items() if field_value != {}}
        self._target.document[collection_name].append(fields)
        return len(self._target.document[collection_name]) - 1

    def copy_entry(self, collection_name: str, index: int) -> int:
        """Return the index, in the target, of the copy of entry `index` of the rig's list `collection_name`."""
        if (collection_name, index) not in self._target_indices:
            self._target_indices[collection_name, index] = self._add_entry(collection_name, index)
        return self._target_indices[collection_name, index]

"""Read the buffers that a glTF document references by URI: data URIs, or files under the document's directory."""

import base64
from pathlib import Path
from typing import Any, Literal
from urllib.parse import unquote, urlsplit

from hhi_core.files import is_file
from hhi_core.settings import require

MAX_BUFFER_GIGABYTES = 1


def check_byte_count(byte_count: int) -> None:
    """Raise `InputError` if `byte_count` exceeds `MAX_BUFFER_GIGABYTES`."""
    require(
        byte_count <= MAX_BUFFER_GIGABYTES * 2**30,
        f"it is over the limit of {MAX_BUFFER_GIGABYTES} GB; export it without textures",
    )


def resolve_uri_path(uri: str, directory: Path, file_kind: str = "buffer") -> Path:
    """Return the existing file under `directory` that `uri` names. `file_kind` is for error messages."""
    remedy = f"put the {file_kind} file beside the .gltf file and name it by a relative path, or export one .glb"
    outside_directory_message = f"the {file_kind} URI {uri[:80]!r} points outside the file's directory; {remedy}"
    relative_path = Path(unquote(uri))
    # Checked before `resolve`, which would contact the host of a Windows UNC path.
    require(
        not (urlsplit(uri).scheme or relative_path.anchor or ".." in relative_path.parts), outside_directory_message
    )
    path = (directory / relative_path).resolve()
    require(path.is_relative_to(directory.resolve()), outside_directory_message)
    require(is_file(path), f"the {file_kind} file {uri[:80]!r} is missing; {remedy}")
    return path


def read_buffers(
    document: dict[str, Any], directory: Path, file_kind: Literal["buffer", "image"] = "buffer"
) -> dict[int, bytes]:
    """Return the contents of each buffer or image that has a URI, by index. Paths are relative to `directory`."""
    uris = {index: entry["uri"] for index, entry in enumerate(document.get(f"{file_kind}s", [])) if "uri" in entry}
    paths = {
        index: resolve_uri_path(uri, directory, file_kind) for index, uri in uris.items() if not uri.startswith("data:")
    }
    check_byte_count(sum(path.stat().st_size for path in paths.values()))
    return {
        index: paths[index].read_bytes() if index in paths else base64.b64decode(uri.partition(",")[2], validate=True)
        for index, uri in uris.items()
    }

"""The metadata of a clip in a glTF file, which the GLB writer and the offline page's download both store."""

from collections.abc import Sequence
from typing import Any

from hhi_core.motion.clip import Motion


def build_gltf_metadata(motion: Motion, copyright_notices: Sequence[str] = ()) -> dict[str, Any]:
    """Return the `asset` and `extras` properties of a glTF document for `motion` and other `copyright_notices`."""
    metadata: dict[str, Any] = {"fps": motion.fps, "captions": motion.captions, "action": motion.action}
    asset = {"version": "2.0", "generator": "hhi-core"}
    if motion.provenance is not None:
        metadata["provenance"] = motion.provenance.to_json()
        copyright_notices = [*motion.provenance.format_lines(), *copyright_notices]
    if copyright_notices:
        asset["copyright"] = ". ".join(copyright_notices)
    return {"asset": asset, "extras": {"hhi": metadata}}

"""Read the humanoid bone map of VRM 0.x, VRM 1.0 and VRM Animation files."""

from typing import Any

from hhi_core.formats.glb.container import get_checked_item
from hhi_core.motion.skeleton import SIDES

_TRUNK_BONES = {
    "hips": "pelvis", "spine": "spine1", "chest": "spine2", "upperChest": "spine3", "neck": "neck", "head": "head",
}  # fmt: skip
_LIMB_BONES = {
    "UpperLeg": "hip", "LowerLeg": "knee", "Foot": "ankle", "Toes": "foot",
    "Shoulder": "collar", "UpperArm": "shoulder", "LowerArm": "elbow", "Hand": "wrist",
}  # fmt: skip
_FINGERS = {"Index": "index", "Middle": "middle", "Ring": "ring", "Little": "pinky", "Thumb": "thumb"}
_PHALANGES = ("Proximal", "Intermediate", "Distal")
_VRM1_THUMB_BONES = ("Metacarpal", "Proximal", "Distal")


def _get_standard_names(thumb_bones: tuple[str, ...]) -> dict[str, str]:
    paired_bones = _LIMB_BONES | {
        finger + bone: f"{standard_name}{phalanx_number}"
        for finger, standard_name in _FINGERS.items()
        for phalanx_number, bone in enumerate(thumb_bones if finger == "Thumb" else _PHALANGES, start=1)
    }
    return _TRUNK_BONES | {side + bone: f"{side}_{name}" for side in SIDES for bone, name in paired_bones.items()}


def get_vrm_bone_names() -> dict[str, str]:
    """Return the VRM 1.0 humanoid bone name of each standard joint."""
    return {name: bone for bone, name in _get_standard_names(_VRM1_THUMB_BONES).items()}


def get_humanoid_joints(document: dict[str, Any]) -> dict[int, str]:
    """Return standard joint names by node index; empty if `document` has no VRM extension."""
    extensions = document.get("extensions", {})
    if extension := extensions.get("VRMC_vrm") or extensions.get("VRMC_vrm_animation"):
        bones = extension.get("humanoid", {}).get("humanBones", {})
    else:
        bones = {bone["bone"]: bone for bone in extensions.get("VRM", {}).get("humanoid", {}).get("humanBones", [])}
    standard_names = _get_standard_names(_VRM1_THUMB_BONES if "leftThumbMetacarpal" in bones else _PHALANGES)
    # Some VRM 0.x exporters list an absent bone with node -1.
    names_by_node = {
        bones[bone]["node"]: name for bone, name in standard_names.items() if bones.get(bone, {}).get("node", -1) != -1
    }
    for node in names_by_node:
        get_checked_item(document["nodes"], node)
    return names_by_node

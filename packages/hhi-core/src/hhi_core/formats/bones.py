"""Bone utilities for interchange formats: Mixamo names, bone mapping files and detection of non-rigid bones."""

import re
from collections.abc import Mapping, Sequence
from dataclasses import replace
from pathlib import Path

import numpy as np
from jaxtyping import Bool

from hhi_core.errors import InputError
from hhi_core.files import is_file, read_lines
from hhi_core.formats.options import BoneNaming
from hhi_core.motion import Motion, Skeleton
from hhi_core.motion.rotations import normalize_vectors
from hhi_core.motion.skeleton import (
    FOOT_JOINTS,
    JOINT_INDEX,
    SIDES,
    STANDARD_SKELETON,
    compute_body_scale,
    load_standard_rest_joints,
)
from hhi_core.settings import require

_MIXAMO_NAMES = {
    "pelvis": "Hips", "spine1": "Spine", "spine2": "Spine1", "spine3": "Spine2", "neck": "Neck", "head": "Head",
    "hip": "UpLeg", "knee": "Leg", "ankle": "Foot", "foot": "ToeBase",
    "collar": "Shoulder", "shoulder": "Arm", "elbow": "ForeArm", "wrist": "Hand",
}  # fmt: skip
# In metres. Ten errors of this size along one kinematic chain sum to less than 1 mm.
_RIGID_BONE_TOLERANCE = 5e-5
_LIMB_BONES = [
    JOINT_INDEX[f"{side}_{joint_type}"] for side in SIDES for joint_type in ("knee", "ankle", "elbow", "wrist")
]


def get_bone_names(bone_naming: BoneNaming) -> tuple[str, ...]:
    """Return the joint names of the standard skeleton in the `bone_naming` convention."""
    if bone_naming == "standard":
        return STANDARD_SKELETON.names
    split_names = (name.rpartition("_") for name in STANDARD_SKELETON.names)
    return tuple(
        f"mixamorig:{side.title()}{_MIXAMO_NAMES.get(joint_type, 'Hand' + joint_type.title())}"
        for side, _, joint_type in split_names
    )


def compute_translation_mask(person: Motion) -> Bool[np.ndarray, " joints"]:
    """Return a mask of `person`'s joints that need translation channels: the root, and any whose offset varies."""
    local_offsets = person.skeleton.compute_local_offsets(person.joints[0], person.world_rotations[0])
    rest_offsets = person.skeleton.compute_offsets(person.rest_joints[0])
    translation_mask = np.abs(local_offsets - rest_offsets).max(axis=(0, 2)) > _RIGID_BONE_TOLERANCE
    translation_mask[0] = True
    return translation_mask


def read_bone_mapping(path: Path) -> dict[str, str]:
    """Read `source_name = standard_name` lines from `path` into a dictionary keyed by lower-case source name."""
    require(is_file(path), f"cannot read the mapping {path}: there is no such file; check the path")
    bone_mapping: dict[str, str] = {}
    for line in read_lines(path):
        if line.startswith("#"):
            continue
        match = re.fullmatch(r"(.+?)(?: ?[=,;] ?| )(\w+)", line.casefold())
        if not match or match[2] not in JOINT_INDEX:
            raise InputError(
                f"the line {line[:80]!r} of {path} does not end in a standard joint; write lines such as "
                "Bone12 = left_wrist, with names such as right_wrist, left_ankle, right_ankle and head"
            )
        require(
            bone_mapping.setdefault(match[1], match[2]) == match[2], f"{path} maps {match[1]!r} twice; keep one line"
        )
    require(bool(bone_mapping), f"{path} maps nothing; write lines such as Bone12 = left_wrist")
    return bone_mapping


def find_mapped_name(bone_name: str, bone_mapping: Mapping[str, str]) -> str | None:
    """Return the standard name that `bone_mapping` gives to `bone_name`, with or without its namespace, or None."""
    key = " ".join(bone_name.casefold().split())
    return bone_mapping.get(key) or bone_mapping.get(key.rpartition(":")[2])


def apply_bone_mapping(motions: Sequence[Motion], bone_mapping: dict[str, str]) -> list[Motion]:
    """Rename the joints of `motions`. `bone_mapping` may cover several rigs and omit a namespace such as `rig:`."""
    mapped_motions = []
    for motion in motions:
        mapped_names = [find_mapped_name(name, bone_mapping) for name in motion.joint_names]
        if duplicate_names := [name for name in mapped_names if name and mapped_names.count(name) > 1]:
            raise InputError(f"the mapping gives the name {duplicate_names[0]} to several bones; keep one")
        # Rename an unmapped bone whose name the mapping assigns to a different bone.
        fallback_names = [f"{name}_unmapped" if name in mapped_names else name for name in motion.joint_names]
        joint_names = tuple(
            mapped_name or fallback_name
            for mapped_name, fallback_name in zip(mapped_names, fallback_names, strict=True)
        )
        mapped_motions.append(replace(motion, skeleton=Skeleton(joint_names, motion.skeleton.parents)))
    used_names = {name for motion in mapped_motions for name in motion.joint_names}
    if missing_names := [name for name, standard_name in bone_mapping.items() if standard_name not in used_names]:
        available_names = ", ".join(motions[0].joint_names)
        raise InputError(
            f"the mapping names {', '.join(missing_names)}, which the skeleton lacks; choose from {available_names}"
        )
    return mapped_motions


def to_standard_joint_order(motion: Motion) -> Motion:
    """Restore the standard joint order if `motion` has the standard skeleton in another order, such as depth first.

    A motion on any other skeleton is returned unchanged.
    """
    joint_names = motion.joint_names
    parents = motion.skeleton.parents
    if motion.skeleton == STANDARD_SKELETON or sorted(joint_names) != sorted(STANDARD_SKELETON.names):
        return motion
    joint_order = [joint_names.index(name) for name in STANDARD_SKELETON.names]
    rest_joints = motion.rest_joints[:, joint_order]
    limb_directions, standard_directions = (
        normalize_vectors(STANDARD_SKELETON.compute_offsets(joints)[..., _LIMB_BONES, :])
        for joints in (rest_joints, load_standard_rest_joints())
    )
    expected_parents = [joint_order[parent_index] for parent_index in STANDARD_SKELETON.parents[1:]]
    has_standard_hierarchy = [parents[joint_index] for joint_index in joint_order[1:]] == expected_parents
    if not has_standard_hierarchy or np.vecdot(limb_directions, standard_directions).min() < 0.9:
        return motion
    for person_rest_joints in rest_joints:
        standard_foot_height = load_standard_rest_joints()[FOOT_JOINTS, 1].min()
        body_scale = compute_body_scale(STANDARD_SKELETON.compute_offsets(person_rest_joints))
        person_rest_joints[:, 1] += standard_foot_height * body_scale - person_rest_joints[FOOT_JOINTS, 1].min()
    joints = motion.joints[:, :, joint_order]
    rotmats = motion.rotations[:, :, joint_order]
    return replace(motion, skeleton=STANDARD_SKELETON, joints=joints, rotations=rotmats, rest_joints=rest_joints)

"""Write one person as a VRM Animation (VRMC_vrm_animation 1.0)."""

from dataclasses import replace
from pathlib import Path

import numpy as np
from jaxtyping import Float

from hhi_core.formats.glb.vrm import get_vrm_bone_names
from hhi_core.formats.glb.writer import SceneBuilder
from hhi_core.motion import JOINT_INDEX, SIDES, STANDARD_SKELETON, Motion, compute_swing_rotation, find_nearest_axis
from hhi_core.motion.hands import compute_flat_hand_rotations, flat_hand_to_rest_rotations

_EXTENSION_NAME = "VRMC_vrm_animation"


def _compute_t_pose_rotations(rest_joints: Float[np.ndarray, "52 3"]) -> Float[np.ndarray, "52 3 3"]:
    """Return the world rotations from `rest_joints` to VRM's T-pose: limbs along the axes, and flat hands."""
    rotations = compute_flat_hand_rotations(rest_joints)
    offsets = STANDARD_SKELETON.compute_offsets(rest_joints)
    for child in (JOINT_INDEX[f"{side}_{part}"] for side in SIDES for part in ("knee", "ankle", "elbow", "wrist")):
        rotations[STANDARD_SKELETON.parents[child]] = compute_swing_rotation(
            offsets[child], find_nearest_axis(offsets[child])
        )
    return rotations


def write_vrma(person: Motion, path: Path, t_pose_rotations: Float[np.ndarray, "52 3 3"] | None = None) -> None:
    """Write `person`, on the standard skeleton, to `path`.

    `t_pose_rotations` are the world rotations from the person's rest pose to the T-pose of the avatar.
    """
    rest_joints = person.rest_joints[0]
    if t_pose_rotations is None:
        t_pose_rotations = _compute_t_pose_rotations(rest_joints)
    offsets = STANDARD_SKELETON.compute_offsets(rest_joints)
    t_pose_joints = STANDARD_SKELETON.compute_positions(offsets, t_pose_rotations) + rest_joints[0]
    rotations = flat_hand_to_rest_rotations(person.rotations, t_pose_rotations.mT)
    person = replace(person, rotations=rotations, rest_joints=t_pose_joints[None])
    scene = SceneBuilder(person)
    bone_names = [get_vrm_bone_names()[name] for name in STANDARD_SKELETON.names]
    # The specification allows a translation channel only on the hips.
    nodes = scene.add_skeleton("person", person, bone_names, np.arange(len(bone_names)) == 0)
    human_bones = {name: {"node": node} for name, node in zip(bone_names, nodes, strict=True)}
    scene.container.document["extensionsUsed"] = [_EXTENSION_NAME]
    scene.container.document["extensions"] = {
        _EXTENSION_NAME: {"specVersion": "1.0", "humanoid": {"humanBones": human_bones}}
    }
    scene.write(person, path)

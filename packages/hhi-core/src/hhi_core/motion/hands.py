"""Pose the standard fingers from captured joints, and convert from the flat hand that is SMPL's zero pose."""

from collections.abc import Mapping
from dataclasses import replace

import numpy as np
from jaxtyping import Float

from hhi_core.motion.clip import Motion
from hhi_core.motion.rotations import (
    compute_alignment_rotation,
    compute_swing_rotation,
    measure_angle,
    normalize_vectors,
)
from hhi_core.motion.skeleton import BODY_JOINT_COUNT, JOINT_INDEX, SIDES, STANDARD_SKELETON

WRIST_JOINTS = [JOINT_INDEX[f"{side}_wrist"] for side in SIDES]
HAND_JOINTS = [list(range(BODY_JOINT_COUNT + 15 * i, BODY_JOINT_COUNT + 15 * (i + 1))) for i in range(2)]
"""The indices of the 15 finger joints of the left hand and of the right hand."""
_MAX_TIP_FLEXION = 120


def detect_static_fingers(motion: Motion, person_index: int) -> list[bool]:
    """Return whether the fingers of each hand of `person_index` are static, as in captures without finger data."""
    return [
        bool(np.ptp(motion.rotations[person_index][:, finger_joints], axis=0).max() < 0.06)
        for finger_joints in HAND_JOINTS
    ]


def _compute_tip_flexion(
    joint_positions: Mapping[int, Float[np.ndarray, "frames 3"]],
    world_rotations: Mapping[int, Float[np.ndarray, "frames 3 3"]],
    joint_index: int,
) -> Float[np.ndarray, "frames 3 3"]:
    """Return the world rotation from a finger's middle bone to its distal bone, `joint_index`.

    Twist is discarded, because it depends only on the rig's local axes.
    """
    parent_index = STANDARD_SKELETON.parents[joint_index]
    middle_bone = joint_positions[joint_index] - joint_positions[parent_index]
    distal_bone = np.matvec(world_rotations[joint_index] @ world_rotations[parent_index].mT, middle_bone)
    return compute_swing_rotation(
        middle_bone,
        distal_bone if np.median(measure_angle(middle_bone, distal_bone)) < _MAX_TIP_FLEXION else middle_bone,
    )


def pose_hands(
    person: Motion,
    joint_positions: Mapping[int, Float[np.ndarray, "frames 3"]],
    world_rotations: Mapping[int, Float[np.ndarray, "frames 3 3"]],
) -> Motion:
    """Return `person` with each finger bone aligned to the captured one.

    A hand with all five knuckles also takes the captured size and orientation. `joint_positions` and `world_rotations`
    map the indices of the known wrists and finger joints to their values in the world frame.
    """
    posed_rotations = person.world_rotations[0].copy()
    offsets = STANDARD_SKELETON.compute_offsets(person.rest_joints[0])
    for wrist, finger_joints in zip(WRIST_JOINTS, HAND_JOINTS, strict=True):
        index_knuckle, middle_knuckle, pinky_knuckle, *_ = knuckles = STANDARD_SKELETON.list_children(wrist)
        if has_palm := all(joint_index in joint_positions for joint_index in knuckles):
            palm_vectors = (
                joint_positions[middle_knuckle] - joint_positions[wrist],
                joint_positions[index_knuckle] - joint_positions[pinky_knuckle],
            )
            has_palm = all(np.linalg.norm(vectors, axis=-1).min() > 0.01 for vectors in palm_vectors)
        if has_palm:
            posed_rotations[:, wrist] = compute_alignment_rotation(
                (offsets[middle_knuckle], offsets[index_knuckle] - offsets[pinky_knuckle]), palm_vectors
            )
            for joint_index in filter(joint_positions.__contains__, finger_joints):
                bone = np.vecmat(
                    joint_positions[joint_index] - joint_positions[STANDARD_SKELETON.parents[joint_index]],
                    posed_rotations[:, wrist],
                )
                bone_length = np.median(np.linalg.norm(bone, axis=-1))
                offsets[joint_index] = (
                    np.median(bone, axis=0)
                    if joint_index in knuckles
                    else bone_length * normalize_vectors(offsets[joint_index])
                )
        for joint_index in finger_joints:
            parent_index = STANDARD_SKELETON.parents[joint_index]
            posed_rotations[:, joint_index] = posed_rotations[:, parent_index] @ person.rotations[0, :, joint_index]
            if children := STANDARD_SKELETON.list_children(joint_index):
                if children[0] in joint_positions:
                    bone = joint_positions[children[0]] - joint_positions[joint_index]
                    posed_rotations[:, joint_index] = (
                        compute_swing_rotation(posed_rotations[:, joint_index] @ offsets[children[0]], bone)
                        @ posed_rotations[:, joint_index]
                    )
            elif joint_index in world_rotations:
                posed_rotations[:, joint_index] = (
                    _compute_tip_flexion(joint_positions, world_rotations, joint_index)
                    @ posed_rotations[:, parent_index]
                )
    joints = STANDARD_SKELETON.compute_positions(offsets, posed_rotations) + person.joints[0, :, :1]
    rest_joints = person.rest_joints.copy()
    rest_joints[0, BODY_JOINT_COUNT:] = (STANDARD_SKELETON.accumulate_offsets(offsets) + rest_joints[0, 0])[
        BODY_JOINT_COUNT:
    ]
    return replace(
        person,
        joints=joints[None],
        rotations=STANDARD_SKELETON.to_local(posed_rotations)[None],
        rest_joints=rest_joints,
    )


def compute_flat_hand_rotations(rest_joints: Float[np.ndarray, "52 3"]) -> Float[np.ndarray, "52 3 3"]:
    """Return the world rotations that straighten the fingers of `rest_joints`.

    The open body's fingers are flexed at rest, whereas SMPL's are almost straight.
    """
    offsets = STANDARD_SKELETON.compute_offsets(rest_joints)
    world_rotations = np.tile(np.eye(3), (len(rest_joints), 1, 1))
    for finger_joints in HAND_JOINTS:
        for joint_index in finger_joints[:-3]:
            bone = offsets[(STANDARD_SKELETON.list_children(joint_index) or [joint_index])[0]]
            world_rotations[joint_index] = compute_swing_rotation(bone, bone * [1, 0, 1])
    return world_rotations


def flat_hand_to_rest_rotations(
    rotations: Float[np.ndarray, "*batch 52 3 3"], flat_hand_rotations: Float[np.ndarray, "52 3 3"]
) -> Float[np.ndarray, "*batch 52 3 3"]:
    """Convert parent-relative `rotations` from the flat-hand reference to the rest pose reference.

    `flat_hand_rotations` comes from `compute_flat_hand_rotations`; pass its transpose for the inverse conversion.
    """
    return flat_hand_rotations[STANDARD_SKELETON.parents_or_root].mT @ rotations @ flat_hand_rotations

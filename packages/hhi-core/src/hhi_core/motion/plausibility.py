"""Detect anatomically impossible clips, which indicate that a file was parsed with the wrong conventions.

A limit must be exceeded in most frames of a clip, so tracking glitches and brief extreme poses pass.
"""

import warnings
from collections.abc import Iterator
from typing import NamedTuple

import numpy as np
from jaxtyping import Float

from hhi_core.errors import InputError
from hhi_core.motion.clip import Motion
from hhi_core.motion.humanoid import is_humanoid
from hhi_core.motion.retarget import retarget_people
from hhi_core.motion.rotations import (
    X_AXIS,
    Y_AXIS,
    Z_AXIS,
    Rotations,
    Vectors,
    measure_angle,
    measure_rotation_angle,
    measure_twist,
    normalize_vectors,
)
from hhi_core.motion.skeleton import FOOT_JOINTS, JOINT_INDEX, SIDES, STANDARD_SKELETON

_MAX_SAMPLED_FRAMES = 120
_SUSTAINED_FRACTION = 0.8
# Metres below y = 0. Keyed animation and noisy capture penetrate the floor by less.
_MAX_FLOOR_PENETRATION = 0.3
# Metres above y = 0 of a standing person's lowest joint. Shoes and body proportions account for less.
_MAX_FLOOR_CLEARANCE = 0.2
_REEXPORT_REMEDY = "check --mapping if one was given, or export the source file again with a T-pose as its rest pose"


class _JointLimit(NamedTuple):
    """The range of motion of `joint` relative to `reference`, in degrees."""

    reference: str
    joint: str
    bone: Float[np.ndarray, "3"]
    max_twist: float
    max_swing: float


_JOINT_LIMITS = [
    _JointLimit("pelvis", "spine3", Y_AXIS, 100, 120),
    _JointLimit("spine3", "head", Y_AXIS, 100, 110),
    *(_JointLimit("pelvis", f"{side}_hip", Y_AXIS, 125, 180) for side in SIDES),
    *(_JointLimit(f"{side}_hip", f"{side}_knee", Y_AXIS, 75, 180) for side in SIDES),
    *(_JointLimit(f"{side}_knee", f"{side}_ankle", Z_AXIS, 150, 130) for side in SIDES),
]
# Twist is ill-conditioned when the swing approaches 180 degrees.
_MAX_SWING_FOR_TWIST = 70


def _is_sustained(condition: np.ndarray) -> bool:
    return bool(condition.mean() >= _SUSTAINED_FRACTION)


def _sample_standard_frames(motion: Motion) -> Motion | None:
    """Return evenly spaced frames of `motion` on the standard skeleton, not grounded; None if not a humanoid."""
    frame_count = min(motion.num_frames, _MAX_SAMPLED_FRAMES)
    sampled_motion = motion.at(np.linspace(0, motion.num_frames - 1, frame_count).round().astype(int))
    if motion.skeleton == STANDARD_SKELETON:
        return sampled_motion
    return retarget_people(sampled_motion) if is_humanoid(motion.skeleton) else None


def _compute_lateral_axis(joints: Float[np.ndarray, "frames joints 3"], part_name: str) -> Vectors:
    return normalize_vectors(joints[:, JOINT_INDEX[f"left_{part_name}"]] - joints[:, JOINT_INDEX[f"right_{part_name}"]])


def _is_facing_backwards(joints: Float[np.ndarray, "frames joints 3"]) -> bool:
    """Return whether the knees and feet in `joints` point to the rear of the body, as defined by the hips."""
    lateral_axis = _compute_lateral_axis(joints, "hip")
    facing_scores = []
    for side in SIDES:
        leg_positions = joints[
            :, [JOINT_INDEX[f"{side}_{part_name}"] for part_name in ("hip", "knee", "ankle", "foot")]
        ]
        thigh_direction, shin_direction, foot_direction = normalize_vectors(np.diff(leg_positions, axis=1)).swapaxes(
            0, 1
        )
        facing_scores.append(
            np.vecdot(
                np.cross(thigh_direction, shin_direction) + np.cross(foot_direction, shin_direction), lateral_axis
            )
        )
    return _is_sustained(np.max(facing_scores, axis=0) < -0.2)


def _find_pose_defects(joints: Float[np.ndarray, "frames joints 3"], world_rotations: Rotations) -> Iterator[str]:
    if _is_facing_backwards(joints):
        yield (
            "the body faces backwards (knees and feet point to the rear), so left and right are exchanged or the axes "
            "are mirrored; exchange left and right in --mapping, or export the file with right-handed axes"
        )
        return
    shoulder_axis = _compute_lateral_axis(joints, "shoulder")
    arm_positions = joints[
        :, [JOINT_INDEX[name] for name in ("right_shoulder", "left_shoulder", "left_elbow", "left_wrist")]
    ]
    shoulder_width, upper_arm_length, forearm_length = np.linalg.norm(np.diff(arm_positions, axis=1), axis=-1).T
    if _is_sustained(shoulder_width < 0.2 * (upper_arm_length + forearm_length)):
        yield (
            f"the shoulders are only {np.median(shoulder_width):.2f} m apart, so the animation does not fit the "
            "skeleton; export the source file again with the skeleton that it was recorded on"
        )
        return
    if _is_sustained(measure_angle(shoulder_axis, _compute_lateral_axis(joints, "hip")) > 135):
        yield (
            "the shoulders face the opposite way to the hips, so left and right are exchanged for the arms or the "
            "legs; correct --mapping or the bone names"
        )
        return
    if _is_sustained((angle := measure_angle(shoulder_axis, world_rotations[:, JOINT_INDEX["spine3"]] @ X_AXIS)) > 50):
        yield f"the chest is rotated {np.median(angle):.0f} degrees from the line of the shoulders; {_REEXPORT_REMEDY}"
    # A wrestling hold can twist one foot this far, but not both.
    ankle_rotations = [
        world_rotations[:, JOINT_INDEX[f"{side}_knee"]].mT @ world_rotations[:, JOINT_INDEX[f"{side}_ankle"]]
        for side in SIDES
    ]
    if _is_sustained((angle := np.abs(measure_twist(np.stack(ankle_rotations), Z_AXIS)).min(axis=0)) > 65):
        yield f"both feet are rolled {np.median(angle):.0f} degrees onto their sides; {_REEXPORT_REMEDY}"
    for limit in _JOINT_LIMITS:
        relative_rotations = (
            world_rotations[:, JOINT_INDEX[limit.reference]].mT @ world_rotations[:, JOINT_INDEX[limit.joint]]
        )
        # The rotation angle is an upper bound on both swing and twist, and is much cheaper. 1 degree covers rounding.
        if not _is_sustained(measure_rotation_angle(relative_rotations) > min(limit.max_twist, limit.max_swing) - 1):
            continue
        swing_angles = measure_angle(relative_rotations @ limit.bone, limit.bone)
        twist_angles = np.abs(measure_twist(relative_rotations, limit.bone)) * (swing_angles < _MAX_SWING_FOR_TWIST)
        for verb, angles, max_angle in (
            ("twisted", twist_angles, limit.max_twist),
            ("bent", swing_angles, limit.max_swing),
        ):
            if _is_sustained(angles > max_angle):
                yield (
                    f"{limit.joint} is {verb} {np.median(angles):.0f} degrees relative to {limit.reference} for most "
                    f"of the clip, past the anatomical limit of {max_angle:g}; {_REEXPORT_REMEDY}"
                )


def _is_inverted_below_floor(joints: Float[np.ndarray, "frames joints 3"]) -> bool:
    """Return whether the head in `joints` is below both the floor and the feet, which indicates a wrong up axis.

    In a handstand the head in `joints` is above the floor.
    """
    head_heights = joints[:, JOINT_INDEX["head"], 1]
    return _is_sustained(
        (head_heights < -_MAX_FLOOR_PENETRATION / 2) & (head_heights < joints[:, FOOT_JOINTS, 1].min(axis=1) - 0.5)
    )


def _find_body_defects(motion: Motion) -> list[str]:
    defects = []
    for person_index, (joints, world_rotations) in enumerate(zip(motion.joints, motion.world_rotations, strict=True)):
        messages = list(_find_pose_defects(joints, world_rotations))
        if _is_inverted_below_floor(joints):
            head_depth = -np.median(joints[:, JOINT_INDEX["head"], 1])
            messages.append(
                f"the body is upside down with its head {head_depth:.2f} m under the floor; "
                "give the true up axis with --up"
            )
        defects += [
            f"person {person_index + 1}: {message}" if motion.num_people > 1 else message for message in messages
        ]
    return defects


def _measure_floor_penetration(motion: Motion) -> float:
    """Return the upward shift in metres that grounds `motion`, or 0 if it is mostly above -`_MAX_FLOOR_PENETRATION`."""
    clearance = motion.joints[..., 1].min(axis=(0, 2))
    if not _is_sustained(clearance < -_MAX_FLOOR_PENETRATION):
        return 0.0
    return float(motion.rest_joints[:, FOOT_JOINTS, 1].min() - np.quantile(clearance, 0.1))


def measure_floor_clearance(motion: Motion) -> float:
    """Return the height of `motion` above the floor in metres, or 0 unless upright above `_MAX_FLOOR_CLEARANCE`."""
    # A clip of less than a second may be part of a jump.
    if motion.objects or motion.num_frames < min(motion.fps, _MAX_SAMPLED_FRAMES):
        return 0.0
    body_up_axes = normalize_vectors(
        motion.joints[:, :, JOINT_INDEX["head"]] - motion.joints[:, :, FOOT_JOINTS].mean(axis=2)
    )
    min_height = float(motion.joints[..., 1].min())
    if min_height < _MAX_FLOOR_CLEARANCE or not _is_sustained(body_up_axes[..., 1] > 0.7):
        return 0.0
    return min_height - float(motion.rest_joints[:, FOOT_JOINTS, 1].min())


def find_defects(motion: Motion) -> list[str]:
    """Return a message with the cause and the remedy for each defect of `motion`. Non-humanoid rigs are not checked."""
    if (sampled_motion := _sample_standard_frames(motion)) is None:
        return []
    defects = _find_body_defects(sampled_motion)
    if not defects and (penetration_depth := _measure_floor_penetration(sampled_motion)):
        defects.append(f"the feet are {penetration_depth:.2f} m under the floor; import the source file again")
    return defects


def ensure_plausible_motion(motion: Motion) -> Motion:
    """Validate an imported `motion`: shift it up if it is below the floor, and raise `InputError` for other defects."""
    if (sampled_motion := _sample_standard_frames(motion)) is None:
        return motion
    if defects := _find_body_defects(sampled_motion):
        raise InputError(defects[0])
    if penetration_depth := _measure_floor_penetration(sampled_motion):
        warnings.warn(
            f"the feet are {penetration_depth:.2f} m under the floor: the clip is shifted up to y = 0", stacklevel=3
        )
        return motion.moved(shift=penetration_depth * Y_AXIS)
    if clearance := measure_floor_clearance(sampled_motion):
        warnings.warn(
            f"the feet stay at least {clearance:.2f} m above the floor at y = 0: heights are left as they are; "
            "unless the person stands on something, lower the root in the source file",
            stacklevel=3,
        )
    return motion

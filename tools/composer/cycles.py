"""Change the duration of a clip: resample it at other times, or repeat its best cycle."""

from dataclasses import replace

import numpy as np
from jaxtyping import Float
from scipy.spatial.distance import cdist

from hhi_core.motion import BODY_JOINT_COUNT, Motion
from hhi_core.motion.rotations import slerp

from .tracks import HORIZONTAL_MASK

VELOCITY_WEIGHT_FRAMES = 4.0
"""The weight of a per-frame velocity difference relative to a position difference, in the cost of a cycle."""


def replace_poses(
    motion: Motion,
    rotations: Float[np.ndarray, "people frames joints 3 3"],
    pelvis_positions: Float[np.ndarray, "people frames 3"],
) -> Motion:
    """Return `motion` with new `rotations` and `pelvis_positions`, and the joint positions that they imply."""
    skeleton = motion.skeleton
    offsets = skeleton.compute_offsets(motion.rest_joints)[:, None]
    joints = skeleton.compute_positions(offsets, skeleton.to_world(rotations))
    return replace(motion, rotations=rotations, joints=joints - joints[:, :, :1] + pelvis_positions[:, :, None])


def sample_motion(motion: Motion, times: Float[np.ndarray, " frames"]) -> Motion:
    """Interpolate `motion` at the fractional frame indices `times`, which are clamped to the clip."""
    times = times.clip(0, motion.num_frames - 1)
    previous, following = motion.at(times.astype(int)), motion.at(times.astype(int) + 1)
    weights = (times % 1)[:, None]
    return replace_poses(
        motion,
        slerp(previous.rotations, following.rotations, weights),
        previous.joints[:, :, 0] * (1 - weights) + following.joints[:, :, 0] * weights,
    )


def find_cycle(motion: Motion, min_period: int) -> tuple[int, int]:
    """Return the two frames, at least `min_period` apart, whose poses and velocities are the most similar."""
    joints = motion.joints[:, :, :BODY_JOINT_COUNT]
    centered_joints = joints - joints[:, :, :1].mean(axis=0) * HORIZONTAL_MASK
    states = np.stack([centered_joints, VELOCITY_WEIGHT_FRAMES * np.gradient(joints, axis=1)])
    states = np.moveaxis(states, 2, 0).reshape(motion.num_frames, -1)
    starts, stops = np.triu_indices(motion.num_frames, min_period)
    best_index = cdist(states, states)[starts, stops].argmin()
    return int(starts[best_index]), int(stops[best_index])


def repeat_cycle(motion: Motion, frame_count: int, min_period: int) -> Motion:
    """Return `frame_count` frames of the best cycle of `motion` that lasts at least `min_period` frames.

    The difference between the poses at the two ends is distributed over the cycle. The people's mean horizontal
    displacement accumulates, so a gait continues in a straight line.
    """
    start, stop = find_cycle(motion, min_period)
    period = stop - start
    phases = (np.arange(period) / period)[:, None]
    residuals = motion.rotations[:, [start]] @ motion.rotations[:, [stop]].mT
    corrections = slerp(np.broadcast_to(np.eye(3), residuals.shape).copy(), residuals, phases)
    rotations = corrections @ motion.rotations[:, start:stop]
    displacements = motion.joints[:, [stop], 0] - motion.joints[:, [start], 0]
    stride = displacements.mean(axis=0) * HORIZONTAL_MASK
    pelvis_positions = motion.joints[:, start:stop, 0] + phases * (stride - displacements)
    cycle_indices, frame_indices = np.divmod(np.arange(frame_count), period)
    return replace_poses(
        motion, rotations[:, frame_indices], pelvis_positions[:, frame_indices] + cycle_indices[:, None] * stride
    )

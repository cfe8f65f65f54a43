"""Penalty terms against foot skating and floor penetration."""

import numpy as np
import torch
from jaxtyping import Float, Int
from scipy.linalg import solveh_banded
from scipy.ndimage import gaussian_filter1d
from torch import Tensor

from hhi_core.body import Body
from hhi_core.body.penalties import QuadraticPenalties
from hhi_core.body.solver import KinematicState
from hhi_core.geometry.spheres import subsample_vertices
from hhi_core.motion import Motion
from hhi_core.motion.skeleton import FOOT_JOINTS, load_standard_rest_joints
from hhi_core.refinement.joint_tracking import JointTrackingTerm
from hhi_core.refinement.skin import SkinnedPoints

# The contact weight of an ankle or toe is 1 below the first value of each range (m, m/s) and 0 above the second.
_CONTACT_HEIGHT_RANGE = (0.03, 0.05)
_CONTACT_SPEED_RANGE = (0.7, 1.2)
# The lock on a foot that slides for longer than this relaxes, so that its target does not drift away from the leg.
_LOCK_SECONDS = 0.8
_RELEASE_SECONDS = 0.08
_STATIC_SPEED_RANGE = (0.1, 0.3)
_SWING_CLEARANCE = 0.035
_MIN_FLOOR_OFFSET = 0.08


def estimate_floor_height(motion: Motion) -> float:
    """Estimate the floor height of `motion` in metres.

    The result is 0 unless the people clearly stand at another height, as in pelvis-centered arrays.
    """
    min_height, typical_height = (
        np.quantile(motion.joints[..., 1].min(axis=(0, 2)), [0.02, 0.1])
        - load_standard_rest_joints()[FOOT_JOINTS, 1].min()
    )
    # A floor above zero is estimated from the lower quantile, because no frame should be below it.
    floor_height = typical_height if typical_height < 0 else max(min_height, 0)
    return float(floor_height) if abs(floor_height) > _MIN_FLOOR_OFFSET else 0.0


def _compute_foot_heights(motion: Motion, person_index: int) -> Float[np.ndarray, "frames 4"]:
    return motion.joints[person_index][:, FOOT_JOINTS, 1] - motion.rest_joints[person_index, FOOT_JOINTS, 1]


def _compute_foot_speeds(motion: Motion, person_index: int) -> Float[np.ndarray, "frames 4"]:
    padded_positions = np.pad(motion.joints[person_index][:, FOOT_JOINTS, ::2], [(1, 1), (0, 0), (0, 0)], "edge")
    return np.linalg.norm(padded_positions[2:] - padded_positions[:-2], axis=-1) * motion.fps / 2


def compute_foot_contact_weights(
    motion: Motion, person_index: int, *, use_speed_only: bool = False
) -> Float[np.ndarray, "frames 4"]:
    """Compute the confidence, from 0 to 1, that each of `FOOT_JOINTS` is in static contact with the floor.

    `use_speed_only` requires a nearly zero speed at any height, which suits motion capture but not motion that skates.
    """
    if use_speed_only:
        return np.interp(_compute_foot_speeds(motion, person_index), _STATIC_SPEED_RANGE, (1, 0))
    height_weights = np.interp(_compute_foot_heights(motion, person_index), _CONTACT_HEIGHT_RANGE, (1, 0))
    speed_weights = np.interp(_compute_foot_speeds(motion, person_index), _CONTACT_SPEED_RANGE, (1, 0))
    return height_weights * speed_weights


def lock_foot_paths(
    positions: Float[np.ndarray, "frames feet 3"],
    contact_weights: Float[np.ndarray, "frames feet"],
    fps: float,
    lock_seconds: float = _LOCK_SECONDS,
) -> Float[np.ndarray, "frames feet 3"]:
    """Compute the paths nearest to `positions` that are horizontally static where `contact_weights` is 1."""
    locked_positions = positions.astype(np.float64)
    lock_weights = (lock_seconds * fps * np.minimum(contact_weights[1:], contact_weights[:-1]) ** 2) ** 2
    for foot_index, foot_lock_weights in enumerate(lock_weights.T if len(positions) > 1 else ()):
        coupling_weights = np.pad(foot_lock_weights + (_RELEASE_SECONDS * fps) ** 2, 1)
        weighted_displacements = np.pad(
            foot_lock_weights[:, None] * np.diff(locked_positions[:, foot_index, ::2], axis=0), [(1, 1), (0, 0)]
        )
        banded_matrix = np.stack([1 + coupling_weights[:-1] + coupling_weights[1:], -coupling_weights[1:]])
        locked_positions[:, foot_index, ::2] += solveh_banded(
            banded_matrix, np.diff(weighted_displacements, axis=0), lower=True
        )
    return locked_positions


def compute_foot_lock_targets(
    motion: Motion, person_index: int, *, use_speed_only: bool
) -> Float[np.ndarray, "frames 4 3"]:
    """Compute the ankle and toe paths nearest to `motion` that are static in stance and clear the floor in swing."""
    target_positions = motion.joints[person_index][:, FOOT_JOINTS].astype(np.float64)
    contact_weights = compute_foot_contact_weights(motion, person_index, use_speed_only=use_speed_only)
    if motion.num_frames < 2:
        return target_positions
    target_positions = lock_foot_paths(target_positions, contact_weights, motion.fps)
    clearances = _SWING_CLEARANCE * np.interp(
        _compute_foot_speeds(motion, person_index), _CONTACT_SPEED_RANGE, (0, not use_speed_only)
    )
    height_offsets = (
        np.maximum(clearances - _compute_foot_heights(motion, person_index), 0).reshape(-1, 2, 2).max(axis=-1)
    )
    target_positions[..., 1] += gaussian_filter1d(height_offsets, motion.fps / 60, axis=0).repeat(2, axis=1)
    return target_positions


def build_foot_lock_term(
    state: KinematicState,
    motion: Motion,
    person_index: int,
    swing_weight: float,
    stance_weight: float,
    *,
    use_speed_only: bool = False,
) -> JointTrackingTerm:
    """Build the term that tracks the `compute_foot_lock_targets` with the ankles and toes of `state`.

    `swing_weight` applies in every frame, and `stance_weight` is added in proportion to the contact weight.
    """
    lock_weights = stance_weight * compute_foot_contact_weights(motion, person_index, use_speed_only=use_speed_only)
    # The vertical weights are lower, because the floor penalty determines the height of the sole more accurately.
    return JointTrackingTerm(
        state,
        FOOT_JOINTS,
        compute_foot_lock_targets(motion, person_index, use_speed_only=use_speed_only),
        swing_weight + lock_weights,
        swing_weight + 0.03 * lock_weights,
    )


def select_collision_vertices(body: Body, spacing: float) -> Int[np.ndarray, " samples"]:
    """Return indices of vertices `spacing` metres apart, and denser on the soles, whose edges reach the floor first."""
    dense_indices = subsample_vertices(body, 0.015, 1)
    sole_indices = dense_indices[body.vertices[dense_indices, 1] < body.vertices[:, 1].min() + 0.03]
    return np.union1d(subsample_vertices(body, spacing, spacing), sole_indices)


def build_floor_penalties(
    skinned_points: SkinnedPoints, weight: float, min_heights: Float[Tensor, "frames points"] | float = 0.0
) -> QuadraticPenalties:
    """Build penalties of strength `weight` that raise `skinned_points` to at least `min_heights` metres."""
    depths = min_heights - skinned_points.points[..., 1]
    active_indices = (depths > 0).nonzero(as_tuple=True)
    up_directions = torch.eye(3, device=depths.device)[1].expand(len(active_indices[0]), 3)
    return skinned_points.influences.build_directional_penalties(
        active_indices, skinned_points.points[active_indices], up_directions, depths[active_indices], weight
    )

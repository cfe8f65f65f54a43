"""Interpolate a recipe's keys, and resolve its anchors to world coordinates."""

from collections.abc import Sequence
from typing import Protocol

import numpy as np
from jaxtyping import Float
from scipy.interpolate import PchipInterpolator

from hhi_core.motion import JOINT_INDEX

from .recipes import TargetKey
from .tracks import HORIZONTAL_MASK, Times, build_yaw_rotations


class Poses(Protocol):
    """One person's joints in the world frame."""

    @property
    def joints(self) -> Float[np.ndarray, "frames joints 3"]: ...
    @property
    def world_rotations(self) -> Float[np.ndarray, "frames joints 3 3"]: ...
    @property
    def headings(self) -> Float[np.ndarray, " frames"]: ...


def _interpolate_values(key_frames: Sequence[float], values: np.ndarray, times: Times) -> np.ndarray:
    """Interpolate `values` along its first axis without overshoot, with zero velocity at the first and last keys."""
    padded_frames = [key_frames[0] - 1, *key_frames, key_frames[-1] + 1]
    padded_values = np.concatenate([values[:1], values, values[-1:]])
    return PchipInterpolator(padded_frames, padded_values)(times.clip(key_frames[0], key_frames[-1]))


def interpolate_keys(keys: Sequence[Sequence[float]], times: Times) -> Float[np.ndarray, "frames channels"]:
    """Interpolate `keys`, which are rows of a frame and its channel values, at `times`."""
    return _interpolate_values([key[0] for key in keys], np.array(keys)[:, 1:], times)


def interpolate_trajectories(
    keys: Sequence[TargetKey], trajectories: Sequence[Float[np.ndarray, "frames channels"]], times: Times
) -> Float[np.ndarray, "frames channels"]:
    """Interpolate between `trajectories`, one for each of `keys`, each of which is followed at its key's frames."""
    values = np.repeat(trajectories, [len(key.frames) for key in keys], axis=0)
    key_frames = [frame for key in keys for frame in key.frames]
    return np.einsum("ffc->fc", _interpolate_values(key_frames, values, times))


def resolve_anchor(
    anchor: str, person: Poses, partner: Poses
) -> tuple[Float[np.ndarray, "frames 3 3"], Float[np.ndarray, "frames 3"]]:
    """Return the world rotation and origin of `anchor` in each frame."""
    own_positions, partner_positions = (poses.joints[:, 0] * HORIZONTAL_MASK for poses in (person, partner))
    if anchor == "world":
        return build_yaw_rotations(np.zeros(len(own_positions))), np.zeros_like(own_positions)
    if anchor == "between":
        x, _, z = (partner_positions - own_positions).T
        return build_yaw_rotations(np.arctan2(x, z)), (own_positions + partner_positions) / 2
    owner_name, joint_name = anchor.split(".")
    owner = person if owner_name == "self" else partner
    if joint_name == "ground":
        return build_yaw_rotations(owner.headings), owner.joints[:, 0] * HORIZONTAL_MASK
    return owner.world_rotations[:, JOINT_INDEX[joint_name]], owner.joints[:, JOINT_INDEX[joint_name]]


def resolve_positions(
    keys: Sequence[TargetKey], default_positions: Float[np.ndarray, "frames 3"], person: Poses, partner: Poses
) -> list[Float[np.ndarray, "frames 3"]]:
    """Return the world trajectory of each of `keys`, or `default_positions` for a key without a position."""
    trajectories = []
    for key in keys:
        if key.position is None:
            trajectories.append(default_positions)
        else:
            rotations, origins = resolve_anchor(key.anchor, person, partner)
            trajectories.append(origins + rotations @ key.position)
    return trajectories


def compute_key_weights(keys: Sequence[TargetKey], times: Times) -> Float[np.ndarray, " frames"]:
    """Return a weight that is 1 at the `keys` with a position and 0 at the others."""
    weight_keys = [(frame, float(key.position is not None)) for key in keys for frame in key.frames]
    return interpolate_keys(weight_keys, times)[:, 0].clip(0, 1)

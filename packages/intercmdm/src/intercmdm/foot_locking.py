"""A causal filter on decoded frames that holds a slow, grounded foot still. It is not in the paper."""

import torch
from jaxtyping import Float
from torch import Tensor

from hhi_core.features import Features, get_joint_positions
from hhi_core.motion import FOOT_JOINTS, JOINT_INDEX

_LOCK_DISPLACEMENTS = (0.012, 0.022)
"""The horizontal displacements per frame, in metres, below which a foot is fully locked, and above which it is free."""
_MAX_HEIGHTS = (0.13, 0.07, 0.13, 0.07)
"""For each of `FOOT_JOINTS`, the height in metres above which it is free."""
_RELEASE_DISTANCE = 0.12
"""The distance in metres over which a free foot's offset decreases by a factor of e."""
_MAX_OFFSET = 0.1
_KNEE_JOINTS = [JOINT_INDEX["left_knee"], JOINT_INDEX["right_knee"]]

FootOffsets = Float[Tensor, "batch people 4 2"]
"""The horizontal offset of each of `FOOT_JOINTS` from its decoded position, in metres."""


def lock_feet(
    features: Features, previous_joints: Float[Tensor, "batch people 22 3"], offsets: FootOffsets | None
) -> tuple[Features, FootOffsets]:
    """Return the world `features` with locked feet, and the `offsets` for the next call. The floor is at y = 0.

    `previous_joints` is the decoded frame before `features`, without offsets. A knee moves half as far as its ankle.
    """
    features = features.clone()
    joints = get_joint_positions(features)
    feet = torch.cat([previous_joints[:, :, None], joints], dim=2)[..., FOOT_JOINTS, :]
    displacements = feet[..., ::2].diff(dim=2)
    distances = displacements.norm(dim=-1, keepdim=True)
    locked_distance, free_distance = _LOCK_DISPLACEMENTS
    is_grounded = feet[:, :, 1:, :, 1:2] < feet.new_tensor(_MAX_HEIGHTS)[:, None]
    lock_weights = ((free_distance - distances) / (free_distance - locked_distance)).clamp(0, 1) * is_grounded
    decay_factors = (-(1 - lock_weights) * distances / _RELEASE_DISTANCE).exp()
    offsets = torch.zeros_like(displacements[:, :, 0]) if offsets is None else offsets
    frame_offsets = []
    for correction, decay_factor in zip((lock_weights * displacements).unbind(2), decay_factors.unbind(2), strict=True):
        offsets = offsets * decay_factor - correction
        offsets = offsets * (_MAX_OFFSET / offsets.norm(dim=-1, keepdim=True).clamp(min=_MAX_OFFSET))
        frame_offsets.append(offsets)
    foot_offsets = torch.stack(frame_offsets, dim=2)
    joints[..., FOOT_JOINTS, ::2] += foot_offsets
    joints[..., _KNEE_JOINTS, ::2] += foot_offsets[..., ::2, :] / 2
    return features, offsets

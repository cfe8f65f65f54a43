"""A decoder layer that holds each foot still while it is on the floor. It is not in the paper.

A truncated transform code spreads each step over its neighbouring frames, which shows as foot skating.
"""

import torch
import torch.nn.functional as F
from jaxtyping import Float
from torch import Tensor, nn

from hhi_core.motion import JOINT_INDEX

Joints = Float[Tensor, "*batch frames 22 3"]

# Slices, unlike lists of indices, need no host-to-device copy, which CUDA graph capture forbids.
_KNEES, _ANKLES, _TOES = (
    slice(JOINT_INDEX[f"left_{name}"], JOINT_INDEX[f"right_{name}"] + 1) for name in ("knee", "ankle", "foot")
)
_CONTEXT_STEPS = 7
_HIDDEN_WIDTH = 32
_SPEED_UNIT = 0.01
"""In metres per frame."""
_HEIGHT_UNIT = 0.05
_MAX_PLANTED_TRAVEL = 0.25
"""The scale, in metres, of the path over which a foot is averaged. It bounds the stretch of the leg."""


class FootPlanting(nn.Module):
    """Temporal attention over the horizontal positions of each ankle and toe.

    A small network gives each frame step a cost, near 0 in a stance and large in a swing. Attention decays with the
    total cost between two frames, so the frames of a stance get one position, and those of a swing keep their own.
    """

    def __init__(self) -> None:
        super().__init__()
        self.cost_mlp = nn.Sequential(
            nn.Linear(4 * _CONTEXT_STEPS, _HIDDEN_WIDTH), nn.SiLU(), nn.Linear(_HIDDEN_WIDTH, 2)
        )

    def _compute_step_costs(
        self, points: Float[Tensor, "*batch sides 2 frames 3"]
    ) -> Float[Tensor, "*batch sides 2 steps"]:
        speeds = points[..., ::2].diff(dim=-2).norm(dim=-1)
        log_speeds = (speeds / _SPEED_UNIT + 0.1).log()
        signals = torch.cat([log_speeds, (points[..., 1:, 1] / _HEIGHT_UNIT).clamp(max=5) - 1], dim=-2)
        padded_signals = F.pad(signals.flatten(0, -3), (_CONTEXT_STEPS // 2,) * 2, mode="replicate")
        windows = padded_signals.unfold(-1, _CONTEXT_STEPS, 1).transpose(1, 2).flatten(2)
        log_costs = self.cost_mlp(windows).mT.reshape(speeds.shape) + 3 * log_speeds - 2
        return log_costs.clamp(max=3).exp() + speeds / _MAX_PLANTED_TRAVEL

    def forward(self, joints: Joints) -> Joints:
        """Return `joints` with planted feet. Each knee moves half as far as its ankle."""
        points = torch.stack([joints[..., _ANKLES, :], joints[..., _TOES, :]], dim=-2).movedim(-4, -2)
        total_costs = F.pad(self._compute_step_costs(points).cumsum(-1), (1, 0))
        # The clamp avoids denormal weights, which are slow on a CPU.
        weights = (total_costs[..., None] - total_costs[..., None, :]).square().clamp(max=30).neg().softmax(-1)
        horizontal_points = points[..., ::2]
        ankle_shifts, toe_shifts = (weights @ horizontal_points - horizontal_points).movedim(-2, -4).unbind(-2)
        shifts = torch.zeros_like(joints)
        shifts[..., _KNEES, ::2] = ankle_shifts / 2
        shifts[..., _ANKLES, ::2] = ankle_shifts
        shifts[..., _TOES, ::2] = toe_shifts
        return joints + shifts

"""`Guide`: dense joint targets for a model that generates one block at a time and cannot see later constraints."""

from dataclasses import dataclass, replace
from typing import Self

import numpy as np
import torch
from jaxtyping import Float
from torch import Tensor

from hhi_core.constraints.blending import BLEND_SECONDS
from hhi_core.constraints.constraint_set import ConstraintSet
from hhi_core.constraints.interpolation import spread_offsets
from hhi_core.constraints.points import Points, fit_heading, get_body_joint, rotate_about_y
from hhi_core.constraints.solving import plan_targets
from hhi_core.constraints.terms import DirectionTerm
from hhi_core.motion import BODY_JOINT_COUNT, Motion

_BASE_WEIGHT = 0.15
_POSE_WEIGHT = 0.5
_TARGET_WEIGHT = 2.0


@dataclass(frozen=True, eq=False)
class Guide:
    """A weighted target for each coordinate of the body joints. It is an objective for `steer`."""

    positions: Float[Tensor, "people frames 22 3"]
    weights: Float[Tensor, "people frames 22 3"]
    fps: float

    @classmethod
    def from_positions(cls, positions: Float[Tensor, "people frames 22 3"], fps: float) -> Self:
        """Return the guide that targets `positions` with equal weights."""
        return cls(positions.cpu(), torch.full(positions.shape, _BASE_WEIGHT), fps)

    @classmethod
    def from_constraints(cls, sample: Motion, constraints: ConstraintSet) -> Self:
        """Return the guide that leads from `sample`, which is placed on `constraints`, smoothly through them."""
        _, targets = plan_targets(sample, constraints, (), is_placed=True)
        guide = cls.from_positions(torch.tensor(targets.positions, dtype=torch.float32), sample.fps)
        for term in constraints.terms:
            if isinstance(term, DirectionTerm) or not term.axis_mask[1]:
                continue
            for person_index in term.bodies.unique().tolist():
                point_mask = term.bodies == person_index
                frames = term.frames[point_mask].unique().numpy()
                joints = sorted({*map(get_body_joint, term.joints[point_mask].unique().tolist())})
                decay = spread_offsets(
                    frames, np.ones((len(frames), 1, 1)), sample.num_frames, BLEND_SECONDS * sample.fps
                )
                weight = _POSE_WEIGHT if len(joints) == BODY_JOINT_COUNT else _TARGET_WEIGHT
                guide.weights[person_index, :, joints] += weight * torch.tensor(decay, dtype=torch.float32) ** 3
        return guide

    def align_start(self, joints: Float[Tensor, "people 22 3"]) -> Self:
        """Return the guide moved rigidly, so that its first frame is nearest to `joints`."""
        source_center, target_center = self.positions[:, 0].mean(dim=(0, 1)), joints.mean(dim=(0, 1))
        covariance = (self.positions[:, 0] - source_center).flatten(0, 1).T @ (joints - target_center).flatten(0, 1)
        angle = fit_heading(covariance)
        return replace(self, positions=rotate_about_y(self.positions - source_center, angle) + target_center)

    @property
    def person_count(self) -> int:
        """The number of people."""
        return len(self.positions)

    def crop(self, start: int, stop: int) -> Self:
        """Return the frames from `start` to `stop`. Frames outside the guide have no weight."""
        frames = torch.arange(start, stop)
        clamped_frames = frames.clamp(0, self.positions.shape[1] - 1)
        weights = self.weights[:, clamped_frames] * (frames == clamped_frames)[:, None, None]
        return replace(self, positions=self.positions[:, clamped_frames], weights=weights)

    def compute_loss(self, points: Points) -> Float[Tensor, " batch"]:
        """Return the weighted squared distance of `points` from the targets, per person and frame, in m²."""
        squared_errors = self.weights.to(points) * (points - self.positions.to(points)).square()
        return squared_errors.sum(dim=(-2, -1)).mean(dim=(1, 2))

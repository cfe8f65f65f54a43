"""Steer a rollout: the latents of each new span are optimised towards a guide, and become the next span's context."""

import math
from collections.abc import Callable
from copy import copy

import torch
import torch.nn.functional as F
from jaxtyping import Float
from torch import Tensor

from hhi_core.constraints import Guide, SteeringStage, project_onto_guide, steer
from hhi_core.features import FPS, Features, Layout
from intercmdm.codec import LatentTokens
from intercmdm.egocentric_rollout import Steering
from intercmdm.rollout import Rollout

Joints = Float[Tensor, "people frames 22 3"]
Decoder = Callable[[LatentTokens], Features]
GuideFunction = Callable[[Joints, int], Guide | None]
"""Maps the joints that the model proposes for a span, and its first frame's index, to its guide; None accepts them."""

_STAGE = SteeringStage(iterations=25, anchor_weight=0.002)
_DISTANCE_MARGIN = 0.3
_MAX_SEPARATION = 0.5
"""An action in which the distance between the people grows by more than this many metres has no distance limit."""


class BlockSteering:
    """A `Steering` for an egocentric rollout of one pair. Its decoder is linear, so the guide is solved exactly."""

    def __init__(self, layout: Layout, build_guide: GuideFunction, step_count: int) -> None:
        """Steer at the last of each block's `step_count` Euler steps, whose prediction becomes the block."""
        self._layout = layout
        self._build_guide = build_guide
        self._step_count = step_count
        self._call_count = 0

    def __call__(self, latents: LatentTokens, decode: Decoder, start_frame: int) -> LatentTokens:
        self._call_count += 1
        if self._call_count % self._step_count:
            return latents
        if (guide := self._build_guide(self._layout.compute_joints(decode(latents))[0], start_frame)) is None:
            return latents
        return project_onto_guide(
            latents, lambda latents: self._layout.compute_joints(decode(latents)), guide, _STAGE.anchor_weight
        )


def steer_window(
    layout: Layout, build_guide: GuideFunction, latents: LatentTokens, decode: Decoder, start_frame: int
) -> LatentTokens:
    """Return the `latents` of a window of one pair, optimised through the decoder towards their guide."""
    if (guide := build_guide(layout.compute_joints(decode(latents))[0], start_frame)) is None:
        return latents
    return steer(latents, lambda latents: layout.compute_joints(decode(latents)), guide, _STAGE)


class SteerableRollout(Rollout):
    """A sliding-window rollout with the `steer` hook of `EgocentricRollout`. It is called for each decoded span."""

    steer: Steering | None = None
    _generated_frame_count = 0

    def _decode_new_tokens(self, latents: LatentTokens) -> Features:
        if self.steer is not None:
            context, new_latents = latents.tensor_split([self._latents.shape[2]], dim=2)

            def decode(span_latents: LatentTokens) -> Features:
                # Decoding rebinds the attributes of the rollout and mutates none, so a shallow copy isolates it.
                return Rollout._decode_new_tokens(copy(self), torch.cat([context, span_latents], dim=2))

            latents = torch.cat([context, self.steer(new_latents, decode, self._generated_frame_count)], dim=2)
        features = super()._decode_new_tokens(latents)
        self._generated_frame_count += features.shape[2]
        return features


def compute_distance_limits(joints: Joints) -> Float[Tensor, " frames"]:
    """Return, for each frame, the largest distance between the pelvises that the sample `joints` of an action allows.

    The last value also applies to later frames.
    """
    distances = (joints[0, :, 0] - joints[1, :, 0])[:, ::2].norm(dim=-1)
    if distances[-1] - distances[: len(distances) // 2 + 1].min() > _MAX_SEPARATION and distances[-1] > distances[0]:
        return distances.new_full((1,), math.inf)
    return distances.flip(0).cummax(dim=0).values.flip(0)[: len(distances) // 2 + 1] + _DISTANCE_MARGIN


def build_following_guide(
    max_distances: Float[Tensor, " limit_frames"], joints: Joints, start_frame: int
) -> Guide | None:
    """Return the guide that keeps the second person of `joints` within `max_distances` of the first, if it is not."""
    frames = torch.arange(start_frame, start_frame + joints.shape[1]).clamp(max=len(max_distances) - 1)
    offsets = (joints[1, :, 0] - joints[0, :, 0]) * joints.new_tensor([1, 0, 1])
    shifts = -F.normalize(offsets, dim=-1) * (offsets.norm(dim=-1) - max_distances[frames].to(joints)).relu()[:, None]
    if shifts.norm(dim=-1).max() < 0.01:
        return None
    return Guide.from_positions(torch.stack([joints[0], joints[1] + shifts[:, None]]), FPS)

"""Recentring of a moving pair, which keeps the model's input near the origin, as in training.

The functions take *world features*, whose positions and velocities are in the world frame.
"""

from dataclasses import dataclass

import torch
import torch.nn.functional as F
from jaxtyping import Bool, Float
from torch import Tensor

from hhi_core.features import CanonicalTransform, Features, Layout, Tracks

MAX_PARTNER_DISTANCE = 6.0
"""The distance between the people in the model's input is clamped to this value, in metres."""
_FLOOR_TOLERANCE = 0.05
"""The largest distance, in metres, at which a clip is considered to stand on the current floor."""

PersonScalars = Float[Tensor, "batch people"]


def canonical_to_world(features: Features, transform: CanonicalTransform, layout: Layout) -> Features:
    """Apply `transform` to the positions and velocities of the canonical `features`."""
    return transform.rotate_to_world(transform.to_world(features), layout.velocity_channels)


def tracks_to_world_features(tracks: Tracks, layout: Layout) -> Features:
    """Return world features for every frame of `tracks`. The last frame repeats the previous velocity."""
    tracks = torch.cat([tracks, 2 * tracks[..., -1:, :] - tracks[..., -2:-1, :]], dim=-2)
    return canonical_to_world(layout.tracks_to_features(tracks), layout.compute_canonical_transform(tracks), layout)


def offset_heights(features: Features, heights: PersonScalars, layout: Layout) -> Features:
    """Return a copy of `features` with each person's positions raised by `heights`, in metres."""
    features = features.clone()
    features[..., layout.position_channels][..., 1::3] += heights[..., None, None]
    return features


def compute_min_joint_height(features: Features, layout: Layout) -> PersonScalars:
    """Return each person's minimum joint height over all frames of `features`, in metres."""
    return layout.compute_joints(features)[..., 1].amin(dim=(-2, -1))


def select_floor_height(features: Features, default_height: Tensor, layout: Layout) -> Float[Tensor, "batch 1"]:
    """Return the height of the lowest joint in `features`, or `default_height` if it is within `_FLOOR_TOLERANCE`."""
    min_height = compute_min_joint_height(features, layout).amin(dim=1, keepdim=True)
    return torch.where((min_height - default_height).abs() > _FLOOR_TOLERANCE, min_height, default_height)


@dataclass(frozen=True)
class RecenteredFeatures:
    """Features canonicalised like the start of a training clip, with their canonical-to-world transform."""

    features: Features
    transform: CanonicalTransform
    heights: PersonScalars
    """Each person's vertical drift above the floor, in metres. It is removed, and is not part of `transform`."""


def recenter_features(
    world_features: Features, floor_height: Float[Tensor, "batch 1"], layout: Layout, *, per_person: bool = False
) -> RecenteredFeatures:
    """Convert `world_features` to the first person's canonical frame or, if `per_person`, to each person's own.

    Each person is translated vertically so that their lowest joint is `floor_height` metres high.
    """
    tracks = layout.features_to_tracks(torch.cat([world_features, world_features[:, :, -1:]], dim=2))
    tracks[:, :, -1, layout.position_channels] += world_features[:, :, -1, layout.velocity_channels]
    heights = compute_min_joint_height(tracks, layout) - floor_height
    tracks = offset_heights(tracks, -heights, layout)
    root_positions = layout.compute_joints(tracks[:, :, 0])[:, :, 0] * tracks.new_tensor([1, 0, 1])
    partner_offsets = (root_positions - root_positions[:, :1]) * (not per_person)
    excess_distances = (partner_offsets.norm(dim=-1, keepdim=True) - MAX_PARTNER_DISTANCE).clamp(min=0)
    excess_offsets = F.normalize(partner_offsets, dim=-1) * excess_distances
    scenes = (
        CanonicalTransform(0 * heights, excess_offsets, layout.position_channels)
        .to_canonical(tracks)
        .unsqueeze(2 if per_person else 1)
    )
    scene_transform = layout.compute_canonical_transform(scenes)
    transform = CanonicalTransform(
        scene_transform.heading.flatten(1),
        scene_transform.origins.flatten(1, 2) + excess_offsets,
        layout.position_channels,
    )
    return RecenteredFeatures(layout.tracks_to_features(scenes).flatten(1, 2), transform, heights)


def compute_drift(old_transform: CanonicalTransform, new_transform: CanonicalTransform) -> PersonScalars:
    """Return the horizontal distance from `old_transform` to `new_transform` in metres, plus about the yaw in rad."""
    distance = (new_transform.origins - old_transform.origins)[..., ::2].norm(dim=-1)
    chord_length = 2 * ((new_transform.heading - old_transform.heading) / 2).sin().abs()
    return distance + chord_length


def select_per_person(mask: Bool[Tensor, "batch people"], true_values: Tensor, false_values: Tensor) -> Tensor:
    """Return `true_values` for the people in `mask` and `false_values` for the others, broadcasting trailing axes."""
    return torch.where(mask.view(*mask.shape, *[1] * (true_values.ndim - 2)), true_values, false_values)

"""Move characters apart where their trunks, being bulkier than the source's, would overlap."""

from collections.abc import Sequence
from dataclasses import replace
from itertools import combinations

import numpy as np
from jaxtyping import Float
from scipy.ndimage import gaussian_filter1d, maximum_filter1d

from hhi_core.characters.skin import Segment, Skin
from hhi_core.motion import Motion, normalize_vectors

_SAMPLING_FPS = 5
_SMOOTHING_SECONDS = 0.5
# In metres. Two probes face each other if their offset across the line between the people is below the first value.
_FACING_RADIUS = 0.08
_MAX_CLEARANCE = 0.1
# The direction from one person to the other is undefined when one is above the other.
_HORIZONTAL_DISTANCE_RANGE = (0.08, 0.16)


def _measure_clearances(
    pair: Motion, skins: Sequence[Skin], directions: Float[np.ndarray, "frames 3"]
) -> Float[np.ndarray, " frames"]:
    """Return how far the first trunk of `pair` can move along `directions` before it touches the second."""
    axes = np.stack(
        [directions, np.cross(directions, [0, 1, 0]), np.broadcast_to([0, 1, 0], directions.shape)], axis=-1
    )
    probe_masks = [np.isin(skin.probe_parts // 2, (Segment.TRUNK, Segment.HEAD)) for skin in skins]
    first_points, second_points = (
        skin.probes.pose(joints, rotations)[:, mask] @ axes.astype(np.float32)
        for skin, mask, joints, rotations in zip(skins, probe_masks, pair.joints, pair.world_rotations, strict=True)
    )
    # Two heads can lean apart, so they do not count.
    is_head = [skin.probe_parts[mask] // 2 == Segment.HEAD for skin, mask in zip(skins, probe_masks, strict=True)]
    squared_radii = ~np.outer(*is_head) * (_FACING_RADIUS * max(skin.scale for skin in skins)) ** 2
    clearances = []
    for first, second in zip(first_points, second_points, strict=True):
        gaps, lateral_offsets, vertical_offsets = second.T.copy()[:, None] - first.T[:, :, None]
        clearances.append(gaps[lateral_offsets**2 + vertical_offsets**2 < squared_radii].min(initial=np.inf))
    return np.array(clearances)


def separate_trunks(source: Motion, source_skins: Sequence[Skin], target: Motion, skins: Sequence[Skin]) -> Motion:
    """Return `target` with each pair moved apart horizontally until its trunks are as clear as those of `source`.

    The solver cannot do this, because it only detects points near a surface.
    """
    frame_step = max(1, round(source.fps / _SAMPLING_FPS))
    frame_indices = np.arange(0, source.num_frames, frame_step)
    smoothing_samples = _SMOOTHING_SECONDS * source.fps / frame_step
    joints = target.joints.copy()
    for people in map(list, combinations(range(source.num_people), 2)):
        offsets = np.diff(source.joints[people, :, 0], axis=0)[0] * [1, 0, 1]
        directions = normalize_vectors(offsets, np.eye(3)[0])
        source_clearances, clearances = (
            _measure_clearances(
                clip.select(*people).at(frame_indices), [clip_skins[i] for i in people], directions[frame_indices]
            )
            for clip, clip_skins in ((source, source_skins), (target, skins))
        )
        shortfalls = ((source_clearances / 2).clip(max=_MAX_CLEARANCE) - clearances).clip(0)
        shortfalls *= np.interp(np.linalg.norm(offsets[frame_indices], axis=1), _HORIZONTAL_DISTANCE_RANGE, (0, 1))
        shortfalls = maximum_filter1d(shortfalls, 2 * round(1.5 * smoothing_samples) + 1)
        shortfalls = gaussian_filter1d(shortfalls, smoothing_samples)
        shifts = np.interp(np.arange(source.num_frames), frame_indices, shortfalls)[:, None] * directions
        shifts = gaussian_filter1d(shifts, frame_step, axis=0)
        joints[people] += np.array([-0.5, 0.5])[:, None, None, None] * shifts[:, None]
    return replace(target, joints=joints)

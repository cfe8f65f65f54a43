"""Process a long clip in overlapping windows, so that peak memory does not grow with its length."""

from collections.abc import Callable, Iterable
from dataclasses import replace
from itertools import pairwise

import numpy as np
from jaxtyping import Float

from hhi_core.motion.clip import Motion, concatenate_motions
from hhi_core.motion.rotations import slerp

_MAX_WINDOW_FRAMES = 600
_OVERLAP_FRAMES = 60


def blend_motions(
    outgoing_window: Motion, incoming_window: Motion, blend_weights: Float[np.ndarray, " frames"]
) -> Motion:
    """Interpolate each frame's poses from `outgoing_window` (a weight of 0) to `incoming_window` (1)."""
    skeleton = outgoing_window.skeleton
    rotations = slerp(outgoing_window.rotations, incoming_window.rotations, blend_weights[:, None])
    outgoing_offsets = skeleton.compute_local_offsets(outgoing_window.joints, outgoing_window.world_rotations)
    incoming_offsets = skeleton.compute_local_offsets(incoming_window.joints, incoming_window.world_rotations)
    offsets = outgoing_offsets + blend_weights[:, None, None] * (incoming_offsets - outgoing_offsets)
    joints = skeleton.compute_positions(offsets, skeleton.to_world(rotations))
    objects = [
        replace(
            outgoing_object,
            positions=outgoing_object.positions
            + blend_weights[:, None] * (incoming_object.positions - outgoing_object.positions),
            rotations=slerp(outgoing_object.rotations, incoming_object.rotations, blend_weights),
        )
        for outgoing_object, incoming_object in zip(outgoing_window.objects, incoming_window.objects, strict=True)
    ]
    return replace(outgoing_window, joints=joints, rotations=rotations, objects=objects)


def _blend_overlap(outgoing_window: Motion, incoming_window: Motion) -> Motion:
    # A window is least accurate at its boundary, so only the middle half of the overlap is blended.
    blend_weights = np.interp(np.arange(_OVERLAP_FRAMES), [_OVERLAP_FRAMES / 4, 3 * _OVERLAP_FRAMES / 4], [0, 1])
    return blend_motions(outgoing_window, incoming_window, blend_weights * blend_weights * (3 - 2 * blend_weights))


def compute_window_ranges(frame_count: int) -> list[tuple[int, int]]:
    """Return the `(start, stop)` range of each overlapping window of a clip of `frame_count` frames."""
    window_count = max(1, -(-(frame_count - _OVERLAP_FRAMES) // (_MAX_WINDOW_FRAMES - _OVERLAP_FRAMES)))
    start_frames = np.linspace(0, frame_count - _OVERLAP_FRAMES, window_count + 1).round().astype(int).tolist()
    return [(start, next_start + _OVERLAP_FRAMES) for start, next_start in pairwise(start_frames)]


def blend_windows(windows: Iterable[Motion]) -> Motion:
    """Cross-fade `windows`, one for each range of `compute_window_ranges`, into one clip."""
    first_window, *remaining_windows = windows
    segments = [first_window]
    for window in remaining_windows:
        previous_window = segments.pop()
        segments += [
            previous_window.crop(0, -_OVERLAP_FRAMES),
            _blend_overlap(previous_window.crop(-_OVERLAP_FRAMES), window.crop(0, _OVERLAP_FRAMES)),
        ]
        segments.append(window.crop(_OVERLAP_FRAMES))
    return concatenate_motions(segments)


def solve_motion_in_windows(frame_count: int, solve_window: Callable[[int, int], Motion]) -> Motion:
    """Call `solve_window(start, stop)` for each window of a clip of `frame_count` frames, and blend the results."""
    return blend_windows(solve_window(*frame_range) for frame_range in compute_window_ranges(frame_count))

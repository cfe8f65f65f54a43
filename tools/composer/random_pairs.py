"""Draw pairs of unrelated single-person windows, and standing wrestling clips, as training data for the VAEs."""

from collections import defaultdict
from collections.abc import Iterator
from dataclasses import replace

import numpy as np

from hhi_core.motion import X_AXIS, Z_AXIS, Motion, merge_people

from .captured import VAE_CAPTION
from .cycles import sample_motion
from .sources import SINGLE_PERSON_SETS, SourceClip, Sources
from .tracks import HORIZONTAL_MASK, build_yaw_rotations

MIN_FRAMES, MAX_FRAMES = 90, 135
MIN_SHORT_CLIP_FRAMES = 24
MAX_FOOT_SLIDE = 0.3
"""In metres per second. A keyed gait that exceeds it runs in place."""
MAX_FLOOR_DISTANCE = 0.1
MAX_PAIR_DISTANCE = 5.0

FrameRange = tuple[SourceClip, int, int]


def place_person(motion: Motion, position: np.ndarray, heading: float, frame: int = 0) -> Motion:
    """Move `motion` so that at `frame` person 0 is above `position`, facing `heading` radians from +Z towards +X."""
    left = motion.rotations[0, frame, 0] @ X_AXIS
    turn = build_yaw_rotations(heading - np.arctan2(-left[2], left[0]))
    return motion.moved(turn, (position - turn @ motion.joints[0, frame, 0]) * HORIZONTAL_MASK)


def is_usable(clip: SourceClip) -> bool:
    """Return whether `clip` has one person who stays on the floor and does not slide."""
    return (
        clip.set_name in SINGLE_PERSON_SETS
        and not clip.flags
        and float(clip.columns.get("foot_slide_m_s") or 0) <= MAX_FOOT_SLIDE
        and abs(float(clip.columns.get("lowest_m") or 0)) <= MAX_FLOOR_DISTANCE
    )


def group_ranges_by_description(sources: Sources) -> list[list[FrameRange]]:
    """Return the usable frame ranges, grouped so that the many takes of one description count once."""
    groups = defaultdict(list)
    for clip in filter(is_usable, sources.index.values()):
        # These two sets hold the strikes and the reactions, which are short and start and end at rest.
        min_frames = MIN_SHORT_CLIP_FRAMES if clip.set_name in ("accad", "mesh2motion") else MIN_FRAMES
        for start, stop in clip.valid_ranges:
            if stop - start >= min_frames:
                groups[clip.description.lower()].append((clip, start, stop))
    return list(groups.values())


def extend_by_reversal(motion: Motion, frame_count: int) -> Motion:
    """Return `frame_count` frames of `motion` played forwards and backwards in turn."""
    return motion.at(np.pad(np.arange(motion.num_frames), (0, frame_count), mode="reflect")[:frame_count])


def draw_window(sources: Sources, groups: list[list[FrameRange]], frame_count: int, rng: np.random.Generator) -> Motion:
    """Return `frame_count` frames of a random range of a random group, mirrored with probability 0.5."""
    group = groups[rng.integers(len(groups))]
    clip, start, stop = group[rng.integers(len(group))]
    start = int(rng.integers(start, max(start, stop - frame_count) + 1))
    motion = sources.load_clip(clip.name, start, min(stop, start + frame_count))
    if motion.num_frames < frame_count:
        motion = extend_by_reversal(motion, frame_count)
    return motion.mirror() if rng.random() < 0.5 else motion


def iter_random_pairs(sources: Sources, seed: int, count: int) -> Iterator[tuple[str, Motion]]:
    """Yield the names and motions of `count` pairs who are 0.5 to 3 m apart at the middle frame."""
    groups = group_ranges_by_description(sources)
    rng = np.random.default_rng(seed)
    index = 0
    while index < count:
        frame_count = int(rng.integers(MIN_FRAMES, MAX_FRAMES + 1))
        # Half of the pairs roughly face each other, as in most interactions.
        spread = rng.choice([0.4, np.pi])
        people = [
            place_person(
                draw_window(sources, groups, frame_count, rng),
                distance * Z_AXIS,
                heading + rng.uniform(-spread, spread),
                frame_count // 2,
            )
            for distance, heading in ((0, 0), (rng.triangular(0.5, 0.8, 3), np.pi))
        ]
        pair = replace(merge_people(people), captions=VAE_CAPTION)
        if np.linalg.norm(pair.joints[0, :, 0] - pair.joints[1, :, 0], axis=-1).max() <= MAX_PAIR_DISTANCE:
            yield f"{index:02}", pair
            index += 1


def iter_clinches(sources: Sources) -> Iterator[tuple[str, Motion]]:
    """Yield the standing GrappleMap transitions without bad frames, played forwards and back over `MIN_FRAMES`."""
    for clip in sources.index.values():
        if clip.set_name == "grapplemap" and clip.columns["category"] == "standing" and not clip.bad_ranges:
            times = (clip.frame_count - 1) * np.sin(np.linspace(0, np.pi, MIN_FRAMES)) ** 2
            yield clip.name, replace(sample_motion(sources[clip.name], times), captions=VAE_CAPTION)

"""Cut CMU's two-person takes into the clips of each captured action, and into windows for the VAEs."""

import tomllib
from collections.abc import Iterator
from dataclasses import dataclass, field, replace
from pathlib import Path

import numpy as np

from hhi_core.motion import Motion

from .cycles import repeat_cycle, sample_motion
from .sources import SourceClip, Sources, read_table

METADATA_DIRECTORY = Path(__file__).parents[1] / "cmu"
SPLIT_BY_TAKE = {row["take"]: row["split"] for row in read_table(METADATA_DIRECTORY / "held_out.tsv")}
"""The split of each held-out take. Every other take is in the training split."""
MAX_UNSPLIT_FRAMES = 230
"""A take of at most this many frames shows one event, and is not split into windows."""
WINDOW_FRAMES = 120
MIN_FRAMES = 40
MAX_FRAMES = 135
MAX_TRAINING_WINDOWS = 2
MAX_HELD_OUT_WINDOWS = 6
CLIPS_PER_ACTION = 16
MIN_GAIT_PERIOD = 26
VAE_CAPTION = "two people move"

Window = tuple[str, int, int]
"""A take, a start frame and an exclusive stop frame."""


@dataclass(frozen=True)
class CapturedAction:
    """One table of tools/cmu/captions.toml, whose header describes the keys."""

    takes: list[str]
    captions: list[str]
    swapped: list[str] = field(default_factory=list)
    is_gait: bool = False
    windows: list[Window] = field(default_factory=list)


def load_captured_actions() -> dict[str, CapturedAction]:
    """Return the captured actions by name."""
    tables = tomllib.loads((METADATA_DIRECTORY / "captions.toml").read_text(encoding="utf-8"))
    return {name: CapturedAction(**table) for name, table in tables.items()}


def find_windows(clip: SourceClip, *, keep_whole: bool = False) -> list[Window]:
    """Return a short take's valid ranges, or with `keep_whole` all of it, or parts of a long take's valid ranges."""
    if clip.frame_count <= MAX_UNSPLIT_FRAMES:
        if keep_whole:
            return [(clip.name, 0, clip.frame_count)]
        return [(clip.name, start, stop) for start, stop in clip.valid_ranges if stop - start >= MIN_FRAMES]
    return [
        (clip.name, int(first_frame), int(first_frame) + WINDOW_FRAMES)
        for start, stop in clip.valid_ranges
        if stop - start >= WINDOW_FRAMES
        for first_frame in np.linspace(start, stop - WINDOW_FRAMES, round((stop - start) / WINDOW_FRAMES))
    ]


def select_windows(action: CapturedAction, sources: Sources, split: str, max_count: int) -> list[Window]:
    """Return at most `max_count` evenly spaced windows of the takes of `action` that are in `split`."""
    takes = [take for take in action.takes if SPLIT_BY_TAKE.get(take, "train") == split]
    windows = [window for take in takes for window in find_windows(sources.index[take], keep_whole=split == "train")]
    count = min(max_count, len(windows))
    return [windows[int((index + 0.5) * len(windows) / count)] for index in range(count)]


def load_window(action: CapturedAction, sources: Sources, window: Window) -> Motion:
    """Return the captioned `window`, with the actor as person 0 and any bad frames interpolated."""
    take, start, stop = window
    motion = replace(sources.load_clip(take, start, stop), captions=action.captions)
    valid_frames = np.concatenate([np.arange(*frame_range) for frame_range in sources.index[take].valid_ranges])
    valid_frames = valid_frames[(valid_frames >= start) & (valid_frames < stop)] - start
    if len(valid_frames) < motion.num_frames:
        times = np.interp(np.arange(motion.num_frames), valid_frames, np.arange(len(valid_frames)))
        motion = sample_motion(motion.at(valid_frames), times)
    return motion.select(1, 0) if take in action.swapped else motion


def vary_timing(motion: Motion, rng: np.random.Generator) -> Motion:
    """Return `motion` with up to 5% trimmed from each end and the tempo changed by up to 10%.

    A clip that would be longer than `MAX_FRAMES` is sped up further.
    """
    start, stop = (motion.num_frames - 1) * (np.array([0, 1]) + rng.uniform(0, 0.05, 2) * [1, -1])
    frame_count = round(min(stop - start, MAX_FRAMES / 1.1) * rng.uniform(0.9, 1.1))
    return sample_motion(motion, np.linspace(start, stop, frame_count))


def iter_held_out_clips(action: CapturedAction, sources: Sources) -> Iterator[tuple[str, Motion]]:
    """Yield the name and the unmodified motion of each validation and test window of `action`."""
    for split in ("val", "test"):
        for window in select_windows(action, sources, split, MAX_HELD_OUT_WINDOWS):
            yield f"{window[0]}@{window[1]:04}", load_window(action, sources, window)


def iter_training_clips(action: CapturedAction, sources: Sources) -> Iterator[tuple[str, Motion]]:
    """Yield the names and motions of `CLIPS_PER_ACTION` variants of a few training windows of `action`."""
    prototypes = []
    for window in action.windows or select_windows(action, sources, "train", MAX_TRAINING_WINDOWS):
        motion = load_window(action, sources, window)
        if action.is_gait:
            motion = repeat_cycle(motion, WINDOW_FRAMES, MIN_GAIT_PERIOD)
        prototypes.append((window, motion))
    if len(prototypes) <= 2:
        prototypes += [(window, motion.mirror()) for window, motion in prototypes]
    rng = np.random.default_rng(0)
    for index in range(CLIPS_PER_ACTION):
        (take, start, _), motion = prototypes[index % len(prototypes)]
        yield f"{take}@{start:04}_{index:02}", vary_timing(motion, rng)


def iter_captured_clips(action: CapturedAction, sources: Sources) -> Iterator[tuple[str, Motion]]:
    """Yield the training clips of `action`, and then its held-out clips."""
    yield from iter_training_clips(action, sources)
    yield from iter_held_out_clips(action, sources)


def iter_vae_windows(sources: Sources) -> Iterator[tuple[str, Motion]]:
    """Yield every window of every training take, in each combination of mirrored and swapped."""
    for clip in sources.index.values():
        if clip.set_name == "cmu_pairs_full_rate" and clip.name not in SPLIT_BY_TAKE:
            for take, start, stop in find_windows(clip):
                motion = replace(sources.load_clip(take, start, stop), captions=VAE_CAPTION)
                for suffix, variant in (("", motion), ("_mirrored", motion.mirror())):
                    yield f"{take}@{start:04}{suffix}", variant
                    yield f"{take}@{start:04}{suffix}_swapped", variant.select(1, 0)

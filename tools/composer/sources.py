"""Look up the clips of the packed motion sets by name. docs/starter-data.md describes the sets and their format."""

import csv
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path

import numpy as np
from jaxtyping import Float, Int

from hhi_core.errors import InputError
from hhi_core.motion import Motion, merge_people

FPS = 30
SINGLE_PERSON_SETS = ("cmu_full", "accad", "rocketbox", "mesh2motion")
TWO_PERSON_SETS = ("grapplemap", "cmu_pairs_full_rate")
METRES_PER_POSITION_UNIT = 0.0005
METRES_PER_REST_UNIT = 0.0001
RADIANS_PER_ROTATION_UNIT = 0.003


def read_table(path: Path) -> list[dict[str, str]]:
    """Return the rows of the TSV file at `path`, keyed by column name."""
    with path.open(newline="", encoding="utf-8") as file:
        return list(csv.DictReader(file, delimiter="\t", quoting=csv.QUOTE_NONE))


@dataclass(frozen=True)
class SourceClip:
    """One row of a set's index.tsv."""

    set_name: str
    shard_path: Path
    columns: dict[str, str]

    @property
    def name(self) -> str:
        """The clip's name, which is unique across the sets."""
        return self.columns["clip"]

    @property
    def frame_count(self) -> int:
        """The number of frames."""
        return int(self.columns["frames"])

    @property
    def description(self) -> str:
        """The source's description, which may be empty."""
        return self.columns["description"]

    @property
    def flags(self) -> str:
        """The defects that the index lists, such as "raised", or an empty string."""
        return self.columns.get("flags", "")

    @cached_property
    def bad_ranges(self) -> list[tuple[int, int]]:
        """The (start, stop) frame ranges that contain a discontinuity. `stop` is exclusive."""
        spans = [span.split("-") for span in self.columns["bad_frames"].split(",") if span]
        return [(int(span[0]), int(span[-1]) + 1) for span in spans]

    @cached_property
    def valid_ranges(self) -> list[tuple[int, int]]:
        """The non-empty (start, stop) frame ranges between `bad_ranges`."""
        bounds = [0, *(bound for bad_range in self.bad_ranges for bound in bad_range), self.frame_count]
        return [(start, stop) for start, stop in zip(bounds[::2], bounds[1::2], strict=True) if stop > start]


@dataclass(frozen=True)
class Shard:
    """The decoded arrays of one .npz file."""

    channels: dict[str, Int[np.ndarray, "people 23 3 frames"]]
    """The quantized pelvis position and the 22 rotation vectors, by clip name."""
    rest_joints: dict[str, Float[np.ndarray, "people 52 3"]]
    finger_pose: Float[np.ndarray, "30 3"]


def read_shard(path: Path) -> Shard:
    """Decode the zigzag-coded second differences in the file at `path`."""
    with np.load(path) as arrays:
        codes = arrays["low"] + 256 * arrays["high"].astype(np.uint16)
        channels = ((codes >> 1) ^ -(codes & 1)).view(np.int16).cumsum(-1, dtype=np.int16).cumsum(-1, dtype=np.int16)
        names = arrays["clip"].tolist()
        return Shard(
            dict(zip(names, np.split(channels, arrays["frames"].cumsum()[:-1], axis=-1), strict=True)),
            dict(zip(names, arrays["rest"] * METRES_PER_REST_UNIT, strict=True)),
            arrays["fingers"],
        )


class Sources(Mapping[str, Motion]):
    """A mapping from clip name to `Motion`. A shard is decoded when one of its clips is first requested."""

    def __init__(self, index: dict[str, SourceClip]) -> None:
        self.index = index
        self._shards: dict[Path, Shard] = {}

    def __getitem__(self, name: str) -> Motion:
        if name not in self.index:
            raise KeyError(name)
        return self.load_clip(name)

    def __contains__(self, name: object) -> bool:
        return name in self.index

    def __iter__(self) -> Iterator[str]:
        return iter(self.index)

    def __len__(self) -> int:
        return len(self.index)

    def load_clip(self, name: str, start: int = 0, stop: int | None = None) -> Motion:
        """Return the frames from `start` to `stop` (exclusive) of the clip `name`, converting only those frames."""
        if name not in self.index:
            raise InputError(f"no source set has a clip named {name!r}; see the clip column of each index.tsv")
        clip = self.index[name]
        stop = clip.frame_count if stop is None else stop
        if not 0 <= start < stop <= clip.frame_count:
            raise InputError(f"frames {start} to {stop} are not a range within the {clip.frame_count} frames of {name}")
        if clip.shard_path not in self._shards:
            self._shards[clip.shard_path] = read_shard(clip.shard_path)
        shard = self._shards[clip.shard_path]
        finger_poses = np.broadcast_to(shard.finger_pose, (stop - start, 30, 3))
        people_channels = shard.channels[name][..., start:stop].transpose(0, 3, 1, 2)
        return merge_people(
            [
                Motion.from_poses(
                    np.concatenate([channels[:, 1:] * RADIANS_PER_ROTATION_UNIT, finger_poses], axis=1),
                    channels[:, 0] * METRES_PER_POSITION_UNIT,
                    rest_joints,
                    FPS,
                )
                for channels, rest_joints in zip(people_channels, shard.rest_joints[name], strict=True)
            ]
        )


def load_sources(directory: Path | str) -> Sources:
    """Read the index of each set in `directory`, which has one subdirectory per set."""
    index = {}
    for set_name in (*SINGLE_PERSON_SETS, *TWO_PERSON_SETS):
        index_path = Path(directory, set_name, "index.tsv")
        if not index_path.is_file():
            raise InputError(f"{index_path} does not exist; docs/starter-data.md describes the layout of the sources")
        for row in read_table(index_path):
            index[row["clip"]] = SourceClip(set_name, index_path.with_name(row.get("shard", f"{set_name}.npz")), row)
    return Sources(index)

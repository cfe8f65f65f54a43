"""Read and write BVH files.

Euler angles are in degrees and compose in the listed order. Position channels replace a joint's OFFSET.
"""

import re
import warnings
from collections.abc import Iterator
from dataclasses import dataclass, field
from itertools import chain, pairwise
from pathlib import Path
from typing import Any

import numpy as np
from jaxtyping import Float

from hhi_core.errors import InputError
from hhi_core.files import read_text
from hhi_core.formats.bones import compute_translation_mask, get_bone_names
from hhi_core.formats.channels import ChannelValues, Offsets, Rotations, channels_to_motion, euler_to_rotmats
from hhi_core.formats.coordinates import TO_Y_UP, frame_time_to_fps, transform_coordinates
from hhi_core.formats.euler import compute_continuous_euler_angles
from hhi_core.formats.options import BoneNaming, RotationOrder, UpAxis
from hhi_core.formats.text import CORRUPT_FILE_HINT, MAX_FILE_MEGABYTES, parse_float
from hhi_core.motion.clip import MAX_FPS, MAX_JOINTS, MIN_FPS, Motion, check_clip_size
from hhi_core.motion.rotations import Y_AXIS
from hhi_core.motion.skeleton import Skeleton
from hhi_core.settings import require

_CHANNEL_NAMES = [axis + channel_type for channel_type in ("position", "rotation") for axis in "xyz"]
_KEYWORD_PATTERN = re.compile(r"^[ \t]*(ROOT|JOINT)\s[^{\n]*|([{}])|\b(OFFSET|CHANNELS|End)\b", re.I | re.M)
_MOTION_HEADER_PATTERN = re.compile(r"^[ \t]*MOTION\s+Frames\s*:\s*(\d{1,12})\s+Frame\s+Time\s*:\s*(\S+)", re.I | re.M)
# Both limits are well above what a hierarchy of `MAX_JOINTS` joints needs.
_MAX_HIERARCHY_LENGTH = 2**23
_MAX_STATEMENTS = 12 * MAX_JOINTS


@dataclass
class BvhJoint:
    """One ROOT or JOINT block of the hierarchy."""

    name: str
    parent: int
    offset: list[float] = field(default_factory=list)
    channels: list[str] = field(default_factory=list)


def _iter_statements(hierarchy: str) -> Iterator[tuple[str, list[str]]]:
    """Yield each lower-case keyword or brace of `hierarchy` with its tokens. Names may hold spaces and keywords."""
    for statement_index, (match, next_match) in enumerate(
        pairwise(chain(_KEYWORD_PATTERN.finditer(hierarchy), [None]))
    ):
        assert match is not None and match.lastindex is not None
        require(
            statement_index < _MAX_STATEMENTS, f"its hierarchy is over the limit of {MAX_JOINTS} joints; export fewer"
        )
        tokens = hierarchy[match.end(match.lastindex) : next_match.start() if next_match else None].split()
        yield match[match.lastindex].lower(), tokens


def _parse_hierarchy(hierarchy: str) -> list[BvhJoint]:
    joints: list[BvhJoint] = []
    open_blocks: list[int | None] = []  # None marks an End Site.
    previous_keyword = ""
    for keyword, tokens in _iter_statements(hierarchy):
        joint_index = open_blocks[-1] if open_blocks else None
        if (keyword == "{") != (previous_keyword in ("root", "joint", "end")):
            location = f"near {joints[-1].name[:40]}" if joints else "at its start"
            raise InputError(f"the hierarchy lacks a brace or a JOINT line {location}; {CORRUPT_FILE_HINT}")
        if keyword in ("root", "joint"):
            if joints and joint_index is None:
                raise InputError("it holds more than one skeleton; export one file for each person")
            joints.append(BvhJoint(" ".join(tokens), -1 if joint_index is None else joint_index))
        elif keyword == "{":
            open_blocks.append(None if previous_keyword == "end" else len(joints) - 1)
        elif keyword == "}":
            require(bool(open_blocks), f"the hierarchy has an unmatched closing brace; {CORRUPT_FILE_HINT}")
            open_blocks.pop()
        elif keyword == "offset" and joint_index is not None:
            if len(tokens) != 3 or joints[joint_index].offset:
                raise InputError(f"the OFFSET of {joints[joint_index].name} is not three numbers; {CORRUPT_FILE_HINT}")
            joints[joint_index].offset = [parse_float(token) for token in tokens]
        elif keyword == "channels" and joint_index is not None:
            channels = [token.lower() for token in tokens[1:]]
            are_channels_valid = len(set(channels) & set(_CHANNEL_NAMES)) == len(channels)
            if tokens[:1] != [str(len(channels))] or not are_channels_valid or joints[joint_index].channels:
                raise InputError(f"the CHANNELS of {joints[joint_index].name} are malformed; {CORRUPT_FILE_HINT}")
            joints[joint_index].channels = channels
        previous_keyword = keyword
    check_clip_size(1, 1, len(joints))
    require(not open_blocks, f"the hierarchy has an unmatched opening brace; {CORRUPT_FILE_HINT}")
    for joint in joints:
        require(bool(joint.offset) or joint.parent < 0, f"{joint.name} has no OFFSET; {CORRUPT_FILE_HINT}")
    return joints


def _parse_channel_values(text: str, start_index: int, frame_count: int, channel_count: int) -> ChannelValues:
    """Parse the MOTION section, which starts at `start_index` in `text`.

    A frame may span several lines and a line may hold several whole frames. Any other line that crosses a frame
    boundary is an error.
    """
    require(not text.endswith("-"), f"truncated: it ends after the sign of a number; {CORRUPT_FILE_HINT}")
    # The text length bounds the allocation. One extra frame fits, since some exporters declare the last frame index.
    channel_values = np.empty(min((frame_count + 1) * channel_count, len(text) // 2))
    value_count = 0
    for line in re.compile(r"\S.*").finditer(text, start_index):
        try:
            line_values = np.fromstring(line[0], sep=" ")
        except ValueError:
            line_values = np.array([parse_float(token[0]) for token in re.finditer(r"\S+", line[0])])
        channel_index = value_count % channel_count
        end_index = value_count + len(line_values)
        if channel_index + len(line_values) > channel_count and (channel_index or end_index % channel_count):
            raise InputError(
                f"frame {value_count // channel_count} does not have {channel_count} values, one per channel; "
                f"{CORRUPT_FILE_HINT}"
            )
        if end_index > len(channel_values):
            raise InputError(f"it declares {frame_count} frames but holds more; correct its Frames line")
        channel_values[value_count:end_index] = line_values
        value_count = end_index
    if value_count < frame_count * channel_count:
        raise InputError(
            f"truncated: it declares {frame_count} frames but holds {value_count // channel_count}; {CORRUPT_FILE_HINT}"
        )
    if value_count % channel_count:
        raise InputError(
            f"frame {frame_count} does not have {channel_count} values, one per channel; {CORRUPT_FILE_HINT}"
        )
    if value_count > frame_count * channel_count:
        warnings.warn(f"the file declares {frame_count} frames but holds {frame_count + 1}: all are read", stacklevel=5)
    return channel_values[:value_count].reshape(-1, channel_count)


@dataclass(frozen=True)
class BvhHierarchy:
    """The HIERARCHY section of a BVH file, as text and as its joints."""

    text: str
    joints: list[BvhJoint]

    @property
    def skeleton(self) -> Skeleton:
        """The names and parents of `joints`."""
        return Skeleton(tuple(joint.name for joint in self.joints), tuple(joint.parent for joint in self.joints))

    @property
    def rest_offsets(self) -> Float[np.ndarray, "joints 3"]:
        """The OFFSET of each joint, in the file's unit."""
        return np.array([joint.offset or [0.0] * 3 for joint in self.joints])


def _read_sections(path: Path) -> tuple[BvhHierarchy, re.Match[str]]:
    """Return the hierarchy of `path`, and the match of its MOTION header in the whole text."""
    text = read_text(path, max_megabytes=MAX_FILE_MEGABYTES)
    if not re.search(r"\bHIERARCHY\b", text[:4096], re.I):
        raise InputError("not a BVH file: it does not start with HIERARCHY")
    if not (header_match := _MOTION_HEADER_PATTERN.search(text, 0, _MAX_HIERARCHY_LENGTH)):
        raise InputError(
            f"truncated or damaged: MOTION, Frames and Frame Time do not follow the hierarchy; {CORRUPT_FILE_HINT}"
        )
    hierarchy_text = text[: header_match.start()]
    return BvhHierarchy(hierarchy_text, _parse_hierarchy(hierarchy_text)), header_match


def read_bvh_hierarchy(path: Path) -> BvhHierarchy:
    """Read the hierarchy of `path`, which may have no frames."""
    return _read_sections(path)[0]


def read_bvh(path: Path, fps: float | None = None) -> Motion:
    """Read one person in the source units and axes, without End Sites. `fps` overrides the file's Frame Time."""
    hierarchy, header_match = _read_sections(path)
    joints = hierarchy.joints
    frame_count = int(header_match[1])
    require(frame_count > 0, "it declares 0 frames, so it holds only a skeleton; export the animation too")
    check_clip_size(1, frame_count, len(joints))
    channel_count = sum(len(joint.channels) for joint in joints)
    require(channel_count > 0, f"it has no CHANNELS; {CORRUPT_FILE_HINT}")
    # The values are checked first: a file that is cut within its Frame Time is truncated, whatever that reads as.
    channel_values = _parse_channel_values(header_match.string, header_match.end(), frame_count, channel_count)
    if fps is None:
        frame_time = parse_float(header_match[2])
        is_in_range = 1 / MAX_FPS <= frame_time <= 1 / MIN_FPS
        fps_range = f"{MIN_FPS} to {MAX_FPS} frames per second"
        require(
            is_in_range, f"a Frame Time of {frame_time:g} s is not {fps_range}; give the true rate with --source-fps"
        )
        fps = frame_time_to_fps(frame_time)
    del header_match

    def apply_channels(channel_block: ChannelValues, offsets: Offsets, rotmats: Rotations) -> None:
        columns = iter(channel_block.T)
        for joint_index, joint in enumerate(joints):
            angles_by_axis = {}
            for channel, column in zip(joint.channels, columns, strict=False):
                if channel.endswith("position"):
                    offsets[:, joint_index, "xyz".index(channel[0])] = column
                else:
                    angles_by_axis[channel[0].upper()] = column
            if angles_by_axis:
                rotmats[:, joint_index] = euler_to_rotmats(angles_by_axis, is_in_degrees=True)

    return channels_to_motion(hierarchy.skeleton, hierarchy.rest_offsets, channel_values, apply_channels, fps)


def _compute_end_site_offsets(person: Motion) -> Float[np.ndarray, "joints 3"]:
    """Extrapolate each bone of `person`, clamped at the lowest joint to keep toes above the floor. Metres, Y up."""
    rest_joints = person.rest_joints[0]
    end_offsets = 0.7 * person.skeleton.compute_offsets(rest_joints)
    end_offsets[:, 1] = np.maximum(end_offsets[:, 1], rest_joints[:, 1].min() - rest_joints[:, 1])
    return np.where(np.linalg.norm(end_offsets, axis=-1, keepdims=True) > 0.002, end_offsets, 0.02 * Y_AXIS)


def _write_sections(
    path: Path, hierarchy_text: str, channel_values: ChannelValues, column_formats: list[str], fps: float
) -> None:
    header = f"{hierarchy_text}\nMOTION\nFrames: {len(channel_values)}\nFrame Time: {1 / fps:.10f}"
    with path.open("w", encoding="utf-8", newline="\n") as file:
        np.savetxt(file, channel_values, column_formats, header=header, comments="")


def write_bvh(
    person: Motion,
    path: Path,
    bones: BoneNaming | None = None,
    unit: float = 1.0,
    up: UpAxis = "y",
    rotation_order: RotationOrder = "ZXY",
) -> None:
    """Write `person` to `path`, with `unit` metres per file unit and `up` as the up axis.

    If `bones` selects a naming convention, `person` must have the standard skeleton.
    """
    skeleton = person.skeleton
    end_offsets = _compute_end_site_offsets(person) @ TO_Y_UP[up] / unit
    joint_names = [re.sub(r"[\s{}]+", "_", name) for name in (get_bone_names(bones) if bones else skeleton.names)]
    translation_mask = compute_translation_mask(person)
    person = transform_coordinates(person, TO_Y_UP[up].T, 1 / unit)
    local_offsets = skeleton.compute_local_offsets(person.joints[0], person.world_rotations[0])
    # Importers differ on whether the root's position channels add to its OFFSET, so that OFFSET is zero.
    rest_offsets = skeleton.compute_offsets(person.rest_joints[0])
    euler_angles = compute_continuous_euler_angles(person.rotations[0], rotation_order)
    length_format = f"%.{max(0, 6 + round(np.log10(unit)))}f"

    def format_offset(vector: Float[np.ndarray, "3"]) -> str:
        return "OFFSET " + " ".join(length_format % coordinate for coordinate in vector)

    lines = ["HIERARCHY"]
    channel_columns = []
    column_formats = []
    joint_stack: list[tuple[int | None, str]] = [(0, "")]  # None closes a block.
    while joint_stack:
        joint_index, indent = joint_stack.pop()
        if joint_index is None:
            lines.append(indent + "}")
            continue
        channels = [f"{axis}rotation" for axis in rotation_order]
        if translation_mask[joint_index]:
            channels = [f"{axis}position" for axis in "XYZ"] + channels
            channel_columns.append(local_offsets[:, joint_index])
        channel_columns.append(euler_angles[:, joint_index])
        column_formats += [length_format if channel.endswith("position") else "%.4f" for channel in channels]
        block_lines = [format_offset(rest_offsets[joint_index]), f"CHANNELS {len(channels)} {' '.join(channels)}"]
        if not (children := skeleton.list_children(joint_index)):
            block_lines += ["End Site", "{", "\t" + format_offset(end_offsets[joint_index]), "}"]
        lines += [f"{indent}{'JOINT' if joint_index else 'ROOT'} {joint_names[joint_index]}", indent + "{"]
        lines += [f"{indent}\t{line}" for line in block_lines]
        joint_stack += [(None, indent), *((child_index, indent + "\t") for child_index in reversed(children))]
    _write_sections(path, "\n".join(lines), np.concatenate(channel_columns, axis=1), column_formats, person.fps)


def write_bvh_channels(person: Motion, path: Path, hierarchy: BvhHierarchy) -> None:
    """Write `hierarchy` unchanged to `path`, with the channel values of `person`, who has its joints, unit and axes."""
    local_offsets = person.skeleton.compute_local_offsets(person.joints[0], person.world_rotations[0])
    columns = []
    for joint_index, joint in enumerate(hierarchy.joints):
        animated_axes = [channel[0].upper() for channel in joint.channels if channel.endswith("rotation")]
        order: Any = "".join(dict.fromkeys([*animated_axes, *"XYZ"]))
        angles = compute_continuous_euler_angles(person.rotations[0, :, joint_index, None], order)[:, 0]
        columns += [
            angles[:, order.index(channel[0].upper())]
            if channel.endswith("rotation")
            else local_offsets[:, joint_index, "xyz".index(channel[0])]
            for channel in joint.channels
        ]
    _write_sections(path, hierarchy.text.strip(), np.stack(columns, axis=1), ["%.5f"] * len(columns), person.fps)

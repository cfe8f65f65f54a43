"""Read constraints from a JSON file, dictionaries or dataclasses, and validate what does not depend on the clip."""

import json
from collections.abc import Callable, Generator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import replace
from difflib import get_close_matches
from functools import cache
from pathlib import Path
from typing import Any, get_args

import numpy as np

from hhi_core.constraints.kimodo import KIMODO_TYPES, convert_kimodo_constraint
from hhi_core.constraints.types import (
    MAX_COORDINATE,
    Constraint,
    Contact,
    Coordinate,
    JointTarget,
    Keyframe,
    Loop,
    ObjectPath,
    RootPath,
    format_label,
)
from hhi_core.errors import InputError
from hhi_core.files import is_file, read_text
from hhi_core.formats import load
from hhi_core.motion import JOINT_INDEX, Motion
from hhi_core.settings import parse_settings, require

MAX_CONSTRAINTS = 256
CONSTRAINT_FPS = 30
"""The rate at which constraints count frames, whatever the rate of the clip."""

ConstraintSource = str | Path | Sequence[Constraint | Mapping[str, Any]]
"""A constraints file, or a list of its dictionaries or of the equivalent dataclasses."""

_TYPES_BY_NAME = {constraint_type.TYPE: constraint_type for constraint_type in get_args(Constraint)}


@contextmanager
def prefix_errors(prefix: str) -> Generator[None]:
    """Prepend `prefix` to the message of an `InputError`."""
    try:
        yield
    except InputError as error:
        raise InputError(f"{prefix}: {error}") from None


def _arrays_to_lists(field_value: Any) -> Any:
    if hasattr(field_value, "tolist"):
        return field_value.tolist()
    if isinstance(field_value, list | tuple | range):
        return [element.tolist() if hasattr(element, "tolist") else element for element in field_value]
    return field_value


def _check_joint_name(joint_name: str) -> None:
    if joint_name not in JOINT_INDEX:
        suggestions = get_close_matches(joint_name[:40], JOINT_INDEX) or ["pelvis", "head", "right_wrist", "left_ankle"]
        raise InputError(f"unknown joint {joint_name[:40]!r}; use a standard name, such as {', '.join(suggestions)}")


def _check_contact(contact: Contact) -> None:
    expected_count = 2 if contact.object is None else 1
    require(
        len(contact.people) == len(contact.joints) == expected_count,
        "give two people and two joints, or one of each and an object",
    )
    require(len({*zip(contact.people, contact.joints, strict=True)}) == expected_count, "give two different joints")
    require(
        contact.frame_range[0] < contact.frame_range[1],
        f"frame_range={list(contact.frame_range)} is empty; its second frame is exclusive",
    )
    for joint_name in contact.joints:
        _check_joint_name(joint_name)


def _check_frame_lists(constraint: RootPath | JointTarget | Keyframe | ObjectPath) -> None:
    frame_count = len(constraint.frames)
    require(len(set(constraint.frames)) == frame_count, "frames repeats a frame; list each once")
    for name in ("positions", "headings", "rotations", "source_frames"):
        if (field_values := getattr(constraint, name, None)) is not None:
            require(
                len(field_values) == frame_count,
                f"{name} has {len(field_values)} entries for {frame_count} frames; give one for each frame",
            )


def _resolve_keyframe(keyframe: Keyframe, load_motion: Callable[[str | Path], Motion]) -> Keyframe:
    """Return `keyframe` with a standard-skeleton `motion` that has one frame for each of `frames`, and its `people`."""
    source = keyframe.motion if keyframe.file is None else load_motion(keyframe.file)
    if source is None or (keyframe.file is not None and keyframe.motion is not None):
        raise InputError("give either file or, in Python, motion")
    frame_count = max(1, round(source.seconds * CONSTRAINT_FPS))
    source_frames = keyframe.source_frames or (keyframe.frames if frame_count > 1 else [0] * len(keyframe.frames))
    require(
        -frame_count <= min(source_frames) and max(source_frames) < frame_count,
        f"source_frames must be from {-frame_count} to {frame_count - 1}, the source's frames at {CONSTRAINT_FPS} fps",
    )
    people = list(range(source.num_people) if keyframe.people is None else keyframe.people)
    require(0 < len(people) == len(set(people)), f"people={people} must list each person once")
    if len(people) != source.num_people:
        require(max(people) < source.num_people, f"people={people} does not fit a source of {source.num_people}")
        source = source.select(*people)
    source_indices = np.rint(np.mod(source_frames, frame_count) * source.fps / CONSTRAINT_FPS).astype(int)
    poses = replace(source.retarget().at(source_indices), fps=CONSTRAINT_FPS, objects=())
    return Keyframe(frames=keyframe.frames, motion=poses, source_frames=range(len(source_frames)), people=people)


def _validate_constraint(constraint: Constraint, load_motion: Callable[[str | Path], Motion]) -> Constraint:
    if isinstance(constraint, Contact):
        _check_contact(constraint)
    if isinstance(constraint, JointTarget):
        _check_joint_name(constraint.joint)
    if isinstance(constraint, RootPath | JointTarget | Keyframe | ObjectPath):
        _check_frame_lists(constraint)
    if isinstance(constraint, ObjectPath):
        require(len({*map(len, constraint.positions)}) == 1, "positions must all be (x, z), or all (x, y, z)")
    return _resolve_keyframe(constraint, load_motion) if isinstance(constraint, Keyframe) else constraint


def _read_entries(path: Path) -> Any:
    require(is_file(path), f"{path} is not a file; give a JSON list of constraints")
    text = read_text(path)
    try:
        return json.loads(text)
    except (ValueError, RecursionError) as error:
        raise InputError(f"{path} is not valid JSON ({error}); repair it") from None


def load_constraints(source: ConstraintSource) -> list[Constraint]:
    """Return the validated constraints of `source`, which may be in Kimodo's format.

    A keyframe's file is loaded. A relative path is relative to the constraints file, if there is one.
    """
    is_path = isinstance(source, str | Path)
    directory = Path(source).expanduser().parent if is_path else Path()
    entries = _read_entries(Path(source).expanduser()) if is_path else source
    require(isinstance(entries, list | tuple), 'constraints must be a list, as in [{"type": "loop"}]')
    require(
        len(entries) <= MAX_CONSTRAINTS,
        f"{len(entries)} constraints is over the limit of {MAX_CONSTRAINTS}; list several frames in one constraint",
    )
    load_motion = cache(lambda file: load(directory / Path(file).expanduser()))
    constraints = []
    for index, entry in enumerate(entries):
        entry = {"type": entry.TYPE, **vars(entry)} if isinstance(entry, Constraint) else entry
        type_name = entry.get("type") if isinstance(entry, Mapping) else None
        if not isinstance(type_name, str) or type_name not in (*_TYPES_BY_NAME, *KIMODO_TYPES):
            raise InputError(f'constraint {index} must be a dictionary whose "type" is {", ".join(_TYPES_BY_NAME)}')
        fields = {name: _arrays_to_lists(field_value) for name, field_value in entry.items() if name != "type"}
        with prefix_errors(format_label(index, type_name)):
            parsed_constraints = (
                convert_kimodo_constraint(type_name, fields)
                if type_name in KIMODO_TYPES
                else [parse_settings(_TYPES_BY_NAME[type_name], fields)]
            )
            constraints += [_validate_constraint(constraint, load_motion) for constraint in parsed_constraints]
    return constraints


def parse_position(position: Any) -> tuple[float, float]:
    """Return `position` as (x, z) in metres, or raise `InputError`."""
    try:
        return parse_settings(tuple[Coordinate, Coordinate], _arrays_to_lists(position))
    except InputError:
        raise InputError(f"a position must be two numbers, x and z, within {MAX_COORDINATE} m of the origin") from None


def count_constrained_frames(constraints: Sequence[Constraint]) -> int:
    """Return the number of frames that a clip needs for `constraints`."""
    frame_counts = [
        constraint.frame_range[1] if isinstance(constraint, Contact) else max(constraint.frames) + 1
        for constraint in constraints
        if not isinstance(constraint, Loop)
    ]
    return max(frame_counts, default=0)


def list_input_files(path: Path | None) -> list[Path]:
    """Return the constraints file at `path`, which must be valid, and the files of its keyframes; none for None."""
    if path is None:
        return []
    keyframe_files = [entry["file"] for entry in _read_entries(path) if entry.get("file")]
    return [path, *(path.parent / Path(file).expanduser() for file in keyframe_files)]

"""The page data that draws the constraints of a clip."""

import warnings
from collections.abc import Iterator
from typing import Any

import numpy as np

from hhi_core.motion.clip import Motion
from hhi_core.motion.skeleton import BODY_JOINT_COUNT, BODY_SKELETON, JOINT_INDEX
from hhi_core.viewer.palette import MOVING_OBJECT_COLOR, get_person_color

_MAX_POINTS = 40
"""The limit on the markers of one path or joint target. More are subsampled."""
_MAX_POSES = 4
_PATH_HEIGHT = 0.006
_BONE_EDGES = [(parent_index, joint_index) for joint_index, parent_index in enumerate(BODY_SKELETON.parents)][1:]


def _subsample[Item](items: list[Item], max_count: int) -> list[Item]:
    """Return at most `max_count` evenly spaced `items`, including the first and the last."""
    return [items[index] for index in np.unique(np.linspace(0, len(items) - 1, max_count).round().astype(int))]


def _pack_points(positions: Any, max_count: int = _MAX_POINTS) -> list[list[float]]:
    """Return at most `max_count` of `positions` as 3D points. A 2D position is (x, z) on the floor."""
    points = [
        [point[0], _PATH_HEIGHT, point[1]] if len(point) == 2 else point for point in _subsample(positions, max_count)
    ]
    return np.asarray_chkfinite(points, float).reshape(len(points), 3).round(4).tolist()


def _iter_markers(constraint: dict[str, Any], person_count: int) -> Iterator[tuple[str, dict[str, Any]]]:
    """Yield the marker type and the page data of each marker of `constraint`. A loop has none."""
    match constraint:
        case {"type": "root_path", "person": person_index, "positions": positions}:
            yield "paths", {"color": get_person_color(person_index), "points": _pack_points(positions)}
        case {"type": "object_path", "positions": positions}:
            yield "paths", {"color": MOVING_OBJECT_COLOR, "points": _pack_points(positions)}
        case {"type": "joint_target", "person": person_index, "frames": frames, "positions": positions}:
            marker = {"points": _pack_points(positions), "frames": _subsample(frames, _MAX_POINTS)}
            yield "targets", marker | {"color": get_person_color(person_index)}
        case {"type": "keyframe", "people": people, "positions": positions}:
            for person_index, poses in zip(people, positions, strict=True):
                for pose in _subsample(poses, _MAX_POSES):
                    points = _pack_points([pose[joint_index] for joint_index in range(BODY_JOINT_COUNT)])
                    yield "poses", {"color": get_person_color(person_index), "points": points, "edges": _BONE_EDGES}
        case {"type": "contact", "people": people, "joints": [_, *_] as joint_names, "frame_range": [start, stop]}:
            person_indices = [range(person_count)[people[index]] for index in range(len(joint_names))]
            joint_indices = [JOINT_INDEX[joint_name] for joint_name in joint_names]
            yield "links", {"people": person_indices, "joints": joint_indices, "frameRange": [start, stop]}


def pack_constraints(motion: Motion) -> dict[str, list[dict[str, Any]]] | None:
    """Return the markers that constraints.js draws for `motion`, or None if it has no constraints."""
    if not motion.constraint_reports:
        return None
    markers: dict[str, list[dict[str, Any]]] = {"paths": [], "targets": [], "poses": [], "links": []}
    for index, report in enumerate(motion.constraint_reports):
        try:
            for marker_type, marker in _iter_markers(report.constraint, motion.num_people):
                markers[marker_type].append(marker)
        except LookupError, TypeError, ValueError:
            # The reports of a motion file are free-form JSON.
            warnings.warn(f"constraint {index} of the clip is malformed, so it is not drawn", stacklevel=2)
    return markers


def format_constraint_errors(motion: Motion) -> str:
    """Return the largest error of each type of constraint in `motion` as one line, or "" if it has none."""
    errors_by_type: dict[str, float] = {}
    for report in motion.constraint_reports:
        constraint_type = str(report.constraint.get("type")).replace("_", " ")
        errors_by_type[constraint_type] = max(errors_by_type.get(constraint_type, 0), report.error)
    errors_text = ", ".join(f"{name} {100 * error:.1f} cm" for name, error in errors_by_type.items())
    return errors_text and f"Constraint errors: {errors_text}"

"""The constraint types. Positions are in the world frame, in metres with Y up. Frames count from 0 at 30 fps."""

from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Annotated, ClassVar

from pydantic import Field, InstanceOf

from hhi_core.motion import Motion

MAX_COORDINATE = 10_000
"""The limit on a coordinate in metres, at which float32 still resolves a millimetre, and on an angle in degrees."""

Coordinate = Annotated[float, Field(allow_inf_nan=False, ge=-MAX_COORDINATE, le=MAX_COORDINATE)]
Index = Annotated[int, Field(ge=0, le=2**31)]
Frames = Annotated[Sequence[Index], Field(min_length=1)]
Vector2 = Annotated[Sequence[Coordinate], Field(min_length=2, max_length=2)]
Vector3 = Annotated[Sequence[Coordinate], Field(min_length=3, max_length=3)]


@dataclass(frozen=True)
class RootPath:
    """The pelvis of `person` is above the point (x, z) `positions[i]` in frame `frames[i]`. Other frames are free."""

    TYPE: ClassVar[str] = "root_path"
    person: Index
    frames: Frames
    positions: Sequence[Vector2]
    headings: Sequence[Coordinate] | None = None
    """The direction that the hips face in each of `frames`, in degrees: 0 is +Z, and 90 is +X."""


@dataclass(frozen=True)
class JointTarget:
    """The standard joint `joint` of `person` is at `positions[i]` in frame `frames[i]`."""

    TYPE: ClassVar[str] = "joint_target"
    person: Index
    joint: str
    frames: Frames
    positions: Sequence[Vector3]


@dataclass(frozen=True)
class Contact:
    """`joints[0]` of `people[0]` is within `distance` metres of `joints[1]` of `people[1]`.

    With `object`, there is one person and one joint, and `distance` is to the surface of that object.
    """

    TYPE: ClassVar[str] = "contact"
    people: Sequence[Index]
    joints: Sequence[str]
    frame_range: tuple[Index, Index]
    """The first frame (inclusive) and the last frame (exclusive) of the contact."""
    distance: Annotated[Coordinate, Field(ge=0)] = 0.1
    object: Index | None = None


@dataclass(frozen=True, kw_only=True)
class Keyframe:
    """Frame `frames[i]` has the poses and world positions of frame `source_frames[i]` of `file` or `motion`."""

    TYPE: ClassVar[str] = "keyframe"
    frames: Frames
    file: str | Path | None = None
    motion: InstanceOf[Motion] | None = None
    source_frames: Sequence[int] | None = None
    """By default equal to `frames`, or all 0 for a source of one frame. Negative values count from the end."""
    people: Sequence[Index] | None = None
    """The people who take the source's poses, in order; by default as many as the source has."""


@dataclass(frozen=True)
class Loop:
    """The first frame continues the last, so that the clip repeats without a seam."""

    TYPE: ClassVar[str] = "loop"
    travel: bool = False
    """Whether the scene may end at a horizontal offset from its start, as in a walk cycle."""


@dataclass(frozen=True)
class ObjectPath:
    """The center of the bounding box of `object` is at `positions[i]`, (x, z) or (x, y, z), in frame `frames[i]`."""

    TYPE: ClassVar[str] = "object_path"
    frames: Frames
    positions: Sequence[Annotated[Sequence[Coordinate], Field(min_length=2, max_length=3)]]
    rotations: Sequence[Vector3] | None = None
    """The world orientation of the mesh in each of `frames`, as a rotation vector in degrees."""
    object: Index = 0


Constraint = RootPath | JointTarget | Contact | Keyframe | Loop | ObjectPath


def format_label(constraint_index: int, type_name: str) -> str:
    """Return the name by which messages refer to a constraint."""
    return f"constraint {constraint_index} ({type_name})"

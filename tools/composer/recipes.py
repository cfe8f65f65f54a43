"""The schema of the recipe files, and their reader.

Frames are at 30 fps, lengths in metres and angles in degrees. A person's axes are x to their left, y up and z forward.
"""

import tomllib
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from hhi_core.errors import InputError
from hhi_core.motion.skeleton import BODY_SKELETON
from hhi_core.settings import parse_settings, require

RECIPE_DIRECTORY = Path(__file__).with_name("recipes")
ROLE_NAMES = ("actor", "partner")
_ANCHOR_NAMES = {
    "world",
    "between",
    *(f"{owner}.{name}" for owner in ("self", "partner") for name in (*BODY_SKELETON.names, "ground")),
}

Vector = tuple[float, float, float]
VectorKeys = tuple[tuple[float, float, float, float], ...]
"""Rows of a frame and three values."""


def _check_joint_names(*joint_names: str) -> None:
    for joint_name in joint_names:
        require(joint_name in BODY_SKELETON.names, f"{joint_name!r} is not one of the 22 body joints")


def _check_key_frames(name: str, frames: list[float]) -> None:
    require(frames == sorted(set(frames)), f"the key frames of {name} must increase, but they are {frames}")


@dataclass(frozen=True, kw_only=True)
class Segment:
    """A frame range of one person in a source clip."""

    clip: str | tuple[str, ...]
    """The source clip's name, or alternatives from which the seed selects one."""
    frames: tuple[int, int] | None = None
    """The start and the exclusive stop, or None for all frames. If start > stop, the range is played in reverse."""
    person: int = 0
    event: int | None = None
    """The source frame that is aligned with the recipe's event frame."""
    speed: float = 1.0
    mirror: bool = False
    repeat: int = 1
    """The number of cycles, for a range whose last pose equals its first."""
    blend: int = 10
    """The number of frames of the cross-fade from the previous segment."""
    match_heading: bool = True
    """Whether to match the pelvis's heading to the previous segment's, instead of keeping the source's heading."""
    turn: float = 0.0
    """The yaw that is added at the join."""

    def __post_init__(self) -> None:
        require(
            min(self.speed, self.repeat, self.blend) > 0,
            f"speed, repeat and blend must be positive, not {self.speed}, {self.repeat} and {self.blend}",
        )


@dataclass(frozen=True, kw_only=True)
class Layer(Segment):
    """A segment that replaces the rotations of `joints` and their descendants, from the recipe's frame `start`."""

    start: int
    joints: tuple[str, ...]

    def __post_init__(self) -> None:
        super().__post_init__()
        _check_joint_names(*self.joints)


@dataclass(frozen=True, kw_only=True)
class TargetKey:
    """A joint's target in one frame, or in a range of frames. Without `position`, the joint is not constrained."""

    frame: float | tuple[float, float]
    anchor: str = "self.ground"
    """The coordinate frame of `position`, `palm` and `fingers`."""
    position: Vector | None = None
    pole: Vector | None = None
    """The direction of the elbow or knee, in the person's own axes."""
    palm: Vector | None = None
    """The palm's normal."""
    fingers: Vector | None = None
    """The direction from the wrist to the knuckles, which applies with `palm`. The default is the forearm's."""

    def __post_init__(self) -> None:
        require(self.anchor in _ANCHOR_NAMES, f"anchor {self.anchor!r} must be world, between, self.X or partner.X")

    @property
    def frames(self) -> tuple[float, ...]:
        """The key's frame, or the first and last frames of its range."""
        return self.frame if isinstance(self.frame, tuple) else (self.frame,)


@dataclass(frozen=True, kw_only=True)
class Role:
    """One person's source motion, placement and keyed edits."""

    segments: tuple[Segment, ...]
    layers: tuple[Layer, ...] = ()
    position: tuple[float, float] | None = None
    """The pelvis's x and z at the event frame. None keeps the source's position and heading."""
    heading: float = 0.0
    """The yaw at the event frame: 0 faces +z and 90 faces +x."""
    aim: str | None = None
    """What `heading` refers to: the direction from the pelvis to this joint, "travel", or None for the pelvis."""
    path: VectorKeys = ()
    """Keys of (frame, x, z, yaw) that displace the person, for which footsteps are generated."""
    step_frames: int = 11
    shift: VectorKeys = ()
    """Keys of (frame, x, y, z) that displace the pelvis while the feet stay in position."""
    gaze: float | tuple[tuple[float, float], ...] = 0.0
    """The weight with which the head turns to the partner's, or keys of (frame, weight)."""
    bend: dict[str, VectorKeys] = field(default_factory=dict)
    """Keys of (frame, pitch, yaw, roll) that are added to a joint, to "spine" (three joints) or "head" (two)."""
    targets: dict[str, tuple[TargetKey, ...]] = field(default_factory=dict)

    def __post_init__(self) -> None:
        _check_joint_names(*self.targets, *self.bend.keys() - {"spine"}, *{self.aim or "travel"} - {"travel"})
        require(bool(self.segments), "segments is empty; list at least one, or omit the key for a standing person")
        gaze_keys = self.gaze if isinstance(self.gaze, tuple) else ()
        for name, keys in {"path": self.path, "shift": self.shift, "gaze": gaze_keys, **self.bend}.items():
            _check_key_frames(name, [key[0] for key in keys])
        for name, target_keys in self.targets.items():
            _check_key_frames(name, [frame for key in target_keys for frame in key.frames])


@dataclass(frozen=True, kw_only=True)
class Prototype:
    """One way to perform an action, and the limits that its clips must meet."""

    frames: int
    event: int
    actor: Role
    partner: Role
    mirror: bool = False
    """Whether half of the clips are mirrored."""
    max_skating: float = 0.3
    """The limit on `metrics.foot_skating`, in m/s."""
    max_overlap: float = 0.07
    """The limit on the depth by which the two bodies overlap in any frame."""
    max_acceleration: float = 0.25
    """The limit on the second difference of any joint position, which detects discontinuities."""


@dataclass(frozen=True, kw_only=True)
class Recipe:
    """An action's captions, of which the first is canonical, and its prototypes."""

    name: str
    captions: tuple[str, ...]
    prototypes: tuple[Prototype, ...]
    clip_count: int = 20


def _merge_tables(base: dict[str, Any], overrides: dict[str, Any]) -> dict[str, Any]:
    """Return `base` updated with `overrides`. Nested tables are merged, and lists are replaced."""
    return base | {
        key: _merge_tables(base.get(key, {}), value) if isinstance(value, dict) else value
        for key, value in overrides.items()
    }


def _expand_segments(entry: str | list[Any] | dict[str, Any], named_segments: dict[str, Any]) -> list[dict[str, Any]]:
    """Return the segment tables of `entry`, which is a table, a name in `named_segments`, or a list of these."""
    if isinstance(entry, str):
        require(entry in named_segments, f"no segment is named {entry!r}")
        return _expand_segments(named_segments[entry], named_segments)
    if isinstance(entry, list):
        return [segment for item in entry for segment in _expand_segments(item, named_segments)]
    return [entry]


def _expand_prototype(table: dict[str, Any], named_segments: dict[str, Any]) -> dict[str, Any]:
    """Return `table` with `both` merged into each role, and segment names replaced from `named_segments`."""
    expanded_table = {key: value for key, value in table.items() if key != "both"}
    for role_name in ROLE_NAMES:
        role = _merge_tables({"segments": ["idle"]} | table.get("both", {}), table.get(role_name, {}))
        expanded_table[role_name] = role | {"segments": _expand_segments(role["segments"], named_segments)}
    return expanded_table


def load_common_segments() -> dict[str, Any]:
    """Return the named segments of common.toml."""
    return tomllib.loads((RECIPE_DIRECTORY / "common.toml").read_text(encoding="utf-8"))["segments"]


def parse_recipe(name: str, table: dict[str, Any], named_segments: dict[str, Any]) -> Recipe:
    """Convert the TOML `table` of the action `name`, which may refer to `named_segments`."""
    recipe_values = {key: table.pop(key) for key in ("captions", "clip_count") if key in table}
    variants = [{}, *table.pop("variants", [])]
    prototypes = [_expand_prototype(_merge_tables(table, variant), named_segments) for variant in variants]
    return parse_settings(Recipe, {"name": name, "prototypes": prototypes, **recipe_values})


def load_recipes(*paths: Path) -> dict[str, Recipe]:
    """Read the recipes in the TOML files `paths`, by action name. Each file may use the segments of common.toml."""
    common_segments = load_common_segments()
    recipes = {}
    for path in paths:
        tables = tomllib.loads(Path(path).read_text(encoding="utf-8"))
        named_segments = common_segments | tables.pop("segments", {})
        for name, table in tables.items():
            require(name not in recipes, f"{path}: the recipe {name} is defined in two files; rename one")
            try:
                recipes[name] = parse_recipe(name, table, named_segments)
            except InputError as error:
                raise InputError(f"{path}: recipe {name}: {error}") from error
    return recipes

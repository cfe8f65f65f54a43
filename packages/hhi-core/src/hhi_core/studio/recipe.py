"""The settings of one generated clip, as arguments of a pipeline and as the equivalent `sample` command."""

import shlex
from collections.abc import Sequence
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import Any, Literal

from hhi_core.formats.options import UpAxis
from hhi_core.geometry.meshes import MeshUnit
from hhi_core.learning.limits import check_prompt, check_seconds
from hhi_core.settings import require

MAX_PROMPT_COUNT = 20
MAX_TOTAL_SECONDS = 300
MAX_SEED = 2**32 - 1


@dataclass(frozen=True)
class TimedPrompt:
    """A prompt and its duration. If `seconds` is None, the model chooses it."""

    text: str
    seconds: float | None = None

    def __post_init__(self) -> None:
        # A command would parse a leading hyphen as a flag, and a terminal would interpret pasted control characters.
        printable_text = "".join(character if character.isprintable() else " " for character in self.text)
        object.__setattr__(self, "text", " ".join(printable_text.split()).lstrip("- "))
        check_prompt(self.text)
        check_seconds(self.seconds)


@dataclass(frozen=True)
class SceneConstraint:
    """A constraint that the page can edit. The other types are excluded, because a keyframe names a local file."""

    type: Literal["root_path", "joint_target"]
    person: int
    frames: list[int]
    positions: list[list[float]]
    joint: str | None = None


@dataclass(frozen=True)
class Recipe:
    """Everything that the page chooses for one clip."""

    model: str
    prompts: tuple[TimedPrompt, ...]
    seed: int = 0
    allow_nearest: bool = False
    object: str | None = None
    """The name of a built-in object, or the id of an uploaded mesh."""
    mesh_unit: MeshUnit | None = None
    mesh_up: UpAxis | None = None
    constraints: tuple[SceneConstraint, ...] = ()

    def __post_init__(self) -> None:
        require(1 <= len(self.prompts) <= MAX_PROMPT_COUNT, f"give from 1 to {MAX_PROMPT_COUNT} prompts")
        require(0 <= self.seed <= MAX_SEED, f"the seed must be from 0 to {MAX_SEED}, not {self.seed}")
        durations = [prompt.seconds for prompt in self.prompts]
        require(len(durations) == 1 or all(durations), "give each prompt of a sequence a duration")
        total_seconds = sum(filter(None, durations))
        require(total_seconds <= MAX_TOTAL_SECONDS, f"{total_seconds:g} s is over {MAX_TOTAL_SECONDS} s; shorten it")

    def build_constraint_dicts(self) -> list[dict[str, Any]]:
        """Return the constraints in the format of a constraints file."""
        return [
            {key: field_value for key, field_value in asdict(constraint).items() if field_value is not None}
            for constraint in self.constraints
        ]


@dataclass(frozen=True)
class SampleCall:
    """One call of a model. Both the studio's clip and its displayed command derive from it, so they cannot differ."""

    program: str
    prompts: tuple[str, ...]
    loading_options: dict[str, str | None]
    """The checkpoint and the device."""
    options: dict[str, Any]
    """Keyword arguments of the pipeline. Each is also a flag of `sample`, with hyphens for underscores."""

    @classmethod
    def from_recipe(
        cls, recipe: Recipe, loading_options: dict[str, str | None], object_source: str | None, constraints_path: Path
    ) -> SampleCall:
        """Return the call for `recipe`, whose constraints, if it has any, are stored at `constraints_path`."""
        durations = [prompt.seconds for prompt in recipe.prompts]
        options = {
            "seconds": durations if len(durations) > 1 else durations[0],
            "seed": recipe.seed,
            "allow_nearest": recipe.allow_nearest or None,
            "object": object_source,
            "mesh_unit": recipe.mesh_unit,
            "mesh_up": recipe.mesh_up,
            "constraints": constraints_path if recipe.constraints else None,
        }
        given_options = {name: option_value for name, option_value in options.items() if option_value is not None}
        return cls(recipe.model, tuple(prompt.text for prompt in recipe.prompts), loading_options, given_options)

    def format_command(self, export_options: dict[str, Any], output_name: str) -> str:
        """Return the `sample` command with the flags `export_options`, quoted for a POSIX shell."""
        arguments = [self.program, "sample", *self.prompts]
        for name, option_value in (self.options | self.loading_options | export_options).items():
            arguments += _format_flag(f"--{name.replace('_', '-')}", option_value)
        return shlex.join([*arguments, "-o", output_name])


def _format_flag(flag: str, flag_value: Any) -> Sequence[str]:
    match flag_value:
        case None | []:
            return []
        case True:
            return [flag]
        case [*values]:
            return [flag, *map(str, values)]
        case str() if flag_value.startswith("-"):
            return [f"{flag}={flag_value}"]
        case _:
            return [flag, str(flag_value)]

"""The models of the studio. A package registers a `StudioModel` as an entry point in `hhi_core.studio_models`."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import cache
from importlib.metadata import entry_points
from typing import Any

_ENTRY_POINT_GROUP = "hhi_core.studio_models"


@dataclass(frozen=True)
class StudioModel:
    """A model's description. The entry point's name is the model's command, which must have a `sample` subcommand."""

    title: str
    summary: str
    load_pipeline: Callable[[str | None, str | None], Any]
    """A function of the checkpoint and the device. The pipeline has `example_prompts` and `generate`."""
    person_count: int = 2
    has_rollout: bool = False
    """Whether the pipeline's `rollout` generates one clip from a sequence of prompts."""
    built_in_objects: tuple[str, ...] = ()
    """The names that the pipeline's `object` argument accepts besides a mesh file. Empty if it takes no object."""


@cache
def discover_models() -> dict[str, StudioModel]:
    """Return the installed models by command name, in alphabetical order."""
    model_entry_points = sorted(entry_points(group=_ENTRY_POINT_GROUP), key=lambda entry_point: entry_point.name)
    return {entry_point.name: entry_point.load() for entry_point in model_entry_points}

"""The command that writes one clip of a page again, derived from the command that wrote the page."""

import shlex
from collections.abc import Iterable, Sequence

from hhi_core.viewer.page import ClipRecipe

_REPLACED_OPTIONS = ("-o", "--output", "--clip")
_REMOVED_SWITCHES = ("--json", "--overwrite")


def format_clip_command(command_line: Sequence[str], clip_index: int | None, output_name: str) -> str:
    """Return `command_line`, quoted for a POSIX shell, changed to write only clip `clip_index` to `output_name`."""
    arguments = iter(command_line)
    kept_arguments = []
    trailing_arguments = []
    for argument in arguments:
        if argument == "--":
            trailing_arguments = [argument, *arguments]
        elif argument in _REPLACED_OPTIONS:
            next(arguments, None)
        elif argument.partition("=")[0] not in (*_REPLACED_OPTIONS, *_REMOVED_SWITCHES):
            kept_arguments.append(argument)
    clip_arguments = [] if clip_index is None else ["--clip", str(clip_index)]
    return shlex.join([*kept_arguments, *clip_arguments, "-o", output_name, *trailing_arguments])


def build_clip_recipes(command_line: Sequence[str], seed: int, clip_indices: Iterable[int | None]) -> list[ClipRecipe]:
    """Return the recipe of each of `clip_indices`. An index is None if `command_line` generates only one clip."""
    return [
        ClipRecipe(
            f"Seed {seed}" if index is None else f"Seed {seed}, clip {index}",
            format_clip_command(command_line, index, "clip.glb" if index is None else f"clip-{index}.glb"),
        )
        for index in clip_indices
    ]

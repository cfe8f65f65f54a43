"""The two-person models' commands that edit a clip. Importing this module does not load torch."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from types import FunctionType
from typing import TYPE_CHECKING, Annotated, Any

import tyro

from hhi_core.cli.flags import DEFAULT_READ_OPTIONS, InputFiles, ReadFlags
from hhi_core.cli.model_flags import DEFAULT_EXPORT_OPTIONS, AllowNearestFlag, CheckpointFlag, ExportFlags
from hhi_core.terminal import DeviceFlag, JsonFlag, OutputFlag

if TYPE_CHECKING:
    from hhi_core.learning import DirectablePipeline
    from hhi_core.motion import Motion


@dataclass(frozen=True)
class _EditingOptions:
    output: OutputFlag
    """The output file. Its suffix selects the format."""
    prompt: str | None = None
    """What the two people do; by default the clip's first caption."""
    seed: int = 0
    """The random seed. The same seed gives the same motion."""
    allow_nearest: AllowNearestFlag = False
    checkpoint: CheckpointFlag = None
    device: DeviceFlag = None
    read_flags: ReadFlags = DEFAULT_READ_OPTIONS
    export: ExportFlags = DEFAULT_EXPORT_OPTIONS
    as_json: JsonFlag = False


_EditingFlags = Annotated[_EditingOptions, tyro.conf.arg(name="")]


def build_editing_commands(get_pipeline_class: "Callable[[], type[DirectablePipeline[Any]]]") -> list[FunctionType]:
    """Return the commands `fill`, `extend` and `regenerate` for the class that `get_pipeline_class` imports."""

    def run_edit(
        options: _EditingOptions,
        file_groups: Sequence[Sequence[Path]],
        select_method: "Callable[[Any], Callable[..., Motion]]",
        **arguments: Any,
    ) -> None:
        # Refinement would modify the given frames. The generated ones are refined already.
        export = replace(options.export, refine="off") if options.export.refine == "auto" else options.export
        input_paths = [path for files in file_groups for path in files]
        plan = export.plan_export(options.output, [*input_paths, options.read_flags.mapping], 2)
        motions = [options.read_flags.load(*files, body=export.body) for files in file_groups]
        pipeline = get_pipeline_class().from_pretrained(options.checkpoint, device=options.device)
        edited_motion = select_method(pipeline)(
            *motions, options.prompt, seed=options.seed, allow_nearest=options.allow_nearest, **arguments
        )
        export.write_clips([edited_motion], plan, options.seed, options.as_json, options.device)

    def fill(files: InputFiles, after: list[Path], options: _EditingFlags, seconds: float | None = None) -> None:
        """Generate the motion between two clips, which stay unchanged and where they are.

        Args:
            files: The first clip: one file, or one for each person.
            after: The second clip, likewise.
            seconds: The duration of the gap; by default that of the prompt's action.
        """
        run_edit(options, [files, after], lambda pipeline: pipeline.fill_gap, seconds=seconds)

    def extend(files: InputFiles, options: _EditingFlags, seconds: float | None = None) -> None:
        """Generate more motion after a clip, which stays unchanged.

        Args:
            files: One file, or one for each person.
            seconds: The duration to add; by default that of the prompt's action.
        """
        run_edit(options, [files], lambda pipeline: pipeline.extend, seconds=seconds)

    def regenerate(
        files: InputFiles, options: _EditingFlags, frame_range: tuple[int, int] | None = None, person: int | None = None
    ) -> None:
        """Generate a range of frames, or one person, of a clip again. The rest stays unchanged.

        Args:
            files: One file, or one for each person.
            frame_range: The first frame and the one after the last, counted from 0 at 30 fps; by default all.
            person: The person, 0 or 1; by default both.
        """
        run_edit(options, [files], lambda pipeline: pipeline.regenerate, frame_range=frame_range, person=person)

    return [fill, extend, regenerate]

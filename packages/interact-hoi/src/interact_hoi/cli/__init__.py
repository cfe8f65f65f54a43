"""The `interact-hoi` command."""

from collections.abc import Callable
from dataclasses import asdict, replace
from functools import partial
from importlib import import_module
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any, Literal

import tyro

from hhi_core.cli import DEFAULT_CHARACTER_OPTIONS, CharacterFlags
from hhi_core.errors import InputError
from hhi_core.settings import require
from hhi_core.terminal import BodyFileFlag, DeviceFlag, JsonFlag, OutputFlag, OverwriteFlag, print_result, run_cli
from interact_hoi.cli.evaluation import score, train_evaluator
from interact_hoi.cli.generator import import_official, sample, train
from interact_hoi.cli.imitation import imitate
from interact_hoi.cli.input_flags import DEFAULT_INPUT_OPTIONS, InputFlags, InputOptions
from interact_hoi.validation import check_augmentation_options

if TYPE_CHECKING:
    from interact_hoi.jobs.report import JobReport

SourceName = Literal[
    "clips", "behave", "intercap", "grab", "omomo", "neuraldome", "imhd", "chairs", "interact",
    "intermimic", "parahome", "humoto", "ballplay",
]  # fmt: skip


ClipsArgument = Annotated[tyro.conf.Positional[Path], tyro.conf.arg(metavar="CLIP_OR_DIRECTORY")]
WorkersFlag = Annotated[
    int | None, tyro.conf.arg(help="Clips to process in parallel; by default one per core, or one on a GPU.")
]
ContactThresholdFlag = Annotated[
    float, tyro.conf.arg(help="The distance in metres within which the report counts a vertex as in contact.")
]


def _resolve_worker_count(requested_count: int | None, device: str = "cpu") -> int:
    from interact_hoi.jobs.workers import count_cores

    require(requested_count is None or requested_count > 0, f"--workers must be 1 or more, not {requested_count}")
    return requested_count or (count_cores() if device == "cpu" else 1)


def _resolve_existing_path(path: Path | None) -> Path | None:
    require(path is None or path.exists(), f"cannot read {path}: there is no such file or directory; check the path")
    return path and path.resolve()


def _get_input_root(path: Path) -> Path:
    """Return the input directory that an output directory is bound to; its clips may be passed one at a time."""
    return (path if path.is_dir() else path.parent).resolve()


def _run_job_and_print_report(run_job: "Callable[[], JobReport]", as_json: bool) -> None:
    """Run `run_job` and print its report. Raise `InputError` if an input failed or no clip was written."""
    from interact_hoi.jobs.report import format_markdown_report

    try:
        report = run_job()
    except KeyboardInterrupt:
        raise KeyboardInterrupt("interrupted; rerun the same command to process the remaining clips") from None
    status_counts = report["counts"]
    output_paths = report.get("files")
    if status_counts["failed"] == status_counts["inputs"] == 1 and not as_json:
        raise InputError(report["failed"][0]["cause"])
    summary = format_markdown_report(report, include_details=False)
    print_result(report, "\n\n".join([summary, *map(str, output_paths or ())]), as_json)
    if status_counts["failed"]:
        raise InputError(
            f"{status_counts['failed']} of {status_counts['inputs']} inputs failed; the report lists the causes"
        )
    require(bool(status_counts["clips"]), "no clip was written; the report gives the reasons")


def prepare(
    source: tyro.conf.Positional[SourceName],
    data: Path,
    output: OutputFlag,
    annotations: Path | None = None,
    layout: Literal["native", "interact"] = "native",
    body: BodyFileFlag = None,
    workers: WorkersFlag = None,
    input_flags: InputFlags = DEFAULT_INPUT_OPTIONS,
    as_json: JsonFlag = False,
) -> None:
    """Convert a dataset to canonical clips at 30 fps. The same command resumes an interrupted run.

    Args:
        source: The dataset's name, or clips for your own.
        data: The dataset's directory, as downloaded; for clips, a directory or one file.
        output: A new directory, for the clips and the report.
        annotations: InterAct's data/annotation directory, for its segments, captions, actions and split.
        layout: One .npz file per clip, or InterAct's processed tree.
    """
    from interact_hoi.jobs.prepare import prepare_dataset
    from interact_hoi.sources.annotations import read_annotations

    _resolve_existing_path(data)
    body = _resolve_existing_path(body)
    annotations = _resolve_existing_path(annotations)
    workers = _resolve_worker_count(workers)
    if source == "clips":
        recordings = input_flags.find_recordings(data, body)
    else:
        require(
            input_flags == DEFAULT_INPUT_OPTIONS,
            f"the units, axes and rate of {source} are fixed; omit the input options",
        )
        require(data.is_dir(), f"{data} is not a directory; give the directory of {source}")
        recordings = import_module(f"interact_hoi.sources.{source}").find_recordings(data, body)
    # InterMimic's takes are OMOMO's and have the same names, so they use OMOMO's annotations.
    annotation_tables = (
        read_annotations(annotations, "omomo" if source == "intermimic" else source) if annotations else None
    )
    if source == "omomo" and annotation_tables and annotation_tables.test_clips:
        # InterAct's test list replaces OMOMO's own split.
        recordings = [replace(recording, split=None) for recording in recordings]
    settings = {"command": "prepare", "source": source, "input": _get_input_root(data), "annotations": annotations}
    settings |= {"layout": layout, "body": body, **asdict(input_flags)}
    options = {"annotations": annotation_tables, "layout": layout, "body": body, "worker_count": workers}
    _run_job_and_print_report(partial(prepare_dataset, recordings, data, output, settings, **options), as_json)


def _run_postprocess_command(
    command: Literal["correct", "augment"],
    options: dict[str, Any],
    input_path: Path,
    output_path: Path,
    body: Path | None,
    device: str | None,
    worker_count: int | None,
    contact_threshold: float,
    input_options: InputOptions,
    character_flags: CharacterFlags,
    overwrite: bool,
    as_json: bool,
) -> None:
    from hhi_core.formats import WRITE_OPTIONS_BY_SUFFIX
    from interact_hoi.jobs.postprocess import PostprocessJob, make_augmented_variants, make_corrected_variants

    require(
        0 < contact_threshold <= 0.5,
        f"--contact-threshold is in metres, above 0 and at most 0.5, not {contact_threshold:g}",
    )
    body = _resolve_existing_path(body)
    recordings = input_options.find_recordings(input_path, body)
    is_file_output = not output_path.is_dir() and (
        output_path.suffix.lower() in WRITE_OPTIONS_BY_SUFFIX if input_path.is_dir() else bool(output_path.suffix)
    )
    require(
        not (is_file_output and input_path.is_dir()),
        f"{input_path} is a directory, so -o must be a directory too, not {output_path}",
    )
    characters = character_flags.character_set
    require(is_file_output or characters is None, "--characters needs one output file; give -o NAME.glb")
    from hhi_core.devices import resolve_device

    device = str(resolve_device(device))
    worker_count = _resolve_worker_count(worker_count, device)
    postprocess_function, label = (
        (make_corrected_variants, "corrected") if command == "correct" else (make_augmented_variants, "augmented")
    )
    settings = {
        "command": command,
        "input": _get_input_root(input_path),
        **options,
        "body": body,
        **asdict(input_options),
    }
    settings["contact_threshold_m"] = contact_threshold
    job = PostprocessJob(
        partial(postprocess_function, body=body, device=device, **options), label, settings, body, contact_threshold
    )
    if is_file_output:
        _run_job_and_print_report(
            partial(
                job.write_file,
                recordings[0],
                output_path,
                options.get("count", 1),
                characters=characters,
                overwrite=overwrite,
            ),
            as_json,
        )
    else:
        _run_job_and_print_report(
            partial(job.write_directory, recordings, input_path, output_path, worker_count), as_json
        )


def correct(
    clips: ClipsArgument,
    output: OutputFlag,
    stages: tuple[Literal["body", "hands"], ...] = ("body", "hands"),
    body: BodyFileFlag = None,
    device: DeviceFlag = None,
    workers: WorkersFlag = None,
    contact_threshold: ContactThresholdFlag = 0.05,
    input_flags: InputFlags = DEFAULT_INPUT_OPTIONS,
    character_flags: CharacterFlags = DEFAULT_CHARACTER_OPTIONS,
    overwrite: OverwriteFlag = False,
    as_json: JsonFlag = False,
) -> None:
    """Remove penetration and restore contact. For a directory, the same command resumes an interrupted run.

    Args:
        clips: A clip with an object, or a directory of them.
        output: A new directory; for one clip it may be a file, whose suffix selects the format.
        stages: The stages to run.
    """
    require(bool(stages), "--stages is empty; give body, hands or both")
    _run_postprocess_command(
        "correct",
        {"stages": stages},
        clips,
        output,
        body,
        device,
        workers,
        contact_threshold,
        input_flags,
        character_flags,
        overwrite,
        as_json,
    )


def augment(
    clips: ClipsArgument,
    output: OutputFlag,
    count: int = 4,
    max_shift: float = 0.3,
    scale: float = 1.0,
    seed: int = 0,
    body: BodyFileFlag = None,
    device: DeviceFlag = None,
    workers: WorkersFlag = None,
    contact_threshold: ContactThresholdFlag = 0.05,
    input_flags: InputFlags = DEFAULT_INPUT_OPTIONS,
    character_flags: CharacterFlags = DEFAULT_CHARACTER_OPTIONS,
    overwrite: OverwriteFlag = False,
    as_json: JsonFlag = False,
) -> None:
    """Create clips by displacing the object. For a directory, the same command resumes an interrupted run.

    Args:
        clips: A clip with an object, or a directory of them.
        output: A new directory; for one clip it may be a file, whose suffix selects the format.
        count: Attempts per clip. Those that the filter rejects are reported and not written.
        max_shift: The maximum displacement of the object, in metres.
        scale: Resize the first object by this factor too.
        seed: The same seed gives a clip of the same name the same variants.
    """
    check_augmentation_options(count, max_shift, scale)
    options = {"count": count, "max_shift": max_shift, "scale": scale, "seed": seed}
    _run_postprocess_command(
        "augment",
        options,
        clips,
        output,
        body,
        device,
        workers,
        contact_threshold,
        input_flags,
        character_flags,
        overwrite,
        as_json,
    )


def main() -> None:
    """Run the `interact-hoi` command line."""
    commands = [prepare, correct, augment, sample, train, score, imitate, train_evaluator, import_official]
    run_cli("interact-hoi", "Unify, correct, augment and generate human-object interaction.", commands)

"""The `hhi` command."""

from dataclasses import asdict, dataclass, replace
from pathlib import Path
from typing import Annotated, Any

import tyro

from hhi_core.cli.constraint_flags import (
    RequiredConstraintsFlag,
    format_constraint_errors,
    read_constraints,
    summarize_constraints,
)
from hhi_core.cli.figures import DEFAULT_FIGURE_OPTIONS, FigureFlags
from hhi_core.cli.flags import (
    DEFAULT_CHARACTER_OPTIONS,
    DEFAULT_READ_OPTIONS,
    DEFAULT_WRITE_OPTIONS,
    BenchmarkFlags,
    CharacterFlags,
    InputFiles,
    ReadFlags,
    WriteFlags,
    WriteOptions,
)
from hhi_core.cli.studio import studio
from hhi_core.cli.study import study, study_results
from hhi_core.cli.table import table
from hhi_core.cli.train import RunOptions
from hhi_core.errors import InputError
from hhi_core.evaluation.options import EvaluatorConfig
from hhi_core.settings import require
from hhi_core.terminal import (
    BodyFileFlag,
    DeviceFlag,
    JsonFlag,
    OptionalOutputFlag,
    OutputFlag,
    OverwriteFlag,
    print_result,
    run_cli,
)


def info(
    files: InputFiles,
    body: BodyFileFlag = None,
    read_flags: ReadFlags = DEFAULT_READ_OPTIONS,
    as_json: JsonFlag = False,
) -> None:
    """Describe a clip.

    Args:
        files: One file, or one for each person.
    """
    from hhi_core.motion import STANDARD_SKELETON

    motion = read_flags.load(*files, body=body)
    properties = {
        "people": motion.num_people,
        "frames": motion.num_frames,
        "fps": round(motion.fps, 3),
        "seconds": round(motion.seconds, 3),
        "joints": len(motion.joint_names),
        "skeleton": "standard" if motion.skeleton == STANDARD_SKELETON else "own",
        "highest_joint_m": round(float(motion.joints[..., 1].max()), 3),
        "lowest_joint_m": round(float(motion.joints[..., 1].min()), 3),
    }
    object_names = [rigid_object.name for rigid_object in motion.objects]
    table_rows = [
        *properties.items(),
        *(("object", name) for name in object_names),
        *(("caption", caption) for caption in motion.captions),
    ]
    details = {"objects": object_names, "captions": motion.captions, "joint_names": motion.joint_names}
    if provenance := motion.provenance:
        details |= asdict(provenance)
        table_rows += [("matched", caption) for caption in provenance.matched_captions]
        table_rows += [("model", provenance.model), ("licence", provenance.licence)]
    if motion.constraint_reports:
        details["constraints"] = summarize_constraints(motion)
        table_rows += [("error", line) for line in format_constraint_errors(motion)]
    print_result(
        properties | details, "\n".join(f"{name:16}{property_value}" for name, property_value in table_rows), as_json
    )


def convert(
    files: InputFiles,
    output: OutputFlag,
    retarget: bool = False,
    caption: tuple[str, ...] = (),
    body: BodyFileFlag = None,
    read_flags: ReadFlags = DEFAULT_READ_OPTIONS,
    write_flags: WriteFlags = DEFAULT_WRITE_OPTIONS,
    as_json: JsonFlag = False,
) -> None:
    """Write a clip in another format.

    Args:
        files: One file, or one for each person: .npz, .bvh, .glb, .gltf, .vrm, .vrma, .fbx, .amc, .npy, .c3d, or SMPL
            parameters in .pt or .pkl.
        output: Its suffix selects the format: .npz, .glb, .bvh, .vrma, .npy, .smplx.npz, .smplh.npz, .smpl.npz, .html,
            .png, .mp4 or .gif.
        retarget: Retarget the clip to the standard skeleton.
        caption: Captions to store in place of the clip's own.
    """
    input_paths = [*files, body, read_flags.mapping]
    write_flags.plan_output(output, input_paths)
    motion = read_flags.load(*files, body=body)
    plan = write_flags.plan_output(output, input_paths, motion.num_people)
    motion = motion.retarget() if retarget else motion
    output_paths = write_flags.save_clips([replace(motion, captions=caption or motion.captions)], plan, body)
    print_result({"files": output_paths}, "\n".join(map(str, output_paths)), as_json)


def fit(
    files: InputFiles,
    output: OutputFlag,
    body: BodyFileFlag = None,
    device: DeviceFlag = None,
    read_flags: ReadFlags = DEFAULT_READ_OPTIONS,
    write_flags: WriteFlags = DEFAULT_WRITE_OPTIONS,
    as_json: JsonFlag = False,
) -> None:
    """Fit a body's pose and shape to joints, markers or a clip, and report the error.

    Args:
        files: One file, or one for each person: joints or markers in .npy, markers in .c3d, or any clip with --body.
        output: Its suffix selects the format, as for convert.
    """
    from hhi_core.body import dress, load_body_model
    from hhi_core.formats import POINT_SUFFIXES
    from hhi_core.formats.saving import get_output_family

    input_paths = [*files, body, read_flags.mapping]
    write_flags.plan_output(output, input_paths)
    if files[0].suffix.lower() in POINT_SUFFIXES:
        body_model = None if body is None else load_body_model(body, family=get_output_family(output))
        points, fps, marker_names = read_flags.load_points(*files)
        plan = write_flags.plan_output(output, input_paths, len(points))
        from hhi_core.body.fitting import fit_points

        motion = fit_points(points, fps, marker_names, body=body_model, device=device)
    else:
        require(body is not None, f"{files[0]} has a skeleton already; give --body to fit it to your SMPL model")
        source_motion = read_flags.load(*files, body=body).retarget()
        plan = write_flags.plan_output(output, input_paths, source_motion.num_people)
        motion = dress(source_motion, body, family=get_output_family(output))[0]
        points = source_motion.joints
        marker_names = None
    from hhi_core.body.fitting import compute_fitting_error

    mean_error = compute_fitting_error(motion, points, marker_names, body)
    output_paths = write_flags.save_clips([motion], plan, body)
    summary = f"mean error {1000 * mean_error:.1f} mm over the {'joints' if marker_names is None else 'markers'}"
    print_result(
        {"files": output_paths, "mean_error_m": mean_error}, "\n".join([summary, *map(str, output_paths)]), as_json
    )


def refine(
    files: InputFiles,
    output: OutputFlag,
    fixed: tuple[int, ...] = (),
    body: BodyFileFlag = None,
    device: DeviceFlag = None,
    read_flags: ReadFlags = DEFAULT_READ_OPTIONS,
    write_flags: WriteFlags = DEFAULT_WRITE_OPTIONS,
    as_json: JsonFlag = False,
) -> None:
    """Pin planted feet, and lift people out of the floor and out of each other, keeping their hands' contacts.

    Args:
        files: One file, or one for each person.
        output: Its suffix selects the format, as for convert.
        fixed: The indices, from 0, of people to leave unchanged.
    """
    from hhi_core import metrics
    from hhi_core.body import dress
    from hhi_core.formats.saving import get_output_family

    input_paths = [*files, body, read_flags.mapping]
    write_flags.plan_output(output, input_paths)
    source_motion = read_flags.load(*files, body=body).retarget()
    plan = write_flags.plan_output(output, input_paths, source_motion.num_people)
    # Imported after validation, so that an invalid file is rejected without the delay of importing torch.
    from hhi_core.refinement.refine import refine

    refined_motion = refine(
        dress(source_motion, body, family=get_output_family(output))[0], fixed=fixed, body=body, device=device
    )
    output_paths = write_flags.save_clips([refined_motion], plan, body)
    skating_speeds = [metrics.foot_skating(motion) for motion in (source_motion, refined_motion)]
    mean_displacement = metrics.mpjpe(source_motion, refined_motion)
    summary = (
        f"foot skating {skating_speeds[0]:.2f} to {skating_speeds[1]:.2f} m/s; "
        f"joints moved {100 * mean_displacement:.1f} cm on average"
    )
    report = {"files": output_paths, "foot_skating": skating_speeds, "moved_m": mean_displacement}
    print_result(report, "\n".join([summary, *map(str, output_paths)]), as_json)


def edit(
    files: InputFiles,
    output: OutputFlag,
    constraints: RequiredConstraintsFlag,
    fixed: tuple[int, ...] = (),
    body: BodyFileFlag = None,
    device: DeviceFlag = None,
    read_flags: ReadFlags = DEFAULT_READ_OPTIONS,
    write_flags: WriteFlags = DEFAULT_WRITE_OPTIONS,
    as_json: JsonFlag = False,
) -> None:
    """Make a clip meet paths, joint targets, contacts, keyframes or a loop, with the solver and no model.

    Args:
        files: One file, or one for each person.
        output: Its suffix selects the format, as for convert.
        fixed: The indices, from 0, of people to leave unchanged.
    """
    from hhi_core.body import dress
    from hhi_core.formats.saving import get_output_family

    loaded_constraints, constraint_files = read_constraints(constraints)
    input_paths = [*files, *constraint_files, body, read_flags.mapping]
    write_flags.plan_output(output, input_paths)
    source_motion = read_flags.load(*files, body=body).retarget()
    plan = write_flags.plan_output(output, input_paths, source_motion.num_people)
    from hhi_core.constraints import apply_constraints

    source_motion = dress(source_motion, body, family=get_output_family(output))[0]
    edited_motion = apply_constraints(source_motion, loaded_constraints, fixed=fixed, body=body, device=device)
    output_paths = write_flags.save_clips([edited_motion], plan, body)
    print_result(
        {"files": output_paths, "constraints": summarize_constraints(edited_motion)},
        "\n".join([*format_constraint_errors(edited_motion), *map(str, output_paths)]),
        as_json,
    )


def view(
    files: InputFiles,
    output: OptionalOutputFlag = None,
    separate: bool = False,
    figure: FigureFlags = DEFAULT_FIGURE_OPTIONS,
    overwrite: OverwriteFlag = False,
    body: BodyFileFlag = None,
    character_flags: CharacterFlags = DEFAULT_CHARACTER_OPTIONS,
    read_flags: ReadFlags = DEFAULT_READ_OPTIONS,
    as_json: JsonFlag = False,
) -> None:
    """Show clips in the browser, or write them to a page, a contact sheet, a time-lapse figure or videos.

    Args:
        files: Each is a clip, but NAME_a and NAME_b, P1 and P2, or person1/NAME and person2/NAME are the people of
            one, and so are all other BVH, AMC or FBX files.
        output: A .html page, a .png picture, or a .mp4, .gif, .webm or .mov video. Without it, a temporary page opens
            in the browser.
        separate: Show those other BVH, AMC or FBX files as a clip each.
    """
    import tempfile
    import webbrowser

    from hhi_core.formats import MAX_CLIPS_BY_SUFFIX, group_files_by_clip

    file_groups = group_files_by_clip(files, should_separate=separate)
    supported_suffixes = (*MAX_CLIPS_BY_SUFFIX, ".mp4", ".gif")
    write_options = WriteOptions(overwrite=overwrite, **asdict(character_flags))
    input_paths = [*files, body, read_flags.mapping]
    if figure.is_requested(output):
        output_path = figure.check_output(output, input_paths)
        named_clips = [
            (clip_files[0], motion)
            for clip_files in file_groups
            for motion in read_flags.load_all(*clip_files, body=body)
        ]
        figure.save_figure(named_clips, output_path, write_options.get_drawn_body(body))
        print_result({"files": [output_path]}, str(output_path), as_json)
        return
    if output:
        require(
            output.suffix.lower() in supported_suffixes,
            f"cannot show clips in {output}; use {', '.join(supported_suffixes)}, or hhi convert",
        )
        write_options.plan_output(output, input_paths, clip_count=len(file_groups))
    captioned_motions = [
        replace(motion, captions=motion.captions or [clip_files[0].stem])
        for clip_files in file_groups
        for motion in read_flags.load_all(*clip_files, body=body)
    ]
    output_path = output or Path(tempfile.mkdtemp(prefix="hhi-")) / "view.html"
    output_paths = write_options.save_clips(
        captioned_motions, write_options.plan_output(output_path, input_paths, clip_count=len(captioned_motions)), body
    )
    print_result({"files": output_paths}, "\n".join(map(str, output_paths)), as_json)
    if output is None:
        webbrowser.open(output_path.as_uri())


def check(data: tyro.conf.Positional[Path], body: BodyFileFlag = None, as_json: JsonFlag = False) -> None:
    """Read every clip of a dataset and list all its problems.

    Args:
        data: InterHuman, Inter-X, a directory of two-person clips, or one of prepared clips with objects.
    """
    from hhi_core.datasets import check_dataset
    from hhi_core.datasets.reference_counts import compare_counts

    dataset, clip_counts, problems = check_dataset(data, body=body, show_progress=True)
    report_lines = [f"{'problem' if problem.is_fatal else 'note'}: {problem.message}" for problem in problems]
    report_lines.append(
        f"{dataset.kind}: " + ", ".join(f"{clip_count} {split}" for split, clip_count in clip_counts.items()) + " clips"
    )
    comparisons = compare_counts(dataset, clip_counts)
    report_lines += [f"{stage}: {comparison}" for stage, comparison in comparisons.items()]
    report = {
        "kind": dataset.kind,
        "clips": clip_counts,
        "counts": {stage: asdict(comparison) for stage, comparison in comparisons.items()},
        "problems": [{"message": problem.message, "fatal": problem.is_fatal} for problem in problems],
    }
    print_result(report, "\n".join(report_lines), as_json)
    if fatal_count := sum(problem.is_fatal for problem in problems):
        raise InputError(f"problems that would stop training or scoring: {fatal_count}; each is listed with its remedy")


def score(outputs: InputFiles, options: BenchmarkFlags, as_json: JsonFlag = False) -> None:
    """Score any method's output, without its code.

    Args:
        outputs: For each method, a directory of clips with captions, or an .npz with m1, m2, lens and texts.
    """
    from hhi_core.evaluation.two_person.feature_files import open_feature_archive

    # Opening the files first rejects one over the size limit without the delay of importing torch.
    for path in filter(Path.is_file, outputs):
        with open_feature_archive(path):
            pass
    from hhi_core.evaluation.benchmark import run_benchmark

    report = run_benchmark(outputs, options, progress=True)
    print_result(asdict(report), report.to_markdown(), as_json)


@dataclass(frozen=True)
class _EvaluatorOptions(RunOptions):
    data: Path | None = None
    """InterHuman, Inter-X or a directory of clips with captions. Its test split is not read."""


def train_evaluator(options: Annotated[_EvaluatorOptions, tyro.conf.arg(name="")], as_json: JsonFlag = False) -> None:
    """Train an evaluator for your own data. The same command resumes an interrupted run."""

    def train_stages(*arguments: Any, **keywords: Any) -> dict[str, dict[str, float]]:
        from hhi_core.evaluation import training

        return {"evaluator": training.train_evaluator(*arguments, **keywords)}

    options.run_training(EvaluatorConfig(), train_stages, as_json)


def main() -> None:
    """Run the `hhi` command line."""
    commands = [
        info,
        convert,
        view,
        studio,
        fit,
        refine,
        edit,
        check,
        score,
        table,
        study,
        study_results,
        train_evaluator,
    ]
    run_cli("hhi", "Inspect, convert, view, fit, refine, edit and score motion.", commands)

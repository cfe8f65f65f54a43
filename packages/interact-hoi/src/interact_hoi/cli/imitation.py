"""The command `imitate`, which imports MuJoCo and torch only when it runs."""

from dataclasses import replace
from importlib.util import find_spec
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Literal

import tyro

from hhi_core.cli import DEFAULT_CHARACTER_OPTIONS, CharacterFlags, ReportToFlag
from hhi_core.files import check_empty_directory, check_inputs_not_overwritten, check_paths_disjoint, check_writable
from hhi_core.settings import apply_overrides, flags_to_assignments, require
from hhi_core.terminal import (
    BodyFileFlag,
    DeviceFlag,
    JsonFlag,
    OptionalOutputFlag,
    OverwriteFlag,
    SettingsFlag,
    print_result,
    print_settings,
)
from hhi_core.training import DEFAULT_TRACKERS
from interact_hoi.cli.input_flags import DEFAULT_INPUT_OPTIONS, InputFlags, InputOptions
from interact_hoi.imitation.config import (
    DEFAULT_ITERATION_COUNT,
    DEFAULT_ROLLOUT_COUNT,
    PRESETS,
    ImitationConfig,
    check_run_counts,
)

if TYPE_CHECKING:
    from hhi_core.motion import Motion
    from interact_hoi.imitation.policy import Policy

MAX_CLIPS = 2048


def check_imitation_dependencies() -> None:
    """Raise `InputError` if a package of the `imitation` extra is not installed."""
    missing_packages = [name for name in ("mujoco", "rsl_rl", "vhacdx") if find_spec(name) is None]
    require(
        not missing_packages,
        f"imitation needs {', '.join(missing_packages)}; install the extra interact-hoi[imitation]",
    )


def _check_output_file(output_path: Path, clip_count: int, input_paths: list[Path], *, overwrite: bool) -> None:
    from hhi_core.formats import plan_output

    if output_path.suffix.lower() != ".xml":
        plan_output(output_path, [1] * clip_count, overwrite=overwrite, inputs=input_paths)
        return
    require(clip_count == 1, "an MJCF file holds one clip's scene; give a directory as -o")
    check_inputs_not_overwritten([output_path], input_paths)
    check_writable(output_path)


def read_clips(
    paths: tuple[Path, ...],
    output_directory: Path | None,
    body_path: Path | None,
    input_options: InputOptions = DEFAULT_INPUT_OPTIONS,
    output_path: Path | None = None,
    *,
    overwrite: bool = False,
) -> "dict[str, Motion]":
    """Read the clips in `paths`, keyed by names that are valid file names.

    Raise `InputError` if `output_directory` or `output_path` overlaps an input.
    """
    from interact_hoi.jobs.runner import list_input_paths

    recordings = [recording for path in paths for recording in input_options.find_recordings(path, body_path)]
    input_paths = [*paths, *list_input_paths(*recordings)]
    for output in filter(None, (output_directory, output_path)):
        check_paths_disjoint(output, input_paths)
    if output_path is not None:
        _check_output_file(output_path, len(recordings), input_paths, overwrite=overwrite)
    require(len(recordings) <= MAX_CLIPS, f"{len(recordings)} clips is over the limit of {MAX_CLIPS}; give fewer")
    clip_names = [recording.name.replace("/", "_") for recording in recordings]
    require(
        len({name.casefold() for name in clip_names}) == len(clip_names), "two clips have the same name; rename one"
    )
    return {name: recording.read() for name, recording in zip(clip_names, recordings, strict=True)}


def _load_policy(checkpoint: str, overrides: list[str], device: str | None) -> "tuple[Policy, ImitationConfig]":
    check_imitation_dependencies()
    from hhi_core.devices import resolve_device
    from interact_hoi.imitation.policy import Policy

    policy = Policy.load(checkpoint).to(resolve_device(device))
    config = apply_overrides(policy.description.config, overrides)
    trained_config = policy.description.config
    require(
        replace(config, scene=trained_config.scene) == trained_config,
        "the settings of a trained policy are fixed; with --checkpoint, override only scene.* settings",
    )
    return policy, config


def _resolve_output_paths(
    output_path: Path | None, clip_path: Path, *, is_evaluation: bool
) -> tuple[Path | None, Path | None]:
    """Return the output directory and output file, each of which may be None.

    Evaluation (`is_evaluation`) writes only the requested `output_path` and never overwrites earlier results.
    """
    from hhi_core.formats import get_suffix

    if output_path is None:
        return None if is_evaluation else Path(f"{clip_path.resolve().stem}-run"), None
    if output_path.is_dir() or not output_path.suffix[1:2].isalpha():
        if is_evaluation:
            check_empty_directory(output_path)
        return output_path, None
    return None if is_evaluation else output_path.with_name(
        f"{output_path.name[: -len(get_suffix(output_path))]}-run"
    ), output_path


def imitate(
    clips: Annotated[tyro.conf.Positional[tuple[Path, ...]], tyro.conf.arg(metavar="CLIP_OR_DIRECTORY ...")] = (),
    output: OptionalOutputFlag = None,
    iterations: int | None = None,
    rollouts: int = DEFAULT_ROLLOUT_COUNT,
    mass: float | None = None,
    object: str | None = None,
    checkpoint: str | None = None,
    preset: Literal["starter", "paper"] | None = None,
    settings: SettingsFlag = (),
    show: bool = False,
    seed: int = 0,
    body: BodyFileFlag = None,
    device: DeviceFlag = None,
    report_to: ReportToFlag = DEFAULT_TRACKERS,
    input_flags: InputFlags = DEFAULT_INPUT_OPTIONS,
    character_flags: CharacterFlags = DEFAULT_CHARACTER_OPTIONS,
    overwrite: OverwriteFlag = False,
    as_json: JsonFlag = False,
) -> None:
    """Train a simulated person to perform clips with a free object, and report how often they succeed.

    Args:
        clips: One person and at least one object in each. Several clips share one policy.
        output: The run directory; by default CLIP-run.
            A file such as lift.glb receives the rollout, and the run directory is then lift-run.
        iterations: Total PPO iterations; 600 by default. The same command resumes; a higher value continues training.
        rollouts: Episodes per clip over which success is measured.
        mass: The object's mass in kilograms; by default estimated from its size.
        object: The name of the free object; by default the one that the hands move farthest.
        checkpoint: Evaluate this policy instead of training one.
        preset: starter, the default, learns on a CPU. paper is PhysHOI's, and needs far more steps.
        settings: Change any setting that --show lists.
        show: Print every setting and exit.
        seed: The same seed gives the same run.
    """
    overrides = [*settings, *flags_to_assignments("scene", mass=mass, object=object)]
    config = apply_overrides(PRESETS[preset or "starter"], overrides)
    policy = None
    if checkpoint is not None:
        require(
            preset is None and iterations is None,
            "--checkpoint evaluates without training; omit --preset and --iterations",
        )
        policy, config = _load_policy(checkpoint, overrides, device)
    if show:
        return print_settings(config, as_json)
    require(bool(clips), "give a clip with an object, as in: interact-hoi imitate lift.npz")
    iterations = DEFAULT_ITERATION_COUNT if iterations is None else iterations
    check_run_counts(iterations, rollouts)
    check_imitation_dependencies()
    output_directory, output_path = _resolve_output_paths(output, clips[0], is_evaluation=policy is not None)
    if characters := character_flags.character_set:
        from hhi_core.formats import plan_output

        require(output_path is not None, "--characters needs an output file; give -o NAME.glb")
        plan_output(output_path or "", characters=characters, overwrite=True)
    motions = read_clips(clips, output_directory, body, input_flags, output_path, overwrite=overwrite)
    from interact_hoi.imitation import results, run

    if policy is not None:
        imitation_result = run.evaluate_policy(motions, policy, config, rollout_count=rollouts, seed=seed, body=body)
    else:
        assert output_directory is not None
        options = {"iterations": iterations, "rollouts": rollouts, "seed": seed, "body": body, "device": device}
        imitation_result = run.imitate(motions, output_directory, config, progress=True, report_to=report_to, **options)
        output_directory /= "rollouts"
    written_paths = []
    if output_directory:
        results.write_results(imitation_result, output_directory, body)
        written_paths.append(output_directory)
    if output_path:
        written_paths += results.write_output_file(
            imitation_result, output_path, body, characters=characters, overwrite=overwrite
        )
    print_result(
        {**imitation_result.build_summary(), "files": written_paths},
        "\n\n".join([results.format_results(imitation_result), *map(str, written_paths)]),
        as_json,
    )

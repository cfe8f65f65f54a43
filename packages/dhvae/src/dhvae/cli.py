"""The `dhvae` command."""

import math
from dataclasses import asdict, replace
from importlib import import_module
from pathlib import Path

import tyro

import dhvae
from dhvae.presets import PRESETS, Preset
from hhi_core.cli import (
    DEFAULT_CHARACTER_OPTIONS,
    DEFAULT_EXPORT_OPTIONS,
    DEFAULT_READ_OPTIONS,
    AllowNearestFlag,
    CharacterFlags,
    CheckpointFlag,
    ConstraintsFlag,
    ExportFlags,
    InputFiles,
    ListPromptsFlag,
    PrecisionFlag,
    ReadFlags,
    TrainingFlags,
    WriteOptions,
    build_editing_commands,
    print_prompts,
    read_constraints,
    read_prompts,
)
from hhi_core.learning import STARTER_MAX_SECONDS, check_seconds
from hhi_core.settings import require
from hhi_core.terminal import (
    DeviceFlag,
    JsonFlag,
    OptionalOutputFlag,
    OutputFlag,
    OverwriteFlag,
    print_result,
    run_cli,
)


def sample(
    prompt: tyro.conf.Positional[str | None] = None,
    output: OptionalOutputFlag = None,
    prompts: Path | None = None,
    count: int = 1,
    seconds: float | None = None,
    seed: int = 0,
    guidance: float | None = None,
    steps: int | None = None,
    constraints: ConstraintsFlag = None,
    allow_nearest: AllowNearestFlag = False,
    should_list_prompts: ListPromptsFlag = False,
    checkpoint: CheckpointFlag = None,
    device: DeviceFlag = None,
    precision: PrecisionFlag = "auto",
    export: ExportFlags = DEFAULT_EXPORT_OPTIONS,
    as_json: JsonFlag = False,
) -> None:
    """Generate two-person motion from text.

    Args:
        prompt: What the two people do.
        output: The output file. Its suffix selects the format: .html, .png, .mp4, .gif, .glb, .bvh, .smplx.npz, .npz,
            .npy and so on. By default sample.html, which only --overwrite replaces.
        prompts: A text file with one prompt per line, instead of PROMPT. A line that starts with # is a comment.
        count: The number of clips for each prompt.
        seconds: The clip duration; by default that of the most similar training clips.
        seed: The random seed. The same seed gives the same clips.
        guidance: The guidance scale (how strongly to follow the text); by default the checkpoint's.
        steps: The number of DDIM steps; by default the checkpoint's.
    """
    if should_list_prompts:
        model = dhvae.DHVAE.from_pretrained(checkpoint, device="cpu")
        return print_prompts(model.example_prompts, as_json, model.example_clauses)
    prompt_texts = read_prompts([] if prompt is None else [prompt], prompts, count)
    if checkpoint is None:
        check_seconds(seconds, STARTER_MAX_SECONDS)
    loaded_constraints, constraint_files = read_constraints(constraints)
    output_plan = export.plan_export(output, [prompts, *constraint_files], 2, count * len(prompt_texts))

    model = dhvae.DHVAE.from_pretrained(checkpoint, device=device, precision=precision)
    repeated_prompts = [text for text in prompt_texts for _ in range(count)]
    motions = model.iter_clips(
        repeated_prompts,
        seconds=seconds,
        seed=seed,
        guidance=guidance,
        steps=steps,
        allow_nearest=allow_nearest,
        constraints=loaded_constraints,
    )
    export.write_clips(motions, output_plan, seed, as_json, device, constraints=loaded_constraints)


def reconstruct(
    files: InputFiles,
    output: OutputFlag,
    start: float = 0.0,
    seconds: float | None = None,
    checkpoint: CheckpointFlag = None,
    device: DeviceFlag = None,
    character_flags: CharacterFlags = DEFAULT_CHARACTER_OPTIONS,
    read_flags: ReadFlags = DEFAULT_READ_OPTIONS,
    overwrite: OverwriteFlag = False,
    as_json: JsonFlag = False,
) -> None:
    """Pass a two-person clip through the VAE, and report the error.

    Args:
        files: One file, or one for each person.
        output: The output file. Its suffix selects the format. A .html or .png file shows the original too.
        start: The start time in seconds.
        seconds: The duration to reconstruct; by default the rest of the clip.
    """
    from hhi_core.features import FPS
    from hhi_core.formats import MAX_CLIPS_BY_SUFFIX
    from hhi_core.metrics import mpjpe

    write_options = WriteOptions(overwrite=overwrite, **asdict(character_flags))
    clip_count = 2 if output.suffix.lower() in MAX_CLIPS_BY_SUFFIX else 1
    output_plan = write_options.plan_output(output, [*files, read_flags.mapping], 2, clip_count)
    motion = read_flags.load(*files).retarget().resample(FPS)
    require(0 <= start * FPS <= motion.num_frames - 1, f"--start must lie within the clip's {motion.seconds:.2f} s")
    require(seconds is None or 1 / FPS <= seconds < math.inf, f"--seconds must be a positive length, not {seconds}")
    motion = motion.crop(round(start * FPS)).crop(0, None if seconds is None else round(seconds * FPS))
    reconstruction = dhvae.DHVAE.from_pretrained(checkpoint, device=device).reconstruct(motion)
    joint_error = mpjpe(motion, reconstruction)
    comparison_clips = [replace(reconstruction, captions=["reconstruction"]), replace(motion, captions=["original"])]
    output_paths = write_options.save_clips(
        comparison_clips if output_plan.clip_count == 2 else [reconstruction], output_plan
    )
    print_result(
        {"files": output_paths, "mpjpe_m": joint_error},
        f"{output}: mean joint error {100 * joint_error:.1f} cm",
        as_json,
    )


def train(training: TrainingFlags, preset: Preset | None = None, as_json: JsonFlag = False) -> None:
    """Train on clips with captions. The same command resumes an interrupted run.

    Args:
        preset: The model's size and the training settings; by default the starter's.
    """
    training.run_stages(PRESETS, preset, lambda: import_module("dhvae.train").TrainingRun, as_json)


def import_official(
    file: tyro.conf.Positional[Path], output: OutputFlag, mean: Path, std: Path, as_json: JsonFlag = False
) -> None:
    """Convert a checkpoint of the official release.

    Args:
        file: A .ckpt file of either stage.
        output: The checkpoint directory to create.
        mean: InterGen's global_mean.npy, which the release calls interhuman_mean.npy.
        std: InterGen's global_std.npy, which the release calls interhuman_std.npy.
    """
    from dhvae.official import import_official

    model = import_official(file, output, mean=mean, std=std)
    print_result({"checkpoint": output, "config": asdict(model.config)}, str(output), as_json)


def main() -> None:
    """Run the `dhvae` command with the arguments in `sys.argv`."""
    run_cli(
        "dhvae",
        "Text to two-person motion with DHVAE.",
        [sample, *build_editing_commands(lambda: dhvae.DHVAE), reconstruct, train, import_official],
    )

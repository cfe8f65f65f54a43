"""The `intercmdm` command."""

import math
import os
import sys
from contextlib import redirect_stdout, suppress
from dataclasses import asdict, dataclass, replace
from functools import partial
from importlib import import_module
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

import tyro

from hhi_core.cli import (
    DEFAULT_EXPORT_OPTIONS,
    DEFAULT_READ_OPTIONS,
    AllowNearestFlag,
    CheckpointFlag,
    ConstraintsFlag,
    ExportFlags,
    InputFiles,
    ListPromptsFlag,
    PrecisionFlag,
    ReadFlags,
    TrainingFlags,
    build_editing_commands,
    print_prompts,
    read_constraints,
    read_prompts,
)
from hhi_core.learning import MAX_SECONDS, check_prompt, check_seconds
from hhi_core.settings import require
from hhi_core.terminal import (
    DeviceFlag,
    JsonFlag,
    OptionalOutputFlag,
    OutputFlag,
    print_diagnostic,
    print_result,
    run_cli,
)
from intercmdm.config import Mode, Schedule, Strategy
from intercmdm.presets import PRESETS, Preset

if TYPE_CHECKING:
    from intercmdm.pipeline import InterCMDM


@dataclass(frozen=True)
class GenerationOptions:
    """Options for loading the model and sampling."""

    seed: int = 0
    """The random seed. The same seed gives the same motion."""
    guidance: float | None = None
    """The guidance scale (how strongly to follow the text). This and the next four default to the checkpoint's."""
    steps: int | None = None
    """Denoising steps for each block."""
    schedule: Schedule | None = None
    """Denoise several blocks at once (pyramid, full-sequence), or one at a time (autoregressive)."""
    temperature: float | None = None
    """The noise scale after the first block. Lower values give more stable, less varied motion."""
    lag: int | None = None
    """The distance in tokens within which the follower attends to the leader."""
    allow_nearest: AllowNearestFlag = False
    checkpoint: CheckpointFlag = None
    device: DeviceFlag = None
    precision: PrecisionFlag = "auto"

    def load_pipeline(self) -> "InterCMDM":
        """Load the pipeline from `checkpoint`, on `device` and with `precision`."""
        from intercmdm.pipeline import InterCMDM

        return InterCMDM.from_pretrained(self.checkpoint, device=self.device, precision=self.precision)

    @property
    def options(self) -> dict[str, Any]:
        """The keyword arguments that the pipeline's generation methods share."""
        return {
            "guidance": self.guidance,
            "steps": self.steps,
            "schedule": self.schedule,
            "temperature": self.temperature,
            "lag": self.lag,
            "allow_nearest": self.allow_nearest,
        }


GenerationFlags = Annotated[GenerationOptions, tyro.conf.arg(name="")]
DEFAULT_GENERATION_OPTIONS = GenerationOptions()


def sample(
    prompt: tyro.conf.Positional[tuple[str, ...]] = (),
    output: OptionalOutputFlag = None,
    seconds: tuple[float, ...] = (),
    prompts: Path | None = None,
    chain: bool = False,
    count: int = 1,
    mode: Mode = "simultaneous",
    strategy: Strategy = "latent",
    constraints: ConstraintsFlag = None,
    should_list_prompts: ListPromptsFlag = False,
    generation: GenerationFlags = DEFAULT_GENERATION_OPTIONS,
    export: ExportFlags = DEFAULT_EXPORT_OPTIONS,
    as_json: JsonFlag = False,
) -> None:
    """Generate two-person motion from one prompt, or from a sequence of prompts.

    Args:
        prompt: What the two people do, and what they do next. Put each in quotes, and all before the flags.
        output: The output file. Its suffix selects the format: .html, .png, .mp4, .gif, .glb, .bvh, .smplx.npz, .npz,
            .npy and so on. By default sample.html, which only --overwrite replaces.
        seconds: One duration for all prompts, or one for each; by default that of the most similar training clips.
        prompts: A text file with one prompt per line, each for a separate clip, instead of PROMPT. A line that
            starts with # is a comment.
        chain: Use the file's prompts in sequence for one clip.
        count: The number of samples of each clip.
        mode: The attention pattern between the two people.
        strategy: The transition method between prompts. The last two are the paper's baselines.
    """
    if should_list_prompts:
        model = generation.load_pipeline()
        return print_prompts(model.example_prompts, as_json, model.example_clauses)
    prompt_texts = read_prompts(list(prompt), prompts, count)
    seed = generation.seed
    options = generation.options
    if len(prompt) > 2 and not any(" " in text for text in prompt):
        print_diagnostic("warning: each word is taken as a prompt of its own; put a sentence in quotes")
    is_chained = len(prompt_texts) > 1 and (chain or prompts is None)
    require(
        len(seconds) in (0, 1, len(prompt_texts)),
        f"{len(seconds)} lengths for {len(prompt_texts)} prompts; give one, or one for each",
    )
    for duration in seconds:
        check_seconds(duration)
    loaded_constraints, constraint_files = read_constraints(constraints)
    options |= {"constraints": loaded_constraints}
    output_plan = export.plan_export(
        output, [prompts, *constraint_files], 2, count * (1 if is_chained else len(prompt_texts))
    )

    model = generation.load_pipeline()
    durations = seconds[0] if len(seconds) == 1 else seconds or None
    if is_chained:
        motions = (
            model.rollout(
                prompt_texts, seconds=durations, seed=seed + variant_index, mode=mode, strategy=strategy, **options
            )
            for variant_index in range(count)
        )
    else:
        durations = [duration for duration in seconds for _ in range(count)] if len(seconds) > 1 else durations
        motions = model.iter_clips(
            [prompt_text for prompt_text in prompt_texts for _ in range(count)],
            seconds=durations,
            seed=seed,
            mode=mode,
            **options,
        )
    export.write_clips(motions, output_plan, seed, as_json, generation.device, constraints=loaded_constraints)


def group(
    pair: tyro.conf.UseAppendAction[list[tuple[int, int, str]]],
    output: OptionalOutputFlag = None,
    seconds: float | None = None,
    generation: GenerationFlags = DEFAULT_GENERATION_OPTIONS,
    export: ExportFlags = DEFAULT_EXPORT_OPTIONS,
    as_json: JsonFlag = False,
) -> None:
    """Generate 3 to 8 people from pairs, each with a prompt. A person in several pairs acts in one after another.

    Args:
        pair: Two people, counted from 0, and what they do, as in --pair 0 1 "two people shake hands". Repeat the flag.
        output: The output file. Its suffix selects the format. By default sample.html, which only --overwrite replaces.
        seconds: The duration of the scene; by default long enough for every action.
    """
    for *_, prompt in pair:
        check_prompt(prompt)
    from hhi_core.constraints import schedule_pairs

    person_count = 1 + max(max(scheduled_pair.people) for scheduled_pair in schedule_pairs(pair))
    output_plan = export.plan_export(output, [], person_count)
    motion = generation.load_pipeline().generate_group(
        pair, seconds=seconds, seed=generation.seed, **generation.options
    )
    # The group is refined already, unless it is fitted to another body.
    export = replace(export, refine="off") if export.refine == "auto" and export.body is None else export
    export.write_clips([motion], output_plan, generation.seed, as_json, generation.device)


def react(
    files: InputFiles,
    output: OutputFlag,
    prompt: str | None = None,
    person: int | None = None,
    seconds: float | None = None,
    mode: Mode | None = None,
    max_distance: float | None = None,
    generation: GenerationFlags = DEFAULT_GENERATION_OPTIONS,
    read_flags: ReadFlags = DEFAULT_READ_OPTIONS,
    export: ExportFlags = DEFAULT_EXPORT_OPTIONS,
    as_json: JsonFlag = False,
) -> None:
    """Generate a partner for a one-person clip, or continue a two-person clip.

    Args:
        files: One file, or one for each person.
        output: The output file. Its suffix selects the format.
        prompt: What the two people do; by default the clip's first caption.
        person: Keep only this person of the clip, counted from 0, and generate a new partner.
        seconds: The duration by which to continue a two-person clip.
        mode: By default reactive for one person, and simultaneous for two.
        max_distance: The distance in metres within which a partner stays, or inf; by default the action's usual one.
    """
    if prompt is not None:
        check_prompt(prompt)
    output_plan = export.plan_export(output, [*files, read_flags.mapping], 2)
    motion = read_flags.load(*files, body=export.body)
    require(person is None or 0 <= person < motion.num_people, f"--person must be from 0 to {motion.num_people - 1}")
    input_motion = motion if person is None else motion.select(person)
    seed = generation.seed
    output_motion = generation.load_pipeline().react(
        input_motion, prompt, seconds=seconds, seed=seed, mode=mode, max_distance=max_distance, **generation.options
    )
    if input_motion.num_people == 2 and export.refine == "auto":
        # Refinement would modify the input frames, which must be returned unchanged.
        export = replace(export, refine="off")
    fixed_person_indices = (0,) if input_motion.num_people == 1 else ()
    export.write_clips([output_motion], output_plan, seed, as_json, generation.device, fixed_person_indices)


def stream(
    prompt: tyro.conf.Positional[str] = "two people walk side by side",
    output: OptionalOutputFlag = None,
    mode: Mode = "simultaneous",
    target: tuple[float, float] | None = None,
    seconds: float | None = None,
    host: str = "127.0.0.1",
    port: int = 0,
    browser: bool = True,
    real_time: bool = True,
    generation: GenerationFlags = DEFAULT_GENERATION_OPTIONS,
    export: ExportFlags = DEFAULT_EXPORT_OPTIONS,
    as_json: Annotated[bool, tyro.conf.arg(name="json")] = False,
) -> None:
    """Stream two-person motion to a live view, in which you can type new prompts.

    Args:
        prompt: The initial prompt.
        output: Also write the whole stream to this file when it ends, or at Ctrl-C. Its suffix selects the format.
        mode: The attention pattern between the two people.
        target: The position on the floor, x and z in metres, to which the pair is steered.
        seconds: Stop after this much motion; by default never, or after an hour with -o.
        host: The address to listen on. Anyone who can reach it can watch, steer and download the stream.
        port: The port to listen on; by default a free one.
        browser: Only print the page's address.
        real_time: Generate frames as fast as they are read.
        as_json: Instead of the page, print one JSON line per frame, and read lines of "prompt", "mode" or "target".
    """
    require(seconds is None or 0.1 <= seconds < math.inf, f"--seconds must be 0.1 or more, not {seconds}")
    check_prompt(prompt)
    output_plan = None
    if export.character_set is not None:
        # The characters are for downloads, but an invalid one is reported before the stream starts.
        export.character_set.assign(2)
    if output is not None:
        seconds = seconds or MAX_SECONDS
        require(seconds <= MAX_SECONDS, f"with -o, --seconds must be at most {MAX_SECONDS}, not {seconds:g}")
        output_plan = export.plan_export(output, [], 2)
    from hhi_core.motion import concatenate_motions
    from intercmdm import serve

    model = generation.load_pipeline()
    motion_stream = model.stream(prompt, seed=generation.seed, mode=mode, **generation.options)
    motion_stream.target = target
    blocks = serve.iter_throttled_blocks(motion_stream, seconds, real_time=real_time or not as_json)
    recorded_blocks = []
    if output_plan:
        blocks = serve.iter_recorded_blocks(blocks, recorded_blocks)
    write_take = partial(export.write_download, device=generation.device)
    try:
        with suppress(KeyboardInterrupt):
            if as_json:
                serve.print_json_lines(motion_stream, blocks)
            else:
                serve.serve_live_view(
                    motion_stream, blocks, model.example_prompts, host, port, browser, export.body, write_take
                )
    except BrokenPipeError:
        # The reader closed the pipe. Redirect stdout, or the flush at exit would raise BrokenPipeError again.
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
    if output_plan and recorded_blocks:
        take = concatenate_motions(recorded_blocks)
        print_diagnostic(f"Writing {take.seconds:.1f} s of motion.")
        # With --json, standard output holds only frames.
        with redirect_stdout(sys.stderr if as_json else sys.stdout):
            export.write_clips([take], output_plan, generation.seed, False, generation.device)


def train(training: TrainingFlags, preset: Preset | None = None, as_json: JsonFlag = False) -> None:
    """Train on clips with captions. The same command resumes an interrupted run.

    Args:
        preset: The model's size and the training settings; by default the starter's.
    """
    training.run_stages(PRESETS, preset, lambda: import_module("intercmdm.train").TrainingRun, as_json)


def import_official(
    vae: Path,
    output: OutputFlag,
    mean: Path,
    std: Path,
    denoiser: Path | None = None,
    averaged: bool = True,
    bidirectional: bool = False,
    as_json: JsonFlag = False,
) -> None:
    """Convert runs of the official release.

    Args:
        vae: The VAE's run directory, or a .tar file in its model directory.
        output: The checkpoint directory to create.
        mean: global_mean.npy, or interx_smpl_mean.npy.
        std: global_std.npy, or interx_smpl_std.npy.
        denoiser: The denoiser's run directory, or a .tar file in its model directory.
        averaged: Use the last weights, not their moving average, which needs about 50,000 steps to converge.
        bidirectional: The run was trained with bidirectional attention.
    """
    from intercmdm.official import import_official

    model = import_official(vae, denoiser, output, mean=mean, std=std, averaged=averaged, bidirectional=bidirectional)
    print_result({"checkpoint": output, "config": asdict(model.config)}, str(output), as_json)


def main() -> None:
    """Run the `intercmdm` command with the arguments in `sys.argv`."""
    run_cli(
        "intercmdm",
        "Endless, steerable two-person motion.",
        [
            sample,
            group,
            react,
            *build_editing_commands(lambda: import_module("intercmdm").InterCMDM),
            stream,
            train,
            import_official,
        ],
    )

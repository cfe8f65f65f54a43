"""The commands `sample`, `train` and `import-official`."""

from dataclasses import asdict, dataclass, replace
from pathlib import Path
from typing import Annotated, Any, Literal

import tyro

import interact_hoi
from hhi_core.cli import (
    DEFAULT_EXPORT_OPTIONS,
    DEFAULT_READ_OPTIONS,
    AllowNearestFlag,
    CheckpointFlag,
    ConstraintsFlag,
    ExportFlags,
    ListPromptsFlag,
    ModelRunOptions,
    PrecisionFlag,
    ReadFlags,
    print_prompts,
    read_constraints,
    read_prompts,
)
from hhi_core.learning import MAX_PROMPTS, STARTER_MAX_SECONDS, check_seconds
from hhi_core.settings import require
from hhi_core.terminal import (
    DeviceFlag,
    JsonFlag,
    OptionalOutputFlag,
    OutputFlag,
    print_result,
)
from interact_hoi.config import PROMPT_TASKS, ContactGuidance, MeshUpAxis, Solver, Task
from interact_hoi.presets import PRESETS, Preset


def sample(
    prompt: tyro.conf.Positional[str | None] = None,
    output: OptionalOutputFlag = None,
    object: str | None = None,
    mesh_unit: Literal["m", "cm", "mm", "in"] | None = None,
    mesh_up: MeshUpAxis | None = None,
    task: Task = "text",
    motion: Path | None = None,
    past: float | None = None,
    prompts: Path | None = None,
    count: int = 1,
    person_count: Literal[1, 2] = 1,
    constraints: ConstraintsFlag = None,
    seconds: float | None = None,
    seed: int = 0,
    guidance: float | None = None,
    contact: ContactGuidance | None = None,
    steps: int | None = None,
    solver: Solver | None = None,
    allow_nearest: AllowNearestFlag = False,
    should_list_prompts: ListPromptsFlag = False,
    checkpoint: CheckpointFlag = None,
    device: DeviceFlag = None,
    precision: PrecisionFlag = "auto",
    read_flags: ReadFlags = DEFAULT_READ_OPTIONS,
    export: ExportFlags = DEFAULT_EXPORT_OPTIONS,
    as_json: JsonFlag = False,
) -> None:
    """Generate a human-object interaction from text, an action label or part of a clip.

    Args:
        prompt: A description of the motion; for --task action, a label.
        output: Its suffix selects the format: .html, .png, .mp4, .gif, .glb, .bvh, .smplx.npz, .npz and so on.
            By default sample.html, which only --overwrite replaces.
        object: A mesh file, or one of box, suitcase, table, chair and bin.
        mesh_unit: The unit of the mesh file; metres by default.
        mesh_up: The up axis of the mesh in its upright pose; by default inferred from its format and shape.
        task: The type of conditioning input, which is returned unchanged.
        motion: The input clip for object-to-human, human-to-object and prediction.
        past: For prediction, the seconds of the clip to keep; by default all.
        prompts: A text file with one prompt per line, instead of PROMPT. Lines that start with # are comments.
        count: Clips per prompt.
        person_count: With 2, two people carry the object from opposite ends.
        seconds: The total duration; by default that of similar training clips, of --motion, or a second more than it.
        seed: The same seed gives the same clips.
        guidance: The guidance scale for the text or label; by default the checkpoint's setting.
        contact: Contact guidance: on the distance field, as released, or none; by default the checkpoint's setting.
        steps: Solver steps; by default the checkpoint's setting.
        solver: The diffusion solver. The official release uses ancestral with 1000 steps.
    """
    from hhi_core.body import load_body_model
    from hhi_core.formats import get_output_family

    if should_list_prompts:
        model = interact_hoi.InterAct.from_pretrained(checkpoint, device="cpu")
        require(task != "action" or bool(model.config.actions), "this checkpoint has no action labels")
        return print_prompts(list(model.config.actions) if task == "action" else model.example_prompts, as_json)
    if task in PROMPT_TASKS:
        example_prompt = '"lift the box"' if task == "text" else "lift"
        texts = read_prompts([] if prompt is None else [prompt], prompts, count, example_prompt)
        if checkpoint is None:
            check_seconds(seconds, STARTER_MAX_SECONDS)
    else:
        require(prompt is None and prompts is None, f"{task} takes no prompt; give the clip with --motion FILE")
        require(1 <= count <= MAX_PROMPTS, f"--count must be from 1 to {MAX_PROMPTS}")
        texts = [""]
    if task in ("human-to-object", "prediction"):
        require(export.refine != "on", f"{task} returns the person as given; run `hhi refine` on the result")
        export = replace(export, refine="off")
    loaded_constraints, constraint_files = read_constraints(constraints)
    input_paths = [motion, prompts, *constraint_files, read_flags.mapping, Path(object) if object else None]
    output_plan = export.plan_export(output, input_paths, person_count, count * len(texts))
    require(past is None or task == "prediction", "--past is for --task prediction; omit it")
    require(
        motion is not None or read_flags == DEFAULT_READ_OPTIONS,
        "the input options apply only to --motion; for a mesh, use --mesh-unit",
    )
    conditioning_motion = None if motion is None else read_flags.load(motion, body=export.body)
    if conditioning_motion is not None and past is not None:
        require(
            1 <= past * conditioning_motion.fps <= conditioning_motion.num_frames,
            f"--past must lie within the clip's {conditioning_motion.seconds:.2f} s",
        )
        conditioning_motion = conditioning_motion.crop(0, round(past * conditioning_motion.fps))

    motions = interact_hoi.InterAct.from_pretrained(checkpoint, device=device, precision=precision).iter_clips(
        [text for text in texts for _ in range(count)],
        object=object,
        mesh_unit=mesh_unit,
        mesh_up=mesh_up,
        task=task,
        motion=conditioning_motion,
        seconds=seconds,
        seed=seed,
        body=export.body and load_body_model(export.body, family=get_output_family(output_plan.path)),
        guidance=guidance,
        contact=contact,
        steps=steps,
        solver=solver,
        allow_nearest=allow_nearest,
        constraints=loaded_constraints,
        person_count=person_count,
    )
    export.write_clips(motions, output_plan, seed, as_json, device, constraints=loaded_constraints)


@dataclass(frozen=True)
class _GeneratorOptions(ModelRunOptions):
    data: Path | None = None
    """A directory that prepare, correct or augment wrote, or your own .npz clips with objects."""


def train(
    options: Annotated[_GeneratorOptions, tyro.conf.arg(name="")],
    preset: Preset | None = None,
    text_encoder: str | None = None,
    as_json: JsonFlag = False,
) -> None:
    """Train the generator on all its tasks. The same command resumes an interrupted run.

    Args:
        preset: The model's size and the training settings; by default the starter's.
        text_encoder: For the paper's presets, a checkpoint of the evaluator, whose text encoder they use.
    """
    config = PRESETS[preset or "starter"]
    initial_model = None
    if options.checkpoint is not None:
        from interact_hoi.generator.model import InterActModel

        initial_model = InterActModel.load(options.checkpoint)
        require(
            initial_model.config.state.kind == config.state.kind,
            f"the {preset or 'starter'} preset cannot train {options.checkpoint}; choose its --preset",
        )
        config = config.replace_architecture(initial_model.config)

    def train_stages(*args: Any, **kwargs: Any) -> dict[str, dict[str, float]]:
        from interact_hoi.training.train import train as train_generator

        return {"denoiser": train_generator(*args, start=initial_model, text_encoder=text_encoder, **kwargs)}

    options.run_training(config, train_stages, as_json)


def import_official(
    file: tyro.conf.Positional[Path],
    output: OutputFlag,
    mean: Path | None = None,
    std: Path | None = None,
    as_json: JsonFlag = False,
) -> None:
    """Convert the released text model or evaluator. No code in their files is run.

    Args:
        file: The text model's model*.pt, or the evaluator's markersbps.ckpt.
        output: The checkpoint directory to create.
        mean: For the evaluator; by default mean_train_markersbps.npy, beside it.
        std: For the evaluator; by default std_train_markersbps.npy, beside it.
    """
    from interact_hoi.cli.evaluation import import_evaluator
    from interact_hoi.official import import_official, is_evaluator_checkpoint

    if is_evaluator_checkpoint(file):
        return import_evaluator(file, output, mean, std, as_json)
    require(mean is None and std is None, "the text model takes no statistics; leave --mean and --std out")
    model = import_official(file, output)
    print_result({"checkpoint": output, "config": asdict(model.config)}, str(output), as_json)

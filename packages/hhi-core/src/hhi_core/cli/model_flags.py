"""Flags and output helpers shared by the models' commands. Importing this module does not load torch."""

from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, replace
from itertools import batched, chain, islice
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any, Literal

import tyro

from hhi_core.cli.constraint_flags import format_constraint_errors, summarize_constraints
from hhi_core.cli.flags import WriteOptions
from hhi_core.files import check_derived_outputs, read_lines
from hhi_core.learning.config import MAX_PROMPTS
from hhi_core.learning.limits import check_prompt
from hhi_core.runtime.config import Precision
from hhi_core.settings import require
from hhi_core.terminal import (
    COMMAND_LINE,
    BodyFileFlag,
    make_progress_bars,
    print_diagnostic,
    print_result,
)

if TYPE_CHECKING:
    from hhi_core.constraints import Constraint
    from hhi_core.formats.saving import OutputPlan
    from hhi_core.motion import Motion
    from hhi_core.motion.provenance import Provenance

DEFAULT_OUTPUT = Path("sample.html")

CheckpointFlag = Annotated[
    str | None,
    tyro.conf.arg(metavar="DIRECTORY|ID", help="A checkpoint directory or Hugging Face id; by default the starter."),
]
ListPromptsFlag = Annotated[bool, tyro.conf.arg(name="list", help="Print prompts that the model knows, and exit.")]
AllowNearestFlag = Annotated[
    bool,
    tyro.conf.arg(help="For a prompt that a starter does not know, generate the nearest action, with its caption."),
]
PrecisionFlag = Annotated[
    Precision,
    tyro.conf.arg(help="auto is float16 on CUDA; on the CPU, float32, with a large sampler's weights kept in float16."),
]


def print_prompts(prompts: list[str], as_json: bool, clauses: Sequence[str] = ()) -> None:
    """Print `prompts` one per line, or as a JSON list. Raise `InputError` if there is nothing to print.

    The single-person `clauses` follow as comments, so that the text is a valid `--prompts` file. In the JSON list, each
    is one prompt in which both people perform it.
    """
    require(bool(prompts or clauses), "this checkpoint kept none of its training captions, so there is nothing to list")
    from hhi_core.learning import join_clauses

    lines = list(prompts)
    if clauses:
        lines.append(f'# Also "{join_clauses("X", "Y")}", where X and Y are any of:')
        lines += [f"#   {', '.join(row)}" for row in batched(sorted(clauses), 4, strict=False)]
    print_result([*prompts, *map(join_clauses, clauses, clauses, strict=True)], "\n".join(lines), as_json)


def read_prompts(
    prompt_arguments: list[str], file: Path | None, clips_per_prompt: int, example: str = '"two people shake hands"'
) -> list[str]:
    """Return the validated `prompt_arguments`, or the lines of `file` except comments, which start with #."""
    require(bool(prompt_arguments) != (file is not None), f"give one prompt, as in {example}, or --prompts FILE")
    prompts = [line for line in read_lines(file) if not line.startswith("#")] if file else prompt_arguments
    require(bool(prompts), f"{file} is empty or has only comments; write one prompt a line")
    require(
        1 <= clips_per_prompt * len(prompts) <= MAX_PROMPTS,
        f"--count times the prompts must be from 1 to {MAX_PROMPTS}, not {clips_per_prompt} * {len(prompts)}",
    )
    for prompt in prompts:
        check_prompt(prompt)
    return prompts


def _summarize_clip(motion: "Motion") -> dict[str, Any]:
    return {
        "prompt": "".join(motion.captions[:1]),
        "matched_captions": motion.provenance.matched_captions if motion.provenance else (),
        "frames": motion.num_frames,
        "seconds": round(motion.seconds, 3),
        **({"constraints": summarize_constraints(motion)} if motion.constraint_reports else {}),
    }


def print_provenance(provenance: "Provenance") -> None:
    """Print the matched captions, model and licence in `provenance` as diagnostics."""
    for line in provenance.format_lines():
        print_diagnostic(line)


@dataclass(frozen=True)
class ExportOptions(WriteOptions):
    """How to write the output."""

    body: BodyFileFlag = None
    refine: Literal["auto", "on", "off"] = "auto"
    """Correct foot skating and penetration. auto refines all but .npz and .npy, which are for scoring."""
    clip: int | None = None
    """Write only the clip with this index, from 0, of those that the command generates."""

    def plan_export(
        self, output_path: Path | None, inputs: Iterable[Path | None], person_count: int, clip_count: int = 1
    ) -> "OutputPlan":
        """Validate `output_path`, which defaults to `DEFAULT_OUTPUT`, and the body model, and return the plan."""
        from hhi_core.body import load_body_model
        from hhi_core.formats.saving import get_output_family

        if self.clip is not None:
            require(0 <= self.clip < clip_count, f"--clip must be from 0 to {clip_count - 1}, not {self.clip}")
            clip_count = 1
        plan = self.plan_output(output_path or DEFAULT_OUTPUT, [*inputs, self.body], person_count, clip_count)
        if output_path is None:
            check_derived_outputs([plan.path], overwrite=self.overwrite)
        if self.body is not None:
            load_body_model(self.body, family=get_output_family(plan.path))
        return plan

    def _should_refine(self, plan: "OutputPlan") -> bool:
        from hhi_core.formats.naming import get_suffix

        return self.refine == "on" or (self.refine == "auto" and get_suffix(plan.path) not in (".npz", ".npy"))

    def _postprocess_clip(
        self,
        motion: "Motion",
        plan: "OutputPlan",
        device: str | None,
        fixed_indices: tuple[int, ...] = (),
        constraints: "Sequence[Constraint]" = (),
    ) -> "Motion":
        from hhi_core.body import dress
        from hhi_core.formats.saving import get_output_family
        from hhi_core.refinement.refine import refine

        # A constrained clip is refined already, and refining it again would break its constraints.
        should_refine = self._should_refine(plan) and not motion.constraint_reports
        if self.body is not None:
            motion = dress(motion, self.body, family=get_output_family(plan.path))[0]
        if self.body is not None and constraints:
            from hhi_core.constraints import apply_constraints

            return apply_constraints(motion, constraints, body=self.body, device=device)
        return refine(motion, fixed=fixed_indices, body=self.body, device=device) if should_refine else motion

    def _add_recipes(self, plan: "OutputPlan", seed: int) -> "OutputPlan":
        """Return `plan` with the command that repeats each clip, if it writes a page."""
        if plan.path.suffix.lower() != ".html" or not (command_line := COMMAND_LINE.get()):
            return plan
        from hhi_core.cli.recipes import build_clip_recipes

        clip_indices = range(plan.clip_count) if plan.clip_count > 1 else [self.clip]
        return replace(plan, options=plan.options | {"recipes": build_clip_recipes(command_line, seed, clip_indices)})

    def write_download(self, motion: "Motion", output_path: Path, device: str | None) -> list[Path]:
        """Refine `motion` on `device`, write it to `output_path` and return the files, printing nothing.

        The options of particular formats are omitted, because they were given for another output. An .npz file holds
        no characters.
        """
        options = replace(self, bones=None, out_unit=None, out_up=None, rotation_order=None, clip=None)
        if output_path.suffix == ".npz":
            options = replace(options, characters=(), character_mapping=None)
        plan = options.plan_export(output_path, [], motion.num_people)
        return options.save_clips([options._postprocess_clip(motion, plan, device)], plan, self.body)

    def write_clips(
        self,
        motions: "Iterable[Motion]",
        plan: "OutputPlan",
        seed: int,
        as_json: bool,
        device: str | None,
        fixed_indices: tuple[int, ...] = (),
        constraints: "Sequence[Constraint]" = (),
    ) -> None:
        """Refine and write each clip as it is generated, so that Ctrl-C keeps the finished ones.

        Refinement runs on `device`, and leaves the people in `fixed_indices` unchanged. Clips that were generated
        under `constraints` are solved again if they are fitted to another body.
        """
        from hhi_core.motion.provenance import merge_provenance

        should_refine = self._should_refine(plan)
        plan = self._add_recipes(plan, seed)
        clip_summaries = []
        provenances = []

        def postprocess_clips(generated_motions: "Iterable[Motion]") -> "Iterator[Motion]":
            for motion in generated_motions:
                motion = self._postprocess_clip(motion, plan, device, fixed_indices, constraints)
                clip_summaries.append(_summarize_clip(motion))
                provenances.append(motion.provenance)
                for line in () if as_json else format_constraint_errors(motion):
                    print_diagnostic(line)
                yield motion

        # Generating the first clip validates the prompts, so it precedes the progress bar.
        motions = iter(motions) if self.clip is None else islice(motions, self.clip, self.clip + 1)
        motions = chain([next(motions)], motions)
        with make_progress_bars(is_enabled=should_refine and plan.clip_count > 4) as progress_bars:
            tracked_motions = progress_bars.track(motions, total=plan.clip_count, description="refining")
            output_paths = self.save_clips(postprocess_clips(tracked_motions), plan, self.body)
        report: dict[str, Any] = {
            "files": output_paths,
            "seed": seed,
            "refined": should_refine or bool(constraints),
            "clips": clip_summaries,
        }
        if provenance := merge_provenance(provenances):
            report |= {"model": provenance.model, "licence": provenance.licence}
            if not as_json:
                print_provenance(provenance)
        print_result(report, "\n".join(map(str, output_paths)), as_json)


ExportFlags = Annotated[ExportOptions, tyro.conf.arg(name="")]
DEFAULT_EXPORT_OPTIONS = ExportOptions()

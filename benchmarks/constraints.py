"""Measure a two-person model under constraints, when it edits clips, and in groups of five.

uv run benchmarks/constraints.py --model dhvae
"""

import time
from collections import defaultdict
from collections.abc import Callable
from dataclasses import dataclass, replace
from itertools import combinations
from pathlib import Path
from typing import Annotated, Literal

import numpy as np
import tyro
from support.action_checks import passes_check
from support.output import print_metrics
from support.pair_geometry import Pair

from dhvae import DHVAE
from hhi_core import InputError, Motion, metrics
from hhi_core.constraints import Constraint, Contact, JointTarget, Keyframe, Loop, RootPath
from hhi_core.evaluation.evaluator import load_evaluator
from hhi_core.evaluation.open_protocol import compute_retrieval_rank
from hhi_core.features import layout_named
from hhi_core.metrics.interaction import PENETRATION_THRESHOLD
from hhi_core.motion import JOINT_INDEX, SIDES, concatenate_motions
from hhi_core.refinement.refine import refine
from hhi_core.terminal import JsonFlag, print_diagnostic, run_script
from intercmdm import InterCMDM

SECONDS = 4
FRAME_COUNT = 120
PROMPTS = {
    "handshake": "two people shake hands",
    "hold_hands": "two people walk holding hands",
    "wave": "two people wave at each other",
    "conversation": "two people stand and talk",
    "high_five": "two people high-five",
    "bow": "two people bow to each other",
    "hug": "two people hug each other",
}
TRAVELLING_ACTIONS = ("hold_hands",)
GROUP_ACTIONS = [action for action in PROMPTS if action not in TRAVELLING_ACTIONS]
FIRST_SEED = 1000
RETRIEVAL_POOL_SIZE = 32

Kind = Literal["path", "target", "contact", "keyframe", "loop", "fill", "extend", "group"]
Model = DHVAE | InterCMDM
Measurements = defaultdict[str, list[float]]


@dataclass(frozen=True)
class Case:
    """A prompt, a seed, and a sample of the prompt from another seed, at a random position and heading."""

    action: str
    seed: int
    reference: Motion

    @property
    def prompt(self) -> str:
        """The caption of `action`."""
        return PROMPTS[self.action]


def build_constraints(kind: Kind, case: Case) -> list[Constraint]:
    """Return random constraints of `kind` that depart from the reference of `case` by an animator's amount."""
    rng = np.random.default_rng([case.seed, 1])
    person, side = int(rng.integers(2)), SIDES[rng.integers(2)]
    joints = case.reference.joints[person]
    if kind == "path":
        frames = [0, 60, FRAME_COUNT - 1]
        return [RootPath(person, frames, (joints[frames, 0, ::2] + rng.uniform(-0.4, 0.4, (3, 2))).tolist())]
    if kind == "target":
        frames = [int(rng.integers(15, 45)), int(rng.integers(75, 105))]
        positions = joints[frames, JOINT_INDEX[f"{side}_wrist"]] + rng.uniform([-0.25, 0, -0.25], 0.25, (2, 3))
        return [JointTarget(person, f"{side}_wrist", frames, positions.tolist())]
    if kind == "contact":
        start = int(rng.integers(35, 55))
        other_joint = f"{SIDES[side == 'left']}_{rng.choice(['shoulder', 'wrist', 'elbow'])}"
        return [Contact((person, 1 - person), (f"{side}_wrist", other_joint), (start, start + 25), 0.12)]
    if kind == "keyframe":
        return [Keyframe(frames=[0, FRAME_COUNT - 1], motion=case.reference)]
    return [Loop(travel=case.action in TRAVELLING_ACTIONS)]


def measure_seam(motion: Motion, seams: list[int]) -> dict[str, float]:
    """Return the boundary ratio of `seams`, and their displacement relative to that of the frames next to them."""
    neighbors = [seam + offset for seam in seams for offset in (-1, 1)]
    return {
        "boundary ratio": float(metrics.boundary_ratio(motion, seams)),
        "local boundary ratio": float(
            metrics.position_discrepancy(motion, seams) / metrics.position_discrepancy(motion, neighbors)
        ),
    }


def run_case(model: Model, kind: Kind, case: Case) -> tuple[Motion, dict[str, float]]:
    """Return the generated frames of `case` under `kind`, and their errors in cm and their seams."""
    if kind == "fill":
        before, after = case.reference.crop(0, 30), case.reference.crop(90).moved(shift=[0.3, 0, 0])
        motion = model.fill_gap(before, after, seconds=2, seed=case.seed)
        return motion.crop(30, 90), measure_seam(motion, [30, 90])
    if kind == "extend":
        motion = model.extend(case.reference.crop(0, 60), seconds=2, seed=case.seed)
        return motion.crop(60), measure_seam(motion, [60])
    motion = model.generate(case.prompt, seconds=SECONDS, seed=case.seed, constraints=build_constraints(kind, case))
    (report,) = motion.constraint_reports
    measurements = {
        f"cm after {stage}": 100 * error for stage, error in (report.stage_errors | {"solver": report.error}).items()
    }
    if kind == "loop" and case.action not in TRAVELLING_ACTIONS:
        measurements |= measure_seam(concatenate_motions([motion, motion]), [FRAME_COUNT])
    return motion, measurements


def build_retrieval_check(model: Model) -> Callable[[Motion], bool]:
    """Return whether the open evaluator ranks a clip's caption first among it and 31 of the model's other prompts."""
    evaluator = load_evaluator(device="cpu")

    def is_retrieved(motion: Motion) -> bool:
        other_prompts = [prompt for prompt in model.example_prompts if prompt != motion.captions[0]]
        candidates = [motion.captions[0], *np.random.default_rng(0).permutation(other_prompts).tolist()]
        (motion_embedding,) = evaluator.embed_motions(*layout_named("interhuman").encode_batch([motion]))
        return compute_retrieval_rank(evaluator.embed_texts(candidates[:RETRIEVAL_POOL_SIZE]), motion_embedding) == 0

    return is_retrieved


def run_group(model: InterCMDM, seed: int) -> tuple[Motion, dict[str, float]]:
    """Return a group of five that is a random tree of pairs, whether unlinked bodies overlap, and the passed checks."""
    rng = np.random.default_rng(seed)
    actions = {(int(rng.integers(person)), person): str(rng.choice(GROUP_ACTIONS)) for person in range(1, 5)}
    motion = model.generate_group([(*pair, PROMPTS[action]) for pair, action in actions.items()], seed=seed)
    unlinked_pairs = [motion.select(*pair) for pair in combinations(range(5), 2) if pair not in actions]
    passed_checks = [passes_check(action, Pair.from_motion(motion.select(*pair))) for pair, action in actions.items()]
    return motion, {
        "unlinked bodies overlap": any(
            metrics.penetration_volumes(pair).max() > PENETRATION_THRESHOLD for pair in unlinked_pairs
        ),
        "pair passes its check": float(np.mean(passed_checks)),
    }


def measure_group_scaling(model: InterCMDM) -> dict[str, float]:
    """Return the CPU seconds for each pair of a chain of people who shake hands, by its number of people."""
    seconds_per_pair = {}
    for person_count in (3, 5, 8):
        start_time = time.process_time()
        model.generate_group(
            [(index, index + 1, PROMPTS["handshake"]) for index in range(person_count - 1)], seconds=SECONDS
        )
        seconds_per_pair[f"group: CPU seconds a pair, {person_count} people"] = (time.process_time() - start_time) / (
            person_count - 1
        )
    return seconds_per_pair


def main(
    model_name: Annotated[Literal["dhvae", "intercmdm"], tyro.conf.arg(name="model")] = "dhvae",
    checkpoint: Annotated[str | None, tyro.conf.arg(help="By default the starter.")] = None,
    cases: int = 50,
    kinds: tuple[Kind, ...] = ("path", "target", "contact", "keyframe", "loop", "fill", "extend", "group"),
    clips: Path | None = None,
    as_json: JsonFlag = False,
) -> None:
    """Print the mean, the 95% interval and the maximum of each measurement.

    Args:
        cases: The number of seeded cases of each kind.
        kinds: The kinds to measure. Only InterCMDM has groups.
        clips: A directory in which to save every result.
    """
    model = (DHVAE if model_name == "dhvae" else InterCMDM).from_pretrained(checkpoint, device="cpu")
    is_retrieved = build_retrieval_check(model)
    refine(model.generate(PROMPTS["handshake"], seconds=1))
    measurements: Measurements = defaultdict(list)

    def record(kind: str, case: Case, generate: Callable[[], tuple[Motion, dict[str, float]]]) -> None:
        start_time = time.process_time()
        try:
            motion, case_values = generate()
        except InputError as error:
            print_diagnostic(f"{kind}, seed {case.seed}: {error}")
            measurements[f"{kind}: refused"].append(1)
            return
        case_values |= {"CPU seconds": time.process_time() - start_time, "refused": 0}
        case_values |= {"skating": metrics.foot_skating(motion), "jitter": metrics.jitter(motion)}
        if motion.num_frames == FRAME_COUNT and motion.num_people == 2:
            case_values |= {
                "R@1": is_retrieved(motion),
                "passes its check": passes_check(case.action, Pair.from_motion(motion)),
            }
        for name, case_value in case_values.items():
            measurements[f"{kind}: {name}"].append(float(case_value))
        if clips is not None:
            replace(motion, action=case.action).save(clips / f"{kind}_{case.seed}.npz")

    for seed in range(FIRST_SEED, FIRST_SEED + cases):
        action = list(PROMPTS)[(seed - FIRST_SEED) % len(PROMPTS)]
        rng = np.random.default_rng(seed)
        reference = refine(model.generate(PROMPTS[action], seconds=SECONDS, seed=-seed))
        case = Case(action, seed, reference.moved(rng.uniform(-180, 180), rng.uniform(-3, 3, 3) * [1, 0, 1]))
        record(
            "unconstrained",
            case,
            lambda case=case: (refine(model.generate(case.prompt, seconds=SECONDS, seed=case.seed)), {}),
        )
        for kind in kinds:
            if kind != "group":
                record(kind, case, lambda kind=kind, case=case: run_case(model, kind, case))
            elif isinstance(model, InterCMDM):
                record(kind, case, lambda seed=seed: run_group(model, seed))
    summary: dict[str, float | list[float]] = {
        name: [np.mean(samples), 1.96 * np.std(samples) / np.sqrt(max(len(samples) - 1, 1)), max(samples)]
        for name, samples in sorted(measurements.items(), key=lambda entry: entry[0].partition(":")[0])
    }
    if "group" in kinds and isinstance(model, InterCMDM):
        summary |= measure_group_scaling(model)
    print_metrics(summary, as_json)


if __name__ == "__main__":
    run_script(main, __doc__)

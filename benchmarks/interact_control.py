"""Measure InterAct's constraints and shared carry on seeded cases.

uv run benchmarks/interact_control.py
uv run benchmarks/interact_control.py --kinds object_path shared_carry --case-count 10

A constraint case is a carry of a built-in object, with random targets near those of another seed's clip. Skating and
jitter are ratios to the unconstrained, refined clip. A shared carry is of a random crate or table. It passes if each
person has a hand joint within 5 cm of the object in 90% of the lifted frames, and the bodies overlap in no frame.
"""

import time
from collections import defaultdict
from typing import Any, Literal, get_args

import numpy as np
from scipy.spatial.transform import Rotation
from support.object_actions import FLOOR_TOLERANCE, FPS, MIN_HELD_FRACTION, Measurements, find_failed_criteria
from trimesh import Trimesh

from hhi_core import InputError, Motion, metrics
from hhi_core.constraints import Keyframe
from hhi_core.motion import JOINT_INDEX, heading_to_rotmat
from hhi_core.refinement.refine import refine
from hhi_core.terminal import JsonFlag, print_result, run_script
from interact_hoi import InterAct
from interact_hoi.objects import build_box_mesh

Kind = Literal["root_path", "joint_target", "contact", "keyframe", "object_path", "object_pose", "shared_carry"]
PROMPT = "lift the box, carry it and put it down"
OBJECTS = "box", "bin", "table"
FRAME_COUNT = 150
# The captured toe joints are 6 to 7 cm above the floor, which exceeds the default `max_height` of `foot_skating`.
FOOT_HEIGHT = 0.09


def sample_constraints(kind: Kind, reference: Motion, rng: np.random.Generator) -> list[Any]:
    """Return constraints of `kind`: features of `reference`, moved rigidly and then displaced by up to 60 cm."""
    reference = reference.moved(rng.uniform(0, 360), rng.uniform(-2, 2, 3) * [1, 0, 1])
    frames = [0, FRAME_COUNT // 2, FRAME_COUNT - 1]
    displacements = rng.uniform(-0.42, 0.42, (3, 2)) * [[0], [1], [1]]
    joints, rigid_object = reference.joints[0], reference.objects[0]
    root_start = {"type": "root_path", "person": 0, "frames": [0], "positions": joints[:1, 0, ::2]}
    match kind:
        case "root_path":
            return [root_start | {"frames": frames, "positions": joints[frames, 0, ::2] + displacements}]
        case "joint_target":
            position = joints[frames[1], JOINT_INDEX["right_wrist"]] + rng.uniform(-0.2, 0.2, 3)
            target = {"type": kind, "person": 0, "joint": "right_wrist", "frames": frames[1:2], "positions": [position]}
            return [root_start | {"frames": frames[::2], "positions": joints[frames[::2], 0, ::2]}, target]
        case "contact":
            joint = rng.choice(["left_wrist", "right_wrist"]).item()
            frame_range = [FRAME_COUNT - int(rng.integers(10, 25)), FRAME_COUNT]
            return [
                {
                    "type": kind,
                    "people": [0],
                    "joints": [joint],
                    "object": 0,
                    "frame_range": frame_range,
                    "distance": 0.06,
                }
            ]
        case "keyframe":
            source_frame = FRAME_COUNT - 1 - int(rng.integers(10))
            poses = reference.moved(shift=np.insert(displacements[2], 1, 0)).at(np.array([source_frame]))
            return [root_start, Keyframe(frames=frames[2:], motion=poses)]
        case "object_path":
            return [
                {"type": kind, "frames": frames, "positions": rigid_object.world_centers[frames, ::2] + displacements}
            ]

    rotation = Rotation.from_matrix(
        heading_to_rotmat(np.radians(rng.uniform(-30, 30))) @ rigid_object.rotations[frames[1]]
    )
    pose = {
        "positions": [rigid_object.world_centers[frames[1]] + rng.uniform(-0.15, 0.15, 3)],
        "rotations": [rotation.as_rotvec(degrees=True)],
    }
    return [
        {"type": "object_path", "frames": frames[::2], "positions": rigid_object.world_centers[frames[::2], ::2]},
        {"type": "object_path", "frames": frames[1:2], **pose},
    ]


def generate_clip(model: InterAct, **options: Any) -> tuple[Motion, float]:
    """Return the clip of `PROMPT` and the CPU seconds that it takes, refined unless it has constraints."""
    start_time = time.process_time()
    motion = model.generate(PROMPT, seconds=FRAME_COUNT / 30, **options)
    assert not isinstance(motion, list)
    return motion if motion.constraint_reports else refine(motion), time.process_time() - start_time


def measure_constraints(
    model: InterAct, kind: Kind, seed: int, reference: Motion, reference_seconds: float
) -> dict[str, float]:
    """Return the errors of one case of `kind`, in centimetres, and its quality and time relative to `reference`."""
    constraints = sample_constraints(kind, reference, np.random.default_rng([seed, *kind.encode()]))
    try:
        motion, seconds = generate_clip(model, object=reference.objects[0].name, seed=seed, constraints=constraints)
    except InputError:
        return {"refused": 1}
    reports = motion.constraint_reports
    return {
        "refused": 0,
        **{
            f"after {stage}, cm": 100 * max(report.stage_errors[stage] for report in reports)
            for stage in reports[0].stage_errors
        },
        "final, cm": 100 * max(report.error for report in reports),
        "still a carry": not find_failed_criteria("carry", motion),
        "skating": metrics.foot_skating(motion, max_height=FOOT_HEIGHT)
        / metrics.foot_skating(reference, max_height=FOOT_HEIGHT),
        "jitter": metrics.jitter(motion) / metrics.jitter(reference),
        "time": seconds / reference_seconds,
    }


def sample_shared_object(rng: np.random.Generator) -> Trimesh:
    """Return a crate or a table, 0.4 to 1.8 m long."""
    length, width, height = rng.uniform([0.4, 0.25, 0.25], [1.8, 0.8, 0.8])
    x, z = length / 2, min(width, length) / 2
    if rng.random() < 0.5:
        return build_box_mesh((-x, 0, -z, x, height, z))
    legs = [
        (left, 0, back, left + 0.05, height - 0.04, back + 0.05) for left in (-x, x - 0.05) for back in (-z, z - 0.05)
    ]
    return build_box_mesh((-x, height - 0.04, -z, x, height, z), *legs)


def measure_shared_carry(motion: Motion) -> dict[str, float]:
    """Return the pass criteria of the two-person `motion`, and its physical metrics."""
    people = [Measurements(motion.select(index).resample(FPS)) for index in range(2)]
    held_fraction = min(person.compute_held_fraction(person.heights > FLOOR_TOLERANCE) for person in people)
    has_overlap = metrics.penetration_volumes(motion).max() > 0
    return {
        "passes": held_fraction >= MIN_HELD_FRACTION and not has_overlap,
        "held fraction": held_fraction,
        "overlaps": has_overlap,
        "object penetration, cm": 100 * metrics.object_penetration(motion.resample(2)),
        "speed of feet under 9 cm, m/s": metrics.foot_skating(motion, max_height=FOOT_HEIGHT),
    }


def main(
    kinds: tuple[Kind, ...] = get_args(Kind),
    case_count: int = 50,
    first_seed: int = 0,
    checkpoint: str | None = None,
    as_json: JsonFlag = False,
) -> None:
    """Print the mean and the maximum of each metric for each kind of case.

    Args:
        first_seed: The seed of the first case. Only seeds from 1000 up were used for tuning.
    """
    model = InterAct.from_pretrained(checkpoint)
    values = {kind: defaultdict(list) for kind in kinds}
    for seed in range(first_seed, first_seed + case_count):
        if set(kinds) != {"shared_carry"}:
            reference, reference_seconds = generate_clip(model, object=OBJECTS[seed % len(OBJECTS)], seed=-1 - seed)
        for kind in kinds:
            if kind == "shared_carry":
                mesh = sample_shared_object(np.random.default_rng(seed))
                (motion,) = model.iter_clips(
                    PROMPT, object=mesh, mesh_up="y", seconds=FRAME_COUNT / 30, seed=seed, person_count=2
                )
                case_values = measure_shared_carry(motion)
            else:
                case_values = measure_constraints(model, kind, seed, reference, reference_seconds)
            for name, metric_value in case_values.items():
                values[kind][name].append(float(metric_value))
    report = {
        kind: {name: {"mean": np.mean(series), "max": max(series)} for name, series in values[kind].items()}
        for kind in kinds
    }
    lines = [
        f"{kind}: "
        + "; ".join(f"{name} {summary['mean']:.2f} (max {summary['max']:.2f})" for name, summary in row.items())
        for kind, row in report.items()
    ]
    print_result(report, "\n".join(lines), as_json)


if __name__ == "__main__":
    run_script(main, __doc__)

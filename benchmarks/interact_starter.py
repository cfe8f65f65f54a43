"""Measure InterAct's starter: a geometric check of each action on unseen meshes, and errors on held-out takes.

uv run benchmarks/interact_starter.py --humoto HUMOTO
uv run benchmarks/interact_starter.py --data runs/interact/variants --checkpoints starter runs/mine

support/object_actions.py defines the checks. They apply to the body that is fitted to the markers, without refinement.
HUMOTO is that dataset's directory, from which only meshes are read. Without it, only the built-in objects are used.
"""

from collections import Counter
from collections.abc import Iterator
from functools import cache
from pathlib import Path

import numpy as np
import torch
from support.object_actions import find_failed_criteria
from trimesh import Trimesh

from hhi_core.formats import read_glb
from hhi_core.terminal import JsonFlag, print_result, run_script
from interact_hoi import InterAct
from interact_hoi.config import ContactGuidance
from interact_hoi.dataset import Take, read_split
from interact_hoi.evaluation.task_metrics import compute_group_scores, compute_position_error
from interact_hoi.objects import BUILT_IN_OBJECTS, get_centered_sample_points
from interact_hoi.scene import Scene

HUMOTO_CLIP_BY_OBJECT = {
    "basket_90": "lifting_and_checking_basket_90-215",
    "dining_chair": "lifting_and_putting_down_dining_chair-368",
    "low_chair": "moving_low_chair_with_both_hands-723",
    "mug": "pour_from_vaccum_flask_to_mug_and_drink-097",
    "side_table": "lifting_side_table_and_putting_down-362",
    "vacuum_flask": "pour_from_vaccum_flask_to_mug_and_drink-097",
    "working_chair": "lifting_working_chair_and_putting_back-778",
}
"""For each of HUMOTO's objects, a clip in whose first frame it is upright."""
FURNITURE = "suitcase", "bin", "side_table", "dining_chair"
TABLEWARE = "mug", "vacuum_flask"
CASES = {
    "carry": ("pick it up and bring it across the room", FURNITURE),
    "lift_in_place": ("raise it and set it back down", FURNITURE),
    "tip_in_air": ("pick it up and tilt it", FURNITURE),
    "invert_overhead": ("flip it over your head", FURNITURE),
    "push": ("shove it across the floor", FURNITURE),
    "pull": ("tug it toward you", FURNITURE),
    "drag": ("tip it and drag it along the floor", FURNITURE),
    "turn": ("rotate the object on the spot", FURNITURE),
    "move_between_surfaces": ("take the mug from the desk and put it on the table", TABLEWARE),
    "drink": ("take a sip", TABLEWARE),
    "pour": ("pour some water", TABLEWARE),
    "sit": ("have a seat", ("table", "dining_chair", "low_chair", "working_chair")),
}
"""The prompt and the objects of each action. None of them is in the training data."""
PAST_FRAMES = 10
FUTURE_FRAMES = 25
WINDOW_FRAMES = 120
WINDOW_STRIDE = 30

MetricValues = dict[str, float]


@cache
def load_mesh(name: str, humoto_directory: Path | None) -> Trimesh | None:
    """Return the object `name` with Y up, or None if it is HUMOTO's and there is no `humoto_directory`."""
    if name in BUILT_IN_OBJECTS:
        return BUILT_IN_OBJECTS[name]()
    if humoto_directory is None:
        return None
    motion = read_glb(humoto_directory / "clips" / f"{HUMOTO_CLIP_BY_OBJECT[name]}.glb", keyframes_as_frames=True)
    rigid_object = next(rigid_object for rigid_object in motion.objects if rigid_object.name == name)
    return Trimesh(rigid_object.mesh.vertices @ rigid_object.rotations[0].T, rigid_object.mesh.faces, process=False)


def measure_action(
    model: InterAct, action: str, humoto_directory: Path | None, clip_count: int, seed: int, contact: ContactGuidance
) -> MetricValues:
    """Return how many clips of `action` there are, how many pass, and how many fail each criterion on each object."""
    prompt, object_names = CASES[action]
    counts = Counter(clips=0, passed=0)
    for name in object_names:
        if (mesh := load_mesh(name, humoto_directory)) is not None:
            prompts = [prompt] * -(-clip_count // len(object_names))
            for motion in model.iter_clips(prompts, object=mesh, mesh_up="y", seed=seed, contact=contact):
                failed_criteria = find_failed_criteria(action, motion)
                counts.update(
                    ["clips", *([f"{name} fails '{criterion}'" for criterion in failed_criteria] or ["passed"])]
                )
    return dict(counts)


def iter_held_out_errors(
    model: InterAct, takes: list[Take], contact: ContactGuidance
) -> Iterator[tuple[str, list[MetricValues]]]:
    """Yield each conditional task with the errors of one sample per window of `takes`, measured on raw markers."""
    for task, window_length in (
        ("object-to-human", WINDOW_FRAMES),
        ("human-to-object", WINDOW_FRAMES),
        ("prediction", PAST_FRAMES + FUTURE_FRAMES),
    ):
        starts_by_take = [range(0, len(take.features) - window_length + 1, WINDOW_STRIDE) for take in takes]
        windows = [
            take.window(start, start + window_length)
            for take, starts in zip(takes, starts_by_take, strict=True)
            for start in starts
        ]
        cases = [window.case(task, past=PAST_FRAMES) for window in windows]
        window_errors = []
        clips = model.generate_features(task, cases, range(len(cases)), contact=contact)
        for window, clip in zip(windows, clips, strict=True):
            start_frame = PAST_FRAMES if task == "prediction" else 0
            generated_scene = Scene.from_features(clip[start_frame:])
            reference_scene = Scene.from_features(window.features[start_frame:])
            errors = {}
            if task != "human-to-object":
                errors["markers, m"] = compute_position_error(generated_scene.markers, reference_scene.markers)
            if task != "object-to-human":
                errors["object, m"] = compute_position_error(generated_scene.positions, reference_scene.positions)
            else:
                local_points = torch.from_numpy(get_centered_sample_points(window.mesh))
                world_points = local_points @ reference_scene.rotations.mT + reference_scene.positions[:, None]
                scores = compute_group_scores(
                    generated_scene.markers, reference_scene.markers, world_points, "fingertips"
                )
                errors["fingertip contact F1"] = scores[1].f1
            window_errors.append(errors)
        yield task, window_errors


def main(
    checkpoints: tuple[str, ...] = ("starter",),
    humoto: Path | None = None,
    data: Path | None = None,
    actions: tuple[str, ...] = tuple(CASES),
    clip_count: int = 8,
    seed: int = 0,
    contacts: tuple[ContactGuidance, ...] = ("field",),
    as_json: JsonFlag = False,
) -> None:
    """Print the counts of each action, and the mean errors on the test split of `data`.

    Args:
        clip_count: Clips per action, divided among its objects.
        seed: Only seeds from 1000 up were used for tuning.
    """
    takes = [] if data is None else list(read_split(data, "test"))
    metrics_by_group = {}
    for checkpoint in checkpoints:
        model = InterAct.from_pretrained(checkpoint)
        for contact in contacts:
            prefix = f"{checkpoint}, guidance {contact}"
            for task, errors in iter_held_out_errors(model, takes, contact) if takes else ():
                mean_errors = {key: float(np.mean([window[key] for window in errors])) for key in errors[0]}
                metrics_by_group[f"{prefix}, {task}, {len(errors)} windows"] = mean_errors
            for action in actions:
                metrics_by_group[f"{prefix}, {action}"] = measure_action(
                    model, action, humoto, clip_count, seed, contact
                )
    lines = [
        f"{name}: " + "; ".join(f"{key} {metric_value:.3g}" for key, metric_value in metric_values.items())
        for name, metric_values in metrics_by_group.items()
    ]
    print_result(metrics_by_group, "\n".join(lines), as_json)


if __name__ == "__main__":
    run_script(main, __doc__)

"""The printed report and the output files of `imitate`."""

from collections.abc import Mapping
from dataclasses import asdict, replace
from pathlib import Path

import numpy as np

from hhi_core.body import BodySource
from hhi_core.characters import CharacterSet
from hhi_core.evaluation import Estimate, Report, Row
from hhi_core.files import wrap_write_errors, write_json
from hhi_core.formats import save, save_named_clip
from hhi_core.viewer import write_comparison_page
from interact_hoi.imitation.objects import compute_max_displacement
from interact_hoi.imitation.rollouts import OBJECT_TOLERANCE, ImitationScores
from interact_hoi.imitation.run import ClipImitationResult, ImitationResult
from interact_hoi.imitation.scene import SimulationScene

_COLUMN_HEADINGS = {
    "success_rate": "Success", "finished_rate": "Finished", "frame_success_rate": "Frames right",
    "seconds_survived": "Survived (s)", "body_error": "Body (m)", "object_error": "Object (m)",
    "object_turn_error": "Object (rad)",
}  # fmt: skip


def build_score_report(title: str, scores: Mapping[str, ImitationScores], metadata: dict[str, str]) -> Report:
    """Return a report with one row for each entry of `scores`."""
    rows = [
        Row(
            name,
            "measured",
            {
                metric_name: Estimate(metric_value)
                for metric_name, metric_value in asdict(row_scores).items()
                if metric_name in _COLUMN_HEADINGS
            },
        )
        for name, row_scores in scores.items()
    ]
    return Report(title, metadata, rows, {"Imitation": _COLUMN_HEADINGS})


def describe_scene(scene: SimulationScene) -> str:
    """Return a one-line summary of the duration, free object and excluded objects of `scene`."""
    free_object = scene.free_object
    displacement = compute_max_displacement(free_object)
    excluded_names = ", ".join(rigid_object.name for rigid_object in scene.object_roles.excluded_objects)
    description = (
        f"{scene.motion.seconds:.1f} s; {free_object.name}, of {scene.object_mass:.2f} kg, travels {displacement:.2f} m"
    )
    if displacement < OBJECT_TOLERANCE:
        description += ", so success does not need it to be moved"
    if excluded_names:
        description += f"; left out, as they move too: {excluded_names}"
    return description


def format_results(imitation_result: ImitationResult) -> str:
    """Return the scores and training statistics of `imitation_result` as Markdown."""
    scores = {}
    training_summary = imitation_result.training
    for name, clip_result in imitation_result.attempts.items():
        scores |= {f"{name}, policy": clip_result.scores, f"{name}, PD tracking": clip_result.pd_tracking}
    if len(imitation_result.attempts) > 1:
        scores |= {"Mean, policy": imitation_result.scores, "Mean, PD tracking": imitation_result.pd_tracking}
    metadata = {name: describe_scene(clip_result.scene) for name, clip_result in imitation_result.attempts.items()}
    metadata["Rollouts of each clip"] = f"{imitation_result.rollouts}; {imitation_result.scores.diverged} diverged"
    if training_summary:
        metadata["Training"] = (
            f"{training_summary['steps']:,} steps; {training_summary['diverged_in_training']} episodes diverged"
        )
        metadata["Steps a second"] = (
            f"{training_summary['steps_per_second']:,.0f} in the environment, "
            f"{training_summary['bare_steps_per_second']:,.0f} in MuJoCo alone, "
            f"{training_summary['training_steps_per_second']:,.0f} with learning"
        )
    return build_score_report("Imitation in physics", scores, metadata).to_markdown()


def write_rollout_page(clip_results: Mapping[str, ClipImitationResult], path: Path, body: BodySource | None) -> None:
    """Write an HTML page that shows each rollout beside its reference. A failed rollout holds its last frame."""
    motion_pairs = [
        (clip_result.scene.motion, clip_result.motion.at(np.arange(clip_result.scene.motion.num_frames)))
        for clip_result in clip_results.values()
    ]
    notes = [
        f"{name}: the rollout lasts {clip_result.motion.seconds:.1f} of {clip_result.scene.motion.seconds:.1f} s"
        for name, clip_result in clip_results.items()
    ]
    write_comparison_page(motion_pairs, ["reference", "simulated"], path, body, notes)


def write_output_file(
    imitation_result: ImitationResult,
    path: Path,
    body: BodySource | None,
    *,
    characters: CharacterSet | None = None,
    overwrite: bool = False,
) -> list[Path]:
    """Write `imitation_result` in the format of the suffix of `path`, and return the paths written.

    `.xml` gives the first clip's MJCF scene, `.html` a comparison page, and a motion format the rollouts.
    """
    clip_results = list(imitation_result.attempts.values())
    match path.suffix.lower():
        case ".xml":
            clip_results[0].scene.save(path)
        case ".html":
            write_rollout_page(
                imitation_result.attempts, path, replace(characters, source_body=body) if characters else body
            )
        case _:
            return save(
                [clip_result.motion for clip_result in clip_results],
                path,
                body=body,
                characters=characters,
                overwrite=overwrite,
            )
    return [path]


def write_results(imitation_result: ImitationResult, output_directory: Path, body: BodySource | None) -> None:
    """Write results.json and each clip's MJCF scene, rollout and comparison page to `output_directory`."""
    with wrap_write_errors(output_directory):
        output_directory.mkdir(parents=True, exist_ok=True)
    write_json(output_directory / "results.json", imitation_result.build_summary())
    for name, clip_result in imitation_result.attempts.items():
        clip_result.scene.save(output_directory / f"{name}.xml")
        save_named_clip(clip_result.motion, output_directory / f"{name}.npz")
        write_rollout_page({name: clip_result}, output_directory / f"{name}.html", body)

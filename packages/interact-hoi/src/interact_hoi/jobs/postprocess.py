"""The jobs behind `correct` and `augment`: derive variants of each clip, measure them and write a comparison page."""

import warnings
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np

import hhi_core
from hhi_core import metrics
from hhi_core.body import BodySource, dress
from hhi_core.characters import CharacterSet
from hhi_core.files import FileTransaction
from hhi_core.formats import plan_output
from hhi_core.motion import BODY_JOINT_COUNT, Motion
from interact_hoi.clip_files import save_dataset_clip
from interact_hoi.jobs.output_directory import open_output_directory
from interact_hoi.jobs.report import JobReport, build_postprocess_report, format_metric_changes, stage_report
from interact_hoi.jobs.runner import BatchResult, ResultRow, list_input_paths, run_batch, stage_summary
from interact_hoi.sources.recording import Recording

MAX_PAGE_CLIPS = 12
"""The maximum number of inputs on the comparison page. Each embeds up to about 1 MB of meshes."""
MAX_PAGE_VARIANTS = 3


@dataclass(frozen=True)
class Variant:
    """A clip derived from an input clip. It is written only if `rejection_reason` is None."""

    name_suffix: str
    """The suffix appended to the input clip's name."""
    motion: Motion
    rejection_reason: str | None = None
    metadata: dict[str, Any] = field(default_factory=dict)


PostprocessFunction = Callable[[Motion, str], list[Variant]]
"""A picklable function that takes a clip and its name."""


def make_corrected_variants(motion: Motion, clip_name: str, **options: Any) -> list[Variant]:
    """Return the corrected `motion` as a single variant. `options` are passed to `correct`."""
    from interact_hoi.correction import correct

    return [Variant("", correct(motion, **options))]


def make_augmented_variants(motion: Motion, clip_name: str, *, seed: int, **options: Any) -> list[Variant]:
    """Return one variant per `augment` attempt, seeded from `seed` and `clip_name`."""
    from hhi_core.runtime import derive_seed
    from interact_hoi.augmentation import augment

    # Seed from the base name only, so that a clip has the same variants alone and in any directory.
    attempts = augment(motion, seed=derive_seed(seed, clip_name.rpartition("/")[2]) % 2**31, **options)
    return [
        Variant(
            f"_aug{index}",
            attempt.motion,
            attempt.rejected,
            {
                "shift_m": [*map(float, attempt.shift)],
                "measures": {name: float(measure) for name, measure in attempt.measures.items()},
            },
        )
        for index, attempt in enumerate(attempts)
    ]


def _compute_metrics(motion: Motion, body: BodySource | None, contact_threshold: float) -> dict[str, float]:
    contact_metrics = metrics.object_contact(motion, body, contact_threshold)
    return {
        "penetration_m": float(contact_metrics.penetration.mean()),
        "contact_ratio": float(contact_metrics.contact_ratio.mean()),
        "jitter_m_s3": metrics.jitter(motion) if motion.num_frames > 3 else 0.0,
        "foot_skating_m_s": metrics.foot_skating(motion),
    }


def _compute_joint_displacement(original_motion: Motion, variant_motion: Motion) -> dict[str, float]:
    distances = np.linalg.norm(variant_motion.joints - original_motion.joints, axis=-1)
    body_distances = distances[..., :BODY_JOINT_COUNT]
    finger_distances = distances[..., BODY_JOINT_COUNT:]
    return {"body_joints_m": float(body_distances.mean()), "finger_joints_m": float(finger_distances.mean())}


@dataclass(frozen=True)
class PostprocessJob:
    """A job that applies `postprocess_function` to recordings and writes the variants and a report."""

    postprocess_function: PostprocessFunction
    label: str
    """The label of the variants on the comparison page."""
    settings: dict[str, Any]
    """The settings stored in the report and in the output directory."""
    body: BodySource | None
    contact_threshold: float

    def _read_original(self, recording: Recording) -> Motion:
        # Fit the body model before the first measurement, so that the fitting error is not attributed to the method.
        return dress(recording.read(), self.body)[0]

    def _process_recording(self, recording: Recording) -> tuple[ResultRow, list[Motion]]:
        original_motion = self._read_original(recording)
        original_metrics = _compute_metrics(original_motion, self.body, self.contact_threshold)
        clip_rows = []
        rejected_rows = []
        accepted_motions = []
        for variant in self.postprocess_function(original_motion, recording.name):
            metadata = {"name": recording.name + variant.name_suffix, **variant.metadata}
            if variant.rejection_reason:
                rejected_rows.append(metadata | {"reason": variant.rejection_reason})
                continue
            variant_metrics = _compute_metrics(variant.motion, self.body, self.contact_threshold)
            displacement = _compute_joint_displacement(original_motion, variant.motion)
            clip_rows.append(
                metadata | {"split": recording.split, "after": variant_metrics, "displacement": displacement}
            )
            accepted_motions.append(variant.motion)
        return {
            "frames": original_motion.num_frames,
            "before": original_metrics,
            "clips": clip_rows,
            "rejected": rejected_rows,
        }, accepted_motions

    def _write_clips(self, recording: Recording, directory: Path) -> ResultRow:
        row, accepted_motions = self._process_recording(recording)
        for clip_row, motion in zip(row["clips"], accepted_motions, strict=True):
            save_dataset_clip(motion, directory / f"{clip_row['name']}.npz")
        return row

    def _stage_page(
        self,
        transaction: FileTransaction,
        page_entries: Sequence[tuple[Recording, ResultRow, list[Motion]]],
        path: Path,
    ) -> None:
        from hhi_core.viewer import write_comparison_page

        motion_pairs = []
        notes = []
        for recording, row, accepted_motions in page_entries:
            with warnings.catch_warnings(action="ignore"):
                original_motion = self._read_original(recording)
            for clip_row, motion in zip(row["clips"], accepted_motions[:MAX_PAGE_VARIANTS], strict=False):
                motion_pairs.append([original_motion, motion])
                notes.append(format_metric_changes(row, clip_row))
        with transaction.stage(path) as temporary_path:
            write_comparison_page(motion_pairs, ["original", self.label], temporary_path, self.body, notes)

    def write_directory(
        self, recordings: Sequence[Recording], input_path: Path, output_directory: Path, worker_count: int
    ) -> JobReport:
        """Process `recordings` into `output_directory`, resuming an earlier run, and return the report."""
        with open_output_directory(
            output_directory, self.settings, [input_path, *list_input_paths(*recordings)]
        ) as locked_directory:
            batch_result = run_batch(self._write_clips, recordings, locked_directory, worker_count=worker_count)
            rows = [row for row in batch_result.rows if row["clips"]]
            recordings_by_name = {recording.name: recording for recording in recordings}
            page_entries = []
            page_row_indices = np.linspace(0, len(rows) - 1, min(len(rows), MAX_PAGE_CLIPS)).round().astype(int)
            for row_index in page_row_indices:
                row = rows[row_index]
                accepted_motions = [
                    hhi_core.load(output_directory / f"{clip_row['name']}.npz")
                    for clip_row in row["clips"][:MAX_PAGE_VARIANTS]
                ]
                page_entries.append((recordings_by_name[row["name"]], row, accepted_motions))
            report = build_postprocess_report(
                self.settings, batch_result, output_directory / "report.html", len(page_entries)
            )
            with stage_summary(locked_directory, batch_result) as staged_directory, FileTransaction() as transaction:
                stage_report(transaction, report, staged_directory / "report.json", staged_directory / "report.md")
                if page_entries:
                    self._stage_page(transaction, page_entries, staged_directory / "report.html")
        return report

    def write_file(
        self,
        recording: Recording,
        output_path: Path,
        max_clip_count: int,
        *,
        characters: CharacterSet | None = None,
        overwrite: bool = False,
    ) -> JobReport:
        """Process `recording` into `output_path`, write the report files to its directory, and return the report.

        Multiple variants, at most `max_clip_count`, are numbered in the same way as by `save`.
        """
        json_path, markdown_path, page_path = (
            output_path.with_suffix(f".report{suffix}") for suffix in (".json", ".md", ".html")
        )
        make_plan = partial(
            plan_output, output_path, characters=characters, overwrite=overwrite, inputs=list_input_paths(recording)
        )
        for clip_count in {1, max_clip_count}:
            make_plan([1] * clip_count, extra_files=[json_path, markdown_path, page_path])
        row, accepted_motions = self._process_recording(recording)
        row = {"name": recording.name, **row, "warnings": []}
        output_paths = []
        with FileTransaction() as transaction:
            transaction.remove([page_path])
            if accepted_motions:
                output_paths = make_plan([motion.num_people for motion in accepted_motions]).stage(
                    transaction, accepted_motions, self.body
                )
                self._stage_page(transaction, [(recording, row, accepted_motions)], page_path)
            report = build_postprocess_report(self.settings, BatchResult([row]), page_path, int(bool(accepted_motions)))
            report |= {"files": output_paths}
            stage_report(transaction, report, json_path, markdown_path)
        return report

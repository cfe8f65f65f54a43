"""Tests of the human-object starter on the bundled evaluator, and of the script that merges all reports."""

import json
import runpy
import shutil
from dataclasses import asdict
from pathlib import Path

import pytest

from hhi_core.evaluation.report import Estimate, Report, Reports, Row

BENCHMARKS = Path(__file__).parents[1]


@pytest.mark.slow
def test_starter_outperforms_controls_without_dataset(run_command):
    def main():
        runpy.run_path(str(BENCHMARKS / "interact.py"), run_name="__main__")

    exit_status, stdout, stderr = run_command(main, "--tasks", "action", "--contact", "none", "--draws", 1, "--json")
    assert exit_status == 0, stderr
    (report,) = json.loads(stdout)["reports"]
    assert "not comparable with the paper" in report["title"]
    model_metrics, shuffled_metrics, frozen_metrics, floating_metrics = (
        {name: estimate["value"] for name, estimate in row["values"].items()} for row in report["rows"]
    )
    for control_metrics in (shuffled_metrics, frozen_metrics, floating_metrics):
        assert (
            model_metrics["top1"] > control_metrics["top1"]
            and model_metrics["matching_distance"] < control_metrics["matching_distance"]
        )
    assert (
        model_metrics["fid"] < min(frozen_metrics["fid"], floating_metrics["fid"])
        and model_metrics["hand_contact"] > floating_metrics["hand_contact"]
    )


def test_all_merges_reports_and_preserves_previous_report_on_failure(run_command, tmp_path):
    def main():
        runpy.run_path(shutil.copy(BENCHMARKS / "all.py", tmp_path), run_name="__main__")

    two_person_report = Report("People", {"Seed": "0"}, [Row("DHVAE", "measured", {"fid": Estimate(1.5, 0.1)}, 8)])
    object_report = Report(
        "Things", {}, [Row("InterAct", "measured", {"own": Estimate(2.0)})], {"Task": {"own": "Own"}}
    )
    (tmp_path / "interhuman.py").write_text(f"print({json.dumps(asdict(two_person_report))!r})")
    (tmp_path / "interact.py").write_text("raise SystemExit(1)")
    (tmp_path / "out").mkdir()
    (tmp_path / "out/results.md").write_text("an earlier report")
    exit_status, _, stderr = run_command(main, "-o", tmp_path / "out")
    assert exit_status == 1 and "interact.py failed" in stderr
    assert (tmp_path / "out/results.md").read_text() == "an earlier report"
    assert (tmp_path / "out/unfinished/results.md").read_text(
        encoding="utf-8"
    ) == two_person_report.to_markdown() + "\n"

    (tmp_path / "interact.py").write_text(f"print({json.dumps(asdict(Reports([object_report])))!r})")
    assert run_command(main, "-o", tmp_path / "out")[:2] == (
        0,
        f"{two_person_report.to_markdown()}\n\n{object_report.to_markdown()}\n",
    )
    assert json.loads((tmp_path / "out/results.json").read_text()) == asdict(
        Reports([two_person_report, object_report])
    )

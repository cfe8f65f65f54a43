"""End-to-end tests of the two-person benchmark scripts on the open protocol."""

import json
import runpy
import subprocess
import sys
from functools import partial
from pathlib import Path

import numpy as np
import pytest
import torch

from hhi_core.datasets import open_dataset
from hhi_core.datasets.tensor_dataset import ClipTensorDataset
from hhi_core.evaluation.evaluator import load_evaluator
from hhi_core.evaluation.two_person.reference import load_bundled_reference, measure_reference

ROOT = Path(__file__).parents[2]
pytestmark = pytest.mark.slow


@pytest.fixture
def run_benchmark_script(run_command, monkeypatch):
    def run_script(script, *arguments):
        main = partial(runpy.run_path, str(ROOT / script), run_name="__main__")
        exit_status, stdout, stderr = run_command(main, *arguments, "--json")
        assert exit_status == 0, stderr
        report = json.loads(stdout)
        assert "not InterHuman" in report["title"]
        return {
            row["name"]: {name: estimate["value"] for name, estimate in row["values"].items()} for row in report["rows"]
        }

    monkeypatch.syspath_prepend(ROOT / "benchmarks")
    return run_script


def has_better_text_alignment(candidate_metrics, control_metrics):
    return (
        candidate_metrics["top1"] > control_metrics["top1"]
        and candidate_metrics["matching_distance"] < control_metrics["matching_distance"]
    )


@pytest.fixture(scope="module")
def cmu_directory(capture, tmp_path_factory):
    clip_directory = tmp_path_factory.mktemp("cmu") / "clips"
    subprocess.check_call(
        [
            sys.executable,
            ROOT / "tools/build_starter_data.py",
            capture.root,
            "-o",
            clip_directory,
            "--parts",
            "captured",
        ]
    )
    return clip_directory / "actions"


def test_bundled_reference_matches_held_out_takes(cmu_directory):
    dataset = ClipTensorDataset(open_dataset(cmu_directory), "test", torch.device("cpu"))
    bundled_reference = load_bundled_reference()
    measured_reference = measure_reference(dataset, load_evaluator(device="cpu"))
    assert (measured_reference.evaluator_sha256, measured_reference.cases) == (
        bundled_reference.evaluator_sha256,
        bundled_reference.cases,
    )
    np.testing.assert_allclose(measured_reference.mean, bundled_reference.mean, atol=1e-4)
    np.testing.assert_allclose(measured_reference.covariance, bundled_reference.covariance, atol=1e-4)


def test_real_motion_and_starters_outperform_controls(run_benchmark_script, cmu_directory):
    rows = run_benchmark_script("benchmarks/interhuman.py", "--data", cmu_directory, "--physics-clips", 3)
    for model in ("DHVAE (starter)", "InterCMDM (starter)"):
        for control in ("shuffled captions", "frozen pose", "mismatched partners"):
            control_metrics = rows[f"{model}, {control}"]
            assert (
                has_better_text_alignment(rows["Real motion"], control_metrics)
                and rows["Real motion"]["fid"] < control_metrics["fid"]
            )
            assert has_better_text_alignment(rows[model], control_metrics)
    assert has_better_text_alignment(
        rows["InterCMDM (starter), reaction"], rows["InterCMDM (starter), mismatched partners"]
    )


def test_latent_rollout_follows_captions_with_continuous_transitions(run_benchmark_script):
    # Sequences are batched, so many short sequences are much faster than a few long ones.
    rows = run_benchmark_script("benchmarks/long_horizon.py", "--sequences", 12, "--captions", 8, "--physics-clips", 0)
    assert 0.8 <= rows["latent"]["boundary_ratio"] <= 1.3 and rows["stitch"]["boundary_ratio"] > 10
    assert rows["latent"]["top1"] >= 2 * rows["latent, shuffled captions"]["top1"]

"""Files written by earlier releases load completely, and invalid files raise specific errors."""

import hashlib
import json
import os
import shutil

import numpy as np
import pytest
import torch
from safetensors.torch import load_file, save_file

from hhi_core import InputError, load
from hhi_core.checkpoints.checkpoint import compute_fingerprint
from hhi_core.checkpoints.migrations import migrate_tensors
from hhi_core.training.optimizers import Optimizers
from hhi_core.training.run_directory import RunDirectory

from .trainers import TRAIN_COMMANDS

RESUMABLE_TRAINERS = [name for name in TRAIN_COMMANDS if name != "paper-evaluator"]
GENERATOR_TRAINERS = ["dhvae", "intercmdm", "interact"]


@pytest.fixture(scope="module", params=["version1", "release-7eca5ba"])
def archive_directory(request, extract_stored):
    return extract_stored(request.param)


@pytest.fixture(scope="module")
def expected_arrays(archive_directory):
    with np.load(archive_directory / "expected.npz") as arrays:
        return dict(arrays)


def test_v2_motion_file_loads_every_field(archive_directory, expected_arrays):
    with np.load(archive_directory / "motion.npz") as arrays:
        assert arrays["hhi_motion_version"] == 2
    motion = load(archive_directory / "motion.npz")
    (box,) = motion.objects
    (shape,) = motion.shapes
    assert (motion.captions, motion.action, motion.fps, motion.num_frames) == (("lift the böx",), "lift", 30, 16)
    np.testing.assert_allclose(motion.joints[0, :2], expected_arrays["motion/joints"], atol=1e-6)
    np.testing.assert_allclose(motion.rotations[0, :2], expected_arrays["motion/rotations"], atol=1e-6)
    assert box.name == "box"
    assert box.mesh.volume == pytest.approx(0.1 * 0.2 * 0.3)
    assert (box.rotations == np.eye(3)).all()
    np.testing.assert_allclose(box.positions, motion.joints[0, :, motion.joint_names.index("right_wrist")], atol=1e-6)
    assert (shape.family, shape.gender, shape.betas[4]) == ("smplx", "female", 0.5)
    assert (shape.template == np.eye(3)).all()


@pytest.mark.parametrize("name", TRAIN_COMMANDS)
def test_v1_checkpoint_reproduces_recorded_output(name, archive_directory, expected_arrays):
    np.testing.assert_allclose(
        TRAIN_COMMANDS[name].compute_output(archive_directory / name, archive_directory),
        expected_arrays[f"{name}/output"],
        atol=1e-4,
    )


@pytest.mark.parametrize("name", RESUMABLE_TRAINERS)
def test_resumed_v1_run_matches_uninterrupted_run(name, archive_directory, expected_arrays, tmp_path, monkeypatch):
    step_indices = []
    original_step = Optimizers.step
    monkeypatch.setattr(Optimizers, "step", lambda self, step: (step_indices.append(step), original_step(self, step)))
    shutil.copytree(archive_directory / name, tmp_path, dirs_exist_ok=True)
    TRAIN_COMMANDS[name].train(archive_directory, tmp_path)
    halfway_output = expected_arrays[f"{name}/output"]
    final_output = expected_arrays[f"{name}/finished"]
    assert step_indices == [2, 3]
    # Two steps change the small InterCMDM's sample by no more than cross-CPU rounding, so the loss is checked too.
    output_error = np.linalg.norm(TRAIN_COMMANDS[name].compute_output(tmp_path, archive_directory) - final_output)
    assert output_error < max(0.05 * np.linalg.norm(halfway_output - final_output), 1e-5)
    if name in GENERATOR_TRAINERS:
        halfway_loss = TRAIN_COMMANDS[name].read_validation_loss(archive_directory / name)
        final_loss = TRAIN_COMMANDS[name].read_validation_loss(tmp_path)
        assert abs(final_loss - expected_arrays[f"{name}/loss"]) < 0.05 * abs(
            halfway_loss - expected_arrays[f"{name}/loss"]
        )

    config = json.loads((tmp_path / "config.json").read_text())
    tensors = load_file(tmp_path / "model.safetensors")
    record = json.loads((tmp_path / TRAIN_COMMANDS[name].stages[-1] / "run.json").read_text())
    assert config["format_version"] == record["format_version"] == 2 and config["config"]
    assert config["training_data"]["sha256"] == record["training_split"] and len(record["training_split"]) == 64
    assert any((tensor != 1).any() for key, tensor in tensors.items() if key.endswith("normalizer.std"))
    assert not any(str(tmp_path.parent).encode() in path.read_bytes() for path in tmp_path.rglob("*.*"))


def test_v1_files_load_after_interrupted_upgrade(stored_directory, tmp_path):
    """A save replaces the JSON header first, so a kill can leave a version 2 header beside version 1 tensors."""
    shutil.copytree(stored_directory / "interact", tmp_path, dirs_exist_ok=True)
    for path in tmp_path.rglob("*.json"):
        if path.name in ("config.json", "run.json"):
            path.write_text(json.dumps(json.loads(path.read_text()) | {"format_version": 2}))
    load_checkpoint = TRAIN_COMMANDS["interact"].load_checkpoint
    assert compute_fingerprint(load_checkpoint(tmp_path)) == compute_fingerprint(
        load_checkpoint(stored_directory / "interact")
    )
    TRAIN_COMMANDS["interact"].train(stored_directory, tmp_path)
    assert torch.load(tmp_path / "denoiser/state.pt").keys() == {"model", "ema_model", "optimizers", "step", "losses"}


@pytest.mark.parametrize("key", ["typo", "config.typo", "config.denoiser.typo", "examples.0.typo"])
def test_unknown_config_key_is_rejected(key, stored_directory, tmp_path):
    shutil.copytree(stored_directory / "dhvae", tmp_path, dirs_exist_ok=True)
    content = json.loads((tmp_path / "config.json").read_text())
    section = content
    for name in key.split(".")[:-1]:
        section = section[int(name) if name.isdecimal() else name]
    section["typo"] = 1
    (tmp_path / "config.json").write_text(json.dumps(content))
    with pytest.raises(InputError, match=rf"\({key}: unknown key\)"):
        TRAIN_COMMANDS["dhvae"].load_checkpoint(tmp_path)


def test_fingerprint_hashes_rest_joints_first():
    module = torch.nn.Module()
    module.register_buffer("example_features", torch.zeros(2))
    module.register_buffer("rest_joints", torch.ones(3))
    assert compute_fingerprint(module) == hashlib.sha256(np.float32([1, 1, 1, 0, 0]).tobytes()).hexdigest()


@pytest.mark.parametrize("name", GENERATOR_TRAINERS)
def test_checkpoint_errors_identify_wrong_path_wrong_kind_and_missing_tensor(
    name, stored_directory, tmp_path, run_failing_command
):
    def get_error_line(checkpoint):
        arguments = ["sample", "they lift", *["--object", "box"] * (name == "interact"), "-o", tmp_path / "out.npz"]
        return run_failing_command(TRAIN_COMMANDS[name].main, *arguments, "--checkpoint", checkpoint)

    assert f"{tmp_path / 'typo'} does not exist" in get_error_line(tmp_path / "typo")
    assert "is a checkpoint of hhi train-evaluator, not of" in get_error_line(stored_directory / "pair-evaluator")
    assert "is a file" in get_error_line(stored_directory / name / "model.safetensors")
    checkpoint_directory = shutil.copytree(stored_directory / name, tmp_path / "run")
    tensors = load_file(stored_directory / name / "model.safetensors")
    key = max(key for key in tensors if key.startswith("denoiser."))
    save_file(
        {other_key: tensor for other_key, tensor in tensors.items() if other_key != key},
        checkpoint_directory / "model.safetensors",
    )
    (current_key,) = migrate_tensors({key: tensors[key]})
    assert f"lacks the tensor {current_key}" in get_error_line(checkpoint_directory)
    assert not (tmp_path / "out.npz").exists()


def test_load_state_executes_no_code_and_rejects_corrupt_files(tmp_path):
    class DirectoryCreatingPayload:
        def __reduce__(self):
            return os.mkdir, (str(tmp_path / "made"),)

    run_directory = RunDirectory(tmp_path, {})
    stateful_objects = {"model": torch.nn.Linear(2, 2)}
    state_path = tmp_path / "state.pt"
    run_directory.write_record()
    run_directory.save_state(stateful_objects, 3, {})
    valid_bytes = state_path.read_bytes()
    for content in (
        {"model": DirectoryCreatingPayload()},
        {"step": 3},
        [1],
        {"model": torch.nn.Linear(2, 3).state_dict()},
    ):
        torch.save(content, state_path)
        with pytest.raises(InputError, match="damaged"):
            run_directory.load_state(stateful_objects)
    assert not (tmp_path / "made").exists()
    for truncated_length in np.random.default_rng(0).integers(len(valid_bytes), size=20):
        state_path.write_bytes(valid_bytes[:truncated_length])
        with pytest.raises(InputError, match="damaged"):
            run_directory.load_state(stateful_objects)
    state_path.write_bytes(valid_bytes)
    assert run_directory.load_state(stateful_objects) == (3, {})
    (tmp_path / "run.json").write_text('{"format_version": 99}')
    with pytest.raises(InputError, match="newer than this release; upgrade"):
        run_directory.load_state(stateful_objects)


@pytest.mark.parametrize("name", ["dhvae", "pair-evaluator", "interact"])
def test_implausible_clips_are_rejected_in_new_run_but_not_on_resume(
    name, stored_directory, tmp_path, monkeypatch, run_command
):
    monkeypatch.setenv("HHI_CACHE", str(tmp_path / "cache"))
    monkeypatch.setattr("hhi_core.datasets.directory.find_defects", lambda motion: ["a leg is reversed"])
    TRAIN_COMMANDS[name].train(stored_directory, shutil.copytree(stored_directory / name, tmp_path / "resumed"))
    exit_code, _, stderr = run_command(lambda: TRAIN_COMMANDS[name].train(stored_directory, tmp_path / "new"))
    assert exit_code == 1 and "error: clip 0: a leg is reversed" in stderr


@pytest.mark.parametrize("name", ["dhvae", "intercmdm"])
def test_fine_tuning_run_of_an_earlier_starter_resumes(name, stored_directory, tmp_path, monkeypatch):
    command = TRAIN_COMMANDS[name]
    original_step = Optimizers.step
    step_indices = []

    def interrupt_last_stage(optimizers, step):
        if step == 2 and (tmp_path / "denoiser").exists() and step_indices.count(2) == 1:
            step_indices.append(step)
            raise RuntimeError("interrupted")
        step_indices.append(step)
        original_step(optimizers, step)

    monkeypatch.setattr(Optimizers, "step", interrupt_last_stage)
    with monkeypatch.context() as earlier_release, pytest.raises(RuntimeError, match="interrupted"):
        earlier_release.setattr(f"{name}.model.Model.STARTER_DIRECTORY", stored_directory / name)
        command.train(stored_directory, tmp_path, "--checkpoint", "starter")
    command.train(stored_directory, tmp_path, "--checkpoint", "starter")
    assert step_indices == [0, 1, 2, 3, 0, 1, 2, 2, 3]

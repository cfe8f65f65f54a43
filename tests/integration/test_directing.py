"""Constraints and editing through both two-person starters. No assertion depends on what a starter has learned."""

import json

import numpy as np
import pytest

import dhvae.cli
import intercmdm.cli
from dhvae import DHVAE
from hhi_core import InputError, load
from hhi_core.motion import JOINT_INDEX, concatenate_motions
from intercmdm import InterCMDM

PROMPT = "two people shake hands"


@pytest.fixture(scope="module")
def intercmdm_starter():
    return InterCMDM.from_pretrained(device="cpu")


@pytest.fixture(scope="module")
def dhvae_starter():
    return DHVAE.from_pretrained(device="cpu")


@pytest.mark.parametrize("package", [dhvae, intercmdm])
def test_sample_command_steers_and_meets_constraints(package, tmp_path, run_command, monkeypatch, request):
    starter = request.getfixturevalue(f"{package.__name__}_starter")
    monkeypatch.setattr(type(starter), "from_pretrained", lambda *_, **__: starter)
    positions = [[2, 1.6, 1], [2.2, 1.5, 1]]
    entry = {"type": "joint_target", "person": 1, "joint": "left_wrist", "frames": [10, 25], "positions": positions}
    (tmp_path / "constraints.json").write_text(json.dumps([entry]))
    arguments = PROMPT, "--seconds", 1.2, "--constraints", tmp_path / "constraints.json", "-o", tmp_path / "clip.npz"
    exit_code, stdout, stderr = run_command(package.cli.main, "sample", *arguments, "--json")
    assert exit_code == 0, stderr
    motion = load(tmp_path / "clip.npz")
    np.testing.assert_allclose(motion.joints[1, [10, 25], JOINT_INDEX["left_wrist"]], positions, atol=0.01)
    stage_errors = json.loads(stdout)["clips"][0]["constraints"][0]["stage_errors_m"]
    assert stage_errors["steering"] < stage_errors["placement"] / 2
    assert motion.provenance.licence == starter.provenance.licence


def test_filled_gap_keeps_both_clips_and_is_continuous(intercmdm_starter):
    clip = intercmdm_starter.generate(PROMPT, seconds=1).resample(24)
    before, after = clip.crop(0, 12), clip.crop(12).moved(15, [0.2, 0, 0])
    motion = intercmdm_starter.fill_gap(before, after, seconds=0.75)
    assert (motion.num_frames, motion.fps) == (42, 24)
    np.testing.assert_array_equal(motion.joints[:, :12], before.joints)
    np.testing.assert_array_equal(motion.joints[:, 30:], after.joints)
    accelerations = np.linalg.norm(np.diff(motion.joints[:, :, :22], 2, axis=1), axis=-1).mean(axis=(0, 2))
    assert accelerations[[10, 11, 28, 29]].max() < 0.02


def test_regenerating_a_person_changes_only_that_range(dhvae_starter, monkeypatch):
    # The result is spliced whatever the steering achieves.
    monkeypatch.setattr("dhvae.steering.steer", lambda variables, *_: variables)
    clip = dhvae_starter.generate(PROMPT, seconds=1.2).moved(90, [3, 0, 1])
    motion = dhvae_starter.regenerate(clip, frame_range=(10, 26), person=1, seed=1)
    changed_mask = (motion.joints != clip.joints).any(axis=(2, 3))
    assert np.argwhere(changed_mask).tolist() == [[1, frame] for frame in range(10, 26)]
    with pytest.raises(InputError, match="must be a part of the clip's 36 frames"):
        dhvae_starter.regenerate(clip, frame_range=(10, 40))


def test_stream_is_steered_towards_its_target(intercmdm_starter):
    end_positions = []
    for target in ((-3, 0), (3, 0)):
        stream = intercmdm_starter.stream(PROMPT)
        stream.target = target
        with pytest.raises(InputError, match="two numbers"):
            stream.target = (1, 2, 3)
        end_positions.append(concatenate_motions([next(stream) for _ in range(3)]).joints[:, -1, 0, 0].mean())
    assert end_positions[1] - end_positions[0] > 0.3


def test_partner_follows_a_moving_actor(intercmdm_starter):
    actor = intercmdm_starter.generate(PROMPT, seconds=2).select(0)
    shifts = np.linspace(0, 2, 60)[:, None, None] * [1, 0, 0]
    pair = intercmdm_starter.react(actor.moved(shift=shifts), max_distance=0.8)
    assert np.linalg.norm(pair.joints[0, -1, 0] - pair.joints[1, -1, 0]) < 1.3


def test_group_command_writes_a_file_for_each_person(tmp_path, run_command, monkeypatch, intercmdm_starter):
    monkeypatch.setattr(InterCMDM, "from_pretrained", lambda *_, **__: intercmdm_starter)
    arguments = "--pair", 0, 1, PROMPT, "--pair", 2, 1, PROMPT, "--seconds", 1.6, "-o", tmp_path / "group.bvh"
    exit_code, _, stderr = run_command(intercmdm.cli.main, "group", *arguments)
    assert exit_code == 0, stderr
    motion = load(*sorted(tmp_path.iterdir()))
    assert (motion.num_people, motion.num_frames) == (3, 48)

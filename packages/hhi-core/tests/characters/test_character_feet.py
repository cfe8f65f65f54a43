"""Tests that the feet of a character stay above the floor."""

from dataclasses import replace

import numpy as np
import pytest

from hhi_core.characters import CharacterSet, load_character
from hhi_core.characters.feet import restore_foot_lengths
from hhi_core.motion import FOOT_JOINTS
from tests.fixtures.characters import make_pose, write_character


@pytest.fixture(scope="module")
def character(tmp_path_factory):
    return load_character(write_character(tmp_path_factory.mktemp("characters") / "hero.glb"))


def measure_lowest_height(character, motion):
    retargeted = CharacterSet((character,)).retarget(motion)
    return character.body.pose(retargeted.joints[0], retargeted.world_rotations[0])[..., 1].min()


def test_long_toes_stay_above_the_floor(character):
    body = character.body
    vertices = body.vertices.copy()
    vertices[:, 2] += 0.15 * body.weights[:, FOOT_JOINTS[1::2]].sum(axis=1)
    motion = make_pose({"left_foot": (0.3, 0, 0), "right_foot": (0.3, 0, 0)}, frame_count=4)
    assert measure_lowest_height(replace(character, body=replace(body, vertices=vertices)), motion) > -0.01


@pytest.mark.parametrize("seed", range(5))
def test_restored_foot_paths_have_the_rest_length_and_keep_locked_toes(seed):
    rng = np.random.default_rng(seed)
    rest_positions = np.array([[0, 0.1, 0], [0, 0.02, 0.2]] * 2)
    foot_paths = rest_positions * [1, 1, 0.7] + rng.uniform(-0.01, 0.01, (6, 4, 3))
    restored_paths = restore_foot_lengths(foot_paths, rest_positions, np.array([[0, 6000] * 2]))
    lengths = np.linalg.norm(restored_paths[:, 1::2] - restored_paths[:, ::2], axis=-1)
    np.testing.assert_allclose(lengths, np.hypot(0.08, 0.2))
    np.testing.assert_array_equal(restored_paths[..., 1], foot_paths[..., 1])
    np.testing.assert_allclose(restored_paths[:, 1::2], foot_paths[:, 1::2], atol=1e-4)

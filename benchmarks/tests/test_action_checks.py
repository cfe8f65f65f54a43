"""Tests of the starter benchmark's geometric checks, classifiers and contact sheets."""

import json
from dataclasses import replace
from itertools import groupby

import numpy as np
import pytest
from composer.engine import compose_clips
from composer.recipes import RECIPE_DIRECTORY, load_recipes
from composer.sources import load_sources
from hypothesis import given
from hypothesis import strategies as st
from PIL import Image
from support.action_checks import ACTION_CHECKS, passes_check
from support.action_classifiers import NearestNeighborClassifier, compute_pair_descriptor
from support.blind_sheets import write_blind_sheets
from support.pair_geometry import Pair, Person, count_consecutive_frames, count_reversals

from hhi_core.motion.provenance import Provenance


@pytest.fixture(scope="module")
def clips_by_action(capture):
    """One clip of each everyday action, composed with a seed that the training data does not use."""
    recipes = load_recipes(*RECIPE_DIRECTORY.glob("*.toml"))
    sources = load_sources(capture.root)
    return {action: compose_clips(replace(recipes[action], clip_count=1), sources, 77)[0] for action in ACTION_CHECKS}


def list_passed_checks(pair):
    return [action for action in ACTION_CHECKS if passes_check(action, pair)]


@given(st.lists(st.booleans(), min_size=1))
def test_count_consecutive_frames_equals_longest_true_group(values):
    expected = max(len(list(group)) * value for value, group in groupby(values))
    assert count_consecutive_frames(np.array(values)) == expected


@given(st.integers(1, 9), st.floats(0.02, 1))
def test_count_reversals_counts_extrema_above_amplitude(half_period_count, amplitude):
    signal = amplitude * np.cos(np.linspace(0, np.pi * half_period_count, 20 * half_period_count + 1))
    assert count_reversals(signal, amplitude / 2) == half_period_count - 1
    assert count_reversals(signal, 2.1 * amplitude) == 0


@pytest.mark.slow
def test_each_action_passes_only_its_check_in_any_frame_of_reference(clips_by_action):
    for action, clip in clips_by_action.items():
        for variant in (clip, clip.select(1, 0).mirror()):
            assert list_passed_checks(Pair.from_motion(variant)) == [action]
        rotated_joints = clip.joints[:, :, :22, ::-1] * [1, 1, -1] + [3, 0, -2]
        rotated_pair = Pair(*map(Person, rotated_joints))
        assert list_passed_checks(rotated_pair) == [action]
        expected_descriptor = compute_pair_descriptor(Pair.from_motion(clip))
        np.testing.assert_allclose(compute_pair_descriptor(rotated_pair), expected_descriptor, atol=1e-3)


def test_checks_fail_for_first_pose_and_for_distant_partner(clips_by_action):
    for action, clip in clips_by_action.items():
        joints = clip.joints[:, :, :22]
        assert not passes_check(action, Pair(*map(Person, joints[:, :1].repeat(90, axis=1)))), action
        pair = Pair.from_motion(clip)
        distant_pair = Pair(pair.actor, Person(joints[1] + 4 * pair.direction.mean(axis=0)))
        # A wave and a bow work at any distance.
        assert passes_check(action, distant_pair) == (action in ("wave", "bow")), action


def test_classifier_returns_nearest_label_and_excludes_query_from_accuracy():
    classifier = NearestNeighborClassifier([*np.array([[0.0], [1], [5], [9]])], ["a", "a", "b", "c"])
    assert (classifier.classify(np.array([5.9])), classifier.compute_leave_one_out_accuracy()) == ("b", 0.5)
    assert classifier.chance_rate == pytest.approx(1 / 3)


def test_blind_sheets_do_not_depend_on_caption_or_provenance(make_pair, tmp_path):
    clip = make_pair(frame_count=2)
    provenance = Provenance("model", "licence", ("two people bow",))
    labelled_clips = [("wave", clip), ("bow", replace(clip, captions=["they bow"], provenance=provenance))]
    write_blind_sheets(labelled_clips, tmp_path)
    key = json.loads((tmp_path / "key.json").read_text())
    assert sorted(entry["action"] for entry in key.values()) == ["bow", "wave"]
    first_path, second_path = (tmp_path / "sheets" / file_name for file_name in key)
    assert first_path.read_bytes() == second_path.read_bytes()
    assert np.array(Image.open(first_path)).std() > 0

"""Tests that contacts and planted feet survive retargeting, with the benchmark's measures on the exported files."""

from importlib import import_module
from itertools import permutations
from pathlib import Path

import numpy as np
import pytest

from hhi_core import load
from hhi_core.characters import CharacterSet, load_character
from tests.fixtures.characters import A_POSE, make_contact_clip, write_character


@pytest.fixture
def benchmark_module(monkeypatch):
    monkeypatch.syspath_prepend(Path(__file__).parents[1])
    return import_module("characters")


@pytest.fixture(scope="module")
def short_and_tall(tmp_path_factory):
    directory = tmp_path_factory.mktemp("characters")
    return tuple(
        load_character(write_character(directory / f"{scale}.glb", scale=scale, bind_pose=A_POSE, armature_scale=0.01))
        for scale in (0.75, 1.25)
    )


@pytest.mark.parametrize(("kind", "order"), [("handshake", 1), ("shoulder", -1), ("box", 1)])
def test_contact_gap_is_under_2_cm_where_copied_rotations_miss(benchmark_module, short_and_tall, kind, order):
    motion = make_contact_clip(kind)
    methods = (None, CharacterSet(short_and_tall[::order]), benchmark_module.RotationCopy(short_and_tall[::order]))
    source, ours, baseline = (benchmark_module.ExportedScene(motion, method, np.array([6])) for method in methods)
    contacts = list(source.iter_contacts(1))
    assert contacts
    assert max(map(ours.measure_gap, contacts)) < 0.02
    assert max(map(baseline.measure_gap, contacts)) > 0.04


def test_feet_skate_no_more_than_in_the_source(benchmark_module, short_and_tall, capture):
    paths = [capture.extract_dataset("cmu_pairs") / f"{subject}_01.bvh" for subject in (18, 19)]
    motion = load(*paths).crop(0, 45).retarget()
    methods = (None, CharacterSet(short_and_tall), benchmark_module.RotationCopy(short_and_tall))
    source, ours, baseline = (benchmark_module.ExportedScene(motion, method, np.array([0])) for method in methods)
    source_speed, our_speed, baseline_speed = (scene.measure_skating(source, 30) for scene in (source, ours, baseline))
    assert our_speed <= source_speed < baseline_speed


def test_gap_between_hands_does_not_depend_on_their_order(benchmark_module, short_and_tall):
    motion = make_contact_clip("handshake", frame_count=1)
    scene = benchmark_module.ExportedScene(motion, benchmark_module.RotationCopy(short_and_tall), np.array([0]))
    contacts = [benchmark_module.Contact(0, person, 1, target, 1) for person, target in permutations(scene.people)]
    assert scene.measure_gap(contacts[0]) == scene.measure_gap(contacts[1]) > 0

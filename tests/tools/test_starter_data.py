"""The builder of the two-person starters' data, and the files that define its actions."""

import tomllib
from collections import Counter
from dataclasses import replace

import build_starter_data
import numpy as np
import pytest
from composer.captured import SPLIT_BY_TAKE, VAE_CAPTION, iter_captured_clips, load_captured_actions
from composer.cycles import repeat_cycle, sample_motion
from composer.random_pairs import group_ranges_by_description, iter_random_pairs
from composer.recipes import RECIPE_DIRECTORY, load_recipes
from composer.solo import FreePairs
from composer.solo_actions import SOLO_PATH, list_withheld_combinations, load_solo_actions
from composer.sources import SINGLE_PERSON_SETS, TWO_PERSON_SETS, SourceClip, Sources, load_sources
from hypothesis import given, settings
from hypothesis import strategies as st
from scipy.spatial.transform import Rotation

from hhi_core.datasets import open_dataset
from hhi_core.errors import InputError
from hhi_core.motion import Motion, load_standard_rest_joints, merge_people

RECIPE_PATHS = sorted(RECIPE_DIRECTORY.glob("*.toml"))


def write_sources(directory, channels_by_clip):
    """Write the six sets, with the int16 [frames, 23, 3] arrays of `channels_by_clip` as the clips of accad."""
    for set_name in (*SINGLE_PERSON_SETS, *TWO_PERSON_SETS):
        (directory / set_name).mkdir()
        rows = [f"{name}\t{len(channels)}\t\t\n" for name, channels in channels_by_clip.items() if set_name == "accad"]
        (directory / set_name / "index.tsv").write_text("clip\tframes\tdescription\tbad_frames\n" + "".join(rows))
    values = np.concatenate(list(channels_by_clip.values())).transpose(1, 2, 0)[None].astype(int)
    differences = (np.diff(values, n=2, prepend=np.zeros((1, 23, 3, 2), int)) + 2**15) % 2**16 - 2**15
    codes = np.where(differences < 0, -2 * differences - 1, 2 * differences)
    np.savez(
        directory / "accad/accad.npz",
        clip=list(channels_by_clip),
        frames=[len(channels) for channels in channels_by_clip.values()],
        low=(codes % 256).astype(np.uint8),
        high=(codes // 256).astype(np.uint8),
        rest=np.tile(np.round(load_standard_rest_joints() * 1e4).astype(np.int16), (len(channels_by_clip), 1, 1, 1)),
        fingers=np.zeros((30, 3), np.float32),
    )


def make_gait(times, period=20):
    """Return a person who advances 0.03 m a frame, with the hips swinging over `period` frames."""
    poses = np.zeros((len(times), 52, 3))
    poses[:, [1, 2], 0] = 0.4 * np.sin(2 * np.pi * times / period)[:, None] * [1, -1]
    rest_joints = load_standard_rest_joints()
    return Motion.from_poses(poses, rest_joints[0] + times[:, None] * [0, 0, 0.03], rest_joints, 30)


@pytest.fixture(scope="module")
def sources(capture):
    return load_sources(capture.root)


@pytest.mark.parametrize("seed", range(3))
def test_sources_decode_values_whose_differences_overflow(tmp_path, seed):
    rng = np.random.default_rng(seed)
    channels_by_clip = {name: rng.integers(-(2**15), 2**15, (rng.integers(4, 9), 23, 3)) for name in ("a", "b")}
    write_sources(tmp_path, channels_by_clip)
    motion = load_sources(tmp_path).load_clip("b", 1, 4)
    expected_channels = channels_by_clip["b"][1:4]
    np.testing.assert_allclose(motion.joints[0, :, 0], expected_channels[:, 0] / 2000, atol=1e-5)
    expected_rotations = Rotation.from_rotvec(expected_channels[:, 1:] * 0.003).as_matrix()
    np.testing.assert_allclose(motion.rotations[0, :, :22], expected_rotations, atol=1e-5)


def test_sources_name_a_missing_set_clip_or_range(tmp_path):
    with pytest.raises(InputError, match=r"cmu_full.index\.tsv does not exist"):
        load_sources(tmp_path)
    write_sources(tmp_path, {"a": np.zeros((5, 23, 3))})
    with pytest.raises(InputError, match="no source set has a clip named 'b'"):
        load_sources(tmp_path).load_clip("b")
    with pytest.raises(InputError, match="within the 5 frames of a"):
        load_sources(tmp_path).load_clip("a", 2, 6)


@settings(max_examples=40, derandomize=True, deadline=None)
@given(st.lists(st.booleans(), min_size=1, max_size=30))
def test_valid_ranges_are_the_complement_of_the_bad_frames(bad_mask):
    spans = np.flatnonzero(np.diff([0, *bad_mask, 0])).reshape(-1, 2)
    columns = {"frames": str(len(bad_mask)), "bad_frames": ",".join(f"{start}-{stop - 1}" for start, stop in spans)}
    valid_ranges = SourceClip("accad", SOLO_PATH, columns).valid_ranges
    valid_frames = [frame for start, stop in valid_ranges for frame in range(start, stop)]
    assert valid_frames == [frame for frame, is_bad in enumerate(bad_mask) if not is_bad]


def test_sampling_matches_the_continuous_motion():
    times = np.random.default_rng(0).uniform(0, 39, 15)
    sampled_motion = sample_motion(make_gait(np.arange(40)), times)
    np.testing.assert_allclose(sampled_motion.joints, make_gait(times).joints, atol=5e-3)


@pytest.mark.parametrize("period", [17, 24, 31])
def test_repeated_cycle_continues_a_periodic_gait(period):
    motion = repeat_cycle(make_gait(np.arange(45), period), 100, min_period=16)
    start_frame = round(float(motion.joints[0, 0, 0, 2] - load_standard_rest_joints()[0, 2]) / 0.03)
    np.testing.assert_allclose(motion.joints, make_gait(start_frame + np.arange(100), period).joints, atol=1e-4)


def test_each_caption_belongs_to_one_of_at_least_80_actions():
    captured_actions, recipes = load_captured_actions(), load_recipes(*RECIPE_PATHS)
    assert not captured_actions.keys() & recipes.keys()
    actions = [*captured_actions.values(), *recipes.values()]
    assert len(actions) >= 80
    caption_counts = Counter(caption for action in actions for caption in action.captions)
    assert [caption for caption, count in caption_counts.items() if count > 1] == []


def test_no_recipe_or_training_window_uses_a_held_out_take():
    tables = str([tomllib.loads(path.read_text()) for path in (*RECIPE_PATHS, SOLO_PATH)])
    assert "18-19_08" in tables
    tables += str([action.windows for action in load_captured_actions().values()])
    assert [take for take in SPLIT_BY_TAKE if take in tables] == []


def test_free_pairs_train_on_every_combination_that_is_not_withheld(monkeypatch):
    names = list(load_solo_actions())
    withheld_combinations = set(list_withheld_combinations())
    assert withheld_combinations == {(second, first) for first, second in withheld_combinations}
    assert 0.14 < len(withheld_combinations) / (len(names) * (len(names) - 1)) < 0.17
    monkeypatch.setattr(FreePairs, "build_pair", lambda _, first, second, *__: (first, second))
    combinations_by_split = {"train": set(), "test": set()}
    free_pairs = FreePairs(None)
    for first_name in names:
        for clip_name, combination in free_pairs.iter_clips(first_name):
            combinations_by_split[build_starter_data.get_split(clip_name)].add(combination)
    assert combinations_by_split["train"] == {(x, y) for x in names for y in names} - withheld_combinations
    assert combinations_by_split["test"] <= withheld_combinations


def test_free_pair_gives_each_person_their_own_action(sources):
    free_pairs = FreePairs(sources)
    free_pairs.actions = {name: free_pairs.actions[name] for name in ("sit", "wave")}
    motion = free_pairs.build_pair("sit", "wave", 0, 2.0)
    assert motion.captions[0] == "one person sits on the floor while the other waves"
    assert motion.joints[0, :, 0, 1].max() < 0.3
    assert (motion.joints[1, 30:, 21, 1] > motion.joints[1, 30:, 15, 1]).all()
    np.testing.assert_allclose(motion.joints[1, 0, 0, 0] - motion.joints[0, 0, 0, 0], 2, atol=0.06)


def test_captured_actor_is_person_0_in_every_split(sources):
    clips = dict(iter_captured_clips(load_captured_actions()["pull_up"], sources))
    assert Counter(map(build_starter_data.get_split, clips)) == {"train": 16, "val": 1}
    for motion in clips.values():
        # The person who is pulled up is seated for part of the clip.
        actor_height, partner_height = motion.joints[:, :, 0, 1].min(axis=1)
        assert partner_height < actor_height


def test_random_pairs_use_only_valid_frames_and_are_within_reach(sources):
    for group in group_ranges_by_description(sources):
        for clip, start, stop in group:
            assert not clip.flags
            assert all(stop <= bad_start or start >= bad_stop for bad_start, bad_stop in clip.bad_ranges)
    # The smallest set is the quickest to decode.
    accad_sources = Sources({name: clip for name, clip in sources.index.items() if clip.set_name == "accad"})
    for _, pair in iter_random_pairs(accad_sources, seed=0, count=8):
        assert 90 <= pair.num_frames <= 135
        assert 0.5 <= np.hypot(*np.diff(pair.joints[:, pair.num_frames // 2, 0, ::2], axis=0)[0]) <= 3


def test_build_resumes_omits_implausible_clips_and_lists_held_out_clips(tmp_path, monkeypatch):
    write_sources(tmp_path, {"a": np.zeros((5, 23, 3))})
    generated_groups = []

    def make_pair(separation):
        person = make_gait(np.arange(30))
        return replace(merge_people([person, person.moved(shift=np.array([separation, 0, 0]))]), captions=VAE_CAPTION)

    def iter_clips(group_name, clip_names):
        generated_groups.append(group_name)
        for clip_name in clip_names:
            if generated_groups == ["first", "second"] and clip_name == "composed_test_00":
                raise KeyboardInterrupt
            yield clip_name, make_pair(1 + len(clip_name) / 10)
        yield "under_floor", make_pair(1).moved(shift=np.array([0, -0.6, 0]))

    groups = {
        "actions/first": lambda: iter_clips("first", [*(f"18-19_03@{frame}" for frame in range(8)), "22-23_02@0000"]),
        "actions/second": lambda: iter_clips("second", ["composed_train_00", "composed_test_00"]),
    }
    monkeypatch.setattr(build_starter_data, "list_groups", lambda *_: groups)
    with pytest.raises(KeyboardInterrupt):
        build_starter_data.main(tmp_path, tmp_path / "data")
    build_starter_data.main(tmp_path, tmp_path / "data")

    assert generated_groups == ["first", "second", "second"]
    for directory_name, expected_training_count in (("actions", 8 + 1), ("vae", 6 + 1)):
        splits = open_dataset(tmp_path / "data" / directory_name).splits
        assert len(splits["train"]) == expected_training_count
        assert [clip.name for clip in splits["val"]] == ["first/22-23_02@0000"]
        assert [clip.name for clip in splits["test"]] == ["second/composed_test_00"]

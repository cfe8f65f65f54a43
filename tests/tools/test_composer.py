from dataclasses import replace

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from hhi_core import InputError, Motion, metrics
from hhi_core.motion import JOINT_INDEX, load_standard_rest_joints, merge_people
from tools.composer.engine import compose_clip, compose_clips
from tools.composer.footsteps import follow_path
from tools.composer.posing import solve_limb
from tools.composer.recipes import RECIPE_DIRECTORY, Segment, load_recipes
from tools.composer.sources import Sources
from tools.composer.tracks import ANKLE_JOINTS, chain_segments

RECIPE_TEXT = """
[touch]
captions = ["one person touches the other"]
clip_count = 2
frames = 40
event = 20
both.segments = [{ clip = "stand" }]
partner = { position = [0, 0.65], heading = 180 }
[touch.actor]
position = [0, 0]
targets.right_wrist = [{ frame = 0 }, { frame = [18, 45], anchor = "partner.spine3", position = [0.1, 0, 0.3] }]
"""


class SyntheticSources(Sources):
    """A person who stands with lowered arms. The clip "glide" moves 2 cm a frame along +z, and "turned" along +x."""

    def __init__(self):
        super().__init__({})

    def load_clip(self, name, start=0, stop=None):
        stop = stop or 60
        poses = np.zeros((stop - start, 52, 3))
        poses[:, [JOINT_INDEX["left_shoulder"], JOINT_INDEX["right_shoulder"]], 2] = -1.3, 1.3
        rest_joints = load_standard_rest_joints()
        positions = rest_joints[0] + np.arange(start, stop)[:, None] * [0, 0, 0.02 * (name != "stand")]
        motion = Motion.from_poses(poses, positions, rest_joints, 30)
        return motion.moved(np.array([[0, 0, 1], [0, 1, 0], [-1, 0, 0]]), [5, 0, 5]) if name == "turned" else motion


def build_track(*segments):
    return chain_segments(segments, SyntheticSources(), np.random.default_rng(0))


def load_recipe(directory, text):
    (directory / "recipe.toml").write_text(text)
    return load_recipes(directory / "recipe.toml")["touch"]


def test_composed_clips_reach_the_target_on_the_partner_and_depend_only_on_the_seed(tmp_path):
    recipe = load_recipe(tmp_path, RECIPE_TEXT)
    first_clip, second_clip = compose_clips(recipe, SyntheticSources())
    assert (first_clip.action, first_clip.captions) == ("touch", ("one person touches the other",))
    for clip in (first_clip, second_clip):
        chest_to_wrist = clip.joints[0, -1, JOINT_INDEX["right_wrist"]] - clip.joints[1, -1, JOINT_INDEX["spine3"]]
        # The partner faces -z, so their left is -x.
        np.testing.assert_allclose(chest_to_wrist, [-0.1, 0, -0.3], atol=0.03)
        assert clip.joints[0, 0, JOINT_INDEX["right_wrist"], 1] < 1
        assert metrics.foot_skating(clip) < 0.02
    assert np.abs(first_clip.joints[:, 0] - second_clip.joints[:, 0]).max() > 0.005
    (repeated_clip,) = compose_clips(replace(recipe, clip_count=1), SyntheticSources())
    np.testing.assert_array_equal(repeated_clip.joints, first_clip.joints)


def test_solver_separates_overlapping_bodies(tmp_path):
    text = RECIPE_TEXT.replace("[0, 0.65]", "[0, 0.16]").partition("targets")[0]
    motion, _ = compose_clip(load_recipe(tmp_path, text).prototypes[0], SyntheticSources(), np.random.default_rng(0))
    person = SyntheticSources().load_clip("stand", 0, 1)
    unsolved_pair = merge_people([person, person.moved(np.diag([-1, 1, -1]), [0, 0, 0.16])])
    assert metrics.penetration_volumes(motion.crop(20, 21))[0] < 0.2 * metrics.penetration_volumes(unsolved_pair)[0]


def test_recipe_whose_clips_all_skate_is_rejected(tmp_path):
    text = RECIPE_TEXT.replace('"stand"', '"glide"').replace("clip_count = 2", "clip_count = 1\nmax_skating = 0.01")
    with pytest.raises(InputError, match="only 0 of 3 attempts"):
        compose_clips(load_recipe(tmp_path, text), SyntheticSources())


@pytest.mark.parametrize(
    ("original", "replacement", "message"),
    [
        ("right_wrist", "right_hand", "'right_hand' is not one of the 22 body joints"),
        ("partner.spine3", "partner.chest", "anchor 'partner.chest'"),
        ("[18, 45]", "[45, 18]", "must increase"),
        ('{ clip = "stand" }', '"missing"', "no segment is named 'missing'"),
        ('{ clip = "stand" }', "", "segments is empty"),
        ('"stand"', '"stand", speed = 0', "must be positive"),
        ("heading", "yaw", "partner.yaw: unknown key"),
    ],
)
def test_invalid_recipe_names_the_cause(tmp_path, original, replacement, message):
    with pytest.raises(InputError, match=f"recipe touch: .*{message}"):
        load_recipe(tmp_path, RECIPE_TEXT.replace(original, replacement))


def test_variant_overrides_only_its_own_keys(tmp_path):
    base, variant = load_recipe(tmp_path, RECIPE_TEXT + "[[touch.variants]]\npartner.heading = 90").prototypes
    assert variant == replace(base, partner=replace(base.partner, heading=90))


def test_everyday_captions_are_unique_and_name_no_side():
    recipes = load_recipes(RECIPE_DIRECTORY / "everyday.toml")
    captions = [caption for recipe in recipes.values() for caption in recipe.captions]
    assert len(set(captions)) == len(captions) > 100
    assert not {"left", "right"} & {word for caption in captions for word in caption.split()}


def test_chained_segments_continue_in_position_heading_and_time():
    track, event_frame = build_track(Segment(clip="glide"), Segment(clip="turned", frames=(10, 50), event=30))
    # The second segment starts one 10-frame cross-fade before frame 60.
    assert (len(track), event_frame) == (90, 70)
    np.testing.assert_allclose(np.diff(track.root_positions, axis=0) - [0, 0, 0.02], 0, atol=1e-4)


def test_generated_footsteps_keep_one_foot_planted_and_arrive():
    track, _ = build_track(Segment(clip="stand", frames=(0, 100)))
    translations = np.interp(np.arange(100), [10, 60], [0, 1])[:, None] * [0, 0, 1]
    _, ankle_positions, _ = follow_path(track, translations, np.zeros(100), 10)
    displacements = np.linalg.norm(np.diff(ankle_positions, axis=0), axis=-1)
    assert displacements.min(axis=1).max() < 1e-6
    np.testing.assert_allclose(ankle_positions[-1], track.joints[-1, ANKLE_JOINTS] + [0, 0, 1], atol=0.04)
    assert (np.ptp(ankle_positions[..., 1], axis=0) > 0.04).all()


@settings(max_examples=25, derandomize=True, deadline=None)
@given(st.floats(-3, 3), st.floats(-1, 1), st.floats(0.15, 0.5))
def test_limb_solver_reaches_any_target_within_range(azimuth, elevation, distance):
    track, _ = build_track(Segment(clip="stand", frames=(0, 1)))
    wrist, elbow, shoulder = (JOINT_INDEX[f"left_{name}"] for name in ("wrist", "elbow", "shoulder"))
    direction = [np.cos(elevation) * np.sin(azimuth), np.sin(elevation), np.cos(elevation) * np.cos(azimuth)]
    targets = track.joints[:, shoulder] + distance * np.array(direction)
    joints = solve_limb(track, wrist, targets, np.array([[0, -1.0, 0]])).joints[0]
    np.testing.assert_allclose(joints[wrist], targets[0], atol=1e-4)
    assert np.cross(direction, np.cross([0, -1, 0], direction)) @ (joints[elbow] - joints[shoulder]) > 0

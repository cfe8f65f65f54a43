from dataclasses import replace

import numpy as np
import pytest
import trimesh
from hypothesis import given, settings
from hypothesis import strategies as st
from scipy.spatial.transform import Rotation

from hhi_core import Motion
from hhi_core.motion import HAND_JOINTS, JOINT_INDEX, RigidObject, Shape, load_standard_rest_joints, merge_people
from hhi_core.motion.rotations import measure_angle
from hhi_core.refinement import pose_fingers
from hhi_core.refinement.refine import refine

FRAME_COUNT = 60
HALF_TURN = np.diag([-1.0, 1, -1])
RIGHT_WRIST = JOINT_INDEX["right_wrist"]


def make_person(**right_arm_rotvecs):
    """Return a person who faces +z with the left arm lowered and the right arm, by default, straight ahead."""
    poses = np.zeros((FRAME_COUNT, 52, 3))
    poses[:, JOINT_INDEX["left_shoulder"], 2] = -1.4
    for name, rotvecs in ({"shoulder": [0, np.pi / 2, 0]} | right_arm_rotvecs).items():
        poses[:, JOINT_INDEX[f"right_{name}"]] = rotvecs
    rest_joints = load_standard_rest_joints()
    return Motion.from_poses(poses, np.tile(rest_joints[0], (FRAME_COUNT, 1)), rest_joints, 30)


def make_touching_pair(person, separations):
    """Return `person` and a facing copy whose right knuckles are `separations` metres ahead of theirs in each frame."""
    knuckle = person.joints[0, 0, JOINT_INDEX["right_middle1"]]
    partner = person.moved(HALF_TURN, knuckle - HALF_TURN @ knuckle)
    shifts = np.broadcast_to(separations, FRAME_COUNT)[:, None, None] * [0, 0, 1]
    return merge_people([person, replace(partner, joints=partner.joints + shifts)])


def make_approach(start_frame, stop_frame):
    return np.interp(np.arange(FRAME_COUNT), [start_frame - 8, start_frame, stop_frame, stop_frame + 8], [1, 0, 0, 1])


def measure_curl(motion, person_index=0, side="right"):
    """Return the angle in degrees between the palm and the middle finger's second bone, in each frame."""
    indices = [JOINT_INDEX[f"{side}_{name}"] for name in ("wrist", "middle1", "middle2", "middle3")]
    wrist, knuckle, middle_joint, distal_joint = motion.joints[person_index][:, indices].swapaxes(0, 1)
    return measure_angle(knuckle - wrist, distal_joint - middle_joint)


def test_sustained_hand_contact_gives_a_smooth_clasp_and_changes_only_those_fingers():
    pair = make_touching_pair(make_person(), make_approach(25, 42))
    posed_pair = pose_fingers(pair)
    for person_index in range(2):
        curl = measure_curl(posed_pair, person_index)
        assert 60 < curl[33] < 110
        assert curl[0] == pytest.approx(measure_curl(pair)[0], abs=0.1)
        assert np.abs(np.diff(curl)).max() < 20
    other_joints = np.setdiff1d(np.arange(52), HAND_JOINTS[1])
    np.testing.assert_array_equal(posed_pair.joints[:, :, other_joints], pair.joints[:, :, other_joints])


def test_brief_hand_contact_above_the_shoulders_gives_flat_palms():
    pair = make_touching_pair(make_person(elbow=[0, 0, -np.pi / 2]), make_approach(25, 37))
    assert measure_curl(pose_fingers(pair))[31] < 6 < 15 < measure_curl(pair)[31]


@pytest.mark.parametrize(("wrist_rotvec", "min_curl", "max_curl"), [([0, 0, 0], 150, 180), ([0, 0, -1.4], 0, 6)])
def test_thrust_at_a_chest_gives_a_fist_or_with_a_raised_palm_a_flat_hand(wrist_rotvec, min_curl, max_curl):
    flexions = np.interp(np.arange(FRAME_COUNT), [26, 30], [2, 0])[:, None]
    actor = make_person(
        shoulder=[0, np.pi / 2, 0] - flexions * [0, 0.5, 0], elbow=flexions * [0, 1, 0], wrist=wrist_rotvec
    )
    partner = make_person(shoulder=[0, 0, 1.4]).moved(HALF_TURN, [-0.18, 0, 0.7])
    assert min_curl <= measure_curl(pose_fingers(merge_people([actor, partner])))[32] <= max_curl


@pytest.mark.parametrize(
    ("captions", "expected_shapes"),
    [
        (["two people throw punches"], ["fist", "fist"]),
        (["two people fight with swords"], ["grip", "grip"]),
        (["one person waves while the other boxes"], ["flat", "fist"]),
        (["two people carry boxes"], ["relaxed", "relaxed"]),
        (["two people fight", "two people talk"], ["relaxed", "relaxed"]),
    ],
)
def test_caption_selects_the_shape_of_raised_hands_only(captions, expected_shapes):
    curl_ranges = {"flat": (0, 6), "relaxed": (15, 40), "grip": (110, 140), "fist": (160, 180)}
    pair = replace(make_touching_pair(make_person(), 2), captions=captions)
    posed_pair = pose_fingers(pair)
    for person_index, shape_name in enumerate(expected_shapes):
        assert curl_ranges[shape_name][0] <= measure_curl(posed_pair, person_index)[0] <= curl_ranges[shape_name][1]
    np.testing.assert_array_equal(posed_pair.rotations[:, :, HAND_JOINTS[0]], pair.rotations[:, :, HAND_JOINTS[0]])


@settings(max_examples=8, derandomize=True, deadline=None)
@given(st.floats(0.03, 0.3))
def test_fingers_close_onto_a_sphere_without_entering_it(radius):
    person = make_person().crop(0, 4)
    center = person.joints[0, 0, RIGHT_WRIST] + [0, -0.02 - radius, 0.1]
    mesh = trimesh.creation.icosphere(2, radius)
    ball = RigidObject("ball", mesh, np.tile(center, (4, 1)), np.tile(np.eye(3), (4, 1, 1)))
    joints = pose_fingers(replace(person, objects=[ball])).joints[0, 0]
    assert np.linalg.norm(joints[HAND_JOINTS[1]] - center, axis=-1).min() > radius
    assert np.linalg.norm(joints[JOINT_INDEX["right_middle3"]] - center) < radius + 0.02


def test_moving_fingers_smpl_bodies_and_fixed_people_are_unchanged():
    animated_person = make_person(index1=np.linspace(0, 0.5, FRAME_COUNT)[:, None] * [0, 0, 1])
    smpl_person = replace(make_person(), shapes=[Shape("smpl", "neutral", np.zeros(10))])
    people = [animated_person, smpl_person, make_person(), make_person()]
    group = merge_people([person.moved(shift=[2 * index, 0, 0]) for index, person in enumerate(people)])
    posed_group = pose_fingers(replace(group, captions="boxing"), fixed=[2])
    np.testing.assert_array_equal(posed_group.rotations[:3], group.rotations[:3])
    assert measure_curl(posed_group, 3).min() > 160


@settings(max_examples=5, derandomize=True, deadline=None)
@given(st.floats(-3, 3), st.permutations([0, 1, 2]))
def test_posing_commutes_with_yaw_mirroring_and_the_order_of_people(yaw, order):
    bystander = make_person().moved(shift=[3, 0, 0])
    group = merge_people([make_touching_pair(make_person(), make_approach(25, 42)), bystander])

    def transform_scene(motion):
        return motion.select(*order).mirror().moved(Rotation.from_rotvec([0, yaw, 0]).as_matrix())

    expected_joints = transform_scene(pose_fingers(group)).joints
    np.testing.assert_allclose(pose_fingers(transform_scene(group)).joints, expected_joints, atol=1e-3)


def test_refine_poses_the_fingers():
    assert measure_curl(refine(replace(make_person().crop(0, 1), captions="a punch")))[0] > 160

"""Reading and validating constraints, and the geometry that needs no solver."""

import json

import numpy as np
import pytest
import torch
from scipy.spatial.transform import Rotation

from hhi_core import InputError
from hhi_core.constraints import (
    ConstraintSet,
    Guide,
    JointTarget,
    RootPath,
    SteeringStage,
    TargetSteering,
    load_constraints,
    motion_to_points,
    project_onto_guide,
    schedule_pairs,
    select_candidate,
    steer,
)
from hhi_core.constraints.footsteps import replant_feet
from hhi_core.motion import JOINT_INDEX, concatenate_motions


def make_path(frames, positions, person=0):
    return {"type": "root_path", "person": person, "frames": frames, "positions": positions}


def make_target(joint, position, frame=0):
    return {"type": "joint_target", "person": 0, "joint": joint, "frames": [frame], "positions": [position]}


def test_keyframe_file_is_relative_to_constraints_file_and_counts_at_30_fps(tmp_path, make_pair):
    source_motion = make_pair().resample(60)
    source_motion.save(tmp_path / "pose.npz")
    entry = {"type": "keyframe", "file": "pose.npz", "source_frames": [5, -1], "frames": [0, 9], "people": [1]}
    (tmp_path / "constraints.json").write_text(json.dumps([entry]))
    (keyframe,) = load_constraints(tmp_path / "constraints.json")
    np.testing.assert_array_equal(keyframe.motion.joints, source_motion.joints[1:, [10, 46]])


@pytest.mark.parametrize(
    ("entries", "message"),
    [
        ({"type": "loop"}, "must be a list"),
        ([{"type": "path"}], 'constraint 0 must be a dictionary whose "type"'),
        ([{"type": "loop"}] * 257, "limit of 256"),
        (
            [{"type": "loop"}, make_path([0], [[0, 0]]) | {"speed": 1}],
            r"constraint 1 \(root_path\): speed: unknown key",
        ),
        ([make_path([0, 5], [[0, 0]])], "1 entries for 2 frames"),
        ([make_path([5, 5], [[0, 0], [0, 0]])], "repeats a frame"),
        ([make_path([0], [[0, float("nan")]])], "finite"),
        ([make_path([60], [[0, 0]])], "frame 60 is past the end"),
        ([make_path([0], [[0, 0]], person=2)], "person must be from 0 to 1"),
        ([make_target("right_hand", [0, 1, 0])], "unknown joint 'right_hand'"),
        ([{"type": "keyframe", "frames": [0]}], "give either file"),
        ([{"type": "contact", "people": [0], "joints": ["head"], "frame_range": [0, 5]}], "two people and two joints"),
        ([{"type": "object_path", "frames": [0], "positions": [[0, 0]]}], "the clip has 0 objects"),
        ([make_target("head", [0, 5, 0])], r"constraint 0 \(joint_target\) is out of reach by 2\.\d\d m"),
        ([make_target("head", [0, -1, 0])], "1.00 m below the floor"),
        ([make_path([0, 30], [[0, 0], [20, 0]])], "too fast by 12.00 m"),
        (
            [make_path([9], [[0, 0]]), make_path([9], [[1, 0]])],
            r"0 \(root_path\) and constraint 1 .* conflict by 1.00 m",
        ),
        ([make_path([0], [[0, 0]]), make_target("left_wrist", [4, 1, 0])], "too far apart for one body"),
        ([make_path([0], [[0, 0]]), make_path([0], [[0, 0]], person=1)], "too close for two bodies"),
    ],
)
def test_invalid_or_infeasible_constraints_are_rejected(entries, message):
    with pytest.raises(InputError, match=message):
        ConstraintSet(entries, 2, 60)


@pytest.mark.parametrize(("joint_count", "left_shoulder_index"), [(22, 16), (30, 11), (77, 12)])
def test_kimodo_entries_are_converted(joint_count, left_shoulder_index):
    rotvecs = np.zeros((1, joint_count, 3))
    rotvecs[0, left_shoulder_index, 2] = np.pi / 2
    pose = {"frame_indices": [7], "local_joints_rot": rotvecs.tolist(), "root_positions": [[2, 1, 3]]}
    path_entry = {"type": "root2d", "frame_indices": [0], "smooth_root_2d": [[1, 2]], "global_root_heading": [[0, 1]]}
    path, keyframe, root, hand = load_constraints(
        [path_entry, pose | {"type": "fullbody"}, pose | {"type": "left-hand"}]
    )
    assert (path.positions, path.headings, root.positions) == ([[1, 2]], [90], [[2, 3]])
    shoulder, wrist = keyframe.motion.joints[0, 0, [JOINT_INDEX["left_shoulder"], JOINT_INDEX["left_wrist"]]]
    np.testing.assert_allclose(wrist - shoulder, [0, 0.52, 0], atol=0.01)
    assert (hand.joint, hand.frames) == ("left_wrist", [7])
    np.testing.assert_allclose(hand.positions, [wrist])


@pytest.mark.parametrize("seed", range(4))
def test_placement_recovers_rigid_motion(make_pair, seed):
    rng = np.random.default_rng(seed)
    motion, degrees, shift = make_pair(seed), rng.uniform(-180, 180), rng.uniform(-5, 5, 3) * [1, 0, 1]
    expected_joints = motion.joints @ Rotation.from_euler("y", degrees, degrees=True).as_matrix().T + shift
    np.testing.assert_allclose(motion.moved(degrees, shift).joints, expected_joints, atol=1e-5)
    constraints = [
        RootPath(0, [3], expected_joints[0, [3], 0, ::2]),
        JointTarget(1, "head", [9], expected_joints[1, [9], 15]),
    ]
    points = torch.cat([motion_to_points(make_pair(seed + 1)) * 1.2, motion_to_points(motion)])
    constraint_set = ConstraintSet(constraints, 2, motion.num_frames)
    np.testing.assert_allclose(constraint_set.place(points)[1], expected_joints, atol=2e-3)
    assert constraint_set.compute_errors(constraint_set.place(points))[0].max() > 0.1


@pytest.mark.parametrize("learning_rate", [None, 0.1])
def test_steering_finds_variables_of_a_linear_decoder(make_pair, learning_rate):
    points = motion_to_points(make_pair().crop(0, 1).at(np.arange(8)))
    target_position = points[0, 0, 0, 15] + torch.tensor([0.3, 0, -0.2])
    constraint_set = ConstraintSet([JointTarget(0, "head", [4], [target_position])], 2, 8)
    stage = SteeringStage(40, learning_rate, should_place=False)
    shifts = steer(torch.zeros(1, 3), lambda shift: points + shift, constraint_set, stage)
    np.testing.assert_allclose(shifts, [[0.3, 0, -0.2]], atol=0.02)
    assert select_candidate(torch.cat([points, points + shifts]), constraint_set, should_place=False) == 1


@pytest.mark.parametrize("distance", [0.1, 0.5, 1.2])
def test_dragged_feet_step_in_turn_and_keep_pinned_frames(distance):
    standing_feet = np.array([[0.1, 0.08, 0], [0.1, 0.03, 0.15], [-0.1, 0.08, 0], [-0.1, 0.03, 0.15]])
    dragged_feet = standing_feet + np.linspace(0, distance, 120)[:, None, None] * [0, 0, 1]
    pinned_mask = np.tile(np.isin(np.arange(120), [0, 119]), (2, 1))
    feet = replant_feet(dragged_feet, np.ones((120, 4)), pinned_mask, 30)
    np.testing.assert_allclose(feet[[0, -1]], dragged_feet[[0, -1]], atol=1e-9)
    grounded_mask = feet[:, 1::2, 1] < 0.031
    slides = np.abs(np.diff(feet[:, 1::2, 2], axis=0)) * (grounded_mask[1:] & grounded_mask[:-1])
    assert slides.sum(axis=0).max() <= 0.05
    assert grounded_mask.any(axis=1).all()


@pytest.mark.parametrize(("speed", "target"), [(1.2, (4, -2)), (1.2, (0.5, 0.5)), (0, (-1, 1))])
def test_stream_reaches_its_target_without_a_jump(make_pair, speed, target):
    pose = make_pair().crop(0, 1).at(np.arange(12))
    steering = TargetSteering()
    blocks = [
        steering.steer_block(pose.moved(shift=(start + np.arange(12))[:, None, None] * [0, 0, speed / 30]), target)
        for start in range(0, 360, 12)
    ]
    midpoints = concatenate_motions(blocks).joints[:, :, 0, ::2].mean(axis=0)
    np.testing.assert_allclose(midpoints[-30:], np.tile(target, (30, 1)), atol=0.1)
    assert np.abs(np.diff(midpoints, 2, axis=0)).max() * 30**2 < 5


def test_projection_onto_guide_matches_iterative_steering(make_pair):
    points = motion_to_points(make_pair())[..., :22, :]
    onset = (torch.arange(24) - 3).relu()[:, None, None] ** 3 / 20**3
    guide = Guide.from_positions(points[0] + onset * torch.tensor([[0.2, 0, 0.1], [0, 0, -0.3]])[:, None, None], 30)

    def decode(shifts):
        return points + onset * shifts[:, :, None, None]

    projected_shifts = project_onto_guide(torch.zeros(1, 2, 3), decode, guide, 0)
    np.testing.assert_allclose(projected_shifts, [[[0.2, 0, 0.1], [0, 0, -0.3]]], atol=0.01)
    np.testing.assert_allclose(
        steer(torch.zeros(1, 2, 3), decode, guide, SteeringStage(10)), projected_shifts, atol=1e-3
    )


def test_pairs_with_a_common_person_get_different_rounds():
    pairs = schedule_pairs([(0, 1, "a"), (1, 2, "b"), (3, 4, "c"), (2, 0, "d")])
    assert [pair.round_index for pair in pairs] == [0, 1, 0, 2]


@pytest.mark.parametrize(
    ("pairs", "message"),
    [
        ([(0, 1, "a")], "3 to 8 people, not 2"),
        ([(0, index, "a") for index in range(1, 9)], "not 9"),
        ([(0, 1, "a"), (1, 3, "b")], "without gaps"),
        ([(0, 1, "a"), (2, 2, "b")], "two different people"),
        ([(0, 1), (1, 2)], "two people and a prompt"),
    ],
)
def test_invalid_groups_are_rejected(pairs, message):
    with pytest.raises(InputError, match=message):
        schedule_pairs(pairs)

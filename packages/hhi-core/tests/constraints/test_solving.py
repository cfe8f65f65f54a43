"""The solver stage and groups, on people who stand still. Errors are measured from the joints, not the reports."""

import json
from dataclasses import replace

import numpy as np
import pytest
import trimesh

from hhi_core import InputError, Motion, load, metrics
from hhi_core.cli import main
from hhi_core.constraints import (
    Contact,
    JointTarget,
    Keyframe,
    Loop,
    ObjectPath,
    RootPath,
    apply_constraints,
    compose_group,
    schedule_pairs,
)
from hhi_core.motion import JOINT_INDEX, STANDARD_SKELETON, RigidObject, load_standard_rest_joints, merge_people

RIGHT_WRIST, LEFT_SHOULDER = JOINT_INDEX["right_wrist"], JOINT_INDEX["left_shoulder"]


def make_person(frame_count, elbow_angles=0.8):
    rest_joints = load_standard_rest_joints()
    poses = np.zeros((frame_count, 52, 3))
    for side, sign in (("left", -1), ("right", 1)):
        poses[:, JOINT_INDEX[f"{side}_shoulder"], 2] = 1.3 * sign
        poses[:, JOINT_INDEX[f"{side}_elbow"], 1] = elbow_angles * sign
        for part_name, angle in (("hip", -0.2), ("knee", 0.4), ("ankle", -0.2)):
            poses[:, JOINT_INDEX[f"{side}_{part_name}"], 0] = angle
    return Motion.from_poses(poses, np.tile(rest_joints[0] - [0, 0.017, 0], (frame_count, 1)), rest_joints, 30)


def make_facing_pair(frame_count):
    return merge_people([make_person(frame_count), make_person(frame_count).moved(180, [0, 0, 1])])


def compute_bone_lengths(motion):
    return np.linalg.norm(STANDARD_SKELETON.compute_offsets(motion.joints), axis=-1)


def test_path_is_met_with_steps_and_the_partner_goes_along():
    motion = make_facing_pair(60)
    result = apply_constraints(motion, [RootPath(0, [0, 59], [[2, 1], [2.7, 1]], [90, 120])])
    np.testing.assert_allclose(result.joints[0, [0, 59], 0, ::2], [[2, 1], [2.7, 1]], atol=0.005)
    expected_offset = [np.sin(np.radians(120)), 0, np.cos(np.radians(120))]
    np.testing.assert_allclose(result.joints[1, 59, 0] - result.joints[0, 59, 0], expected_offset, atol=0.15)
    np.testing.assert_allclose(compute_bone_lengths(result), compute_bone_lengths(motion), atol=1e-4)
    # Dragging the feet would skate at 0.35 m/s.
    assert metrics.foot_skating(result) < 0.05
    (report,) = result.constraint_reports
    assert report.stage_errors["placement"] == pytest.approx(0.35, abs=0.02)
    assert report.heading_error < 1
    assert not result.crop(1).constraint_reports


def test_edit_command_meets_contact_with_fixed_person_and_stores_reports(tmp_path, run_command, run_failing_command):
    motion = make_facing_pair(24)
    motion.save(tmp_path / "clip.npz")
    entry = {
        "type": "contact",
        "people": [0, 1],
        "joints": ["right_wrist", "left_shoulder"],
        "frame_range": [12, 18],
        "distance": 0.15,
    }
    (tmp_path / "constraints.json").write_text(json.dumps([entry]))
    arguments = "edit", tmp_path / "clip.npz", "--constraints", tmp_path / "constraints.json"
    exit_code, stdout, _ = run_command(main, *arguments, "--fixed", 1, "-o", tmp_path / "edited.npz", "--json")
    assert exit_code == 0
    result = load(tmp_path / "edited.npz")
    distances = np.linalg.norm(result.joints[0, 12:18, RIGHT_WRIST] - result.joints[1, 12:18, LEFT_SHOULDER], axis=-1)
    assert distances.max() < 0.16
    np.testing.assert_array_equal(result.joints[1], motion.joints[1])
    (report,) = result.constraint_reports
    assert report.constraint == entry
    assert report.error == json.loads(stdout)["constraints"][0]["error_m"]
    assert report.error == pytest.approx(max(distances.max() - 0.15, 0), abs=1e-5)
    assert "clip.npz" in run_failing_command(main, *arguments, "-o", tmp_path / "clip.npz")


def test_joint_target_counts_frames_at_30_fps_and_leaves_the_feet_in_place():
    motion = make_person(16).resample(60)
    result = apply_constraints(motion, [JointTarget(0, "right_index3", [10], [[-0.3, 1.4, 0.45]])])
    np.testing.assert_allclose(result.joints[0, 20, JOINT_INDEX["right_index3"]], [-0.3, 1.4, 0.45], atol=0.005)
    np.testing.assert_allclose(result.joints[0, :, 10:12], motion.joints[0, :, 10:12], atol=0.01)


def test_loop_starts_at_keyframe_and_has_no_seam():
    motion = make_person(40, np.linspace(0.2, 1.8, 40))
    pose = make_person(1, 1.2).moved(45, [1, 0, 2])
    result = apply_constraints(motion, [Keyframe(frames=[0], motion=pose), Loop()])
    np.testing.assert_allclose(result.joints[:, 0], pose.joints[:, 0], atol=1e-4)
    displacements = np.linalg.norm(result.joints - np.roll(result.joints, 1, axis=1), axis=-1).max(axis=(0, 2))
    assert displacements[0] < 1.3 * max(displacements[1], displacements[-1]) < 0.05


def test_held_object_follows_its_path_with_the_hand():
    motion = make_person(20)
    positions = motion.joints[0, :, RIGHT_WRIST] + [0, 0, 0.15] + np.linspace(0, 0.05, 20)[:, None] * [0, 1, 0]
    box = RigidObject("box", trimesh.creation.box([0.1] * 3), positions, np.tile(np.eye(3), (20, 1, 1)))
    target_positions = positions[[0, 19]] + [[1, 0, 0], [1, 0.2, 0]]
    constraints = [ObjectPath([0, 19], target_positions), Contact([0], ["right_wrist"], (0, 20), 0.08, object=0)]
    result = apply_constraints(replace(motion, objects=[box]), constraints)
    np.testing.assert_allclose(result.objects[0].positions[[0, 19]], target_positions, atol=1e-4)
    local_wrists = result.objects[0].to_local(result.joints[0][:, [RIGHT_WRIST]])
    assert np.linalg.norm((np.abs(local_wrists) - 0.05).clip(min=0), axis=-1).max() < 0.09


@pytest.mark.parametrize(
    ("constraint", "message"),
    [
        (
            RootPath(0, [0, 9], [[0, 0], [1, 0]]),
            r"constraint 0 \(root_path\) is too fast for this motion by 1\.\d+ m/s",
        ),
        (
            JointTarget(0, "head", [5], [[0, 1.9, 0]]),
            r"constraint 0 \(joint_target\) is (missed|out of reach) by 0\.[123]\d m",
        ),
    ],
)
def test_constraints_that_the_solver_cannot_meet_are_rejected(constraint, message):
    with pytest.raises(InputError, match=message):
        apply_constraints(make_person(10), [constraint])


@pytest.fixture(scope="module")
def group():
    pairs = schedule_pairs([(0, 1, "first"), (1, 2, "second")])
    return compose_group(pairs, [make_facing_pair(48)] * 2, 48)


def test_shared_person_faces_each_partner_in_turn_without_overlap(group):
    for frame, partner_index in ((0, 0), (47, 2)):
        facing_direction = group.world_rotations[1, frame, 0, :, 2]
        partner_offset = group.joints[partner_index, frame, 0] - group.joints[1, frame, 0]
        np.testing.assert_allclose(partner_offset, facing_direction, atol=0.1)
    assert not metrics.penetration_volumes(group.at(np.arange(0, 48, 16))).any()


def test_penetration_is_summed_over_all_pairs():
    person = make_person(1)
    pair = merge_people([person, person.moved(shift=[0, 0, 0.1])])
    pair_volume = metrics.penetration_volumes(pair)
    assert pair_volume > 1
    two_pairs = merge_people([pair, pair.moved(shift=[4, 0, 0])]).select(0, 2, 1, 3)
    assert metrics.penetration_volumes(two_pairs) == pytest.approx(2 * pair_volume, rel=0.01)


@pytest.mark.parametrize("suffix", [".npz", ".glb", ".bvh", ".npy"])
def test_five_people_survive_export(group, tmp_path, suffix):
    motion = merge_people([group, group.select(0, 1).moved(shift=[4, 0, 0])]).crop(0, 3)
    motion.save(tmp_path / f"group{suffix}")
    loaded_motion = load(*sorted(tmp_path.iterdir()), fps=30).retarget()
    np.testing.assert_allclose(loaded_motion.joints[:, :, RIGHT_WRIST], motion.joints[:, :, RIGHT_WRIST], atol=0.02)

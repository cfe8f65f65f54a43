"""Replace the object of a captured take with another mesh, or add a seat, and solve the person's pose to match."""

from collections.abc import Sequence
from dataclasses import replace

import numpy as np
import torch
from jaxtyping import Float
from scipy.ndimage import gaussian_filter1d, maximum_filter1d
from scipy.spatial import KDTree
from scipy.spatial.transform import Rotation
from trimesh import Trimesh

from hhi_core.body import KinematicState, SolverStepConfig
from hhi_core.geometry import surface_of
from hhi_core.motion import (
    BODY_JOINT_COUNT,
    FOOT_JOINTS,
    HAND_JOINTS,
    JOINT_INDEX,
    WRIST_JOINTS,
    Y_AXIS,
    Motion,
    RigidObject,
)
from hhi_core.refinement import JointTrackingTerm
from interact_hoi.correction.object_motion import compute_min_heights
from interact_hoi.generator.shared_carry import HAND_ANCHOR_JOINTS
from interact_hoi.objects import compute_upright_rotation, get_centered_sample_points

STEP_CONFIG = SolverStepConfig(tuple(range(BODY_JOINT_COUNT)), regularization_weight=1.0, smoothing_seconds=0.15)
STEP_COUNT = 4
TARGET_WEIGHT = 300.0
CONTACT_DISTANCE = 0.07
"""The maximum distance from the centre of a hand in contact to the object."""
AIRBORNE_HEIGHTS = 0.1, 0.7
"""The heights above its support at which the hands follow the new object, and at which it follows the hands."""
GRIP_METRIC = np.array([1, 3, 1])
"""The axis scales with which a grip is projected onto the new mesh. Preserving its height preserves the posture."""
LIPS_OFFSET = np.array([0, 0.027, 0.14])
"""The position of the open body's lips in its head joint's frame."""
SEATED_PELVIS_HEIGHT = 0.115
SEAT_FRONT_Z = -0.17
"""The position of the seat's front edge, which is behind the calves of a person who stands at the origin."""

Trajectory = Float[np.ndarray, "frames 3"]


def _smooth_trajectory(trajectory: np.ndarray, fps: float, seconds: float = 0.15) -> np.ndarray:
    return gaussian_filter1d(trajectory, seconds * fps, axis=0, mode="nearest")


def _displace_joints(motion: Motion, offsets: Sequence[tuple[Sequence[int], Trajectory, np.ndarray | float]]) -> Motion:
    """Solve `motion` with its feet fixed. Each of `offsets` is (joint indices, their displacement, its weight)."""
    joints = motion.joints[0]
    state = KinematicState.from_person(motion, 0, torch.device("cpu"))
    terms = [JointTrackingTerm(state, FOOT_JOINTS, joints[:, FOOT_JOINTS], TARGET_WEIGHT)]
    terms += [
        JointTrackingTerm(state, indices, joints[:, indices] + offset[:, None], weights)
        for indices, offset, weights in offsets
    ]
    for _ in range(STEP_COUNT):
        state.step([term.build_penalties() for term in terms], STEP_CONFIG)
    return state.to_motion(motion)


def _compute_box_axes(rigid_object: RigidObject) -> Float[np.ndarray, "3 3"]:
    """Return the rotation from mesh axes to the bounding box axes that are nearest to the initial world axes."""
    upright_rotmat = compute_upright_rotation(
        get_centered_sample_points(rigid_object.mesh), rigid_object.rotations[0, 1]
    )
    candidate_rotmats = Rotation.from_rotvec(np.arange(4)[:, None] * np.pi / 2 * Y_AXIS).as_matrix() @ upright_rotmat
    return candidate_rotmats[(candidate_rotmats * rigid_object.rotations[0]).sum(axis=(1, 2)).argmax()]


def _compute_lip_offsets(motion: Motion, vessel: RigidObject) -> Trajectory:
    """Return the translation that puts the rim of `vessel`, whose Y axis is up, at the lips while it is tilted."""
    head_index = JOINT_INDEX["head"]
    lips = motion.joints[0, :, head_index] + motion.world_rotations[0, :, head_index] @ LIPS_OFFSET
    vertices = np.asarray(vessel.mesh.vertices)
    rim = vessel.to_world(vertices[vertices[:, 1] > vertices[:, 1].max() - 1e-4])
    lowest_rim_points = rim[np.arange(len(rim)), rim[..., 1].argmin(axis=1)]
    weights = np.interp(np.degrees(np.arccos(vessel.rotations[:, 1, 1].clip(-1, 1))), (15, 40), (0, 1))
    return _smooth_trajectory(weights[:, None] * (lips - lowest_rim_points), motion.fps)


def substitute_object(take: Motion, mesh: Trimesh, *, is_drinking: bool = False) -> Motion:
    """Return the canonical `take` with `mesh` as its object, initially aligned with the world axes.

    Each hand touches the corresponding point of the new bounding box. With `is_drinking`, the rim touches the lips.
    """
    captured_object = take.objects[0]
    joints = take.joints[0]
    box_axes = _compute_box_axes(captured_object)
    box_vertices = np.asarray(captured_object.mesh.vertices) @ box_axes.T
    box_extents = np.ptp(box_vertices, axis=0)
    box_center = box_vertices.min(axis=0) + box_extents / 2
    hand_centers = np.stack(
        [joints[:, [wrist, *fingers]].mean(axis=1) for wrist, fingers in zip(WRIST_JOINTS, HAND_JOINTS, strict=True)],
        axis=1,
    )
    distances, vertex_indices = KDTree(captured_object.mesh.vertices).query(captured_object.to_local(hand_centers))
    contact_mask = distances < CONTACT_DISTANCE
    dilated_mask = maximum_filter1d(contact_mask.astype(float), 2 * round(0.3 * take.fps) + 1, axis=0)
    contact_weights = _smooth_trajectory(dilated_mask, take.fps)[..., None]
    captured_grips = captured_object.to_world(captured_object.mesh.vertices[vertex_indices])
    scaled_grips = (box_vertices[vertex_indices] - box_center) / box_extents * mesh.extents + mesh.bounds.mean(axis=0)
    captured_heights = compute_min_heights(captured_object)
    if captured_heights[0] < AIRBORNE_HEIGHTS[0]:
        # Furniture is gripped no farther from its top than in the capture, so that its top stays clear of the head.
        top_distances = box_vertices[:, 1].max() - box_vertices[vertex_indices, 1]
        scaled_grips[..., 1] = np.maximum(scaled_grips[..., 1], mesh.bounds[1, 1] - top_distances)
    local_grips = surface_of(mesh.copy().apply_scale(GRIP_METRIC)).query(scaled_grips * GRIP_METRIC)[1] / GRIP_METRIC

    # The centre moves away from the person by half of the added depth, so that the near face keeps its distance.
    rotations = captured_object.rotations @ captured_object.rotations[0].T
    centers = captured_object.to_world((box_center @ box_axes)[None])[:, 0]
    directions = (centers - joints[:, 0]) * [1, 0, 1]
    directions /= np.linalg.norm(directions, axis=1, keepdims=True).clip(min=0.4)
    contact_frames = contact_mask.any(axis=1).nonzero()[0]
    clamped_frames = np.arange(take.num_frames).clip(contact_frames[0], contact_frames[-1])
    centers += directions[clamped_frames] * (mesh.extents[2] - box_extents[2]) / 2
    new_object = RigidObject("object", mesh, centers - rotations @ mesh.bounds.mean(axis=0), rotations)

    def translate_object(translations: Trajectory) -> RigidObject:
        return replace(new_object, positions=new_object.positions + translations)

    new_object = translate_object((captured_heights - compute_min_heights(new_object))[:, None] * Y_AXIS)
    grip_offsets = contact_weights * (new_object.to_world(local_grips) - captured_grips)
    mean_grip_rises = grip_offsets[..., 1].sum(axis=1) / contact_weights.sum(axis=(1, 2)).clip(min=1)
    clearances = (captured_heights - captured_heights[[0, -1]].min()).clip(min=0)
    drops = np.minimum(
        _smooth_trajectory(mean_grip_rises, take.fps) * np.interp(clearances, AIRBORNE_HEIGHTS, (0, 1)),
        0.6 * clearances,
    )
    new_object = translate_object(-drops[:, None] * Y_AXIS)
    if is_drinking:
        new_object = translate_object(_compute_lip_offsets(take, new_object))

    hand_offsets = _smooth_trajectory(
        contact_weights * (new_object.to_world(local_grips) - captured_grips), take.fps, 0.1
    )
    offsets = [
        (anchor_joints, hand_offsets[:, hand_index], TARGET_WEIGHT * contact_weights[:, hand_index] ** 2)
        for hand_index, anchor_joints in enumerate(HAND_ANCHOR_JOINTS)
    ]
    if is_drinking:
        offsets.append(([JOINT_INDEX["neck"], JOINT_INDEX["head"]], np.zeros_like(centers), np.array(TARGET_WEIGHT)))
    return replace(_displace_joints(take, offsets), objects=[new_object])


def add_seat(take: Motion, mesh: Trimesh) -> Motion:
    """Return the canonical `take`, in which a person sits down backwards, with the seat `mesh` under them."""
    pelvis = take.joints[0, :, 0]
    # The seat is the highest surface on the mesh's vertical axis.
    axis_points = np.linspace([0, 0, 0], [0, mesh.extents[1], 0], 400)
    seat_height = axis_points[surface_of(mesh).query(axis_points)[0] <= 0.002, 1].max()
    depth = mesh.extents[2]
    seated_pelvis = np.array([pelvis[-1, 0], seat_height + SEATED_PELVIS_HEIGHT, SEAT_FRONT_Z - min(depth / 2, 0.3)])
    progress = np.interp(-pelvis[:, 1], -pelvis[[0, -1], 1], (0, 1))
    pelvis_offsets = _smooth_trajectory(progress, take.fps)[:, None] * (seated_pelvis - pelvis[-1])
    torso_joints = [JOINT_INDEX[name] for name in ("pelvis", "left_hip", "right_hip", "neck")]
    # The hands rest on the thighs, which move about a third as far as the pelvis.
    seated_take = _displace_joints(
        take, [(torso_joints, pelvis_offsets, TARGET_WEIGHT), (WRIST_JOINTS, pelvis_offsets / 3, 10.0)]
    )
    positions = np.tile([pelvis[-1, 0], 0, SEAT_FRONT_Z - mesh.bounds[1, 2]], (take.num_frames, 1))
    return replace(
        seated_take, objects=[RigidObject("seat", mesh, positions, np.tile(np.eye(3), (take.num_frames, 1, 1)))]
    )

"""Pose static fingers from their context: a clasp, a fist, a flat palm, or a grip that closes onto an object."""

from collections.abc import Collection
from dataclasses import replace

import numpy as np
from jaxtyping import Float
from scipy.ndimage import gaussian_filter1d
from scipy.spatial.transform import Rotation

from hhi_core.geometry.surface import surface_of
from hhi_core.motion.clip import Motion
from hhi_core.motion.hands import HAND_JOINTS, WRIST_JOINTS, detect_static_fingers
from hhi_core.motion.objects import RigidObject
from hhi_core.motion.rotations import rotmat_to_scipy_rotation
from hhi_core.refinement.hand_context import Arm, Weights, infer_hand_shapes
from hhi_core.refinement.hand_shapes import FingerRotvecs, compute_finger_bones, compute_shape_rotvecs

_SMOOTHING_SECONDS = 0.06
# A hand grips an object fully when its palm is within the first distance, in metres, and not at all beyond the second.
_GRIP_DISTANCE_RANGE = (0.05, 0.09)
_FINGER_RADIUS = 0.007
# The fractions of the way from a flat hand to a closed grip at which each finger is tested for contact.
_CLOSURE_LEVELS = np.linspace(0, 1, 9)
_GRIP_SAMPLES_PER_SECOND = 10


def _compute_bone_ends(
    rotvecs: FingerRotvecs, rest_joints: Float[np.ndarray, "52 3"], side_index: int
) -> Float[np.ndarray, "*batch 5 3 3"]:
    """Return the end of each finger bone for `rotvecs`, relative to the wrist and in its frame."""
    rotations = Rotation.from_rotvec(rotvecs).as_matrix()
    for bone_index in (1, 2):
        rotations[..., bone_index, :, :] = rotations[..., bone_index - 1, :, :] @ rotations[..., bone_index, :, :]
    knuckles = rest_joints[HAND_JOINTS[side_index][::3]] - rest_joints[WRIST_JOINTS[side_index]]
    return knuckles[:, None] + np.matvec(rotations, compute_finger_bones(rest_joints, side_index)).cumsum(axis=-2)


def _compute_grip(
    motion: Motion, person_index: int, side_index: int, rigid_object: RigidObject
) -> tuple[FingerRotvecs, Weights] | None:
    """Return a pose per frame in which each finger closes until it touches `rigid_object`, and the pose's weights.

    The result is None if the hand is never near the object.
    """
    frame_indices = np.arange(motion.num_frames)
    sampled_frames = frame_indices[:: max(round(motion.fps / _GRIP_SAMPLES_PER_SECOND), 1)]
    surface = surface_of(rigid_object.mesh)
    arm = Arm.from_motion(motion, person_index, side_index)
    palm_distances = surface.query(rigid_object.to_local(arm.palm[:, None])[sampled_frames, 0])[0]
    sampled_weights = np.interp(palm_distances, _GRIP_DISTANCE_RANGE, (1, 0))
    if not len(grip_frames := sampled_frames[sampled_weights > 0]):
        return None

    rest_joints = motion.rest_joints[person_index]
    open_rotvecs = compute_shape_rotvecs("flat", rest_joints, side_index)
    closing_rotvecs = compute_shape_rotvecs("grip", rest_joints, side_index) - open_rotvecs
    bone_ends = _compute_bone_ends(
        open_rotvecs + np.multiply.outer(_CLOSURE_LEVELS, closing_rotvecs), rest_joints, side_index
    )
    wrist_rotations = motion.world_rotations[person_index, grip_frames, WRIST_JOINTS[side_index]]
    points = arm.wrist[grip_frames, None] + bone_ends.reshape(-1, 3) @ wrist_rotations.mT
    distances = surface.query(rigid_object.select_frames(grip_frames).to_local(points))[0]
    clearances = distances.reshape(len(grip_frames), *bone_ends.shape[:-1]).min(axis=-1) - _FINGER_RADIUS
    # A finger stops at the last level before its first collision, refined by linear interpolation of the clearance.
    reachable_mask = np.minimum.accumulate(clearances, axis=1)[:, :-1] > 0
    clearance_drops = np.maximum(clearances[:, :-1] - clearances[:, 1:], 1e-6)
    step_fractions = np.where(clearances[:, 1:] > 0, 1, clearances[:, :-1] / clearance_drops)
    # A finger that is inside the object even when flat takes the level at which it is least so.
    closures = np.where(
        reachable_mask[:, 0], (reachable_mask * step_fractions).mean(axis=1), _CLOSURE_LEVELS[clearances.argmax(axis=1)]
    )
    closures = np.stack([np.interp(frame_indices, grip_frames, closure) for closure in closures.T], axis=1)
    weights = np.interp(frame_indices, sampled_frames, sampled_weights)
    return open_rotvecs + closures[..., None, None] * closing_rotvecs, weights


def _compute_finger_rotations(
    motion: Motion, person_index: int, side_index: int
) -> Float[np.ndarray, "frames 15 3 3"] | None:
    """Return the local rotations of one hand's fingers, or None if no context applies to it in any frame."""
    poses = [
        (compute_shape_rotvecs(shape_name, motion.rest_joints[person_index], side_index), weights)
        for shape_name, weights in infer_hand_shapes(motion, person_index, side_index)
        if weights.any()
    ]
    poses += filter(None, (_compute_grip(motion, person_index, side_index, item) for item in motion.objects))
    if not poses:
        return None
    input_rotations = motion.rotations[person_index][:, HAND_JOINTS[side_index]]
    rotvecs = rotmat_to_scipy_rotation(input_rotations).as_rotvec().reshape(-1, 5, 3, 3)
    for pose_rotvecs, weights in poses:
        rotvecs += weights[:, None, None, None] * (pose_rotvecs - rotvecs)
    rotvecs = gaussian_filter1d(rotvecs, _SMOOTHING_SECONDS * motion.fps, axis=0, mode="nearest")
    return Rotation.from_rotvec(rotvecs.reshape(-1, 15, 3)).as_matrix()


def pose_fingers(motion: Motion, *, fixed: Collection[int] = ()) -> Motion:
    """Return `motion`, on the standard skeleton, with its static fingers posed for contacts, strikes and captions.

    Only finger joints change, and they keep their input pose wherever no context applies. Hands whose fingers already
    move, SMPL bodies (which have no fingers) and the people whose indices are in `fixed` are unchanged.
    """
    motion = motion.retarget()
    rotations = motion.rotations.copy()
    joints = motion.joints.copy()
    for person_index, shape in enumerate(motion.shapes):
        if person_index in fixed or (shape and shape.family == "smpl"):
            continue
        for side_index, is_static in enumerate(detect_static_fingers(motion, person_index)):
            if (
                is_static
                and (finger_rotations := _compute_finger_rotations(motion, person_index, side_index)) is not None
            ):
                finger_joints = HAND_JOINTS[side_index]
                rotations[person_index][:, finger_joints] = finger_rotations
                skeleton = motion.skeleton
                offsets = skeleton.compute_local_offsets(
                    motion.joints[person_index], motion.world_rotations[person_index]
                )
                positions = skeleton.compute_positions(offsets, skeleton.to_world(rotations[person_index]))
                joints[person_index][:, finger_joints] = positions[:, finger_joints]
    return replace(motion, joints=joints, rotations=rotations)

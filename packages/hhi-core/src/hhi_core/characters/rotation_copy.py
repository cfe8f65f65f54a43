"""The initial guess of retargeting: copy joint rotations, scale the root motion, and move carried objects along."""

from collections.abc import Sequence
from dataclasses import replace

import numpy as np
from jaxtyping import Float
from scipy.ndimage import gaussian_filter1d

from hhi_core.body import Body
from hhi_core.characters.character import Character
from hhi_core.characters.t_pose import HIP_JOINTS
from hhi_core.motion import JOINT_INDEX, SIDES, STANDARD_SKELETON, Motion, RigidObject

_PALM_JOINTS = [JOINT_INDEX[f"{side}_middle1"] for side in SIDES]
# In metres and seconds. An object follows the hands fully once it is this high above its support.
_FULL_LIFT_HEIGHT = 0.3
_FLOOR_CLEARANCE = 0.04
_HOLDING_DISTANCE = 0.15
_MAX_RESTING_SPEED = 0.05
_DISPLACEMENT_SMOOTHING_SECONDS = 0.15


def compute_hip_height_ratios(bodies: Sequence[Body], characters: Sequence[Character]) -> Float[np.ndarray, " people"]:
    """Return the rest hip height of each of `characters`, divided by that of the person's entry in `bodies`."""
    return np.array(
        [
            character.body.rest_joints[HIP_JOINTS, 1].mean()
            / (body.rest_joints[HIP_JOINTS, 1].mean() - body.vertices[:, 1].min())
            for body, character in zip(bodies, characters, strict=True)
        ]
    )


def copy_rotations(
    motion: Motion, characters: Sequence[Character], height_ratios: Sequence[float], horizontal_scale: float
) -> Motion:
    """Return `motion` with the bones of `characters`, and hip positions that are scaled about the origin.

    The rotation of a joint that a character lacks is folded into that joint's children.
    """
    world_rotations = motion.world_rotations.copy()
    joints = []
    for rotations, source_joints, character, height_ratio in zip(
        world_rotations, motion.joints, characters, height_ratios, strict=True
    ):
        for joint, parent in enumerate(STANDARD_SKELETON.parents):
            if joint not in character.standard_nodes:
                rotations[:, joint] = rotations[:, parent]
        offsets = STANDARD_SKELETON.compute_offsets(character.body.rest_joints)
        positions = STANDARD_SKELETON.compute_positions(offsets, rotations)
        hip_centers = source_joints[:, HIP_JOINTS].mean(axis=1) * [horizontal_scale, height_ratio, horizontal_scale]
        joints.append(positions + (hip_centers - positions[:, HIP_JOINTS].mean(axis=1))[:, None])
    return replace(
        motion,
        joints=np.stack(joints),
        rotations=STANDARD_SKELETON.to_local(world_rotations),
        rest_joints=np.stack([character.body.rest_joints for character in characters]),
        shapes=(),
    )


def _compute_lift_heights(rigid_object: RigidObject, is_held: np.ndarray, motion: Motion) -> np.ndarray:
    """Return the height of `rigid_object` above the surface that it rests on before or after each frame."""
    vertices = np.asarray(rigid_object.mesh.vertices, np.float32)
    vertices = vertices[:: 1 + len(vertices) // 500]
    heights = (rigid_object.rotations[:, 1] @ vertices.T).min(axis=1) + rigid_object.positions[:, 1]
    corners = rigid_object.to_world(rigid_object.mesh.bounds)
    speeds = np.linalg.norm(np.gradient(corners, axis=0), axis=-1).max(axis=1) * motion.fps
    # With other objects in the scene, a static object may rest on one of them even while a hand touches it.
    is_resting = (speeds < _MAX_RESTING_SPEED) & (
        ~is_held | (len(motion.objects) > 1) | (speeds.max() < _MAX_RESTING_SPEED)
    )
    resting_frames = np.flatnonzero(is_resting | (heights < _FLOOR_CLEARANCE))
    if not len(resting_frames):
        return heights
    return heights - np.interp(np.arange(len(heights)), resting_frames, heights[resting_frames])


def move_carried_objects(source: Motion, target: Motion) -> Motion:
    """Return `target` with each lifted object displaced as the nearest hands are displaced from those of `source`."""
    if source.num_frames < 2:
        return target
    source_palms, target_palms = (np.concatenate(clip.joints[:, :, _PALM_JOINTS], axis=1) for clip in (source, target))
    objects = []
    for rigid_object in source.objects:
        local_palms = rigid_object.to_local(source_palms)
        distances = np.linalg.norm(local_palms - local_palms.clip(*rigid_object.mesh.bounds), axis=-1)
        hand_weights = (distances + _HOLDING_DISTANCE / 3) ** -4
        hand_weights /= hand_weights.sum(axis=1, keepdims=True)
        displacements = np.vecmat(hand_weights, target_palms - source_palms)
        displacements = gaussian_filter1d(displacements, _DISPLACEMENT_SMOOTHING_SECONDS * source.fps, axis=0)
        lift_heights = _compute_lift_heights(rigid_object, distances.min(axis=1) < _HOLDING_DISTANCE, source).clip(0)
        # The ramp is at least twice as long as the displacement, so that a lowered object still clears its support.
        ramp_heights = np.maximum(_FULL_LIFT_HEIGHT, -2 * displacements[:, 1])
        displacements *= (lift_heights / ramp_heights).clip(max=1)[:, None]
        objects.append(replace(rigid_object, positions=rigid_object.positions + displacements))
    return replace(target, objects=objects)

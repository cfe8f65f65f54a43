"""Keep a character's feet above the floor when they are longer than the source's."""

from dataclasses import replace

import numpy as np
from jaxtyping import Float
from scipy.spatial.transform import Rotation

from hhi_core.characters.character import Character
from hhi_core.motion import FOOT_JOINTS, Motion, normalize_vectors

_TOE_JOINTS = FOOT_JOINTS[1::2]
# In metres and radians.
_MIN_TOE_LENGTH = 0.01
_MAX_TOE_EXTENSION = 0.8


def restore_foot_lengths(
    foot_paths: Float[np.ndarray, "frames 4 3"],
    rest_positions: Float[np.ndarray, "4 3"],
    weights: Float[np.ndarray, "#frames #4"] | float,
) -> Float[np.ndarray, "frames 4 3"]:
    """Return `foot_paths` with each ankle and toe moved apart horizontally to their distance in `rest_positions`.

    Paths that are locked separately end up too close, and a foot could only reach both by pitching into the floor.
    Of the two joints, the one with the lower entry in `weights` moves further.
    """
    bones = foot_paths[:, 1::2] - foot_paths[:, ::2]
    squared_lengths = ((rest_positions[1::2] - rest_positions[::2]) ** 2).sum(axis=-1)
    horizontal_bones = bones * [1, 0, 1]
    shortfalls = np.sqrt((squared_lengths - bones[..., 1] ** 2).clip(0)) - np.linalg.norm(horizontal_bones, axis=-1)
    corrections = shortfalls.clip(0)[..., None] * normalize_vectors(horizontal_bones)
    joint_weights = np.broadcast_to(weights, foot_paths.shape[:2])[..., None] + 1
    toe_fractions = joint_weights[:, ::2] / (joint_weights[:, ::2] + joint_weights[:, 1::2])
    restored_paths = foot_paths.copy()
    restored_paths[:, 1::2] += toe_fractions * corrections
    restored_paths[:, ::2] -= (1 - toe_fractions) * corrections
    return restored_paths


def lift_toe_tips(person: Motion, character: Character) -> Motion:
    """Return `person` with each toe joint of `character` extended until the tip of its sole is above y = 0."""
    body = character.body
    rotations = person.rotations.copy()
    for joint in character.standard_nodes.keys() & _TOE_JOINTS:
        toe_length = body.vertices[body.weights[:, joint] > 0.5, 2].max(initial=-np.inf) - body.rest_joints[joint, 2]
        if toe_length > _MIN_TOE_LENGTH:
            axis_heights = person.world_rotations[0, :, joint, 1]
            tip_heights = person.joints[0, :, joint, 1] + axis_heights @ [0, -body.rest_joints[joint, 1], toe_length]
            # The factor is 0 for a sole that faces upwards, whose tip an extension would lower.
            angles = (-tip_heights / toe_length).clip(0, _MAX_TOE_EXTENSION) * axis_heights[:, 1].clip(0)
            rotations[0, :, joint] = (
                rotations[0, :, joint] @ Rotation.from_rotvec(np.outer(angles, [-1, 0, 0])).as_matrix()
            )
    return replace(person, rotations=rotations)

"""The finger rotations of named hand shapes, for any hand proportions."""

from dataclasses import dataclass
from typing import Literal

import numpy as np
from jaxtyping import Float
from scipy.spatial.transform import Rotation

from hhi_core.motion.hands import HAND_JOINTS
from hhi_core.motion.rotations import Z_AXIS, compute_swing_rotation
from hhi_core.motion.skeleton import STANDARD_SKELETON

HandShapeName = Literal["flat", "clasp", "grip", "fist"]
FingerRotvecs = Float[np.ndarray, "*batch 5 3 3"]
"""The parent-relative rotation vectors of the three joints of each of `FINGER_NAMES`."""
Vector = tuple[float, float, float]


@dataclass(frozen=True)
class _HandShape:
    """A left hand in the rest pose's axes: the fingers point along +X, the palm faces -Y and the thumb is at +Z."""

    flexion_degrees: Vector
    """The flexion of a finger's three joints."""
    spread: float
    """The fraction of the rest pose's finger abduction that remains."""
    thumb_directions: tuple[Vector, Vector, Vector]
    """The directions of the thumb's three bones."""


_HAND_SHAPES: dict[HandShapeName, _HandShape] = {
    "flat": _HandShape((0, 2, 2), 0.5, ((0.6, -0.35, 0.7), (0.8, -0.1, 0.6), (0.8, 0, 0.6))),
    "clasp": _HandShape((32, 48, 28), 0.15, ((0.45, -0.6, 0.65), (0.8, -0.5, 0.3), (0.7, -0.7, -0.05))),
    "grip": _HandShape((55, 72, 42), 0.1, ((0.35, -0.8, 0.45), (0.65, -0.75, 0.05), (0.7, -0.45, -0.55))),
    "fist": _HandShape((82, 100, 60), 0, ((0.45, -0.8, 0.4), (0.8, -0.6, -0.15), (0.4, -0.3, -0.85))),
}


def compute_finger_bones(rest_joints: Float[np.ndarray, "52 3"], side_index: int) -> Float[np.ndarray, "5 3 3"]:
    """Return the rest vectors of each finger's three bones. The distal bone, which has no end joint, is estimated."""
    offsets = STANDARD_SKELETON.compute_offsets(rest_joints)[HAND_JOINTS[side_index]].reshape(5, 3, 3)
    return offsets[:, [1, 2, 2]] * np.array([1, 1, 0.9])[:, None]


def compute_shape_rotvecs(
    shape_name: HandShapeName, rest_joints: Float[np.ndarray, "52 3"], side_index: int
) -> FingerRotvecs:
    """Return the rotations that give the hand `side_index` (0 is left) of `rest_joints` the shape `shape_name`."""
    shape = _HAND_SHAPES[shape_name]
    side_sign = 1 - 2 * side_index
    bones = compute_finger_bones(rest_joints, side_index) * [side_sign, 1, 1]
    flexions = Rotation.from_rotvec(-np.cumsum(shape.flexion_degrees)[:, None] * Z_AXIS, degrees=True).as_matrix()
    world_rotations = flexions @ compute_swing_rotation(bones, bones * [1, 0, shape.spread])
    parent_rotation = np.eye(3)
    for bone_index, direction in enumerate(shape.thumb_directions):
        swing = compute_swing_rotation(parent_rotation @ bones[-1, bone_index], np.array(direction))
        world_rotations[-1, bone_index] = parent_rotation = swing @ parent_rotation
    local_rotations = world_rotations.copy()
    local_rotations[:, 1:] = world_rotations[:, :-1].mT @ world_rotations[:, 1:]
    return Rotation.from_matrix(local_rotations).as_rotvec() * [1, side_sign, side_sign]

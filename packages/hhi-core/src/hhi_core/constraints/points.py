"""`Points`: the people and objects of a scene as one tensor, on which every stage evaluates the constraints."""

from functools import cache

import numpy as np
import torch
import torch.nn.functional as F
from jaxtyping import Float
from torch import Tensor

from hhi_core.motion import BODY_JOINT_COUNT, JOINT_INDEX, STANDARD_SKELETON, Motion, load_standard_rest_joints

Points = Float[Tensor, "batch bodies frames joints 3"]
"""The 22 or 52 joints of each person, then the points of each object: its center and the end of each axis."""

OBJECT_AXIS_LENGTH = 0.25
"""The distance in metres from an object's center to its three other points. It converts radians to metres."""
# With one target, every heading fits equally well. This weight, in m², then selects the angle zero.
_HEADING_PRIOR = 1e-4
HIP_JOINTS = [JOINT_INDEX["left_hip"], JOINT_INDEX["right_hip"]]


def append_object_points(
    joints: Float[Tensor, "batch people frames joints 3"],
    centers: Float[Tensor, "batch objects frames 3"],
    rotations: Float[Tensor, "batch objects frames 3 3"],
) -> Points:
    """Return the points of `joints` and of objects with the bounding box `centers` and the world `rotations`."""
    axis_offsets = F.pad(OBJECT_AXIS_LENGTH * rotations.mT, (0, 0, 1, joints.shape[-2] - 4))
    return torch.cat([joints, centers[..., None, :] + axis_offsets], dim=1)


def motion_to_points(motion: Motion) -> Points:
    """Return the points of `motion`, which is on the standard skeleton, as a batch of one."""
    joints = torch.tensor(motion.joints)[None]
    if not motion.objects:
        return joints
    centers = np.stack([rigid_object.world_centers for rigid_object in motion.objects])
    rotations = np.stack([rigid_object.rotations for rigid_object in motion.objects])
    return append_object_points(joints, joints.new_tensor(centers)[None], joints.new_tensor(rotations)[None])


def compute_headings(joints: Float[Tensor, "*batch joints 3"]) -> Float[Tensor, "*batch"]:
    """Return the direction that the hips of `joints` face, in radians from +Z towards +X."""
    hip_vectors = joints[..., HIP_JOINTS[0], :] - joints[..., HIP_JOINTS[1], :]
    return torch.atan2(-hip_vectors[..., 2], hip_vectors[..., 0])


def rotate_about_y(vectors: Float[Tensor, "*batch 3"], angles: Float[Tensor, "*#batch"]) -> Float[Tensor, "*batch 3"]:
    """Rotate `vectors` by `angles` radians about the vertical, from +Z towards +X."""
    x, y, z = vectors.unbind(-1)
    cos, sin = angles.cos(), angles.sin()
    return torch.stack([cos * x + sin * z, y, cos * z - sin * x], dim=-1)


def fit_heading(covariance: Float[Tensor, "*batch 3 3"]) -> Float[Tensor, "*batch"]:
    """Return the angle about Y that best rotates vectors onto their targets, given the sum of their outer products."""
    sine, cosine = covariance[..., 2, 0] - covariance[..., 0, 2], covariance[..., 0, 0] + covariance[..., 2, 2]
    return torch.atan2(sine, cosine + _HEADING_PRIOR)


@cache
def compute_chain_lengths() -> Float[np.ndarray, "52 52"]:
    """Return the length of the open body's bones between each two joints, which bounds their distance."""
    bone_lengths = np.linalg.norm(STANDARD_SKELETON.compute_offsets(load_standard_rest_joints()), axis=-1)
    chain_mask = np.zeros((len(bone_lengths),) * 2, dtype=bool)
    for joint_index in range(len(bone_lengths)):
        chain_mask[joint_index, STANDARD_SKELETON.get_kinematic_chain(joint_index)] = True
    return (chain_mask[:, None] ^ chain_mask) @ bone_lengths


def get_body_joint(joint_index: int) -> int:
    """Return `joint_index` if it is a body joint, or the wrist of a finger joint."""
    return max(index for index in STANDARD_SKELETON.get_kinematic_chain(joint_index) if index < BODY_JOINT_COUNT)


def get_limb_root(joint_index: int) -> int | None:
    """Return the shoulder or hip that moves `joint_index`, or None for a joint of the trunk."""
    ancestors = STANDARD_SKELETON.get_kinematic_chain(joint_index)[:-1]
    return next((index for index in ancestors if STANDARD_SKELETON.names[index].endswith(("shoulder", "hip"))), None)

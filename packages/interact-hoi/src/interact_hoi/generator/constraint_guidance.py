"""Guidance of the denoiser's clean estimates towards the constraints of `hhi_core.constraints`."""

from dataclasses import dataclass
from functools import cache
from typing import Self

import numpy as np
import torch
import torch.nn.functional as F
from jaxtyping import Float
from torch import Tensor

from hhi_core.body import extract_marker_body, load_open_body, marker_positions
from hhi_core.constraints import ConstraintSet, Points, SteeringStage, append_object_points, steer
from hhi_core.features import FPS, rot6d_to_rotmat
from hhi_core.motion import BODY_JOINT_COUNT, STANDARD_SKELETON, Motion, load_standard_rest_joints
from interact_hoi.generator.conditioning import ConditioningBatch
from interact_hoi.generator.guidance import compute_arm_weights, compute_linear_ramp
from interact_hoi.objects import compute_vertex_mean
from interact_hoi.scene import HAND_MARKERS, Scene, compute_heading_rotation, project_to_floor

_STAGE = SteeringStage(iterations=30, learning_rate=0.05)
_KNOT_SECONDS = 0.4
_SCENE_CHANNELS = 3
_OBJECT_CHANNELS = 6
_JOINT_OFFSET_SCALE = 0.3
_MARKER_CONTACT_RANGE = 0.12, 0.06
"""The distances from a marker to the object, in metres, at which its contact weight is 0 and 1."""
_MOVING_SPEED = 0.08


@cache
def _fit_joint_regressor() -> Float[Tensor, "22 77"]:
    """Return the affine combinations of the markers that best give the open body's joints, over random poses."""
    poses = np.random.default_rng(0).normal(scale=0.35, size=(400, 52, 3))
    motion = Motion.from_poses(poses, np.zeros((len(poses), 3)), load_standard_rest_joints(), FPS)
    markers = marker_positions(motion)[0].astype(float)
    centers = markers.mean(axis=1, keepdims=True)
    inputs, targets = (
        (points - centers).mT.reshape(-1, points.shape[1])
        for points in (markers, motion.joints[0, :, :BODY_JOINT_COUNT])
    )
    weights = np.linalg.solve(inputs.T @ inputs + 0.5 * np.eye(inputs.shape[1]), inputs.T @ targets).T
    return torch.tensor(weights + (1 - weights.sum(axis=1, keepdims=True)) / weights.shape[1], dtype=torch.float32)


@cache
def _compute_marker_weights() -> Float[Tensor, "77 22"]:
    """Return the markers' skinning weights, with those of the fingers added to their wrists."""
    weights = torch.tensor(extract_marker_body(load_open_body()).weights, dtype=torch.float32)
    for joint_index in range(weights.shape[1] - 1, BODY_JOINT_COUNT - 1, -1):
        weights[:, STANDARD_SKELETON.parents[joint_index]] += weights[:, joint_index]
    return weights[:, :BODY_JOINT_COUNT]


def _make_yaw_rotmats(angles: Float[Tensor, " frames"]) -> Float[Tensor, "frames 3 3"]:
    return compute_heading_rotation(torch.stack([angles.cos(), torch.zeros_like(angles), angles.sin()], dim=-1))


class _SceneWarp:
    """A smooth deformation of one clip's scene that keeps the hands on the object, and a resting object at rest.

    Its variables are, for each knot in time: a horizontal shift and a yaw of the whole scene, a translation and a
    rotation of the object, and an offset of each body joint.
    """

    def __init__(self, scene: Scene, fps: float) -> None:
        """`scene` has no batch axis and no padding, and `fps` is its frame rate."""
        self._scene = scene
        device = scene.markers.device
        times = torch.arange(len(scene.markers), device=device) / fps / _KNOT_SECONDS
        knots = torch.arange(int(times[-1]) + 2, device=device)
        self._basis = (-(times[:, None] - knots).square() / 2).softmax(dim=1)
        self.initial_variables = self._basis.new_zeros(
            1, len(knots), _SCENE_CHANNELS + _OBJECT_CHANNELS + 3 * BODY_JOINT_COUNT
        )
        self._marker_weights = _compute_marker_weights().to(device)
        self._arm_weights = compute_arm_weights().to(device)
        self._origins = project_to_floor(_fit_joint_regressor()[0].to(device) @ scene.markers)
        self._hand_positions = scene.markers[:, HAND_MARKERS].mean(dim=-2)
        contact_weights = compute_linear_ramp(scene.interaction[:, :-1, 0].norm(dim=-1), *_MARKER_CONTACT_RANGE)
        self._grip_weights = contact_weights[:, HAND_MARKERS].amax(dim=-1, keepdim=True)
        # The frames of one interval of rest share one object pose: the mean over those in which it is touched.
        poses = torch.cat([scene.positions, 0.2 * scene.rotations.flatten(1)], dim=-1)
        interval_indices = (poses.diff(dim=0, prepend=poses[:1]).norm(dim=-1) * fps > _MOVING_SPEED).cumsum(dim=0)
        frame_weights = (interval_indices[:, None] == interval_indices) * (contact_weights.amax(dim=1) + 1e-3)
        self._rest_averaging = F.normalize(frame_weights, p=1, dim=1)

    def __call__(self, variables: Float[Tensor, "1 knots channels"]) -> Scene:
        """Return the scene deformed by `variables`."""
        scene = self._scene
        scene_values, object_values, joint_offsets = (self._basis @ variables[0]).tensor_split(
            [_SCENE_CHANNELS, _SCENE_CHANNELS + _OBJECT_CHANNELS], dim=-1
        )
        yaw_rotmats = _make_yaw_rotmats(scene_values[:, 1])
        shifted_origins = self._origins + project_to_floor(scene_values)

        def move_with_scene(points: Float[Tensor, "frames points 3"]) -> Float[Tensor, "frames points 3"]:
            return (points - self._origins[:, None]) @ yaw_rotmats.mT + shifted_origins[:, None]

        # Only a held object can be moved relative to the person.
        object_values = object_values * self._grip_weights.amax(dim=1)
        object_offsets = move_with_scene(scene.positions[:, None])[:, 0] - scene.positions + object_values[:, :3]
        identity = torch.eye(3, device=variables.device)
        rotation_offsets = (identity + torch.linalg.cross(identity[None], object_values[:, None, 3:])) @ yaw_rotmats
        object_rotmats = rot6d_to_rotmat(self._rest_averaging @ rotation_offsets[:, :2].flatten(1))
        positions = scene.positions + self._rest_averaging @ object_offsets
        markers = move_with_scene(
            scene.markers + self._marker_weights @ (_JOINT_OFFSET_SCALE * joint_offsets).unflatten(-1, (-1, 3))
        )
        grip_positions = (self._hand_positions - scene.positions[:, None]) @ object_rotmats.mT + positions[:, None]
        grip_offsets = self._grip_weights * (grip_positions - markers[:, HAND_MARKERS].mean(dim=-2))
        interaction_vectors, nearest_points = scene.interaction.unbind(-2)
        return Scene(
            markers + self._arm_weights @ grip_offsets,
            object_rotmats @ scene.rotations,
            positions,
            torch.stack([interaction_vectors @ yaw_rotmats.mT, nearest_points], dim=-2),
        )


@dataclass(frozen=True)
class ConstraintGuidance:
    """The constraints of one case of a prompt task, evaluated on scenes in the model's frames."""

    constraints: ConstraintSet
    stride: int
    length: int
    """The number of frames of the state, without padding."""
    object_axes: Float[Tensor, "3 3"]
    center_offset: Float[Tensor, " 3"]
    """The centre of the mesh's bounding box relative to the model's object origin, in mesh axes."""

    @classmethod
    def from_conditioning(cls, constraints: ConstraintSet, conditioning: ConditioningBatch) -> Self:
        """Bind `constraints` to the first case of `conditioning`."""
        mesh = conditioning.cases[0].mesh
        transform = conditioning.scene_transform
        center = torch.tensor(mesh.bounds.mean(axis=0) - compute_vertex_mean(mesh), dtype=torch.float32)
        stride, length = conditioning.config.stride, int(conditioning.lengths[0])
        return cls(constraints, stride, length, transform.object_axes[0], center - transform.object_center[0])

    def scene_to_points(self, scene: Scene) -> Points:
        """Return the joints and object poses of the batch `scene`, interpolated to the clip's frame rate."""
        joints = _fit_joint_regressor().to(scene.markers) @ scene.markers
        rotations = scene.rotations @ self.object_axes.to(joints)
        centers = scene.positions + rotations @ self.center_offset.to(joints)
        points = append_object_points(joints[:, None], centers[:, None], rotations[:, None])
        times = torch.arange(self.constraints.frame_count, device=points.device) / self.stride
        previous_indices = times.long().clamp(max=self.length - 2)
        fractions = (times - previous_indices)[:, None, None]
        return points[:, :, previous_indices].lerp(points[:, :, previous_indices + 1], fractions)

    def __call__(self, scene: Scene) -> Scene:
        """Return `scene`, a batch of one, deformed towards the constraints, up to a rigid placement."""
        warp = _SceneWarp(scene.map_tensors(lambda tensor: tensor[0, : self.length]), FPS / self.stride)

        def decode(variables: Tensor) -> Points:
            return self.scene_to_points(warp(variables).map_tensors(lambda tensor: tensor[None]))

        warped_scene = warp(steer(warp.initial_variables, decode, self.constraints, _STAGE))
        frame_indices = torch.arange(scene.markers.shape[1]).clamp(max=self.length - 1)
        return warped_scene.map_tensors(lambda tensor: tensor[None, frame_indices])

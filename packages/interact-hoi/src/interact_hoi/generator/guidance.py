"""Contact guidance: the release's single gradient step, and a projection with the object's signed distance field."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import cache

import numpy as np
import torch
import torch.nn.functional as F
from jaxtyping import Bool, Float
from torch import Tensor

from hhi_core.body import extract_marker_body, load_open_body
from hhi_core.features import FPS, rot6d_to_rotmat, rotmat_to_rot6d
from hhi_core.geometry import DistanceField, find_nearest_indices, gather_points
from hhi_core.motion import JOINT_INDEX, WRIST_JOINTS
from interact_hoi.features import BLOCK_CHANNELS, Features, SamplePoints, compute_anchor_points, unpack_features
from interact_hoi.scene import HAND_MARKERS, Scene, SceneTransform, get_marker_indices, project_to_floor

_CONTACT_DISTANCE_RANGE = 0.14, 0.08
"""The predicted distances, in metres, at which a hand's contact weight is 0 and 1."""
_AIRBORNE_HEIGHT_RANGE = 0.02, 0.08
"""The heights above the floor, in metres, at which an object counts as resting and as carried."""
_HOVER_HEIGHT_RANGE = 0.2, 0.15
"""The heights, in metres, at which a slow object counts as raised and as hovering in error."""
_PENETRATION_DEPTH_RANGE = 0.01, 0.03
_DRIFT_SPEED_RANGE = 0.2, 0.5
"""The speeds, in m/s, at which an object without contact counts as drifting and as moving."""
_HAND_AND_WRIST_MARKERS = [
    hand_markers + get_marker_indices(f"{side}IWR {side}OWR")
    for hand_markers, side in zip(HAND_MARKERS, "LR", strict=True)
]
_WAIST_MARKERS = get_marker_indices("LFWT LBWT RFWT RBWT")
_KNEE_MARKERS = get_marker_indices("LKNE RKNE")
_SEATED_HEIGHT_RANGE = 0.4, 0.25
"""The heights of the pelvis above the knees, in metres, at which a person counts as standing and as seated."""
_SEATED_PELVIS_HEIGHT = 0.115
_SEAT_PROBE_SPACING = 0.04
_SEAT_PROBE_COUNT = 8
_CONTACT_MARGIN = 0.003
_MAX_CORRECTION_DISTANCE = 0.25
_SMOOTHING_FRAMES = 3.0

PerHandValues = Float[Tensor, "batch frames 2"]


def compute_official_contact_loss(features: Features, points: SamplePoints) -> Float[Tensor, ""]:
    """Return the weighted distance from the interaction vectors' detached endpoints to the posed `points`."""
    blocks = unpack_features(features)
    points = points[..., None, :, :]
    positions = blocks["object_position"]
    interaction_vectors, local_points = blocks["interaction"].detach().unbind(-2)
    sample_points = gather_points(points, find_nearest_indices(local_points, points))
    world_points = sample_points @ rot6d_to_rotmat(blocks["object_rotation"]).mT + positions[..., None, :]
    vector_lengths = interaction_vectors.norm(dim=-1)
    weights = (vector_lengths.amax(dim=-1, keepdim=True) - vector_lengths).pow(4).softmax(dim=-1)
    endpoints = compute_anchor_points(blocks["markers"], positions.detach()) + interaction_vectors
    return (weights * (endpoints - world_points).norm(dim=-1)).sum()


@torch.enable_grad()
def apply_official_guidance(mean: Features, points: SamplePoints) -> Features:
    """Return the posterior `mean` after the release's gradient step on `compute_official_contact_loss`."""
    mean = mean.detach().requires_grad_()
    (gradient,) = torch.autograd.grad(compute_official_contact_loss(mean, points), mean)
    gradient[..., BLOCK_CHANNELS["object_position"]] *= 10
    return mean.detach() - 0.01 * gradient


@cache
def compute_arm_weights() -> Float[Tensor, "77 2"]:
    """Return the fraction of each hand's displacement that each marker receives: 1 at the wrist, 0 at the shoulder."""
    body = extract_marker_body(load_open_body())
    arm_weights = []
    for side, wrist_index in zip(("left", "right"), WRIST_JOINTS, strict=True):
        shoulder_position = body.rest_joints[JOINT_INDEX[f"{side}_shoulder"]]
        arm_vector = body.rest_joints[wrist_index] - shoulder_position
        arm_fractions = (body.vertices - shoulder_position) @ arm_vector / (arm_vector @ arm_vector)
        offsets = body.vertices - shoulder_position
        arm_weights.append(
            arm_fractions.clip(0, 1) * (np.linalg.norm(offsets - arm_fractions[:, None] * arm_vector, axis=1) < 0.15)
        )
    return torch.tensor(np.stack(arm_weights, axis=1), dtype=torch.float32)


@cache
def _measure_seated_body() -> tuple[Float[Tensor, " 77"], float]:
    """Return the fraction of the pelvis's displacement that each marker receives, and the waist's height above it."""
    body = extract_marker_body(load_open_body())
    heights = torch.tensor(body.vertices[:, 1], dtype=torch.float32)
    knee_height, pelvis_height = body.rest_joints[[JOINT_INDEX["left_knee"], 0], 1].tolist()
    # The hands rest on the thighs, so they move less than the shoulders.
    weights = compute_linear_ramp(heights, knee_height, pelvis_height - 0.15) - 0.6 * compute_arm_weights().sum(dim=1)
    return weights, float(heights[_WAIST_MARKERS].mean()) - pelvis_height


def compute_linear_ramp(x: Tensor, start: float, end_value: float) -> Tensor:
    return ((x - start) / (end_value - start)).clamp(0, 1)


@dataclass(frozen=True)
class DistanceFieldGuidance:
    """A projection that makes a scene consistent with its interaction vectors (η) and with the object's surface.

    A carried object is translated to the offset from the hands that η predicts. A hand in predicted contact is
    projected onto the surface, and penetrations are resolved. A resting object is kept stationary, and snapped to the
    floor if it is close to it. A seated person is lowered onto the seat. Conditioning values are never changed.
    """

    distance_fields: Sequence[DistanceField]
    mesh_transform: SceneTransform
    """The transform from the model's object frame to the distance field's frame."""
    points: Float[Tensor, "batch points 3"]
    correction_weights: Float[Tensor, "batch frames 2"]
    """The fractions of their corrections that are applied to the person and to the object."""
    frame_mask: Bool[Tensor, "batch frames"]
    stride: int
    has_interaction: bool
    """Whether the scene has interaction vectors. Otherwise, contact is inferred from the distance field."""

    def _smooth_trajectory(
        self, trajectory: Float[Tensor, "batch frames *channels"]
    ) -> Float[Tensor, "batch frames *channels"]:
        scaled_times = torch.arange(trajectory.shape[1], device=trajectory.device) * self.stride / _SMOOTHING_FRAMES
        kernel_weights = (-(scaled_times[:, None] - scaled_times).square() / 2).exp() * self.frame_mask[:, None]
        return (F.normalize(kernel_weights, p=1, dim=-1) @ trajectory.flatten(2)).view_as(trajectory)

    def _query_hand_distances(self, scene: Scene) -> tuple[PerHandValues, Float[Tensor, "batch frames 2 3"]]:
        """Return the minimum signed distance of each hand and wrist in `scene`, and its world gradient."""
        offsets = scene.markers[..., _HAND_AND_WRIST_MARKERS, :] - scene.positions[..., None, None, :]
        local_points = self.mesh_transform.transform_object_points(offsets @ scene.rotations[:, :, None])
        query_results = [field.query(points) for field, points in zip(self.distance_fields, local_points, strict=True)]
        distances, normals = map(torch.stack, zip(*query_results, strict=True))
        # A softmin over the markers keeps the direction continuous between faces.
        normals = ((-distances / 0.01).softmax(dim=-1)[..., None] * normals).sum(dim=-2)
        normals = normals @ self.mesh_transform.object_axes[:, None] @ scene.rotations.mT
        min_distances = distances.amin(dim=-1)
        # Pushing a deeply penetrating hand through the nearest face could leave the arm inside the object.
        radial_directions = F.normalize(offsets.mean(dim=-2), dim=-1)
        return min_distances, normals.lerp(
            radial_directions, compute_linear_ramp(-min_distances, *_PENETRATION_DEPTH_RANGE)[..., None]
        )

    def _stabilize_resting_object(self, scene: Scene, marker_distances: Float[Tensor, "batch frames"]) -> Scene:
        """Average the object's pose in `scene` over each interval with no contact and a low speed."""
        speeds = F.pad(scene.positions.diff(dim=1).norm(dim=-1), (1, 0)) * FPS / self.stride
        cumulative_activity = (
            compute_linear_ramp(marker_distances, *_CONTACT_DISTANCE_RANGE)
            .maximum(compute_linear_ramp(speeds, *_DRIFT_SPEED_RANGE))
            .cumsum(dim=1)
        )
        frame_weights = self.frame_mask * torch.where(self.correction_weights[..., 1] > 0, 1, 1000)
        kernel_weights = (
            -((cumulative_activity[:, :, None] - cumulative_activity[:, None]) / 0.25).square()
        ).exp() * frame_weights[:, None]
        poses = torch.cat([rotmat_to_rot6d(scene.rotations), scene.positions], dim=-1)
        poses = poses.lerp(
            F.normalize(kernel_weights, p=1, dim=-1) @ poses, (self.correction_weights[..., 1:] > 0).float()
        )
        return replace(scene, rotations=rot6d_to_rotmat(poses[..., :6]), positions=poses[..., 6:])

    def _compute_seat_offsets(self, scene: Scene) -> Float[Tensor, "batch frames 77 3"]:
        """Return the marker offsets that put a seated person on the object, where it is directly below the pelvis."""
        marker_weights, waist_height = _measure_seated_body()
        up_direction = scene.markers.new_tensor([0, 1, 0])
        pelvis = scene.markers[..., _WAIST_MARKERS, :].mean(dim=-2) - waist_height * up_direction
        depths = _SEAT_PROBE_SPACING * torch.arange(1, _SEAT_PROBE_COUNT + 1, device=pelvis.device)
        offsets = (pelvis - scene.positions)[..., None, :] - depths[:, None] * up_direction
        local_points = self.mesh_transform.transform_object_points(offsets @ scene.rotations)
        distances = torch.stack(
            [field.query(points)[0] for field, points in zip(self.distance_fields, local_points, strict=True)]
        )
        seat_depths = (depths + distances).where(distances < _SEAT_PROBE_SPACING, torch.inf).amin(dim=-1)
        knee_heights = scene.markers[..., _KNEE_MARKERS, 1].amin(dim=-1)
        seated_weights = compute_linear_ramp(pelvis[..., 1] - knee_heights, *_SEATED_HEIGHT_RANGE)
        rises = self._smooth_trajectory(
            (seated_weights * (_SEATED_PELVIS_HEIGHT - seat_depths).nan_to_num(neginf=0))[..., None]
        )
        return (rises * self.correction_weights[..., :1] * marker_weights.to(rises))[..., None] * up_direction

    def _compute_object_min_height(self, scene: Scene) -> Float[Tensor, "batch frames 1"]:
        return (scene.rotations[..., 1, :] @ self.points.mT).amin(dim=-1, keepdim=True) + scene.positions[..., 1:2]

    def _translate_object(self, scene: Scene, translation: Float[Tensor, "batch frames 3"]) -> Scene:
        return replace(scene, positions=scene.positions + translation * self.correction_weights[..., 1:])

    def _align_with_interaction(
        self, scene: Scene, contact_weights: PerHandValues, airborne_weights: Float[Tensor, "batch frames 1"]
    ) -> Scene:
        """Translate the object, or the person if the object is given, to match the hands' interaction vectors."""
        interaction_vectors, local_points = scene.interaction[..., HAND_MARKERS, :, :].unbind(-2)
        world_points = local_points @ scene.rotations.mT[:, :, None] + scene.positions[..., None, None, :]
        hand_errors = (scene.markers[..., HAND_MARKERS, :] + interaction_vectors - world_points).mean(dim=-2)
        total_weights = contact_weights.sum(dim=-1, keepdim=True).clamp(min=1)
        translation = (contact_weights[..., None] * hand_errors).sum(dim=-2) / total_weights
        scene = self._translate_object(scene, self._smooth_trajectory(translation * airborne_weights))
        person_translation = (
            self._smooth_trajectory(self._smooth_trajectory(project_to_floor(translation)))
            * self.correction_weights[..., :1]
            * (1 - self.correction_weights[..., 1:].amax(1, True))
        )
        return replace(scene, markers=scene.markers - person_translation[..., None, :])

    def __call__(self, scene: Scene) -> Scene:
        """Return `scene` with its hand contacts and the object's floor contact corrected."""
        hand_distances = (
            scene.compute_hand_distances() if self.has_interaction else self._query_hand_distances(scene)[0]
        )
        contact_weights = self._smooth_trajectory(compute_linear_ramp(hand_distances, *_CONTACT_DISTANCE_RANGE))
        airborne_weights = compute_linear_ramp(self._compute_object_min_height(scene), *_AIRBORNE_HEIGHT_RANGE)
        if self.has_interaction:
            scene = self._align_with_interaction(scene, contact_weights, airborne_weights)
            scene = self._stabilize_resting_object(scene, scene.interaction[..., :-1, 0, :].norm(dim=-1).amin(dim=-1))
        min_heights = self._compute_object_min_height(scene)
        speeds = torch.gradient(scene.positions, dim=1)[0].norm(dim=-1, keepdim=True) * FPS / self.stride
        hover_weights = compute_linear_ramp(min_heights, *_HOVER_HEIGHT_RANGE) * (
            1 - compute_linear_ramp(speeds, *_DRIFT_SPEED_RANGE)
        )
        scene = self._translate_object(scene, F.pad(-self._smooth_trajectory(min_heights * hover_weights), (1, 1)))
        min_heights = self._compute_object_min_height(scene)
        airborne_weights = airborne_weights * (1 - hover_weights)
        scene = self._translate_object(
            scene, F.pad(-min_heights * (1 - compute_linear_ramp(min_heights, *_AIRBORNE_HEIGHT_RANGE)), (1, 1))
        )

        scene = replace(scene, markers=scene.markers + self._compute_seat_offsets(scene))

        for _ in range(3):
            distances, normals = self._query_hand_distances(scene)
            correction_distances = (_CONTACT_MARGIN - distances).clamp(
                -_MAX_CORRECTION_DISTANCE, _MAX_CORRECTION_DISTANCE
            ) * torch.where(distances < _CONTACT_MARGIN, 1, contact_weights)
            hand_displacements = self._smooth_trajectory(correction_distances[..., None] * normals)
            scene = replace(
                scene,
                markers=scene.markers
                + compute_arm_weights().to(hand_displacements)
                @ hand_displacements
                * self.correction_weights[..., :1, None],
            )
            object_translation = -hand_displacements.sum(dim=-2) / contact_weights.sum(dim=-1, keepdim=True).clamp(
                min=1
            )
            scene = self._translate_object(
                scene, object_translation * airborne_weights * (1 - self.correction_weights[..., :1])
            )
        return scene

"""Oriented samples of a body's outer surface, and nearest-point queries on them in any pose."""

from enum import IntEnum
from itertools import product
from typing import NamedTuple

import numpy as np
import torch
from jaxtyping import Bool, Float, Int
from scipy.spatial import KDTree
from torch.nn.functional import embedding_bag

from hhi_core.body import Body, BoneInfluences, SurfacePoints
from hhi_core.characters.t_pose import ELBOW_JOINTS, build_rigid_transforms
from hhi_core.motion.hands import WRIST_JOINTS
from hhi_core.motion.rotations import normalize_vectors
from hhi_core.motion.skeleton import BODY_JOINT_COUNT, STANDARD_SKELETON
from hhi_core.settings import require


class Segment(IntEnum):
    """A kind of body part. Of two parts in contact, the one with the lower value yields."""

    HAND = 0
    FOREARM = 1
    UPPER_ARM = 2
    HEAD = 3
    TRUNK = 4
    LEG = 5
    FOOT = 6


_SEGMENTS_BY_NAME = {
    **{"wrist": Segment.HAND, "elbow": Segment.FOREARM, "shoulder": Segment.UPPER_ARM, "head": Segment.HEAD},
    **{"hip": Segment.LEG, "knee": Segment.LEG, "ankle": Segment.FOOT, "foot": Segment.FOOT},
}
JOINT_SEGMENTS = np.array(
    [
        _SEGMENTS_BY_NAME.get(name.rpartition("_")[2], Segment.TRUNK) if joint < BODY_JOINT_COUNT else Segment.HAND
        for joint, name in enumerate(STANDARD_SKELETON.names)
    ]
)
JOINT_PARTS = 2 * JOINT_SEGMENTS + (JOINT_SEGMENTS != Segment.TRUNK) * [
    name.startswith("right") for name in STANDARD_SKELETON.names
]
"""Each joint's body part: twice its segment, plus 1 on the right side. Parts 0 and 1 are the hands."""
PART_COUNT = 2 * len(Segment)

_SAMPLE_COUNT = 12_000
_HAND_SAMPLE_DENSITY = 3
# Distances in metres, for a body of `_REFERENCE_HEIGHT`. The spacings are indexed by segment.
_REFERENCE_HEIGHT = 1.75
_REFERENCE_DEPTH = 0.4
_PROBE_SPACINGS = np.array([0.045, 0.08, 0.1, 0.12, 0.12, 0.15, 0.1])
_LANDMARK_SPACINGS = np.array([0.1, 0.14, 0.18, 0.22, 0.2, 0.22, 0.2])
_SAMPLE_RADIUS = 0.01
_DEPTH_PIXEL_SIZE = 0.03
_MAX_HIDDEN_DEPTH = 0.045
_LANDMARK_RADIUS = 0.11
# Each body part is shifted by a multiple of this, so that one k-d tree answers queries within any single part.
_PART_OFFSET = np.array([200.0, 0, 0])
# The additive recurrence of Roberts' R2 sequence, whose points cover the unit square evenly.
_R2_STEPS = np.array([0.7548776662, 0.5698402910])


class Proximity(NamedTuple):
    """The nearest surface points of some of the query points [frames, points]."""

    frame_indices: Int[np.ndarray, " pairs"]
    point_indices: Int[np.ndarray, " pairs"]
    distances: Float[np.ndarray, " pairs"]
    """Signed distances in metres, negative inside."""
    normals: Float[np.ndarray, "pairs 3"]
    """The world directions in which `distances` increase."""
    anchors: np.ndarray
    """The nearest points, in a form that moves with the surface."""
    segments: Int[np.ndarray, " pairs"]
    """The `Segment` at each nearest point, or `len(Segment)` for an immovable surface."""

    def select(self, mask: Bool[np.ndarray, " pairs"]) -> "Proximity":
        """Return the pairs in `mask`."""
        return Proximity(*(array[mask] for array in self))


def _compute_visibility_mask(points: np.ndarray, normals: np.ndarray, scale: float) -> Bool[np.ndarray, " points"]:
    """Return a mask of the `points` that face, and are visible from, an axis or a diagonal direction.

    This excludes inner surfaces, such as a body under loose clothes, on which the sign of a distance would be wrong.
    """
    visible_mask = np.zeros(len(points), bool)
    for direction in normalize_vectors(np.array([*np.eye(3), *product([1], [-1, 1], [-1, 1])])).astype(np.float32):
        first_axis = normalize_vectors(np.cross(direction, [0, 1, 0]), np.eye(3)[0])
        axes = np.stack([first_axis, np.cross(direction, first_axis)]) / (_DEPTH_PIXEL_SIZE * scale)
        columns, rows = np.floor(axes.astype(np.float32) @ points.T).astype(np.int32) & 255
        pixel_indices = rows << 8 | columns
        depths = points @ direction
        cosines = normals @ direction
        for sign in (1, -1):
            depth_map = np.full(1 << 16, -np.inf, np.float32)
            np.maximum.at(depth_map, pixel_indices, sign * depths)
            is_unoccluded = sign * depths > depth_map[pixel_indices] - _MAX_HIDDEN_DEPTH * scale
            visible_mask |= is_unoccluded & (sign * cosines > 0.4)
    return visible_mask


def _subsample_points(points: np.ndarray, parts: np.ndarray, spacings: np.ndarray) -> Int[np.ndarray, " samples"]:
    """Return the index of one of `points` for each body part in each grid cell, whose size `spacings` gives."""
    cell_coordinates = np.rint(points / spacings[parts // 2, None]).astype(np.int64)
    return np.unique(cell_coordinates @ [1 << 44, 1 << 24, 1 << 4] + parts, return_index=True)[1]


class Skin:
    """Samples of the outer surface of `body`. The `probes`, a sparser subset, are tested against other surfaces."""

    def __init__(self, body: Body) -> None:
        self.body = body
        self._influences = BoneInfluences.from_weights(torch.from_numpy(body.weights))
        vertex_joints = self._influences.bone_indices[:, 0].numpy()
        a, b, c = body.vertices[body.faces.T]
        area_normals = np.cross(b - a, c - a)
        # A mirrored armature reverses the winding, which makes the enclosed volume negative.
        self._winding_sign = np.float32(np.copysign(1, np.einsum("fi,fi", a - body.rest_joints[0], area_normals)))
        is_hand = JOINT_SEGMENTS[vertex_joints[body.faces[:, 0]]] == Segment.HAND
        face_areas = np.sqrt(np.einsum("fi,fi->f", area_normals, area_normals)) / 2
        cumulative_weights = np.where(is_hand, _HAND_SAMPLE_DENSITY * face_areas, face_areas).cumsum()
        extents = np.ptp(body.vertices.T.copy(), axis=1)
        require(cumulative_weights[-1] > 0 and extents[1] > 0, "a character's mesh has no area; export it again")
        height_scale = extents[1] / _REFERENCE_HEIGHT
        # A stout body counts as larger, so that the number of probes varies little.
        depth_scale = np.sqrt(height_scale * extents[2] / _REFERENCE_DEPTH)
        self.scale = float(np.clip(depth_scale, height_scale, 1.6 * height_scale))
        sequence = np.arange(_SAMPLE_COUNT) + 0.5
        face_indices = np.searchsorted(cumulative_weights, sequence / _SAMPLE_COUNT * cumulative_weights[-1])
        coordinates = sequence[:, None] * _R2_STEPS % 1
        coordinates = np.where(coordinates.sum(axis=1, keepdims=True) > 1, 1 - coordinates, coordinates)
        barycentric_weights = np.column_stack([coordinates, 1 - coordinates.sum(axis=1)]).astype(np.float32)
        corners = body.faces[face_indices]
        points = SurfacePoints(corners, barycentric_weights).interpolate(body.vertices)
        normals = normalize_vectors(self._winding_sign * area_normals[face_indices]).astype(np.float32)
        joints = vertex_joints[corners[np.arange(_SAMPLE_COUNT), barycentric_weights.argmax(axis=1)]]
        # On a coarse mesh, the weight of a wrist reaches far up the forearm.
        for wrist, elbow in zip(WRIST_JOINTS, ELBOW_JOINTS, strict=True):
            joints[(joints == wrist) & (np.abs(points[:, 0]) < abs(body.rest_joints[wrist, 0]))] = elbow
        visible_mask = _compute_visibility_mask(points, normals, self.scale) if body.appearance else slice(None)
        self._samples = SurfacePoints(corners[visible_mask], barycentric_weights[visible_mask])
        self.points = points[visible_mask]
        self.normals = normals[visible_mask]
        self.joints = joints[visible_mask]
        """The joint with the largest weight at each sample."""
        self.parts = JOINT_PARTS[self.joints]
        self._tree = KDTree(
            self.points + _PART_OFFSET * self.parts[:, None], 32, compact_nodes=False, balanced_tree=False
        )
        self.probe_samples = _subsample_points(self.points, self.parts, self.scale * _PROBE_SPACINGS)
        self.probe_parts = self.parts[self.probe_samples]
        probe_points = SurfacePoints(
            self._samples.vertex_indices[self.probe_samples], self._samples.barycentric_weights[self.probe_samples]
        )
        self.probes = body.select_points(probe_points)
        self.landmark_probes = _subsample_points(
            self.probes.vertices, self.probe_parts, self.scale * _LANDMARK_SPACINGS
        )
        """The probes from which a nearest-point search starts."""

    def find_nearest_samples(
        self, points: Float[np.ndarray, "points 3"], parts: Int[np.ndarray, " points"]
    ) -> Int[np.ndarray, " points"]:
        """Return, for each of the rest-pose `points`, the nearest sample of its body part in `parts`."""
        return self._tree.query(points + _PART_OFFSET * parts[:, None], eps=0.2)[1]

    def pose_samples(
        self,
        joint_transforms: Float[np.ndarray, "frames 52 3 4"],
        frame_indices: Int[np.ndarray, " pairs"],
        sample_indices: Int[np.ndarray, " pairs"],
    ) -> tuple[Float[np.ndarray, "pairs 3"], Float[np.ndarray, "pairs 3"]]:
        """Return the position and the face normal of each of `sample_indices` in its entry of `frame_indices`."""
        vertex_indices = self._samples.vertex_indices[sample_indices].ravel()
        influences = self._influences.select_points(torch.from_numpy(vertex_indices))
        frame_offsets = torch.from_numpy(joint_transforms.shape[1] * frame_indices.repeat(3)[:, None])
        transforms = (
            embedding_bag(
                influences.bone_indices + frame_offsets,
                torch.from_numpy(joint_transforms).view(-1, 12),
                per_sample_weights=influences.skinning_weights,
                mode="sum",
            )
            .numpy()
            .reshape(-1, 3, 4)
        )
        vertices = np.einsum("vij,vj->vi", transforms[..., :3], self.body.vertices[vertex_indices]) + transforms[..., 3]
        corners = vertices.reshape(-1, 3, 3)
        edges = 1000 * (corners[:, 1:] - corners[:, :1])
        normals = self._winding_sign * normalize_vectors(np.cross(edges[:, 0], edges[:, 1]))
        return np.einsum("pc,pci->pi", self._samples.barycentric_weights[sample_indices], corners), normals


class PosedSkin:
    """A `Skin` in each frame of a clip. As an obstacle, its anchors are sample indices."""

    def __init__(
        self,
        skin: Skin,
        joints: Float[np.ndarray, "frames 52 3"],
        world_rotations: Float[np.ndarray, "frames 52 3 3"],
    ) -> None:
        self.skin = skin
        self.joints = joints
        self._world_rotations = world_rotations
        transforms = build_rigid_transforms(world_rotations, joints, skin.body.rest_joints)
        self._joint_transforms = np.ascontiguousarray(transforms[..., :3, :])
        self.probes: Float[np.ndarray, "frames probes 3"] = np.ascontiguousarray(
            skin.probes.pose(joints, world_rotations)
        )

    def locate_anchors(self, frame_indices: np.ndarray, anchors: np.ndarray) -> Float[np.ndarray, "pairs 3"]:
        """Return the world position of each of the samples `anchors` in its entry of `frame_indices`."""
        return self.skin.pose_samples(self._joint_transforms, frame_indices, anchors)[0]

    def _find_candidates(
        self, points: np.ndarray, max_distances: np.ndarray, landmark_probes: np.ndarray
    ) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
        """Return the frame, the point and one of `landmark_probes` for up to two body parts near each of `points`."""
        radius = _LANDMARK_RADIUS * self.skin.scale
        landmarks = torch.from_numpy(self.probes[:, landmark_probes] - self.joints[:, :1])
        relative_points = torch.from_numpy(points - self.joints[:, :1])
        coordinates = landmarks.mT.contiguous()
        box_points = relative_points.clamp(coordinates.amin(dim=2)[:, None], coordinates.amax(dim=2)[:, None])
        box_distances = (relative_points - box_points).norm(dim=2).numpy()
        frames, indices = np.nonzero((box_distances < max_distances + radius / 2) & (max_distances > 0))
        # The remaining points of each frame are packed to the front, so that one batched product serves all frames.
        close_frames, rows = np.unique(frames, return_inverse=True)
        columns = np.arange(len(frames)) - np.searchsorted(frames, frames)
        packed_points = torch.zeros(len(close_frames), columns.max(initial=0) + 1, 3)
        packed_points[rows, columns] = relative_points[frames, indices]
        distances = torch.cdist(
            packed_points, landmarks[torch.from_numpy(close_frames)], compute_mode="use_mm_for_euclid_dist"
        )
        distances = distances.numpy()[rows, columns]
        landmark_parts = self.skin.probe_parts[landmark_probes]
        thresholds = max_distances[frames, indices] + radius
        candidates = []
        for _ in range(2):
            nearest = distances.argmin(axis=1)
            nearest_distances = distances[np.arange(len(nearest)), nearest]
            mask = nearest_distances < thresholds
            frames, indices, nearest = frames[mask], indices[mask], nearest[mask]
            candidates.append((frames, indices, landmark_probes[nearest]))
            distances = np.where(landmark_parts[nearest, None] == landmark_parts, np.float32(np.inf), distances[mask])
            thresholds = np.minimum(thresholds[mask], nearest_distances[mask] + radius / 2)
        frames, indices, probes = map(np.concatenate, zip(*candidates, strict=True))
        return frames, indices, probes

    def find_nearest(
        self,
        points: Float[np.ndarray, "frames points 3"],
        max_distances: Float[np.ndarray, "frames points"],
        excluded_parts: tuple[int, ...] = (),
    ) -> Proximity:
        """Find the surface, other than `excluded_parts`, near those `points` that have positive `max_distances`.

        Each point is moved into the rest pose with the bone of a nearby landmark, so one k-d tree serves all frames.
        """
        skin = self.skin
        landmark_probes = skin.landmark_probes[~np.isin(skin.probe_parts[skin.landmark_probes], excluded_parts)]
        frame_indices, point_indices, probes = self._find_candidates(points, max_distances, landmark_probes)
        points = points[frame_indices, point_indices]
        rotations = self._world_rotations[frame_indices, skin.joints[skin.probe_samples[probes]]]
        rest_offsets = np.einsum("pi,pij->pj", points - self.probes[frame_indices, probes], rotations)
        samples = skin.find_nearest_samples(skin.probes.vertices[probes] + rest_offsets, skin.probe_parts[probes])
        surface_points, face_normals = skin.pose_samples(self._joint_transforms, frame_indices, samples)
        # A sample represents a disc. A point far beside it is at an open edge, which has no inside.
        offsets = points - surface_points
        heights = np.einsum("pi,pi->p", offsets, face_normals)
        tangents = offsets - heights[:, None] * face_normals
        tangent_lengths = np.sqrt(np.einsum("pi,pi->p", tangents, tangents))
        rim_distances = (tangent_lengths - _SAMPLE_RADIUS * skin.scale).clip(0)
        signs = np.where(-heights > rim_distances, -1, 1).astype(np.float32)
        offsets -= tangents * (1 - rim_distances / np.maximum(tangent_lengths, 1e-9))[:, None]
        distances = signs * np.hypot(heights, rim_distances)
        normals = normalize_vectors(signs[:, None] * offsets, face_normals)
        proximity = Proximity(frame_indices, point_indices, distances, normals, samples, skin.parts[samples] // 2)
        min_distances = np.full(max_distances.shape, np.inf, distances.dtype)
        np.minimum.at(min_distances, (frame_indices, point_indices), np.abs(distances))
        is_nearest = np.abs(distances) == min_distances[frame_indices, point_indices]
        return proximity.select(is_nearest & (distances < max_distances[frame_indices, point_indices]))

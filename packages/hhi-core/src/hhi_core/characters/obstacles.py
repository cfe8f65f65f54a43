"""The surfaces that a person can touch: other people, their own body, objects and the floor."""

from dataclasses import dataclass
from typing import Protocol

import numpy as np
from jaxtyping import Float

from hhi_core.characters.skin import PosedSkin, Proximity, Segment
from hhi_core.geometry.surface import surface_of
from hhi_core.motion import Y_AXIS, RigidObject, normalize_vectors

Points = Float[np.ndarray, "frames points 3"]
Distances = Float[np.ndarray, "frames points"]

IMMOVABLE_SEGMENT = len(Segment)


class Obstacle(Protocol):
    """A surface that moves through the frames of a clip."""

    def find_nearest(self, points: Points, max_distances: Distances) -> Proximity:
        """Find the nearest surface point of each of `points` within its `max_distances`. A limit of 0 skips a point."""

    def locate_anchors(self, frame_indices: np.ndarray, anchors: np.ndarray) -> Float[np.ndarray, "pairs 3"]:
        """Return the world position of each of `anchors` in its entry of `frame_indices`."""


@dataclass(frozen=True)
class FloorObstacle:
    """The plane y = 0. Its anchors are world points, which `locate_anchors` scales by `scale` about the origin."""

    scale: float = 1.0

    def find_nearest(self, points: Points, max_distances: Distances) -> Proximity:
        indices = np.nonzero((points[..., 1] < max_distances) & (max_distances > 0))
        points = points[indices]
        segments = np.full(len(points), IMMOVABLE_SEGMENT)
        return Proximity(*indices, points[:, 1], np.tile(Y_AXIS, (len(points), 1)), points * [1, 0, 1], segments)

    def locate_anchors(self, frame_indices: np.ndarray, anchors: np.ndarray) -> Float[np.ndarray, "pairs 3"]:
        return self.scale * anchors


@dataclass(frozen=True)
class ObjectObstacle:
    """The surface of `rigid_object`. Its anchors are points in the object's frame."""

    rigid_object: RigidObject

    def find_nearest(self, points: Points, max_distances: Distances) -> Proximity:
        surface = surface_of(self.rigid_object.mesh)
        local_points = self.rigid_object.to_local(points)
        box_distances = np.maximum(surface.bounds[0] - local_points, local_points - surface.bounds[1]).max(axis=-1)
        indices = np.nonzero((box_distances < max_distances) & (max_distances > 0))
        distances, anchors = surface.query(local_points[indices])
        local_normals = normalize_vectors(np.sign(distances)[:, None] * (local_points[indices] - anchors))
        normals = np.matvec(self.rigid_object.rotations[indices[0]], local_normals)
        proximity = Proximity(*indices, distances, normals, anchors, np.full(len(anchors), IMMOVABLE_SEGMENT))
        return proximity.select(distances < max_distances[indices])

    def locate_anchors(self, frame_indices: np.ndarray, anchors: np.ndarray) -> Float[np.ndarray, "pairs 3"]:
        return self.rigid_object.select_frames(frame_indices).to_world(anchors[:, None])[:, 0]


@dataclass(frozen=True)
class OwnBodyObstacle:
    """`posed_skin` as an obstacle for its own hands and forearms. The points of a query must be its probes."""

    posed_skin: PosedSkin

    def find_nearest(self, points: Points, max_distances: Distances) -> Proximity:
        proximities = []
        for side_index in range(2):
            arm_parts = tuple(2 * segment + side_index for segment in range(Segment.UPPER_ARM + 1))
            probes = np.flatnonzero(np.isin(self.posed_skin.skin.probe_parts, arm_parts[:2]))[::2]
            proximity = self.posed_skin.find_nearest(points[:, probes], max_distances[:, probes], arm_parts)
            proximities.append(proximity._replace(point_indices=probes[proximity.point_indices]))
        return Proximity(*map(np.concatenate, zip(*proximities, strict=True)))

    def locate_anchors(self, frame_indices: np.ndarray, anchors: np.ndarray) -> Float[np.ndarray, "pairs 3"]:
        return self.posed_skin.locate_anchors(frame_indices, anchors)

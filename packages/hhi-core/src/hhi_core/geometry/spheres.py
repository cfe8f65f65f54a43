"""Approximation of a body by skinned spheres, for fast collision detection between bodies."""

from dataclasses import dataclass

import numpy as np
from jaxtyping import Bool, Float, Int
from scipy.spatial import KDTree

from hhi_core.body import Body
from hhi_core.motion.skeleton import BODY_JOINT_COUNT, JOINT_INDEX

_MAX_SPHERE_COUNT = 180
# A sphere covers the surface points within this many metres of it. Its final radius is enlarged by half as much.
_COVERAGE_TOLERANCE = 0.008
_SAMPLE_SPACING = 0.03
_FINGER_SAMPLE_SPACING = 0.02
_MIN_RADIUS = 0.005
_MAX_PROTRUSION = 0.002
# The number of rows of a pairwise matrix that are computed at once, so that the temporary arrays fit in the CPU cache.
_BLOCK_ROW_COUNT = 64


@dataclass(frozen=True, eq=False)
class CollisionSpheres:
    """Spheres that approximate a body: `centers` is a skinned body without faces, and `radii` are in metres."""

    centers: Body
    radii: Float[np.ndarray, " spheres"]


def subsample_vertices(body: Body, spacing: float, finger_spacing: float) -> Int[np.ndarray, " samples"]:
    """Return the indices of vertices of `body` about `spacing` metres apart, or `finger_spacing` on the fingers."""
    finger_mask = body.weights[:, BODY_JOINT_COUNT:].sum(axis=1) > 0.2
    cell_coordinates = np.rint(body.vertices / np.where(finger_mask, finger_spacing, spacing)[:, None]).astype(np.int64)
    return np.unique(cell_coordinates @ [1 << 41, 1 << 21, 2] + finger_mask, return_index=True)[1]


def _compute_squared_distances(
    centers: Float[np.ndarray, "centers 3"], points: Float[np.ndarray, "points 3"]
) -> Float[np.ndarray, "centers points"]:
    return np.maximum((centers**2).sum(axis=1)[:, None] + (points**2).sum(axis=1) - 2 * centers @ points.T, 0)


def _list_row_blocks(row_count: int) -> list[slice]:
    return [slice(start, start + _BLOCK_ROW_COUNT) for start in range(0, row_count, _BLOCK_ROW_COUNT)]


def _compute_inscribed_radii(
    body: Body, points: Float[np.ndarray, "points 3"], normals: Float[np.ndarray, "points 3"]
) -> Float[np.ndarray, " points"]:
    """Compute the radius of the largest sphere inside `body` that is tangent to its surface at each of `points`."""
    # The sphere that is tangent to the surface at p and passes through q has the radius |p - q|² / 2 n·(p - q).
    max_curvatures = []
    for rows in _list_row_blocks(len(points)):
        depths = np.vecdot(points[rows], normals[rows])[:, None] - normals[rows] @ points.T
        squared_distances = _compute_squared_distances(points[rows], points)
        max_curvatures.append(((depths - _MAX_PROTRUSION) / (squared_distances + 1e-6)).max(axis=1))
    radii = 0.5 / np.maximum(np.concatenate(max_curvatures), 1)
    # A sphere may still protrude between the sampled points, especially on a finger, so shrink it against all the
    # vertices. The head is excluded because of its cavities.
    vertex_tree = KDTree(body.vertices[body.weights[:, JOINT_INDEX["head"]] < 0.5])
    for _ in range(3):
        chords = points - vertex_tree.data[vertex_tree.query(points - radii[:, None] * normals)[1]]
        curvatures = (np.vecdot(chords, normals) - _MAX_PROTRUSION) / (np.vecdot(chords, chords) + 1e-6)
        radii = (0.5 / np.maximum(curvatures, 0.5 / radii)).astype(np.float32)
    return radii


def _solve_greedy_cover(coverage: Bool[np.ndarray, "spheres points"]) -> list[np.intp]:
    """Return the indices of up to `_MAX_SPHERE_COUNT` spheres, each covering the most points not yet covered."""
    coverage_by_point = np.ascontiguousarray(coverage.T)
    gains = coverage_by_point.sum(axis=0, dtype=np.int32)
    uncovered_mask = np.ones(coverage.shape[1], bool)
    sphere_indices = []
    while len(sphere_indices) < _MAX_SPHERE_COUNT and gains.max() > 0:
        sphere_indices.append(gains.argmax())
        newly_covered_mask = uncovered_mask & coverage[sphere_indices[-1]]
        gains -= coverage_by_point[newly_covered_mask].sum(axis=0, dtype=np.int32)
        uncovered_mask &= ~newly_covered_mask
    return sphere_indices


def fit_collision_spheres(body: Body) -> CollisionSpheres:
    """Select, among the maximal inscribed spheres of `body`, those that together cover the most surface."""
    vertex_indices = subsample_vertices(body, _SAMPLE_SPACING, _FINGER_SAMPLE_SPACING)
    points = body.vertices[vertex_indices]
    normals = body.normals[vertex_indices].astype(np.float32)
    radii = _compute_inscribed_radii(body, points, normals)
    valid_mask = (radii >= _MIN_RADIUS) & (radii < 0.3)
    centers = (points - radii[:, None] * normals)[valid_mask]
    radii = radii[valid_mask]

    coverage = np.concatenate(
        [
            _compute_squared_distances(centers[rows], points) < (radii[rows, None] + _COVERAGE_TOLERANCE) ** 2
            for rows in _list_row_blocks(len(centers))
        ]
    )
    sphere_indices = _solve_greedy_cover(coverage)
    skinning_weights = coverage[sphere_indices].astype(np.float32) @ body.weights[vertex_indices]
    skinning_weights /= skinning_weights.sum(axis=1, keepdims=True)
    skinned_centers = Body(centers[sphere_indices], body.faces[:0], skinning_weights, body.rest_joints)
    return CollisionSpheres(skinned_centers, radii[sphere_indices] + _COVERAGE_TOLERANCE / 2)

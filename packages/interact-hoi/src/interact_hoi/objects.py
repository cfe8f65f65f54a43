"""Built-in objects, object loading and upright orientation. Units are metres, +Y is up and +Z is the front."""

import os
from collections.abc import Callable
from functools import lru_cache
from pathlib import Path
from typing import TYPE_CHECKING

import numpy as np
from jaxtyping import Float

from hhi_core.files import PathLike
from hhi_core.geometry import MeshKey, MeshUnit, check_mesh, read_mesh, sample_mesh_points
from hhi_core.motion import Y_AXIS, heading_to_rotmat
from hhi_core.settings import require

if TYPE_CHECKING:
    from trimesh import Trimesh

SAMPLE_INDICES_KEY = "interact_sample_indices"
"""The `Trimesh.metadata` key of the vertex indices that a dataset specifies as the sample points."""
_MIN_CHAIR_HEIGHT = 0.5
_MIN_BACKREST_OFFSET = 0.2
"""The horizontal offset of a chair's upper quarter from its centre, as a fraction of the chair's depth."""
_MIN_UPRIGHT_COSINE = np.cos(np.radians(8))


def build_box_mesh(*box_bounds: tuple[float, ...]) -> "Trimesh":
    """Concatenate the axis-aligned boxes in `box_bounds`, each (min x, min y, min z, max x, max y, max z)."""
    import trimesh

    first_box, *other_boxes = (trimesh.creation.box(bounds=np.reshape(bounds, (2, 3))) for bounds in box_bounds)
    return sum(other_boxes, first_box)


def _make_leg_bounds(half_width: float, thickness: float, height: float) -> list[tuple[float, ...]]:
    return [
        (x, 0, z, x + thickness, height, z + thickness)
        for x in (-half_width, half_width - thickness)
        for z in (-half_width, half_width - thickness)
    ]


def revolve_profile(*profile: tuple[float, float]) -> "Trimesh":
    """Revolve `profile`, a sequence of (radius, height) pairs, about the Y axis."""
    import trimesh

    mesh = trimesh.creation.revolve(profile, sections=32)
    return trimesh.Trimesh(mesh.vertices[:, [1, 2, 0]], mesh.faces, process=False)


BUILT_IN_OBJECTS: "dict[str, Callable[[], Trimesh]]" = {
    "box": lambda: build_box_mesh((-0.19, 0, -0.165, 0.19, 0.34, 0.165)),
    "suitcase": lambda: build_box_mesh((-0.2, 0, -0.11, 0.2, 0.52, 0.11)),
    "table": lambda: build_box_mesh((-0.275, 0.41, -0.275, 0.275, 0.45, 0.275), *_make_leg_bounds(0.275, 0.05, 0.41)),
    "chair": lambda: build_box_mesh(
        (-0.21, 0.42, -0.21, 0.21, 0.46, 0.21),
        (-0.21, 0.46, -0.21, 0.21, 0.88, -0.17),
        *_make_leg_bounds(0.21, 0.04, 0.42),
    ),
    "bin": lambda: revolve_profile((0, 0), (0.12, 0), (0.15, 0.33), (0.14, 0.33), (0.11, 0.01), (0, 0.01)),
}


def load_object(mesh_source: "PathLike | Trimesh", unit: MeshUnit | None = None) -> "tuple[str, Trimesh]":
    """Return the name and mesh of `mesh_source`: a built-in name, a mesh file in `unit`, or a mesh in metres."""
    if not isinstance(mesh_source, str | os.PathLike):
        check_mesh(mesh_source, "the object")
        return "object", mesh_source
    if Path(mesh_source).suffix or Path(mesh_source).is_file():
        return Path(mesh_source).stem, read_mesh(mesh_source, unit)
    name = str(mesh_source).lower()
    require(
        name in BUILT_IN_OBJECTS,
        f"there is no object {str(mesh_source)!r}; give a mesh file or one of {', '.join(BUILT_IN_OBJECTS)}",
    )
    return name, BUILT_IN_OBJECTS[name]()


def compute_vertex_mean(mesh: "Trimesh") -> Float[np.ndarray, "3"]:
    """Return the mean vertex of `mesh`, which is the origin of the object's frame in the features."""
    return np.asarray(mesh.vertices).mean(axis=0)


@lru_cache(maxsize=64)
def _sample_centered_points(mesh_key: MeshKey) -> Float[np.ndarray, "340 3"]:
    return (sample_mesh_points(mesh_key.mesh) - compute_vertex_mean(mesh_key.mesh)).astype(np.float32)


def get_centered_sample_points(mesh: "Trimesh") -> Float[np.ndarray, "340 3"]:
    """Return the sample points of `mesh` relative to its vertex mean. Sampling is cached per mesh."""
    if indices := mesh.metadata.get(SAMPLE_INDICES_KEY):
        return (np.asarray(mesh.vertices)[indices] - compute_vertex_mean(mesh)).astype(np.float32)
    return _sample_centered_points(MeshKey.from_mesh(mesh))


def _estimate_up_direction(points: Float[np.ndarray, "points 3"]) -> Float[np.ndarray, "3"]:
    from scipy.spatial import ConvexHull

    # Qhull's QJ option perturbs the input, so that a planar object also has a hull.
    hull = ConvexHull(points - points.mean(axis=0), qhull_options="QJ")
    normals = hull.equations[:, :3]
    facet_distances = -hull.equations[:, 3]
    support_facet_index = np.argmax(-normals[:, 1] / facet_distances)
    return Y_AXIS if -normals[support_facet_index, 1] > _MIN_UPRIGHT_COSINE else -normals[facet_distances.argmin()]


def compute_upright_rotation(
    points: Float[np.ndarray, "points 3"], up_direction: Float[np.ndarray, "3"] | None = None
) -> Float[np.ndarray, "3 3"]:
    """Return the rotation that orients `points` upright, with the longer horizontal side along X.

    Without `up_direction`, an object that rests with +Y up keeps that axis, and any other is placed on its most stable
    side.
    """
    from scipy.spatial.transform import Rotation

    if up_direction is None:
        up_direction = _estimate_up_direction(points)
    tilt = Rotation.align_vectors(Y_AXIS, up_direction)[0]
    candidate_rotmats = (
        Rotation.from_rotvec(np.radians(np.arange(0, 180, 3))[:, None] * Y_AXIS).as_matrix() @ tilt.as_matrix()
    )
    width, _, depth = np.ptp(candidate_rotmats @ points.T, axis=-1).T
    # The penalty factor of 2 selects the orientation whose longer side is along X.
    footprint_costs = np.round(width * depth * (1 + (depth > width + 1e-4)), 5)
    return candidate_rotmats[np.argmin(footprint_costs)].astype(np.float32)


def compute_initial_rotation(
    points: Float[np.ndarray, "points 3"], up_direction: Float[np.ndarray, "3"] | None = None
) -> Float[np.ndarray, "3 3"]:
    """Return the rotation of an object in the first frame of a prompt task: upright, and with any backrest at -Z."""
    upright_rotmat = compute_upright_rotation(points, up_direction)
    upright_points = points @ upright_rotmat.T
    extents = np.ptp(upright_points, axis=0)
    unit_points = (upright_points - upright_points.min(axis=0)) / extents.clip(min=1e-6) - 0.5
    if extents[1] < _MIN_CHAIR_HEIGHT:
        return upright_rotmat
    x, _, z = unit_points[unit_points[:, 1] > 0.25].mean(axis=0)
    if np.hypot(x, z) < _MIN_BACKREST_OFFSET:
        return upright_rotmat
    heading = np.degrees(np.arctan2(-x * extents[0], -z * extents[2]))
    # The sides of the bounding box give a more accurate heading, unless the base is round.
    axis_heading = 90 * np.round(heading / 90)
    heading = axis_heading if abs(heading - axis_heading) < 20 else heading
    return (heading_to_rotmat(np.radians(-heading)) @ upright_rotmat).astype(np.float32)

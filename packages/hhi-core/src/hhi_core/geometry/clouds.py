"""InterAct's point cloud operations: nearest vertices and basis point sets. They are batched and differentiable.

The official models and metrics are defined in these terms. For point-to-triangle distances see `surface` and `field`.
"""

import math
from typing import NamedTuple

import numpy as np
import torch
import torch.nn.functional as F
from jaxtyping import Float, Int
from torch import Tensor

_MAX_PAIRS_PER_CHUNK = 2**22


@torch.no_grad()
def find_nearest_indices(
    points: Float[Tensor, "*#batch points 3"], cloud: Float[Tensor, "*#batch cloud_points 3"]
) -> Int[Tensor, "*batch points"]:
    """Return the index of the nearest neighbor in `cloud` of each of `points`."""
    # `torch.broadcast_shapes` imports SymPy, which is slow.
    pairs_per_point = math.prod(np.broadcast_shapes(points.shape[:-2], cloud.shape[:-2])) * cloud.shape[-2]
    # The matrix-product form of cdist loses the precision that distinguishes nearly equidistant neighbors.
    return torch.cat(
        [
            torch.cdist(chunk, cloud, compute_mode="donot_use_mm_for_euclid_dist").argmin(-1)
            for chunk in points.split(max(1, _MAX_PAIRS_PER_CHUNK // pairs_per_point), dim=-2)
        ],
        dim=-1,
    )


def gather_points(
    cloud: Float[Tensor, "*#batch cloud_points 3"], indices: Int[Tensor, "*batch points"]
) -> Float[Tensor, "*batch points 3"]:
    """Return the points of `cloud` at `indices`, broadcasting the batch axes of `cloud`."""
    return cloud.expand(*indices.shape[:-1], -1, -1).take_along_dim(indices[..., None], dim=-2)


def gather_neighbors(
    features: Float[Tensor, "batch points channels"], indices: Int[Tensor, "batch *samples"]
) -> Float[Tensor, "batch *samples channels"]:
    """Return the `features` of the points at `indices`, which may have any number of axes after the batch axis."""
    return features.take_along_dim(indices.flatten(1)[..., None], dim=1).unflatten(1, indices.shape[1:])


def compute_vertex_normals(
    vertices: Float[Tensor, "*batch vertices 3"], faces: Int[Tensor, "faces 3"]
) -> Float[Tensor, "*batch vertices 3"]:
    """Compute unit normals at `vertices` as the area-weighted mean of the normals of the adjacent `faces`."""
    a, b, c = (vertices.index_select(-2, corner_indices) for corner_indices in faces.T)
    area_weighted_normals = torch.linalg.cross(b - a, c - a).repeat_interleave(3, dim=-2)
    return F.normalize(torch.zeros_like(vertices).index_add(-2, faces.flatten(), area_weighted_normals), dim=-1)


class NearestVertex(NamedTuple):
    """The nearest mesh vertex of each query point."""

    distances: Float[Tensor, "*batch points"]
    """Signed distances, negative where the offset points against the vertex normal."""
    indices: Int[Tensor, "*batch points"]
    offsets: Float[Tensor, "*batch points 3"]
    """The query point minus its nearest vertex."""


def nearest_vertex(
    points: Float[Tensor, "*#batch points 3"],
    vertices: Float[Tensor, "*#batch vertices 3"],
    faces: Int[Tensor, "faces 3"],
) -> NearestVertex:
    """Compute InterAct's signed distance from `points` to the nearest of `vertices`, not to the nearest triangle."""
    indices = find_nearest_indices(points, vertices)
    offsets = points - gather_points(vertices, indices)
    signs = (gather_points(compute_vertex_normals(vertices, faces), indices) * offsets).sum(-1).sign()
    return NearestVertex(offsets.norm(dim=-1) * signs, indices, offsets)


def sample_basis_points(point_count: int) -> Float[Tensor, "basis_points 3"]:
    """Sample points uniformly in the unit ball. A `point_count` of 1024 or 128 gives the published bases."""
    rng = np.random.RandomState(13)
    directions = rng.standard_normal((point_count, 3))
    radii = np.cbrt(rng.uniform(size=(point_count, 1)))
    return torch.from_numpy(directions / np.linalg.norm(directions, axis=1, keepdims=True) * radii).float()


def basis_code(
    cloud: Float[Tensor, "*batch cloud_points 3"], count: int = 1024
) -> Float[Tensor, "*batch basis_points 3"]:
    """Return the offset from each of `count` basis points to its nearest neighbor in `cloud`, without rescaling."""
    basis = sample_basis_points(count).to(cloud)
    return gather_points(cloud, find_nearest_indices(basis, cloud)) - basis


def frame_codes(
    points: Float[Tensor, "*batch points 3"], rotations: Float[Tensor, "*batch frames 3 3"], count: int = 128
) -> Float[Tensor, "*batch frames basis_points 3"]:
    """Return the `basis_code` of an object's `points` under each of `rotations`.

    The basis translates with the object, so the code depends only on shape and orientation.
    """
    return basis_code(points[..., None, :, :] @ rotations.mT, count)

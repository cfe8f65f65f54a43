"""Contact between two bodies, as DHVAE defines it: their voxelized surfaces share a cell."""

from collections.abc import Iterator
from itertools import combinations

import numpy as np
from jaxtyping import Float, Int

from hhi_core.body import Body, load_open_body
from hhi_core.errors import InputError
from hhi_core.geometry.grid import VOXEL_SIZE, Mesh
from hhi_core.motion import STANDARD_SKELETON, Motion

# Upper bound, in metres, on the distance from a surface point of the body to its nearest joint.
_MAX_SURFACE_JOINT_DISTANCE = 0.27
_FRAME_CHUNK_SIZE = 16


def _compute_cell_keys(points: Float[np.ndarray, "*points 3"], voxel_size: float) -> Int[np.ndarray, " cells"]:
    """Return the unique integer keys of the cells `round(points / voxel_size)`. 20 bits per axis span kilometres."""
    return np.unique(np.rint(points.reshape(-1, 3) / voxel_size).astype(np.int64) @ [1 << 40, 1 << 20, 1])


def _voxelize_surface(triangles: Float[np.ndarray, "faces 3 3"], voxel_size: float) -> Int[np.ndarray, " cells"]:
    """Return the cell keys of the vertices of `triangles`, subdivided until no edge exceeds `voxel_size / 2`."""
    max_edge_lengths = np.linalg.norm(triangles - np.roll(triangles, 1, axis=1), axis=-1).max(axis=1)
    subdivision_levels = np.ceil(np.log2(np.maximum(max_edge_lengths / (voxel_size / 2), 1))).astype(int)
    cell_keys = [np.empty(0, dtype=np.int64)]
    for level_index in np.unique(subdivision_levels):
        n = 2**level_index
        barycentric_coordinates = np.array([(i, j, n - i - j) for i in range(n + 1) for j in range(n + 1 - i)]) / n
        cell_keys.append(
            _compute_cell_keys(barycentric_coordinates @ triangles[subdivision_levels == level_index], voxel_size)
        )
    return np.concatenate(cell_keys)


def _cull_faces(mesh: Mesh, points: Float[np.ndarray, "points 3"], margin: float) -> Mesh:
    """Return `mesh` without the faces that lie outside the bounding box of `points` expanded by `margin`."""
    vertices, faces = mesh
    transposed_points = np.ascontiguousarray(points.T)
    lower_bounds = transposed_points.min(axis=1, initial=np.inf) - margin
    upper_bounds = transposed_points.max(axis=1, initial=-np.inf) + margin
    # Cohen-Sutherland outcodes: one bit per side of the box. A face is outside if its three vertices share a bit.
    outcodes = np.concatenate([vertices < lower_bounds, vertices > upper_bounds], axis=1) @ (
        1 << np.arange(6, dtype=np.uint8)
    )
    return vertices, faces[(outcodes[faces[:, 0]] & outcodes[faces[:, 1]] & outcodes[faces[:, 2]]) == 0]


def has_surface_contact(mesh_a: Mesh, mesh_b: Mesh, voxel_size: float = VOXEL_SIZE) -> bool:
    """Return whether the voxelized surfaces of `mesh_a` and `mesh_b` share a cell of side `voxel_size` metres."""
    points = mesh_b[0]
    # Cull each mesh in turn against the bounding box of the remaining faces of the other.
    for _ in range(4):
        vertices, faces = _cull_faces(mesh_a, points, voxel_size)
        if not len(faces):
            return False
        mesh_a = mesh_b
        mesh_b = (vertices, faces)
        points = vertices[faces.ravel()]
    cell_keys = [_voxelize_surface(vertices[faces], voxel_size) for vertices, faces in (mesh_a, mesh_b)]
    return bool(np.isin(cell_keys[0], cell_keys[1]).any())


def iter_contact_candidates(motion: Motion) -> Iterator[tuple[int, Mesh, Mesh]]:
    """Yield the frame index and both posed meshes of each possible contact between two people of `motion`."""
    if motion.num_people < 2:
        raise InputError(f"contact requires 2 people, not {motion.num_people}; give a file for each person")
    motion = motion.retarget()
    for pair in combinations(range(motion.num_people), 2):
        yield from _iter_pair_candidates(motion.select(*pair))


def _iter_pair_candidates(motion: Motion) -> Iterator[tuple[int, Mesh, Mesh]]:
    """Yield the candidates of the two-person clip `motion`, nearest first."""
    from scipy.spatial.distance import cdist

    bodies = [load_open_body().resize_to_skeleton(rest_joints) for rest_joints in motion.rest_joints]
    min_joint_distances = np.array([cdist(*joints).min() for joints in zip(*motion.joints, strict=True)])
    candidate_frames = np.argsort(min_joint_distances)[
        : np.count_nonzero(min_joint_distances < 2 * _MAX_SURFACE_JOINT_DISTANCE)
    ]
    for start in range(0, len(candidate_frames), _FRAME_CHUNK_SIZE):
        frame_indices = candidate_frames[start : start + _FRAME_CHUNK_SIZE]
        posed_vertices = map(
            Body.pose,
            bodies,
            motion.joints[:, frame_indices],
            STANDARD_SKELETON.to_world(motion.rotations[:, frame_indices]),
            strict=True,
        )
        for frame_index, vertices_a, vertices_b in zip(frame_indices.tolist(), *posed_vertices, strict=True):
            yield frame_index, (vertices_a, bodies[0].faces), (vertices_b, bodies[1].faces)


def has_contact(motion: Motion) -> bool:
    """Return whether the open bodies of any two people in `motion` are in contact in any frame."""
    return any(has_surface_contact(mesh_a, mesh_b) for _, mesh_a, mesh_b in iter_contact_candidates(motion))

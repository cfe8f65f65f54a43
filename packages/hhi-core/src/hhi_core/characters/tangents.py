"""Vertex tangents for normal-mapped meshes that were exported without them."""

import numpy as np
from jaxtyping import Float, Int

from hhi_core.motion.rotations import build_orthonormal_basis


def compute_tangents(
    positions: Float[np.ndarray, "vertices 3"],
    normals: Float[np.ndarray, "vertices 3"],
    uvs: Float[np.ndarray, "vertices 2"],
    faces: Int[np.ndarray, "faces 3"],
) -> Float[np.ndarray, "vertices 4"]:
    """Return glTF tangents: the unit direction of increasing u, and the handedness of the tangent frame."""
    edges, uv_edges = (values[faces[:, 1:]].astype(np.float64) - values[faces[:, :1]] for values in (positions, uvs))
    (du1, dv1), (du2, dv2) = np.moveaxis(uv_edges[..., None], 0, -2)
    signs = np.sign(du1 * dv2 - du2 * dv1)
    face_directions = signs * np.hstack([dv2 * edges[:, 0] - dv1 * edges[:, 1], du1 * edges[:, 1] - du2 * edges[:, 0]])
    directions = np.stack(
        [np.bincount(faces.ravel(), values.repeat(3), len(positions)) for values in face_directions.T], axis=1
    )
    directions /= np.maximum(np.abs(directions).max(axis=1, keepdims=True), 1e-30)
    frames = build_orthonormal_basis(normals.astype(np.float64), directions[:, :3])
    # In glTF, v increases downwards, whereas the bitangent points up.
    handedness = np.where(np.vecdot(frames[..., 2], directions[:, 3:]) > 0, -1, 1)
    return np.column_stack([frames[..., 1], handedness])

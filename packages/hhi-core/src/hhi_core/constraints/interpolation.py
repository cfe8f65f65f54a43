"""Smooth interpolation in time of corrections that are known in some frames."""

import numpy as np
from jaxtyping import Float, Int
from scipy import sparse
from scipy.sparse.linalg import splu


def build_difference_matrix(frame_count: int, order: int) -> sparse.csr_array:
    """Return the matrix that takes the finite differences of `order` of a signal of `frame_count` frames."""
    matrix = sparse.eye_array(frame_count, format="csr")
    for _ in range(order):
        matrix = matrix[1:] - matrix[:-1]
    return matrix


def spread_offsets(
    frames: Int[np.ndarray, " known"], offsets: Float[np.ndarray, "known *shape"], frame_count: int, decay_frames: float
) -> Float[np.ndarray, "frames *shape"]:
    """Return the smoothest signal that equals `offsets` in `frames` and decays to zero away from them.

    The decay is critically damped, with the time constant `decay_frames`. Offsets of a repeated frame are averaged.
    """
    flat_offsets = np.zeros((frame_count, offsets[0].size))
    np.add.at(flat_offsets, frames, offsets.reshape(len(frames), -1))
    counts = np.bincount(frames, minlength=frame_count)
    flat_offsets /= counts.clip(min=1)[:, None]
    if len(free_frames := np.flatnonzero(counts == 0)):
        differences = build_difference_matrix(frame_count, 1)
        operator = sparse.eye_array(frame_count) + decay_frames**2 * differences.T @ differences
        free_rows = (operator @ operator).tocsr()[free_frames]
        flat_offsets[free_frames] = splu(free_rows[:, free_frames].tocsc()).solve(-(free_rows @ flat_offsets))
    return flat_offsets.reshape(frame_count, *offsets.shape[1:])

"""Build and measure rotations in NumPy. Matrices act on column vectors, and leading axes broadcast."""

from collections.abc import Callable
from typing import TYPE_CHECKING, Any

import numpy as np
from jaxtyping import Float

from hhi_core.errors import InputError

if TYPE_CHECKING:
    from scipy.spatial.transform import Rotation

Vectors = Float[np.ndarray, "*batch 3"]
Rotations = Float[np.ndarray, "*batch 3 3"]

X_AXIS, Y_AXIS, Z_AXIS = np.eye(3)


def normalize_vectors(vectors: Vectors, fallback: Vectors | Callable[[], Vectors] = Y_AXIS) -> Vectors:
    """Return `vectors` at unit length. `fallback`, or its return value, replaces those shorter than 1e-7."""
    norms = np.sqrt(np.einsum("...i,...i", vectors, vectors))[..., None]
    if (nonzero_mask := norms > 1e-7).all():
        return vectors / norms
    return np.where(
        nonzero_mask, vectors / np.maximum(norms, 1e-7), fallback if isinstance(fallback, np.ndarray) else fallback()
    )


def _compute_perpendicular(direction: Vectors) -> Vectors:
    return normalize_vectors(np.cross(direction, X_AXIS), Z_AXIS)


def _build_reflection_matrix(normal: Vectors) -> Rotations:
    return np.eye(3) - 2 * normal[..., :, None] * normal[..., None, :]


def compute_swing_rotation(source_vectors: Vectors, target_vectors: Vectors) -> Rotations:
    """Return the minimal rotation from `source_vectors` to `target_vectors`, or the identity for a zero target."""
    source_vectors = normalize_vectors(source_vectors)
    bisector = normalize_vectors(
        source_vectors + normalize_vectors(target_vectors, source_vectors),
        lambda: _compute_perpendicular(source_vectors),
    )
    return _build_reflection_matrix(bisector) @ _build_reflection_matrix(source_vectors)


def build_orthonormal_basis(x_direction: Vectors, y_direction: Vectors) -> Rotations:
    """Return the rotation that maps X to `x_direction` and Y as close as possible to `y_direction`."""
    x = normalize_vectors(x_direction)
    z = normalize_vectors(np.cross(x, y_direction), lambda: _compute_perpendicular(x))
    return np.stack(np.broadcast_arrays(x, np.cross(z, x), z), axis=-1)


def compute_alignment_rotation(
    source_vectors: tuple[Vectors, Vectors], target_vectors: tuple[Vectors, Vectors]
) -> Rotations:
    """Return the rotation that aligns `source[0]` with `target[0]`, and `source[1]` most closely with `target[1]`."""
    return build_orthonormal_basis(*target_vectors) @ build_orthonormal_basis(*source_vectors).mT


def heading_to_rotmat(headings: Float[np.ndarray, "*batch"]) -> Rotations:
    """Return the rotations about Y by `headings`, in radians from +Z towards +X."""
    cos, sin, zeros = np.cos(headings), np.sin(headings), np.zeros_like(headings)
    return np.stack([cos, zeros, sin, zeros, zeros + 1, zeros, -sin, zeros, cos], axis=-1).reshape(*zeros.shape, 3, 3)


def find_nearest_axis(vector: Float[np.ndarray, "3"]) -> Float[np.ndarray, "3"]:
    """Return the signed coordinate axis (±X, ±Y or ±Z) with the smallest angle to `vector`."""
    axis_index = np.abs(vector).argmax()
    return np.eye(3)[axis_index] * np.copysign(1, vector[axis_index])


def measure_angle(first_direction: Vectors, second_direction: Vectors) -> Float[np.ndarray, "*batch"]:
    """Return the angle between `first_direction` and `second_direction`, in degrees."""
    return np.degrees(
        np.arccos(np.vecdot(normalize_vectors(first_direction), normalize_vectors(second_direction)).clip(-1, 1))
    )


def measure_rotation_angle(rotations: Rotations) -> Float[np.ndarray, "*batch"]:
    """Return the angle of each of `rotations`, in degrees."""
    return np.degrees(np.arccos(((np.trace(rotations, axis1=-2, axis2=-1) - 1) / 2).clip(-1, 1)))


def measure_twist(rotations: Rotations, axis: Float[np.ndarray, "3"]) -> Float[np.ndarray, "*batch"]:
    """Return the signed twist of `rotations` about the unit vector `axis` (swing-twist decomposition), in degrees."""
    normal = _compute_perpendicular(axis)
    twisted_normal = np.matvec(compute_swing_rotation(rotations @ axis, axis), rotations @ normal)
    return np.degrees(np.arctan2(twisted_normal @ np.cross(axis, normal), twisted_normal @ normal))


def compute_determinants(matrices: Rotations) -> Float[np.ndarray, "*batch"]:
    """Return the determinants of `matrices`, as the scalar triple product of their columns."""
    x, y, z = np.moveaxis(matrices, -1, 0)
    return np.vecdot(np.cross(x, y), z)


def rotmat_to_scipy_rotation(matrices: Rotations) -> "Rotation":
    """Convert orthonormal `matrices` to a SciPy `Rotation`. Raise `InputError` for a reflection or a scaling.

    SciPy's own validation computes an SVD of each float32 matrix, which is 20 times slower.
    """
    from scipy.spatial.transform import Rotation

    if (np.abs(compute_determinants(matrices) - 1) > 0.1).any():
        raise InputError("the clip is reflected or scaled; give moved() only a rotation, and reflect with mirror()")
    return Rotation.from_matrix(matrices, assume_valid=True)


def slerp(
    start_rotmats: Rotations, end_rotmats: Rotations, interpolation_weight: Float[np.ndarray, "*#batch"]
) -> Rotations:
    """Interpolate spherically from `start_rotmats` (`interpolation_weight` 0) to `end_rotmats` (1)."""
    # SciPy's annotation for a product of rotations includes NotImplemented.
    start_rotation: Any = rotmat_to_scipy_rotation(start_rotmats)
    relative_rotvecs = (start_rotation.inv() * rotmat_to_scipy_rotation(end_rotmats)).as_rotvec()
    return (start_rotation * start_rotation.from_rotvec(relative_rotvecs * interpolation_weight[..., None])).as_matrix()

"""Object properties that all viewers use: extent, movement, color and contact points."""

from collections.abc import Sequence
from itertools import product

import numpy as np
from jaxtyping import Bool, Float, Int

from hhi_core.body import Body
from hhi_core.motion.clip import Motion
from hhi_core.motion.objects import RigidObject
from hhi_core.viewer.palette import MOVING_OBJECT_COLOR, STATIC_OBJECT_COLOR, Color

_DIRECTIONS = np.array([direction for direction in product((-1, 0, 1), repeat=3) if any(direction)])
# The displacement, in metres, above which an object counts as moving. Tracking noise on furniture is smaller.
_MIN_DISPLACEMENT = 0.03


def find_extreme_indices(vertices: Float[np.ndarray, "vertices 3"]) -> Int[np.ndarray, " 26"]:
    """Return the indices of the support points of `vertices` along 26 directions."""
    return (_DIRECTIONS @ vertices.T).argmax(axis=1)


def find_extreme_vertices(rigid_object: RigidObject) -> Float[np.ndarray, "26 3"]:
    """Return the support vertices of `rigid_object` along 26 directions, in the mesh's local frame."""
    vertices = np.asarray(rigid_object.mesh.vertices)
    return vertices[find_extreme_indices(vertices)]


def is_moving(rigid_object: RigidObject) -> bool:
    """Return whether a bounding box corner of `rigid_object` moves by more than the tracking noise."""
    return bool(np.ptp(rigid_object.to_world(rigid_object.mesh.bounds), axis=0).max() > _MIN_DISPLACEMENT)


def get_object_color(rigid_object: RigidObject) -> Color:
    """Return the color of `rigid_object`, which depends on whether it moves."""
    return MOVING_OBJECT_COLOR if is_moving(rigid_object) else STATIC_OBJECT_COLOR


def compute_object_contacts(
    motion: Motion, bodies: Sequence[Body]
) -> tuple[Float[np.ndarray, "frames contacts 3"], Bool[np.ndarray, "frames contacts"]]:
    """Return the `compute_contact_points` of `motion`, skipping the geometry imports if it has no objects."""
    if not motion.objects:
        return np.zeros((motion.num_frames, 0, 3)), np.zeros((motion.num_frames, 0), bool)
    from hhi_core.geometry.touch import compute_contact_points

    return compute_contact_points(motion, bodies)

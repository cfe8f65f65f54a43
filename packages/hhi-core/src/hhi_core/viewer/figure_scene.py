"""The meshes of a clip as one triangle list, and the layers of a figure that are posed from it."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from functools import cached_property

import numpy as np
from jaxtyping import Bool, Float, Int

from hhi_core.body import Body
from hhi_core.motion.clip import Motion
from hhi_core.motion.objects import RigidObject
from hhi_core.viewer.camera import compute_character_landmarks
from hhi_core.viewer.drawing import concatenate_faces, iter_posed_vertices, list_mesh_colors, simplify_objects
from hhi_core.viewer.face_colors import bake_face_colors
from hhi_core.viewer.objects import is_moving
from hhi_core.viewer.simplify import cluster_vertices

# The extent, in metres, above which a static object is a backdrop, such as a room, that may extend past the image.
_MAX_FRAMED_EXTENT = 3.0
# Shadows are blurred, so meshes that are clustered at this cell size, in metres, are sufficient.
_SHADOW_CELL_SIZE = 0.04


def is_backdrop(rigid_object: RigidObject) -> bool:
    """Return whether `rigid_object` is static and larger than `_MAX_FRAMED_EXTENT`. It then casts no shadow."""
    return not is_moving(rigid_object) and bool(rigid_object.mesh.extents.max() > _MAX_FRAMED_EXTENT)


@dataclass(frozen=True, eq=False)
class Layer:
    """Surfaces that share one opacity. Only the nearest of them is visible at a pixel, so none shows its interior."""

    scene: "FigureScene"
    vertices: Float[np.ndarray, "3 vertices"]
    """The world positions of all vertices of `scene`, in metres."""
    mesh_mask: Bool[np.ndarray, " meshes"]
    """The meshes of `scene` that the layer contains."""
    opacity: float = 1.0

    @cached_property
    def framed_vertices(self) -> Float[np.ndarray, "3 framed_vertices"]:
        """The vertices that must be in view."""
        return self.vertices[:, (self.mesh_mask & ~self.scene.backdrop_mask)[self.scene.vertex_mesh_indices]]


class FigureScene:
    """The meshes of `motion`: one for each of its bound `bodies`, followed by one for each object."""

    def __init__(self, motion: Motion, bodies: Sequence[Body]) -> None:
        self.motion = motion
        self.character_landmarks = compute_character_landmarks(motion, bodies, np.arange(motion.num_frames))
        bodies, baked_colors = zip(*map(bake_face_colors, bodies), strict=True)
        self.bodies = bodies
        object_meshes = simplify_objects(motion)
        self._object_vertices = [vertices for vertices, _ in object_meshes]
        meshes = [*((body.vertices, body.faces) for body in bodies), *object_meshes]
        mesh_indices = np.arange(len(meshes))
        self.colors = np.array(list_mesh_colors(motion), np.float32) / 255
        self.static_mask = np.array(
            [False] * len(bodies) + [not is_moving(rigid_object) for rigid_object in motion.objects]
        )
        self.backdrop_mask = np.array(
            [False] * len(bodies) + [is_backdrop(rigid_object) for rigid_object in motion.objects]
        )
        self.faces = concatenate_faces(meshes)
        self.face_mesh_indices = mesh_indices.repeat([len(faces) for _, faces in meshes])
        self.face_colors = self.colors[self.face_mesh_indices]
        self.is_open_face = self.face_mesh_indices >= len(bodies)
        """Whether each face is of an object or a character, whose mesh may be open or inconsistently oriented."""
        for mesh_index, face_colors in enumerate(baked_colors):
            if face_colors is not None:
                self.face_colors[self.face_mesh_indices == mesh_index] = face_colors / 255
                self.is_open_face |= self.face_mesh_indices == mesh_index
        self.vertex_mesh_indices = mesh_indices.repeat([len(vertices) for vertices, _ in meshes])
        self.shadow_faces = concatenate_faces(
            [(vertices, cluster_vertices(vertices, faces, _SHADOW_CELL_SIZE)) for vertices, faces in meshes]
        )

    def iter_vertices(self, frame_indices: Int[np.ndarray, " frames"]) -> Iterator[Float[np.ndarray, "3 vertices"]]:
        """Yield the world vertices of all meshes at each of `frame_indices`, in metres."""
        return iter_posed_vertices(self.motion.at(frame_indices), self.bodies, self._object_vertices)

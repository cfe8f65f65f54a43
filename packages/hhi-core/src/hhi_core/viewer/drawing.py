"""Software rendering of the frames of a clip, without a browser or a GPU."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from itertools import zip_longest

import numpy as np
from jaxtyping import Bool, Float, Int
from PIL import Image, ImageDraw, ImageFilter

from hhi_core.body import Body
from hhi_core.motion.clip import Motion
from hhi_core.viewer.camera import LIGHT_DIRECTION, MAX_PERSPECTIVE_SCALE, Camera
from hhi_core.viewer.face_colors import bake_face_colors, quantize_colors
from hhi_core.viewer.objects import compute_object_contacts, get_object_color
from hhi_core.viewer.palette import (
    BACKGROUND_COLOR,
    CONTACT_COLOR,
    FOREGROUND_COLOR,
    GRID_COLOR,
    Color,
    get_person_color,
)
from hhi_core.viewer.raster import COLOR_INDEX_BITS, rasterize_triangles
from hhi_core.viewer.simplify import cluster_vertices, simplify_mesh

SHADE_COUNT = 56
# The rasterizer has no antialiasing, so surfaces are rendered at this multiple of the resolution and downsampled.
_SUPERSAMPLING_FACTOR = 2
# The limit for all objects together. Typical scans fit without simplification, which causes shading artifacts.
_MAX_OBJECT_FACES = 150_000
# Shadows are blurred, so coarse meshes (cell size in metres) and a downsampled raster are sufficient.
_SHADOW_CELL_SIZE = 0.04
_SHADOW_DOWNSAMPLING = 2
_CHARACTER_COLOR_COUNT = 96
_FRAME_CHUNK_SIZE = 16
_MARKER_RADIUS = 2


@dataclass(frozen=True, eq=False)
class View:
    """The projection of one frame of `camera` into an image of `image_size` (width, height) pixels."""

    camera: Camera
    frame_index: int
    image_size: tuple[int, int]
    center: tuple[float, float] = (0, 0)
    """The (x, y) of the image center in the image plane, in metres from the camera's target."""

    @property
    def scale(self) -> float:
        """The number of pixels per metre at the camera's target."""
        return float((np.divide(self.image_size, 2) / self.camera.half_extents[self.frame_index]).min())

    def project_to_pixels(self, points: Float[np.ndarray, "3 points"]) -> Float[np.ndarray, "3 points"]:
        """Return the pixel column, pixel row and perspective magnification of each of the world `points`."""
        x, y, magnification = self.camera.project(points.T, self.frame_index).T
        x = x - self.center[0]
        y = y - self.center[1]
        return np.stack(
            [self.image_size[0] / 2 + self.scale * x, self.image_size[1] / 2 - self.scale * y, magnification]
        )


def make_color_ramp(color: Color) -> Int[np.ndarray, "shades 3"]:
    """Return `SHADE_COUNT` shades of `color`, from darkest to brightest."""
    return np.minimum(np.linspace(0.42, 1.1, SHADE_COUNT)[:, None] * color, 255).astype(np.uint8)


def list_mesh_colors(motion: Motion) -> list[Color]:
    """Return the color of each person of `motion`, followed by that of each object."""
    return [*map(get_person_color, range(motion.num_people)), *map(get_object_color, motion.objects)]


def draw_grid(image: Image.Image, view: View, color: Color | int = GRID_COLOR) -> None:
    """Draw a world-fixed floor grid on `image`, to show translation. It fades with distance from the target."""
    camera = view.camera
    width, height = view.image_size
    right_axis, up_axis, back_axis = camera.axes.T
    target = camera.targets[view.frame_index]
    radius = 0.6 * camera.distance
    spacing = 0.5 * float(np.ceil(radius / 6))
    eye = target + camera.distance * back_axis
    rays = np.outer(height / 2 - 0.5 - np.arange(height), up_axis) / view.scale - camera.distance * back_axis
    # The camera has no roll, so each pixel row maps to evenly spaced points on a line on the floor.
    ray_parameters = eye[1] / np.maximum(-rays[:, 1:2], 1e-6)
    row_centers = (eye + ray_parameters * rays)[:, ::2]
    pixel_steps = ray_parameters * right_axis[::2] / view.scale
    row_indices = np.flatnonzero(np.linalg.norm(row_centers - target[::2], axis=1) < radius)
    if len(row_indices) < 2:
        return
    row_centers = row_centers[row_indices].T[..., None]
    pixel_steps = pixel_steps[row_indices].T[..., None]
    column_offsets = np.arange(0.5 - width / 2, width / 2, dtype=np.float32)
    grid_coordinates = (row_centers / spacing).astype(np.float32) + (pixel_steps / spacing).astype(
        np.float32
    ) * column_offsets
    pixels_per_cell = (spacing / np.hypot(pixel_steps, np.gradient(row_centers, axis=1))).astype(np.float32)
    line_coverage = 1 - (np.abs(grid_coordinates - np.rint(grid_coordinates)) * pixels_per_cell).min(axis=0)
    grid_coordinates -= (target[::2, None, None] / spacing).astype(np.float32)
    opacity = 1 - np.sqrt(np.square(grid_coordinates, out=grid_coordinates).sum(axis=0)) * (spacing / radius)
    mask = (255 * line_coverage.clip(0, 1) * opacity.clip(0, 1)).astype(np.uint8)
    image.paste(color, (0, int(row_indices[0])), Image.fromarray(mask))


def _rasterize_patch(
    pixels: Float[np.ndarray, "3 vertices"],
    faces: Int[np.ndarray, "3 faces"],
    color_indices: Int[np.ndarray, " faces"],
    image_size: tuple[int, int],
    samples_per_pixel: float,
    index_bit_count: int = COLOR_INDEX_BITS,
) -> tuple[Int[np.ndarray, "height width"], tuple[int, int]]:
    """Rasterize the bounding box of `pixels`. Return its color indices and its top left corner in the image.

    `samples_per_pixel` is the sampling rate along each axis.
    """
    alignment = 2 * _SHADOW_DOWNSAMPLING
    lower_bounds = (pixels[:2].min(axis=1) // alignment - 1).clip(
        0, np.floor_divide(image_size, alignment) - 1
    ) * alignment
    upper_bounds = ((pixels[:2].max(axis=1) // alignment + 2) * alignment).clip(lower_bounds + alignment, image_size)
    pixels = (pixels - np.array([*lower_bounds, 0], np.float32)[:, None]) * samples_per_pixel
    width, height = ((upper_bounds - lower_bounds) * samples_per_pixel).astype(int).tolist()
    corner = (int(lower_bounds[0]), int(lower_bounds[1]))
    return rasterize_triangles(pixels, faces, color_indices, width, height, index_bit_count), corner


def compute_near_plane_mask(pixels: Float[np.ndarray, "3 vertices"], faces: Int[np.ndarray, "3 faces"]) -> np.ndarray:
    """Return a mask of the `faces` that lie wholly beyond the near plane. A room-sized mesh can cross that plane."""
    clipped_mask = pixels[2] >= 0.99 * MAX_PERSPECTIVE_SCALE
    return ~clipped_mask[faces].any(axis=0) if clipped_mask.any() else np.ones(faces.shape[1], bool)


def _draw_shadows(
    image: Image.Image, view: View, vertices: Float[np.ndarray, "3 vertices"], faces: Int[np.ndarray, "3 faces"]
) -> None:
    light_direction = (view.camera.axes @ LIGHT_DIRECTION).astype(np.float32)
    pixels = view.project_to_pixels(vertices - vertices[1] / light_direction[1] * light_direction[:, None])
    faces = faces[:, compute_near_plane_mask(pixels, faces)]
    shadow_alpha, corner = _rasterize_patch(
        pixels, faces, np.full(faces.shape[1], 55), view.image_size, 1 / _SHADOW_DOWNSAMPLING
    )
    mask = Image.fromarray(shadow_alpha.astype(np.uint8)).filter(ImageFilter.BoxBlur(1))
    image.paste(
        FOREGROUND_COLOR,
        corner,
        mask.resize([_SHADOW_DOWNSAMPLING * side_length for side_length in mask.size], Image.Resampling.BILINEAR),
    )


def _draw_surfaces(
    image: Image.Image,
    view: View,
    vertices: Float[np.ndarray, "3 vertices"],
    faces: Int[np.ndarray, "3 faces"],
    ramp_offsets: Int[np.ndarray, " faces"],
    closed_mask: Bool[np.ndarray, " faces"],
    palette: Int[np.ndarray, " colors"],
) -> None:
    """Draw flat-shaded `faces`, culling back faces among those in `closed_mask`, which form closed meshes."""
    pixels = view.project_to_pixels(vertices)
    columns = pixels[0].take(faces)
    rows = pixels[1].take(faces)
    signed_areas = (columns[2] - columns[0]) * (rows[1] - rows[0]) - (columns[1] - columns[0]) * (rows[2] - rows[0])
    visible_mask = compute_near_plane_mask(pixels, faces)
    visible_mask &= (signed_areas > 0) | ~closed_mask
    visible_indices = np.flatnonzero(visible_mask)
    faces = faces.take(visible_indices, axis=1)

    a, b, c = vertices.take(faces, axis=1).swapaxes(0, 1)
    normals = np.cross(b - a, c - a, axis=0)
    normals *= np.sign(signed_areas[visible_indices]) / np.maximum(np.linalg.norm(normals, axis=0), 1e-20)
    view_and_light = (view.camera.axes @ np.stack([[0, 0, 1], LIGHT_DIRECTION], axis=1)).T.astype(np.float32)
    view_cosines, light_cosines = view_and_light @ normals
    brightness = np.minimum(0.35 * np.abs(view_cosines) + 0.7 * np.maximum(light_cosines, 0), 1)
    color_indices = ramp_offsets[visible_indices] + (brightness * (SHADE_COUNT - 1)).astype(np.int32)

    index_bit_count = max(COLOR_INDEX_BITS, len(palette).bit_length())
    color_indices, corner = _rasterize_patch(
        pixels, faces, color_indices, view.image_size, _SUPERSAMPLING_FACTOR, index_bit_count
    )
    # Empty samples are transparent black, so averaging a pixel's samples gives premultiplied alpha.
    patch = Image.frombuffer(
        "RGBa", color_indices.shape[::-1], palette.take(color_indices), "raw", "RGBa", 0, 1
    ).reduce(_SUPERSAMPLING_FACTOR)
    image.paste(patch, corner, patch)


def _draw_contact_markers(image: Image.Image, view: View, points: Float[np.ndarray, "3 contacts"]) -> None:
    """Draw a contact marker at each of `points`.

    There is no depth test, because a contact always lies between a body and an object. A white outline separates the
    red marker from an orange body.
    """
    centers = view.project_to_pixels(points)[:2].T
    image_draw = ImageDraw.Draw(image)
    for radius, color in ((_MARKER_RADIUS + 1, "white"), (_MARKER_RADIUS, CONTACT_COLOR)):
        for bounding_box in np.hstack([centers - radius, centers + radius]).tolist():
            image_draw.ellipse(bounding_box, color)


def _compute_face_limit(motion: Motion) -> int:
    """Return the face limit per object. The budget that small meshes leave unused goes to the larger ones."""
    face_counts = np.sort([len(rigid_object.mesh.faces) for rigid_object in motion.objects])
    candidate_limits = (_MAX_OBJECT_FACES - face_counts.cumsum() + face_counts) / np.arange(len(face_counts), 0, -1)
    return int(candidate_limits.max(initial=1000))


def simplify_objects(motion: Motion) -> list[tuple[Float[np.ndarray, "vertices 3"], Int[np.ndarray, "faces 3"]]]:
    """Return the local vertices and the faces of each object of `motion`, within the face limit for rendering."""
    max_faces = _compute_face_limit(motion)
    return [
        simplify_mesh(
            np.asarray(rigid_object.mesh.vertices, np.float32), np.asarray(rigid_object.mesh.faces), max_faces
        )
        for rigid_object in motion.objects
    ]


def concatenate_faces(meshes: Sequence[tuple[np.ndarray, np.ndarray]]) -> Int[np.ndarray, "3 faces"]:
    """Return the faces of the (vertices, faces) pairs `meshes`, as indices into their concatenated vertices."""
    vertex_offsets = np.cumsum([0, *(len(vertices) for vertices, _ in meshes)])
    return np.concatenate(
        [faces + vertex_offset for (_, faces), vertex_offset in zip(meshes, vertex_offsets, strict=False)]
    ).T.copy()


def iter_posed_vertices(
    motion: Motion, bodies: Sequence[Body], object_vertices: Sequence[Float[np.ndarray, "vertices 3"]]
) -> Iterator[Float[np.ndarray, "3 vertices"]]:
    """Yield the world vertices of all people, followed by those of all objects, for each frame of `motion`."""
    for start in range(0, motion.num_frames, _FRAME_CHUNK_SIZE):
        chunk = motion.crop(start, start + _FRAME_CHUNK_SIZE)
        posed_bodies = map(Body.pose, bodies, chunk.joints, chunk.world_rotations, strict=True)
        posed_objects = (
            rigid_object.to_world(local_vertices)
            for rigid_object, local_vertices in zip(chunk.objects, object_vertices, strict=True)
        )
        yield from np.concatenate(
            [vertices.mT for vertices in (*posed_bodies, *posed_objects)], axis=2, dtype=np.float32
        )


def _build_palette(colors: Sequence[Color]) -> Int[np.ndarray, " colors"]:
    """Return packed RGBA values: transparent black at index 0, then the opaque ramp of each of `colors`."""
    ramps = np.concatenate([make_color_ramp(color) for color in colors])
    opaque_colors = np.pad(ramps, [(0, 0), (0, 1)], constant_values=255)
    return np.pad(opaque_colors, [(1, 0), (0, 0)]).view(np.uint32).ravel()


def _index_face_colors(
    motion: Motion, face_counts: Sequence[int], baked_colors: Sequence[np.ndarray | None]
) -> tuple[list[Color], Int[np.ndarray, " faces"]]:
    """Return the distinct colors of the meshes of `motion`, and the index of each face's color.

    `baked_colors` has the face colors, or None, of the first meshes.
    """
    color_indices: dict[Color, int] = {}
    face_indices = []
    for mesh_color, face_count, face_colors in zip_longest(list_mesh_colors(motion), face_counts, baked_colors):
        mesh_colors, indices = [mesh_color], np.zeros(face_count, int)
        if face_colors is not None:
            mesh_colors, indices = quantize_colors(face_colors, _CHARACTER_COLOR_COUNT)
        global_indices = [color_indices.setdefault(color, len(color_indices)) for color in mesh_colors]
        face_indices.append(np.take(global_indices, indices))
    return list(color_indices), np.concatenate(face_indices)


def render_frames(
    motion: Motion,
    bodies: Sequence[Body],
    frame_indices: Int[np.ndarray, " frames"],
    camera: Camera,
    image_size: tuple[int, int],
) -> Iterator[Image.Image]:
    """Yield an image of each of `frame_indices` of `motion`, using its bound `bodies`.

    `camera` must have been selected for the same frames. Both sides of `image_size` must be multiples of 4 pixels.
    """
    bodies, baked_colors = zip(*map(bake_face_colors, bodies), strict=True)
    object_meshes = simplify_objects(motion)
    meshes = [*((body.vertices, body.faces) for body in bodies), *object_meshes]
    faces = concatenate_faces(meshes)
    face_counts = [len(mesh_faces) for _, mesh_faces in meshes]
    colors, color_indices = _index_face_colors(motion, face_counts, baked_colors)
    palette = _build_palette(colors)
    ramp_offsets = 1 + SHADE_COUNT * color_indices
    closed_mask = np.repeat([*(colors is None for colors in baked_colors), *[False] * len(object_meshes)], face_counts)
    shadow_faces = concatenate_faces([(mesh[0], cluster_vertices(*mesh, _SHADOW_CELL_SIZE)) for mesh in meshes])
    shadow_vertex_indices, shadow_faces = np.unique(shadow_faces, return_inverse=True)

    objects = [rigid_object.select_frames(frame_indices) for rigid_object in motion.objects]
    motion = replace(
        motion, joints=motion.joints[:, frame_indices], rotations=motion.rotations[:, frame_indices], objects=objects
    )
    contact_points, contact_mask = compute_object_contacts(motion, bodies)
    for frame_index, vertices in enumerate(
        iter_posed_vertices(motion, bodies, [local_vertices for local_vertices, _ in object_meshes])
    ):
        view = View(camera, frame_index, image_size)
        image = Image.new("RGB", image_size, BACKGROUND_COLOR)
        draw_grid(image, view)
        _draw_shadows(image, view, vertices.take(shadow_vertex_indices, axis=1), shadow_faces)
        _draw_surfaces(image, view, vertices, faces, ramp_offsets, closed_mask, palette)
        _draw_contact_markers(image, view, contact_points[frame_index, contact_mask[frame_index]].T)
        yield image

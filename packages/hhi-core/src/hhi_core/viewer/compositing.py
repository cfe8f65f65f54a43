"""Smooth shading of translucent layers, and their compositing in depth order at every sample."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
from jaxtyping import Bool, Float, Int
from PIL import Image
from scipy.ndimage import uniform_filter

from hhi_core.viewer.camera import LIGHT_DIRECTION
from hhi_core.viewer.drawing import View, compute_near_plane_mask, draw_grid
from hhi_core.viewer.figure_scene import Layer
from hhi_core.viewer.raster import rasterize_attributes
from hhi_core.viewer.shadows import FloorShadow

# An object's vertex is shaded flat if the cosine between its normal and that of an adjacent face is below this.
_CREASE_COSINE = 0.85
# Each layer is moved this many metres nearer than the previous one, so that coincident surfaces do not z-fight.
_LAYER_DEPTH_BIAS = 0.004
# The image is rendered in strips of at most this many samples over all layers, which bounds the memory.
_STRIP_SAMPLE_COUNT = 2**24
_GRID_OPACITY = 0.3
_GRID_BRIGHTNESS = 0.5
_HALF_VECTOR = (LIGHT_DIRECTION + np.array([0, 0, 1])) / np.linalg.norm(LIGHT_DIRECTION + np.array([0, 0, 1]))


@dataclass(frozen=True, eq=False)
class _ShadedLayer:
    pixels: Float[np.ndarray, "3 vertices"]
    faces: Int[np.ndarray, "3 faces"]
    corner_attributes: Float[np.ndarray, "3 corners=3 faces"]
    """The diffuse intensity, the specular intensity and the inverse depth."""
    face_colors: Float[np.ndarray, "3 faces"]
    opacity: float


@dataclass(frozen=True, eq=False)
class _Fragments:
    """The nearest surface of a layer at each sample that it covers."""

    sample_indices: Int[np.ndarray, " fragments"]
    colors: Float[np.ndarray, "3 fragments"]
    inverse_depths: Float[np.ndarray, " fragments"]
    opacity: float


def _normalize_columns(vectors: Float[np.ndarray, "3 vectors"]) -> Float[np.ndarray, "3 vectors"]:
    return vectors / np.maximum(np.sqrt(np.square(vectors).sum(axis=0)), 1e-20)


def _compute_intensities(normals: Float[np.ndarray, "3 normals"], view: View) -> Float[np.ndarray, "2 normals"]:
    """Return the diffuse and specular intensities for unit world `normals`: a key light, a headlight and ambient."""
    directions = (view.camera.axes @ np.stack([[0, 0, 1], LIGHT_DIRECTION, _HALF_VECTOR], axis=1)).T
    view_cosines, light_cosines, half_cosines = directions.astype(np.float32) @ normals
    diffuse = 0.36 + 0.3 * np.abs(view_cosines) + 0.5 * np.maximum((light_cosines + 0.25) / 1.25, 0)
    return np.stack([diffuse, 0.03 + 0.13 * np.maximum(half_cosines, 0.1) ** 16])


def _compute_cutaway_mask(
    layer: Layer, view: View, face_normals: Float[np.ndarray, "3 faces"]
) -> Bool[np.ndarray, " faces"]:
    """Return a mask of the near walls and the ceiling of each backdrop that encloses the camera's target."""
    scene = layer.scene
    target = view.camera.targets[view.frame_index]
    cutaway_mask = np.zeros(scene.faces.shape[1], bool)
    for mesh_index in np.flatnonzero(scene.backdrop_mask & layer.mesh_mask):
        face_mask = scene.face_mesh_indices == mesh_index
        corner_offsets = layer.vertices[:, scene.faces[:, face_mask]] - target[:, None, None]
        if (corner_offsets.min(axis=(1, 2)) < 0).all() and (corner_offsets.max(axis=(1, 2)) > 0).all():
            normals = face_normals[:, face_mask]
            plane_offsets = (corner_offsets[:, 0] * normals).sum(axis=0)
            eye_offsets = view.camera.distance * view.camera.axes[:, 2] @ normals
            is_plane_between = plane_offsets * (eye_offsets - plane_offsets) > 0
            cutaway_mask[face_mask] = is_plane_between
    return cutaway_mask


def _shade_layer(layer: Layer, view: View, depth_bias: float) -> _ShadedLayer:
    scene = layer.scene
    faces = scene.faces
    pixels = view.project_to_pixels(layer.vertices)
    first_corners, second_corners, third_corners = layer.vertices.take(faces, axis=1).swapaxes(0, 1)
    face_normals = np.cross(second_corners - first_corners, third_corners - first_corners, axis=0)
    vertex_normals = _normalize_columns(
        np.array(
            [
                np.bincount(faces.ravel(), np.tile(normal_components, 3), pixels.shape[1])
                for normal_components in face_normals
            ],
            "f4",
        )
    )
    columns, rows = pixels[:2].take(faces, axis=1)
    is_front = (columns[2] - columns[0]) * (rows[1] - rows[0]) > (columns[1] - columns[0]) * (rows[2] - rows[0])
    intensities = _compute_intensities(vertex_normals, view).take(faces, axis=1)

    # Both sides of an open mesh are lit, and its creases stay sharp.
    is_open = scene.is_open_face
    if is_open.any():
        open_faces = faces[:, is_open]
        flat_normals = _normalize_columns(face_normals[:, is_open])[:, None]
        corner_normals = vertex_normals[:, open_faces]
        is_crease = np.zeros(pixels.shape[1], bool)
        is_crease[open_faces[(corner_normals * flat_normals).sum(axis=0) < _CREASE_COSINE]] = True
        corner_normals = np.where(is_crease[open_faces], flat_normals, corner_normals)
        corner_normals = np.where(is_front[is_open], corner_normals, -corner_normals)
        intensities[..., is_open] = _compute_intensities(corner_normals.reshape(3, -1), view).reshape(2, 3, -1)

    visible_indices = np.flatnonzero(
        (is_front | is_open)
        & ~_compute_cutaway_mask(layer, view, face_normals)
        & layer.mesh_mask[scene.face_mesh_indices]
        & compute_near_plane_mask(pixels, faces)
    )
    faces = faces.take(visible_indices, axis=1)
    inverse_depths = pixels[2].take(faces) + np.float32(depth_bias / view.camera.distance)
    return _ShadedLayer(
        pixels,
        faces,
        np.concatenate([intensities.take(visible_indices, axis=2), inverse_depths[None]]),
        scene.face_colors.take(visible_indices, axis=0).T.copy(),
        layer.opacity,
    )


def _rasterize_layer(layer: _ShadedLayer, width: int, row_range: range, sampling_factor: int) -> _Fragments:
    """Return the fragments of `layer` in `row_range`, indexed within that strip's grid of samples."""
    used_pixels = layer.pixels[:2].take(layer.faces.ravel(), axis=1)
    strip_start = [0, row_range.start]
    strip_stop = np.array([width, row_range.stop])
    lower_bounds = np.floor(used_pixels.min(axis=1, initial=1e6)).clip(strip_start, strip_stop - 1).astype(int)
    upper_bounds = np.ceil(used_pixels.max(axis=1, initial=0)).clip(lower_bounds + 1, strip_stop).astype(int)
    points = (layer.pixels - np.array([*lower_bounds, 0], np.float32)[:, None]) * sampling_factor
    patch_width, patch_height = ((upper_bounds - lower_bounds) * sampling_factor).tolist()
    patch_indices, face_indices, (diffuse, specular, inverse_depths) = rasterize_attributes(
        points, layer.faces, layer.corner_attributes, patch_width, patch_height
    )
    first_column, first_row = ((lower_bounds - strip_start) * sampling_factor).tolist()
    sample_width = width * sampling_factor
    sample_indices = patch_indices + patch_indices // patch_width * (sample_width - patch_width)
    colors = (layer.face_colors.take(face_indices, axis=1) * diffuse + specular).clip(0, 1)
    return _Fragments(sample_indices + first_row * sample_width + first_column, colors, inverse_depths, layer.opacity)


def _compute_fragment_weights(layers: Sequence[_Fragments], sample_count: int) -> list[np.ndarray]:
    """Return each fragment's opacity times the transmittance of the nearer fragments in its pixel.

    Summing colors with these weights equals sorting each sample's fragments by depth and applying the over operator.
    """
    weights = [np.full(len(layer.sample_indices), layer.opacity, np.float32) for layer in layers]
    if len(layers) == 1:
        return weights
    depth_buffer = np.zeros(sample_count, np.float32)
    for occluder_index, occluder in enumerate(layers):
        depth_buffer[occluder.sample_indices] = occluder.inverse_depths
        for layer_index, layer in enumerate(layers):
            if layer_index != occluder_index:
                is_nearer = np.greater_equal if occluder_index > layer_index else np.greater
                is_occluded = is_nearer(depth_buffer.take(layer.sample_indices), layer.inverse_depths)
                weights[layer_index][is_occluded] *= 1 - occluder.opacity
        depth_buffer[occluder.sample_indices] = 0
    return weights


def _composite_strip(
    layers: Sequence[_ShadedLayer], width: int, row_range: range, sampling_factor: int
) -> Float[np.ndarray, "4 rows width"]:
    """Return the premultiplied RGBA of `layers` in `row_range`, from 0 to 1."""
    pixel_count = width * len(row_range)
    layer_fragments = [_rasterize_layer(layer, width, row_range, sampling_factor) for layer in layers]
    layer_weights = _compute_fragment_weights(layer_fragments, pixel_count * sampling_factor**2)
    channels = np.zeros((4, pixel_count), np.float32)
    for fragments, weights in zip(layer_fragments, layer_weights, strict=True):
        sample_rows = fragments.sample_indices // (width * sampling_factor)
        pixel_indices = (
            fragments.sample_indices // sampling_factor + (sample_rows // sampling_factor - sample_rows) * width
        )
        weights /= sampling_factor**2
        for channel, channel_values in zip(channels, [*(fragments.colors * weights), weights], strict=True):
            np.add.at(channel, pixel_indices, channel_values)
    return channels.reshape(4, len(row_range), width)


def _convert_to_image(channels: Float[np.ndarray, "4 rows width"], *, is_transparent: bool) -> Image.Image:
    """Convert premultiplied `channels` to straight-alpha RGBA if `is_transparent`, or else to RGB over white."""
    if is_transparent:
        # Invisible pixels take their neighbours' color, so that filtering without premultiplication adds no fringe.
        color_sources = np.where(channels[3] < 0.5 / 255, uniform_filter(channels, (1, 5, 5)), channels)
        channels[:3] = color_sources[:3] / np.maximum(color_sources[3], 1e-4)
    else:
        channels = channels[:3] + (1 - channels[3])
    bands = (channels * 255 + 0.5).clip(0, 255).astype(np.uint8)
    return Image.merge("RGBA" if is_transparent else "RGB", [Image.fromarray(band) for band in bands])


def create_canvas(image_size: tuple[int, int], *, is_transparent: bool) -> Image.Image:
    """Return a blank image of `image_size` (width, height): transparent RGBA if `is_transparent`, or else white RGB."""
    return Image.new("RGBA", image_size) if is_transparent else Image.new("RGB", image_size, "white")


def render_layers(
    layers: Sequence[Layer],
    shadows: Sequence[FloorShadow],
    view: View,
    *,
    sampling_factor: int,
    is_transparent: bool,
    has_grid: bool = False,
) -> Image.Image:
    """Render `layers` above `shadows` and an optional floor grid, in the mode of `create_canvas`.

    Each pixel averages `sampling_factor` squared samples. Where surfaces coincide, the later layer is in front.
    """
    width, height = view.image_size
    shaded_layers = [_shade_layer(layer, view, index * _LAYER_DEPTH_BIAS) for index, layer in enumerate(layers)]
    grid_mask = Image.new("L", view.image_size)
    if has_grid:
        draw_grid(grid_mask, view, 255)
    image = create_canvas(view.image_size, is_transparent=is_transparent)
    strip_height = max(_STRIP_SAMPLE_COUNT // (width * sampling_factor**2 * max(len(layers), 4)), 16)
    for first_row in range(0, height, strip_height):
        row_range = range(first_row, min(first_row + strip_height, height))
        channels = _composite_strip(shaded_layers, width, row_range, sampling_factor)
        transmittance = 1 - channels[3]
        for shadow in shadows:
            transmittance *= 1 - shadow.project_to_image(view, row_range)
        if has_grid:
            grid_opacities = np.asarray(grid_mask.crop((0, first_row, width, row_range.stop)), np.float32)
            grid_weights = grid_opacities * (_GRID_OPACITY / 255) * transmittance
            channels[:3] += _GRID_BRIGHTNESS * grid_weights
            transmittance -= grid_weights
        channels[3] = 1 - transmittance
        image.paste(_convert_to_image(channels, is_transparent=is_transparent), (0, first_row))
    return image

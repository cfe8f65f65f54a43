"""The side-by-side video: a labelled panel for each clip, on one clock and at one scale."""

import math
import os
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path
from tempfile import TemporaryDirectory

import numpy as np
from jaxtyping import Float, Int
from PIL import Image

from hhi_core.body import BodySource, dress
from hhi_core.files import PathLike, check_writable, replace_atomically
from hhi_core.motion.clip import Motion
from hhi_core.motion.provenance import Provenance, merge_provenance
from hhi_core.settings import require
from hhi_core.viewer.camera import Camera, compute_landmarks, fit_camera, get_smoothing_window_size
from hhi_core.viewer.compositing import create_canvas, render_layers
from hhi_core.viewer.drawing import View
from hhi_core.viewer.figure_camera import select_figure_axes
from hhi_core.viewer.figure_scene import FigureScene, Layer, is_backdrop
from hhi_core.viewer.figure_style import ALPHA_VIDEO_SUFFIXES, CameraName, FigureStyle, check_integer, parse_style
from hhi_core.viewer.figure_text import render_heading, resolve_labels
from hhi_core.viewer.objects import find_extreme_vertices
from hhi_core.viewer.shadows import compute_floor_shadow
from hhi_core.viewer.video import (
    COLOR_FILTER,
    H264_OPTIONS,
    MAX_FPS_BY_SUFFIX,
    build_gif_options,
    build_metadata_options,
    encode_video,
)

_MAX_CLIP_COUNT = 16
_MAX_SIDE_LENGTH = 4096
_MIN_PANEL_SIDE_LENGTH = 32
# The default panel height and the limit on the default total width, in pixels. A GIF takes more bytes per pixel.
_DEFAULT_SIZE = (540, 1920)
_DEFAULT_GIF_SIZE = (360, 1200)
_PANEL_ASPECT_RATIO_RANGE = (0.75, 1.8)
# Text keeps its pixel size in a panel whose width is in this range, and scales with the panel outside it.
_TEXT_LAYOUT_WIDTH_RANGE = (280, 480)
_PANEL_GAP_FRACTION = 0.02
_GIF_BLOCK_SIZE = 255


@dataclass(frozen=True, eq=False)
class _Panel:
    scene: FigureScene
    camera: Camera
    corner: tuple[int, int]
    size: tuple[int, int]


def _fit_tracking_camera(scene: FigureScene, axes: Float[np.ndarray, "3 3"]) -> Camera:
    """Return a camera that follows the people of `scene` and all its objects except backdrops."""
    motion = scene.motion
    object_points = [
        rigid_object.to_world(find_extreme_vertices(rigid_object))
        for rigid_object in motion.objects
        if not is_backdrop(rigid_object)
    ]
    points = np.concatenate(
        [compute_landmarks(motion, np.arange(motion.num_frames)), *object_points, *scene.character_landmarks], axis=1
    )
    return fit_camera(points, axes, get_smoothing_window_size(motion.fps))


def _round_up_to_even(length: float) -> int:
    return 2 * math.ceil(length / 2)


def _build_layout(
    scenes: Sequence[FigureScene],
    labels: Sequence[str] | None,
    style: FigureStyle,
    column_count: int,
    default_size: tuple[int, int],
    *,
    is_transparent: bool,
) -> tuple[Image.Image, list[_Panel]]:
    """Return the image that holds the text, and the panels to draw on it. `labels` of None omits all text."""
    motions = [scene.motion for scene in scenes]
    clip_axes = select_figure_axes(motions, [np.arange(motion.num_frames) for motion in motions], style)
    cameras = list(map(_fit_tracking_camera, scenes, clip_axes, strict=True))
    half_extents = np.concatenate([camera.half_extents for camera in cameras]).max(axis=0)
    aspect_ratio = float(np.clip(half_extents[0] / half_extents[1], *_PANEL_ASPECT_RATIO_RANGE))
    row_count = math.ceil(len(scenes) / column_count)
    default_panel_height, max_default_width = default_size
    default_panel_height = min(default_panel_height, max_default_width // row_count)
    width = style.width or _round_up_to_even(min(column_count * default_panel_height * aspect_ratio, max_default_width))
    cell_width = width // column_count
    gap_width = round(cell_width * _PANEL_GAP_FRACTION / 2) if column_count > 1 else 0
    layout_width = int(np.clip(cell_width, *_TEXT_LAYOUT_WIDTH_RANGE))
    render_text = partial(render_heading, width=cell_width, layout_width=layout_width, is_transparent=is_transparent)
    headers = [
        render_text(label, replace(motion, provenance=None))
        for label, motion in zip(labels or (), motions, strict=False)
    ]
    footers = {
        clip_index: render_text("", motion) for clip_index, motion in enumerate(motions) if labels and motion.provenance
    }
    header_height = max((header.height for header in headers), default=0)
    text_height = header_height + max((footer.height for footer in footers.values()), default=0)
    height = style.height or _round_up_to_even(row_count * (text_height + cell_width / aspect_ratio))
    cell_height = height // row_count
    panel_size = (cell_width - 2 * gap_width, cell_height - text_height)
    require(
        min(panel_size) >= _MIN_PANEL_SIDE_LENGTH,
        f"{width}x{height} pixels is too small for {len(scenes)} panels and their text; increase the resolution",
    )
    require(
        height <= _MAX_SIDE_LENGTH,
        f"the video would be {height:,} pixels high, over the limit of {_MAX_SIDE_LENGTH:,}; "
        "give a smaller width, a height as well, or more columns",
    )
    background = create_canvas((width, height), is_transparent=is_transparent)
    panels = []
    for clip_index, (scene, camera) in enumerate(zip(scenes, cameras, strict=True)):
        cell_left = clip_index % column_count * cell_width
        cell_top = clip_index // column_count * cell_height
        if headers:
            background.paste(headers[clip_index], (cell_left, cell_top))
        if clip_index in footers:
            background.paste(footers[clip_index], (cell_left, cell_top + header_height + panel_size[1]))
        fixed_zoom_camera = replace(camera, half_extents=np.broadcast_to(half_extents, camera.half_extents.shape))
        panels.append(_Panel(scene, fixed_zoom_camera, (cell_left + gap_width, cell_top + header_height), panel_size))
    return background, panels


def _iter_panel_images(
    panel: _Panel, frame_indices: Int[np.ndarray, " frames"], *, is_transparent: bool
) -> Iterator[Image.Image]:
    """Yield `panel` at the increasing `frame_indices`. Indices past the end of its clip repeat the last frame."""
    scene = panel.scene
    unique_indices, repeat_counts = np.unique(frame_indices.clip(max=scene.motion.num_frames - 1), return_counts=True)
    for frame_index, repeat_count, vertices in zip(
        unique_indices.tolist(), repeat_counts.tolist(), scene.iter_vertices(unique_indices), strict=True
    ):
        layer = Layer(scene, vertices, np.ones(len(scene.colors), bool))
        view = View(panel.camera, frame_index, panel.size)
        image = render_layers(
            [layer],
            [compute_floor_shadow(layer)],
            view,
            sampling_factor=2,
            is_transparent=is_transparent,
            has_grid=True,
        )
        yield from [image] * repeat_count


def _iter_video_frames(
    background: Image.Image, panels: Sequence[_Panel], frame_indices: Int[np.ndarray, " frames"]
) -> Iterator[Image.Image]:
    iterators = [_iter_panel_images(panel, frame_indices, is_transparent=background.mode == "RGBA") for panel in panels]
    for panel_images in zip(*iterators, strict=True):
        image = background.copy()
        for panel, panel_image in zip(panels, panel_images, strict=True):
            image.paste(panel_image, panel.corner)
        yield image


def _compute_gif_palette(images: Iterator[Image.Image]) -> Image.Image:
    """Return a 16 by 16 pixel palette for `images`. FFmpeg would have to buffer every frame to compute one."""
    sample_image = Image.fromarray(np.concatenate([np.asarray(image) for image in images]))
    # Shadows show banding unless the light greys are dense.
    greys = np.array([*range(255, 215, -1), *range(215, 30, -8)])
    colors = sample_image.quantize(256 - len(greys), Image.Quantize.MAXCOVERAGE).getpalette() or []
    return Image.fromarray(np.resize(np.array([*greys.repeat(3), *colors], np.uint8), (16, 16, 3)))


def _append_gif_comment(path: Path, provenance: Provenance) -> None:
    """Insert `provenance` as a comment extension before the trailer byte, because FFmpeg writes no GIF metadata."""
    comment = ". ".join(provenance.format_lines()).encode(errors="replace")
    blocks = [comment[start : start + _GIF_BLOCK_SIZE] for start in range(0, len(comment), _GIF_BLOCK_SIZE)]
    with path.open("r+b") as file:
        file.seek(-1, os.SEEK_END)
        file.write(b"!\xfe" + b"".join(bytes([len(block)]) + block for block in blocks) + b"\0;")


def _build_codec_options(suffix: str, *, is_transparent: bool) -> list[str]:
    if suffix == ".webm":
        color_filter = COLOR_FILTER.format("yuva420p" if is_transparent else "yuv420p")
        return ["-vf", color_filter, "-c:v", "libvpx-vp9", "-crf", "22", "-b:v", "0", "-cpu-used", "5", "-f", "webm"]
    if suffix == ".mov":
        color_filter = COLOR_FILTER.format("yuva444p10le" if is_transparent else "yuv444p10le")
        return ["-vf", color_filter, "-c:v", "prores_ks", "-profile:v", "4444", "-q:v", "4", "-f", "mov"]
    return H264_OPTIONS


def save_side_by_side(
    motions: Motion | Sequence[Motion],
    path: PathLike,
    *,
    columns: int | None = None,
    labels: Sequence[str] | None = None,
    text: bool = True,
    camera: CameraName = "auto",
    azimuth: float | None = None,
    elevation: float | None = None,
    resolution: int | tuple[int, int] | None = None,
    transparent: bool = False,
    body: BodySource | None = None,
) -> Path:
    """Write one video with a panel for each of `motions`, up to 16, and return its path.

    All clips start together and play in real time, at the highest of their frame rates that the format allows. A
    shorter clip holds its last frame. Every panel has the same constant scale.

    `path` is a .mp4, .gif, .webm or .mov file, and `transparent` needs one of the last two. `columns` is the number of
    panels in a row. `resolution` is the size of the whole video, in even numbers of pixels up to 4,096. The other
    options are those of `save_time_lapse`.
    """
    path = Path(path)
    suffix = path.suffix.lower()
    clips = [motions] if isinstance(motions, Motion) else list(motions)
    require(suffix in MAX_FPS_BY_SUFFIX, f"cannot write a video to {path}; use {', '.join(MAX_FPS_BY_SUFFIX)}")
    require(
        not transparent or suffix in ALPHA_VIDEO_SUFFIXES,
        f"{suffix} has no alpha channel; for a transparent background write {' or '.join(ALPHA_VIDEO_SUFFIXES)}",
    )
    style = parse_style(camera, azimuth, elevation, resolution, _MAX_SIDE_LENGTH)
    require(
        not any(side_length % 2 for side_length in (style.width, style.height) if side_length),
        f"resolution is {resolution!r}, but a video's width and height must be even; add one pixel",
    )
    labels = resolve_labels(clips, labels, _MAX_CLIP_COUNT)
    if columns is None:
        columns = len(clips) if len(clips) <= 4 else math.ceil(math.sqrt(len(clips)))
    check_integer("columns", columns, 1, _MAX_CLIP_COUNT)
    check_writable(path)

    fps = min(max(clip.fps for clip in clips), MAX_FPS_BY_SUFFIX[suffix])
    scenes = [FigureScene(*dress(clip.resample(fps), body)) for clip in clips]
    background, panels = _build_layout(
        scenes,
        labels if text else None,
        style,
        min(columns, len(clips)),
        _DEFAULT_GIF_SIZE if suffix == ".gif" else _DEFAULT_SIZE,
        is_transparent=transparent,
    )
    frame_count = max(scene.motion.num_frames for scene in scenes)
    provenance = merge_provenance(clip.provenance for clip in clips)
    with TemporaryDirectory() as temporary_directory, replace_atomically(path) as temporary_path:
        if suffix == ".gif":
            sample_images = _iter_video_frames(background, panels, np.arange(3) * frame_count // 2)
            output_options = build_gif_options(_compute_gif_palette(sample_images), Path(temporary_directory))
        else:
            codec_options = _build_codec_options(suffix, is_transparent=transparent)
            output_options = [*codec_options, *build_metadata_options(provenance)]
        raw_frames = (image.tobytes() for image in _iter_video_frames(background, panels, np.arange(frame_count)))
        encode_video(
            raw_frames, background.size, fps, output_options, temporary_path, "rgba" if transparent else "rgb24"
        )
        if suffix == ".gif" and provenance is not None:
            _append_gif_comment(temporary_path, provenance)
    return path

"""A PNG frame grid with one row of frames for each clip."""

from collections.abc import Iterator, Sequence
from dataclasses import replace
from pathlib import Path

import numpy as np
from PIL import Image, ImageDraw
from PIL.PngImagePlugin import PngInfo

from hhi_core.body import Body, BodySource, dress
from hhi_core.motion.clip import Motion
from hhi_core.motion.provenance import merge_provenance
from hhi_core.viewer.camera import select_camera
from hhi_core.viewer.drawing import render_frames
from hhi_core.viewer.heading import draw_heading
from hhi_core.viewer.palette import FOREGROUND_COLOR
from hhi_core.viewer.text_overlay import load_font

_COLUMN_COUNT = 6
_CELL_WIDTH = 280
_CELL_HEIGHT = 300
_CELL_SPACING = 6
_IMAGE_WIDTH = _COLUMN_COUNT * (_CELL_WIDTH + _CELL_SPACING) + _CELL_SPACING
_PAGE_COLOR = (255, 255, 255)


def _render_cells(motion: Motion, bodies: Sequence[Body]) -> Iterator[Image.Image]:
    frame_indices = np.unique(np.linspace(0, motion.num_frames - 1, _COLUMN_COUNT).round().astype(int))
    aspect_ratio = _CELL_WIDTH / _CELL_HEIGHT
    camera = select_camera(motion, frame_indices, aspect_ratio, bodies=bodies)
    half_heights = (camera.half_extents / [aspect_ratio, 1]).max(axis=1)
    # All cells of a row use one scale, unless a few wide frames would shrink the others by more than 15%.
    half_heights = np.maximum(half_heights, min(half_heights.max(), 1.15 * half_heights.min()))
    camera = replace(camera, half_extents=half_heights[:, None] * [aspect_ratio, 1])
    images = render_frames(motion, bodies, frame_indices, camera, (_CELL_WIDTH, _CELL_HEIGHT))
    for frame_index, cell_image in zip(frame_indices, images, strict=True):
        ImageDraw.Draw(cell_image).text((8, 6), f"{frame_index / motion.fps:.2f} s", FOREGROUND_COLOR, load_font(13))
        yield cell_image


def build_png_metadata(motions: Sequence[Motion]) -> PngInfo:
    """Return PNG metadata whose `Description` is the merged provenance of `motions`, if they have any."""
    metadata = PngInfo()
    if provenance := merge_provenance(motion.provenance for motion in motions):
        metadata.add_itxt("Description", "\n".join(provenance.format_lines()))
    return metadata


def write_frame_grid(motions: Sequence[Motion], path: Path, body: BodySource | None = None) -> None:
    """Write a PNG to `path` with a row of evenly spaced frames for each of `motions`, under its first caption."""
    headings = [
        draw_heading(
            " ".join([f"{clip_index}." if len(motions) > 1 else "", *motion.captions[:1]]),
            motion,
            _IMAGE_WIDTH,
            _PAGE_COLOR,
        )
        for clip_index, motion in enumerate(motions)
    ]
    grid_image = Image.new(
        "RGB", (_IMAGE_WIDTH, sum(heading.height + _CELL_HEIGHT + _CELL_SPACING for heading in headings)), _PAGE_COLOR
    )
    row_top = 0
    for motion, heading in zip(motions, headings, strict=True):
        grid_image.paste(heading, (0, row_top))
        for column_index, cell_image in enumerate(_render_cells(*dress(motion, body))):
            grid_image.paste(
                cell_image, (_CELL_SPACING + column_index * (_CELL_WIDTH + _CELL_SPACING), row_top + heading.height)
            )
        row_top += heading.height + _CELL_HEIGHT + _CELL_SPACING
    grid_image.save(path, "PNG", compress_level=3, pnginfo=build_png_metadata(motions))

"""MP4 and GIF rendering without a display or a GPU. Frames are piped directly to FFmpeg."""

import subprocess
from collections.abc import Iterable, Sequence
from contextlib import suppress
from pathlib import Path
from tempfile import TemporaryDirectory, TemporaryFile

import numpy as np
from imageio_ffmpeg import get_ffmpeg_exe
from PIL import Image

from hhi_core.body import Body, BodySource, dress
from hhi_core.errors import InputError
from hhi_core.motion.clip import Motion
from hhi_core.motion.provenance import Provenance
from hhi_core.viewer.camera import select_camera
from hhi_core.viewer.drawing import SHADE_COUNT, list_mesh_colors, make_color_ramp, render_frames
from hhi_core.viewer.face_colors import bake_face_colors, quantize_colors
from hhi_core.viewer.heading import draw_heading
from hhi_core.viewer.palette import BACKGROUND_COLOR, CONTACT_COLOR, FOREGROUND_COLOR

FRAME_SIZE_BY_SUFFIX = {".mp4": (720, 480), ".gif": (540, 360)}
"""The image size in pixels, excluding the heading. A GIF takes ten times as many bytes per pixel."""
# Most displays show at most 60 fps. Browsers lengthen GIF delays under 20 ms, and each GIF frame adds to the size.
MAX_FPS_BY_SUFFIX = {".mp4": 60, ".webm": 60, ".mov": 60, ".gif": 30}
COLOR_FILTER = "scale=out_color_matrix=bt709,format={},setparams=color_primaries=bt709:color_trc=iec61966-2-1"
"""The FFmpeg filter that converts sRGB frames to the pixel format that is substituted for its placeholder."""
_GIF_CHARACTER_COLOR_COUNT = 12
H264_OPTIONS = [
    *("-vf", COLOR_FILTER.format("yuv420p")),
    *("-c:v", "libx264", "-preset", "veryfast", "-crf", "20", "-movflags", "+faststart", "-f", "mp4"),
]


def _build_gif_palette(motion: Motion, bodies: Sequence[Body]) -> Image.Image:
    """Return a 256-color palette for `motion`. FFmpeg would have to buffer every frame to compute one."""
    mesh_colors = list_mesh_colors(motion)
    unique_colors = set(mesh_colors[len(bodies) :])
    for mesh_color, (_, face_colors) in zip(mesh_colors, map(bake_face_colors, bodies), strict=False):
        color_count = max(1, _GIF_CHARACTER_COLOR_COUNT // len(bodies))
        unique_colors |= {mesh_color} if face_colors is None else {*quantize_colors(face_colors, color_count)[0]}
    palette_segments = [np.linspace(BACKGROUND_COLOR, FOREGROUND_COLOR, 40), [CONTACT_COLOR, (255, 255, 255)]]
    for color in sorted(unique_colors):
        shade_count = min(SHADE_COUNT, 214 // len(unique_colors) - 6)
        ramp = make_color_ramp(color)[np.linspace(0, SHADE_COUNT - 1, shade_count).astype(int)]
        edge_colors = np.linspace(ramp[[shade_count // 6, shade_count // 2]], BACKGROUND_COLOR, 5)[1:-1].reshape(6, 3)
        palette_segments += [ramp, edge_colors]
    return Image.fromarray(np.resize(np.concatenate(palette_segments).astype(np.uint8), (16, 16, 3)))


def encode_video(
    frame_buffers: Iterable[bytes],
    frame_size: tuple[int, int],
    fps: float,
    output_options: list[str],
    path: Path,
    pixel_format: str = "rgb24",
) -> None:
    """Encode raw `frame_buffers` of `frame_size` (width, height) and `pixel_format` to `path` with `output_options`."""
    try:
        executable = get_ffmpeg_exe()
    except RuntimeError:
        raise InputError("video needs FFmpeg, and none was found; install it, or write a .html or .png") from None
    input_options = [
        "-f",
        "rawvideo",
        "-pixel_format",
        pixel_format,
        "-video_size",
        "{}x{}".format(*frame_size),
        "-framerate",
        str(fps),
    ]
    # Without the "file:" prefix, FFmpeg would parse a colon in the path as a protocol separator.
    command = [executable, "-v", "error", "-y", *input_options, "-i", "pipe:", *output_options, f"file:{path}"]
    with TemporaryFile() as log_file:
        # A broken pipe means that FFmpeg has exited; the cause is read from its log below.
        with suppress(BrokenPipeError), subprocess.Popen(command, stdin=subprocess.PIPE, stderr=log_file) as ffmpeg:
            assert ffmpeg.stdin is not None
            try:
                ffmpeg.stdin.writelines(frame_buffers)
            except KeyboardInterrupt:
                # Otherwise FFmpeg could outlive the cleanup of `path`, or closing its pipe could mask the interrupt.
                ffmpeg.kill()
                ffmpeg.wait()
                with suppress(BrokenPipeError):
                    ffmpeg.stdin.close()
                raise
        if ffmpeg.returncode:
            log_file.seek(0)
            reason = log_file.readline().decode(errors="replace").strip() or f"status {ffmpeg.returncode}"
            raise InputError(f"FFmpeg could not write the video ({reason}); free some space or choose another file")


def build_metadata_options(provenance: Provenance | None) -> list[str]:
    """Return the FFmpeg output options that store `provenance` in the container's comment."""
    if provenance is None:
        return []
    # A command-line argument cannot contain a null character.
    return ["-metadata", "comment=" + ". ".join(provenance.format_lines()).replace("\0", "")]


def build_gif_options(palette: Image.Image, temporary_directory: Path) -> list[str]:
    """Save the 16 by 16 pixel `palette` in `temporary_directory`, and return FFmpeg's GIF options that use it."""
    palette_path = temporary_directory / "palette.png"
    palette.save(palette_path)
    return ["-i", str(palette_path), "-lavfi", "paletteuse=dither=none", "-f", "gif"]


def write_video(motion: Motion, path: Path, body: BodySource | None = None) -> None:
    """Write `motion` under its first caption as an MP4 or a looping GIF, according to the suffix of `path`."""
    suffix = path.suffix.lower()
    motion, bodies = dress(motion.resample(min(motion.fps, MAX_FPS_BY_SUFFIX[suffix])), body)
    frame_indices = np.arange(motion.num_frames)
    width, height = FRAME_SIZE_BY_SUFFIX[suffix]
    camera = select_camera(motion, frame_indices, width / height, is_smoothed=True, bodies=bodies)
    heading = draw_heading(" ".join(motion.captions[:1]), motion, width, BACKGROUND_COLOR)
    heading_bytes = heading.tobytes()
    raw_frames = (
        heading_bytes + image.tobytes()
        for image in render_frames(motion, bodies, frame_indices, camera, (width, height))
    )
    with TemporaryDirectory() as temporary_directory:
        output_options = [*H264_OPTIONS, *build_metadata_options(motion.provenance)]
        if suffix == ".gif":
            output_options = build_gif_options(_build_gif_palette(motion, bodies), Path(temporary_directory))
        encode_video(raw_frames, (width, heading.height + height), motion.fps, output_options, path)

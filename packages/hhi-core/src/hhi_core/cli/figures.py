"""The flags of `hhi view` for time-lapse figures and side-by-side videos."""

import re
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

import tyro

from hhi_core.errors import InputError
from hhi_core.files import check_inputs_not_overwritten, check_writable
from hhi_core.settings import require
from hhi_core.viewer.figure_style import ALPHA_VIDEO_SUFFIXES, CameraName, SpreadAxis

if TYPE_CHECKING:
    from hhi_core.body import BodySource
    from hhi_core.motion import Motion


def _parse_resolution(text: str | None) -> int | tuple[int, int] | None:
    if text is None:
        return None
    if not (match := re.fullmatch(r"([0-9]{1,9})(?:[xX]([0-9]{1,9}))?", text)):
        raise InputError(f"--resolution {text!r} is not a size in pixels; give a width such as 3000, or 1920x1080")
    return (int(match[1]), int(match[2])) if match[2] else int(match[1])


def _get_default_labels(named_clips: Sequence[tuple[Path, "Motion"]]) -> list[str]:
    """Return each clip's caption or file stem. Equal captions are prefixed with the path components that differ."""
    captions = [motion.captions[0] if motion.captions else "" for _, motion in named_clips]
    labels = [caption or path.stem for caption, (path, _) in zip(captions, named_clips, strict=True)]
    if len(set(labels)) == len(labels):
        return labels
    names = [path.stem for path, _ in named_clips]
    if len(set(names)) < len({path for path, _ in named_clips}):
        names = [f"{path.absolute().parent.name}/{path.stem}" for path, _ in named_clips]
    return [f"{name}: {caption}" if caption else name for name, caption in zip(names, captions, strict=True)]


@dataclass(frozen=True)
class FigureOptions:
    """Figures for a paper."""

    time_lapse: bool = False
    """Write a .png with several poses of each clip, the earlier ones fainter, and a row for each clip."""
    side_by_side: bool = False
    """Write one video with a panel for each clip, instead of a numbered video for each."""
    camera: CameraName = "auto"
    """The view, relative to the first person's heading in the first frame."""
    azimuth: float | None = None
    """Degrees around the first person: 0 is their front and 90 their left. It overrides that of --camera."""
    elevation: float | None = None
    """Degrees above the horizon, from 0 to 90. It overrides that of --camera."""
    resolution: str | None = None
    """The size in pixels, as WIDTH or WIDTHxHEIGHT."""
    transparent: bool = False
    """Write a transparent background; needs .png, .webm or .mov."""
    labels: tuple[str, ...] | None = None
    """A label for each clip; by default its caption or file name."""
    text: bool = True
    """Draw no labels or provenance; the provenance stays in the metadata."""
    poses: int | None = None
    """Time-lapse: the number of evenly spaced poses; by default 5."""
    frames: tuple[int, ...] | None = None
    """Time-lapse: the frame indices to draw, from 0; -1 is the last."""
    spread: float | None = None
    """Time-lapse: metres added between poses; 0 keeps true positions. By default overlapping poses are separated."""
    spread_axis: SpreadAxis = "view"
    """Time-lapse: spread from left to right in the picture, or along a world axis."""
    columns: int | None = None
    """Side by side: the number of panels in a row."""

    def is_requested(self, output_path: Path | None) -> bool:
        """Return whether a flag or the suffix of `output_path` selects a figure."""
        has_figure_suffix = output_path is not None and output_path.suffix.lower() in ALPHA_VIDEO_SUFFIXES
        return has_figure_suffix or self != DEFAULT_FIGURE_OPTIONS

    def check_output(self, output_path: Path | None, input_paths: Iterable[Path | None]) -> Path:
        """Validate the combination of flags and `output_path` before any clip is read, and return `output_path`."""
        if output_path is None or output_path.suffix.lower() == ".html":
            raise InputError("the figure flags need a picture or a video; give --time-lapse -o NAME.png or -o NAME.mp4")
        require(not (self.time_lapse and self.side_by_side), "give either --time-lapse or --side-by-side, not both")
        if self.time_lapse:
            require(self.columns is None, "--columns applies to a video; remove it, or remove --time-lapse")
        else:
            require(
                self.side_by_side or output_path.suffix.lower() != ".png",
                "the figure flags do not apply to a contact sheet; add --time-lapse",
            )
            require(
                (self.poses, self.frames, self.spread, self.spread_axis) == (None, None, None, "view"),
                "--poses, --frames, --spread and --spread-axis need --time-lapse and a .png output",
            )
        check_inputs_not_overwritten([output_path], [path for path in input_paths if path is not None])
        check_writable(output_path)
        return output_path

    def save_figure(
        self, named_clips: Sequence[tuple[Path, "Motion"]], output_path: Path, body: "BodySource | None"
    ) -> None:
        """Write the (source path, clip) pairs `named_clips` to `output_path`, which `check_output` has accepted."""
        from hhi_core import viewer

        motions = [motion for _, motion in named_clips]
        shared_options: dict[str, Any] = {
            "labels": _get_default_labels(named_clips) if self.labels is None else self.labels,
            "text": self.text,
            "camera": self.camera,
            "azimuth": self.azimuth,
            "elevation": self.elevation,
            "resolution": _parse_resolution(self.resolution),
            "transparent": self.transparent,
            "body": body,
        }
        if self.time_lapse:
            viewer.save_time_lapse(
                motions,
                output_path,
                poses=self.poses,
                frames=self.frames,
                spread=self.spread,
                spread_axis=self.spread_axis,
                **shared_options,
            )
        else:
            viewer.save_side_by_side(motions, output_path, columns=self.columns, **shared_options)


FigureFlags = Annotated[FigureOptions, tyro.conf.arg(name="")]
DEFAULT_FIGURE_OPTIONS = FigureOptions()

"""Flags for reading, writing and scoring motion files. Importing this module loads no numerical library."""

from collections.abc import Iterable
from dataclasses import dataclass, replace
from functools import cached_property
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

import tyro

from hhi_core.evaluation.two_person.protocols import BenchmarkOptions
from hhi_core.formats.options import BoneNaming, RotationOrder, UpAxis
from hhi_core.formats.reading_flags import InputOptions
from hhi_core.settings import require
from hhi_core.terminal import OverwriteFlag

if TYPE_CHECKING:
    from hhi_core.body import BodySource
    from hhi_core.characters import CharacterSet
    from hhi_core.formats.saving import OutputPlan
    from hhi_core.motion import Motion


@dataclass(frozen=True)
class CharacterOptions:
    """Your own characters."""

    characters: Annotated[tuple[Path, ...], tyro.conf.arg(metavar="FILE ...")] = ()
    """Rigged .glb, .gltf, .vrm or .fbx characters, or .bvh skeletons: one for each person, or one for everybody."""
    character_mapping: Path | None = None
    """A file of lines such as 'Bone12 = left_wrist', for characters whose bone names are not recognized."""

    @cached_property
    def character_set(self) -> "CharacterSet | None":
        """The loaded `characters`, or None if there are none."""
        if not self.characters:
            require(self.character_mapping is None, "--character-mapping needs --characters; give both")
            return None
        from hhi_core.characters import load_characters

        return load_characters(self.characters, self.character_mapping)

    def get_drawn_body(self, body: "BodySource | None") -> "BodySource | None":
        """Return the body source that draws `characters`, with the contacts of `body`, or else `body` itself."""
        return body if self.character_set is None else replace(self.character_set, source_body=body)


@dataclass(frozen=True)
class WriteOptions(CharacterOptions):
    """How to write the output."""

    fps: float | None = None
    """Resample to this frame rate."""
    bones: BoneNaming | None = None
    """Write .bvh or .glb on the standard skeleton, with these bone names."""
    out_unit: float | None = None
    """Metres per unit of a .bvh or .npy output, such as 0.01; by default 1."""
    out_up: UpAxis | None = None
    """The up axis of a .bvh or .npy output (by default y) or of SMPL parameters (z)."""
    rotation_order: RotationOrder | None = None
    """The Euler angle order of a .bvh output; by default ZXY."""
    overwrite: OverwriteFlag = False

    @property
    def _format_options(self) -> dict[str, Any]:
        return {"bones": self.bones, "unit": self.out_unit, "up": self.out_up, "rotation_order": self.rotation_order}

    def plan_output(
        self, output_path: Path, inputs: Iterable[Path | None], person_count: int = 1, clip_count: int = 1
    ) -> "OutputPlan":
        """Validate `output_path` before any work: it must be writable, and replace no input or protected file."""
        from hhi_core.formats.saving import plan_output
        from hhi_core.motion.clip import check_fps

        if self.fps is not None:
            check_fps(self.fps)
        input_paths = [path for path in (*inputs, self.character_mapping) if path is not None]
        return plan_output(
            output_path,
            [person_count] * clip_count,
            overwrite=self.overwrite,
            inputs=input_paths,
            characters=self.character_set,
            **self._format_options,
        )

    def save_clips(
        self, motions: "Iterable[Motion]", plan: "OutputPlan", body: "BodySource | None" = None
    ) -> list[Path]:
        """Write `motions` according to `plan`, resampled to `fps` if that is set, and return the output paths."""
        return plan.write((motion if self.fps is None else motion.resample(self.fps) for motion in motions), body)


InputFiles = tyro.conf.Positional[list[Path]]
ReadFlags = Annotated[InputOptions, tyro.conf.arg(name="")]
WriteFlags = Annotated[WriteOptions, tyro.conf.arg(name="")]
CharacterFlags = Annotated[CharacterOptions, tyro.conf.arg(name="")]
BenchmarkFlags = Annotated[BenchmarkOptions, tyro.conf.arg(name="")]
DEFAULT_READ_OPTIONS = InputOptions()
DEFAULT_CHARACTER_OPTIONS = CharacterOptions()
DEFAULT_WRITE_OPTIONS = WriteOptions()

"""Save motion files: derive the output paths of each clip and dispatch on the format."""

import warnings
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import TYPE_CHECKING, Any

from hhi_core.body import BodySource
from hhi_core.errors import InputError
from hhi_core.files import (
    FileTransaction,
    PathLike,
    check_derived_outputs,
    check_inputs_not_overwritten,
    check_writable,
)
from hhi_core.formats.bvh import write_bvh
from hhi_core.formats.earlier_output import find_clip_files, find_numbered_files, find_person_files
from hhi_core.formats.glb import MaterialColors, write_glb
from hhi_core.formats.glb.vrma import write_vrma
from hhi_core.formats.joint_arrays import write_joint_array
from hhi_core.formats.naming import PER_PERSON_SUFFIXES, SMPL_SUFFIXES, append_stem_tag, format_person_label, get_suffix
from hhi_core.formats.native import write_native
from hhi_core.formats.options import BoneNaming, RotationOrder, UpAxis, check_format_options
from hhi_core.motion import Motion
from hhi_core.motion.shape import ModelFamily
from hhi_core.settings import require

if TYPE_CHECKING:
    from hhi_core.characters import Character, CharacterSet, CharacterSources

MAX_CLIPS_BY_SUFFIX = {".html": 10_000, ".png": 256}
"""Formats that hold several clips in one file, with the largest clip count that browsers and image viewers open."""
WRITE_OPTIONS_BY_SUFFIX: dict[str, tuple[str, ...]] = {
    ".npz": (),
    ".glb": ("bones",),
    ".bvh": ("bones", "unit", "up", "rotation_order"),
    ".vrma": (),
    ".npy": ("unit", "up"),
    **dict.fromkeys(SMPL_SUFFIXES, ("up",)),
    **dict.fromkeys((*MAX_CLIPS_BY_SUFFIX, ".mp4", ".gif"), ()),
}
"""The names of the `save` options that each format accepts."""
CHARACTER_OUTPUT_SUFFIXES = (".glb", ".bvh", ".vrma", *MAX_CLIPS_BY_SUFFIX, ".mp4", ".gif")
_SUFFIXES_WITHOUT_OBJECTS = (*PER_PERSON_SUFFIXES, ".npy")


def _check_format(path: Path, clip_count: int, options: dict[str, Any]) -> None:
    if (suffix := get_suffix(path)) not in WRITE_OPTIONS_BY_SUFFIX:
        raise InputError(f"cannot write {path}: unknown suffix; use one of {', '.join(WRITE_OPTIONS_BY_SUFFIX)}")
    if clip_count > (max_clip_count := MAX_CLIPS_BY_SUFFIX.get(suffix, clip_count)):
        raise InputError(
            f"{clip_count:,} clips is over the limit of {max_clip_count:,} for one {path.suffix} file; write several"
        )
    check_format_options(**options)
    for option_name, option_value in options.items():
        if option_value is not None and option_name not in WRITE_OPTIONS_BY_SUFFIX[suffix]:
            supported_suffixes = ", ".join(
                other_suffix
                for other_suffix, option_names in WRITE_OPTIONS_BY_SUFFIX.items()
                if option_name in option_names
            )
            option_label = {"unit": "unit", "up": "up axis", "bones": "bone names"}.get(option_name, "rotation order")
            raise InputError(
                f"cannot write {path}: {suffix} has no choice of {option_label}; "
                f"leave it out, or write {supported_suffixes}"
            )
    check_writable(path)


def _get_clip_paths(path: Path, person_counts: Sequence[int]) -> list[list[Path]]:
    """Return the output paths per clip for `path`. An HTML page or a frame grid is one file for all clips."""
    if len(person_counts) <= 1 or get_suffix(path) in MAX_CLIPS_BY_SUFFIX:
        return [_get_person_paths(path, person_count) for person_count in person_counts[:1]]
    digit_count = len(str(len(person_counts) - 1))
    return [
        _get_person_paths(append_stem_tag(path, f"{index:0{digit_count}}"), person_count)
        for index, person_count in enumerate(person_counts)
    ]


def get_output_family(path: Path) -> ModelFamily | None:
    """Return the body model family that the suffix of `path` requires, or None if it requires none."""
    return SMPL_SUFFIXES.get(get_suffix(path))


def _get_person_paths(path: Path, person_count: int) -> list[Path]:
    if person_count == 1 or get_suffix(path) not in PER_PERSON_SUFFIXES:
        return [path]
    return [append_stem_tag(path, format_person_label(person_index)) for person_index in range(person_count)]


def _get_material_colors() -> MaterialColors:
    from hhi_core.viewer import palette

    return MaterialColors(palette.get_person_color, palette.MOVING_OBJECT_COLOR, palette.CONTACT_COLOR)


def _write_character_file(
    clip: Motion, characters: Sequence["Character"], path: Path, suffix: str, options: dict[str, Any]
) -> None:
    """Write `clip`, which is retargeted to `characters`, in a format that keeps their own skeletons."""
    from hhi_core.characters.glb_export import write_characters_glb
    from hhi_core.characters.skeleton_export import write_character_bvh, write_character_vrma

    match suffix:
        case ".glb":
            write_characters_glb(clip, characters, path, _get_material_colors())
        case ".bvh":
            write_character_bvh(clip, characters[0], path, **options)
        case _:
            write_character_vrma(clip, characters[0], path)


def _write_file(clips: list[Motion], path: Path, suffix: str, body: BodySource | None, options: dict[str, Any]) -> None:
    match suffix:
        case ".npz":
            write_native(clips[0], path)
        case ".bvh":
            write_bvh(clips[0], path, **options)
        case ".npy":
            write_joint_array(clips[0], path, **options)
        case ".glb":
            write_glb(clips[0], path, body, _get_material_colors(), **options)
        case ".vrma":
            write_vrma(clips[0], path)
        case ".html":
            from hhi_core.viewer.page import write_page

            write_page(clips, path, body, options.get("recipes", ()))
        case ".png":
            from hhi_core.viewer.frame_grid import write_frame_grid

            write_frame_grid(clips, path, body)
        case ".mp4" | ".gif":
            from hhi_core.viewer.video import write_video

            write_video(clips[0], path, body)
        case _:
            from hhi_core.formats.smpl import write_smpl

            write_smpl(clips[0], path, body, SMPL_SUFFIXES[suffix], **options)


@dataclass(frozen=True)
class OutputPlan:
    """The files of one output, checked by `plan_output`."""

    path: Path
    clip_count: int
    clip_files: list[list[Path]]
    previous_output_files: list[Path]
    """Files of an earlier output at `path`. Those that are not overwritten are deleted."""
    options: dict[str, Any]
    characters: "CharacterSet | None" = None

    def _get_drawn_body(self, body: BodySource | None) -> BodySource | None:
        return body if self.characters is None else replace(self.characters, source_body=body)

    def _stage_clip(
        self, transaction: FileTransaction, clip: Motion, files: list[Path], body: BodySource | None
    ) -> None:
        suffix = get_suffix(self.path)
        if suffix in _SUFFIXES_WITHOUT_OBJECTS and clip.objects:
            object_names = ", ".join(dict.fromkeys(rigid_object.name for rigid_object in clip.objects))
            warnings.warn(
                f"{suffix} holds no objects, so {object_names} is left out; .glb and .npz keep objects", stacklevel=2
            )
        # Retarget before splitting, because the people share the floor height and their contacts.
        characters = ()
        if self.characters is not None and suffix in (".glb", *PER_PERSON_SUFFIXES):
            characters = self.characters.assign(clip.num_people)
            clip = replace(self.characters, source_body=body).retarget(clip)
        elif "bones" in self.options or suffix in (".vrma", *SMPL_SUFFIXES):
            clip = clip.retarget()
        file_motions = (
            [clip.select(person_index) for person_index in range(clip.num_people)] if len(files) > 1 else [clip]
        )
        for file_index, (file, file_motion) in enumerate(zip(files, file_motions, strict=True)):
            with transaction.stage(file) as temporary_path:
                if file_characters := characters[file_index : file_index + file_motion.num_people]:
                    _write_character_file(file_motion, file_characters, temporary_path, suffix, self.options)
                else:
                    _write_file([file_motion], temporary_path, suffix, self._get_drawn_body(body), self.options)

    def _stage_combined_file(self, transaction: FileTransaction, clips: list[Motion], body: BodySource | None) -> None:
        with transaction.stage(self.path) as temporary_path:
            _write_file(clips, temporary_path, get_suffix(self.path), self._get_drawn_body(body), self.options)

    def _stage_clips(
        self, transaction: FileTransaction, clips: Iterable[Motion], body: BodySource | None
    ) -> Iterator[list[Path]]:
        transaction.remove(self.previous_output_files)
        for clip, files in zip(clips, self.clip_files, strict=True):
            self._stage_clip(transaction, clip, files, body)
            yield files

    def stage(self, transaction: FileTransaction, clips: Iterable[Motion], body: BodySource | None) -> list[Path]:
        """Stage `clips` in a `transaction` that the caller commits, and return their output paths."""
        if get_suffix(self.path) in MAX_CLIPS_BY_SUFFIX:
            self._stage_combined_file(transaction, list(clips), body)
            return [self.path]
        return [file for files in self._stage_clips(transaction, clips, body) for file in files]

    def write(self, clips: Iterable[Motion], body: BodySource | None = None) -> list[Path]:
        """Write `clips`, which may be generated lazily, and return their files.

        After an error no file has changed. After Ctrl-C, the output consists of the finished clips, if there are any.
        """
        is_combined_file = get_suffix(self.path) in MAX_CLIPS_BY_SUFFIX
        completed_clips: list[Any] = []
        with FileTransaction() as transaction:
            try:
                for clip_or_files in clips if is_combined_file else self._stage_clips(transaction, clips, body):
                    completed_clips.append(clip_or_files)
            except KeyboardInterrupt:
                if not completed_clips:
                    raise
            if is_combined_file:
                self._stage_combined_file(transaction, completed_clips, body)
            transaction.discard(file for files in self.clip_files[len(completed_clips) :] for file in files)
        written_files = [file for files in self.clip_files[: len(completed_clips)] for file in files]
        if len(completed_clips) < self.clip_count:
            file_range = " to ".join(map(str, dict.fromkeys([written_files[0], written_files[-1]])))
            raise KeyboardInterrupt(
                f"interrupted; {len(completed_clips)} of {self.clip_count} clips are saved in {file_range}"
            )
        return written_files


def _find_earlier_files(path: Path, clip_files: list[list[Path]]) -> list[Path]:
    if get_suffix(path) in MAX_CLIPS_BY_SUFFIX:
        return []
    numbered_files = find_numbered_files(path, len(clip_files))
    if len(clip_files) > 1:
        return [*find_clip_files(path), *numbered_files]
    return numbered_files if clip_files == [[path]] else [*find_person_files(path), *numbered_files]


def _load_output_characters(
    path: Path, characters: "CharacterSources", mapping: PathLike | None, person_count: int, bones: BoneNaming | None
) -> "CharacterSet":
    from hhi_core.characters import load_characters

    require(
        get_suffix(path) in CHARACTER_OUTPUT_SUFFIXES,
        f"cannot write {path}: {get_suffix(path)} holds no characters; write {', '.join(CHARACTER_OUTPUT_SUFFIXES)}",
    )
    require(bones is None, "characters keep their own bone names; give either characters or bones")
    character_set = load_characters(characters, mapping)
    character_set.assign(person_count)
    return character_set


def plan_output(
    path: PathLike,
    person_counts: Sequence[int] = (1,),
    *,
    overwrite: bool = False,
    inputs: Sequence[Path] = (),
    extra_files: Sequence[Path] = (),
    characters: "CharacterSources | None" = None,
    character_mapping: PathLike | None = None,
    **options: Any,
) -> OutputPlan:
    """Validate an output path before its clips are computed. `person_counts` has the person count of each clip.

    `path` itself may be replaced. Replacing a file with a derived name, including `extra_files` and an earlier
    numbered set, requires `overwrite`. None of `inputs` is ever replaced. The other options are those of `save`.
    """
    path = Path(path)
    if not person_counts:
        raise InputError(f"cannot write {path}: there are no clips")
    _check_format(path, len(person_counts), options)
    character_set = None
    if characters is None:
        require(character_mapping is None, "a character mapping needs characters; give --characters too")
    else:
        character_set = _load_output_characters(
            path, characters, character_mapping, max(person_counts), options.get("bones")
        )
        inputs = [*inputs, *(character.path for character in character_set.characters)]
    clip_files = _get_clip_paths(path, person_counts)
    earlier_files = _find_earlier_files(path, clip_files)
    derived_files = [*earlier_files, *(file for files in clip_files for file in files if file != path), *extra_files]
    check_inputs_not_overwritten([path, *derived_files], inputs)
    for file in derived_files:
        check_writable(file)
    check_derived_outputs(derived_files, overwrite=overwrite)
    specified_options = {
        option_name: option_value for option_name, option_value in options.items() if option_value is not None
    }
    return OutputPlan(path, len(person_counts), clip_files, earlier_files, specified_options, character_set)


def save_named_clip(motion: Motion, path: Path, body: BodySource | None = None) -> None:
    """Write `motion` to exactly `path`, in a dataset directory where NAME_0 and NAME_1 are unrelated to NAME."""
    OutputPlan(path, 1, [[path]], [], {}).write([motion], body)


def save(
    motions: Motion | Sequence[Motion],
    path: PathLike,
    *,
    body: BodySource | None = None,
    characters: "CharacterSources | None" = None,
    character_mapping: PathLike | None = None,
    bones: BoneNaming | None = None,
    unit: float | None = None,
    up: UpAxis | None = None,
    rotation_order: RotationOrder | None = None,
    overwrite: bool = False,
) -> list[Path]:
    """Write `motions` and return the output paths.

    An .html or .png file holds all clips. Other formats get one numbered file per clip, and single-person formats get
    NAME_a, NAME_b. `body` supplies the mesh for formats that need one. `bones` retargets to the standard skeleton with
    that naming convention. `unit` is metres per file unit. An option that the format does not accept is an error.

    `characters` are rigged character files, one for each person or one for everybody, which replace the body.
    `character_mapping` is a file that names their bones, as for `hhi_core.characters.load_character`.

    `path` itself is replaced. A file with a derived name, or an earlier numbered set, is replaced only with
    `overwrite`. All files are written in one transaction.
    """
    clips = [motions] if isinstance(motions, Motion) else list(motions)
    options: dict[str, Any] = {"bones": bones, "unit": unit, "up": up, "rotation_order": rotation_order}
    options |= {"characters": characters, "character_mapping": character_mapping}
    return plan_output(path, [clip.num_people for clip in clips], overwrite=overwrite, **options).write(clips, body)

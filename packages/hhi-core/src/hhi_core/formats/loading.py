"""Load motion files: dispatch on the format and merge the people of several files into one clip."""

import re
import warnings
from collections import Counter
from collections.abc import Generator, Mapping, Sequence
from contextlib import contextmanager, suppress
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
from jaxtyping import Float

from hhi_core.archives import read_npy_header
from hhi_core.body import BodySource
from hhi_core.errors import InputError
from hhi_core.files import PathLike, is_file
from hhi_core.formats.amc import find_skeleton_files, read_amc
from hhi_core.formats.array_layouts import INTERMASK_SHAPE, PointClip, read_array_clips
from hhi_core.formats.bones import apply_bone_mapping, read_bone_mapping, to_standard_joint_order
from hhi_core.formats.bvh import read_bvh
from hhi_core.formats.coordinates import check_extent, mocap_to_world, scene_to_world
from hhi_core.formats.fbx import read_fbx
from hhi_core.formats.glb import read_glb_people
from hhi_core.formats.naming import SMPL_SUFFIXES, get_stem, get_suffix
from hhi_core.formats.native import read_native
from hhi_core.formats.options import AnimationSelector, UpAxis, check_format_options, find_animation_index
from hhi_core.formats.points import points_to_world
from hhi_core.formats.rigs import merge_person_motions
from hhi_core.formats.smpl import SmplPerson, read_smpl, smpl_people_to_world
from hhi_core.formats.smpl_layouts import PICKLE_SUFFIXES, has_smpl_parameters
from hhi_core.motion.clip import Motion
from hhi_core.motion.plausibility import ensure_plausible_motion
from hhi_core.motion.skeleton import BODY_JOINT_COUNT
from hhi_core.settings import require

POINT_SUFFIXES = (".npy", ".c3d")
_MOCAP_SUFFIXES = (".bvh", ".amc", ".fbx")
_WORLD_CONVERTERS = {".bvh": mocap_to_world, ".amc": mocap_to_world, ".glb": scene_to_world, ".fbx": scene_to_world}
_GLTF_SUFFIXES = (".glb", ".gltf", ".vrm", ".vrma")
READABLE_SUFFIXES = (".npz", *_GLTF_SUFFIXES, *_MOCAP_SUFFIXES, *POINT_SUFFIXES)
"""Suffixes that identify clips in a directory. `load` also accepts .pt and .pkl, which usually hold other data."""


class PointTrajectories(NamedTuple):
    """Joint or marker positions before skeleton fitting, in metres with Y up."""

    positions: Float[np.ndarray, "people frames points 3"]
    fps: float
    marker_names: Sequence[str] | None
    """None for joints, which are in SMPL joint order."""


@dataclass(frozen=True)
class _LoadOptions:
    """The keyword arguments of `load`."""

    unit: float | None = None
    up: UpAxis | None = None
    fps: float | None = None
    animation: AnimationSelector | None = None
    body: BodySource | None = None
    mapping: PathLike | None = None

    def __post_init__(self) -> None:
        check_format_options(unit=self.unit, up=self.up)


@contextmanager
def prefix_errors_with_paths(*files: Path) -> Generator[None]:
    """Prefix the message of any `InputError` with `files`, unless it already contains one of them."""
    try:
        # Overflow yields NaN or infinity, which later validation reports with the file name.
        with np.errstate(all="ignore"):
            yield
    except InputError as error:
        has_path = any(str(file) in str(error) for file in files)
        # Names read from a file may contain line breaks.
        cause = " ".join(str(error).splitlines())
        raise InputError(cause if has_path else f"{', '.join(map(str, files))}: {cause}") from None


def check_input_paths(paths: Sequence[PathLike], suffixes: Sequence[str]) -> list[Path]:
    """Return `paths`, raising `InputError` unless each is a file with one of `suffixes`."""
    require(bool(paths), "no file was given; name one file, or one for each person")
    files = [Path(path) for path in paths]
    for path in files:
        if not is_file(path):
            require(not path.is_dir(), f"cannot read {path}: it is a directory; name the files in it")
            raise InputError(f"cannot read {path}: there is no such file; check the path")
        require(
            path.suffix.lower() in suffixes, f"cannot read {path}: unknown suffix; use one of {', '.join(suffixes)}"
        )
    return files


def _read_samples(path: Path, meters_per_unit: float | None) -> list[PointClip]:
    with prefix_errors_with_paths(path):
        if path.suffix.lower() == ".npy":
            return read_array_clips(path)
        from hhi_core.formats.c3d import read_markers

        return [read_markers(path, meters_per_unit)]


def _load_point_clips(files: Sequence[Path], options: _LoadOptions, *, all_samples: bool = False) -> list[PointClip]:
    """Return the sample selected by `options.animation`; by default the first, or all if `all_samples`."""
    samples_by_file = [_read_samples(path, options.unit) for path in files]
    with prefix_errors_with_paths(*files):
        require(
            len({*map(len, samples_by_file)}) == 1,
            "the files hold different numbers of samples; give files of one take",
        )
        samples = list(zip(*samples_by_file, strict=True))
        captions = ["; ".join(sample[0].captions) for sample in samples]
        if options.animation is not None:
            samples = [samples[find_animation_index(captions, options.animation)]]
        elif len(samples) > 1 and not all_samples:
            warnings.warn(
                f"{files[0]} holds {len(samples)} samples: read the first; "
                f"select another with --animation 1 to {len(samples) - 1}",
                stacklevel=3,
            )
            samples = samples[:1]
        return [points_to_world(sample, options.unit, options.up, options.fps) for sample in samples]


def load_points(
    *paths: PathLike,
    unit: float | None = None,
    up: UpAxis | None = None,
    fps: float | None = None,
    animation: AnimationSelector | None = None,
) -> PointTrajectories:
    """Load the joints or markers of .npy or .c3d files, from one file or one file per person.

    The options are those of `load`.
    """
    files = check_input_paths(paths, POINT_SUFFIXES)
    for path in files:
        require(
            _detect_format(path) == "points",
            f"{path} holds SMPL parameters, not points; read it with hhi convert or load",
        )
    (clip,) = _load_point_clips(files, _LoadOptions(unit, up, fps, animation))
    return PointTrajectories(clip.positions, clip.fps, clip.marker_names)


def _fit_skeleton(clip: PointClip, body: BodySource | None) -> Motion:
    if clip.marker_names is None and clip.positions.shape[2] == BODY_JOINT_COUNT and body is None:
        return Motion.from_joints(clip.positions, clip.fps, rotations=clip.rotations, captions=clip.captions)
    from hhi_core.body.fitting import fit_points

    return replace(fit_points(clip.positions, clip.fps, clip.marker_names, body=body), captions=clip.captions)


def _detect_format(path: Path) -> str:
    """Return "smpl", "points", ".glb" for every form of glTF, or else the suffix of `path`."""
    suffix = path.suffix.lower()
    with prefix_errors_with_paths(path):
        if has_smpl_parameters(path):
            return "smpl"
    return "points" if suffix in POINT_SUFFIXES else ".glb" if suffix in _GLTF_SUFFIXES else suffix


def _read_motions(path: Path, file_format: str, skeleton_path: Path | None, options: _LoadOptions) -> list[Motion]:
    match file_format:
        case ".bvh":
            return [read_bvh(path, options.fps)]
        case ".amc" if skeleton_path:
            return [read_amc(path, skeleton_path)]
        case ".glb":
            return read_glb_people(path, animation=options.animation)
        case ".fbx":
            return read_fbx(path, convert_to_meters=options.unit is None, animation=options.animation)
        case _:
            return [read_native(path)]


def _load_skeletal_clip(
    paths_and_formats: Sequence[tuple[Path, str]], skeleton_paths: Mapping[Path, Path], options: _LoadOptions
) -> Motion:
    motions: list[Motion] = []
    file_formats: list[str] = []
    smpl_people: dict[int, SmplPerson] = {}
    for path, file_format in paths_and_formats:
        with prefix_errors_with_paths(path):
            if file_format == "smpl":
                file_people = read_smpl(path, options.body, options.fps)
                smpl_people.update(enumerate(file_people, start=len(motions)))
                person_motions = [person.motion for person in file_people]
            else:
                person_motions = _read_motions(path, file_format, skeleton_paths.get(path), options)
        motions += person_motions
        file_formats += [file_format] * len(person_motions)
    with prefix_errors_with_paths(*(path for path, _ in paths_and_formats)):
        if smpl_people:
            converted_motions = smpl_people_to_world([*smpl_people.values()], options.unit, options.up)
            for index, motion in zip(smpl_people, converted_motions, strict=True):
                motions[index] = motion
        if options.mapping is not None:
            motions = apply_bone_mapping(motions, read_bone_mapping(Path(options.mapping)))
        for convert_to_world in dict.fromkeys(_WORLD_CONVERTERS.values()):
            if motion_indices := [
                index
                for index, file_format in enumerate(file_formats)
                if _WORLD_CONVERTERS.get(file_format) is convert_to_world
            ]:
                converted_motions = convert_to_world([motions[i] for i in motion_indices], options.unit, options.up)
                for index, motion in zip(motion_indices, converted_motions, strict=True):
                    motions[index] = to_standard_joint_order(motion)
        if options.fps is not None:
            motions = [replace(motion, fps=options.fps) for motion in motions]
        for motion in motions:
            object_points = (
                points
                for rigid_object in motion.objects
                for points in (rigid_object.positions, rigid_object.mesh.vertices)
            )
            check_extent(motion.joints, motion.rest_joints, *object_points)
        # Merging would drop the constraint reports of a single native file.
        clip = motions[0] if file_formats == [".npz"] else merge_person_motions(motions)
        # Native files load unmodified.
        return clip if set(file_formats) == {".npz"} else ensure_plausible_motion(clip)


def _load_clips(paths: Sequence[PathLike], options: _LoadOptions, *, all_samples: bool) -> list[Motion]:
    input_paths = check_input_paths(paths, (*READABLE_SUFFIXES, *PICKLE_SUFFIXES, ".asf"))
    files = [path for path in input_paths if path.suffix.lower() != ".asf"]
    skeleton_paths = find_skeleton_files(input_paths)
    file_formats = [*map(_detect_format, files)]
    if "points" not in file_formats:
        require(
            options.animation is None or ".glb" in file_formats or ".fbx" in file_formats,
            f"--animation applies to {', '.join(_GLTF_SUFFIXES)}, .fbx and .npy samples, not to {input_paths[0]}; "
            "leave it out",
        )
        paths_and_formats = [*zip(files, file_formats, strict=True)]
        return [_load_skeletal_clip(paths_and_formats, skeleton_paths, options)]
    require(
        len({path.suffix.lower() for path in files}) == len(set(file_formats)) == 1 and options.mapping is None,
        f"{files[0]}: joint arrays and markers cannot be combined with another format or a mapping; "
        "convert them to .npz first",
    )
    clips = _load_point_clips(files, options, all_samples=all_samples)
    with prefix_errors_with_paths(*files):
        return [ensure_plausible_motion(_fit_skeleton(clip, options.body)) for clip in clips]


def load(
    *paths: PathLike,
    unit: float | None = None,
    up: UpAxis | None = None,
    fps: float | None = None,
    body: BodySource | None = None,
    mapping: PathLike | None = None,
    animation: AnimationSelector | None = None,
) -> Motion:
    """Load one clip from one file, or from one file per person.

    If the format declares no `unit` (metres per file unit) or `up` axis and none is passed, it is inferred from the
    skeleton. `fps` overrides the frame rate in the files. `body` is the body model for SMPL parameters, or the one to
    fit to joints and markers. `mapping` is a file that maps unknown bone names to standard joints. `animation` is the
    name or index of a glTF or FBX animation or of an array's sample; the default is the first, with a warning. People
    whose skeletons differ are retargeted to the standard skeleton.
    """
    (motion,) = _load_clips(paths, _LoadOptions(unit, up, fps, animation, body, mapping), all_samples=False)
    return motion


def load_all(*paths: PathLike, **options: Any) -> list[Motion]:
    """Load every sample of a batched array as a separate clip. `options` are those of `load`."""
    return _load_clips(paths, _LoadOptions(**options), all_samples=True)


def _is_intermask_array(path: Path) -> bool:
    with suppress(InputError):
        return read_npy_header(path).shape[1:] == INTERMASK_SHAPE
    return False


def _get_clip_key(path: Path) -> Path | None:
    """Return a key that the files of one clip's people share, or None if `path` does not name one person."""
    stem = get_stem(path).lower()
    suffix = get_suffix(path)
    if (person_match := re.fullmatch(r"(.+)_[a-z]", stem)) and suffix in (
        *_MOCAP_SUFFIXES,
        *POINT_SUFFIXES,
        *SMPL_SUFFIXES,
    ):
        return path.with_name(person_match[1] + suffix)
    if stem in ("p1", "p2") and suffix in (".npz", ".npy"):
        return path.with_name(f"p*{suffix}")
    if suffix == ".npy" and (directory := path.absolute().parent).name in ("person1", "person2"):
        return directory.with_name("person*") / path.name
    if suffix == ".npy" and stem.endswith(("_0", "_1")) and _is_intermask_array(path):
        return path.with_name(f"{stem[:-1]}*{suffix}")
    return None


def group_files_by_clip(files: Sequence[Path], *, should_separate: bool = False) -> list[list[Path]]:
    """Group `files` into one list of paths per clip, for `load`.

    NAME_a and NAME_b are one clip, as are Inter-X's P1 and P2, InterHuman's person1/NAME and person2/NAME, and
    InterMask's NAME_0 and NAME_1. Other BVH, AMC or FBX files form one clip per format, unless `should_separate`.
    """
    clip_keys = [*map(_get_clip_key, files)]
    file_counts = Counter(clip_keys)
    skeleton_paths = find_skeleton_files(files)
    files_by_clip: dict[object, list[Path]] = {}
    for index, path in enumerate(files):
        if (clip_key := clip_keys[index]) and file_counts[clip_key] > 1:
            files_by_clip.setdefault(clip_key, []).append(path)
        elif get_suffix(path) != ".asf":
            group_key = get_suffix(path) if get_suffix(path) in _MOCAP_SUFFIXES and not should_separate else index
            files_by_clip.setdefault(group_key, []).append(path)
    return [
        clip_files + [skeleton_paths[path] for path in clip_files if path in skeleton_paths]
        for clip_files in files_by_clip.values()
    ]

"""Read and write the native .npz format: the fields of `Motion` as plain arrays and a version, with no pickles."""

import zipfile
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import numpy as np

from hhi_core.archives import ArrayArchive, open_array_archive
from hhi_core.errors import InputError
from hhi_core.motion import Motion, RigidObject, Shape, Skeleton
from hhi_core.motion.clip import check_clip_size
from hhi_core.motion.constraint_report import parse_reports, reports_to_json
from hhi_core.motion.provenance import parse_provenance
from hhi_core.motion.rotations import compute_determinants

FORMAT_VERSION = 2
"""Version 1 has no objects, shapes or action."""


def _iter_optional_arrays(motion: Motion) -> Iterator[tuple[str, np.ndarray]]:
    if motion.provenance is not None:
        yield "provenance", np.asarray(motion.provenance.to_json())
    if motion.constraint_reports:
        yield "constraint_reports", np.asarray(reports_to_json(motion.constraint_reports))
    for index, rigid_object in enumerate(motion.objects):
        yield f"object{index}_vertices", np.asarray(rigid_object.mesh.vertices, dtype=np.float32)
        yield f"object{index}_faces", np.asarray(rigid_object.mesh.faces, dtype=np.int32)
        yield f"object{index}_positions", rigid_object.positions
        yield f"object{index}_rotations", rigid_object.rotations
    for index, shape in enumerate(motion.shapes):
        shape_fields = {} if shape is None else vars(shape)
        yield from (
            (f"person{index}_{name}", np.asarray(field_value))
            for name, field_value in shape_fields.items()
            if field_value is not None
        )


def _read_rotmats(archive: ArrayArchive, key: str, *batch_shape: int) -> np.ndarray:
    rotmats = archive.read_numeric_array(key, (*batch_shape, 3, 3)).astype(np.float32, copy=False)
    # A clip reflected or scaled by `Motion.moved` must still load. `Motion` itself reports NaN values.
    if max(rotmats.max(), -rotmats.min()) > 1e6 or (compute_determinants(rotmats) == 0).any():
        raise InputError(f"its {key} are not all rotation matrices; repair or cut those frames")
    return rotmats


def _read_object(archive: ArrayArchive, object_index: int, name: str, frame_count: int) -> RigidObject:
    from trimesh import Trimesh

    vertices, faces = (
        archive.read_numeric_array(f"object{object_index}_{key}", (None, 3)) for key in ("vertices", "faces")
    )
    are_faces_valid = faces.dtype.kind in "iu" and 0 <= faces.min(initial=0) <= faces.max(initial=0) < len(vertices)
    if not (are_faces_valid and np.isfinite(vertices).all()):
        raise ValueError(f"the mesh of {name} has invalid face indices or non-finite vertices")
    positions = archive.read_numeric_array(f"object{object_index}_positions", (frame_count, 3))
    rotmats = _read_rotmats(archive, f"object{object_index}_rotations", frame_count)
    return RigidObject(name, Trimesh(vertices, faces, process=False), positions, rotmats)


def _read_shape(archive: ArrayArchive, person_key: str) -> Shape | None:
    if f"{person_key}_betas" not in archive and f"{person_key}_family" not in archive:
        return None
    template = (
        archive.read_numeric_array(f"{person_key}_template", (None, 3)) if f"{person_key}_template" in archive else None
    )
    if template is not None and not np.isfinite(template).all():
        raise ValueError(f"the template of {person_key} has non-finite vertices")
    family: Any = archive.read_string(f"{person_key}_family")
    gender: Any = archive.read_string(f"{person_key}_gender")
    return Shape(family, gender, archive.read_numeric_array(f"{person_key}_betas", (None,)), template)


def write_native(motion: Motion, path: Path) -> None:
    """Write `motion` to `path` as a compressed .npz archive of version `FORMAT_VERSION`."""
    arrays = {
        "hhi_motion_version": FORMAT_VERSION,
        "joint_names": motion.joint_names,
        "parents": motion.skeleton.parents,
        "joints": motion.joints,
        "rotations": motion.rotations,
        "rest_joints": motion.rest_joints,
        "fps": motion.fps,
        "captions": np.array(motion.captions, dtype=str),
        "action": motion.action,
        "object_names": np.array([rigid_object.name for rigid_object in motion.objects], dtype=str),
        **dict(_iter_optional_arrays(motion)),
    }
    # numpy.savez_compressed has a fixed compression level, which is slower and does not reduce the file size.
    with zipfile.ZipFile(path, "w", zipfile.ZIP_DEFLATED, compresslevel=1) as zip_file:
        for key, array in arrays.items():
            with zip_file.open(f"{key}.npy", "w") as file:
                np.lib.format.write_array(file, np.asarray(array), allow_pickle=False)


def read_native(path: Path) -> Motion:
    """Read a native .npz file of version `FORMAT_VERSION` or earlier."""
    with open_array_archive(path, "a motion file") as archive:
        if (version := int(archive.read_scalar("hhi_motion_version"))) > FORMAT_VERSION:
            raise InputError(f"format version {version} is newer than this release reads; upgrade hhi-core")
        person_count, frame_count, joint_count, _ = archive.read_shape("joints", (None, None, None, 3))
        check_clip_size(person_count, frame_count, joint_count)
        object_names = archive.read_strings("object_names")
        parents = archive.read_numeric_array("parents", (joint_count,))
        if f"object{len(object_names)}_vertices" in archive:
            raise ValueError("an object has no name")
        return Motion(
            skeleton=Skeleton(tuple(archive.read_strings("joint_names")), tuple(map(int, parents))),
            rest_joints=archive.read_numeric_array("rest_joints", (person_count, joint_count, 3)),
            rotations=_read_rotmats(archive, "rotations", person_count, frame_count, joint_count),
            joints=archive.read_numeric_array("joints"),
            fps=archive.read_scalar("fps"),
            captions=tuple(archive.read_strings("captions")),
            objects=tuple(_read_object(archive, index, name, frame_count) for index, name in enumerate(object_names)),
            shapes=tuple(_read_shape(archive, f"person{person_index}") for person_index in range(person_count)),
            action=archive.read_string("action"),
            provenance=parse_provenance(archive.read_string("provenance")),
            constraint_reports=parse_reports(archive.read_string("constraint_reports")),
        )

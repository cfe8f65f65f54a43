"""The studio's computations. Arguments and results are picklable, so that each can run in the worker process."""

import json
from dataclasses import dataclass, replace
from functools import cache, lru_cache
from pathlib import Path
from typing import TYPE_CHECKING, Any

import numpy as np
from PIL import Image

from hhi_core.body import dress
from hhi_core.formats import load, save
from hhi_core.motion.clip import Motion, merge_people
from hhi_core.motion.skeleton import JOINT_INDEX, STANDARD_SKELETON, load_standard_rest_joints
from hhi_core.studio.models import discover_models
from hhi_core.studio.recipe import SampleCall
from hhi_core.viewer.camera import select_camera
from hhi_core.viewer.drawing import render_frames
from hhi_core.viewer.packing import SharedMeshStore
from hhi_core.viewer.page import format_attribution, pack_group

if TYPE_CHECKING:
    from hhi_core.characters import CharacterSet

MOTION_FILE = "motion.npz"
THUMBNAIL_FILE = "thumbnail.webp"
_THUMBNAIL_SIZE = (176, 132)
_THUMBNAIL_FRAME_COUNT = 12
"""The page's stylesheet has the same count."""
_IDLE_SECONDS = 4


@dataclass(frozen=True)
class CharacterFiles:
    """The paths of a cast's files."""

    characters: tuple[Path, ...] = ()
    mapping: Path | None = None


@cache
def _load_pipeline(program: str, checkpoint: str | None, device: str | None) -> Any:
    return discover_models()[program].load_pipeline(checkpoint, device)


@lru_cache(maxsize=2)
def _load_character_set(files: CharacterFiles) -> "CharacterSet | None":
    if not files.characters:
        return None
    from hhi_core.characters import load_characters

    return load_characters(files.characters, mapping=files.mapping)


def check_characters(files: CharacterFiles) -> None:
    """Raise `InputError` unless `files` can be loaded."""
    _load_character_set(files)


def list_example_prompts(program: str, loading_options: dict[str, str | None]) -> list[str]:
    """Load the model `program`, and return the prompts that it suggests."""
    return _load_pipeline(program, **loading_options).example_prompts


def generate_clip(call: SampleCall) -> Motion:
    """Return the clip of `call`."""
    pipeline = _load_pipeline(call.program, **call.loading_options)
    if len(call.prompts) > 1:
        return pipeline.rollout(list(call.prompts), **call.options)
    return pipeline.generate(call.prompts[0], **call.options)


def _render_thumbnail(motion: Motion) -> Image.Image:
    """Return evenly spaced frames of `motion` side by side."""
    width, height = _THUMBNAIL_SIZE
    frame_indices = np.linspace(0, motion.num_frames - 1, _THUMBNAIL_FRAME_COUNT).round().astype(int)
    motion, bodies = dress(motion)
    camera = select_camera(motion, frame_indices, width / height)
    # A constant zoom keeps the thumbnail steady when it plays.
    camera = replace(camera, half_extents=np.tile(camera.half_extents.max(axis=0), (len(frame_indices), 1)))
    images = render_frames(motion, bodies, frame_indices, camera, _THUMBNAIL_SIZE)
    return Image.fromarray(np.hstack([np.asarray(image) for image in images]))


def store_clip(motion: Motion, directory: Path, device: str | None) -> None:
    """Refine `motion` as `sample` does, and write it and its thumbnail to `directory`."""
    if not motion.constraint_reports:
        from hhi_core.refinement.refine import refine

        motion = refine(motion, device=device)
    save(motion, directory / MOTION_FILE)
    _render_thumbnail(motion).save(directory / THUMBNAIL_FILE, quality=80)


def _build_idle_motion(person_count: int) -> Motion:
    """Return one person, or two who face each other, standing still, at 1 fps."""
    rest_joints = load_standard_rest_joints()
    poses = np.zeros((_IDLE_SECONDS + 1, len(STANDARD_SKELETON.names), 3))
    poses[:, [JOINT_INDEX["left_shoulder"], JOINT_INDEX["right_shoulder"]], 2] = -1.3, 1.3
    person = Motion.from_poses(poses, np.tile(rest_joints[0], (len(poses), 1)), rest_joints, 1)
    partner = person.moved(180, (0, 0, 1.4))
    return merge_people([person, partner][:person_count])


def pack_scene(motion_source: Path | int, files: CharacterFiles) -> bytes:
    """Return the page data, as JSON, of the motion file `motion_source`, or of that many idle people."""
    motion = load(motion_source) if isinstance(motion_source, Path) else _build_idle_motion(motion_source)
    mesh_store = SharedMeshStore()
    clip = pack_group([motion], _load_character_set(files), mesh_store)
    return json.dumps({"clip": clip, "arrays": mesh_store.arrays, "attribution": format_attribution([motion])}).encode()


def export_clip(motion_path: Path, output_path: Path, files: CharacterFiles) -> list[Path]:
    """Write the clip at `motion_path` on the characters `files` to `output_path`, and return the written files."""
    return save(load(motion_path), output_path, characters=_load_character_set(files))

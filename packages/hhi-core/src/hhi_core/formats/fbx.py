"""Read skeletal animation from FBX files. The ufbx library can crash, so it runs in a subprocess."""

import io
import subprocess
import sys
import warnings
from importlib.util import find_spec
from pathlib import Path

import numpy as np

from hhi_core.errors import InputError
from hhi_core.formats.options import AnimationSelector, find_animation_index
from hhi_core.formats.rigs import NodeTree, Transforms, compose_transforms
from hhi_core.formats.text import CORRUPT_FILE_HINT, MAX_FILE_MEGABYTES
from hhi_core.motion.clip import MAX_JOINT_FRAMES, Motion
from hhi_core.settings import require


def run_fbx_script(script_name: str, path: Path, *options: int) -> dict[str, np.ndarray]:
    """Run this package's script `script_name` on the FBX file `path`, and return the arrays that it writes."""
    require(
        find_spec("ufbx") is not None,
        "reading FBX needs the ufbx package; install hhi-core[fbx] (it has no wheels for Python 3.15 or Windows x64: "
        "there, use Python 3.14 or export GLB)",
    )
    script_path = Path(__file__).with_name(script_name)
    arguments = map(str, (path.absolute(), *options))
    process = subprocess.run(
        [sys.executable, "-P", script_path, *arguments], capture_output=True, stdin=subprocess.DEVNULL, check=False
    )
    if process.returncode:
        last_stderr_lines = process.stderr.decode(errors="replace").strip().splitlines()[-1:] or ["the reader crashed"]
        raise InputError(f"not readable as FBX ({last_stderr_lines[0]}); {CORRUPT_FILE_HINT}")
    with np.load(io.BytesIO(process.stdout)) as archive:
        return dict(archive)


def _sample_scene(path: Path, convert_to_meters: bool, take_index: int) -> dict[str, np.ndarray]:
    return run_fbx_script("fbx_sampler.py", path, int(convert_to_meters), MAX_JOINT_FRAMES, take_index)


def read_fbx(path: Path, *, convert_to_meters: bool = True, animation: AnimationSelector | None = None) -> list[Motion]:
    """Return one motion per person with Y up, in metres if `convert_to_meters` and otherwise in the source unit.

    `animation` selects the take; the default is the longest.
    """
    require(
        path.stat().st_size <= MAX_FILE_MEGABYTES * 2**20,
        f"it is over the limit of {MAX_FILE_MEGABYTES} MB; export it without meshes and textures",
    )
    scene = _sample_scene(path, convert_to_meters, take_index=-1)
    if animation is not None:
        scene = _sample_scene(path, convert_to_meters, find_animation_index(scene["take_names"].tolist(), animation))
    elif len(scene["skipped_take_names"]):
        skipped_names = ", ".join(scene["skipped_take_names"])
        message = f"only the longest take is read, not {skipped_names}; select one with --animation"
        warnings.warn(message, stacklevel=4)
    if len(scene["object_names"]):
        object_names = ", ".join(scene["object_names"])
        message = f"objects are not read from FBX, so {object_names} is left out; export GLB for them"
        warnings.warn(message, stacklevel=4)

    def trs_to_transforms(trs_values: np.ndarray) -> Transforms:
        return compose_transforms(*np.split(trs_values, [3, 7], axis=-1))

    tree = NodeTree(scene["names"].tolist(), scene["parents"].tolist())
    joint_nodes = scene["joints"].tolist()
    tree.check_size_limits(scene["animated_trs"].shape[1], joint_nodes)
    world_transforms = tree.compute_world_transforms(
        joint_nodes, lambda node: trs_to_transforms(scene["animated_trs"][node])
    )
    # A node's default transform is that of the frame current at export, so the skin's bind pose takes precedence.
    bind_transforms = {
        node: scene["bind_matrices"][node, None] for node in joint_nodes if scene["bind_matrices"][node].any()
    }
    rest_transforms = tree.compute_world_transforms(
        joint_nodes, lambda node: trs_to_transforms(scene["rest_trs"][node, None]), bind_transforms
    )
    return tree.build_person_motions(joint_nodes, world_transforms, rest_transforms, float(scene["fps"]))

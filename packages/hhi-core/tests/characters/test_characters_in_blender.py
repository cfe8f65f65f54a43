"""Test character exports with Blender and the Khronos glTF validator. Run with `pytest -m blender`."""

from pathlib import Path

import numpy as np
import pytest
from scipy.spatial import KDTree

from hhi_core import save
from hhi_core.body import dress
from hhi_core.characters import load_character, load_characters
from hhi_core.motion import STANDARD_SKELETON
from tests.fixtures.blender import run_subprocess, validate_gltf_files, z_up_to_y_up
from tests.fixtures.characters import A_POSE, BONE_NAMES, make_contact_clip, write_character

pytestmark = pytest.mark.blender

MILLIMETER = 1e-3


@pytest.mark.filterwarnings("ignore:the texture .* is missing")
def test_blender_plays_the_export_and_its_fbx_loads_as_the_same_character(tmp_path):
    characters = load_characters(
        write_character(tmp_path / "hero.glb", scale=0.8, bind_pose=A_POSE, armature_scale=0.01)
    )
    motion = make_contact_clip("handshake", frame_count=2).select(0)
    # blender_reader.py exports a file of this name again, as FBX.
    (path,) = save(motion, tmp_path / "spin.glb", characters=characters)
    run_subprocess("uv", "run", "--script", Path(__file__).parents[1] / "formats/blender_reader.py", path, 30)
    blender_result = np.load(f"{path}.npz")
    retargeted_motion, (body,) = dress(motion, characters)
    joint_order = [blender_result["names"].tolist().index(BONE_NAMES[name]) for name in STANDARD_SKELETON.names]
    joints = z_up_to_y_up(blender_result["joints"][:, :, joint_order])
    np.testing.assert_allclose(joints[:, :, 1:], retargeted_motion.joints[:, :, 1:], atol=MILLIMETER)

    fbx_character = load_character(f"{path}.reexported.fbx")
    assert KDTree(body.vertices).query(fbx_character.body.vertices)[0].max() < 2 * MILLIMETER
    (fbx_export_path,) = save(motion, tmp_path / "from_fbx.glb", characters=fbx_character)
    for issues in validate_gltf_files([path, fbx_export_path], tmp_path):
        assert (issues["numErrors"], issues["numWarnings"]) == (0, 0), issues["messages"][:5]


def test_sample_characters_export_without_validator_warnings(capture, tmp_path):
    names = ("vroid_sample.vrm", "psx-monster.glb")
    characters = load_characters([capture.root / "characters" / name for name in names])
    motion = make_contact_clip("handshake", frame_count=2)
    paths = [
        path for suffix in ("glb", "vrma") for path in save(motion, tmp_path / f"scene.{suffix}", characters=characters)
    ]
    for issues in validate_gltf_files(paths, tmp_path):
        assert (issues["numErrors"], issues["numWarnings"]) == (0, 0), issues["messages"][:5]

"""Test exports with Blender and the Khronos glTF validator. Run with `pytest -m blender`; requires uv and npm."""

import warnings
from dataclasses import replace
from pathlib import Path

import numpy as np
import pytest
from scipy.spatial import KDTree
from trimesh.creation import box

from hhi_core import load, save
from hhi_core.body import dress
from hhi_core.formats.bones import get_bone_names
from hhi_core.motion import RigidObject
from hhi_core.motion.skeleton import JOINT_INDEX
from tests.fixtures.blender import run_subprocess, validate_gltf_files, z_up_to_y_up

pytestmark = pytest.mark.blender

MILLIMETER = 1e-3
HEADINGS = (0, 90, 179, 180, 181)
CASES = [*map(str, HEADINGS), "spin", "24fps", "60fps", "stretching", "mixamo"]


@pytest.fixture(scope="module")
def scenes(make_pair):
    """Two-person clips by case name, with a box attached to the first person's right wrist."""

    def make_scene(frame_count, heading):
        pair = make_pair(frame_count=frame_count, heading=heading)
        wrist_index = JOINT_INDEX["right_wrist"]
        held_box = RigidObject(
            "box", box([0.1, 0.2, 0.3]), pair.joints[0, :, wrist_index], pair.world_rotations[0, :, wrist_index]
        )
        return replace(pair, objects=[held_box])

    clips = {str(heading): make_scene(3, heading) for heading in HEADINGS}
    spin_clip = make_scene(15, np.linspace(0, 420, 15))
    stretched_joints = clips["90"].joints.copy()
    stretched_joints[:, 1, JOINT_INDEX["head"]] += 0.03
    return clips | {
        "spin": spin_clip,
        "24fps": spin_clip.resample(24),
        "60fps": spin_clip.resample(60),
        "stretching": replace(clips["90"], joints=stretched_joints),
        "mixamo": clips["179"],
    }


@pytest.fixture(scope="module")
def export_directory(scenes, tmp_path_factory):
    export_directory = tmp_path_factory.mktemp("exports")
    with warnings.catch_warnings(action="ignore"):
        for name, clip in scenes.items():
            for suffix in ("bvh", "glb"):
                save(clip, export_directory / f"{name}.{suffix}", bones="mixamo" if name == "mixamo" else None)
    return export_directory


@pytest.fixture(scope="module")
def load_blender_result(scenes, export_directory):
    """Run Blender once on all exports, and return a function that loads its result by file name."""
    paths_and_fps = [
        (path, int(clip.fps)) for name, clip in scenes.items() for path in sorted(export_directory.glob(f"{name}[._]*"))
    ]
    run_subprocess("uv", "run", "--script", Path(__file__).with_name("blender_reader.py"), *sum(paths_and_fps, ()))
    return lambda name: dict(np.load(export_directory / f"{name}.npz"))


def get_standard_joints(blender_result, case, key="joints"):
    names = get_bone_names("mixamo" if case == "mixamo" else "standard")
    return z_up_to_y_up(blender_result[key][..., [blender_result["names"].tolist().index(name) for name in names], :])


@pytest.mark.parametrize("case", CASES)
def test_blender_bvh_import_matches_joint_positions(scenes, load_blender_result, case):
    for expected, person_label in zip(scenes[case].joints, "ab", strict=True):
        blender_result = load_blender_result(f"{case}_{person_label}.bvh")
        assert np.linalg.norm(get_standard_joints(blender_result, case)[0] - expected, axis=-1).max() < MILLIMETER
        assert blender_result["fps"] == pytest.approx(scenes[case].fps)


@pytest.mark.parametrize("case", CASES)
def test_blender_glb_import_matches_joints_skin_and_objects(scenes, load_blender_result, case):
    clip, bodies = dress(scenes[case])
    blender_result = load_blender_result(f"{case}.glb")
    assert np.linalg.norm(get_standard_joints(blender_result, case) - clip.joints, axis=-1).max() < MILLIMETER
    np.testing.assert_allclose(get_standard_joints(blender_result, case, "rest"), clip.rest_joints, atol=MILLIMETER)
    (rigid_object,) = clip.objects
    np.testing.assert_allclose(
        z_up_to_y_up(blender_result["box"]), rigid_object.to_world(rigid_object.mesh.vertices), atol=MILLIMETER
    )
    expected_vertices = bodies[1].pose(clip.joints[1, -1], clip.world_rotations[1, -1])
    assert KDTree(expected_vertices).query(z_up_to_y_up(blender_result["person_b_body"][-1]))[0].max() < MILLIMETER


@pytest.mark.parametrize("fps", [24, 60])
def test_resampled_export_preserves_duration(load_blender_result, fps):
    for name in (f"{fps}fps_a.bvh", f"{fps}fps.glb"):
        assert load_blender_result(name)["joints"].shape[1] / load_blender_result(name)["fps"] == pytest.approx(0.5)


def test_contact_spheres_lie_on_box_surface(scenes, load_blender_result):
    spheres = np.array(
        [
            z_up_to_y_up(points[0])
            for name, points in load_blender_result("90.glb").items()
            if name.startswith("contact")
        ]
    )
    centers = spheres[np.ptp(spheres, axis=1).min(axis=1) > 0.01].mean(axis=1)
    local_centers = scenes["90"].objects[0].to_local(centers[None])[0]
    assert len(local_centers) and np.abs((np.abs(local_centers) - [0.05, 0.1, 0.15]).max(axis=1)).max() < MILLIMETER


@pytest.mark.filterwarnings("ignore:objects are not read from FBX", "ignore:.* changes size")
@pytest.mark.parametrize("suffix", ["glb", "fbx"])
def test_blender_reexport_matches_source_clip(scenes, export_directory, load_blender_result, suffix):
    clip = scenes["spin"]
    loaded_clip = load(export_directory / f"spin.glb.reexported.{suffix}")
    joint_order = [loaded_clip.joint_names.index(name) for name in clip.joint_names]
    assert np.linalg.norm(loaded_clip.joints[:, :, joint_order] - clip.joints, axis=-1).max() < MILLIMETER
    assert loaded_clip.fps == 30
    np.testing.assert_allclose(loaded_clip.rest_joints[:, joint_order], clip.rest_joints, atol=MILLIMETER)
    np.testing.assert_allclose(loaded_clip.rotations[:, :, joint_order], clip.rotations, atol=1e-3)


def test_gltf_validator_reports_no_errors_or_warnings(export_directory, scenes, body_model_directory, tmp_path):
    files = [
        *(export_directory / f"{case}.glb" for case in CASES),
        *save(scenes["0"].select(0).crop(0, 1), tmp_path / "still.glb"),
        *save(scenes["0"], tmp_path / "smplx.glb", body=body_model_directory / "smplx/SMPLX_NEUTRAL.npz"),
    ]
    reports = validate_gltf_files(files, tmp_path)
    assert len(reports) == len(CASES) + 2
    for path, issues in zip(files, reports, strict=True):
        assert (issues["numErrors"], issues["numWarnings"]) == (0, 0), (path.name, issues["messages"][:5])

"""Tests of loading characters with different rig conventions, and of the files that are exported for them."""

import json
from dataclasses import replace

import numpy as np
import pybvh
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from PIL import Image
from scipy.spatial.transform import Rotation

from benchmarks.support.gltf_playback import GltfPlayback
from hhi_core import InputError, load, save
from hhi_core.characters import MAX_CHARACTER_MEGABYTES, CharacterSet, load_character, load_characters
from hhi_core.characters.tangents import compute_tangents
from hhi_core.cli import main
from hhi_core.formats.glb.container import ARRAY_BUFFER, GltfContainer
from hhi_core.formats.glb.vrm import get_vrm_bone_names
from hhi_core.motion import JOINT_INDEX, STANDARD_SKELETON
from hhi_core.motion.rotations import measure_rotation_angle
from tests.fixtures.characters import (
    A_POSE,
    BONE_NAMES,
    build_character,
    load_coarse_body,
    make_contact_clip,
    make_pose,
    write_character,
)

MILLIMETER = 1e-3
FINGER_NAMES = STANDARD_SKELETON.names[22:]
HALF_TURN = {"pelvis": (0, np.pi, 0)}


class RotationCopy(CharacterSet):
    """Characters without contact solving, so that one with the open body's proportions repeats the source exactly."""

    def retarget(self, motion, *, keep_contacts=False):
        return super().retarget(motion, keep_contacts=keep_contacts)


@pytest.fixture(scope="module")
def person(make_pair):
    return make_pair(frame_count=3, heading=70).select(0)


@pytest.fixture(scope="module")
def directory(tmp_path_factory):
    return tmp_path_factory.mktemp("characters")


@pytest.fixture(scope="module")
def character_path(directory):
    return write_character(directory / "hero.glb", bind_pose=A_POSE, armature_scale=0.01)


def export_rotations(container, motion, directory, suffix=".glb"):
    container.write(directory / "input.glb")
    characters = RotationCopy((load_character(directory / "input.glb"),))
    (path,) = save(motion, directory / f"output{suffix}", characters=characters)
    return GltfPlayback(path) if suffix == ".glb" else path


def assert_joints_match(playback, person, names=STANDARD_SKELETON.names):
    for name in names:
        expected = person.joints[0, :, JOINT_INDEX[name]]
        np.testing.assert_allclose(
            playback.compute_positions(BONE_NAMES[name]), expected, atol=MILLIMETER, err_msg=name
        )


def find_node(container, joint_name):
    return [node["name"] for node in container.document["nodes"]].index(BONE_NAMES[joint_name])


def add_child_bone(container, joint_name, **fields):
    node = container.add_entry("nodes", **fields)
    container.get_entry("nodes", find_node(container, joint_name))["children"].append(node)
    return node


def add_vrm_humanoid(container, version):
    bones = {bone: {"node": find_node(container, name)} for name, bone in get_vrm_bone_names().items()}
    if version == 0:
        human_bones = [{"bone": bone, **fields} for bone, fields in bones.items() if "Thumb" not in bone]
        container.document["extensions"] = {"VRM": {"humanoid": {"humanBones": human_bones}}}
    else:
        container.document["extensions"] = {"VRMC_vrm": {"humanoid": {"humanBones": bones}, "meta": {"name": "Hero"}}}


@settings(max_examples=6, deadline=None, derandomize=True)
@given(
    seed=st.integers(0, 1000),
    arm_angle=st.floats(0, 1.3),
    armature_scale=st.sampled_from([0.01, 1, 2.54]),
    root_rotvec=st.sampled_from([(0, 0, 0), (0, np.pi, 0), (0, 0.6, 0), (np.pi / 2, 0, 0)]),
    is_rest_posed=st.booleans(),
)
def test_motion_is_independent_of_rig_conventions(
    person, directory, seed, arm_angle, armature_scale, root_rotvec, is_rest_posed
):
    container = build_character(
        bind_pose={"pelvis": root_rotvec, "left_shoulder": (0, 0, -arm_angle), "right_shoulder": (0, 0, arm_angle)},
        rest_pose={"left_hip": (-1.5, 0.3, 0), "spine2": (0.5, 0.4, 0)} if is_rest_posed else None,
        armature_scale=armature_scale,
        seed=seed,
    )
    floor_offset = load_coarse_body().vertices[:, 1].min()
    playback = export_rotations(container, person, directory)
    assert_joints_match(playback, person.moved(shift=np.array([0, -floor_offset, 0])))


def test_exported_skin_matches_the_source_body(person, directory):
    vertices, _, _ = export_rotations(build_character(), person, directory).pose_meshes("person_a", np.arange(3))
    expected = load_coarse_body().pose(person.joints[0], person.world_rotations[0])
    assert np.abs(vertices - expected).max() < 3 * MILLIMETER


def test_missing_bones_are_folded_into_their_children(person, directory):
    removed_joints = ("spine1", "spine2", "neck", "left_collar", "right_collar", "left_foot", "right_foot")
    container = build_character(removed_joints=(*removed_joints, *FINGER_NAMES))
    playback = export_rotations(container, person, directory)
    for start, end in (("left_shoulder", "left_elbow"), ("right_elbow", "right_wrist"), ("left_knee", "left_ankle")):
        bone = playback.compute_positions(BONE_NAMES[end]) - playback.compute_positions(BONE_NAMES[start])
        expected = person.joints[0, :, JOINT_INDEX[end]] - person.joints[0, :, JOINT_INDEX[start]]
        np.testing.assert_allclose(bone, expected, atol=MILLIMETER)


@pytest.mark.parametrize("kind", ["name", "vrm_constraint"])
def test_twist_bone_takes_half_of_the_wrist_twist(directory, kind):
    container = build_character()
    wrist_node = container.get_entry("nodes", find_node(container, "left_wrist"))
    fields = {"name": "LeftForeArmTwist", "translation": (np.array(wrist_node["translation"]) / 2).tolist()}
    if kind == "vrm_constraint":
        add_vrm_humanoid(container, 1)
        rotation = Rotation.align_vectors([wrist_node["translation"]], [[1, 0, 0]])[0]
        constraint = {"roll": {"source": find_node(container, "left_wrist"), "rollAxis": "X", "weight": 0.5}}
        fields |= {
            "rotation": rotation.as_quat().tolist(),
            "extensions": {"VRMC_node_constraint": {"constraint": constraint}},
        }
    twist_node = add_child_bone(container, "left_elbow", **fields)
    container.add_entry("skins", joints=[twist_node])
    twisted = make_pose({"left_wrist": (1.0, 0, 0)})
    poses = [make_pose({}), twisted]
    motion = replace(
        twisted,
        joints=np.hstack([pose.joints for pose in poses]),
        rotations=np.hstack([pose.rotations for pose in poses]),
    )
    playback = export_rotations(container, motion, directory)
    start_rotation, end_rotation = playback.compute_world_matrices(playback.find_node("LeftForeArmTwist"))[:, :3, :3]
    np.testing.assert_allclose(
        Rotation.from_matrix(end_rotation @ start_rotation.T).as_rotvec(), [0.5, 0, 0], atol=1e-3
    )


def test_export_keeps_the_rig_and_shares_the_data_of_one_file(make_pair, directory):
    container = build_character(bind_pose=A_POSE, armature_scale=0.01)
    primitive = container.document["meshes"][0]["primitives"][0]
    offsets = np.full((len(load_coarse_body().vertices), 3), 0.01)
    primitive["targets"] = [{"POSITION": container.add_accessor(offsets, target=ARRAY_BUFFER, include_bounds=True)}]
    container.document["meshes"][0] |= {"weights": [0.0], "extras": {"targetNames": ["smile"]}}
    add_child_bone(container, "neck", name="Antenna", translation=[0, 5, 0])
    container.add_entry("animations", name="idle", samplers=[], channels=[])
    playback = export_rotations(container, make_pair(frame_count=2), directory)
    gltf = playback.gltf
    assert [len(entries) for entries in (gltf.meshes, gltf.materials, gltf.images, gltf.skins)] == [1, 1, 1, 2]
    assert [animation.name for animation in gltf.animations] == ["motion"]
    assert gltf.meshes[0].extras == {"targetNames": ["smile"]}
    np.testing.assert_allclose(playback.read_accessor(gltf.meshes[0].primitives[0].targets[0]["POSITION"]), offsets)
    for label in ("person_a", "person_b"):
        for source_node in (node for node in container.document["nodes"] if "mesh" not in node):
            node = gltf.nodes[playback.find_node(label, source_node["name"])]
            assert (node.translation, node.rotation, node.scale) == (
                *map(source_node.get, ("translation", "rotation", "scale")),
            )


def write_external_gltf(directory, image_uri):
    container = build_character()
    Image.new("RGB", (2, 2), "red").save(directory / "my texture.png")
    (directory / "mesh.bin").write_bytes(container.binary_chunk)
    buffers = [{"uri": "mesh.bin", "byteLength": len(container.binary_chunk)}]
    path = directory / "hero.gltf"
    path.write_text(json.dumps(container.document | {"buffers": buffers, "images": [{"uri": image_uri}]}))
    return path


def test_external_buffer_and_texture_are_embedded(person, tmp_path):
    characters = RotationCopy((load_character(write_external_gltf(tmp_path, "my%20texture.png")),))
    (path,) = save(person, tmp_path / "scene.glb", characters=characters)
    assert (tmp_path / "my texture.png").read_bytes() in path.read_bytes()


def test_tangents_of_a_plane_follow_its_texture():
    positions = np.array([[0, 0, 0], [1, 0, 0], [0, 1, 0]], float)
    normals = np.tile([0, 0, 1.0], (3, 1))
    # The image is upright when v increases along -Y, and is mirrored when u increases along -X.
    for u_sign in (1, -1):
        tangents = compute_tangents(positions, normals, positions[:, :2] * [u_sign, -1], np.array([[0, 1, 2]]))
        np.testing.assert_allclose(tangents, [[u_sign, 0, 0, u_sign]] * 3, atol=1e-6)


def test_texture_outside_the_directory_is_rejected(tmp_path):
    (tmp_path / "hero").mkdir()
    Image.new("RGB", (1, 1)).save(tmp_path / "other.png")
    with pytest.raises(InputError, match=r"image URI .* points outside"):
        load_character(write_external_gltf(tmp_path / "hero", "../other.png"))


@pytest.mark.parametrize("version", [0, 1])
def test_vrm_humanoid_replaces_bone_names_and_vrma_round_trips(person, directory, version):
    container = build_character(bind_pose=HALF_TURN if version == 0 else None)
    add_vrm_humanoid(container, version)
    for index, node in enumerate(container.document["nodes"]):
        node["name"] = f"Bone{index}"
    path = export_rotations(container, person, directory, ".vrma")
    document = GltfContainer.from_file(path).document
    human_bones = document["extensions"]["VRMC_vrm_animation"]["humanoid"]["humanBones"]
    targets = [channel["target"] for channel in document["animations"][0]["channels"]]
    assert [target["node"] for target in targets if target["path"] == "translation"] == [human_bones["hips"]["node"]]
    np.testing.assert_allclose(load(path).joints[:, :, :22], person.joints[:, :, :22], atol=3 * MILLIMETER)


def test_vrma_without_characters_has_flat_hands_at_rest(person, tmp_path):
    loaded_person = load(*save(person, tmp_path / "clip.vrma"))
    np.testing.assert_allclose(loaded_person.joints, person.joints, atol=MILLIMETER)
    finger_joints = [JOINT_INDEX[f"left_index{number}"] for number in (1, 2, 3)]
    assert np.ptp(loaded_person.rest_joints[0, finger_joints, 1]) < MILLIMETER


def test_bvh_output_has_the_hierarchy_of_a_glb_character(person, directory):
    loaded_person = load(export_rotations(build_character(bind_pose=A_POSE), person, directory, ".bvh"), unit=1, up="y")
    joint_order = [loaded_person.joint_names.index(name) for name in BONE_NAMES.values()]
    np.testing.assert_allclose(
        loaded_person.joints[:, :, joint_order[:22]], person.joints[:, :, :22], atol=3 * MILLIMETER
    )


def test_bvh_character_keeps_its_hierarchy_text_unit_and_up_axis(person, tmp_path):
    (skeleton_path,) = save(
        make_pose({}), tmp_path / "rig.bvh", bones="mixamo", unit=0.01, up="z", rotation_order="YZX"
    )
    hierarchy = skeleton_path.read_text().partition("MOTION")[0]
    skeleton_path.write_text(hierarchy + "MOTION\nFrames: 0\nFrame Time: 0.04\n")
    (path,) = save(person, tmp_path / "clip.bvh", characters=RotationCopy((load_character(skeleton_path),)))
    assert path.read_text().startswith(hierarchy)
    bvh = pybvh.read_bvh_file(path)
    x, y, z = bvh.node_positions()[:, bvh.node_index[BONE_NAMES["right_wrist"]]].T / 100
    np.testing.assert_allclose(
        np.stack([x, z, -y], 1), person.joints[0, :, JOINT_INDEX["right_wrist"]], atol=3 * MILLIMETER
    )


def test_character_in_centimeters_is_scaled_with_a_warning(tmp_path):
    with pytest.warns(UserWarning, match="scaled by 0.01"):
        character = load_character(write_character(tmp_path / "giant.glb", scale=100))
    assert character.height == pytest.approx(np.ptp(load_coarse_body().vertices[:, 1]), abs=MILLIMETER)


def test_unknown_bone_names_need_a_mapping(tmp_path, character_path):
    bone_names = {name: f"Bone{index}" for name, index in JOINT_INDEX.items()}
    path = write_character(tmp_path / "numbered.glb", bone_names=bone_names)
    with pytest.raises(InputError, match="--character-mapping"):
        load_character(path)
    mapped_names = ("left_wrist", "right_wrist", "left_ankle", "right_ankle", "head")
    (tmp_path / "bones.txt").write_text("\n".join(f"{bone_names[name]} = {name}" for name in mapped_names))
    character, _ = load_characters([path, character_path], tmp_path / "bones.txt").characters
    assert {joint: character.rig.tree.names[node] for joint, node in character.standard_nodes.items()} == {
        joint: f"Bone{joint}" for joint in range(22)
    }


def write_unskinned_mesh(path):
    container = build_character()
    del container.document["skins"], container.document["nodes"][-1]["skin"]
    container.write(path)


def write_quadruped(path):
    legs = dict.fromkeys(("left_hip", "right_hip"), (-1.5, 0, 0))
    write_character(
        path, bind_pose={"pelvis": (1.5, 0, 0), "left_shoulder": (0, -1.5, 0), "right_shoulder": (0, 1.5, 0)} | legs
    )


def write_oversized_file(path):
    with path.open("wb") as file:
        file.truncate(MAX_CHARACTER_MEGABYTES * 2**20 + 1)


def write_truncated_file(path):
    path.write_bytes(write_character(path).read_bytes()[:-1000])


@pytest.mark.parametrize(
    ("write_file", "expected_cause"),
    [
        (write_unskinned_mesh, "has no skin"),
        (write_quadruped, "not an upright biped"),
        (write_oversized_file, "over the limit of 256 MB"),
        (write_truncated_file, "truncated"),
    ],
)
def test_invalid_character_gives_a_one_line_error(person, tmp_path, run_failing_command, write_file, expected_cause):
    write_file(tmp_path / "bad.glb")
    person.save(tmp_path / "clip.npz")
    arguments = ["convert", tmp_path / "clip.npz", "-o", tmp_path / "scene.glb", "--characters", tmp_path / "bad.glb"]
    message = run_failing_command(main, *arguments)
    assert expected_cause in message and "bad.glb" in message
    assert not (tmp_path / "scene.glb").exists()


def test_invalid_combinations_are_rejected(person, make_pair, character_path, tmp_path):
    characters = load_characters([character_path] * 2)
    with pytest.raises(InputError, match="holds no characters"):
        save(person, tmp_path / "clip.npz", characters=characters)
    with pytest.raises(InputError, match="either characters or bones"):
        save(person, tmp_path / "clip.glb", characters=characters, bones="mixamo")
    with pytest.raises(InputError, match="3 people but there are 2 characters"):
        save(make_pair().select(0, 1, 0), tmp_path / "clip.glb", characters=characters)
    with pytest.raises(InputError, match="input"):
        save(person, character_path, characters=characters)


@pytest.mark.parametrize(
    "arguments", [["grid.png"], ["figure.png", "--time-lapse", "--resolution", "200"], ["clip.gif"]]
)
def test_pictures_show_the_texture(character_path, tmp_path, run_command, monkeypatch, arguments):
    monkeypatch.chdir(tmp_path)
    make_contact_clip("handshake", frame_count=1).save("clip.npz")
    assert run_command(main, "view", "clip.npz", "-o", *arguments, "--characters", character_path)[0] == 0
    with Image.open(arguments[0]) as image:
        red, green, blue = np.asarray(image.convert("RGB"), float).reshape(-1, 3).T
    assert np.sum((green > 3 * red) & (green > 2 * blue)) > 300


def test_sample_characters_keep_their_rest_shape_in_the_t_pose(capture):
    for name, height in (("psx-26-doctor.glb", 1.8), ("vroid_sample.vrm", 1.62)):
        character = load_character(capture.root / "characters" / name)
        assert len(character.standard_nodes) == 52
        assert character.height == pytest.approx(height, abs=0.02)
        assert measure_rotation_angle(character.t_pose.rotations[:22]).max() < 30

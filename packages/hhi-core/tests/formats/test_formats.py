"""Test BVH reading, the native .npz format and the commands that read and write them."""

import json
import warnings
from dataclasses import replace
from pathlib import Path

import numpy as np
import pybvh
import pytest
from hypothesis import given
from hypothesis import strategies as st

from hhi_core import InputError, cli, load, save
from hhi_core.formats.bvh import read_bvh
from hhi_core.motion.skeleton import BODY_SKELETON, load_standard_rest_joints

REST_OFFSETS_CM = 100 * BODY_SKELETON.compute_offsets(load_standard_rest_joints()[:22])
TO_Z_UP = np.array([[1, 0, 0], [0, 0, -1], [0, 1, 0]])


def make_bvh_text(
    *, rotation_order="ZXY", seed=0, frame_count=3, world_rotmat=None, root_angles=(0, 0, 0), root_height=98
):
    """Return the BVH text of a person with small random joint rotations, in centimetres."""
    world_rotmat = np.eye(3) if world_rotmat is None else world_rotmat

    def format_joint_block(joint):
        keyword = "ROOT" if joint == 0 else "JOINT"
        channels = ["Xposition", "Yposition", "Zposition"] * (joint == 0) + [
            f"{axis}rotation" for axis in rotation_order
        ]
        child_blocks = (
            "".join(map(format_joint_block, BODY_SKELETON.list_children(joint))) or "End Site\n{\nOFFSET 0 1 0\n}\n"
        )
        offset = " ".join(f"{coordinate:.4f}" for coordinate in world_rotmat @ REST_OFFSETS_CM[joint])
        channels_line = f"CHANNELS {len(channels)} {' '.join(channels)}"
        return f"{keyword} {BODY_SKELETON.names[joint]}\n{{\nOFFSET {offset}\n{channels_line}\n{child_blocks}}}\n"

    angles = np.random.default_rng(seed).uniform(-10, 10, (frame_count, 66))
    angles[:, :3] += root_angles
    rows = [
        " ".join(f"{coordinate:.4f}" for coordinate in [*world_rotmat @ [30, root_height, -40], *row]) for row in angles
    ]
    return (
        f"HIERARCHY\n{format_joint_block(0)}MOTION\nFrames: {frame_count}\nFrame Time: 0.0333333\n"
        + "\n".join(rows)
        + "\n"
    )


def write_text_file(directory, text, name="clip.bvh"):
    (directory / name).write_bytes(text.encode())
    return directory / name


@given(rotation_order=st.permutations("XYZ"), seed=st.integers(0, 99))
def test_bvh_reader_matches_pybvh(tmp_path_factory, rotation_order, seed):
    path = write_text_file(tmp_path_factory.mktemp("bvh"), make_bvh_text(rotation_order=rotation_order, seed=seed))
    actual = read_bvh(path)
    reference = pybvh.read_bvh_file(path)
    assert list(actual.joint_names) == list(reference.joint_names)
    np.testing.assert_allclose(actual.joints[0], reference.joint_positions(), atol=1e-3)


@pytest.mark.parametrize("dataset_name", ["bvh_samples", "cmu_single"])
def test_real_bvh_files_match_reference_positions(capture, dataset_name):
    rows = [row for row in capture.read_index(dataset_name) if row["file"].endswith(".bvh")]
    assert len(rows) >= 7
    for row in rows:
        path = capture.extract_dataset(dataset_name) / row["file"]
        source_motion = read_bvh(path)
        expected = np.array(row["check_xyz"].split(), dtype=float)
        joint_location = 0, int(row["check_frame"]), source_motion.joint_names.index(row["check_joint"])
        np.testing.assert_allclose(source_motion.joints[joint_location], expected, atol=0.002, err_msg=row["file"])
        if row["unit_m"] != "unknown":
            expected_meters = (expected @ TO_Z_UP if row["up_axis"] == "Z" else expected) * float(row["unit_m"])
            if row["file"] == "makehuman_walk.bvh":
                # Its root positions are relative to the root's OFFSET, so `load` shifts the clip onto the floor.
                with pytest.warns(UserWarning, match="0.9. m under the floor"):
                    motion = load(path)
                assert abs(motion.joints[..., 1].min()) < 0.05
                np.testing.assert_allclose(motion.joints[joint_location][::2], expected_meters[::2], atol=0.001)
                continue
            np.testing.assert_allclose(
                load(path).joints[joint_location], expected_meters, atol=0.001, err_msg=row["file"]
            )


def test_real_pair_is_loaded_in_common_world_frame(capture):
    motion = load(*(capture.extract_dataset("cmu_pairs") / name for name in ("20_11.bvh", "21_11.bvh")))
    hand_positions = motion.joints[:, 30, motion.joint_names.index("RightHand")]
    np.testing.assert_allclose(hand_positions, [[0.1147, 1.7006, -0.0434], [0.1106, 1.8037, -0.0941]], atol=2e-4)
    assert motion.fps == 30


@pytest.mark.parametrize(
    "reformat_text",
    [
        lambda text: text.replace("\n", "\r\n"),
        lambda text: text.replace("\n", "\r"),
        lambda text: "\ufeff" + text.rstrip(),
        lambda text: text.replace(" ", "\t").replace("\n", " \n\n"),
        lambda text: text.replace("\n{", " {"),
        str.upper,
        str.lower,
    ],
)
def test_bvh_reader_ignores_whitespace_line_endings_and_case(tmp_path, reformat_text):
    expected = load(write_text_file(tmp_path, make_bvh_text()))
    actual = load(write_text_file(tmp_path, reformat_text(make_bvh_text()), "other.BVH"))
    np.testing.assert_array_equal(actual.retarget().joints, expected.retarget().joints)


def test_unit_and_up_axis_are_inferred_or_overridden(tmp_path):
    z_up_path = write_text_file(tmp_path, make_bvh_text(world_rotmat=TO_Z_UP))
    np.testing.assert_allclose(load(z_up_path).joints[0, 0, 0], [0.3, 0.98, -0.4], atol=1e-6)
    np.testing.assert_allclose(load(z_up_path, unit=0.1, up="y").joints[0, 0, 0], [3, 4, 9.8], atol=1e-6)
    assert load(z_up_path, fps=60).fps == 60
    lying_path = write_text_file(tmp_path, make_bvh_text(root_angles=(0, 90, 0), root_height=12))
    np.testing.assert_allclose(load(lying_path).joints[0, 0, 0], [0.3, 0.12, -0.4], atol=1e-6)
    with pytest.raises(InputError, match="--up"):
        load(write_text_file(tmp_path, make_bvh_text(root_angles=(0, 90, 0), root_height=200)))


@given(length_fraction=st.floats(0, 0.995))
def test_truncated_bvh_is_rejected_at_any_length(tmp_path_factory, length_fraction):
    text = make_bvh_text()
    with pytest.raises(InputError, match=r"clip\.bvh: (truncated|not a BVH)"):
        load(write_text_file(tmp_path_factory.mktemp("bvh"), text[: int(length_fraction * len(text))]))


def test_bvh_cut_within_frame_time_is_reported_as_truncated(tmp_path):
    header, _, _ = make_bvh_text().partition("Frame Time:")
    with pytest.raises(InputError, match="truncated"):
        load(write_text_file(tmp_path, f"{header}Frame Time: 0.0"))


def test_bvh_ending_in_minus_sign_is_reported_as_truncated(tmp_path):
    text = make_bvh_text()
    with pytest.raises(InputError, match="truncated: it ends after the sign"):
        load(write_text_file(tmp_path, text[: text.rindex("-") + 1]))


@given(
    position_fraction=st.floats(0, 1),
    invalid_token=st.sampled_from(["", "{", "}", "nan", "1e999", "-", "\nJOINT x\n", "\nMOTION\n", "9" * 30]),
)
def test_corrupt_bvh_loads_or_raises_input_error(tmp_path_factory, position_fraction, invalid_token):
    tokens = make_bvh_text(frame_count=1).split(" ")
    tokens[int(position_fraction * (len(tokens) - 1))] = invalid_token
    try:
        with warnings.catch_warnings(action="ignore"):
            motion = load(write_text_file(tmp_path_factory.mktemp("bvh"), " ".join(tokens)))
    except InputError as error:
        assert "clip.bvh" in str(error)
    else:
        assert np.isfinite(motion.joints).all()


@pytest.mark.parametrize(
    ("old_text", "new_text", "expected_message"),
    [
        ("Frames: 3", "Frames: 1", "declares 1 frames but holds more"),
        ("Frames: 3", "Frames: 999999999", "over the limit"),
        ("30.0000", "30,0000", "decimal point"),
        ("30.0000", "nan", "frame 0 holds NaN"),
        ("Time: 0.0333333", "Time: 0", "Frame Time"),
        ("MOTION", "ROOT other\n{\n}\nMOTION", "more than one skeleton"),
    ],
)
def test_invalid_bvh_error_names_cause(tmp_path, old_text, new_text, expected_message):
    with pytest.raises(InputError, match=expected_message):
        load(write_text_file(tmp_path, make_bvh_text().replace(old_text, new_text)))


def test_people_require_equal_frame_counts_but_not_equal_skeletons(tmp_path):
    first_path = write_text_file(tmp_path, make_bvh_text())
    with pytest.raises(InputError, match="3 frames at 30 fps and 4 frames"):
        load(first_path, write_text_file(tmp_path, make_bvh_text(frame_count=4), "long.bvh"))
    merged_motion = load(first_path, write_text_file(tmp_path, make_bvh_text().replace("wrist", "hand"), "other.bvh"))
    assert merged_motion.joints.shape == (2, 3, 52, 3)


def test_native_files_round_trip(tmp_path, make_pair):
    motion = replace(make_pair(), captions=["握手", "a\nb"], fps=29.97)
    motion.save(tmp_path / "clip.npz")
    loaded_motion = load(tmp_path / "clip.npz")
    assert (loaded_motion.skeleton, loaded_motion.fps, loaded_motion.captions) == (
        motion.skeleton,
        29.97,
        ("握手", "a\nb"),
    )
    for name in ("joints", "rotations", "rest_joints"):
        np.testing.assert_array_equal(getattr(loaded_motion, name), getattr(motion, name))
    assert [path.name for path in save([motion] * 2, tmp_path / "many.npz")] == ["many_0.npz", "many_1.npz"]


def test_unsupported_npz_files_are_rejected(tmp_path, make_pair):
    make_pair().save(path := tmp_path / "clip.npz")
    with np.load(path) as archive:
        arrays = dict(archive)
    for replaced_arrays, expected_message in [
        ({"hhi_motion_version": 99}, "newer"),
        ({"captions": np.array([{}])}, "pickle"),
    ]:
        np.savez(path, **arrays | replaced_arrays)
        with pytest.raises(InputError, match=expected_message):
            load(path)
    np.savez(path, poses=np.zeros(3))
    with pytest.raises(InputError, match=r"not a motion file \(it holds poses"):
        load(path)
    path.write_bytes(path.read_bytes()[:100])
    with pytest.raises(InputError, match="damaged"):
        load(path)


def test_failed_write_preserves_existing_file(tmp_path, make_pair, monkeypatch):
    make_pair().save(path := tmp_path / "clip.npz")
    original_bytes = path.read_bytes()

    def raise_disk_full(file, *_, **__):
        file.write(b"half")
        raise OSError(28, "No space left on device")

    monkeypatch.setattr(np.lib.format, "write_array", raise_disk_full)
    with pytest.raises(InputError, match="No space left"):
        make_pair(1).save(path)
    assert path.read_bytes() == original_bytes
    assert list(tmp_path.iterdir()) == [path]


def test_convert_info_and_view_commands_succeed(tmp_path, run_command):
    person_paths = [
        write_text_file(tmp_path, make_bvh_text(seed=seed, frame_count=6), f"{seed}.bvh") for seed in (0, 1)
    ]
    flags = ["--retarget", "--fps", 60, "--caption", "they sway"]
    assert run_command(cli.main, "convert", *person_paths, "-o", tmp_path / "pair.npz", *flags)[0] == 0
    clip_info = json.loads(run_command(cli.main, "info", tmp_path / "pair.npz", "--json")[1])
    assert [clip_info[name] for name in ("people", "frames", "joints", "captions")] == [2, 12, 52, ["they sway"]]
    assert run_command(cli.main, "view", tmp_path / "pair.npz", *person_paths, "-o", tmp_path / "view.html")[0] == 0
    playlist = json.loads((tmp_path / "view.html").read_text().partition('id="playlist">')[2].partition("</script>")[0])
    assert [entry["caption"] for entry in playlist] == ["they sway", "0"]


def test_commands_report_errors_in_one_line(tmp_path, run_failing_command):
    valid_path = write_text_file(tmp_path, make_bvh_text())
    truncated_path = write_text_file(tmp_path, make_bvh_text()[:-200], "cut.bvh")
    assert "truncated: it declares 3 frames but holds 2" in run_failing_command(cli.main, "info", truncated_path)
    assert "no such file" in run_failing_command(cli.main, "info", tmp_path / "absent.bvh")
    assert "unknown suffix" in run_failing_command(cli.main, "convert", valid_path, "-o", tmp_path / "out.xyz")
    assert "does not exist" in run_failing_command(cli.main, "convert", valid_path, "-o", tmp_path / "absent/out.npz")
    assert "frame rate" in run_failing_command(cli.main, "convert", valid_path, "-o", tmp_path / "out.npz", "--fps", -1)


def test_v1_native_file_loads(make_pair):
    actual = load(Path(__file__).parents[1] / "stored/motion_v1.npz")
    expected = make_pair(frame_count=3)
    assert (actual.captions, actual.objects, actual.shapes) == (expected.captions, (), (None, None))
    np.testing.assert_allclose(actual.joints, expected.joints, atol=1e-6)

"""Test that commands overwrite only the paths that the user specified, and that an output is written atomically."""

import errno
import re
import stat
from dataclasses import replace
from pathlib import Path
from unittest.mock import Mock

import pytest
from hypothesis import given
from hypothesis import strategies as st

from hhi_core import InputError, cli, load, save
from hhi_core.cli.model_flags import read_prompts
from hhi_core.formats import saving
from hhi_core.formats.saving import plan_output, save_named_clip


@pytest.fixture(scope="module")
def pair(make_pair):
    return make_pair(frame_count=2)


def read_directory(directory):
    return {path.name: path.read_bytes() for path in directory.iterdir()}


def create_files(directory, *names):
    for name in names:
        (directory / name).write_text(f"the user's {name}")
    return read_directory(directory)


@pytest.mark.parametrize(
    "existing_names", [("bow_a.bvh", "bow_b.bvh"), ("bow_b.bvh",), ("bow_a.bvh", "bow_b.bvh", "bow_c.bvh")]
)
def test_derived_names_require_overwrite(tmp_path, pair, existing_names):
    original_contents = create_files(tmp_path, *existing_names)
    with pytest.raises(InputError, match=r"would replace .*--overwrite"):
        pair.save(tmp_path / "bow.bvh")
    assert read_directory(tmp_path) == original_contents
    pair.save(tmp_path / "bow.bvh", overwrite=True)
    assert {name: file_bytes[:9] for name, file_bytes in read_directory(tmp_path).items()} == dict.fromkeys(
        ["bow_a.bvh", "bow_b.bvh"], b"HIERARCHY"
    )


def test_explicit_path_is_replaced_and_other_files_are_preserved(tmp_path, pair):
    original_contents = create_files(tmp_path, "bow.bvh", "bow_a.bvh", "bow_b.bvh", "bow_01.bvh", "bow_02.bvh")
    pair.select(0).save(tmp_path / "bow.bvh")
    final_contents = read_directory(tmp_path)
    assert final_contents.pop("bow.bvh").startswith(b"HIERARCHY")
    assert final_contents.items() < original_contents.items() and len(final_contents) == 4


@given(st.integers(1, 18), st.integers(1, 12), st.sampled_from([".npz", ".bvh"]))
def test_earlier_numbered_set_is_rejected_or_fully_replaced(tmp_path_factory, pair, earlier_count, clip_count, suffix):
    directory = tmp_path_factory.mktemp("outputs")
    path = directory / f"clip{suffix}"
    earlier_files = saving.plan_output(path, [2] * earlier_count).clip_files
    unrelated_contents = create_files(
        directory, f"clip_2024{suffix}", f"clip_final{suffix}", "clip_0.smplx.npz", "clip_0.txt"
    )
    original_contents = create_files(directory, *(file.name for files in earlier_files for file in files))
    if (earlier_count, clip_count, suffix) != (1, 1, ".npz"):
        with pytest.raises(InputError, match="--overwrite"):
            save([pair] * clip_count, path)
        assert read_directory(directory) == original_contents
    written_paths = save([pair] * clip_count, path, overwrite=True)
    final_contents = read_directory(directory)
    assert len(written_paths) == clip_count * (2 if suffix == ".bvh" else 1)
    assert final_contents.keys() == {*unrelated_contents, *(file.name for file in written_paths)}
    assert unrelated_contents.items() < final_contents.items()


@pytest.mark.parametrize("clip_count", [1, 9])
@pytest.mark.parametrize("deleted_name", [None, "clip_05.npz"])
def test_overwrite_removes_stale_numbered_files(tmp_path, pair, clip_count, deleted_name):
    create_files(tmp_path, *{f"clip_{index:02}.npz" for index in range(18)} - {deleted_name})
    save([pair] * clip_count, tmp_path / "clip.npz", overwrite=True)
    assert len(read_directory(tmp_path)) == clip_count


def test_numbered_set_is_detected_without_index_0(tmp_path, pair):
    create_files(tmp_path, *(f"clip_{index:02}.npz" for index in range(1, 18)))
    with pytest.raises(InputError, match="17 files"):
        save([pair] * 9, tmp_path / "clip.npz")


def test_save_named_clip_preserves_numbered_siblings(tmp_path, pair):
    original_contents = create_files(tmp_path, "take_0.npz", "take_1.npz")
    save_named_clip(pair, tmp_path / "take.npz")
    assert original_contents.items() < read_directory(tmp_path).items()


@pytest.mark.parametrize("command", ["convert", "refine", "fit"])
@pytest.mark.parametrize("link_type", ["same", "symlink", "hard link"])
def test_no_command_replaces_its_input(tmp_path, pair, run_failing_command, command, link_type):
    (source_path,) = save(pair.select(0), tmp_path / "r.bvh")
    output_path = source_path if link_type == "same" else tmp_path / "other.bvh"
    if link_type != "same":
        (output_path.symlink_to if link_type == "symlink" else output_path.hardlink_to)(source_path)
    original_contents = read_directory(tmp_path)
    assert "would replace the input" in run_failing_command(
        cli.main, command, source_path, "-o", output_path, "--overwrite"
    )
    assert read_directory(tmp_path) == original_contents


def test_protected_inputs_include_body_and_earlier_numbered_set(tmp_path, pair, run_failing_command):
    first_path, second_path = save([pair] * 2, tmp_path / "clip.npz")
    original_contents = create_files(tmp_path, "model.npz")
    for flags in (["-o", tmp_path / "clip.npz"], ["-o", tmp_path / "model.npz", "--body", tmp_path / "model.npz"]):
        assert "would replace the input" in run_failing_command(cli.main, "convert", second_path, *flags, "--overwrite")
    assert read_directory(tmp_path) == original_contents
    create_files(tmp_path, "film_1.gif")
    assert "--overwrite" in run_failing_command(cli.main, "view", first_path, second_path, "-o", tmp_path / "film.gif")


def test_failed_write_changes_no_file(tmp_path, pair, monkeypatch):
    original_contents = create_files(tmp_path, "pair_a.bvh", "pair_b.bvh")
    written_paths = []

    def fail_second_write(motion, path):
        path.write_text("new")
        written_paths.append(path)
        if len(written_paths) == 2:
            raise OSError(errno.ENOSPC, "No space left on device")

    monkeypatch.setattr(saving, "write_bvh", fail_second_write)
    with pytest.raises(InputError, match=r"pair_b\.bvh: No space"):
        save(pair, tmp_path / "pair.bvh", overwrite=True)
    assert read_directory(tmp_path) == original_contents


@pytest.mark.parametrize(
    ("has_hard_links", "failing_index"),
    [*((True, index) for index in range(3)), *((False, index) for index in range(6))],
)
@pytest.mark.parametrize("error", [PermissionError(errno.EPERM, "Operation not permitted"), KeyboardInterrupt()])
def test_failed_rename_is_rolled_back(tmp_path, pair, monkeypatch, has_hard_links, failing_index, error):
    if not has_hard_links:
        monkeypatch.setattr("os.link", Mock(side_effect=OSError(errno.EPERM, "Operation not permitted")))
    original_contents = create_files(tmp_path, "clip.npz", "clip_0.npz", "clip_1.npz")
    original_replace = Path.replace
    replace_targets = []

    def replace_file_or_fail(source_path, target):
        replace_targets.append(target)
        if len(replace_targets) == failing_index + 1:
            raise error
        return original_replace(source_path, target)

    monkeypatch.setattr(Path, "replace", replace_file_or_fail)
    with pytest.raises((InputError, KeyboardInterrupt)):
        save([pair] * 3, tmp_path / "clip.npz", overwrite=True)
    assert read_directory(tmp_path) == original_contents


@pytest.mark.parametrize("name", ["clip.npz", "clip.glb", "clip.gif"])
def test_overwrite_preserves_mode_and_follows_symlink(tmp_path, pair, name):
    (tmp_path / "store").mkdir()
    target_path = tmp_path / "store/blob"
    target_path.write_text("old")
    target_path.chmod(0o640)
    (tmp_path / name).symlink_to("store/blob")
    pair.save(tmp_path / name)
    assert (tmp_path / name).is_symlink()
    assert stat.S_IMODE(target_path.stat().st_mode) == 0o640
    assert read_directory(tmp_path / "store")["blob"].startswith((b"PK", b"glTF", b"GIF"))


@pytest.mark.parametrize(("name", "output_name"), [("x.npz", "x.npz"), ("x_b.bvh", "x.bvh"), ("x_1.npz", "x.npz")])
def test_read_only_file_is_rejected(tmp_path, pair, name, output_name):
    original_contents = create_files(tmp_path, "x_0.npz", name)
    (tmp_path / name).chmod(0o444)
    with pytest.raises(InputError, match=f"{name}: it is read-only"):
        save(pair, tmp_path / output_name, overwrite=True)
    assert read_directory(tmp_path) == original_contents


def iter_clips_then_interrupt(motion, clip_count):
    yield from (replace(motion, captions=[f"clip number {index}"]) for index in range(clip_count))
    raise KeyboardInterrupt


def test_interrupt_saves_completed_clips_and_removes_earlier_set(tmp_path, pair):
    original_contents = create_files(tmp_path, *(f"clip_{index}.npz" for index in range(6)))
    plan = plan_output(tmp_path / "clip.npz", [2] * 5, overwrite=True)
    with pytest.raises(KeyboardInterrupt):
        plan.write(iter_clips_then_interrupt(pair, 0))
    assert read_directory(tmp_path) == original_contents
    with pytest.raises(KeyboardInterrupt, match="2 of 5 clips are saved"):
        plan.write(iter_clips_then_interrupt(pair, 2))
    assert [load(path).captions for path in sorted(tmp_path.iterdir())] == [("clip number 0",), ("clip number 1",)]


def test_interrupt_saves_completed_clips_in_html_page(tmp_path, pair):
    with pytest.raises(KeyboardInterrupt, match="2 of 5 clips are saved"):
        plan_output(tmp_path / "clips.html", [2] * 5).write(iter_clips_then_interrupt(pair, 2))
    captions = re.findall(r'"caption":"(clip number \d)"', (tmp_path / "clips.html").read_text())
    assert captions == ["clip number 0", "clip number 1"]


def test_interrupt_between_people_discards_incomplete_clip(tmp_path, pair, monkeypatch):
    byte_counts = []

    def interrupt_fourth_write(motion, path):
        if len(byte_counts) == 3:
            raise KeyboardInterrupt
        byte_counts.append(path.write_text("new"))

    monkeypatch.setattr(saving, "write_bvh", interrupt_fourth_write)
    with pytest.raises(KeyboardInterrupt):
        save([pair] * 3, tmp_path / "x.bvh")
    assert read_directory(tmp_path).keys() == {"x_0_a.bvh", "x_0_b.bvh"}


def test_comment_lines_in_prompt_file_are_skipped(tmp_path):
    path = tmp_path / "prompts.txt"
    path.write_text("# greetings\r\nthey bow\r\n\r\n  #they wave\r\ndancer #1 spins", encoding="utf-8-sig")
    assert read_prompts([], path, 1) == ["they bow", "dancer #1 spins"]
    path.write_text("# only a comment\n")
    with pytest.raises(InputError, match="only comments"):
        read_prompts([], path, 1)

"""The user study: matching, blinding, the page in Chromium, and the preference rates."""

import csv
import json
import re
from dataclasses import replace

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from scipy import stats

from hhi_core import InputError
from hhi_core.cli import main
from hhi_core.motion.provenance import Provenance
from hhi_core.study import compute_study_results, write_study
from hhi_core.study.preferences import compute_clustered_interval

METHODS = ["secret_ours", "secret_baseline", "secret_third"]
HEADER = "study,participant,left,right,question,choice"


@pytest.fixture
def write_methods(tmp_path, make_pair):
    def write_directories(*captions_by_method):
        motion = make_pair(frame_count=4)
        directories = [tmp_path / method for method in METHODS[: len(captions_by_method)]]
        for directory, captions_by_name in zip(directories, captions_by_method, strict=True):
            directory.mkdir()
            for name, captions in captions_by_name.items():
                replace(motion, captions=captions).save(directory / f"{name}.npz")
        return directories

    return write_directories


@pytest.fixture
def key_path(tmp_path):
    clips = {
        f"c{index}": {"method": METHODS[index % 2], "name": "clip", "prompt_index": index // 2, "caption": ""}
        for index in range(4)
    }
    key = {"study_id": "s1", "methods": METHODS[:2], "questions": {"q1": "50% natural?"}, "clips": clips}
    (tmp_path / "key.json").write_text(json.dumps(key))
    return tmp_path / "key.json"


def write_answers(path, *rows):
    path.write_text("\n".join([HEADER, *rows]))
    return path


def read_matched_names(key_path):
    clips = sorted(json.loads(key_path.read_text())["clips"].values(), key=lambda clip: METHODS.index(clip["method"]))
    prompt_indices = {clip["prompt_index"] for clip in clips}
    return {tuple(clip["name"] for clip in clips if clip["prompt_index"] == index) for index in prompt_indices}


def test_clips_match_by_any_shared_caption_and_equal_names_take_precedence(write_methods, tmp_path):
    directories = write_methods(
        {"a": ("bow",), "b": ("bow",), "c": ("Two people  hug.",), "d": ("unmatched",)},
        {"b": ("bow",), "d": ("other", "two people hug"), "z": ("bow",)},
    )
    with pytest.warns(UserWarning, match="omitted 1 of 4"):
        key_path = write_study(directories, tmp_path / "study.html")
    assert read_matched_names(key_path) == {("a", "z"), ("b", "b"), ("c", "d")}


def test_matching_by_name_warns_about_different_captions(write_methods, tmp_path):
    directories = write_methods({"a": ("bow",), "b": ("hug",)}, {"a": ("hug",), "b": ("bow",)})
    with pytest.warns(UserWarning, match="2 of 2 prompts have equal file names but different captions"):
        write_study(directories, tmp_path / "study.html", match="name")


def test_page_is_blinded_and_key_is_not_overwritten(write_methods, tmp_path):
    clips = {f"secret_file_{index}": () for index in range(8)}
    directories = write_methods(clips, clips, clips)
    key_path = write_study(directories, tmp_path / "study.html")
    key_text = key_path.read_text()
    assert "secret" not in (tmp_path / "study.html").read_text()
    methods = [clip["method"] for clip in json.loads(key_text)["clips"].values()]
    # All eight permutations are equal with probability 6**-7.
    assert len({tuple(methods[start : start + 3]) for start in range(0, 24, 3)}) > 1
    with pytest.raises(InputError, match="--overwrite"):
        write_study(directories, tmp_path / "study.html")
    assert key_path.read_text() == key_text


@pytest.mark.parametrize(
    ("arguments", "expected"),
    [([], "no caption occurs"), (["--names", "A", "A"], "distinct"), (["--pair-count", "0"], "must be positive")],
)
def test_study_command_rejects_invalid_input(write_methods, tmp_path, run_failing_command, arguments, expected):
    directories = write_methods({"a": ("bow",)}, {"a": ("hug",)})
    assert expected in run_failing_command(main, "study", *directories, "-o", tmp_path / "study.html", *arguments)
    assert not list(tmp_path.glob("study*"))


def test_commands_distinguish_clip_files_from_directories(write_methods, tmp_path, run_failing_command):
    directories = write_methods({"a": ()}, {"a": ()})
    clip_paths = [directory / "a.npz" for directory in directories]
    assert "a.npz is not a directory" in run_failing_command(main, "study", *clip_paths, "-o", tmp_path / "a.html")
    assert "it is a directory" in run_failing_command(main, "view", directories[0], "-o", tmp_path / "a.html")


def test_browser_answers_survive_reload_and_identify_displayed_clip(browser, make_pair, tmp_path):
    from playwright.sync_api import expect

    directories = [tmp_path / method for method in METHODS]
    motion = make_pair(frame_count=4, captions=("</script><b>=1+1",))
    for directory, licence in zip(directories, ["MIT", "<b>CC BY-NC", "MIT"], strict=True):
        directory.mkdir()
        clip = replace(motion, provenance=Provenance(directory.name, licence, ("secret_caption",)))
        (clip if directory.name == METHODS[0] else clip.select(0)).save(directory / "clip.npz")
    page_path = tmp_path / "study.html"
    key_path = write_study(directories, page_path, questions=["=SUM(A1)"], allow_ties=True)
    assert "secret" not in page_path.read_text()
    # Exposing the viewer lets the test find the only clip with two people among the rendered meshes.
    page_path.write_text(
        page_path.read_text().replace("new StudyPlayer(viewer,", "new StudyPlayer(window.viewer = viewer,")
    )
    page = browser.new_page(viewport={"width": 320, "height": 480})
    page.goto(page_path.as_uri())
    for trial_index in range(3):
        if trial_index == 1:
            page.reload()
        expect(page.locator("[data-choice=left]")).to_be_enabled()
        expect(page.locator("#progress-label")).to_have_text(f"{trial_index + 1} / 3")
        expect(page.locator("#caption")).to_have_text("</script><b>=1+1")
        expect(page.locator("#attribution")).to_have_text(re.compile("on this page: <b>CC BY-NC; MIT$"))
        expect(page.locator("#next-button")).to_be_disabled()
        person_counts = page.evaluate("viewer.meshGroups.map((group) => group.children.length)")
        choice = {(2, 1): "left", (1, 2): "right", (1, 1): "tie"}[tuple(person_counts)]
        page.locator(f"[data-choice={choice}]").dispatch_event("click")
        page.locator("#next-button").dispatch_event("click")
    expect(page.locator("footer")).to_have_text(re.compile(r"^[^{]*$"), use_inner_text=True)
    with page.expect_download() as download:
        page.locator("#download-button").click()
    csv_path = tmp_path / "answers.csv"
    download.value.save_as(csv_path)
    page.close()
    cells = [cell for row in csv.reader(csv_path.read_text().splitlines()) for cell in row]
    assert all(re.fullmatch("[a-z][a-z0-9]+", cell) and "secret" not in cell for cell in cells)
    rates = [preference.rate for preference in compute_study_results(csv_path, key_path).preferences]
    assert rates == [1, 1, 0.5, 1, 0.25, 0.25]


def test_results_ignore_duplicates_and_read_spreadsheet_exports(tmp_path, key_path, run_command):
    write_answers(tmp_path / "a.csv", "s1,pa,c0,c1,q1,left", "s1,pa,c3,c2,q1,right")
    write_answers(tmp_path / "a (1).csv", "s1,pa,c0,c1,q1,left")
    spreadsheet_text = f"{HEADER}\r\ns1,pb,c1,c0,q1,Left\r\ns1,pb,c2,c3,q1,tie\r\n,,,,,\r\n".replace(",", ";")
    (tmp_path / "b.CSV").write_text(spreadsheet_text, encoding="utf-8-sig")
    study_statistics = json.loads(run_command(main, "study-results", tmp_path, "--key", key_path, "--json")[1])
    (preference,) = study_statistics["preferences"]
    assert (preference["method"], preference["rate"], preference["answer_count"]) == (METHODS[0], 2.5 / 4, 4)
    assert (study_statistics["participant_count"], study_statistics["duplicate_count"]) == (2, 1)
    assert r"50\% natural? & secret\_ours" in compute_study_results(tmp_path, key_path).to_latex()


@pytest.mark.parametrize(
    ("row", "expected"),
    [
        ("s2,pa,c2,c3,q1,left", "is from the study 's2'"),
        ("s1,pa,c2,c3,q1,up", "unknown value 'up' in choice"),
        ("s1,p\ta,c2,c3,q1,left", "invalid participant"),
        ("s1,pa,c0,c3,q1,left", "not a pair"),
        ("s1,pa,c1,c0,q1,left", "different answers"),
    ],
)
def test_results_reject_inconsistent_rows(tmp_path, key_path, row, expected):
    with pytest.raises(InputError, match=f"row 3, .*{expected}"):
        compute_study_results(write_answers(tmp_path / "a.csv", "s1,pa,c0,c1,q1,left", row), key_path)


def test_interval_of_independent_answers_approaches_wilson_interval():
    expected = stats.binomtest(700, 1000).proportion_ci(method="wilson")
    assert compute_clustered_interval([[1.0]] * 700 + [[0.0]] * 300) == pytest.approx(tuple(expected), abs=1e-4)
    assert compute_clustered_interval([[1.0, 0.0]]) is None


@settings(max_examples=50, derandomize=True, deadline=None)
@given(st.lists(st.sampled_from([0.0, 1.0]), min_size=2, max_size=20), st.integers(2, 30))
def test_repeating_each_participants_answer_does_not_narrow_interval(scores, repeat_count):
    expected = compute_clustered_interval([[score] for score in scores])
    assert compute_clustered_interval([[score] * repeat_count for score in scores]) == pytest.approx(expected)


def test_interval_covers_population_rate_with_heterogeneous_participants():
    rng = np.random.default_rng(0)
    study_scores = rng.random((1000, 12, 20)) < rng.beta(2.8, 1.2, (1000, 12, 1))
    intervals = [compute_clustered_interval(scores) for scores in study_scores.tolist()]
    assert 0.93 <= np.mean([lower <= 0.7 <= upper for lower, upper in intervals]) <= 0.97

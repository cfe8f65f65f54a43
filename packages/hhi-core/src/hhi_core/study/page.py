"""The blinded page of a pairwise user study, and its key."""

import json
import random
import secrets
import warnings
from collections.abc import Iterable, Sequence
from dataclasses import asdict
from pathlib import Path

from hhi_core.body import BodySource
from hhi_core.files import FileTransaction, PathLike, check_derived_outputs, check_writable
from hhi_core.motion import Motion
from hhi_core.settings import require
from hhi_core.study.key import KeyClip, StudyKey
from hhi_core.study.matching import MatchedClips, MatchMode, find_study_clips, match_clips
from hhi_core.viewer.packing import SharedMeshStore
from hhi_core.viewer.page import PageAssets, build_page_html, format_json_element, pack_group

_PAGE_ASSETS = PageAssets("hhi_core.viewer", "study.html", ("study.js",))
_MOTION_QUESTION = "Which motion looks more natural?"
_CAPTION_QUESTION = "Which motion matches the text better?"
_MAX_PROMPT_COUNT = 500
_FPS = 30
_MAX_SILENT_CROP_FRAMES = 15


def _select_prompts(
    directories: Sequence[Path], match_mode: MatchMode | None, prompt_count: int | None, seed: int
) -> list[MatchedClips]:
    clips_by_method = [find_study_clips(directory) for directory in directories]
    require(
        min(prompt_count or len(clips) for clips in clips_by_method) <= _MAX_PROMPT_COUNT,
        f"a study is limited to {_MAX_PROMPT_COUNT} prompts; select fewer with --prompt-count",
    )
    matches = match_clips(clips_by_method, match_mode)
    for directory, clips in zip(directories, clips_by_method, strict=True):
        if unmatched_count := len(clips) - len(matches):
            warnings.warn(f"omitted {unmatched_count} of {len(clips)} clips of {directory}: no match", stacklevel=3)
    selected_count = prompt_count or len(matches)
    require(selected_count <= len(matches), f"prompt_count={prompt_count} exceeds the {len(matches)} matched prompts")
    return random.Random(seed).sample(matches, selected_count)


def _align_motions(motions: Sequence[Motion]) -> tuple[list[Motion], bool]:
    """Give `motions` one frame rate, length and mean pelvis position, any of which could identify a method.

    Also return whether more than half a second was cropped from a clip.
    """
    resampled_motions = [motion.resample(_FPS).retarget() for motion in motions]
    frame_counts = [motion.num_frames for motion in resampled_motions]
    cropped_motions = [motion.crop(0, min(frame_counts)) for motion in resampled_motions]
    centered_motions = [
        motion.moved(shift=-motion.joints[:, :, 0].mean(axis=(0, 1)) * [1, 0, 1]) for motion in cropped_motions
    ]
    return centered_motions, max(frame_counts) - min(frame_counts) > _MAX_SILENT_CROP_FRAMES


def _format_licence_notice(licences: Iterable[str]) -> str:
    """Return one notice for all of `licences`. It is sorted, so that its order does not identify a method."""
    licence_text = "; ".join(sorted(set(licences)))
    return f"Terms that apply to some or all clips on this page: {licence_text}" if licence_text else ""


def _check_distinct_texts(texts: Sequence[str], parameter_name: str) -> None:
    require(
        not isinstance(texts, str) and all(map(str.strip, texts)) and len(set(texts)) == len(texts),
        f"{parameter_name}={texts!r} must be a list of distinct, non-empty strings; set --{parameter_name}",
    )


def write_study(
    directories: Sequence[PathLike],
    path: PathLike,
    *,
    names: Sequence[str] = (),
    questions: Sequence[str] = (),
    instructions: str = "",
    match: MatchMode | None = None,
    prompt_count: int | None = None,
    pair_count: int | None = None,
    allow_ties: bool = False,
    seed: int = 0,
    body: BodySource | None = None,
    overwrite: bool = False,
) -> Path:
    """Write a blinded study page to `path` and its key to NAME.key.json beside it, and return the key's path.

    `directories` has a directory of clips for each method, and `names` their names, by default the directory names.
    `seed` selects `prompt_count` of the matched prompts. Each participant gets `pair_count` random pairs, by default
    every pair of methods for every prompt. An existing key is replaced only if `overwrite` is true.
    """
    require(
        isinstance(directories, Sequence) and not isinstance(directories, str) and len(directories) >= 2,
        "a study compares at least two methods; give a directory of clips for each",
    )
    method_directories = [Path(directory) for directory in directories]
    for directory in method_directories:
        require(directory.is_dir(), f"{directory} is not a directory; give a directory of clips for each method")
    method_names = names or [directory.resolve().name for directory in method_directories]
    _check_distinct_texts(method_names, "names")
    _check_distinct_texts(questions, "questions")
    require(len(method_names) == len(directories), f"there are {len(names)} names for {len(directories)} directories")
    for count_name, option_count in (("prompt_count", prompt_count), ("pair_count", pair_count)):
        require(option_count is None or option_count > 0, f"{count_name}={option_count} must be positive")
    page_path = Path(path)
    require(page_path.suffix.lower() == ".html", f"cannot write a study to {page_path}; use the suffix .html")
    key_path = page_path.with_suffix(".key.json")
    check_writable(page_path)
    check_derived_outputs([key_path], overwrite=overwrite)

    prompts = _select_prompts(method_directories, match, prompt_count, seed)
    uncaptioned_count = sum(not prompt.caption for prompt in prompts)
    conflict_count = sum(not prompt.caption and any(clip.captions for clip in prompt.clips) for prompt in prompts)
    if conflict_count:
        warnings.warn(
            f"the clips of {conflict_count} of {len(prompts)} prompts have equal file names but different captions, "
            "and are shown without text; check the file names, or use --match caption",
            stacklevel=2,
        )
    if conflict_count < uncaptioned_count < len(prompts):
        warnings.warn(f"{uncaptioned_count} prompts are shown without text: no shared caption", stacklevel=2)
    question_texts = questions or [_MOTION_QUESTION, *[_CAPTION_QUESTION] * (not uncaptioned_count)]
    # The identifiers start with a letter, so a spreadsheet does not parse them as numbers, dates or formulas.
    key = StudyKey(
        study_id=f"s{secrets.token_hex(8)}",
        methods=list(method_names),
        questions={f"q{index + 1}": text for index, text in enumerate(question_texts)},
        clips={},
    )
    mesh_store = SharedMeshStore()
    clip_elements = []
    page_prompts = []
    licences = []
    cropped_count = 0
    for prompt_index, prompt in enumerate(prompts):
        # A seeded permutation could be recomputed from the source code, which would reveal the methods.
        shuffled_clips = random.SystemRandom().sample([*zip(method_names, prompt.clips, strict=True)], len(directories))
        source_motions = [clip.load_motion() for _, clip in shuffled_clips]
        licences += [motion.provenance.licence for motion in source_motions if motion.provenance]
        motions, is_cropped = _align_motions(source_motions)
        cropped_count += is_cropped
        clip_elements.append(format_json_element(f"clip-{prompt_index}", pack_group(motions, body, mesh_store)))
        key_clips = {
            f"c{len(key.clips) + index}": KeyClip(method_name, clip.name, prompt_index, prompt.caption)
            for index, (method_name, clip) in enumerate(shuffled_clips)
        }
        key.clips.update(key_clips)
        page_prompts.append({"caption": prompt.caption, "clipIds": [*key_clips]})
    if cropped_count:
        warnings.warn(f"the clips of {cropped_count} prompts differ in length; cropped to the shortest", stacklevel=2)
    study_config = {
        "studyId": key.study_id,
        "questions": key.questions,
        "instructions": instructions,
        "licenceNotice": _format_licence_notice(licences),
        "prompts": page_prompts,
        "pairCount": pair_count,
        "allowTies": allow_ties,
    }
    data_elements = [format_json_element("study", study_config), *clip_elements]
    file_texts = {
        page_path: build_page_html(_PAGE_ASSETS, data_elements, mesh_store, ["A", "B"]),
        key_path: json.dumps(asdict(key), indent=1) + "\n",
    }
    with FileTransaction() as transaction:
        for file_path, file_text in file_texts.items():
            with transaction.stage(file_path) as temporary_path:
                temporary_path.write_text(file_text, encoding="utf-8")
    return key_path

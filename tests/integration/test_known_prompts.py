"""Starters reject unknown prompts, and every output records the matched caption, the model and its licence."""

import copy
import json
import multiprocessing
import pickle
import shutil
import subprocess
from concurrent.futures import ProcessPoolExecutor
from dataclasses import replace
from functools import cache
from importlib import import_module
from operator import methodcaller

import numpy as np
import pytest
from imageio_ffmpeg import get_ffmpeg_exe
from PIL import Image
from playwright.sync_api import expect

from dhvae import DHVAE
from hhi_core import InputError, cli, load, save
from hhi_core.learning.pipeline import UnfamiliarPrompt
from hhi_core.refinement.refine import refine
from interact_hoi import InterAct
from intercmdm import InterCMDM

HANDSHAKE = "two people shake hands"
FAST_OPTIONS = {"seconds": 0.5, "steps": 2}
OPTIONS_BY_MODEL = {
    DHVAE: FAST_OPTIONS,
    InterCMDM: FAST_OPTIONS,
    InterAct: FAST_OPTIONS | {"object": "box", "contact": "none"},
}
PARAPHRASES = {DHVAE: "the diplomats shake hands", InterCMDM: "the diplomats shake hands", InterAct: "shove the crate"}
UNKNOWN_PROMPTS = {DHVAE: "three people shake hands", InterCMDM: "three people shake hands", InterAct: "kick the box"}


@cache
def load_starter(model_class):
    return model_class.from_pretrained(device="cpu")


@cache
def generate_paraphrase(model_class):
    return load_starter(model_class).generate(PARAPHRASES[model_class], **OPTIONS_BY_MODEL[model_class])


@pytest.mark.parametrize("model_class", OPTIONS_BY_MODEL)
def test_unknown_prompt_is_rejected_before_first_clip(model_class):
    model = load_starter(model_class)
    with pytest.raises(InputError, match=r"does not know .*nearest known actions.*--allow-nearest") as error_info:
        next(
            model.iter_clips(
                [PARAPHRASES[model_class]] * 70 + [UNKNOWN_PROMPTS[model_class]], **OPTIONS_BY_MODEL[model_class]
            )
        )
    assert sum(f'"{caption}"' in str(error_info.value) for caption in model.example_prompts) == 3


@pytest.mark.parametrize("model_class", OPTIONS_BY_MODEL)
def test_allow_nearest_replaces_prompt_with_matched_caption(model_class):
    model = load_starter(model_class)
    with pytest.warns(UnfamiliarPrompt, match="nearest action"):
        nearest_motion = model.generate(
            UNKNOWN_PROMPTS[model_class], allow_nearest=True, **OPTIONS_BY_MODEL[model_class]
        )
    assert nearest_motion.captions == nearest_motion.provenance.matched_captions
    assert nearest_motion.captions[0] in (model.example_prompts if model_class is InterAct else [HANDSHAKE])
    np.testing.assert_array_equal(
        nearest_motion.joints, model.generate(nearest_motion.captions[0], **OPTIONS_BY_MODEL[model_class]).joints
    )


@pytest.mark.parametrize("model_class", OPTIONS_BY_MODEL)
def test_paraphrase_keeps_caption_and_records_match(model_class):
    motion = generate_paraphrase(model_class)
    assert motion.captions == (PARAPHRASES[model_class],)
    assert ("pushes the" if model_class is InterAct else HANDSHAKE) in motion.provenance.matched_captions[0]
    assert ("non-commercial" in motion.provenance.licence) == (model_class is InterAct)


def test_every_prompted_method_rejects_or_substitutes_unknown_prompt():
    dhvae = load_starter(DHVAE)
    intercmdm = load_starter(InterCMDM)
    clip = replace(generate_paraphrase(DHVAE), captions=["three people shake hands"])
    for call_method in (
        lambda **options: dhvae.vary(clip, keep="a", steps=2, **options),
        lambda **options: intercmdm.react(clip.select(0), steps=2, **options),
        lambda **options: intercmdm.react(clip, **FAST_OPTIONS, **options),
        lambda **options: intercmdm.rollout([HANDSHAKE, *clip.captions], **FAST_OPTIONS, **options),
        lambda **options: next(intercmdm.stream(*clip.captions, **options)),
    ):
        with pytest.raises(InputError, match="it always shows 2 people"):
            call_method()
        with pytest.warns(UnfamiliarPrompt):
            motion = call_method(allow_nearest=True)
        assert {*motion.captions} == {*motion.provenance.matched_captions} == {HANDSHAKE}
        assert "dhvae starter" in motion.provenance.model or motion.provenance.model == "intercmdm starter"


def test_rejected_prompt_leaves_stream_unchanged():
    model = load_starter(InterCMDM)
    actual_stream, expected_stream = (model.stream(HANDSHAKE) for _ in range(2))
    with pytest.raises(InputError, match="does not know"):
        actual_stream.prompt = "two people wrestle"
    assert actual_stream.prompt == HANDSHAKE
    np.testing.assert_array_equal(next(actual_stream).joints, next(expected_stream).joints)


@pytest.mark.parametrize("model_class", [DHVAE, InterCMDM])
def test_generate_features_accepts_unknown_prompt(model_class):
    (features,) = load_starter(model_class).generate_features(["two people wrestle"], [16], [np.int64(0)])
    assert features.shape == (2, 16, 262)


def test_unknown_prompt_is_rejected_only_with_caption_blending(tmp_path):
    directory = shutil.copytree(DHVAE.MODEL.STARTER_DIRECTORY, tmp_path / "mine")
    checkpoint_config = json.loads((directory / "config.json").read_text())

    def reload_model_and_generate(prompt):
        (directory / "config.json").write_text(json.dumps(checkpoint_config))
        model = DHVAE(DHVAE.MODEL.load(directory), device="cpu", text_encoder=load_starter(DHVAE).text_encoder)
        return model.generate(prompt, **FAST_OPTIONS)

    checkpoint_config["matcher"]["actions"][0]["example_indices"] = [10_000]
    with pytest.raises(InputError, match=r"invalid config\.json"):
        reload_model_and_generate(HANDSHAKE)
    del checkpoint_config["matcher"]
    assert reload_model_and_generate("they shake hands").provenance.matched_captions == (HANDSHAKE,)
    with pytest.raises(InputError, match="does not know"):
        reload_model_and_generate("two people swim across a lake")
    checkpoint_config["config"]["text"]["blend"] = None
    with pytest.warns(UnfamiliarPrompt, match="far from every prompt"):
        motion = reload_model_and_generate("two people swim across a lake")
    assert (motion.provenance.model, motion.provenance.matched_captions) == ("dhvae mine", ())


@pytest.mark.filterwarnings("ignore::UserWarning")
def test_saved_files_preserve_provenance(tmp_path, run_command):
    motion = refine(generate_paraphrase(InterAct))
    (matched_caption,) = generate_paraphrase(InterAct).provenance.matched_captions
    for suffix in (".npz", ".glb", ".smplx.npz"):
        assert load(*save(motion, tmp_path / f"clip{suffix}")).provenance == motion.provenance
    save(motion, tmp_path / "clip.png")
    save(motion.crop(0, 2), tmp_path / "clip.mp4")
    arguments = [get_ffmpeg_exe(), "-v", "error", "-i", tmp_path / "clip.mp4", "-f", "ffmetadata", "-"]
    for text in (
        subprocess.run(arguments, capture_output=True, text=True, check=True).stdout,
        Image.open(tmp_path / "clip.png").text["Description"],
        run_command(cli.main, "info", tmp_path / "clip.glb")[1],
    ):
        assert matched_caption in text and "interact-hoi starter" in text and "non-commercial" in text
    save(replace(motion, provenance=None), tmp_path / "plain.png")
    assert Image.open(tmp_path / "clip.png").height > Image.open(tmp_path / "plain.png").height + 30


def test_html_page_shows_escaped_provenance(tmp_path, browser):
    clip = generate_paraphrase(DHVAE)
    clip_with_markup = replace(clip, provenance=replace(clip.provenance, model="</script><b>mine"))
    (path,) = save(clip_with_markup.crop(0, 2), tmp_path / "clips.html")
    with browser.new_page(viewport={"width": 200, "height": 300}) as page:
        page.goto(path.as_uri())
        expect(page.locator("#attribution")).to_contain_text(
            f'Matched to "{HANDSHAKE}" Model: </script><b>mine. Licence: Free'
        )


@pytest.mark.parametrize("model_class", OPTIONS_BY_MODEL)
def test_sample_command_rejects_or_substitutes_prompt_and_reports_provenance(
    model_class, run_command, run_failing_command, tmp_path, monkeypatch
):
    model = load_starter(model_class)
    monkeypatch.setattr(model_class, "from_pretrained", lambda *_, **__: model)
    monkeypatch.chdir(tmp_path)
    main = import_module(model_class.__module__.partition(".")[0] + ".cli").main
    flags = [f"--{name}={flag_value}" for name, flag_value in OPTIONS_BY_MODEL[model_class].items()]
    assert "nearest known actions" in run_failing_command(
        main, "sample", UNKNOWN_PROMPTS[model_class], *flags, "--count=5"
    )
    assert not any(tmp_path.iterdir())
    _, stdout, stderr = run_command(
        main, "sample", UNKNOWN_PROMPTS[model_class], *flags, "--allow-nearest", "-o", "clip.npz", "--json"
    )
    json_output = json.loads(stdout)
    provenance = load("clip.npz").provenance
    assert stderr.startswith("warning: ") and UNKNOWN_PROMPTS[model_class] not in stdout
    assert (
        [json_output["clips"][0]["prompt"]]
        == json_output["clips"][0]["matched_captions"]
        == [*provenance.matched_captions]
    )
    assert (json_output["model"], json_output["licence"]) == (f"{model_class.MODEL.NAME} starter", provenance.licence)
    exit_code, stdout, stderr = run_command(main, "sample", PARAPHRASES[model_class], *flags, "-o", "clip.npz")
    assert (exit_code, stdout) == (0, "clip.npz\n")
    assert generate_paraphrase(model_class).provenance.matched_captions[0] in stderr and provenance.licence in stderr
    (tmp_path / "sample.html").write_text("the user's page")
    assert "--overwrite" in run_failing_command(main, "sample", PARAPHRASES[model_class], *flags)


@pytest.mark.parametrize("model_class", OPTIONS_BY_MODEL)
def test_used_pipeline_is_copyable_and_accepts_numpy_seed(model_class):
    expected = generate_paraphrase(model_class)
    for model_copy in (pickle.loads(pickle.dumps(load_starter(model_class))), copy.deepcopy(load_starter(model_class))):
        motion = model_copy.generate(PARAPHRASES[model_class], seed=np.int64(0), **OPTIONS_BY_MODEL[model_class])
        np.testing.assert_array_equal(motion.joints, expected.joints)
        assert motion.provenance == expected.provenance


def test_used_pipelines_generate_same_motion_in_spawned_process():
    expected = {model_class: generate_paraphrase(model_class) for model_class in OPTIONS_BY_MODEL}
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as pool:
        for model_class, options in OPTIONS_BY_MODEL.items():
            motion = pool.submit(
                methodcaller("generate", PARAPHRASES[model_class], **options), load_starter(model_class)
            ).result()
            np.testing.assert_allclose(motion.joints, expected[model_class].joints, atol=1e-3)

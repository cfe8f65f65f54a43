"""The bundled starter model, tested through the public API and the command line."""

import json
import re
import shutil
import warnings
from itertools import combinations

import numpy as np
import pytest
import torch
from safetensors.torch import load_file, save_file

from dhvae import DHVAE, cli
from dhvae.model import Model
from hhi_core import InputError, load, metrics, save

STARTER_DIRECTORY = Model.STARTER_DIRECTORY
HANDSHAKE_PROMPT = "two people shake hands"
requires_cuda = pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a CUDA device")


@pytest.fixture(scope="module")
def model():
    return DHVAE.from_pretrained(device="cpu")


@pytest.mark.parametrize(
    ("prompt", "seconds", "expected_count_range"),
    [
        (HANDSHAKE_PROMPT, None, range(13, 17)),
        (HANDSHAKE_PROMPT, 4, range(13, 17)),
        ("the diplomats shake each other's hand", None, range(13, 17)),
        ("chicken dance", None, range(3)),
    ],
)
def test_handshake_rate_depends_on_prompt(model, is_handshake, prompt, seconds, expected_count_range):
    assert sum(map(is_handshake, model.generate([prompt] * 16, seconds=seconds))) in expected_count_range


def test_pronouns_and_extra_words_do_not_change_action(model):
    baseline = model.generate(HANDSHAKE_PROMPT, seconds=2.4)
    for prompt in ("she shakes his hand", "the players shake hands after the match"):
        assert metrics.mpjpe(model.generate(prompt, seconds=2.4), baseline) < 0.1


def test_generation_is_deterministic_per_seed_and_differs_across_seeds(model):
    clips = [model.generate(HANDSHAKE_PROMPT, seed=seed) for seed in (0, 0, 1, 2, 3, 4)]
    np.testing.assert_array_equal(clips[0].joints, clips[1].joints)
    distances = [metrics.mpjpe(*pair) for pair in combinations(clips[1:], 2)]
    assert min(distances) > 0.002 and np.mean(distances) > 0.05


def test_example_prompts_generate_grounded_motion_without_warnings(model):
    with warnings.catch_warnings(action="error"):
        motions = model.generate(model.example_prompts)
    assert len(motions) >= 84
    # A piggyback rider, runners and skipping people are off the floor in most frames.
    grounded_motions = [
        motion for motion in motions if not re.search("piggyback|chase|race each|circle", motion.captions[0])
    ]
    assert max(np.abs(metrics.foot_clearance(motion)).max() for motion in grounded_motions) < 0.05
    # The foot skating of the training clips' features is 0.13.
    assert np.mean([metrics.foot_skating(motion) for motion in motions]) < 0.26


def test_vary_preserves_selected_latents_and_resamples_the_rest(model):
    clip = model.generate(HANDSHAKE_PROMPT, seconds=2.4)
    new_prompt = "two people do jumping jacks"
    fully_constrained_clip = model.vary(clip, new_prompt, keep=("a", "b", "interaction"))
    assert metrics.mpjpe(fully_constrained_clip, model.reconstruct(clip)) < 1e-4
    assert metrics.mpjpe(fully_constrained_clip, clip) < 0.06
    assert metrics.mpjpe(model.decode(model.encode(clip), seconds=2.4), clip) < 0.07
    for keep in ("a", "b", "interaction"):
        first_variation, second_variation = (model.vary(clip, new_prompt, keep=keep, seed=seed) for seed in (0, 1))
        assert metrics.mpjpe(first_variation, second_variation) > 1e-3
    with pytest.raises(InputError, match="a, b, interaction"):
        model.vary(clip, keep="z_o")


def test_reconstruct_command_does_not_overwrite_input(make_pair, run_failing_command, tmp_path):
    input_paths = save(make_pair(), tmp_path / "take.bvh")
    assert "would replace the input" in run_failing_command(
        cli.main, "reconstruct", *input_paths, "-o", tmp_path / "take.bvh"
    )
    clip_path = tmp_path / "take.npz"
    make_pair().save(clip_path)
    assert "would replace the input" in run_failing_command(cli.main, "reconstruct", clip_path, "-o", clip_path)


def test_reconstruction_preserves_world_frame(model, make_pair, run_command, tmp_path):
    reconstruction, rotated_reconstruction = (model.reconstruct(make_pair(heading=heading)) for heading in (0, 180))
    np.testing.assert_allclose(rotated_reconstruction.joints * [-1, 1, -1], reconstruction.joints, atol=2e-3)
    make_pair(frame_count=400).save(tmp_path / "long.npz")
    assert "--seconds" in run_command(cli.main, "reconstruct", tmp_path / "long.npz", "-o", tmp_path / "out.npz")[2]
    flags = ["-o", tmp_path / "out.npz", "--start", 1, "--seconds", 2, "--json"]
    stdout = run_command(cli.main, "reconstruct", tmp_path / "long.npz", *flags)[1]
    assert json.loads(stdout)["mpjpe_m"] == pytest.approx(
        metrics.mpjpe(load(tmp_path / "out.npz"), make_pair(frame_count=400).crop(30, 90))
    )


@pytest.mark.parametrize(
    ("device", "precision"),
    [
        ("cpu", "float16"),
        pytest.param("cuda", "float32", marks=requires_cuda),
        pytest.param("cuda", "auto", marks=requires_cuda),
    ],
)
def test_half_precision_and_cuda_graphs_match_float32(model, device, precision):
    optimized_model = DHVAE.from_pretrained(device=device, precision=precision)
    # On CUDA the first call runs eagerly, the second is captured and the others are replayed.
    clips_by_seed = [optimized_model.generate([HANDSHAKE_PROMPT] * 3, seed=seed) for seed in range(4)]
    errors = [
        metrics.mpjpe(*pair)
        for seed, clips in enumerate(clips_by_seed)
        for pair in zip(clips, model.generate([HANDSHAKE_PROMPT] * 3, seed=seed), strict=True)
    ]
    assert np.mean(errors) < 0.01


def test_sample_command_reads_prompt_file_and_lists_prompts(run_command, tmp_path):
    (tmp_path / "prompts.txt").write_bytes("\ufefftwo people shake hands\r\n\r\ntwo people dance salsa".encode())
    exit_code, stdout, stderr = run_command(
        cli.main, "sample", "--prompts", tmp_path / "prompts.txt", "-o", tmp_path / "clip.npz", "--json"
    )
    assert (exit_code, stderr) == (0, "")
    assert [load(path).captions[0] for path in json.loads(stdout)["files"]] == [
        HANDSHAKE_PROMPT,
        "two people dance salsa",
    ]
    assert HANDSHAKE_PROMPT in run_command(cli.main, "sample", "--list")[1].splitlines()


@pytest.mark.parametrize(
    ("arguments", "expected_message"),
    [
        ([" "], "prompt is empty"),
        ([], "give one prompt"),
        (["two people swim across a lake"], "nearest known actions"),
        (["wave " * 300], "256 tokens"),
        *(
            ([HANDSHAKE_PROMPT, "--seconds", seconds], "seconds must be from 0.5 to 10")
            for seconds in (-1, 0, 1e9, "nan")
        ),
        ([HANDSHAKE_PROMPT, "--steps", 0], "steps must be"),
        ([HANDSHAKE_PROMPT, "--checkpoint", "absent"], "checkpoint absent does not exist"),
        ([HANDSHAKE_PROMPT, "--checkpoint", "."], "has no config.json"),
        ([HANDSHAKE_PROMPT, "-o", "absent/clip.html"], "directory absent does not exist"),
        ([HANDSHAKE_PROMPT, "-o", "clip.avi"], "unknown suffix"),
        ([HANDSHAKE_PROMPT, "--device", "cuda:99"], "no cuda:99"),
    ],
)
def test_invalid_arguments_print_one_line_error(
    run_failing_command, tmp_path, monkeypatch, arguments, expected_message
):
    monkeypatch.chdir(tmp_path)
    assert expected_message in run_failing_command(cli.main, "sample", *arguments)
    assert not any(tmp_path.iterdir())


def test_invalid_checkpoint_error_reports_cause(tmp_path):
    checkpoint_directory = shutil.copytree(STARTER_DIRECTORY, tmp_path / "copy")
    config = json.loads((checkpoint_directory / "config.json").read_text())
    for overrides, expected_message in [
        ({"model": "evaluator"}, "checkpoint of evaluator"),
        ({"format_version": 99}, "newer"),
        ({"format_version": None}, "another library"),
        ({"config": {"vae": {"width": "wide"}}}, "vae.width"),
    ]:
        (checkpoint_directory / "config.json").write_text(json.dumps(config | overrides))
        with pytest.raises(InputError, match=expected_message):
            DHVAE.from_pretrained(checkpoint_directory)
    (checkpoint_directory / "config.json").write_text(json.dumps(config))
    save_file(
        {
            key: tensor
            for key, tensor in load_file(STARTER_DIRECTORY / "model.safetensors").items()
            if key != "normalizer.std"
        },
        checkpoint_directory / "model.safetensors",
    )
    with pytest.raises(InputError, match=r"lacks the tensor normalizer\.std"):
        DHVAE.from_pretrained(checkpoint_directory)
    (checkpoint_directory / "model.safetensors").write_bytes(
        (STARTER_DIRECTORY / "model.safetensors").read_bytes()[:100_000]
    )
    with pytest.raises(InputError, match="damaged"):
        DHVAE.from_pretrained(checkpoint_directory)


def test_starter_meets_size_limit_and_includes_data_attribution(model):
    assert sum(path.stat().st_size for path in STARTER_DIRECTORY.iterdir()) <= 8_000_000
    assert "NSF EIA-0196217" in model.model.description.training_data.licence


def test_bvh_export_is_refined_by_default_and_npz_is_not(tmp_path, run_command, run_failing_command):
    def sample_to_file(file_name, *flags):
        arguments = "two people shake hands", "--seconds", 1.5, "-o", tmp_path / file_name, "--json", *flags
        return load(*json.loads(run_command(cli.main, "sample", *arguments)[1])["files"])

    raw_clip = sample_to_file("raw.npz")
    exported_clip = sample_to_file("export.bvh")
    assert metrics.foot_skating(exported_clip) < 0.5 * metrics.foot_skating(raw_clip)
    np.testing.assert_allclose(sample_to_file("raw.glb", "--refine", "off").joints, raw_clip.joints, atol=1e-4)
    assert "does not exist" in run_failing_command(
        cli.main, "sample", "they bow", "-o", tmp_path / "x.glb", "--body", "absent"
    )

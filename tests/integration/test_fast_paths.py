"""CUDA graphs, half precision and packed weights, compared with eager float32 for all three models.

Graphs are tested on CUDA if it is available, and always on the CPU with a fake recorder.
"""

from copy import deepcopy
from dataclasses import replace
from functools import cache
from itertools import islice

import numpy as np
import pytest
import torch

from dhvae import DHVAE
from hhi_core.motion.clip import concatenate_motions
from hhi_core.runtime import cuda_graphs, half_weights
from interact_hoi import InterAct
from interact_hoi.features import unpack_features
from interact_hoi.objects import load_object
from interact_hoi.tasks import GenerationCase
from intercmdm import InterCMDM

MODEL_CLASSES = [DHVAE, InterCMDM, InterAct]
PROMPTS = ["two people shake hands", "two people dance salsa", "lift the box, carry it and put it down"]
BOX = load_object("box")[1]
requires_cuda = pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a CUDA device")


@cache
def load_reference_model(model_class):
    model = model_class.from_pretrained(device="cpu", precision="float32")
    if model_class is DHVAE:
        model.model.denoiser.config = replace(model.config.denoiser, sampling_steps=4)
    return model


def copy_model(model_class, device, precision):
    encoder = load_reference_model(model_class).text_encoder if device == "cpu" else None
    return model_class(
        deepcopy(load_reference_model(model_class).model), device=device, precision=precision, text_encoder=encoder
    )


def sample_positions(model, prompts, frame_count):
    """Return the joint or marker positions of each of `prompts`, in metres, as views of `model`'s output."""
    seeds = [frame_count + index for index in range(len(prompts))]
    if isinstance(model, InterAct):
        cases = [GenerationCase(BOX, frame_count, prompt) for prompt in prompts]
        clips = model.generate_features("text", cases, seeds, steps=8, contact="none")
        return [unpack_features(clip)["markers"] for clip in clips]
    options = {"steps": 3} if isinstance(model, InterCMDM) else {}
    clips = model.generate_features(prompts, [frame_count] * len(prompts), seeds, **options)
    return [model.layout.compute_joints(clip) for clip in clips]


def compute_mean_distance(actual_clips, expected_clips):
    return np.mean(
        [(actual - expected).norm(dim=-1).mean() for actual, expected in zip(actual_clips, expected_clips, strict=True)]
    )


@pytest.fixture
def enable_graph_capture(monkeypatch):
    """Return a function that enables graph capture on a device type and returns the list of captured calls."""
    captured_calls = []
    original_recorder = cuda_graphs._GraphRecorder

    def record_graph_on_cpu(function):
        # As in a CUDA graph, every replay reads and writes the same buffers.
        first_output = function()
        static_output = torch.empty_like(first_output)
        return first_output, lambda: static_output.copy_(function())

    def enable_graphs_on_device(device):
        def make_recorder(torch_device):
            record_graph = original_recorder(torch_device) if device == "cuda" else record_graph_on_cpu
            return lambda function: captured_calls.append(function) or record_graph(function)

        monkeypatch.setattr(cuda_graphs, "_DEVICE_TYPE", device)
        monkeypatch.setattr(cuda_graphs, "_GraphRecorder", make_recorder)
        return captured_calls

    return enable_graphs_on_device


@pytest.mark.parametrize("model_class", MODEL_CLASSES)
@pytest.mark.parametrize(
    ("device", "precision", "tolerance_m"),
    [
        ("cpu", "float32", 1e-4),
        pytest.param("cuda", "float32", 1e-3, marks=requires_cuda),
        pytest.param("cuda", "auto", 0.01, marks=requires_cuda),
    ],
)
def test_graphs_are_reused_across_requests_without_overwriting_outputs(
    enable_graph_capture, model_class, device, precision, tolerance_m
):
    requests = [(PROMPTS, 40), (PROMPTS[::-1], 26), ([*PROMPTS, "they wave " * 20], 18)]
    expected = [sample_positions(load_reference_model(model_class), *request) for request in requests]
    captured_calls = enable_graph_capture(device)
    graphed_model = copy_model(model_class, device, precision)
    actual = [sample_positions(graphed_model, *request) for request in requests[:2]]
    capture_count = len(captured_calls)
    actual += [sample_positions(graphed_model, *request) for request in requests[2:]]
    assert 0 < capture_count == len(captured_calls)
    assert max(map(compute_mean_distance, actual, expected, strict=True)) < tolerance_m


def test_interleaved_streams_have_independent_caches(enable_graph_capture, device):
    def run_interleaved_streams(model):
        block_pairs = islice(zip(*(model.stream(prompt, steps=2) for prompt in PROMPTS[:2]), strict=True), 3)
        return [concatenate_motions(list(stream_blocks)).joints for stream_blocks in zip(*block_pairs, strict=True)]

    expected = run_interleaved_streams(load_reference_model(InterCMDM))
    captured_calls = enable_graph_capture(device)
    np.testing.assert_allclose(run_interleaved_streams(copy_model(InterCMDM, device, "float32")), expected, atol=1e-3)
    assert captured_calls


@pytest.mark.parametrize("model_class", MODEL_CLASSES)
def test_graphs_captured_in_inference_mode_replay_outside_it(enable_graph_capture, model_class, device):
    captured_calls = enable_graph_capture(device)
    model = copy_model(model_class, device, "float32")
    with torch.inference_mode():
        *_, inference_mode_clips = (sample_positions(model, PROMPTS[:1], 18) for _ in range(2))
    assert (
        captured_calls and compute_mean_distance(sample_positions(model, PROMPTS[:1], 18), inference_mode_clips) < 1e-4
    )


def test_cached_text_features_match_uncached_generation():
    model = load_reference_model(DHVAE)
    request = ([*PROMPTS[:2], PROMPTS[0]], [18, 20, 18], [0, 1, 2])
    expected = model.generate_features(*request)
    for _ in range(2):
        torch.testing.assert_close(model.regenerate_features(*request), expected, atol=1e-3, rtol=0)


def test_short_generation_skips_graph_capture(enable_graph_capture, monkeypatch):
    monkeypatch.setattr("dhvae.pipeline.GENERATION_BATCH_SIZE", 1)
    captured_calls = enable_graph_capture("cpu")
    copy_model(DHVAE, "cpu", "float32").generate(PROMPTS[:2], seconds=0.5, steps=2)
    copy_model(InterAct, "cpu", "float32").generate_features(
        "text", [GenerationCase(BOX, 15, PROMPTS[2])], [0], steps=3
    )
    assert not captured_calls


def test_no_shape_is_captured_twice(enable_graph_capture):
    captured_calls = enable_graph_capture("cpu")
    double_values = cuda_graphs.GraphedFunction(lambda values: 2 * values)
    for element_count in [*range(1, 100)] * 4:
        assert double_values(torch.ones(element_count)).sum() == 2 * element_count
    assert len(captured_calls) == cuda_graphs._MAX_GRAPHS


def test_interact_float16_matches_float32_within_1_cm():
    request = PROMPTS[2:], 30
    actual = sample_positions(copy_model(InterAct, "cpu", "float16"), *request)
    assert compute_mean_distance(actual, sample_positions(load_reference_model(InterAct), *request)) < 0.01


@pytest.mark.skipif(torch.backends.quantized.engine not in ("x86", "fbgemm"), reason="needs FBGEMM")
@pytest.mark.parametrize("model_class", [DHVAE, InterCMDM])
def test_packed_weights_match_float32_within_1_cm(monkeypatch, model_class):
    monkeypatch.setattr(half_weights, "_MIN_PACKED_WEIGHT_COUNT", 1)
    float32_model, packed_model = (copy_model(model_class, "cpu", precision) for precision in ("float32", "auto"))
    # Starters are stored in float16, so the weights are perturbed to make packing round them.
    for float32_parameter, packed_parameter in zip(
        float32_model.model.parameters(), packed_model.model.parameters(), strict=True
    ):
        packed_parameter.copy_(float32_parameter.mul_(1 + 2**-11))
    assert (
        0
        < compute_mean_distance(
            sample_positions(packed_model, PROMPTS[:2], 60), sample_positions(float32_model, PROMPTS[:2], 60)
        )
        < 0.01
    )
    assert packed_model.model.state_dict().keys() == float32_model.model.state_dict().keys()

"""The egocentric denoiser and the linear VAE: invariants that hold for any weights, and training."""

from dataclasses import replace
from itertools import islice

import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from hhi_core import InputError
from hhi_core.features import CanonicalTransform, get_joint_positions, interhuman
from hhi_core.motion import FOOT_JOINTS, concatenate_motions
from hhi_core.runtime import cuda_graphs
from hhi_core.settings import apply_overrides
from intercmdm import InterCMDM
from intercmdm.config import MODES, DenoiserConfig
from intercmdm.egocentric import EgocentricCodec, encode_ages
from intercmdm.egocentric_batches import blend_from_history
from intercmdm.foot_locking import lock_feet
from intercmdm.model import Model
from intercmdm.presets import PRESETS
from intercmdm.rollout import Rollout
from intercmdm.train import train

TINY_CONFIG = apply_overrides(
    PRESETS["bundled"],
    [
        *("vae.latent=48", "text.familiar_similarity=none", "data.latent_views=2", "sampling.guidance=1.5"),
        *("denoiser.width=16", "denoiser.layers=2", "denoiser.feedforward=16", "denoiser.window=9"),
        *("denoiser.attention_width=8", "denoiser.condition_width=8", "sampling.steps=2", "rollout.stream_steps=2"),
        *("vae_loop.steps=1", "vae_loop.batch_size=4", "denoiser_loop.steps=4", "denoiser_loop.batch_size=8"),
        *("denoiser_loop.warmup_steps=0", "denoiser_loop.learning_rate=0.05"),
    ],
)


@pytest.fixture(scope="module")
def data_directory(tmp_path_factory, make_pair):
    directory = tmp_path_factory.mktemp("clips")
    for index in range(4):
        motion = make_pair(index, 40 + 5 * index, heading=85 * index, captions=[f"action {index % 2}"])
        motion.save(directory / f"{index}.npz")
    return directory


@pytest.fixture(scope="module")
def model(tmp_path_factory, data_directory):
    run_directory = tmp_path_factory.mktemp("run")
    train(data_directory, run_directory, TINY_CONFIG, report_to="none", sample_every=0)
    return InterCMDM.from_pretrained(run_directory, device="cpu")


@pytest.fixture(scope="module")
def tracks(make_pair):
    return interhuman.motion_to_tracks(make_pair(1, 45, heading=85))[None]


def collect_joints(stream, block_count):
    return concatenate_motions(list(islice(stream, block_count))).joints


@settings(max_examples=10)
@given(heading=st.floats(-3.1, 3.1), x=st.floats(-50, 50), z=st.floats(-50, 50))
def test_block_latents_are_invariant_to_placement_and_decode_to_the_input(model, tracks, heading, x, z):
    codec = EgocentricCodec(model.model)
    transform = CanonicalTransform(torch.tensor([[heading]]), torch.tensor([[[x, 0, z]]]), interhuman.POSITION_CHANNELS)
    outputs = []
    for placed_tracks in (tracks, transform.to_world(tracks)):
        reference = codec.build_reference(placed_tracks[:, :, :12])
        latents = codec.encode_block(placed_tracks[:, :, 12:24], reference)
        outputs.append((latents, reference.context_latents))
        decoded_joints = get_joint_positions(codec.decode_block(latents, reference))
        assert (decoded_joints - get_joint_positions(placed_tracks[:, :, 12:24])).norm(dim=-1).mean() < 0.01
    torch.testing.assert_close(*outputs, atol=0.02, rtol=0)


def test_placement_block_round_trip_preserves_both_poses(model, tracks):
    codec = EgocentricCodec(model.model)
    token = tracks[:, :, :4]
    history = codec.decode_placement(codec.encode_placement(token), token[:, :1])
    assert (get_joint_positions(history[:, :, -4:]) - get_joint_positions(token)).norm(dim=-1).mean() < 0.01


def test_age_codes_are_distinct_until_the_window_ends():
    ages = torch.tensor([-1, 0, 1, 2, 0, 1, 2, 3, 3, 1000])
    is_switch = torch.tensor([0, 0, 0, 0, 1, 1, 1, 1, 0, 0], dtype=torch.bool)
    codes = encode_ages(ages, is_switch, DenoiserConfig(window=9))
    assert len(codes[:8].unique(dim=0)) == 8 and not codes[7:].any()


def test_blended_block_joins_history_to_reference_without_moving_planted_feet(tracks):
    static_block = tracks[:, :, :1].repeat(1, 1, 12, 1)
    history = static_block.clone()
    get_joint_positions(history)[..., 0] += 0.1
    joints = get_joint_positions(blend_from_history(history, static_block, static_block))
    torch.testing.assert_close(joints[..., FOOT_JOINTS, :], get_joint_positions(history)[..., FOOT_JOINTS, :])
    torch.testing.assert_close(joints[:, :, 0, 0], get_joint_positions(history)[:, :, 0, 0], atol=0.003, rtol=0)
    torch.testing.assert_close(joints[:, :, -1, 0], get_joint_positions(static_block)[:, :, 0, 0])


@pytest.mark.parametrize(
    ("displacement", "height", "expected_travel"), [(0.005, 0, 0), (0.01, 0, 0.02), (0.05, 0, 0.6), (0.005, 0.3, 0.06)]
)
def test_foot_locking_holds_only_slow_grounded_feet_within_the_offset_limit(displacement, height, expected_travel):
    features = torch.zeros(1, 2, 13, interhuman.FEATURE_DIM)
    joints = get_joint_positions(features)
    joints[..., 0] = displacement * torch.arange(13)[:, None]
    joints[..., 1] = height
    _, offsets = lock_feet(features[:, :, 1:7], joints[:, :, 0], None)
    last_joints = get_joint_positions(lock_feet(features[:, :, 7:], joints[:, :, 6], offsets)[0])[:, :, -1]
    np.testing.assert_allclose(last_joints[..., FOOT_JOINTS, 0], expected_travel, atol=1e-6)
    assert torch.equal(last_joints[:, :, 0], joints[:, :, -1, 0])


@pytest.mark.parametrize(
    ("mode", "person_index", "affects_partner"),
    [("independent", 0, False), ("leader-follower", 1, False), ("leader-follower", 0, True), ("reactive", 1, True)],
)
def test_mode_determines_whether_noise_affects_partner(model, monkeypatch, mode, person_index, affects_partner):
    baseline_joints = collect_joints(model.stream("action 0", mode=mode), 3)
    sample_noise = Rollout._sample_noise
    signs = (1 - 2 * torch.eye(2)[person_index])[:, None, None]
    monkeypatch.setattr(Rollout, "_sample_noise", lambda *arguments: sample_noise(*arguments) * signs)
    perturbed_joints = collect_joints(model.stream("action 0", mode=mode), 3)
    assert np.array_equal(perturbed_joints[1 - person_index], baseline_joints[1 - person_index]) != affects_partner
    assert not np.array_equal(perturbed_joints[person_index], baseline_joints[person_index])


def test_stream_with_prompt_change_matches_chained_prompts(model):
    stream = model.stream("action 0", seed=3)
    blocks = list(islice(stream, 2))
    stream.prompt = "action 1"
    pelvis = concatenate_motions([*blocks, *islice(stream, 2)]).joints[:, :, 0, ::2]
    chained_pelvis = model.rollout(["action 0", "action 1"], seconds=0.8, seed=3).joints[:, :, 0, ::2]
    np.testing.assert_allclose(pelvis, chained_pelvis, atol=1e-4)
    assert np.abs(pelvis - model.generate("action 0", seconds=1.6, seed=3).joints[:, :, 0, ::2]).max() > 1e-3


def test_reactions_follow_the_world_frame_of_the_input(model, make_pair):
    pair = make_pair(frame_count=30, captions=["action 0"])
    offset = np.float32([40, 0, -25])
    moved_pair = replace(pair, joints=pair.joints + offset)
    for generate in (lambda clip: model.react(clip.select(0)), lambda clip: model.react(clip, seconds=1)):
        np.testing.assert_allclose(
            generate(moved_pair).joints[:, :, 0], generate(pair).joints[:, :, 0] + offset, atol=2e-3
        )


def test_cuda_graph_padding_does_not_change_output(model, monkeypatch):
    def generate_clips():
        prompts = ["action 0", "action 1", "one person waves while the other sits"]
        return [model.generate_features(prompts, [15, 30, 20], [0, 1, 2], mode) for mode in MODES]

    expected = generate_clips()
    monkeypatch.setattr(cuda_graphs, "_DEVICE_TYPE", "cpu")
    monkeypatch.setattr(cuda_graphs, "_MAX_GRAPHS", 0)
    torch.testing.assert_close(generate_clips(), expected, atol=1e-3, rtol=0)


def test_generated_history_needs_a_trained_denoiser_and_changes_the_loss(model, data_directory, tmp_path):
    def train_denoiser(name, start, fraction):
        config = apply_overrides(TINY_CONFIG, [f"data.generated_history={fraction}", "denoiser_loop.steps=1"])
        losses = train(data_directory, tmp_path / name, config, stage="denoiser", start=start, report_to="none")
        return losses["denoiser"]["train/loss"]

    assert train_denoiser("real", model.model, 0) != pytest.approx(train_denoiser("generated", model.model, 1))
    vae_only_model = Model(replace(model.model.description, examples=()), with_denoiser=False)
    with pytest.raises(InputError, match="generated_history needs a trained denoiser"):
        train_denoiser("untrained", vae_only_model, 1)


@pytest.mark.parametrize(
    ("override", "expected_message"),
    [
        ("vae.kind=convolutional", "vae.kind=linear"),
        ("denoiser.block=1", "block of at least 2"),
        ("denoiser.attention_width=6", "attention_width=6"),
        ("data.generated_history=2", "from 0 to 1"),
    ],
)
def test_invalid_settings_are_rejected(override, expected_message):
    with pytest.raises(InputError, match=expected_message):
        apply_overrides(TINY_CONFIG, [override])

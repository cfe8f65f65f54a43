"""The closed-form codec, the foot planting layer and the `bundled` preset."""

import numpy as np
import pytest
import torch

from dhvae import DHVAE
from dhvae.foot_planting import FootPlanting
from dhvae.presets import PRESETS
from dhvae.train import train
from dhvae.transform_coding import SeparableCodec
from hhi_core import InputError, metrics
from hhi_core.motion import JOINT_INDEX
from hhi_core.nn import fit_principal_components
from hhi_core.settings import apply_overrides


@pytest.mark.parametrize("seed", range(3))
def test_principal_components_match_singular_value_decomposition(seed):
    generator = torch.Generator().manual_seed(seed)
    samples = torch.randn(50, 6, generator=generator) @ torch.randn(6, 6, generator=generator) + 3
    mean, components, stds = fit_principal_components(samples, 4)
    _, singular_values, right_vectors = np.linalg.svd(samples.numpy() - samples.numpy().mean(0))
    np.testing.assert_allclose(mean, samples.numpy().mean(0), atol=1e-5)
    np.testing.assert_allclose(stds, singular_values[:4] / 50**0.5, rtol=1e-4)
    np.testing.assert_allclose(np.abs(components.numpy() @ right_vectors[:4].T), np.eye(4), atol=1e-3)


@pytest.mark.parametrize("seed", range(3))
def test_separable_codec_is_lossless_on_unseen_signals_of_low_rank(seed):
    generator = torch.Generator().manual_seed(seed)
    temporal_patterns = torch.randn(20, 3, generator=generator)
    temporal_patterns -= temporal_patterns.mean(0)
    signals = temporal_patterns @ torch.randn(40, 3, 2, generator=generator) @ torch.randn(2, 9, generator=generator)
    codec = SeparableCodec(frame_count=20, channel_count=9, component_count=4, code_size=6)
    codec.fit(signals[:30])
    torch.testing.assert_close(codec.decode(codec.encode(signals[30:])), signals[30:], atol=1e-3, rtol=0)


def test_foot_planting_removes_stance_jitter_and_keeps_the_swing():
    torch.manual_seed(0)
    joints = torch.zeros(60, 22, 3)
    joints[..., 0] = (0.06 * (torch.arange(60) - 25)).clamp(0, 0.6)[:, None]
    noisy_joints = joints + 0.001 * torch.randn(60, 22, 3)
    planted_joints = FootPlanting()(noisy_joints).detach()
    toe_index = JOINT_INDEX["left_foot"]
    stance_steps = [x[:20, toe_index, ::2].diff(dim=0).norm(dim=-1).mean() for x in (noisy_joints, planted_joints)]
    assert stance_steps[1] < 0.1 * stance_steps[0]
    assert (planted_joints - joints).abs().max() < 0.01
    assert torch.equal(planted_joints[:, JOINT_INDEX["head"]], noisy_joints[:, JOINT_INDEX["head"]])


def test_bundled_preset_reconstructs_after_one_step_and_generates(clip_directory, make_pair, tmp_path):
    loop_settings = [
        f"{loop}_loop.{setting}" for loop in ("vae", "denoiser") for setting in ("steps=1", "batch_size=2")
    ]
    config = apply_overrides(PRESETS["bundled"], [*loop_settings, "denoiser.width=16", "data.latent_views=1"])
    train(clip_directory, tmp_path, config, device="cpu", sample_every=0, report_to="none")
    model = DHVAE.from_pretrained(tmp_path)
    motion = make_pair(heading=70)
    assert metrics.mpjpe(model.reconstruct(motion), motion) < 0.03
    assert model.generate("sway to the left 2", seconds=2).joints.shape == (2, 60, 52, 3)


@pytest.mark.parametrize(
    ("setting", "expected_message"),
    [("vae.fixed_frames=none", "transform_coding needs"), ("vae.tokens=20", r"at most 8 \* fixed_frames")],
)
def test_transform_coding_rejects_incompatible_settings(setting, expected_message):
    with pytest.raises(InputError, match=expected_message):
        apply_overrides(PRESETS["bundled"], [setting])

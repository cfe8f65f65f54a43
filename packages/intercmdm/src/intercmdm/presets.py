"""Named configurations: the release's model, the paper's model and the bundled starter."""

from dataclasses import replace
from typing import Literal

from hhi_core.augmentation import AugmentationConfig
from hhi_core.learning import SENTENCE_ENCODER
from hhi_core.training import SMALL_DATA_NORMALIZATION, SMALL_MODEL_LOOP
from intercmdm.config import (
    Config,
    DataConfig,
    DenoiserConfig,
    LossConfig,
    RolloutConfig,
    SamplingConfig,
    TextConfig,
    VaeConfig,
)

Preset = Literal["starter", "bundled", "paper", "release"]

_RELEASE_CONFIG = Config()

PRESETS: dict[Preset, Config] = {
    "starter": Config(
        vae=VaeConfig(width=128, latent=32, depth=1, log_variance_offset=-6.0),
        text=TextConfig(SENTENCE_ENCODER, "sentence", 384, familiar_similarity=0.5),
        denoiser=DenoiserConfig(
            width=128,
            layers=4,
            feedforward=320,
            window=18,
            attention="causal",
            prediction="sample",
            carry=True,
            latent_spread=3.0,
        ),
        sampling=SamplingConfig("autoregressive", steps=10, guidance=1.2, temperature=1.3, opening_temperature=0.5),
        rollout=RolloutConfig(context=6, reach=0.5, stream_steps=10),
        data=DataConfig(
            AugmentationConfig(random_window=True, trim=0.06, resize=0.04),
            balance=True,
            splice=True,
            vae_frames=36,
            latent_views=256,
            second_swap=0.1,
            caption_noise=0.6,
            mask_mix=(0.6, 0.2, 0.1, 0.1),
            lags=(3, 9),
            teacher_forcing=True,
        ),
        normalization=SMALL_DATA_NORMALIZATION,
        loss=LossConfig("l1", kl=0.02, joint=4.0, pose=8.0, step=12.0, foot_step=10.0, latent_noise=0.15),
        vae_loop=replace(SMALL_MODEL_LOOP, batch_size=32),
        denoiser_loop=replace(SMALL_MODEL_LOOP, batch_size=24),
    ),
    "bundled": Config(
        vae=VaeConfig(latent=72, log_variance_offset=-14.0, kind="linear"),
        text=TextConfig(SENTENCE_ENCODER, "clauses", 768, familiar_similarity=0.5),
        denoiser=DenoiserConfig(
            width=224,
            layers=4,
            heads=2,
            feedforward=768,
            window=33,
            streams="shared",
            attention="causal",
            prediction="sample",
            carry=True,
            latent_spread=2.0,
            egocentric=True,
            attention_width=64,
            condition_width=64,
        ),
        sampling=SamplingConfig("autoregressive", steps=3, guidance=1.0, temperature=0.5, opening_temperature=0.1),
        rollout=RolloutConfig(context=3, stream_steps=3, lock_feet=True),
        data=DataConfig(
            AugmentationConfig(random_window=True, trim=0.1),
            balance=True,
            splice=True,
            splice_shares=(0.55, 0.27),
            vae_frames=12,
            latent_views=64,
            caption_dropout=0.06,
            caption_noise=0.2,
            mask_mix=(0.72, 0.2, 0.04, 0.04),
            past_drift=0.13,
            teacher_forcing=True,
        ),
        normalization=SMALL_DATA_NORMALIZATION,
        loss=LossConfig("l1", kl=0.0, joint=40.0, step=120.0, foot_step=100.0, decoder_only=True),
        vae_loop=replace(
            SMALL_MODEL_LOOP, batch_size=32, steps=100, optimizer="adam", learning_rate=1e-4, weight_decay=0
        ),
        denoiser_loop=replace(SMALL_MODEL_LOOP, batch_size=256),
    ),
    "paper": replace(
        _RELEASE_CONFIG,
        vae_loop=replace(_RELEASE_CONFIG.vae_loop, epochs=50),
        denoiser_loop=replace(_RELEASE_CONFIG.denoiser_loop, learning_rate=1e-4),
    ),
    "release": _RELEASE_CONFIG,
}

"""Named configurations: the paper's model, the two released models, a small one and the bundled checkpoint's."""

from dataclasses import replace
from typing import Literal

from dhvae.config import Config, DataConfig, DenoiserConfig, LossConfig, TextConfig, VaeConfig
from hhi_core.augmentation import AugmentationConfig
from hhi_core.learning import SENTENCE_ENCODER
from hhi_core.training import SMALL_DATA_NORMALIZATION, SMALL_MODEL_LOOP

Preset = Literal["starter", "bundled", "paper", "release", "release-cat"]

PRESETS: dict[Preset, Config] = {
    "starter": Config(
        vae=VaeConfig(
            width=112,
            feedforward=256,
            dropout=0.0,
            encoder_layers=1,
            decoder_layers=2,
            co_blocks=1,
            position_std=1.0,
            zero_init=True,
            log_variance_offset=-4.5,
            frames_per_token=8,
            fixed_frames=80,
        ),
        text=TextConfig(SENTENCE_ENCODER, "sentence", 384, layers=0, familiar_similarity=0.5),
        denoiser=DenoiserConfig(
            blocks=5,
            feedforward=256,
            condition_width=96,
            skips=True,
            zero_init=True,
            segment_encoding=True,
            token_scales=None,
            prediction="sample",
            guidance=1.5,
        ),
        data=DataConfig(
            AugmentationConfig(random_window=True, trim=0.06, resize=0.04),
            balance=True,
            second_swap=False,
            latent_views=64,
            caption_noise=0.6,
        ),
        normalization=SMALL_DATA_NORMALIZATION,
        loss=LossConfig(joint=2.0, kl=3e-3, triplet=1e-3, pose=8.0, step=10.0, foot_step=8.0),
        vae_loop=SMALL_MODEL_LOOP,
        denoiser_loop=replace(SMALL_MODEL_LOOP, batch_size=128),
    ),
    "bundled": Config(
        vae=VaeConfig(
            width=64,
            feedforward=128,
            dropout=0.0,
            encoder_layers=1,
            decoder_layers=2,
            co_blocks=1,
            tokens=6,
            position_std=1.0,
            zero_init=True,
            log_variance_offset=-6.0,
            frames_per_token=4,
            fixed_frames=96,
            transform_coding=True,
        ),
        text=TextConfig(SENTENCE_ENCODER, "clauses", 768, layers=0, familiar_similarity=0.5),
        denoiser=DenoiserConfig(
            blocks=4,
            feedforward=512,
            condition_width=96,
            zero_init=True,
            token_scales=(0.8, 0.8, 0.8),
            prediction="sample",
            guidance=1.0,
            sampling_steps=10,
            width=192,
            penalty="distance",
        ),
        data=DataConfig(
            AugmentationConfig(random_window=True),
            balance=True,
            second_swap=False,
            caption_noise=0.3,
        ),
        normalization=SMALL_DATA_NORMALIZATION,
        loss=LossConfig(joint=2.0, kl=1e-3, triplet=0.0, pose=8.0, step=20.0, foot_step=100.0, latent_noise=0.2),
        vae_loop=replace(SMALL_MODEL_LOOP, batch_size=16, steps=300),
        denoiser_loop=replace(SMALL_MODEL_LOOP, batch_size=256, steps=500, learning_rate=4e-3),
    ),
    "paper": Config(
        vae=VaeConfig(interaction_head="mlp"),
        denoiser=DenoiserConfig(blocks=13, skips=True, zero_init=True, segment_encoding=True, token_scales=None),
    ),
    "release": Config(),
    "release-cat": Config(vae=VaeConfig(decoder="cat", decoder_layers=7)),
}

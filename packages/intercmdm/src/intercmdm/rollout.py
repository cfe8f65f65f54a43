"""Sliding-window generation of unlimited length, which underlies clips, prompt sequences, reactions and streams.

Denoised latents remain in the window as context, and a full window slides. If the pair has drifted from its origin,
the context frames are re-encoded about a new origin, and their reconstruction error is faded out of the next frames.
"""

from collections.abc import Iterator, Sequence

import torch
from jaxtyping import Float, Int
from torch import Tensor

from hhi_core.features import CanonicalTransform, Features, Layout
from hhi_core.runtime import make_generator
from intercmdm.codec import LatentCodec, LatentTokens
from intercmdm.config import FRAMES_PER_TOKEN, SamplingConfig
from intercmdm.masks import MaskSpec
from intercmdm.recentering import (
    canonical_to_world,
    compute_drift,
    compute_min_joint_height,
    offset_heights,
    recenter_features,
    select_floor_height,
    select_per_person,
)
from intercmdm.sampler import Condition, Sampler

_FADE_FRAMES = 24
"""The number of frames over which the reconstruction error is faded out after recentring."""


class Rollout:
    """The state of a batch of pairs generated in lockstep. A block's noise depends only on the seed and its index."""

    def __init__(
        self,
        codec: LatentCodec,
        sampler: Sampler,
        layout: Layout,
        sampling: SamplingConfig,
        seeds: Sequence[int],
        *,
        lengths: Int[Tensor, " batch"] | None = None,
    ) -> None:
        """Start one empty rollout per entry of `seeds`. `lengths` gives the token count of each finite clip."""
        self._codec = codec
        self._sampler = sampler
        self._layout = layout
        self._sampling = sampling
        self._config = codec.model.config
        self._seeds = seeds
        self._lengths = lengths

        def make_zeros(*shape: int) -> Tensor:
            return torch.zeros(len(seeds), 2, *shape, device=codec.device)

        self._latents = make_zeros(0, self._config.vae.latent)
        self._window_start = 0
        self._context_features = make_zeros(0, layout.feature_dim)
        self._decoder_state = make_zeros(codec.model.vae.decoder.state_size)
        self._transform = CanonicalTransform(make_zeros(), make_zeros(3), layout.position_channels)
        self._is_independent = False
        self._reconstruction_error = make_zeros(layout.feature_dim)
        self._frames_since_recentering = make_zeros()
        self._actor_features: Features | None = None
        self.floor_height: Float[Tensor, "batch 1"] | None = make_zeros()[:, :1] if layout.rest_joints is None else None
        """The floor height in metres. For a layout without joint positions, it is measured from the first frames."""

    def _resolve_floor_height(self, world_features: Features) -> Float[Tensor, "batch 1"]:
        """Return the floor height, measuring it from `world_features` if it is not yet set."""
        if self.floor_height is None:
            self.floor_height = compute_min_joint_height(world_features, self._layout).amin(dim=1, keepdim=True)
        return self.floor_height

    def _adapt_floor_height(self, input_features: Features) -> Float[Tensor, "batch 1"]:
        """Set the floor to the lowest joint of `input_features`, unless it stands on the current floor."""
        floor_height = self._resolve_floor_height(input_features)
        self.floor_height = select_floor_height(input_features, floor_height, self._layout)
        return self.floor_height

    def set_prefix(self, prefix: Features) -> None:
        """Continue from `prefix`, the world features of both people. Its last whole blocks become the context."""
        block_size = self._config.denoiser.block
        token_count = min(self._config.rollout.context, prefix.shape[2] // FRAMES_PER_TOKEN // block_size * block_size)
        self._adapt_floor_height(prefix)
        self._context_features = prefix[:, :, -token_count * FRAMES_PER_TOKEN :]
        self._latents = self._latents.new_zeros(len(prefix), 2, token_count, self._config.vae.latent)
        self.slide_window(force_recenter=True)

    def set_actor(self, actor: Float[Tensor, "batch 1 frames features"]) -> None:
        """Fix the first person to the world features `actor`, whose length must be a whole number of blocks."""
        self._actor_features = actor
        transform = recenter_features(actor, self._adapt_floor_height(actor), self._layout).transform
        self._transform = CanonicalTransform(
            transform.heading.repeat(1, 2), transform.origins.repeat(1, 2, 1), transform.position_channels
        )

    def slide_window(self, *, force_recenter: bool = False, fade_error: bool = True) -> None:
        """Drop all tokens but the context, and recentre the people whose drift exceeds `rollout.reach`.

        `force_recenter` recentres everyone. `fade_error` fades the reconstruction error out of the next frames.
        """
        context_latents = self._latents[:, :, -self._config.rollout.context :]
        self._window_start += self._latents.shape[2] - context_latents.shape[2]
        self._latents = context_latents
        floor_height = self._resolve_floor_height(self._context_features)
        recentered_context = recenter_features(
            self._context_features, floor_height, self._layout, per_person=self._is_independent
        )
        old_transform = self._transform
        drift = compute_drift(old_transform, recentered_context.transform)
        recenter_mask = (drift > self._config.rollout.reach) | force_recenter
        recenter_mask = recenter_mask if self._is_independent else recenter_mask.any(dim=1, keepdim=True).expand(-1, 2)
        if not recenter_mask.any():
            return
        latents = self._codec.encode(recentered_context.features)
        reconstruction, decoder_state = self._codec.decode(latents)
        residual = recentered_context.features - reconstruction
        reconstruction_error = offset_heights(residual, recentered_context.heights, self._layout)[:, :, -1] * fade_error
        self._latents = select_per_person(recenter_mask, latents, context_latents)
        self._decoder_state = select_per_person(recenter_mask, decoder_state, self._decoder_state)
        self._reconstruction_error = select_per_person(recenter_mask, reconstruction_error, self._reconstruction_error)
        self._frames_since_recentering = self._frames_since_recentering * ~recenter_mask
        heading = select_per_person(recenter_mask, recentered_context.transform.heading, old_transform.heading)
        origins = select_per_person(recenter_mask, recentered_context.transform.origins, old_transform.origins)
        self._transform = CanonicalTransform(heading, origins, old_transform.position_channels)

    def _sample_noise(self, start_token: int, token_count: int) -> LatentTokens:
        block_size = self._config.denoiser.block
        block_shape = (2, block_size, self._config.vae.latent)
        block_indices = range(start_token // block_size, (start_token + token_count) // block_size)
        clip_noises = [
            torch.cat(
                [torch.randn(block_shape, generator=make_generator(seed, index)) for index in block_indices], dim=1
            )
            for seed in self._seeds
        ]
        temperatures = torch.where(
            start_token + torch.arange(token_count) < block_size,
            self._sampling.opening_temperature,
            self._sampling.temperature,
        )
        return (torch.stack(clip_noises) * temperatures[:, None]).to(self._codec.device)

    def _get_actor_features(self, start_token: int, stop_token: int) -> Features:
        """Return the actor's world features from `start_token` to `stop_token`, relative to the window."""
        assert self._actor_features is not None
        start_frame = (self._window_start + start_token) * FRAMES_PER_TOKEN
        stop_frame = (self._window_start + stop_token) * FRAMES_PER_TOKEN
        return self._actor_features[:, :, start_frame:stop_frame]

    def _decode_new_tokens(self, latents: LatentTokens) -> Features:
        """Store `latents`, the denoised prefix of the window, and return the world features of its new tokens."""
        previous_token_count = self._latents.shape[2]
        self._latents = latents
        features, self._decoder_state = self._codec.decode(latents[:, :, previous_token_count:], self._decoder_state)
        frame_offsets = torch.arange(1, features.shape[2] + 1, device=features.device)
        elapsed_frames = self._frames_since_recentering[..., None] + frame_offsets
        self._frames_since_recentering = elapsed_frames[..., -1]
        fade_weight = (1 - elapsed_frames / _FADE_FRAMES).clamp(min=0)[..., None]
        # The smoothstep 3w² - 2w³ has zero slope at both ends of the fade.
        correction = self._reconstruction_error[:, :, None] * fade_weight**2 * (3 - 2 * fade_weight)
        world_features = canonical_to_world(features + correction, self._transform, self._layout)
        if self._actor_features is not None:
            world_features[:, :1] = self._get_actor_features(previous_token_count, latents.shape[2])
        self._resolve_floor_height(world_features)
        context_frame_count = self._config.rollout.context * FRAMES_PER_TOKEN
        self._context_features = torch.cat([self._context_features, world_features], dim=2)[:, :, -context_frame_count:]
        return world_features

    def iter_features(self, condition: Condition, mask: MaskSpec, token_count: int | None = None) -> Iterator[Features]:
        """Yield world features for `token_count` tokens, rounded up to whole blocks, one window at a time.

        If `token_count` is None, yield one block at a time indefinitely. After any item, the caller may discard the
        iterator and create another, which continues from the same state.
        """
        window_size = self._config.denoiser.window
        block_size = self._config.denoiser.block
        end_token = None
        if token_count is not None:
            padding_count = -token_count % block_size
            end_token = self._window_start + self._latents.shape[2] + token_count + padding_count
        is_leaving_independent_mode = self._is_independent and mask.mode != "independent"
        self._is_independent = mask.mode == "independent"
        if is_leaving_independent_mode and self._latents.shape[2]:
            self.slide_window(force_recenter=True)
        while end_token is None or self._window_start + self._latents.shape[2] < end_token:
            if self._latents.shape[2] == window_size:
                self.slide_window(force_recenter=self._actor_features is not None)
            clean_token_count = self._latents.shape[2]
            window_length = window_size if end_token is None else min(window_size, end_token - self._window_start)
            noise = self._sample_noise(self._window_start + clean_token_count, window_length - clean_token_count)
            latents = torch.cat([self._latents, noise], dim=2)
            has_actor = self._actor_features is not None
            if has_actor:
                actor_features = self._get_actor_features(0, window_length)
                floor_height = self._resolve_floor_height(actor_features)
                recentered_actor = recenter_features(actor_features, floor_height, self._layout)
                latents[:, :1] = self._codec.encode(recentered_actor.features)
            lengths = (
                torch.full((len(latents),), window_length)
                if self._lengths is None
                else self._lengths - self._window_start
            )
            lengths = lengths.clamp(min=1).to(latents.device)
            for finished_token_count in self._sampler.denoise(
                latents, clean_token_count, lengths, condition, mask, self._sampling, is_first_person_fixed=has_actor
            ):
                if end_token is None or finished_token_count == window_length:
                    yield self._decode_new_tokens(latents[:, :, :finished_token_count])

"""Batch builders of the two training stages. The posteriors and text features of stage 2 are computed once."""

import math
from dataclasses import dataclass
from functools import partial

import torch
import torch.nn.functional as F
from jaxtyping import Float, Int
from torch import Tensor

from hhi_core.datasets import (
    ITERATION_BATCH_SIZE,
    AugmentedClips,
    ClipTensorDataset,
    get_flip_flags,
)
from hhi_core.learning import CaptionCache, TextEncoder
from hhi_core.nn import Posterior, make_length_mask
from hhi_core.runtime import sample_training_noise
from hhi_core.terminal import make_progress_bars
from hhi_core.training import Batch
from intercmdm.config import FRAMES_PER_TOKEN, MODES, Config
from intercmdm.denoiser import Denoiser, Latents
from intercmdm.masks import MaskSpec
from intercmdm.model import Model
from intercmdm.recentering import recenter_features
from intercmdm.release_data import (
    WINDOW_STRIDE,
    ClipWindows,
    count_sequence_windows,
    sample_interx_crops,
    uses_interx_crops,
    uses_release_windows,
)
from intercmdm.splicing import Splicer

_INTERX_CROP_COUNT = 8
_CROP_SPACING = 60
"""The number of excess frames per additional crop, for each mirrored and swapped view of a long clip."""
_MAX_CACHED_VIEWS = 65_536
_MAX_PAST_NOISE = 0.3
"""In teacher forcing, the maximum standard deviation of the noise on the context blocks."""
_CLEAN_ACTOR_PROBABILITY = 0.5
"""In teacher forcing, the probability that the actor of a reactive mask has no noise."""

ClipIndices = Int[Tensor, " batch"]


@dataclass(frozen=True)
class TrainingSequences(AugmentedClips):
    """Augmented clips, with the position of the denoiser's window in each."""

    dropped_token_counts: Int[Tensor, " batch"]
    """The number of leading tokens before the window, which simulates a stream whose window has slid."""
    first_target_indices: Int[Tensor, " batch"]
    """The index in the window of the first token that contributes to the loss. Earlier tokens are only context."""


def _get_max_frames(config: Config) -> int:
    return min(config.denoiser.window * FRAMES_PER_TOKEN, 299)


class SequenceSampler:
    """A callable that samples clips, or spliced sequences, that fill the denoiser's window."""

    def __init__(self, dataset: ClipTensorDataset, config: Config) -> None:
        self.dataset = dataset
        self.config = config
        self._splicer = Splicer(dataset, config.data.augmentation) if config.data.splice else None

    def __call__(
        self, clip_indices: ClipIndices, generator: torch.Generator, flip_flags: Tensor | None = None
    ) -> TrainingSequences:
        """Return a sequence for each of `clip_indices`. `flip_flags` mirrors and swaps unspliced clips."""
        window_size = self.config.denoiser.window
        block_size = self.config.denoiser.block
        context_length = self.config.rollout.context
        if self._splicer is None:
            if uses_interx_crops(self.dataset, self.config):
                clips = sample_interx_crops(self.dataset, clip_indices, self.config, generator)
            else:
                frame_count = _get_max_frames(self.config)
                clips = self.dataset.augment_clips(
                    clip_indices,
                    generator,
                    self.config.data.augmentation,
                    max_frames=frame_count,
                    flip_flags=flip_flags,
                )
            return TrainingSequences(
                **vars(clips), dropped_token_counts=0 * clip_indices, first_target_indices=0 * clip_indices
            )
        type_draws, slide_draws, switch_draws = torch.rand(3, len(clip_indices), generator=generator)
        type_fractions = self.config.data.splice_shares
        is_opening = type_draws < type_fractions[0]
        is_switching = type_draws > 1 - type_fractions[1]
        frame_count = (window_size + block_size) * FRAMES_PER_TOKEN
        dropped_token_counts = block_size * (~is_opening & (slide_draws < 0.5))
        switch_token_indices = block_size * (switch_draws * (window_size // block_size)).long() * is_switching
        switch_frames = torch.where(is_switching, (dropped_token_counts + switch_token_indices) * FRAMES_PER_TOKEN, -1)
        tracks, is_mirrored = self._splicer.sample_sequences(
            clip_indices, frame_count + 1, is_opening, switch_frames, generator
        )
        features = self.dataset.layout.tracks_to_features(tracks)
        lengths = torch.full_like(clip_indices, frame_count)
        # Only the first window of a rollout has no context, so only opening sequences have a loss from token 0.
        first_target_indices = switch_token_indices.clamp(min=context_length) * ~is_opening
        return TrainingSequences(
            features, lengths.to(tracks.device), is_mirrored, dropped_token_counts, first_target_indices
        )


class VaeBatchBuilder:
    """A callable that builds the input of `VaeObjective`: single-person windows of canonicalised clips."""

    def __init__(self, dataset: ClipTensorDataset, model: Model, config: Config) -> None:
        self.normalizer = model.normalizer
        self.layout = model.layout
        self.config = config
        if uses_release_windows(config):
            windows = ClipWindows(dataset, config.data.vae_frames, should_mirror=config.data.augmentation.mirror)
            self.window_counts = windows.window_counts
            """The number of windows of each clip, for each person."""
            self._sample_windows = windows.sample_windows
        else:
            self.window_counts = count_sequence_windows(dataset, config.data.vae_frames)
            self._sample_windows = partial(self._sample_augmented_windows, SequenceSampler(dataset, config))

    def _sample_augmented_windows(
        self, sample_sequences: SequenceSampler, clip_indices: ClipIndices, generator: torch.Generator
    ) -> tuple[Float[Tensor, "batch frames features"], Int[Tensor, " batch"]]:
        frame_count = self.config.data.vae_frames
        device = self.normalizer.std.device
        # Splicing costs about as much as a training step, so each sequence is reused for several windows.
        reuse_count = 4 if self.config.data.splice else 1
        sequences = sample_sequences(clip_indices[: -(-len(clip_indices) // reuse_count)], generator)
        sequence_indices = torch.arange(len(clip_indices), device=device)[:, None] // reuse_count
        lengths = sequences.lengths[sequence_indices]
        start_draws, person_draws = torch.rand(2, len(clip_indices), 1, generator=generator).to(device)
        window_counts = (lengths - frame_count).clamp(min=0) // WINDOW_STRIDE + 1
        start_frames = (start_draws * window_counts).long() * WINDOW_STRIDE
        frame_indices = (start_frames + torch.arange(frame_count, device=device)).minimum(lengths - 1)
        windows = sequences.features[sequence_indices, (2 * person_draws).long(), frame_indices]
        return windows, lengths[:, 0].clamp(max=frame_count)

    def __call__(self, clip_indices: ClipIndices, generator: torch.Generator) -> Batch:
        """Return a normalised window of each of `clip_indices`, with posterior noise and a latent perturbation."""
        windows, lengths = self._sample_windows(clip_indices, generator)
        if self.config.denoiser.egocentric:
            # Only the partner's token is encoded in another person's frame, so one window in four stays as it is.
            is_recentered = torch.arange(len(windows), device=windows.device) % 4 > 0
            own_frame_windows = recenter_features(windows[:, None], windows.new_zeros(1, 1), self.layout).features
            windows = torch.where(is_recentered[:, None, None], own_frame_windows[:, 0], windows)
        token_count = self.config.data.vae_frames // FRAMES_PER_TOKEN
        noise, token_noise, block_noise = sample_training_noise(
            (3, len(clip_indices), token_count, self.config.vae.latent), generator, windows.device
        )
        return {
            "windows": self.normalizer(windows),
            "lengths": lengths,
            "noise": noise,
            "latent_perturbation": block_noise[:, torch.arange(token_count) // self.config.denoiser.block]
            + 0.5 * token_noise,
        }


def _count_views(dataset: ClipTensorDataset, config: Config) -> Int[Tensor, " clips"]:
    """Return the number of views to encode for each clip of `dataset`: more if it has several crops."""
    base_count = min(config.data.latent_views, max(4, _MAX_CACHED_VIEWS // len(dataset)))
    if uses_interx_crops(dataset, config):
        return torch.full_like(dataset.lengths, max(base_count, _INTERX_CROP_COUNT))
    if config.data.splice or not config.data.augmentation.random_window:
        return torch.full_like(dataset.lengths, base_count)
    excess_frames = (dataset.lengths - 1 - _get_max_frames(config)).clamp(min=0)
    crop_counts = 1 + (excess_frames / _CROP_SPACING).ceil().long()
    return (min(base_count, 4) * crop_counts).clamp(min=base_count)


def _encode_windows(
    model: Model, sequences: TrainingSequences, window_size: int
) -> Float[Tensor, "batch 2 tokens 2*latent"]:
    """Return the posterior mean and log-variance of `window_size` tokens of each sequence, zero-padded at the end."""
    moments = torch.cat(model.vae.encoder(model.normalizer(sequences.features)), dim=-1)
    moments = F.pad(moments, (0, 0, 0, window_size))
    window_starts = sequences.dropped_token_counts.tolist()
    return torch.stack(
        [sequence[:, start : start + window_size] for sequence, start in zip(moments, window_starts, strict=True)]
    )


class DenoiserBatchBuilder:
    """A callable that builds the input of `DenoiserObjective` from cached posteriors of augmented sequences."""

    @torch.no_grad()
    def __init__(
        self,
        dataset: ClipTensorDataset,
        model: Model,
        config: Config,
        text_encoder: TextEncoder,
        generator: torch.Generator,
        *,
        show_progress: bool,
    ) -> None:
        assert model.denoiser is not None
        self.config = config
        self.denoiser = model.denoiser
        self.view_counts = _count_views(dataset, config)
        self.view_offsets = self.view_counts.cumsum(0) - self.view_counts
        clip_indices = torch.repeat_interleave(self.view_counts)
        sample_sequences = SequenceSampler(dataset, config)
        window_size = config.denoiser.window
        encoded_batches = []
        index_batches = torch.arange(len(clip_indices)).split(ITERATION_BATCH_SIZE)
        with make_progress_bars(is_enabled=show_progress) as progress_bars:
            for cache_indices in progress_bars.track(index_batches, description="latents"):
                batch_clip_indices = clip_indices[cache_indices]
                flip_flags = get_flip_flags(cache_indices - self.view_offsets[batch_clip_indices])
                sequences = sample_sequences(batch_clip_indices, generator, flip_flags)
                moments = _encode_windows(model, sequences, window_size)
                token_counts = sequences.lengths.cpu() // FRAMES_PER_TOKEN - sequences.dropped_token_counts
                lengths = token_counts.clamp(max=window_size)
                encoded_batches.append((moments.half(), lengths, sequences.first_target_indices, sequences.is_mirrored))
        self.posteriors, self.lengths, self.first_target_indices, self.is_mirrored = map(
            torch.cat, zip(*encoded_batches, strict=True)
        )
        self.caption_cache = CaptionCache(dataset, text_encoder, should_mirror=config.data.augmentation.mirror)

    def fit_latent_normalization(self, denoiser: Denoiser, target_std: float) -> None:
        """Set the latent mean and scale of `denoiser` so that the latents have zero mean and `target_std`.

        All channels share one scale, which preserves their relative variances.
        """
        subsample = slice(None, None, 1 + len(self.lengths) // 4096)
        length_mask = make_length_mask(self.lengths[subsample], self.posteriors.shape[2]).to(self.posteriors.device)
        means = self.posteriors[subsample].transpose(1, 2)[length_mask].flatten(0, 1).float().chunk(2, dim=-1)[0]
        denoiser.latent_mean.copy_(means.mean(dim=0))
        denoiser.latent_scale.copy_(target_std / means.var(dim=0).mean().sqrt())

    def _sample_views(self, clip_indices: ClipIndices, generator: torch.Generator) -> Int[Tensor, " batch"]:
        """Return the cache index of a uniformly sampled view of each of `clip_indices`."""
        # Every count divides this bound, so the remainders are uniform.
        upper_bound = math.lcm(*self.view_counts.unique().tolist())
        random_integers = torch.randint(min(upper_bound, 2**62), (len(clip_indices),), generator=generator)
        return self.view_offsets[clip_indices] + random_integers % self.view_counts[clip_indices]

    def _sample_mask(self, generator: torch.Generator) -> MaskSpec:
        data_config = self.config.data
        mode_weights = torch.tensor(data_config.mask_mix, dtype=torch.float64)
        mode = MODES[int(torch.multinomial(mode_weights, 1, generator=generator))]
        min_lag, max_lag = data_config.lags
        lag = int(torch.randint(min_lag, max_lag + 1, (), generator=generator))
        reactor_index = int(torch.randint(0, 2, (), generator=generator))
        return MaskSpec("simultaneous" if self.config.denoiser.streams == "single" else mode, lag, reactor_index)

    def _sample_teacher_forcing_inputs(
        self, times: Float[Tensor, "batch 2 blocks"], noise: Latents, masks: list[MaskSpec], generator: torch.Generator
    ) -> Batch:
        """Return the flow times and the context noise for teacher forcing, sampled with `generator`.

        Both people share each block's time, as in sampling, except that a clean actor has time 1.
        """
        noise_draws, actor_draws = torch.rand(2, len(times), 1, 1, generator=generator)
        actor_mask = torch.stack([mask.get_actor_mask() for mask in masks])
        clean_mask = actor_mask[..., None] & (actor_draws < _CLEAN_ACTOR_PROBABILITY)
        noise_scale = _MAX_PAST_NOISE * noise_draws[..., None] ** 2
        drift = torch.zeros(())
        if max_drift := self.config.data.past_drift:
            drift_fractions = torch.rand(len(noise), 2, 1, 1, generator=generator) ** 2
            drift = max_drift * drift_fractions * torch.randn(len(noise), 2, 1, noise.shape[-1], generator=generator)
        return {
            "times": torch.where(clean_mask, 1.0, times[:, :1] ** 2),
            "past_noise": noise_scale.to(noise) * noise + drift.to(noise),
        }

    def __call__(self, clip_indices: ClipIndices, generator: torch.Generator) -> Batch:
        """Return the scaled latents of a random view of each of `clip_indices`, with text, noise, times and masks."""
        batch_size = len(clip_indices)
        data_config = self.config.data
        config = self.config.denoiser
        device = self.posteriors.device
        cache_indices = self._sample_views(clip_indices, generator)
        lengths = self.lengths[cache_indices]
        first_target_indices = self.first_target_indices[cache_indices]
        block_count = max(2, -(-int(lengths.max()) // config.block))
        token_count = block_count * config.block
        swap_draws, dropout_draws = torch.rand(2, batch_size, generator=generator)
        person_indices = (torch.arange(2) ^ (swap_draws < data_config.second_swap)[:, None]).to(device)
        moments = self.posteriors[cache_indices.to(device)[:, None], person_indices, :token_count]
        posterior = Posterior(*moments.float().chunk(2, dim=-1))
        posterior_noise, noise, past_noise = sample_training_noise((3, *posterior.mean.shape), generator, device)
        text = self.caption_cache.sample_batch(
            clip_indices, self.is_mirrored[cache_indices], generator, noise_scale=data_config.caption_noise
        )
        times = torch.rand(batch_size, 2, block_count, generator=generator)
        # The release samples one mask per step. One per clip gives the same expected gradient with lower variance.
        masks = [self._sample_mask(generator) for _ in range(batch_size)]
        attention_masks = {mask: mask.build_attention_mask(config, token_count) for mask in set(masks)}
        batch = {
            "latents": (posterior.sample(posterior_noise) - self.denoiser.latent_mean) * self.denoiser.latent_scale,
            "lengths": lengths,
            "first_target_indices": first_target_indices,
            "mean_count": (lengths - first_target_indices).float().mean().expand(batch_size),
            "noise": noise,
            "times": times[:, :1, :1].expand_as(times) if config.attention == "bidirectional" else times,
            "text": text.token_embeddings * (dropout_draws >= data_config.caption_dropout).to(device)[:, None, None],
            "pooled_index": text.pooled_index,
            "attention_mask": torch.stack([attention_masks[mask] for mask in masks]),
        }
        return batch | (
            self._sample_teacher_forcing_inputs(times, past_noise, masks, generator)
            if data_config.teacher_forcing
            else {}
        )

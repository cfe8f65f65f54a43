"""Batch builders of the two training stages. Contact labels, posteriors and text features are computed once."""

import json
from pathlib import Path

import torch
from jaxtyping import Bool, Float, Int
from torch import Tensor

from dhvae.config import Config
from dhvae.losses import sample_triplet_shifts
from dhvae.model import Model
from dhvae.sampler import TRAIN_TIMESTEP_COUNT, compute_alphas_cumprod
from hhi_core.datasets import ITERATION_BATCH_SIZE, AugmentedClips, ClipTensorDataset, get_flip_flags
from hhi_core.features import swap_people
from hhi_core.files import replace_atomically
from hhi_core.geometry import has_contact
from hhi_core.learning import CaptionCache, TextEncoder
from hhi_core.nn import Posterior
from hhi_core.runtime import sample_training_noise
from hhi_core.terminal import make_progress_bars
from hhi_core.training import Batch


def _augment_clips(
    dataset: ClipTensorDataset,
    clip_indices: Tensor,
    config: Config,
    generator: torch.Generator,
    flip_flags: Tensor | None = None,
) -> AugmentedClips:
    frame_limits = {"max_frames": config.vae.max_frames, "fixed_frames": config.vae.fixed_frames}
    return dataset.augment_clips(
        clip_indices, generator, config.data.augmentation, **frame_limits, flip_flags=flip_flags
    )


def load_contact_labels(
    dataset: ClipTensorDataset, cache_directory: Path, *, show_progress: bool
) -> Bool[Tensor, " clips"]:
    """Return whether the two bodies touch in each clip. The labels are cached in `cache_directory` for resumed runs."""
    cache_path = cache_directory / f"contacts-{dataset.sha256[:16]}.json"
    if cache_path.is_file():
        return torch.tensor(list(json.loads(cache_path.read_text()).values()))
    with make_progress_bars(is_enabled=show_progress) as progress_bars:
        clip_indices = progress_bars.track(range(len(dataset)), description="contact labels")
        labels_by_name = {
            dataset.names[clip_index]: has_contact(dataset.layout.tracks_to_motion(dataset.get_tracks(clip_index), ()))
            for clip_index in clip_indices
        }
    cache_directory.mkdir(parents=True, exist_ok=True)
    with replace_atomically(cache_path) as temporary_path:
        temporary_path.write_text(json.dumps(labels_by_name, indent=1))
    return torch.tensor(list(labels_by_name.values()))


class VaeBatchBuilder:
    """A callable that builds the input of `VaeObjective`. Without `contact_labels`, it omits the triplet shifts."""

    def __init__(
        self, dataset: ClipTensorDataset, model: Model, config: Config, contact_labels: Bool[Tensor, " clips"] | None
    ) -> None:
        self.dataset = dataset
        self.normalizer = model.normalizer
        self.config = config
        self.contact_labels = contact_labels

    def __call__(self, clip_indices: Int[Tensor, " batch"], generator: torch.Generator) -> Batch:
        """Return augmented, normalised clips for `clip_indices`, with their loss weights and latent noise."""
        clips = _augment_clips(self.dataset, clip_indices, self.config, generator)
        vae_config = self.config.vae
        batch = {
            "clips": self.normalizer(clips.features),
            "lengths": clips.lengths,
            "weights": clips.lengths / clips.lengths.float().mean(),
            "noise": torch.randn(
                len(clip_indices), vae_config.latent_token_count, vae_config.width, generator=generator
            ),
        }
        if max_noise_scale := self.config.loss.latent_noise:
            noise_scales = max_noise_scale * torch.rand(len(clip_indices), 1, 1, generator=generator)
            batch["latent_perturbation"] = noise_scales * torch.randn(batch["noise"].shape, generator=generator)
        if self.contact_labels is not None:
            shifts = sample_triplet_shifts(self.contact_labels[clip_indices], self.config.loss, generator)
            shifts = shifts.to(clips.features.device)
            position_std = self.normalizer.std[self.dataset.layout.position_channels]
            batch["shifts"] = shifts.repeat(1, 1, len(position_std) // 3) / position_std
        return batch


class DenoiserBatchBuilder:
    """A callable that builds the input of `DenoiserObjective` from cached posteriors of augmented clips."""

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
        self.config = config.data
        self.view_count = config.data.latent_views
        posteriors = []
        mirror_flags = []
        index_batches = torch.arange(len(dataset) * self.view_count).split(ITERATION_BATCH_SIZE)
        with make_progress_bars(is_enabled=show_progress) as progress_bars:
            for cache_indices in progress_bars.track(index_batches, description="latents"):
                clip_indices = cache_indices // self.view_count
                view_indices = cache_indices % self.view_count
                clips = _augment_clips(dataset, clip_indices, config, generator, get_flip_flags(view_indices))
                swap_mask = ((view_indices % 8 >= 4) & self.config.second_swap).to(clips.features.device)
                features = torch.where(swap_mask[:, None, None, None], swap_people(clips.features), clips.features)
                posteriors.append(model.vae.encoder(model.normalizer(features), clips.lengths))
                mirror_flags.append(clips.is_mirrored)
        self.posterior = Posterior(*(torch.cat(moments) for moments in zip(*posteriors, strict=True)))
        self.is_mirrored = torch.cat(mirror_flags)
        self.caption_cache = CaptionCache(dataset, text_encoder, should_mirror=self.config.augmentation.mirror)

    def compute_role_stds(self, tokens_per_role: int) -> Float[Tensor, " roles"]:
        """Return the standard deviation of each entry of `tokens_per_role`, over all clips, tokens and channels."""
        mean, log_variance = (moment.unflatten(1, (-1, tokens_per_role)) for moment in self.posterior)
        return (mean.var(dim=(0, 2, 3)) + log_variance.exp().mean(dim=(0, 2, 3))).sqrt()

    def __call__(self, clip_indices: Int[Tensor, " batch"], generator: torch.Generator) -> Batch:
        """Return the latents of a random view of each of `clip_indices`, with a caption, noise and a timestep."""
        batch_size = len(clip_indices)
        device = self.posterior.mean.device
        view_indices = torch.randint(self.view_count, (batch_size,), generator=generator)
        cache_indices = clip_indices * self.view_count + view_indices
        caption_dropout = self.config.caption_dropout
        caption_noise = self.config.caption_noise
        text = self.caption_cache.sample_batch(
            clip_indices, self.is_mirrored[cache_indices], generator, dropout=caption_dropout, noise_scale=caption_noise
        )
        posterior_noise, noise = sample_training_noise(
            (2, batch_size, *self.posterior.mean.shape[1:]), generator, device
        )
        timesteps = torch.randint(TRAIN_TIMESTEP_COUNT, (batch_size,), generator=generator)
        posterior = Posterior(*(moment[cache_indices.to(device)] for moment in self.posterior))
        return {
            "latents": posterior.sample(posterior_noise),
            "noise": noise,
            "steps": timesteps,
            "alpha_cumprod": compute_alphas_cumprod()[timesteps],
            "text": text.token_embeddings,
            "pooled_index": text.pooled_index,
        }

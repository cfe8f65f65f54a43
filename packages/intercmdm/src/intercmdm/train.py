"""The two training tasks. `train(data, output, config)` runs them."""

from collections.abc import Iterable
from dataclasses import asdict, replace

import torch
from jaxtyping import Float, Int
from torch import Tensor

from hhi_core.checkpoints import get_stored_epoch_size
from hhi_core.evaluation import build_validation_scoring
from hhi_core.features import interx
from hhi_core.learning import TextEncoder
from hhi_core.runtime import make_generator
from hhi_core.settings import require
from hhi_core.training import ClipSampler, TrainingTask, TwoStageRun, read_run_record
from intercmdm.batches import DenoiserBatchBuilder, VaeBatchBuilder
from intercmdm.config import FRAMES_PER_TOKEN, Config
from intercmdm.egocentric_batches import EgocentricBatchBuilder
from intercmdm.linear_vae import LinearDecoder, LinearEncoder, fit_projections
from intercmdm.losses import DenoiserObjective, EgocentricObjective, VaeObjective
from intercmdm.model import Model
from intercmdm.pipeline import InterCMDM
from intercmdm.release_data import count_sequence_windows, uses_interx_crops

_MAX_PCA_WINDOW_COUNT = 16_384
_DRAWS_PER_CLIP = 100
"""The mean number of draws from which a clip's sampling probability is estimated."""


class TrainingRun(TwoStageRun[Config, Model]):
    """An InterCMDM training run: the VAE stage, then the denoiser stage."""

    MODEL = Model
    PIPELINE = InterCMDM
    BUILD_SCORING = staticmethod(build_validation_scoring)

    def iter_frames(self, generator: torch.Generator) -> Iterable[Float[Tensor, "frames channels"]]:
        """Return batches of training frames, from which the normalisation statistics are computed."""
        if uses_interx_crops(self.datasets[0], self.config):
            # The release computes the statistics over every frame of the training split.
            return (
                interx.add_velocity(self.datasets[0].get_tracks(index)).flatten(0, 1)
                for index in range(len(self.datasets[0]))
            )
        max_frames = self.config.denoiser.window * FRAMES_PER_TOKEN
        return self.datasets[0].iter_training_frames(generator, self.config.data.augmentation, max_frames=max_frames)

    def build_vae_task(self, model: Model) -> TrainingTask:
        """Return the task that trains the VAE of `model` on single-person windows."""
        config = self.config
        data_config = self.config.data
        batch_builders = [VaeBatchBuilder(dataset, model, config) for dataset in self.datasets]
        run_identity = {
            "vae": asdict(config.vae),
            "loss": asdict(config.loss),
            "data": {
                name: asdict(data_config)[name]
                for name in ("augmentation", "balance", "splice", "splice_shares", "favourites", "vae_frames")
            },
            "denoiser": {"window": config.denoiser.window, "block": config.denoiser.block},
        }
        if config.vae.kind == "linear" and self.initial_model is None:
            self._fit_linear_vae(model, batch_builders[0])
        model.vae.encoder.requires_grad_(not config.loss.decoder_only)
        objective = VaeObjective(model.vae, model.normalizer, model.layout, config.loss)
        window_counts = batch_builders[0].window_counts

        def sample_by_window_count(batch_size: int, generator: torch.Generator) -> Tensor:
            return torch.multinomial(window_counts.float(), batch_size, replacement=True, generator=generator)

        epoch_size = self._get_vae_epoch_size(window_counts)
        # As in the release, windows are sampled uniformly.
        sample_clips = self._add_oversampling(self.sample_clips if data_config.balance else sample_by_window_count)
        task = self.build_task(
            "vae", model, objective, batch_builders, run_identity | {"epoch_size": epoch_size}, sample_clips
        )
        return replace(task, epoch_size=epoch_size)

    def _fit_linear_vae(self, model: Model, build_batch: VaeBatchBuilder) -> None:
        """Initialise the linear VAE of `model` with the principal components of windows from `build_batch`."""
        generator = make_generator(self.trainer.seed, "components")
        clip_indices = self.sample_clips(min(_MAX_PCA_WINDOW_COUNT, 16 * len(self.datasets[0])), generator)
        windows = torch.cat([build_batch(indices, generator)["windows"] for indices in clip_indices.split(128)])
        encoder, decoder = model.vae.encoder, model.vae.decoder
        assert isinstance(encoder, LinearEncoder) and isinstance(decoder, LinearDecoder)
        fit_projections(encoder, decoder, windows, model.normalizer, model.layout)

    def _get_vae_epoch_size(self, window_counts: Int[Tensor, " clips"]) -> int:
        """Return the samples per epoch, which cover each window of both people once. A resumed run keeps its value.

        A different value would change the step count, and so retrain a finished VAE on which a denoiser depends.
        """
        data_config = self.config.data
        draws_per_window = 2 * (1 + data_config.augmentation.mirror)
        record = read_run_record(self.directory / "vae")
        if record is None:
            return draws_per_window * int(window_counts.sum())
        sequence_window_count = int(count_sequence_windows(self.datasets[0], data_config.vae_frames).sum())
        return get_stored_epoch_size(record, draws_per_window * sequence_window_count)

    def build_denoiser_task(self, model: Model, text: TextEncoder, *, is_untrained: bool) -> TrainingTask:
        """Return the task that trains the denoiser of `model`. If `is_untrained`, first fit the latent statistics."""
        config = self.config
        generator = make_generator(self.trainer.seed, "latents")
        show_progress = self.trainer.progress
        sample_clips = self._add_oversampling(self.sample_clips)
        assert model.denoiser is not None
        if config.denoiser.egocentric:
            require(
                not (is_untrained and config.data.generated_history),
                "data.generated_history needs a trained denoiser; add --checkpoint, or set it to 0",
            )
            clip_count = len(self.datasets[0])
            clip_weights = sample_clips(_DRAWS_PER_CLIP * clip_count, generator).bincount(minlength=clip_count).float()
            batch_builders = [
                EgocentricBatchBuilder(
                    dataset,
                    model,
                    config,
                    text,
                    generator,
                    clip_weights if index == 0 else torch.ones(len(dataset)),
                    should_fit_statistics=is_untrained and index == 0,
                    show_progress=show_progress,
                )
                for index, dataset in enumerate(self.datasets)
            ]
            objective = EgocentricObjective(model, config.block_loss)
        else:
            batch_builders = [
                DenoiserBatchBuilder(dataset, model, config, text, generator, show_progress=show_progress)
                for dataset in self.datasets
            ]
            if is_untrained and config.denoiser.latent_spread is not None:
                batch_builders[0].fit_latent_normalization(model.denoiser, config.denoiser.latent_spread)
            objective = DenoiserObjective(model.denoiser)
        run_identity = {"text": asdict(config.text), "denoiser": asdict(config.denoiser), "data": asdict(config.data)}
        run_identity |= {"block_loss": asdict(config.block_loss)} if config.denoiser.egocentric else {}
        return self.build_task("denoiser", model, objective, batch_builders, run_identity, sample_clips)

    def _add_oversampling(self, sample_clips: ClipSampler) -> ClipSampler:
        """Wrap `sample_clips` so that the groups in `data.favourites` replace a share of the sampled clips."""
        groups = self.datasets[0].groups
        group_names = [*filter(None, self.config.data.favourites.split("+"))]
        share = self.config.data.favourite_share
        require(
            set(group_names) <= set(groups) and (len(group_names) < 8 or share is not None),
            f"data.favourites={self.config.data.favourites!r} must name subdirectories of the training data, "
            "and at most 7 unless data.favourite_share is set",
        )
        group_weights = [torch.tensor([group == name for group in groups], dtype=torch.float32) for name in group_names]
        favourite_weights = sum((weights / weights.sum() for weights in group_weights), torch.zeros(len(groups)))

        def oversample_clips(batch_size: int, generator: torch.Generator) -> Tensor:
            clip_indices = sample_clips(batch_size, generator)
            if share is not None and group_names:
                favourite_indices = torch.multinomial(favourite_weights, batch_size, True, generator=generator)
                return torch.where(torch.rand(batch_size, generator=generator) < share, favourite_indices, clip_indices)
            for offset, weights in enumerate(group_weights):
                clip_indices[offset::8] = torch.multinomial(weights, batch_size, replacement=True, generator=generator)[
                    offset::8
                ]
            return clip_indices

        return oversample_clips


train = TrainingRun.train

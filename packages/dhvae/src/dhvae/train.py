"""The two training tasks. `train(data, output, config)` runs them."""

from collections.abc import Iterable
from dataclasses import asdict

import torch
from jaxtyping import Float
from torch import Tensor

from dhvae.batches import DenoiserBatchBuilder, VaeBatchBuilder, load_contact_labels
from dhvae.config import Config
from dhvae.losses import DenoiserObjective, VaeObjective
from dhvae.model import Model
from dhvae.pipeline import DHVAE
from hhi_core.evaluation import build_validation_scoring
from hhi_core.learning import TextEncoder
from hhi_core.runtime import make_generator
from hhi_core.training import TrainingTask, TwoStageRun

_MAX_CODEC_CLIP_COUNT = 1500


class TrainingRun(TwoStageRun[Config, Model]):
    """A DHVAE training run: the VAE stage, then the denoiser stage."""

    MODEL = Model
    PIPELINE = DHVAE
    BUILD_SCORING = staticmethod(build_validation_scoring)

    def iter_frames(self, generator: torch.Generator) -> Iterable[Float[Tensor, "frames channels"]]:
        """Return batches of frames augmented with `generator`, from which the normalisation statistics are computed."""
        vae_config = self.config.vae
        augmentation = self.config.data.augmentation
        return self.datasets[0].iter_training_frames(
            generator, augmentation, max_frames=vae_config.max_frames, fixed_frames=vae_config.fixed_frames
        )

    def build_vae_task(self, model: Model) -> TrainingTask:
        """Return the task that trains the VAE of `model`, computing contact labels if the triplet loss is enabled."""
        config = self.config
        cache_directory = self.directory / "vae"
        show_progress = self.trainer.progress
        objective = VaeObjective(model.vae, model.normalizer, model.layout, config.loss)
        with self.trainer.accelerator.main_process_first():
            contact_labels = [
                load_contact_labels(dataset, cache_directory, show_progress=show_progress)
                if objective.uses_triplets
                else None
                for dataset in self.datasets
            ]
        batch_builders = [
            VaeBatchBuilder(dataset, model, config, labels)
            for dataset, labels in zip(self.datasets, contact_labels, strict=True)
        ]
        if config.vae.transform_coding and self.initial_model is None:
            generator = make_generator(self.trainer.seed, "codec")
            clip_indices = self.sample_clips(min(_MAX_CODEC_CLIP_COUNT, 8 * len(self.datasets[0])), generator)
            model.vae.fit_codec(batch_builders[0](clip_indices, generator)["clips"], model.normalizer)
        data_settings = {"augmentation": asdict(config.data.augmentation), "balance": config.data.balance}
        run_identity = {"vae": asdict(config.vae), "loss": asdict(config.loss), "data": data_settings}
        return self.build_task("vae", model, objective, batch_builders, run_identity)

    def build_denoiser_task(self, model: Model, text: TextEncoder, *, is_untrained: bool) -> TrainingTask:
        """Return the task that trains the denoiser of `model`. If `is_untrained`, initialise its token scales first."""
        config = self.config
        generator = make_generator(self.trainer.seed, "latents")
        show_progress = self.trainer.progress
        batch_builders = [
            DenoiserBatchBuilder(dataset, model, config, text, generator, show_progress=show_progress)
            for dataset in self.datasets
        ]
        assert model.denoiser is not None
        if is_untrained:
            vae_config = config.vae
            configured_scales = config.denoiser.token_scales
            # The configured scales are per role, and a flat VAE has no roles.
            role_scales = (
                torch.tensor(configured_scales if vae_config.roles else [1.0] * 3)
                if configured_scales
                else 1 / batch_builders[0].compute_role_stds(vae_config.tokens)
            )
            model.denoiser.token_scales[:, 0] = role_scales.repeat_interleave(vae_config.tokens)[
                : vae_config.latent_token_count
            ]
        run_identity = {"text": asdict(config.text), "denoiser": asdict(config.denoiser), "data": asdict(config.data)}
        return self.build_task("denoiser", model, DenoiserObjective(model.denoiser), batch_builders, run_identity)


train = TrainingRun.train

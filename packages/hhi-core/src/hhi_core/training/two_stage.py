"""Two-stage training of a `LatentModel`: the VAE, then the denoiser on its frozen latents.

The output directory is a checkpoint, and holds each stage's state and TensorBoard logs in `vae/` and `denoiser/`.
"""

import warnings
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable, Mapping, Sequence
from copy import deepcopy
from dataclasses import asdict, dataclass, replace
from pathlib import Path
from typing import Any, ClassVar, Literal, cast

import torch
from jaxtyping import Float, Int
from torch import Tensor, nn

from hhi_core.checkpoints.checkpoint import WEIGHTS_FILE, TrainingData, compute_fingerprint, load_weights
from hhi_core.checkpoints.licences import NO_LICENCE
from hhi_core.checkpoints.torch_import import read_normalizer_statistics
from hhi_core.datasets import Dataset, open_dataset
from hhi_core.datasets.tensor_dataset import ClipTensorDataset
from hhi_core.errors import InputError
from hhi_core.features import layout_named
from hhi_core.files import PathLike
from hhi_core.learning.model import CheckpointMetadata, LatentModel, load_text_encoder
from hhi_core.learning.prompt_index import collect_examples
from hhi_core.learning.text import TextEncoder
from hhi_core.motion import Motion
from hhi_core.runtime.seeds import make_generator
from hhi_core.settings import require
from hhi_core.training.config import (
    DEFAULT_TRACKERS,
    ScoringConfig,
    Stage,
    TwoStageConfig,
    adapt_config_to_dataset,
)
from hhi_core.training.monitor import ModelHooks
from hhi_core.training.run_directory import STATE_FILE, check_run_directory, read_run_record
from hhi_core.training.samples import generate_samples, reconstruct_samples
from hhi_core.training.scoring import ValidationScoring
from hhi_core.training.splits import (
    INITIAL_CHECKPOINT_LABEL,
    BatchBuilder,
    ClipSampler,
    build_training_task,
    describe_training_data,
    load_training_datasets,
)
from hhi_core.training.trainer import Trainer, TrainingTask

_STAGES = "vae", "denoiser"


def _check_stage_can_start(directory: Path, stage: Stage, model_class: type[LatentModel]) -> None:
    """Raise `InputError` if `stage` cannot start in `directory`, or would overwrite a trained denoiser."""
    started_stages = check_run_directory(directory, _STAGES)
    if stage != "denoiser" and started_stages == {"denoiser"}:
        raise InputError(f"{directory} holds a denoiser for another VAE; train into a new directory")
    if stage == "denoiser" and started_stages == {"vae"} and not (directory / WEIGHTS_FILE).is_file():
        raise InputError(f"the VAE in {directory} has not been saved yet; finish --stage vae first")
    # A stage's result is replaced only if the user deleted its whole subdirectory and then requested that stage.
    is_denoiser_restart = stage == "denoiser" and "denoiser" not in started_stages
    lacks_denoiser_state = (directory / WEIGHTS_FILE).is_file() and not (directory / "denoiser" / STATE_FILE).is_file()
    if lacks_denoiser_state and not is_denoiser_restart and model_class.load(directory).denoiser is not None:
        raise InputError(
            f"{directory} holds a trained model but no {STATE_FILE} of its denoiser; train into a new directory"
        )


def _read_start_fingerprint(directory: Path, stages: Sequence[str]) -> str | None:
    """Return the fingerprint of the model from which the first started one of `stages` began, if there was one."""
    records = filter(None, (read_run_record(directory / stage) for stage in stages))
    return next(records, {}).get("start")


def _copy_vae_weights(model: LatentModel, source_model: LatentModel) -> None:
    load_weights(model.vae, source_model.vae.state_dict(), INITIAL_CHECKPOINT_LABEL)
    model.normalizer.load_state_dict(source_model.normalizer.state_dict())


def _open_compatible_dataset[C: TwoStageConfig](
    data_path: PathLike, config: C, vae_source: LatentModel | None, *, body_path: PathLike | None, check_anatomy: bool
) -> tuple[Dataset, C]:
    """Return the dataset and `config` adapted to it. Raise `InputError` if the model needs another feature layout."""
    if vae_source is not None:
        layout = vae_source.layout
    else:
        layout = layout_named("interx") if config.vae.layout == "interx" else None
    dataset = open_dataset(data_path, body_path=body_path, layout=layout, check_anatomy=check_anatomy)
    config = adapt_config_to_dataset(config, Path(data_path))
    expected_layout = (vae_source.config if vae_source else config).vae.layout
    if dataset.layout.name != expected_layout:
        raise InputError(
            f"{data_path} is {dataset.kind}, but the model takes {expected_layout} features; train a new model"
        )
    return dataset, config


@dataclass
class TwoStageRun[C: TwoStageConfig, M: LatentModel](ABC):
    """The base class of two-stage training. A subclass sets `MODEL` and builds the task of each stage."""

    MODEL: ClassVar[type[LatentModel]]
    PIPELINE: ClassVar[type[Any] | None] = None
    """The model's `LatentPipeline`, with `generate_features` and `reconstruct_features`. Samples and scores need it."""
    BUILD_SCORING: ClassVar[Callable[..., ValidationScoring] | None] = None
    """`hhi_core.evaluation.build_validation_scoring`, which this subpackage cannot import."""

    trainer: Trainer
    config: C
    datasets: list[ClipTensorDataset]
    """The training split, then the validation split if there is one."""
    directory: Path
    initial_model: M | None
    training_data: TrainingData
    text_encoder: TextEncoder | None = None
    scoring: ValidationScoring | None = None
    """The scoring of the second stage, which receives a pipeline."""

    @abstractmethod
    def iter_frames(self, generator: torch.Generator) -> Iterable[Float[Tensor, "frames channels"]]:
        """Yield batches of training frames for the normalization statistics, sampled with `generator`."""

    @abstractmethod
    def build_vae_task(self, model: M) -> TrainingTask:
        """Return the task of the first stage, whose objective must have a `vae` submodule."""

    @abstractmethod
    def build_denoiser_task(self, model: M, text: TextEncoder, *, is_untrained: bool) -> TrainingTask:
        """Return the task of the second stage, whose objective must have a `denoiser` submodule.

        `is_untrained` is true unless the denoiser's weights come from the initial model.
        """

    def sample_clips(self, batch_size: int, generator: torch.Generator) -> Int[Tensor, " batch"]:
        """Sample `batch_size` clip indices from the training split."""
        return self.datasets[0].sample_batch(batch_size, generator, balance_groups=self.config.data.balance)

    def build_task(
        self,
        name: Literal["vae", "denoiser"],
        model: M,
        objective: nn.Module,
        batch_builders: Iterable[BatchBuilder],
        identity: Mapping[str, object],
        sample_clips: ClipSampler | None = None,
    ) -> TrainingTask:
        """Return the task of the stage `name`, given one of `batch_builders` for each of `datasets`."""

        def copy_model(ema_model: nn.Module) -> M:
            snapshot = deepcopy(model)
            snapshot.get_submodule(name).load_state_dict(ema_model.get_submodule(name).state_dict())
            return snapshot

        def export_checkpoint(ema_model: nn.Module) -> None:
            # Once the second stage has begun, the checkpoint also holds a denoiser, which a VAE export would drop.
            if name == "denoiser" or not (self.directory / "denoiser").exists():
                copy_model(ema_model).save(self.directory)

        source_identity: dict[str, object] = {"start": self._identify_initial_model(name)}
        source_identity |= {"vae_weights": compute_fingerprint(model.vae)} if name == "denoiser" else {}
        source_identity |= {"normalization": asdict(self.config.normalization)} if name == "vae" else {}
        task = build_training_task(
            name,
            objective,
            list(zip(self.datasets, batch_builders, strict=True)),
            export=export_checkpoint,
            loop=self.config.vae_loop if name == "vae" else self.config.denoiser_loop,
            sample_clips=sample_clips or self.sample_clips,
            should_mirror=self.config.data.augmentation.mirror,
            identity={**identity, **source_identity},
        )
        return replace(task, hooks=self._build_hooks(name, copy_model))

    def _identify_initial_model(self, stage: str) -> str | None:
        """Return the initial model's fingerprint. The starter changes between releases, so a run keeps its record."""
        if self.initial_model is None:
            return None
        is_starter = self.initial_model.checkpoint_name == "starter"
        stored_fingerprint = _read_start_fingerprint(self.directory, [stage]) if is_starter else None
        return stored_fingerprint or compute_fingerprint(self.initial_model)

    @classmethod
    def load_initial_model(cls, checkpoint: str, output: Path | None) -> LatentModel:
        """Load `checkpoint` to fine-tune it in `output`.

        A run that began from an earlier release's starter continues from its own checkpoint, which has its sizes.
        """
        model = cls.MODEL.load(checkpoint)
        if checkpoint != "starter" or output is None or not (output / WEIGHTS_FILE).is_file():
            return model
        if _read_start_fingerprint(output, _STAGES) in (None, compute_fingerprint(model)):
            return model
        run_model = cls.MODEL.load(output)
        run_model.checkpoint_name = model.checkpoint_name
        if run_model.denoiser is None:
            warnings.warn(
                f"{output} began from an earlier starter, so its denoiser will be trained from scratch; "
                "to fine-tune the current starter's, train into a new directory",
                stacklevel=2,
            )
        return run_model

    def _build_hooks(self, stage: str, copy_model: Callable[[nn.Module], M]) -> ModelHooks[M] | None:
        if (pipeline_class := self.PIPELINE) is None:
            return None

        def build_pipeline(model: M) -> Any:
            return pipeline_class(model, device=self.trainer.device, text_encoder=self.text_encoder)

        def sample(model: M) -> list[Motion]:
            sample_dataset = reconstruct_samples if stage == "vae" else generate_samples
            return sample_dataset(build_pipeline(model), self.datasets[-1])

        scoring = self.scoring.map_model(build_pipeline) if self.scoring and stage == "denoiser" else None
        return ModelHooks(copy_model, lambda model, directory: model.save(directory), sample, scoring)

    def _build_model(self, metadata: CheckpointMetadata, *, with_denoiser: bool) -> M:
        with self.trainer.seed_rng("weights", with_denoiser):
            # A ClassVar cannot be annotated with the type parameter.
            model = cast("M", self.MODEL(metadata, with_denoiser=with_denoiser))
        if model.rest_joints is not None:
            model.rest_joints.copy_(torch.tensor(self.datasets[0].layout.rest_joints))
        model.text_encoder_directory = self.initial_model.text_encoder_directory if self.initial_model else None
        return model.to(self.trainer.device).eval()

    def _initialize_normalizer(self, model: LatentModel) -> None:
        config = self.config.normalization
        if config.mean_file is None or config.std_file is None:
            frame_features = self.iter_frames(make_generator(self.trainer.seed, "statistics"))
            model.normalizer.fit(frame_features, model.layout.channel_groups, std_floor=config.std_floor)
        else:
            statistics = read_normalizer_statistics(config.mean_file, config.std_file, model.layout.feature_dim)
            model.load_state_dict(statistics, strict=False)

    def _train_vae(self) -> tuple[M, dict[str, float]]:
        model = self._build_model(CheckpointMetadata(self.config.model, self.training_data), with_denoiser=False)
        if self.initial_model is None:
            self._initialize_normalizer(model)
        else:
            _copy_vae_weights(model, self.initial_model)
        return model, self.trainer.fit(self.build_vae_task(model), self.config.vae_loop, self.directory / "vae")

    def _train_denoiser(self, vae_source: LatentModel, text_encoder: TextEncoder) -> dict[str, float]:
        self.config = replace(self.config, vae=vae_source.config.vae)
        examples = collect_examples(
            self.datasets[0], vae_source.layout.max_frames + 1, should_split_clauses=text_encoder.kind == "clauses"
        )
        model = self._build_model(
            CheckpointMetadata(self.config.model, self.training_data, examples), with_denoiser=True
        )
        _copy_vae_weights(model, vae_source)
        model.example_features.copy_(text_encoder.embed_texts([example.caption for example in examples]).half())
        initial_denoiser = self.initial_model and self.initial_model.denoiser
        if initial_denoiser and model.denoiser is not None:
            load_weights(model.denoiser, initial_denoiser.state_dict(), INITIAL_CHECKPOINT_LABEL)
        task = self.build_denoiser_task(model, text_encoder, is_untrained=not initial_denoiser)
        return self.trainer.fit(task, self.config.denoiser_loop, self.directory / "denoiser")

    def _train_stages(self, stage: Stage, vae_source: LatentModel | None) -> dict[str, dict[str, float]]:
        """Train the stages that `stage` selects, and return their last losses in the main process."""
        losses_by_stage = {}
        if stage != "denoiser":
            vae_source, losses_by_stage["vae"] = self._train_vae()
        if self.text_encoder is not None and vae_source is not None:
            losses_by_stage["denoiser"] = self._train_denoiser(vae_source, self.text_encoder)
        return losses_by_stage if self.trainer.is_main else {}

    @classmethod
    def _load_vae_source(cls, directory: Path, stage: Stage, initial_model: M | None) -> LatentModel | None:
        """Return the model that supplies the VAE's weights, or None if the VAE is trained from scratch."""
        if stage != "denoiser":
            return initial_model
        if (directory / "vae").is_dir():
            return cls.MODEL.load(directory)
        if initial_model is None:
            raise InputError(
                f"the denoiser needs a trained VAE and {directory} has none; add --checkpoint, or train both"
            )
        return initial_model

    @classmethod
    def train(
        cls,
        data: PathLike,
        output: PathLike,
        config: C,
        *,
        stage: Stage = "both",
        start: M | None = None,
        body: PathLike | None = None,
        name: str | None = None,
        licence: str = NO_LICENCE,
        seed: int = 0,
        device: str | None = None,
        progress: bool = False,
        report_to: str | Sequence[str] = DEFAULT_TRACKERS,
        sample_every: int | None = None,
        scoring: ScoringConfig | None = None,
    ) -> dict[str, dict[str, float]]:
        """Train on `data` (InterHuman, Inter-X or a directory of clips), or resume the run in `output`.

        Return each stage's last loss terms in the main process, and an empty dict in the others.
        `start` is a model to fine-tune. With `stage="denoiser"` it supplies the VAE, unless `output` has one.
        `body` is the SMPL-X model file, for Inter-X. `name` and `licence` describe the data in the checkpoint.
        `report_to` and `sample_every` are those of `Trainer`. With `scoring`, the denoiser stage scores the validation
        split and keeps the best checkpoint in `output/best`.
        """
        directory = Path(output)
        require(
            scoring is None or stage != "vae",
            "--score-every scores generated motion, which needs a denoiser; omit it, or omit --stage vae",
        )
        trainer = Trainer(device, seed=seed, progress=progress, report_to=report_to, sample_every=sample_every)
        with trainer.lock_directory(directory, _STAGES):
            _check_stage_can_start(directory, stage, cls.MODEL)
            vae_source = cls._load_vae_source(directory, stage, start)
            dataset, config = _open_compatible_dataset(
                data, config, vae_source, body_path=body, check_anatomy=not trainer.is_resuming
            )
            # The second stage's prerequisites are checked now, so that they cannot fail after hours of VAE training.
            text_encoder = None
            if stage != "vae":
                trainer.get_micro_batch_size(config.denoiser_loop)
                encoder_directory = start.text_encoder_directory if start else None
                text_encoder = load_text_encoder(config.text, encoder_directory, trainer.device)
            datasets = load_training_datasets(dataset, trainer)
            training_data = describe_training_data(
                data,
                directory,
                name,
                licence,
                datasets[0].sha256,
                datasets[0].digests,
                pretraining_data=vae_source.description.training_data if vae_source else None,
                secondary_data=start.description.training_data if start else None,
            )
            run = cls(trainer, config, datasets, directory, start, training_data, text_encoder)
            if scoring is not None:
                if cls.BUILD_SCORING is None or cls.PIPELINE is None:
                    raise InputError(f"{cls.__name__} cannot be scored; set its PIPELINE and BUILD_SCORING")
                run.scoring = cls.BUILD_SCORING(scoring, dataset, training_data, body=body, device=trainer.device)
            return run._train_stages(stage, vae_source)

"""The flags and control flow of the training commands. Importing this module loads no numerical library."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

import tyro

from hhi_core.checkpoints.licences import NO_LICENCE
from hhi_core.errors import InputError
from hhi_core.settings import apply_overrides, flags_to_assignments, require
from hhi_core.terminal import (
    BodyFileFlag,
    DeviceFlag,
    OptionalOutputFlag,
    SettingsFlag,
    print_settings,
    print_training_summary,
)
from hhi_core.training.config import (
    DEFAULT_TRACKERS,
    ScoreMetric,
    ScoringConfig,
    Stage,
    TrackerName,
    TwoStageConfig,
    adapt_config_to_dataset,
    parse_tracker_names,
)

if TYPE_CHECKING:
    from hhi_core.training.two_stage import TwoStageRun

type TrainFunction = Callable[..., dict[str, dict[str, float]]]
"""Takes `(data, output, config, *, body, licence, seed, device, progress, report_to)`, and for a model also
`sample_every` and `scoring`. Returns the losses of each stage."""
ReportToFlag = Annotated[
    tuple[TrackerName, ...],
    tyro.conf.arg(metavar="TRACKER ...", help="Where to log: any of tensorboard, wandb and mlflow, or none."),
]


@dataclass(frozen=True)
class RunOptions:
    """The data, output directory and settings of the run."""

    data: Path | None = None
    """The dataset. A subclass redeclares this field to say which kinds it reads."""
    output: OptionalOutputFlag = None
    """The directory for the checkpoint, the logs and the training state."""
    steps: int | None = None
    """The number of optimizer updates."""
    settings: SettingsFlag = ()
    """Change any setting that --show lists."""
    show: bool = False
    """Print every setting, and exit."""
    body: BodyFileFlag = None
    licence: str = NO_LICENCE
    """The data's licence, recorded in the checkpoint."""
    seed: int = 0
    """The same seed gives the same run."""
    device: DeviceFlag = None
    report_to: ReportToFlag = DEFAULT_TRACKERS

    def _list_loop_overrides(self, loop_name: str) -> list[str]:
        return flags_to_assignments(loop_name, steps=self.steps)

    def _build_monitoring_options(self) -> dict[str, object]:
        return {"report_to": parse_tracker_names(self.report_to)}

    def run_training(
        self, config: object, train_function: TrainFunction, as_json: bool, loop_names: Sequence[str] = ("loop",)
    ) -> None:
        """Apply the flags to `config`, then print it for --show, or call `train_function` and print the losses.

        `loop_names` are the fields of `config` that hold a `LoopConfig`.
        """
        loop_overrides = [override for name in loop_names for override in self._list_loop_overrides(name)]
        config = apply_overrides(config, [*loop_overrides, *self.settings])
        if self.show:
            return print_settings(config, as_json)
        if self.data is None or self.output is None:
            raise InputError("training needs --data DIRECTORY and -o DIRECTORY")
        losses = train_function(
            self.data,
            self.output,
            config,
            body=self.body,
            licence=self.licence,
            seed=self.seed,
            device=self.device,
            progress=True,
            **self._build_monitoring_options(),
        )
        print_training_summary(self.output, losses, as_json)


@dataclass(frozen=True)
class ModelRunOptions(RunOptions):
    """Training and fine-tuning options."""

    checkpoint: str | None = None
    """Fine-tune this model: "starter", a directory or a Hugging Face id. It replaces the preset's model."""
    batch_size: int | None = None
    """Clips in one update, over all processes."""
    sample_every: int | None = None
    """Steps between the sample images in the logs; 0 for none. By default they take about 2% of the training time."""
    score_every: int | None = None
    """Score the validation split at this interval in steps, and keep the best checkpoint in OUTPUT/best."""
    score_metric: ScoreMetric = "fid"
    """The metric that selects the best checkpoint. For top1, top2 and top3 (R-precision), higher is better."""
    evaluator: Path | None = None
    """The evaluator for --score-every: the dataset's official one, or from train-evaluator; by default the bundled."""

    def _build_monitoring_options(self) -> dict[str, object]:
        scoring = None
        if self.score_every is not None:
            scoring = ScoringConfig(self.score_every, self.evaluator, self.score_metric)
        else:
            require(
                self.evaluator is None and self.score_metric == "fid",
                "--evaluator and --score-metric apply to scoring during training; add --score-every STEPS",
            )
        return super()._build_monitoring_options() | {"sample_every": self.sample_every, "scoring": scoring}

    def _list_loop_overrides(self, loop_name: str) -> list[str]:
        return flags_to_assignments(loop_name, steps=self.steps, batch_size=self.batch_size)


@dataclass(frozen=True)
class TwoStageOptions(ModelRunOptions):
    """Options for training the VAE and the denoiser."""

    data: Path | None = None
    """InterHuman, Inter-X, or a directory with NAME.npz, or NAME_a.bvh and NAME_b.bvh, and captions in NAME.txt."""
    steps: int | None = None
    """The number of optimizer updates in each stage."""
    stage: Stage = "both"
    """Train the VAE, the denoiser, or both in sequence."""

    def run_stages(
        self,
        presets: Mapping[Any, TwoStageConfig],
        preset: str | None,
        import_run_class: "Callable[[], type[TwoStageRun]]",
        as_json: bool,
    ) -> None:
        """Train with `preset`, adapted to --checkpoint or --data. `import_run_class` defers the import of torch."""
        initial_model = (
            None if self.checkpoint is None else import_run_class().load_initial_model(self.checkpoint, self.output)
        )
        is_bundled = initial_model is not None and initial_model.config.text.kind == "clauses"
        config = presets[preset or ("bundled" if is_bundled else "starter")]
        if initial_model is not None:
            require(
                preset is not None or initial_model.config.text.encoder == config.text.encoder,
                f"{self.checkpoint} is not a starter; select a training preset, such as --preset release",
            )
            config = config.adapt_to_checkpoint(initial_model.config, with_denoiser=initial_model.denoiser is not None)
        elif self.data is not None:
            # This precedes the --set overrides, which take priority.
            config = adapt_config_to_dataset(config, self.data)

        def train_stages(
            data_path: Path, output_directory: Path, config: TwoStageConfig, **options: Any
        ) -> dict[str, dict[str, float]]:
            return import_run_class().train(
                data_path, output_directory, config, stage=self.stage, start=initial_model, **options
            )

        self.run_training(config, train_stages, as_json, ("vae_loop", "denoiser_loop"))


TrainingFlags = Annotated[TwoStageOptions, tyro.conf.arg(name="")]

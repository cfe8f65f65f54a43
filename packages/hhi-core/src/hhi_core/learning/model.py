"""Base classes of text-to-motion models, including two-stage models with a VAE and a latent denoiser."""

from collections.abc import Collection
from dataclasses import dataclass, replace
from pathlib import Path
from typing import ClassVar, Self

import torch
from jaxtyping import Float
from torch import Tensor, nn

from hhi_core.checkpoints.checkpoint import (
    TrainingData,
    compute_fingerprint,
    get_checkpoint_name,
    load_model,
    write_checkpoint,
)
from hhi_core.checkpoints.release import SOURCE_PLACEHOLDER, Release, format_import
from hhi_core.checkpoints.sharing import Shareable
from hhi_core.devices import resolve_device
from hhi_core.errors import InputError
from hhi_core.features import Layout, layout_named
from hhi_core.features.normalizer import Normalizer
from hhi_core.learning.config import LatentModelConfig, ModelConfig, TextEncoderConfig
from hhi_core.learning.prompt_index import PromptExample
from hhi_core.learning.prompt_matcher import MatcherConfig
from hhi_core.learning.text import TextEncoder
from hhi_core.settings import require


@dataclass(frozen=True)
class CheckpointMetadata[Config]:
    """The content of `config.json`."""

    config: Config
    training_data: TrainingData
    examples: tuple[PromptExample, ...] = ()
    matcher: MatcherConfig | None = None
    """The rules that determine which prompts a starter accepts."""

    def __post_init__(self) -> None:
        for action in self.matcher.actions + self.matcher.clause_actions if self.matcher else ():
            if not action.example_indices or not all(0 <= i < len(self.examples) for i in action.example_indices):
                raise InputError(f"the example_indices of {action.name} do not fit the {len(self.examples)} examples")


class TextModel[C: ModelConfig](Shareable, nn.Module):
    """The metadata and weights that a checkpoint stores. A subclass adds the networks."""

    NAME: ClassVar[str]
    STARTER_DIRECTORY: ClassVar[Path]
    METADATA_TYPE: type[CheckpointMetadata[C]]

    config: C
    example_features: Float[Tensor, "examples text_channels"]

    def __init__(self, description: CheckpointMetadata[C]) -> None:
        super().__init__()
        self.description = description
        self.config = description.config
        example_features = torch.zeros(len(description.examples), self.config.text.example_width)
        self.register_buffer("example_features", example_features)
        self.text_encoder_directory: Path | None = None
        self.checkpoint_name = ""
        """The word "starter", a Hugging Face id, or the `get_checkpoint_name` of a directory."""

    @classmethod
    def get_starter_directory(cls) -> Path:
        """Return the directory of the bundled starter checkpoint."""
        require(hasattr(cls, "STARTER_DIRECTORY"), f"{cls.__name__} has no starter; give a checkpoint")
        return cls.STARTER_DIRECTORY

    @classmethod
    def _build_model_for_tensors(cls, description: CheckpointMetadata[C], tensor_names: Collection[str]) -> Self:
        return cls(description)

    @classmethod
    def load(cls, name: str | Path | None = None) -> Self:
        """Load `name`: a checkpoint directory, a Hugging Face model id, or the starter (None or "starter")."""
        model_source = cls.get_starter_directory() if name is None or name == "starter" else name
        is_starter = model_source is not name
        model, encoder_directory = load_model(
            model_source, cls.NAME, cls.METADATA_TYPE, cls._build_model_for_tensors, is_starter=is_starter
        )
        model.text_encoder_directory = encoder_directory
        directory = Path(model_source).expanduser()
        source_name = get_checkpoint_name(directory) if directory.is_dir() else str(model_source)
        model.checkpoint_name = "starter" if is_starter else source_name
        return model

    @classmethod
    def from_pretrained(cls, checkpoint: str | Path | None = None, *, device: str | torch.device | None = None) -> Self:
        """Load `checkpoint` as `load` does, and move the model to `device`, by default CUDA if it is available."""
        return cls.load(checkpoint).to(resolve_device(device))

    def build_release(self) -> Release:
        """Return the content that `save_pretrained` and `push_to_hub` write."""
        class_name = type(self).__name__
        require(
            hasattr(self, "NAME") and hasattr(self, "METADATA_TYPE"),
            f"{class_name} must define the class attributes NAME and METADATA_TYPE = CheckpointMetadata[YourConfig]",
        )
        summary = "A model that generates 3D motion from text."
        if self.description.matcher is not None:
            summary += " It is a small starter model that accepts a closed set of actions, not a paper's model."
        return Release(
            self.NAME,
            self.description,
            self.state_dict(),
            title=self.NAME,
            summary=summary,
            usage=f"{format_import(type(self))}\n\nmodel = {class_name}.from_pretrained({SOURCE_PLACEHOLDER})",
            sha256=compute_fingerprint(self, self.config),
            text_encoder_setting="config.text.encoder",
            text_encoder_directory=self.text_encoder_directory,
        )

    def save(self, directory: Path, *, half: bool = False) -> None:
        """Write the model to `directory` as a checkpoint. With `half`, the weights are stored in float16."""
        tensors = self.state_dict()
        write_checkpoint(
            directory,
            self.NAME,
            self.description,
            tensors,
            is_half_precision=half,
            text_encoder_directory=self.text_encoder_directory,
        )


class LatentModel[C: LatentModelConfig, V: nn.Module, D: nn.Module](TextModel[C]):
    """A two-stage model with a feature normalizer. A subclass adds `vae` and `denoiser`."""

    vae: V
    denoiser: D | None
    """None in a checkpoint of the first stage."""
    rest_joints: Float[Tensor, "55 3"] | None
    """The rest pose in metres, for a layout that needs a skeleton."""

    def __init__(self, description: CheckpointMetadata[C], *, with_denoiser: bool = True) -> None:
        super().__init__(description)
        layout = layout_named(self.config.vae.layout)
        self.normalizer = Normalizer(layout.feature_dim)
        rest_joints = None if layout.rest_joints is None else torch.tensor(layout.rest_joints).float()
        self.register_buffer("rest_joints", rest_joints)

    @property
    def layout(self) -> Layout:
        """The VAE's feature layout, with the model's rest joints if the layout needs them."""
        rest_joints = None if self.rest_joints is None else self.rest_joints.cpu().numpy()
        return layout_named(self.config.vae.layout, rest_joints)

    def build_release(self) -> Release:
        """Return the content that `save_pretrained` and `push_to_hub` write."""
        release = super().build_release()
        if self.denoiser is None:
            return replace(
                release, summary="The VAE of a two-stage motion model. It has no denoiser, so it cannot generate."
            )
        return release

    @classmethod
    def _build_model_for_tensors(cls, description: CheckpointMetadata[C], tensor_names: Collection[str]) -> Self:
        if any(tensor_name.startswith("denoiser.") for tensor_name in tensor_names):
            return cls(description)
        # The examples belong to the second stage, whose first save may have been killed before it wrote its weights.
        return cls(replace(description, examples=(), matcher=None), with_denoiser=False)


def require_denoiser[D: nn.Module](denoiser: D | None) -> D:
    """Return `denoiser`, or raise `InputError` if the checkpoint holds only the first stage."""
    if denoiser is None:
        raise InputError("this checkpoint holds only a VAE; train its second stage with --stage denoiser")
    return denoiser


def load_text_encoder(config: TextEncoderConfig, bundled_directory: Path | None, device: torch.device) -> TextEncoder:
    """Load the text encoder in `bundled_directory`, or else the one that `config` names, and check its width."""
    encoder = TextEncoder.load(bundled_directory or config.encoder, config.kind, device)
    if encoder.embedding_dim != config.width:
        raise InputError(
            f"the text encoder {config.encoder} is {encoder.embedding_dim} wide; set text.width={encoder.embedding_dim}"
        )
    return encoder

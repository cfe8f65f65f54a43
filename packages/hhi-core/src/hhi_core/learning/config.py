"""Settings of text conditioning. Importing this module loads no numerical library."""

from dataclasses import dataclass
from typing import TYPE_CHECKING, Literal, Protocol

if TYPE_CHECKING:
    from hhi_core.features.layout import LayoutName

TextKind = Literal["sentence", "clauses", "tokens", "clip"]
MAX_PROMPTS = 10_000
SENTENCE_ENCODER = "sentence-transformers/all-MiniLM-L6-v2"


@dataclass(frozen=True)
class TextEncoderConfig:
    """The frozen text encoder, and the handling of unfamiliar prompts."""

    encoder: str
    """A Hugging Face model id, or a directory."""
    kind: TextKind
    """`sentence` is one embedding for each text. `clauses` concatenates those of X and Y in "one person X while the
    other Y", and repeats the embedding of any other text. `tokens` and `clip` are one embedding for each token."""
    width: int
    """The embedding dimension of the frozen encoder, doubled for `clauses`."""
    familiar_similarity: float | None = None
    """A prompt less similar than this to every training caption is reported as unfamiliar."""
    blend: float | None = None
    """Embed a prompt as a mixture of the training captions, weighted by a softmax of similarity at this temperature.
    This makes a model with few captions robust to irrelevant words. Only for `sentence` and `clauses`; fine-tuning
    disables it."""

    @property
    def is_single_token(self) -> bool:
        """Whether the features of each text are a single token."""
        return self.kind in ("sentence", "clauses")

    @property
    def example_width(self) -> int:
        """The embedding dimension of a stored training caption or clause."""
        return self.width // 2 if self.kind == "clauses" else self.width


class ModelConfig(Protocol):
    """The part of a model's config that `TextModel` and `Pipeline` read."""

    @property
    def text(self) -> TextEncoderConfig:
        """The text encoder's settings."""


class VaeConfig(Protocol):
    """The part of a VAE's config that `LatentModel` reads."""

    @property
    def layout(self) -> "LayoutName":
        """The name of the feature layout that the VAE encodes."""


class LatentModelConfig(ModelConfig, Protocol):
    """The config of a `LatentModel`."""

    @property
    def vae(self) -> VaeConfig:
        """The VAE's settings."""

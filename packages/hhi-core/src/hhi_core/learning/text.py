"""Frozen text encoders. All but the starters' sentence encoder are loaded with the transformers library."""

import warnings
from collections.abc import Generator, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from itertools import batched
from pathlib import Path
from typing import Any, Self

import torch
import torch.nn.functional as F
from jaxtyping import Float, Int
from safetensors import SafetensorError
from torch import Tensor

from hhi_core.checkpoints.checkpoint import load_weights
from hhi_core.checkpoints.hub import resolve_model_directory
from hhi_core.errors import InputError
from hhi_core.learning import limits
from hhi_core.learning.clauses import concatenate_clause_embeddings, split_clauses
from hhi_core.learning.clip_tokens import encode_clip_token_ids
from hhi_core.learning.config import TextKind
from hhi_core.learning.minilm import HIDDEN_SIZE, MiniLm, is_minilm_directory

CLIP_CONTEXT_LENGTH = 77
_BATCH_SIZE = 128
_DOWNLOAD_PATTERNS = ["*.json", "vocab.txt", "*.model", "model.safetensors"]
_VOCABULARY_FILES = "tokenizer.json", "vocab.txt", "spiece.model", "sentencepiece.bpe.model", "tokenizer.model"
_REQUIRED_FILES = "config.json", "model.safetensors", _VOCABULARY_FILES
# One of CLIP's repositories holds only a PyTorch archive, which transformers reads without running code.
_CLIP_REQUIRED_FILES = "config.json", ("model.safetensors", "pytorch_model.bin")
_CLIP_TENSOR_RENAMES = {
    "token_embedding": "embeddings.token_embedding",
    "positional_embedding": "embeddings.position_embedding.weight",
    "transformer.resblocks": "encoder.layers",
    ".attn.": ".self_attn.",
    "ln_1": "layer_norm1",
    "ln_2": "layer_norm2",
    "c_fc": "fc1",
    "c_proj": "fc2",
    "ln_final": "final_layer_norm",
}


class CutCaption(UserWarning):
    """A warning that a training or scoring caption was truncated. A prompt of that length is rejected instead."""


def warn_truncated_caption(caption: str, limit_description: str) -> None:
    """Issue a `CutCaption` warning that `caption` exceeds `limit_description`, such as "77 tokens"."""
    warnings.warn(
        f"the caption {caption[:30]!r}... is over the encoder's {limit_description}; the rest is left out",
        CutCaption,
        2,
    )


@dataclass(frozen=True)
class TextFeatures:
    """The token embeddings of a batch of texts."""

    token_embeddings: Float[Tensor, "batch tokens channels"]
    pooled_index: Int[Tensor, " batch"]
    """The index of each text's last token, which represents the whole text. Later tokens are valid only for CLIP."""

    @classmethod
    def from_embeddings(cls, embeddings: Float[Tensor, "batch channels"]) -> Self:
        """Return features that have a single token for each of `embeddings`."""
        return cls(embeddings[:, None], embeddings.new_zeros(len(embeddings), dtype=torch.long))

    def get_pooled_embedding(self) -> Float[Tensor, "batch channels"]:
        """Return the embedding of each text's token at `pooled_index`."""
        batch_indices = torch.arange(len(self.token_embeddings), device=self.token_embeddings.device)
        return self.token_embeddings[batch_indices, self.pooled_index]

    def select_batch(self, indices: list[int]) -> TextFeatures:
        """Return the features of the texts at `indices`."""
        return TextFeatures(self.token_embeddings[indices], self.pooled_index[indices])


def tokenize_clip_captions(texts: Sequence[str]) -> Int[Tensor, "batch 77"]:
    """Tokenize `texts` as OpenAI's code does: truncated to 77 tokens and padded with zeros, not the end token."""
    token_ids = encode_clip_token_ids(texts, CLIP_CONTEXT_LENGTH + 1)
    for text_index in token_ids[:, -1].nonzero().flatten().tolist():
        warn_truncated_caption(texts[text_index], f"{CLIP_CONTEXT_LENGTH} tokens")
        token_ids[text_index, -2] = token_ids[text_index, -1]
    return token_ids[:, :-1]


@contextmanager
def suppress_transformers_logging() -> Generator[None]:
    """Hide the weight-loading progress bar, and the report that CLIP's image encoder is unused."""
    from transformers.utils import logging

    verbosity = logging.get_verbosity()
    had_progress_bars = logging.is_progress_bar_enabled()
    logging.set_verbosity_error()
    logging.disable_progress_bar()
    try:
        yield
    finally:
        logging.set_verbosity(verbosity)
        if had_progress_bars:
            logging.enable_progress_bar()


def build_clip_text_encoder(weights: Mapping[str, Tensor], source_name: object) -> Any:
    """Build a `CLIPTextModel` from `weights` under OpenAI's tensor names. `source_name` names them in errors."""
    from transformers import CLIPTextConfig, CLIPTextModel

    converted_weights = {}
    for key, tensor in weights.items():
        for openai_name, transformers_name in _CLIP_TENSOR_RENAMES.items():
            key = key.replace(openai_name, transformers_name)
        if "in_proj_" in key:
            converted_weights |= {
                key.replace("in_proj_", f"{projection}_proj."): chunk
                for projection, chunk in zip("qkv", tensor.chunk(3), strict=True)
            }
        else:
            converted_weights[key] = tensor
    vocabulary_size, hidden_size = weights["token_embedding.weight"].shape
    layer_count = sum(key.endswith("ln_1.weight") for key in weights)
    dimension_options: dict[str, Any] = {
        "hidden_size": hidden_size,
        "intermediate_size": 4 * hidden_size,
        "num_attention_heads": hidden_size // 64,
    }
    model = CLIPTextModel(
        CLIPTextConfig(
            vocab_size=vocabulary_size, num_hidden_layers=layer_count, hidden_act="quick_gelu", **dimension_options
        )
    )
    load_weights(getattr(model, "text_model", model), converted_weights, source_name)
    return model


def _split_batches(texts: Sequence[str]) -> Iterator[Sequence[str]]:
    return batched(texts, _BATCH_SIZE, strict=False)


class TextEncoder:
    """A frozen text encoder, whose `kind` determines the output.

    `sentence` gives one embedding, the unit-length mean over tokens. `tokens` gives one per token, `clip` always 77.
    `clauses` gives one of twice the width: the concatenated `sentence` embeddings of the text's first and last clause.
    """

    def __init__(self, model: Any, tokenizer: Any = None, kind: TextKind = "clip") -> None:
        """Wrap a transformers `model` and its `tokenizer`, or a `CLIPTextModel` without a tokenizer."""
        self.model = model.eval().requires_grad_(False)
        self._tokenizer = tokenizer
        self.kind = kind
        self.max_tokens = (
            CLIP_CONTEXT_LENGTH if tokenizer is None else min(limits.MAX_TOKENS, tokenizer.model_max_length)
        )

    @classmethod
    def load(cls, name: str | Path, kind: TextKind, device: torch.device) -> TextEncoder:
        """Load `name`, a directory or a Hugging Face model id. A cached model needs no network."""
        required_files = _CLIP_REQUIRED_FILES if kind == "clip" else _REQUIRED_FILES
        directory = resolve_model_directory(
            name, "text encoder", _DOWNLOAD_PATTERNS, *required_files, is_complete=is_minilm_directory
        )
        try:
            if kind != "clip" and is_minilm_directory(directory):
                return _MiniLmEncoder(MiniLm(directory, device), kind)
            import transformers

            with suppress_transformers_logging():
                model_class = transformers.CLIPTextModel if kind == "clip" else transformers.AutoModel
                model = model_class.from_pretrained(directory, dtype=torch.float32, trust_remote_code=False)
                tokenizer = (
                    None
                    if kind == "clip"
                    else transformers.AutoTokenizer.from_pretrained(directory, trust_remote_code=False)
                )
        except (OSError, ValueError, SafetensorError) as error:
            raise InputError(f"cannot read the text encoder {name} ({error}); download it again") from None
        # Without vocabulary files, transformers builds a tokenizer that reads every word as unknown.
        if tokenizer is not None and len(tokenizer) <= len(tokenizer.all_special_tokens):
            remedy = f"add its tokenizer.json or vocab.txt to {directory}, or run this once with a network"
            raise InputError(f"the text encoder {name} has no vocabulary; {remedy}")
        return cls(model.to(device), tokenizer, kind)

    @property
    def embedding_dim(self) -> int:
        """The number of channels of each token embedding."""
        return self._get_hidden_size() * (2 if self.kind == "clauses" else 1)

    def _get_hidden_size(self) -> int:
        return self.model.config.hidden_size

    def check_prompt(self, prompt: str) -> None:
        """Raise `InputError` if `prompt` is invalid, or if the encoder would truncate it."""
        limits.check_prompt(prompt)
        limits.check_token_count(prompt, self._count_tokens(prompt), self.max_tokens)

    def _count_tokens(self, text: str) -> int:
        """Return the token count of `text`, capped at `max_tokens + 1`."""
        if self._tokenizer is None:
            return int(encode_clip_token_ids([text], self.max_tokens + 1).argmax()) + 1
        return len(self._tokenizer(text, truncation=True, max_length=self.max_tokens + 1)["input_ids"])

    @torch.no_grad()
    def encode_tokens(self, tokens: Int[Tensor, "batch 77"]) -> TextFeatures:
        """Encode CLIP `tokens` without a padding mask, which the networks trained on this output depend on."""
        tokens = tokens.to(self.model.device)
        return TextFeatures(self.model(input_ids=tokens).last_hidden_state, tokens.argmax(dim=-1))

    def _embed_tokens(
        self, texts: Sequence[str]
    ) -> tuple[Float[Tensor, "batch tokens channels"], Int[Tensor, "batch tokens"]]:
        """Return the last hidden states of `texts`, truncated to `max_tokens`, and the attention mask."""
        tokens = self._tokenizer(
            list(texts), padding=True, truncation=True, max_length=self.max_tokens, return_tensors="pt"
        ).to(self.model.device)
        return self.model(**tokens).last_hidden_state, tokens["attention_mask"]

    @torch.no_grad()
    def _encode_batch(self, texts: Sequence[str]) -> TextFeatures:
        if self.kind == "clip":
            return self.encode_tokens(tokenize_clip_captions(texts))
        token_embeddings, attention_mask = self._embed_tokens(texts)
        for text, token_count in zip(texts, attention_mask.sum(dim=1).tolist(), strict=True):
            if token_count == self.max_tokens < self._count_tokens(text):
                warn_truncated_caption(text, f"{self.max_tokens} tokens")
        if self.kind == "tokens":
            return TextFeatures(token_embeddings, attention_mask.sum(dim=1) - 1)
        embedding_sum = (token_embeddings * attention_mask[..., None]).sum(dim=1)
        return TextFeatures.from_embeddings(F.normalize(embedding_sum, dim=-1))

    def embed_texts(self, texts: Sequence[str]) -> Float[Tensor, "texts channels"]:
        """Return the float32 pooled embedding of each of `texts`, which are not split into clauses."""
        return torch.cat([self._encode_batch(batch).get_pooled_embedding().float() for batch in _split_batches(texts)])

    def _iter_clause_batches(self, texts: Sequence[str]) -> Iterator[TextFeatures]:
        """Yield the `clauses` features of `texts`, encoding each distinct clause once."""
        index_by_clause: dict[str, int] = {}
        clause_indices = [
            [index_by_clause.setdefault(clause, len(index_by_clause)) for clause in (clauses[0], clauses[-1])]
            for clauses in map(split_clauses, texts)
        ]
        embeddings = self.embed_texts(list(index_by_clause))
        for batch_indices in torch.tensor(clause_indices, device=embeddings.device).split(_BATCH_SIZE):
            yield TextFeatures.from_embeddings(concatenate_clause_embeddings(*embeddings[batch_indices].unbind(dim=1)))

    def iter_encoded_batches(self, texts: Sequence[str], dtype: torch.dtype = torch.float32) -> Iterator[TextFeatures]:
        """Yield the features of `texts` in `dtype`, one batch at a time."""
        is_split = self.kind == "clauses"
        for features in (
            self._iter_clause_batches(texts) if is_split else map(self._encode_batch, _split_batches(texts))
        ):
            yield TextFeatures(features.token_embeddings.to(dtype), features.pooled_index)

    def __call__(self, texts: Sequence[str], dtype: torch.dtype = torch.float32) -> TextFeatures:
        """Return the features of `texts` in `dtype`, zero-padded to the longest text."""
        batches = list(self.iter_encoded_batches(texts, dtype))
        max_token_count = max(features.token_embeddings.shape[1] for features in batches)
        token_embeddings = torch.cat(
            [
                F.pad(features.token_embeddings, (0, 0, 0, max_token_count - features.token_embeddings.shape[1]))
                for features in batches
            ]
        )
        return TextFeatures(token_embeddings, torch.cat([features.pooled_index for features in batches]))


class _MiniLmEncoder(TextEncoder):
    """A `TextEncoder` whose tokenizer and network are a `MiniLm`."""

    def __init__(self, model: MiniLm, kind: TextKind) -> None:
        self.model = model
        self.kind = kind
        self.max_tokens = limits.MAX_TOKENS

    def _get_hidden_size(self) -> int:
        return HIDDEN_SIZE

    def _count_tokens(self, text: str) -> int:
        return len(self.model.tokenize(text, self.max_tokens + 1))

    def _embed_tokens(
        self, texts: Sequence[str]
    ) -> tuple[Float[Tensor, "batch tokens channels"], Int[Tensor, "batch tokens"]]:
        return self.model.embed_tokens(texts, self.max_tokens)

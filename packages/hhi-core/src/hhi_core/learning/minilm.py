"""Inference for all-MiniLM-L6-v2, the starters' BERT sentence encoder, without the transformers library.

Importing transformers takes longer than importing torch, and would dominate the run time of a command.
"""

import json
from collections.abc import Sequence
from pathlib import Path

import safetensors.torch
import torch
import torch.nn.functional as F
from einops import rearrange
from jaxtyping import Bool, Float, Int
from tokenizers import Tokenizer
from torch import Tensor

HIDDEN_SIZE = 384
_HEAD_COUNT = 12
_LAYER_COUNT = 6
_LAYER_NORM_EPSILON = 1e-12
_REQUIRED_SETTINGS_BY_FILE = {
    "config.json": {
        "architectures": ["BertModel"],
        "hidden_act": "gelu",
        "hidden_size": HIDDEN_SIZE,
        "is_decoder": None,
        "layer_norm_eps": _LAYER_NORM_EPSILON,
        "num_attention_heads": _HEAD_COUNT,
        "num_hidden_layers": _LAYER_COUNT,
        "position_embedding_type": "absolute",
    },
    # transformers applies these settings on top of tokenizer.json. None stands for null or an absent key.
    "tokenizer_config.json": {
        "do_lower_case": True,
        "model_max_length": 512,
        "strip_accents": None,
        "tokenize_chinese_chars": True,
        "tokenizer_class": "BertTokenizer",
    },
}


def is_minilm_directory(directory: Path) -> bool:
    """Return whether the model in `directory` has the files, architecture and tokenizer that `MiniLm` requires."""
    file_names = *_REQUIRED_SETTINGS_BY_FILE, "tokenizer.json", "model.safetensors"
    if not all((directory / file_name).is_file() for file_name in file_names):
        return False
    for file_name, required_settings in _REQUIRED_SETTINGS_BY_FILE.items():
        settings = json.loads((directory / file_name).read_bytes())
        if not isinstance(settings, dict) or required_settings != {key: settings.get(key) for key in required_settings}:
            return False
    return True


class MiniLm:
    """The tokenizer and the frozen float32 weights of a model for which `is_minilm_directory` is true."""

    def __init__(self, directory: Path, device: torch.device) -> None:
        """Load the model in `directory` onto `device`."""
        self.device = device
        self._tokenizer = Tokenizer.from_buffer((directory / "tokenizer.json").read_bytes())
        self._tokenizer.no_padding()
        self._tokenizer.no_truncation()
        weights = safetensors.torch.load_file(directory / "model.safetensors")
        self._weights = {name: tensor.to(device, torch.float32) for name, tensor in weights.items()}

    def tokenize(self, text: str, max_tokens: int) -> list[int]:
        """Return the token ids of `text`, truncated to `max_tokens` including the start and end tokens."""
        *token_ids, end_token_id = self._tokenizer.encode(text).ids
        return [*token_ids[: max_tokens - 1], end_token_id]

    def embed_tokens(
        self, texts: Sequence[str], max_tokens: int
    ) -> tuple[Float[Tensor, "batch tokens channels"], Int[Tensor, "batch tokens"]]:
        """Return the last hidden states of `texts`, and the attention mask, which is 0 for padding."""
        id_sequences = [torch.tensor(self.tokenize(text, max_tokens)) for text in texts]
        token_ids = torch.nn.utils.rnn.pad_sequence(id_sequences, batch_first=True, padding_value=-1).to(self.device)
        attention_mask = token_ids >= 0
        embeddings = (
            self._weights["embeddings.word_embeddings.weight"][token_ids.clamp(min=0)]
            + self._weights["embeddings.token_type_embeddings.weight"][0]
            + self._weights["embeddings.position_embeddings.weight"][: token_ids.shape[1]]
        )
        hidden_states = self._apply_layer_norm("embeddings", embeddings)
        for layer_index in range(_LAYER_COUNT):
            hidden_states = self._apply_encoder_layer(f"encoder.layer.{layer_index}", hidden_states, attention_mask)
        return hidden_states, attention_mask.long()

    def _apply_linear(self, name: str, inputs: Float[Tensor, "*batch inputs"]) -> Float[Tensor, "*batch outputs"]:
        return F.linear(inputs, self._weights[f"{name}.weight"], self._weights[f"{name}.bias"])

    def _apply_layer_norm(
        self, prefix: str, inputs: Float[Tensor, "*batch channels"]
    ) -> Float[Tensor, "*batch channels"]:
        weight, bias = self._weights[f"{prefix}.LayerNorm.weight"], self._weights[f"{prefix}.LayerNorm.bias"]
        return F.layer_norm(inputs, weight.shape, weight, bias, _LAYER_NORM_EPSILON)

    def _apply_encoder_layer(
        self, prefix: str, inputs: Float[Tensor, "batch tokens channels"], attention_mask: Bool[Tensor, "batch tokens"]
    ) -> Float[Tensor, "batch tokens channels"]:
        query, key, value = (
            rearrange(
                self._apply_linear(f"{prefix}.attention.self.{name}", inputs), "b t (h c) -> b h t c", h=_HEAD_COUNT
            )
            for name in ("query", "key", "value")
        )
        attended = F.scaled_dot_product_attention(query, key, value, attention_mask[:, None, None])
        attended = self._apply_linear(f"{prefix}.attention.output.dense", rearrange(attended, "b h t c -> b t (h c)"))
        hidden_states = self._apply_layer_norm(f"{prefix}.attention.output", inputs + attended)
        intermediate = F.gelu(self._apply_linear(f"{prefix}.intermediate.dense", hidden_states))
        outputs = hidden_states + self._apply_linear(f"{prefix}.output.dense", intermediate)
        return self._apply_layer_norm(f"{prefix}.output", outputs)

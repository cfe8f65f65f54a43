"""Parity of the built-in MiniLM implementation with the transformers library."""

import json
import os
import pickle
import random
import shutil

import pytest
import torch

from hhi_core import InputError
from hhi_core.checkpoints.hub import resolve_model_directory
from hhi_core.learning.config import SENTENCE_ENCODER
from hhi_core.learning.minilm import MiniLm
from hhi_core.learning.text import CutCaption, TextEncoder

CPU = torch.device("cpu")
TEXTS = [
    "two people shake hands",
    "",
    "Él SALUDA\tà l'autre; 两个人 🤝 [PAD] [SEP]",
    "one person waves while the other bows",
]


@pytest.fixture(scope="module")
def model_directory():
    patterns = ["*.json", "vocab.txt", "model.safetensors"]
    return resolve_model_directory(SENTENCE_ENCODER, "text encoder", patterns, "model.safetensors", "tokenizer.json")


@pytest.fixture(scope="module")
def reference_components(model_directory):
    from transformers import AutoModel, AutoTokenizer

    return AutoModel.from_pretrained(model_directory), AutoTokenizer.from_pretrained(model_directory)


@pytest.fixture
def linked_directory(model_directory, tmp_path):
    """A copy of the model directory whose files are symbolic links."""
    return shutil.copytree(model_directory, tmp_path / "encoder", copy_function=os.symlink)


@pytest.mark.parametrize("kind", ["sentence", "tokens", "clauses"])
def test_features_match_transformers(kind, reference_components, device):
    encoder = TextEncoder.load(SENTENCE_ENCODER, kind, device)
    reference_encoder = TextEncoder(*reference_components, kind)
    assert isinstance(encoder.model, MiniLm)
    assert (encoder.embedding_dim, encoder.max_tokens) == (
        reference_encoder.embedding_dim,
        reference_encoder.max_tokens,
    )
    actual, expected = encoder(TEXTS), reference_encoder(TEXTS)
    torch.testing.assert_close(actual.token_embeddings.cpu(), expected.token_embeddings, atol=1e-4, rtol=0)
    assert actual.pooled_index.tolist() == expected.pooled_index.tolist()


def test_truncated_caption_matches_transformers(reference_components):
    features = []
    for encoder in TextEncoder.load(SENTENCE_ENCODER, "sentence", CPU), TextEncoder(*reference_components, "sentence"):
        with pytest.warns(CutCaption, match="256 tokens"):
            features.append(encoder.embed_texts(["they walk and turn " * 70]))
    torch.testing.assert_close(*features, atol=1e-4, rtol=0)


def test_token_ids_of_random_texts_match_transformers(model_directory, reference_components):
    model, reference_tokenizer = MiniLm(model_directory, CPU), reference_components[1]
    generator = random.Random(0)
    fragments = [*"abcXYZ019 .,'-\n\t\0éİßﬁ两人한🤝\u200b\u0301", "[UNK]", "[CLS]", "hands ", "x" * 101]
    for _ in range(300):
        text, max_tokens = "".join(generator.choices(fragments, k=generator.randrange(30))), generator.randrange(3, 30)
        expected_ids = reference_tokenizer(text, truncation=True, max_length=max_tokens)["input_ids"]
        assert model.tokenize(text, max_tokens) == expected_ids, text


@pytest.mark.parametrize(
    ("file_name", "changed_settings"),
    [("config.json", {"hidden_act": "relu"}), ("tokenizer_config.json", {"do_lower_case": False})],
)
def test_model_with_other_settings_loads_with_transformers(linked_directory, file_name, changed_settings):
    path = linked_directory / file_name
    settings = json.loads(path.read_text()) | changed_settings
    path.unlink()
    path.write_text(json.dumps(settings))
    actual, original = (
        TextEncoder.load(name, "sentence", CPU).embed_texts(["Two People Hug"])
        for name in (linked_directory, SENTENCE_ENCODER)
    )
    assert (actual - original).abs().max() > 0.01


@pytest.mark.parametrize("file_name", ["config.json", "tokenizer.json", "model.safetensors"])
def test_truncated_file_raises_input_error(linked_directory, file_name):
    path = linked_directory / file_name
    with path.open("rb") as file:
        prefix = file.read(100)
    path.unlink()
    path.write_bytes(prefix)
    with pytest.raises(InputError, match=r"cannot read the text encoder .* download it again"):
        TextEncoder.load(linked_directory, "sentence", CPU)


def test_encoder_is_picklable():
    encoder = TextEncoder.load(SENTENCE_ENCODER, "sentence", CPU)
    assert torch.equal(pickle.loads(pickle.dumps(encoder)).embed_texts(TEXTS), encoder.embed_texts(TEXTS))

"""Tests of `text.kind=clauses`, which embeds the clauses of "one person X while the other Y" separately."""

from dataclasses import replace
from importlib import import_module

import numpy as np
import pytest
import torch

from dhvae import DHVAE
from hhi_core import InputError, save
from hhi_core.learning import SENTENCE_ENCODER, TextEncoder, join_clauses, split_clauses
from hhi_core.settings import apply_overrides
from intercmdm import InterCMDM

FRAME_COUNTS = {
    "two people sway": 21,
    "one person waves while the other sits down": 24,
    "one person claps while the other waves": 24,
    "one person sits down while the other jumps": 30,
}
TINY_SETTINGS = [
    *("text.kind=clauses", "text.width=768", "text.blend=0.05", "data.caption_noise=0.5", "data.latent_views=1"),
    *("vae.width=16", "denoiser.feedforward=16"),
    *(f"{stage}_loop.{setting}" for stage in ("vae", "denoiser") for setting in ("steps=1", "batch_size=2")),
]


@pytest.mark.parametrize(
    ("caption", "expected"),
    [
        ("one person waves while the other sits down", ("waves", "sits down")),
        ("One person  waves, while the other person jumps.", ("waves", "jumps")),
        ("one person waves at the other", ("one person waves at the other",)),
        ("", ("",)),
    ],
)
def test_split_clauses_removes_subjects(caption, expected):
    assert split_clauses(caption) == expected


def test_features_concatenate_sentence_embeddings_of_distinct_clauses(monkeypatch):
    encoder = TextEncoder.load(SENTENCE_ENCODER, "clauses", torch.device("cpu"))
    sentence_encoder = TextEncoder.load(SENTENCE_ENCODER, "sentence", torch.device("cpu"))
    wave, jump, hug = sentence_encoder(["waves", "jumps", "two people hug"]).get_pooled_embedding()
    encoded_texts = []
    encode_batch = encoder._encode_batch
    monkeypatch.setattr(encoder, "_encode_batch", lambda texts: encoded_texts.extend(texts) or encode_batch(texts))
    captions = [join_clauses("waves", "jumps"), join_clauses("jumps", "waves"), "two people hug"] * 100
    expected = torch.stack([torch.cat([wave, jump]), torch.cat([jump, wave]), torch.cat([hug, hug])]) / 2**0.5
    torch.testing.assert_close(encoder(captions).token_embeddings, expected.repeat(100, 1)[:, None])
    assert encoded_texts == ["waves", "jumps", "two people hug"]


@pytest.mark.parametrize("pipeline_class", [DHVAE, InterCMDM])
def test_checkpoint_stores_clauses_and_accepts_new_combination(pipeline_class, make_pair, tmp_path):
    (tmp_path / "data").mkdir()
    for index, (caption, frame_count) in enumerate(FRAME_COUNTS.items()):
        save(replace(make_pair(index, frame_count), captions=[caption]), tmp_path / f"data/{index}.npz")
    package = pipeline_class.MODEL.NAME
    config = apply_overrides(import_module(f"{package}.presets").PRESETS["starter"], TINY_SETTINGS)
    import_module(f"{package}.train").train(tmp_path / "data", tmp_path / "run", config, device="cpu")
    model = pipeline_class.from_pretrained(tmp_path / "run", device="cpu")
    assert (model.example_prompts, model.example_clauses) == (
        ["two people sway"],
        ["waves", "sits down", "claps", "jumps"],
    )
    assert model.model.example_features.shape == (5, 384)
    prompt = join_clauses("jumps", "claps")
    motion = model.generate(prompt)
    assert (motion.num_frames, motion.provenance.matched_captions) == (30, (prompt,))
    assert np.isfinite(motion.joints).all()
    for caption in (prompt, "two people sway"):
        expected = model.text_encoder([caption]).token_embeddings
        for encoded in (
            model._encode_prompts([caption]),
            model._encode_accepted_prompts(model._accept_prompts([caption])),
        ):
            torch.testing.assert_close(encoded.features.token_embeddings, expected, atol=1e-3, rtol=0)
    with pytest.raises(InputError, match=r'nearest known actions are "one person jumps while the other'):
        model.generate(join_clauses("jumps", "files a tax return"))

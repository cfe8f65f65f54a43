"""Training captions that a checkpoint stores to suggest prompts, select durations and detect unfamiliar prompts."""

import math
import re
from collections import Counter, defaultdict
from collections.abc import Sequence
from dataclasses import dataclass
from statistics import median

import torch
import torch.nn.functional as F
from jaxtyping import Float
from torch import Tensor

from hhi_core.features.layout import FPS
from hhi_core.learning.caption_cache import CaptionedClips
from hhi_core.learning.clauses import join_clauses, split_clauses

MAX_EXAMPLES = 2000
_MAX_LISTED_EXAMPLES = 50


@dataclass(frozen=True)
class PromptExample:
    """A training caption that a checkpoint stores."""

    caption: str
    seconds: float
    """The median length of the clips that have this caption."""
    listed: bool
    """Whether `--list` suggests this caption."""
    is_clause: bool = False
    """Whether `caption` is the X or Y of a training caption "one person X while the other Y"."""


def format_caption(examples: Sequence[PromptExample]) -> str:
    """Return the caption that `examples` form: one whole caption, or the clauses of the two people."""
    first_example, last_example = examples[0], examples[-1]
    return (
        join_clauses(first_example.caption, last_example.caption) if first_example.is_clause else first_example.caption
    )


def collect_examples(
    dataset: CaptionedClips, max_frames: int, *, should_split_clauses: bool = False
) -> tuple[PromptExample, ...]:
    """Return up to `MAX_EXAMPLES` captions of `dataset`, with clip lengths capped at `max_frames`.

    The first caption of each clip precedes all other captions, and only first captions are listed as suggestions.
    With `should_split_clauses`, the clauses X and Y replace each caption "one person X while the other Y".
    """
    lengths_by_key = defaultdict(list)
    first_keys: dict[tuple[str, bool], None] = {}
    for captions, length in zip(dataset.captions, dataset.lengths.tolist(), strict=True):
        for caption_index, caption in enumerate(filter(None, captions)):
            texts = split_clauses(caption) if should_split_clauses else (caption,)
            for key in ((text, len(texts) > 1) for text in texts):
                lengths_by_key[key].append(min(length, max_frames))
                if caption_index == 0:
                    first_keys[key] = None
    listed_keys = {
        key
        for is_clause in (False, True)
        for key in [key for key in first_keys if key[1] == is_clause][:_MAX_LISTED_EXAMPLES]
    }
    return tuple(
        PromptExample(key[0], round(median(lengths_by_key[key]) / FPS, 2), key in listed_keys, key[1])
        for key in list(dict.fromkeys([*first_keys, *lengths_by_key]))[:MAX_EXAMPLES]
    )


def compute_similarities(
    prompts: Float[Tensor, "prompts channels"], examples: Float[Tensor, "examples channels"]
) -> Float[Tensor, "prompts examples"]:
    """Return cosine similarities after projecting out the mean direction of `examples` ("two people ...")."""
    mean_direction = F.normalize(examples.mean(dim=0), dim=0) * (len(examples) >= 10)
    prompts, examples = (
        F.normalize(embeddings - (embeddings @ mean_direction)[:, None] * mean_direction, dim=-1)
        for embeddings in (prompts, examples)
    )
    return prompts @ examples.T


def extract_stems(text: str) -> list[str]:
    """Return the distinct four-letter prefixes of the words in `text`. Shorter words are ignored."""
    return sorted({word[:4] for word in re.findall(r"\w{4,}", text.lower())})


class WordIndex:
    """Cosine similarity of IDF-weighted word stems.

    It complements a sentence encoder, which rates sentences as similar for common words such as "he" and "her".
    """

    def __init__(self, captions: Sequence[str]) -> None:
        caption_counts = Counter(stem for caption in captions for stem in extract_stems(caption))
        self._column_by_stem = {stem: column for column, stem in enumerate(caption_counts)}
        self._idf_weights = torch.tensor(
            [math.log(len(captions) / caption_count) for caption_count in caption_counts.values()]
        )
        self._caption_vectors = self._vectorize_texts(captions)

    def _vectorize_texts(self, texts: Sequence[str]) -> Float[Tensor, "texts stems"]:
        stem_indicators = torch.zeros(len(texts), len(self._column_by_stem))
        for indicators, text in zip(stem_indicators, texts, strict=True):
            indicators[[self._column_by_stem[stem] for stem in extract_stems(text) if stem in self._column_by_stem]] = 1
        return F.normalize(stem_indicators * self._idf_weights)

    def __call__(self, prompts: Sequence[str]) -> Float[Tensor, "prompts captions"]:
        """Return the similarity of each of `prompts` to each indexed caption."""
        return self._vectorize_texts(prompts) @ self._caption_vectors.T

"""Base classes of inference pipelines: model loading, text encoding and prompt validation."""

import warnings
from collections.abc import Iterable, Sequence
from copy import deepcopy
from dataclasses import dataclass, replace
from functools import cached_property
from itertools import batched, chain, islice
from pathlib import Path
from typing import Self

import numpy as np
import torch
import torch.nn.functional as F
from jaxtyping import Float
from torch import Tensor, nn

from hhi_core.checkpoints.licences import add_dataset_terms, is_non_commercial
from hhi_core.checkpoints.release import SOURCE_PLACEHOLDER, Release, format_import
from hhi_core.checkpoints.sharing import Shareable
from hhi_core.devices import resolve_device
from hhi_core.errors import InputError
from hhi_core.features import Layout
from hhi_core.learning import limits
from hhi_core.learning.clauses import concatenate_clause_embeddings, split_clauses
from hhi_core.learning.config import MAX_PROMPTS
from hhi_core.learning.known_prompts import KnownPrompts, PromptScores, UnfamiliarPrompt
from hhi_core.learning.model import LatentModel, TextModel, load_text_encoder
from hhi_core.learning.prompt_index import WordIndex, compute_similarities, format_caption
from hhi_core.learning.text import TextEncoder, TextFeatures
from hhi_core.motion import Motion
from hhi_core.motion.provenance import Provenance, merge_provenance
from hhi_core.runtime.config import Precision
from hhi_core.runtime.half_weights import pack_half_weights
from hhi_core.runtime.precision import autocast, select_dtype

GENERATION_BATCH_SIZE = 64
"""The number of clips generated in one batch."""
_WORD_OVERLAP_WEIGHT = 0.7
DEFAULT_SECONDS = 5.0
"""The clip duration for a checkpoint that stores no example captions."""


def broadcast_durations(
    prompt: str | Sequence[str], seconds: float | Sequence[float] | None
) -> tuple[list[str], list[float | None]]:
    """Return `prompt` as a list, and `seconds` broadcast to one duration, or None, for each prompt."""
    prompts = [prompt] if isinstance(prompt, str) else list(prompt)
    seconds_array = np.array(seconds, dtype=object)
    if len(prompts) > MAX_PROMPTS:
        raise InputError(f"{len(prompts)} prompts is over the limit of {MAX_PROMPTS} at once; split them")
    durations = seconds_array.ravel().tolist() * (len(prompts) if seconds_array.ndim == 0 else 1)
    if len(durations) != len(prompts):
        raise InputError(f"{len(durations)} lengths for {len(prompts)} prompts; give one length, or one for each")
    return prompts, durations


@dataclass(frozen=True)
class EncodedPrompts:
    """The text conditioning of a batch of prompts."""

    features: TextFeatures
    seconds: list[float]
    """The clip duration of each prompt's nearest training caption."""


@dataclass(frozen=True)
class AcceptedPrompt:
    """A prompt that passed every check. The last three fields are only for a model with a closed set of actions."""

    caption: str
    """The caption of the generated clips: the prompt, or the caption of the action that replaced it."""
    matched_caption: str | None = None
    embedding: Float[Tensor, " text_channels"] | None = None
    seconds: float = DEFAULT_SECONDS


class Pipeline[M: TextModel](Shareable):
    """The base class of inference pipelines. A subclass sets `MODEL` and adds `generate`."""

    MODEL: type[M]
    model: M

    def __init__(
        self,
        model: M,
        *,
        device: str | torch.device | None = None,
        precision: Precision = "auto",
        text_encoder: TextEncoder | None = None,
    ) -> None:
        """Take ownership of `model`: move it to `device`, set eval mode and freeze it.

        `precision="auto"` is float16 on CUDA, and float32 arithmetic on the CPU.
        """
        self.device = resolve_device(device)
        self.dtype = select_dtype(precision, self.device, cuda_dtype=torch.float16)
        self._uses_half_weights = precision == "auto" and self.device.type == "cpu"
        self.model = model.to(self.device).eval().requires_grad_(False)
        self.config = model.config
        if text_encoder is not None:
            self.text_encoder = text_encoder
        self._persistent_names = [*vars(self), "_persistent_names"]
        self._initialize_runtime()

    def __getstate__(self) -> dict[str, object]:
        """Omit lazily built attributes: packed weights, captured graphs and a lazily loaded text encoder."""
        return {name: getattr(self, name) for name in self._persistent_names}

    def __setstate__(self, state: dict[str, object]) -> None:
        vars(self).update(state)
        self._initialize_runtime()

    def _initialize_runtime(self) -> None:
        """Build a subclass's transient state, after construction and after unpickling."""

    def _cast_weights[Module: nn.Module](self, network: Module, submodule: nn.Module) -> Module:
        """Return `network` for sampling, with `submodule` cast to `dtype` in a copy that shares the other weights.

        The model keeps the checkpoint's weights, which saving and fingerprints depend on.
        """
        if self.dtype == torch.float32:
            return network
        shared_tensors = {id(tensor): tensor for tensor in chain(network.parameters(), network.buffers())}
        return deepcopy(network, shared_tensors | {id(submodule): deepcopy(submodule).to(self.dtype)})

    def _pack_weights[Module: nn.Module](self, network: Module, linears: Iterable[nn.Module]) -> Module:
        """Return `network` for sampling, with `linears` packed in float16 if the precision and device allow it."""
        return pack_half_weights(network, linears) if self._uses_half_weights else network

    @classmethod
    def from_pretrained(
        cls,
        checkpoint: str | Path | None = None,
        *,
        device: str | torch.device | None = None,
        precision: Precision = "auto",
    ) -> Self:
        """Load `checkpoint`, a directory or a Hugging Face model id, or by default the bundled starter.

        `device` defaults to CUDA if it is available.
        """
        return cls(cls.MODEL.load(checkpoint), device=device, precision=precision)

    def build_release(self) -> Release:
        """Return the content that `save_pretrained` and `push_to_hub` write."""
        class_name = type(self).__name__
        usage = f"{format_import(type(self))}\n\nmodel = {class_name}.from_pretrained({SOURCE_PLACEHOLDER})"
        return replace(self.model.build_release(), title=class_name, usage=usage)

    @cached_property
    def text_encoder(self) -> TextEncoder:
        """The frozen text encoder, loaded on first use."""
        return load_text_encoder(self.config.text, self.model.text_encoder_directory, self.device)

    @property
    def example_prompts(self) -> list[str]:
        """The training captions that the checkpoint suggests as prompts."""
        examples = self.model.description.examples
        return [example.caption for example in examples if example.listed and not example.is_clause]

    @property
    def example_clauses(self) -> list[str]:
        """The suggested X and Y of a prompt "one person X while the other Y". Empty unless `text.kind` is `clauses`."""
        return [example.caption for example in self.model.description.examples if example.listed and example.is_clause]

    @cached_property
    def _word_index(self) -> WordIndex:
        return WordIndex([example.caption for example in self.model.description.examples])

    @cached_property
    def provenance(self) -> Provenance:
        """The model's name and licence, which every generated clip carries."""
        training_data = self.model.description.training_data
        licence = add_dataset_terms(training_data.licence, training_data.name)
        if is_non_commercial(licence) and "non-commercial" not in licence:
            licence = f"non-commercial use only, {licence}"
        return Provenance(f"{self.MODEL.NAME} {self.model.checkpoint_name}".strip(), licence)

    def _add_provenance(
        self, motion: Motion, prompts: Sequence[AcceptedPrompt] = (), source_motion: Motion | None = None
    ) -> Motion:
        """Return `motion` with provenance. If `source_motion` was generated too, that licence still applies."""
        matched_captions = tuple(prompt.matched_caption for prompt in prompts if prompt.matched_caption)
        source_provenance = source_motion.provenance if source_motion is not None else None
        if source_provenance is not None and prompts:
            source_provenance = replace(source_provenance, matched_captions=())
        model_provenance = replace(self.provenance, matched_captions=matched_captions)
        return replace(motion, provenance=merge_provenance([model_provenance, source_provenance]))

    @cached_property
    def _known_prompts(self) -> KnownPrompts | None:
        """The closed set of actions, or None for a model that embeds prompts directly."""
        config = self.config.text
        description = self.model.description
        if not (config.blend and config.is_single_token and description.examples):
            return None
        return KnownPrompts(description.examples, description.matcher, config.familiar_similarity)

    @torch.no_grad()
    def _accept_prompts(self, prompts: Sequence[str], allow_nearest: bool = False) -> list[AcceptedPrompt]:
        """Validate `prompts`, where possible before loading the text encoder, and match them to known actions."""
        for prompt in prompts:
            limits.check_prompt(prompt)
        distinct_prompts = list(dict.fromkeys(prompts))
        for prompt in distinct_prompts:
            self.text_encoder.check_prompt(prompt)
        if self._known_prompts is None:
            return [AcceptedPrompt(prompt) for prompt in prompts]
        accepted_by_prompt = {}
        for batch in batched(distinct_prompts, GENERATION_BATCH_SIZE, strict=False):
            split_prompts = [self._known_prompts.split_prompt(prompt) for prompt in batch]
            for prompt, scores in zip(batch, self._score_prompts(split_prompts), strict=True):
                accepted_by_prompt[prompt] = self._choose_action(self._known_prompts, prompt, scores, allow_nearest)
        return [accepted_by_prompt[prompt] for prompt in prompts]

    def match_prompt(self, prompt: str) -> str | None:
        """Return the caption of the known action that `prompt` asks for, or raise `InputError`. No clip is generated.

        A model that embeds prompts directly returns None.
        """
        return self._accept_prompts([prompt])[0].matched_caption

    def _choose_action(
        self, known_prompts: KnownPrompts, prompt: str, scores: Sequence[PromptScores], allow_nearest: bool
    ) -> AcceptedPrompt:
        if allow_nearest and (caption := known_prompts.substitute_unknown_prompt(prompt, scores)) != prompt:
            return self._accept_prompts([caption])[0]
        action_scores = known_prompts.restrict_to_actions(prompt, scores)
        return AcceptedPrompt(
            prompt,
            known_prompts.get_caption(action_scores),
            self._blend_embeddings(action_scores),
            self._get_default_seconds(action_scores),
        )

    def _compute_word_overlap(self, prompts: Sequence[str]) -> Float[Tensor, "prompts examples"]:
        """Return the lexical score of `prompts` that is added to the embedding similarity."""
        return _WORD_OVERLAP_WEIGHT * self._word_index(prompts)

    def _encode_text(self, texts: Sequence[str]) -> TextFeatures:
        with autocast(self.device, self.dtype):
            return self.text_encoder(texts)

    def _score_prompts(
        self, split_prompts: Sequence[Sequence[str]], embeddings: Float[Tensor, "texts channels"] | None = None
    ) -> list[list[PromptScores]]:
        """Score the texts of each of `split_prompts`: a whole prompt, or two clauses. `embeddings` are the texts'."""
        texts = list(chain.from_iterable(split_prompts))
        if embeddings is None:
            with autocast(self.device, self.dtype):
                embeddings = self.text_encoder.embed_texts(texts)
        similarities = compute_similarities(embeddings, self.model.example_features)
        match_scores = similarities + self._compute_word_overlap(texts).to(self.device)
        if self.config.text.kind == "clauses":
            is_clause = torch.tensor([len(clauses) > 1 for clauses in split_prompts for _ in clauses])
            is_clause_example = torch.tensor([example.is_clause for example in self.model.description.examples])
            is_excluded = is_clause[:, None] != is_clause_example
            # A text is compared with examples of the other type only if the checkpoint has none of its own type.
            is_excluded = (is_excluded & ~is_excluded.all(dim=1, keepdim=True)).to(self.device)
            match_scores = match_scores.masked_fill(is_excluded, -torch.inf)
            similarities = similarities.masked_fill(is_excluded, -1)
        scores = map(PromptScores, match_scores, similarities.amax(dim=1).tolist(), strict=True)
        return [list(islice(scores, len(clauses))) for clauses in split_prompts]

    def _blend_embeddings(self, scores: Sequence[PromptScores]) -> Float[Tensor, " text_channels"]:
        """Return one prompt's unit-length mixture of the examples, weighted by a softmax of each text's `scores`."""
        weights = (torch.stack([score.match_scores for score in scores]) / self.config.text.blend).softmax(dim=-1)
        embeddings = F.normalize(weights @ self.model.example_features, dim=-1)
        is_split = self.config.text.kind == "clauses"
        return concatenate_clause_embeddings(embeddings[0], embeddings[-1]) if is_split else embeddings[0]

    def _get_default_seconds(self, scores: Sequence[PromptScores]) -> float:
        """Return the duration of the nearest example, or the longer duration if `scores` are of two clauses."""
        return max(self.model.description.examples[score.nearest_index].seconds for score in scores)

    def _encode_accepted_prompts(self, prompts: Sequence[AcceptedPrompt]) -> EncodedPrompts:
        if self._known_prompts is None:
            return self._encode_prompts([prompt.caption for prompt in prompts], should_warn=True)
        embeddings = torch.stack([prompt.embedding for prompt in prompts if prompt.embedding is not None])
        return EncodedPrompts(TextFeatures.from_embeddings(embeddings), [prompt.seconds for prompt in prompts])

    def _encode_prompts(self, prompts: Sequence[str], *, should_warn: bool = False) -> EncodedPrompts:
        """Encode each distinct prompt once, without validation. With `should_warn`, warn about unfamiliar prompts."""
        index_by_prompt = {text: prompt_index for prompt_index, text in enumerate(dict.fromkeys(prompts))}
        distinct_prompts = list(index_by_prompt)
        prompt_indices = [index_by_prompt[text] for text in prompts]
        config = self.config.text
        features = self._encode_text(distinct_prompts)
        examples = self.model.description.examples
        if not examples:
            return EncodedPrompts(features.select_batch(prompt_indices), [DEFAULT_SECONDS] * len(prompts))
        if config.kind == "clauses":
            prompt_scores = self._score_prompts([split_clauses(prompt) for prompt in distinct_prompts])
        else:
            unsplit_prompts = [(prompt,) for prompt in distinct_prompts]
            prompt_scores = self._score_prompts(unsplit_prompts, features.get_pooled_embedding())
        for prompt, scores in zip(distinct_prompts, prompt_scores, strict=True):
            if should_warn and min(score.max_similarity for score in scores) < (config.familiar_similarity or -1):
                suggestion = f'the nearest is "{format_caption([examples[score.nearest_index] for score in scores])}"'
                warnings.warn(
                    f'"{prompt}" is far from every prompt this model knows; {suggestion}', UnfamiliarPrompt, 4
                )
        if config.blend and config.is_single_token:
            features = TextFeatures.from_embeddings(torch.stack([*map(self._blend_embeddings, prompt_scores)]))
        seconds = [*map(self._get_default_seconds, prompt_scores)]
        return EncodedPrompts(features.select_batch(prompt_indices), [seconds[index] for index in prompt_indices])


class LatentPipeline[M: LatentModel](Pipeline[M]):
    """The base class of pipelines whose model decodes latents to two-person features."""

    @cached_property
    def layout(self) -> Layout:
        """The feature layout of the model."""
        return self.model.layout

"""Prompt validation for a model that embeds prompts as mixtures of its training captions: a closed set of actions."""

import warnings
from collections.abc import Sequence
from dataclasses import dataclass

import torch
from jaxtyping import Float
from torch import Tensor

from hhi_core.errors import InputError
from hhi_core.learning.clauses import split_clauses
from hhi_core.learning.prompt_index import PromptExample, format_caption
from hhi_core.learning.prompt_matcher import MatcherConfig, PromptMatcher

_LISTED_ACTION_COUNT = 3
_DEFAULT_MIN_SIMILARITY = 0.5
_MAX_QUOTED_CHARACTERS = 80


class UnfamiliarPrompt(UserWarning):
    """A warning that a prompt is dissimilar to all of the model's training captions."""


@dataclass(frozen=True)
class PromptScores:
    """The similarity of one prompt or clause to each training caption."""

    match_scores: Float[Tensor, " examples"]
    """The cosine similarity, plus a bonus for shared words."""
    max_similarity: float

    @property
    def nearest_index(self) -> int:
        """The index of the example with the highest match score."""
        return int(self.match_scores.argmax())

    def restrict_to(self, example_indices: Sequence[int]) -> PromptScores:
        """Return these scores with every example outside `example_indices` at minus infinity."""
        match_scores = torch.full_like(self.match_scores, -torch.inf)
        match_scores[list(example_indices)] = self.match_scores[list(example_indices)]
        return PromptScores(match_scores, self.max_similarity)


class KnownPrompts:
    """Maps prompts to the closed set of actions that a model was trained on.

    Each `scores` argument has one element for each text that `split_prompt` returns.
    """

    def __init__(
        self, examples: Sequence[PromptExample], config: MatcherConfig | None, min_similarity: float | None
    ) -> None:
        """Without a matcher `config`, each caption is an action, and a prompt needs at least `min_similarity`."""
        self._examples = examples
        self._matcher = PromptMatcher(config, [example.caption for example in examples]) if config else None
        self._min_similarity = _DEFAULT_MIN_SIMILARITY if min_similarity is None else min_similarity
        self._has_clauses = any(example.is_clause for example in examples)
        self._actions = (
            [action.example_indices for action in config.actions + config.clause_actions]
            if config
            else [(index,) for index in range(len(examples))]
        )

    def split_prompt(self, prompt: str) -> Sequence[str]:
        """Return the texts that are matched separately: the clauses of the two people, or only `prompt`."""
        if self._matcher is not None:
            return [clause.text for clause in self._matcher.match(prompt).clauses] or (prompt,)
        return split_clauses(prompt) if self._has_clauses else (prompt,)

    def get_caption(self, scores: Sequence[PromptScores]) -> str:
        """Return the caption that names the actions in `scores`: the nearest that `--list` prints, if there is any."""
        examples = []
        for score in scores:
            indices = score.match_scores.isfinite().nonzero().flatten().tolist()
            listed_indices = [index for index in indices if self._examples[index].listed] or indices
            examples.append(self._examples[score.restrict_to(listed_indices).nearest_index])
        return format_caption(examples)

    def restrict_to_actions(self, prompt: str, scores: Sequence[PromptScores]) -> Sequence[PromptScores]:
        """Return `scores` restricted to the examples of the actions that `prompt` asks for, or raise `InputError`."""
        reason = ""
        if self._matcher is None:
            if all(score.max_similarity >= self._min_similarity for score in scores):
                return scores
        elif (match := self._matcher.match(prompt)).is_known:
            return [
                score.restrict_to(_rank_actions([action.example_indices for action in actions], score)[0])
                for actions, score in zip(match.alternatives, scores, strict=True)
            ]
        elif match.reason:
            reason = f" ({match.reason})"
        nearest_captions = ", ".join(f'"{caption}"' for caption in self._list_nearest_captions(scores))
        raise InputError(
            f"this model does not know {_quote_prompt(prompt)}{reason}; "
            f"the nearest known actions are {nearest_captions}; "
            "give one that `sample --list` prints, or add --allow-nearest (allow_nearest=True) to get the first"
        )

    def _list_nearest_captions(self, scores: Sequence[PromptScores]) -> list[str]:
        ranked_scores = [
            [score.restrict_to(indices) for indices in _rank_actions(self._actions, score)[:_LISTED_ACTION_COUNT]]
            for score in scores
        ]
        return [self.get_caption(action_scores) for action_scores in zip(*ranked_scores, strict=False)]

    def substitute_unknown_prompt(self, prompt: str, scores: Sequence[PromptScores]) -> str:
        """Return `prompt` if it is known. Otherwise warn, and return the caption of the nearest action."""
        try:
            self.restrict_to_actions(prompt, scores)
        except InputError:
            caption = self._list_nearest_captions(scores)[0]
            message = f'this model does not know {_quote_prompt(prompt)}; it shows the nearest action, "{caption}"'
            warnings.warn(message, UnfamiliarPrompt, stacklevel=2)
            return caption
        return prompt


def _rank_actions(actions: Sequence[Sequence[int]], scores: PromptScores) -> list[Sequence[int]]:
    """Return the example indices of the `actions` that have a finite score, in descending order of their best score."""
    match_scores = scores.match_scores.tolist()
    best_scores = [max(match_scores[index] for index in indices) for indices in actions]
    ranks = sorted(range(len(actions)), key=lambda index: -best_scores[index])
    return [actions[index] for index in ranks if best_scores[index] > -torch.inf]


def _quote_prompt(prompt: str) -> str:
    single_line = " ".join(prompt.split())
    return f'"{single_line[:_MAX_QUOTED_CHARACTERS]}{"..." if len(single_line) > _MAX_QUOTED_CHARACTERS else ""}"'

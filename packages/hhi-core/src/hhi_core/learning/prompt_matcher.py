"""Rule-based matching of a prompt to a closed set of actions. docs/prompts.md describes the rules."""

from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass

from hhi_core.datasets.caption_keys import normalize_caption
from hhi_core.learning.clauses import split_clauses
from hhi_core.learning.prompt_lexicon import Lexicon, Term
from hhi_core.learning.prompt_parser import PARTNER, ParsedPrompt, iter_clause_splits, parse_prompt


@dataclass(frozen=True)
class KnownAction:
    """An action that a model can generate, and the concepts that select it."""

    name: str
    cues: tuple[str, ...]
    """A prompt has to name every concept of one cue. Concepts are separated by spaces."""
    weak_cues: tuple[str, ...]
    """Cues made of common verbs, whose meaning even a minor or unlisted word can change."""
    allowed_concepts: str
    """The only concepts that a matching prompt may name, separated by spaces."""
    solo: bool = False
    """Whether one person can perform it alone, so that a prompt naming one person implies no partner."""
    example_indices: tuple[int, ...] = ()
    """The indices of its training captions among the checkpoint's examples."""
    is_reaction: bool = False
    """Whether it takes precedence over two single-person actions, as in "one punches and the other ducks"."""


@dataclass(frozen=True)
class MatcherConfig:
    """The actions and lexicon that a checkpoint stores. `tools/build_prompt_matcher.py` builds them."""

    person_count: int
    actions: tuple[KnownAction, ...]
    lexicon: dict[str, str]
    """For each set of tags, separated by spaces, its words and phrases, separated by commas."""
    base_forms: dict[str, str]
    clause_actions: tuple[KnownAction, ...] = ()
    """The single-person actions X and Y of "one person X while the other Y"."""


@dataclass(frozen=True)
class ClauseMatch:
    """The words that describe one person, and the single-person actions that match them equally well."""

    text: str
    actions: tuple[KnownAction, ...]


@dataclass(frozen=True)
class PromptMatch:
    """The result of matching one prompt."""

    actions: tuple[KnownAction, ...]
    """The actions that match the prompt equally well. Empty if it is unknown, or if it has `clauses`."""
    reason: str = ""
    """The reason for rejecting the prompt, if there is a single cause."""
    clauses: tuple[ClauseMatch, ...] = ()
    """The match of each person, if the prompt asks for two single-person actions."""

    @property
    def alternatives(self) -> list[tuple[KnownAction, ...]]:
        """The matching actions of each clause, or of the whole prompt if it has no clauses."""
        return [clause.actions for clause in self.clauses] or [self.actions]

    @property
    def is_known(self) -> bool:
        """Whether the whole prompt, or each of its clauses, matches an action."""
        return all(self.alternatives)


def _find_unexplained_terms(action: KnownAction, terms: Sequence[Term]) -> list[Term]:
    allowed_concepts = set(action.allowed_concepts.split())
    return [term for term in terms if allowed_concepts.isdisjoint(term.concepts)]


def _get_longest_cue_size(cues: Sequence[str], prompt: ParsedPrompt) -> int:
    """Return the number of concepts in the longest of `cues` that `prompt` has, or 0."""
    concept_sets = (set(cue.split()) for cue in cues)
    return max(
        (len(cue - {PARTNER}) for cue in concept_sets if cue <= prompt.concepts - prompt.negated_concepts), default=0
    )


def _match_actions(
    actions: Sequence[KnownAction], parsed_prompt: ParsedPrompt, lone_person_reason: str = ""
) -> PromptMatch:
    """Return the best of `actions` for `parsed_prompt`. A non-empty `lone_person_reason` rejects `solo` actions."""
    actions_by_rank: dict[tuple[int, ...], list[KnownAction]] = defaultdict(list)
    reasons: dict[int, str] = {}
    for action in actions:
        if not (cue_size := _get_longest_cue_size(action.cues + action.weak_cues, parsed_prompt)):
            continue
        minor_terms = _find_unexplained_terms(action, parsed_prompt.minor_terms)
        unexplained_terms = _find_unexplained_terms(action, parsed_prompt.major_terms)
        is_weak = not _get_longest_cue_size(action.cues, parsed_prompt)
        if is_weak:
            unexplained_terms += minor_terms
        if unexplained_terms:
            quoted_words = ", ".join(dict.fromkeys(f'"{term.text}"' for term in unexplained_terms[:3]))
            reasons.setdefault(len(unexplained_terms), f"no known action combines {quoted_words} with the rest")
        elif action.solo and lone_person_reason:
            reasons[0] = lone_person_reason
        else:
            actions_by_rank[-len(minor_terms), cue_size, not is_weak].append(action)
    if actions_by_rank:
        return PromptMatch(tuple(actions_by_rank[max(actions_by_rank)]))
    return PromptMatch((), reasons[min(reasons)] if reasons else "")


def _build_clause_match(clauses: Sequence[ClauseMatch]) -> PromptMatch:
    """Return the match of two people's `clauses`, with a reason if one of them is unknown."""
    reasons = [
        f"what the {ordinal} person does is not one of its single-person actions"
        for ordinal, clause in zip(("first", "second"), clauses, strict=True)
        if not clause.actions
    ]
    return PromptMatch((), reasons[0] if reasons else "", tuple(clauses))


def _is_interaction(prompt: str, pair_match: PromptMatch, clause_match: PromptMatch) -> bool:
    """Return whether `prompt`, which has a clause for each person, asks for the two-person action of `pair_match`."""
    if not pair_match.is_known:
        return False
    is_reaction = any(action.is_reaction for action in pair_match.actions)
    if not clause_match.is_known:
        # A `solo` action shows both people doing the same, so it would ignore the unknown clause.
        is_symmetric = all(action.solo for action in pair_match.actions) and not is_reaction
        return not (is_symmetric and any(clause_match.alternatives))
    first_actions, second_actions = clause_match.alternatives
    return (is_reaction or first_actions == second_actions) and len(split_clauses(prompt)) == 1


class PromptMatcher:
    """Matches prompts to the actions of a `MatcherConfig`."""

    def __init__(self, config: MatcherConfig, captions: Sequence[str] = ()) -> None:
        """`captions` are the training captions and clauses that `example_indices` refer to."""
        self.config = config
        lexicon = {entry: tags.split() for tags, entries in config.lexicon.items() for entry in entries.split(",")}
        self._lexicon = Lexicon(lexicon, config.base_forms)
        self._action_by_caption, self._action_by_clause = (
            {normalize_caption(captions[index]): action for action in actions for index in action.example_indices}
            for actions in (config.actions, config.clause_actions)
        )

    def match(self, prompt: str) -> PromptMatch:
        """Return the actions that best match `prompt`, or no action and the reason for rejecting it."""
        if action := self._action_by_caption.get(normalize_caption(prompt)):
            return PromptMatch((action,))
        parsed_prompt = parse_prompt(prompt, self._lexicon)
        expected_count = self.config.person_count
        person_count = parsed_prompt.person_count or expected_count
        count_reason = f"it always shows {expected_count} {'person' if expected_count == 1 else 'people'}"
        pair_match = (
            PromptMatch((), count_reason)
            if person_count > expected_count
            else _match_actions(self.config.actions, parsed_prompt, count_reason * (person_count < expected_count))
        )
        if not self.config.clause_actions:
            return pair_match
        clause_match = self._match_separate_clauses(prompt)
        if clause_match is not None and not _is_interaction(prompt, pair_match, clause_match):
            return clause_match
        if pair_match.is_known or parsed_prompt.has_person_object or person_count > expected_count:
            return pair_match
        if not (shared_actions := _match_actions(self.config.clause_actions, parsed_prompt).actions):
            return pair_match
        if person_count < expected_count:
            return PromptMatch((), f'{count_reason}; add what the other does, as in "... while the other stands still"')
        return _build_clause_match([ClauseMatch(prompt, shared_actions)] * 2)

    def _match_separate_clauses(self, prompt: str) -> PromptMatch | None:
        """Match `prompt` as two clauses about one person each. Return None if it does not have that form."""
        if len(texts := split_clauses(prompt)) == 2:
            return _build_clause_match([self._match_predicate(text) for text in texts])
        for texts in iter_clause_splits(prompt):
            parsed_clauses = [parse_prompt(text, self._lexicon) for text in texts]
            if all(clause.person_count == 1 and clause.has_person_subject for clause in parsed_clauses):
                actions = [_match_actions(self.config.clause_actions, clause).actions for clause in parsed_clauses]
                if any(actions):
                    return _build_clause_match([*map(ClauseMatch, texts, actions, strict=True)])
        return None

    def _match_predicate(self, text: str) -> ClauseMatch:
        """Match `text`, a clause without its subject, to the single-person actions."""
        if action := self._action_by_clause.get(normalize_caption(text)):
            return ClauseMatch(text, (action,))
        parsed_clause = parse_prompt(f"one person {text}", self._lexicon)
        is_alone = parsed_clause.person_count == 1
        return ClauseMatch(text, _match_actions(self.config.clause_actions, parsed_clause).actions if is_alone else ())

"""A shallow parser of English prompts: which concepts a prompt asks for, and how many people it names."""

import re
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from itertools import groupby, islice, pairwise

from hhi_core.learning.prompt_lexicon import END_OF_TEXT, Lexicon, Term, split_words

UNKNOWN_WORD = "unknown_word"
"""The concept of an unlisted word that may change the action, such as its object."""
UNKNOWN_VERB = "unknown_verb"
PARTNER = "partner"
"""The concept of a person who is named after the first verb."""
OBJECT_TAG = "prop"
_MIN_GROUP_SIZE = 3
_CLAUSE_CONNECTIVES = (",", "while", "whilst", "as", "and", "but", "whereas", "meanwhile", "when")
_MAX_CLAUSE_SPLITS = 8
_UNCOUNTED_PEOPLE = ("one", "second", "seconds", "each other", "one another")
_AGENT_SUFFIXES = ("er", "or", "ist", "ian", "man")
"""The suffixes of an unlisted word that may name a person."""


@dataclass
class ParsedPrompt:
    """The terms, concepts and person count extracted from a prompt."""

    major_terms: list[Term] = field(default_factory=list)
    """A matching action must allow one concept of each of these terms."""
    minor_terms: list[Term] = field(default_factory=list)
    """Terms that an action must allow only if it is matched by a weak cue."""
    concepts: set[str] = field(default_factory=set)
    """The concepts that can satisfy a cue."""
    negated_concepts: set[str] = field(default_factory=set)
    person_count: int | None = None
    """The number of people, or None if the prompt does not specify it."""
    may_name_partner: bool = False
    has_person_subject: bool = False
    """Whether the prompt has a predicate, and names a person before it."""
    has_person_object: bool = False
    """Whether the prompt names a person after its first verb."""


def _starts_clause(term: Term) -> bool:
    """Return whether `term`, after "before" or the like, starts another action: "hugging" or "they hug"."""
    return not term.determiner and (term.is_person or (bool(term.concepts) and not term.is_function_word))


def _remove_background_clauses(terms: Sequence[Term], parsed_prompt: ParsedPrompt) -> list[Term]:
    """Remove asides ("after the fight") and negated clauses, adding the latter to `parsed_prompt.negated_concepts`."""
    main_terms: list[Term] = []
    skipped_clause = None
    for term, next_term in pairwise([*terms, END_OF_TEXT]):
        starts_subject = skipped_clause == "aside" and not main_terms and (term.is_person or term.number is not None)
        if "boundary" in term.tags or starts_subject:
            skipped_clause = None
        if skipped_clause == "negation":
            parsed_prompt.negated_concepts |= term.concepts
        elif skipped_clause == "aside":
            if term.is_person:
                parsed_prompt.concepts.add(PARTNER)
        elif "negation" in term.tags:
            skipped_clause = "negation"
        elif "aside" in term.tags and not term.concepts and _starts_clause(next_term):
            main_terms.append(Term(term.text, frozenset({"boundary"})))
        elif "aside" in term.tags:
            skipped_clause = "aside"
            if term.concepts:
                main_terms.append(Term(term.text, term.concepts))
        elif main_terms or "boundary" not in term.tags:
            main_terms.append(term)
    return main_terms


def _find_predicate(terms: Sequence[Term]) -> int:
    """Return the index of the first of `terms` after the subject."""
    has_person = False
    for index, (term, next_term) in enumerate(pairwise([*terms, END_OF_TEXT])):
        # "two tennis players", but not "pull each other" or "two people pull one another".
        is_modifier = next_term.is_person and not next_term.determiner and (index > 0 or bool(term.determiner))
        is_imperative = index == 0 and term.is_unlisted and not term.determiner and bool(next_term.determiner)
        if term.is_person or "boundary" in term.tags:
            has_person = term.is_person
        elif has_person and (term.number is not None or term.text == "of" or len(term.text) == 1):
            has_person = term.text != "of"
        elif has_person or is_imperative or (not is_modifier and (term.concepts or "simile" in term.tags)):
            return index
    return len(terms)


def _classify_unlisted_term(
    term: Term, previous_term: Term, next_term: Term, context: str | None, parsed_prompt: ParsedPrompt
) -> None:
    """Infer from its position whether the unlisted `term` is a verb, a person, scenery or an object."""
    if len(term.text) == 1 or (next_term.is_person and not next_term.determiner and term.determiner):
        return
    if not term.determiner and ("boundary" in previous_term.tags or previous_term.is_person):
        # "and then X" and a final "and X" are further actions. Another verb may only reword the cue's.
        is_further_action = previous_term.text in ("then", "while") or (
            previous_term.text == "and" and next_term is END_OF_TEXT
        )
        (parsed_prompt.major_terms if is_further_action else parsed_prompt.minor_terms).append(
            Term(term.text, frozenset({UNKNOWN_VERB}))
        )
    elif term.text.removesuffix("s").endswith(_AGENT_SUFFIXES) and context != "simile":
        parsed_prompt.may_name_partner = True
    elif context != "locative":
        parsed_prompt.minor_terms.append(Term(term.text, frozenset({UNKNOWN_WORD})))


def _parse_predicate(subject: Sequence[Term], predicate: Sequence[Term], parsed_prompt: ParsedPrompt) -> None:
    context = None
    padded_terms = [subject[-1] if subject else END_OF_TEXT, *predicate, END_OF_TEXT]
    for previous_term, term, next_term in zip(padded_terms, padded_terms[1:], padded_terms[2:], strict=False):
        if term.is_unlisted:
            _classify_unlisted_term(term, previous_term, next_term, context, parsed_prompt)
        elif term.is_person and context == "simile":
            parsed_prompt.minor_terms.append(Term(term.text, term.concepts | {UNKNOWN_WORD}))
        elif term.is_person and "group" not in term.tags and previous_term.text != "for":
            parsed_prompt.concepts.add(PARTNER)
        elif (term.number or 0) > 1 and OBJECT_TAG in next_term.tags:
            parsed_prompt.major_terms.append(Term(f"{term.text} {next_term.text}", frozenset()))
        elif term.concepts and not term.is_function_word:
            is_minor = "minor" in term.tags or (context == "locative" and OBJECT_TAG in term.tags)
            (parsed_prompt.minor_terms if is_minor else parsed_prompt.major_terms).append(term)
        if context_tags := term.tags & {"locative", "simile"}:
            context = min(context_tags)
        elif "boundary" in term.tags or term.text in ("with", "on"):
            context = None


def _count_people_in_phrase(terms: Sequence[Term]) -> int | None:
    """Return the minimum number of people in the noun phrase `terms`, or None if it is unspecified."""
    person_count = next((term.number for term in terms if term.number), None)
    nouns = [term for term in terms if term.is_person] or [term for term in terms if term.is_unlisted]
    if not nouns:
        return person_count
    tags = frozenset().union(*(term.tags for term in nouns))
    is_plural = "people" in nouns[-1].tags or re.search(r"[^su]s$", nouns[-1].text) is not None
    if "pair" in tags:
        return 2 * (person_count or (2 if is_plural and "pair" in nouns[-1].tags else 1))
    if person_count or "pronoun" in tags:
        return person_count
    if "group" in nouns[-1].tags or ("group" in tags and is_plural):
        return _MIN_GROUP_SIZE
    if is_plural:
        return 2
    return 1 if tags or terms[0].determiner else None


def _count_people(subject: Sequence[Term], predicate: Sequence[Term], has_partner: bool) -> int | None:
    noun_phrases = (list(terms) for _, terms in groupby(subject, lambda term: "boundary" in term.tags))
    person_counts = [person_count for person_count in map(_count_people_in_phrase, noun_phrases) if person_count]
    # "two people, a man and a woman" names the same people twice.
    subject_count = (
        person_counts[0]
        if len(person_counts) > 2 and person_counts[0] == sum(person_counts[1:])
        else sum(person_counts)
    )
    for index, (previous_term, term) in enumerate(pairwise([END_OF_TEXT, *predicate])):
        nouns = [
            later_term.text for later_term in predicate[index + 1 : index + 3] if later_term.tags & {"person", "people"}
        ]
        if (term.number or 0) > 1 and nouns and nouns[0] not in _UNCOUNTED_PEOPLE:
            # "a handshake between two friends" has no subject of its own.
            return (term.number or 0) + (subject_count if previous_term.text not in ("between", "of", "by") else 0)
        if "group" in term.tags and (term.text in ("third", "fourth") or previous_term.text == "with"):
            return max(subject_count + 1, _MIN_GROUP_SIZE)
    return max(subject_count, 2) if has_partner else subject_count or None


def iter_clause_splits(prompt: str) -> Iterator[tuple[str, str]]:
    """Yield the text before and after each of the first few commas and conjunctions of `prompt`."""
    # At the start of a clause, "her" is a determiner and not a second person.
    words = [
        "the" if word == "her" and previous_word in _CLAUSE_CONNECTIVES else word
        for previous_word, word in pairwise([",", *split_words(prompt)])
    ]
    split_indices = (index for index, word in enumerate(words) if word in _CLAUSE_CONNECTIVES)
    for index in islice(split_indices, _MAX_CLAUSE_SPLITS):
        yield " ".join(words[:index]), " ".join(words[index + 1 :])


def parse_prompt(prompt: str, lexicon: Lexicon) -> ParsedPrompt:
    """Split `prompt` into subject and predicate with `lexicon`, and extract its concepts and person count."""
    parsed_prompt = ParsedPrompt()
    terms = _remove_background_clauses(lexicon.split_terms(prompt), parsed_prompt)
    subject_length = _find_predicate(terms)
    subject = terms[:subject_length]
    predicate = terms[subject_length:]
    parsed_prompt.concepts.update(*(term.concepts for term in terms))
    parsed_prompt.minor_terms += [term for term in subject if term.concepts and not term.is_function_word]
    _parse_predicate(subject, predicate, parsed_prompt)
    parsed_prompt.has_person_subject = bool(predicate) and any(term.is_person or term.is_unlisted for term in subject)
    parsed_prompt.has_person_object = PARTNER in parsed_prompt.concepts
    parsed_prompt.person_count = _count_people(subject, predicate, parsed_prompt.has_person_object)
    # "his arm" and "the reveller" may be a partner's arm and a partner, but are no evidence of a second person.
    if parsed_prompt.may_name_partner or any(term.determiner in ("his", "her") for term in predicate):
        parsed_prompt.concepts.add(PARTNER)
    return parsed_prompt

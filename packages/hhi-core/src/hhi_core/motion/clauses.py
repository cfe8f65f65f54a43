"""Captions of the form "one person X while the other Y", which give each person a clause."""

import re

_CLAUSE_PATTERN = re.compile(r"one person (.+?),? while the other (?:person |one )?(.+?)\.?", re.IGNORECASE)


def split_clauses(caption: str) -> tuple[str, ...]:
    """Return the clauses X and Y of `caption` without their subjects, or only `caption` if it has another form."""
    match = _CLAUSE_PATTERN.fullmatch(" ".join(caption.split()))
    return match.groups() if match else (caption,)


def join_clauses(first_clause: str, second_clause: str) -> str:
    """Return the caption in which person 0 performs `first_clause` and person 1 performs `second_clause`."""
    return f"one person {first_clause} while the other {second_clause}"

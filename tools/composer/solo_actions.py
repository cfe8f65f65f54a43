"""The single-person actions, the captions of their pairs, and the combinations that are withheld from training."""

import tomllib
from pathlib import Path
from typing import Any

SOLO_PATH = Path(__file__).with_name("solo.toml")
WITHHELD_OFFSETS = (3, 10, 16)
"""A combination is withheld if its actions are this far apart, cyclically, in the sorted names.

Of 32 actions, that withholds 5 partners of each: 80 of the 496 combinations.
"""


def load_solo_actions() -> dict[str, dict[str, Any]]:
    """Return the tables of solo.toml by action name."""
    return tomllib.loads(SOLO_PATH.read_text(encoding="utf-8"))


def list_withheld_combinations() -> list[tuple[str, str]]:
    """Return the (person 0, person 1) action names that no training clip pairs. Both orders of each are listed."""
    names = sorted(load_solo_actions())
    return sorted(
        {
            (name, names[(index + sign * offset) % len(names)])
            for index, name in enumerate(names)
            for offset in WITHHELD_OFFSETS
            for sign in (1, -1)
        }
    )


def format_pair_caption(first_phrase: str, second_phrase: str) -> str:
    """Return the caption of a pair in which person 0 does `first_phrase` and person 1 `second_phrase`."""
    return f"one person {first_phrase} while the other {second_phrase}"

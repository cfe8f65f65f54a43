"""File naming: the suffix selects the format, and NAME_a, NAME_b hold the people of the clip NAME."""

from pathlib import Path
from string import ascii_lowercase

from hhi_core.motion.shape import FAMILY_NAMES, ModelFamily

SMPL_SUFFIXES: dict[str, ModelFamily] = {f".{family}.npz": family for family in FAMILY_NAMES}
PER_PERSON_SUFFIXES = (".bvh", ".vrma", *SMPL_SUFFIXES)
"""The writable formats that hold one person in a file."""


def get_suffix(path: Path) -> str:
    """Return the lower-case suffix of `path`. Only SMPL formats have a double suffix, such as .smplx.npz."""
    return next((suffix for suffix in SMPL_SUFFIXES if path.name.lower().endswith(suffix)), path.suffix.lower())


def get_stem(path: Path) -> str:
    """Return the file name of `path` without the suffix that `get_suffix` returns."""
    return path.name[: len(path.name) - len(get_suffix(path))]


def append_stem_tag(path: Path, tag: str) -> Path:
    """Return `path` with an underscore and `tag` inserted before the suffix."""
    stem = get_stem(path)
    return path.with_name(f"{stem}_{tag}{path.name[len(stem) :]}")


def format_person_label(person_index: int) -> str:
    """Return the label of `person_index` in the sequence a, b, ..., z, aa, ab, ..."""
    quotient, letter_index = divmod(person_index, len(ascii_lowercase))
    return (format_person_label(quotient - 1) if quotient else "") + ascii_lowercase[letter_index]

from .character import Character, load_character
from .character_set import CharacterSet, CharacterSources, load_characters
from .rig import CHARACTER_SUFFIXES, MAX_CHARACTER_MEGABYTES

__all__ = [
    "CHARACTER_SUFFIXES",
    "MAX_CHARACTER_MEGABYTES",
    "Character",
    "CharacterSet",
    "CharacterSources",
    "load_character",
    "load_characters",
]

"""`CharacterSet`: the characters that play the people of a clip."""

from collections.abc import Sequence
from dataclasses import dataclass

from hhi_core.body import Body, BodyBinder, BodySource, dress
from hhi_core.characters.character import Character, load_character
from hhi_core.files import PathLike
from hhi_core.motion import Motion
from hhi_core.settings import require


@dataclass(frozen=True, eq=False)
class CharacterSet(BodyBinder):
    """One character for each person, in order, or a single one for everybody.

    The functions of `hhi_core.viewer` accept it as `body`.
    """

    characters: tuple[Character, ...]
    source_body: BodySource | None = None
    """The body on which the contacts of a clip are found; by default the open body."""

    def assign(self, person_count: int) -> tuple[Character, ...]:
        """Return the character of each of `person_count` people."""
        if len(self.characters) == 1:
            return self.characters * person_count
        require(
            person_count <= len(self.characters),
            f"the clip has {person_count} people but there are {len(self.characters)} characters; "
            "give one for each person, or one for everybody",
        )
        return self.characters[:person_count]

    def retarget(self, motion: Motion, *, keep_contacts: bool = True) -> Motion:
        """Return `motion` on the standard skeleton, with the bone lengths of the characters.

        Without `keep_contacts`, only the rotations and the scaled root motion are copied.
        """
        from hhi_core.characters.retargeting import retarget_to_characters

        characters = self.assign(motion.num_people)
        return retarget_to_characters(*dress(motion, self.source_body), characters, keep_contacts=keep_contacts)

    def bind(self, motion: Motion) -> tuple[Motion, list[Body]]:
        """Return the retargeted `motion`, and each person's character as a body."""
        return self.retarget(motion), [character.body for character in self.assign(motion.num_people)]


CharacterSources = PathLike | Character | Sequence[PathLike | Character] | CharacterSet
"""Character files or loaded characters."""


def load_characters(characters: CharacterSources, mapping: PathLike | None = None) -> CharacterSet:
    """Load `characters`: one for each person, or a single one for everybody. See `load_character` for `mapping`."""
    if isinstance(characters, CharacterSet):
        return characters
    sources = [characters] if isinstance(characters, str) or not isinstance(characters, Sequence) else characters
    require(bool(sources), "characters is empty; give a character file for each person, or leave it out")
    loaded = {
        source: source if isinstance(source, Character) else load_character(source, mapping)
        for source in dict.fromkeys(sources)
    }
    return CharacterSet(tuple(loaded[source] for source in sources))

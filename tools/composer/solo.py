"""Compose the single-person actions of solo.toml, and pair them side by side."""

from collections.abc import Iterator
from dataclasses import replace
from functools import cached_property

import numpy as np

from hhi_core.motion import X_AXIS, Motion, merge_people

from .cycles import sample_motion
from .engine import compose_clip
from .recipes import load_common_segments, parse_recipe
from .solo_actions import format_pair_caption, list_withheld_combinations, load_solo_actions
from .sources import Sources

FRAME_COUNT = 120
SEPARATION_RANGE = (1.9, 2.1)
"""How far person 1 is to the left of person 0, in metres. Both face +z, so that their paths do not cross."""
CLIPS_PER_COMBINATION = 2
_COMPOSING_SEPARATION = 4.0


class FreePairs:
    """Pairs of independent single-person actions. Each action is composed once, when the first pair is requested."""

    def __init__(self, sources: Sources) -> None:
        self.sources = sources
        self.actions = load_solo_actions()

    def compose_variations(self, name: str) -> list[Motion]:
        """Return two one-person clips of the action `name` that start at the origin."""
        role = {key: value for key, value in self.actions[name].items() if key != "phrases"}
        # The engine composes two people, so each variation is one of them.
        table = {
            "captions": self.actions[name]["phrases"],
            "frames": FRAME_COUNT,
            "event": 0,
            "both": role,
            "actor": {"position": [0, 0]},
            "partner": {"position": [_COMPOSING_SEPARATION, 0]},
        }
        prototype = parse_recipe(name, table, load_common_segments()).prototypes[0]
        pair, _ = compose_clip(prototype, self.sources, np.random.default_rng(0))
        pair = sample_motion(pair, np.linspace(0, pair.num_frames - 1, FRAME_COUNT))
        return [pair.select(0), pair.select(1).moved(shift=-_COMPOSING_SEPARATION * X_AXIS)]

    @cached_property
    def variations(self) -> dict[str, list[Motion]]:
        """The one-person clips of each action."""
        return {name: self.compose_variations(name) for name in self.actions}

    def format_captions(self, first_name: str, second_name: str) -> list[str]:
        """Return the captions of a pair: the canonical one first, and then one for each further phrase."""
        phrase_lists = [self.actions[name]["phrases"] for name in (first_name, second_name)]
        return [
            format_pair_caption(*(phrases[index % len(phrases)] for phrases in phrase_lists))
            for index in range(max(map(len, phrase_lists)))
        ]

    def build_pair(self, first_name: str, second_name: str, variation_index: int, separation: float) -> Motion:
        """Return person 0 doing the action `first_name`, and `separation` metres away person 1 doing `second_name`."""
        first_person = self.variations[first_name][variation_index]
        second_person = self.variations[second_name][1 - variation_index].moved(shift=separation * X_AXIS)
        captions = self.format_captions(first_name, second_name)
        return replace(merge_people([first_person, second_person]), captions=captions)

    def iter_clips(self, first_name: str) -> Iterator[tuple[str, Motion]]:
        """Yield the name and the motion of each clip in which person 0 does `first_name`.

        A withheld combination is in no training or validation clip. One of them gives the test clip.
        """
        withheld_names = [second for first, second in list_withheld_combinations() if first == first_name]
        rng = np.random.default_rng(list(self.actions).index(first_name))
        for second_name in self.actions:
            if second_name not in withheld_names:
                for index in range(CLIPS_PER_COMBINATION):
                    separation = rng.uniform(*SEPARATION_RANGE)
                    yield f"{second_name}_{index}", self.build_pair(first_name, second_name, index, separation)
        test_name = str(rng.choice(withheld_names))
        yield f"composed_test_{test_name}", self.build_pair(first_name, test_name, 0, rng.uniform(*SEPARATION_RANGE))

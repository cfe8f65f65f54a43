"""An infinite iterator of short `Motion` blocks, whose prompt and mode can be changed."""

import threading
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from typing import Self

from hhi_core.constraints import TargetSteering, parse_position
from hhi_core.features import Features, Layout, RestJoints
from hhi_core.motion import Motion
from intercmdm.config import Mode
from intercmdm.masks import MaskSpec
from intercmdm.recentering import offset_heights
from intercmdm.rollout import Rollout
from intercmdm.sampler import Condition


@dataclass(frozen=True)
class StreamPrompt:
    """A validated prompt: its caption, its text condition and a function that sets a block's provenance."""

    caption: str
    condition: Condition
    add_provenance: Callable[[Motion], Motion]


class Stream:
    """An infinite iterator of motion blocks. All blocks have the same rest joints.

    Assigning `prompt`, `mode` or `target`, from any thread, takes effect at the next block. An invalid value raises
    `InputError` and leaves the stream unchanged.
    """

    def __init__(
        self,
        rollout: Rollout,
        layout: Layout,
        encode_prompt: Callable[[str], StreamPrompt],
        build_mask: Callable[[Mode], MaskSpec],
        prompt: str,
        mode: Mode,
    ) -> None:
        self._rollout = rollout
        self._layout = layout
        self._encode_prompt = encode_prompt
        self._build_mask = build_mask
        self._steering = TargetSteering()
        self._target: tuple[float, float] | None = None
        self._lock = threading.Lock()
        self._blocks: Iterator[Features] | None = None
        self._rest_joints: RestJoints | None = None
        self.mode = mode
        self.prompt = prompt
        self.last_mode = mode
        """The mode of the most recently returned block."""

    @property
    def prompt(self) -> str:
        """The caption of the current prompt."""
        return self._prompt.caption

    @prompt.setter
    def prompt(self, prompt: str) -> None:
        with self._lock:
            self._prompt = self._encode_prompt(prompt)
            self._blocks = None

    @property
    def mode(self) -> Mode:
        """The attention mode of the next block."""
        return self._mask.mode

    @mode.setter
    def mode(self, mode: Mode) -> None:
        with self._lock:
            self._mask = self._build_mask(mode)
            self._blocks = None

    @property
    def target(self) -> tuple[float, float] | None:
        """The position (x, z) to which the midpoint of the pair is steered, and where it then stays; or None."""
        return self._target

    @target.setter
    def target(self, position: Sequence[float] | None) -> None:
        self._target = None if position is None else parse_position(position)

    def __iter__(self) -> Self:
        return self

    def __next__(self) -> Motion:
        with self._lock:
            # A generator cannot resume after an exception, so it is stored again only after it has yielded.
            blocks = self._blocks or self._rollout.iter_features(self._prompt.condition, self._mask)
            self._blocks = None
            features = next(blocks)
            self._blocks = blocks
            floor_height = self._rollout.floor_height
            self.last_mode = self.mode
            assert floor_height is not None
            tracks = self._layout.features_to_tracks(offset_heights(features, -floor_height, self._layout)[0]).cpu()
            if self._rest_joints is None:
                self._rest_joints = self._layout.tracks_to_motion(tracks).rest_joints
            block = self._layout.tracks_to_motion(tracks, [self._prompt.caption], self._rest_joints)
            return self._prompt.add_provenance(self._steering.steer_block(block, self._target))

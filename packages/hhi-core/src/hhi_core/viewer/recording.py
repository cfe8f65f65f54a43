"""The part of a live stream that can be downloaded, in bounded memory."""

import threading
from collections import deque

from hhi_core.motion.clip import Motion, concatenate_motions
from hhi_core.settings import require

RECENT_SECONDS = 30
MAX_RECORDING_SECONDS = 600


class TakeRecorder:
    """A thread-safe store of the take: the last recording or, if there is none, the last `RECENT_SECONDS`."""

    def __init__(self) -> None:
        self.is_recording = False
        self._has_recording = False
        self._blocks: deque[Motion] = deque()
        self._latest_block: Motion | None = None
        self._seconds = 0.0
        self._lock = threading.Lock()

    def add_block(self, block: Motion) -> None:
        """Add the stream's next `block`. A recording stops when it reaches `MAX_RECORDING_SECONDS`."""
        with self._lock:
            self._latest_block = block
            if self._has_recording and not self.is_recording:
                return
            self._blocks.append(block)
            self._seconds += block.seconds
            while not self._has_recording and self._seconds - self._blocks[0].seconds >= RECENT_SECONDS - 1e-6:
                self._seconds -= self._blocks.popleft().seconds
            self.is_recording &= self._seconds < MAX_RECORDING_SECONDS - 1e-6

    def set_recording(self, is_recording: bool) -> None:
        """Stop recording, or start a recording that replaces the take. It starts with the block that is playing."""
        with self._lock:
            if is_recording and not self.is_recording:
                self._blocks = deque([self._latest_block] if self._latest_block else [])
                self._seconds = sum(block.seconds for block in self._blocks)
                self._has_recording = True
            self.is_recording = is_recording

    def describe_take(self) -> str:
        """Return the kind and the duration of the take, such as "the last 30.0 s"."""
        return f"{self._seconds:.1f} s recorded" if self._has_recording else f"the last {self._seconds:.1f} s"

    def build_take(self) -> Motion:
        """Return the take as one clip."""
        with self._lock:
            blocks = list(self._blocks)
        require(bool(blocks), "the stream has no frames yet; try again in a moment")
        return concatenate_motions(blocks)

"""An HTTP server for a page that plays a stream during generation, and steers, pauses and records it.

The page polls for each block, so a client that disconnects or stops reading blocks only its own request.
"""

import json
import secrets
import threading
import warnings
from collections import deque
from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any, Literal, Protocol, get_args

import numpy as np

from hhi_core.body import Body, load_open_body
from hhi_core.errors import InputError
from hhi_core.motion import Motion
from hhi_core.viewer.local_server import MAX_JSON_BYTES, TIMEOUT_SECONDS, LocalServer, Request, Response
from hhi_core.viewer.packing import SharedMeshStore, pack_person
from hhi_core.viewer.page import PageAssets, build_page_html, format_attribution
from hhi_core.viewer.recording import TakeRecorder

TakeFormat = Literal["glb", "bvh", "mp4", "npz"]
TakeWriter = Callable[[Motion, Path], Sequence[Path]]
"""A function that writes a take to a path, in the format of its suffix, and returns the written files."""

_BLOCK_BUFFER_SIZE = 8
_PAGE_ASSETS = PageAssets("hhi_core.viewer", "live.html", ("live.js",), ("requests.js",), is_served=True)


class ControllableStream(Protocol):
    """A motion stream whose prompt and mode can be changed during generation."""

    prompt: str
    mode: Any
    target: Any


def apply_stream_update(stream: ControllableStream, request: bytes | str) -> str:
    """Apply `request`, a JSON object with any of `prompt`, `mode` and `target`, to `stream`. Return any warnings."""
    changes = None
    with suppress(ValueError, RecursionError):
        changes = json.loads(request)
    if not isinstance(changes, dict) or not changes or changes.keys() - {"prompt", "mode", "target"}:
        raise InputError('a change must be a JSON object such as {"prompt": "they dance", "mode": "simultaneous"}')
    with warnings.catch_warnings(record=True, action="always") as caught_warnings:
        # The prompt is set last, because setting it again would restart it.
        previous_values = {name: getattr(stream, name) for name in changes if name != "prompt"}
        try:
            for attribute_name in sorted(changes, key=lambda name: name == "prompt"):
                setattr(stream, attribute_name, changes[attribute_name])
        except InputError:
            for attribute_name, previous_value in previous_values.items():
                setattr(stream, attribute_name, previous_value)
            raise
    return " ".join(str(warning.message) for warning in caught_warnings)


@dataclass(frozen=True)
class _ControlUpdate:
    is_paused: bool | None = None
    is_recording: bool | None = None


@dataclass(frozen=True)
class _TakeRequest:
    format: TakeFormat


class LiveViewServer(LocalServer):
    """The HTTP server of the live view.

    Within `start_background_server`, the caller passes each block to `publish_block` in real time, and then calls
    `wait_while_paused`. `modes` maps each mode to its description. `body` is resized to each person. Without
    `write_take`, the page offers no download format.
    """

    def __init__(
        self,
        stream: ControllableStream,
        modes: Mapping[str, str],
        example_prompts: Sequence[str],
        host: str = "127.0.0.1",
        port: int = 0,
        body: Body | None = None,
        write_take: TakeWriter | None = None,
    ) -> None:
        self._body = body or load_open_body()
        self._mesh_store = SharedMeshStore()
        self._mesh_store.add_body(self._body)
        super().__init__(host, port)
        self.page_html = build_page_html(_PAGE_ASSETS, [], SharedMeshStore()).encode()
        self._stream = stream
        self._stream_lock = threading.Lock()
        self._write_take = write_take
        self._session_id = secrets.token_hex(8)
        self._session = {
            "arrays": self._mesh_store.arrays,
            "modes": dict(modes),
            "examplePrompts": example_prompts,
            "formats": get_args(TakeFormat) if write_take else (),
        }
        self._message = ""
        self._is_playing = threading.Event()
        self._is_playing.set()
        self._recorder = TakeRecorder()
        self._blocks: deque[bytes] = deque(maxlen=_BLOCK_BUFFER_SIZE)
        self._block_count = 0
        self._block_condition = threading.Condition()

    def route_request(self, request: Request) -> Response | None:
        """Return the response to a request of live.js."""
        match request.method, request.path_segments:
            case "GET", ("session",):
                return Response.from_json(self._session)
            case "GET", ("state",):
                return Response.from_json(self._build_state())
            case "GET", ("blocks", block_number) if block_number.isdecimal() and len(block_number) < 20:
                return Response(self.wait_for_block(int(block_number)), "application/json")
            case "POST", ("steer",):
                return Response.from_text(self._steer_stream(request))
            case "POST", ("control",):
                self._apply_control_update(request.read_json(_ControlUpdate))
                return Response()
            case "POST", ("take",) if self._write_take:
                file_name = f"take.{request.read_json(_TakeRequest).format}"
                with TemporaryDirectory() as directory:
                    paths = self._write_take(self._recorder.build_take(), Path(directory, file_name))
                    return Response.from_files(paths, "take")
        return None

    def _build_state(self) -> dict[str, Any]:
        return {
            "sessionId": self._session_id,
            "mode": self._stream.mode,
            "message": self._message,
            "isPaused": not self._is_playing.is_set(),
            "isRecording": self._recorder.is_recording,
            "takeDescription": self._recorder.describe_take(),
        }

    def _steer_stream(self, request: Request) -> str:
        """Apply the stream update in `request`, and return its warnings. They, or its error, become the message."""
        try:
            update = request.read_body(MAX_JSON_BYTES, "shorten the prompt")
            with self._stream_lock:
                warning_text = apply_stream_update(self._stream, update)
        except InputError as error:
            self._message = str(error)
            raise
        # A change of the mode alone keeps the message about the prompt.
        if "prompt" in json.loads(update):
            self._message = warning_text
        return warning_text

    def _apply_control_update(self, update: _ControlUpdate) -> None:
        if update.is_recording is not None:
            self._recorder.set_recording(update.is_recording)
        if update.is_paused:
            self._is_playing.clear()
        elif update.is_paused is not None:
            self._is_playing.set()

    def wait_while_paused(self) -> None:
        """Block while a page has paused the stream."""
        # On Windows, Ctrl-C does not interrupt a wait that has no timeout.
        while not self._is_playing.wait(0.5):
            pass

    def publish_block(self, block: Motion, mode: str) -> None:
        """Append `block`, generated in `mode`, to the buffer and notify the waiting requests."""
        packed_people = [
            pack_person(block, person_index, self._body, self._mesh_store) for person_index in range(block.num_people)
        ]
        payload = {
            "sessionId": self._session_id,
            "sequenceNumber": self._block_count + 1,
            "fps": block.fps,
            "numFrames": block.num_frames,
            "prompt": block.captions[0],
            "attribution": format_attribution([block]),
            "mode": mode,
            "panes": [{"people": packed_people}],
            "rootPositions": np.round(block.joints[:, :, 0].astype(float), 3).swapaxes(0, 1).tolist(),
        }
        self._recorder.add_block(block)
        with self._block_condition:
            self._blocks.append(json.dumps(payload).encode())
            self._block_count += 1
            self._block_condition.notify_all()

    def wait_for_block(self, block_number: int) -> bytes:
        """Wait for block `block_number`, counted from 1, and return it as JSON, or `null` after a timeout.

        Return the newest block if `block_number` is 0 or is no longer buffered.
        """
        with self._block_condition:
            if not self._block_condition.wait_for(lambda: self._block_count >= max(block_number, 1), TIMEOUT_SECONDS):
                return b"null"
            lag = self._block_count - block_number
            return self._blocks[-1 - (lag if lag < len(self._blocks) else 0)]

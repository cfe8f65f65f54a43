"""The outputs of `intercmdm stream`: a live view in a browser, or JSON lines for another program."""

import json
import sys
import threading
import time
from collections.abc import Iterator
from itertools import chain
from pathlib import Path

import numpy as np

from hhi_core.body import bind_body_to_skeleton
from hhi_core.cli import print_provenance
from hhi_core.errors import InputError
from hhi_core.motion import Motion, rotmat_to_scipy_rotation
from hhi_core.terminal import print_diagnostic
from hhi_core.viewer import LiveViewServer, TakeWriter, apply_stream_update
from intercmdm.stream import Stream

_LEAD_SECONDS = 0.15
"""Generation of a block starts this long before its deadline. A larger value would delay prompt changes."""
MODE_DESCRIPTIONS: dict[str, str] = {
    "simultaneous": "Each person responds to the other.",
    "reactive": "Person 1 acts, and person 2 responds.",
    "leader-follower": "Person 1 ignores person 2, who follows their recent movement.",
    "independent": "Each person ignores the other, so they may drift apart.",
}


def iter_throttled_blocks(stream: Stream, seconds: float | None, *, real_time: bool = True) -> Iterator[Motion]:
    """Yield the blocks of `stream`, cropped to a total of `seconds` unless that is None.

    If `real_time`, blocks are throttled to playback speed. A late block postpones all later deadlines.
    """
    deadline = time.monotonic()
    frame_count = 0
    for block in stream:
        remaining_frame_count = None if seconds is None else round(seconds * block.fps) - frame_count
        yield block.crop(0, remaining_frame_count)
        if remaining_frame_count is not None and remaining_frame_count <= block.num_frames:
            return
        deadline = max(deadline + block.seconds, time.monotonic())
        frame_count = frame_count + block.num_frames
        time.sleep(max(0, deadline - _LEAD_SECONDS - time.monotonic()) * real_time)


def iter_recorded_blocks(blocks: Iterator[Motion], recorded_blocks: list[Motion]) -> Iterator[Motion]:
    """Yield `blocks`, and append each to `recorded_blocks`."""
    for block in blocks:
        recorded_blocks.append(block)
        yield block


def serve_live_view(
    stream: Stream,
    blocks: Iterator[Motion],
    example_prompts: list[str],
    host: str,
    port: int,
    open_browser: bool,
    body_path: Path | None,
    write_take: TakeWriter,
) -> None:
    """Serve `blocks` at `host` and `port` until they end. The page can steer, pause and record `stream`."""
    first_block = next(blocks)
    skinned_body = bind_body_to_skeleton(first_block.rest_joints[0], body_path)
    server = LiveViewServer(stream, MODE_DESCRIPTIONS, example_prompts, host, port, skinned_body, write_take)
    with server.start_background_server():
        print(server.url, flush=True)
        if first_block.provenance is not None:
            print_provenance(first_block.provenance)
        print_diagnostic("Type prompts into the page. Ctrl-C stops.")
        if open_browser:
            server.open_browser()
        for block in chain([first_block], blocks):
            server.publish_block(block, stream.last_mode)
            server.wait_while_paused()


def _read_stream_updates(stream: Stream) -> None:
    # The read is unbuffered, because a thread blocked on sys.stdin holds a lock that the interpreter needs to exit.
    with open(sys.stdin.fileno(), "rb", buffering=0, closefd=False) as lines:
        for line in filter(bytes.strip, lines):
            try:
                if warning := apply_stream_update(stream, line):
                    print_diagnostic(f"warning: {warning}")
            except InputError as error:
                print_diagnostic(f"ignored: {error}")


def _array_to_rounded_list(array: np.ndarray) -> list:
    return np.round(array.astype(float), 5).tolist()


def print_json_lines(stream: Stream, blocks: Iterator[Motion]) -> None:
    """Print a JSON line for the skeleton, then one per frame of `blocks`. Lines on standard input update `stream`."""
    threading.Thread(target=_read_stream_updates, args=(stream,), daemon=True).start()
    frame_index = 0
    for block in blocks:
        records: list[dict[str, object]] = []
        provenance = block.provenance
        assert provenance is not None
        if frame_index == 0:
            attribution = {"model": provenance.model, "licence": provenance.licence}
            skeleton = {"joint_names": block.joint_names, "parents": block.skeleton.parents}
            records.append(
                {"fps": block.fps, **skeleton, "rest_joints": _array_to_rounded_list(block.rest_joints), **attribution}
            )
        captions = {"prompt": block.captions[0], "matched_captions": provenance.matched_captions}
        quaternions = rotmat_to_scipy_rotation(block.rotations).as_quat()
        for joints, rotations in zip(block.joints.swapaxes(0, 1), quaternions.swapaxes(0, 1), strict=True):
            pose = {"joints": _array_to_rounded_list(joints), "rotations": _array_to_rounded_list(rotations)}
            records.append({"frame": frame_index, **captions, "mode": stream.last_mode, **pose})
            frame_index += 1
        print("\n".join(json.dumps(record, separators=(",", ":")) for record in records), flush=True)

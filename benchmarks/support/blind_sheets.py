"""Contact sheets without captions, for a reader who has to name each action."""

import json
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path

import numpy as np

from hhi_core import Motion
from hhi_core.viewer.frame_grid import write_frame_grid


def write_blind_sheets(labelled_clips: Sequence[tuple[str, Motion]], output_directory: Path) -> None:
    """Write each clip to `output_directory`/sheets/NN.png in random order, and the labels to key.json beside sheets/.

    A sheet has two rows, the first and the second half of the clip. It has no caption or provenance.
    """
    (output_directory / "sheets").mkdir(parents=True)
    key = {}
    # The order is not seeded, so that the key of one run does not apply to another.
    for sheet_number, clip_index in enumerate(np.random.default_rng().permutation(len(labelled_clips)), start=1):
        action, motion = labelled_clips[int(clip_index)]
        file_name = f"{sheet_number:02}.png"
        key[file_name] = {"action": action, "prompt": motion.captions[0]}
        anonymous_motion = replace(motion, captions=(), provenance=None, action="")
        frame_step = motion.num_frames // 12
        middle_frame = motion.num_frames // 2
        rows = [
            anonymous_motion.crop(0, middle_frame - frame_step // 2),
            anonymous_motion.crop(middle_frame + frame_step // 2, motion.num_frames),
        ]
        write_frame_grid(rows, output_directory / "sheets" / file_name)
    (output_directory / "key.json").write_text(json.dumps(key, indent=1) + "\n")

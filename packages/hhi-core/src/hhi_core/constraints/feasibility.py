"""Refuse targets that no body can meet, before any motion is generated."""

from collections.abc import Sequence

import numpy as np

from hhi_core.constraints.loading import CONSTRAINT_FPS
from hhi_core.constraints.points import compute_chain_lengths
from hhi_core.constraints.terms import PositionTerm
from hhi_core.errors import InputError
from hhi_core.motion import FOOT_JOINTS, STANDARD_SKELETON

MAX_ROOT_SPEED = 8.0
"""The speed of a sprint, in m/s."""
MAX_JOINT_SPEED = 15.0
_MAX_JUMP_HEIGHT = 0.4
_MIN_ROOT_DISTANCE = 0.15
# The margins for people taller than the open body, and for rounded coordinates in metres.
_MAX_BODY_SCALE = 1.15
_TOLERANCE = 0.02
# Each target is compared with this many of its successors in time, which keeps the check linear.
_MAX_LAG = 16


def _check_heights(label: str, term: PositionTerm) -> None:
    heights = term.targets[:, 1].numpy()
    joint_index = int(term.joints[0])
    max_height = compute_chain_lengths()[FOOT_JOINTS, joint_index].max() + _MAX_JUMP_HEIGHT
    joint_name = STANDARD_SKELETON.names[joint_index]
    if heights.max() > max_height:
        raise InputError(
            f"{label} is out of reach by {heights.max() - max_height:.2f} m: {joint_name} cannot rise above "
            f"{max_height:.2f} m; lower the target, whose second coordinate is its height"
        )
    if heights.min() < -_TOLERANCE:
        raise InputError(f"{label} is out of reach: it is {-heights.min():.2f} m below the floor at y = 0; raise it")


def check_targets(labeled_terms: Sequence[tuple[str, PositionTerm]], fps: float) -> None:
    """Raise `InputError` if the people's targets in `labeled_terms` are out of reach, too fast or in conflict."""
    rows = []
    for term_index, (label, term) in enumerate(labeled_terms):
        if term.joints_per_pose == 1 and term.axis_mask[1]:
            _check_heights(label, term)
        # Of a whole pose, only the root is compared.
        columns = term.frames, term.bodies, term.joints, *term.targets.T
        term_rows = np.stack([column.numpy() for column in columns], axis=1)[:: term.joints_per_pose]
        rows.append(np.c_[term_rows, np.tile([float(term.axis_mask[1]), term_index], (len(term_rows), 1))])
    if not rows:
        return
    table = np.concatenate(rows)
    table = table[np.argsort(table[:, 0], kind="stable")]
    frames, people, joints, term_indices = table[:, [0, 1, 2, 7]].astype(int).T
    for lag in range(1, min(_MAX_LAG + 1, len(table))):
        offsets = table[lag:, 3:6] - table[:-lag, 3:6]
        offsets[:, 1] *= table[lag:, 6] * table[:-lag, 6]
        distances = np.linalg.norm(offsets, axis=1)
        seconds = (frames[lag:] - frames[:-lag]) / fps
        are_roots = (joints[lag:] == 0) & (joints[:-lag] == 0)
        spans = _MAX_BODY_SCALE * compute_chain_lengths()[joints[lag:], joints[:-lag]]
        limb_spans = _MAX_BODY_SCALE * (
            compute_chain_lengths()[0, joints[lag:]] + compute_chain_lengths()[0, joints[:-lag]]
        )
        # In a clip with a lower frame rate, the targets of successive frames can share a frame.
        max_seconds = seconds + (fps < CONSTRAINT_FPS) / fps
        max_distances = np.minimum(spans + MAX_JOINT_SPEED * max_seconds, limb_spans + MAX_ROOT_SPEED * max_seconds)
        is_same_person = people[lag:] == people[:-lag]
        shortfalls = np.where(
            is_same_person, distances - max_distances, (_MIN_ROOT_DISTANCE - distances) * are_roots * (seconds == 0)
        )
        if shortfalls[index := shortfalls.argmax()] <= _TOLERANCE:
            continue
        labels = " and ".join(dict.fromkeys(labeled_terms[term_indices[i]][0] for i in (index, index + lag)))
        if seconds[index]:
            raise InputError(
                f"{labels}: too fast by {shortfalls[index]:.2f} m, with targets {distances[index]:.2f} m apart within "
                f"{seconds[index]:.2f} s; move them closer, or allow more frames"
            )
        raise InputError(
            f"{labels} conflict by {shortfalls[index]:.2f} m at {frames[index] / fps:.2f} s: their targets are "
            f"{'too far apart for one body' if is_same_person[index] else 'too close for two bodies'}; move one"
        )

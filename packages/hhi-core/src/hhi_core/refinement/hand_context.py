"""Infer which shape each hand should have in each frame, from contacts, arm motion and the captions."""

import re
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Self

import numpy as np
from jaxtyping import Float
from scipy.ndimage import maximum_filter1d, minimum_filter1d

from hhi_core.motion.clauses import split_clauses
from hhi_core.motion.clip import Motion
from hhi_core.motion.rotations import normalize_vectors
from hhi_core.motion.skeleton import JOINT_INDEX, SIDES, STANDARD_SKELETON
from hhi_core.refinement.hand_shapes import HandShapeName

Weights = Float[np.ndarray, " frames"]
Vectors = Float[np.ndarray, "frames 3"]

# The first pattern that matches selects the shape of a raised hand, so "fight with swords" gives a grip.
_CAPTION_PATTERNS: dict[HandShapeName, re.Pattern[str]] = {
    "grip": re.compile(r"\b(sword\w*|fenc(ing|ers?)|cups?|mugs?|bottles?|drink\w*)\b"),
    "fist": re.compile(r"\b(punch\w*|fist\w*|fight\w*|box(ing|ers?)|^boxes|shadowboxes|spar(s|ring)?|brawl\w*)\b"),
    "flat": re.compile(
        r"\b((high|low)[- ]fiv\w*|wav(es?|ing)|slap\w*|push\w*|shov(es?|ing)|clap\w*|applau\w*|pat(s|ting)?|salut\w*)\b"
    ),
}
_TRUNK_JOINT_NAMES = ("spine1", "spine2", "spine3", "neck", "head", "left_shoulder", "right_shoulder")
_FOREARM_JOINT_NAMES = ("left_wrist", "right_wrist")

# Each range gives the values at which a weight is 0 and 1. Lengths are in metres.
_HAND_DISTANCE_RANGE = (0.2, 0.13)
_FOREARM_DISTANCE_RANGE = (0.12, 0.08)
_TRUNK_DISTANCE_RANGE = (0.26, 0.19)
_OWN_HEAD_DISTANCE_RANGE = (0.21, 0.17)
_PALM_FACING_COSINE_RANGE = (0.0, 0.4)
# The forearm's elevation, as a sine, at which a hand counts as raised.
_RAISED_SINE_RANGE = (-0.65, -0.3)
# A strike extends the arm quickly (m/s), nearly fully (as a fraction), horizontally and with a straight wrist.
_STRIKE_SPEED_RANGE = (0.8, 1.1)
_STRIKE_EXTENSION_RANGE = (0.8, 0.88)
_STRIKE_SINE_RANGE = (0.45, 0.35)
_STRIKE_COSINE_RANGE = (0.7, 0.8)
_STRIKE_DISTANCE_RANGE = (0.7, 0.55)
# A contact between hands is a clasp if it lasts this long, and a slap otherwise. Above the shoulder it takes longer.
_MIN_CLASP_SECONDS = 0.35
_MIN_HIGH_CLASP_SECONDS = 1.0
_ANTICIPATION_SECONDS = 0.3


def _apply_ramp(values: np.ndarray, value_range: tuple[float, float]) -> np.ndarray:
    """Map `values` linearly from `value_range` to the range from 0 to 1, and clamp them."""
    return ((values - value_range[0]) / (value_range[1] - value_range[0])).clip(0, 1)


def _dilate_weights(weights: Weights, seconds: float, fps: float) -> Weights:
    """Extend each peak of `weights` by `seconds` in both directions."""
    return maximum_filter1d(weights, 2 * round(seconds * fps) + 1, mode="nearest")


def _remove_short_peaks(weights: Weights, min_seconds: float, fps: float) -> Weights:
    """Return the morphological opening of `weights`, which keeps the peaks that last at least `min_seconds`."""
    eroded_weights = minimum_filter1d(weights, 2 * round(min_seconds / 2 * fps) + 1, mode="nearest")
    return _dilate_weights(eroded_weights, min_seconds / 2, fps)


@dataclass(frozen=True, eq=False)
class Arm:
    """The world positions of one arm's joints, and the orientation of its hand."""

    shoulder: Vectors
    elbow: Vectors
    wrist: Vectors
    knuckle: Vectors
    palm_normal: Vectors

    @classmethod
    def from_motion(cls, motion: Motion, person_index: int, side_index: int) -> Self:
        """Return the arm `side_index` (0 is left) of the person `person_index`."""
        indices = [JOINT_INDEX[f"{SIDES[side_index]}_{name}"] for name in ("shoulder", "elbow", "wrist", "middle1")]
        shoulder, elbow, wrist, knuckle = motion.joints[person_index][:, indices].swapaxes(0, 1)
        return cls(shoulder, elbow, wrist, knuckle, -motion.world_rotations[person_index, :, indices[2], :, 1])

    @property
    def palm(self) -> Vectors:
        """The center of the palm."""
        return 0.3 * self.wrist + 0.7 * self.knuckle


def find_caption_shape(motion: Motion, person_index: int) -> HandShapeName | None:
    """Return the hand shape that more than half of the captions of `motion` imply for `person_index`, or None.

    A clip of several different actions therefore has none, as its captions have no frame ranges.
    """
    matched_captions = motion.provenance.matched_captions if motion.provenance else ()
    captions = matched_captions or motion.captions
    shape_names = []
    for caption in captions:
        clauses = split_clauses(caption.lower())
        clause = clauses[person_index % len(clauses)]
        shape_names.append(next((name for name, pattern in _CAPTION_PATTERNS.items() if pattern.search(clause)), None))
    return next((name for name in _CAPTION_PATTERNS if 2 * shape_names.count(name) > len(captions)), None)


def _find_nearest_offsets(
    points: Vectors, people_joints: Float[np.ndarray, "people frames joints 3"], joint_names: Sequence[str]
) -> Vectors:
    """Return the vectors from `points` to the nearest of the bones that end at `joint_names`, over all people."""
    joint_indices = [JOINT_INDEX[name] for name in joint_names]
    starts = np.concatenate(people_joints[:, :, [STANDARD_SKELETON.parents[index] for index in joint_indices]], axis=1)
    bones = np.concatenate(people_joints[:, :, joint_indices], axis=1) - starts
    fractions = (np.vecdot(points[:, None] - starts, bones) / np.maximum(np.vecdot(bones, bones), 1e-8)).clip(0, 1)
    offsets = starts + fractions[..., None] * bones - points[:, None]
    return offsets[np.arange(len(points)), np.vecdot(offsets, offsets).argmin(axis=1)]


def _compute_palm_contact_weights(arm: Arm, offsets: Vectors, distance_range: tuple[float, float]) -> Weights:
    """Return the confidence that the palm is within `distance_range` of the points at `offsets`, and faces them."""
    facing_weights = _apply_ramp(np.vecdot(normalize_vectors(offsets), arm.palm_normal), _PALM_FACING_COSINE_RANGE)
    return facing_weights * _apply_ramp(np.linalg.norm(offsets, axis=-1), distance_range)


def _compute_strike_weights(arm: Arm, trunk_offsets: Vectors, fps: float) -> Weights:
    """Return the confidence that `arm` is thrust, knuckles first, at the trunk that is at `trunk_offsets`."""
    reach = arm.wrist - arm.shoulder
    reach_lengths = np.linalg.norm(reach, axis=-1)
    direction = normalize_vectors(reach)
    arm_lengths = np.linalg.norm([arm.elbow - arm.shoulder, arm.wrist - arm.elbow], axis=-1).sum(axis=0)
    lag = max(round(0.1 * fps), 1)
    speeds = (reach_lengths - reach_lengths[(np.arange(len(reach)) - lag).clip(0)]) * fps / lag
    return (
        _apply_ramp(speeds, _STRIKE_SPEED_RANGE)
        * _apply_ramp(reach_lengths / np.maximum(arm_lengths, 1e-6), _STRIKE_EXTENSION_RANGE)
        * _apply_ramp(np.abs(direction[:, 1]), _STRIKE_SINE_RANGE)
        * _apply_ramp(np.vecdot(normalize_vectors(arm.knuckle - arm.wrist), direction), _STRIKE_COSINE_RANGE)
        * _apply_ramp(np.linalg.norm(trunk_offsets, axis=-1), _STRIKE_DISTANCE_RANGE)
    )


def _infer_contact_shapes(
    motion: Motion, arm: Arm, other_indices: list[int], raised_weights: Weights
) -> list[tuple[HandShapeName, Weights]]:
    """Return the shapes that follow from the position and motion of `arm` relative to the people `other_indices`."""
    fps = motion.fps
    other_joints = motion.joints[other_indices]
    other_palms = [Arm.from_motion(motion, index, side_index).palm for index in other_indices for side_index in (0, 1)]
    hand_weights = _apply_ramp(np.linalg.norm(other_palms - arm.palm, axis=-1).min(axis=0), _HAND_DISTANCE_RANGE)
    trunk_offsets = _find_nearest_offsets(arm.palm, other_joints, _TRUNK_JOINT_NAMES)
    trunk_weights = _compute_palm_contact_weights(arm, trunk_offsets, _TRUNK_DISTANCE_RANGE)
    forearm_offsets = _find_nearest_offsets(arm.palm, other_joints, _FOREARM_JOINT_NAMES)
    hold_weights = np.maximum(
        hand_weights, _compute_palm_contact_weights(arm, forearm_offsets, _FOREARM_DISTANCE_RANGE)
    )
    low_weights = _apply_ramp(arm.palm[:, 1] - arm.shoulder[:, 1], (0.05, 0))
    clasp_weights = np.maximum(
        _remove_short_peaks(hold_weights * low_weights, _MIN_CLASP_SECONDS, fps),
        _remove_short_peaks(hold_weights, _MIN_HIGH_CLASP_SECONDS, fps),
    )
    # The hand opens before it meets another, and stays open unless the contact becomes a clasp.
    open_weights = raised_weights * _dilate_weights(hand_weights, _ANTICIPATION_SECONDS, fps)
    strike_weights = _dilate_weights(_compute_strike_weights(arm, trunk_offsets, fps), 2 * _ANTICIPATION_SECONDS, fps)
    return [
        ("flat", np.maximum(open_weights, _dilate_weights(trunk_weights, _ANTICIPATION_SECONDS / 2, fps))),
        ("fist", raised_weights * strike_weights),
        ("clasp", clasp_weights),
    ]


def infer_hand_shapes(motion: Motion, person_index: int, side_index: int) -> list[tuple[HandShapeName, Weights]]:
    """Return shapes for one hand, each with its weight in every frame. Later entries take priority."""
    arm = Arm.from_motion(motion, person_index, side_index)
    raised_weights = _apply_ramp(normalize_vectors(arm.wrist - arm.elbow)[:, 1], _RAISED_SINE_RANGE)
    other_indices = [index for index in range(motion.num_people) if index != person_index]
    shapes = _infer_contact_shapes(motion, arm, other_indices, raised_weights) if other_indices else []
    caption_shape = find_caption_shape(motion, person_index)
    # If the clip has objects, their geometry shows which hand grips them.
    if caption_shape and not (caption_shape == "grip" and motion.objects):
        if caption_shape != "grip":
            # A hand that covers its owner's face belongs to the person who was struck.
            head_offsets = motion.joints[person_index, :, JOINT_INDEX["head"]] - arm.palm
            face_weights = _compute_palm_contact_weights(arm, head_offsets, _OWN_HEAD_DISTANCE_RANGE)
            raised_weights = raised_weights * (1 - _remove_short_peaks(face_weights, _MIN_CLASP_SECONDS, motion.fps))
        shapes.append((caption_shape, raised_weights))
    return shapes

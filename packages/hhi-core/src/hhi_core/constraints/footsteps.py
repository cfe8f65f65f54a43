"""Replant the feet of a clip whose body has been moved: sliding is deferred to the next swing, or to an added step."""

from itertools import pairwise

import numpy as np
from jaxtyping import Bool, Float
from scipy.ndimage import find_objects, label

_STEP_SECONDS = 0.4
_MIN_SWING_SECONDS = 0.15
_STEP_HEIGHT = 0.1
_STEP_DISTANCE = 0.18
"""A planted foot takes a step if it would otherwise slide by more than this many metres."""
_MAX_LAG = 0.7
_PINNED_STEP_DISTANCE = 0.05
"""The same threshold between two pinned frames, where the slide cannot be deferred."""

StanceMask = Bool[np.ndarray, "2 frames"]
Slides = Float[np.ndarray, "2 frames 2"]
"""The cumulative horizontal slide of the left and the right foot."""


def _list_runs(frame_mask: Bool[np.ndarray, " frames"]) -> list[slice]:
    return [frame_slice for (frame_slice,) in find_objects(label(frame_mask)[0])]


class _StepPlanner:
    """The stance phases of both feet, into which steps are inserted."""

    def __init__(self, stance_mask: StanceMask, slides: Slides, pinned_mask: StanceMask, step_frames: int) -> None:
        self.stance_mask = stance_mask.copy()
        self._slides = slides
        self._pinned_mask = pinned_mask
        self._step_frames = step_frames

    def _can_step(self, side: int, start: int) -> bool:
        stop = start + self._step_frames
        return bool(
            stop < self.stance_mask.shape[1]
            and self.stance_mask[side, start : stop + 1].all()
            and not self._pinned_mask[side, start + 1 : stop].any()
        )

    def _measure_support(self, side: int, start: int) -> float:
        """Return the fraction of a step of the foot `side` during which the other foot is in stance."""
        return float(self.stance_mask[1 - side, start : start + self._step_frames + 1].mean())

    def _insert_step(self, side: int, start: int) -> None:
        self.stance_mask[side, start + 1 : start + self._step_frames] = False

    def insert_following_steps(self) -> None:
        """Step with the foot that lags more, whenever its slide since it landed would exceed `_STEP_DISTANCE`."""
        landing_slides = self._slides[:, 0].copy()
        for frame in range(self.stance_mask.shape[1] - self._step_frames):
            swing_mask = ~self.stance_mask[:, frame]
            landing_slides[swing_mask] = self._slides[swing_mask, frame]
            lags = np.linalg.norm(self._slides[:, frame + self._step_frames] - landing_slides, axis=-1)
            side = int(lags.argmax())
            # A foot that lags far does not wait for the other to land, or the leg could not reach it.
            is_due = lags[side] > _STEP_DISTANCE and self._can_step(side, frame)
            if is_due and (self._measure_support(side, frame) == 1 or lags[side] > _MAX_LAG):
                self._insert_step(side, frame)

    def insert_pinned_steps(self, side: int) -> None:
        """Step between two pinned frames of one stance that need the foot `side` in different positions."""
        slides = self._slides[side]
        for first, last in pairwise(np.flatnonzero(self._pinned_mask[side])):
            is_one_stance = self.stance_mask[side, first : last + 1].all()
            if is_one_stance and np.linalg.norm(slides[last] - slides[first]) > _PINNED_STEP_DISTANCE:
                starts = np.array([start for start in range(first, last) if self._can_step(side, start)], dtype=int)
                if len(starts):
                    progress = np.linalg.norm(slides[starts + self._step_frames] - slides[starts], axis=-1)
                    support = np.array([self._measure_support(side, start) for start in starts])
                    self._insert_step(side, int(starts[(progress * (0.1 + support**2)).argmax()]))


def _compute_foot_offsets(
    slides: Float[np.ndarray, "frames 2"],
    stance_mask: Bool[np.ndarray, " frames"],
    pinned_mask: Bool[np.ndarray, " frames"],
) -> Float[np.ndarray, "frames 2"]:
    """Return the offsets that cancel a foot's `slides` within each stance, and are zero in the pinned frames."""
    frames = np.arange(len(slides))
    planted_slides = slides.copy()
    for stance in _list_runs(stance_mask):
        if len(pinned_frames := frames[stance][pinned_mask[stance]]):
            planted_slides[stance] = np.transpose(
                [np.interp(frames[stance], pinned_frames, axis) for axis in slides[pinned_frames].T]
            )
        else:
            planted_slides[stance] = slides[stance].mean(axis=0)
    known_frames = frames[stance_mask | pinned_mask]
    if not len(known_frames):
        return 0 * slides
    # Between two known frames, the foot moves along a smoothstep from one planted position to the next.
    progress = np.interp(frames, known_frames, np.arange(len(known_frames)))
    previous_indices = progress.astype(int)
    fractions = (progress - previous_indices)[:, None]
    previous_slides = planted_slides[known_frames[previous_indices]]
    next_slides = planted_slides[known_frames[(previous_indices + 1).clip(max=len(known_frames) - 1)]]
    return previous_slides + fractions**2 * (3 - 2 * fractions) * (next_slides - previous_slides) - slides


def _compute_swing_lift(toe_positions: Float[np.ndarray, "frames 3"]) -> Float[np.ndarray, " frames"]:
    """Return the arc that raises a swing's `toe_positions` towards `_STEP_HEIGHT`, in proportion to its length."""
    swing_length = np.linalg.norm(toe_positions[-1] - toe_positions[0])
    missing_height = max(_STEP_HEIGHT - toe_positions[:, 1].max(), 0) * min(swing_length / _PINNED_STEP_DISTANCE, 1)
    return missing_height * np.sin(np.linspace(0, np.pi, len(toe_positions) + 2)[1:-1]) ** 2


def replant_feet(
    foot_positions: Float[np.ndarray, "frames 4 3"],
    contact_weights: Float[np.ndarray, "frames 4"],
    pinned_mask: StanceMask,
    fps: float,
) -> Float[np.ndarray, "frames 4 3"]:
    """Return the `foot_positions` of `FOOT_JOINTS`, stationary wherever their `contact_weights` mark a stance.

    A foot is unchanged in its frames of `pinned_mask`.
    """
    positions = foot_positions.reshape(-1, 2, 2, 3).astype(np.float64)
    contact_mask = contact_weights.reshape(-1, 2, 2) > 0.5
    stance_mask = contact_mask.any(axis=-1).T
    # A swing too short to carry a deferred slide is part of the stance around it.
    for side_mask in stance_mask:
        for swing in _list_runs(~side_mask):
            side_mask[swing] |= (
                swing.stop - swing.start < _MIN_SWING_SECONDS * fps and swing.start > 0 and swing.stop < len(side_mask)
            )
    # A foot slides by the displacement of its toe, or of its ankle while only the heel is down.
    joint_mask = contact_mask[1:] & contact_mask[:-1]
    displacements = np.diff(positions[..., ::2], axis=0)
    displacements = np.where(joint_mask[..., 1:], displacements[:, :, 1], displacements[:, :, 0])
    displacements *= (stance_mask[:, 1:] & stance_mask[:, :-1]).T[..., None]
    slides = np.pad(displacements.cumsum(axis=0), [(1, 0), (0, 0), (0, 0)]).swapaxes(0, 1)

    planner = _StepPlanner(stance_mask, slides, pinned_mask, max(2, round(_STEP_SECONDS * fps)))
    planner.insert_following_steps()
    for side in range(2):
        planner.insert_pinned_steps(side)
        offsets = _compute_foot_offsets(slides[side], planner.stance_mask[side], pinned_mask[side])
        positions[:, side, :, ::2] += offsets[:, None]
        for swing in _list_runs(~(planner.stance_mask[side] | pinned_mask[side])):
            positions[swing, side, :, 1] += _compute_swing_lift(positions[swing, side, 1])[:, None]
    return positions.reshape(-1, 4, 3)

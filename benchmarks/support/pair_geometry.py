"""Per-frame geometry of two people, in metres, seconds and degrees, for the action checks and classifiers."""

from dataclasses import dataclass
from functools import cached_property

import numpy as np
from jaxtyping import Bool, Float
from scipy.ndimage import uniform_filter1d

from hhi_core import Motion
from hhi_core.features.layout import FPS
from hhi_core.motion.rotations import Y_AXIS
from hhi_core.motion.skeleton import BODY_JOINT_COUNT, JOINT_INDEX, SIDES

_WRIST_TO_PALM = 0.08
_HEAD_JOINT_TO_CENTER = 0.06
_HORIZONTAL_MASK = 1 - Y_AXIS

type Vectors = Float[np.ndarray, "frames 3"]
type SideVectors = Float[np.ndarray, "2 frames 3"]
type Signal = Float[np.ndarray, "*batch frames"]


def compute_norm(vectors: Float[np.ndarray, "*batch 3"]) -> Float[np.ndarray, "*batch"]:
    """Return the length of each of `vectors`."""
    return np.linalg.norm(vectors, axis=-1)


def normalize_vectors(vectors: Float[np.ndarray, "*batch 3"]) -> Float[np.ndarray, "*batch 3"]:
    """Return `vectors` scaled to unit length. A zero vector stays zero."""
    return vectors / np.maximum(compute_norm(vectors), 1e-9)[..., None]


def compute_velocity(
    points: Float[np.ndarray, "*batch frames 3"], window: int = 3
) -> Float[np.ndarray, "*batch frames 3"]:
    """Return the velocity of `points` in m/s, averaged over `window` frames."""
    return uniform_filter1d(np.gradient(points, axis=-2), window, axis=-2, mode="nearest") * FPS


def count_consecutive_frames(mask: Bool[np.ndarray, "*batch frames"]) -> int:
    """Return the length of the longest run of true values along the last axis of `mask`."""
    frame_numbers = np.arange(1, mask.shape[-1] + 1)
    return int((frame_numbers - np.maximum.accumulate(frame_numbers * ~mask, axis=-1)).max())


def count_reversals(signal: Float[np.ndarray, " frames"], min_amplitude: float) -> int:
    """Return the number of direction changes of `signal` between movements of at least `min_amplitude`."""
    if not len(signal):
        return 0
    low = high = signal[0]
    direction = movement_count = 0
    for value in signal:
        low, high = min(low, value), max(high, value)
        new_direction = 1 if value - low >= min_amplitude else -1 if high - value >= min_amplitude else 0
        if new_direction:
            movement_count += new_direction != direction
            direction, low, high = new_direction, value, value
    return max(movement_count - 1, 0)


@dataclass(frozen=True)
class Person:
    """The joint trajectories of one person at 30 fps."""

    joints: Float[np.ndarray, "frames 22 3"]

    def get_joint(self, name: str) -> Vectors:
        """Return the positions of the joint `name`."""
        return self.joints[:, JOINT_INDEX[name]]

    def get_sides(self, name: str) -> SideVectors:
        """Return the positions of the left and right joint `name`, such as "wrist"."""
        return np.stack([self.get_joint(f"{side}_{name}") for side in SIDES])

    @cached_property
    def pelvis(self) -> Vectors:
        """The pelvis position."""
        return self.get_joint("pelvis")

    @cached_property
    def chest(self) -> Vectors:
        """The position of the highest spine joint."""
        return self.get_joint("spine3")

    @cached_property
    def head(self) -> Vectors:
        """The centre of the head."""
        head = self.get_joint("head")
        return head + _HEAD_JOINT_TO_CENTER * normalize_vectors(head - self.get_joint("neck"))

    @cached_property
    def hands(self) -> SideVectors:
        """The centres of the palms, extrapolated along the forearms."""
        wrists = self.get_sides("wrist")
        return wrists + _WRIST_TO_PALM * normalize_vectors(wrists - self.get_sides("elbow"))

    @cached_property
    def left(self) -> Vectors:
        """The horizontal unit vector from the right hip and shoulder to the left ones."""
        left_points, right_points = self.get_sides("hip") + self.get_sides("shoulder")
        return normalize_vectors((left_points - right_points) * _HORIZONTAL_MASK)

    @cached_property
    def forward(self) -> Vectors:
        """The horizontal unit vector of the heading."""
        return np.cross(self.left, Y_AXIS)

    @cached_property
    def heading(self) -> Signal:
        """The unwrapped heading in degrees."""
        return np.degrees(np.unwrap(np.arctan2(self.forward[:, 0], self.forward[:, 2])))

    @cached_property
    def lean(self) -> Signal:
        """The forward inclination of the trunk from the vertical, in degrees."""
        trunk = self.get_joint("neck") - self.pelvis
        return np.degrees(np.arctan2(np.vecdot(trunk, self.forward), trunk[:, 1]))

    @cached_property
    def velocity(self) -> Vectors:
        """The horizontal velocity of the pelvis, averaged over 0.3 s."""
        return compute_velocity(self.pelvis, 9) * _HORIZONTAL_MASK

    @cached_property
    def speed(self) -> Signal:
        """The horizontal speed of the pelvis."""
        return compute_norm(self.velocity)

    @cached_property
    def hand_speeds(self) -> Float[np.ndarray, "2 frames"]:
        """The speed of each hand relative to the pelvis."""
        return compute_norm(compute_velocity(self.hands - self.pelvis))

    def to_local(self, points: Float[np.ndarray, "*batch frames 3"]) -> Float[np.ndarray, "*batch frames 3"]:
        """Return `points` as the leftward offset from the pelvis, the height and the forward offset."""
        offsets = points - self.pelvis
        return np.stack([np.vecdot(offsets, self.left), points[..., 1], np.vecdot(offsets, self.forward)], axis=-1)

    def compute_trunk_distance(self, points: Float[np.ndarray, "*batch frames 3"]) -> Signal:
        """Return the distance from `points` to the line segment between the pelvis and the neck."""
        trunk = self.get_joint("neck") - self.pelvis
        offsets = points - self.pelvis
        fractions = np.clip(np.vecdot(offsets, trunk) / np.vecdot(trunk, trunk), 0, 1)
        return compute_norm(offsets - fractions[..., None] * trunk)


@dataclass(frozen=True)
class Pair:
    """Two people in the roles of an action."""

    actor: Person
    partner: Person

    @classmethod
    def from_motion(cls, motion: Motion) -> Pair:
        """Return the people of `motion`, which has the standard skeleton and 30 fps, with person 0 as the actor."""
        return cls(*map(Person, motion.joints[:, :, :BODY_JOINT_COUNT]))

    @cached_property
    def swapped(self) -> Pair:
        """The same people with their roles exchanged."""
        return Pair(self.partner, self.actor)

    @cached_property
    def distance(self) -> Signal:
        """The horizontal distance between the pelvises."""
        return compute_norm((self.partner.pelvis - self.actor.pelvis) * _HORIZONTAL_MASK)

    @cached_property
    def direction(self) -> Vectors:
        """The horizontal unit vector from the actor to the partner."""
        return normalize_vectors((self.partner.pelvis - self.actor.pelvis) * _HORIZONTAL_MASK)

    @cached_property
    def facing_cosine(self) -> Signal:
        """The smaller of the two people's cosines between their heading and the direction to the other."""
        return np.minimum(
            np.vecdot(self.actor.forward, self.direction), np.vecdot(self.partner.forward, -self.direction)
        )

    @cached_property
    def heading_cosine(self) -> Signal:
        """The cosine of the angle between the two headings."""
        return np.vecdot(self.actor.forward, self.partner.forward)

    @cached_property
    def hand_distances(self) -> Float[np.ndarray, "2 2 frames"]:
        """The distance from each hand of the actor to each hand of the partner."""
        return compute_norm(self.actor.hands[:, None] - self.partner.hands)

    @cached_property
    def trunk_distances(self) -> Float[np.ndarray, "2 frames"]:
        """The distance from each hand of the actor to the axis of the partner's trunk."""
        return self.partner.compute_trunk_distance(self.actor.hands)

    @cached_property
    def head_distances(self) -> Float[np.ndarray, "2 frames"]:
        """The distance from each hand of the actor to the centre of the partner's head."""
        return compute_norm(self.actor.hands - self.partner.head)

"""A geometric check for each action of InterAct's starter. Distances are exact, from joints or markers to the mesh."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import cached_property

import numpy as np
from jaxtyping import Bool, Float

from hhi_core import Motion
from hhi_core.body import marker_positions
from hhi_core.geometry import surface_of
from hhi_core.motion import FOOT_JOINTS, HAND_JOINTS, JOINT_INDEX, WRIST_JOINTS, RigidObject, normalize_vectors
from interact_hoi.correction.object_motion import compute_min_heights
from interact_hoi.scene import get_marker_indices

FPS = 10
"""The frame rate at which clips are measured, which is that of the starter's state."""
MAX_CONTACT_DISTANCE = 0.05
MIN_HELD_FRACTION = 0.9
FLOOR_TOLERANCE = 0.05
MIN_RISE = 0.2
MIN_TRAVEL = 0.5
MIN_SPEED = 0.15
LIPS_OFFSET = np.array([0, 0.03, 0.135])
"""The position of the open body's lips in its head joint's frame."""

FrameValues = Float[np.ndarray, " frames"]
Criteria = dict[str, bool | np.bool_]


@dataclass(frozen=True)
class Measurements:
    """Per-frame measurements of the first person and the first object of a clip at `FPS`."""

    motion: Motion

    @property
    def object(self) -> RigidObject:
        """The manipulated object."""
        return self.motion.objects[0]

    def get_joint(self, name: str) -> Float[np.ndarray, "frames 3"]:
        """Return the world positions of the joint `name`."""
        return self.motion.joints[0, :, JOINT_INDEX[name]]

    def measure_distances(self, points: Float[np.ndarray, "frames points 3"]) -> Float[np.ndarray, "frames points"]:
        """Return the signed distances from the world `points` to the object."""
        return surface_of(self.object.mesh).query(self.object.to_local(points))[0]

    @cached_property
    def is_held(self) -> Bool[np.ndarray, " frames"]:
        """Whether a wrist or finger joint is within `MAX_CONTACT_DISTANCE` of the object, or inside it."""
        hand_joints = self.motion.joints[0][:, [*WRIST_JOINTS, *HAND_JOINTS[0], *HAND_JOINTS[1]]]
        return self.measure_distances(hand_joints).min(axis=1) <= MAX_CONTACT_DISTANCE

    def compute_held_fraction(self, frame_mask: Bool[np.ndarray, " frames"]) -> float:
        """Return the fraction of the frames in `frame_mask` in which the object is held, or 0 if it selects none."""
        return float(self.is_held[frame_mask].mean()) if frame_mask.any() else 0.0

    @cached_property
    def heights(self) -> FrameValues:
        """The height of the object's lowest vertex."""
        return compute_min_heights(self.object)

    @cached_property
    def tilts(self) -> FrameValues:
        """The angle between the object's initial up direction and the vertical, in degrees."""
        return np.degrees(np.arccos((self.object.rotations[:, 1] @ self.object.rotations[0, 1]).clip(-1, 1)))

    @cached_property
    def velocities(self) -> Float[np.ndarray, "frames 3"]:
        """The horizontal velocity of the object's centre, in m/s."""
        return np.gradient(self.object.world_centers, axis=0) * [FPS, 0, FPS]

    @property
    def is_moving(self) -> Bool[np.ndarray, " frames"]:
        """Whether the object's horizontal speed exceeds `MIN_SPEED`."""
        return np.linalg.norm(self.velocities, axis=1) > MIN_SPEED

    @property
    def travel(self) -> float:
        """The horizontal distance between the object's first and last positions."""
        return float(np.linalg.norm((self.object.world_centers[-1] - self.object.world_centers[0])[::2]))

    @property
    def outward_travel(self) -> float:
        """The object's path length along the direction from the pelvis to the object. It is negative for a pull."""
        directions = normalize_vectors((self.object.world_centers - self.get_joint("pelvis")) * [1, 0, 1])
        return float((self.velocities * directions).sum() / FPS)


def _check_lift(clip: Measurements) -> Criteria:
    return {
        "starts on the floor": clip.heights[0] <= FLOOR_TOLERANCE,
        "rises": clip.heights.max() - clip.heights[0] >= MIN_RISE,
        "held": clip.compute_held_fraction(clip.heights > FLOOR_TOLERANCE) >= MIN_HELD_FRACTION,
    }


def _check_lift_and_release(clip: Measurements) -> Criteria:
    return _check_lift(clip) | {"ends on the floor": clip.heights[-1] <= FLOOR_TOLERANCE}


def _check_carry(clip: Measurements) -> Criteria:
    return _check_lift_and_release(clip) | {"travels": clip.travel >= MIN_TRAVEL}


def _check_lift_in_place(clip: Measurements) -> Criteria:
    return _check_lift_and_release(clip) | {"returns": clip.travel < MIN_TRAVEL, "upright": clip.tilts.max() < 45}


def _check_tip_in_air(clip: Measurements) -> Criteria:
    is_tipped = (clip.tilts >= 45) & (clip.heights > MIN_RISE)
    return _check_lift_and_release(clip) | {"tips": is_tipped.any(), "returns": clip.travel < MIN_TRAVEL}


def _check_invert_overhead(clip: Measurements) -> Criteria:
    is_overhead = clip.object.world_centers[:, 1] > clip.get_joint("head")[:, 1]
    return _check_lift_and_release(clip) | {"inverted overhead": (is_overhead & (clip.tilts >= 135)).any()}


def _check_slide(clip: Measurements) -> Criteria:
    return {
        "stays on the floor": clip.heights.max() <= 2 * FLOOR_TOLERANCE,
        "held": clip.compute_held_fraction(clip.is_moving) >= 0.8,
    }


def _check_push(clip: Measurements) -> Criteria:
    return _check_slide(clip) | {"moves away": clip.outward_travel >= MIN_TRAVEL}


def _check_pull(clip: Measurements) -> Criteria:
    return _check_slide(clip) | {"follows": clip.outward_travel <= -MIN_TRAVEL}


def _check_drag(clip: Measurements) -> Criteria:
    return _check_slide(clip) | {
        "travels": clip.travel >= MIN_TRAVEL,
        "tilted": (clip.tilts[clip.is_moving] >= 10).sum() >= FPS,
    }


def _check_turn(clip: Measurements) -> Criteria:
    x_axes = clip.object.rotations @ clip.object.rotations[0, 0]
    yaw_angles = np.degrees(np.unwrap(np.arctan2(x_axes[:, 2], x_axes[:, 0])))
    return _check_slide(clip) | {"turns": np.ptp(yaw_angles) >= 60, "returns": clip.travel < MIN_TRAVEL}


def _check_tableware(clip: Measurements) -> Criteria:
    is_in_air = clip.is_moving | (clip.tilts >= 20) | (clip.heights > clip.heights[[0, -1]].max() + FLOOR_TOLERANCE)
    return {
        "starts and ends on a surface": clip.heights[[0, -1]].min() >= 0.5,
        "ends upright": clip.tilts[-1] < 20,
        "held": clip.compute_held_fraction(is_in_air) >= MIN_HELD_FRACTION,
    }


def _check_move_between_surfaces(clip: Measurements) -> Criteria:
    return _check_tableware(clip) | {"travels": clip.travel >= MIN_TRAVEL, "upright": clip.tilts.max() < 30}


def _check_drink(clip: Measurements) -> Criteria:
    head_rotations = clip.motion.world_rotations[0, :, JOINT_INDEX["head"]]
    lips = clip.get_joint("head") + head_rotations @ LIPS_OFFSET
    vertices = np.asarray(clip.object.mesh.vertices)
    vertex_heights = vertices @ clip.object.rotations[0, 1]
    rim = clip.object.to_world(vertices[vertex_heights >= vertex_heights.max() - 0.01])
    is_at_lips = np.linalg.norm(rim - lips[:, None], axis=-1).min(axis=1) <= MAX_CONTACT_DISTANCE
    return _check_tableware(clip) | {"rim at the lips": (is_at_lips & (clip.tilts >= 30)).sum() >= FPS / 2}


def _check_pour(clip: Measurements) -> Criteria:
    is_below_shoulders = clip.object.world_centers[:, 1] < clip.get_joint("neck")[:, 1]
    return _check_tableware(clip) | {"tilts": ((clip.tilts >= 30) & is_below_shoulders).sum() >= FPS / 2}


def _check_sit(clip: Measurements) -> Criteria:
    marker_distances = clip.measure_distances(marker_positions(clip.motion)[0])
    pelvis = clip.get_joint("pelvis")
    # The point 12 cm below the pelvis joint is on the skin of a seated person.
    seat_distances = clip.measure_distances(pelvis[:, None] - [0, 0.12, 0])[:, 0]
    torso_indices = get_marker_indices("C7 CLAV STRN T8 MBLLY LBAK RBAK LFWT RFWT")
    final_frames = slice(-FPS // 2, None)
    return {
        "sits down": pelvis[0, 1] - pelvis[-1, 1] >= 0.15,
        "on the seat": np.abs(seat_distances[final_frames]).max() <= MAX_CONTACT_DISTANCE,
        "torso outside": marker_distances[:, torso_indices].min() > -0.01,
        "feet on the floor": clip.motion.joints[0][final_frames, FOOT_JOINTS, 1].min(axis=1).max() <= 0.1,
        "seat is still": np.ptp(clip.object.world_centers, axis=0).max() <= 0.05 and clip.tilts.max() < 5,
    }


CHECKS: dict[str, Callable[[Measurements], Criteria]] = {
    "carry": _check_carry,
    "lift_in_place": _check_lift_in_place,
    "tip_in_air": _check_tip_in_air,
    "invert_overhead": _check_invert_overhead,
    "push": _check_push,
    "pull": _check_pull,
    "drag": _check_drag,
    "turn": _check_turn,
    "move_between_surfaces": _check_move_between_surfaces,
    "drink": _check_drink,
    "pour": _check_pour,
    "sit": _check_sit,
}
"""The check of each action in tools/prompts/human_object.toml."""


def find_failed_criteria(action: str, motion: Motion) -> list[str]:
    """Return the names of the criteria of `action` that `motion` does not meet. It passes if there are none."""
    criteria = CHECKS[action](Measurements(motion.resample(FPS)))
    return [name for name, is_met in criteria.items() if not is_met]

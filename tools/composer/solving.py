"""Solve two posed people for their targets, planted feet, the floor and overlap, and measure the result."""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import cache

import numpy as np
import torch
from jaxtyping import Float, Int

from hhi_core import metrics
from hhi_core.body import KinematicState, QuadraticPenalties, SolverStepConfig, load_open_body
from hhi_core.constraints import build_point_penalties
from hhi_core.geometry.spheres import CollisionSpheres, fit_collision_spheres, subsample_vertices
from hhi_core.motion import BODY_JOINT_COUNT, Motion, merge_people
from hhi_core.refinement.feet import build_floor_penalties, build_foot_lock_term
from hhi_core.refinement.joint_tracking import JointTrackingTerm
from hhi_core.refinement.people import BodyCollider, PairContactTerm
from hhi_core.refinement.skin import SkinnedPoints

_STEP_CONFIG = SolverStepConfig(
    # The toes and wrists keep their rotations.
    tuple(index for index in range(BODY_JOINT_COUNT - 2) if index not in (10, 11)),
    regularization_weight=1.0,
    smoothing_seconds=0.1,
    damping=0.5,
)
_STEP_COUNT = 4
_TARGET_WEIGHT = 30.0
_TRACKING_WEIGHT = 0.7
_SWING_WEIGHT = 5.0
_STANCE_WEIGHT = 200.0
_FLOOR_WEIGHT = 60.0


@dataclass(frozen=True, eq=False)
class TargetTrajectory:
    """The world positions that a joint should follow, with a weight from 0 to 1 for each frame."""

    joint_index: int
    positions: Float[np.ndarray, "frames 3"]
    weights: Float[np.ndarray, " frames"]

    def build_penalties(self, state: KinematicState) -> QuadraticPenalties:
        """Build the penalties at the current pose of `state`."""
        return build_point_penalties(
            self.joint_index,
            torch.arange(len(self.weights)),
            state.joints[:, self.joint_index],
            state.make_tensor(self.positions),
            state.make_tensor(_TARGET_WEIGHT * self.weights[:, None] ** 4),
        )


@dataclass(frozen=True)
class ClipQuality:
    """The measures that `Prototype.max_skating`, `max_overlap` and `max_acceleration` limit."""

    skating: float
    overlap: float
    acceleration: float

    def __str__(self) -> str:
        return f"skating {self.skating:.2f} m/s, overlap {self.overlap:.3f} m, acceleration {self.acceleration:.2f} m"


@cache
def _build_collision_model() -> tuple[CollisionSpheres, Int[np.ndarray, " samples"]]:
    """Return the open body's collision spheres, and the indices of the vertices that are kept above the floor."""
    body = load_open_body()
    return fit_collision_spheres(body), subsample_vertices(body, 0.09, 0.09)


def _measure_overlap(collider_a: BodyCollider, collider_b: BodyCollider) -> float:
    distances = torch.cdist(collider_a.centers[::2], collider_b.centers[::2]).amin(dim=0)
    return float((collider_a.radii[:, None] + collider_b.radii - distances).max().clamp(min=0))


def solve_pair(people: Sequence[Motion], targets: Sequence[Sequence[TargetTrajectory]]) -> tuple[Motion, ClipQuality]:
    """Return the two `people`, who have the open body's proportions, solved for their `targets`."""
    spheres, floor_vertex_indices = _build_collision_model()
    states = [KinematicState.from_person(person, 0, torch.device("cpu")) for person in people]
    colliders = [BodyCollider(state, spheres) for state in states]
    contact_term = PairContactTerm(*colliders)
    floor_points = [SkinnedPoints(state, load_open_body(), floor_vertex_indices) for state in states]
    tracking_terms = [
        (
            build_foot_lock_term(state, person, 0, _SWING_WEIGHT, _STANCE_WEIGHT),
            JointTrackingTerm(state, range(BODY_JOINT_COUNT), person.joints[0, :, :BODY_JOINT_COUNT], _TRACKING_WEIGHT),
        )
        for state, person in zip(states, people, strict=True)
    ]
    for _ in range(_STEP_COUNT):
        for index, contact_penalties in enumerate(contact_term.build_penalties((0.5, 0.5))):
            penalties = [
                *(term.build_penalties() for term in tracking_terms[index]),
                *(target.build_penalties(states[index]) for target in targets[index]),
                build_floor_penalties(floor_points[index], _FLOOR_WEIGHT),
                contact_penalties,
            ]
            states[index].step(penalties, _STEP_CONFIG)
            colliders[index].update_centers()
            floor_points[index].update_points()
    motion = merge_people([state.to_motion(person) for state, person in zip(states, people, strict=True)])
    accelerations = np.linalg.norm(np.diff(motion.joints[:, :, :BODY_JOINT_COUNT], n=2, axis=1), axis=-1)
    quality = ClipQuality(float(metrics.foot_skating(motion)), _measure_overlap(*colliders), float(accelerations.max()))
    return motion, quality

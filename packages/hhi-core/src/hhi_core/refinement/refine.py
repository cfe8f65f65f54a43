"""Post-processing that makes a clip of people physically plausible with minimal change."""

from collections.abc import Callable, Collection, Iterable, Sequence
from itertools import combinations
from typing import Protocol

import numpy as np
import torch

from hhi_core.body import Body, BodySource, dress
from hhi_core.body.penalties import QuadraticPenalties
from hhi_core.body.solver import KinematicState, SolverStepConfig
from hhi_core.devices import DeviceLike, resolve_device
from hhi_core.geometry.spheres import CollisionSpheres, fit_collision_spheres
from hhi_core.motion.clip import Motion, merge_people
from hhi_core.motion.hands import WRIST_JOINTS
from hhi_core.motion.rotations import Y_AXIS
from hhi_core.motion.skeleton import BODY_JOINT_COUNT
from hhi_core.motion.windows import solve_motion_in_windows
from hhi_core.refinement.feet import (
    build_floor_penalties,
    build_foot_lock_term,
    estimate_floor_height,
    select_collision_vertices,
)
from hhi_core.refinement.fingers import pose_fingers
from hhi_core.refinement.joint_tracking import JointTrackingTerm
from hhi_core.refinement.people import BodyCollider, PairContactTerm
from hhi_core.refinement.skin import SkinnedPoints
from hhi_core.settings import require

_STEP_CONFIG = SolverStepConfig(
    tuple(range(BODY_JOINT_COUNT)), regularization_weight=1.0, smoothing_seconds=0.1, damping=0.5
)
_STEP_COUNT = 8
_TRACKING_WEIGHT = 0.7
_LOCK_WEIGHT = 200.0
_SWING_WEIGHT = 5.0
_FLOOR_WEIGHT = 40.0


class PenaltyTerm(Protocol):
    """A term of one person's energy."""

    def build_penalties(self) -> QuadraticPenalties:
        """Build the penalties at the current pose."""


TermBuilder = Callable[[Sequence[KinematicState], Motion, int], Sequence[PenaltyTerm]]
"""A function from the states of all people, their window of a clip and a person's index to that person's terms."""


def _build_tracking_terms(states: Sequence[KinematicState], motion: Motion, person_index: int) -> list[PenaltyTerm]:
    """Build the foot lock term and the term that keeps the body joints near their input positions."""
    state = states[person_index]
    tracking_weights = np.full(BODY_JOINT_COUNT, _TRACKING_WEIGHT)
    # The wrists are locked if there are objects, because the hands may be holding one.
    tracking_weights[WRIST_JOINTS] += _LOCK_WEIGHT * bool(motion.objects)
    return [
        build_foot_lock_term(state, motion, person_index, _SWING_WEIGHT, _LOCK_WEIGHT),
        JointTrackingTerm(
            state, _STEP_CONFIG.free_joints, motion.joints[person_index, :, :BODY_JOINT_COUNT], tracking_weights
        ),
    ]


def refine_window(
    motion: Motion,
    bodies: list[Body],
    spheres: list[CollisionSpheres],
    fixed_indices: Collection[int],
    device: torch.device,
    build_terms: TermBuilder = _build_tracking_terms,
    steps: Iterable[int] = range(_STEP_COUNT),
) -> Motion:
    """Minimize the terms from `build_terms` and the penetrations, with a Gauss-Newton step for each of `steps`."""
    colliders = [
        BodyCollider(KinematicState.from_person(motion, person_index, device), person_spheres)
        for person_index, person_spheres in enumerate(spheres)
    ]
    person_indices = range(len(colliders))
    free_people = [person_index for person_index in person_indices if person_index not in fixed_indices]
    skinned_points = {
        person_index: SkinnedPoints(
            colliders[person_index].state, bodies[person_index], select_collision_vertices(bodies[person_index], 0.04)
        )
        for person_index in free_people
    }
    states = [collider.state for collider in colliders]
    tracking_terms = {person_index: build_terms(states, motion, person_index) for person_index in free_people}
    contact_terms = {(i, j): PairContactTerm(colliders[i], colliders[j]) for i, j in combinations(person_indices, 2)}
    for _ in steps:
        contact_penalties = {person_index: [] for person_index in person_indices}
        for pair, contact_term in contact_terms.items():
            correction_fractions = (0.5, 0.5) if set(pair) <= set(free_people) else (1, 1)
            for person_index, penalties in zip(pair, contact_term.build_penalties(correction_fractions), strict=True):
                contact_penalties[person_index].append(penalties)
        for person_index in free_people:
            collider = colliders[person_index]
            floor_penalties = build_floor_penalties(skinned_points[person_index], _FLOOR_WEIGHT)
            tracking_penalties = [term.build_penalties() for term in tracking_terms[person_index]]
            collider.state.step([*contact_penalties[person_index], *tracking_penalties, floor_penalties], _STEP_CONFIG)
            collider.update_centers()
            skinned_points[person_index].update_points()
    return merge_people(
        [
            person_motion if person_index in fixed_indices else colliders[person_index].state.to_motion(person_motion)
            for person_index, person_motion in enumerate(map(motion.select, person_indices))
        ]
    )


def check_fixed_people(fixed: Collection[int], person_count: int) -> None:
    """Raise `InputError` unless `fixed` holds indices of the `person_count` people."""
    require(
        all(0 <= person_index < person_count for person_index in fixed),
        f"fixed={fixed} must hold person indices from 0 to {person_count - 1}",
    )


def refine(
    motion: Motion, *, fixed: Collection[int] = (), body: BodySource | None = None, device: DeviceLike = None
) -> Motion:
    """Return `motion` with foot skating, floor penetration and body overlap reduced, and hand contacts preserved.

    Static fingers are posed by `pose_fingers`. The people whose indices are in `fixed` are unchanged, and the others
    move to avoid them.
    """
    check_fixed_people(fixed, motion.num_people)
    motion, bodies = dress(motion, body)
    spheres = [fit_collision_spheres(bound_body) for bound_body in bodies]
    torch_device = resolve_device(device)
    floor_height = estimate_floor_height(motion)
    leveled_motion = motion.moved(shift=-floor_height * Y_AXIS)
    refined_motion = solve_motion_in_windows(
        leveled_motion.num_frames,
        lambda *frame_range: refine_window(leveled_motion.crop(*frame_range), bodies, spheres, fixed, torch_device),
    )
    refined_motion = pose_fingers(refined_motion, fixed=fixed)
    # A negative floor offset stays removed unless someone is fixed; a raised floor may be intentional and is restored.
    return refined_motion.moved(shift=floor_height * Y_AXIS) if floor_height > 0 or fixed else refined_motion

"""The hand stage: optimize contact, penetration and finger joint limits. Only wrists and fingers rotate."""

from collections.abc import Sequence

import torch
from jaxtyping import Float
from torch import Tensor

from hhi_core.body import Body, KinematicState, SolverStepConfig, get_joint_limits
from hhi_core.motion import HAND_JOINTS, Motion, merge_people
from hhi_core.refinement import SignedDistances
from interact_hoi.correction.grasps import HandSkin, estimate_contact_intent
from interact_hoi.correction.movable_object import MovableObject

_STEP_COUNT = 14
_REGULARIZATION_WEIGHT = 1.0
_DAMPING = 4.0
_SMOOTHING_SECONDS = 0.1
_PENETRATION_WEIGHT = 60.0
_MIN_CLEARANCE = 0.001
# The attraction weight and maximum distance in metres. Captured fingers are attracted only to very close surfaces.
_STATIC_FINGER_ATTRACTION = (4.0, 0.10)
_CAPTURED_FINGER_ATTRACTION = (1.0, 0.025)
_RELAXED_CURL_RADIANS = 0.25


def _relax_fingers(state: KinematicState, side_index: int, contact_weights: Float[Tensor, "frames 1"]) -> None:
    """Clamp uncaptured fingers to their joint limits, and curl them to a relaxed pose where `contact_weights` is 0."""
    angles = state.compute_joint_angles(HAND_JOINTS[side_index])
    angles[:, :-3, 2] += _RELAXED_CURL_RADIANS * (2 * side_index - 1) * (1 - contact_weights)
    state.set_joint_angles(
        HAND_JOINTS[side_index], angles.clamp(*state.make_tensor(get_joint_limits()[:, HAND_JOINTS[side_index]]))
    )
    state.reset_reference_pose()


def _correct_hand(
    hand_skin: HandSkin, side_index: int, movable_objects: list[MovableObject], has_static_fingers: bool
) -> None:
    state = hand_skin.state
    intents = [estimate_contact_intent(hand_skin, movable_object) for movable_object in movable_objects]
    if has_static_fingers:
        zero_weights = torch.zeros_like(hand_skin.points[:, 0, :1])
        contact_weights = torch.stack([zero_weights, *(intent.weights for intent in intents)]).amax(dim=0)
        _relax_fingers(state, side_index, contact_weights)
    attraction_weight, max_distance = _STATIC_FINGER_ATTRACTION if has_static_fingers else _CAPTURED_FINGER_ATTRACTION
    step_config = SolverStepConfig(hand_skin.joint_indices, _REGULARIZATION_WEIGHT, _SMOOTHING_SECONDS, _DAMPING)
    for step in range(_STEP_COUNT if movable_objects else 0):
        hand_skin.update_points()
        penalties = []
        for movable_object, intent in zip(movable_objects, intents, strict=True):
            signed_distances = SignedDistances.from_query(hand_skin, movable_object)
            # The attraction decays, so that the last steps mainly resolve penetration.
            attraction_scale = min(1, (_STEP_COUNT - step) / 4)
            penalties += [
                signed_distances.build_penetration_penalties(
                    _PENETRATION_WEIGHT, intent.clearances.clamp(min=_MIN_CLEARANCE)
                ),
                hand_skin.compute_attraction_penalties(
                    signed_distances, attraction_scale * attraction_weight * intent.weights, max_distance
                ),
            ]
        state.step(penalties, step_config)
    finger_joints = tuple(HAND_JOINTS[side_index])
    state.set_joint_angles(
        finger_joints, state.compute_joint_angles(finger_joints).clamp(*state.get_effective_limits(finger_joints))
    )


def correct_hands(
    motion: Motion,
    bodies: list[Body],
    movable_objects: list[MovableObject],
    has_static_fingers: Sequence[Sequence[bool]],
    device: torch.device,
) -> Motion:
    """Return `motion` with corrected hands. `has_static_fingers` holds `detect_static_fingers` for each person."""
    corrected_people = []
    for person_index, body in enumerate(bodies):
        state = KinematicState.from_person(motion, person_index, device)
        # SMPL has no fingers to pose.
        hand_count = 0 if (shape := motion.shapes[person_index]) and shape.family == "smpl" else 2
        for side_index in range(hand_count):
            _correct_hand(
                HandSkin(state, body, side_index, 0.008),
                side_index,
                movable_objects,
                has_static_fingers[person_index][side_index],
            )
        corrected_people.append(state.to_motion(motion.select(person_index)))
    return merge_people(corrected_people)

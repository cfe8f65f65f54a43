"""A geometric check for each of 20 everyday actions, in metres, seconds, degrees and frames at 30 fps.

Each check states what a viewer has to see. Its tolerances are validated on training clips, never on a model's output.
"""

from collections.abc import Callable

import numpy as np
from jaxtyping import Bool
from scipy.ndimage import maximum_filter1d

from support.pair_geometry import (
    Pair,
    Person,
    Signal,
    compute_norm,
    count_consecutive_frames,
    count_reversals,
)

HAND_CONTACT = 0.2
"""The maximum distance between the centres of two touching palms: a hand's length."""
HEAD_CONTACT = 0.27
"""The maximum distance from a touching palm to the centre of the head: its radius, and 15 cm of tolerance."""
TRUNK_CONTACT = 0.3
"""The maximum distance from a touching palm to the trunk's axis: its radius, and 15 cm of tolerance."""
MIN_STANDING_HEIGHT = 0.72
"""The minimum pelvis height of a person on their feet."""
MIN_WALKING_SPEED = 0.4
HOLD_FRAMES = 10

type Mask = Bool[np.ndarray, "*batch frames"]


def _is_held(mask: Mask, frame_count: int = HOLD_FRAMES) -> bool:
    return count_consecutive_frames(mask) >= frame_count


def _compute_recent_maximum(signal: Signal, frame_count: int) -> Signal:
    """Return the maximum of `signal` over each frame and the `frame_count` frames before it."""
    return maximum_filter1d(signal, frame_count + 1, origin=frame_count // 2, mode="nearest")


def _compute_upcoming_maximum(signal: Signal, frame_count: int) -> Signal:
    """Return the maximum of `signal` over each frame and the `frame_count` frames after it."""
    return _compute_recent_maximum(signal[..., ::-1], frame_count)[..., ::-1]


def _find_standing_face_to_face(pair: Pair) -> Mask:
    lowest_pelvis = np.minimum(pair.actor.pelvis[:, 1], pair.partner.pelvis[:, 1])
    return (pair.facing_cosine > 0.3) & (lowest_pelvis > MIN_STANDING_HEIGHT)


def _compute_height_above_shoulders(person: Person) -> Signal:
    return person.hands[..., 1] - person.get_sides("shoulder")[..., 1]


def _compute_reach(pair: Pair) -> Signal:
    """Return how far each hand of the actor is from the actor's chest, in the direction of the partner."""
    return np.vecdot(pair.actor.hands - pair.actor.chest, pair.direction)


def _compute_lateral_offset(pair: Pair) -> Signal:
    """Return the signed distance of each hand of the actor from the vertical plane through both pelvises."""
    return np.cross(pair.direction, pair.actor.hands - pair.actor.pelvis)[..., 1]


def _find_hands_on_back(pair: Pair) -> Mask:
    """Return where each hand of the actor touches the partner's trunk behind its axis."""
    trunk_center = (pair.partner.chest + pair.partner.pelvis) / 2
    is_behind = np.vecdot(pair.actor.hands - trunk_center, pair.partner.forward) < 0
    return is_behind & (pair.trunk_distances < TRUNK_CONTACT)


def _find_hand_strikes(pair: Pair) -> Mask:
    """Return where only one hand of the actor is at the partner's head or chest, briefly, after a fast movement."""
    is_at_chest = compute_norm(pair.actor.hands - pair.partner.chest) < TRUNK_CONTACT
    is_touching = (pair.head_distances < HEAD_CONTACT) | is_at_chest
    is_fast = _compute_recent_maximum(pair.actor.hand_speeds, 8) > 1.2
    is_in_front = np.vecdot(pair.partner.forward, -pair.direction) > 0.3
    is_brief = _compute_upcoming_maximum((~is_touching).astype(float), 25) > 0
    return is_touching & ~is_touching[::-1] & is_fast & is_brief & is_in_front & (pair.distance > 0.55)


def _find_swings(pair: Pair) -> Mask:
    """Return where a hand of the actor has just come from far to the side, at chest height or above."""
    is_high = _compute_height_above_shoulders(pair.actor) > -0.15
    return _compute_recent_maximum(np.abs(_compute_lateral_offset(pair)) * is_high, 15) > 0.42


def _throws_punch(pair: Pair) -> bool:
    """Return whether a hand of the actor extends quickly towards the partner's head, whether it lands or not."""
    reach = _compute_reach(pair)
    extension = reach + _compute_recent_maximum(-reach, 15)
    is_high = _compute_height_above_shoulders(pair.actor) > -0.2
    return bool(np.any((extension > 0.25) & (reach > 0.5) & is_high & (pair.head_distances < 0.6)))


def _find_guard(pair: Pair) -> Mask:
    """Return where both hands of the actor are raised towards the partner."""
    return ((_compute_height_above_shoulders(pair.actor) > -0.3) & (_compute_reach(pair) > 0.05)).all(axis=0)


def _find_hand_meeting(pair: Pair) -> Mask:
    """Return where each pair of hands is in contact between waist and shoulder height, the people standing apart."""
    is_between = (_compute_height_above_shoulders(pair.actor) < 0.05) & (pair.actor.hands[..., 1] > 0.75)
    is_apart = _find_standing_face_to_face(pair) & (pair.distance > 0.55)
    return (pair.hand_distances < HAND_CONTACT) & is_between[:, None] & is_apart


def _starts_on_floor(person: Person) -> bool:
    return bool(person.pelvis[:, 1].min() < 0.4)


def is_hand_over(pair: Pair) -> bool:
    """Two hands meet. The actor's was already raised, and then drops. The partner's stays raised to the end."""
    if _starts_on_floor(pair.actor) or _starts_on_floor(pair.partner):
        return False
    actor_heights, partner_heights = map(_compute_height_above_shoulders, (pair.actor, pair.partner))
    is_released = (actor_heights[:, :5].mean(axis=1) > -0.4) & (actor_heights[:, -5:].mean(axis=1) < -0.4)
    is_received = (partner_heights[:, :5].mean(axis=1) < -0.4) & (partner_heights[:, -5:].mean(axis=1) > -0.3)
    return _is_held(_find_hand_meeting(pair) & is_released[:, None, None] & is_received[:, None], 3)


def is_handshake(pair: Pair) -> bool:
    """The right hands (or the left) stay clasped between two upright people, and nothing is handed over."""
    is_clasped = _find_hand_meeting(pair)[[0, 1], [0, 1]]
    is_upright = np.maximum(pair.actor.lean, pair.partner.lean) < 35
    has_other_purpose = any(_starts_on_floor(roles.actor) or is_hand_over(roles) for roles in (pair, pair.swapped))
    return _is_held(is_clasped & is_upright & (_compute_reach(pair) > 0.25)) and not has_other_purpose


def is_high_five(pair: Pair) -> bool:
    """Two palms meet above the shoulders, for less than a second, away from the faces."""
    is_high = (_compute_height_above_shoulders(pair.actor) > 0.1) & (pair.head_distances > HEAD_CONTACT)
    is_partner_high = _compute_height_above_shoulders(pair.partner) > 0.1
    is_touching = (pair.hand_distances < HAND_CONTACT + 0.05) & is_high[:, None] & is_partner_high
    is_other_hand_low = (_compute_height_above_shoulders(pair.actor) < -0.3).any(axis=0)
    return 1 <= count_consecutive_frames(is_touching & is_other_hand_low) < 30


def is_hand_in_hand_walk(pair: Pair) -> bool:
    """Both walk side by side for a second, with their inner hands together below the head."""
    is_low = _compute_height_above_shoulders(pair.actor) < 0.15
    is_joined = ((pair.hand_distances < HAND_CONTACT + 0.05) & is_low[:, None]).any(axis=(0, 1))
    is_abreast = (pair.heading_cosine > 0.5) & (np.abs(np.vecdot(pair.direction, pair.actor.forward)) < 0.6)
    is_walking = np.minimum(pair.actor.speed, pair.partner.speed) > MIN_WALKING_SPEED
    return _is_held(is_joined & is_abreast & is_walking, 30)


def is_conversation(pair: Pair) -> bool:
    """Both stand upright, face to face and without touching, and the actor gestures below the head."""
    people = (pair.actor, pair.partner)
    is_calm = [(person.speed < MIN_WALKING_SPEED) & (np.abs(person.lean) < 25) for person in people]
    is_in_position = _find_standing_face_to_face(pair) & (pair.distance < 2) & is_calm[0] & is_calm[1]
    hand_heights = np.stack([*map(_compute_height_above_shoulders, people)])
    is_touching = (pair.hand_distances.min() < HAND_CONTACT) or has_body_contact(pair)
    is_gesturing = (hand_heights[0] > -0.4) & (pair.actor.hand_speeds > 0.15)
    return bool(
        is_in_position.mean() > 0.9
        and not is_touching
        and (hand_heights > 0.3).any(axis=(0, 1)).mean() < 0.2
        and is_gesturing.any(axis=0).mean() > 0.2
    )


def is_hug(pair: Pair) -> bool:
    """The chests are together, face to face, and each person has a hand on the other's back, one of them both."""
    is_close = _find_standing_face_to_face(pair) & (compute_norm(pair.actor.chest - pair.partner.chest) < 0.45)
    return _is_held(is_close & _find_hands_on_back(pair).all(axis=0) & _find_hands_on_back(pair.swapped).any(axis=0))


def is_kiss(pair: Pair) -> bool:
    """The faces touch: the heads are in front of each other, not side by side as in a hug."""
    head_offset = pair.partner.head - pair.actor.head
    is_aligned = np.abs(np.cross(pair.direction, head_offset)[:, 1]) < 0.08
    is_touching = is_aligned & (compute_norm(head_offset) < 0.3)
    return _is_held(_find_standing_face_to_face(pair) & is_touching & (pair.distance > 0.3))


def is_punch(pair: Pair) -> bool:
    """One hand of the actor strikes the partner's head or chest from the front, and the partner does not fight back."""
    is_straight_strike = _find_hand_strikes(pair) & (_compute_reach(pair) > 0.4)
    return bool(is_straight_strike.any()) and not (is_slap(pair) or is_push(pair) or _throws_punch(pair.swapped))


def is_slap(pair: Pair) -> bool:
    """One hand of the actor swings from the side onto the partner's head. The actor's other hand keeps no guard."""
    is_at_head = pair.head_distances < HEAD_CONTACT
    return bool(np.any(_find_hand_strikes(pair) & is_at_head & _find_swings(pair) & ~_find_guard(pair)))


def is_kick(pair: Pair) -> bool:
    """One foot of the actor rises above knee height in front of them and reaches the partner's trunk or thighs."""
    feet = pair.actor.get_sides("foot")
    is_raised = (feet[..., 1] > 0.5) & (feet[::-1, :, 1] < 0.25)
    is_extended = np.vecdot(feet - pair.actor.pelvis, pair.direction) > 0.45
    return bool(np.any(is_raised & is_extended & (pair.partner.compute_trunk_distance(feet) < TRUNK_CONTACT + 0.15)))


def is_push(pair: Pair) -> bool:
    """Both hands of the actor are on the near side of the partner's trunk, and then the partner is driven away."""
    is_near_side = np.vecdot(pair.partner.chest - pair.actor.hands, pair.direction) > 0.05
    is_touching = ((pair.trunk_distances < TRUNK_CONTACT + 0.05) & is_near_side).all(axis=0)
    retreat_speed = _compute_upcoming_maximum(np.vecdot(pair.partner.velocity, pair.direction), 20)
    separation = _compute_upcoming_maximum(pair.distance, 40) - pair.distance
    return bool(np.any(is_touching & (retreat_speed > 0.5) & (separation > 0.4)))


def is_fist_fight(pair: Pair) -> bool:
    """Each person keeps a guard at arm's length for much of the time, and throws a punch at the other."""
    is_apart = pair.distance > 0.6
    return all(_throws_punch(roles) and np.mean(_find_guard(roles) & is_apart) > 0.4 for roles in (pair, pair.swapped))


def is_sword_fight(pair: Pair) -> bool:
    """A blade's length apart and in a wide stance, each person holds one arm towards the other. The actor lunges."""
    for roles in (pair, pair.swapped):
        reach = _compute_reach(roles)
        is_pointing = (reach > 0.3) & (reach[::-1] < 0.15) & (roles.actor.hands[..., 1] > 0.8)
        stance_width = compute_norm(np.subtract(*roles.actor.get_sides("ankle")))
        if np.mean(is_pointing.any(axis=0) & (stance_width > 0.4) & (roles.distance > 1) & (roles.distance < 3)) < 0.5:
            return False
    advance = (pair.actor.hands @ pair.direction.mean(axis=0)).max(axis=0)
    return bool(np.any(advance + _compute_recent_maximum(-advance, 30) > 0.35))


def is_chase(pair: Pair) -> bool:
    """Both run in the same direction for a second, the actor behind the partner."""
    speeds = [np.vecdot(person.velocity, pair.direction) for person in (pair.actor, pair.partner)]
    is_forward = (np.vecdot(pair.actor.forward, pair.direction) > 0.5) & (pair.heading_cosine > 0)
    return _is_held((np.minimum(*speeds) > 1.5) & is_forward & (pair.distance > 0.6) & (pair.distance < 4), 30)


def is_wave(pair: Pair) -> bool:
    """Face to face and apart, each person holds a hand above the shoulder and moves it from side to side."""
    is_apart = _find_standing_face_to_face(pair) & (pair.distance > 1)
    for person in (pair.actor, pair.partner):
        is_raised = (_compute_height_above_shoulders(person) > 0.1) & is_apart
        lateral_offsets = person.to_local(person.hands)[..., 0]
        if not any(
            _is_held(mask, 20) and count_reversals(offsets[mask], 0.06) >= 2
            for offsets, mask in zip(lateral_offsets, is_raised, strict=True)
        ):
            return False
    return True


def is_bow(pair: Pair) -> bool:
    """Face to face and apart, each person bends forward by 30 degrees or more on their feet, and straightens again."""
    is_apart = _find_standing_face_to_face(pair) & (pair.hand_distances.min(axis=(0, 1)) > 2 * HAND_CONTACT)
    return all(
        _is_held(is_apart & (person.lean > 30) & (_compute_upcoming_maximum(-person.lean, 60) > -20), 5)
        for person in (pair.actor, pair.partner)
    )


def is_back_pat(pair: Pair) -> bool:
    """From behind or beside, one hand of the actor touches the partner's back and moves to and from it."""
    is_on_back = _find_hands_on_back(pair) & (pair.actor.hands[..., 1] > pair.partner.pelvis[:, 1] + 0.15)
    is_patting = is_on_back & ~is_on_back[::-1] & (pair.facing_cosine < 0.3)
    return any(
        mask.sum() >= HOLD_FRAMES and count_reversals(distances[mask.argmax() :], 0.04) >= 2
        for distances, mask in zip(pair.trunk_distances, is_patting, strict=True)
    )


def is_help_up(pair: Pair) -> bool:
    """The partner rises from the floor to their feet, hand in hand with the standing actor on the way up."""
    height = pair.partner.pelvis[:, 1]
    is_rising = (_compute_recent_maximum(-height, 90) > -0.35) & (_compute_upcoming_maximum(height, 90) > 0.8)
    is_joined = pair.hand_distances.min(axis=(0, 1)) < HAND_CONTACT + 0.05
    return _is_held(is_rising & (height < MIN_STANDING_HEIGHT) & is_joined & (pair.actor.pelvis[:, 1] > 0.6))


def is_piggyback(pair: Pair) -> bool:
    """For a second the partner is on the standing actor's back, facing the same way, with both feet off the floor."""
    is_airborne = pair.partner.get_sides("ankle")[..., 1].min(axis=0) > 0.3
    is_behind = (np.vecdot(pair.direction, pair.actor.forward) < -0.5) & (pair.distance < 0.5)
    is_standing = (pair.actor.pelvis[:, 1] > 0.6) & (pair.actor.get_sides("ankle")[..., 1].min(axis=0) < 0.2)
    return _is_held(is_airborne & is_behind & (pair.heading_cosine > 0.7) & is_standing, 30)


def is_waltz(pair: Pair) -> bool:
    """The couple turns in a closed hold: two hands joined to the side, and the actor's other hand on the partner."""
    is_out = (np.abs(_compute_lateral_offset(pair)) > 0.3) & (_compute_height_above_shoulders(pair.actor) > -0.25)
    is_joined = (pair.hand_distances.min(axis=1) < HAND_CONTACT + 0.05) & is_out
    is_holding = (pair.trunk_distances < TRUNK_CONTACT + 0.05)[::-1]
    is_closed = (is_joined & is_holding).any(axis=0) & _find_standing_face_to_face(pair) & (pair.distance < 0.7)
    return _is_held(is_closed, 45) and bool(np.ptp(pair.actor.heading[is_closed]) > 45)


def has_body_contact(pair: Pair) -> bool:
    """Return whether a joint or hand of one person touches the other's trunk or head in any frame."""
    for roles in (pair, pair.swapped):
        points = np.concatenate([roles.actor.joints.swapaxes(0, 1), roles.actor.hands])
        distances = np.minimum(roles.partner.compute_trunk_distance(points), compute_norm(points - roles.partner.head))
        if distances.min() < 0.25:
            return True
    return False


ACTION_CHECKS: dict[str, Callable[[Pair], bool]] = {
    "handshake": is_handshake,
    "high_five": is_high_five,
    "hold_hands": is_hand_in_hand_walk,
    "conversation": is_conversation,
    "hug": is_hug,
    "kiss": is_kiss,
    "punch": is_punch,
    "kick": is_kick,
    "slap": is_slap,
    "push": is_push,
    "fight": is_fist_fight,
    "sword_fight": is_sword_fight,
    "chase": is_chase,
    "wave": is_wave,
    "bow": is_bow,
    "pat_back": is_back_pat,
    "help_up": is_help_up,
    "hand_over": is_hand_over,
    "piggyback": is_piggyback,
    "waltz": is_waltz,
}
"""The check of each action, by the name of its directory in the starters' data."""


def passes_check(action: str, pair: Pair) -> bool:
    """Return whether `pair` passes the check of `action`, with either person as the actor."""
    return ACTION_CHECKS[action](pair) or ACTION_CHECKS[action](pair.swapped)

"""Identify the joints of a human body in an arbitrary skeleton.

Rigs use "shoulder", "arm", "hip" and "leg" inconsistently, but agree on hands, feet and head. Only those are matched by
name; the other joints are found by traversing the tree from them. Standard names, which a mapping file assigns, take
precedence over the heuristics.
"""

import re
from dataclasses import dataclass, replace

import numpy as np
from jaxtyping import Float

from hhi_core.errors import InputError
from hhi_core.motion.skeleton import FINGER_NAMES, SIDES, Skeleton

MIN_HUMANOID_JOINTS = 14
"""The joint count of a minimal humanoid: a root, a head and three joints per limb."""
_HELPER_JOINT_WORDS = {"twist", "roll", "ik", "end", "nub", "target", "pole", "metacarpal", "in"}
_MIDDLE_JOINT_WORDS = {
    "knee": {"knee", "shin", "calf", "leg", "lowerleg", "tibia"},
    "elbow": {"elbow", "forearm", "arm", "lowerarm", "radius"},
}
_FINGER_WORDS = {"middle": {"middle", "mid"}, "pinky": {"pinky", "little"}}


@dataclass(frozen=True)
class HumanoidMapping:
    """The indices of the humanoid joints in a source skeleton."""

    joint_indices: dict[str, int]
    """Indices by standard name. The head, the pelvis and the three joints of each limb are always present."""
    spine_joints: list[int]
    """The chain from the common ancestor of the legs and the trunk to the common ancestor of the arms."""


class MissingJointError(InputError):
    """A skeleton has no joint that matches `joint_description`."""

    joint_description = ""


def split_joint_name(name: str) -> set[str]:
    """Return the lower-case words of the joint `name`, without its namespace and digits."""
    return {word.lower() for word in re.findall(r"[A-Z]?[a-z]+|[A-Z]+(?![a-z])", name.rpartition(":")[2])}


def _matches_joint_name(name: str, side: str, part_names: set[str]) -> bool:
    words = split_joint_name(name)
    prefixed_names = {prefix + part_name for part_name in part_names for prefix in (side, side[0])}
    return not words & _HELPER_JOINT_WORDS and bool(
        words & prefixed_names or (words & part_names and words & {side, side[0]})
    )


def _find_common_ancestor(skeleton: Skeleton, first_joint: int, second_joint: int) -> int:
    return max(set(skeleton.get_kinematic_chain(first_joint)) & set(skeleton.get_kinematic_chain(second_joint)))


def _make_missing_joint_error(skeleton: Skeleton, joint_description: str) -> InputError:
    error = MissingJointError(
        f"found no {joint_description} among the joints {', '.join(skeleton.names)}; give --mapping FILE with a line "
        "such as 'Bone12 = head' for each of left_wrist, right_wrist, left_ankle, right_ankle and head"
    )
    error.joint_description = joint_description
    return error


def _find_limb_joints(
    skeleton: Skeleton, side: str, part_names: tuple[str, str, str], end_words: set[str]
) -> list[int]:
    """Return the root, middle and end joint of the limb on `side` whose end joint is named by one of `end_words`."""
    names = skeleton.names
    standard_names = [f"{side}_{part_name}" for part_name in part_names]

    def is_helper_joint(joint_index: int) -> bool:
        # Acclaim's "wrist" is the twisting third of the forearm, between "radius" and "hand".
        is_forearm_twist = _matches_joint_name(names[joint_index], side, {"wrist"}) and _matches_joint_name(
            names[skeleton.parents[joint_index]], side, {"radius"}
        )
        return bool(split_joint_name(names[joint_index]) & _HELPER_JOINT_WORDS) or (
            is_forearm_twist and names[joint_index] not in standard_names
        )

    end_joints = [
        j for j, name in enumerate(names) if _matches_joint_name(name, side, end_words) and not is_helper_joint(j)
    ]
    end_chain = skeleton.get_kinematic_chain(min(end_joints, key=lambda j: names[j] != standard_names[-1], default=0))[
        1:
    ]
    limb_joints = [j for j in end_chain if names[j] in standard_names]
    if [names[j] for j in limb_joints] != standard_names:
        limb_joints = [j for j in end_chain if not is_helper_joint(j)][-3:]
        # Game rigs parent a foot or a hand to the root, as an inverse kinematics control.
        middle_words = _MIDDLE_JOINT_WORDS[part_names[1]]
        middle_joints = [
            j
            for j, name in enumerate(names)
            if _matches_joint_name(name, side, middle_words) and not is_helper_joint(j)
        ]
        middle_joints = [
            j for j in middle_joints if limb_joints and limb_joints[-1] not in skeleton.get_kinematic_chain(j)
        ]
        if middle_joints and not any(
            _matches_joint_name(names[j], limb_side, middle_words) for j in end_chain for limb_side in SIDES
        ):
            middle_joint = max(
                middle_joints, key=lambda j: (names[j] == standard_names[1], len(skeleton.get_kinematic_chain(j)))
            )
            middle_chain = [j for j in skeleton.get_kinematic_chain(middle_joint)[1:] if not is_helper_joint(j)]
            limb_joints = [*middle_chain[-2:], limb_joints[-1]]
    if len(limb_joints) < 3:
        if end_joints:
            raise InputError(
                f"the {side} {part_names[-1]} {names[limb_joints[-1] if limb_joints else end_joints[0]]} "
                "is not a child of a limb; give --mapping FILE with a line such as "
                f"'Bone12 = {standard_names[1]}' for each of {', '.join(standard_names)}"
            )
        raise _make_missing_joint_error(skeleton, f"{side} {part_names[-1]} at the end of a limb")
    return limb_joints


def _find_side_joints(skeleton: Skeleton, side: str) -> dict[str, int]:
    """Return the indices of the limb and finger joints on `side`, by standard name."""
    names = skeleton.names
    joint_indices = {}
    for part_names, name_words in (
        (("shoulder", "elbow", "wrist"), {"hand", "wrist"}),
        (("hip", "knee", "ankle"), {"foot", "ankle"}),
    ):
        joint_indices |= dict(zip(part_names, _find_limb_joints(skeleton, side, part_names, name_words), strict=True))
    # A heel or a midfoot joint may come before the toes.
    if ankle_descendants := [
        j for j in range(len(names)) if joint_indices["ankle"] in skeleton.get_kinematic_chain(j)[:-1]
    ]:
        is_toe = {j: _matches_joint_name(names[j], side, {"toe", "toes", "toebase", "ball"}) for j in ankle_descendants}
        joint_indices["foot"] = min(ankle_descendants, key=lambda j: (names[j] != f"{side}_foot", not is_toe[j]))
    wrist_descendants = [j for j in range(len(names)) if joint_indices["wrist"] in skeleton.get_kinematic_chain(j)[:-1]]
    for finger in FINGER_NAMES:
        name_words = _FINGER_WORDS.get(finger, {finger})
        finger_joints = [
            j
            for j in wrist_descendants
            if _matches_joint_name(names[j], side, name_words) and not names[j].startswith("__")
        ]
        joint_indices |= {f"{finger}{bone_number}": j for bone_number, j in enumerate(finger_joints[:3], start=1)}
    return {f"{side}_{part_name}": joint_index for part_name, joint_index in joint_indices.items()}


def find_humanoid(skeleton: Skeleton) -> HumanoidMapping:
    """Map standard joint names to the joints of `skeleton`. Raise `InputError` if a required joint is missing."""
    joint_indices = {
        name: joint_index for side in SIDES for name, joint_index in _find_side_joints(skeleton, side).items()
    }
    chest_joint = _find_common_ancestor(skeleton, joint_indices["left_shoulder"], joint_indices["right_shoulder"])
    head_joints = [j for j, name in enumerate(skeleton.names) if "head" in split_joint_name(name)]
    if not head_joints:
        raise _make_missing_joint_error(skeleton, "head")
    joint_indices["head"] = min(head_joints, key=lambda j: skeleton.names[j] != "head")
    joint_indices["pelvis"] = _find_common_ancestor(skeleton, joint_indices["left_hip"], joint_indices["right_hip"])
    chest_chain = skeleton.get_kinematic_chain(chest_joint)
    return HumanoidMapping(
        joint_indices,
        spine_joints=chest_chain[
            chest_chain.index(_find_common_ancestor(skeleton, chest_joint, joint_indices["pelvis"])) :
        ],
    )


def find_eyes(skeleton: Skeleton, head_joint: int) -> list[int]:
    """Return the left and right eye joints among the descendants of `head_joint`, or an empty list."""
    descendants = [
        joint_index
        for joint_index in range(len(skeleton.names))
        if head_joint in skeleton.get_kinematic_chain(joint_index)
    ]
    eye_candidates = [
        [joint_index for joint_index in descendants if _matches_joint_name(skeleton.names[joint_index], side, {"eye"})]
        for side in SIDES
    ]
    return (
        [min(joints, key=lambda j: len(skeleton.names[j])) for joints in eye_candidates] if all(eye_candidates) else []
    )


def drop_short_feet(humanoid: HumanoidMapping, rest_joints: Float[np.ndarray, "joints 3"]) -> HumanoidMapping:
    """Return `humanoid` without foot joints within 17% of a thigh length of the ankle, which give no toe direction."""
    joint_indices = dict(humanoid.joint_indices)
    for side in SIDES:
        if f"{side}_foot" in joint_indices:
            leg_positions = rest_joints[
                [joint_indices[f"{side}_{part_name}"] for part_name in ("hip", "knee", "ankle", "foot")]
            ]
            thigh_length, _, foot_length = np.linalg.norm(np.diff(leg_positions, axis=0), axis=-1)
            if foot_length < 0.17 * thigh_length:
                del joint_indices[f"{side}_foot"]
    return replace(humanoid, joint_indices=joint_indices)


def is_humanoid(skeleton: Skeleton) -> bool:
    """Return whether `find_humanoid` succeeds for `skeleton`."""
    try:
        find_humanoid(skeleton)
    except InputError:
        return False
    return True

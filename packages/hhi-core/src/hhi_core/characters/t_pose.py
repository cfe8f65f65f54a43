"""Bring a rig from its rest pose, whichever that is, to the standard skeleton's T-pose."""

from collections.abc import Mapping
from dataclasses import dataclass

import numpy as np
from jaxtyping import Float

from hhi_core.characters.rig import Rig
from hhi_core.formats.rigs import transforms_to_rotmats
from hhi_core.motion.hands import HAND_JOINTS, WRIST_JOINTS
from hhi_core.motion.rotations import (
    build_orthonormal_basis,
    compute_alignment_rotation,
    compute_swing_rotation,
    find_nearest_axis,
    measure_angle,
)
from hhi_core.motion.skeleton import (
    BODY_JOINT_COUNT,
    JOINT_INDEX,
    SIDES,
    STANDARD_SKELETON,
    load_standard_rest_joints,
)
from hhi_core.settings import require

JointPositions = Float[np.ndarray, "52 3"]
JointRotations = Float[np.ndarray, "52 3 3"]

HIP_JOINTS, KNEE_JOINTS, ANKLE_JOINTS, SHOULDER_JOINTS, ELBOW_JOINTS = (
    [JOINT_INDEX[f"{side}_{part_name}"] for side in SIDES]
    for part_name in ("hip", "knee", "ankle", "shoulder", "elbow")
)
# In degrees. The trunk of a hunched biped leans less than this from its legs, and that of a quadruped about 90.
_MAX_TRUNK_LEAN = 60
_MAX_AXIS_DEVIATION = 35


@dataclass(frozen=True, eq=False)
class TPose:
    """The rigid transform of each standard joint's bones from a rig's rest pose to the T-pose."""

    rest_joints: JointPositions
    """The joints in the rig's rest pose."""
    joints: JointPositions
    """The joints in the T-pose."""
    rotations: JointRotations
    upright_rotation: Float[np.ndarray, "3 3"]
    """The part of `rotations` that turns the whole rig to stand along +Y and face +Z."""

    def compute_transforms(self) -> Float[np.ndarray, "52 4 4"]:
        """Return the transforms as matrices."""
        return build_rigid_transforms(self.rotations, self.joints, self.rest_joints)

    def change_coordinates(self, matrix: Float[np.ndarray, "3 3"]) -> "TPose":
        """Return the T-pose of the rig after `matrix`, a rotation times a scale, is applied to it."""
        scale = np.linalg.norm(matrix[0])
        inverse_rotation = matrix.T / scale
        return TPose(
            self.rest_joints @ matrix.T,
            scale * self.joints,
            self.rotations @ inverse_rotation,
            self.upright_rotation @ inverse_rotation,
        )


def build_rigid_transforms(
    rotations: Float[np.ndarray, "*batch 3 3"],
    target_points: Float[np.ndarray, "*batch 3"],
    source_points: Float[np.ndarray, "*#batch 3"],
) -> Float[np.ndarray, "*batch 4 4"]:
    """Return the transforms that apply `rotations` and move `source_points` to `target_points`."""
    transforms = np.zeros((*rotations.shape[:-2], 4, 4), rotations.dtype)
    transforms[..., :3, :3] = rotations
    transforms[..., :3, 3] = target_points - np.matvec(rotations, source_points)
    transforms[..., 3, 3] = 1
    return transforms


def compute_leg_length(joints: JointPositions) -> float:
    """Return the mean length of the legs of `joints`, from the hip through the knee to the ankle."""
    return float(np.linalg.norm(np.diff(joints[[HIP_JOINTS, KNEE_JOINTS, ANKLE_JOINTS]], axis=0), axis=-1).sum() / 2)


def measure_trunk_lean(joints: JointPositions) -> float:
    """Return the angle, in degrees, between the legs and the trunk of `joints`."""
    return float(measure_angle(*np.diff(joints[[ANKLE_JOINTS, HIP_JOINTS, SHOULDER_JOINTS]].mean(axis=1), axis=0)))


def compute_bind_rotations(rig: Rig, standard_nodes: Mapping[int, int]) -> JointRotations:
    """Return the world rotation of each standard joint from the rest pose of `rig` to the bind pose of its main skin.

    Exporters often store a frame of an animation as the rest pose, whereas meshes are bound in an upright pose.
    """
    skins = rig.document["skins"]
    skin_index = max(range(len(skins)), key=lambda index: len({*skins[index]["joints"]} & {*standard_nodes.values()}))
    rotations = np.tile(np.eye(3), (len(STANDARD_SKELETON.names), 1, 1))
    if "inverseBindMatrices" not in skins[skin_index]:
        return rotations
    skin_rotations = transforms_to_rotmats(rig.compute_skinning_matrices(skin_index)).mT
    rotation_by_node = dict(zip(skins[skin_index]["joints"], skin_rotations, strict=True))
    rotations[0] = next((rotation_by_node[node] for node in standard_nodes.values() if node in rotation_by_node), 0)
    for joint, parent in enumerate(STANDARD_SKELETON.parents_or_root):
        rotations[joint] = rotation_by_node.get(standard_nodes.get(joint), rotations[parent])
    return rotations


def _inherit_missing_rotations(rotations: JointRotations, present_joints: Mapping[int, int]) -> None:
    for joint, parent in enumerate(STANDARD_SKELETON.parents):
        if joint not in present_joints:
            rotations[joint] = rotations[parent]


def _pose_joints(rest_joints: JointPositions, rotations: JointRotations) -> JointPositions:
    return STANDARD_SKELETON.compute_positions(STANDARD_SKELETON.compute_offsets(rest_joints), rotations)


def _compute_upright_rotation(joints: JointPositions) -> Float[np.ndarray, "3 3"]:
    require(
        measure_trunk_lean(joints) < _MAX_TRUNK_LEAN,
        f"it is not an upright biped: its trunk is at {measure_trunk_lean(joints):.0f} degrees to its legs; "
        "give a humanoid that is bound in a standing pose",
    )
    up_axis = joints[SHOULDER_JOINTS].mean(axis=0) - joints[ANKLE_JOINTS].mean(axis=0)
    if measure_angle(up_axis, find_nearest_axis(up_axis)) < _MAX_AXIS_DEVIATION:
        up_axis = find_nearest_axis(up_axis)
    left_joints, right_joints = joints[[HIP_JOINTS, SHOULDER_JOINTS]].sum(axis=0)
    return build_orthonormal_basis(up_axis, left_joints - right_joints).T[[1, 0, 2]] * [[1], [1], [-1]]


def _straighten_bone(rest_joints: JointPositions, rotations: JointRotations, joint: int, child: int) -> None:
    """Swing `joint` and its descendants in `rotations` so that the bone to `child` has the standard direction."""
    standard_joints = load_standard_rest_joints()
    swing = compute_swing_rotation(
        rotations[joint] @ (rest_joints[child] - rest_joints[joint]), standard_joints[child] - standard_joints[joint]
    )
    subtree = [j for j in range(joint, len(rotations)) if joint in STANDARD_SKELETON.get_kinematic_chain(j)]
    rotations[subtree] = swing @ rotations[subtree]


def _straighten_hand(
    rest_joints: JointPositions, rotations: JointRotations, side_index: int, present_joints: Mapping[int, int]
) -> None:
    standard_joints = load_standard_rest_joints()
    wrist = WRIST_JOINTS[side_index]
    index, middle, pinky, ring, _ = STANDARD_SKELETON.list_children(wrist)
    knuckles = [joint for joint in (index, middle, ring, pinky) if joint in present_joints]
    if len(knuckles) > 2:
        rest_vectors, standard_vectors = (
            np.stack([joints[knuckles].mean(axis=0) - joints[wrist], joints[knuckles[0]] - joints[knuckles[-1]]])
            for joints in (rest_joints, standard_joints)
        )
        alignment = compute_alignment_rotation(tuple(rest_vectors @ rotations[wrist].T), tuple(standard_vectors))
        hand_joints = [wrist, *HAND_JOINTS[side_index]]
        rotations[hand_joints] = alignment @ rotations[hand_joints]
    elif knuckles:
        _straighten_bone(rest_joints, rotations, wrist, knuckles[0])
    for joint in HAND_JOINTS[side_index]:
        for child in STANDARD_SKELETON.list_children(joint):
            if joint in present_joints and child in present_joints:
                _straighten_bone(rest_joints, rotations, joint, child)


def _place_missing_joints(joints: JointPositions, present_joints: Mapping[int, int]) -> None:
    """Set the pelvis and the joints that the rig lacks, in the T-pose `joints`, to those of a resized open body."""
    standard_joints = load_standard_rest_joints()
    offsets = STANDARD_SKELETON.compute_offsets(standard_joints)
    trunk_scale, arm_scale = (
        np.linalg.norm(np.diff(joints[[start, end]], axis=0))
        / np.linalg.norm(np.diff(standard_joints[[start, end]], axis=0))
        for start, end in ((HIP_JOINTS, SHOULDER_JOINTS), (SHOULDER_JOINTS, WRIST_JOINTS))
    )
    # Rigs place the pelvis anywhere from the floor to the waist, but the solver rotates the body about it.
    joints[0] = joints[HIP_JOINTS].mean(axis=0) - trunk_scale * offsets[HIP_JOINTS].mean(axis=0)
    for joint, parent in enumerate(STANDARD_SKELETON.parents):
        if joint not in present_joints:
            joints[joint] = joints[parent] + offsets[joint] * (trunk_scale if joint < BODY_JOINT_COUNT else arm_scale)


def compute_t_pose(
    node_positions: Float[np.ndarray, "nodes 3"], standard_nodes: Mapping[int, int], standing_rotations: JointRotations
) -> TPose:
    """Straighten the limbs and fingers of a rig, and turn it to face +Z above the origin.

    `standing_rotations` lead from the rest pose `node_positions` to any upright pose. The trunk, the head and the feet
    keep their orientation in that pose, because a stoop or a raised heel is part of the character's shape.
    """
    rest_joints = np.zeros((len(STANDARD_SKELETON.names), 3))
    for joint, parent in enumerate(STANDARD_SKELETON.parents):
        rest_joints[joint] = node_positions[standard_nodes[joint]] if joint in standard_nodes else rest_joints[parent]
    limb_joints = [*KNEE_JOINTS, *ANKLE_JOINTS, *ELBOW_JOINTS, *WRIST_JOINTS]
    bone_lengths = np.linalg.norm(STANDARD_SKELETON.compute_offsets(rest_joints)[limb_joints], axis=-1)
    require(
        bone_lengths.min() > 0.02 * bone_lengths.max(),
        "a bone of its arms or legs has almost no length; name the limbs with --character-mapping FILE",
    )
    rotations = standing_rotations.copy()
    _inherit_missing_rotations(rotations, standard_nodes)
    upright_rotation = _compute_upright_rotation(_pose_joints(rest_joints, rotations))
    rotations = upright_rotation @ rotations
    for side_index in range(len(SIDES)):
        foot_joints = [ANKLE_JOINTS[side_index], *STANDARD_SKELETON.list_children(ANKLE_JOINTS[side_index])]
        foot_rotations = rotations[foot_joints]
        for child_joints in (KNEE_JOINTS, ANKLE_JOINTS, ELBOW_JOINTS, WRIST_JOINTS):
            child = child_joints[side_index]
            _straighten_bone(rest_joints, rotations, STANDARD_SKELETON.parents[child], child)
        rotations[foot_joints] = foot_rotations
        _straighten_hand(rest_joints, rotations, side_index, standard_nodes)
    _inherit_missing_rotations(rotations, standard_nodes)
    posed_joints = _pose_joints(rest_joints, rotations)
    joints = posed_joints.copy()
    _place_missing_joints(joints, standard_nodes)
    rest_joints += np.vecmat(joints - posed_joints, rotations)
    return TPose(rest_joints, joints - joints[0] * [1, 0, 1], rotations, upright_rotation)


def warp_trunk(source_joints: JointPositions, target_joints: JointPositions) -> JointPositions:
    """Return `target_joints` with the spine and collars of `source_joints`, stretched from the hips to the shoulders.

    Rigs place these joints differently within similar bodies, so they do not indicate corresponding points.
    """
    trunk_joints = [JOINT_INDEX[name] for name in ("pelvis", "spine1", "spine2", "spine3", "neck")]
    trunk_joints += [JOINT_INDEX[f"{side}_collar"] for side in SIDES]
    (source_hips, source_shoulders), (target_hips, target_shoulders) = (
        joints[[HIP_JOINTS, SHOULDER_JOINTS]].mean(axis=1) for joints in (source_joints, target_joints)
    )
    source_trunk = source_shoulders - source_hips
    target_trunk = target_shoulders - target_hips
    offsets = source_joints[trunk_joints] - source_hips
    scale = np.linalg.norm(target_trunk) / np.linalg.norm(source_trunk)
    warped_joints = target_joints.copy()
    warped_joints[trunk_joints] = (
        target_hips + scale * offsets + offsets[:, 1:2] / source_trunk[1] * (target_trunk - scale * source_trunk)
    )
    return warped_joints

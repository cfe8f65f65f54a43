"""Convert the entries of Kimodo's constraints file, which describes one character, to constraints on person 0."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
from scipy.spatial.transform import Rotation

from hhi_core.constraints.types import Constraint, Frames, Index, JointTarget, Keyframe, RootPath, Vector2, Vector3
from hhi_core.errors import InputError
from hhi_core.motion import BODY_JOINT_COUNT, JOINT_INDEX, Motion, load_standard_rest_joints
from hhi_core.settings import parse_settings, require

_END_EFFECTOR_JOINTS = {
    "lefthand": ["left_wrist"],
    "righthand": ["right_wrist"],
    "leftfoot": ["left_ankle", "left_foot"],
    "rightfoot": ["right_ankle", "right_foot"],
    "hips": ["pelvis"],
}
KIMODO_TYPES = ("root2d", "fullbody", "end-effector", "left-hand", "right-hand", "left-foot", "right-foot")

# By the joint count of a SOMA skeleton: the index of its left collar, right collar, left hip and right hip.
_SOMA_LIMB_STARTS = {30: (10, 16, 22, 26), 77: (11, 39, 67, 72)}
_LIMB_JOINT_NAMES = [
    [f"{side}_{part_name}" for part_name in part_names]
    for part_names in (("collar", "shoulder", "elbow", "wrist"), ("hip", "knee", "ankle", "foot"))
    for side in ("left", "right")
]
_SOMA_PELVIS_HEIGHT = 1.0


@dataclass(frozen=True)
class _KimodoEntry:
    frame_indices: Frames
    smooth_root_2d: Sequence[Vector2] | None = None
    global_root_heading: Sequence[Vector2] | None = None
    local_joints_rot: Sequence[Sequence[Vector3]] | None = None
    root_positions: Sequence[Vector3] | None = None
    joint_names: Sequence[str] = ()
    person: Index = 0
    """An addition to Kimodo's format."""


def _convert_poses(entry: _KimodoEntry) -> Motion:
    """Return the poses of `entry` on the open body. Kimodo's rest poses are T-poses that face +Z, as ours is."""
    rotvec_lists = entry.local_joints_rot or ()
    require(
        len(rotvec_lists) == len(entry.root_positions or ()) == len(entry.frame_indices),
        "local_joints_rot and root_positions must each have one entry for each of frame_indices",
    )
    joint_counts = {*map(len, rotvec_lists)}
    require(
        joint_counts in ({BODY_JOINT_COUNT}, {30}, {77}),
        "local_joints_rot must have the 22 joints of SMPL-X, or the 30 or 77 of SOMA; the G1 robot is not supported",
    )
    source_rotvecs = np.array(rotvec_lists)
    root_positions = np.array(entry.root_positions)
    rest_joints = load_standard_rest_joints()
    rotvecs = np.zeros((len(source_rotvecs), len(rest_joints), 3))
    if limb_starts := _SOMA_LIMB_STARTS.get(joint_counts.pop()):
        trunk_joints = [JOINT_INDEX[name] for name in ("pelvis", "spine1", "spine2", "spine3", "neck", "head")]
        rotvecs[:, trunk_joints] = source_rotvecs[:, :6]
        # SOMA has two neck joints. The second is folded into the head.
        upper_neck_rotmats, head_rotmats = Rotation.from_rotvec(source_rotvecs[:, 5:7]).as_matrix().swapaxes(0, 1)
        rotvecs[:, JOINT_INDEX["head"]] = Rotation.from_matrix(upper_neck_rotmats @ head_rotmats).as_rotvec()
        for start, joint_names in zip(limb_starts, _LIMB_JOINT_NAMES, strict=True):
            rotvecs[:, [JOINT_INDEX[name] for name in joint_names]] = source_rotvecs[:, start : start + 4]
        root_positions[:, 1] *= rest_joints[0, 1] / _SOMA_PELVIS_HEIGHT
    else:
        rotvecs[:, :BODY_JOINT_COUNT] = source_rotvecs
    return Motion.from_poses(rotvecs, root_positions, rest_joints, 30)


def convert_kimodo_constraint(type_name: str, fields: dict[str, Any]) -> list[Constraint]:
    """Return the constraints equivalent to the entry of Kimodo's type `type_name` with `fields`."""
    entry = parse_settings(_KimodoEntry, fields)
    frames = entry.frame_indices
    if type_name == "root2d":
        path = RootPath(entry.person, frames, entry.smooth_root_2d or ())
        if entry.global_root_heading is None:
            return [path]
        return [replace(path, headings=[float(np.degrees(np.arctan2(y, x))) for x, y in entry.global_root_heading])]
    poses = _convert_poses(entry)
    if type_name == "fullbody":
        return [Keyframe(frames=frames, motion=poses, source_frames=range(len(frames)), people=[entry.person])]
    joints = poses.joints[0]
    constraints: list[Constraint] = [RootPath(entry.person, frames, joints[:, 0, ::2].tolist())]
    effector_names = entry.joint_names if type_name == "end-effector" else [type_name]
    normalized_names = {name.lower().replace("-", "").replace("_", "") for name in effector_names}
    if not normalized_names or normalized_names - set(_END_EFFECTOR_JOINTS):
        raise InputError("joint_names must list some of LeftHand, RightHand, LeftFoot, RightFoot and Hips")
    for effector_name in sorted(normalized_names):
        constraints += [
            JointTarget(entry.person, joint_name, frames, joints[:, JOINT_INDEX[joint_name]].tolist())
            for joint_name in _END_EFFECTOR_JOINTS[effector_name]
        ]
    return constraints

from .clip import Motion, check_clip_size, concatenate_motions, merge_people
from .constraint_report import ConstraintReport
from .hands import HAND_JOINTS, WRIST_JOINTS, detect_static_fingers
from .mirror import mirror_caption
from .objects import RigidObject
from .retarget import retarget_and_ground_people
from .rotations import (
    X_AXIS,
    Y_AXIS,
    Z_AXIS,
    build_orthonormal_basis,
    compute_swing_rotation,
    find_nearest_axis,
    heading_to_rotmat,
    normalize_vectors,
    rotmat_to_scipy_rotation,
)
from .shape import FAMILY_NAMES, Gender, ModelFamily, Shape
from .skeleton import (
    BODY_JOINT_COUNT,
    FINGER_NAMES,
    FOOT_JOINTS,
    JOINT_INDEX,
    SIDES,
    STANDARD_SKELETON,
    Skeleton,
    load_standard_rest_joints,
)
from .windows import blend_windows, compute_window_ranges, solve_motion_in_windows

__all__ = [
    "BODY_JOINT_COUNT",
    "FAMILY_NAMES",
    "FINGER_NAMES",
    "FOOT_JOINTS",
    "HAND_JOINTS",
    "JOINT_INDEX",
    "SIDES",
    "STANDARD_SKELETON",
    "WRIST_JOINTS",
    "X_AXIS",
    "Y_AXIS",
    "Z_AXIS",
    "ConstraintReport",
    "Gender",
    "ModelFamily",
    "Motion",
    "RigidObject",
    "Shape",
    "Skeleton",
    "blend_windows",
    "build_orthonormal_basis",
    "check_clip_size",
    "compute_swing_rotation",
    "compute_window_ranges",
    "concatenate_motions",
    "detect_static_fingers",
    "find_nearest_axis",
    "heading_to_rotmat",
    "load_standard_rest_joints",
    "merge_people",
    "mirror_caption",
    "normalize_vectors",
    "retarget_and_ground_people",
    "rotmat_to_scipy_rotation",
    "solve_motion_in_windows",
]

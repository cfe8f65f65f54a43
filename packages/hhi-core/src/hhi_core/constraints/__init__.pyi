from .constraint_set import ConstraintSet, StageErrors
from .groups import compose_group, count_group_frames, schedule_pairs
from .guide import Guide
from .loading import ConstraintSource, count_constrained_frames, load_constraints, parse_position
from .points import Points, append_object_points, compute_headings, motion_to_points, rotate_about_y
from .solving import apply_constraints
from .splicing import build_keyframes, splice_poses
from .steering import SteeringStage, project_onto_guide, select_candidate, steer
from .target_steering import TargetSteering
from .terms import build_point_penalties
from .types import Constraint, Contact, JointTarget, Keyframe, Loop, ObjectPath, RootPath

__all__ = [
    "Constraint",
    "ConstraintSet",
    "ConstraintSource",
    "Contact",
    "Guide",
    "JointTarget",
    "Keyframe",
    "Loop",
    "ObjectPath",
    "Points",
    "RootPath",
    "StageErrors",
    "SteeringStage",
    "TargetSteering",
    "append_object_points",
    "apply_constraints",
    "build_keyframes",
    "build_point_penalties",
    "compose_group",
    "compute_headings",
    "count_constrained_frames",
    "count_group_frames",
    "load_constraints",
    "motion_to_points",
    "parse_position",
    "project_onto_guide",
    "rotate_about_y",
    "schedule_pairs",
    "select_candidate",
    "splice_poses",
    "steer",
]

from .feet import (
    build_floor_penalties,
    build_foot_lock_term,
    compute_foot_contact_weights,
    estimate_floor_height,
    select_collision_vertices,
)
from .fingers import pose_fingers
from .joint_tracking import JointTrackingTerm
from .objects import ObjectCollider, SignedDistances, build_reaction_penalties, is_near_object
from .people import BodyCollider, SelfCollisionTerm
from .skin import SkinnedPoints
from .smoothing import smooth_motion

__all__ = [
    "BodyCollider",
    "JointTrackingTerm",
    "ObjectCollider",
    "SelfCollisionTerm",
    "SignedDistances",
    "SkinnedPoints",
    "build_floor_penalties",
    "build_foot_lock_term",
    "build_reaction_penalties",
    "compute_foot_contact_weights",
    "estimate_floor_height",
    "is_near_object",
    "pose_fingers",
    "select_collision_vertices",
    "smooth_motion",
]

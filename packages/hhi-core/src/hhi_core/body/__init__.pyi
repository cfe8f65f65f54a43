from .appearance import Appearance, Material
from .binding import (
    BodyBinder,
    bind_body_to_skeleton,
    compute_marker_positions,
    dress,
    extract_marker_body,
    load_model_for_shape,
    marker_positions,
)
from .fitting import fit_joints, fit_markers
from .limits import get_joint_limits, get_lever_arms
from .markers import SurfacePoints, marker_names, transfer_markers
from .model import BodyModel, load_open_model
from .model_files import BodySource, load_body_model
from .penalties import BoneInfluences, QuadraticPenalties
from .skinning import Body, load_open_body
from .solver import KinematicState, SolverStepConfig

__all__ = [
    "Appearance",
    "Body",
    "BodyBinder",
    "BodyModel",
    "BodySource",
    "BoneInfluences",
    "KinematicState",
    "Material",
    "QuadraticPenalties",
    "SolverStepConfig",
    "SurfacePoints",
    "bind_body_to_skeleton",
    "compute_marker_positions",
    "dress",
    "extract_marker_body",
    "fit_joints",
    "fit_markers",
    "get_joint_limits",
    "get_lever_arms",
    "load_body_model",
    "load_model_for_shape",
    "load_open_body",
    "load_open_model",
    "marker_names",
    "marker_positions",
    "transfer_markers",
]

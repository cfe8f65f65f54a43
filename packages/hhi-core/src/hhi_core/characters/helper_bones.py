"""Drive the bones that have no standard joint but follow one: twist bones and VRM node constraints."""

from collections.abc import Container, Mapping
from typing import Any, NamedTuple

import numpy as np
from jaxtyping import Float
from scipy.spatial.transform import Rotation

from hhi_core.characters.bone_mapping import TWIST_WORDS, is_limb_subdivision
from hhi_core.characters.rig import Rig
from hhi_core.characters.t_pose import ELBOW_JOINTS, HIP_JOINTS, KNEE_JOINTS, SHOULDER_JOINTS
from hhi_core.formats.glb.vrm import get_humanoid_joints
from hhi_core.motion.humanoid import split_joint_name
from hhi_core.motion.rotations import measure_twist
from hhi_core.motion.skeleton import STANDARD_SKELETON

Rotations = Float[np.ndarray, "frames 3 3"]

_AXES = {"X": (1, 0, 0), "Y": (0, 1, 0), "Z": (0, 0, 1)}
CONSTRAINT_EXTENSION = "VRMC_node_constraint"


class NodeConstraint(NamedTuple):
    """A constraint of the VRMC_node_constraint extension."""

    kind: str
    """roll, aim or rotation."""
    source_node: int
    axis: Float[np.ndarray, "3"]
    """The roll or aim axis, in the constrained node's frame."""
    weight: float


class TwistBone(NamedTuple):
    """A bone that turns about the limb segment `joint` by `fraction` of the twist of `source_joint`."""

    joint: int
    source_joint: int
    fraction: float


def read_constraint(rig: Rig, node: int) -> NodeConstraint | None:
    """Return the VRM constraint of `node`, or None."""
    constraint: dict[str, Any] = rig.get_node(node).get("extensions", {}).get(CONSTRAINT_EXTENSION, {})
    for kind in ("roll", "aim", "rotation"):
        if parameters := constraint.get("constraint", {}).get(kind):
            rig.get_node(parameters["source"])
            axis_name = parameters.get(f"{kind}Axis", "X")
            axis = np.array(_AXES[axis_name[-1]], float) * (-1 if axis_name.startswith("Negative") else 1)
            return NodeConstraint(kind, parameters["source"], axis, min(max(float(parameters.get("weight", 1)), 0), 1))
    return None


def find_constraint_parent(rig: Rig, node: int, mapped_nodes: Container[int]) -> int:
    """Return the node that `node` approximately moves with: one of `mapped_nodes` by constraint, or its parent."""
    constraint = read_constraint(rig, node)
    if constraint is not None and constraint.kind != "roll" and constraint.weight > 0.5:
        source_node = constraint.source_node
        leading_node = rig.tree.parents[source_node] if constraint.kind == "aim" else source_node
        pivot_offset = rig.world_transforms[leading_node, :3, 3] - rig.world_transforms[node, :3, 3]
        if leading_node in mapped_nodes and np.linalg.norm(pivot_offset) < 0.05:
            return leading_node
    return rig.tree.parents[node]


def find_twist_bones(rig: Rig, standard_nodes: Mapping[int, int], node_joints: np.ndarray) -> dict[int, TwistBone]:
    """Return the nodes of `rig` whose names mark them as twist bones of an arm or a leg."""
    positions = rig.world_transforms[:, :3, 3]
    twist_bones = {}
    # A VRM avatar states its twist bones as constraints.
    if get_humanoid_joints(rig.document):
        return twist_bones
    for node in set(rig.joint_nodes) - set(standard_nodes.values()):
        joint = int(node_joints[node])
        is_upper_segment = joint in (*SHOULDER_JOINTS, *HIP_JOINTS)
        if not (is_upper_segment or joint in (*ELBOW_JOINTS, *KNEE_JOINTS)):
            continue
        if split_joint_name(rig.tree.names[node]) & TWIST_WORDS or is_limb_subdivision(rig, node):
            (child,) = STANDARD_SKELETON.list_children(joint)
            start = positions[standard_nodes[joint]]
            bone = positions[standard_nodes[child]] - start
            fraction = float(np.clip((positions[node] - start) @ bone / (bone @ bone), 0, 1))
            # An upper segment's twist fades towards the trunk, and a lower one's grows towards the hand or foot.
            twist_bones[node] = (
                TwistBone(joint, joint, (fraction - 1) / 2) if is_upper_segment else TwistBone(joint, child, fraction)
            )
    return twist_bones


def compute_partial_twist(rotations: Rotations, axis: Float[np.ndarray, "3"], fraction: float) -> Rotations:
    """Return the rotations about the unit `axis` by `fraction` of the twist of `rotations` about it."""
    angles = np.unwrap(np.radians(measure_twist(rotations, axis)))
    angles -= 2 * np.pi * np.round(np.median(angles) / (2 * np.pi))
    return Rotation.from_rotvec(fraction * angles[:, None] * axis).as_matrix()

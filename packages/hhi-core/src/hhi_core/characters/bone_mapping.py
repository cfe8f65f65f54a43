"""Find the node of a rig that corresponds to each standard joint."""

from collections.abc import Mapping

import numpy as np

from hhi_core.characters.rig import Rig
from hhi_core.errors import InputError
from hhi_core.formats.bones import find_mapped_name
from hhi_core.formats.glb.vrm import get_humanoid_joints
from hhi_core.formats.options import format_names
from hhi_core.motion.humanoid import MissingJointError, find_humanoid, split_joint_name
from hhi_core.motion.skeleton import BODY_JOINT_COUNT, JOINT_INDEX, SIDES, STANDARD_SKELETON, Skeleton
from hhi_core.settings import require

TWIST_WORDS = {"twist", "roll"}
_LIMB_SEGMENT_WORDS = {"upper", "upperarm", "forearm", "lowerarm", "upperleg", "lowerleg", "thigh", "shin", "calf"}
_SPINE_NAMES = ("spine1", "spine2", "spine3")
_REQUIRED_NAMES = (
    *("pelvis", "head"),
    *(f"{side}_{part}" for side in SIDES for part in ("hip", "knee", "ankle", "shoulder", "elbow", "wrist")),
)


def is_limb_subdivision(rig: Rig, node: int) -> bool:
    """Return whether `node` continues its parent's limb segment, as forearm.L.001 continues forearm.L."""
    words = split_joint_name(rig.tree.names[node])
    parent = rig.tree.parents[node]
    return parent >= 0 and bool(words & _LIMB_SEGMENT_WORDS) and words == split_joint_name(rig.tree.names[parent])


def _build_skeleton(rig: Rig, assigned_names: Mapping[int, str]) -> Skeleton:
    """Return the joints of `rig` under a common root, with `assigned_names` in place of their own."""
    joint_by_node = {-1: 0} | {node: index for index, node in enumerate(rig.joint_nodes, start=1)}
    names = ["root"]
    for node in rig.joint_nodes:
        name = rig.tree.names[node]
        is_excluded = name in assigned_names.values() or is_limb_subdivision(rig, node)
        names.append(assigned_names.get(node, f"{name}_twist" if is_excluded else name))
    return Skeleton(tuple(names), (-1, *(joint_by_node[rig.tree.parents[node]] for node in rig.joint_nodes)))


def _find_nodes_by_name(rig: Rig, assigned_names: Mapping[int, str]) -> dict[str, int]:
    """Return the limb, head and trunk nodes of `rig` by standard name, from bone names and the hierarchy."""
    try:
        humanoid = find_humanoid(_build_skeleton(rig, assigned_names))
    except MissingJointError as error:
        raise InputError(
            f"found no {error.joint_description} of a humanoid among the bones "
            f"{format_names([rig.tree.names[node] for node in rig.joint_nodes])}; give --character-mapping FILE with a "
            "line such as 'Bone12 = head' for each of left_wrist, right_wrist, left_ankle, right_ankle and head"
        ) from None
    except InputError as error:
        raise InputError(str(error).replace("--mapping", "--character-mapping")) from None
    require(humanoid.spine_joints[0] > 0, "its legs and spine have no common parent; parent them to one bone")
    nodes = {name: rig.joint_nodes[joint - 1] for name, joint in humanoid.joint_indices.items()}
    nodes["pelvis"], *spine_nodes = (rig.joint_nodes[joint - 1] for joint in humanoid.spine_joints)
    # The legs may branch from a descendant of the pelvis, which then must not bend.
    leg_ancestors = rig.list_ancestors(nodes["left_hip"])
    trunk_nodes = {nodes["pelvis"], *spine_nodes}
    spine_nodes = [node for node in spine_nodes if node not in leg_ancestors]
    # In a 3ds Max biped, the collars are children of the neck.
    spine_nodes = [node for node in spine_nodes if "neck" not in split_joint_name(rig.tree.names[node])]
    if len(spine_nodes) > len(_SPINE_NAMES):
        spine_nodes = [spine_nodes[round(fraction * (len(spine_nodes) - 1))] for fraction in (0.15, 0.5, 0.9)]
    nodes |= dict(zip(("spine3", "spine1", "spine2"), spine_nodes[-1:] + spine_nodes[:-1], strict=False))
    for node in reversed(rig.list_ancestors(nodes["head"])):
        is_neck = node not in trunk_nodes or "neck" in split_joint_name(rig.tree.names[node])
        if not is_neck or node in nodes.values():
            break
        nodes["neck"] = node
    for side in SIDES:
        arm_ancestors = rig.list_ancestors(nodes[f"{side}_shoulder"])
        collar_nodes = [node for node in arm_ancestors if node not in {*trunk_nodes, *leg_ancestors}]
        nodes |= {f"{side}_collar": node for node in collar_nodes[:1]}
    return nodes


def find_standard_nodes(rig: Rig, bone_mapping: Mapping[str, str]) -> dict[int, int]:
    """Return the node of `rig` for each standard joint that it has, in joint order.

    A VRM humanoid takes precedence over `bone_mapping`, which may also name the bones of other characters.
    """
    if humanoid_names := get_humanoid_joints(rig.document):
        nodes = {name: node for node, name in humanoid_names.items()}
        missing_names = [name for name in _REQUIRED_NAMES if name not in nodes]
        require(not missing_names, f"its VRM humanoid lacks {', '.join(missing_names)}; assign those bones")
    else:
        assigned_names = {
            node: name for node in rig.joint_nodes if (name := find_mapped_name(rig.tree.names[node], bone_mapping))
        }
        assigned_nodes = {name: node for node, name in assigned_names.items()}
        require(
            len(assigned_nodes) == len(assigned_names), "the mapping gives one joint name to several bones; keep one"
        )
        found_nodes = _find_nodes_by_name(rig, assigned_names)
        nodes = {name: node for name, node in found_nodes.items() if node not in assigned_names} | assigned_nodes
        missing_names = [name for name in _REQUIRED_NAMES if name not in nodes]
        require(not missing_names, f"found no separate bone for {', '.join(missing_names)}; add it to the mapping")
    standard_nodes = {joint: nodes[name] for name, joint in JOINT_INDEX.items() if name in nodes}
    require(
        len(set(standard_nodes.values())) == len(standard_nodes),
        "one of its bones matches several joints; name its limbs with --character-mapping FILE",
    )
    positions = rig.world_transforms[:, :3, 3]
    for joint in range(BODY_JOINT_COUNT, len(STANDARD_SKELETON.names)):
        # A finger bone that coincides with its parent has no direction.
        bone_nodes = [standard_nodes[j] for j in (joint, STANDARD_SKELETON.parents[joint]) if j in standard_nodes]
        if len(bone_nodes) == 2 and not np.diff(positions[bone_nodes], axis=0).any():
            del standard_nodes[joint]
    return standard_nodes

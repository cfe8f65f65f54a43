"""Write one character's animation without its mesh, as BVH or VRM Animation."""

from pathlib import Path
from typing import Any

import numpy as np

from hhi_core.characters.character import Character
from hhi_core.characters.node_animation import NodeAnimation
from hhi_core.formats.bvh import write_bvh, write_bvh_channels
from hhi_core.formats.coordinates import transform_coordinates
from hhi_core.formats.glb.vrm import get_humanoid_joints
from hhi_core.formats.glb.vrma import write_vrma
from hhi_core.formats.rigs import transforms_to_rotmats
from hhi_core.motion import Motion, Skeleton


def _list_skeleton_nodes(character: Character) -> list[int]:
    """Return the bones of `character` that descend from its topmost bone above the pelvis, parents first."""
    rig = character.rig
    pelvis_node = character.standard_nodes[0]
    mapped_nodes = rig.tree.list_nodes_with_ancestors(character.standard_nodes.values())
    skin_joints = {node for skin in rig.document["skins"] for node in skin["joints"]}
    bone_nodes = skin_joints | set(character.standard_nodes.values())
    root_node = next(node for node in [*rig.list_ancestors(pelvis_node), pelvis_node] if node in bone_nodes)
    nodes = {root_node: None}
    for node in dict.fromkeys([*rig.joint_nodes, *mapped_nodes]):
        if rig.tree.parents[node] in nodes:
            nodes[node] = None
    return list(nodes)


def compute_rig_motion(character: Character, person: Motion) -> Motion:
    """Return `person`, who is retargeted to `character`, on the character's own skeleton and rest pose."""
    rig = character.rig
    nodes = _list_skeleton_nodes(character)
    joint_by_node = {node: joint for joint, node in enumerate(nodes)}
    skeleton = Skeleton(
        tuple(rig.tree.names[node] for node in nodes),
        tuple(joint_by_node.get(rig.tree.parents[node], -1) for node in nodes),
    )
    animation = NodeAnimation(character, person)
    transforms = np.stack(
        [np.broadcast_to(animation.compute_world_transforms(node), (person.num_frames, 4, 4)) for node in nodes], axis=1
    )
    rest_transforms = character.root_transform @ rig.world_transforms[nodes]
    world_rotations = transforms_to_rotmats(transforms) @ transforms_to_rotmats(rest_transforms).mT
    rotations = skeleton.to_local(world_rotations)
    return Motion(skeleton, transforms[None, ..., :3, 3], rotations[None], rest_transforms[None, :, :3, 3], person.fps)


def write_character_bvh(person: Motion, character: Character, path: Path, **options: Any) -> None:
    """Write `person` on the skeleton of `character`. A BVH hierarchy is copied, unless there are `options`."""
    rig_motion = compute_rig_motion(character, person)
    if character.rig.bvh_hierarchy is None or options:
        write_bvh(rig_motion, path, **options)
        return
    unit = float(np.linalg.norm(character.root_transform[0, :3]))
    file_motion = transform_coordinates(rig_motion, character.root_transform[:3, :3].T / unit, 1 / unit)
    write_bvh_channels(file_motion, path, character.rig.bvh_hierarchy)


def write_character_vrma(person: Motion, character: Character, path: Path) -> None:
    """Write `person` as a VRM Animation. For a VRM `character`, rotations are relative to its own T-pose."""
    t_pose = character.t_pose
    is_vrm = bool(get_humanoid_joints(character.rig.document))
    write_vrma(person, path, t_pose.rotations[0] @ t_pose.rotations.mT if is_vrm else None)

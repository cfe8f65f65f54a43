"""Transfer a retargeted clip from the standard joints to the nodes of a character's own rig."""

import numpy as np
from jaxtyping import Float

from hhi_core.characters.character import Character
from hhi_core.characters.helper_bones import (
    NodeConstraint,
    Rotations,
    TwistBone,
    compute_partial_twist,
    find_twist_bones,
    read_constraint,
)
from hhi_core.characters.t_pose import build_rigid_transforms
from hhi_core.formats.rigs import Transforms, transforms_to_rotmats
from hhi_core.motion import STANDARD_SKELETON, Motion
from hhi_core.motion.rotations import compute_swing_rotation, normalize_vectors, slerp


class NodeAnimation:
    """The transforms of the nodes of `character` in each frame of `person`, who is bound to its body.

    The world transform of every mapped node is prescribed, so the result does not depend on the rig's hierarchy.
    """

    def __init__(self, character: Character, person: Motion) -> None:
        self._character = character
        self._person = person
        self._rig = rig = character.rig
        self._rest_transforms = character.root_transform @ rig.world_transforms
        self._joint_transforms = build_rigid_transforms(
            person.world_rotations[0].astype(np.float64), person.joints[0], character.t_pose.joints
        )
        self._t_pose_transforms = character.t_pose.compute_transforms()
        self._world_transforms = {-1: character.root_transform[None]}
        self.local_transforms: dict[int, Transforms] = {}
        """The parent-relative transforms of the animated nodes."""
        node_joints = character.node_joints
        mapped_nodes = set(character.standard_nodes.values())
        twist_bones = find_twist_bones(rig, character.standard_nodes, node_joints)
        constraints = {}
        for node in rig.scene_nodes:
            parent = rig.tree.parents[node]
            if node not in mapped_nodes and (constraint := read_constraint(rig, node)):
                constraints[node] = constraint
            elif node in twist_bones:
                self._set_world_transforms(node, self._compute_twist_transforms(node, twist_bones[node]))
            elif node in mapped_nodes or node_joints[node] != (node_joints[parent] if parent >= 0 else -1):
                self._set_world_transforms(node, self._compute_rigid_transforms(node))
        for node, constraint in constraints.items():
            self._apply_constraint(node, constraint)

    def compute_world_transforms(self, node: int) -> Transforms:
        """Return the transforms of `node` in the world frame, in metres. A static node has one frame."""
        for chain_node in [*self._rig.list_ancestors(node), node] if node not in self._world_transforms else ():
            if chain_node not in self._world_transforms:
                parent_transforms = self._world_transforms[self._rig.tree.parents[chain_node]]
                self._world_transforms[chain_node] = parent_transforms @ self._get_local_transforms(chain_node)
        return self._world_transforms[node]

    def _get_local_transforms(self, node: int) -> Transforms:
        return self.local_transforms.get(node, self._rig.local_transforms[node, None])

    def _set_world_transforms(self, node: int, world_transforms: Transforms) -> None:
        parent_transforms = self.compute_world_transforms(self._rig.tree.parents[node])
        self.local_transforms[node] = np.linalg.inv(parent_transforms) @ world_transforms
        self._world_transforms[node] = world_transforms

    def _compute_rigid_transforms(self, node: int) -> Transforms:
        joint = self._character.node_joints[node]
        return self._joint_transforms[:, joint] @ (self._t_pose_transforms[joint] @ self._rest_transforms[node])

    def _compute_twist_transforms(self, node: int, twist_bone: TwistBone) -> Transforms:
        joint, source_joint, fraction = twist_bone
        joints = self._character.t_pose.joints
        axis = normalize_vectors(joints[STANDARD_SKELETON.list_children(joint)[0]] - joints[joint])
        twists = compute_partial_twist(self._person.rotations[0, :, source_joint], axis, fraction)
        t_pose_transform = self._t_pose_transforms[joint] @ self._rest_transforms[node]
        pivot = t_pose_transform[:3, 3]
        return self._joint_transforms[:, joint] @ build_rigid_transforms(twists, pivot, pivot) @ t_pose_transform

    def _compute_constraint_rotations(self, node: int, constraint: NodeConstraint) -> Rotations:
        """Return the rotations of `node` from its rest pose, in its own frame, as the VRM specification defines."""
        kind, source_node, axis, weight = constraint
        rest_rotation, source_rest_rotation = transforms_to_rotmats(self._rig.local_transforms[[node, source_node]])
        if kind == "aim":
            parent_transforms = self.compute_world_transforms(self._rig.tree.parents[node])
            transforms = parent_transforms @ self._rig.local_transforms[node]
            directions = self.compute_world_transforms(source_node)[:, :3, 3] - transforms[:, :3, 3]
            rotations = compute_swing_rotation(axis, np.vecmat(directions, transforms_to_rotmats(transforms)))
        else:
            source_rotations = transforms_to_rotmats(self._get_local_transforms(source_node))
            if kind == "roll":
                rotations = rest_rotation.T @ source_rotations @ source_rest_rotation.T @ rest_rotation
                return compute_partial_twist(rotations, axis, weight)
            rotations = source_rest_rotation.T @ source_rotations
        return slerp(np.broadcast_to(np.eye(3), rotations.shape).copy(), rotations, np.array(weight))

    def _apply_constraint(self, node: int, constraint: NodeConstraint) -> None:
        local_transforms = np.tile(self._rig.local_transforms[node], (self._person.num_frames, 1, 1))
        rest_rotation = transforms_to_rotmats(local_transforms[0])
        rotations = rest_rotation @ self._compute_constraint_rotations(node, constraint) @ rest_rotation.T
        local_transforms[:, :3, :3] = rotations @ local_transforms[:, :3, :3]
        self.local_transforms[node] = local_transforms
        self._world_transforms.pop(node, None)


def compute_node_scale(node: dict, transform: Float[np.ndarray, "4 4"]) -> Float[np.ndarray, "3"]:
    """Return the signed scale of the glTF `node`, whose local matrix is `transform`."""
    if "matrix" not in node:
        return np.array(node.get("scale", [1, 1, 1]), float)
    return np.linalg.norm(transform[:3, :3], axis=0) * [np.sign(np.linalg.det(transform)), 1, 1]

"""`Character`: a user's rig, together with its mesh in the T-pose of the standard skeleton."""

import warnings
from collections.abc import Mapping
from dataclasses import dataclass, replace
from functools import cached_property
from pathlib import Path
from typing import TYPE_CHECKING

import numpy as np
from jaxtyping import Float, Int

from hhi_core.body import Body, load_open_body
from hhi_core.characters.bone_mapping import find_standard_nodes
from hhi_core.characters.helper_bones import find_constraint_parent
from hhi_core.characters.meshes import RigMesh, read_rig_mesh
from hhi_core.characters.rig import CHARACTER_SUFFIXES, Rig, read_rig
from hhi_core.characters.t_pose import (
    ANKLE_JOINTS,
    JointRotations,
    TPose,
    compute_bind_rotations,
    compute_leg_length,
    compute_t_pose,
    warp_trunk,
)
from hhi_core.files import PathLike
from hhi_core.formats.bones import read_bone_mapping
from hhi_core.formats.bvh import read_bvh
from hhi_core.formats.coordinates import TO_Y_UP, BodyLandmarks, infer_unit
from hhi_core.formats.glb.reader import report_parse_errors
from hhi_core.formats.loading import check_input_paths, prefix_errors_with_paths
from hhi_core.formats.text import CORRUPT_FILE_HINT
from hhi_core.motion.humanoid import HumanoidMapping
from hhi_core.motion.rotations import Y_AXIS, find_nearest_axis, measure_angle
from hhi_core.motion.segment_axes import compute_segment_rotations
from hhi_core.motion.skeleton import (
    BODY_JOINT_COUNT,
    FOOT_JOINTS,
    JOINT_INDEX,
    STANDARD_SKELETON,
    load_standard_rest_joints,
)
from hhi_core.settings import require

if TYPE_CHECKING:
    from hhi_core.characters.skin import Skin

# In metres. A file with legs outside this range has the wrong unit.
_LEG_LENGTH_RANGE = (0.1, 3.0)
_MAX_MESH_EXTENT = 100.0
_MAX_STANDING_ANGLE = 45


@dataclass(frozen=True, eq=False, repr=False)
class Character:
    """A rigged humanoid. `load_character` reads one from a file."""

    path: Path
    rig: Rig
    root_transform: Float[np.ndarray, "4 4"]
    """The transform from the rig's coordinates to metres, which also makes Y the up axis of a BVH file."""
    standard_nodes: dict[int, int]
    """The rig's node for each standard joint that it has."""
    node_joints: Int[np.ndarray, " nodes"]
    """The standard joint that each node moves with, or -1 for a static node."""
    t_pose: TPose
    body: Body
    """The meshes in the T-pose, skinned to the standard joints. A bare skeleton has the resized open body."""

    def __repr__(self) -> str:
        return f"Character({self.name!r}, {self.height:.2f} m, {len(self.rig.joint_nodes)} bones)"

    @property
    def name(self) -> str:
        """The file name without its suffix."""
        return self.path.stem

    @property
    def height(self) -> float:
        """The height of the mesh in the T-pose, in metres."""
        return float(self.body.vertices[:, 1].max())

    @cached_property
    def skin(self) -> "Skin":
        """The outer surface of `body`, for contact queries."""
        from hhi_core.characters.skin import Skin

        return Skin(self.body)


def _compute_bvh_standing_rotations(path: Path, rig: Rig, standard_nodes: Mapping[int, int]) -> JointRotations:
    """Return the rotations from the OFFSET pose of the BVH file `path` to a standing pose.

    Some exporters write each OFFSET along the bone's own axis. The anatomical axes are then estimated from the frames.
    """
    rotations = np.tile(np.eye(3), (len(STANDARD_SKELETON.names), 1, 1))
    nodes = {STANDARD_SKELETON.names[joint]: node for joint, node in standard_nodes.items()}
    ankle, hip, head = rig.world_transforms[[nodes[name] for name in ("left_ankle", "left_hip", "head")], :3, 3]
    if measure_angle(hip - ankle, head - hip) < _MAX_STANDING_ANGLE:
        return rotations
    person = read_bvh(path)
    chest = next(nodes[name] for name in ("spine3", "pelvis") if name in nodes)
    spine_nodes = [node for node in [*rig.list_ancestors(chest), chest] if node >= nodes["pelvis"]]
    limb_nodes = {name: node for name, node in nodes.items() if not name.startswith(("spine", "neck"))}
    segment_rotations = compute_segment_rotations(person, HumanoidMapping(limb_nodes, spine_nodes))[0]
    for joint, parent in enumerate(STANDARD_SKELETON.parents):
        # Fingers keep their pose in the first frame, relative to the wrist.
        segment = max(j for j in STANDARD_SKELETON.get_kinematic_chain(joint) if j < BODY_JOINT_COUNT)
        if joint in standard_nodes:
            rotations[joint] = segment_rotations[segment].T @ person.world_rotations[0, 0, standard_nodes[joint]]
        else:
            rotations[joint] = rotations[parent]
    return rotations


def _compute_root_transform(rig: Rig, t_pose: TPose) -> Float[np.ndarray, "4 4"]:
    """Return the `Character.root_transform` of `rig`, from its `t_pose` in the file's unit."""
    leg_length = compute_leg_length(t_pose.joints)
    transform = np.eye(4)
    if rig.bvh_hierarchy is not None:
        with warnings.catch_warnings(action="ignore"):
            unit = infer_unit([BodyLandmarks(t_pose.joints[None], JOINT_INDEX, t_pose.joints)])
        is_z_up = find_nearest_axis(t_pose.upright_rotation[1])[2] == 1
        transform[:3, :3] = unit * TO_Y_UP["z" if is_z_up else "y"]
    elif not _LEG_LENGTH_RANGE[0] <= leg_length <= _LEG_LENGTH_RANGE[1]:
        scale = 10.0 ** round(np.log10(compute_leg_length(load_standard_rest_joints()) / leg_length))
        warnings.warn(f"a character's legs are {leg_length:.3g} m long, so it is scaled by {scale:g}", stacklevel=4)
        transform[:3, :3] *= scale
    return transform


def _assign_node_joints(rig: Rig, standard_nodes: Mapping[int, int], mesh: RigMesh | None) -> Int[np.ndarray, " nodes"]:
    """Return the `Character.node_joints` of `rig`: for each node, the standard joint of its nearest mapped ancestor."""
    joint_by_node = {node: joint for joint, node in standard_nodes.items()}
    pelvis_ancestors = rig.list_ancestors(standard_nodes[0])
    if rig.bvh_hierarchy is not None:
        # Only a joint with position channels can carry the root motion.
        for node in reversed([*pelvis_ancestors, standard_nodes[0]]):
            joint_by_node[node] = 0
            if "xposition" in rig.bvh_hierarchy.joints[node].channels:
                break
    node_count = len(rig.tree.names)
    node_weights = np.zeros(node_count)
    node_centers = np.zeros((node_count, 3))
    if mesh is not None:
        np.add.at(node_weights, mesh.bone_nodes, mesh.weights.sum(axis=0))
        np.add.at(node_centers, mesh.bone_nodes, mesh.weights.T @ mesh.pose(np.tile(np.eye(4), (node_count, 1, 1))))
    node_joints = np.full(node_count, -1)
    for node in rig.scene_nodes:
        parent = find_constraint_parent(rig, node, joint_by_node)
        node_joints[node] = joint_by_node.get(
            node, joint_by_node.get(parent, node_joints[parent] if parent >= 0 else -1)
        )
        if node_joints[node] < 0 and node_weights[node] > 0:
            # Vertices would stay behind on a bone outside the humanoid, so it moves with the nearest body part.
            center = node_centers[node] / node_weights[node]
            node_joints[node] = 0 if node in pelvis_ancestors else _find_nearest_joint(rig, standard_nodes, center)
    return node_joints


def _find_nearest_joint(rig: Rig, standard_nodes: Mapping[int, int], point: Float[np.ndarray, "3"]) -> int:
    """Return the standard joint whose bone has its midpoint nearest to `point`, in the rest pose of `rig`."""
    positions = {joint: rig.world_transforms[node, :3, 3] for joint, node in standard_nodes.items()}

    def measure_distance(joint: int) -> float:
        ends = [positions[child] for child in STANDARD_SKELETON.list_children(joint) if child in positions]
        return float(np.linalg.norm(positions[joint] + np.mean(ends or [positions[joint]], axis=0) - 2 * point))

    return min(positions, key=measure_distance)


def _build_body(mesh: RigMesh | None, t_pose: TPose, node_joints: np.ndarray, root_transform: np.ndarray) -> Body:
    """Return `mesh` in `t_pose`, with the weight of each node added to that of its entry in `node_joints`."""
    joints = t_pose.joints.astype(np.float32)
    if mesh is None:
        open_body = load_open_body()
        warped_joints = warp_trunk(open_body.rest_joints, joints)
        vertices = open_body.pose(warped_joints, open_body.compute_scale_matrices(warped_joints))
        return replace(open_body, vertices=np.ascontiguousarray(vertices), rest_joints=joints, markers=None)
    vertices = mesh.pose(t_pose.compute_transforms()[node_joints] @ root_transform)
    require(
        bool(np.abs(vertices).max() < _MAX_MESH_EXTENT),
        f"its skinned mesh is over {_MAX_MESH_EXTENT:g} m from its bones; {CORRUPT_FILE_HINT}",
    )
    weights = mesh.weights @ np.eye(len(joints), dtype=np.float32)[node_joints[mesh.bone_nodes]]
    return Body(vertices, mesh.faces, weights, joints, appearance=mesh.appearance)


def _estimate_sole_height(body: Body) -> float:
    """Return the height of the lowest vertex of the feet of `body`. A tail or a cloak may be lower."""
    foot_mask = body.weights[:, FOOT_JOINTS].sum(axis=1) > 0.5
    if foot_mask.any():
        return float(body.vertices[foot_mask, 1].min())
    return float(body.rest_joints[ANKLE_JOINTS, 1].min() - 0.09 * compute_leg_length(body.rest_joints))


def _read_character(path: Path, bone_mapping: Mapping[str, str]) -> Character:
    rig = read_rig(path)
    standard_nodes = find_standard_nodes(rig, bone_mapping)
    if rig.bvh_hierarchy is None:
        standing_rotations = compute_bind_rotations(rig, standard_nodes)
    else:
        standing_rotations = _compute_bvh_standing_rotations(path, rig, standard_nodes)
    t_pose = compute_t_pose(rig.world_transforms[:, :3, 3], standard_nodes, standing_rotations)
    root_transform = _compute_root_transform(rig, t_pose)
    t_pose = t_pose.change_coordinates(root_transform[:3, :3])
    mesh = read_rig_mesh(rig)
    node_joints = _assign_node_joints(rig, standard_nodes, mesh)
    body = _build_body(mesh, t_pose, node_joints, root_transform)
    floor_offset = (-_estimate_sole_height(body) * Y_AXIS).astype(np.float32)
    body = replace(body, vertices=body.vertices + floor_offset, rest_joints=body.rest_joints + floor_offset)
    t_pose = replace(t_pose, joints=t_pose.joints + floor_offset)
    return Character(path, rig, root_transform, standard_nodes, node_joints, t_pose, body)


def load_character(path: PathLike, mapping: PathLike | None = None) -> Character:
    """Load a rigged humanoid from a GLB, glTF, VRM or FBX file, or a bare skeleton from a BVH file.

    `mapping` is a file of lines such as `Bone12 = left_wrist`, for bone names that follow no known convention.
    """
    (path,) = check_input_paths([path], CHARACTER_SUFFIXES)
    bone_mapping = {} if mapping is None else read_bone_mapping(Path(mapping))
    with prefix_errors_with_paths(path), report_parse_errors():
        return _read_character(path, bone_mapping)

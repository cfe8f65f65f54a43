"""Read all the meshes of a rig as one skinned triangle list with its materials."""

from dataclasses import dataclass
from typing import Any

import numpy as np
from jaxtyping import Float, Int
from scipy.sparse import csr_array

from hhi_core.body import Appearance, Material
from hhi_core.characters.rig import MAX_CHARACTER_FACES, Rig
from hhi_core.formats.glb.reader import get_triangle_primitives, read_faces
from hhi_core.formats.text import CORRUPT_FILE_HINT
from hhi_core.settings import require

_MAX_VERTICES = 1_000_000
_MAX_PRIMITIVES = 5000
_MAX_INFLUENCE_SETS = 4
_BLEND_ALPHA_CUTOFF = 0.3


@dataclass(frozen=True, eq=False)
class RigMesh:
    """A triangle list that is skinned to bones. A bone is a node together with one inverse bind matrix."""

    bind_vertices: Float[np.ndarray, "vertices 3"]
    faces: Int[np.ndarray, "faces 3"]
    weights: csr_array
    """The [vertices, bones] skinning weights."""
    bone_nodes: Int[np.ndarray, " bones"]
    bone_matrices: Float[np.ndarray, "bones 4 4"]
    """The transforms from `bind_vertices` to the rig's rest pose."""
    appearance: Appearance

    def pose(self, node_transforms: Float[np.ndarray, "nodes 4 4"]) -> Float[np.ndarray, "vertices 3"]:
        """Return the vertices after each node is moved from its rest pose by its world-frame `node_transforms`."""
        bone_transforms = (node_transforms[self.bone_nodes] @ self.bone_matrices)[:, :3].astype(np.float32)
        vertex_transforms = (self.weights @ bone_transforms.reshape(-1, 12)).reshape(-1, 3, 4)
        return np.einsum("vij,vj->vi", vertex_transforms[..., :3], self.bind_vertices) + vertex_transforms[..., 3]


def _read_material(rig: Rig, material_index: int | None) -> tuple[Material, dict[str, Any]]:
    """Return the material `material_index`, and the glTF `textureInfo` of its base color."""
    material = {} if material_index is None else rig.container.get_entry("materials", material_index)
    parameters = material.get("pbrMetallicRoughness", {})
    legacy_parameters = material.get("extensions", {}).get("KHR_materials_pbrSpecularGlossiness", {})
    texture_info = legacy_parameters.get("diffuseTexture", parameters.get("baseColorTexture", {}))
    base_color = legacy_parameters.get("diffuseFactor", parameters.get("baseColorFactor", [1, 1, 1, 1]))
    texture = rig.container.get_entry("textures", texture_info["index"]) if texture_info else {}
    image_index = texture.get("source", texture.get("extensions", {}).get("EXT_texture_webp", {}).get("source"))
    alpha_cutoffs = {"MASK": float(material.get("alphaCutoff", 0.5)), "BLEND": _BLEND_ALPHA_CUTOFF}
    red, green, blue, alpha = np.nan_to_num(np.array(base_color, float)).clip(0, 1).tolist()
    image = None if image_index is None else bytes(rig.read_image(image_index))
    return Material((red, green, blue, alpha), image, alpha_cutoffs.get(material.get("alphaMode"), 0)), texture_info


class _PrimitiveReader:
    """Reads the attributes of one primitive, for the vertices that its faces use."""

    def __init__(self, rig: Rig, primitive: dict[str, Any]) -> None:
        self._container = rig.container
        self._primitive = primitive
        self._attributes = primitive["attributes"]
        vertex_count = len(rig.container.read_accessor(self._attributes["POSITION"], 3))
        faces = read_faces(rig.container, primitive, vertex_count)
        used_mask = np.bincount(faces.ravel(), minlength=vertex_count) > 0
        self._vertex_indices = np.flatnonzero(used_mask)
        self.faces = (used_mask.cumsum() - 1)[faces]

    def _read_values(self, accessor_index: int, width: int | None) -> np.ndarray:
        return self._container.read_accessor(accessor_index, width)[self._vertex_indices]

    def read_positions(self, morph_weights: list[float]) -> Float[np.ndarray, "vertices 3"]:
        positions = self._read_values(self._attributes["POSITION"], 3).astype(np.float32)
        for weight, target in zip(morph_weights, self._primitive.get("targets", []), strict=False):
            if weight and "POSITION" in target:
                positions += np.float32(weight) * self._read_values(target["POSITION"], 3)
        return positions

    def read_influences(self, joint_count: int | None) -> tuple[np.ndarray, np.ndarray]:
        """Return the joint indices and weights of a skin of `joint_count` joints, or of a rigid mesh if it is None."""
        if joint_count is None:
            return np.zeros((len(self._vertex_indices), 1), int), np.ones((len(self._vertex_indices), 1), np.float32)
        set_indices = [index for index in range(_MAX_INFLUENCE_SETS) if f"JOINTS_{index}" in self._attributes]
        require(bool(set_indices), "a skinned mesh has no skinning weights; export it with skinning")
        joint_indices, weights = (
            np.hstack([self._read_values(self._attributes[f"{name}_{index}"], 4) for index in set_indices])
            for name in ("JOINTS", "WEIGHTS")
        )
        weights = weights.astype(np.float32).clip(0)
        joint_indices = joint_indices.astype(np.int64) * (weights > 0)
        require(
            0 <= joint_indices.min() <= joint_indices.max() < joint_count,
            f"a vertex refers to a joint that its skin lacks; {CORRUPT_FILE_HINT}",
        )
        weights[:, 0] += weights.sum(axis=1) == 0
        return joint_indices, weights / weights.sum(axis=1, keepdims=True)

    def read_uvs(self, texture_info: dict[str, Any]) -> Float[np.ndarray, "vertices 2"]:
        if (accessor_index := self._attributes.get(f"TEXCOORD_{texture_info.get('texCoord', 0)}")) is None:
            return np.zeros((len(self._vertex_indices), 2))
        transform = texture_info.get("extensions", {}).get("KHR_texture_transform", {})
        cosine, sine = np.cos(transform.get("rotation", 0)), np.sin(transform.get("rotation", 0))
        scaled_uvs = self._read_values(accessor_index, 2) * transform.get("scale", 1)
        return scaled_uvs @ [[cosine, -sine], [sine, cosine]] + transform.get("offset", 0)

    def read_colors(self) -> Float[np.ndarray, "vertices 3"]:
        if "COLOR_0" not in self._attributes:
            return np.ones((len(self._vertex_indices), 3))
        return self._read_values(self._attributes["COLOR_0"], None)[:, :3].clip(0, 1)


def _list_primitives(rig: Rig) -> list[tuple[int, dict[str, Any]]]:
    """Return the (node, primitive) pairs of the meshes that are skinned or attached to a bone, within the limits."""
    bone_nodes = {node for skin in rig.document["skins"] for node in skin["joints"]}
    primitives = []
    vertex_count = corner_count = 0
    for node_index in rig.scene_nodes:
        node = rig.get_node(node_index)
        if rig.tree.parents[node_index] in bone_nodes:
            bone_nodes.add(node_index)
        if "mesh" in node and ("skin" in node or node_index in bone_nodes):
            for primitive in get_triangle_primitives(rig.container, node["mesh"]):
                position_accessor = primitive["attributes"]["POSITION"]
                index_accessor = primitive.get("indices", position_accessor)
                index_count = abs(int(rig.container.get_entry("accessors", index_accessor)["count"]))
                vertex_count += min(index_count, abs(rig.container.get_entry("accessors", position_accessor)["count"]))
                corner_count += index_count
                primitives.append((node_index, primitive))
            require(
                corner_count <= 3 * MAX_CHARACTER_FACES and vertex_count <= 2 * _MAX_VERTICES,
                f"its meshes are over the limit of {MAX_CHARACTER_FACES:,} faces; decimate them",
            )
            require(
                len(primitives) <= _MAX_PRIMITIVES, f"it has over the limit of {_MAX_PRIMITIVES:,} meshes; join them"
            )
    return primitives


def read_rig_mesh(rig: Rig) -> RigMesh | None:
    """Return the meshes that move with the bones of `rig`, with default morph weights, or None if it has none."""
    bone_nodes: list[int] = []
    bone_matrices = []
    first_bones: dict[tuple[str, int], int] = {}
    materials: dict[int | None, tuple[Material, dict[str, Any]]] = {}
    columns = []
    vertex_count = 0
    primitives = sorted(_list_primitives(rig), key=lambda pair: pair[1].get("material", -1))
    for node_index, primitive in primitives:
        node = rig.get_node(node_index)
        is_skinned = "skin" in node
        nodes = rig.container.get_entry("skins", node["skin"])["joints"] if is_skinned else [node_index]
        if (key := ("skin", node["skin"]) if is_skinned else ("node", node_index)) not in first_bones:
            first_bones[key] = len(bone_nodes)
            bone_nodes += nodes
            bone_matrices.append(rig.compute_skinning_matrices(key[1]) if is_skinned else rig.world_transforms[nodes])
        if (material_index := primitive.get("material")) not in materials:
            materials[material_index] = _read_material(rig, material_index)
        reader = _PrimitiveReader(rig, primitive)
        mesh = rig.container.get_entry("meshes", node["mesh"])
        positions = reader.read_positions(node.get("weights", mesh.get("weights", [])))
        joint_indices, weights = reader.read_influences(len(nodes) if is_skinned else None)
        columns.append(
            (
                positions,
                reader.faces + vertex_count,
                np.full(len(reader.faces), len(materials) - 1),
                reader.read_uvs(materials[material_index][1]),
                reader.read_colors(),
                joint_indices.ravel() + first_bones[key],
                weights.ravel(),
                np.full(len(positions), weights.shape[1]),
            )
        )
        vertex_count += len(positions)
    if not columns:
        return None
    vertices, faces, face_materials, uvs, colors, bone_indices, weights, influence_counts = map(
        np.concatenate, zip(*columns, strict=True)
    )
    weight_matrix = csr_array(
        (weights, bone_indices, np.pad(influence_counts.cumsum(), (1, 0))), (vertex_count, len(bone_nodes))
    )
    appearance = Appearance(
        tuple(material for material, _ in materials.values()),
        face_materials,
        uvs.astype(np.float32),
        colors.astype(np.float32),
    )
    return RigMesh(vertices, faces, weight_matrix, np.array(bone_nodes), np.concatenate(bone_matrices), appearance)

"""`Rig`: the scene of a character file, as a glTF document with its nodes in their rest pose."""

from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
from jaxtyping import Float

from hhi_core.formats.bvh import BvhHierarchy, read_bvh_hierarchy
from hhi_core.formats.fbx_scene import read_fbx_scene
from hhi_core.formats.glb.buffers import read_buffers
from hhi_core.formats.glb.container import GltfContainer
from hhi_core.formats.glb.reader import (
    BUFFER_COMPRESSION,
    MESH_COMPRESSION,
    compute_local_transforms,
    list_scene_nodes,
    read_node_tree,
)
from hhi_core.formats.rigs import MAX_NODES, NodeTree
from hhi_core.formats.text import CORRUPT_FILE_HINT
from hhi_core.motion.clip import MAX_JOINTS
from hhi_core.settings import require

CHARACTER_SUFFIXES = (".glb", ".gltf", ".vrm", ".fbx", ".bvh")
MAX_CHARACTER_MEGABYTES = 256
MAX_CHARACTER_FACES = 1_000_000
_MAX_SKIN_JOINT_TOTAL = 100_000


@dataclass(frozen=True, eq=False)
class Rig:
    """The scene of a character file, in the file's own unit and axes."""

    container: GltfContainer
    external_images: dict[int, bytes]
    """The contents of the images that have a URI, by image index."""
    tree: NodeTree
    scene_nodes: list[int]
    """The nodes of the default scene, with parents before children."""
    joint_nodes: list[int]
    """The joints of all skins and their ancestors, with parents before children."""
    local_transforms: Float[np.ndarray, "nodes 4 4"]
    world_transforms: Float[np.ndarray, "nodes 4 4"]
    bvh_hierarchy: BvhHierarchy | None
    """The source of a BVH character, whose joint indices are its node indices."""

    @property
    def document(self) -> dict[str, Any]:
        """The glTF document."""
        return self.container.document

    def get_node(self, node_index: int) -> dict[str, Any]:
        """Return the glTF node `node_index`."""
        return self.container.get_entry("nodes", node_index)

    def list_ancestors(self, node_index: int) -> list[int]:
        """Return the ancestors of `node_index`, from the root to its parent."""
        return self.tree.list_nodes_with_ancestors([node_index])[:-1]

    def read_image(self, image_index: int) -> bytes | memoryview:
        """Return the encoded contents of the image `image_index`."""
        image = self.container.get_entry("images", image_index)
        if "uri" in image:
            return self.external_images[image_index]
        return self.container.get_view_bytes(image["bufferView"])

    def compute_skinning_matrices(self, skin_index: int) -> Float[np.ndarray, "joints 4 4"]:
        """Return, for each joint of the skin `skin_index`, the transform from its bind pose to its rest pose."""
        skin = self.container.get_entry("skins", skin_index)
        joint_transforms = self.world_transforms[skin["joints"]]
        if "inverseBindMatrices" not in skin:
            return joint_transforms
        inverse_bind_matrices = self.container.read_accessor(skin["inverseBindMatrices"], 16).reshape(-1, 4, 4).mT
        return joint_transforms @ inverse_bind_matrices[: len(joint_transforms)]


def _bvh_to_container(hierarchy: BvhHierarchy) -> GltfContainer:
    skeleton = hierarchy.skeleton
    nodes = [
        {"name": name, "translation": offset.tolist(), "children": skeleton.list_children(joint_index)}
        for joint_index, (name, offset) in enumerate(zip(skeleton.names, hierarchy.rest_offsets, strict=True))
    ]
    return GltfContainer({"nodes": nodes, "skins": [{"joints": list(range(len(nodes)))}]})


def read_rig(path: Path) -> Rig:
    """Read the character file `path`, whose suffix is one of `CHARACTER_SUFFIXES`."""
    require(
        path.stat().st_size <= MAX_CHARACTER_MEGABYTES * 2**20,
        f"it is over the limit of {MAX_CHARACTER_MEGABYTES} MB for a character; reduce its textures or its meshes",
    )
    hierarchy = None
    match path.suffix.lower():
        case ".bvh":
            container = _bvh_to_container(hierarchy := read_bvh_hierarchy(path))
        case ".fbx":
            container = read_fbx_scene(path, MAX_CHARACTER_FACES)
        case _:
            container = GltfContainer.from_file(path)
    document = container.document
    require(
        (BUFFER_COMPRESSION | MESH_COMPRESSION).isdisjoint(document.get("extensionsRequired", [])),
        "its meshes are compressed; export it without Draco or meshopt compression",
    )
    nodes = document.get("nodes", [])
    require(len(nodes) <= MAX_NODES, f"{len(nodes):,} nodes is over the limit of {MAX_NODES:,}; export one character")
    tree = read_node_tree(document)
    scene_nodes = tree.list_nodes_with_ancestors(list_scene_nodes(document, tree))
    skin_joints = [node for skin in document.get("skins", []) for node in skin["joints"]]
    scene_node_set = set(scene_nodes)
    joint_nodes = tree.list_nodes_with_ancestors(node for node in skin_joints if node in scene_node_set)
    mesh_nodes = [nodes[node] for node in scene_nodes if "mesh" in nodes[node]]
    require(
        bool(joint_nodes) and (not mesh_nodes or any("skin" in node for node in mesh_nodes)),
        "it has no skin, so no bones move its mesh; bind the mesh to an armature and export it with skinning",
    )
    require(
        len(joint_nodes) < MAX_JOINTS and len(skin_joints) <= _MAX_SKIN_JOINT_TOTAL,
        f"its skins are over the limit of {MAX_JOINTS:,} bones; export only the bones that deform the mesh",
    )
    local_transforms = np.concatenate([compute_local_transforms(node, {}) for node in nodes], dtype=np.float64)
    transforms_by_node = tree.compute_world_transforms(range(len(nodes)), local_transforms.__getitem__)
    world_transforms = np.stack([transforms_by_node[node] for node in range(len(nodes))])
    require(bool(np.isfinite(world_transforms).all()), f"a node's transform is NaN or infinite; {CORRUPT_FILE_HINT}")
    external_images = read_buffers(document, path.parent, "image")
    return Rig(
        container, external_images, tree, scene_nodes, joint_nodes, local_transforms, world_transforms, hierarchy
    )

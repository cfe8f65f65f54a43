"""A minimal glTF player, written from the specification, to check exports without the project's own readers."""

from pathlib import Path

import numpy as np
from pygltflib import GLTF2
from scipy.spatial.transform import Rotation

_DTYPES = {5120: "i1", 5121: "u1", 5122: "<i2", 5123: "<u2", 5125: "<u4", 5126: "<f4"}
_WIDTHS = {"SCALAR": 1, "VEC2": 2, "VEC3": 3, "VEC4": 4, "MAT4": 16}


class GltfPlayback:
    """The scene of the GLB file `path`, whose first animation has one key per frame."""

    def __init__(self, path: Path) -> None:
        self.gltf = GLTF2.load_binary(path)
        self.parents = {child: index for index, node in enumerate(self.gltf.nodes) for child in node.children}
        animation = self.gltf.animations[0]
        self._curves = {
            (channel.target.node, channel.target.path): self.read_accessor(animation.samplers[channel.sampler].output)
            for channel in animation.channels
        }
        self.frame_count = len(next(iter(self._curves.values())))
        self._world_matrices: dict[int, np.ndarray] = {}

    def read_accessor(self, accessor_index: int) -> np.ndarray:
        accessor = self.gltf.accessors[accessor_index]
        view = self.gltf.bufferViews[accessor.bufferView]
        dtype = np.dtype(_DTYPES[accessor.componentType])
        width = _WIDTHS[accessor.type]
        strides = (view.byteStride or width * dtype.itemsize, dtype.itemsize)
        offset = view.byteOffset + accessor.byteOffset
        return np.ndarray((accessor.count, width), dtype, self.gltf.binary_blob(), offset, strides)

    def list_descendants(self, node_index: int) -> list[int]:
        """Return `node_index` and all nodes below it."""
        children = self.gltf.nodes[node_index].children
        return [node_index, *(descendant for child in children for descendant in self.list_descendants(child))]

    def find_node(self, *names: str) -> int:
        """Return the node with the last of `names`, below the nodes with the earlier ones."""
        candidates = list(range(len(self.gltf.nodes)))
        for name in names:
            candidates = self.list_descendants(next(i for i in candidates if self.gltf.nodes[i].name == name))
        return candidates[0]

    def compute_world_matrices(self, node_index: int) -> np.ndarray:
        """Return the [frames, 4, 4] world matrices of `node_index`."""
        if node_index not in self._world_matrices:
            node = self.gltf.nodes[node_index]
            matrices = np.tile(np.reshape(node.matrix or np.eye(4), (4, 4)).T, (self.frame_count, 1, 1)).astype(float)
            if not node.matrix:
                quaternions = np.array(self._curves.get((node_index, "rotation"), node.rotation or [0, 0, 0, 1]), float)
                matrices[:, :3, :3] = Rotation.from_quat(quaternions).as_matrix() * (node.scale or 1)
                matrices[:, :3, 3] = self._curves.get((node_index, "translation"), node.translation or 0)
            if node_index in self.parents:
                matrices = self.compute_world_matrices(self.parents[node_index]) @ matrices
            self._world_matrices[node_index] = matrices
        return self._world_matrices[node_index]

    def compute_positions(self, *names: str) -> np.ndarray:
        """Return the [frames, 3] world positions of `find_node(*names)`."""
        return self.compute_world_matrices(self.find_node(*names))[:, :3, 3]

    def pose_meshes(self, root_name: str, frame_indices: np.ndarray) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
        """Return the [frames, vertices, 3] vertices, the faces and each vertex's main node, of `root_name`."""
        subtree = set(self.list_descendants(self.find_node(root_name)))
        vertices, faces, main_nodes = [], [], []
        for node_index, node in enumerate(self.gltf.nodes):
            skin = None if node.skin is None else self.gltf.skins[node.skin]
            joints = skin.joints if skin else [node_index]
            if node.mesh is None or joints[0] not in subtree:
                continue
            matrices = np.stack([self.compute_world_matrices(joint)[frame_indices] for joint in joints], axis=1)
            if skin:
                matrices = matrices @ self.read_accessor(skin.inverseBindMatrices).reshape(-1, 4, 4).mT
            for primitive in self.gltf.meshes[node.mesh].primitives:
                positions = self.read_accessor(primitive.attributes.POSITION)
                weights = np.full((len(positions), len(joints)), not skin, np.float32)
                if skin:
                    indices = np.arange(len(positions))[:, None], self.read_accessor(primitive.attributes.JOINTS_0)
                    np.add.at(weights, indices, self.read_accessor(primitive.attributes.WEIGHTS_0))
                weights /= weights.sum(axis=1, keepdims=True)
                blended = weights @ matrices[..., :3, :].reshape(len(matrices), -1, 12).astype(np.float32)
                blended = blended.reshape(len(matrices), -1, 3, 4)
                faces.append(
                    self.read_accessor(primitive.indices).reshape(-1, 3).astype(int) + sum(map(len, main_nodes))
                )
                vertices.append(np.einsum("fvij,vj->fvi", blended[..., :3], positions) + blended[..., 3])
                main_nodes.append(np.take(joints, weights.argmax(axis=1)))
        return np.concatenate(vertices, axis=1), np.concatenate(faces), np.concatenate(main_nodes)

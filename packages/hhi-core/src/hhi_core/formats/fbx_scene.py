"""Convert the nodes, skinned meshes, morph targets and materials of an FBX file to a glTF document."""

import io
import json
import warnings
from contextlib import suppress
from pathlib import Path, PureWindowsPath
from typing import Any
from urllib.parse import quote

import numpy as np
from jaxtyping import Float, Int
from PIL import Image
from scipy.sparse import coo_array

from hhi_core.errors import InputError
from hhi_core.formats.fbx import run_fbx_script
from hhi_core.formats.glb.buffers import resolve_uri_path
from hhi_core.formats.glb.container import ARRAY_BUFFER, ELEMENT_ARRAY_BUFFER, GltfContainer
from hhi_core.motion.rotations import normalize_vectors

_INFLUENCE_COUNT = 4


def _columns_to_matrix(columns: list[list[float]]) -> Float[np.ndarray, "4 4"]:
    return np.vstack([np.array(columns).T, [0, 0, 0, 1]])


def _triangulate_polygons(
    polygons: Int[np.ndarray, "polygons 2"],
) -> tuple[Int[np.ndarray, "faces 3"], Int[np.ndarray, " faces"]]:
    """Return the corner indices and the polygon index of the triangle fans of the (start, count) pairs `polygons`."""
    triangle_counts = (polygons[:, 1] - 2).clip(0)
    polygon_indices = np.arange(len(polygons)).repeat(triangle_counts)
    fan_indices = np.arange(len(polygon_indices)) - (triangle_counts.cumsum() - triangle_counts)[polygon_indices]
    return polygons[polygon_indices, :1] + (fan_indices[:, None] + [0, 1, 2]) * [0, 1, 1], polygon_indices


class _SceneConverter:
    """Builds `container` from the output of fbx_mesh_reader.py."""

    def __init__(self, path: Path, max_faces: int) -> None:
        self.arrays = run_fbx_script("fbx_mesh_reader.py", path, max_faces)
        self.scene = json.loads(str(self.arrays["scene"]))
        self.directory = path.parent
        self.container = GltfContainer()
        self._textures: dict[str, int | None] = {}

    def add_nodes(self) -> None:
        for node in self.scene["nodes"]:
            trs_fields = dict(zip(("translation", "rotation", "scale"), node["trs"], strict=True))
            self.container.add_entry("nodes", name=node["name"] or "Scene", **trs_fields)
        for node_index, node in enumerate(self.scene["nodes"]):
            if node["parent"] >= 0:
                self.container.get_entry("nodes", node["parent"]).setdefault("children", []).append(node_index)

    def _read_image_file(self, file_name: str) -> bytes:
        """Return the file `file_name`, or its namesake beside the FBX file. It is empty if neither is under there."""
        windows_path = PureWindowsPath(file_name)
        for relative_path in (windows_path.as_posix(), windows_path.name, f"textures/{windows_path.name}"):
            with suppress(InputError):
                return resolve_uri_path(quote(relative_path), self.directory).read_bytes()
        return b""

    def _add_texture(self, texture: dict[str, str]) -> int | None:
        image_bytes = self.arrays[texture["content"]].tobytes() or self._read_image_file(texture["file_name"])
        try:
            with Image.open(io.BytesIO(image_bytes), formats=("PNG", "JPEG", "TGA", "BMP", "TIFF")) as image:
                mime_type = "image/jpeg" if image.format == "JPEG" else "image/png"
                if image.format not in ("PNG", "JPEG"):
                    image.convert("RGBA").save(png_buffer := io.BytesIO(), "PNG")
                    image_bytes = png_buffer.getvalue()
        except OSError, Image.DecompressionBombError:
            message = f"the texture {texture['file_name']!r} is missing or unreadable; embed textures in the FBX file"
            warnings.warn(message, stacklevel=2)
            return None
        view_index = self.container.add_buffer_view(image_bytes)
        image_index = self.container.add_entry("images", bufferView=view_index, mimeType=mime_type)
        return self.container.add_entry("textures", source=image_index)

    def _get_texture_field(self, field_name: str, texture: dict[str, str] | None) -> dict[str, Any]:
        if texture is None:
            return {}
        if (file_name := texture["file_name"] or texture["content"]) not in self._textures:
            self._textures[file_name] = self._add_texture(texture)
        return {} if self._textures[file_name] is None else {field_name: {"index": self._textures[file_name]}}

    def add_material(self, material: dict[str, Any]) -> None:
        # In FBX a texture replaces the color, whereas in glTF it multiplies it.
        color_fields = self._get_texture_field("baseColorTexture", material["color_texture"]) or {
            "baseColorFactor": [*np.clip(material["color"], 0, 1).tolist(), 1]
        }
        roughness = float(np.clip(material["roughness"], 0, 1))
        self.container.add_entry(
            "materials",
            name=material["name"],
            pbrMetallicRoughness={**color_fields, "metallicFactor": 0, "roughnessFactor": roughness},
            alphaMode="MASK" if material["has_alpha_texture"] else "OPAQUE",
            doubleSided=True,
            **self._get_texture_field("normalTexture", material["normal_texture"]),
        )

    def _add_skin(self, clusters: list[dict[str, Any]]) -> int:
        """Add a skin of the bones of `clusters`, followed by the bones that deform nothing."""
        nodes = self.scene["nodes"]
        matrices = {cluster["node"]: _columns_to_matrix(cluster["inverse_bind_matrix"]) for cluster in clusters}
        mesh_to_world = _columns_to_matrix(nodes[clusters[0]["node"]]["world_matrix"]) @ matrices[clusters[0]["node"]]
        for node_index, node in enumerate(nodes):
            if node["is_bone"] and node_index not in matrices:
                matrices[node_index] = np.linalg.solve(_columns_to_matrix(node["world_matrix"]), mesh_to_world)
                matrices[node_index][3] = [0, 0, 0, 1]
        matrix_accessor = self.container.add_accessor(np.stack([*matrices.values()]).mT)
        return self.container.add_entry("skins", joints=[*matrices], inverseBindMatrices=matrix_accessor)

    def _compute_influences(self, clusters: list[dict[str, Any]], vertex_count: int) -> tuple[np.ndarray, np.ndarray]:
        """Return the skin joint indices and normalized values of each vertex's largest weights."""
        joint_by_node = {node: index for index, node in enumerate(dict.fromkeys(c["node"] for c in clusters))}
        vertex_lists = [self.arrays[cluster["vertices"]] for cluster in clusters]
        joint_indices = np.repeat([joint_by_node[c["node"]] for c in clusters], [*map(len, vertex_lists)])
        weights = np.concatenate([self.arrays[cluster["weights"]] for cluster in clusters]).clip(0)
        entries = coo_array((weights, (np.concatenate(vertex_lists), joint_indices)), (vertex_count, len(clusters)))
        entries.sum_duplicates()
        order = np.lexsort([-entries.data, entries.row])
        rows = entries.row[order]
        ranks = np.arange(len(rows)) - np.searchsorted(rows, rows)
        is_retained = (ranks < _INFLUENCE_COUNT) & (entries.data[order] > 0)
        top_joints, top_weights = np.zeros((2, vertex_count, _INFLUENCE_COUNT))
        top_joints[rows[is_retained], ranks[is_retained]] = entries.col[order][is_retained]
        top_weights[rows[is_retained], ranks[is_retained]] = entries.data[order][is_retained]
        top_weights[:, 0] += ~top_weights.any(axis=1)
        return top_joints, top_weights / top_weights.sum(axis=1, keepdims=True)

    def add_mesh(self, mesh: dict[str, Any]) -> None:
        node = self.container.get_entry("nodes", mesh["node"])
        # The inverse bind matrices of a skinned mesh include the geometry transform.
        matrix = np.eye(4) if mesh["clusters"] else _columns_to_matrix(mesh["geometry_matrix"])
        vertices = self.arrays[mesh["vertices"]] @ matrix[:3, :3].T + matrix[:3, 3]
        corner_attributes = {}
        if mesh["normals"]:
            corner_attributes["NORMAL"] = normalize_vectors(
                self.arrays[mesh["normals"]] @ np.linalg.inv(matrix[:3, :3])
            )
        corner_vertices = self.arrays[mesh["corner_vertices"]]
        uvs = self.arrays[mesh["uvs"]] if mesh["uvs"] else np.zeros((len(corner_vertices), 2))
        corner_attributes["TEXCOORD_0"] = uvs * [1, -1] + [0, 1]
        corner_rows = np.column_stack([corner_vertices, *corner_attributes.values()])
        _, unique_corners, corner_indices = np.unique(corner_rows, True, True, axis=0)
        vertex_indices = corner_vertices[unique_corners]

        def add_attribute(values: np.ndarray, dtype: str = "<f4", *, is_position: bool = False) -> int:
            return self.container.add_accessor(values, dtype, ARRAY_BUFFER, is_position)

        attributes = {name: add_attribute(values[unique_corners]) for name, values in corner_attributes.items()}
        attributes["POSITION"] = add_attribute(vertices[vertex_indices], is_position=True)
        if mesh["clusters"]:
            node["skin"] = self._add_skin(mesh["clusters"])
            joint_indices, weights = self._compute_influences(mesh["clusters"], len(vertices))
            attributes["JOINTS_0"] = add_attribute(joint_indices[vertex_indices], "<u2")
            attributes["WEIGHTS_0"] = add_attribute(weights[vertex_indices])
        targets = []
        for target in mesh["morph_targets"]:
            offsets = np.zeros_like(vertices)
            offsets[self.arrays[target["vertices"]]] = self.arrays[target["offsets"]].reshape(-1, 3) @ matrix[:3, :3].T
            targets.append({"POSITION": add_attribute(offsets[vertex_indices], is_position=True)})
        triangle_corners, polygon_indices = _triangulate_polygons(self.arrays[mesh["polygons"]])
        polygon_materials = self.arrays[mesh["polygon_materials"]]
        face_materials = polygon_materials[polygon_indices] if len(polygon_materials) else 0 * polygon_indices
        primitives = []
        for material_slot in np.unique(face_materials):
            face_indices = corner_indices[triangle_corners[face_materials == material_slot]].ravel()
            primitives.append(
                {
                    "attributes": attributes,
                    "indices": self.container.add_accessor(face_indices, "<u4", ELEMENT_ARRAY_BUFFER),
                    **(
                        {"material": mesh["materials"][material_slot]} if material_slot < len(mesh["materials"]) else {}
                    ),
                    **({"targets": targets} if targets else {}),
                }
            )
        morph_fields = {
            "weights": [target["weight"] for target in mesh["morph_targets"]],
            "extras": {"targetNames": [target["name"] for target in mesh["morph_targets"]]},
        }
        node["mesh"] = self.container.add_entry(
            "meshes", name=node["name"], primitives=primitives, **(morph_fields if targets else {})
        )


def read_fbx_scene(path: Path, max_faces: int) -> GltfContainer:
    """Read the FBX file `path`, which may have `max_faces` triangles, in metres with Y up and without animation."""
    converter = _SceneConverter(path, max_faces)
    converter.add_nodes()
    for material in converter.scene["materials"]:
        converter.add_material(material)
    for mesh in converter.scene["meshes"]:
        converter.add_mesh(mesh)
    container = converter.container
    bone_nodes = [index for index, node in enumerate(converter.scene["nodes"]) if node["is_bone"]]
    if bone_nodes and not container.document["meshes"]:
        container.add_entry("skins", joints=bone_nodes)
    container.document = {**container.document, "buffers": [{}]}
    return container

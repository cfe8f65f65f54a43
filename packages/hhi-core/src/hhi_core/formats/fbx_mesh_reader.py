"""The subprocess of `read_fbx_scene`: write the nodes, meshes and materials of an FBX file to stdout as .npz."""

import io
import json
import os
import sys
from typing import Any

import numpy as np

# ufbx frees an object when its last Python reference is dropped, even if other objects still point to it.
_REFERENCES: list[Any] = []
_ARRAYS: dict[str, Any] = {}


def _retain(ufbx_object: Any) -> Any:
    """Return `ufbx_object`, which then lives until the process exits."""
    _REFERENCES.append(ufbx_object)
    return ufbx_object


def _list_elements(ufbx_list: Any) -> list[Any]:
    return _retain(list(_retain(ufbx_list)))


def _store_array(values: Any, dtype: Any = np.float32) -> str:
    """Add `values` to the output, and return their key."""
    key = f"array_{len(_ARRAYS)}"
    _ARRAYS[key] = np.array(values, dtype)
    return key


def _read_corner_values(attribute: Any) -> str | None:
    if not _retain(attribute).exists:
        return None
    return _store_array(np.array(_list_elements(attribute.values))[_list_elements(attribute.indices)])


def _read_texture(material_map: Any) -> dict[str, str] | None:
    if (texture := _retain(_retain(material_map).texture)) is None:
        return None
    content = np.frombuffer(texture.content or b"", np.uint8)
    return {"file_name": texture.relative_filename or texture.filename, "content": _store_array(content, np.uint8)}


def _read_material(material: Any) -> dict[str, Any]:
    maps = _retain(material.pbr)
    base_color = _retain(maps.base_color)
    roughness = _retain(maps.roughness)
    return {
        "name": material.name,
        "color": [*base_color.value_vec4][:3] if base_color.has_value else [1, 1, 1],
        "roughness": roughness.value_vec4[0] if roughness.has_value else 0.7,
        "color_texture": _read_texture(base_color),
        "normal_texture": _read_texture(maps.normal_map),
        "has_alpha_texture": any(
            _retain(_retain(material_map).texture) is not None
            for material_map in (maps.opacity, _retain(material.fbx).transparency_factor, maps.transmission_color)
        ),
    }


def _read_mesh(node: Any, mesh: Any) -> dict[str, Any]:
    clusters = [
        {
            "node": bone_node.typed_id,
            "inverse_bind_matrix": cluster.geometry_to_bone,
            "vertices": _store_array(_list_elements(cluster.vertices), np.int64),
            "weights": _store_array(_list_elements(cluster.weights)),
        }
        for skin in _list_elements(mesh.skin_deformers)[:1]
        for cluster in _list_elements(skin.clusters)
        if (bone_node := _retain(cluster.bone_node)) is not None
    ]
    morph_targets = [
        {
            "name": channel.name,
            "weight": channel.weight,
            "vertices": _store_array(_list_elements(shape.offset_vertices), np.int64),
            "offsets": _store_array(_list_elements(shape.position_offsets)),
        }
        for deformer in _list_elements(mesh.blend_deformers)
        for channel in _list_elements(deformer.channels)
        if (shape := _retain(channel.target_shape)) is not None
    ]
    return {
        "node": node.typed_id,
        "geometry_matrix": node.geometry_to_node,
        "vertices": _store_array(_list_elements(mesh.vertices)),
        "corner_vertices": _store_array(_list_elements(mesh.vertex_indices), np.int64),
        "polygons": _store_array([(face.index_begin, face.num_indices) for face in _list_elements(mesh.faces)], int),
        "polygon_materials": _store_array(_list_elements(mesh.face_material), np.int64),
        "materials": [material.typed_id for material in _list_elements(node.materials)],
        "normals": _read_corner_values(mesh.vertex_normal),
        "uvs": _read_corner_values(mesh.vertex_uv),
        "clusters": clusters,
        "morph_targets": morph_targets,
    }


def main(path: str, max_faces: int) -> None:
    """Read `path` in metres with Y up. The array `scene` is JSON, which refers to the other arrays by their keys."""
    import ufbx

    scene = _retain(
        ufbx.load_file(
            path,
            target_axes=ufbx.axes_right_handed_y_up,
            target_unit_meters=1.0,
            inherit_mode_handling=ufbx.InheritModeHandling.HELPER_NODES,
            ignore_animation=True,
        )
    )
    nodes = _list_elements(scene.nodes)
    meshes = [(node, mesh) for node in nodes if (mesh := _retain(node.mesh)) is not None and mesh.num_triangles]
    if (face_count := sum(mesh.num_triangles for _, mesh in meshes)) > max_faces:
        raise ValueError(f"{face_count:,} faces is over the limit of {max_faces:,}")
    description = {
        "nodes": [
            {
                "name": node.name,
                "parent": -1 if (parent := _retain(node.parent)) is None else parent.typed_id,
                "is_bone": _retain(node.bone) is not None,
                "trs": _retain(node.local_transform),
                "world_matrix": node.node_to_world,
            }
            for node in nodes
        ],
        "materials": [_read_material(material) for material in _list_elements(scene.materials)],
        "meshes": [_read_mesh(node, mesh) for node, mesh in meshes],
    }
    output_buffer = io.BytesIO()
    np.savez(output_buffer, scene=json.dumps(description), **_ARRAYS)
    sys.stdout.buffer.write(output_buffer.getbuffer())
    sys.stdout.flush()
    # Skip interpreter shutdown, because freeing the scene can also crash.
    os._exit(0)


if __name__ == "__main__":
    main(sys.argv[1], int(sys.argv[2]))

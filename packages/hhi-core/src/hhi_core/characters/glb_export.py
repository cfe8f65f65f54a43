"""Write characters, with their own meshes, materials and bones, and one animation as a GLB file."""

from collections.abc import Sequence
from pathlib import Path
from typing import Any

import numpy as np

from hhi_core.characters.character import Character
from hhi_core.characters.gltf_copying import GltfCopier
from hhi_core.characters.node_animation import NodeAnimation, compute_node_scale
from hhi_core.characters.rig import Rig
from hhi_core.formats.glb.reader import report_parse_errors
from hhi_core.formats.glb.writer import MaterialColors, SceneBuilder, rotmats_to_continuous_quaternions
from hhi_core.formats.loading import prefix_errors_with_paths
from hhi_core.formats.naming import format_person_label
from hhi_core.formats.rigs import transforms_to_rotmats
from hhi_core.motion import Motion

_TRANSFORM_FIELDS = ("translation", "rotation", "scale", "matrix")
_MESH_FIELDS = ("mesh", "skin", "weights")
# In metres. A node that stays this close to its rest position gets no translation channel.
_TRANSLATION_TOLERANCE = 5e-5


def _get_vrm_metadata(rig: Rig) -> dict[str, Any]:
    extensions = rig.document.get("extensions", {})
    metadata = extensions.get("VRMC_vrm", extensions.get("VRM", {})).get("meta", {})
    return {key: field_value for key, field_value in metadata.items() if key not in ("thumbnailImage", "texture")}


def _list_copyright_notices(rig: Rig) -> list[str]:
    metadata = _get_vrm_metadata(rig)
    notices = rig.document.get("asset", {}).get("copyright"), metadata.get("copyrightInformation")
    return [notice for notice in notices if notice and isinstance(notice, str)]


def _add_animation(scene: SceneBuilder, character: Character, person: Motion, node_indices: dict[int, int]) -> None:
    rig = character.rig
    for node, transforms in NodeAnimation(character, person).local_transforms.items():
        rest_transform = rig.local_transforms[node]
        scale = compute_node_scale(rig.get_node(node), rest_transform)
        all_transforms = np.concatenate([rest_transform[None], transforms])
        quaternions = rotmats_to_continuous_quaternions(transforms_to_rotmats(all_transforms * [*np.sign(scale), 1]))
        output_node = scene.container.get_entry("nodes", node_indices[node])
        # glTF forbids `matrix` on an animated node.
        if output_node.pop("matrix", None):
            output_node["translation"] = rest_transform[:3, 3].tolist()
            output_node |= {"rotation": quaternions[0].tolist(), "scale": scale.tolist()}
        scene.add_channel(node_indices[node], "rotation", quaternions[1:])
        meters_per_unit = np.linalg.norm((character.root_transform @ rig.world_transforms[node])[:3, 0]) / abs(scale[0])
        if np.abs(transforms[:, :3, 3] - rest_transform[:3, 3]).max() * meters_per_unit > _TRANSLATION_TOLERANCE:
            scene.add_channel(node_indices[node], "translation", transforms[:, :3, 3])


def _add_nodes(scene: SceneBuilder, character: Character, copier: GltfCopier, label: str) -> dict[int, int]:
    """Add the nodes and skins of `character` under a root named `label`, and return the new index of each node."""
    rig = character.rig
    container = scene.container
    # A skinned mesh ignores its node's transform, and validators expect it among the roots of the scene.
    skinned_nodes = [node for node in rig.scene_nodes if {"mesh", "skin"} <= rig.get_node(node).keys()]
    leaf_mesh_nodes = set(skinned_nodes) - set(rig.tree.parents) - set(rig.joint_nodes)
    node_indices = {}
    children: dict[int, list[int]] = {}
    for node in rig.scene_nodes:
        if node not in leaf_mesh_nodes:
            source_node = rig.get_node(node)
            fields = {key: source_node[key] for key in ("name", "extras", *_TRANSFORM_FIELDS) if key in source_node}
            if "mesh" in source_node and "skin" not in source_node:
                fields |= {key: source_node[key] for key in _MESH_FIELDS if key in source_node}
                fields["mesh"] = copier.copy_entry("meshes", source_node["mesh"])
            node_indices[node] = container.add_entry("nodes", **fields)
            children.setdefault(rig.tree.parents[node], []).append(node_indices[node])
    metadata = _get_vrm_metadata(rig)
    root_fields: dict[str, Any] = {
        "extras": {"character": character.name} | ({"vrm_meta": metadata} if metadata else {})
    }
    if not np.array_equal(character.root_transform, np.eye(4)):
        root_fields["matrix"] = character.root_transform.T.ravel().tolist()
    scene.add_root(name=label, children=children.pop(-1), **root_fields)
    for parent, child_indices in children.items():
        container.get_entry("nodes", node_indices[parent])["children"] = child_indices
    # A VRM 0.x file refers to some of its textures only from its extension.
    for texture_index in range(len(rig.document.get("textures", []))):
        copier.copy_entry("textures", texture_index)
    skin_indices = {}
    for skin_index, skin in enumerate(rig.document["skins"]):
        if all(node in node_indices for node in skin["joints"]):
            fields = {key: skin[key] for key in ("name", "inverseBindMatrices") if key in skin}
            joints = [node_indices[node] for node in skin["joints"]]
            skin_indices[skin_index] = container.add_entry(
                "skins", joints=joints, **copier.copy_fields("skins", fields)
            )
    for source_node in map(rig.get_node, skinned_nodes):
        scene.add_root(
            mesh=copier.copy_entry("meshes", source_node["mesh"]),
            skin=skin_indices[source_node["skin"]],
            **{key: source_node[key] for key in ("name", "extras", "weights") if key in source_node},
        )
    return node_indices


def write_characters_glb(motion: Motion, characters: Sequence[Character], path: Path, colors: MaterialColors) -> None:
    """Write `characters` to `path`, animated by the people of `motion`, which is retargeted to them."""
    scene = SceneBuilder(motion)
    copiers = {character: GltfCopier(character.rig, scene.container) for character in dict.fromkeys(characters)}
    copyright_notices = []
    for person_index, character in enumerate(characters):
        with prefix_errors_with_paths(character.path), report_parse_errors():
            label = f"person_{format_person_label(person_index)}"
            node_indices = _add_nodes(scene, character, copiers[character], label)
            _add_animation(scene, character, motion.select(person_index), node_indices)
            copyright_notices += _list_copyright_notices(character.rig)
    for rigid_object in motion.objects:
        scene.add_object(rigid_object, colors.object)
    scene.write(motion, path, list(dict.fromkeys(copyright_notices)))

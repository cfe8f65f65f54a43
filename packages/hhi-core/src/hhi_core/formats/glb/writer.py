"""Write a clip as one glTF scene with one animation. The rest pose of every person is a T-pose at the origin."""

from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
from jaxtyping import Bool, Float, Int

from hhi_core.body import Body, BodySource, dress
from hhi_core.formats.bones import compute_translation_mask, get_bone_names
from hhi_core.formats.glb.container import ARRAY_BUFFER, ELEMENT_ARRAY_BUFFER, GltfContainer
from hhi_core.formats.naming import format_person_label
from hhi_core.formats.options import BoneNaming
from hhi_core.motion import STANDARD_SKELETON, Motion, RigidObject
from hhi_core.motion.gltf_metadata import build_gltf_metadata
from hhi_core.motion.rotations import rotmat_to_scipy_rotation

_CONTACT_RADIUS = 0.012

Color = tuple[int, int, int]


class MaterialColors(NamedTuple):
    """Material colors in 8-bit sRGB. `person` maps a person index to a color."""

    person: Callable[[int], Color]
    object: Color
    contact: Color


def rotmats_to_continuous_quaternions(
    rotmats: Float[np.ndarray, "frames *batch 3 3"],
) -> Float[np.ndarray, "frames *batch 4"]:
    """Convert `rotmats` to quaternions with non-negative dot products between frames, for shortest-arc slerp."""
    quaternions = rotmat_to_scipy_rotation(rotmats).as_quat()
    quaternions[1:][np.logical_xor.accumulate(np.vecdot(quaternions[1:], quaternions[:-1]) < 0)] *= -1
    return quaternions


class SceneBuilder:
    """Accumulates the nodes, meshes and animation channels of one scene."""

    def __init__(self, motion: Motion) -> None:
        self.container = GltfContainer()
        self.time_accessor = self.container.add_accessor(np.arange(motion.num_frames) / motion.fps, include_bounds=True)
        self.root_nodes: list[int] = []
        self.samplers: list[dict[str, Any]] = []
        self.channels: list[dict[str, Any]] = []

    def add_root(self, **node: Any) -> int:
        """Add `node` as a root node of the scene and return its index."""
        self.root_nodes.append(self.container.add_entry("nodes", **node))
        return self.root_nodes[-1]

    def add_channel(
        self, node_index: int, target_path: str, key_values: np.ndarray, interpolation: str = "LINEAR"
    ) -> None:
        """Animate the property `target_path` of `node_index` with one row of `key_values` per frame."""
        self.channels.append({"sampler": len(self.samplers), "target": {"node": node_index, "path": target_path}})
        self.samplers.append(
            {
                "input": self.time_accessor,
                "output": self.container.add_accessor(key_values),
                "interpolation": interpolation,
            }
        )

    def add_mesh(
        self,
        name: str,
        vertices: Float[np.ndarray, "vertices 3"],
        faces: Int[np.ndarray, "faces 3"],
        color: Color,
        attributes: dict[str, int] | None = None,
    ) -> int:
        """Add a triangle mesh with a material of `color` and return its index."""
        srgb = np.array(color) / 255
        linear_rgb = np.where(srgb <= 0.04045, srgb / 12.92, ((srgb + 0.055) / 1.055) ** 2.4)
        pbr_parameters = {"baseColorFactor": [*linear_rgb.tolist(), 1], "metallicFactor": 0, "roughnessFactor": 0.7}
        primitive = {
            "attributes": {
                "POSITION": self.container.add_accessor(vertices, target=ARRAY_BUFFER, include_bounds=True),
                **(attributes or {}),
            },
            "indices": self.container.add_accessor(
                faces.ravel(), "<u2" if len(vertices) < 2**16 else "<u4", ELEMENT_ARRAY_BUFFER
            ),
            # Scans and object meshes are not always watertight.
            "material": self.container.add_entry(
                "materials", name=name, pbrMetallicRoughness=pbr_parameters, doubleSided=True
            ),
        }
        return self.container.add_entry("meshes", name=name, primitives=[primitive])

    def add_skeleton(
        self, name: str, person: Motion, bone_names: Sequence[str], translation_mask: Bool[np.ndarray, " joints"]
    ) -> list[int]:
        """Add the animated joint nodes of `person` and return their indices. Those in `translation_mask` translate."""
        root_node = len(self.container.document["nodes"])
        rest_joints = person.rest_joints[0]
        rest_translations = np.concatenate([rest_joints[:1], STANDARD_SKELETON.compute_offsets(rest_joints)[1:]])
        local_offsets = STANDARD_SKELETON.compute_local_offsets(person.joints[0], person.world_rotations[0])
        quaternions = rotmats_to_continuous_quaternions(person.rotations[0])
        for joint_index, bone_name in enumerate(bone_names):
            children = [root_node + child_index for child_index in STANDARD_SKELETON.list_children(joint_index)]
            children_field = {"children": children} if children else {}
            node = self.container.add_entry(
                "nodes", name=bone_name, translation=rest_translations[joint_index].tolist(), **children_field
            )
            self.add_channel(node, "rotation", quaternions[:, joint_index])
            if translation_mask[joint_index]:
                self.add_channel(node, "translation", local_offsets[:, joint_index])
        # Blender merges skeletons that have no separate parent node.
        self.add_root(name=name, children=[root_node])
        return list(range(root_node, root_node + len(bone_names)))

    def add_skinned_mesh(
        self, name: str, body: Body, joint_nodes: list[int], rest_joints: Float[np.ndarray, "joints 3"], color: Color
    ) -> None:
        """Add the mesh of `body`, bound to the nodes `joint_nodes` at the positions `rest_joints`."""
        inverse_bind_matrices = np.tile(np.eye(4), (len(joint_nodes), 1, 1))
        inverse_bind_matrices[:, :3, 3] = -rest_joints
        skin_index = self.container.add_entry(
            "skins",
            name=name,
            joints=joint_nodes,
            inverseBindMatrices=self.container.add_accessor(inverse_bind_matrices.mT),
        )
        bone_indices, skinning_weights = body.compute_bone_influences()
        attributes = {
            "NORMAL": self.container.add_accessor(body.normals, target=ARRAY_BUFFER),
            "JOINTS_0": self.container.add_accessor(bone_indices * (skinning_weights > 0), "u1", ARRAY_BUFFER),
            "WEIGHTS_0": self.container.add_accessor(
                skinning_weights.clip(0) / skinning_weights.clip(0).sum(1, keepdims=True), target=ARRAY_BUFFER
            ),
        }
        mesh_index = self.add_mesh(f"{name}_body", body.vertices, body.faces, color, attributes)
        self.add_root(name=f"{name}_body", mesh=mesh_index, skin=skin_index)

    def add_object(self, rigid_object: RigidObject, color: Color) -> None:
        """Add the mesh and the trajectory of `rigid_object`."""
        mesh_index = self.add_mesh(rigid_object.name, rigid_object.mesh.vertices, rigid_object.mesh.faces, color)
        quaternions = rotmats_to_continuous_quaternions(rigid_object.rotations)
        node = self.add_root(
            name=rigid_object.name,
            mesh=mesh_index,
            translation=rigid_object.positions[0].tolist(),
            rotation=quaternions[0].tolist(),
        )
        self.add_channel(node, "translation", rigid_object.positions)
        self.add_channel(node, "rotation", quaternions)

    def add_contacts(self, motion: Motion, bodies: Sequence[Body], color: Color) -> None:
        """Add a sphere per contact point of `motion`, scaled to 0 in frames without contact."""
        from trimesh.creation import icosphere

        from hhi_core.geometry.touch import compute_contact_points

        contact_points, contact_mask = compute_contact_points(motion, bodies)
        if not contact_mask.any():
            return
        sphere = icosphere(1, _CONTACT_RADIUS)
        contact_nodes = []
        normals = {"NORMAL": self.container.add_accessor(sphere.vertices / _CONTACT_RADIUS, target=ARRAY_BUFFER)}
        mesh_index = self.add_mesh("contact", sphere.vertices, sphere.faces, color, normals)
        for contact_index in np.flatnonzero(contact_mask.any(axis=0)):
            node_fields = {
                "name": f"contact_{contact_index}",
                "mesh": mesh_index,
                "scale": [0, 0, 0],
                "extras": {"hhi_contact": True},
            }
            contact_nodes.append(self.container.add_entry("nodes", **node_fields))
            self.add_channel(contact_nodes[-1], "translation", contact_points[:, contact_index], "STEP")
            self.add_channel(contact_nodes[-1], "scale", contact_mask[:, contact_index, None].repeat(3, axis=1), "STEP")
        self.add_root(name="contacts", children=contact_nodes)

    def write(self, motion: Motion, path: Path, copyright_notices: Sequence[str] = ()) -> None:
        """Write the scene to `path`, with the metadata of `motion` and the `copyright_notices` of other content."""
        self.container.add_entry("animations", name="motion", samplers=self.samplers, channels=self.channels)
        self.container.document |= build_gltf_metadata(motion, copyright_notices)
        self.container.document["scene"] = self.container.add_entry("scenes", nodes=self.root_nodes)
        self.container.write(path)


def write_glb(
    motion: Motion, path: Path, body: BodySource | None, colors: MaterialColors, bones: BoneNaming = "standard"
) -> None:
    """Write the people, objects, contacts and metadata of `motion` to `path`, with the meshes of `body`."""
    motion, bodies = dress(motion, body)
    scene = SceneBuilder(motion)
    for person_index, person_body in enumerate(bodies):
        name = f"person_{format_person_label(person_index)}"
        person_motion = motion.select(person_index)
        joint_nodes = scene.add_skeleton(
            name, person_motion, get_bone_names(bones), compute_translation_mask(person_motion)
        )
        scene.add_skinned_mesh(
            name, person_body, joint_nodes, person_motion.rest_joints[0], colors.person(person_index)
        )
    for rigid_object in motion.objects:
        scene.add_object(rigid_object, colors.object)
    if motion.objects:
        scene.add_contacts(motion, bodies, colors.contact)
    scene.write(motion, path)

"""Compact serialization of clips for the page's scripts, with each mesh stored once."""

import io
import zlib
from base64 import b64encode
from collections.abc import Sequence
from typing import Any

import numpy as np

from hhi_core.body import Appearance, Body, Material
from hhi_core.motion.clip import Motion
from hhi_core.motion.objects import RigidObject
from hhi_core.motion.rotations import rotmat_to_scipy_rotation
from hhi_core.motion.skeleton import STANDARD_SKELETON
from hhi_core.viewer.objects import compute_object_contacts, get_object_color
from hhi_core.viewer.palette import get_person_color
from hhi_core.viewer.simplify import simplify_mesh

PackedData = dict[str, Any]

# Quantizing positions (m) and quaternions to this step displaces a fingertip by 1 to 2 mm.
_QUANTIZATION_STEP = 2**-12
# A typical scan fits without simplification, which preserves the detail of a grasp in close-up.
_MAX_OBJECT_FACES = 100_000
_MAX_TEXTURE_SIDE = 1024


def pack_array(array: np.ndarray, quantization_step: float = _QUANTIZATION_STEP) -> PackedData:
    """Quantize `array` to multiples of `quantization_step`, delta-encode its rows and compress it with zlib."""
    deltas = np.diff(np.round(array / quantization_step).reshape(len(array), -1), axis=0, prepend=0).astype("<i4")
    compressed_deltas = zlib.compress(deltas.T.tobytes(), level=4)
    return {
        "numRows": len(array),
        "quantizationStep": quantization_step,
        "encodedDeltas": b64encode(compressed_deltas).decode(),
    }


def _pack_rotations(rotations: np.ndarray) -> PackedData:
    return pack_array(rotmat_to_scipy_rotation(rotations).as_quat())


def _pack_texture(material: Material) -> PackedData | None:
    if (texture := material.decode_texture(_MAX_TEXTURE_SIDE)) is None:
        return None
    with io.BytesIO() as buffer:
        texture.save(buffer, "WEBP", quality=90, method=0)
        return {"imageUrl": f"data:image/webp;base64,{b64encode(buffer.getvalue()).decode()}"}


class SharedMeshStore:
    """The deduplicated mesh arrays of a page's clips. Bodies of one model share their faces and weights."""

    def __init__(self) -> None:
        self.arrays: dict[str, PackedData] = {}
        """The packed arrays, keyed by the id of the HTML element that will contain each."""
        self._array_ids: dict[tuple, str] = {}
        self._last_body: tuple[Body, PackedData] | None = None
        self._object_meshes: dict[int, PackedData] = {}
        self._appearances: dict[Appearance, PackedData] = {}

    def _add_packed_data(self, packed_data: PackedData) -> PackedData:
        array_id = self._array_ids.setdefault(tuple(packed_data.values()), f"array-{len(self._array_ids)}")
        self.arrays.setdefault(array_id, packed_data)
        return {"sharedArrayId": array_id}

    def _add_array(self, array: np.ndarray, quantization_step: float = _QUANTIZATION_STEP) -> PackedData:
        return self._add_packed_data(pack_array(array, quantization_step))

    def _add_appearance(self, appearance: Appearance) -> PackedData:
        if appearance not in self._appearances:
            material_ranges = np.unique(appearance.face_materials, return_index=True, return_counts=True)
            packed_materials = []
            for material_index, first_face, face_count in np.transpose(material_ranges).tolist():
                material = appearance.materials[material_index]
                texture = _pack_texture(material)
                packed_materials.append(
                    {
                        "baseColor": [*map(float, material.base_color)],
                        "alphaCutoff": float(material.alpha_cutoff),
                        "image": texture and self._add_packed_data(texture),
                        "firstFace": first_face,
                        "faceCount": face_count,
                    }
                )
            self._appearances[appearance] = {
                "materials": packed_materials,
                "uvs": self._add_array(appearance.uvs),
                "vertexColors": self._add_array(appearance.vertex_colors),
            }
        return self._appearances[appearance]

    def _add_mesh(self, vertices: np.ndarray, faces: np.ndarray) -> PackedData:
        return {"vertices": self._add_array(vertices, _QUANTIZATION_STEP / 8), "faces": self._add_array(faces, 1)}

    def add_body(self, body: Body) -> PackedData:
        """Store the mesh, skinning weights, rest joints and materials of `body`, and return references to them."""
        if self._last_body is None or self._last_body[0] is not body:
            bone_indices, skinning_weights = body.compute_bone_influences()
            skinning_arrays = {
                "skinIndices": self._add_array(bone_indices, 1),
                "skinWeights": self._add_array(skinning_weights),
            }
            mesh = (
                self._add_mesh(body.vertices, body.faces)
                | skinning_arrays
                | {"restJoints": self._add_array(body.rest_joints)}
                | {"heightAboveRoot": float(body.vertices[:, 1].max() - body.rest_joints[0, 1])}
                | {"appearance": body.appearance and self._add_appearance(body.appearance)}
            )
            self._last_body = body, mesh
        return self._last_body[1]

    def add_object(self, rigid_object: RigidObject) -> PackedData:
        """Store the simplified mesh of `rigid_object`, and return references to its arrays."""
        # The hash of a Trimesh depends on its vertices and faces.
        if (mesh_hash := hash(rigid_object.mesh)) not in self._object_meshes:
            vertices = np.asarray(rigid_object.mesh.vertices)
            faces = np.asarray(rigid_object.mesh.faces)
            self._object_meshes[mesh_hash] = self._add_mesh(*simplify_mesh(vertices, faces, _MAX_OBJECT_FACES))
        return self._object_meshes[mesh_hash]


def pack_person(motion: Motion, person_index: int, body: Body, mesh_store: SharedMeshStore) -> PackedData:
    """Pack person `person_index` of `motion`. The page resizes `body` to them, as `Body.resize_to_skeleton` does."""
    joints = motion.joints[person_index]
    rest_joints = motion.rest_joints[person_index]
    # `motion.world_rotations` is avoided because its cache would stay in memory for every clip of a long list.
    offsets = STANDARD_SKELETON.compute_local_offsets(
        joints, STANDARD_SKELETON.to_world(motion.rotations[person_index])
    )
    return {
        "name": f"person_{person_index + 1}",
        "color": get_person_color(person_index),
        "mesh": mesh_store.add_body(body),
        "restJoints": pack_array(rest_joints),
        "boneScaleMatrices": pack_array(body.compute_scale_matrices(rest_joints).mT),
        "translations": pack_array(offsets),
        "quaternions": _pack_rotations(motion.rotations[person_index]),
    }


def pack_objects(motion: Motion, bodies: Sequence[Body], mesh_store: SharedMeshStore) -> PackedData:
    """Pack the objects of `motion` and their contact points with `bodies`, adding the meshes to `mesh_store`."""
    objects = [
        {
            "name": rigid_object.name,
            "color": get_object_color(rigid_object),
            "mesh": mesh_store.add_object(rigid_object),
            "translations": pack_array(rigid_object.positions),
            "quaternions": _pack_rotations(rigid_object.rotations),
        }
        for rigid_object in motion.objects
    ]
    contact_points, contact_mask = compute_object_contacts(motion, bodies)
    ever_in_contact_mask = contact_mask.any(axis=0)
    contact_points = np.where(contact_mask[..., None], contact_points, 0)[:, ever_in_contact_mask]
    return {
        "objects": objects,
        "numContacts": int(ever_in_contact_mask.sum()),
        "contactPositions": pack_array(contact_points),
        "contactMask": pack_array(contact_mask[:, ever_in_contact_mask], 1),
    }

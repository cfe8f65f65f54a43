"""`Body`: a mesh with linear blend skinning, for the open body and the SMPL family."""

from dataclasses import dataclass, replace
from functools import cache, cached_property
from importlib.resources import files
from typing import TYPE_CHECKING, Any, Self

import numpy as np
from jaxtyping import Bool, Float, Int

from hhi_core.body.markers import SurfacePoints, get_marker_vertices
from hhi_core.motion.clip import Motion
from hhi_core.motion.hands import HAND_JOINTS, WRIST_JOINTS
from hhi_core.motion.retarget import retarget_and_ground_people
from hhi_core.motion.rotations import normalize_vectors
from hhi_core.motion.skeleton import (
    BODY_JOINT_COUNT,
    FOOT_JOINTS,
    STANDARD_SKELETON,
    compute_body_scale,
    has_smpl_trunk,
    load_standard_rest_joints,
)

if TYPE_CHECKING:
    import torch

    from hhi_core.body.appearance import Appearance

# A NumPy array, or a tensor after `Body.to`.
Array = Any
_PARENT_JOINTS = list(STANDARD_SKELETON.parents[1:])


@dataclass(frozen=True, eq=False)
class Body:
    """A closed surface in the standard rest pose, bound to the standard skeleton."""

    vertices: Float[Array, "vertices 3"]
    faces: Int[np.ndarray, "faces 3"]
    """Vertex indices, counterclockwise when viewed from outside."""
    weights: Float[Array, "vertices 52"]
    """Skinning weights, which sum to 1 for each vertex."""
    rest_joints: Float[Array, "52 3"]
    markers: SurfacePoints | None = None
    """The locations of InterAct's 77 markers on the mesh."""
    correctives: Float[Array, "vertices 3 459"] | None = None
    """SMPL's pose blend shapes: the vertex displacement per entry of the 51 non-root rotation matrices."""
    appearance: "Appearance | None" = None
    """The materials of a character, whose surface may be open. A body without them is drawn in one color."""

    @cached_property
    def _weighted_offsets(self) -> Float[Array, "vertices 156"]:
        # The joint axis is last and contiguous, which maximizes the length of NumPy's inner loop.
        weighted_offsets = self.vertices[..., None] - self.rest_joints.T.flatten().reshape(3, 52)
        weighted_offsets *= self.weights[:, None]
        return weighted_offsets.reshape(len(self.vertices), -1)

    def _skin_vertices(
        self, joints: Float[Array, "*batch 52 3"], linear_transforms: Float[Array, "*batch 52 3 3"]
    ) -> Array:
        # Two large matrix products for all frames, in place of a small one for each vertex.
        skinned_vertices = linear_transforms.swapaxes(-3, -2).mT.reshape(-1, 156) @ self._weighted_offsets.T
        skinned_vertices += joints.mT.reshape(-1, 52) @ self.weights.T
        return skinned_vertices.reshape(*joints.shape[:-2], 3, -1).mT

    def pose(
        self, joints: Float[Array, "*batch 52 3"], world_rotations: Float[Array, "*batch 52 3 3"]
    ) -> Float[Array, "*batch vertices 3"]:
        """Return the skinned vertices, with pose correctives, for the world-frame `joints` and `world_rotations`."""
        skinned_vertices = self._skin_vertices(joints, world_rotations)
        if self.correctives is None:
            return skinned_vertices
        batch_shape = joints.shape[:-2]
        pose_features = (world_rotations[..., _PARENT_JOINTS, :, :].mT @ world_rotations[..., 1:, :, :]).reshape(
            -1, 51, 9
        )
        pose_features[..., ::4] -= 1
        corrective_offsets = (pose_features.reshape(-1, 459) @ self.correctives.reshape(-1, 459).T).reshape(
            *batch_shape, -1, 1, 3
        )
        blended_rotations = self.weights @ world_rotations.reshape(*batch_shape, 52, 9)
        return skinned_vertices + (blended_rotations.reshape(*batch_shape, -1, 3, 3) * corrective_offsets).sum(-1)

    def select_points(self, points: SurfacePoints) -> Self:
        """Return the body reduced to the surface `points`, which are much cheaper to skin than the full mesh."""
        return replace(
            self,
            vertices=points.interpolate(self.vertices),
            faces=self.faces[:0],
            weights=points.interpolate(self.weights),
            markers=None,
            appearance=None,
            correctives=None if self.correctives is None else points.interpolate(self.correctives),
        )

    def compute_hand_mask(self, side_index: int) -> Bool[Array, " vertices"]:
        """Return the mask of the vertices skinned to the left (`side_index` 0) or right (1) wrist and its fingers."""
        return self.weights[:, [WRIST_JOINTS[side_index], *HAND_JOINTS[side_index]]].sum(1) > 0.5

    def to(self, device: "torch.device") -> Self:
        """Return the body with its floating-point arrays as tensors on `device`."""
        import torch

        arrays = {name: getattr(self, name) for name in ("vertices", "weights", "rest_joints", "correctives")}
        tensors = {
            name: torch.tensor(array, dtype=torch.float32, device=device)
            for name, array in arrays.items()
            if array is not None
        }
        return replace(self, **tensors)

    def compute_bone_influences(self) -> tuple[Int[np.ndarray, "vertices 4"], Float[np.ndarray, "vertices 4"]]:
        """Return the joint indices and normalized values of each vertex's four largest weights, for GPU skinning."""
        joint_indices = np.argsort(-self.weights, axis=1)[:, :4]
        weights = np.take_along_axis(self.weights, joint_indices, axis=1)
        return joint_indices, weights / weights.sum(axis=1, keepdims=True)

    @cached_property
    def normals(self) -> Float[np.ndarray, "vertices 3"]:
        """The area-weighted unit vertex normals in the rest pose."""
        a, b, c = self.vertices[self.faces.T]
        area_normals = np.cross(b - a, c - a).repeat(3, axis=0)
        corner_indices = self.faces.ravel()
        return normalize_vectors(
            np.stack(
                [np.bincount(corner_indices, component, len(self.vertices)) for component in area_normals.T], axis=1
            )
        )

    def compute_scale_matrices(self, rest_joints: Float[np.ndarray, "52 3"]) -> Float[np.ndarray, "52 3 3"]:
        """Return the per-joint matrices that resize the mesh to `rest_joints`.

        Each is a uniform scale, combined for limbs and fingers with a stretch to the target bone length.
        """
        source_offsets = STANDARD_SKELETON.compute_offsets(self.rest_joints)
        target_offsets = STANDARD_SKELETON.compute_offsets(rest_joints)
        uniform_scale = compute_body_scale(target_offsets) / compute_body_scale(source_offsets)
        scale_matrices = np.tile(uniform_scale * np.eye(3), (len(source_offsets), 1, 1))
        for joint_index, name in enumerate(STANDARD_SKELETON.names):
            if name.endswith(("hip", "knee", "shoulder", "elbow", "wrist")) or joint_index >= BODY_JOINT_COUNT:
                # The palm's length is the offset of the middle finger. A distal phalanx uses the preceding bone.
                child_index = (STANDARD_SKELETON.list_children(joint_index) or [joint_index])[name.endswith("wrist")]
                length_ratio = np.linalg.norm(target_offsets[child_index]) / np.linalg.norm(source_offsets[child_index])
                bone_direction = normalize_vectors(source_offsets[child_index])
                scale_matrices[joint_index] += (length_ratio - uniform_scale) * np.outer(bone_direction, bone_direction)
        return scale_matrices.astype(np.float32)

    def is_scalable_to(self, rest_joints: Float[np.ndarray, "52 3"]) -> bool:
        """Return whether `compute_scale_matrices` applies: not if only `rest_joints` has an SMPL trunk."""
        return has_smpl_trunk(self.rest_joints) or not has_smpl_trunk(rest_joints)

    def resize_to_skeleton(self, rest_joints: Float[np.ndarray, "52 3"]) -> Self:
        """Return the body resized and bound to `rest_joints`."""
        rest_joints = rest_joints.astype(np.float32)
        if self.is_scalable_to(rest_joints):
            vertices = self._skin_vertices(rest_joints, self.compute_scale_matrices(rest_joints))
        else:
            # Scaling to such different trunk joints would distort the mesh, so the body is retargeted to the limbs
            # instead.
            rest_motion = retarget_and_ground_people(Motion.from_rest_pose(rest_joints))
            joints = rest_motion.joints[0, 0]
            world_rotations = rest_motion.world_rotations[0, 0]
            vertices = self.resize_to_skeleton(rest_motion.rest_joints[0])._skin_vertices(
                joints + (rest_joints - joints)[FOOT_JOINTS].mean(axis=0), world_rotations
            )
        return replace(self, vertices=np.ascontiguousarray(vertices), rest_joints=rest_joints)


@cache
def load_open_body() -> Body:
    """Load the bundled body: 12,272 vertices with at most four weights each, exported from Anny (see the notices)."""
    with files("hhi_core.body").joinpath("open_body.npz").open("rb") as file, np.load(file) as archive:
        faces = archive["faces"].astype(np.int64)
        rest_joints = load_standard_rest_joints().astype(np.float32)
        return Body(archive["vertices"], faces, archive["weights"], rest_joints, get_marker_vertices("open"))

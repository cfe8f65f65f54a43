"""`BodyModel`: a linear shape space on the standard skeleton, for the SMPL family or the open body."""

from dataclasses import dataclass, replace
from functools import cache

import numpy as np
from jaxtyping import Float

from hhi_core.body.skinning import Body, load_open_body
from hhi_core.errors import InputError
from hhi_core.motion.clip import Motion
from hhi_core.motion.rotations import X_AXIS, Y_AXIS, Z_AXIS
from hhi_core.motion.shape import FAMILY_NAMES, Gender, ModelFamily, Shape
from hhi_core.motion.skeleton import (
    BODY_JOINT_COUNT,
    JOINT_INDEX,
    MIRRORED_JOINTS,
    STANDARD_SKELETON,
    load_standard_rest_joints,
)

_FACE_JOINT_TARGETS = [JOINT_INDEX["head"]] * 3
FAMILY_TO_STANDARD_JOINTS: dict[ModelFamily, list[int]] = {
    "smpl": [*range(BODY_JOINT_COUNT), JOINT_INDEX["left_middle1"], JOINT_INDEX["right_middle1"]],
    "smplh": [*range(52)],
    "smplx": [*range(BODY_JOINT_COUNT), *_FACE_JOINT_TARGETS, *range(BODY_JOINT_COUNT, 52)],
}
"""For each joint of a family, the standard joint that takes its skinning weights. Jaw and eyes map to the head."""
RETAINED_FAMILY_JOINTS = {
    family: [family_joint for family_joint, joint in enumerate(joints) if joints.index(joint) == family_joint]
    for family, joints in FAMILY_TO_STANDARD_JOINTS.items()
}
"""The indices of each family's joints that exist in the standard skeleton: all except the jaw and the eyes."""


@dataclass(frozen=True, eq=False)
class BodyModel:
    """A template body with linear blend shapes and, optionally, a PCA space of hand poses."""

    family: ModelFamily | None
    """None for the open body."""
    gender: Gender | None
    """None if the file name does not specify a gender."""
    template: Body
    """The body at zero betas, in the model's coordinates."""
    vertex_blend_shapes: Float[np.ndarray, "vertices 3 betas"]
    joint_blend_shapes: Float[np.ndarray, "52 3 betas"]
    joint_regressor: Float[np.ndarray, "52 vertices"] | None = None
    hand_components: Float[np.ndarray, "2 components 45"] | None = None
    hand_means: Float[np.ndarray, "2 45"] | None = None

    def apply_shape(
        self, betas: Float[np.ndarray, " betas"], template_vertices: Float[np.ndarray, "vertices 3"] | None = None
    ) -> Body:
        """Return the body for `betas` in the model's coordinates. `template_vertices` replaces the template mesh."""
        beta_count = min(len(betas), self.joint_blend_shapes.shape[-1])
        body = self.template
        if betas[beta_count:].any():
            raise InputError(
                f"the clip has {len(betas)} shape values but the model has {beta_count}; "
                "pass the model that the clip was created with"
            )
        vertices = body.vertices + self.vertex_blend_shapes[..., :beta_count] @ betas[:beta_count]
        joints = body.rest_joints + self.joint_blend_shapes[..., :beta_count] @ betas[:beta_count]
        if template_vertices is not None:
            if self.joint_regressor is None or template_vertices.shape != vertices.shape:
                raise InputError(
                    f"the person's scan has {len(template_vertices)} vertices but the model has {len(vertices)}; "
                    "pass the model that the scan was registered to"
                )
            vertices = vertices + (template_vertices - body.vertices)
            joints = joints + self.joint_regressor @ (template_vertices - body.vertices)
        return replace(body, vertices=vertices.astype(np.float32), rest_joints=joints.astype(np.float32))

    def build_body(
        self, betas: Float[np.ndarray, " betas"], template_vertices: Float[np.ndarray, "vertices 3"] | None = None
    ) -> Body:
        """Return the body for `betas` and `template_vertices`, translated to stand on the floor."""
        body = self.apply_shape(betas, template_vertices)
        floor_offset = (-body.vertices[:, 1].min() * Y_AXIS).astype(np.float32)
        if self.family is None:
            return self.template.resize_to_skeleton(body.rest_joints + floor_offset)
        return replace(body, vertices=body.vertices + floor_offset, rest_joints=body.rest_joints + floor_offset)

    def compute_pelvis_offset(self, shape: Shape) -> Float[np.ndarray, "3"]:
        """Return the pelvis position of `shape` when SMPL's `trans` is zero."""
        return self.apply_shape(shape.betas, shape.template).rest_joints[0]

    def decode_hand_poses(
        self, hand_parameters: Float[np.ndarray, "frames 2 channels"], *, flat_hand_mean: bool
    ) -> Float[np.ndarray, "frames 30 3"]:
        """Convert `hand_parameters` (45 values per hand, or fewer PCA coefficients) to finger rotation vectors.

        With `flat_hand_mean`, zero is a flat hand; otherwise it is the model's mean hand.
        """
        parameter_count = hand_parameters.shape[-1]
        if parameter_count != 45 or not flat_hand_mean:
            if (
                self.hand_components is None
                or self.hand_means is None
                or (45 != parameter_count > self.hand_components.shape[1])
            ):
                model_name = FAMILY_NAMES[self.family] if self.family else "the open body"
                raise InputError(
                    f"these hands need the hand keys of a model, and this one ({model_name}) has none or too few; "
                    "give --body an SMPL-X file, or an SMPL-H file that was merged with MANO"
                )
            hand_parameters = (
                hand_parameters
                if parameter_count == 45
                else np.vecmat(hand_parameters, self.hand_components[:, :parameter_count])
            )
            hand_parameters = hand_parameters if flat_hand_mean else hand_parameters + self.hand_means
        return hand_parameters.reshape(len(hand_parameters), 30, 3)

    def build_motion(
        self,
        poses: Float[np.ndarray, "frames 52 3"],
        translations: Float[np.ndarray, "frames 3"],
        shape: Shape,
        fps: float,
    ) -> Motion:
        """Build a one-person clip from SMPL parameters, in their world frame. `poses` are for the standard joints."""
        rest_joints = self.build_body(shape.betas, shape.template).rest_joints
        return replace(
            Motion.from_poses(poses, translations + self.compute_pelvis_offset(shape), rest_joints, fps), shapes=[shape]
        )


def _build_proportion_basis() -> Float[np.ndarray, "betas 52 3"]:
    """Return a basis of changes to the standard offsets, each scaled to the typical variation between people."""
    offsets = STANDARD_SKELETON.compute_offsets(load_standard_rest_joints())
    finger_mask = np.arange(len(offsets))[:, None] >= BODY_JOINT_COUNT
    basis_vectors = [0.08 * offsets, 0.06 * offsets * finger_mask]
    for joint_index in range(1, BODY_JOINT_COUNT):
        if MIRRORED_JOINTS[joint_index] < joint_index:
            continue
        # Across rigs, the joints around the pelvis and the chest vary in 3D; other bones vary only in length.
        has_siblings = len(STANDARD_SKELETON.list_children(STANDARD_SKELETON.parents[joint_index])) > 1
        for direction in (
            [0.015 * axis for axis in (X_AXIS, Y_AXIS, Z_AXIS)] if has_siblings else [0.06 * offsets[joint_index]]
        ):
            offset_delta = np.zeros_like(offsets)
            offset_delta[joint_index] = direction
            mirrored_delta = offset_delta[MIRRORED_JOINTS] * [-1, 1, 1]
            basis_vectors += [
                basis_vector
                for basis_vector in (offset_delta + mirrored_delta, 0.2 * (offset_delta - mirrored_delta))
                if basis_vector.any()
            ]
    return np.stack(basis_vectors)


@cache
def load_open_model() -> BodyModel:
    """Load the open body as a `BodyModel` whose betas control the proportions of its skeleton."""
    body = load_open_body()
    joint_blend_shapes = STANDARD_SKELETON.accumulate_offsets(_build_proportion_basis()).astype(np.float32)
    resized_joints = body.rest_joints + joint_blend_shapes
    resized_vertices = body.pose(resized_joints, np.stack([*map(body.compute_scale_matrices, resized_joints)]))
    vertex_blend_shapes = np.ascontiguousarray(np.moveaxis(resized_vertices - body.vertices, 0, -1))
    return BodyModel(None, None, body, vertex_blend_shapes, np.moveaxis(joint_blend_shapes, 0, -1))

"""Two people carry one object from opposite ends, derived from one person's carry of a box the size of one end.

The second person is the first, rotated by 180 degrees and played backwards, so they face each other and one walks
backwards. The object spans their two boxes, and the solver moves their hands onto it.
"""

import re
from dataclasses import dataclass, replace
from typing import TYPE_CHECKING, Self

import numpy as np
import torch
from jaxtyping import Float
from scipy.interpolate import make_interp_spline
from scipy.ndimage import gaussian_filter1d, maximum_filter1d

from hhi_core.body import Body, BodySource, KinematicState, SolverStepConfig, dress, fit_markers
from hhi_core.features import FPS
from hhi_core.geometry import surface_of
from hhi_core.motion import (
    BODY_JOINT_COUNT,
    HAND_JOINTS,
    JOINT_INDEX,
    SIDES,
    Y_AXIS,
    Motion,
    RigidObject,
    build_orthonormal_basis,
    merge_people,
    normalize_vectors,
)
from hhi_core.refinement import (
    JointTrackingTerm,
    ObjectCollider,
    SignedDistances,
    SkinnedPoints,
    build_floor_penalties,
    build_foot_lock_term,
    select_collision_vertices,
)
from hhi_core.settings import require
from interact_hoi.correction.object_motion import compute_min_heights
from interact_hoi.features import decode_object, unpack_features
from interact_hoi.objects import build_box_mesh, compute_upright_rotation, get_centered_sample_points

if TYPE_CHECKING:
    from trimesh import Trimesh

_MIN_LENGTH = 0.35
_MIN_BOX_EXTENTS = 0.32, 0.2, 0.3
_MAX_BOX_EXTENTS = 0.55, 0.6, 0.3
_MAX_GRIP_WIDTH = 0.85
_MIN_RISE = 0.15
_MAX_TOP_HEIGHT = 1.25
_MAX_TILT_COSINE = np.cos(np.radians(45))
_FLOOR_TOLERANCE = 0.06
_CONTACT_DISTANCE = 0.06
_PALM_CLEARANCE = 0.02
_MIDPLANE_CLEARANCE = 0.025
_HEAD_RADIUS = 0.14
_MAX_STAND_OFF = 0.25
_STEP_CONFIG = SolverStepConfig(
    tuple(range(BODY_JOINT_COUNT)), regularization_weight=1.0, smoothing_seconds=0.12, damping=0.3
)
_STEP_COUNT = 8
_HAND_WEIGHT = 150.0
_SWING_WEIGHT = 5.0
_STANCE_WEIGHT = 200.0
_COLLISION_WEIGHT = 40.0
_HALF_TURN = np.diag([-1.0, 1.0, -1.0])
_PLURAL_SUBJECT = re.compile(
    r"^\s*(?:(?:the\s+)?(?:two|2|both)(?:\s+(?:people|persons|men|women|friends|workers|movers|of them))?|they)\b",
    re.IGNORECASE,
)

HAND_ANCHOR_JOINTS = [[JOINT_INDEX[f"{side}_{name}"] for name in ("wrist", "index1", "pinky1")] for side in SIDES]
"""Three joints of each hand, which determine its position and orientation."""

Trajectory = Float[np.ndarray, "frames 3"]


def make_prompt_singular(prompt: str) -> str:
    """Return `prompt` as one carrier's: "two people carry it together" becomes "a person carry it"."""
    return re.sub(r"\s\btogether\b", "", _PLURAL_SUBJECT.sub("a person", prompt), flags=re.IGNORECASE)


def _smooth_trajectory(trajectory: np.ndarray, seconds: float) -> np.ndarray:
    return gaussian_filter1d(trajectory, seconds * FPS, axis=0, mode="nearest")


def _compute_reversed_times(centers: Trajectory) -> Float[np.ndarray, " frames"]:
    """Return, for each frame, the time at which as much of the path `centers` remains as has been covered so far."""
    # The constant speed keeps the map invertible while the box is at rest.
    steps = np.linalg.norm(np.diff(_smooth_trajectory(centers, 0.1), axis=0), axis=1) + 0.1 / FPS
    distances = np.pad(steps.cumsum(), (1, 0))
    times = np.interp(distances[-1] - distances, distances, np.arange(len(centers)))
    linear_times = np.arange(len(centers))[::-1]
    return (linear_times + _smooth_trajectory(times - linear_times, 0.15)).clip(0, len(centers) - 1)


@dataclass(frozen=True, eq=False)
class SharedCarry:
    """An object that two people carry, and the box that stands in for each of its ends."""

    name: str
    mesh: "Trimesh"
    carry_axes: Float[np.ndarray, "3 3"]
    """The rotation from mesh axes to the carry frame: Y is up, and Z is along the longer side, towards person 1."""
    center: Float[np.ndarray, "3"]
    """The centre of the bounding box, in the carry frame."""
    extents: Float[np.ndarray, "3"]
    box: "Trimesh"

    @classmethod
    def from_mesh(cls, name: str, mesh: "Trimesh", up_direction: Float[np.ndarray, "3"] | None) -> Self:
        """Measure `mesh`. Raise `InputError` if it is too short for two people."""
        quarter_turn = np.array([[0, 0, -1], [0, 1, 0], [1, 0, 0]])
        carry_axes = quarter_turn @ compute_upright_rotation(get_centered_sample_points(mesh), up_direction)
        vertices = np.asarray(mesh.vertices) @ carry_axes.T
        extents = np.ptp(vertices, axis=0)
        require(
            extents[2] >= _MIN_LENGTH,
            f"{name} is {extents[2]:.2f} m long, and two people need {_MIN_LENGTH} m; use a longer one or one person",
        )
        box_extents = extents.clip(_MIN_BOX_EXTENTS, _MAX_BOX_EXTENTS).round(2)
        box = build_box_mesh((*-box_extents / 2, *box_extents / 2))
        return cls(name, mesh, carry_axes, vertices.min(axis=0) + extents / 2, extents, box)

    def _span_boxes(self, first_centers: Trajectory, second_centers: Trajectory, heights: np.ndarray) -> RigidObject:
        """Return the level object whose ends are at the two boxes, with its lowest point at `heights`."""
        z_axes = normalize_vectors(_smooth_trajectory(second_centers - first_centers, 0.15) * [1, 0, 1])
        rotations = build_orthonormal_basis(np.cross(Y_AXIS, z_axes), Y_AXIS)
        centers = (first_centers + second_centers) / 2
        centers[:, 1] = heights + self.extents[1] / 2
        return RigidObject(self.name, self.mesh, centers - rotations @ self.center, rotations @ self.carry_axes)

    def _compute_hand_targets(
        self, person: Motion, box: RigidObject, shared_object: RigidObject, end_axes: np.ndarray, side_index: int
    ) -> tuple[Float[np.ndarray, "frames 3 3"], Float[np.ndarray, "frames 1"]]:
        """Return the target of one hand's anchor joints on the object, and its weight, from its grip on `box`."""
        finger_points = box.to_local(person.joints[0][:, HAND_JOINTS[side_index]])
        anchor_points = person.joints[0][:, HAND_ANCHOR_JOINTS[side_index]]
        contact_mask = surface_of(box.mesh).query(finger_points[:, ::3])[0].min(axis=1) < _CONTACT_DISTANCE
        if not contact_mask.any():
            return anchor_points, np.zeros((person.num_frames, 1))
        # The grip keeps its distances from the near face and from the top, and stays on its half of the object.
        grip = np.median(finger_points[contact_mask].mean(axis=1), axis=0)
        box_extents = box.mesh.extents
        end_grip = grip + (self.extents - box_extents) * [0, 0.5, -0.5]
        end_grip[0] *= min(self.extents[0], _MAX_GRIP_WIDTH) / box_extents[0]
        end_grip[1] -= max(self.extents[1] - box_extents[1] - 0.2, 0)
        end_grip[2] = min(end_grip[2], -0.1)
        mesh_grip = (end_axes @ end_grip + self.center) @ self.carry_axes
        (distance,), (surface_point,) = surface_of(self.mesh).query(mesh_grip[None])
        mesh_grip = surface_point + _PALM_CLEARANCE * np.sign(distance) * normalize_vectors(mesh_grip - surface_point)
        offsets = (shared_object.to_world(mesh_grip[None]) - box.to_world(finger_points)).mean(axis=1)
        weights = _smooth_trajectory(maximum_filter1d(contact_mask.astype(float), 7), 0.1)[:, None]
        return anchor_points + (weights * _smooth_trajectory(offsets, 0.04))[:, None], weights

    def _solve_person(
        self, person: Motion, body: Body, box: RigidObject, shared_object: RigidObject, sign: int, device: torch.device
    ) -> Motion:
        """Move the hands of `person` from `box` to the object, and keep the body on its side of the object's midplane.

        `sign` is 1 for the person who faces along the carry frame's Z axis, and -1 for the other.
        """
        end_axes = np.diag([sign, 1, sign])
        hand_targets = [self._compute_hand_targets(person, box, shared_object, end_axes, side) for side in range(2)]
        forward_axes = sign * shared_object.rotations @ self.carry_axes[2]
        centers = shared_object.to_world((self.center @ self.carry_axes)[None])[:, 0]
        # A person who bends over a short object starts farther from it, so that the two heads do not meet.
        head_excesses = ((person.joints[0, :, JOINT_INDEX["head"]] - centers) * forward_axes).sum(axis=1) + _HEAD_RADIUS
        stand_off = np.clip(0.7 * head_excesses.max(), 0, _MAX_STAND_OFF)
        person = person.moved(shift=-stand_off * forward_axes.mean(axis=0))

        state = KinematicState.from_person(person, 0, device)
        skin = SkinnedPoints(state, body, select_collision_vertices(body, 0.05))
        collider = ObjectCollider(shared_object, FPS, device)
        terms = [build_foot_lock_term(state, person, 0, _SWING_WEIGHT, _STANCE_WEIGHT)]
        terms += [
            JointTrackingTerm(state, joints, targets, _HAND_WEIGHT * weights**2)
            for joints, (targets, weights) in zip(HAND_ANCHOR_JOINTS, hand_targets, strict=True)
        ]
        normals, origins = state.make_tensor(-forward_axes), state.make_tensor(centers)
        for step in range(_STEP_COUNT):
            depths = _MIDPLANE_CLEARANCE - ((skin.points - origins[:, None]) * normals[:, None]).sum(dim=-1)
            indices = (depths > 0).nonzero(as_tuple=True)
            penalties = [
                *(term.build_penalties() for term in terms),
                build_floor_penalties(skin, _COLLISION_WEIGHT),
                skin.influences.build_directional_penalties(
                    indices, skin.points[indices], normals[indices[0]], depths[indices], _COLLISION_WEIGHT
                ),
            ]
            # In the first steps the hands may be deep inside the object, where its normals are unreliable.
            if step >= 2:
                distances = SignedDistances.from_query(skin, collider)
                penalties.append(distances.build_penetration_penalties(_COLLISION_WEIGHT / 2))
            state.step(penalties, _STEP_CONFIG)
            skin.update_points()
        return state.to_motion(person)

    def build_motion(
        self, features: Float[torch.Tensor, "frames 962"], body: BodySource | None, device: torch.device
    ) -> Motion:
        """Return two people and the object, given the `features` of one person who carries `box`."""
        box = decode_object(features, "box", self.box)
        heights = compute_min_heights(box)
        markers = unpack_features(features)["markers"].numpy()
        require(
            heights[[0, -1]].max() < _FLOOR_TOLERANCE
            and heights.max() > _MIN_RISE
            and box.rotations[:, 1, 1].min() > _MAX_TILT_COSINE,
            "two people can only lift the object from the floor, keep it upright and put it down, and this clip does "
            'not; use a prompt such as "carry it", and 4 s or more',
        )
        centers = box.world_centers
        forward_axis = normalize_vectors(
            (centers - markers.mean(axis=1))[heights > _FLOOR_TOLERANCE].mean(axis=0) * [1, 0, 1]
        )
        pivot = (centers[0] + centers[-1]) * [1, 0, 1] + forward_axis * (self.extents[2] - self.box.extents[2])
        times = _compute_reversed_times(centers)

        def reverse_trajectory(trajectory: np.ndarray) -> np.ndarray:
            return make_interp_spline(np.arange(len(trajectory)), trajectory)(times)

        second_markers = reverse_trajectory(markers) @ _HALF_TURN + pivot
        second_box = replace(
            box,
            positions=reverse_trajectory(box.positions) @ _HALF_TURN + pivot,
            rotations=_HALF_TURN @ reverse_trajectory(box.rotations),
        )
        shared_heights = np.minimum(heights, reverse_trajectory(heights)).clip(min=0)
        shared_heights *= min(1, max(_MAX_TOP_HEIGHT - self.extents[1], 2 * _MIN_RISE) / shared_heights.max())
        shared_object = self._span_boxes(centers, second_box.world_centers, _smooth_trajectory(shared_heights, 0.05))
        motion, bodies = dress(fit_markers(np.stack([markers, second_markers]), FPS, body=body, device=device), body)
        people = [
            self._solve_person(motion.select(index), bodies[index], person_box, shared_object, 1 - 2 * index, device)
            for index, person_box in enumerate((box, second_box))
        ]
        return replace(merge_people(people), objects=[shared_object])

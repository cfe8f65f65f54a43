"""Constraints as projections: each term gives the offsets that would move its points onto its constraint.

Steering minimizes the offsets' squared lengths, the solver's penalties pull along them, and they are the errors.
"""

from abc import ABC, abstractmethod
from collections.abc import Collection
from functools import cache
from typing import TYPE_CHECKING

import numpy as np
import torch
import torch.nn.functional as F
from jaxtyping import Float, Int
from numpy.typing import ArrayLike
from torch import Tensor

from hhi_core.body.penalties import QuadraticPenalties
from hhi_core.constraints.points import (
    HIP_JOINTS,
    OBJECT_AXIS_LENGTH,
    Points,
    compute_chain_lengths,
    get_body_joint,
    get_limb_root,
)
from hhi_core.geometry.surface import surface_of
from hhi_core.motion import BODY_JOINT_COUNT, STANDARD_SKELETON

if TYPE_CHECKING:
    from trimesh import Trimesh

TermVectors = Float[Tensor, "batch term_points 3"]
LOOP_FRAMES = [-2, -1, 0, 1]
"""The frames around the seam of a loop, in playing order."""
# The regularization pulls a contact outwards, so its projection aims this far inside its distance, in metres.
_CONTACT_MARGIN = 0.003
_TRUNK_MOBILITY = 0.2


def build_point_penalties(
    joint_index: int | Int[Tensor, " penalties"],
    frame_indices: Int[Tensor, " penalties"],
    points: Float[Tensor, "penalties 3"],
    target_positions: Float[Tensor, "penalties 3"],
    weights: Float[Tensor, "#penalties #3"],
) -> QuadraticPenalties:
    """Build penalties that pull `points`, which are rigidly attached to `joint_index`, to `target_positions`.

    `weights` has one value for each world axis, or one for all three.
    """
    weights = weights.expand_as(points)
    return QuadraticPenalties(
        frame_indices,
        points,
        (torch.zeros_like(frame_indices) + joint_index)[:, None],
        torch.ones_like(points[:, :1]),
        weights * (target_positions - points),
        weights.diag_embed(),
    )


@cache
def _build_finger_extrapolation() -> Float[Tensor, "52 22"]:
    """Return the weights that estimate all joints from the body's, with the fingers in line with the forearm."""
    chain_lengths = compute_chain_lengths()
    weights = torch.eye(len(chain_lengths), BODY_JOINT_COUNT)
    for joint_index in range(BODY_JOINT_COUNT, len(weights)):
        wrist = get_body_joint(joint_index)
        elbow = STANDARD_SKELETON.parents[wrist]
        extension = chain_lengths[wrist, joint_index] / chain_lengths[wrist, elbow]
        weights[joint_index, wrist], weights[joint_index, elbow] = 1 + extension, -extension
    return weights


class Term(ABC):
    """A set of points, each a joint of a body in a frame, and their projection onto a constraint."""

    loss_weight = 1.0
    is_inequality = False
    joints_per_pose = 1
    """The number of consecutive points whose errors are averaged."""

    def __init__(self, bodies: ArrayLike, frames: ArrayLike, joints: ArrayLike) -> None:
        """Select the points at the broadcast of `bodies`, `frames` and `joints`, flattened."""
        self.bodies, self.frames, self.joints = (
            torch.tensor(indices.flatten(), dtype=torch.long) for indices in np.broadcast_arrays(bodies, frames, joints)
        )
        self.fractions = torch.ones(len(self.frames))
        """The fraction of its offset that each point corrects. It is below 1 where two points share an error."""
        self.axis_mask = torch.ones(3)

    def select_points(self, points: Points) -> TermVectors:
        """Return this term's points from `points`. Finger joints that `points` lacks are estimated."""
        if self.joints.max() < points.shape[-2]:
            return points[:, self.bodies, self.frames, self.joints]
        weights = _build_finger_extrapolation()[self.joints, :, None].to(points)
        return (weights * points[:, self.bodies, self.frames]).sum(dim=-2)

    @abstractmethod
    def compute_offsets(self, points: Points) -> TermVectors:
        """Return the displacement with which each point alone would meet the constraint."""

    def compute_errors(self, points: Points) -> Float[Tensor, " batch"]:
        """Return the largest error of each sample of `points`."""
        distances = self.compute_offsets(points).norm(dim=-1)
        return distances.unflatten(1, (-1, self.joints_per_pose)).mean(dim=-1).amax(dim=-1)


class PositionTerm(Term):
    """Points with targets in the world frame."""

    def __init__(self, bodies: ArrayLike, frames: ArrayLike, joints: ArrayLike, positions: ArrayLike) -> None:
        """Target `positions`, which are (x, y, z), or (x, z) to leave the height free."""
        super().__init__(bodies, frames, joints)
        self.targets = torch.tensor(np.array(positions), dtype=torch.float32).flatten(0, -2)
        if self.targets.shape[1] == 2:
            self.axis_mask[1] = 0
            self.targets = self.targets[:, [0, 0, 1]] * self.axis_mask

    def compute_offsets(self, points: Points) -> TermVectors:
        return (self.targets.to(points) - self.select_points(points)) * self.axis_mask.to(points)


class DirectionTerm(Term):
    """Pairs of points, each of which is aligned with a target direction. Its errors are in degrees."""

    def __init__(
        self, bodies: ArrayLike, frames: ArrayLike, joint_pairs: ArrayLike, directions: Float[np.ndarray, "*pairs 3"]
    ) -> None:
        """Align the vector from the second to the first of each of `joint_pairs` with the unit `directions`."""
        super().__init__(bodies, frames, joint_pairs)
        self.directions = torch.tensor(directions, dtype=torch.float32).flatten(0, -2)
        self.fractions /= 2

    @classmethod
    def from_headings(cls, person_index: int, frames: Int[np.ndarray, " frames"], headings: ArrayLike) -> DirectionTerm:
        """Build the term that turns the hips of `person_index` to `headings`, in degrees."""
        angles = np.radians(np.asarray(headings))
        directions = np.stack([np.cos(angles), 0 * angles, -np.sin(angles)], axis=-1)
        term = cls(person_index, frames[:, None], HIP_JOINTS, directions)
        term.axis_mask[1] = 0
        # The hips are 17 cm apart, so this weight makes a radian cost as much as half a metre.
        term.loss_weight = 9.0
        return term

    def select_vectors(self, points: Points) -> Float[Tensor, "batch pairs 3"]:
        """Return the vector of each pair in `points`."""
        term_points = self.select_points(points)
        return (term_points[:, ::2] - term_points[:, 1::2]) * self.axis_mask.to(points)

    def compute_offsets(self, points: Points) -> TermVectors:
        vectors = self.select_vectors(points)
        offsets = self.directions.to(points) * vectors.norm(dim=-1, keepdim=True).detach() - vectors
        return torch.stack([offsets, -offsets], dim=2).flatten(1, 2)

    def compute_errors(self, points: Points) -> Float[Tensor, " batch"]:
        chord_lengths = (F.normalize(self.select_vectors(points), dim=-1) - self.directions.to(points)).norm(dim=-1)
        return (2 * (chord_lengths / 2).clamp(max=1).asin()).rad2deg().amax(dim=-1)


class ProximityTerm(Term):
    """Points that must be within `distance` metres of their counterparts."""

    is_inequality = True
    distance: float

    @abstractmethod
    def compute_gaps(self, points: Points) -> TermVectors:
        """Return the vector from each point to its counterpart."""

    def compute_offsets(self, points: Points) -> TermVectors:
        gaps = self.compute_gaps(points)
        return (
            F.normalize(gaps, dim=-1)
            * (gaps.norm(dim=-1, keepdim=True) - max(self.distance - _CONTACT_MARGIN, 0)).relu()
        )

    def compute_errors(self, points: Points) -> Float[Tensor, " batch"]:
        return (self.compute_gaps(points).norm(dim=-1).amax(dim=-1) - self.distance).relu()


class ContactTerm(ProximityTerm):
    """Two joints that are near each other. The points of the first joint precede those of the second."""

    def __init__(
        self, people: list[int], frames: Int[np.ndarray, " frames"], joints: list[int], distance: float
    ) -> None:
        super().__init__(np.array(people)[:, None], frames, np.array(joints)[:, None])
        self.distance = distance
        mobilities = torch.tensor([_TRUNK_MOBILITY if get_limb_root(joint) is None else 1.0 for joint in joints])
        self.fractions = (mobilities / mobilities.sum()).repeat_interleave(len(frames))

    def fix_people(self, fixed: Collection[int]) -> None:
        """Assign the whole correction to the other person if one of the two is in `fixed`."""
        fixed_mask = torch.isin(self.bodies, torch.tensor(list(fixed), dtype=torch.long))
        if fixed_mask.any():
            self.fractions = (~fixed_mask).float()

    def compute_gaps(self, points: Points) -> TermVectors:
        term_points = self.select_points(points)
        return term_points.roll(len(self.frames) // 2, dims=1) - term_points


class ObjectContactTerm(ProximityTerm):
    """A joint that is near the surface of the object `object_body`."""

    def __init__(
        self,
        person_index: int,
        frames: Int[np.ndarray, " frames"],
        joint_index: int,
        distance: float,
        object_body: int,
        mesh: "Trimesh",
    ) -> None:
        super().__init__(person_index, frames, joint_index)
        self.distance = distance
        self.object_body = object_body
        self._surface = surface_of(mesh)
        self._local_center = mesh.bounds.mean(axis=0)

    def compute_gaps(self, points: Points) -> TermVectors:
        object_points = points[:, self.object_body, self.frames]
        axes = (object_points[..., 1:4, :] - object_points[..., :1, :]) / OBJECT_AXIS_LENGTH
        relative_points = self.select_points(points) - object_points[..., 0, :]
        local_points = (axes @ relative_points[..., None])[..., 0].detach().cpu().numpy()
        _, nearest_points, _ = self._surface.find_nearest_points(local_points + self._local_center)
        return (points.new_tensor(nearest_points - self._local_center)[..., None, :] @ axes)[
            ..., 0, :
        ] - relative_points


def compute_seam_offsets(seam_values: Float[Tensor, "4 *shape"]) -> Float[Tensor, "4 *shape"]:
    """Return the offsets of `seam_values`, at `LOOP_FRAMES`, with which either side alone would continue the other."""
    end_velocity, seam_velocity, start_velocity = seam_values.diff(dim=0)
    velocity_change = start_velocity - end_velocity
    gap = seam_velocity - (start_velocity + end_velocity) / 2
    return torch.stack([gap - velocity_change, gap, -gap, -gap - velocity_change])


class LoopTerm(Term):
    """The frames on both sides of the seam between a clip's end and its start."""

    joints_per_pose = BODY_JOINT_COUNT

    def __init__(self, body_count: int, frame_count: int, *, can_travel: bool) -> None:
        frames = np.mod(LOOP_FRAMES, frame_count)
        super().__init__(np.arange(body_count)[:, None], frames[:, None, None], np.arange(BODY_JOINT_COUNT))
        self.fractions /= 2
        self.can_travel = can_travel

    def compute_travel(self, points: Points) -> Float[Tensor, "batch 3"]:
        """Return the horizontal offset from one repetition of the clip to the next, which is zero without travel."""
        root_gaps = compute_seam_offsets(points[:, :, LOOP_FRAMES, 0].movedim(2, 0))[2]
        return root_gaps.mean(dim=1) * points.new_tensor([1, 0, 1]) * self.can_travel

    def compute_offsets(self, points: Points) -> TermVectors:
        seam_points = self.select_points(points).unflatten(1, (len(LOOP_FRAMES), -1)).movedim(1, 0)
        seam_points = torch.cat([seam_points[:2], seam_points[2:] + self.compute_travel(points)[:, None]])
        return compute_seam_offsets(seam_points).movedim(0, 1).flatten(1, 2)

"""Find the contacts of a source clip, and build the penalties that reproduce them on a character's skin."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import NamedTuple, Self

import numpy as np
import torch
from jaxtyping import Float, Int

from hhi_core.body.penalties import QuadraticPenalties
from hhi_core.characters.obstacles import Obstacle
from hhi_core.characters.skin import JOINT_PARTS, PART_COUNT, PosedSkin, Segment, Skin
from hhi_core.characters.t_pose import ELBOW_JOINTS, SHOULDER_JOINTS, warp_trunk
from hhi_core.motion.hands import WRIST_JOINTS
from hhi_core.motion.rotations import normalize_vectors
from hhi_core.motion.skeleton import STANDARD_SKELETON

# The strength of a contact is 1 below the first of these source distances, in metres, and 0 above the second.
_CONTACT_RANGE = (0.025, 0.05)
# Indexed by segment: the weights that pull a part to the corresponding location, and onto the surface.
_ANCHOR_WEIGHTS = np.array([10, 0.3, 0.3, 0.3, 0.5, 0.5, 0])
_GAP_WEIGHTS = np.array([400, 0, 0, 2, 8, 2, 0])
_PENETRATION_WEIGHTS = np.array([15, 15, 15, 15, 30, 15, 60])
# In metres. Anchors of parts other than the hands are often unreachable, so their pull is bounded.
_MAX_ANCHOR_ERROR = 0.1
_MAX_OVERREACH = 0.015
_MAX_HAND_GAP = 0.4
_MAX_BODY_GAP = 0.1
_GAP_REDUCTION = 0.015
_SOFT_MINIMUM_WIDTH = 0.008
_ALLOWED_DEPTH = 0.005
_ANCHOR_CLEARANCE = 0.03
# Corrections are smooth, so a probe that is not on a hand is tested only at this rate.
_BODY_PROBE_FPS = 10


class Pulls(NamedTuple):
    """Weighted displacements of points that are rigidly attached to joints."""

    frame_indices: Int[np.ndarray, " pulls"]
    joint_indices: Int[np.ndarray, " pulls"]
    points: Float[np.ndarray, "pulls 3"]
    displacements: Float[np.ndarray, "pulls 3"]
    stiffness: Float[np.ndarray, "pulls 3 3"]


def pulls_to_penalties(pulls: Sequence[Pulls]) -> QuadraticPenalties:
    """Concatenate `pulls` as penalties for the solver."""
    frame_indices, joint_indices, *arrays = (
        torch.from_numpy(np.concatenate(arrays)) for arrays in zip(*pulls, strict=True)
    )
    points, displacements, stiffness = (array.float() for array in arrays)
    forces = (stiffness * displacements[:, None]).sum(dim=2)
    return QuadraticPenalties(
        frame_indices, points, joint_indices[:, None], torch.ones(len(points), 1), forces, stiffness
    )


def build_sample_map(source_skin: Skin, target_skin: Skin) -> Callable[[np.ndarray], np.ndarray]:
    """Return a function from sample indices of `source_skin` to those at the corresponding points of `target_skin`."""
    source_joints = source_skin.body.rest_joints
    warped_joints = warp_trunk(source_joints, target_skin.body.rest_joints)
    scale_matrices = source_skin.body.compute_scale_matrices(warped_joints)
    # A part that has no vertices of its own is replaced by the nearest ancestor that has.
    target_parts = JOINT_PARTS.copy()
    for joint in np.flatnonzero(~np.isin(JOINT_PARTS, target_skin.probe_parts)):
        target_parts[joint] = target_parts[STANDARD_SKELETON.parents[joint]] if joint else target_skin.probe_parts[0]

    def map_samples(sample_indices: np.ndarray) -> np.ndarray:
        samples, inverse_indices = np.unique(sample_indices, return_inverse=True)
        joints = source_skin.joints[samples]
        points = np.matvec(scale_matrices[joints], source_skin.points[samples] - source_joints[joints])
        # Starting outside keeps a point on its own side of a thin part, such as a hand.
        points += warped_joints[joints] + _ANCHOR_CLEARANCE * target_skin.scale * source_skin.normals[samples]
        return target_skin.find_nearest_samples(points, target_parts[joints])[inverse_indices]

    return map_samples


def _compute_probe_mask(skin: Skin, frame_count: int, fps: float) -> np.ndarray:
    """Return the [frames, probes] mask of the probes of `skin` to test in each frame."""
    phases = (np.arange(frame_count)[:, None] + np.arange(len(skin.probe_parts))) % max(1, round(fps / _BODY_PROBE_FPS))
    return (phases == 0) | (skin.probe_parts // 2 == Segment.HAND) | (frame_count < fps / 2)


def _sum_by_group(groups: np.ndarray, values: np.ndarray) -> np.ndarray:
    """Return, for each of `values`, the sum of those that have the same entry in `groups`."""
    return np.bincount(groups, values)[groups]


def _compute_fractions(own_segments: np.ndarray, touched_segments: np.ndarray) -> np.ndarray:
    """Return the fraction of an error that a part corrects: all if it is the more mobile one, half if both are."""
    return 0.5 + 0.5 * np.sign(touched_segments - own_segments)


@dataclass(frozen=True, eq=False)
class ContactTerm:
    """The contacts between one person and one obstacle, as pairs of points on the character and on the obstacle."""

    frame_indices: Int[np.ndarray, " pairs"]
    parts: Int[np.ndarray, " pairs"]
    samples: Int[np.ndarray, " pairs"]
    anchors: np.ndarray
    offsets: Float[np.ndarray, "pairs 3"]
    """The vector from each anchor to its sample in the source clip."""
    weights: Float[np.ndarray, " pairs"]
    """These sum to the contact strength over the pairs of one part in one frame."""
    fractions: Float[np.ndarray, " pairs"]
    source_gaps: Float[np.ndarray, "frames parts"]
    """The least signed distance from each part to the obstacle in the source clip, or infinity."""
    fps: float

    @classmethod
    def from_source(
        cls,
        person: PosedSkin,
        obstacle: Obstacle,
        map_samples: Callable[[np.ndarray], np.ndarray],
        map_anchors: Callable[[np.ndarray], np.ndarray],
        fps: float,
    ) -> Self:
        """Find where the source `person` touches `obstacle`. The two functions transfer those points to the targets."""
        frame_count = len(person.joints)
        max_distances = _CONTACT_RANGE[1] * _compute_probe_mask(person.skin, frame_count, fps)
        proximity = obstacle.find_nearest(person.probes, max_distances)
        frame_indices = proximity.frame_indices
        parts = person.skin.probe_parts[proximity.point_indices]
        source_gaps = np.full((frame_count, PART_COUNT), np.inf)
        np.minimum.at(source_gaps, (frame_indices, parts), proximity.distances)
        weights = np.interp(proximity.distances, (0, _CONTACT_RANGE[1]), (1, 0)) ** 2 + 1e-6
        weights /= _sum_by_group(frame_indices * PART_COUNT + parts, weights)
        weights *= np.interp(source_gaps[frame_indices, parts], _CONTACT_RANGE, (1, 0))
        fractions = _compute_fractions(parts // 2, proximity.segments)
        mask = (weights > 0.01) & (fractions > 0) & (_ANCHOR_WEIGHTS[parts // 2] > 0)
        proximity = proximity.select(mask)
        frame_indices = proximity.frame_indices
        anchor_points = obstacle.locate_anchors(frame_indices, proximity.anchors)
        offsets = person.probes[frame_indices, proximity.point_indices] - anchor_points
        # Penetration is not reproduced, except between two hands, which interlock.
        offsets[(proximity.distances < 0) & (proximity.segments != Segment.HAND)] = 0
        samples = map_samples(person.skin.probe_samples[proximity.point_indices])
        anchors = map_anchors(proximity.anchors)
        return cls(
            frame_indices, parts[mask], samples, anchors, offsets, weights[mask], fractions[mask], source_gaps, fps
        )

    def _limit_reach(self, person: PosedSkin, displacements: np.ndarray) -> None:
        """Shorten the `displacements` of each hand, in place, so that they exceed the arm's reach only slightly."""
        rest_joints = person.skin.body.rest_joints
        for side_index, arm_joints in enumerate(zip(SHOULDER_JOINTS, ELBOW_JOINTS, WRIST_JOINTS, strict=True)):
            mask = self.parts == side_index
            frame_indices, weights = self.frame_indices[mask], self.weights[mask]
            mean_displacements = (
                np.stack([_sum_by_group(frame_indices, weights * values) for values in displacements[mask].T], axis=1)
                / _sum_by_group(frame_indices, weights)[:, None]
            )
            shoulders, _, wrists = person.joints[:, arm_joints][frame_indices].swapaxes(0, 1)
            arm_length = np.linalg.norm(np.diff(rest_joints[[*arm_joints]], axis=0), axis=1).sum()
            reach = np.maximum(0.98 * arm_length, np.linalg.norm(wrists - shoulders, axis=1)) + _MAX_OVERREACH
            targets = wrists + mean_displacements - shoulders
            overreach = (np.linalg.norm(targets, axis=1) - reach).clip(0)
            displacements[mask] -= overreach[:, None] * normalize_vectors(targets)

    def build_anchor_pulls(self, person: PosedSkin, obstacle: Obstacle) -> Pulls:
        """Pull each touching point of the character `person` to its corresponding point on `obstacle`."""
        points = person.locate_anchors(self.frame_indices, self.samples)
        displacements = obstacle.locate_anchors(self.frame_indices, self.anchors) + self.offsets - points
        displacements *= self.fractions[:, None]
        self._limit_reach(person, displacements)
        segments = self.parts // 2
        weights = _ANCHOR_WEIGHTS[segments] * self.weights
        relative_errors = np.linalg.norm(displacements, axis=1) / _MAX_ANCHOR_ERROR
        weights /= np.where(segments == Segment.HAND, 1, relative_errors.clip(1))
        stiffness = weights[:, None, None] * np.eye(3)
        return Pulls(self.frame_indices, person.skin.joints[self.samples], points, displacements, stiffness)

    def build_surface_pulls(self, person: PosedSkin, obstacle: Obstacle, *, only_touching_hands: bool) -> Pulls:
        """Pull each touching part of the character `person` onto `obstacle`, and push every part out of it."""
        skin = person.skin
        gap_weights = _GAP_WEIGHTS.repeat(2) * np.interp(self.source_gaps, _CONTACT_RANGE, (1, 0)) ** 2
        max_distances = np.where(gap_weights > 0, _MAX_BODY_GAP, 1e-6) * (not only_touching_hands)
        max_distances[:, :2][gap_weights[:, :2] > 0] = _MAX_HAND_GAP
        max_distances = max_distances[:, skin.probe_parts] * _compute_probe_mask(skin, len(gap_weights), self.fps)
        proximity = obstacle.find_nearest(person.probes, max_distances)
        parts = skin.probe_parts[proximity.point_indices]
        group_indices = frame_indices, _ = proximity.frame_indices, parts
        groups = frame_indices * PART_COUNT + parts
        gaps = np.full(gap_weights.shape, np.inf)
        np.minimum.at(gaps, group_indices, proximity.distances)
        gaps = gaps[group_indices]
        # The nearest probes share the pull, because the single nearest one would change abruptly between frames.
        weights = np.exp((gaps - proximity.distances) / _SOFT_MINIMUM_WIDTH)
        weights *= gap_weights[group_indices] / _sum_by_group(groups, weights)
        displacements = (self.source_gaps[group_indices] - _GAP_REDUCTION).clip(0, _CONTACT_RANGE[1]) - gaps
        # The sign of a distance between two thin hands is unreliable, so they are never pushed apart.
        is_between_hands = (parts // 2 == Segment.HAND) & (proximity.segments == Segment.HAND)
        is_pushed = (proximity.distances < -_ALLOWED_DEPTH) & ~is_between_hands
        weights[is_between_hands & (gaps < 0)] = 0
        push_weights = is_pushed * _PENETRATION_WEIGHTS[parts // 2] / np.sqrt(_sum_by_group(groups, is_pushed).clip(1))
        total_weights = weights + push_weights
        displacements = weights * displacements - push_weights * proximity.distances
        fractions = _compute_fractions(parts // 2, proximity.segments)
        mask = (total_weights > 0.02) & (fractions > 0)
        normals = proximity.normals[mask]
        probes = proximity.point_indices[mask]
        return Pulls(
            frame_indices[mask],
            skin.joints[skin.probe_samples[probes]],
            person.probes[frame_indices[mask], probes],
            (fractions[mask] * displacements[mask] / total_weights[mask])[:, None] * normals,
            total_weights[mask, None, None] * normals[:, :, None] * normals[:, None],
        )

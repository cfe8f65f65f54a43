"""The trajectories that the solver tracks: the warped clip, with smooth reaches, replanted feet and kept grips."""

from collections import defaultdict
from dataclasses import dataclass, replace

import numpy as np
import torch
from jaxtyping import Bool, Float

from hhi_core.constraints.blending import BLEND_SECONDS
from hhi_core.constraints.constraint_set import ConstraintSet
from hhi_core.constraints.footsteps import replant_feet
from hhi_core.constraints.interpolation import spread_offsets
from hhi_core.constraints.points import get_body_joint, motion_to_points
from hhi_core.constraints.terms import LOOP_FRAMES, DirectionTerm, compute_seam_offsets
from hhi_core.geometry.surface import surface_of
from hhi_core.motion import BODY_JOINT_COUNT, FOOT_JOINTS, WRIST_JOINTS, Motion
from hhi_core.refinement.feet import compute_foot_contact_weights, compute_foot_lock_targets

GripWeights = Float[np.ndarray, "objects people frames 2"]

_TRACKING_WEIGHT = 0.7
_REACH_WEIGHT = 4000.0
_REACH_SECONDS_PER_METRE = 0.35
_SWING_WEIGHT = 20.0
_LOCK_WEIGHT = 200.0
# The floor penalty determines the height of the sole more accurately than the targets of the feet do.
_VERTICAL_LOCK_FRACTION = 0.15
# A wrist's grip weight is 1 below the first of these distances from an object, in metres, and 0 above the second.
_GRIP_DISTANCES = (0.13, 0.25)
# A foot moves as a whole, so the offsets of a toe are those of its ankle.
_ANKLES = dict(zip(FOOT_JOINTS[1::2], FOOT_JOINTS[::2], strict=True))


@dataclass(frozen=True, eq=False)
class TrackingTargets:
    """The target position of each body joint in each frame, and its horizontal and vertical weights."""

    positions: Float[np.ndarray, "people frames 22 3"]
    weights: Float[np.ndarray, "people frames 22"]
    vertical_weights: Float[np.ndarray, "people frames 22"]
    stance_mask: Bool[np.ndarray, "people frames 4"]


def compute_grip_weights(motion: Motion) -> GripWeights:
    """Return the confidence, from 0 to 1, that each wrist of `motion` holds each of its objects."""
    distances = [
        [
            surface_of(rigid_object.mesh).query(rigid_object.to_local(joints[:, WRIST_JOINTS]))[0]
            for joints in motion.joints
        ]
        for rigid_object in motion.objects
    ]
    return np.interp(np.reshape(distances, (-1, motion.num_people, motion.num_frames, 2)), _GRIP_DISTANCES, (1, 0))


def _collect_reaches(motion: Motion, constraints: ConstraintSet) -> dict[tuple[int, int], list[tuple[np.ndarray, ...]]]:
    """Return the frames and remaining offsets of the terms on single joints, by person and body joint."""
    points = motion_to_points(motion)
    reaches = defaultdict(list)
    for term in constraints.terms:
        # Paths and whole poses have been met by the warp and the blend.
        if term.joints_per_pose > 1 or isinstance(term, DirectionTerm) or not term.axis_mask[1]:
            continue
        offsets = (term.compute_offsets(points)[0] * term.fractions[:, None]).numpy()
        for body, joint_index in sorted({*zip(term.bodies.tolist(), term.joints.tolist(), strict=True)}):
            point_mask = ((term.bodies == body) & (term.joints == joint_index)).numpy()
            if body < motion.num_people:
                reaches[body, _ANKLES.get(joint_index, get_body_joint(joint_index))].append(
                    (term.frames.numpy()[point_mask], offsets[point_mask])
                )
    return reaches


def _plant_feet(
    source_motion: Motion,
    person_index: int,
    joints: Float[np.ndarray, "frames 22 3"],
    pinned_mask: Bool[np.ndarray, "2 frames"],
    is_loop: bool,
) -> tuple[Float[np.ndarray, "frames 4 3"], Float[np.ndarray, "frames 4"]]:
    """Return targets and contact weights for the feet of `joints`, a corrected person of `source_motion`."""
    person = source_motion.select(person_index)
    # A foot is in stance if it is low after the correction, and was slow before it.
    person_joints = person.joints.copy()
    person_joints[0][:, FOOT_JOINTS, 1] = joints[:, FOOT_JOINTS, 1]
    contact_weights = compute_foot_contact_weights(replace(person, joints=person_joints), 0)
    seam_frames = np.mod(LOOP_FRAMES, person.num_frames)
    seam_mask = np.isin(np.arange(person.num_frames), seam_frames) & is_loop
    planted_positions = replant_feet(joints[:, FOOT_JOINTS], contact_weights, pinned_mask | seam_mask, person.fps)
    person_joints[0][:, FOOT_JOINTS] = planted_positions
    person = replace(person, joints=person_joints)
    positions = compute_foot_lock_targets(person, 0, use_speed_only=False)
    decay_frames = BLEND_SECONDS * person.fps
    if is_loop:
        seam_offsets = compute_seam_offsets(torch.from_numpy(positions - planted_positions)[seam_frames]).numpy()
        positions += spread_offsets(seam_frames, seam_offsets / 2, person.num_frames, decay_frames)
    for side, foot_slice in enumerate((slice(0, 2), slice(2, 4))):
        if len(frames := np.flatnonzero(pinned_mask[side])):
            offsets = (planted_positions - positions)[frames, foot_slice]
            positions[:, foot_slice] += spread_offsets(frames, offsets, person.num_frames, decay_frames)
    return positions, compute_foot_contact_weights(person, 0)


def build_tracking_targets(
    source_motion: Motion,
    motion: Motion,
    constraints: ConstraintSet,
    pinned_mask: Bool[np.ndarray, "people frames"],
    grip_weights: GripWeights,
) -> TrackingTargets:
    """Return the targets for `motion`, which is `source_motion` after the warp. Poses in `pinned_mask` are kept."""
    positions = motion.joints[:, :, :BODY_JOINT_COUNT].astype(np.float64)
    weights = np.full(positions.shape[:-1], _TRACKING_WEIGHT)
    for source_object, rigid_object, object_grips in zip(
        source_motion.objects, motion.objects, grip_weights, strict=True
    ):
        grips = object_grips * ~pinned_mask[..., None]
        grip_positions = [
            rigid_object.to_world(source_object.to_local(joints[:, WRIST_JOINTS])) for joints in source_motion.joints
        ]
        positions[:, :, WRIST_JOINTS] += grips[..., None] * (grip_positions - positions[:, :, WRIST_JOINTS])
        weights[:, :, WRIST_JOINTS] += _LOCK_WEIGHT * grips

    pinned_feet = pinned_mask[:, None].repeat(2, axis=1)
    for (person_index, joint_index), reaches in _collect_reaches(motion, constraints).items():
        frames, offsets = map(np.concatenate, zip(*reaches, strict=True))
        pinned_frames = np.setdiff1d(np.flatnonzero(pinned_mask[person_index]), frames)
        # The fourth channel is the weight of the reach, which decays with it.
        known_values = np.pad(np.c_[offsets, np.ones(len(offsets))], [(0, len(pinned_frames)), (0, 0)])
        decay_seconds = max(BLEND_SECONDS, _REACH_SECONDS_PER_METRE * np.linalg.norm(offsets, axis=1).max())
        reach = spread_offsets(
            np.r_[frames, pinned_frames], known_values, motion.num_frames, decay_seconds * motion.fps
        )
        positions[person_index, :, joint_index] += reach[:, :3]
        weights[person_index, :, joint_index] += _REACH_WEIGHT * reach[:, 3].clip(0, 1) ** 5
        for side, (toe, ankle) in enumerate(_ANKLES.items()):
            if ankle == joint_index:
                positions[person_index, :, toe] += reach[:, :3]
                pinned_feet[person_index, side, frames] = True

    vertical_weights = weights.copy()
    stance_mask = np.zeros((*weights.shape[:2], len(FOOT_JOINTS)), dtype=bool)
    for person_index in range(motion.num_people):
        person_positions = positions[person_index]
        person_positions[:, FOOT_JOINTS], contact_weights = _plant_feet(
            source_motion, person_index, person_positions, pinned_feet[person_index], constraints.is_loop
        )
        lock_weights = _LOCK_WEIGHT * contact_weights
        weights[person_index][:, FOOT_JOINTS] += _SWING_WEIGHT + lock_weights
        vertical_weights[person_index][:, FOOT_JOINTS] += _SWING_WEIGHT + _VERTICAL_LOCK_FRACTION * lock_weights
        stance_mask[person_index] = contact_weights > 0.5
    return TrackingTargets(positions, weights, vertical_weights, stance_mask)

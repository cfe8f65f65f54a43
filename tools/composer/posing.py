"""Closed-form pose edits, which bring a track near its targets so that the solver needs only a few steps."""

from collections.abc import Sequence
from dataclasses import replace

import numpy as np
from jaxtyping import Float, Int
from scipy.ndimage import gaussian_filter1d, maximum_filter1d
from scipy.spatial.transform import Rotation

from hhi_core.motion import JOINT_INDEX, X_AXIS, Y_AXIS, Z_AXIS, compute_swing_rotation, normalize_vectors
from hhi_core.motion.rotations import compute_alignment_rotation, slerp
from hhi_core.motion.skeleton import BODY_SKELETON

from .keys import compute_key_weights, interpolate_trajectories, resolve_anchor, resolve_positions
from .recipes import TargetKey
from .tracks import ANKLE_JOINTS, REST_JOINTS, Times, Track, build_yaw_rotations

LIMB_END_NAMES = ("left_ankle", "right_ankle", "left_wrist", "right_wrist")
_JOINT_GROUPS = {"spine": ("spine1", "spine2", "spine3"), "head": ("neck", "head")}
_MAX_GAZE_YAW = np.radians(65)
_MAX_GAZE_PITCH = np.radians(35)
_MAX_EXTENSION = 0.995

Vectors = Float[np.ndarray, "frames 3"]


def apply_bend(track: Track, name: str, angles: Vectors) -> Track:
    """Add the pitch, yaw and roll `angles`, in degrees, to the joint or joint group `name`."""
    joint_indices = [JOINT_INDEX[joint_name] for joint_name in _JOINT_GROUPS.get(name, (name,))]
    bend = Rotation.from_euler("YXZ", angles[:, [1, 0, 2]] / len(joint_indices), degrees=True).as_matrix()
    rotations = track.rotations.copy()
    rotations[:, joint_indices] = rotations[:, joint_indices] @ bend[:, None]
    return replace(track, rotations=rotations)


def apply_gaze(track: Track, target_positions: Vectors, weights: Float[np.ndarray, " frames"]) -> Track:
    """Turn the neck and head towards `target_positions`. The turn fades out for a target behind the person."""
    neck, head = JOINT_INDEX["neck"], JOINT_INDEX["head"]
    x, y, z = np.vecmat(target_positions - track.joints[:, head], track.world_rotations[:, JOINT_INDEX["spine3"]]).T
    yaw = np.arctan2(x, z)
    pitch = np.arctan2(-y, np.hypot(x, z)).clip(-_MAX_GAZE_PITCH, _MAX_GAZE_PITCH)
    weights = weights * np.interp(np.abs(yaw), np.radians([130, 170]), [1, 0])
    angles = np.stack([yaw.clip(-_MAX_GAZE_YAW, _MAX_GAZE_YAW), pitch], axis=-1)
    half_rotations = Rotation.from_euler("YX", angles / 2).as_matrix()
    rotations = track.rotations.copy()
    rotations[:, [neck, head]] = slerp(rotations[:, [neck, head]], half_rotations[:, None], weights[:, None])
    return replace(track, rotations=rotations)


def _get_limb_joints(end_index: int) -> list[int]:
    """Return the parent of the limb's base, its base (hip or shoulder), its middle joint and `end_index`."""
    return BODY_SKELETON.get_kinematic_chain(end_index)[-4:]


def _compute_pole(track: Track, end_index: int, target_positions: Vectors) -> Vectors:
    """Return the direction of the knee or elbow after the smallest swing of the limb to `target_positions`."""
    _, base_index, middle_index, _ = _get_limb_joints(end_index)
    base, middle, end = track.joints[:, [base_index, middle_index, end_index]].swapaxes(0, 1)
    # A straight limb has no bend plane, so the anatomical direction is added.
    anatomical_pole = track.world_rotations[:, base_index] @ (Z_AXIS if end_index in ANKLE_JOINTS else -Z_AXIS)
    pole = middle - base + 0.1 * anatomical_pole
    axis = normalize_vectors(end - base)
    pole = normalize_vectors(pole - np.vecdot(pole, axis)[:, None] * axis)
    return np.matvec(compute_swing_rotation(axis, target_positions - base), pole)


def solve_limb(track: Track, end_index: int, target_positions: Vectors, poles: Vectors) -> Track:
    """Return `track` with the wrist or ankle `end_index` nearest to `target_positions`, by two-bone IK."""
    parent_index, base_index, middle_index, _ = _get_limb_joints(end_index)
    base, middle, end = track.joints[:, [base_index, middle_index, end_index]].swapaxes(0, 1)
    upper_length, lower_length = np.linalg.norm([middle[0] - base[0], end[0] - middle[0]], axis=-1)
    axis = normalize_vectors(target_positions - base)
    distances = np.linalg.norm(target_positions - base, axis=-1, keepdims=True)
    distances = distances.clip(
        0.1,
        np.maximum(np.linalg.norm(end - base, axis=-1, keepdims=True), _MAX_EXTENSION * (upper_length + lower_length)),
    )
    normal = normalize_vectors(np.cross(axis, poles))
    axial_lengths = (distances**2 + upper_length**2 - lower_length**2) / (2 * distances)
    upper_bone = axial_lengths * axis + np.sqrt((upper_length**2 - axial_lengths**2).clip(0)) * np.cross(normal, axis)

    old_normal = np.cross(end - base, _compute_pole(track, end_index, end))
    upper_rotations = compute_alignment_rotation((middle - base, old_normal), (upper_bone, normal))
    lower_rotations = compute_alignment_rotation((end - middle, old_normal), (distances * axis - upper_bone, normal))
    upper_rotations = upper_rotations @ track.world_rotations[:, base_index]
    rotations = track.rotations.copy()
    rotations[:, base_index] = track.world_rotations[:, parent_index].mT @ upper_rotations
    rotations[:, middle_index] = upper_rotations.mT @ lower_rotations @ track.world_rotations[:, middle_index]
    return replace(track, rotations=rotations)


def _set_world_rotation(track: Track, joint_index: int, world_rotations: Float[np.ndarray, "frames 3 3"]) -> Track:
    rotations = track.rotations.copy()
    rotations[:, joint_index] = track.world_rotations[:, BODY_SKELETON.parents[joint_index]].mT @ world_rotations
    return replace(track, rotations=rotations)


def lower_pelvis(track: Track, ankle_positions: Float[np.ndarray, "frames 2 3"]) -> Track:
    """Lower the pelvis by the smooth, minimal amount with which both legs reach `ankle_positions`."""
    hip_indices = [_get_limb_joints(ankle_index)[1] for ankle_index in ANKLE_JOINTS]
    leg_length = np.linalg.norm(REST_JOINTS[hip_indices[0]] - REST_JOINTS[ANKLE_JOINTS[0]])
    x, y, z = np.moveaxis(track.joints[:, hip_indices] - ankle_positions, -1, 0)
    excess_heights = (y - np.sqrt((leg_length**2 - x**2 - z**2).clip(0))).max(axis=1).clip(0, 0.2)
    drops = gaussian_filter1d(maximum_filter1d(excess_heights, 7), 2)
    return track.transform(np.eye(3), -drops[:, None] * Y_AXIS)


def plant_feet(
    track: Track, positions: Float[np.ndarray, "frames 2 3"], rotations: Float[np.ndarray, "frames 2 3 3"]
) -> Track:
    """Return `track` with its ankles at the world `positions` and `rotations`."""
    for side_index, ankle_index in enumerate(ANKLE_JOINTS):
        poles = _compute_pole(track, ankle_index, positions[:, side_index])
        track = solve_limb(track, ankle_index, positions[:, side_index], poles)
        track = _set_world_rotation(track, ankle_index, rotations[:, side_index])
    return track


def _clamp_frames_to_key(key: TargetKey, times: Times) -> Int[np.ndarray, " frames"]:
    """Return, for each of `times`, the index of the nearest frame within the range of `key`."""
    first_index, last_index = np.searchsorted(times[:-1], [key.frames[0], key.frames[-1]])
    return np.arange(len(times)).clip(first_index, last_index)


def _orient_hand(track: Track, partner: Track, name: str, keys: Sequence[TargetKey], times: Times) -> Track:
    """Return `track` with the wrist `name` rotated to the `palm` and `fingers` directions of `keys`."""
    wrist_index = JOINT_INDEX[name]
    rest_directions = (X_AXIS if name.startswith("left") else -X_AXIS, -Y_AXIS)
    forearm_rotations = track.world_rotations[:, BODY_SKELETON.parents[wrist_index]]
    key_rotvecs = []
    for key in keys:
        local_rotations = track.rotations[:, wrist_index]
        if key.palm is not None:
            axes = resolve_anchor(key.anchor, track, partner)[0]
            fingers = forearm_rotations @ rest_directions[0] if key.fingers is None else axes @ key.fingers
            # The palm's direction takes priority over the fingers'.
            world_rotations = compute_alignment_rotation(rest_directions[::-1], (axes @ key.palm, fingers))
            # The rotation is sampled at the key's own frames, because it may be out of range at the others.
            local_rotations = (forearm_rotations.mT @ world_rotations)[_clamp_frames_to_key(key, times)]
        key_rotvecs.append(Rotation.from_matrix(local_rotations).as_rotvec())
    rotations = track.rotations.copy()
    rotations[:, wrist_index] = Rotation.from_rotvec(interpolate_trajectories(keys, key_rotvecs, times)).as_matrix()
    return replace(track, rotations=rotations)


def pose_limb(
    track: Track, partner: Track, name: str, keys: Sequence[TargetKey], times: Times
) -> tuple[Track, Vectors]:
    """Return `track` with the limb that ends at the joint `name` following `keys`, and that joint's targets."""
    end_index = JOINT_INDEX[name]
    base_positions = track.joints[:, _get_limb_joints(end_index)[1]]
    key_channels = []
    for key, positions in zip(keys, resolve_positions(keys, track.joints[:, end_index], track, partner), strict=True):
        # Outside its frames, a key's anchor may be far away, so its offset from the limb's base is held constant.
        frame_indices = np.arange(len(times)) if key.position is None else _clamp_frames_to_key(key, times)
        axes = build_yaw_rotations(track.headings)
        poles = _compute_pole(track, end_index, positions) if key.pole is None else axes @ key.pole
        offsets = np.vecmat(positions - base_positions, axes)
        channels = [offsets, normalize_vectors(np.vecmat(poles, axes)), np.linalg.norm(offsets, axis=-1, keepdims=True)]
        key_channels.append(np.hstack(channels)[frame_indices])
    offsets, poles, distances = np.split(interpolate_trajectories(keys, key_channels, times), [3, 6], axis=1)
    # The distance is interpolated separately, so that the joint moves on an arc around the limb's base.
    target_positions = base_positions + np.matvec(axes, normalize_vectors(offsets) * distances)
    posed_track = solve_limb(track, end_index, target_positions, np.matvec(axes, poles))
    if end_index in ANKLE_JOINTS:
        # A raised foot relaxes to its rest angle, and a foot on the floor keeps its world rotation.
        weights = compute_key_weights(keys, times) * np.interp(target_positions[:, 1], [0.1, 0.3], [0, 1])
        shin_rotations = posed_track.world_rotations[:, BODY_SKELETON.parents[end_index]]
        foot_rotations = slerp(track.world_rotations[:, end_index], shin_rotations, weights)
        return _set_world_rotation(posed_track, end_index, foot_rotations), target_positions
    return _orient_hand(posed_track, partner, name, keys, times), target_positions

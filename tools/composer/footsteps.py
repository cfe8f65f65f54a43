"""Move a standing person along a keyed path, and generate the footsteps."""

import numpy as np
from jaxtyping import Float

from hhi_core.motion import Y_AXIS

from .tracks import ANKLE_JOINTS, STEP_HEIGHT, Track, apply_smoothstep, build_yaw_rotations

_MIN_STEP_LENGTH = 0.04
# The distance in metres that counts as much as one radian of yaw when deciding whether to step.
_YAW_LEVER_ARM = 0.2


def _plan_footsteps(
    placements: Float[np.ndarray, "frames 2 4"], step_frames: int
) -> tuple[Float[np.ndarray, "frames 2 4"], Float[np.ndarray, "frames 2"]]:
    """Convert each foot's continuous `placements` (x, y, z, yaw) to alternating steps, and return the lifts too."""
    frame_count = len(placements)
    stepped_placements = np.repeat(placements[:1], frame_count, axis=0)
    lifts = np.zeros((frame_count, 2))
    metric = np.array([1, 1, 1, _YAW_LEVER_ARM])
    frame_index = 0
    foot_index = None
    while frame_index < frame_count:
        current_placements = stepped_placements[frame_index].copy()
        errors = (placements[min(frame_index + step_frames // 2, frame_count - 1)] - current_placements) * metric
        if foot_index is None or np.linalg.norm(errors[foot_index]) < _MIN_STEP_LENGTH:
            # The foot that is further along the direction of travel steps first, so that the legs do not cross.
            foot_index = int(np.argmax(np.vecdot(current_placements[:, :3], errors[:, :3].mean(axis=0))))
            foot_index ^= bool(np.linalg.norm(errors[foot_index]) < _MIN_STEP_LENGTH)
        if np.linalg.norm(errors[foot_index]) < _MIN_STEP_LENGTH:
            frame_index += 1
            foot_index = None
            continue
        # The foot lands where the body will be in the middle of the following stance phase.
        landing = placements[min(frame_index + 3 * step_frames // 2, frame_count - 1), foot_index]
        displacement = landing - current_placements[foot_index]
        fractions = (np.arange(1, frame_count - frame_index + 1) / step_frames).clip(max=1)
        stepped_placements[frame_index:, foot_index] += apply_smoothstep(1.1 * fractions - 0.05)[:, None] * displacement
        lift_height = min(STEP_HEIGHT, 0.03 + np.linalg.norm(displacement * metric) / 4)
        lifts[frame_index:, foot_index] += lift_height * np.sin(np.pi * fractions)
        frame_index += step_frames
        foot_index = 1 - foot_index
    return stepped_placements, lifts


def follow_path(
    track: Track,
    translations: Float[np.ndarray, "frames 3"],
    yaw_radians: Float[np.ndarray, " frames"],
    step_frames: int,
) -> tuple[Track, Float[np.ndarray, "frames 2 3"], Float[np.ndarray, "frames 2 3 3"]]:
    """Return `track` moved by `translations` and turned about its pelvis, and the ankles' positions and rotations."""
    rotations = build_yaw_rotations(yaw_radians)
    moved_track = track.transform(
        rotations, track.root_positions - np.matvec(rotations, track.root_positions) + translations
    )
    ankle_positions = track.joints[:, ANKLE_JOINTS]
    # The stance is constant, so that the source's own foot motion triggers no step.
    stance_offsets = (ankle_positions - track.root_positions[:, None])[len(track) // 2]
    positions = translations[:, None] + np.matvec(rotations[:, None], stance_offsets)
    placements, lifts = _plan_footsteps(np.dstack([positions, np.tile(yaw_radians[:, None], 2)]), step_frames)
    return (
        moved_track,
        ankle_positions + placements[..., :3] - stance_offsets + (lifts + track.foot_lifts)[..., None] * Y_AXIS,
        build_yaw_rotations(placements[..., 3]) @ track.world_rotations[:, ANKLE_JOINTS],
    )

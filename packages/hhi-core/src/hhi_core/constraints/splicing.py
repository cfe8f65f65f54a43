"""Keep some poses of a clip exactly while the others are generated."""

from dataclasses import replace

import numpy as np
from jaxtyping import Bool

from hhi_core.constraints.blending import motion_to_pose_tracks, pose_tracks_to_motion
from hhi_core.constraints.loading import CONSTRAINT_FPS
from hhi_core.constraints.types import Keyframe
from hhi_core.motion import Motion

PoseMask = Bool[np.ndarray, "people frames"]


def build_keyframes(motion: Motion, pose_mask: PoseMask) -> list[Keyframe]:
    """Return a keyframe for each person of `motion` who has poses in `pose_mask`, which holds them to those poses."""
    frames = np.arange(round(motion.seconds * CONSTRAINT_FPS))
    source_indices = np.rint(frames * motion.fps / CONSTRAINT_FPS).astype(int).clip(max=motion.num_frames - 1)
    return [
        Keyframe(motion=motion.select(person_index), frames=frames[frame_mask].tolist(), people=[person_index])
        for person_index, frame_mask in enumerate(pose_mask[:, source_indices])
        if frame_mask.any()
    ]


def copy_poses(motion: Motion, source_motion: Motion, pose_mask: PoseMask) -> Motion:
    """Return `motion` with the exact poses of `source_motion` where `pose_mask` is true."""
    return replace(
        motion,
        joints=np.where(pose_mask[..., None, None], source_motion.joints, motion.joints),
        rotations=np.where(pose_mask[..., None, None, None], source_motion.rotations, motion.rotations),
    )


def splice_poses(generated_motion: Motion, given_motion: Motion, pose_mask: PoseMask) -> Motion:
    """Return `given_motion` where `pose_mask` is true, and elsewhere `generated_motion`, blended into it."""
    tracks = motion_to_pose_tracks(generated_motion)
    for track, given_track, frame_mask in zip(tracks, motion_to_pose_tracks(given_motion), pose_mask, strict=True):
        if frame_mask.any():
            track.blend_to_poses(
                np.flatnonzero(frame_mask), given_track.offsets[frame_mask], given_track.rotations[frame_mask]
            )
    # A person who is generated in every frame has the generated body.
    rest_joints = np.where(pose_mask.any(axis=1)[:, None, None], given_motion.rest_joints, generated_motion.rest_joints)
    shapes = [
        shape if frame_mask.any() else None for shape, frame_mask in zip(given_motion.shapes, pose_mask, strict=True)
    ]
    template = replace(given_motion, rest_joints=rest_joints, shapes=shapes)
    return copy_poses(pose_tracks_to_motion(tracks, template), given_motion, pose_mask)

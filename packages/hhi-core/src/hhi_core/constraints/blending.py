"""Blend a clip into given poses and across the seam of a loop, in the space of joint rotations."""

from collections.abc import Collection, Sequence
from dataclasses import replace

import numpy as np
import torch
from jaxtyping import Float, Int
from scipy.spatial.transform import Rotation

from hhi_core.constraints.interpolation import spread_offsets
from hhi_core.constraints.terms import LOOP_FRAMES, compute_seam_offsets
from hhi_core.motion import Motion, RigidObject, rotmat_to_scipy_rotation

BLEND_SECONDS = 0.2
"""The time constant with which a correction decays on both sides of its frames."""


class PoseTrack:
    """The local offsets and rotations of a person's joints, or an object's pose as one joint, edited in place."""

    def __init__(
        self,
        offsets: Float[np.ndarray, "frames joints 3"],
        rotations: Float[np.ndarray, "frames joints 3 3"],
        fps: float,
    ) -> None:
        self.offsets = offsets.astype(np.float64)
        self.rotations = rotations.astype(np.float64)
        self._decay_frames = BLEND_SECONDS * fps

    def blend_to_poses(
        self,
        frames: Int[np.ndarray, " poses"],
        offsets: Float[np.ndarray, "poses joints 3"],
        rotations: Float[np.ndarray, "poses joints 3 3"],
    ) -> None:
        """Set `frames` to `offsets` and `rotations`, and fade the change out of the neighboring frames."""
        rotvecs = rotmat_to_scipy_rotation(rotations @ self.rotations[frames].mT).as_rotvec()
        changes = np.stack([offsets - self.offsets[frames], rotvecs], axis=1)
        changes = spread_offsets(frames, changes, len(self.offsets), self._decay_frames)
        self.offsets += changes[:, 0]
        self.rotations = Rotation.from_rotvec(changes[:, 1]).as_matrix() @ self.rotations

    def close_loop(self, travel: Float[np.ndarray, " 3"], pinned_frames: Collection[int]) -> None:
        """Make the first frame, shifted by `travel`, continue the last. The poses of `pinned_frames` are kept."""
        frames = np.mod(LOOP_FRAMES, len(self.offsets))
        rotvecs = rotmat_to_scipy_rotation(self.rotations[frames] @ self.rotations[0].mT).as_rotvec()
        seam_values = np.stack([self.offsets[frames], rotvecs], axis=1)
        seam_values[2:, 0, 0] += travel
        # Each side of the seam corrects half of the gap, or all of it if only the other side is pinned.
        end_fraction = (1 + (frames[2] in pinned_frames) - (frames[1] in pinned_frames)) / 2
        fractions = np.repeat([end_fraction, 1 - end_fraction], 2) * ~np.isin(frames, list(pinned_frames))
        changes = fractions[:, None, None, None] * compute_seam_offsets(torch.from_numpy(seam_values)).numpy()
        other_frames = np.setdiff1d(list(pinned_frames), frames).astype(int)
        seam_rotations = Rotation.from_rotvec(rotvecs + changes[:, 1]).as_matrix() @ self.rotations[0]
        self.blend_to_poses(
            np.concatenate([frames, other_frames]),
            np.concatenate([self.offsets[frames] + changes[:, 0], self.offsets[other_frames]]),
            np.concatenate([seam_rotations, self.rotations[other_frames]]),
        )


def motion_to_pose_tracks(motion: Motion) -> list[PoseTrack]:
    """Return a track for each person of `motion`, and then for each object."""
    offsets = motion.skeleton.compute_local_offsets(motion.joints, motion.world_rotations)
    return [
        *(PoseTrack(*person_arrays, motion.fps) for person_arrays in zip(offsets, motion.rotations, strict=True)),
        *(
            PoseTrack(rigid_object.world_centers[:, None], rigid_object.rotations[:, None], motion.fps)
            for rigid_object in motion.objects
        ),
    ]


def _pose_track_to_object(track: PoseTrack, template: RigidObject) -> RigidObject:
    rotations = track.rotations[:, 0]
    return replace(template, positions=track.offsets[:, 0] - rotations @ template.local_center, rotations=rotations)


def pose_tracks_to_motion(tracks: Sequence[PoseTrack], template: Motion) -> Motion:
    """Return `template` with the poses of `tracks`. This inverts `motion_to_pose_tracks`."""
    person_tracks = tracks[: template.num_people]
    rotations = np.stack([track.rotations for track in person_tracks])
    offsets = np.stack([track.offsets for track in person_tracks])
    joints = template.skeleton.compute_positions(offsets, template.skeleton.to_world(rotations))
    objects = [*map(_pose_track_to_object, tracks[template.num_people :], template.objects, strict=True)]
    return replace(template, joints=joints, rotations=rotations, objects=objects)

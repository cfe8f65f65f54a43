"""`Track`: one person's poses on the standard body, and the functions that cut, resample and join them."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Self

import numpy as np
from jaxtyping import Float
from scipy.spatial.transform import Rotation

from hhi_core.motion import BODY_JOINT_COUNT, FOOT_JOINTS, JOINT_INDEX, Y_AXIS, load_standard_rest_joints
from hhi_core.motion.rotations import slerp
from hhi_core.motion.skeleton import BODY_SKELETON

from .recipes import Layer, Segment
from .sources import Sources

REST_JOINTS = load_standard_rest_joints()[:BODY_JOINT_COUNT]
ANKLE_JOINTS = [JOINT_INDEX["left_ankle"], JOINT_INDEX["right_ankle"]]
HORIZONTAL_MASK = 1 - Y_AXIS
STEP_HEIGHT = 0.07
_REST_OFFSETS = BODY_SKELETON.compute_offsets(REST_JOINTS)

Times = Float[np.ndarray, " frames"]


def build_yaw_rotations(yaw_radians: Float[np.ndarray, "*batch"] | float) -> Float[np.ndarray, "*batch 3 3"]:
    """Return the rotations about the vertical axis by `yaw_radians`."""
    return Rotation.from_rotvec(np.asarray(yaw_radians)[..., None] * Y_AXIS).as_matrix()


def apply_smoothstep(fractions: Float[np.ndarray, "*batch"]) -> Float[np.ndarray, "*batch"]:
    """Return the cubic smoothstep of `fractions`, which are clamped to the range from 0 to 1."""
    fractions = fractions.clip(0, 1)
    return fractions**2 * (3 - 2 * fractions)


@dataclass(frozen=True, eq=False)
class Track:
    """The poses of the 22 body joints."""

    root_positions: Float[np.ndarray, "frames 3"]
    rotations: Float[np.ndarray, "frames 22 3 3"]
    """Parent-relative rotations."""
    foot_lifts: Float[np.ndarray, "frames 2"]
    """The height to add to each foot, so that it steps instead of sliding during a cross-fade."""

    def __len__(self) -> int:
        return len(self.root_positions)

    @cached_property
    def world_rotations(self) -> Float[np.ndarray, "frames 22 3 3"]:
        """The world rotation of each joint."""
        return BODY_SKELETON.to_world(self.rotations)

    @cached_property
    def joints(self) -> Float[np.ndarray, "frames 22 3"]:
        """The world position of each joint."""
        return BODY_SKELETON.compute_positions(_REST_OFFSETS, self.world_rotations) + self.root_positions[:, None]

    @cached_property
    def headings(self) -> Float[np.ndarray, " frames"]:
        """The yaw of the pelvis in radians, from its lateral axis, which stays horizontal when lying on the back."""
        return np.arctan2(-self.rotations[:, 0, 2, 0], self.rotations[:, 0, 0, 0])

    def transform(
        self, rotation: Float[np.ndarray, "*frames 3 3"], translation: Float[np.ndarray, "*#frames 3"]
    ) -> Self:
        """Return the track with every point x mapped to `rotation @ x + translation`."""
        rotations = self.rotations.copy()
        rotations[:, 0] = rotation @ rotations[:, 0]
        return replace(self, root_positions=np.matvec(rotation, self.root_positions) + translation, rotations=rotations)

    def sample(self, times: Times) -> Track:
        """Return the poses at the fractional frame indices `times`, which are clamped to the track."""
        times = times.clip(0, len(self) - 1)
        previous_indices = times.astype(int)
        previous_poses = self.select_frames(previous_indices)
        if (times == previous_indices).all():
            return previous_poses
        return previous_poses.blend(self.select_frames(np.ceil(times).astype(int)), times - previous_indices)

    def select_frames(self, indices: np.ndarray | slice) -> Track:
        """Return the frames `indices`."""
        return Track(self.root_positions[indices], self.rotations[indices], self.foot_lifts[indices])

    def blend(self, other: Track, weights: Float[np.ndarray, " frames"]) -> Track:
        """Interpolate from this track (`weights` 0) to `other` (1)."""
        weights = weights[:, None]
        return Track(
            self.root_positions + weights * (other.root_positions - self.root_positions),
            slerp(self.rotations, other.rotations, weights),
            self.foot_lifts + weights * (other.foot_lifts - self.foot_lifts),
        )


def _concatenate_tracks(tracks: Sequence[Track]) -> Track:
    return Track(
        np.concatenate([track.root_positions for track in tracks]),
        np.concatenate([track.rotations for track in tracks]),
        np.concatenate([track.foot_lifts for track in tracks]),
    )


def _measure_leg_length(rest_joints: Float[np.ndarray, "joints 3"]) -> float:
    return float(np.linalg.norm(rest_joints[JOINT_INDEX["left_hip"]] - rest_joints[JOINT_INDEX["left_ankle"]]))


def load_segment(segment: Segment, sources: Sources, generator: np.random.Generator) -> Track:
    """Return `segment` on the standard body, with its root motion scaled by the ratio of the leg lengths."""
    clip_name = segment.clip if isinstance(segment.clip, str) else str(generator.choice(segment.clip))
    motion = sources.load_clip(clip_name, *sorted(segment.frames or ())).select(segment.person)
    motion = motion.mirror() if segment.mirror else motion
    scale = _measure_leg_length(REST_JOINTS) / _measure_leg_length(motion.rest_joints[0])
    rotations = motion.rotations[0, :, :BODY_JOINT_COUNT].astype(float)
    track = Track(scale * motion.joints[0, :, 0].astype(float), rotations, np.zeros((motion.num_frames, 2)))

    # The proportions differ, so the height is corrected to give the lowest joint the source's floor clearance.
    source_rest_heights = motion.rest_joints[0, :BODY_JOINT_COUNT, 1]
    foot_mask = np.isin(np.arange(BODY_JOINT_COUNT), FOOT_JOINTS)
    source_clearances = (motion.joints[0, :, :BODY_JOINT_COUNT, 1] - foot_mask * source_rest_heights).min(axis=1)
    clearances = (track.joints[..., 1] - foot_mask * REST_JOINTS[:, 1]).min(axis=1)
    track = track.transform(np.eye(3), np.median(scale * source_clearances - clearances) * Y_AXIS)

    if segment.frames and segment.frames[0] > segment.frames[1]:
        track = track.select_frames(slice(None, None, -1))
    cycle_displacement = (track.root_positions[-1] - track.root_positions[0]) * HORIZONTAL_MASK
    cycles = [track.transform(np.eye(3), index * cycle_displacement) for index in range(segment.repeat)]
    track = _concatenate_tracks([*(cycle.select_frames(slice(-1)) for cycle in cycles[:-1]), cycles[-1]])
    return track.sample(np.arange(0, len(track) - 0.999, segment.speed))


def _join_tracks(first: Track, second: Track, segment: Segment) -> Track:
    """Cross-fade to `second`, the track of `segment`, which is moved so that the slower foot stays in position."""
    blend_frames = max(min(segment.blend, len(first), len(second)), 1)
    outgoing = first.select_frames(slice(len(first) - blend_frames, None))
    middle_frame = blend_frames // 2
    heading_difference = outgoing.headings[middle_frame] - second.headings[middle_frame]
    rotation = build_yaw_rotations(segment.match_heading * heading_difference + np.radians(segment.turn))
    outgoing_ankles = outgoing.joints[:, ANKLE_JOINTS]
    incoming_ankles = second.joints[:blend_frames, ANKLE_JOINTS] @ rotation.T
    stance_index = (np.ptp(outgoing_ankles, axis=0) + np.ptp(incoming_ankles, axis=0)).sum(axis=-1).argmin()
    ankle_offsets = (outgoing_ankles - incoming_ankles)[middle_frame] * HORIZONTAL_MASK
    second = second.transform(rotation, ankle_offsets[stance_index])

    fractions = (np.arange(blend_frames) + 0.5) / blend_frames
    transition = outgoing.blend(second.select_frames(slice(blend_frames)), apply_smoothstep(fractions))
    lift_heights = np.minimum(np.linalg.norm(ankle_offsets - ankle_offsets[stance_index], axis=-1) / 2, STEP_HEIGHT)
    transition = replace(transition, foot_lifts=np.sin(np.pi * fractions)[:, None] * lift_heights)
    return _concatenate_tracks(
        [first.select_frames(slice(-blend_frames)), transition, second.select_frames(slice(blend_frames, None))]
    )


def chain_segments(
    segments: Sequence[Segment], sources: Sources, generator: np.random.Generator
) -> tuple[Track, float | None]:
    """Return the track of `segments` in sequence, and its frame of the first segment event, if there is one."""
    track = None
    event_frame = None
    for segment in segments:
        segment_track = load_segment(segment, sources, generator)
        track = segment_track if track is None else _join_tracks(track, segment_track, segment)
        if event_frame is None and segment.event is not None:
            start, stop = segment.frames or (0, np.inf)
            source_offset = segment.event - start if start < stop else start - 1 - segment.event
            event_frame = len(track) - len(segment_track) + source_offset / segment.speed
    assert track is not None, "segments is empty"
    return track, event_frame


def apply_layer(track: Track, times: Times, layer: Layer, layer_track: Track) -> Track:
    """Return `track`, which is sampled at `times`, with the joints of `layer` cross-faded to `layer_track`."""
    layer_times = times - layer.start
    # A layer that starts at frame 0 or earlier has no fade-in.
    fade_in_frames = layer_times if layer.start > 0 else np.inf
    weights = apply_smoothstep(np.minimum(fade_in_frames, len(layer_track) - 1 - layer_times) / layer.blend)
    root_indices = {JOINT_INDEX[name] for name in layer.joints}
    joint_mask = [bool(root_indices & {*BODY_SKELETON.get_kinematic_chain(index)}) for index in range(BODY_JOINT_COUNT)]
    layer_rotations = layer_track.sample(layer_times).rotations
    return replace(track, rotations=slerp(track.rotations, layer_rotations, weights[:, None] * joint_mask))

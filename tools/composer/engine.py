"""Compose clips from a recipe: chain and position the segments, apply the keys, solve, and filter."""

import zlib
from dataclasses import replace

import numpy as np
from jaxtyping import Float

from hhi_core.errors import InputError
from hhi_core.motion import JOINT_INDEX, STANDARD_SKELETON, Motion, load_standard_rest_joints

from .footsteps import follow_path
from .keys import compute_key_weights, interpolate_keys, interpolate_trajectories, resolve_positions
from .posing import LIMB_END_NAMES, apply_bend, apply_gaze, lower_pelvis, plant_feet, pose_limb
from .recipes import Prototype, Recipe, Role, VectorKeys
from .solving import ClipQuality, TargetTrajectory, solve_pair
from .sources import FPS, Sources
from .tracks import HORIZONTAL_MASK, Times, Track, apply_layer, build_yaw_rotations, chain_segments, load_segment

# The half-widths of the uniform random variations.
_TEMPO_VARIATION = 0.06
_DELAY_VARIATION_FRAMES = 1.0
_POSITION_VARIATION = 0.02
_HEADING_VARIATION_DEGREES = 3.0
_AMPLITUDE_VARIATION = 0.08
_MAX_ATTEMPTS_PER_CLIP = 3
_NEUTRAL_KEYS: VectorKeys = ((0, 0, 0, 0),)

FootPoses = tuple[Float[np.ndarray, "frames 2 3"], Float[np.ndarray, "frames 2 3 3"]]


def _position_track(track: Track, role: Role, event_index: int, generator: np.random.Generator) -> Track:
    """Move `track` rigidly, so that it has the position and heading of `role` in the frame `event_index`."""
    if role.position is None:
        return track
    if role.aim is None:
        heading = track.headings[event_index]
    else:
        x, _, z = (
            track.root_positions[-1] - track.root_positions[0]
            if role.aim == "travel"
            else track.joints[event_index, JOINT_INDEX[role.aim]] - track.root_positions[event_index]
        )
        heading = np.arctan2(x, z)
    target_heading = np.radians(role.heading + _HEADING_VARIATION_DEGREES * generator.uniform(-1, 1))
    rotation = build_yaw_rotations(target_heading - heading)
    position = np.insert(role.position + _POSITION_VARIATION * generator.uniform(-1, 1, 2), 1, 0)
    return track.transform(rotation, position - rotation @ track.root_positions[event_index] * HORIZONTAL_MASK)


def _build_root_motion(
    role: Role, event: int, times: Times, sources: Sources, generator: np.random.Generator
) -> tuple[Track, FootPoses]:
    """Return the track of `role` at `times` with its path and shift applied, and the poses that its feet must keep."""
    track, source_event = chain_segments(role.segments, sources, generator)
    track = track.sample(times if source_event is None else times - event + source_event)
    for layer in role.layers:
        track = apply_layer(track, times, layer, load_segment(layer, sources, generator))
    event_index = int(np.abs(times - event).argmin())
    track = _position_track(track, role, event_index, generator)

    axes = build_yaw_rotations(track.headings[event_index] if role.position is None else np.radians(role.heading))
    x, z, yaw_degrees = interpolate_keys(role.path or _NEUTRAL_KEYS, times).T
    translations = np.stack([x, np.zeros_like(x), z], axis=-1) @ axes.T
    track, *foot_poses = follow_path(track, translations, np.radians(yaw_degrees), role.step_frames)
    shifts = np.matvec(
        axes @ build_yaw_rotations(np.radians(yaw_degrees)), interpolate_keys(role.shift or _NEUTRAL_KEYS, times)
    )
    track = lower_pelvis(track.transform(np.eye(3), shifts), foot_poses[0])
    return track, (foot_poses[0], foot_poses[1])


def _pose_trunk(track: Track, partner: Track, role: Role, times: Times, amplitude: float) -> Track:
    """Apply the gaze of `role`, and its bends scaled by `amplitude`."""
    if role.gaze:
        gaze_keys = role.gaze if isinstance(role.gaze, tuple) else [(0, role.gaze)]
        track = apply_gaze(track, partner.joints[:, JOINT_INDEX["head"]], interpolate_keys(gaze_keys, times)[:, 0])
    for name, keys in role.bend.items():
        track = apply_bend(track, name, amplitude * interpolate_keys(keys, times))
    return track


def _interpolate_target(track: Track, partner: Track, role: Role, name: str, times: Times) -> np.ndarray:
    """Return the world positions that the keys of `role` give the joint `name` at `times`."""
    keys = role.targets[name]
    trajectories = resolve_positions(keys, track.joints[:, JOINT_INDEX[name]], track, partner)
    return interpolate_trajectories(keys, trajectories, times)


def _convert_to_motion(track: Track, finger_source: Motion) -> Motion:
    """Return `track` as a one-person clip with the finger pose of the first frame of `finger_source`."""
    rotations = np.repeat(finger_source.rotations[0, :1], len(track), axis=0)
    rotations[:, : track.rotations.shape[1]] = track.rotations
    rest_joints = load_standard_rest_joints()
    offsets = STANDARD_SKELETON.compute_offsets(rest_joints)
    joints = STANDARD_SKELETON.compute_positions(offsets, STANDARD_SKELETON.to_world(rotations))
    return Motion(
        STANDARD_SKELETON, (joints + track.root_positions[:, None])[None], rotations[None], rest_joints[None], FPS
    )


def compose_clip(prototype: Prototype, sources: Sources, generator: np.random.Generator) -> tuple[Motion, ClipQuality]:
    """Return one random variation of `prototype`, and its quality."""
    roles = prototype.actor, prototype.partner
    tempo = 1 + _TEMPO_VARIATION * generator.uniform(-1, 1)
    clip_times = tempo * np.arange(round(prototype.frames / tempo))
    role_times = [clip_times + _DELAY_VARIATION_FRAMES * generator.uniform(-1, 1) for _ in roles]
    timelines = list(enumerate(zip(roles, role_times, strict=True)))

    root_motions = [
        _build_root_motion(role, prototype.event, times, sources, generator) for _, (role, times) in timelines
    ]
    tracks = [track for track, _ in root_motions]
    for index, (role, times) in timelines:
        amplitude = 1 + _AMPLITUDE_VARIATION * generator.uniform(-1, 1)
        tracks[index] = _pose_trunk(tracks[index], tracks[1 - index], role, times, amplitude)
    for index, (role, times) in timelines:
        if "pelvis" in role.targets:
            root_positions = _interpolate_target(tracks[index], tracks[1 - index], role, "pelvis", times)
            tracks[index] = replace(tracks[index], root_positions=root_positions)
        tracks[index] = plant_feet(tracks[index], *root_motions[index][1])

    targets = [[], []]
    for index, (role, times) in timelines:
        for name, keys in role.targets.items():
            if name in LIMB_END_NAMES:
                tracks[index], positions = pose_limb(tracks[index], tracks[1 - index], name, keys, times)
            elif name == "pelvis":
                positions = tracks[index].root_positions
            else:
                positions = _interpolate_target(tracks[index], tracks[1 - index], role, name, times)
            targets[index].append(TargetTrajectory(JOINT_INDEX[name], positions, compute_key_weights(keys, times)))

    clip_name = prototype.actor.segments[0].clip
    finger_source = sources.load_clip(clip_name if isinstance(clip_name, str) else clip_name[0], 0, 1)
    motion, quality = solve_pair([_convert_to_motion(track, finger_source) for track in tracks], targets)
    return motion.mirror() if prototype.mirror and generator.random() < 0.5 else motion, quality


def is_acceptable(quality: ClipQuality, prototype: Prototype) -> bool:
    """Return whether `quality` is within all the limits of `prototype`."""
    return (
        quality.skating <= prototype.max_skating
        and quality.overlap <= prototype.max_overlap
        and quality.acceleration <= prototype.max_acceleration
    )


def compose_clips(recipe: Recipe, sources: Sources, seed: int = 0) -> list[Motion]:
    """Return `recipe.clip_count` clips within the quality limits, cycling through the prototypes.

    Raise `InputError` if too few attempts are acceptable.
    """
    generator = np.random.default_rng([seed, zlib.crc32(recipe.name.encode())])
    clips = []
    rejections = []
    for attempt_index in range(_MAX_ATTEMPTS_PER_CLIP * recipe.clip_count):
        prototype = recipe.prototypes[attempt_index % len(recipe.prototypes)]
        motion, quality = compose_clip(prototype, sources, generator)
        if not is_acceptable(quality, prototype):
            rejections.append(quality)
            continue
        clips.append(replace(motion, captions=recipe.captions, action=recipe.name))
        if len(clips) == recipe.clip_count:
            return clips
    raise InputError(
        f"recipe {recipe.name}: only {len(clips)} of {len(clips) + len(rejections)} attempts are within its limits "
        f"(last rejection: {rejections[-1]}); inspect it with composer.preview"
    )

"""Long training sequences, spliced from short clips of the same action or of different actions.

Captured clips are finite and contain no transition between captions. A model trained only on them ignores prompt
changes in a stream, and eventually stops moving. Horizontal positions are represented as complex numbers x + iz.
"""

from collections import defaultdict

import torch
from jaxtyping import Bool, Complex, Float, Int
from torch import Tensor

from hhi_core.augmentation import AugmentationConfig
from hhi_core.datasets import ClipTensorDataset
from hhi_core.features import POSITION_CHANNELS, Tracks, get_joint_positions
from hhi_core.motion import JOINT_INDEX

_CANDIDATE_COUNT = 16
_LOOP_FADE_FRAMES = 18
"""The length of a crossfade to a clip of the same action."""
_SWITCH_FADE_FRAMES = 30
"""The length of a crossfade to a clip of another action."""
_MATCH_FRAME_OFFSETS = (0, 6, 12)
"""The frames of a crossfade at which candidates are compared with the current sequence."""
_MAX_ENTRY_FRACTION = 0.5
"""A splice enters a clip within this fraction of its length, so that the clip's main action is not skipped."""
_MAX_SWITCH_ENTRY_FRACTION = 0.2
"""The same limit for a crossfade from another action, which is longer."""

ClipIndices = Int[Tensor, " batch"]


def _get_horizontal_positions(tracks: Tracks) -> Complex[Tensor, "*batch people frames 22"]:
    joints = get_joint_positions(tracks)
    return torch.complex(joints[..., 0], joints[..., 2])


def _replace_horizontal_positions(tracks: Tracks, positions: Complex[Tensor, "*batch people frames 22"]) -> Tracks:
    joints = torch.stack([positions.real, get_joint_positions(tracks)[..., 1], positions.imag], dim=-1)
    return torch.cat([joints.flatten(-2), tracks[..., POSITION_CHANNELS.stop :]], dim=-1)


def _fit_horizontal_transform(
    source_tracks: Tracks, target_tracks: Tracks
) -> tuple[Complex[Tensor, " *batch"], Complex[Tensor, " *batch"], Tensor]:
    """Return the horizontal rotation and translation that align `source_tracks` with `target_tracks`.

    The third result is the residual sum of squared joint distances, in m².
    """
    source_positions = _get_horizontal_positions(source_tracks).flatten(-3)
    target = _get_horizontal_positions(target_tracks).flatten(-3)
    source_center = source_positions.mean(-1, keepdim=True)
    target_center = target.mean(-1, keepdim=True)
    rotation = ((source_positions - source_center).conj() * (target - target_center)).sum(-1, keepdim=True).sgn()
    translation = target_center - rotation * source_center
    height_differences = (get_joint_positions(source_tracks) - get_joint_positions(target_tracks))[..., 1]
    vertical_error = height_differences.square().sum((-3, -2, -1))
    horizontal_error = (source_positions * rotation + translation - target).abs().square().sum(-1)
    return rotation[..., 0], translation[..., 0], horizontal_error + vertical_error


def _compute_hip_direction(positions: Complex[Tensor, "*batch 22"]) -> Complex[Tensor, " *batch"]:
    return (positions[..., JOINT_INDEX["left_hip"]] - positions[..., JOINT_INDEX["right_hip"]]).sgn()


def _rotate_about_root(
    positions: Complex[Tensor, "*batch 22"], rotation: Complex[Tensor, "*batch 1"]
) -> Complex[Tensor, "*batch 22"]:
    root_positions = positions[..., :1]
    return root_positions + (positions - root_positions) * rotation


def _crossfade_tracks(source_tracks: Tracks, target_tracks: Tracks, weights: Float[Tensor, "batch frames"]) -> Tracks:
    """Interpolate from `source_tracks` (weight 0) to `target_tracks` (weight 1).

    Both bodies are first rotated to the interpolated heading, because blending opposite headings collapses the body.
    """
    source_positions = _get_horizontal_positions(source_tracks)
    target = _get_horizontal_positions(target_tracks)
    weights = weights[:, None, :, None]
    relative_rotations = _compute_hip_direction(target) * _compute_hip_direction(source_positions).conj()
    # Summing the angles of the frame-to-frame increments unwraps the relative heading.
    increments = relative_rotations[..., 1:] * relative_rotations[..., :-1].conj()
    angles = torch.cat([relative_rotations[..., :1], increments], dim=-1).angle().cumsum(dim=-1)[..., None]
    source_term = (1 - weights) * _rotate_about_root(source_positions, torch.exp(1j * angles * weights))
    target_term = weights * _rotate_about_root(target, torch.exp(1j * angles * (weights - 1)))
    return _replace_horizontal_positions(source_tracks.lerp(target_tracks, weights), source_term + target_term)


def _splice_tracks(
    tracks: Tracks, next_tracks: Tracks, splice_frames: Int[Tensor, " batch"], fade_lengths: Int[Tensor, " batch"]
) -> Tracks:
    """Return `tracks` up to `splice_frames`, then a crossfade of `fade_lengths` frames into `next_tracks`."""
    frame_indices = torch.arange(tracks.shape[2])
    spliced_tracks = torch.where((frame_indices < splice_frames[:, None])[:, None, :, None], tracks, next_tracks)
    fade_offsets = frame_indices[:_SWITCH_FADE_FRAMES]
    fade_index = torch.arange(len(tracks))[:, None], slice(None), splice_frames[:, None] + fade_offsets
    fade_progress = (fade_offsets / fade_lengths[:, None]).clamp(max=1)
    smoothstep_weights = fade_progress**2 * (3 - 2 * fade_progress)
    source_tracks = tracks[fade_index].transpose(1, 2)
    target_tracks = next_tracks[fade_index].transpose(1, 2)
    spliced_tracks[fade_index] = _crossfade_tracks(source_tracks, target_tracks, smoothstep_weights).transpose(1, 2)
    return spliced_tracks


class Splicer:
    """A sampler of sequences of any length, made by aligning and crossfading the clips of a dataset."""

    def __init__(self, dataset: ClipTensorDataset, augmentation: AugmentationConfig) -> None:
        self.dataset = dataset
        self.augmentation = augmentation
        # A subdirectory can hold clips that differ in what the second person does.
        actions = [(action, captions[0]) for action, captions in zip(dataset.actions, dataset.captions, strict=True)]
        clips_by_action = defaultdict(list)
        for clip_index, action in enumerate(actions):
            clips_by_action[action].append(clip_index)
        self._clip_indices_by_action = torch.tensor(
            [clip_index for clip_indices in clips_by_action.values() for clip_index in clip_indices]
        )
        self._action_clip_counts = torch.tensor([len(clips_by_action[action]) for action in actions])
        sorted_positions = self._clip_indices_by_action.argsort()
        self._action_offsets = sorted_positions[[clips_by_action[action][0] for action in actions]]

    def _gather_tracks(
        self, clip_indices: Tensor, frame_indices: Tensor, is_mirrored: Tensor, is_swapped: Tensor
    ) -> Tracks:
        """Return the tracks at `frame_indices` of `clip_indices`, on the CPU. Indices are clamped to each clip."""
        frame_indices = frame_indices.clamp(min=0).minimum(self.dataset.lengths[clip_indices, None] - 1)
        dataset_indices = self.dataset.frame_offsets[clip_indices, None] + frame_indices
        tracks = self.dataset.frames[dataset_indices.to(self.dataset.frames.device)].transpose(-3, -2).cpu()
        tracks[is_mirrored] = self.dataset.layout.mirror_tracks(tracks[is_mirrored])
        tracks[is_swapped] = tracks[is_swapped].flip(-3)
        return tracks

    def _sample_flip_flags(
        self, shape: torch.Size, is_enabled: bool, generator: torch.Generator
    ) -> Bool[Tensor, "*shape"]:
        return (torch.rand(shape, generator=generator) < 0.5) & is_enabled

    def _splice_next_clip(
        self,
        tracks: Tracks,
        splice_frames: Int[Tensor, " batch"],
        fade_lengths: Int[Tensor, " batch"],
        action_clip_indices: ClipIndices,
        is_mirrored: Tensor,
        generator: torch.Generator,
    ) -> tuple[Tracks, Int[Tensor, " batch"]]:
        """Crossfade `tracks` at `splice_frames` into the best-matching of several random candidates.

        The candidates have the same action as `action_clip_indices`. Return the tracks and the next splice frames.
        """
        batch_indices = torch.arange(len(tracks))
        frame_indices = torch.arange(tracks.shape[2])
        match_offsets = torch.tensor(_MATCH_FRAME_OFFSETS)
        clip_draws, entry_draws = torch.rand(2, len(tracks), _CANDIDATE_COUNT, generator=generator)
        member_indices = (clip_draws * self._action_clip_counts[action_clip_indices, None]).long()
        candidate_indices = self._clip_indices_by_action[
            self._action_offsets[action_clip_indices, None] + member_indices
        ]
        lengths = self.dataset.lengths[candidate_indices]
        entry_fractions = torch.where(
            fade_lengths == _LOOP_FADE_FRAMES, _MAX_ENTRY_FRACTION, _MAX_SWITCH_ENTRY_FRACTION
        )
        max_entry_frames = (entry_fractions[:, None] * lengths).minimum(
            lengths - fade_lengths[:, None] - _LOOP_FADE_FRAMES
        )
        entry_frames = (entry_draws * max_entry_frames.clamp(min=0)).long()
        is_swapped = self._sample_flip_flags(candidate_indices.shape, self.augmentation.swap, generator)
        candidate_tracks = self._gather_tracks(
            candidate_indices,
            entry_frames[..., None] + match_offsets,
            is_mirrored[:, None].expand_as(candidate_indices),
            is_swapped,
        )
        current_tracks = tracks[batch_indices[:, None], :, splice_frames[:, None] + match_offsets].transpose(1, 2)
        rotations, translations, costs = _fit_horizontal_transform(candidate_tracks, current_tracks[:, None])
        best_index = batch_indices, costs.argmin(dim=1)

        source_frames = frame_indices - splice_frames[:, None] + entry_frames[best_index][:, None]
        next_tracks = self._gather_tracks(
            candidate_indices[best_index], source_frames, is_mirrored, is_swapped[best_index]
        )
        rotation = rotations[best_index][:, None, None, None]
        translation = translations[best_index][:, None, None, None]
        aligned_positions = _get_horizontal_positions(next_tracks) * rotation + translation
        next_tracks = _replace_horizontal_positions(next_tracks, aligned_positions)
        spliced_tracks = _splice_tracks(tracks, next_tracks, splice_frames, fade_lengths)
        usable_lengths = (lengths[best_index] - entry_frames[best_index] - _LOOP_FADE_FRAMES).maximum(fade_lengths)
        return spliced_tracks, splice_frames + usable_lengths

    def sample_unspliced_clips(
        self, clip_indices: ClipIndices, frame_count: int, generator: torch.Generator
    ) -> tuple[Tracks, Bool[Tensor, " batch"], Int[Tensor, " batch"]]:
        """Return `frame_count` frames from near the start of each of `clip_indices`, the mirror flags and the lengths.

        The frames past a clip's length repeat its last frame.
        """
        lengths = self.dataset.lengths[clip_indices]
        start_frames = (torch.rand(len(lengths), generator=generator) * self.augmentation.trim * lengths).long()
        is_mirrored = self._sample_flip_flags(clip_indices.shape, self.augmentation.mirror, generator)
        is_swapped = self._sample_flip_flags(clip_indices.shape, self.augmentation.swap, generator)
        frame_indices = start_frames[:, None] + torch.arange(frame_count)
        tracks = self._gather_tracks(clip_indices, frame_indices, is_mirrored, is_swapped)
        return tracks.to(self.dataset.frames.device), is_mirrored, lengths - start_frames

    def sample_sequences(
        self,
        clip_indices: ClipIndices,
        frame_count: int,
        is_opening: Bool[Tensor, " batch"],
        switch_frames: Int[Tensor, " batch"],
        generator: torch.Generator,
    ) -> tuple[Tracks, Bool[Tensor, " batch"]]:
        """Return tracks of `frame_count` frames of the action of each of `clip_indices`, and their mirror flags.

        A sequence begins at its clip's start if `is_opening`, and otherwise at a random frame. Where `switch_frames`
        is not negative, the frames before it show another action.
        """
        augmentation = self.augmentation
        is_switching = switch_frames >= 0
        source_indices = torch.where(
            is_switching, self.dataset.sample_batch(len(clip_indices), generator, balance_groups=True), clip_indices
        )
        start_draws, scale_draws = torch.rand(2, len(clip_indices), generator=generator)
        usable_lengths = self.dataset.lengths[source_indices] - _LOOP_FADE_FRAMES
        max_start_frames = (usable_lengths - switch_frames.clamp(min=0)).clamp(min=0)
        start_ranges = torch.where(is_opening, augmentation.trim * max_start_frames, max_start_frames)
        start_frames = (start_draws * start_ranges).long()
        is_mirrored = self._sample_flip_flags(clip_indices.shape, augmentation.mirror, generator)
        is_swapped = self._sample_flip_flags(clip_indices.shape, augmentation.swap, generator)
        tracks = self._gather_tracks(
            source_indices,
            start_frames[:, None] + torch.arange(frame_count + _SWITCH_FADE_FRAMES),
            is_mirrored,
            is_swapped,
        )

        splice_frames = torch.where(is_switching, switch_frames, (max_start_frames - start_frames).clamp(min=0))
        fade_lengths = torch.where(is_switching, _SWITCH_FADE_FRAMES, _LOOP_FADE_FRAMES)
        while (pending_mask := splice_frames < frame_count).any():
            tracks[pending_mask], splice_frames[pending_mask] = self._splice_next_clip(
                tracks[pending_mask],
                splice_frames[pending_mask],
                fade_lengths[pending_mask],
                clip_indices[pending_mask],
                is_mirrored[pending_mask],
                generator,
            )
            fade_lengths[:] = _LOOP_FADE_FRAMES
        tracks[..., POSITION_CHANNELS] *= 1 + augmentation.resize * (2 * scale_draws[:, None, None, None] - 1)
        return tracks[:, :, :frame_count].to(self.dataset.frames.device), is_mirrored

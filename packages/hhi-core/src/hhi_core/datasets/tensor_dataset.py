"""A split stored in one device tensor, from which augmented batches are sampled without host copies."""

from collections import Counter
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path

import numpy as np
import torch
from jaxtyping import Bool, Float, Int, Real
from torch import Tensor

from hhi_core.augmentation import AugmentationConfig
from hhi_core.datasets.cache import open_split, remap_frames
from hhi_core.datasets.caption_keys import canonicalize_captions
from hhi_core.datasets.dataset import ClipEntry, Dataset, Split
from hhi_core.features.layout import Tracks, swap_people
from hhi_core.motion.mirror import mirror_caption
from hhi_core.nn.masks import make_length_mask

ITERATION_BATCH_SIZE = 32
"""The number of clips per batch when iterating over a whole split."""


@dataclass(frozen=True)
class AugmentedClips:
    """A padded batch of augmented clip features."""

    features: Float[Tensor, "batch 2 frames channels"]
    lengths: Int[Tensor, " batch"]
    is_mirrored: Bool[Tensor, " batch"]


def _read_tracks(
    frame_features: Float[Tensor, "total_frames 2 track_channels"], frame_positions: Real[Tensor, "batch frames"]
) -> Tracks:
    """Return a copy of the tracks at `frame_positions`. Fractional positions are interpolated linearly."""
    if not frame_positions.is_floating_point():
        return (
            frame_features.index_select(0, frame_positions.flatten())
            .unflatten(0, frame_positions.shape)
            .transpose(-3, -2)
        )
    floor_indices = frame_positions.long()
    interpolation_weight = (frame_positions - floor_indices).to(frame_features.dtype)[..., None, None]
    next_indices = (floor_indices + 1).clamp(max=len(frame_features) - 1)
    return frame_features[floor_indices].lerp(frame_features[next_indices], interpolation_weight).transpose(-3, -2)


def get_flip_flags(variant_indices: Int[Tensor, " batch"]) -> Bool[Tensor, "batch 2"]:
    """Return the mirror and swap flags of `variant_indices`. Four consecutive indices cover all combinations."""
    return (variant_indices[:, None] >> torch.arange(2)) % 2 == 1


class ClipTensorDataset:
    """The concatenated frames and the per-clip metadata of one split."""

    def __init__(self, dataset: Dataset, split: Split, device: torch.device, *, show_progress: bool = False) -> None:
        """Load `split` onto `device`. On the CPU the frames stay memory-mapped."""
        index, frame_features = open_split(dataset, split, show_progress=show_progress)
        self.layout = dataset.layout
        self.sha256 = index.sha256
        self._frames_path = Path(str(frame_features.filename))
        self._fingerprint = index.fingerprint
        self._device = device
        self._frames: Tensor | None = torch.from_numpy(frame_features).to(device)
        self.dataset_kind = dataset.kind
        self.names = index.names
        self.digests = index.digests
        self.captions = index.captions
        self.tagged_captions = index.tags
        self.groups = [ClipEntry(name, ()).group for name in index.names]
        self.lengths = torch.tensor(index.lengths)
        first_captions = canonicalize_captions(captions[0] for captions in self.captions)
        self.actions = [
            caption if group == "." else group for group, caption in zip(self.groups, first_captions, strict=True)
        ]
        """The action label of each clip: its subdirectory, or else its first caption."""
        self.frame_offsets = self.lengths.cumsum(0) - self.lengths
        group_sizes = Counter(self.groups)
        self._balancing_weights = torch.tensor([1 / group_sizes[group] for group in self.groups])

    def __len__(self) -> int:
        return len(self.names)

    def __getstate__(self) -> dict[str, object]:
        """Return the state without the frames, which pickling for a worker process would copy."""
        return vars(self) | {"_frames": None}

    @property
    def frames(self) -> Float[Tensor, "total_frames 2 track_channels"]:
        """The concatenated tracks of all clips. After unpickling, they are mapped again on first use."""
        if self._frames is None:
            self._frames = torch.from_numpy(remap_frames(self._frames_path, self._fingerprint)).to(self._device)
        return self._frames

    def get_tracks(self, clip_index: int) -> Tracks:
        """Return the unaugmented tracks of the clip at `clip_index`."""
        return self.frames[self.frame_offsets[clip_index] :][: self.lengths[clip_index]].transpose(0, 1)

    def get_captions(self, clip_index: int, is_mirrored: bool) -> list[str]:
        """Return the captions of the clip at `clip_index`, with left and right exchanged if `is_mirrored`."""
        return [mirror_caption(caption) if is_mirrored else caption for caption in self.captions[clip_index]]

    def sample_batch(
        self, batch_size: int, generator: torch.Generator, *, balance_groups: bool
    ) -> Int[Tensor, " batch"]:
        """Sample `batch_size` clip indices with replacement. With `balance_groups`, all groups are equally likely."""
        weights = self._balancing_weights if balance_groups else torch.ones(len(self))
        return torch.multinomial(weights, batch_size, replacement=True, generator=generator)

    def augment_clips(
        self,
        clip_indices: Int[Tensor, " batch"],
        generator: torch.Generator,
        augmentation: AugmentationConfig,
        *,
        max_frames: int,
        fixed_frames: int | None = None,
        flip_flags: Bool[Tensor, "batch 2"] | None = None,
    ) -> AugmentedClips:
        """Return features of at most `max_frames` of each clip, padded to the longest or resampled to `fixed_frames`.

        `flip_flags` selects the clips to mirror and to swap, if `augmentation` enables that. By default it is random.
        """
        device = self.frames.device
        # NumPy's overhead per call is a fraction of torch's, which matters for a batch of one clip.
        uniforms = torch.rand(6, len(clip_indices), generator=generator, dtype=torch.float64).numpy()
        crop_uniforms = uniforms[:3]
        scale_uniform = uniforms[3]
        flip_uniforms = uniforms[4:]
        is_mirrored, is_swapped = (flip_uniforms < 0.5) if flip_flags is None else flip_flags.numpy().T
        is_mirrored = is_mirrored & augmentation.mirror
        is_swapped = is_swapped & augmentation.swap

        frame_positions, lengths = self._compute_crops(
            clip_indices.numpy(), crop_uniforms, augmentation, max_frames, fixed_frames
        )
        tracks = _read_tracks(self.frames, torch.from_numpy(frame_positions).to(device))
        for flip_mask, flip_tracks in ((is_mirrored, self.layout.mirror_tracks), (is_swapped, swap_people)):
            if flip_mask.all():
                tracks = flip_tracks(tracks)
            elif flip_mask.any():
                batch_indices = torch.from_numpy(np.flatnonzero(flip_mask)).to(device)
                tracks[batch_indices] = flip_tracks(tracks[batch_indices])
        if augmentation.resize:
            scales = torch.from_numpy(1 + augmentation.resize * (2 * scale_uniform - 1)).to(tracks)
            tracks[..., self.layout.position_channels] *= scales[:, None, None, None]
        return AugmentedClips(
            self.layout.tracks_to_features(tracks), torch.from_numpy(lengths).to(device), torch.from_numpy(is_mirrored)
        )

    def _compute_crops(
        self,
        clip_indices: Int[np.ndarray, " batch"],
        uniforms: Float[np.ndarray, "3 batch"],
        augmentation: AugmentationConfig,
        max_frames: int,
        fixed_frames: int | None,
    ) -> tuple[Real[np.ndarray, "batch frames"], Int[np.ndarray, " batch"]]:
        """Return each crop's indices into `frames`, fractional with `fixed_frames`, and its length in feature frames.

        `uniforms`, in [0, 1), select the window's offset and the amounts trimmed from its start and its end.
        """
        clip_lengths = self.lengths.numpy()[clip_indices]
        window_lengths = np.minimum(clip_lengths, max_frames + 1)
        window_offsets = (uniforms[0] * (clip_lengths - window_lengths + 1)).astype(int) * augmentation.random_window
        start_trims, end_trims = (uniforms[1:] * augmentation.trim * window_lengths).astype(int)
        start_frames = self.frame_offsets.numpy()[clip_indices] + window_offsets + start_trims
        step_counts = window_lengths - start_trims - end_trims - 1
        lengths = step_counts if fixed_frames is None else np.full_like(step_counts, fixed_frames)
        strides = np.ones_like(step_counts) if fixed_frames is None else step_counts / (fixed_frames - 1)
        relative_positions = np.minimum(np.arange(lengths.max() + 1) * strides[:, None], step_counts[:, None])
        return start_frames[:, None] + relative_positions, lengths

    def iter_training_frames(
        self,
        generator: torch.Generator,
        augmentation: AugmentationConfig,
        *,
        max_frames: int,
        fixed_frames: int | None = None,
    ) -> Iterator[Float[Tensor, "frames channels"]]:
        """Yield the frames of every clip in all mirrored and swapped variants, for normalization statistics.

        If `augmentation` has no random crop or scale, a variant that it disables is a duplicate, and is omitted.
        """
        all_variant_indices = torch.arange(4 * len(self))
        has_random_window = augmentation.random_window and bool((self.lengths > max_frames + 1).any())
        if not (has_random_window or augmentation.trim or augmentation.resize):
            is_disabled = ~torch.tensor([augmentation.mirror, augmentation.swap])
            all_variant_indices = all_variant_indices[~(get_flip_flags(all_variant_indices) & is_disabled).any(dim=1)]
        for variant_indices in all_variant_indices.split(ITERATION_BATCH_SIZE):
            clips = self.augment_clips(
                variant_indices // 4,
                generator,
                augmentation,
                max_frames=max_frames,
                fixed_frames=fixed_frames,
                flip_flags=get_flip_flags(variant_indices),
            )
            length_mask = make_length_mask(clips.lengths, clips.features.shape[2])
            yield clips.features.transpose(1, 2)[length_mask].flatten(0, 1)

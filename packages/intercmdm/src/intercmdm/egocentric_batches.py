"""The batch builder of an egocentric denoiser. A sample is one block with its context, encoded once."""

from dataclasses import dataclass

import torch
from jaxtyping import Bool, Float, Int
from torch import Tensor

from hhi_core.datasets import ClipTensorDataset
from hhi_core.features import POSITION_CHANNELS, Tracks, get_joint_positions, interhuman
from hhi_core.learning import CaptionCache, TextEncoder
from hhi_core.motion import FOOT_JOINTS
from hhi_core.runtime import sample_training_noise
from hhi_core.terminal import make_progress_bars
from hhi_core.training import Batch
from intercmdm.config import FRAMES_PER_TOKEN, MODES, Config
from intercmdm.denoiser import Latents
from intercmdm.egocentric import ContextLatents, EgocentricCodec, build_context
from intercmdm.losses import predict_block
from intercmdm.masks import MaskSpec
from intercmdm.model import Model
from intercmdm.recentering import offset_heights, select_floor_height
from intercmdm.splicing import Splicer

_SEQUENCE_BATCH_SIZE = 48
_MAX_SEQUENCE_COUNT = 32_768
_STATISTICS_SEQUENCE_COUNT = 512
_MIN_STD = 0.01
_AGE_DROPOUT = 0.15
_MAX_CONTEXT_NOISE = 0.1
"""The maximum standard deviation of the noise on the standardised context."""
_CLEAN_ACTOR_PROBABILITY = 0.6
_TRANSITION_BLOCK_COUNT = 3
_TRANSITION_WEIGHT = 2.0
"""The sampling weight of the first `_TRANSITION_BLOCK_COUNT` blocks after a switch, relative to the later ones."""
_PERTURBED_FRACTION = 0.6
"""The fraction of sequences whose history is perturbed by `data.past_drift`, unless it is generated."""
_MAX_HISTORY_FLOW_TIME = 0.6
"""Generated history is predicted from the target block at a flow time up to this. Earlier times deviate more."""
_FOOT_CORRECTION_DISTANCE = 0.3
"""The distance in metres that a foot travels while its horizontal offset from the reference clip is removed."""

ClipIndices = Int[Tensor, " batch"]


@dataclass(frozen=True)
class _Sequences:
    """World tracks of a context block and the target blocks. Index 0 of the blocks is the placement block."""

    tracks: Tracks
    is_mirrored: Bool[Tensor, " batch"]
    is_opening: Bool[Tensor, " batch"]
    is_switch: Bool[Tensor, " batch"]
    ages: Int[Tensor, "batch blocks"]
    weights: Float[Tensor, "batch blocks"]
    """The sampling weight of each block, which is zero if the sequence does not have it."""


def blend_from_history(history: Tracks, reference_history: Tracks, reference_block: Tracks) -> Tracks:
    """Return a block that continues `history` and converges to `reference_block`, which follows `reference_history`.

    A foot's horizontal offset decreases only as that foot travels, so the correction adds no skating.
    """
    offsets = history[:, :, -2:] - reference_history[:, :, -2:]
    frame_count = reference_block.shape[2]
    progress = torch.arange(1, frame_count + 1).to(history)[:, None] / frame_count
    corrections = offsets[:, :, -1:] * (1 - progress**2 * (3 - 2 * progress))
    velocity_offsets = offsets[..., POSITION_CHANNELS].diff(dim=2)
    corrections[..., POSITION_CHANNELS] += velocity_offsets * frame_count * progress * (1 - progress) ** 3
    reference_joints = get_joint_positions(torch.cat([reference_history[:, :, -1:], reference_block], dim=2))
    foot_distances = reference_joints[..., FOOT_JOINTS, ::2].diff(dim=2).norm(dim=-1, keepdim=True).cumsum(dim=2)
    foot_weights = (1 - foot_distances / _FOOT_CORRECTION_DISTANCE).clamp(min=0)
    foot_offsets = get_joint_positions(offsets[:, :, -1:])[..., FOOT_JOINTS, ::2]
    get_joint_positions(corrections)[..., FOOT_JOINTS, ::2] = foot_offsets * foot_weights
    return reference_block + corrections


class EgocentricBatchBuilder:
    """A callable that builds the input of `EgocentricObjective` from cached blocks of spliced sequences."""

    @torch.no_grad()
    def __init__(
        self,
        dataset: ClipTensorDataset,
        model: Model,
        config: Config,
        text_encoder: TextEncoder,
        generator: torch.Generator,
        clip_weights: Float[Tensor, " clips"],
        *,
        should_fit_statistics: bool,
        show_progress: bool,
    ) -> None:
        """Cache sequences in proportion to `clip_weights`. If `should_fit_statistics`, first scale the latents."""
        assert model.denoiser is not None
        self._config = config
        self._model = model
        self._denoiser = model.denoiser
        self._dataset = dataset
        self._codec = EgocentricCodec(model)
        self._splicer = Splicer(dataset, config.data.augmentation)
        self._caption_cache = CaptionCache(dataset, text_encoder, should_mirror=config.data.augmentation.mirror)
        self._block_frames = config.denoiser.block * FRAMES_PER_TOKEN
        self._block_count = config.denoiser.window // config.denoiser.block
        self._mask_specs = [MaskSpec(mode, reactor_index=index) for mode in MODES for index in (0, 1)]
        self._attention_masks = torch.stack(
            [mask.build_attention_mask(config.denoiser, config.denoiser.block) for mask in self._mask_specs]
        )
        if should_fit_statistics:
            clip_indices = torch.multinomial(clip_weights, _STATISTICS_SEQUENCE_COUNT, True, generator=generator)
            self._fit_statistics(self._sample_sequences(clip_indices[: 8 * len(dataset)], generator))

        sequence_count = min(config.data.latent_views * len(dataset), _MAX_SEQUENCE_COUNT)
        self._view_counts = (sequence_count * clip_weights / clip_weights.sum()).round().long().clamp(min=1)
        self._view_offsets = self._view_counts.cumsum(0) - self._view_counts
        index_batches = torch.repeat_interleave(self._view_counts).split(_SEQUENCE_BATCH_SIZE)
        with make_progress_bars(is_enabled=show_progress) as progress_bars:
            encoded_batches = [
                self._encode_sequences(clip_indices, generator)
                for clip_indices in progress_bars.track(index_batches, description="latents")
            ]
        self._cache = {name: torch.cat([batch[name] for batch in encoded_batches]) for name in encoded_batches[0]}

    def _sample_sequences(self, clip_indices: ClipIndices, generator: torch.Generator) -> _Sequences:
        """Return, for each of `clip_indices`, its opening, a switch to its action, or a continuation of its action."""
        type_draws, age_draws = torch.rand(2, len(clip_indices), generator=generator)
        opening_share, switch_share = self._config.data.splice_shares if self._config.data.splice else (1, 0)
        is_opening = type_draws < opening_share
        is_switch = type_draws > 1 - switch_share
        block_frames = self._block_frames
        frame_count = (1 + self._block_count) * block_frames
        tracks, is_mirrored, lengths = self._splicer.sample_unspliced_clips(
            clip_indices, frame_count - block_frames + FRAMES_PER_TOKEN, generator
        )
        # As after a placement block, the history of an opening is its first token, repeated.
        first_tokens = tracks[:, :, :FRAMES_PER_TOKEN].repeat(1, 1, self._config.denoiser.block - 1, 1)
        tracks = torch.cat([first_tokens, tracks], dim=2)
        if not is_opening.all():
            switch_frames = torch.where(is_switch, block_frames, -1)[~is_opening]
            tracks[~is_opening], is_mirrored[~is_opening] = self._splicer.sample_sequences(
                clip_indices[~is_opening], frame_count, is_opening[~is_opening], switch_frames, generator
            )
        floor_heights = select_floor_height(tracks, tracks.new_zeros(()), self._model.layout)
        tracks = offset_heights(tracks, -floor_heights, self._model.layout)

        ages = torch.arange(-1, self._block_count).repeat(len(clip_indices), 1)
        # A clip's last block may lack up to a token of frames, which then repeat the last frame.
        clip_block_counts = (lengths // block_frames).clamp(min=1)
        weights = torch.where(is_opening[:, None], ages < clip_block_counts[:, None], ages >= 0).float()
        weights[is_switch, 1 : 1 + _TRANSITION_BLOCK_COUNT] = _TRANSITION_WEIGHT
        # A continuation stands for the time after the clip's end, so its age is at least the clip's duration.
        is_continuation = ~(is_opening | is_switch)
        ages[is_continuation] = (clip_block_counts + age_draws * self._block_count).long()[is_continuation, None]
        return _Sequences(tracks, is_mirrored, is_opening, is_switch, ages, weights)

    def _fit_statistics(self, sequences: _Sequences) -> None:
        """Set the denoiser's buffers, so that the context is standardised and the latents have `latent_spread`."""
        blocks = sequences.tracks.split(self._block_frames, dim=2)
        references = [self._codec.build_reference(history) for history in blocks[:-1]]
        latents = torch.stack([*map(self._codec.encode_block, blocks[1:], references, strict=True)], dim=1)
        contexts = torch.stack([reference.context_latents for reference in references], dim=1)
        is_valid = (sequences.weights[:, 1:] > 0).to(latents.device)
        variances, means = torch.var_mean(contexts[is_valid].flatten(0, 1), dim=0)
        denoiser = self._denoiser
        denoiser.context_mean.copy_(means)
        # Full whitening would amplify the smallest components, in which generated motion differs from the data.
        denoiser.context_scale.copy_((variances + variances.median()).clamp(min=1e-6).rsqrt())
        denoiser.latent_mean.copy_(means[-2])
        latent_rms = latents[is_valid].square().mean().sqrt().clamp(min=1e-3)
        denoiser.latent_scale.copy_((self._config.denoiser.latent_spread or 1) / latent_rms)
        denoiser.latent_std.copy_(latents[is_valid].square().mean(dim=(0, 1)).sqrt() * denoiser.latent_scale + _MIN_STD)

    def _perturb_latents(self, latents: Latents, generator: torch.Generator, *, is_placement: bool) -> Latents:
        """Return `latents` with errors like a denoiser's: mixed with those of another sequence, and damped."""
        mix_draws, damping_draws = torch.rand(2, len(latents), 2, 1, 1, generator=generator).to(latents)
        other_latents = latents[torch.randperm(len(latents), generator=generator)]
        errors = mix_draws * (other_latents - latents) + (not is_placement) * (1 - 3 * damping_draws) * latents
        return latents + self._config.data.past_drift * errors

    def _encode_sequences(self, clip_indices: ClipIndices, generator: torch.Generator) -> Batch:
        """Return the cache entries of one sequence of each of `clip_indices`.

        The history of a block is the previous target block, the denoiser's prediction of it, or a perturbed copy.
        """
        codec = self._codec
        data_config = self._config.data
        sequences = self._sample_sequences(clip_indices, generator)
        device = sequences.tracks.device
        history_draws, time_draws = torch.rand(2, len(clip_indices), 1, 1, 1, generator=generator).to(device)
        is_generated = history_draws < data_config.generated_history
        is_inexact = is_generated | (history_draws > 1 - _PERTURBED_FRACTION * (data_config.past_drift > 0))
        text = self._caption_cache.sample_batch(clip_indices, sequences.is_mirrored, generator)
        is_partner_visible = torch.ones(2, dtype=torch.bool)

        def simulate_prediction(latents: Latents, context_latents: ContextLatents, block_index: int) -> Latents:
            perturbed_latents = self._perturb_latents(latents, generator, is_placement=block_index == 0)
            if not data_config.generated_history:
                return perturbed_latents
            ages = sequences.ages[:, block_index]
            # A placement block that is predicted from too much noise belongs to another clip.
            time_fractions = time_draws**2 if block_index else torch.ones_like(time_draws)
            prediction = predict_block(
                self._denoiser,
                latents,
                sample_training_noise(latents.shape, generator, device),
                _MAX_HISTORY_FLOW_TIME * time_fractions[..., 0].expand(-1, 2, 1),
                build_context(context_latents, is_partner_visible, ages, sequences.is_switch, self._config.denoiser),
                text,
                self._attention_masks[0].to(device),
            )
            return torch.where(is_generated, prediction, perturbed_latents)

        blocks = sequences.tracks.split(self._block_frames, dim=2)
        first_token = blocks[0][:, :, :FRAMES_PER_TOKEN]
        latents = [codec.encode_placement(first_token)]
        contexts = [first_token.new_zeros(len(first_token), 2, *self._denoiser.context_mean.shape)]
        placed_history = codec.decode_placement(simulate_prediction(latents[0], contexts[0], 0), first_token[:, :1])
        history = torch.where(
            is_inexact & sequences.is_opening.to(device).view_as(is_inexact), placed_history, blocks[0]
        )
        for block_index in range(1, len(blocks)):
            reference = codec.build_reference(history)
            target = blend_from_history(history, blocks[block_index - 1], blocks[block_index])
            latents.append(codec.encode_block(target, reference))
            contexts.append(reference.context_latents)
            features = codec.decode_block(simulate_prediction(latents[-1], contexts[-1], block_index), reference)
            history = torch.where(is_inexact, self._model.layout.features_to_tracks(features), target)
        return {
            "latents": torch.stack(latents, dim=1).half(),
            "contexts": torch.stack(contexts, dim=1).half(),
            "foot_contacts": self._detect_foot_contacts(sequences.tracks),
            "is_mirrored": sequences.is_mirrored,
            "is_switch": sequences.is_switch,
            "ages": sequences.ages,
            "weights": sequences.weights,
        }

    def _detect_foot_contacts(self, tracks: Tracks) -> Bool[Tensor, "batch blocks 2 frames 4"]:
        """Return which foot joints of `tracks` are planted, between each frame of a block and the frame before it."""
        contacts = interhuman.detect_foot_contacts(get_joint_positions(torch.cat([tracks[:, :, :1], tracks], dim=2)))
        return contacts.unflatten(2, (-1, self._block_frames)).transpose(1, 2)

    def __call__(self, clip_indices: ClipIndices, generator: torch.Generator) -> Batch:
        """Return a random block of a random sequence of each of `clip_indices`, with text, noise, times and masks."""
        batch_size = len(clip_indices)
        cache = self._cache
        data_config = self._config.data
        device = cache["latents"].device
        view_draws, age_draws, dropout_draws, time_draws, actor_draws, noise_draws = torch.rand(
            6, batch_size, generator=generator
        )
        view_indices = self._view_offsets[clip_indices] + (view_draws * self._view_counts[clip_indices]).long()
        block_indices = torch.multinomial(cache["weights"][view_indices], 1, generator=generator)[:, 0]
        index = view_indices, block_indices
        ages = cache["ages"][index]
        ages = torch.where((age_draws < _AGE_DROPOUT) & (ages >= 0), self._block_count, ages)

        mask_weights = torch.tensor(data_config.mask_mix, dtype=torch.float64).repeat_interleave(2)
        mask_indices = torch.multinomial(mask_weights, batch_size, replacement=True, generator=generator)
        is_partner_visible = torch.stack([mask.get_partner_visibility() for mask in self._mask_specs])[mask_indices]
        actor_mask = torch.stack([mask.get_actor_mask() for mask in self._mask_specs])[mask_indices]
        clean_mask = actor_mask & (actor_draws < _CLEAN_ACTOR_PROBABILITY)[:, None]

        latents = cache["latents"][index].float()
        contexts = cache["contexts"][index].float()
        noise_scales = (_MAX_CONTEXT_NOISE * noise_draws**2).to(device)[:, None, None, None]
        contexts += noise_scales * sample_training_noise(contexts.shape, generator, device)
        text = self._caption_cache.sample_batch(
            clip_indices, cache["is_mirrored"][view_indices], generator, noise_scale=data_config.caption_noise
        )
        return {
            "latents": latents,
            "noise": sample_training_noise(latents.shape, generator, device),
            "times": torch.where(clean_mask, 1.0, time_draws[:, None] ** data_config.time_exponent)[..., None],
            "context": build_context(
                contexts, is_partner_visible, ages, cache["is_switch"][view_indices], self._config.denoiser
            ),
            "foot_contacts": cache["foot_contacts"][index],
            "is_placement": ages < 0,
            "text": text.token_embeddings * (dropout_draws >= data_config.caption_dropout).to(device)[:, None, None],
            "pooled_index": text.pooled_index,
            "attention_mask": self._attention_masks[mask_indices],
        }

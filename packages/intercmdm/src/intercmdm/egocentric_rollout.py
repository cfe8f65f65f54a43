"""Block-by-block generation with an egocentric denoiser, whose state is the previous block and the prompt's age."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace
from functools import partial
from itertools import count

import torch
from jaxtyping import Float, Int
from torch import Tensor

from hhi_core.features import Features, Layout, Tracks
from intercmdm.codec import LatentCodec
from intercmdm.config import FRAMES_PER_TOKEN, SamplingConfig
from intercmdm.denoiser import Latents
from intercmdm.egocentric import ContextLatents, EgocentricCodec, build_context
from intercmdm.foot_locking import FootOffsets, lock_feet
from intercmdm.masks import MaskSpec
from intercmdm.recentering import offset_heights
from intercmdm.rollout import Rollout
from intercmdm.sampler import Condition, Sampler

Steering = Callable[[Latents, Callable[[Latents], Features], int], Latents]
"""Maps a predicted block, its differentiable decoder to world features, and its first frame's index to a new block."""


class EgocentricRollout(Rollout):
    """A rollout that re-encodes its context in each person's own frame before every block."""

    def __init__(
        self,
        codec: LatentCodec,
        sampler: Sampler,
        layout: Layout,
        sampling: SamplingConfig,
        seeds: Sequence[int],
        *,
        lengths: Int[Tensor, " batch"] | None = None,
    ) -> None:
        super().__init__(codec, sampler, layout, sampling, seeds, lengths=lengths)
        self._block_codec = EgocentricCodec(codec.model)
        self._block_frames = self._config.denoiser.block * FRAMES_PER_TOKEN
        self._history: Tracks | None = None
        self._actor_tracks: Tracks | None = None
        self._foot_offsets: FootOffsets | None = None
        self._block_index = 0
        self._condition: Condition | None = None
        self._prompt_start_index = 0
        self._is_switch = False
        self._should_fade_error = True
        self.steer: Steering | None = None
        """If set, it is applied to the prediction at every Euler step."""

    def _features_to_tracks(self, world_features: Features) -> Tracks:
        """Return the tracks of `world_features`, with the floor moved to y = 0."""
        floor_height = self._resolve_floor_height(world_features)
        return self._layout.features_to_tracks(offset_heights(world_features, -floor_height, self._layout))

    def set_prefix(self, prefix: Features) -> None:
        """Continue from `prefix`, the world features of both people. Its last block becomes the context."""
        self._adapt_floor_height(prefix)
        self._history = self._features_to_tracks(prefix[:, :, -self._block_frames :])

    def set_actor(self, actor: Float[Tensor, "batch 1 frames features"]) -> None:
        """Fix the first person to the world features `actor`, whose length must be a whole number of blocks."""
        self._adapt_floor_height(actor)
        self._actor_features = actor
        self._actor_tracks = self._features_to_tracks(actor)

    def slide_window(self, *, force_recenter: bool = False, fade_error: bool = True) -> None:
        """Set `fade_error` for the next block. The context is always one block, which is always recentred."""
        self._should_fade_error = fade_error

    def _denoise_block(
        self,
        context_latents: ContextLatents,
        age: int,
        actor_latents: Latents | None,
        mask: MaskSpec,
        edit_prediction: Callable[[Latents], Latents] | None = None,
    ) -> Latents:
        """Return the next block, or the placement block if `age` is -1. `actor_latents` fixes the first person."""
        assert self._condition is not None
        config = self._config.denoiser
        latents = self._sample_noise((self._block_index + (age >= 0)) * config.block, config.block)
        if actor_latents is not None:
            latents[:, :1] = actor_latents[:, :1]
        ages = torch.full((len(latents),), age)
        is_switch = torch.full((len(latents),), self._is_switch)
        for _ in self._sampler.denoise(
            latents,
            0,
            torch.full((len(latents),), config.block, device=latents.device),
            self._condition,
            mask,
            # Guidance would exaggerate the distance between the people.
            self._sampling if age >= 0 else replace(self._sampling, guidance=1.0),
            is_first_person_fixed=actor_latents is not None,
            context=build_context(context_latents, mask.get_partner_visibility(), ages, is_switch, config),
            edit_prediction=edit_prediction,
        ):
            pass
        return latents

    def _generate_placement(self, mask: MaskSpec) -> Tracks:
        """Return the history of the first block."""
        codec = self._block_codec
        block_size = self._config.denoiser.block
        no_context = torch.zeros(
            len(self._seeds), 2, block_size + 1, self._config.vae.latent, device=self._codec.device
        )
        if self._actor_tracks is None:
            return codec.decode_placement(self._denoise_block(no_context, -1, None, mask))
        # The placement precedes the first frame, so the actor is extrapolated backwards by one token.
        actor_token = self._actor_tracks[:, :, :1].repeat(1, 1, FRAMES_PER_TOKEN, 1)
        positions = self._layout.position_channels
        frame_offsets = torch.arange(-FRAMES_PER_TOKEN, 0).to(actor_token)[:, None]
        actor_token[..., positions] += frame_offsets * self._actor_tracks[:, :, :2, positions].diff(dim=2)
        actor_latents = codec.encode_placement(actor_token)
        history = codec.decode_placement(self._denoise_block(no_context, -1, actor_latents, mask), actor_token)
        history[:, :1] = actor_token.repeat(1, 1, block_size, 1)
        return history

    def _generate_block(self, mask: MaskSpec) -> Features:
        """Return the world features of the next block, and make it the history."""
        codec = self._block_codec
        history = self._generate_placement(mask) if self._history is None else self._history
        reference = codec.build_reference(history)
        start_frame = self._block_index * self._block_frames
        frames = slice(start_frame, start_frame + self._block_frames)
        age = self._block_index - self._prompt_start_index
        actor_latents = None
        if self._actor_tracks is not None:
            actor_latents = codec.encode_block(self._actor_tracks[:, :, frames].expand(-1, 2, -1, -1), reference)
            # The actor sets the timing, so the age is given as unknown.
            age = self._config.denoiser.window

        def decode_block(latents: Latents) -> Features:
            features = codec.decode_block(latents, reference, fade_error=self._should_fade_error)
            return offset_heights(features, self._resolve_floor_height(features), self._layout)

        edit_prediction = (
            None if self.steer is None else partial(_apply_steering, self.steer, decode_block, start_frame)
        )
        features = decode_block(
            self._denoise_block(reference.context_latents, age, actor_latents, mask, edit_prediction)
        )
        if self._actor_features is not None:
            features[:, :1] = self._actor_features[:, :, frames]
        self._history = self._features_to_tracks(features)
        self._block_index += 1
        self._should_fade_error = True
        return self._lock_feet(features, history) if self._config.rollout.lock_feet else features

    def _lock_feet(self, features: Features, history: Tracks) -> Features:
        """Return the world `features` that follow `history`, with the feet of each generated person locked."""
        floor_height = self._resolve_floor_height(features)
        locked_features, self._foot_offsets = lock_feet(
            offset_heights(features, -floor_height, self._layout),
            self._layout.compute_joints(history[:, :, -1]),
            self._foot_offsets,
        )
        generated_people = slice(int(self._actor_features is not None), 2)
        features[:, generated_people] = offset_heights(locked_features, floor_height, self._layout)[:, generated_people]
        return features

    def iter_features(self, condition: Condition, mask: MaskSpec, token_count: int | None = None) -> Iterator[Features]:
        """Yield world features one block at a time, for `token_count` tokens or, if it is None, indefinitely.

        A `condition` other than the previous call's restarts the prompt's age.
        """
        if condition is not self._condition:
            self._condition = condition
            self._prompt_start_index = self._block_index
            self._is_switch = self._history is not None
        for _ in count() if token_count is None else range(0, token_count, self._config.denoiser.block):
            yield self._generate_block(mask)


def _apply_steering(
    steer: Steering, decode_block: Callable[[Latents], Features], start_frame: int, latents: Latents
) -> Latents:
    return steer(latents, decode_block, start_frame)

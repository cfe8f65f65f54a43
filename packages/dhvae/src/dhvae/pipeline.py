"""The `DHVAE` inference pipeline, which generates, reconstructs and varies two-person motion."""

from collections.abc import Callable, Collection, Iterator, Sequence
from dataclasses import replace
from functools import cached_property, partial
from typing import TYPE_CHECKING, Any, overload

import numpy as np
import torch
from jaxtyping import Float
from torch import Tensor, nn

from dhvae import sampler
from dhvae.config import ModelConfig, Role
from dhvae.denoiser import Condition, Denoiser
from dhvae.model import Model
from dhvae.vae import Latents
from hhi_core.datasets import MIN_FRAMES
from hhi_core.errors import InputError
from hhi_core.features import FPS, Features, Layout, Tracks
from hhi_core.learning import (
    GENERATION_BATCH_SIZE,
    AcceptedPrompt,
    DirectablePipeline,
    TextFeatures,
    broadcast_durations,
    check_seconds,
    require_denoiser,
)
from hhi_core.motion import Motion
from hhi_core.runtime import (
    GraphedFunction,
    autocast,
    check_seed,
    derive_clip_seed,
    derive_seed,
    pad_batch,
    uses_cuda_graphs,
)

if TYPE_CHECKING:
    from hhi_core.constraints import ConstraintSet, ConstraintSource, StageErrors

_MAX_CPU_BATCH_ELEMENTS = 300_000
"""The limit on clips * tokens * width in one decoder call on the CPU, so that activations fit in the cache."""


def _resample_features(features: Features, frame_count: int, layout: Layout) -> Features:
    """Resample `features` to `frame_count` frames. PCHIP does not overshoot, so planted feet remain stationary."""
    if (source_frame_count := features.shape[1]) == frame_count:
        return features
    from scipy.interpolate import PchipInterpolator

    spline = PchipInterpolator(np.linspace(0, 1, source_frame_count), features.numpy(), axis=1)
    resampled_features = torch.from_numpy(spline(np.linspace(0, 1, frame_count))).float()
    resampled_features[..., layout.velocity_channels] *= (source_frame_count - 1) / (frame_count - 1)
    return resampled_features


class DHVAE(DirectablePipeline[Model]):
    """A pipeline that generates two-person motion from text by latent diffusion. Load it with `from_pretrained`."""

    MODEL = Model
    config: ModelConfig

    @property
    def _denoiser(self) -> Denoiser:
        return require_denoiser(self.model.denoiser)

    def _initialize_runtime(self) -> None:
        self._graphed_decoder = GraphedFunction(self.model.vae.decoder)
        self._caption_conditions: dict[str, Condition] = {}

    @cached_property
    def _graphed_sampler(self) -> GraphedFunction:
        # Autocast would cast these weights again at every step.
        denoiser = self._cast_weights(self._denoiser, self._denoiser.blocks)
        linears = [
            module
            for module in (*denoiser.blocks.modules(), *denoiser.skip_projections)
            if isinstance(module, nn.Linear)
        ]
        return GraphedFunction(partial(sampler.sample_latents, self._pack_weights(denoiser, linears)))

    @property
    def max_seconds(self) -> float:
        """The longest clip duration that the model supports, in seconds."""
        return (self.config.vae.max_frames + 1) / FPS

    @overload
    def generate(
        self,
        prompt: str,
        *,
        seconds: float | None = None,
        seed: int = 0,
        guidance: float | None = None,
        steps: int | None = None,
        allow_nearest: bool = False,
        constraints: "ConstraintSource | None" = None,
    ) -> Motion: ...
    @overload
    def generate(
        self,
        prompt: list[str] | tuple[str, ...],
        *,
        seconds: float | Sequence[float] | None = None,
        seed: int = 0,
        guidance: float | None = None,
        steps: int | None = None,
        allow_nearest: bool = False,
        constraints: "ConstraintSource | None" = None,
    ) -> list[Motion]: ...
    def generate(
        self,
        prompt: str | Sequence[str],
        *,
        seconds: float | Sequence[float] | None = None,
        seed: int = 0,
        guidance: float | None = None,
        steps: int | None = None,
        allow_nearest: bool = False,
        constraints: "ConstraintSource | None" = None,
    ) -> Motion | list[Motion]:
        """Generate a clip for a single `prompt`, or a list of clips for a list.

        The noise of each clip derives from `seed` and its index in the list. If `seconds` is None, a clip has the
        duration of the most similar training caption's clips. A starter rejects an unknown prompt; with
        `allow_nearest` it generates the nearest known action, with that action's caption. Each clip is steered
        and solved to meet `constraints`, a file or a list, and has its errors in `constraint_reports`.
        """
        motions = list(
            self.iter_clips(
                prompt,
                seconds=seconds,
                seed=seed,
                guidance=guidance,
                steps=steps,
                allow_nearest=allow_nearest,
                constraints=constraints,
            )
        )
        return motions[0] if isinstance(prompt, str) else motions

    @torch.no_grad()
    def iter_clips(
        self,
        prompt: str | Sequence[str],
        *,
        seconds: float | Sequence[float] | None = None,
        seed: int = 0,
        guidance: float | None = None,
        steps: int | None = None,
        allow_nearest: bool = False,
        constraints: "ConstraintSource | None" = None,
    ) -> Iterator[Motion]:
        """Yield the clips of `generate` as they complete. All arguments are validated before the first clip."""
        prompts, durations = broadcast_durations(prompt, seconds)
        requested_frame_counts = [None if duration is None else self._count_frames(duration) for duration in durations]
        options = self._resolve_sampling_options(steps, guidance)
        if constraints:
            yield from self._iter_constrained_clips(prompt, seconds, constraints, seed, allow_nearest, **options)
            return
        accepted_prompts = self._accept_prompts(prompts, allow_nearest)

        full_batch_count = len(prompts) // GENERATION_BATCH_SIZE
        sample_latents = self._graphed_sampler.select_callable(full_batch_count)
        decoder = self._graphed_decoder.select_callable(full_batch_count)
        for start in range(0, len(prompts), GENERATION_BATCH_SIZE):
            batch_slice = slice(start, start + GENERATION_BATCH_SIZE)
            batch_prompts = accepted_prompts[batch_slice]
            encoded_prompts = self._encode_accepted_prompts(batch_prompts)
            seeds = [derive_clip_seed(seed, start + i) for i in range(len(batch_prompts))]
            frame_counts = [
                frame_count or round(min(default_seconds, self.max_seconds) * FPS)
                for frame_count, default_seconds in zip(
                    requested_frame_counts[batch_slice], encoded_prompts.seconds, strict=True
                )
            ]
            latents = self._sample_latents(
                sample_latents, self._compute_condition(encoded_prompts.features), seeds, options
            )
            clips = self._decode_latents(latents, frame_counts, decoder)
            for accepted_prompt, features in zip(batch_prompts, clips, strict=True):
                yield self._add_provenance(self.layout.decode(features, [accepted_prompt.caption]), [accepted_prompt])

    @torch.no_grad()
    def generate_features(self, captions: list[str], frames: list[int], seeds: list[int]) -> list[Features]:
        """Return the decoder's features for `captions` without post-processing, for benchmarks.

        The clips form one batch. `frames` and `seeds` have one entry per clip. Long captions are truncated as in
        training.
        """
        return self._generate_from_condition(
            self._compute_condition(self._encode_prompts(captions).features), frames, seeds
        )

    @torch.no_grad()
    def regenerate_features(self, captions: list[str], frame_counts: list[int], seeds: list[int]) -> list[Features]:
        """Run `generate_features` for `captions` that recur across calls, caching the condition of each."""
        condition_cache = self._caption_conditions
        # Each caption is encoded in a batch of one, so that its rounding does not depend on the other captions.
        for caption in captions:
            if caption not in condition_cache:
                condition_cache[caption] = self._compute_condition(self._encode_prompts([caption]).features)[0]
        return self._generate_from_condition(
            torch.stack([condition_cache[caption] for caption in captions]), frame_counts, seeds
        )

    @torch.no_grad()
    def reconstruct_features(self, features: Features) -> Features:
        """Return the VAE's reconstruction of one clip's unnormalised `features`, from the posterior mean."""
        return self._decode_latents(self._encode_features(features), [features.shape[1]])[0]

    @torch.no_grad()
    def encode(self, motion: Motion) -> Float[Tensor, "latent_tokens width"]:
        """Return the posterior mean of `motion`: the latent tokens of person A, person B and the interaction."""
        return self._encode_motion(motion)[0][0]

    @torch.no_grad()
    def decode(self, latents: Float[Tensor, "latent_tokens width"], *, seconds: float) -> Motion:
        """Decode `latents` to a clip of duration `seconds`, with the first person at the origin."""
        if latents.shape != (expected_shape := (self.config.vae.latent_token_count, self.config.vae.width)):
            raise InputError(f"latents must have shape {list(expected_shape)}, not {list(latents.shape)}")
        (features,) = self._decode_latents(latents[None].to(self.device, torch.float32), [self._count_frames(seconds)])
        return self._add_provenance(self.layout.decode(features))

    @torch.no_grad()
    def reconstruct(self, motion: Motion) -> Motion:
        """Return the VAE's reconstruction of `motion`, in the same world frame, at 30 fps."""
        return self._add_provenance(
            self._decode_to_world(*self._encode_motion(motion), motion.captions), source_motion=motion
        )

    @torch.no_grad()
    def vary(
        self,
        motion: Motion,
        prompt: str | None = None,
        *,
        keep: Role | Collection[Role],
        seed: int = 0,
        guidance: float | None = None,
        steps: int | None = None,
        allow_nearest: bool = False,
    ) -> Motion:
        """Keep the latents of `motion` that `keep` names ("a", "b", "interaction"), and sample the others.

        The result is in the world frame of `motion`. `prompt` defaults to its first caption; if there is neither,
        sampling is unconditional.
        """
        vae_config = self.config.vae
        fixed_roles = [keep] if isinstance(keep, str) else list(keep)
        if not fixed_roles or set(fixed_roles) - set(vae_config.roles):
            raise InputError(
                f"cannot keep {keep!r}; this model's separate latents are: {', '.join(vae_config.roles) or 'none'}"
            )
        prompts = list(motion.captions[:1]) if prompt is None else [prompt]
        options = self._resolve_sampling_options(steps, guidance)
        accepted_prompts = self._accept_prompts(prompts, allow_nearest)
        known_latents, tracks = self._encode_motion(motion)
        keep_mask = torch.zeros(vae_config.latent_token_count, 1, dtype=torch.bool, device=self.device)
        for role in vae_config.roles:
            keep_mask[vae_config.get_role_slice(role)] = role in fixed_roles
        condition = (
            self._compute_condition(self._encode_accepted_prompts(accepted_prompts).features)
            if prompts
            else self._null_condition[None]
        )
        latents = self._sample_latents(
            self._graphed_sampler, condition, [derive_clip_seed(seed, 0)], options, known_latents, keep_mask
        )
        variation = self._decode_to_world(
            latents, tracks, [accepted_prompt.caption for accepted_prompt in accepted_prompts]
        )
        return self._add_provenance(variation, accepted_prompts, motion)

    def _steer_sample(
        self,
        prompts: Sequence[AcceptedPrompt],
        frame_counts: Sequence[int],
        constraints: "ConstraintSet",
        seed: int,
        **options: Any,
    ) -> "tuple[Features, StageErrors]":
        from dhvae.steering import CANDIDATE_COUNT, steer_latents

        options = options or self._resolve_sampling_options(None, None)
        condition = self._compute_condition(self._encode_accepted_prompts(prompts).features)
        seeds = [seed, *(derive_seed(seed, index) for index in range(1, CANDIDATE_COUNT))]
        candidates = self._sample_latents(self._graphed_sampler, condition.expand(len(seeds), -1), seeds, options)
        latents, stage_errors = steer_latents(
            self.model,
            self._sample_noise(seeds),
            candidates,
            condition,
            self._null_condition,
            options["guidance_scale"],
            constraints,
            lambda latents: self._plan_guide(self._decode_latents(latents, list(frame_counts))[0], constraints),
        )
        return self._decode_latents(latents, list(frame_counts))[0], stage_errors

    def _count_frames(self, seconds: float) -> int:
        check_seconds(seconds, self.max_seconds)
        return round(seconds * FPS)

    def _resolve_sampling_options(self, step_count: int | None, guidance_scale: float | None) -> dict[str, float]:
        """Return the validated sampler arguments, with the checkpoint's defaults for None values."""
        overrides = {
            name: option_value
            for name, option_value in (("sampling_steps", step_count), ("guidance", guidance_scale))
            if option_value is not None
        }
        config = replace(self._denoiser.config, **overrides)
        return {"step_count": config.sampling_steps, "guidance_scale": config.guidance}

    def _compute_condition(self, features: TextFeatures) -> Condition:
        with autocast(self.device, self.dtype):
            return self._denoiser.text_head(features)

    @cached_property
    def _null_condition(self) -> Condition:
        return self._compute_condition(self._encode_text([""]))[0]

    def _sample_noise(self, seeds: list[int]) -> Latents:
        latent_shape = (self.config.vae.latent_token_count, self.config.vae.width)
        return torch.stack(
            [torch.randn(latent_shape, generator=torch.Generator().manual_seed(check_seed(seed))) for seed in seeds]
        ).to(self.device)

    def _sample_latents(
        self,
        sample_latents: Callable[..., Latents],
        condition: Condition,
        seeds: list[int],
        options: dict[str, float],
        *inpainting_inputs: Tensor,
    ) -> Latents:
        """Sample one clip per seed. `inpainting_inputs` is empty, or holds `known_latents` and `keep_mask`."""
        null_condition = self._null_condition
        with autocast(self.device, self.dtype):
            padded_noise = pad_batch(self._sample_noise(seeds))
            latents = sample_latents(padded_noise, pad_batch(condition), null_condition, *inpainting_inputs, **options)
        return latents[: len(condition)]

    def _generate_from_condition(
        self, condition: Condition, frame_counts: list[int], seeds: list[int]
    ) -> list[Features]:
        options = self._resolve_sampling_options(None, None)
        return self._decode_latents(
            self._sample_latents(self._graphed_sampler, condition, seeds, options), frame_counts
        )

    def _decode_latents(
        self, latents: Latents, frame_counts: list[int], decoder: Callable[..., Tensor] | None = None
    ) -> list[Features]:
        """Return the unnormalised CPU features of each clip in `latents`, resampled to its entry of `frame_counts`."""
        vae_config = self.config.vae
        lengths = [vae_config.get_input_frame_count(frame_count) for frame_count in frame_counts]
        # A CUDA graph pads every clip to one length. On the CPU, small batches keep the activations in the cache.
        has_fixed_shapes = uses_cuda_graphs(self.device)
        clips = []
        token_count = self.model.vae.decoder.count_tokens(max(lengths))
        batch_size = (
            len(latents) if has_fixed_shapes else max(1, _MAX_CPU_BATCH_ELEMENTS // (token_count * vae_config.width))
        )
        for batch_latents, batch_lengths in zip(
            latents.split(batch_size), torch.tensor(lengths).split(batch_size), strict=True
        ):
            max_length = (
                vae_config.get_input_frame_count(vae_config.max_frames)
                if has_fixed_shapes
                else int(batch_lengths.max())
            )
            length_arguments = (
                [pad_batch(batch_lengths.to(self.device))]
                if has_fixed_shapes or batch_lengths.min() < max_length
                else []
            )
            with autocast(self.device, self.dtype):
                features = (decoder or self._graphed_decoder)(
                    pad_batch(batch_latents), *length_arguments, frame_count=max_length
                )
            clips += self.model.normalizer.denormalize(features[: len(batch_latents)]).cpu()
        return [
            _resample_features(clip[:, :length], frame_count, self.layout)
            for clip, length, frame_count in zip(clips, lengths, frame_counts, strict=True)
        ]

    def _encode_features(self, features: Features) -> Latents:
        features = _resample_features(features, self.config.vae.get_input_frame_count(features.shape[1]), self.layout)
        return self.model.vae.encoder(self.model.normalizer(features[None].to(self.device))).mean

    def _decode_to_world(self, latents: Latents, source_tracks: Tracks, captions: Sequence[str]) -> Motion:
        """Decode `latents` to a clip with the frame count and the world frame of `source_tracks`."""
        tracks = self.layout.features_to_tracks(self._decode_latents(latents, [source_tracks.shape[1]])[0])
        return self.layout.tracks_to_motion(
            self.layout.compute_canonical_transform(source_tracks).to_world(tracks), captions
        )

    def _encode_motion(self, motion: Motion) -> tuple[Latents, Tracks]:
        """Validate the duration of `motion`, and return its posterior mean and its tracks."""
        if not MIN_FRAMES <= round(motion.seconds * FPS) <= self.config.vae.max_frames + 1:
            raise InputError(
                f"the clip lasts {motion.seconds:.2f} s, but this model takes {MIN_FRAMES / FPS:g} to "
                f"{self.max_seconds:g} s; select a segment with --start and --seconds, or Motion.crop"
            )
        tracks = self.layout.motion_to_tracks(motion)
        return self._encode_features(self.layout.tracks_to_features(torch.cat([tracks, tracks[:, -1:]], dim=1))), tracks

"""The `InterCMDM` inference pipeline, which generates clips, rollouts, reactions and streams from text."""

import math
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import replace
from functools import cached_property, partial
from itertools import accumulate
from typing import Any, TypedDict, Unpack, get_args, overload

import torch

from hhi_core.constraints import (
    ConstraintSet,
    ConstraintSource,
    Guide,
    StageErrors,
    compose_group,
    count_group_frames,
    schedule_pairs,
    select_candidate,
)
from hhi_core.datasets import MIN_FRAMES
from hhi_core.features import FPS, Features
from hhi_core.learning import (
    GENERATION_BATCH_SIZE,
    MAX_SECONDS,
    MIN_SECONDS,
    AcceptedPrompt,
    DirectablePipeline,
    TextFeatures,
    broadcast_durations,
    check_seconds,
    require_denoiser,
)
from hhi_core.metrics import jitter
from hhi_core.motion import Motion, concatenate_motions, merge_people
from hhi_core.runtime import derive_clip_seed, derive_seed
from hhi_core.settings import require
from intercmdm.codec import LatentCodec
from intercmdm.config import FRAMES_PER_TOKEN, MODES, Mode, ModelConfig, SamplingConfig, Schedule, Strategy
from intercmdm.denoiser import Denoiser
from intercmdm.egocentric_rollout import EgocentricRollout
from intercmdm.masks import MaskSpec
from intercmdm.model import Model
from intercmdm.recentering import tracks_to_world_features
from intercmdm.rollout import Rollout
from intercmdm.sampler import Sampler
from intercmdm.steering import (
    BlockSteering,
    GuideFunction,
    SteerableRollout,
    build_following_guide,
    compute_distance_limits,
    steer_window,
)
from intercmdm.stream import Stream, StreamPrompt

_JITTER_MARGIN = 50.0
"""In m/s³."""
_MAX_CANDIDATES = 16
_MAX_CANDIDATE_FRAMES = 4800
"""The limit on the total length of the samples from which a constrained clip is selected."""
_MAX_TOTAL_SECONDS = 10 * MAX_SECONDS
"""The limit on the total duration of a list of clips. A stream has no limit."""


class SamplingOverrides(TypedDict, total=False):
    """Overrides of the checkpoint's `SamplingConfig`. A value of None keeps the checkpoint's setting."""

    schedule: Schedule | None
    steps: int | None
    guidance: float | None
    temperature: float | None
    lag: int | None


def _count_frames(seconds: float) -> int:
    check_seconds(seconds)
    return round(seconds * FPS)


def _pad_with_last_frame(features: Features, frame_count: int) -> Features:
    """Return `features` extended to `frame_count` frames by repeating the last frame."""
    return features[..., torch.arange(frame_count).clamp(max=features.shape[-2] - 1), :]


def _resample_aligned_to_end(motion: Motion) -> Motion:
    """Resample `motion` to the model's frame rate so that its last frame is preserved."""

    def reverse_time(clip: Motion) -> Motion:
        return replace(clip, joints=clip.joints[:, ::-1].copy(), rotations=clip.rotations[:, ::-1].copy())

    return reverse_time(reverse_time(motion).resample(FPS))


class InterCMDM(DirectablePipeline[Model]):
    """A pipeline that generates two-person motion of any length from text. Load it with `from_pretrained`."""

    MODEL = Model
    config: ModelConfig

    @property
    def _denoiser(self) -> Denoiser:
        return require_denoiser(self.model.denoiser)

    def _initialize_runtime(self) -> None:
        self._codec = LatentCodec(self.model, self.dtype)
        self.block_frames = self.config.denoiser.block * FRAMES_PER_TOKEN

    @cached_property
    def _sampler(self) -> Sampler:
        # Autocast would cast these weights again at every call.
        denoiser = self._cast_weights(self._denoiser, self._denoiser.layers)
        return Sampler(self._pack_weights(denoiser, denoiser.get_step_linears()), self.dtype)

    @overload
    def generate(
        self,
        prompt: str,
        *,
        seconds: float | None = None,
        seed: int = 0,
        mode: Mode = "simultaneous",
        allow_nearest: bool = False,
        constraints: ConstraintSource | None = None,
        **options: Unpack[SamplingOverrides],
    ) -> Motion: ...
    @overload
    def generate(
        self,
        prompt: list[str] | tuple[str, ...],
        *,
        seconds: float | Sequence[float] | None = None,
        seed: int = 0,
        mode: Mode = "simultaneous",
        allow_nearest: bool = False,
        constraints: ConstraintSource | None = None,
        **options: Unpack[SamplingOverrides],
    ) -> list[Motion]: ...
    def generate(
        self,
        prompt: str | Sequence[str],
        *,
        seconds: float | Sequence[float] | None = None,
        seed: int = 0,
        mode: Mode = "simultaneous",
        allow_nearest: bool = False,
        constraints: ConstraintSource | None = None,
        **options: Unpack[SamplingOverrides],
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
                mode=mode,
                allow_nearest=allow_nearest,
                constraints=constraints,
                **options,
            )
        )
        return motions[0] if isinstance(prompt, str) else motions

    def iter_clips(
        self,
        prompt: str | Sequence[str],
        *,
        seconds: float | Sequence[float] | None = None,
        seed: int = 0,
        mode: Mode = "simultaneous",
        allow_nearest: bool = False,
        constraints: ConstraintSource | None = None,
        **options: Unpack[SamplingOverrides],
    ) -> Iterator[Motion]:
        """Yield the clips of `generate` as they complete. All arguments are validated before the first clip."""
        if constraints:
            yield from self._iter_constrained_clips(
                prompt, seconds, constraints, seed, allow_nearest, mode=mode, **options
            )
            return
        prompts, requested_frame_counts = self._validate_request(prompt, seconds, _MAX_TOTAL_SECONDS, allow_nearest)
        for start in range(0, len(prompts), GENERATION_BATCH_SIZE):
            batch_prompts = prompts[start : start + GENERATION_BATCH_SIZE]
            text_features, frame_counts = self._prepare_prompts(
                batch_prompts, requested_frame_counts[start : start + GENERATION_BATCH_SIZE]
            )
            seeds = [derive_clip_seed(seed, start + index) for index in range(len(batch_prompts))]
            clips = self._generate_batch(text_features, frame_counts, seeds, mode, options)
            yield from (
                self._features_to_motion(clip, [accepted_prompt])
                for clip, accepted_prompt in zip(clips, batch_prompts, strict=True)
            )

    def rollout(
        self,
        prompts: Sequence[str],
        *,
        seconds: float | Sequence[float] | None = None,
        seed: int = 0,
        mode: Mode = "simultaneous",
        strategy: Strategy = "latent",
        allow_nearest: bool = False,
        constraints: ConstraintSource | None = None,
        **options: Unpack[SamplingOverrides],
    ) -> Motion:
        """Generate one clip that follows `prompts` in sequence, switching at the nearest block boundaries.

        The default `strategy` keeps the latent context. The others are the paper's baselines: `reencode` decodes and
        re-encodes the context at each switch, and `stitch` concatenates independent clips. The frames of
        `constraints` count from the start of the whole clip.
        """
        accepted_prompts, requested_frame_counts = self._validate_request(prompts, seconds, MAX_SECONDS, allow_nearest)
        require(bool(accepted_prompts), "give at least one prompt")
        text_features, frame_counts = self._prepare_prompts(accepted_prompts, requested_frame_counts)
        check_seconds(sum(frame_counts) / FPS)
        if constraints:
            require(strategy == "latent", f"constraints need the latent strategy, not {strategy!r}")
            clip_seed = derive_clip_seed(seed, 0)
            return self._generate_constrained(
                accepted_prompts, frame_counts, constraints, clip_seed, mode=mode, **options
            )
        segment_texts = (text_features.select_batch([index]) for index in range(len(accepted_prompts)))
        (clip,) = self._generate_sequence(
            segment_texts, frame_counts, [derive_clip_seed(seed, 0)], mode, strategy, options
        )
        return self._features_to_motion(clip, accepted_prompts)

    def generate_group(
        self,
        pairs: Sequence[tuple[int, int, str]],
        *,
        seconds: float | None = None,
        seed: int = 0,
        allow_nearest: bool = False,
        **options: Unpack[SamplingOverrides],
    ) -> Motion:
        """Generate a refined clip of 3 to 8 people, from `pairs` of two people's indices and a prompt.

        Pairs with no person in common act at the same time, and a person in several pairs acts in one after another.
        `seconds` is by default long enough for every action.
        """
        scheduled_pairs = schedule_pairs(pairs)
        prompts = self._accept_prompts([pair.prompt for pair in scheduled_pairs], allow_nearest)
        text_features, action_frame_counts = self._prepare_prompts(prompts, [None] * len(prompts))
        frame_count = count_group_frames(scheduled_pairs, seconds, max(action_frame_counts) / FPS, FPS)
        # An early pair's clip starts before the scene, so that its key event falls in its round.
        frame_counts = [frame_count + action_frame_count // 2 for action_frame_count in action_frame_counts]
        seeds = [derive_clip_seed(seed, index) for index in range(len(prompts))]
        samples = self._generate_batch(text_features, frame_counts, seeds, "simultaneous", options)
        rest_joints = {}
        clips = []
        for pair, prompt, features in zip(scheduled_pairs, prompts, samples, strict=True):
            known_rest_joints = {
                role: rest_joints[index] for role, index in enumerate(pair.people) if index in rest_joints
            }
            clips.append(replace(self._fit_bodies(features, known_rest_joints), captions=[prompt.caption]))
            rest_joints |= dict(zip(pair.people, clips[-1].rest_joints, strict=True))
        return self._add_provenance(compose_group(scheduled_pairs, clips, frame_count, self.device), prompts)

    def react(
        self,
        motion: Motion,
        prompt: str | None = None,
        *,
        seconds: float | None = None,
        seed: int = 0,
        mode: Mode | None = None,
        max_distance: float | None = None,
        allow_nearest: bool = False,
        **options: Unpack[SamplingOverrides],
    ) -> Motion:
        """Generate a partner for a one-person `motion`, or continue a two-person `motion` for `seconds`.

        The result includes the input, in its world frame and at its frame rate, on the standard skeleton. `prompt`
        defaults to the first caption of `motion`. `mode` defaults to `reactive` for one person, else `simultaneous`.
        A partner is steered to stay within `max_distance` metres, by default the distance in the model's own clips.
        """
        self._check_reaction_input(motion, prompt, seconds)
        require(max_distance is None or max_distance >= 0.3, f"max_distance must be 0.3 m or more, not {max_distance}")
        (accepted_prompt,), requested_frame_counts = self._validate_request(
            motion.captions[0] if prompt is None else prompt, seconds, MAX_SECONDS, allow_nearest
        )
        text_features, (frame_count,) = self._prepare_prompts([accepted_prompt], requested_frame_counts)
        input_motion = replace(motion.retarget(), captions=[accepted_prompt.caption])
        seeds = [derive_clip_seed(seed, 0)]
        if input_motion.num_people == 1:
            output_motion = self._generate_partner(
                input_motion, accepted_prompt, text_features, seeds, mode or "reactive", options, max_distance
            )
        else:
            output_motion = self._generate_continuation(
                input_motion, text_features, frame_count, seeds, mode or "simultaneous", options
            )
        return self._add_provenance(output_motion, [accepted_prompt], motion)

    def stream(
        self,
        prompt: str,
        *,
        seed: int = 0,
        mode: Mode = "simultaneous",
        allow_nearest: bool = False,
        **options: Unpack[SamplingOverrides],
    ) -> Stream:
        """Return an infinite iterator of blocks of `block_frames` frames, with constant time and memory per block.

        By default, each block is denoised in `rollout.stream_steps` steps before the next starts. No `mode` attends to
        a later block.
        """
        require(self.config.denoiser.attention != "bidirectional", "a bidirectional model cannot stream; use sample")
        options["schedule"] = options.get("schedule") or "autoregressive"
        if options.get("steps") is None and options["schedule"] == "autoregressive":
            options["steps"] = self.config.rollout.stream_steps
        rollout, sampling = self._create_rollout([derive_clip_seed(seed, 0)], options)

        def encode_prompt(text: str) -> StreamPrompt:
            (accepted_prompt,) = self._accept_prompts([text], allow_nearest)
            condition = self._sampler.build_condition(self._encode_accepted_prompts([accepted_prompt]).features)
            return StreamPrompt(
                accepted_prompt.caption, condition, partial(self._add_provenance, prompts=[accepted_prompt])
            )

        build_mask = partial(self._build_mask_spec, sampling=sampling, is_causal=True)
        return Stream(rollout, self.layout, encode_prompt, build_mask, prompt, mode)

    def generate_features(
        self,
        captions: list[str],
        frames: list[int],
        seeds: list[int],
        mode: Mode = "simultaneous",
        **options: Unpack[SamplingOverrides],
    ) -> list[Features]:
        """Return unprocessed features for `captions`, for benchmarks. `frames` and `seeds` have one entry per clip."""
        return self._generate_batch(self._encode_prompts(captions).features, frames, seeds, mode, options)

    def react_features(
        self,
        captions: list[str],
        actors: list[Features],
        seeds: list[int],
        mode: Mode = "reactive",
        **options: Unpack[SamplingOverrides],
    ) -> list[Features]:
        """Return unprocessed features as `generate_features` does, with each first person fixed to `actors`."""
        return self._generate_reactions(self._encode_prompts(captions).features, actors, seeds, mode, options)

    def rollout_features(
        self,
        captions: list[list[str]],
        frame_counts: list[int],
        seeds: list[int],
        mode: Mode = "simultaneous",
        strategy: Strategy = "latent",
        **options: Unpack[SamplingOverrides],
    ) -> Features:
        """Return unprocessed features for each sequence in `captions`. All share the segment `frame_counts`."""
        segment_texts = (
            self._encode_prompts(segment_captions).features for segment_captions in zip(*captions, strict=True)
        )
        return self._generate_sequence(segment_texts, frame_counts, seeds, mode, strategy, options)

    def reconstruct_features(self, features: Features) -> Features:
        """Return the VAE's reconstruction of one clip's unnormalised `features`, from the posterior mean."""
        frame_count = features.shape[1]
        padded_features = _pad_with_last_frame(features, math.ceil(frame_count / FRAMES_PER_TOKEN) * FRAMES_PER_TOKEN)
        reconstruction, _ = self._codec.decode(self._codec.encode(padded_features[None].to(self.device)))
        return reconstruction[0, :, :frame_count].cpu()

    def _check_reaction_input(self, motion: Motion, prompt: str | None, seconds: float | None) -> None:
        require(motion.num_people <= 2, f"the clip shows {motion.num_people} people; give one, or two to continue")
        require(prompt is not None or bool(motion.captions), "the clip has no caption; give a prompt")
        require(
            seconds is None or motion.num_people == 2,
            "a generated partner has the duration of the input clip; leave out seconds",
        )
        require(
            motion.num_people == 1 or not motion.objects,
            "the model cannot continue a clip with objects; convert the clip to .bvh, which omits them",
        )
        min_seconds = max(MIN_FRAMES, self.block_frames) / FPS
        require(
            min_seconds <= motion.seconds + 1e-6 and motion.seconds <= MAX_SECONDS,
            f"the clip lasts {motion.seconds:.2f} s; it must last from {min_seconds:g} to {MAX_SECONDS} s",
        )

    def _generate_partner(
        self,
        actor: Motion,
        prompt: AcceptedPrompt,
        text: TextFeatures,
        seeds: list[int],
        mode: Mode,
        options: SamplingOverrides,
        max_distance: float | None,
    ) -> Motion:
        """Return the one-person clip `actor` together with a generated partner, at the frame rate of `actor`."""
        tracks = self.layout.motion_to_tracks(actor.select(0, 0))
        actor_features = tracks_to_world_features(tracks, self.layout)[:1]
        if max_distance is None:
            frame_count = round(self._get_action_seconds(prompt) * FPS)
            (free_pair,) = self._generate_batch(text, [frame_count], seeds, "simultaneous", options)
            max_distances = compute_distance_limits(self.layout.compute_joints(free_pair))
        else:
            max_distances = torch.tensor([max_distance])
        build_guide = partial(build_following_guide, max_distances)
        (features,) = self._generate_reactions(text, [actor_features], seeds, mode, options, build_guide)
        pair = self._features_to_motion(_pad_with_last_frame(features, features.shape[1] + 1), [prompt])
        partner = pair.select(1).resample(actor.fps)
        return merge_people([actor, partner.crop(0, actor.num_frames)])

    def _generate_continuation(
        self,
        prefix: Motion,
        text: TextFeatures,
        frame_count: int,
        seeds: list[int],
        mode: Mode,
        options: SamplingOverrides,
    ) -> Motion:
        """Return the two-person clip `prefix` extended by `frame_count` frames, counted at the model's frame rate."""
        prefix_tracks = self.layout.motion_to_tracks(_resample_aligned_to_end(prefix))
        prefix_features = tracks_to_world_features(prefix_tracks, self.layout)
        rollout, sampling = self._create_rollout(seeds, options)
        rollout.set_prefix(prefix_features[None].to(self.device))
        features = self._extend_rollout(rollout, text, frame_count, self._build_mask_spec(mode, sampling))[0]
        tracks = self.layout.features_to_tracks(features)
        continuation = self.layout.tracks_to_motion(tracks, prefix.captions, prefix.rest_joints)
        # Prepend the last input frame, so that resampling to another frame rate is aligned with it.
        continuation = concatenate_motions([replace(prefix.crop(-1), fps=FPS), continuation, continuation.crop(-1)])
        continuation = continuation.resample(prefix.fps).crop(1, 1 + round(frame_count * prefix.fps / FPS))
        return concatenate_motions([prefix, continuation])

    def _validate_request(
        self,
        prompt: str | Sequence[str],
        seconds: float | Sequence[float] | None,
        max_total_seconds: float,
        allow_nearest: bool,
    ) -> tuple[list[AcceptedPrompt], list[int | None]]:
        """Return the accepted prompts, and the requested frame count of each (None for the default)."""
        prompts, durations = broadcast_durations(prompt, seconds)
        requested_frame_counts = [None if duration is None else _count_frames(duration) for duration in durations]
        total_seconds = sum(filter(None, requested_frame_counts)) / FPS
        require(
            total_seconds <= max_total_seconds,
            f"the seconds must be from {MIN_SECONDS:g} to {max_total_seconds} in total, not {total_seconds:g}",
        )
        return self._accept_prompts(prompts, allow_nearest), requested_frame_counts

    def _prepare_prompts(
        self, prompts: list[AcceptedPrompt], requested_frame_counts: list[int | None]
    ) -> tuple[TextFeatures, list[int]]:
        """Return the text features of `prompts`, and their frame counts with defaults filled in."""
        encoded_prompts = self._encode_accepted_prompts(prompts)
        return encoded_prompts.features, [
            frame_count or round(default_seconds * FPS)
            for frame_count, default_seconds in zip(requested_frame_counts, encoded_prompts.seconds, strict=True)
        ]

    def _generate_batch(
        self, text: TextFeatures, frame_counts: list[int], seeds: list[int], mode: Mode, options: SamplingOverrides
    ) -> list[Features]:
        rollout, sampling = self._create_rollout(seeds, options, frame_counts)
        clips = self._extend_rollout(rollout, text, max(frame_counts), self._build_mask_spec(mode, sampling))
        return [clip[:, :frame_count] for clip, frame_count in zip(clips, frame_counts, strict=True)]

    def _generate_reactions(
        self,
        text: TextFeatures,
        actors: list[Features],
        seeds: list[int],
        mode: Mode,
        options: SamplingOverrides,
        build_guide: GuideFunction | None = None,
    ) -> list[Features]:
        frame_counts = [actor.shape[1] for actor in actors]
        rollout, sampling = self._create_rollout(seeds, options, frame_counts)
        self._set_steering(rollout, sampling, build_guide)
        padded_frame_count = math.ceil(max(frame_counts) / self.block_frames) * self.block_frames
        rollout.set_actor(
            torch.stack([_pad_with_last_frame(actor, padded_frame_count) for actor in actors]).to(self.device)
        )
        clips = self._extend_rollout(rollout, text, max(frame_counts), self._build_mask_spec(mode, sampling))
        return [clip[:, :frame_count] for clip, frame_count in zip(clips, frame_counts, strict=True)]

    def _generate_sequence(
        self,
        texts: Iterable[TextFeatures],
        frame_counts: list[int],
        seeds: list[int],
        mode: Mode,
        strategy: Strategy,
        options: SamplingOverrides,
        prefix: Features | None = None,
        build_guide: GuideFunction | None = None,
    ) -> Features:
        require(strategy in get_args(Strategy), f"unknown strategy {strategy!r}; use {', '.join(get_args(Strategy))}")
        rollout, sampling = self._create_rollout(seeds, options)
        self._set_steering(rollout, sampling, build_guide)
        if prefix is not None:
            rollout.set_prefix(prefix.expand(len(seeds), -1, -1, -1).to(self.device))
        segments = []
        start_frame = 0
        total_frame_count = sum(frame_counts)
        for index, (text, end_frame) in enumerate(zip(texts, accumulate(frame_counts), strict=True)):
            if index < len(frame_counts) - 1:
                end_frame = min(round(end_frame / self.block_frames) * self.block_frames, total_frame_count)
            if end_frame <= start_frame:
                continue
            if start_frame and strategy == "stitch":
                rollout, _ = self._create_rollout([derive_seed(seed, index) for seed in seeds], options)
            elif start_frame and strategy == "reencode":
                rollout.slide_window(force_recenter=True, fade_error=False)
            segments.append(
                self._extend_rollout(rollout, text, end_frame - start_frame, self._build_mask_spec(mode, sampling))
            )
            start_frame = end_frame
        return torch.cat(segments, dim=2)

    def _set_steering(self, rollout: Rollout, sampling: SamplingConfig, build_guide: GuideFunction | None) -> None:
        if build_guide and isinstance(rollout, EgocentricRollout):
            rollout.steer = BlockSteering(self.layout, build_guide, sampling.steps)
        elif build_guide and isinstance(rollout, SteerableRollout):
            rollout.steer = partial(steer_window, self.layout, build_guide)

    def _steer_sample(
        self,
        prompts: Sequence[AcceptedPrompt],
        frame_counts: Sequence[int],
        constraints: ConstraintSet,
        seed: int,
        **options: Any,
    ) -> tuple[Features, StageErrors]:
        mode = options.pop("mode", "simultaneous")
        sampling_overrides: Any = options
        text_features = self._encode_accepted_prompts(prompts).features
        # Keyframes that open the clip are the model's context, and the rollout is then in their world frame.
        prefix, prefix_length = None, 0
        if opening_poses := constraints.build_opening_poses():
            prefix_length = min(opening_poses.num_frames, frame_counts[0] - 1)
            context_frames = torch.arange(prefix_length - max(prefix_length, self.block_frames), prefix_length)
            tracks = self.layout.motion_to_tracks(opening_poses)[:, context_frames.clamp(min=0)]
            prefix = tracks_to_world_features(tracks, self.layout)[None]

        def generate_samples(seeds: list[int], build_guide: GuideFunction | None = None) -> Features:
            texts = (text_features.select_batch([index] * len(seeds)) for index in range(len(prompts)))
            segment_lengths = [frame_counts[0] - prefix_length, *frame_counts[1:]]
            features = self._generate_sequence(
                texts, segment_lengths, seeds, mode, "latent", sampling_overrides, prefix, build_guide
            )
            return (
                features
                if prefix is None
                else torch.cat([prefix[:, :, -prefix_length:].expand(len(seeds), -1, -1, -1), features], dim=2)
            )

        candidate_count = min(_MAX_CANDIDATES, math.ceil(_MAX_CANDIDATE_FRAMES / constraints.frame_count))
        seeds = [seed, *(derive_seed(seed, "candidate", index) for index in range(1, candidate_count))]
        candidates = generate_samples(seeds)
        index = select_candidate(self.layout.compute_joints(candidates), constraints, should_place=prefix is None)
        joints = self.layout.compute_joints(candidates[[index]])
        stage_errors = {"placement": constraints.compute_errors(constraints.place(joints))[0].tolist()}
        guide = self._plan_guide(candidates[index], constraints)

        def crop_guide(span_joints: torch.Tensor, start_frame: int) -> Guide:
            return guide.crop(prefix_length + start_frame, prefix_length + start_frame + span_joints.shape[1])

        (steered_features,) = generate_samples([seeds[index]], crop_guide)
        # Steering far from the model's range makes it shake, and the solver then does better from the plain sample.
        is_smooth = jitter(self.layout.compute_joints(steered_features), FPS) < 2 * jitter(joints, FPS) + _JITTER_MARGIN
        return steered_features if is_smooth else candidates[index], stage_errors

    def _build_mask_spec(self, mode: Mode, sampling: SamplingConfig, *, is_causal: bool = False) -> MaskSpec:
        require(mode in MODES, f"unknown mode {mode!r}; use {', '.join(MODES)}")
        supports_modes = self.config.denoiser.streams != "single" and self.config.denoiser.attention != "bidirectional"
        require(
            supports_modes or mode in MODES[:2],
            f"this model always attends across both people, so it has no {mode} mode",
        )
        return MaskSpec(mode if supports_modes else "simultaneous", sampling.lag, is_causal=is_causal)

    def _create_rollout(
        self, seeds: list[int], options: SamplingOverrides, frame_counts: list[int] | None = None
    ) -> tuple[Rollout, SamplingConfig]:
        sampling = replace(
            self.config.sampling,
            **{name: option_value for name, option_value in options.items() if option_value is not None},
        )
        require(
            sampling.schedule in get_args(Schedule),
            f"the schedule must be one of {', '.join(get_args(Schedule))}, not {sampling.schedule!r}",
        )
        require(
            sampling.schedule == "autoregressive" or not self.config.denoiser.carry,
            "this model conditions on fully denoised blocks (denoiser.carry), so its only schedule is autoregressive",
        )
        if self.config.denoiser.attention == "bidirectional":
            sampling = replace(sampling, schedule="full-sequence")
        token_counts = None if frame_counts is None else -(-torch.tensor(frame_counts) // FRAMES_PER_TOKEN)
        rollout_class = EgocentricRollout if self.config.denoiser.egocentric else SteerableRollout
        return rollout_class(self._codec, self._sampler, self.layout, sampling, seeds, lengths=token_counts), sampling

    def _extend_rollout(self, rollout: Rollout, text: TextFeatures, frame_count: int, mask: MaskSpec) -> Features:
        chunks = rollout.iter_features(
            self._sampler.build_condition(text), mask, math.ceil(frame_count / FRAMES_PER_TOKEN)
        )
        return torch.cat([chunk.cpu() for chunk in chunks], dim=2)[:, :, :frame_count]

    def _features_to_motion(self, features: Features, prompts: Sequence[AcceptedPrompt]) -> Motion:
        motion = replace(self._fit_bodies(features, {}), captions=[prompt.caption for prompt in prompts])
        return self._add_provenance(motion, prompts)

"""The base class of two-person pipelines that generate under constraints, and edit clips by inpainting."""

from abc import ABC, abstractmethod
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace
from typing import TYPE_CHECKING, Any

import numpy as np
import torch
from jaxtyping import Bool, Float

from hhi_core import constraints as constraint_api
from hhi_core.features import FPS, Features
from hhi_core.learning.limits import MAX_SECONDS, MIN_SECONDS, check_seconds
from hhi_core.learning.model import LatentModel
from hhi_core.learning.pipeline import AcceptedPrompt, LatentPipeline, broadcast_durations
from hhi_core.motion import Motion, concatenate_motions
from hhi_core.runtime import derive_clip_seed
from hhi_core.settings import require

if TYPE_CHECKING:
    from hhi_core.constraints import ConstraintSet, ConstraintSource, Guide, StageErrors

_CONTEXT_SECONDS = 0.4
"""The duration of the given motion that the model sees on each side of a gap."""


class DirectablePipeline[M: LatentModel](LatentPipeline[M], ABC):
    """A pipeline whose model can be steered. A subclass implements `_steer_sample`."""

    @property
    def max_seconds(self) -> float:
        """The longest clip duration that the model supports, in seconds."""
        return MAX_SECONDS

    @abstractmethod
    def _steer_sample(
        self,
        prompts: Sequence[AcceptedPrompt],
        frame_counts: Sequence[int],
        constraints: "ConstraintSet",
        seed: int,
        **options: Any,
    ) -> "tuple[Features, StageErrors]":
        """Return CPU features that follow `prompts` in sequence and are near `constraints` up to a rigid motion.

        Also return the errors after each stage but the last.
        """

    def fill_gap(
        self,
        before: Motion,
        after: Motion,
        prompt: str | None = None,
        *,
        seconds: float | None = None,
        seed: int = 0,
        allow_nearest: bool = False,
    ) -> Motion:
        """Return `before`, then `seconds` of generated motion, then `after`, at the frame rate of `before`.

        Both clips are unchanged, in their own world frame: position `after` with `Motion.moved` first. `prompt`
        defaults to the first caption of `before`, and `seconds` to the duration of its action.
        """
        accepted_prompt = self._accept_editing_prompt([before, after], prompt, allow_nearest)
        before, after = before.retarget(), after.retarget().resample(before.fps)
        gap = self._hold_last_frame(before, accepted_prompt, seconds)
        frame_range = before.num_frames, before.num_frames + gap.num_frames
        return self._inpaint(concatenate_motions([before, gap, after]), frame_range, (0, 1), accepted_prompt, seed)

    def extend(
        self,
        motion: Motion,
        prompt: str | None = None,
        *,
        seconds: float | None = None,
        seed: int = 0,
        allow_nearest: bool = False,
    ) -> Motion:
        """Return `motion`, unchanged, followed by `seconds` of generated motion. The defaults are as for `fill_gap`."""
        accepted_prompt = self._accept_editing_prompt([motion], prompt, allow_nearest)
        motion = motion.retarget()
        padded_motion = concatenate_motions([motion, self._hold_last_frame(motion, accepted_prompt, seconds)])
        return self._inpaint(
            padded_motion, (motion.num_frames, padded_motion.num_frames), (0, 1), accepted_prompt, seed
        )

    def regenerate(
        self,
        motion: Motion,
        prompt: str | None = None,
        *,
        frame_range: tuple[int, int] | None = None,
        person: int | None = None,
        seed: int = 0,
        allow_nearest: bool = False,
    ) -> Motion:
        """Return `motion` with `person`, or both, generated again in `frame_range`, or in all frames.

        `frame_range` is half-open, and counts at 30 fps. Everything else is unchanged.
        """
        require(frame_range is not None or person is not None, "give the frame range or the person to regenerate")
        require(person in (None, 0, 1), f"person must be 0 or 1, not {person}")
        frame_count = round(motion.seconds * FPS)
        start, stop = frame_range or (0, frame_count)
        require(
            0 <= start < stop <= frame_count and (person is not None or stop - start < frame_count),
            f"the frame range {start} to {stop} must be a part of the clip's {frame_count} frames at {FPS} fps",
        )
        accepted_prompt = self._accept_editing_prompt([motion], prompt, allow_nearest)
        clip_range = round(start * motion.fps / FPS), min(round(stop * motion.fps / FPS), motion.num_frames)
        # The model sees enough of the clip for the action to keep its usual tempo.
        context_seconds = max(_CONTEXT_SECONDS, (self._get_action_seconds(accepted_prompt) - (stop - start) / FPS) / 2)
        people = (0, 1) if person is None else (person,)
        return self._inpaint(motion.retarget(), clip_range, people, accepted_prompt, seed, context_seconds)

    def _accept_editing_prompt(
        self, motions: Sequence[Motion], prompt: str | None, allow_nearest: bool
    ) -> AcceptedPrompt:
        for motion in motions:
            require(motion.num_people == 2, f"the clip must show two people, not {motion.num_people}")
            require(
                not motion.objects, "the model cannot edit a clip with objects; convert it to .bvh, which omits them"
            )
        require(prompt is not None or bool(motions[0].captions), "the clip has no caption; give a prompt")
        return self._accept_prompts([motions[0].captions[0] if prompt is None else prompt], allow_nearest)[0]

    def _get_action_seconds(self, prompt: AcceptedPrompt) -> float:
        return min(self._encode_accepted_prompts([prompt]).seconds[0], self.max_seconds - 2 * _CONTEXT_SECONDS)

    def _hold_last_frame(self, motion: Motion, prompt: AcceptedPrompt, seconds: float | None) -> Motion:
        """Return a placeholder for the `seconds` that are generated after `motion`."""
        check_seconds(seconds, self.max_seconds - 2 * _CONTEXT_SECONDS)
        frame_count = max(1, round((seconds or self._get_action_seconds(prompt)) * motion.fps))
        return motion.at(np.full(frame_count, motion.num_frames - 1))

    def _inpaint(
        self,
        motion: Motion,
        frame_range: tuple[int, int],
        people: Sequence[int],
        prompt: AcceptedPrompt,
        seed: int,
        context_seconds: float = _CONTEXT_SECONDS,
    ) -> Motion:
        """Return `motion` with `people` generated in `frame_range`, constrained by the poses around them."""
        context_frames = round(context_seconds * motion.fps)
        start, stop = max(frame_range[0] - context_frames, 0), min(frame_range[1] + context_frames, motion.num_frames)
        window = motion.crop(start, stop)
        require(
            MIN_SECONDS <= window.seconds <= self.max_seconds,
            f"the frames to generate and their context last {window.seconds:.1f} s, but this model generates "
            f"{MIN_SECONDS:g} to {self.max_seconds:g} s; choose another frame range",
        )
        known_mask: Bool[np.ndarray, "2 frames"] = np.ones((2, window.num_frames), dtype=bool)
        known_mask[list(people), frame_range[0] - start : frame_range[1] - start] = False
        frame_count = round(window.seconds * FPS)
        keyframes = constraint_api.build_keyframes(window, known_mask)
        require(bool(keyframes), "no frame would be kept; regenerate a shorter frame range")
        generated_window = self._generate_constrained([prompt], [frame_count], keyframes, derive_clip_seed(seed, 0))
        generated_window = generated_window.resample(motion.fps).at(np.arange(window.num_frames))
        segments = [
            *([motion.crop(0, start)] if start else []),
            constraint_api.splice_poses(generated_window, window, known_mask),
            *([motion.crop(stop)] if stop < motion.num_frames else []),
        ]
        captions = list(dict.fromkeys([*motion.captions, prompt.caption]))
        return self._add_provenance(replace(concatenate_motions(segments), captions=captions), [prompt], motion)

    @torch.no_grad()
    def _generate_constrained(
        self,
        prompts: Sequence[AcceptedPrompt],
        frame_counts: Sequence[int],
        constraints: "ConstraintSource",
        seed: int,
        **options: Any,
    ) -> Motion:
        """Return a steered and solved clip that follows `prompts` in sequence, with its constraint reports."""
        constraint_set = constraint_api.ConstraintSet(constraints, 2, sum(frame_counts))
        features, stage_errors = self._steer_sample(prompts, frame_counts, constraint_set, seed, **options)
        sample = self._add_provenance(self._fit_bodies(features, constraint_set.collect_rest_joints()), prompts)
        sample = replace(sample, captions=[prompt.caption for prompt in prompts])
        steering_errors = constraint_set.compute_errors(constraint_set.place(constraint_api.motion_to_points(sample)))
        stage_errors = {**stage_errors, "steering": steering_errors[0].tolist()}
        return constraint_api.apply_constraints(
            sample, constraint_set.constraints, device=self.device, stage_errors=stage_errors
        )

    def _plan_guide(self, features: Features, constraints: "ConstraintSet") -> "Guide":
        """Return the guide that leads the sample `features` through `constraints`, in the sample's own frame."""
        sample = constraints.place_motion(self._fit_bodies(features, constraints.collect_rest_joints()))
        return constraint_api.Guide.from_constraints(sample, constraints).align_start(
            self.layout.compute_joints(features[:, 0])
        )

    def _fit_bodies(self, features: Features, known_rest_joints: Mapping[int, Float[np.ndarray, "52 3"]]) -> Motion:
        """Convert `features` to a clip in which the people in `known_rest_joints` have those bodies."""
        tracks = self.layout.features_to_tracks(features)
        if self.layout.rest_joints is not None:
            return self.layout.tracks_to_motion(tracks)
        # Bone lengths can drift over a long clip. With explicit rest joints, the feet are kept on the floor.
        rest_joints = self.layout.tracks_to_motion(tracks[:, :: 1 + tracks.shape[1] // 32]).rest_joints.copy()
        for person_index, person_rest_joints in known_rest_joints.items():
            rest_joints[person_index] = person_rest_joints
        return self.layout.tracks_to_motion(tracks, (), rest_joints)

    def _iter_constrained_clips(
        self,
        prompt: str | Sequence[str],
        seconds: float | Sequence[float] | None,
        constraints: "ConstraintSource",
        seed: int,
        allow_nearest: bool,
        **options: Any,
    ) -> Iterator[Motion]:
        """Yield a clip for each prompt that meets `constraints`. A default duration is extended to cover them."""
        prompts, durations = broadcast_durations(prompt, seconds)
        loaded_constraints = constraint_api.load_constraints(constraints)
        require(bool(loaded_constraints), f"{constraints} lists no constraints; add one, or omit the file")
        for duration in set(durations):
            check_seconds(duration, self.max_seconds)
            constraint_api.ConstraintSet(loaded_constraints, 2, round((duration or self.max_seconds) * FPS))
        min_frame_count = constraint_api.count_constrained_frames(loaded_constraints)
        accepted_prompts = self._accept_prompts(prompts, allow_nearest)
        for index, (accepted_prompt, duration) in enumerate(zip(accepted_prompts, durations, strict=True)):
            frame_count = max(round((duration or self._get_action_seconds(accepted_prompt)) * FPS), min_frame_count)
            clip_seed = derive_clip_seed(seed, index)
            yield self._generate_constrained([accepted_prompt], [frame_count], loaded_constraints, clip_seed, **options)

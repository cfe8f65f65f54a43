"""The `InterAct` pipeline, which generates a `Motion` from a prompt, an action label or part of a clip."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace
from functools import partial
from typing import TYPE_CHECKING, Any

import numpy as np
import torch
from jaxtyping import Float
from torch import Tensor
from torch.nn.utils.rnn import pad_sequence

from hhi_core.body import BodySource
from hhi_core.constraints import (
    ConstraintSet,
    ConstraintSource,
    apply_constraints,
    count_constrained_frames,
    load_constraints,
    motion_to_points,
    select_candidate,
)
from hhi_core.features import FPS
from hhi_core.files import PathLike
from hhi_core.geometry import MeshUnit, field_of
from hhi_core.learning import (
    DEFAULT_SECONDS,
    GENERATION_BATCH_SIZE,
    AcceptedPrompt,
    Pipeline,
    TextFeatures,
    broadcast_durations,
    extract_stems,
)
from hhi_core.motion import Y_AXIS, Motion
from hhi_core.nn import make_length_mask
from hhi_core.runtime import GraphedFunction, autocast, check_seed, derive_clip_seed, pad_batch, uses_cuda_graphs
from hhi_core.settings import require
from interact_hoi.config import (
    MIN_FRAMES,
    PROMPT_TASKS,
    TASKS,
    ContactGuidance,
    MeshUpAxis,
    ModelConfig,
    SamplingConfig,
    Solver,
    Task,
)
from interact_hoi.generator import sampler
from interact_hoi.generator.conditioning import ConditioningBatch, GeneratedClip
from interact_hoi.generator.constraint_guidance import ConstraintGuidance
from interact_hoi.generator.denoiser import KnownMotion
from interact_hoi.generator.guidance import DistanceFieldGuidance, apply_official_guidance
from interact_hoi.generator.model import InterActModel
from interact_hoi.generator.request import GenerationRequest
from interact_hoi.generator.shared_carry import SharedCarry, make_prompt_singular
from interact_hoi.generator.state import State
from interact_hoi.generator.up_axis import find_up_direction
from interact_hoi.objects import compute_vertex_mean, load_object
from interact_hoi.scene import Scene
from interact_hoi.tasks import GenerationCase

if TYPE_CHECKING:
    from trimesh import Trimesh

_GRAPH_FRAME_MULTIPLE = 32
_GUIDANCE_RAMP_FRAMES = 15
_CANDIDATE_COUNT = 4


class InterAct(Pipeline[InterActModel]):
    """The inference pipeline for the five human-object interaction tasks."""

    MODEL = InterActModel
    config: ModelConfig

    def _initialize_runtime(self) -> None:
        self._predict = GraphedFunction(partial(sampler.predict_clean_state, self.model.denoiser))

    @property
    def max_seconds(self) -> float:
        """The maximum duration of a generated clip, in seconds."""
        return self.config.state.max_frames / FPS

    def generate(
        self,
        prompt: str | Sequence[str] | None = None,
        *,
        object: "PathLike | Trimesh | None" = None,
        seconds: float | Sequence[float] | None = None,
        seed: int = 0,
        task: Task = "text",
        motion: Motion | None = None,
        mesh_unit: MeshUnit | None = None,
        mesh_up: MeshUpAxis | None = None,
        body: BodySource | None = None,
        guidance: float | None = None,
        steps: int | None = None,
        solver: Solver | None = None,
        contact: ContactGuidance | None = None,
        allow_nearest: bool = False,
        constraints: ConstraintSource | None = None,
        person_count: int = 1,
    ) -> Motion | list[Motion]:
        """Return one `Motion`, or a list if `prompt` is a sequence. `iter_clips` describes the arguments."""
        clips = self.iter_clips(
            prompt,
            object=object,
            seconds=seconds,
            seed=seed,
            task=task,
            motion=motion,
            mesh_unit=mesh_unit,
            mesh_up=mesh_up,
            body=body,
            guidance=guidance,
            steps=steps,
            solver=solver,
            contact=contact,
            allow_nearest=allow_nearest,
            constraints=constraints,
            person_count=person_count,
        )
        motions = list(clips)
        return motions[0] if isinstance(prompt, str | None) else motions

    def iter_clips(
        self,
        prompt: str | Sequence[str] | None = None,
        *,
        object: "PathLike | Trimesh | None" = None,
        seconds: float | Sequence[float] | None = None,
        seed: int = 0,
        task: Task = "text",
        motion: Motion | None = None,
        mesh_unit: MeshUnit | None = None,
        mesh_up: MeshUpAxis | None = None,
        body: BodySource | None = None,
        guidance: float | None = None,
        steps: int | None = None,
        solver: Solver | None = None,
        contact: ContactGuidance | None = None,
        allow_nearest: bool = False,
        constraints: ConstraintSource | None = None,
        person_count: int = 1,
    ) -> Iterator[Motion]:
        """Yield one clip per prompt as it is generated, each with independent noise derived from `seed`.

        `object` is a mesh, a mesh file or a built-in object's name. `mesh_up` is its up axis; by default it is
        inferred, and an ambiguous mesh is rejected. For `task="action"` the prompt is a label. The other three tasks
        take `motion` and no prompt (or a list of empty prompts, for several clips), and return the conditioning part of
        `motion` unchanged.

        Without `seconds`, a clip has the duration of `motion`, or of the clips of the most similar training caption; a
        prediction adds one second. `body` is the body model that is fitted to the markers. The starter rejects an
        unknown prompt; with `allow_nearest` it generates the nearest action, with that action's caption.

        For the text and action tasks, each clip meets `constraints`, which are a JSON file or a list of dictionaries or
        dataclasses of `hhi_core.constraints`; a default duration is extended to cover them. With `person_count=2`, two
        people carry the object from opposite ends.
        """
        prompts, durations = broadcast_durations(prompt or "" if isinstance(prompt, str | None) else prompt, seconds)
        sampling_overrides = {"guidance": guidance, "steps": steps, "solver": solver, "contact": contact}
        sampling_config = self._resolve_sampling_config(task, sampling_overrides)
        request = GenerationRequest.from_inputs(
            task, None if object is None else load_object(object, mesh_unit), motion, body
        )
        require(object is not None or mesh_up is None, "--mesh-up describes --object; give both or neither")
        if object is not None:
            request = replace(request, up_direction=find_up_direction(object, request.mesh, mesh_up))
        require(request.is_prompt_task or not any(prompts), f"{task} takes no prompt; omit it, or change the task")
        loaded_constraints = [] if constraints is None else load_constraints(constraints)
        require(
            request.is_prompt_task or not loaded_constraints,
            f"{task} takes no constraints, because part of its clip is given; run `hhi edit` on the result",
        )
        require(person_count in (1, 2), f"person_count must be 1 or 2, not {person_count!r}")
        require(person_count == 1 or request.is_prompt_task, f"{task} has one person; omit --person-count")
        shared_carry = None
        if person_count == 2:
            shared_carry = SharedCarry.from_mesh(request.object_name, request.mesh, request.up_direction)
            request = replace(request, mesh=shared_carry.box, up_direction=Y_AXIS)
        for requested_seconds in dict.fromkeys(durations):
            require(
                requested_seconds is None or 0 < requested_seconds < 1e6,
                f"seconds must be a positive length under a million, not {requested_seconds}",
            )
            if requested_seconds is not None or not request.is_prompt_task:
                self._check_length(request.build_case("", requested_seconds, self.config.state.max_frames))
        model_prompts = [*map(make_prompt_singular, prompts)] if shared_carry else prompts
        accepted_prompts = self._accept_texts(task, model_prompts, allow_nearest)
        caption_by_model_prompt = dict(zip(model_prompts, prompts, strict=True))
        min_seconds = count_constrained_frames(loaded_constraints) / FPS

        for batch_start in range(0, len(prompts), GENERATION_BATCH_SIZE):
            batch_slice = slice(batch_start, batch_start + GENERATION_BATCH_SIZE)
            batch_prompts = accepted_prompts[batch_slice]
            encoded_prompts = self._encode_accepted_prompts(batch_prompts) if task == "text" else None
            default_durations = (
                encoded_prompts.seconds
                if encoded_prompts
                else [self._median_seconds if request.is_prompt_task else None] * len(batch_prompts)
            )
            cases = [
                request.build_case(
                    caption_by_model_prompt.get(batch_prompt.caption, batch_prompt.caption),
                    requested_seconds or (default_seconds and min(max(default_seconds, min_seconds), self.max_seconds)),
                    self.config.state.max_frames,
                )
                for batch_prompt, requested_seconds, default_seconds in zip(
                    batch_prompts, durations[batch_slice], default_durations, strict=True
                )
            ]
            seeds = [derive_clip_seed(seed, batch_start + case_index) for case_index in range(len(cases))]
            text_features = None if encoded_prompts is None else encoded_prompts.features
            if loaded_constraints and not shared_carry:
                generate_clip = partial(self._generate_constrained_clip, request, loaded_constraints, sampling_config)
                case_features = [text_features and text_features.select_batch([index]) for index in range(len(cases))]
                clips = map(generate_clip, cases, seeds, case_features, strict=True)
            else:
                generated_clips = self._sample_clips(task, cases, seeds, sampling_config, text_features)
                build_motion = partial(request.build_motion, device=self.device, shared_carry=shared_carry)
                clips = map(build_motion, cases, generated_clips, strict=True)
            for batch_prompt, clip in zip(batch_prompts, clips, strict=True):
                if loaded_constraints and shared_carry:
                    clip = apply_constraints(clip, loaded_constraints, body=body, device=self.device)
                yield self._add_provenance(clip, [batch_prompt] if request.is_prompt_task else [], motion)

    def _generate_constrained_clip(
        self,
        request: GenerationRequest,
        constraints: ConstraintSource,
        sampling_config: SamplingConfig,
        case: GenerationCase,
        seed: int,
        text_features: TextFeatures | None,
    ) -> Motion:
        """Select the best of several seeds for `case`, denoise it again with guidance, and run the solver."""
        constraint_set = ConstraintSet(constraints, 1, case.frame_count, FPS, [case.mesh])

        def sample_scenes(seeds: Sequence[int], guidance: ConstraintGuidance | None) -> tuple[ConditioningBatch, Scene]:
            features = text_features and text_features.select_batch([0] * len(seeds))
            return self._sample_scenes(request.task, [case] * len(seeds), seeds, sampling_config, features, guidance)

        candidate_seeds = [seed, *(derive_clip_seed(seed, index) for index in range(1, _CANDIDATE_COUNT))]
        conditioning, scene = sample_scenes(candidate_seeds, None)
        guidance = ConstraintGuidance.from_conditioning(constraint_set, conditioning)
        candidate_points = guidance.scene_to_points(scene)
        best_index = select_candidate(candidate_points, constraint_set)
        # Guidance displaces markers, so it is undefined for the other human representations.
        has_markers = self.config.state.human == "markers"
        conditioning, scene = sample_scenes([candidate_seeds[best_index]], guidance if has_markers else None)
        clip = request.build_motion(case, conditioning.scene_to_clips(scene)[0], self.device)
        stage_errors = {
            stage: constraint_set.compute_errors(constraint_set.place(points))[0].tolist()
            for stage, points in {
                "placement": candidate_points[[best_index]],
                "steering": motion_to_points(clip),
            }.items()
        }
        return apply_constraints(clip, constraints, body=request.body, device=self.device, stage_errors=stage_errors)

    def generate_features(
        self, task: Task, cases: Sequence[GenerationCase], seeds: Sequence[int], **options: Any
    ) -> list[Float[Tensor, "frames 962"]]:
        """Return the generated features of `cases`, each in its world frame, without fitting a body.

        `seeds` has one seed per case, and `options` override the fields of `SamplingConfig`.
        """
        sampling_config = self._resolve_sampling_config(task, options)
        require(len(seeds) == len(cases), f"{len(seeds)} seeds for {len(cases)} cases; give one for each")
        for case in cases:
            self._check_length(case)
        generated_clips = []
        for batch_start in range(0, len(cases), GENERATION_BATCH_SIZE):
            batch_cases = cases[batch_start : batch_start + GENERATION_BATCH_SIZE]
            text_features = (
                self._encode_prompts([case.caption for case in batch_cases]).features if task == "text" else None
            )
            generated_clips += self._sample_clips(
                task,
                batch_cases,
                seeds[batch_start : batch_start + GENERATION_BATCH_SIZE],
                sampling_config,
                text_features,
            )
        return [clip.features for clip in generated_clips]

    def _check_length(self, case: GenerationCase) -> None:
        require(
            MIN_FRAMES <= case.frame_count <= self.config.state.max_frames,
            f"this model makes clips of {MIN_FRAMES / FPS:g} to {self.max_seconds:g} s, not "
            f"{case.frame_count / FPS:.2f} s; change --seconds",
        )

    def _resolve_sampling_config(self, task: Task, options: dict[str, Any]) -> SamplingConfig:
        require(task in TASKS, f"there is no task {task!r}; give one of {', '.join(TASKS)}")
        trained_tasks = self.config.tasks
        require(
            task in trained_tasks,
            f"this checkpoint was not trained for {task}, only for {', '.join(trained_tasks)}; fine-tune it",
        )
        sampling_config = replace(
            self.config.sampling,
            **{name: option_value for name, option_value in options.items() if option_value is not None},
        )
        state_config = self.config.state
        require(
            sampling_config.contact == "none" or state_config.human == "markers",
            f"contact guidance displaces markers, but this model has state.human={state_config.human}; "
            "give --contact none",
        )
        has_release_state = state_config.kind == "raw" and state_config.has_interaction_vectors
        require(
            sampling_config.contact != "official" or has_release_state,
            "official guidance needs a model of the raw features",
        )
        return sampling_config if task in PROMPT_TASKS else replace(sampling_config, guidance=1)

    def _get_action_index(self, label: str) -> int:
        known_actions = self.config.actions
        label = label.strip().lower()
        require(label in known_actions, f"this model knows no action {label!r}; give one of {', '.join(known_actions)}")
        return known_actions.index(label)

    def _compute_word_overlap(self, prompts: Sequence[str]) -> Float[Tensor, "prompts examples"]:
        """Add 1 to the word overlap for a shared action, which matters more than a noun as the mesh is given."""
        action_stems = {action[:4] for action in self.config.actions}
        example_action_stems = [
            action_stems.intersection(extract_stems(example.caption)) for example in self.model.description.examples
        ]
        shared_action_mask = [
            [not example_stems.isdisjoint(prompt_stems) for example_stems in example_action_stems]
            for prompt_stems in map(extract_stems, prompts)
        ]
        return super()._compute_word_overlap(prompts) + torch.tensor(shared_action_mask)

    def _accept_texts(self, task: Task, prompts: Sequence[str], allow_nearest: bool) -> list[AcceptedPrompt]:
        if task == "text":
            return self._accept_prompts(prompts, allow_nearest)
        if task == "action":
            return [AcceptedPrompt(label, self.config.actions[self._get_action_index(label)]) for label in prompts]
        return [AcceptedPrompt(prompt) for prompt in prompts]

    @property
    def _median_seconds(self) -> float:
        return float(np.median([example.seconds for example in self.model.description.examples] or [DEFAULT_SECONDS]))

    def _embed_conditions(
        self,
        task: Task,
        cases: Sequence[GenerationCase],
        shape_codes: Float[Tensor, "batch shape_code"],
        text_features: TextFeatures | None,
    ) -> list[Tensor]:
        """Return the conditional and the unconditional embeddings of `cases` for classifier-free guidance."""
        denoiser = self.model.denoiser
        null_text_embedding = shape_codes.new_zeros(len(cases), denoiser.text_proj.in_features)
        text_embedding = null_text_embedding if text_features is None else self.model.embed_text(text_features)
        action_indices = null_action_indices = torch.full((len(cases),), -1, device=self.device)
        if task == "action":
            action_indices = torch.tensor([self._get_action_index(case.action) for case in cases], device=self.device)
        return [
            denoiser.embed_condition(shape_codes, text_embedding, action_indices),
            denoiser.embed_condition(shape_codes, null_text_embedding, null_action_indices),
        ]

    def _build_contact_guidance(
        self, cases: Sequence[GenerationCase], conditioning: ConditioningBatch, contact: ContactGuidance
    ) -> Callable[[State], State]:
        codec = self.model.denoiser.codec
        points = conditioning.points.to(self.device)
        if contact != "field":
            return partial(apply_official_guidance, points=points)
        vertex_means = torch.tensor(np.stack([compute_vertex_mean(case.mesh) for case in cases]), dtype=torch.float32)
        mesh_transform = (
            replace(
                conditioning.scene_transform, object_center=conditioning.scene_transform.object_center + vertex_means
            )
            .inverse()
            .to(self.device)
        )
        frame_mask = make_length_mask(conditioning.lengths, conditioning.conditioning_mask.shape[1]).to(self.device)
        distance_fields = [field_of(case.mesh, self.device) for case in cases]
        state_config = self.config.state
        # The corrections ramp up after a given prefix, to avoid a discontinuity at its end.
        ramp_progress = (~conditioning.conditioning_mask).cumsum(dim=1) * state_config.stride / _GUIDANCE_RAMP_FRAMES
        correction_weights = ramp_progress.clamp(max=1).where(conditioning.conditioning_mask[:, :1], 1).to(self.device)
        field_guidance = DistanceFieldGuidance(
            distance_fields,
            mesh_transform,
            points,
            correction_weights,
            frame_mask,
            state_config.stride,
            state_config.has_interaction_vectors,
        )
        return lambda clean_state: codec.encode(field_guidance(codec.decode(clean_state)))

    def _sample_clips(
        self,
        task: Task,
        cases: Sequence[GenerationCase],
        seeds: Sequence[int],
        sampling_config: SamplingConfig,
        text_features: TextFeatures | None,
    ) -> list[GeneratedClip]:
        conditioning, scene = self._sample_scenes(task, cases, seeds, sampling_config, text_features)
        return conditioning.scene_to_clips(scene)

    @torch.no_grad()
    def _sample_scenes(
        self,
        task: Task,
        cases: Sequence[GenerationCase],
        seeds: Sequence[int],
        sampling_config: SamplingConfig,
        text_features: TextFeatures | None,
        constraint_guidance: ConstraintGuidance | None = None,
    ) -> tuple[ConditioningBatch, Scene]:
        """Return the conditioning of `cases`, and their generated scenes in the model's frames, on the CPU."""
        denoiser = self.model.denoiser
        # Rounding up the padded length limits the number of CUDA graphs.
        frame_multiple = _GRAPH_FRAME_MULTIPLE if uses_cuda_graphs(self.device) and denoiser.config.mask_padding else 1
        conditioning = ConditioningBatch.from_cases(
            task, cases, self.config.state, lambda frame_count: denoiser.get_padded_length(frame_count, frame_multiple)
        )
        scene = conditioning.scene.map_tensors(lambda tensor: tensor.to(self.device))
        known_motion = KnownMotion(
            denoiser.codec.encode(scene),
            conditioning.conditioning_mask.to(self.device),
            conditioning.lengths.to(self.device),
        )
        given_channel_mask = denoiser.codec.make_given_channel_mask(known_motion.conditioning_mask)
        conditions = self._embed_conditions(task, cases, conditioning.shape_codes.to(self.device), text_features)
        predict_clean_state = self._predict.select_callable(sampling_config.steps)
        constant_inputs = [*map(pad_batch, (*conditions, *known_motion))]
        generators = [torch.Generator().manual_seed(check_seed(seed)) for seed in seeds]
        _, frame_count, width = known_motion.state.shape
        lengths = conditioning.lengths.tolist() if denoiser.config.mask_padding else [frame_count] * len(cases)

        def sample_noise() -> State:
            noise_tensors = [
                torch.randn(length, width, generator=generator)
                for length, generator in zip(lengths, generators, strict=True)
            ]
            return pad_sequence([*noise_tensors, torch.empty(frame_count, width)], batch_first=True)[:-1].to(
                self.device
            )

        def denoise(noisy_state: State, timesteps: Tensor) -> State:
            with autocast(self.device, self.dtype):
                clean_state = predict_clean_state(
                    pad_batch(noisy_state),
                    pad_batch(timesteps),
                    *constant_inputs,
                    guidance_scale=sampling_config.guidance,
                )[: len(cases)]
            clean_state = torch.where(given_channel_mask, known_motion.state, clean_state)
            if sampling_config.steady:
                clean_state = torch.where(
                    given_channel_mask,
                    known_motion.state,
                    sampler.apply_low_pass_filter(clean_state, known_motion.lengths),
                )
            return clean_state

        state = sampler.sample_state(
            denoise,
            sample_noise,
            sampling_config,
            self._build_contact_guidance(cases, conditioning, sampling_config.contact),
            None
            if constraint_guidance is None
            else lambda state: denoiser.codec.encode(constraint_guidance(denoiser.codec.decode(state))),
        )
        return conditioning, denoiser.codec.decode(state).map_tensors(Tensor.cpu)

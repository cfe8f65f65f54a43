"""Conversion of user inputs to a generation case, and of generated markers to a clip with a fitted body."""

from dataclasses import dataclass, replace
from functools import cached_property
from typing import TYPE_CHECKING, Self

import numpy as np
import torch
from jaxtyping import Float
from torch import Tensor

from hhi_core.body import BodySource, dress, fit_markers, marker_positions
from hhi_core.features import FPS, rotmat_to_rot6d
from hhi_core.geometry import check_mesh
from hhi_core.motion import STANDARD_SKELETON, Motion, concatenate_motions, load_standard_rest_joints
from hhi_core.refinement import estimate_floor_height
from hhi_core.settings import require
from interact_hoi.config import MIN_FRAMES, PROMPT_TASKS, Task
from interact_hoi.features import BLOCK_CHANNELS, FEATURE_DIM, decode_object, unpack_features
from interact_hoi.generator.conditioning import GeneratedClip
from interact_hoi.generator.shared_carry import SharedCarry
from interact_hoi.objects import BUILT_IN_OBJECTS, compute_vertex_mean
from interact_hoi.tasks import GenerationCase

if TYPE_CHECKING:
    from trimesh import Trimesh

_DEFAULT_FUTURE_SECONDS = 1.0


@dataclass(frozen=True, eq=False)
class GenerationRequest:
    """The validated inputs that all clips of one generation call share."""

    task: Task
    object_name: str
    mesh: "Trimesh"
    motion: Motion | None
    body: BodySource | None
    up_direction: Float[np.ndarray, "3"] | None = None
    """The object's up direction, in mesh coordinates."""

    @classmethod
    def from_inputs(
        cls, task: Task, named_mesh: "tuple[str, Trimesh] | None", motion: Motion | None, body: BodySource | None
    ) -> Self:
        """Validate the inputs for `task`. `named_mesh` defaults to the first object of `motion`."""
        if task in PROMPT_TASKS:
            require(
                motion is None,
                f"the {task} task takes no clip; omit --motion, or choose a task that is conditioned on motion",
            )
        else:
            require(motion is not None, f"{task} needs a clip; give --motion FILE")
        if motion is not None:
            person_count = motion.num_people
            require(
                task == "object-to-human" or not estimate_floor_height(motion),
                "the clip's floor is not at y = 0; shift it there, as interact-hoi prepare does",
            )
            require(
                person_count == 1 or task == "object-to-human",
                f"the clip has {person_count} people; {task} needs a clip with one person",
            )
            if task != "human-to-object":
                require(bool(motion.objects), f"{task} needs the object's motion; give a clip that has an object")
                require(named_mesh is None, f"{task} uses the clip's own object; omit --object")
            if named_mesh is None and motion.objects:
                named_mesh = motion.objects[0].name, motion.objects[0].mesh
                check_mesh(named_mesh[1], f"the mesh of {named_mesh[0]}")
        require(named_mesh is not None, f"give --object: a mesh file or one of {', '.join(BUILT_IN_OBJECTS)}")
        assert named_mesh is not None
        return cls(task, *named_mesh, motion, body)

    @property
    def is_prompt_task(self) -> bool:
        """Whether the task is conditioned on a prompt or label and not on motion."""
        return self.task in PROMPT_TASKS

    @cached_property
    def _conditioning_features(self) -> Float[Tensor, "frames 962"]:
        assert self.motion is not None
        motion = self.motion.resample(FPS)
        blocks = {}
        if self.task != "object-to-human":
            blocks["markers"] = torch.from_numpy(marker_positions(motion, self.body)[0])
        if self.task != "human-to-object":
            blocks["object_rotation"] = rotmat_to_rot6d(torch.tensor(motion.objects[0].rotations))
            blocks["object_position"] = torch.from_numpy(
                motion.objects[0].to_world(compute_vertex_mean(self.mesh)[None])
            )
        features = torch.zeros(motion.num_frames, FEATURE_DIM)
        for name, block in blocks.items():
            features[:, BLOCK_CHANNELS[name]] = block.flatten(1)
        return features

    def build_case(self, prompt: str, seconds: float | None, max_frames: int) -> GenerationCase:
        """Return the case for `prompt` with a total duration of `seconds`.

        For prediction, the past is truncated so that the case has at most `max_frames` frames.
        """
        if self.is_prompt_task:
            return GenerationCase(
                self.mesh, round((seconds or 0) * FPS), caption=prompt, action=prompt, up_direction=self.up_direction
            )
        given_frame_count = len(self._conditioning_features)
        if self.task != "prediction":
            frame_count = given_frame_count if seconds is None else round(seconds * FPS)
            require(
                frame_count <= given_frame_count,
                f"the clip lasts {given_frame_count / FPS:.2f} s; --seconds can only shorten it",
            )
            require(
                frame_count >= MIN_FRAMES,
                f"{frame_count / FPS:.2f} s is too short; give {MIN_FRAMES / FPS:g} s or more",
            )
            # The motion of the clip's object is not an input; only its initial up direction is used.
            clip_object = self.motion.objects[0] if self.motion and self.motion.objects else None
            up_direction = (
                clip_object.rotations[0, 1] if clip_object and clip_object.mesh is self.mesh else self.up_direction
            )
            return GenerationCase(
                self.mesh, frame_count, conditioning_features=self._conditioning_features, up_direction=up_direction
            )
        future_frame_count = (
            round(_DEFAULT_FUTURE_SECONDS * FPS) if seconds is None else round(seconds * FPS) - given_frame_count
        )
        require(
            future_frame_count > 0,
            f"the given past lasts {given_frame_count / FPS:.2f} s, and --seconds is the total length; increase it",
        )
        max_future_seconds = (max_frames - 1) / FPS
        require(
            future_frame_count < max_frames,
            f"this model predicts up to {max_future_seconds:.1f} s, not {future_frame_count / FPS:.1f} s; "
            "lower --seconds",
        )
        # A long past is truncated to its last frames.
        past_frame_count = max(
            1, min(given_frame_count, max(future_frame_count, MIN_FRAMES), max_frames - future_frame_count)
        )
        return GenerationCase(
            self.mesh,
            past_frame_count + future_frame_count,
            conditioning_features=self._conditioning_features[-past_frame_count:],
            past_frame_count=past_frame_count,
        )

    def build_motion(
        self, case: GenerationCase, clip: GeneratedClip, device: torch.device, shared_carry: SharedCarry | None = None
    ) -> Motion:
        """Convert the generated `clip` of `case` to a `Motion`. If it has only markers, a body is fitted on `device`.

        The conditioning part is copied from the input clip, whose frame rate is preserved. With `shared_carry`, `clip`
        shows one person with its box, and the result two people with its object.
        """
        annotations = {"captions": [case.caption], "action": case.action.strip().lower() * (self.task == "action")}
        if shared_carry is not None:
            return replace(shared_carry.build_motion(clip.features, self.body, device), **annotations)
        if self.task == "human-to-object":
            # A placeholder person, needed only to resample the object to the clip's frame rate.
            person_motion = Motion.from_rest_pose(load_standard_rest_joints()).at(np.zeros(case.frame_count, int))
        elif clip.person is not None:
            person_motion = dress(clip.person, self.body)[0]
        else:
            person_motion = fit_markers(
                unpack_features(clip.features)["markers"].numpy()[None], FPS, body=self.body, device=device
            )
        generated_motion = replace(
            person_motion,
            objects=[decode_object(clip.features, self.object_name, self.mesh)],
            **annotations,
        )
        if (input_motion := self.motion) is None:
            return generated_motion
        if self.task == "prediction":
            return _append_prediction(input_motion.retarget(), generated_motion.crop(case.past_frame_count - 1))
        if case.frame_count < len(self._conditioning_features):
            input_motion = input_motion.crop(0, round(case.frame_count / FPS * input_motion.fps))
        generated_motion = generated_motion.resample(input_motion.fps).at(np.arange(input_motion.num_frames))
        if self.task == "object-to-human":
            return replace(
                generated_motion,
                objects=input_motion.objects,
                captions=input_motion.captions,
                action=input_motion.action,
            )
        return replace(input_motion, objects=[*generated_motion.objects, *input_motion.objects[1:]])


def _append_prediction(past_motion: Motion, future_motion: Motion) -> Motion:
    """Append `future_motion` to `past_motion`, applying its relative motion to the body of `past_motion`.

    `future_motion` starts with the last frame of `past_motion`, on a fitted body.
    """
    seconds = (future_motion.num_frames - 1) / FPS
    future_motion = future_motion.resample(past_motion.fps).at(np.arange(1 + max(1, round(seconds * past_motion.fps))))
    rotations = future_motion.rotations[:, 1:] @ future_motion.rotations[:, :1].mT @ past_motion.rotations[:, -1:]
    joints = STANDARD_SKELETON.compute_positions(
        STANDARD_SKELETON.compute_offsets(past_motion.rest_joints[0]), STANDARD_SKELETON.to_world(rotations)
    )
    joints += (
        past_motion.joints[:, -1:, :1]
        + future_motion.joints[:, 1:, :1]
        - future_motion.joints[:, :1, :1]
        - joints[:, :, :1]
    )
    static_objects = [
        rigid_object.select_frames(np.full(joints.shape[1], -1)) for rigid_object in past_motion.objects[1:]
    ]
    objects = [future_motion.objects[0].select_frames(slice(1, None)), *static_objects]
    return concatenate_motions([past_motion, replace(past_motion, joints=joints, rotations=rotations, objects=objects)])

"""Conversion of generation cases to the model's frames, and of its output back to each case's world frame."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from functools import partial
from typing import NamedTuple, Self

import numpy as np
import torch
from jaxtyping import Float, Int
from torch import Tensor
from torch.utils.data import default_collate

from hhi_core.body import fit_markers, marker_positions
from hhi_core.features import FPS, rot6d_to_rotmat, rotmat_to_rot6d
from hhi_core.motion import Motion, load_standard_rest_joints
from hhi_core.settings import require
from interact_hoi.config import PROMPT_TASKS, TASKS, StateConfig, Task
from interact_hoi.features import (
    BLOCK_CHANNELS,
    FEATURE_DIM,
    assemble_features,
    compute_interaction_vectors,
    unpack_features,
)
from interact_hoi.generator.human import build_person_motion, extract_joint_tensors
from interact_hoi.objects import (
    compute_initial_rotation,
    compute_upright_rotation,
    compute_vertex_mean,
    get_centered_sample_points,
)
from interact_hoi.scene import Scene, SceneTransform
from interact_hoi.tasks import (
    ConditioningMask,
    GenerationCase,
    compute_scene_transform,
    compute_shape_code,
    make_conditioning_mask,
)

_STREAM_BLOCKS = ("markers",), ("object_rotation", "object_position")
"""The feature blocks that can condition the person's stream and the object's stream."""


def _extract_visible_features(task: Task, case: GenerationCase) -> Float[Tensor, "frames 962"]:
    """Return the features of `case` that condition `task`, with zeros elsewhere.

    This is the only reader of `case.conditioning_features`.
    """
    features = torch.zeros(case.frame_count, FEATURE_DIM)
    if task in PROMPT_TASKS:
        return features
    visible_frame_count = case.past_frame_count if task == "prediction" else case.frame_count
    require(
        task != "prediction" or 1 <= visible_frame_count < case.frame_count,
        f"prediction needs past_frame_count={visible_frame_count} to be in [1, frame_count={case.frame_count})",
    )
    source_features = torch.empty(0, FEATURE_DIM) if case.conditioning_features is None else case.conditioning_features
    require(
        source_features.shape[1:] == (FEATURE_DIM,) and len(source_features) >= visible_frame_count,
        f"{task} needs conditioning_features of shape ({visible_frame_count} or more, {FEATURE_DIM}), "
        f"not {tuple(source_features.shape)}",
    )
    for name in _get_conditioning_blocks(task):
        features[:visible_frame_count, BLOCK_CHANNELS[name]] = source_features[
            :visible_frame_count, BLOCK_CHANNELS[name]
        ]
    require(bool(features.isfinite().all()), "the given motion holds NaN or infinity; repair or remove those frames")
    return features


def _get_conditioning_blocks(task: Task) -> list[str]:
    stream_mask = make_conditioning_mask(torch.tensor([TASKS.index(task)]), torch.ones(1), 1)[0, 0]
    return [
        name
        for block_names, is_given in zip(_STREAM_BLOCKS, stream_mask, strict=True)
        if is_given
        for name in block_names
    ]


def _fit_visible_person(task: Task, case: GenerationCase, visible_features: Float[Tensor, "frames 962"]) -> Motion:
    """Return the person fitted to the markers that condition `task`, or one frame of the rest pose if none do."""
    if "markers" not in _get_conditioning_blocks(task):
        return Motion.from_rest_pose(load_standard_rest_joints())
    markers = unpack_features(visible_features)["markers"][: case.past_frame_count if task == "prediction" else None]
    return fit_markers(markers.numpy()[None], FPS, device="cpu")


def _interpolate_keyframes(keyframes: Tensor, keyframe_indices: Int[Tensor, " keyframes"], frame_count: int) -> Tensor:
    if len(keyframes) == frame_count and keyframe_indices[-1] == frame_count - 1:
        return keyframes
    from scipy.interpolate import CubicSpline

    return torch.from_numpy(
        CubicSpline(keyframe_indices.numpy(), keyframes.numpy(), bc_type="natural")(np.arange(frame_count))
    ).float()


def _compute_shape_codes(
    cases: Sequence[GenerationCase], points: Float[Tensor, "batch points 3"], config: StateConfig
) -> Float[Tensor, "batch shape_code"]:
    """Encode the sample `points`, or for a BPS code in its own axes the vertices of each mesh in `cases`."""
    if config.object_axes != "own" or config.object_encoder == "pointnet":
        return compute_shape_code(points, config)
    vertices_by_mesh = {id(case.mesh): case.mesh.vertices - compute_vertex_mean(case.mesh) for case in cases}
    code_by_mesh = {
        mesh_id: compute_shape_code(torch.from_numpy(vertices), config)
        for mesh_id, vertices in vertices_by_mesh.items()
    }
    return torch.stack([code_by_mesh[id(case.mesh)] for case in cases])


class GeneratedClip(NamedTuple):
    """The generator's output for one case, in the case's world frame."""

    features: Float[Tensor, "frames 962"]
    person: Motion | None
    """The person, if the model generates joints or rotations. The markers in `features` are then on their body."""


@dataclass(frozen=True)
class ConditioningBatch:
    """A batch of cases for one task, subsampled by the stride and transformed into the model's frames."""

    task: Task
    cases: Sequence[GenerationCase]
    config: StateConfig
    visible_features: list[Float[Tensor, "frames 962"]]
    frame_indices: Int[Tensor, "batch frames"]
    """The index in the clip of each frame of the state."""
    lengths: Int[Tensor, " batch"]
    conditioning_mask: ConditioningMask
    scene_transform: SceneTransform
    scene: Scene
    """The scene in the model's frames. It is undefined where `conditioning_mask` is False."""
    points: Float[Tensor, "batch points 3"]
    shape_codes: Float[Tensor, "batch shape_code"]

    @classmethod
    def from_cases(
        cls, task: Task, cases: Sequence[GenerationCase], config: StateConfig, get_padded_length: Callable[[int], int]
    ) -> Self:
        """Build the batch of `cases`. `get_padded_length` maps the longest state length to the padded length."""
        visible_features = [_extract_visible_features(task, case) for case in cases]
        task_indices = torch.full((len(cases),), TASKS.index(task))
        frame_counts, past_frame_counts = torch.tensor(
            [(case.frame_count, case.past_frame_count if task == "prediction" else 1) for case in cases]
        ).T
        # Offset the stride so that the last frame of the past is a frame of the state.
        first_frame_indices = (past_frame_counts - 1) % config.stride
        lengths = 1 - (first_frame_indices + 1 - frame_counts) // config.stride
        frame_indices = first_frame_indices[:, None] + config.stride * torch.arange(
            get_padded_length(int(lengths.max()))
        )
        strided_features = [
            features[indices.clamp(max=len(features) - 1)]
            for features, indices in zip(visible_features, frame_indices, strict=True)
        ]
        scene = Scene.from_features(torch.stack(strided_features))
        if config.human != "markers":
            person_motions = map(partial(_fit_visible_person, task), cases, visible_features, strict=True)
            joint_tensors = [
                extract_joint_tensors(person.at(indices.clamp(max=person.num_frames - 1).numpy()), config.human)
                for person, indices in zip(person_motions, frame_indices, strict=True)
            ]
            scene = replace(scene, **default_collate(joint_tensors))

        point_clouds = [get_centered_sample_points(case.mesh) for case in cases]
        compute_rotation = compute_initial_rotation if task in PROMPT_TASKS else compute_upright_rotation
        upright_rotmats = [
            compute_rotation(point_cloud, case.up_direction)
            for point_cloud, case in zip(point_clouds, cases, strict=True)
        ]
        points = torch.from_numpy(np.stack(point_clouds))
        upright_rotmats = torch.from_numpy(np.stack(upright_rotmats))
        if task in PROMPT_TASKS:
            scene = replace(scene, rotations=upright_rotmats[:, None].expand_as(scene.rotations))
        transform = compute_scene_transform(scene, task_indices, points, upright_rotmats, config)
        points = transform.transform_object_points(points)
        shape_codes = _compute_shape_codes(cases, points, config)
        conditioning_mask = make_conditioning_mask(
            task_indices, (past_frame_counts - 1) // config.stride + 1, frame_indices.shape[1]
        )
        return cls(
            task,
            cases,
            config,
            visible_features,
            frame_indices,
            lengths,
            conditioning_mask,
            transform,
            transform(scene),
            points,
            shape_codes,
        )

    def _interpolate_case(self, trajectories: Tensor, case_index: int) -> Tensor:
        """Return the trajectory of case `case_index` in the batch `trajectories`, at the full frame rate."""
        length = self.lengths[case_index]
        return _interpolate_keyframes(
            trajectories[case_index, :length],
            self.frame_indices[case_index, :length],
            self.cases[case_index].frame_count,
        )

    def _build_person(self, generated_scene: Scene, case_index: int) -> Motion | None:
        """Return the person of case `case_index`, or None if they are given or `generated_scene` has no joints."""
        if generated_scene.joints is None or self.task == "human-to-object":
            return None
        joint_rotations = generated_scene.joint_rotations
        return build_person_motion(
            self._interpolate_case(generated_scene.joints, case_index),
            None if joint_rotations is None else self._interpolate_case(joint_rotations, case_index),
        )

    def scene_to_clips(self, generated_scene: Scene) -> list[GeneratedClip]:
        """Return the clips of `generated_scene` at the full frame rate, with conditioning values restored exactly."""
        generated_scene = self.scene_transform.inverse()(generated_scene)
        clips = []
        trajectories = (
            generated_scene.markers,
            rotmat_to_rot6d(generated_scene.rotations),
            generated_scene.positions,
            generated_scene.interaction,
        )
        for case_index, (case, visible_features) in enumerate(zip(self.cases, self.visible_features, strict=True)):
            markers, rotations, positions, eta = (
                self._interpolate_case(trajectory, case_index) for trajectory in trajectories
            )
            if (person := self._build_person(generated_scene, case_index)) is not None:
                markers = torch.tensor(marker_positions(person)[0], dtype=torch.float32)
            rotations = rotmat_to_rot6d(rot6d_to_rotmat(rotations))
            blocks = {"markers": markers, "object_rotation": rotations, "object_position": positions}
            past_frame_count = case.past_frame_count if self.task == "prediction" else 0
            for name in _get_conditioning_blocks(self.task):
                blocks[name][: past_frame_count or None] = unpack_features(visible_features)[name][
                    : past_frame_count or None
                ]
            if recomputed_frame_count := past_frame_count if self.config.has_interaction_vectors else case.frame_count:
                pose_tensors = (
                    markers[:recomputed_frame_count],
                    rot6d_to_rotmat(rotations[:recomputed_frame_count]),
                    positions[:recomputed_frame_count],
                )
                eta[:recomputed_frame_count] = compute_interaction_vectors(
                    *pose_tensors, torch.from_numpy(get_centered_sample_points(case.mesh))
                )
            clips.append(GeneratedClip(assemble_features(markers, rotations, positions, eta), person))
        return clips

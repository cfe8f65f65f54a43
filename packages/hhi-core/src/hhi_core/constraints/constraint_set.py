"""`ConstraintSet`: constraints bound to a clip's size, with their loss, errors and rigid placement."""

from collections.abc import Mapping, Sequence
from dataclasses import replace
from itertools import product, takewhile
from typing import TYPE_CHECKING, Any, Self

import numpy as np
import torch
from jaxtyping import Float, Int
from scipy.spatial.transform import Rotation
from torch import Tensor

from hhi_core.constraints.feasibility import check_targets
from hhi_core.constraints.loading import CONSTRAINT_FPS, ConstraintSource, load_constraints, prefix_errors
from hhi_core.constraints.points import Points, fit_heading, motion_to_points, rotate_about_y
from hhi_core.constraints.terms import (
    ContactTerm,
    DirectionTerm,
    LoopTerm,
    ObjectContactTerm,
    PositionTerm,
    Term,
)
from hhi_core.constraints.types import (
    Constraint,
    Contact,
    JointTarget,
    Keyframe,
    Loop,
    ObjectPath,
    RootPath,
    format_label,
)
from hhi_core.motion import BODY_JOINT_COUNT, JOINT_INDEX, ConstraintReport, Motion, concatenate_motions, merge_people
from hhi_core.settings import require

if TYPE_CHECKING:
    from trimesh import Trimesh

StageErrors = Mapping[str, Sequence[float]]
"""For each stage before the solver, the error of each constraint in metres."""

_MIN_LOOP_FRAMES = 15


def get_keyframe_poses(keyframe: Keyframe) -> tuple[Motion, list[int]]:
    """Return the poses and the people of a `keyframe` from `load_constraints`."""
    assert keyframe.motion is not None and keyframe.people is not None, "the keyframe has not been loaded"
    return keyframe.motion, list(keyframe.people)


def _constraint_to_dict(constraint: Constraint) -> dict[str, Any]:
    if not isinstance(constraint, Keyframe):
        fields = {name: field_value for name, field_value in vars(constraint).items() if field_value is not None}
        return {"type": constraint.TYPE} | {name: np.array(fields[name]).tolist() for name in fields}
    poses, people = get_keyframe_poses(constraint)
    positions = poses.joints[:, :, :BODY_JOINT_COUNT].astype(float).round(4).tolist()
    return {"type": constraint.TYPE, "people": people, "frames": list(constraint.frames), "positions": positions}


class ConstraintSet:
    """Validated constraints on a clip of `person_count` people and `frame_count` frames at `fps`."""

    def __init__(
        self,
        constraints: ConstraintSource,
        person_count: int,
        frame_count: int,
        fps: float = CONSTRAINT_FPS,
        meshes: Sequence["Trimesh"] = (),
    ) -> None:
        """Raise `InputError` if `constraints` do not fit the clip, whose objects have `meshes`, or are infeasible."""
        self.constraints = load_constraints(constraints)
        self.person_count = person_count
        self.frame_count = frame_count
        self.fps = fps
        self.meshes = meshes
        self.labels = [format_label(index, constraint.TYPE) for index, constraint in enumerate(self.constraints)]
        self.term_groups: list[list[Term]] = []
        """The terms of each constraint. The first gives its error in metres, and a second its angular error."""
        for label, constraint in zip(self.labels, self.constraints, strict=True):
            with prefix_errors(label):
                self.term_groups.append(self._build_terms(constraint))
        self.terms = [term for terms in self.term_groups for term in terms]
        self.is_loop = any(isinstance(constraint, Loop) for constraint in self.constraints)
        labeled_terms = [
            (label, term)
            for label, (term, *_) in zip(self.labels, self.term_groups, strict=True)
            if isinstance(term, PositionTerm) and term.bodies[0] < person_count
        ]
        check_targets(labeled_terms, fps)

    @classmethod
    def from_motion(cls, constraints: ConstraintSource, motion: Motion) -> Self:
        """Bind `constraints` to the people, frames and objects of `motion`."""
        meshes = [rigid_object.mesh for rigid_object in motion.objects]
        return cls(constraints, motion.num_people, motion.num_frames, motion.fps, meshes)

    def convert_frames(self, frames: Sequence[int]) -> Int[np.ndarray, " frames"]:
        """Return the indices in the clip of `frames`, which count at `CONSTRAINT_FPS`."""
        frame_count = round(self.frame_count * CONSTRAINT_FPS / self.fps)
        require(
            max(frames) < frame_count,
            f"frame {max(frames)} is past the end of the clip, which has {frame_count} frames at {CONSTRAINT_FPS} fps; "
            "use an earlier frame or a longer clip",
        )
        return np.rint(np.array(frames) * self.fps / CONSTRAINT_FPS).astype(int).clip(max=self.frame_count - 1)

    def _check_people(self, *people: int) -> None:
        require(max(people) < self.person_count, f"person must be from 0 to {self.person_count - 1}, not {max(people)}")

    def _get_object_body(self, object_index: int) -> int:
        require(object_index < len(self.meshes), f"no object {object_index}: the clip has {len(self.meshes)} objects")
        return self.person_count + object_index

    def _build_contact_term(self, contact: Contact) -> Term:
        self._check_people(*contact.people)
        first_frame, last_frame = self.convert_frames([contact.frame_range[0], contact.frame_range[1] - 1])
        frames = np.arange(first_frame, last_frame + 1)
        joints = [JOINT_INDEX[joint_name] for joint_name in contact.joints]
        if contact.object is None:
            return ContactTerm(list(contact.people), frames, joints, contact.distance)
        body = self._get_object_body(contact.object)
        return ObjectContactTerm(
            contact.people[0], frames, joints[0], contact.distance, body, self.meshes[contact.object]
        )

    def _build_terms(self, constraint: Constraint) -> list[Term]:
        if isinstance(constraint, Contact):
            return [self._build_contact_term(constraint)]
        if isinstance(constraint, Loop):
            require(self.frame_count >= _MIN_LOOP_FRAMES, f"a loop needs {_MIN_LOOP_FRAMES} frames; use a longer clip")
            return [LoopTerm(self.person_count + len(self.meshes), self.frame_count, can_travel=constraint.travel)]
        frames = self.convert_frames(constraint.frames)
        if isinstance(constraint, Keyframe):
            poses, people = get_keyframe_poses(constraint)
            self._check_people(*people)
            joints = np.arange(BODY_JOINT_COUNT)
            term = PositionTerm(np.array(people)[:, None, None], frames[:, None], joints, poses.joints[:, :, joints])
            term.joints_per_pose = BODY_JOINT_COUNT
            return [term]
        if isinstance(constraint, ObjectPath):
            body = self._get_object_body(constraint.object)
            terms: list[Term] = [PositionTerm(body, frames, 0, constraint.positions)]
            if constraint.rotations is not None:
                axes = Rotation.from_rotvec(constraint.rotations, degrees=True).as_matrix().mT
                terms.append(DirectionTerm(body, frames[:, None, None], [[1, 0], [2, 0], [3, 0]], axes))
            return terms
        self._check_people(constraint.person)
        joint_index = JOINT_INDEX[constraint.joint] if isinstance(constraint, JointTarget) else 0
        terms = [PositionTerm(constraint.person, frames, joint_index, constraint.positions)]
        if isinstance(constraint, RootPath) and constraint.headings is not None:
            terms.append(DirectionTerm.from_headings(constraint.person, frames, constraint.headings))
        return terms

    def fit_placement(self, points: Points) -> tuple[Float[Tensor, " batch"], Float[Tensor, "batch 3"]]:
        """Return the rotation about Y, in radians, and then the horizontal shift that best fit `points` to the targets.

        This is a weighted Procrustes problem in the plane, in which each term has the same total weight.
        """
        points = points.detach()
        position_terms = [term for term in self.terms if isinstance(term, PositionTerm)]
        if not position_terms:
            return points.new_zeros(len(points)), points.new_zeros(len(points), 3)
        sources = torch.cat([term.select_points(points) for term in position_terms], dim=1)
        targets = torch.cat([term.targets for term in position_terms]).to(points)
        weights = torch.cat([term.fractions / len(term.frames) for term in position_terms]).to(points)
        source_center, target_center = weights @ sources / weights.sum(), weights @ targets / weights.sum()
        covariance = (sources - source_center[:, None]).mT @ (weights[:, None] * (targets - target_center))
        for term in self.terms:
            if isinstance(term, DirectionTerm):
                vectors = term.select_vectors(points)
                target_vectors = term.directions.to(points) * vectors.norm(dim=-1, keepdim=True)
                covariance += term.loss_weight / vectors.shape[1] * vectors.mT @ target_vectors
        angles = fit_heading(covariance)
        return angles, (target_center - rotate_about_y(source_center, angles)) * points.new_tensor([1, 0, 1])

    def place(self, points: Points) -> Points:
        """Return each sample of `points` moved rigidly by `fit_placement`."""
        angles, shifts = self.fit_placement(points)
        return rotate_about_y(points, angles[:, None, None, None]) + shifts[:, None, None, None]

    def place_motion(self, motion: Motion) -> Motion:
        """Return `motion` moved rigidly by `fit_placement`."""
        (angle,), (shift,) = self.fit_placement(motion_to_points(motion))
        return motion.moved(float(angle.rad2deg()), shift.numpy())

    def compute_loss(self, points: Points) -> Float[Tensor, " batch"]:
        """Return the sum over the terms of their mean squared offset at `points`, in m². It is differentiable."""
        losses = [term.loss_weight * term.compute_offsets(points).square().sum(-1).mean(-1) for term in self.terms]
        return sum(losses, points.new_zeros(len(points)))

    @torch.no_grad()
    def compute_errors(self, points: Points) -> Float[Tensor, "batch constraints"]:
        """Return the error of each constraint at `points`, in metres, as `ConstraintReport.error` defines it."""
        return torch.stack([term.compute_errors(points) for term, *_ in self.term_groups], dim=1)

    def add_reports(self, motion: Motion, stage_errors: StageErrors) -> Motion:
        """Return `motion` with a report of each constraint's error in it and in `stage_errors`."""
        points = motion_to_points(motion)
        reports = [
            ConstraintReport(
                _constraint_to_dict(constraint),
                float(term.compute_errors(points)),
                {stage: errors[index] for stage, errors in stage_errors.items()},
                float(direction_terms[0].compute_errors(points)) if direction_terms else None,
            )
            for index, (constraint, (term, *direction_terms)) in enumerate(
                zip(self.constraints, self.term_groups, strict=True)
            )
        ]
        return replace(motion, constraint_reports=reports)

    def build_opening_poses(self) -> Motion | None:
        """Return the longest start of the clip in which everyone has a keyframe in every frame, if there is one."""
        poses: dict[tuple[int, int], tuple[Motion, int, int]] = {}
        for keyframe in (constraint for constraint in self.constraints if isinstance(constraint, Keyframe)):
            motion, people = get_keyframe_poses(keyframe)
            for (source_person, person_index), (source_frame, frame) in product(
                enumerate(people), enumerate(keyframe.frames)
            ):
                poses[person_index, frame] = motion, source_person, source_frame
        people = range(self.person_count)
        frames = list(
            takewhile(lambda frame: all((index, frame) in poses for index in people), range(self.frame_count))
        )

        def select_pose(person_index: int, frame: int) -> Motion:
            motion, source_person, source_frame = poses[person_index, frame]
            return motion.crop(source_frame, source_frame + 1).select(source_person)

        if not frames:
            return None
        return merge_people([concatenate_motions([select_pose(index, frame) for frame in frames]) for index in people])

    def collect_rest_joints(self) -> dict[int, Float[np.ndarray, "52 3"]]:
        """Return, for each person with a keyframe, the rest joints of their first keyframe's body."""
        rest_joints = {}
        for constraint in reversed(self.constraints):
            if isinstance(constraint, Keyframe):
                poses, people = get_keyframe_poses(constraint)
                rest_joints |= dict(zip(people, poses.rest_joints, strict=True))
        return rest_joints

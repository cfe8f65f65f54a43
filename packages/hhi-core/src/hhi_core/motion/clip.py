"""`Motion`: a clip of one or more people and any rigid objects."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any, Self

import numpy as np
from jaxtyping import Float, Int
from numpy.typing import ArrayLike

from hhi_core.errors import InputError
from hhi_core.files import PathLike
from hhi_core.motion.constraint_report import ConstraintReport
from hhi_core.motion.frozen import RevalidatedOnCopy, freeze_array
from hhi_core.motion.mirror import mirror_caption
from hhi_core.motion.objects import RigidObject
from hhi_core.motion.provenance import Provenance, merge_provenance
from hhi_core.motion.rotations import heading_to_rotmat, slerp
from hhi_core.motion.shape import Shape
from hhi_core.motion.skeleton import MIRRORED_JOINTS, STANDARD_SKELETON, Skeleton

MAX_JOINTS = 1000
MAX_JOINT_FRAMES = 20_000_000
"""The limit on people x frames x joints: two people on the standard skeleton for over 100 minutes at 30 fps."""
MIN_FPS = 1
MAX_FPS = 2000


def check_clip_size(person_count: int, frame_count: int, joint_count: int) -> None:
    """Raise `InputError` if a count is zero or the clip exceeds `MAX_JOINTS` or `MAX_JOINT_FRAMES`."""
    if min(person_count, frame_count, joint_count) < 1:
        raise InputError(
            "a clip needs at least one person, one frame and one joint, "
            f"not {person_count} x {frame_count} x {joint_count} (people x frames x joints)"
        )
    if joint_count > MAX_JOINTS:
        raise InputError(f"{joint_count} joints is over the limit of {MAX_JOINTS}; export only the body's bones")
    if person_count * frame_count * joint_count > MAX_JOINT_FRAMES:
        raise InputError(
            f"{person_count} x {frame_count} x {joint_count} (people x frames x joints) "
            f"is over the limit of {MAX_JOINT_FRAMES:,}; cut the clip into shorter ones"
        )


def check_fps(fps: float) -> None:
    """Raise `InputError` unless `fps` is between `MIN_FPS` and `MAX_FPS`."""
    if getattr(fps, "ndim", 0) or not hasattr(fps, "__float__"):
        raise InputError(
            f"fps must be one number, the frame rate, not a {type(fps).__name__}; check the argument order"
        )
    if not MIN_FPS <= fps <= MAX_FPS:
        raise InputError(f"the frame rate must be between {MIN_FPS} and {MAX_FPS} fps, not {fps:g}")


@dataclass(frozen=True, eq=False, repr=False)
class Motion(RevalidatedOnCopy):
    """A clip of people who share a skeleton topology, a frame rate and a world frame.

    Each person has their own bone lengths. Units are metres, Y is up and the floor is at y = 0. Arrays are float32 and
    read-only: modify a copy and pass it to `dataclasses.replace`.
    """

    skeleton: Skeleton
    joints: Float[np.ndarray, "people frames joints 3"]
    """Joint positions in the world frame."""
    rotations: Float[np.ndarray, "people frames joints 3 3"]
    """Parent-relative rotations from the rest pose; the root's is its world orientation."""
    rest_joints: Float[np.ndarray, "people joints 3"]
    """Joint positions when every rotation is the identity."""
    fps: float
    captions: tuple[str, ...] = ()
    objects: tuple[RigidObject, ...] = ()
    shapes: tuple[Shape | None, ...] = ()
    """Each person's SMPL-family shape, or None."""
    action: str = ""
    """The action label, if the dataset provides one."""
    provenance: Provenance | None = None
    """For a generated clip, the model, its licence and the known captions that the prompts were matched to."""
    constraint_reports: tuple[ConstraintReport, ...] = ()
    """The constraints that the clip was solved for. A method that changes its frames, people or position drops them."""

    def __post_init__(self) -> None:
        if np.ndim(self.joints) != 4:
            raise InputError(f"joints must be [people, frames, joints, 3], not {list(np.shape(self.joints))}")
        person_count, frame_count = np.shape(self.joints)[:2]
        joint_count = len(self.skeleton.names)
        check_clip_size(person_count, frame_count, joint_count)
        check_fps(self.fps)
        expected_shapes = {
            "joints": (person_count, frame_count, joint_count, 3),
            "rotations": (person_count, frame_count, joint_count, 3, 3),
            "rest_joints": (person_count, joint_count, 3),
        }
        for field_name, expected_shape in expected_shapes.items():
            array = freeze_array(getattr(self, field_name))
            if array.shape != expected_shape:
                raise InputError(f"{field_name} must have shape {list(expected_shape)}, not {list(array.shape)}")
            if not np.isfinite(array).all():
                raise InputError(f"{field_name} holds NaN or infinite values; repair or cut those frames")
            object.__setattr__(self, field_name, array)
        object.__setattr__(self, "fps", float(self.fps))
        object.__setattr__(self, "captions", (self.captions,) if isinstance(self.captions, str) else (*self.captions,))
        object.__setattr__(self, "objects", tuple(self.objects))
        object.__setattr__(self, "constraint_reports", tuple(self.constraint_reports))
        object.__setattr__(self, "shapes", tuple(self.shapes) if any(self.shapes) else (None,) * person_count)
        if len(self.shapes) != person_count:
            raise InputError(
                f"shapes has {len(self.shapes)} entries for {person_count} people; pass one per person, or none"
            )
        for rigid_object in self.objects:
            if len(rigid_object.positions) != frame_count:
                raise InputError(
                    f"{rigid_object.name} has {len(rigid_object.positions)} frames but the people have {frame_count}; "
                    "crop them to the same length"
                )

    def __repr__(self) -> str:
        size_text = (
            f"{self.num_people} people, {self.num_frames} frames at {self.fps:g} fps, {len(self.joint_names)} joints"
        )
        objects_text = f", objects={tuple(rigid_object.name for rigid_object in self.objects)}" if self.objects else ""
        return f"Motion({size_text}{objects_text}, captions={self.captions})"

    @property
    def joint_names(self) -> tuple[str, ...]:
        """The names of the joints, in skeleton order."""
        return self.skeleton.names

    @property
    def num_people(self) -> int:
        """The number of people."""
        return self.joints.shape[0]

    @property
    def num_frames(self) -> int:
        """The number of frames."""
        return self.joints.shape[1]

    @property
    def seconds(self) -> float:
        """The duration in seconds."""
        return self.num_frames / self.fps

    @cached_property
    def world_rotations(self) -> Float[np.ndarray, "people frames joints 3 3"]:
        """The read-only world rotation of each joint, relative to the rest pose."""
        world_rotations = self.skeleton.to_world(self.rotations)
        world_rotations.flags.writeable = False
        return world_rotations

    @classmethod
    def from_joints(
        cls,
        joints: Float[np.ndarray, "people frames 22 3"],
        fps: float,
        *,
        rotations: Float[np.ndarray, "people frames 21 3 3"] | None = None,
        rest_joints: Float[np.ndarray, "people 52 3"] | None = None,
        captions: Sequence[str] = (),
    ) -> Motion:
        """Fit the standard skeleton, with constant bone lengths, to the positions of its 22 body `joints`.

        `rotations` are parent-relative and exclude the root. They resolve what positions leave undetermined: the head
        and wrist orientations and the twist of straight limbs. Pass the `rest_joints` of another clip to reuse its bone
        lengths.
        """
        from hhi_core.motion.solve import joints_to_motion

        return replace(joints_to_motion(np.asarray(joints), fps, rotations, rest_joints), captions=captions)

    @classmethod
    def from_poses(
        cls,
        poses: Float[np.ndarray, "frames 52 3"],
        pelvis_positions: Float[np.ndarray, "frames 3"],
        rest_joints: Float[np.ndarray, "52 3"],
        fps: float,
    ) -> Motion:
        """Build a one-person clip on the standard skeleton from `poses`, which are parent-relative rotation vectors."""
        from scipy.spatial.transform import Rotation

        if not np.isfinite(poses).all():
            raise InputError("the poses hold NaN or infinite values; repair or cut those frames")
        rotations = Rotation.from_rotvec(np.array(poses, dtype=np.float64)).as_matrix()
        offsets = STANDARD_SKELETON.compute_offsets(rest_joints)
        world_rotations = STANDARD_SKELETON.to_world(rotations)
        joints = STANDARD_SKELETON.compute_positions(offsets, world_rotations) + pelvis_positions[:, None]
        return cls(STANDARD_SKELETON, joints[None], rotations[None], rest_joints[None], fps)

    @classmethod
    def from_rest_pose(cls, rest_joints: Float[np.ndarray, "52 3"]) -> Motion:
        """Build a one-frame clip of one person in the rest pose `rest_joints`."""
        return cls.from_poses(np.zeros((1, 52, 3)), rest_joints[:1], rest_joints, 30)

    def retarget(self) -> Motion:
        """Return the motion on the standard skeleton, preserving the hand and foot positions."""
        from hhi_core.motion.retarget import retarget_and_ground_people

        return self if self.skeleton == STANDARD_SKELETON else retarget_and_ground_people(self)

    def _replace_scene(self, **changes: Any) -> Self:
        """Return the clip with `changes`, and without the constraint reports, which they invalidate."""
        return replace(self, constraint_reports=(), **changes)

    def crop(self, start: int, stop: int | None = None) -> Self:
        """Return the frames from `start` (inclusive) to `stop` (exclusive)."""
        frame_slice = slice(start, stop)
        objects = [rigid_object.select_frames(frame_slice) for rigid_object in self.objects]
        return self._replace_scene(
            joints=self.joints[:, frame_slice], rotations=self.rotations[:, frame_slice], objects=objects
        )

    def at(self, frames: Int[np.ndarray, " frames"]) -> Self:
        """Return the frames with the indices `frames`. Indices past the end are clamped to the last frame."""
        frames = frames.clip(max=self.num_frames - 1)
        objects = [rigid_object.select_frames(frames) for rigid_object in self.objects]
        return self._replace_scene(joints=self.joints[:, frames], rotations=self.rotations[:, frames], objects=objects)

    def select(self, *people: int) -> Self:
        """Return the people with the indices `people`, in that order: `select(1, 0)` swaps a pair."""
        person_indices = list(people)
        return self._replace_scene(
            joints=self.joints[person_indices],
            rotations=self.rotations[person_indices],
            rest_joints=self.rest_joints[person_indices],
            shapes=[self.shapes[person_index] for person_index in person_indices],
        )

    def moved(self, turn: float | Float[np.ndarray, "3 3"] | None = None, shift: ArrayLike | None = None) -> Self:
        """Return the scene with every point x mapped to `turn @ x + shift`. Rest poses and meshes are unchanged.

        A number `turn` is a rotation about the vertical, in degrees from +Z towards +X.
        """
        turn = np.asarray(0.0 if turn is None else turn)
        shift = np.zeros(3) if shift is None else np.asarray(shift)
        if turn.shape not in ((), (3, 3)) or shift.shape[-1:] not in ((), (3,)):
            raise InputError("turn must be degrees about the vertical or a 3 x 3 matrix, and shift must be (x, y, z)")
        turn = turn if turn.ndim else heading_to_rotmat(np.radians(turn))
        rotations = self.rotations.copy()
        rotations[:, :, 0] = turn @ rotations[:, :, 0]
        objects = [
            replace(
                rigid_object, positions=rigid_object.positions @ turn.T + shift, rotations=turn @ rigid_object.rotations
            )
            for rigid_object in self.objects
        ]
        return self._replace_scene(joints=self.joints @ turn.T + shift, rotations=rotations, objects=objects)

    def mirror(self) -> Motion:
        """Return the reflection in x = 0, on the standard skeleton, with left and right swapped in the captions."""
        motion = self.retarget()
        axis_signs = np.array([-1, 1, 1], dtype=np.float32)
        return motion._replace_scene(
            joints=motion.joints[:, :, MIRRORED_JOINTS] * axis_signs,
            rotations=motion.rotations[:, :, MIRRORED_JOINTS] * np.outer(axis_signs, axis_signs),
            rest_joints=motion.rest_joints[:, MIRRORED_JOINTS] * axis_signs,
            captions=[mirror_caption(caption) for caption in motion.captions],
            objects=[rigid_object.mirror() for rigid_object in motion.objects],
        )

    def resample(self, fps: float) -> Self:
        """Return the clip interpolated to the frame rate `fps`, with the same duration."""
        check_fps(fps)
        if fps == self.fps:
            return self
        # A rate that was stored in float32, such as 120.00005, drifts by a small fraction of a frame.
        if abs(fps / self.fps - 1) * self.num_frames < 0.01:
            return replace(self, fps=fps)
        frame_count = max(1, round(self.seconds * fps))
        check_clip_size(self.num_people, frame_count, len(self.joint_names))
        source_times = np.minimum(np.arange(frame_count) * self.fps / fps, self.num_frames - 1)
        previous_indices = source_times.astype(int)
        next_indices = np.minimum(previous_indices + 1, self.num_frames - 1)
        interpolation_weights = (source_times - previous_indices)[:, None, None]

        def interpolate_vectors(vectors: Float[np.ndarray, "people frames joints 3"]) -> np.ndarray:
            return (
                vectors[:, previous_indices] * (1 - interpolation_weights)
                + vectors[:, next_indices] * interpolation_weights
            )

        def interpolate_rotations(rotations: Float[np.ndarray, "people frames joints 3 3"]) -> np.ndarray:
            return slerp(rotations[:, previous_indices], rotations[:, next_indices], interpolation_weights[..., 0])

        rotations = interpolate_rotations(self.rotations)
        # Interpolating offsets in the parent's frame, rather than world positions, preserves the bone lengths.
        offsets = interpolate_vectors(self.skeleton.compute_local_offsets(self.joints, self.world_rotations))
        joints = self.skeleton.compute_positions(offsets, self.skeleton.to_world(rotations))
        objects = [
            replace(
                rigid_object,
                positions=interpolate_vectors(rigid_object.positions[None, :, None])[0, :, 0],
                rotations=interpolate_rotations(rigid_object.rotations[None, :, None])[0, :, 0],
            )
            for rigid_object in self.objects
        ]
        return self._replace_scene(joints=joints, rotations=rotations, fps=fps, objects=objects)

    def save(self, path: PathLike, **options: Any) -> None:
        """Write the clip to `path`, whose suffix selects the format. `options` are passed to `hhi_core.save`."""
        from hhi_core.formats import save

        save(self, path, **options)


def merge_people(motions: Sequence[Motion]) -> Motion:
    """Merge the people of `motions`, which must share a skeleton, a frame count and a frame rate, into one clip."""
    first_motion = motions[0]
    if any(
        motion.num_frames != first_motion.num_frames or abs(motion.fps / first_motion.fps - 1) > 1e-3
        for motion in motions
    ):
        timing_text = " and ".join(f"{motion.num_frames} frames at {motion.fps:g} fps" for motion in motions)
        raise InputError(
            f"the people of one clip must have the same frame count and frame rate, but they have {timing_text}; "
            "pass files of the same take"
        )
    return replace(
        first_motion,
        constraint_reports=first_motion.constraint_reports if len(motions) == 1 else (),
        joints=np.concatenate([motion.joints for motion in motions]),
        rotations=np.concatenate([motion.rotations for motion in motions]),
        rest_joints=np.concatenate([motion.rest_joints for motion in motions]),
        objects=list(dict.fromkeys(rigid_object for motion in motions for rigid_object in motion.objects)),
        shapes=[shape for motion in motions for shape in motion.shapes],
        captions=list(dict.fromkeys(caption for motion in motions for caption in motion.captions)),
        provenance=merge_provenance(motion.provenance for motion in motions),
    )


def concatenate_motions(motions: Sequence[Motion]) -> Motion:
    """Concatenate `motions`, such as the blocks of a stream, along the time axis."""
    return motions[0]._replace_scene(
        joints=np.concatenate([motion.joints for motion in motions], axis=1),
        rotations=np.concatenate([motion.rotations for motion in motions], axis=1),
        objects=[
            replace(
                object_segments[0],
                positions=np.concatenate([segment.positions for segment in object_segments]),
                rotations=np.concatenate([segment.rotations for segment in object_segments]),
            )
            for object_segments in zip(*(motion.objects for motion in motions), strict=True)
        ],
        captions=list(dict.fromkeys(caption for motion in motions for caption in motion.captions)),
        provenance=merge_provenance(motion.provenance for motion in motions),
    )

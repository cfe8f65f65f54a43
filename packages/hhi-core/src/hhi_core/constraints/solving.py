"""Make any clip meet constraints: rigid placement, a warp, a blend into keyframes, and the Gauss-Newton solver."""

from collections.abc import Collection, Iterator, Sequence
from dataclasses import replace

import numpy as np
import torch.nn.functional as F
from jaxtyping import Bool, Int
from scipy.ndimage import uniform_filter1d
from scipy.spatial.transform import Rotation

from hhi_core.body import Body, BodySource, KinematicState, QuadraticPenalties, dress
from hhi_core.constraints.blending import PoseTrack, motion_to_pose_tracks, pose_tracks_to_motion
from hhi_core.constraints.constraint_set import ConstraintSet, StageErrors, get_keyframe_poses
from hhi_core.constraints.loading import ConstraintSource, load_constraints
from hhi_core.constraints.points import Points, motion_to_points
from hhi_core.constraints.splicing import copy_poses
from hhi_core.constraints.terms import ContactTerm, LoopTerm, Term, build_point_penalties
from hhi_core.constraints.tracking import TrackingTargets, build_tracking_targets, compute_grip_weights
from hhi_core.constraints.types import Keyframe, ObjectPath, RootPath
from hhi_core.constraints.warping import warp_motion
from hhi_core.devices import DeviceLike, resolve_device
from hhi_core.errors import InputError
from hhi_core.geometry.spheres import fit_collision_spheres
from hhi_core.motion import BODY_JOINT_COUNT, FOOT_JOINTS, STANDARD_SKELETON, Y_AXIS, Motion, solve_motion_in_windows
from hhi_core.refinement import JointTrackingTerm, estimate_floor_height, pose_fingers
from hhi_core.refinement.refine import PenaltyTerm, check_fixed_people, refine_window

MAX_ERROR = 0.03
"""A constraint whose final error exceeds this many metres is refused."""
MAX_ADDED_SPEED = 1.5
"""The limit on the speed that the warp adds to a person, in m/s over one second."""
_MAX_ANGULAR_ERROR = 10.0
_MAX_SUPPORT_ERROR = 0.1
_CONSTRAINT_WEIGHT = 2000.0
_WEIGHT_GROWTH = 1.2
_MIN_STEP_COUNT = 7
_MAX_STEP_COUNT = 20
_CONVERGED_ERROR = 0.006


class _ConstraintPenalty:
    """The penalties of `term` on one person, in the window of a clip that starts at `start_frame`."""

    def __init__(
        self, term: Term, points: Points, states: Sequence[KinematicState], person_index: int, start_frame: int
    ) -> None:
        self._term = term
        self._points = points
        self._states = states
        self._window = slice(start_frame, start_frame + len(states[0].joints))
        is_in_window = (term.frames >= self._window.start) & (term.frames < self._window.stop)
        self._indices = ((term.bodies == person_index) & is_in_window).nonzero()[:, 0]
        self._weight = _CONSTRAINT_WEIGHT
        self.is_converged = False

    def build_penalties(self) -> QuadraticPenalties:
        """Build the penalties at the current pose of every person."""
        term, indices = self._term, self._indices
        for person_index, state in enumerate(self._states):
            self._points[0, person_index, self._window] = state.joints
        offsets = term.compute_offsets(self._points)[0, indices]
        # The blend after the solver removes the remaining error of a whole pose.
        self.is_converged = term.joints_per_pose > 1 or bool((offsets.norm(dim=1) < _CONVERGED_ERROR).all())
        self._weight *= 1 if self.is_converged else _WEIGHT_GROWTH
        points = term.select_points(self._points)[0, indices]
        tensors = (
            term.joints[indices],
            term.frames[indices] - self._window.start,
            points,
            points + term.fractions[indices, None] * offsets,
            self._weight * term.axis_mask,
        )
        penalties = build_point_penalties(*(tensor.to(self._states[0].device) for tensor in tensors))
        if not term.is_inequality:
            return penalties
        # A contact resists only along its gap, and only while it is violated.
        directions = F.normalize(penalties.force, dim=1)
        return replace(penalties, stiffness=self._weight * directions[:, :, None] * directions[:, None])


def _retarget_keyframe(keyframe: Keyframe, motion: Motion) -> Keyframe:
    """Return `keyframe` with its poses fitted to the bone lengths of its people in `motion`."""
    poses, people = get_keyframe_poses(keyframe)
    if max(people) >= motion.num_people:
        return keyframe
    rest_joints = motion.rest_joints[people]
    if np.abs(STANDARD_SKELETON.compute_offsets(rest_joints - poses.rest_joints)).max() < 1e-4:
        return keyframe
    body_rotations = poses.rotations[:, :, 1:BODY_JOINT_COUNT]
    fitted_poses = Motion.from_joints(
        poses.joints[:, :, :BODY_JOINT_COUNT], poses.fps, rotations=body_rotations, rest_joints=rest_joints
    )
    tracks = motion_to_pose_tracks(fitted_poses)
    for track, source_rotations in zip(tracks, poses.rotations, strict=True):
        track.rotations[:, BODY_JOINT_COUNT:] = source_rotations[:, BODY_JOINT_COUNT:]
    return replace(keyframe, motion=pose_tracks_to_motion(tracks, fitted_poses))


def _blend_object_path(track: PoseTrack, path: ObjectPath, frames: Int[np.ndarray, " frames"]) -> None:
    offsets, rotations = track.offsets[frames], track.rotations[frames]
    offsets[:, 0, :: 4 - len(path.positions[0])] = path.positions
    if path.rotations is not None:
        rotations[:, 0] = Rotation.from_rotvec(path.rotations, degrees=True).as_matrix()
    track.blend_to_poses(frames, offsets, rotations)


def _blend_poses(
    motion: Motion, constraints: ConstraintSet, fixed: Collection[int]
) -> tuple[Motion, Bool[np.ndarray, "people frames"]]:
    """Return `motion` blended into its keyframes, object poses and loop, and the mask of the poses that this pins."""
    tracks = motion_to_pose_tracks(motion)
    pinned_mask = np.zeros((len(tracks), motion.num_frames), dtype=bool)
    keyframes_by_person: dict[int, list[tuple[np.ndarray, ...]]] = {}
    for constraint in constraints.constraints:
        if isinstance(constraint, Keyframe):
            poses, people = get_keyframe_poses(constraint)
            frames = constraints.convert_frames(constraint.frames)
            for person_index, track in zip(people, motion_to_pose_tracks(poses), strict=True):
                keyframes_by_person.setdefault(person_index, []).append((frames, track.offsets, track.rotations))
        elif isinstance(constraint, ObjectPath):
            body, frames = motion.num_people + constraint.object, constraints.convert_frames(constraint.frames)
            _blend_object_path(tracks[body], constraint, frames)
            pinned_mask[body, frames] = True
    for person_index, keyframes in keyframes_by_person.items():
        if person_index not in fixed:
            frames, offsets, rotations = map(np.concatenate, zip(*keyframes, strict=True))
            tracks[person_index].blend_to_poses(frames, offsets, rotations)
            pinned_mask[person_index, frames] = True
    if loop_term := next((term for term in constraints.terms if isinstance(term, LoopTerm)), None):
        travel = loop_term.compute_travel(motion_to_points(pose_tracks_to_motion(tracks, motion)))[0].numpy()
        for body, track in enumerate(tracks):
            if body not in fixed:
                track.close_loop(travel, set(np.flatnonzero(pinned_mask[body]).tolist()))
    return pose_tracks_to_motion(tracks, motion), pinned_mask[: motion.num_people]


def _find_responsible_label(constraints: ConstraintSet, errors: Sequence[float], person_index: int, frame: int) -> str:
    """Return the label of the constraint that most probably causes a fault of `person_index` in `frame`."""
    scores = []
    for error, (term, *_) in zip(errors, constraints.term_groups, strict=True):
        frame_distance = float(((term.frames - frame).abs() + constraints.fps * (term.bodies != person_index)).min())
        scores.append(error / (frame_distance + constraints.fps))
    return constraints.labels[int(np.argmax(scores))]


def _check_added_speed(motion: Motion, warped_motion: Motion, constraints: ConstraintSet) -> None:
    velocities = np.diff((warped_motion.joints - motion.joints)[:, :, 0], axis=1, prepend=0)[:, 1:] * motion.fps
    speeds = uniform_filter1d(np.linalg.norm(velocities, axis=-1), round(motion.fps), axis=1)
    if speeds.size and speeds.max() > MAX_ADDED_SPEED:
        person_index, frame = divmod(int(speeds.argmax()), speeds.shape[1])
        errors = constraints.compute_errors(motion_to_points(motion))[0].tolist()
        raise InputError(
            f"{_find_responsible_label(constraints, errors, person_index, frame)} is too fast for this motion by "
            f"{speeds.max() - MAX_ADDED_SPEED:.2f} m/s: person {person_index} needs {speeds.max():.2f} m/s more at "
            f"{frame / motion.fps:.1f} s; move the target closer, allow more frames, or use a faster action"
        )


def _check_result(
    motion: Motion, constraints: ConstraintSet, targets: TrackingTargets, errors: Sequence[float]
) -> None:
    """Raise `InputError` if `motion` misses a constraint, or meets it only with both feet pulled off their steps."""
    for label, report in zip(constraints.labels, motion.constraint_reports, strict=True):
        if report.error > MAX_ERROR or (report.heading_error or 0) > _MAX_ANGULAR_ERROR:
            shortfall = f"{report.error:.2f} m" if report.error > MAX_ERROR else f"{report.heading_error:.0f} degrees"
            raise InputError(
                f"{label} is missed by {shortfall}: it is out of reach, or in conflict with another constraint or a "
                "fixed person; relax or remove one"
            )
    foot_errors = np.linalg.norm(motion.joints[:, :, FOOT_JOINTS] - targets.positions[:, :, FOOT_JOINTS], axis=-1)
    support_errors = np.nan_to_num(foot_errors.min(axis=-1, where=targets.stance_mask, initial=np.inf), posinf=0)
    if support_errors.max() > _MAX_SUPPORT_ERROR:
        person_index, frame = divmod(int(support_errors.argmax()), motion.num_frames)
        raise InputError(
            f"{_find_responsible_label(constraints, errors, person_index, frame)} is out of reach by "
            f"{support_errors.max():.2f} m: it pulls person {person_index} off their feet at "
            f"{frame / motion.fps:.1f} s; move the target closer"
        )


def plan_targets(
    motion: Motion, constraints: ConstraintSet, fixed: Collection[int], *, is_placed: bool
) -> tuple[Motion, TrackingTargets]:
    """Return `motion` warped and blended onto `constraints`, and the joint trajectories that meet them."""
    grip_weights = compute_grip_weights(motion)
    warped_motion = warp_motion(motion, constraints, fixed, grip_weights, is_placed=is_placed)
    _check_added_speed(motion, warped_motion, constraints)
    blended_motion, pinned_mask = _blend_poses(warped_motion, constraints, fixed)
    targets = build_tracking_targets(motion, blended_motion, constraints, pinned_mask, grip_weights)
    targets.stance_mask[list(fixed)] = False
    return blended_motion, targets


def solve_targets(
    motion: Motion,
    bodies: list[Body],
    targets: TrackingTargets,
    constraints: ConstraintSet,
    fixed: Collection[int],
    device: DeviceLike,
) -> Motion:
    """Return `motion` solved to track `targets` and meet `constraints`, with `bodies` out of the floor and apart."""
    points = motion_to_points(motion)
    spheres = [fit_collision_spheres(bound_body) for bound_body in bodies]

    def solve_window(start: int, stop: int) -> Motion:
        penalties: list[_ConstraintPenalty] = []

        def build_terms(states: Sequence[KinematicState], _: Motion, person_index: int) -> list[PenaltyTerm]:
            arrays = (
                array[person_index, start:stop]
                for array in (targets.positions, targets.weights, targets.vertical_weights)
            )
            terms = [term for term in constraints.terms if person_index in term.bodies]
            person_penalties = [_ConstraintPenalty(term, points, states, person_index, start) for term in terms]
            penalties.extend(person_penalties)
            return [JointTrackingTerm(states[person_index], range(BODY_JOINT_COUNT), *arrays), *person_penalties]

        def iter_steps() -> Iterator[int]:
            # A long reach takes more steps, because each rotates a joint by a limited angle.
            for step in range(_MAX_STEP_COUNT):
                if step >= _MIN_STEP_COUNT and all(penalty.is_converged for penalty in penalties):
                    return
                yield step

        window = motion.crop(start, stop)
        return refine_window(window, bodies, spheres, fixed, resolve_device(device), build_terms, iter_steps())

    solved_motion = solve_motion_in_windows(motion.num_frames, solve_window)
    finger_people = [
        person for term in constraints.terms for person in term.bodies[term.joints >= BODY_JOINT_COUNT].tolist()
    ]
    return pose_fingers(solved_motion, fixed={*fixed, *finger_people})


def apply_constraints(
    motion: Motion,
    constraints: ConstraintSource,
    *,
    fixed: Collection[int] = (),
    body: BodySource | None = None,
    device: DeviceLike = None,
    stage_errors: StageErrors | None = None,
) -> Motion:
    """Return `motion` on the standard skeleton, refined, meeting `constraints`, and with their `constraint_reports`.

    The scene is first moved rigidly onto its paths and keyframes, unless there are people in `fixed`, who are
    unchanged. A generator passes the `stage_errors` of its own stages; its sample has no position yet, so joint targets
    place it too. A constraint that cannot be met raises `InputError`, which gives the shortfall.
    """
    check_fixed_people(fixed, motion.num_people)
    loaded_constraints = load_constraints(constraints)
    if not loaded_constraints:
        raise InputError('there are no constraints; list at least one, as in [{"type": "loop"}]')
    motion, bodies = dress(motion, body)
    loaded_constraints = [
        _retarget_keyframe(constraint, motion) if isinstance(constraint, Keyframe) else constraint
        for constraint in loaded_constraints
    ]
    constraint_set = ConstraintSet.from_motion(loaded_constraints, motion)
    for term in constraint_set.terms:
        if isinstance(term, ContactTerm):
            term.fix_people(fixed)
    placing_constraints = [
        constraint
        for constraint in loaded_constraints
        if stage_errors is not None or isinstance(constraint, RootPath | Keyframe | ObjectPath)
    ]
    if not fixed:
        motion = ConstraintSet.from_motion(placing_constraints, motion).place_motion(motion)
        motion = motion.moved(shift=-min(estimate_floor_height(motion), 0) * Y_AXIS)
    errors = constraint_set.compute_errors(motion_to_points(motion))[0].tolist()

    blended_motion, targets = plan_targets(motion, constraint_set, fixed, is_placed=bool(placing_constraints))
    solved_motion = solve_targets(blended_motion, bodies, targets, constraint_set, fixed, device)
    # The solver leaves millimetres of error in whole poses, which a second blend removes.
    solved_motion, _ = _blend_poses(solved_motion, constraint_set, fixed)
    solved_motion = copy_poses(solved_motion, motion, np.isin(np.arange(motion.num_people), list(fixed))[:, None])
    solved_motion = constraint_set.add_reports(solved_motion, stage_errors or {"placement": errors})
    _check_result(solved_motion, constraint_set, targets, errors)
    return solved_motion

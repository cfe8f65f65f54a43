"""Warp the horizontal paths and the headings of a scene's bodies onto its constraints, by sparse least squares.

The warp is smooth in time, and a body without constraints keeps its pose relative to the bodies near it.
"""

from collections.abc import Collection
from itertools import combinations

import numpy as np
import torch
from jaxtyping import Float
from numpy.typing import ArrayLike
from scipy import sparse
from scipy.ndimage import gaussian_filter1d
from scipy.sparse.linalg import splu

from hhi_core.constraints.blending import motion_to_pose_tracks, pose_tracks_to_motion
from hhi_core.constraints.constraint_set import ConstraintSet
from hhi_core.constraints.interpolation import build_difference_matrix
from hhi_core.constraints.points import (
    Points,
    compute_chain_lengths,
    compute_headings,
    get_limb_root,
    motion_to_points,
    rotate_about_y,
)
from hhi_core.constraints.terms import (
    ContactTerm,
    DirectionTerm,
    LoopTerm,
    ObjectContactTerm,
    PositionTerm,
    ProximityTerm,
    Term,
)
from hhi_core.constraints.types import RootPath
from hhi_core.motion import Motion, heading_to_rotmat

_VELOCITY_SECONDS = 0.5
_ACCELERATION_SECONDS = 0.33
# Weights on a squared residual in one frame, at 30 fps.
_EXACT_WEIGHT = 1e7
_REACH_WEIGHT = 1e3
_FOLLOW_WEIGHT = 300.0
_RELATION_WEIGHT = 2.0
_SEPARATE_PATH_WEIGHT = 0.01
_WALKING_WEIGHT = 3.0
_DECAY_WEIGHT = 0.25
_MIN_WEIGHT = 1e-4
_TRUNK_REACH = 0.08
_LIMB_REACH_FRACTION = 0.85
_WALKING_SPEED = 0.6
_MAX_REST_SPEED = 0.05


class _LeastSquares:
    """Weighted linear equations on a value for each body and frame. Values are complex, x + iz for a position."""

    def __init__(self, body_count: int, frame_count: int) -> None:
        self._shape = body_count, frame_count
        self._identity = sparse.eye_array(body_count * frame_count, format="csr")
        self._matrices: list[sparse.csr_array] = []
        self._values: list[np.ndarray] = []
        self._weights: list[np.ndarray] = []

    def select(self, bodies: ArrayLike, frames: ArrayLike | None = None) -> sparse.csr_array:
        """Return the rows that select the unknowns of `bodies` in `frames`, by default all."""
        frames = np.arange(self._shape[1]) if frames is None else frames
        return self._identity[np.atleast_1d(np.asarray(bodies) * self._shape[1] + np.asarray(frames))]

    def add_equations(self, matrix: sparse.csr_array, values: ArrayLike, weights: ArrayLike) -> None:
        """Add the equations `matrix @ unknowns = values`."""
        self._matrices.append(matrix)
        self._values.append(np.broadcast_to(values, matrix.shape[:1]))
        self._weights.append(np.broadcast_to(weights, matrix.shape[:1]))

    def solve(self) -> np.ndarray:
        """Return the least-squares solution, of shape [bodies, frames]."""
        matrix = sparse.vstack(self._matrices, format="csr")
        weighted_transpose = matrix.T @ sparse.diags_array(np.concatenate(self._weights).astype(float))
        right_hand_side = weighted_transpose @ np.concatenate(self._values)
        solver = splu((weighted_transpose @ matrix).tocsc())
        return (solver.solve(right_hand_side.real) + 1j * solver.solve(right_hand_side.imag)).reshape(self._shape)


def _vectors_to_complex(vectors: Float[torch.Tensor, "*batch 3"]) -> np.ndarray:
    """Return x + iz. A rotation about Y by an angle multiplies it by exp(-i angle)."""
    return vectors[..., 0].double().numpy() + 1j * vectors[..., 2].double().numpy()


def _compute_reach(term: Term, points: Points) -> tuple[Float[torch.Tensor, "term_points 3"], np.ndarray]:
    """Return the vector to each point of `term` from the joint that moves it, and the reach from that joint."""
    limb_roots = {joint: get_limb_root(joint) for joint in term.joints.unique().tolist()}
    joints = term.joints.numpy()
    anchors = np.array([joint if limb_roots[joint] is None else limb_roots[joint] for joint in joints.tolist()])
    limb_reach = _LIMB_REACH_FRACTION * compute_chain_lengths()[anchors, joints]
    limb_vectors = term.select_points(points)[0] - points[0, term.bodies, term.frames, anchors]
    return limb_vectors, np.where(anchors == joints, _TRUNK_REACH * (joints > 0), limb_reach)


def _compute_excess(vectors: Float[torch.Tensor, "points 3"], reach: np.ndarray) -> np.ndarray:
    """Return the horizontal displacement that shortens `vectors` to `reach`, as far as their height allows."""
    horizontal_vectors = _vectors_to_complex(vectors)
    horizontal_reach = np.sqrt(np.maximum(reach**2 - vectors[:, 1].numpy() ** 2, (reach / 2) ** 2))
    return horizontal_vectors * (1 - horizontal_reach / np.abs(horizontal_vectors).clip(min=1e-9)).clip(min=0)


class _Warp:
    """The points of a scene, and the cumulative rotation with which they have been warped."""

    def __init__(
        self,
        motion: Motion,
        constraints: ConstraintSet,
        fixed: Collection[int],
        grip_weights: np.ndarray,
        is_placed: bool,
    ) -> None:
        self.points = motion_to_points(motion)
        self._constraints = constraints
        self._fps = motion.fps
        self._person_count = motion.num_people
        self._body_count, self._frame_count = self.points.shape[1:3]
        self.angles = np.zeros((self._body_count, self._frame_count))
        self._decay_weight = _MIN_WEIGHT if is_placed else _DECAY_WEIGHT
        self._initial_velocities = self._compute_velocities()
        object_steps = self.points[0, motion.num_people :].diff(dim=1).norm(dim=-1).amax(dim=-1).numpy()
        self._rest_mask = object_steps * motion.fps < _MAX_REST_SPEED
        located_bodies = {
            body
            for term in constraints.terms
            if not isinstance(term, LoopTerm)
            for body in term.bodies.unique().tolist()
        }
        static_objects = {motion.num_people + index for index in np.flatnonzero(self._rest_mask.all(axis=1)).tolist()}
        self._fixed_bodies = {*fixed, *(static_objects - located_bodies)}
        people_with_paths = {path.person for path in constraints.constraints if isinstance(path, RootPath)}
        self._couplings = {}
        roots = self._get_roots()
        for first, second in combinations(range(self._body_count), 2):
            if second < motion.num_people:
                has_follower = not {first, second} <= located_bodies | self._fixed_bodies
                proximity = np.exp(-np.abs(roots[first] - roots[second]).clip(max=6))
                weight = _SEPARATE_PATH_WEIGHT if {first, second} <= people_with_paths else _RELATION_WEIGHT
                self._couplings[first, second] = proximity * (_FOLLOW_WEIGHT if has_follower else weight)
            elif first < motion.num_people:
                self._couplings[first, second] = _FOLLOW_WEIGHT * grip_weights[second - motion.num_people, first].max(
                    -1
                )

    def _get_roots(self) -> np.ndarray:
        return _vectors_to_complex(self.points[0, :, :, 0])

    def _compute_velocities(self) -> np.ndarray:
        roots = self._get_roots()[: self._person_count]
        displacements = np.diff(roots, axis=1, prepend=roots[:, :1])
        return gaussian_filter1d(displacements * self._fps, _ACCELERATION_SECONDS * self._fps, axis=1)

    def _create_system(self) -> _LeastSquares:
        """Return the equations that keep a correction smooth, and zero for the fixed bodies."""
        system = _LeastSquares(self._body_count, self._frame_count)
        velocities, accelerations = (build_difference_matrix(self._frame_count, order) for order in (1, 2))
        for body in range(self._body_count):
            rows = system.select(body)
            system.add_equations(rows, 0, _EXACT_WEIGHT if body in self._fixed_bodies else self._decay_weight)
            # An object at rest must not slide.
            rest_weights = (
                _EXACT_WEIGHT * self._rest_mask[body - self._person_count] if body >= self._person_count else 0
            )
            system.add_equations(velocities @ rows, 0, (_VELOCITY_SECONDS * self._fps) ** 2 + rest_weights)
            if self._constraints.is_loop:
                # No step is added across the seam, so the warp must be at rest there.
                system.add_equations((velocities @ rows)[[0, 1, 2, -3, -2, -1]], 0, _EXACT_WEIGHT / 10)
            system.add_equations(accelerations @ rows, 0, (_ACCELERATION_SECONDS * self._fps) ** 4)
        return system

    def _add_position_equations(self, system: _LeastSquares, term: Term) -> None:
        offsets = term.compute_offsets(self.points)[0]
        rows = system.select(term.bodies, term.frames)
        if isinstance(term, LoopTerm):
            end_indices = np.flatnonzero((term.joints == 0) & (term.frames == self._frame_count - 1))
            start_rows = system.select(term.bodies.numpy()[end_indices], 0)
            system.add_equations(
                rows[end_indices] - start_rows, _vectors_to_complex(offsets)[end_indices], _EXACT_WEIGHT
            )
        elif isinstance(term, PositionTerm) and term.joints[0] == 0:
            root_indices = np.flatnonzero(term.joints == 0)
            system.add_equations(rows[root_indices], _vectors_to_complex(offsets)[root_indices], _EXACT_WEIGHT)
        elif not isinstance(term, DirectionTerm):
            vectors, reach = _compute_reach(term, self.points)
            if isinstance(term, ContactTerm):
                counterparts = np.roll(np.arange(len(reach)), len(reach) // 2)
                rows, vectors, reach = (
                    rows - rows[counterparts],
                    vectors - vectors[counterparts.tolist()],
                    reach + reach[counterparts],
                )
            if isinstance(term, ObjectContactTerm):
                rows = rows - system.select(term.object_body, term.frames)
            if isinstance(term, ProximityTerm):
                offsets, reach = term.compute_gaps(self.points)[0], reach + term.distance
            excess = _compute_excess(vectors + offsets, reach)
            system.add_equations(rows, excess, _REACH_WEIGHT * (excess != 0))

    def correct_positions(self, angles: np.ndarray) -> None:
        """Translate each body onto the constraints. `angles` is the rotation since the last call, by body and frame."""
        system = self._create_system()
        roots = self._get_roots()
        for (first, second), weights in self._couplings.items():
            rotations = np.exp(-0.5j * (angles[first] + angles[second]))
            relative_rows = system.select(first) - system.select(second)
            system.add_equations(relative_rows, (rotations - 1) * (roots[first] - roots[second]), weights)
        for term in self._constraints.terms:
            self._add_position_equations(system, term)
        shifts = system.solve()
        self.points[0, ..., ::2] += torch.view_as_real(torch.from_numpy(shifts))[:, :, None]

    def _add_heading_equations(self, system: _LeastSquares, term: Term, headings: np.ndarray) -> None:
        if isinstance(term, LoopTerm):
            people = np.arange(self._person_count)
            rows = system.select(people, self._frame_count - 1) - system.select(people, 0)
            system.add_equations(rows, np.angle(np.exp(1j * (headings[:, 0] - headings[:, -1]))), _EXACT_WEIGHT)
            return
        if isinstance(term, DirectionTerm):
            stride = 2
            vectors = _vectors_to_complex(term.select_vectors(self.points)[0])
            rotations = vectors * _vectors_to_complex(term.directions).conj()
            # A vertical axis of an object says nothing about its heading.
            weights = _EXACT_WEIGHT * (np.abs(rotations) > 0.1)
        elif isinstance(term, PositionTerm) and (stride := term.joints_per_pose) > 1:
            target_headings = compute_headings(term.targets.unflatten(0, (-1, stride))).numpy()
            rotations = np.exp(1j * (target_headings - headings[term.bodies[::stride], term.frames[::stride]]))
            weights = np.full(len(rotations), _EXACT_WEIGHT)
        else:
            return
        bodies, frames = term.bodies[::stride].numpy(), term.frames[::stride].numpy()
        for body in np.unique(bodies):
            indices = np.flatnonzero((bodies == body) & (weights > 0))
            indices = indices[np.argsort(frames[indices], kind="stable")]
            system.add_equations(
                system.select(body, frames[indices]), np.unwrap(np.angle(rotations[indices])), weights[indices]
            )

    def correct_headings(self) -> np.ndarray:
        """Rotate each body about its root to its target headings, and walkers with their path. Return the angles."""
        system = self._create_system()
        for (first, second), weights in self._couplings.items():
            system.add_equations(system.select(first) - system.select(second), 0, weights)
        velocities = self._compute_velocities()
        turns = np.angle(self._initial_velocities * velocities.conj())
        walking_weights = (np.minimum(np.abs(velocities), np.abs(self._initial_velocities)) / _WALKING_SPEED).clip(
            max=1
        )
        for person_index in range(self._person_count):
            weights = _WALKING_WEIGHT * (walking_weights[person_index] * np.cos(turns[person_index] / 2)) ** 4
            system.add_equations(system.select(person_index), turns[person_index], weights)
        headings = compute_headings(self.points[0, : self._person_count]).numpy()
        for term in self._constraints.terms:
            self._add_heading_equations(system, term, headings)
        angles = system.solve().real
        roots = self.points[:, :, :, :1]
        self.points = roots + rotate_about_y(self.points - roots, torch.tensor(angles).float()[..., None])
        self.angles += angles
        return angles


def warp_motion(
    motion: Motion,
    constraints: ConstraintSet,
    fixed: Collection[int],
    grip_weights: Float[np.ndarray, "objects people frames 2"],
    *,
    is_placed: bool,
) -> Motion:
    """Return `motion` with its bodies, except the people in `fixed`, moved to within reach of `constraints`.

    An object moves with a person in proportion to `grip_weights`. Unless `is_placed`, the warp fades out away from the
    constrained frames, so that the rest of the clip stays where it is.
    """
    warp = _Warp(motion, constraints, fixed, grip_weights, is_placed)
    warp.correct_positions(np.zeros_like(warp.angles))
    warp.correct_positions(warp.correct_headings())
    warp.correct_positions(np.zeros_like(warp.angles))
    tracks = motion_to_pose_tracks(motion)
    for body, track in enumerate(tracks):
        track.offsets[:, 0] = warp.points[0, body, :, 0].numpy()
        track.rotations[:, 0] = heading_to_rotmat(warp.angles[body]) @ track.rotations[:, 0]
    return pose_tracks_to_motion(tracks, motion)

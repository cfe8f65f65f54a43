"""Retarget a clip to characters of any proportions, preserving its contacts and its planted feet."""

from collections.abc import Sequence
from dataclasses import dataclass, replace

import numpy as np
import torch

from hhi_core.body import Body
from hhi_core.body.solver import SolverStepConfig
from hhi_core.characters.character import Character
from hhi_core.characters.contacts import ContactTerm, build_sample_map, pulls_to_penalties
from hhi_core.characters.feet import lift_toe_tips, restore_foot_lengths
from hhi_core.characters.obstacles import FloorObstacle, ObjectObstacle, Obstacle, OwnBodyObstacle
from hhi_core.characters.rotation_copy import compute_hip_height_ratios, copy_rotations, move_carried_objects
from hhi_core.characters.skin import PosedSkin, Skin
from hhi_core.characters.spacing import separate_trunks
from hhi_core.characters.state import CharacterState
from hhi_core.motion import Motion, merge_people
from hhi_core.motion.rotations import Y_AXIS
from hhi_core.motion.skeleton import BODY_JOINT_COUNT, FOOT_JOINTS, JOINT_INDEX
from hhi_core.motion.windows import solve_motion_in_windows
from hhi_core.refinement.feet import (
    compute_foot_contact_weights,
    compute_foot_lock_targets,
    estimate_floor_height,
    lock_foot_paths,
)
from hhi_core.refinement.joint_tracking import JointTrackingTerm

# The first step uses only the anchors, which bring each part near the right surface. The feet are locked later still,
# so that people can first step closer or apart.
_STEP_COUNT = 4
_FIRST_SURFACE_STEP = 1
_FIRST_FOOT_LOCK_STEP = 2
_SMOOTHING_SECONDS = 0.15
_DAMPING = 4.0
# The last steps move only the arms, so that each hand closes its gap to a surface that no longer moves.
_ARM_STEP_COUNT = 2
_ARM_SMOOTHING_SECONDS = 0.12
# Neighbouring joints can make the same corrections, and the cost of a step is cubic in the number of free joints.
_FIXED_JOINTS = {JOINT_INDEX[name] for name in ("left_foot", "right_foot", "spine2", "head")}
_UPPER_BODY_JOINTS = [JOINT_INDEX["spine1"], JOINT_INDEX["spine3"], *range(JOINT_INDEX["neck"], BODY_JOINT_COUNT)]
# A filter after each step removes the noise from changes of the nearest surface between frames.
_FILTER_SECONDS = 0.05
_ARM_FILTER_SECONDS = 0.03
_POSTURE_JOINTS = [JOINT_INDEX[name] for name in ("pelvis", "spine3", "head")]
_POSTURE_WEIGHT = 0.7
_LOCK_WEIGHT = 6000.0
_LOCK_SECONDS = 10.0
_FOOT_HEIGHT_WEIGHT = 100.0
# The contact weight of a foot that moves fast just above the floor, and clearance ranges in metres.
_SHUFFLE_WEIGHT = 0.2
_SHUFFLE_CLEARANCE_RANGE = (0.025, 0.04)
_STANCE_CLEARANCE_RANGE = (0.06, 0.25)


@dataclass(frozen=True)
class _Target:
    """The character of one person, and the factors from that person's root motion to the character's."""

    character: Character
    source_skin: Skin
    height_ratio: float
    horizontal_scale: float


def _list_obstacles(
    posed_skins: Sequence[PosedSkin], person_index: int, motion: Motion, floor_scale: float
) -> list[Obstacle]:
    """Return the obstacles of one person: each person in order, then the floor, then the objects of `motion`."""
    people = [OwnBodyObstacle(skin) if index == person_index else skin for index, skin in enumerate(posed_skins)]
    return [*people, FloorObstacle(floor_scale), *map(ObjectObstacle, motion.objects)]


def _find_contacts(source: Motion, targets: Sequence[_Target]) -> list[list[ContactTerm]]:
    """Return, for each person of `source`, a term for each entry of `_list_obstacles`."""
    posed_skins = [
        PosedSkin(target.source_skin, source.joints[i], source.world_rotations[i]) for i, target in enumerate(targets)
    ]
    sample_maps = [build_sample_map(target.source_skin, target.character.skin) for target in targets]
    anchor_maps = [*sample_maps, *[np.asarray] * (1 + len(source.objects))]
    return [
        [
            ContactTerm.from_source(posed_skin, obstacle, sample_maps[index], map_anchors, source.fps)
            for obstacle, map_anchors in zip(_list_obstacles(posed_skins, index, source, 1), anchor_maps, strict=True)
        ]
        for index, posed_skin in enumerate(posed_skins)
    ]


class _PersonSolver:
    """The state and the terms of one character, who starts in the pose `initial` and plays the person `source`."""

    def __init__(self, source: Motion, initial: Motion, target: _Target, contact_terms: Sequence[ContactTerm]) -> None:
        self.state = CharacterState.from_person(initial, 0, torch.device("cpu"))
        self._initial_rotations = self.state.local_rotations.clone()
        # Foot clearances are relative to the rest pose, whose soles may not be on the floor.
        sole_height = target.source_skin.body.vertices[:, 1].min()
        self._source = source = replace(source, rest_joints=source.rest_joints - sole_height * Y_AXIS)
        self._target = target
        self._contact_terms = contact_terms
        free_joints = [j for j in target.character.standard_nodes if j < BODY_JOINT_COUNT and j not in _FIXED_JOINTS]
        self._step_config = SolverStepConfig(tuple(free_joints), 1.0, _SMOOTHING_SECONDS, _DAMPING)
        self._posture_term = JointTrackingTerm(
            self.state, _POSTURE_JOINTS, initial.joints[0][:, _POSTURE_JOINTS], _POSTURE_WEIGHT
        )
        self._foot_clearances = source.joints[0][:, FOOT_JOINTS, 1] - source.rest_joints[0, FOOT_JOINTS, 1]
        self._contact_weights = np.maximum.reduce(
            [
                compute_foot_contact_weights(source, 0),
                compute_foot_contact_weights(source, 0, use_speed_only=True) * self._compute_stance_weights(),
                np.interp(self._foot_clearances, _SHUFFLE_CLEARANCE_RANGE, (_SHUFFLE_WEIGHT, 0)),
            ]
        )
        self._foot_term = self._build_foot_term(self.state.joints[:, FOOT_JOINTS].numpy(), 0.0)

    def _compute_stance_weights(self) -> np.ndarray:
        return np.interp(self._foot_clearances, _STANCE_CLEARANCE_RANGE, (1, 0))

    def _build_foot_term(self, foot_paths: np.ndarray, horizontal_weights: np.ndarray | float) -> JointTrackingTerm:
        """Build the term that tracks `foot_paths` horizontally, and the source's foot clearances vertically."""
        rest_positions = self._target.character.body.rest_joints[FOOT_JOINTS]
        foot_paths[..., 1] = rest_positions[:, 1] + self._target.height_ratio * self._foot_clearances
        # A short character's swinging foot would scuff the floor, so it keeps the unscaled clearance.
        min_clearances = self._foot_clearances.reshape(-1, 2, 2).min(axis=2).repeat(2, axis=1)
        foot_paths[..., 1] += max(1 - self._target.height_ratio, 0) * min_clearances.clip(0, _STANCE_CLEARANCE_RANGE[0])
        foot_paths = restore_foot_lengths(foot_paths, rest_positions, horizontal_weights)
        vertical_weights = _FOOT_HEIGHT_WEIGHT * self._compute_stance_weights()
        return JointTrackingTerm(self.state, FOOT_JOINTS, foot_paths, horizontal_weights, vertical_weights)

    def lock_feet(self) -> None:
        """Plant each foot, near its current position, in the frames in which the source's is planted."""
        contact_weights = self._contact_weights
        # A foot that slides in the source still slides, by at most the same distance.
        sliding_paths = compute_foot_lock_targets(self._source, 0, use_speed_only=False)
        sliding_paths *= min(self._target.horizontal_scale, 1)
        deviations = self.state.joints[:, FOOT_JOINTS].numpy() - sliding_paths
        foot_paths = sliding_paths + lock_foot_paths(deviations, contact_weights, self.state.fps, _LOCK_SECONDS)
        self._foot_term = self._build_foot_term(foot_paths, _LOCK_WEIGHT * contact_weights**2)

    def pose_skin(self) -> PosedSkin:
        return PosedSkin(self._target.character.skin, self.state.joints.numpy(), self.state.world_rotations.numpy())

    def step(self, posed_skin: PosedSkin, obstacles: Sequence[Obstacle], *, uses_surfaces: bool) -> None:
        """Take a step with all free joints."""
        pulls = []
        for term, obstacle in zip(self._contact_terms, obstacles, strict=True):
            pulls.append(term.build_anchor_pulls(posed_skin, obstacle))
            if uses_surfaces:
                pulls.append(term.build_surface_pulls(posed_skin, obstacle, only_touching_hands=False))
        penalties = [pulls_to_penalties(pulls), self._foot_term.build_penalties(), self._posture_term.build_penalties()]
        self.state.step(penalties, self._step_config)
        self.state.smooth_corrections(self._initial_rotations, _UPPER_BODY_JOINTS, _FILTER_SECONDS)

    def step_arms(self, posed_skin: PosedSkin, obstacles: Sequence[Obstacle]) -> None:
        """Move the touching hands onto their surfaces, with the least change to the current pose of the arms."""
        pulls = [
            term.build_surface_pulls(posed_skin, obstacle, only_touching_hands=True)
            for term, obstacle in zip(self._contact_terms, obstacles, strict=True)
            if np.isfinite(term.source_gaps[:, :2]).any()
        ]
        if pulls:
            arm_joints = tuple(j for j in self._step_config.free_joints if j >= JOINT_INDEX["left_collar"])
            self.state.reset_reference_pose()
            self.state.step(
                [pulls_to_penalties(pulls)], SolverStepConfig(arm_joints, 1.0, _ARM_SMOOTHING_SECONDS, _DAMPING)
            )
            self.state.smooth_corrections(self._initial_rotations, list(arm_joints), _ARM_FILTER_SECONDS)


def _solve_window(source: Motion, initial: Motion, targets: Sequence[_Target]) -> Motion:
    solvers = [
        _PersonSolver(source.select(index), initial.select(index), targets[index], contact_terms)
        for index, contact_terms in enumerate(_find_contacts(source, targets))
    ]
    for step_index in range(_STEP_COUNT + _ARM_STEP_COUNT):
        posed_skins = [solver.pose_skin() for solver in solvers]
        for index, solver in enumerate(solvers):
            if step_index == _FIRST_FOOT_LOCK_STEP:
                solver.lock_feet()
            obstacles = _list_obstacles(posed_skins, index, initial, targets[index].horizontal_scale)
            if step_index < _STEP_COUNT:
                solver.step(posed_skins[index], obstacles, uses_surfaces=step_index >= _FIRST_SURFACE_STEP)
            else:
                solver.step_arms(posed_skins[index], obstacles)
    people = [
        lift_toe_tips(solver.state.to_motion(initial.select(index)), targets[index].character)
        for index, solver in enumerate(solvers)
    ]
    return replace(merge_people(people), objects=initial.objects)


def retarget_to_characters(
    motion: Motion, bodies: Sequence[Body], characters: Sequence[Character], *, keep_contacts: bool = True
) -> Motion:
    """Return `motion`, whose people are bound to `bodies`, on the standard joints of `characters`.

    Without `keep_contacts`, only the rotations and the scaled root motion are copied.
    """
    height_ratios = compute_hip_height_ratios(bodies, characters).tolist()
    # Everyone shares one scale, so that partners stay together. Objects keep their size, and so their distances.
    horizontal_scale = 1.0 if motion.objects else float(np.mean(height_ratios))
    origin = motion.joints[:, 0, 0].mean(axis=0) * [1, 0, 1] + estimate_floor_height(motion) * Y_AXIS
    source = motion.moved(shift=-origin)
    initial = copy_rotations(source, characters, height_ratios, horizontal_scale)
    if not keep_contacts:
        return initial.moved(shift=origin)
    source_skins = [Skin(body) for body in bodies]
    initial = separate_trunks(source, source_skins, initial, [character.skin for character in characters])
    initial = move_carried_objects(source, initial)
    targets = [
        _Target(*fields, horizontal_scale) for fields in zip(characters, source_skins, height_ratios, strict=True)
    ]
    return solve_motion_in_windows(
        source.num_frames,
        lambda *frame_range: _solve_window(source.crop(*frame_range), initial.crop(*frame_range), targets),
    ).moved(shift=origin)

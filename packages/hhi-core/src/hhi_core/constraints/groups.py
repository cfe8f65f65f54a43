"""Compose a group from clips of pairs. A person in several pairs acts in one after another, and turns between them."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from itertools import pairwise
from typing import Any

import numpy as np
import torch
from jaxtyping import Float

from hhi_core.body import dress
from hhi_core.constraints.constraint_set import ConstraintSet
from hhi_core.constraints.points import compute_headings, rotate_about_y
from hhi_core.constraints.solving import solve_targets
from hhi_core.constraints.tracking import build_tracking_targets, compute_grip_weights
from hhi_core.devices import DeviceLike
from hhi_core.errors import InputError
from hhi_core.losses import compute_overlap_loss
from hhi_core.motion import (
    BODY_JOINT_COUNT,
    FOOT_JOINTS,
    JOINT_INDEX,
    WRIST_JOINTS,
    Motion,
    merge_people,
    normalize_vectors,
)
from hhi_core.motion.windows import blend_motions
from hhi_core.settings import parse_settings, require

MIN_PEOPLE = 3
MAX_PEOPLE = 8
MAX_PAIRS = 28
MAX_GROUP_SECONDS = 120
MIN_ROUND_SECONDS = 0.8

_TRANSITION_SECONDS = 0.8
_TURN_ANGLES = np.radians(np.arange(-135, 136, 15))
_CLEARANCE = 0.25
"""The distance in metres between body volumes below which a placement is penalized."""
_TURN_WEIGHT = 0.01
_GAP_WEIGHT = 0.1
_COMPONENT_SPACING = 3.0
_CONTACT_DISTANCE = 0.2
_IDLE_DISTANCE = 0.8
_SIGHT_CLEARANCE = 1.0
_COLLISION_SAMPLE_SECONDS = 0.2
# The position of a person in the frames that are not placed yet, where they collide with nobody.
_UNPLACED_HEIGHT = 100.0


@dataclass(frozen=True)
class GroupPair:
    """Two people, in the order in which `prompt` names them, and the round in which they act."""

    people: tuple[int, int]
    prompt: str
    round_index: int


def schedule_pairs(pairs: Sequence[tuple[int, int, str]]) -> list[GroupPair]:
    """Validate `pairs`, and assign each in order to the first round in which both of its people are free."""
    try:
        entries: Any = parse_settings(list[tuple[int, int, str]], pairs)
    except InputError:
        raise InputError('each pair must be two people and a prompt, as in (0, 1, "two people shake hands")') from None
    require(len(entries) <= MAX_PAIRS, f"{len(entries)} pairs is over the limit of {MAX_PAIRS}; split the scene")
    people = sorted({person_index for entry in entries for person_index in entry[:2]})
    require(
        MIN_PEOPLE <= len(people) <= MAX_PEOPLE,
        f"a group has {MIN_PEOPLE} to {MAX_PEOPLE} people, not {len(people)}; generate two people without a group",
    )
    require(people == list(range(len(people))), f"the people must be numbered from 0 without gaps, not {people}")
    scheduled_pairs: list[GroupPair] = []
    for first, second, prompt in entries:
        require(first != second, f"a pair needs two different people, not {first} and {second}")
        busy_rounds = {pair.round_index for pair in scheduled_pairs if {first, second} & set(pair.people)}
        scheduled_pairs.append(GroupPair((first, second), prompt, min(set(range(len(entries))) - busy_rounds)))
    return scheduled_pairs


def _find_key_frame(clip: Motion, window_length: int) -> float:
    """Return the center of the `window_length` frames of `clip` in which its pair gestures most and is closest."""
    joints = torch.tensor(clip.joints[:, :, :BODY_JOINT_COUNT])
    poses = rotate_about_y(joints - joints[:, :, :1], -compute_headings(joints)[..., None])
    gestures = (poses - poses[:, :1]).norm(dim=-1).mean(dim=(0, 2))
    contacts = (-torch.cdist(*joints).amin(dim=(1, 2)) / _CONTACT_DISTANCE).exp()
    # The taper centers a short event in the window.
    window = np.hanning(min(window_length, clip.num_frames) + 2)[1:-1]
    return float(np.convolve((gestures + 0.2 * contacts).numpy(), window, "same").argmax())


def _align_to_round(clip: Motion, round_range: tuple[int, int], frame_count: int) -> Motion:
    """Return `frame_count` frames of `clip`, shifted so that its key event is in the middle of `round_range`."""
    if round_range == (0, frame_count):
        return clip.crop(0, frame_count)
    shift = round(sum(round_range) / 2 - _find_key_frame(clip, round_range[1] - round_range[0]))
    shift = max(shift, frame_count - clip.num_frames)
    frames = np.arange(frame_count) - shift
    if shift <= 0:
        return clip.at(frames)
    # The first pose is held until the clip starts, and it starts with an ease-in.
    ease_frames = _TRANSITION_SECONDS * clip.fps / 2
    times = np.where(frames > ease_frames, frames, (frames + ease_frames).clip(min=0) ** 2 / (4 * ease_frames))
    return blend_motions(clip.at(times.astype(int)), clip.at(times.astype(int) + 1), times % 1)


def _cross_fade(first: Motion, second: Motion, frame: int, transition_frames: float) -> Motion:
    fractions = ((np.arange(first.num_frames) - frame) / transition_frames + 0.5).clip(0, 1)
    return blend_motions(first, second, fractions**2 * (3 - 2 * fractions))


def _return_to_idle(clip: Motion, source_clip: Motion, role: int, frame: int, transition_frames: float) -> Motion:
    """Return the pair `clip`, in which the person `role` steps clear of the other and stands still from `frame`.

    The pose is from `source_clip`, of which `clip` is a part.
    """
    joints = torch.tensor(source_clip.joints[role])
    relative_joints = joints - joints[:, :1]
    # The idle pose is the one with the lowest hands, the highest head and the feet closest together.
    stride_lengths = (joints[:, FOOT_JOINTS[0]] - joints[:, FOOT_JOINTS[2]]).norm(dim=-1)
    scores = relative_joints[:, WRIST_JOINTS, 1].sum(dim=1) + stride_lengths - 2 * joints[:, JOINT_INDEX["head"], 1]
    idle_frame = int(scores.argmin())
    turn = compute_headings(torch.tensor(clip.joints[role, frame])) - compute_headings(joints[idle_frame])
    idle = source_clip.select(role).at(np.full(clip.num_frames, idle_frame)).moved(float(turn.rad2deg()))
    offset = (clip.joints[role, frame, 0] - clip.joints[1 - role, frame, 0]) * [1, 0, 1]
    position = clip.joints[role, frame, 0] + normalize_vectors(offset) * max(_IDLE_DISTANCE - np.linalg.norm(offset), 0)
    idle = idle.moved(shift=(position - idle.joints[0, 0, 0]) * [1, 0, 1])
    people = [clip.select(1 - role)]
    people.insert(role, _cross_fade(clip.select(role), idle, frame, transition_frames))
    return merge_people(people)


class _GroupLayout:
    """The frames in which each person follows each of their pairs, and the pairs that have been placed."""

    def __init__(self, pairs: Sequence[GroupPair], round_starts: Sequence[int], fps: float) -> None:
        self._pairs = pairs
        self.person_count = 1 + max(max(pair.people) for pair in pairs)
        frame_count = round_starts[-1]
        self.frame_ranges: list[dict[int, tuple[int, int]]] = []
        """For each person, in order of time, the frame range in which they follow each of their pairs."""
        for person_index in range(self.person_count):
            indices = [index for index, pair in enumerate(pairs) if person_index in pair.people]
            indices.sort(key=lambda index: pairs[index].round_index)
            switches = [
                (round_starts[pairs[first].round_index + 1] + round_starts[pairs[second].round_index]) // 2
                for first, second in pairwise(indices)
            ]
            self.frame_ranges.append(dict(zip(indices, pairwise([0, *switches, frame_count]), strict=True)))
        self.clips: dict[int, Motion] = {}
        self._frames = torch.arange(0, frame_count, round(_COLLISION_SAMPLE_SECONDS * fps))
        self._joints = torch.full((self.person_count, len(self._frames), BODY_JOINT_COUNT, 3), _UNPLACED_HEIGHT)

    def _list_junctions(self, pair_index: int) -> list[tuple[int, int, Float[np.ndarray, "52 3"]]]:
        """Return each switch between `pair_index` and a placed pair: the role, the frame and the person's joints."""
        junctions = []
        for role, person_index in enumerate(self._pairs[pair_index].people):
            start, stop = self.frame_ranges[person_index][pair_index]
            for other_index, (other_start, other_stop) in self.frame_ranges[person_index].items():
                if other_index in self.clips and (other_stop == start or other_start == stop):
                    frame = start if other_stop == start else stop
                    other_role = self._pairs[other_index].people.index(person_index)
                    junctions.append((role, frame, self.clips[other_index].joints[other_role, frame]))
        return junctions

    def select_next_pair(self) -> int:
        """Return the first unplaced pair, preferring one that joins a placed pair."""
        indices = [index for index in range(len(self._pairs)) if index not in self.clips]
        return max(indices, key=lambda index: bool(self._list_junctions(index)))

    def _get_frame_mask(self, person_index: int, pair_index: int) -> torch.Tensor:
        start, stop = self.frame_ranges[person_index][pair_index]
        return (self._frames >= start) & (self._frames < stop)

    def _compute_collision_costs(
        self, pair_index: int, joints: Float[torch.Tensor, "angles 2 frames 22 3"]
    ) -> torch.Tensor:
        costs = torch.zeros(len(joints))
        for role, person_index in enumerate(self._pairs[pair_index].people):
            for other_index, other_joints in enumerate(self._joints):
                frame_mask = self._get_frame_mask(person_index, pair_index) & (other_joints[:, 0, 1] < _UNPLACED_HEIGHT)
                root_distances = (joints[:, role, :, 0] - other_joints[:, 0]).norm(dim=-1).amin(dim=0)
                if other_index != person_index and (frame_mask := frame_mask & (root_distances < 2)).any():
                    pair_joints = torch.stack(torch.broadcast_tensors(joints[:, role], other_joints), dim=1)
                    overlaps = compute_overlap_loss(pair_joints[:, :, frame_mask], reduction="none", margin=_CLEARANCE)
                    costs += overlaps * frame_mask.float().mean()
        return costs

    def _compute_obstruction_costs(
        self, pair_index: int, roots: Float[torch.Tensor, "angles 2 frames 3"]
    ) -> torch.Tensor:
        """Return the cost of the placed people who stand between the two `roots` while they act together."""
        first, second = self._pairs[pair_index].people
        frame_mask = self._get_frame_mask(first, pair_index) & self._get_frame_mask(second, pair_index)
        points = roots[:, :1].lerp(roots[:, 1:], torch.tensor([0.25, 0.5, 0.75])[:, None, None])
        distances = (points[:, :, None] - self._joints[:, :, 0]).norm(dim=-1)
        return ((_SIGHT_CLEARANCE - distances).relu() * frame_mask).mean(dim=(1, 3)).sum(dim=1)

    def place_pair(self, pair_index: int, clip: Motion) -> None:
        """Move `clip` to continue its people's placed pairs, turned so that its bodies are clear of the others."""
        joints = torch.tensor(clip.joints[:, :, :BODY_JOINT_COUNT])
        people = self._pairs[pair_index].people
        junctions = self._list_junctions(pair_index)
        sources, targets = joints[:1, 0], joints[:1, 0].clone()
        if junctions:
            sources = torch.stack([joints[role, frame] for role, frame, _ in junctions])
            targets = torch.tensor(np.stack([junction_joints for *_, junction_joints in junctions]))
        elif self.clips:
            targets[..., 0] += _COMPONENT_SPACING + max(
                float(other.joints[..., 0].max()) for other in self.clips.values()
            )
        turns = torch.tensor(_TURN_ANGLES, dtype=torch.float32)
        angles = compute_headings(targets[0]) - compute_headings(sources[0]) + turns
        gaps = targets[:, 0] - rotate_about_y(sources[:, 0].expand(len(angles), -1, -1), angles[:, None])
        shifts = gaps.mean(dim=1) * torch.tensor([1, 0, 1])
        candidates = rotate_about_y(
            joints[:, self._frames].expand(len(angles), -1, -1, -1, -1), angles[:, None, None, None]
        )
        candidates += shifts[:, None, None, None]
        costs = self._compute_collision_costs(pair_index, candidates) + _TURN_WEIGHT * turns.square()
        costs += self._compute_obstruction_costs(pair_index, candidates[:, :, :, 0])
        costs += (gaps - shifts[:, None]).square().sum(dim=(1, 2))
        # A person stays near those whom they have yet to meet.
        for index, pair in enumerate(self._pairs):
            for role, person_index in enumerate(people):
                if index != pair_index and index not in self.clips and person_index in pair.people:
                    other_roots = self._joints[sum(pair.people) - person_index, :, 0]
                    if len(other_roots := other_roots[other_roots[:, 1] < _UNPLACED_HEIGHT]):
                        offsets = candidates[:, role, :, 0].mean(dim=1) - other_roots.mean(dim=0)
                        costs += _GAP_WEIGHT * offsets.square().sum(dim=-1)
        best_index = int(costs.argmin())
        self.clips[pair_index] = clip.moved(float(angles[best_index].rad2deg()), shifts[best_index].numpy())
        for role, person_index in enumerate(people):
            frame_mask = self._get_frame_mask(person_index, pair_index)
            self._joints[person_index, frame_mask] = candidates[best_index, role, frame_mask]

    def assemble_person(self, person_index: int, transition_frames: float) -> Motion:
        """Return a person's placed clips in sequence, cross-faded over `transition_frames`."""
        (_, person), *later_segments = (
            (start, self.clips[index].select(self._pairs[index].people.index(person_index)))
            for index, (start, _) in self.frame_ranges[person_index].items()
        )
        for start, segment in later_segments:
            person = _cross_fade(person, segment, start, transition_frames)
        return person


def _count_rounds(pairs: Sequence[GroupPair]) -> int:
    return 1 + max(pair.round_index for pair in pairs)


def count_group_frames(pairs: Sequence[GroupPair], seconds: float | None, action_seconds: float, fps: float) -> int:
    """Return the validated frame count of a group of `seconds`, by default `action_seconds` for each round."""
    round_count = _count_rounds(pairs)
    seconds = min(round_count * action_seconds, MAX_GROUP_SECONDS) if seconds is None else seconds
    require(
        round_count * MIN_ROUND_SECONDS - 1e-6 <= seconds <= MAX_GROUP_SECONDS,
        f"seconds must be from {round_count * MIN_ROUND_SECONDS:g} to {MAX_GROUP_SECONDS} for this group, whose "
        f"pairs act in {round_count} rounds, not {seconds:g}",
    )
    return round(seconds * fps)


def compose_group(
    pairs: Sequence[GroupPair], clips: Sequence[Motion], frame_count: int, device: DeviceLike = None
) -> Motion:
    """Return a refined clip of `frame_count` frames in which each of `pairs` acts as in its entry of `clips`.

    Each clip has at least `frame_count` frames, and a person has the same bone lengths in all of theirs.
    """
    fps = clips[0].fps
    round_starts = np.linspace(0, frame_count, _count_rounds(pairs) + 1).round().astype(int).tolist()
    transition_frames = min(_TRANSITION_SECONDS * fps, round_starts[1] / 2)
    layout = _GroupLayout(pairs, round_starts, fps)
    for _ in pairs:
        index = layout.select_next_pair()
        is_shared = any(len(layout.frame_ranges[person_index]) > 1 for person_index in pairs[index].people)
        round_range = round_starts[pairs[index].round_index], round_starts[pairs[index].round_index + 1]
        clip = _align_to_round(clips[index], round_range if is_shared else (0, frame_count), frame_count)
        stop_frames = [layout.frame_ranges[person_index][index][1] for person_index in pairs[index].people]
        if stop_frames[0] != stop_frames[1]:
            clip = _return_to_idle(clip, clips[index], int(np.argmax(stop_frames)), min(stop_frames), transition_frames)
        layout.place_pair(index, clip)
    people = range(layout.person_count)
    group, bodies = dress(merge_people([layout.assemble_person(index, transition_frames) for index in people]))
    # The cross-fade slides planted feet, so the stances are detected without it.
    unblended_group = merge_people([layout.assemble_person(index, 0.1) for index in people])
    no_constraints = ConstraintSet.from_motion([], group)
    pinned_mask = np.zeros((group.num_people, frame_count), dtype=bool)
    targets = build_tracking_targets(unblended_group, group, no_constraints, pinned_mask, compute_grip_weights(group))
    solved_group = solve_targets(group, bodies, targets, no_constraints, (), device)
    return replace(solved_group, captions=list(dict.fromkeys(caption for clip in clips for caption in clip.captions)))

"""Measure contacts, foot skating and export time on users' characters.

uv run benchmarks/characters.py contacts CLIP... --characters FILE... [--character-mapping FILE]
uv run benchmarks/characters.py speed CLIP --characters A B
"""

from collections.abc import Callable, Iterator, Sequence
from pathlib import Path
from tempfile import TemporaryDirectory
from time import process_time
from typing import NamedTuple

import igl
import numpy as np
import torch
import tyro
from support.gltf_playback import GltfPlayback
from support.output import print_metrics

from hhi_core import Motion, load, save
from hhi_core.body import load_open_body
from hhi_core.characters import Character, CharacterSet, load_character, load_characters
from hhi_core.formats.glb.container import GltfContainer
from hhi_core.motion import FOOT_JOINTS, STANDARD_SKELETON, WRIST_JOINTS
from hhi_core.refinement.refine import refine
from hhi_core.terminal import JsonFlag, run_cli

CONTACT_DISTANCE = 0.02
GROUNDED_HEIGHT = 0.05
HEIGHT_RATIOS = ((0.75, 1.25), (1.25, 0.75), (0.75, 0.75), (1.25, 1.25))


class RotationCopy(CharacterSet):
    """The baseline: the same export, from copied rotations and scaled root motion."""

    def retarget(self, motion: Motion, *, keep_contacts: bool = False) -> Motion:
        return super().retarget(motion, keep_contacts=keep_contacts)


class Contact(NamedTuple):
    """A hand, and the mesh that it touches. `target_side` restricts that mesh to one of its hands."""

    frame_index: int
    person: str
    side: int
    target: str
    target_side: int | None


def measure_distance(points: np.ndarray, vertices: np.ndarray, faces: np.ndarray, max_distance: float) -> float:
    """Return the exact least distance from `points` to the triangles, or `max_distance` if that is smaller."""
    is_below, is_above = vertices < points.min(axis=0) - max_distance, vertices > points.max(axis=0) + max_distance
    outcodes = np.hstack([is_below, is_above]) @ (1 << np.arange(6))
    faces = faces[np.bitwise_and.reduce(outcodes[faces], axis=1) == 0]
    if not len(faces):
        return max_distance
    squared_distances = igl.point_mesh_squared_distance(points.astype(float), vertices.astype(float), faces)[0]
    return min(float(np.sqrt(np.asarray(squared_distances).min())), max_distance)


class ExportedScene:
    """`motion` after export to GLB and playback, at `frame_indices`. Without `character_set`, it has the open body."""

    def __init__(self, motion: Motion, character_set: CharacterSet | None, frame_indices: np.ndarray) -> None:
        with TemporaryDirectory() as directory:
            playback = GltfPlayback(*save(motion, Path(directory) / "scene.glb", characters=character_set))
        self.people = [f"person_{label}" for label in "abcdefgh"[: motion.num_people]]
        names = [*self.people, *(rigid_object.name for rigid_object in motion.objects)]
        self.meshes = {name: playback.pose_meshes(name, frame_indices) for name in names}
        self._hand_masks = {}
        foot_positions = []
        for person_index, person in enumerate(self.people):
            bone_names = dict(enumerate(STANDARD_SKELETON.names))
            if character_set is not None:
                character = character_set.assign(motion.num_people)[person_index]
                bone_names = {joint: character.rig.tree.names[node] for joint, node in character.standard_nodes.items()}
            for side, wrist in enumerate(WRIST_JOINTS):
                hand_nodes = playback.list_descendants(playback.find_node(person, bone_names[wrist]))
                self._hand_masks[person, side] = np.isin(self.meshes[person][2], hand_nodes)
            foot_positions.append([playback.compute_positions(person, bone_names[joint]) for joint in FOOT_JOINTS])
        self.foot_positions = np.array(foot_positions)

    def measure_gap(self, contact: Contact, max_distance: float = 0.5) -> float:
        """Return the distance from the vertices of the hand of `contact` to the surface of its target.

        Two hands are measured in both directions, because a coarse hand may have no vertex near the contact.
        """
        directed_contacts = [contact]
        if contact.target_side is not None:
            directed_contacts.append(
                Contact(contact.frame_index, contact.target, contact.target_side, contact.person, contact.side)
            )
        return min(self._measure_directed_gap(directed, max_distance) for directed in directed_contacts)

    def _measure_directed_gap(self, contact: Contact, max_distance: float) -> float:
        points = self.meshes[contact.person][0][contact.frame_index, self._hand_masks[contact.person, contact.side]]
        vertices, faces, _ = self.meshes[contact.target]
        if contact.target_side is not None:
            faces = faces[self._hand_masks[contact.target, contact.target_side][faces].all(axis=1)]
        gap = measure_distance(points, vertices[contact.frame_index], faces, CONTACT_DISTANCE)
        return (
            gap
            if gap < CONTACT_DISTANCE
            else measure_distance(points, vertices[contact.frame_index], faces, max_distance)
        )

    def iter_contacts(self, frame_count: int) -> Iterator[Contact]:
        """Yield each hand within `CONTACT_DISTANCE` of another hand, or else of another person or an object."""
        for frame_index in range(frame_count):
            for person, side in self._hand_masks:
                for target in self.meshes.keys() - {person}:
                    target_sides = (0, 1, None) if target in self.people else (None,)
                    for contact in (Contact(frame_index, person, side, target, hand) for hand in target_sides):
                        if self.measure_gap(contact, CONTACT_DISTANCE) < CONTACT_DISTANCE:
                            yield contact
                            break

    def measure_floor_depth(self) -> float:
        """Return the depth of the lowest vertex of any person below the floor, in metres."""
        return max(0.0, *(-float(self.meshes[person][0][..., 1].min()) for person in self.people))

    def measure_skating(self, source: "ExportedScene", fps: float) -> float:
        """Return the mean horizontal speed of the ankles and toes, in the steps in which those of `source` are low."""
        heights = source.foot_positions[..., 1]
        # The toes of some capture skeletons never reach `GROUNDED_HEIGHT`.
        is_low = heights < max(GROUNDED_HEIGHT, heights.min() + GROUNDED_HEIGHT / 2)
        speeds = np.linalg.norm(np.diff(self.foot_positions[..., ::2], axis=2), axis=-1) * fps
        return float(speeds[is_low[..., 1:] & is_low[..., :-1]].mean())


def load_scaled_character(path: Path, mapping: Path | None, height_ratio: float) -> Character:
    """Load the GLB or VRM file `path` under a node that scales it to `height_ratio` times the open body's height."""
    scale = height_ratio * float(load_open_body().vertices[:, 1].max()) / load_character(path, mapping).height
    container = GltfContainer.from_file(path)
    scene = container.document["scenes"][0]
    scene["nodes"] = [container.add_entry("nodes", name="scale", scale=[scale] * 3, children=scene["nodes"])]
    with TemporaryDirectory() as directory:
        container.write(scaled_path := Path(directory) / path.name)
        return load_character(scaled_path, mapping)


def contacts(
    clips: tyro.conf.Positional[list[Path]],
    characters: list[Path],
    character_mapping: Path | None = None,
    frame_step: int = 4,
    as_json: JsonFlag = False,
) -> None:
    """Report hand gaps, floor depths (cm) and skating (m/s) as [ours, rotation copy], at heights of 75% and 125%.

    Each clip is refined first. Each character plays its first person, with the next character as the second. The four
    combinations of heights take turns.
    """
    report = {}
    for clip_index, path in enumerate(clips):
        motion = refine(load(path), device="cpu")
        frame_indices = np.arange(0, motion.num_frames, frame_step)
        source = ExportedScene(motion, None, frame_indices)
        source_contacts = list(source.iter_contacts(len(frame_indices)))
        gaps, skating_speeds, low_step_speeds, floor_depths = [], [], [], []
        for index, pair in enumerate(zip(characters, [*characters[1:], characters[0]], strict=True)):
            ratios = HEIGHT_RATIOS[(index + clip_index) % len(HEIGHT_RATIOS)]
            scaled_characters = tuple(
                load_scaled_character(pair[i], character_mapping, ratios[i]) for i in range(motion.num_people)
            )
            scenes = [
                ExportedScene(motion, method(scaled_characters), frame_indices)
                for method in (CharacterSet, RotationCopy)
            ]
            gaps.append([[100 * scene.measure_gap(contact) for contact in source_contacts] for scene in scenes])
            skating_speeds.append([scene.measure_skating(source, motion.fps) for scene in scenes])
            low_step_speeds.append([scene.measure_skating(scenes[0], motion.fps) for scene in (scenes[0], source)])
            floor_depths.append([100 * scene.measure_floor_depth() for scene in scenes])
        all_gaps = np.concatenate(gaps, axis=1)
        clip_metrics = {
            "contacts": all_gaps.shape[1],
            "mean gap": all_gaps.mean(axis=1),
            "largest gap": all_gaps.max(axis=1),
            "largest gap by character": np.max(gaps, axis=2)[:, 0],
            "fraction under 2 cm": np.mean(all_gaps < 100 * CONTACT_DISTANCE, axis=1),
            "source skating": source.measure_skating(source, motion.fps),
            "mean skating": np.mean(skating_speeds, axis=0),
            "largest skating": np.max(skating_speeds, axis=0),
            "skating where ours are low [ours, source]": np.mean(low_step_speeds, axis=0),
            "median floor depth": np.median(floor_depths, axis=0),
            "largest floor depth": np.max(floor_depths, axis=0),
        }
        report |= {f"{path.stem}: {name}": metric_value for name, metric_value in clip_metrics.items()}
    print_metrics(report, as_json)


def speed(
    clip: tyro.conf.Positional[Path],
    characters: Sequence[Path],
    character_mapping: Path | None = None,
    as_json: JsonFlag = False,
) -> None:
    """Report the least CPU seconds of three runs, on one thread, to refine and to export 10 s of `clip`.

    A shorter clip plays forwards and backwards. The export includes reading the character files.
    """
    torch.set_num_threads(1)
    motion = load(clip).retarget().resample(30)
    last_frame = motion.num_frames - 1
    motion = motion.at(last_frame - np.abs(np.arange(300) % (2 * last_frame) - last_frame))

    def measure_seconds(function: Callable[[], object]) -> float:
        start_time = process_time()
        function()
        return process_time() - start_time

    refined_motion = refine(motion, device="cpu")
    with TemporaryDirectory() as directory:
        path = Path(directory) / "scene.glb"
        functions = {
            "refine": lambda: refine(motion, device="cpu"),
            "export": lambda: save(refined_motion, path, characters=load_characters(characters, character_mapping)),
        }
        seconds = np.min([[*map(measure_seconds, functions.values())] for _ in range(3)], axis=0)
    print_metrics(dict(zip(functions, seconds, strict=True)), as_json)


if __name__ == "__main__":
    run_cli("characters.py", __doc__ or "", [contacts, speed])

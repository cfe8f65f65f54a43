"""The fine-tuning clips of InterAct's starter: the captured takes, and one take of each action on random meshes."""

import re
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from pathlib import Path

import numpy as np
from composer.sources import load_sources
from interact_clips import meshes
from interact_clips.substitution import add_seat, substitute_object

import hhi_core
from hhi_core import Motion
from interact_hoi import correct
from interact_hoi.canonical import canonicalise

FPS = 15
"""The frame rate of the composed clips. The starter's state has 10 frames per second."""
TEST_TAKE_PATTERN = r"(sub6|sub7|sub9|sub10|s99|s117)_"
SIT_SOURCE = "m_sit_down_chair_01"
SIT_CAPTIONS = ("Sit down on chair", "Sit down on stool", "Sit down on box")
SIT_CLIP_COUNT = 48
FURNITURE = (meshes.sample_box, meshes.sample_table, meshes.sample_chair, meshes.sample_box, meshes.sample_bin)
TABLEWARE = (meshes.sample_cup, meshes.sample_bottle, meshes.sample_jug)


@dataclass(frozen=True)
class Recipe:
    """An action's prototype take, and the meshes and captions of its variants."""

    take: str
    caption_pattern: str
    """A regular expression that selects the variants' captions from those of the captured takes."""
    label: str = ""
    mesh_samplers: Sequence[meshes.MeshSampler] = FURNITURE
    clip_count: int = 15
    frame_range: tuple[int, int | None] = (0, None)
    is_mirrored: bool = False
    speed: float = 1.0

    @property
    def replaces_captures(self) -> bool:
        """Whether only the variants keep the captions. ParaHome's takes differ in hand and heading, and blend."""
        return not self.take.startswith("sub")


RECIPES = {
    "carry": Recipe("sub3_largebox_003", "both hands, carries it and puts", "carry", clip_count=25),
    "lift_in_place": Recipe("sub2_woodchair_001", "hands and puts it down in the same", "lift"),
    "tip_in_air": Recipe("sub8_largebox_025", "tips it over"),
    "invert_overhead": Recipe("sub2_largetable_007", "upside down"),
    "push": Recipe("sub8_largebox_003", "pushes .* both hands", "push"),
    "pull": Recipe("sub2_largetable_000", "pulls .* both hands", "pull"),
    "drag": Recipe("sub2_largetable_010", "drags it", "drag"),
    "turn": Recipe("sub2_woodchair_003", "on the spot", "turn"),
    "foot_then_carry": Recipe("sub5_plasticbox_020", "with a foot", "", (meshes.sample_box, meshes.sample_bin), 10),
    "move_between_surfaces": Recipe("s79_6_cup", "Move (?!chair)", "", TABLEWARE, 24),
    "drink": Recipe(
        "s89_2_cup",
        "Drink",
        "drink",
        (meshes.sample_cup, meshes.sample_cup, meshes.sample_bottle),
        30,
        (30, None),
        True,
        1.7,
    ),
    "pour": Recipe("s110_1_kettle", "Pour", "pour", TABLEWARE),
}


def load_takes(prepared_directory: Path) -> dict[str, Motion]:
    """Return the clips under `prepared_directory` by name, each with only its first object."""
    motions = {path.stem: hhi_core.load(path) for path in sorted(prepared_directory.rglob("*.npz"))}
    return {name: replace(motion, objects=motion.objects[:1]) for name, motion in motions.items()}


def load_prototype(recipe: Recipe, takes: Mapping[str, Motion]) -> Motion:
    """Return the take of `recipe`, cropped, mirrored, retimed and corrected, in the canonical frame."""
    take = takes[recipe.take].crop(*recipe.frame_range)
    take = replace(take.mirror() if recipe.is_mirrored else take, fps=take.fps * recipe.speed).resample(FPS)
    return canonicalise(correct(take, device="cpu"))


def iter_variants(action: str, prototype: Motion, captions: Sequence[str]) -> Iterator[Motion]:
    """Yield the variants of `action`. Each has all the matching `captions`, with a different one first."""
    recipe = RECIPES[action]
    rng = np.random.default_rng([*action.encode()])
    action_captions = [caption for caption in captions if re.search(recipe.caption_pattern, caption)]
    for index in range(recipe.clip_count):
        mesh = recipe.mesh_samplers[index % len(recipe.mesh_samplers)](rng)
        variant = substitute_object(prototype, mesh, is_drinking=action == "drink")
        yield replace(variant, captions=np.roll(action_captions, -index).tolist(), action=recipe.label)


def iter_sitting_clips(sources_directory: Path) -> Iterator[Motion]:
    """Yield Rocketbox's sitting motion on random seats, with its first and last poses held."""
    take = load_sources(sources_directory)[SIT_SOURCE]
    take = canonicalise(take.at(np.arange(-10, take.num_frames + 22).clip(min=0))).resample(FPS)
    rng = np.random.default_rng(0)
    for index in range(SIT_CLIP_COUNT):
        mesh = meshes.sample_stool(rng) if index % 3 == 2 else meshes.sample_chair(rng)
        yield replace(add_seat(take, mesh), captions=SIT_CAPTIONS, action="sit")


def iter_clips(sources_directory: Path, prepared_directory: Path) -> Iterator[tuple[str, Motion]]:
    """Yield the name and the motion of every fine-tuning clip, held-out takes included."""
    takes = load_takes(prepared_directory)
    training_takes = {name: take for name, take in takes.items() if not re.match(TEST_TAKE_PATTERN, name)}
    replaced_pattern = "|".join(recipe.caption_pattern for recipe in RECIPES.values() if recipe.replaces_captures)
    for name, take in takes.items():
        is_replaced = name in training_takes and re.match(replaced_pattern, take.captions[0])
        yield name, replace(take, captions=()) if is_replaced else take
    # Mirror images have no caption or label, so they train only the tasks that are conditioned on motion. Given both
    # sides for one prompt, a model of this size averages them: both hands rise, and the cup goes to the forehead.
    for name, take in training_takes.items():
        yield f"{name}_mirrored", replace(take.mirror(), captions=(), action="")
    captions = list(dict.fromkeys(take.captions[0] for take in training_takes.values()))
    for action, recipe in RECIPES.items():
        for index, variant in enumerate(iter_variants(action, load_prototype(recipe, training_takes), captions)):
            yield f"variant_{action}_{index}", variant
    for index, clip in enumerate(iter_sitting_clips(sources_directory)):
        yield f"variant_sit_{index}", clip

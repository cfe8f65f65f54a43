"""Build the two-person starters' training data from openly licensed motion sets.

uv run tools/build_starter_data.py SOURCES -o runs/data

The output has two clip directories: actions/, with a captioned subdirectory for each action, and vae/, which has a few
clips of each action and thousands of random pairs. A subdirectory that exists is kept, so an interrupted build resumes;
delete an action's subdirectory to rebuild it. docs/starter-data.md describes SOURCES.
"""

import random
import shutil
from collections.abc import Callable, Collection, Iterable, Iterator
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Literal, get_args

import numpy as np
import tyro
from composer.captured import (
    CLIPS_PER_ACTION,
    SPLIT_BY_TAKE,
    iter_captured_clips,
    iter_vae_windows,
    load_captured_actions,
    vary_timing,
)
from composer.engine import compose_clips
from composer.random_pairs import iter_clinches, iter_random_pairs
from composer.recipes import RECIPE_DIRECTORY, Recipe, load_recipes
from composer.solo import FreePairs
from composer.sources import Sources, load_sources

from hhi_core.motion import Motion
from hhi_core.motion.plausibility import find_defects
from hhi_core.terminal import OutputFlag, run_script

NAME = (
    "Captured and composed two-person clips from the CMU Graphics Lab Motion Capture Database, ACCAD, Rocketbox, "
    "Mesh2Motion and GrappleMap, with model-labelled captions"
)
LICENCE = (
    "Free for use in research and commercial projects, with these credits. The data used in this project was obtained "
    "from mocap.cs.cmu.edu. The database was created with funding from NSF EIA-0196217. Open Motion Project by ACCAD / "
    "The Ohio State University, CC BY 3.0, retargeted. Microsoft Rocketbox, MIT. Animations from Mesh2Motion and "
    "Quaternius, CC0. Grappling poses from GrappleMap, public domain."
)
RANDOM_GROUP_COUNT = 60
PAIRS_PER_RANDOM_GROUP = 50
"""The random pairs are in many subdirectories, because training can balance by subdirectory."""
VAE_CLIPS_PER_ACTION = 6
MIN_CLIP_COUNT_FOR_VALIDATION = 8
"""A recipe whose `clip_count` is at least this also gives a validation clip."""

NamedClips = Iterable[tuple[str, Motion]]
Part = Literal["captured", "composed", "solo", "vae"]
ALL_PARTS: tuple[Part, ...] = get_args(Part)


def iter_composed_clips(recipe: Recipe, sources: Sources) -> Iterator[tuple[str, Motion]]:
    """Yield the training clips of `recipe`, and its held-out clips, which have other seeds.

    Retimed copies, which cost a tenth of a composed clip, bring the training clips up to `CLIPS_PER_ACTION`.
    """
    clips = compose_clips(recipe, sources)
    rng = np.random.default_rng(0)
    clips += [vary_timing(clips[index % len(clips)], rng) for index in range(len(clips), CLIPS_PER_ACTION)]
    for index, motion in enumerate(clips):
        yield f"composed_train_{index:02}", motion
    for split, seed in (("val", 1), ("test", 2)):
        if split == "test" or recipe.clip_count >= MIN_CLIP_COUNT_FOR_VALIDATION:
            yield f"composed_{split}_00", compose_clips(replace(recipe, clip_count=1), sources, seed)[0]


def list_groups(sources: Sources, parts: Collection[Part] = ALL_PARTS) -> dict[str, Callable[[], NamedClips]]:
    """Return the function that generates each subdirectory of `parts`, keyed by its path relative to the output."""
    groups: dict[str, Callable[[], NamedClips]] = {}
    if "captured" in parts:
        for name, action in load_captured_actions().items():
            groups[f"actions/{name}"] = partial(iter_captured_clips, action, sources)
    if "composed" in parts:
        for name, recipe in load_recipes(*sorted(RECIPE_DIRECTORY.glob("*.toml"))).items():
            groups[f"actions/{name}"] = partial(iter_composed_clips, recipe, sources)
    if "solo" in parts:
        free_pairs = FreePairs(sources)
        for name in free_pairs.actions:
            groups[f"actions/solo_{name}"] = partial(free_pairs.iter_clips, name)
    if "vae" in parts:
        groups["vae/captured_windows"] = partial(iter_vae_windows, sources)
        groups["vae/clinches"] = partial(iter_clinches, sources)
        for seed in range(RANDOM_GROUP_COUNT):
            groups[f"vae/random_{seed:02}"] = partial(iter_random_pairs, sources, seed, PAIRS_PER_RANDOM_GROUP)
    return groups


def write_group(clips: NamedClips, directory: Path) -> None:
    """Write `clips` to a hidden directory, and rename it to `directory` when it is complete.

    A clip that training would refuse as anatomically implausible is omitted.
    """
    partial_directory = directory.with_name(f".{directory.name}.partial")
    shutil.rmtree(partial_directory, ignore_errors=True)
    partial_directory.mkdir(parents=True)
    for name, motion in clips:
        if not find_defects(motion):
            motion.save(partial_directory / f"{name}.npz")
    partial_directory.rename(directory)


def get_split(clip_name: str) -> str:
    """Return the split of the clip whose file stem is `clip_name`: TAKE@FRAME, or composed_SPLIT_INDEX."""
    if clip_name.startswith("composed_"):
        return clip_name.split("_")[1]
    return SPLIT_BY_TAKE.get(clip_name.partition("@")[0], "train")


def link_vae_clips(action_directory: Path, link_directory: Path) -> None:
    """Fill `link_directory` with hard links to the held-out clips and a few training clips of `action_directory`."""
    paths = sorted(action_directory.glob("*.npz"))
    training_paths = [path for path in paths if get_split(path.stem) == "train"]
    random.Random(action_directory.name).shuffle(training_paths)
    shutil.rmtree(link_directory, ignore_errors=True)
    link_directory.mkdir(parents=True)
    for path in set(paths) - set(training_paths[VAE_CLIPS_PER_ACTION:]):
        (link_directory / path.name).hardlink_to(path)


def write_split_lists(clip_directory: Path) -> None:
    """Write val.txt and test.txt for the clips in the subdirectories of `clip_directory`."""
    clip_directory.mkdir(parents=True, exist_ok=True)
    paths = sorted(clip_directory.glob("[!.]*/*.npz"))
    for split in ("val", "test"):
        lines = [f"{path.parent.name}/{path.stem}\n" for path in paths if get_split(path.stem) == split]
        (clip_directory / f"{split}.txt").write_text("".join(lines))


def main(sources: tyro.conf.Positional[Path], output: OutputFlag, parts: tuple[Part, ...] = ALL_PARTS) -> None:
    """Write the subdirectories of `parts` that `output` lacks, from the motion sets in `sources`."""
    for relative_path, generate_clips in list_groups(load_sources(sources), parts).items():
        if not (output / relative_path).exists():
            write_group(generate_clips(), output / relative_path)
            print(relative_path, flush=True)
    for action_directory in (output / "actions").glob("[!.]*/"):
        link_vae_clips(action_directory, output / "vae" / action_directory.name)
    write_split_lists(output / "actions")
    write_split_lists(output / "vae")


if __name__ == "__main__":
    run_script(main, __doc__)

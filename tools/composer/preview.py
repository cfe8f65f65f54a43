"""Render one clip of each named recipe to a PNG, and print its quality. Run it as `python -m composer.preview`."""

import argparse
import time
from dataclasses import replace
from pathlib import Path

import numpy as np

from hhi_core.viewer.frame_grid import write_frame_grid

from .engine import compose_clip, is_acceptable
from .recipes import load_recipes
from .sources import load_sources


def main() -> None:
    """Parse the command line and write the frame grid."""
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("sources", type=Path, help="the directory of the source sets")
    parser.add_argument("recipe_file", type=Path)
    parser.add_argument("names", nargs="+", help="recipe names")
    parser.add_argument("-o", "--output", type=Path, required=True)
    parser.add_argument("--frames", type=int, nargs="+", help="up to six frames to draw; the default spans the clip")
    parser.add_argument("--variant", type=int, help="the index of one prototype; the default is all of them")
    parser.add_argument("--seed", type=int, default=0)
    arguments = parser.parse_args()

    sources = load_sources(arguments.sources)
    recipes = load_recipes(arguments.recipe_file)
    motions = []
    for name in arguments.names:
        for index, prototype in enumerate(recipes[name].prototypes):
            if arguments.variant not in (None, index):
                continue
            start_time = time.process_time()
            motion, quality = compose_clip(prototype, sources, np.random.default_rng([arguments.seed, index]))
            verdict = "" if is_acceptable(quality, prototype) else " REJECTED"
            print(f"{name} {index}: {quality}, {time.process_time() - start_time:.2f} CPU s{verdict}")
            if arguments.frames:
                motion = motion.at(np.array(arguments.frames) * motion.num_frames // prototype.frames)
            motions.append(replace(motion, captions=f"{name} {index}"))
    write_frame_grid(motions, arguments.output)


if __name__ == "__main__":
    main()

"""Build the training clips of InterAct's starter, train it, and save it in its distribution in half precision.

uv run tools/train_interact_starter.py SOURCES -o runs/interact

SOURCES holds omomo/omomo.tar.xz, parahome/parahome.tar.xz and the packed motion sets. The first stage trains on
`objects`: the corrected takes and their augmented variants. The second fine-tunes on `variants`, which
interact_clips/recipes.py defines. The same command resumes an interrupted run.
"""

import re
import subprocess
import sys
import tarfile
from dataclasses import replace
from pathlib import Path

import tyro
from build_prompt_matcher import write_matcher
from interact_clips.recipes import TEST_TAKE_PATTERN, iter_clips

from hhi_core.settings import apply_overrides
from hhi_core.terminal import OutputFlag, run_script
from interact_hoi.generator.model import InterActModel
from interact_hoi.presets import PRESETS
from interact_hoi.training.train import train

NAME = "OMOMO and ParaHome clips, corrected and augmented"
LICENCE = "CC BY-NC-SA 4.0; OMOMO itself states no licence"
READER_BY_SOURCE = {"omomo": "intermimic", "parahome": "parahome"}
AUGMENTATION_SCALES = 1, 0.75, 1.2
COMMON_OVERRIDES = ["text.blend=0.05", "data.favourites=lifts+carries it and+box with both+box with both"]
PRETRAINING_OVERRIDES = ["loop.steps=6000", "loop.batch_size=20"]
FINE_TUNING_NAME = "variants of them on random meshes, and Rocketbox's sitting motion"
FINE_TUNING_OVERRIDES = [
    "text.blend=0.05",
    "data.mirror=false",
    "data.shape_noise=0.02",
    "data.caption_noise=0.3",
    "data.shares=6,1,2,1.5,1.5",
    "loop.steps=1000",
    "loop.learning_rate=1.5e-3",
    "loop.batch_size=10",
]
UNLISTED_PHRASE = "with a foot"
"""The starter fails this action's check, so `sample --list` omits its caption."""
ABLATION_OVERRIDES = {
    "baseline": [],
    "no-contact-feature": ["state.interaction=false"],
    "no-augmented": ["data.augmented=false"],
}
ABLATION_STEPS = 900


def run_command(*arguments: object) -> None:
    """Run `interact-hoi` with `arguments`. Its data commands skip the clips that are already finished."""
    subprocess.run([sys.executable, "-m", "interact_hoi", *map(str, arguments)], check=True)


def write_split_lists(directory: Path) -> None:
    """List the held-out takes of `directory` in test.txt. Ten minutes of capture are too few for a validation split."""
    names = [path.relative_to(directory).with_suffix("").as_posix() for path in sorted(directory.rglob("*.npz"))]
    test_names = [name for name in names if re.match(TEST_TAKE_PATTERN, Path(name).name) and "_aug" not in name]
    (directory / "val.txt").touch()
    (directory / "test.txt").write_text("".join(f"{name}\n" for name in test_names))


def prepare_takes(sources_directory: Path, run_directory: Path) -> Path:
    """Convert the captured takes to clips, and return their directory."""
    extracted_directory = run_directory / "extracted"
    for source, reader in READER_BY_SOURCE.items():
        with tarfile.open(sources_directory / source / f"{source}.tar.xz") as archive:
            archive.extractall(extracted_directory, filter="data")
        run_command(
            "prepare", reader, "--data", extracted_directory / source, "-o", run_directory / "prepared" / source
        )
    return run_directory / "prepared"


def build_pretraining_clips(prepared_directory: Path, directory: Path) -> None:
    """Write the corrected takes of `prepared_directory` and their augmented variants to `directory`."""
    run_command("correct", prepared_directory, "-o", directory / "corrected")
    for scale in AUGMENTATION_SCALES:
        run_command(
            "augment", directory / "corrected", "--count", 1, "--scale", scale, "-o", directory / f"scale_{scale}"
        )
    write_split_lists(directory)


def build_fine_tuning_clips(sources_directory: Path, prepared_directory: Path, directory: Path) -> None:
    """Write the clips of `iter_clips` to `directory`, unless its test.txt shows that it is complete."""
    if not (directory / "test.txt").exists():
        directory.mkdir(parents=True, exist_ok=True)
        for name, motion in iter_clips(sources_directory, prepared_directory):
            motion.save(directory / f"{name}.npz")
        write_split_lists(directory)


def train_stage(
    data_directory: Path, run_directory: Path, overrides: list[str], name: str = NAME, checkpoint: Path | None = None
) -> None:
    """Train the starter preset with `overrides`, from random weights or from `checkpoint`."""
    config = apply_overrides(PRESETS["starter"], overrides)
    start = None if checkpoint is None else InterActModel.load(checkpoint)
    print(
        run_directory,
        train(data_directory, run_directory, config, start=start, name=name, licence=LICENCE, progress=True),
    )


def bundle_starter(checkpoint: Path) -> None:
    """Save `checkpoint` in the starter's distribution in half precision, with its prompt matcher."""
    model = InterActModel.load(checkpoint)
    examples = [
        replace(example, listed=UNLISTED_PHRASE not in example.caption) for example in model.description.examples
    ]
    model.description = replace(model.description, examples=tuple(examples))
    model.save(InterActModel.get_starter_directory(), half=True)
    write_matcher(InterActModel.NAME)


def main(
    sources: tyro.conf.Positional[Path], output: OutputFlag, pretrained: Path | None = None, ablations: bool = False
) -> None:
    """Train the starter or its ablations.

    Args:
        pretrained: A checkpoint of the first stage, which is then skipped.
        ablations: Train each ablation of the first stage in OUTPUT/ablations, and leave the starter unchanged.
    """
    prepared_directory = prepare_takes(sources, output)
    if ablations or pretrained is None:
        build_pretraining_clips(prepared_directory, output / "objects")
    if ablations:
        for name, overrides in ABLATION_OVERRIDES.items():
            train_stage(
                output / "objects",
                output / "ablations" / name,
                [*COMMON_OVERRIDES, f"loop.steps={ABLATION_STEPS}", *overrides],
            )
        return
    if pretrained is None:
        pretrained = output / "pretrained"
        train_stage(output / "objects", pretrained, COMMON_OVERRIDES + PRETRAINING_OVERRIDES)
    build_fine_tuning_clips(sources, prepared_directory, output / "variants")
    train_stage(output / "variants", output / "fine-tuned", FINE_TUNING_OVERRIDES, FINE_TUNING_NAME, pretrained)
    bundle_starter(output / "fine-tuned")


if __name__ == "__main__":
    run_script(main, __doc__)

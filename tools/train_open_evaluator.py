"""Train the bundled evaluator on the directory written by build_starter_data.py, and bundle it with its reference.

uv run tools/train_open_evaluator.py runs/data/actions -o runs/open-evaluator

The reference holds the captions and embedding statistics of the held-out captured takes, but no motion.
"""

from dataclasses import replace
from pathlib import Path

import torch
import tyro
from build_starter_data import LICENCE, NAME

from hhi_core.datasets import open_dataset
from hhi_core.datasets.tensor_dataset import ClipTensorDataset
from hhi_core.evaluation.dual_encoder import TwoPersonDualEncoder
from hhi_core.evaluation.evaluator import BUNDLED_DIRECTORY, load_evaluator
from hhi_core.evaluation.options import EvaluatorConfig
from hhi_core.evaluation.training import train_evaluator
from hhi_core.evaluation.two_person.reference import measure_reference
from hhi_core.settings import apply_overrides
from hhi_core.terminal import OutputFlag, run_script

OVERRIDES = (
    "loop.optimizer=muon loop.learning_rate=6e-3 loop.steps=320 loop.batch_size=32 loop.warmup_steps=15 "
    "loop.average_decay=0.9 loop.save_every=320"
)


def bundle_evaluator(run_directory: Path, data: Path) -> None:
    """Bundle the evaluator in `run_directory` in half precision, with the reference of the test split of `data`."""
    network = TwoPersonDualEncoder.load(run_directory)
    # A bundled checkpoint stores no digests of its training clips.
    training_data = replace(network.description.training_data, clips="")
    network.description = replace(network.description, training_data=training_data)
    network.save(BUNDLED_DIRECTORY, half=True)
    dataset = open_dataset(data)
    # A captured clip is named TAKE@FRAME. The composed test clips are near-copies of training clips.
    captured_clips = [clip for clip in dataset.splits["test"] if "@" in clip.name]
    test_dataset = ClipTensorDataset(replace(dataset, splits={"test": captured_clips}), "test", torch.device("cpu"))
    measure_reference(test_dataset, load_evaluator(device="cpu")).save(BUNDLED_DIRECTORY)


def main(data: tyro.conf.Positional[Path], output: OutputFlag) -> None:
    """Train the evaluator on `data` in `output`, and bundle it."""
    config = apply_overrides(EvaluatorConfig(), OVERRIDES.split())
    print(train_evaluator(data, output, config, name=NAME, licence=LICENCE, progress=True))
    bundle_evaluator(output, data)


if __name__ == "__main__":
    run_script(main, __doc__)

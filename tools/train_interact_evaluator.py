"""Train InterAct's open evaluator, and save it with its reference in the starter's distribution.

uv run tools/train_interact_evaluator.py runs/interact/objects -o runs/interact-evaluator

The data directory is that of train_interact_starter.py's first stage. The reference holds the captions, labels and
lengths of the takes whose object has a built-in counterpart, and statistics of their embeddings, but no motion or mesh.
"""

from pathlib import Path

import tyro
from train_interact_starter import LICENCE, NAME

from hhi_core.evaluation.dual_encoder import MAX_FRAMES
from hhi_core.evaluation.reference import Reference
from hhi_core.terminal import OutputFlag, run_script
from interact_hoi.dataset import read_split
from interact_hoi.evaluation.dual_encoder import ObjectDualEncoder
from interact_hoi.evaluation.evaluator import get_bundled_directory, load_evaluator
from interact_hoi.evaluation.interaction import Interaction
from interact_hoi.evaluation.options import OpenConfig
from interact_hoi.evaluation.reference import CASES_KEY, Prompt, compute_real_statistics
from interact_hoi.evaluation.training import train_evaluator

BUILTIN_OBJECT_BY_SUFFIX = {
    "box": "box",
    "suitcase": "suitcase",
    "table": "table",
    "woodchair": "chair",
    "whitechair": "chair",
    "trashcan": "bin",
}
"""The built-in object that substitutes for an OMOMO object, by the suffix of that object's name."""


def measure_reference(data_directory: Path) -> Reference[Prompt]:
    """Compute the reference from one take per caption, preferably held out, so that captions have equal weight."""
    evaluator = load_evaluator(device="cpu")
    prompts = {}
    clips = []
    for split in ("test", "train"):
        for take in read_split(data_directory, split, augmented=False):
            object_name = take.name.split("_")[1]
            builtin_name = next(
                (name for suffix, name in BUILTIN_OBJECT_BY_SUFFIX.items() if object_name.endswith(suffix)), None
            )
            if builtin_name and (caption := take.captions[0]) not in prompts:
                clips.append(Interaction.from_features(take.features[:MAX_FRAMES], take.mesh))
                prompts[caption] = Prompt(take.name, caption, take.action, len(clips[-1]), builtin_name)
    return Reference.from_gaussian(evaluator.sha256, tuple(prompts.values()), compute_real_statistics(clips, evaluator))


def main(data: tyro.conf.Positional[Path], output: OutputFlag) -> None:
    """Train the evaluator on `data` in `output`, and bundle its half-precision weights and its reference."""
    print(train_evaluator(data, output, OpenConfig(), name=NAME, licence=LICENCE, progress=True))
    ObjectDualEncoder.load(output).save(get_bundled_directory(), half=True)
    measure_reference(data).save(get_bundled_directory(), cases_key=CASES_KEY)


if __name__ == "__main__":
    run_script(main, __doc__)

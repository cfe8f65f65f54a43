"""Train a starter on the directory written by build_starter_data.py, and save it in its package in half precision.

uv run tools/train_starter.py dhvae runs/starter-data -o runs/dhvae-starter

Run the same command again to resume.
"""

from importlib import import_module
from pathlib import Path
from typing import Literal

import tyro
from build_prompt_matcher import write_matcher
from build_starter_data import LICENCE, NAME

from hhi_core.settings import apply_overrides
from hhi_core.terminal import OutputFlag, run_script

# The data already holds mirrored variants, and the first person is always the one who acts.
COMMON_OVERRIDES = ["text.blend=0.05", "data.augmentation.mirror=false", "data.augmentation.swap=false"]
INTERCMDM_OVERRIDES = (
    "denoiser_loop.batch_size=320 denoiser_loop.warmup_steps=5 denoiser_loop.average_decay=0.97 data.latent_views=2 "
    "data.favourites=handshake+handshake+salsa+salsa+high_five+hold_hands+conversation+hug+kiss+punch+kick+slap+push"
    "+fight+sword_fight+chase+wave+bow+pat_back+help_up+hand_over+piggyback+waltz+walk_together"
)
RUNS = {
    "dhvae": [
        ("vae", "vae", "vae_loop.steps=700"),
        (
            "denoiser",
            "actions",
            "denoiser_loop.steps=1100 denoiser_loop.batch_size=384 denoiser_loop.learning_rate=1e-2 "
            "data.latent_views=1",
        ),
    ],
    "intercmdm": [
        ("vae", "vae", "data.splice=false"),
        (
            "denoiser",
            "actions",
            f"{INTERCMDM_OVERRIDES} denoiser_loop.steps=726 denoiser_loop.learning_rate=6e-3 "
            "denoiser_loop.warmup_steps=20 denoiser_loop.schedule=constant data.latent_views=5 "
            "data.favourite_share=0.25 data.time_exponent=1.5 "
            "block_loss.delta=0.02 block_loss.step=4 block_loss.foot_step=8 block_loss.placement=1",
        ),
        (
            "denoiser",
            "actions",
            f"{INTERCMDM_OVERRIDES} denoiser_loop.steps=322 denoiser_loop.learning_rate=5e-3 "
            "denoiser_loop.schedule=constant data.favourite_share=0.4 data.splice_shares=0.7,0.17 "
            "block_loss.placement=1",
        ),
        (
            "denoiser",
            "actions",
            f"{INTERCMDM_OVERRIDES} denoiser_loop.steps=1500 denoiser_loop.learning_rate=4e-3 "
            "data.favourite_share=0.5 data.splice_shares=0.72,0.16 data.generated_history=0.2 data.past_drift=0.1 "
            "data.time_exponent=5 data.mask_mix=0.82,0.14,0.02,0.02",
        ),
    ],
}
"""The stage, data subdirectory and overrides of each run. Each run is initialized from the previous run's model."""


def main(
    name: tyro.conf.Positional[Literal["dhvae", "intercmdm"]], data: tyro.conf.Positional[Path], output: OutputFlag
) -> None:
    """Train the starter of the package `name` on `data`, with one subdirectory of `output` for each run."""
    preset = import_module(f"{name}.presets").PRESETS["bundled"]
    run_class = import_module(f"{name}.train").TrainingRun
    model = None
    for run_index, (stage, subdirectory, overrides) in enumerate(RUNS[name]):
        config = apply_overrides(preset, COMMON_OVERRIDES + overrides.split())
        run_directory = output / str(run_index)
        print(
            run_class.train(
                data / subdirectory,
                run_directory,
                config,
                stage=stage,
                start=model,
                name=NAME,
                licence=LICENCE,
                progress=True,
            )
        )
        model = run_class.MODEL.load(run_directory)
    assert model is not None
    model.save(model.STARTER_DIRECTORY, half=True)
    write_matcher(name)


if __name__ == "__main__":
    run_script(main, __doc__)

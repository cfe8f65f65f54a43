"""The command that the studio shows for a result repeats it with each real model."""

import shlex
from importlib import import_module

import numpy as np
import pytest

from hhi_core import load
from hhi_core.studio import tasks
from hhi_core.studio.models import discover_models
from hhi_core.studio.recipe import Recipe, SampleCall, TimedPrompt


@pytest.mark.parametrize(
    ("program", "prompt_count", "options"),
    [("dhvae", 1, {}), ("intercmdm", 2, {}), ("interact-hoi", 1, {"object": "box", "mesh_up": "y"})],
)
def test_displayed_command_repeats_result(program, prompt_count, options, run_command, tmp_path, monkeypatch):
    assert program in discover_models()
    monkeypatch.chdir(tmp_path)
    loading_options = {"checkpoint": None, "device": "cpu"}
    prompts = tuple(
        TimedPrompt(text, 0.5) for text in tasks.list_example_prompts(program, loading_options)[:prompt_count]
    )
    recipe = Recipe(program, prompts, seed=3, allow_nearest=True, **options)
    call = SampleCall.from_recipe(recipe, loading_options, recipe.object, tmp_path)
    tasks.store_clip(tasks.generate_clip(call), tmp_path, "cpu")

    _, *arguments = shlex.split(call.format_command({"refine": "on"}, "repeated.npz"))
    assert run_command(import_module(f"{program.replace('-', '_')}.cli").main, *arguments)[0] == 0
    np.testing.assert_allclose(load("repeated.npz").joints, load(tasks.MOTION_FILE).joints, atol=1e-5)

"""Tests of the geometric checks of InterAct's starter."""

import tomllib
from importlib import import_module
from pathlib import Path

import pytest

from interact_hoi import InterAct
from interact_hoi.objects import revolve_profile


@pytest.fixture
def object_actions(monkeypatch):
    monkeypatch.syspath_prepend(Path(__file__).parents[1])
    return import_module("support.object_actions")


def test_every_listed_action_has_check_and_case(object_actions):
    matcher_path = Path(__file__).parents[2] / "tools/prompts/human_object.toml"
    actions = tomllib.loads(matcher_path.read_text())["actions"]
    assert actions.keys() == object_actions.CHECKS.keys() == import_module("interact_starter").CASES.keys()


def test_starter_drinks_and_sits_and_clips_pass_no_other_check(object_actions):
    model = InterAct.from_pretrained(device="cpu")
    mug = revolve_profile((0, 0), (0.04, 0), (0.04, 0.1), (0, 0.1))
    for action, prompt, mesh in (("drink", "drink from it", mug), ("sit", "sit on it", "chair")):
        motion = model.generate(prompt, object=mesh, mesh_up="y")
        passed_checks = [
            name for name in object_actions.CHECKS if not object_actions.find_failed_criteria(name, motion)
        ]
        assert passed_checks == [action]

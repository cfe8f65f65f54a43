"""Tests of startup.py, with a stub in place of the timed commands."""

import json
from importlib import import_module
from pathlib import Path


def test_each_condition_has_its_thread_settings_and_minimum_time(monkeypatch, capsys):
    monkeypatch.syspath_prepend(Path(__file__).parents[1])
    startup = import_module("startup")
    idle_durations = iter([4.0, 9.0, 2.0, 3.0])

    def time_stub_process(arguments, inputs_directory, environment):
        assert (inputs_directory / "carry.npz").is_file()
        return next(idle_durations, 5.0 if environment.get("OMP_NUM_THREADS") == "1" else 5.5)

    monkeypatch.setenv("OMP_NUM_THREADS", "1")
    monkeypatch.setattr(startup, "time_process", time_stub_process)
    startup.main(("correct",), as_json=True)
    assert startup.format_table(json.loads(capsys.readouterr().out)).splitlines()[2:] == [
        "| import torch | 2.00 | 1.00 |",
        "| interact-hoi correct, 2 s | 3.00 | 1.50 | 5.50 | 5.00 | 1.10 |",
    ]

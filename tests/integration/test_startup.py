"""The commands' process-wide settings, and the slow imports that sampling from a starter avoids."""

import json
import os
import subprocess
import sys

import pytest
import torch

from hhi_core import process
from hhi_core.learning import SENTENCE_ENCODER, TextEncoder

WAIT_POLICY_SCRIPT = """
import os, sys
import hhi_core.cli
hhi_core.load
print(os.environ.get("OMP_WAIT_POLICY"))
sys.argv[1:] = ["--version"]
hhi_core.cli.main()
print(os.environ.get("OMP_WAIT_POLICY"), "torch" in sys.modules)
"""
GARBAGE_COLLECTION_SCRIPT = """
import gc, weakref
from hhi_core.process import configure_cli_process

class Node: pass

configure_cli_process()
initial_count = gc.get_freeze_count()
import decimal
gc.collect()
assert gc.get_freeze_count() > initial_count
node = Node()
node.parent = node
reference = weakref.ref(node)
gc.collect()
del node
gc.collect()
assert reference() is None
"""
SAMPLE_SCRIPT = """
import json, sys
from dhvae.cli import main

sys.argv[1:] = ["sample", "two people shake hands", "--seconds", "1", "--device", "cpu", "-o", "out.html"]
main()
print(json.dumps([*sys.modules]))
"""


@pytest.mark.parametrize(("user_policy", "expected_policy"), [(None, "passive"), ("active", "active")])
def test_only_the_command_sets_wait_policy_and_keeps_user_value(monkeypatch, user_policy, expected_policy):
    monkeypatch.delenv("OMP_WAIT_POLICY", raising=False)
    if user_policy:
        monkeypatch.setenv("OMP_WAIT_POLICY", user_policy)
    lines = subprocess.check_output([sys.executable, "-c", WAIT_POLICY_SCRIPT], text=True).splitlines()
    assert (lines[0], lines[-1]) == (str(user_policy), f"{expected_policy} False")


def test_process_that_has_imported_torch_is_unchanged(monkeypatch):
    monkeypatch.delenv("OMP_WAIT_POLICY", raising=False)
    process.configure_cli_process()
    assert "OMP_WAIT_POLICY" not in os.environ


def test_reference_cycles_created_after_imports_are_collected():
    subprocess.run([sys.executable, "-c", GARBAGE_COLLECTION_SCRIPT], check=True)


def test_sampling_from_starter_avoids_slow_imports(tmp_path):
    # The first load may download the encoder.
    TextEncoder.load(SENTENCE_ENCODER, "sentence", torch.device("cpu"))
    stdout = subprocess.check_output([sys.executable, "-c", SAMPLE_SCRIPT], cwd=tmp_path, text=True)
    assert (tmp_path / "out.html").is_file()
    assert not {"transformers", "sympy", "huggingface_hub.hf_api"} & set(json.loads(stdout.splitlines()[-1]))

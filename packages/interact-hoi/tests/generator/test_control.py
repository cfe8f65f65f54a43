"""Tests of constraints, the shared carry and the initial heading of seats."""

import json
import sys

import numpy as np
import pytest
import trimesh
from scipy.spatial.transform import Rotation

import hhi_core
from hhi_core import InputError
from hhi_core.motion import BODY_JOINT_COUNT
from interact_hoi import InterAct, cli
from interact_hoi.generator.shared_carry import make_prompt_singular
from interact_hoi.objects import BUILT_IN_OBJECTS, compute_initial_rotation

OPTIONS = {"task": "action", "object": "box", "seconds": 4, "steps": 6}


@pytest.fixture(scope="module")
def model():
    return InterAct.from_pretrained(device="cpu")


def test_constraints_flag_moves_object_along_path_and_guidance_does_most_of_it(monkeypatch, tmp_path):
    positions = [[1.0, 1.0], [2.1, 1.4], [2.6, 0.6]]
    constraints = [{"type": "object_path", "frames": [0, 60, 119], "positions": positions}]
    (tmp_path / "path.json").write_text(json.dumps(constraints))
    arguments = [text for name, option in OPTIONS.items() for text in (f"--{name}", str(option))]
    paths = ["--constraints", str(tmp_path / "path.json"), "-o", str(tmp_path / "carry.npz")]
    monkeypatch.setattr(sys, "argv", ["interact-hoi", "sample", "carry", *arguments, *paths])
    cli.main()

    motion = hhi_core.load(tmp_path / "carry.npz")
    (box,) = motion.objects
    centers = box.to_world(box.mesh.vertices).mean(axis=1)
    assert centers[[0, 60, 119], ::2] == pytest.approx(np.array(positions), abs=0.01)
    assert np.linalg.norm(motion.joints[0, 60, BODY_JOINT_COUNT:] - centers[60], axis=-1).min() < 0.3
    stage_errors = motion.constraint_reports[0].stage_errors
    assert stage_errors["steering"] < min(0.1, stage_errors["placement"] / 2)


def test_two_people_hold_opposite_ends_of_lifted_object(model):
    extents = np.array([1.1, 0.4, 0.45])
    options = OPTIONS | {"object": trimesh.creation.box(extents), "mesh_up": "y"}
    motion = model.generate("carry", person_count=2, **options)

    (crate,) = motion.objects
    is_lifted = crate.positions[:, 1] > extents[1] / 2 + 0.05
    assert motion.num_people == 2 and is_lifted.sum() > 30 and not is_lifted[[0, -1]].any()
    local_joints = np.stack([crate.to_local(joints) for joints in motion.joints])
    box_distances = np.linalg.norm((np.abs(local_joints) - extents / 2).clip(min=0), axis=-1)
    assert (box_distances[:, is_lifted, BODY_JOINT_COUNT:].min(axis=-1) < 0.05).mean(axis=1).min() >= 0.9
    sides = np.sign(local_joints[..., 0])
    assert np.ptp(sides, axis=(1, 2)).max() == 0 and sides[0, 0, 0] == -sides[1, 0, 0]


@pytest.mark.parametrize(
    ("label", "options", "message"),
    [
        ("carry", {"person_count": 3}, "must be 1 or 2"),
        ("carry", {"person_count": 2, "object": "bin"}, "0.30 m long"),
        ("push", {"person_count": 2}, "can only lift"),
        (
            "carry",
            {"constraints": [{"type": "root_path", "person": 1, "frames": [0], "positions": [[0, 0]]}]},
            "0 to 0",
        ),
        ("carry", {"constraints": [{"type": "object_path", "frames": [120], "positions": [[0, 0]]}]}, "past the end"),
    ],
)
def test_invalid_request_is_rejected(model, label, options, message):
    with pytest.raises(InputError, match=message):
        model.generate(label, **OPTIONS | options)


@pytest.mark.parametrize(
    ("prompt", "expected"),
    [
        ("Two people carry the table together", "a person carry the table"),
        ("both of them lift it", "a person lift it"),
        ("carry it with both hands", "carry it with both hands"),
    ],
)
def test_plural_subject_is_replaced(prompt, expected):
    assert make_prompt_singular(prompt) == expected


@pytest.mark.parametrize("seed", range(8))
def test_chair_initially_faces_positive_z_from_any_orientation(seed):
    rotmat = Rotation.random(rng=seed).as_matrix()
    points = trimesh.sample.sample_surface(BUILT_IN_OBJECTS["chair"](), 340, seed=seed)[0] @ rotmat.T
    assert compute_initial_rotation(points, rotmat[:, 1]) @ rotmat == pytest.approx(np.eye(3), abs=0.06)

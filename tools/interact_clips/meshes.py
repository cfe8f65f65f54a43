"""Random meshes of furniture and tableware. Each stands on y = 0 around the Y axis, and a seat faces +Z."""

from collections.abc import Callable

import numpy as np
import trimesh
from trimesh import Trimesh

from interact_hoi.objects import build_box_mesh, revolve_profile

MeshSampler = Callable[[np.random.Generator], Trimesh]


def _make_centered_bounds(width: float, depth: float, bottom: float, top: float) -> tuple[float, ...]:
    return -width / 2, bottom, -depth / 2, width / 2, top, depth / 2


def _sample_platform(rng: np.random.Generator, width: float, depth: float, height: float) -> list[tuple[float, ...]]:
    """Return the bounds of a slab whose top is at `height`, and of its four legs or its pedestal."""
    bottom = height - rng.uniform(0.02, 0.1)
    thickness = rng.uniform(0.025, 0.06)
    legs = [
        (x, 0, z, x + thickness, bottom, z + thickness)
        for x in (-width / 2, width / 2 - thickness)
        for z in (-depth / 2, depth / 2 - thickness)
    ]
    pedestal = [_make_centered_bounds(0.06, 0.06, 0.04, bottom), _make_centered_bounds(width, depth, 0, 0.04)]
    return [_make_centered_bounds(width, depth, bottom, height), *(legs if rng.random() < 0.8 else pedestal)]


def sample_box(rng: np.random.Generator) -> Trimesh:
    """Return a box from the size of a shoebox to that of a suitcase."""
    depth, width = np.sort(rng.uniform([0.18, 0.3], [0.45, 0.62]))
    return build_box_mesh(_make_centered_bounds(width, depth, 0, rng.uniform(0.2, 0.6)))


def sample_bin(rng: np.random.Generator) -> Trimesh:
    """Return an open, tapered bin."""
    radius, height, taper = rng.uniform([0.12, 0.25, 0.7], [0.22, 0.55, 1])
    base = radius * taper
    return revolve_profile((0, 0), (base, 0), (radius, height), (radius - 0.01, height), (base - 0.01, 0.01), (0, 0.01))


def sample_table(rng: np.random.Generator) -> Trimesh:
    """Return a side table."""
    depth, width = np.sort(rng.uniform(0.35, 0.68, 2))
    return build_box_mesh(*_sample_platform(rng, width, depth, rng.uniform(0.38, 0.68)))


def sample_stool(rng: np.random.Generator) -> Trimesh:
    """Return a seat without a backrest: a stool, a bench or a solid block."""
    depth, width = np.sort(rng.uniform([0.28, 0.3], [0.55, 0.9]))
    height = rng.uniform(0.3, 0.6)
    is_solid = rng.random() < 0.5
    return build_box_mesh(
        *([_make_centered_bounds(width, depth, 0, height)] if is_solid else _sample_platform(rng, width, depth, height))
    )


def sample_chair(rng: np.random.Generator) -> Trimesh:
    """Return a chair with a full or partial backrest, and sometimes with armrests."""
    width, depth, height, back_height, thickness = rng.uniform(
        [0.4, 0.4, 0.36, 0.3, 0.03], [0.62, 0.62, 0.54, 0.5, 0.08]
    )
    back, top = -depth / 2, height + back_height
    panel_bottom = height + back_height * rng.choice([0, 0.5])
    bounds = [
        *_sample_platform(rng, width, depth, height),
        (-width / 2, panel_bottom, back, width / 2, top, back + thickness),
    ]
    has_armrests = width > 0.52 and rng.random() < 0.6
    for x in (-width / 2, width / 2 - 0.04):
        bounds.append((x, height, back, x + 0.04, top - 0.01, back + thickness))
        bounds += [(x, height + 0.17, back, x + 0.04, height + 0.2, depth / 3)] if has_armrests else []
    return build_box_mesh(*bounds)


def _add_handle(rng: np.random.Generator, vessel: Trimesh) -> Trimesh:
    """Return `vessel` with a ring on its +X or -X side."""
    radius, height = vessel.bounds[1, :2]
    handle = trimesh.creation.torus(0.27 * height, 0.006, major_sections=12, minor_sections=6)
    handle.apply_translation([rng.choice([-1, 1]) * radius, height / 2, 0])
    return vessel + handle


def sample_cup(rng: np.random.Generator) -> Trimesh:
    """Return a glass, or a mug with a handle."""
    radius, height, taper = rng.uniform([0.032, 0.075, 0.7], [0.052, 0.15, 1])
    base = radius * taper
    cup = revolve_profile(
        (0, 0), (base, 0), (radius, height), (radius - 0.004, height), (base - 0.004, 0.006), (0, 0.006)
    )
    return _add_handle(rng, cup) if rng.random() < 0.5 else cup


def sample_bottle(rng: np.random.Generator) -> Trimesh:
    """Return a can, a flask or a bottle."""
    radius, height, neck_ratio = rng.uniform([0.03, 0.12, 0.35], [0.045, 0.3, 1])
    neck = radius * neck_ratio
    return revolve_profile(
        (0, 0), (radius, 0), (radius, 0.65 * height), (neck, 0.85 * height), (neck, height), (0, height)
    )


def sample_jug(rng: np.random.Generator) -> Trimesh:
    """Return a jug or a vase."""
    radius, height, taper = rng.uniform([0.055, 0.14, 0.5], [0.1, 0.28, 1])
    jug = revolve_profile((0, 0), (0.8 * radius, 0), (radius, 0.35 * height), (taper * radius, height), (0, height))
    return _add_handle(rng, jug) if rng.random() < 0.5 else jug

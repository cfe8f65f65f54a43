"""Bind a skinned body to each person of a clip."""

import warnings
from abc import ABC, abstractmethod
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import replace
from functools import lru_cache

import numpy as np
from jaxtyping import Float

from hhi_core.body.model import BodyModel
from hhi_core.body.model_files import BodyModelNotFoundError, BodySource, load_body_model
from hhi_core.body.skinning import Body, load_open_body
from hhi_core.motion.clip import Motion, merge_people
from hhi_core.motion.shape import ModelFamily, Shape


class BodyBinder(ABC):
    """A body source that adapts a clip to its own bodies, such as a set of characters."""

    @abstractmethod
    def bind(self, motion: Motion) -> tuple[Motion, list[Body]]:
        """Return the adapted `motion`, on the standard skeleton, and a bound body for each person."""


def load_model_for_shape(shape: Shape, body_source: BodySource) -> BodyModel:
    """Load the model from `body_source` that matches the family, gender and beta count of `shape`."""
    return load_body_model(body_source, family=shape.family, gender=shape.gender, num_betas=len(shape.betas))


def _load_fallback_model(body_source: BodySource, shape: Shape | None, family: ModelFamily | None) -> BodyModel:
    """Load a model for a person whose own model is unavailable or is not of the requested `family`."""
    if shape:
        with suppress(BodyModelNotFoundError):
            return load_body_model(body_source, family=family, gender=shape.gender)
    model = load_body_model(body_source, family=family)
    if shape:
        warnings.warn(f"--body has no {shape.gender} model, so a {model.gender} one is fitted", stacklevel=4)
    return model


@lru_cache(maxsize=4)
def _build_cached_body(model: BodyModel, shape: Shape) -> Body:
    """Build the body of `shape`. It is cached because fitting, refinement and export each bind the same clip."""
    return model.build_body(shape.betas, shape.template)


def _bind_person(person: Motion, body_source: BodySource, family: ModelFamily | None) -> tuple[Motion, Body]:
    shape = person.shapes[0]
    model = None
    if shape and family in (None, shape.family):
        with suppress(BodyModelNotFoundError):
            model = load_model_for_shape(shape, body_source)
            body = _build_cached_body(model, shape)
            # A mirrored person keeps their betas, but their skeleton differs slightly from the model's.
            if np.allclose(body.rest_joints, person.rest_joints[0], atol=1e-4):
                return person, body
    from hhi_core.body.fitting import fit_motion

    if not model:
        model = _load_fallback_model(body_source, shape, family)
        shape = None
    person = fit_motion(person, model, shape=shape)
    shape = person.shapes[0]
    return person, _build_cached_body(model, shape) if shape else load_open_body().resize_to_skeleton(
        person.rest_joints[0]
    )


def dress(
    motion: Motion, body: BodySource | None = None, *, family: ModelFamily | None = None
) -> tuple[Motion, list[Body]]:
    """Return `motion` on the standard skeleton, and a body for each person that is bound to their rest joints.

    Without `body`, the open body is resized. Otherwise, people who have no shape of its model are fitted.
    """
    if isinstance(body, BodyBinder):
        return body.bind(motion)
    motion = motion.retarget()
    if body is None:
        return motion, [load_open_body().resize_to_skeleton(rest_joints) for rest_joints in motion.rest_joints]
    bound_people = [
        _bind_person(motion.select(person_index), body, family) for person_index in range(motion.num_people)
    ]
    person_motions, bodies = zip(*bound_people, strict=True)
    return replace(merge_people(person_motions), objects=motion.objects), list(bodies)


def bind_body_to_skeleton(rest_joints: Float[np.ndarray, "52 3"], body: BodySource | None = None) -> Body:
    """Return a body bound exactly to `rest_joints`, without pose correctives, for motion that cannot be refitted."""
    rest_motion, (fitted_body,) = dress(Motion.from_rest_pose(rest_joints), body)
    vertices = fitted_body.pose(rest_motion.joints[0, 0], rest_motion.world_rotations[0, 0])
    return replace(fitted_body, vertices=vertices, rest_joints=rest_joints, correctives=None)


def extract_marker_body(body: Body) -> Body:
    """Return `body` reduced to its 77 markers."""
    assert body.markers is not None, "body.markers is None; pass a full body, not a subset of its points"
    return body.select_points(body.markers)


def marker_positions(motion: Motion, body: BodySource | None = None) -> Float[np.ndarray, "people frames 77 3"]:
    """Return the world positions of InterAct's markers in `motion`, without skinning the full mesh."""
    return compute_marker_positions(*dress(motion, body))


def compute_marker_positions(motion: Motion, bodies: Sequence[Body]) -> Float[np.ndarray, "people frames 77 3"]:
    """Return the world positions of InterAct's markers, for a `motion` and `bodies` that `dress` returned."""
    posed_bodies = zip(bodies, motion.joints, motion.world_rotations, strict=True)
    return np.stack(
        [extract_marker_body(body).pose(joints, world_rotations) for body, joints, world_rotations in posed_bodies]
    )

"""Nearest-neighbor action classifiers on pose statistics. They have no trained weights and use no generative model."""

from collections.abc import Sequence

import numpy as np
from jaxtyping import Float
from scipy.spatial.distance import cdist

from support.pair_geometry import Pair, Person, compute_norm, compute_velocity

_QUANTILES = (0.05, 0.5, 0.95)
_SPEED_SECONDS = 0.3
"""The duration that converts a speed to a distance, so that every statistic is in metres."""
_MAX_PARTNER_DISTANCE = 1.5

type Descriptor = Float[np.ndarray, " channels"]


def compute_person_descriptor(person: Person) -> Descriptor:
    """Return quantiles over time of `person`'s pose and mean speeds, which are invariant to position and heading."""
    limb_points = [person.get_sides(name) for name in ("elbow", "wrist", "knee", "ankle")]
    points = person.to_local(np.concatenate([[person.pelvis, person.head], *limb_points]))
    local_speeds = compute_norm(compute_velocity(points)).mean(axis=-1)
    root_speeds = [person.speed.mean(), compute_norm(compute_velocity(person.forward, 9)).mean()]
    speeds = _SPEED_SECONDS * np.concatenate([local_speeds, root_speeds])
    return np.concatenate([np.quantile(points, _QUANTILES, axis=1).ravel(), speeds])


def compute_pair_descriptor(pair: Pair) -> Descriptor:
    """Return both people's descriptors, and quantiles of their relative position and hand distances."""
    descriptors = []
    for roles in (pair, pair.swapped):
        # Beyond an arm's reach the exact distance does not identify the action.
        distances = [roles.distance, *roles.hand_distances.min(axis=1), *roles.trunk_distances, *roles.head_distances]
        bearing = [np.vecdot(roles.direction, axis) / 2 for axis in (roles.actor.left, roles.actor.forward)]
        relation = np.quantile([*np.minimum(distances, _MAX_PARTNER_DISTANCE), *bearing], _QUANTILES, axis=1)
        descriptors += [compute_person_descriptor(roles.actor), relation.ravel()]
    return np.concatenate(descriptors)


class NearestNeighborClassifier:
    """Assigns the label of the nearest reference descriptor, by Euclidean distance."""

    def __init__(self, descriptors: Sequence[Descriptor], labels: Sequence[str]) -> None:
        self._descriptors = np.array(descriptors)
        self._labels = np.array(labels)

    def classify(self, descriptor: Descriptor) -> str:
        """Return the label of the reference that is nearest to `descriptor`."""
        return str(self._labels[cdist([descriptor], self._descriptors).argmin()])

    def compute_leave_one_out_accuracy(self) -> float:
        """Return the fraction of references whose nearest other reference has the same label."""
        distances = cdist(self._descriptors, self._descriptors)
        np.fill_diagonal(distances, np.inf)
        return float(np.mean(self._labels[distances.argmin(axis=1)] == self._labels))

    @property
    def chance_rate(self) -> float:
        """The accuracy of a uniformly random label."""
        return 1 / len(set(self._labels))

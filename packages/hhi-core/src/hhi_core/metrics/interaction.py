"""Penetration and contact between the open bodies of two or more people."""

from collections.abc import Iterable

import numpy as np
from jaxtyping import Float

from hhi_core.errors import InputError
from hhi_core.geometry.contact import has_contact, iter_contact_candidates
from hhi_core.geometry.overlap import compute_overlap_volume
from hhi_core.metrics.arrays import Array, validate_finite_array
from hhi_core.motion import Motion

PENETRATION_THRESHOLD = 0.5
"""A volume in litres. The meshes do not deform on contact, so a firm handshake overlaps by up to 0.3."""


def penetration_volumes(motion: Motion) -> Float[np.ndarray, " frames"]:
    """Compute the intersection volume in each frame of `motion`, in litres on a 2 cm grid, summed over its pairs."""
    volumes = np.zeros(motion.num_frames)
    for frame_index, mesh_a, mesh_b in iter_contact_candidates(motion):
        volumes[frame_index] += 1000 * compute_overlap_volume(mesh_a, mesh_b)
    return volumes


def _validate_volumes(volumes: Iterable[Array]) -> list[Float[np.ndarray, " frames"]]:
    validated_volumes = [
        validate_finite_array(clip_volumes, f"the volumes of clip {clip_index}", ("frame",))
        for clip_index, clip_volumes in enumerate(volumes)
    ]
    if not validated_volumes:
        raise InputError("there are no clips to measure; give the penetration_volumes of one or more")
    return validated_volumes


def penetration_volume(volumes: Iterable[Array]) -> float:
    """Return the mean of `volumes` (each clip's `penetration_volumes`) over all frames of all clips, in litres."""
    return float(np.concatenate(_validate_volumes(volumes)).mean())


def penetration_frequency(volumes: Iterable[Array], *, threshold: float = PENETRATION_THRESHOLD) -> float:
    """Return the fraction of clips in `volumes` that have a frame with more than `threshold` litres."""
    return float(np.mean([clip_volumes.max() > threshold for clip_volumes in _validate_volumes(volumes)]))


def penetration_duration(volumes: Iterable[Array], *, threshold: float = PENETRATION_THRESHOLD) -> float:
    """Return the fraction of each clip's `volumes` that exceed `threshold` litres, averaged over clips."""
    return float(np.mean([np.mean(clip_volumes > threshold) for clip_volumes in _validate_volumes(volumes)]))


def contact_ratio(generated_motions: Iterable[Motion], real_has_contact: Iterable[bool]) -> float:
    """Return the fraction of `generated_motions` with contact among those whose `real_has_contact` is true.

    The result is NaN if no real clip has contact.
    """
    motions = list(generated_motions)
    labels = list(real_has_contact)
    if len(motions) != len(labels):
        raise InputError(f"{len(motions)} clips have {len(labels)} contact labels; give one label for each clip")
    generated_has_contact = [has_contact(motion) for motion, label in zip(motions, labels, strict=True) if label]
    return float(np.mean(generated_has_contact)) if generated_has_contact else float("nan")

"""Principal component analysis, for the closed-form initialisation of linear layers."""

from typing import NamedTuple

import torch
from jaxtyping import Float
from torch import Tensor


class PrincipalComponents(NamedTuple):
    """An orthonormal basis in order of decreasing variance."""

    mean: Float[Tensor, " width"]
    components: Float[Tensor, "components width"]
    stds: Float[Tensor, " components"]


def fit_principal_components(samples: Float[Tensor, "samples width"], component_count: int) -> PrincipalComponents:
    """Return the first `component_count` principal components of `samples`, which may have fewer rows than that."""
    mean = samples.mean(dim=0)
    centered_samples = samples - mean
    variances, eigenvectors = torch.linalg.eigh((centered_samples.T @ centered_samples).double() / len(samples))
    components = eigenvectors.T.flip(0)[:component_count]
    # The sign of an eigenvector depends on the LAPACK build, so each component's largest entry is made positive.
    signs = components.gather(1, components.abs().argmax(dim=1, keepdim=True)).sign()
    stds = variances.flip(0)[:component_count].clamp(min=0).sqrt()
    return PrincipalComponents(mean, (components * signs).to(samples), stds.to(samples))

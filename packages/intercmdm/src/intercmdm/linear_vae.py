"""The linear VAE: a projection of each token's frames, initialised by weighted principal component analysis."""

import torch
from jaxtyping import Float
from torch import Tensor, nn

from hhi_core.features import Layout, Normalizer
from hhi_core.motion import FOOT_JOINTS, WRIST_JOINTS
from hhi_core.nn import Posterior, fit_principal_components
from intercmdm.config import FRAMES_PER_TOKEN, VaeConfig

_VELOCITY_WEIGHT = 3.0
"""The weight of a displacement between frames, relative to a position."""
_ROTATION_WEIGHT = 0.06
"""The lever arm, in metres, at which the error of a rotation is measured."""
_CONTACT_WEIGHT = 0.01
_END_EFFECTOR_WEIGHT = 2.0
"""The weight of the feet and wrists, relative to the other joints."""


class LinearEncoder(nn.Module):
    """The map from normalised features to the posterior of their latent tokens, with a constant variance."""

    def __init__(self, config: VaeConfig, feature_width: int) -> None:
        super().__init__()
        self.projection = nn.Linear(FRAMES_PER_TOKEN * feature_width, config.latent)
        self.log_variance = nn.Parameter(torch.full((config.latent,), config.log_variance_offset))

    def forward(self, features: Float[Tensor, "*batch frames channels"]) -> Posterior:
        """Return the float32 posterior of one token for every four frames of `features`."""
        token_count = features.shape[-2] // FRAMES_PER_TOKEN
        patches = features[..., : token_count * FRAMES_PER_TOKEN, :].unflatten(-2, (token_count, -1)).flatten(-2)
        # Half precision would round positions to millimetres or worse, which shows as jitter.
        with torch.autocast(features.device.type, enabled=False):
            mean = self.projection(patches.float())
        return Posterior(mean, self.log_variance.expand_as(mean))


class LinearDecoder(nn.Module):
    """The map from each latent token to its four frames of normalised features."""

    state_size = 0

    def __init__(self, config: VaeConfig, feature_width: int) -> None:
        super().__init__()
        self.projection = nn.Linear(config.latent, FRAMES_PER_TOKEN * feature_width)

    def forward(self, latents: Float[Tensor, "*batch tokens latent"]) -> Float[Tensor, "*batch frames channels"]:
        """Decode `latents` to four float32 frames for each token."""
        with torch.autocast(latents.device.type, enabled=False):
            return self.projection(latents.float()).unflatten(-1, (FRAMES_PER_TOKEN, -1)).flatten(-3, -2)

    def decode_incremental(
        self, latents: Float[Tensor, "*batch tokens latent"], state: Float[Tensor, "*batch 0"]
    ) -> Float[Tensor, "*batch values"]:
        """Return the flattened frames of `latents`. This decoder has no `state`."""
        return self(latents).flatten(-2)


def _compute_channel_weights(layout: Layout) -> Float[Tensor, " channels"]:
    """Return the weights that convert the error of each feature of `layout` to metres."""
    weights = torch.full((layout.feature_dim,), _CONTACT_WEIGHT)
    weights[layout.rotation_channels] = _ROTATION_WEIGHT
    for channels, weight in ((layout.position_channels, 1.0), (layout.velocity_channels, _VELOCITY_WEIGHT)):
        weights[channels] = weight
        if layout.rest_joints is None:
            weights[channels].view(-1, 3)[[*FOOT_JOINTS, *WRIST_JOINTS]] *= _END_EFFECTOR_WEIGHT
    return weights


@torch.no_grad()
def fit_projections(
    encoder: LinearEncoder,
    decoder: LinearDecoder,
    windows: Float[Tensor, "windows frames channels"],
    normalizer: Normalizer,
    layout: Layout,
) -> None:
    """Set `encoder` and `decoder` to the principal components of the normalised `windows`. Latents are in metres."""
    weights = (_compute_channel_weights(layout).to(windows) * normalizer.std).repeat(FRAMES_PER_TOKEN)
    mean, components, _ = fit_principal_components(
        windows.reshape(-1, len(weights)) * weights, encoder.projection.out_features
    )
    encoder.projection.weight.copy_(components * weights)
    encoder.projection.bias.copy_(-components @ mean)
    decoder.projection.weight.copy_((components / weights).T)
    decoder.projection.bias.copy_(mean / weights)

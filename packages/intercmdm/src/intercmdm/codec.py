"""Conversion between features and the denoiser's latents: normalisation, the VAE and latent scaling."""

import torch
from jaxtyping import Float
from torch import Tensor

from hhi_core.features import Features
from hhi_core.runtime import GraphedFunction, autocast
from intercmdm.model import Model
from intercmdm.vae import DecoderState

LatentTokens = Float[Tensor, "batch people tokens latent"]


class LatentCodec:
    """The encoder and the incremental decoder between unnormalised features and the denoiser's scaled latents."""

    def __init__(self, model: Model, dtype: torch.dtype) -> None:
        self.model = model
        self.dtype = dtype
        self.device = model.normalizer.mean.device
        self._graphed_decoder = GraphedFunction(model.vae.decoder.decode_incremental)
        denoiser = model.denoiser
        self._latent_mean = 0 if denoiser is None else denoiser.latent_mean
        self._latent_scale = 1 if denoiser is None else denoiser.latent_scale

    def encode(self, features: Features) -> LatentTokens:
        """Return the scaled posterior mean of the unnormalised `features`."""
        with autocast(self.device, self.dtype):
            posterior = self.model.vae.encoder(self.model.normalizer(features))
            return (posterior.mean - self._latent_mean) * self._latent_scale

    def decode(self, latents: LatentTokens, state: DecoderState | None = None) -> tuple[Features, DecoderState]:
        """Decode the `latents` that follow `state` (None at the start of a clip). Return features and the new state."""
        state_size = self.model.vae.decoder.state_size
        state = latents.new_zeros(*latents.shape[:2], state_size) if state is None else state
        # Only a stream's blocks recur with one shape, so only they use a CUDA graph.
        is_stream_block = len(latents) == 1 and latents.shape[2] == self.model.config.denoiser.block
        decoder = (
            self._graphed_decoder if is_stream_block and not latents.requires_grad else self._graphed_decoder.function
        )
        with autocast(self.device, self.dtype):
            state_and_frames = decoder(latents / self._latent_scale + self._latent_mean, state)
        features = state_and_frames[..., state_size:].unflatten(-1, (-1, len(self.model.normalizer.mean)))
        return self.model.normalizer.denormalize(features), state_and_frames[..., :state_size]

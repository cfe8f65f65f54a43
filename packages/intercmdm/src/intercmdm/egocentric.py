"""The egocentric representation, in which each person's block is relative to their own last pose.

A block's latents are its difference from a damped constant-velocity forecast, in a frame at the person's pelvis. They
do not depend on where the pair is, and the latents of a planted foot are zero. A rollout begins with a *placement
block*, which is not output: its first token is the initial pose, and its second holds the position and heading.
"""

from dataclasses import dataclass, replace

import torch
import torch.nn.functional as F
from jaxtyping import Bool, Float, Int
from torch import Tensor

from hhi_core.features import CanonicalTransform, Features, Tracks
from intercmdm.config import FRAMES_PER_TOKEN, PLACEMENT_CHANNEL_COUNT, DenoiserConfig
from intercmdm.denoiser import Latents
from intercmdm.model import Model
from intercmdm.recentering import MAX_PARTNER_DISTANCE, canonical_to_world

_VELOCITY_DECAY = 0.8
"""The factor by which the forecast's velocities decrease in each frame."""
_PLACEMENT_SCALE = 2.0
"""The unscaled latent units per metre of initial position, and per unit of the heading's sine and cosine."""
_AGE_SCALE = 2.0

ContextLatents = Float[Tensor, "batch 2 block+1 latent"]
"""A person's previous block, then the partner's last token, both in that person's frame."""


@dataclass(frozen=True)
class BlockReference:
    """The frames and the forecast to which the latents of the next block are relative."""

    transform: CanonicalTransform
    forecast_features: Features
    forecast_latents: Latents
    context_latents: ContextLatents


def encode_ages(
    ages: Int[Tensor, " batch"], is_switch: Bool[Tensor, " batch"], config: DenoiserConfig
) -> Float[Tensor, "batch age_channels"]:
    """Return a thermometer code of `ages`, the number of blocks since the prompt began.

    The placement block has age -1. A prompt that replaced another (`is_switch`) has separate channels. The code is zero
    from the age `config.window // config.block`, which therefore also stands for an unknown age.
    """
    is_younger = ages[:, None] <= torch.arange(-1, config.window // config.block, device=ages.device)
    return _AGE_SCALE * torch.cat([is_younger & ~is_switch[:, None], is_younger[:, 1:] & is_switch[:, None]], dim=1)


def build_context(
    context_latents: ContextLatents,
    is_partner_visible: Bool[Tensor, "*batch 2"],
    ages: Int[Tensor, " batch"],
    is_switch: Bool[Tensor, " batch"],
    config: DenoiserConfig,
) -> Float[Tensor, "batch 2 1 channels"]:
    """Return the denoiser's context input. A hidden partner's token, and the context of a placement block, are zero."""
    token_mask = F.pad(is_partner_visible[..., None], (config.block, 0), value=True) & (ages >= 0)[:, None, None]
    latents = (context_latents * token_mask[..., None].to(context_latents.device)).flatten(2)
    age_codes = encode_ages(ages, is_switch, config).to(latents)[:, None].expand(-1, 2, -1)
    return torch.cat([latents, age_codes], dim=-1)[:, :, None]


class EgocentricCodec:
    """Conversion between world tracks, whose floor is at y = 0, and the scaled latents of an egocentric denoiser."""

    def __init__(self, model: Model) -> None:
        assert model.denoiser is not None
        self._model = model
        self._denoiser = model.denoiser
        self._layout = model.layout
        self._block_size = model.config.denoiser.block
        frame_numbers = torch.arange(1, self._block_size * FRAMES_PER_TOKEN + 1).to(model.normalizer.mean)[:, None]
        self._forecast_gains = (_VELOCITY_DECAY ** (frame_numbers - 1)).cumsum(dim=0)
        self._fade_weights = 1 - frame_numbers / len(frame_numbers)

    def _compute_transform(self, tracks: Tracks) -> CanonicalTransform:
        """Return each person's frame: on the floor below the pelvis, with the heading of the last pose in `tracks`."""
        transform = self._layout.compute_canonical_transform(tracks[:, :, None, -1:])
        origins = transform.origins[:, :, 0] * tracks.new_tensor([1, 0, 1])
        return replace(transform, heading=transform.heading[:, :, 0], origins=origins)

    def _compute_features(self, tracks: Tracks) -> Features:
        """Return features for every frame of the canonical `tracks`. The last frame repeats the previous velocity."""
        next_frame = 2 * tracks[:, :, -1:] - tracks[:, :, -2:-1]
        return self._layout.canonical_tracks_to_features(torch.cat([tracks, next_frame], dim=2))

    def _encode_features(self, features: Features) -> Latents:
        return self._model.vae.encoder(self._model.normalizer(features)).mean

    def _encode_tracks(self, tracks: Tracks) -> Latents:
        return self._encode_features(self._compute_features(tracks))

    def _decode_latents(self, latents: Latents) -> Features:
        return self._model.normalizer.denormalize(self._model.vae.decoder(latents))

    def _get_partner_tracks(self, history: Tracks, transform: CanonicalTransform) -> Tracks:
        """Return the last token of each person's partner in that person's frame, at a limited distance."""
        offsets = transform.origins.flip(1) - transform.origins
        excess_distances = (offsets.norm(dim=-1, keepdim=True) - MAX_PARTNER_DISTANCE).clamp(min=0)
        origins = transform.origins + F.normalize(offsets, dim=-1) * excess_distances
        return replace(transform, origins=origins).to_canonical(history[:, :, -FRAMES_PER_TOKEN:].flip(1))

    def build_reference(self, history: Tracks) -> BlockReference:
        """Return the reference of the block that follows `history`, the world tracks of one block."""
        transform = self._compute_transform(history)
        own_tracks = transform.to_canonical(history)
        positions = self._layout.position_channels
        forecast = own_tracks[:, :, -1:].repeat(1, 1, len(self._forecast_gains), 1)
        forecast[..., positions] += self._forecast_gains * own_tracks[:, :, -2:, positions].diff(dim=2)
        forecast_features = self._compute_features(forecast)
        context_latents = torch.cat(
            [self._encode_tracks(own_tracks), self._encode_tracks(self._get_partner_tracks(history, transform))], dim=2
        )
        return BlockReference(
            transform,
            forecast_features,
            self._encode_features(forecast_features),
            (context_latents - self._denoiser.context_mean) * self._denoiser.context_scale,
        )

    def encode_block(self, tracks: Tracks, reference: BlockReference) -> Latents:
        """Return the latents of the world `tracks` of one block, relative to `reference`."""
        latents = self._encode_tracks(reference.transform.to_canonical(tracks))
        return (latents - reference.forecast_latents) * self._denoiser.latent_scale

    def decode_block(self, latents: Latents, reference: BlockReference, *, fade_error: bool = True) -> Features:
        """Return the world features of `latents`, differentiably.

        With `fade_error`, the VAE's reconstruction error of the forecast is added and faded out over the block, so that
        the block starts exactly where the previous one ended.
        """
        features = self._decode_latents(reference.forecast_latents + latents / self._denoiser.latent_scale)
        if fade_error:
            reconstruction_error = reference.forecast_features - self._decode_latents(reference.forecast_latents)
            features = features + self._fade_weights * reconstruction_error
        return canonical_to_world(features, reference.transform, self._layout)

    def encode_placement(self, tracks: Tracks) -> Latents:
        """Return the placement block of `tracks`, the world tracks of one token, in the first person's frame."""
        transform = self._compute_transform(tracks)
        pose_latents = self._encode_tracks(transform.to_canonical(tracks))
        pair_transform = replace(transform, heading=transform.heading[:, :1], origins=transform.origins[:, :1])
        placement = self._compute_transform(pair_transform.to_canonical(tracks))
        latents = F.pad(pose_latents - self._denoiser.latent_mean, (0, 0, 0, self._block_size - 1))
        latents[:, :, 1, :PLACEMENT_CHANNEL_COUNT] = _PLACEMENT_SCALE * torch.stack(
            [placement.origins[..., 0], placement.origins[..., 2], placement.heading.sin(), placement.heading.cos()], -1
        )
        return latents * self._denoiser.latent_scale

    def decode_placement(self, latents: Latents, first_person_tracks: Tracks | None = None) -> Tracks:
        """Return the history of the first block: the pose of the placement block `latents`, repeated for each token.

        The first person's frame is that of the last pose in `first_person_tracks`, or by default the world frame.
        """
        latents = latents / self._denoiser.latent_scale
        features = self._decode_latents(latents[:, :, :1] + self._denoiser.latent_mean)
        x, z, sine, cosine = (latents[:, :, 1, :PLACEMENT_CHANNEL_COUNT] / _PLACEMENT_SCALE).unbind(-1)
        is_partner = latents.new_tensor([0, 1])
        placement = CanonicalTransform(
            torch.atan2(sine, cosine) * is_partner,
            torch.stack([x, 0 * x, z], dim=-1) * is_partner[:, None],
            self._layout.position_channels,
        )
        tracks = placement.to_world(self._layout.features_to_tracks(features))
        if first_person_tracks is not None:
            tracks = self._compute_transform(first_person_tracks).to_world(tracks)
        return tracks.repeat(1, 1, self._block_size, 1)

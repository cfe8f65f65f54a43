"""The training objectives of the two stages. Each maps a batch to a dictionary of loss terms."""

import torch
import torch.nn.functional as F
from jaxtyping import Bool, Float
from torch import Tensor, nn

from dhvae.config import LossConfig
from dhvae.denoiser import Condition, Denoiser
from dhvae.layers import HiddenStates
from dhvae.vae import Clips, Latents, Lengths, Vae
from hhi_core.features import Layout, Normalizer
from hhi_core.learning import TextFeatures
from hhi_core.losses import compute_joint_errors
from hhi_core.nn import add_noise, make_length_mask


def sample_triplet_shifts(
    has_contact: Bool[Tensor, " batch"], config: LossConfig, generator: torch.Generator
) -> Float[Tensor, "batch 2 3"]:
    """Sample the second person's shifts in metres: within 1 standard deviation (positive), and 1.5 to 3 (negative)."""
    scale = torch.where(has_contact, config.contact_shift, config.free_shift).double()[:, None]

    def sample_truncated_normal(lower_bound: Tensor, upper_bound: Tensor) -> Tensor:
        quantiles = torch.rand(len(has_contact), 2, generator=generator, dtype=torch.float64)
        return torch.special.ndtri(torch.special.ndtr(lower_bound).lerp(torch.special.ndtr(upper_bound), quantiles))

    signs = torch.randint(2, (len(has_contact), 2), generator=generator) * 2 - 1
    positive_offsets = sample_truncated_normal(-scale, scale)
    negative_offsets = signs * sample_truncated_normal(1.5 * scale, 3 * scale)
    offsets = torch.stack([positive_offsets, negative_offsets], dim=1)
    shifts = torch.zeros(len(has_contact), 2, 3)
    shifts[..., ["xyz".index(axis) for axis in config.shift_axes]] = offsets.float()
    return shifts


class VaeObjective(nn.Module):
    """The reconstruction, KL and triplet losses of the VAE.

    A batch holds `clips`, `lengths`, `noise`, the normalised `shifts` of the positions, and `weights`. Errors are
    averaged over all valid frames, so a clip's weight is its length divided by the full batch's mean length.
    """

    def __init__(self, vae: Vae, normalizer: Normalizer, layout: Layout, config: LossConfig) -> None:
        super().__init__()
        self.vae = vae
        self.normalizer = normalizer
        self.layout = layout
        self.config = config
        self.uses_triplets = config.triplet > 0 and "interaction" in vae.config.roles

    def forward(self, batch: dict[str, Tensor]) -> dict[str, Tensor]:
        """Return each loss term for `batch`, and their weighted sum under the key `loss`."""
        clips = batch["clips"]
        encoder = self.vae.encoder
        frame_count = clips.shape[2]
        lengths = None if self.vae.config.fixed_frames else batch["lengths"]
        streams = [encoder.encode_stream(clips, lengths, index) for index in range(encoder.stream_count)]
        posterior = encoder.compute_posterior(streams, clips, lengths)
        latents = posterior.sample(batch["noise"]) + batch.get("latent_perturbation", 0)
        residual = self.vae.decoder(latents, lengths, frame_count=frame_count) - clips
        clip_weights = batch["weights"] / batch["lengths"] / len(clips)
        frame_weights = make_length_mask(batch["lengths"], frame_count) * clip_weights[:, None]

        losses = {
            name: (frame_errors.mean(1) * frame_weights[:, -frame_errors.shape[2] :]).sum()
            for name, frame_errors in self._compute_frame_errors(residual, clips)
        }
        mean, log_variance = posterior
        losses["kl"] = 0.5 * (mean.square() + log_variance.exp() - 1 - log_variance).mean()
        if self.uses_triplets:
            positive_embeddings, negative_embeddings = self._encode_shifted_clips(
                clips, batch["shifts"], streams[0], lengths
            ).chunk(2)
            anchor = mean[:, self.vae.config.get_role_slice("interaction")]
            losses["triplet"] = F.triplet_margin_loss(
                anchor, positive_embeddings, negative_embeddings, self.config.margin
            )
        weighted_losses = [
            loss * getattr(self.config, name) for name, loss in losses.items() if name != "reconstruction"
        ]
        return {"loss": sum(weighted_losses, losses["reconstruction"]), **losses}

    def _encode_shifted_clips(
        self, clips: Clips, shifts: Float[Tensor, "batch 2 positions"], stream_a: HiddenStates, lengths: Lengths
    ) -> Float[Tensor, "2*batch tokens width"]:
        """Return the interaction latent's means for the positive clips, followed by those for the negative clips.

        The first person is the same in all three clips of a triplet, so `stream_a` is reused.
        """
        encoder = self.vae.encoder
        channels = self.layout.position_channels
        feature_shifts = F.pad(shifts, (channels.start, self.layout.feature_dim - channels.stop)).transpose(0, 1)
        shifted_clips = (clips[:, 1] + feature_shifts[:, :, None]).flatten(0, 1)[:, None].expand(-1, 2, -1, -1)
        repeated_lengths = None if lengths is None else lengths.repeat(2)
        repeated_stream_a = stream_a.repeat(2, 1, 1)
        stream_b = encoder.encode_stream(shifted_clips, repeated_lengths, 1)
        moments = encoder.encode_interaction(repeated_stream_a, stream_b, repeated_lengths, clips.shape[2])
        return moments[:, : self.vae.config.tokens].float()

    def _compute_frame_errors(self, residual: Clips, clips: Clips) -> list[tuple[str, Float[Tensor, "batch 2 frames"]]]:
        """Return the name and per-frame errors of each term, where `residual` is the reconstruction minus `clips`."""
        errors = [("reconstruction", residual.abs().mean(-1))]
        config = self.config
        has_joints = self.layout.rest_joints is None
        if has_joints:
            errors.append(("joint", residual[..., self.layout.position_channels].abs().mean(-1)))
        if config.pose or config.step or config.foot_step or not has_joints:
            target_joints = self.layout.compute_joints(self.normalizer.denormalize(clips))
            predicted_joints = self.layout.compute_joints(self.normalizer.denormalize(clips + residual))
            joint_errors = compute_joint_errors(predicted_joints, target_joints)
            errors += [(name, error) for name, error in joint_errors.items() if name != "joint" or not has_joints]
        return errors


class DenoiserObjective(nn.Module):
    """The diffusion loss of the denoiser.

    A batch holds `latents`, `noise`, the timesteps (`steps`) with their ᾱ (`alpha_cumprod`), and the token embeddings
    (`text`) with the index of the pooled token (`pooled_index`).
    """

    def __init__(self, denoiser: Denoiser) -> None:
        super().__init__()
        self.denoiser = denoiser

    def forward(self, batch: dict[str, Tensor]) -> dict[str, Tensor]:
        """Return the diffusion loss for `batch` under the key `loss`."""
        condition = self.denoiser.text_head(TextFeatures(batch["text"], batch["pooled_index"]))
        loss = self.compute_loss(batch["latents"], batch["noise"], batch["steps"], batch["alpha_cumprod"], condition)
        return {"loss": loss}

    def compute_loss(
        self, latents: Latents, noise: Latents, timesteps: Tensor, alpha_cumprod: Tensor, condition: Condition
    ) -> Tensor:
        """Return the error of the prediction for the unscaled `latents`, noised to `alpha_cumprod`."""
        clean_latents = latents * self.denoiser.token_scales
        prediction = self.denoiser(add_noise(clean_latents, noise, alpha_cumprod), timesteps, condition)
        target = noise if self.denoiser.config.prediction == "noise" else clean_latents
        if self.denoiser.config.penalty == "squared":
            return F.mse_loss(prediction.float(), target)
        role_errors = (prediction.float() - target).unflatten(1, (-1, self.denoiser.tokens_per_segment))
        return role_errors.square().mean(dim=(2, 3)).sqrt().mean()

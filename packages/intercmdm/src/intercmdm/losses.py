"""The training objectives of the two stages. Each maps a batch to a dictionary of loss terms."""

import math

import torch
import torch.nn.functional as F
from jaxtyping import Float
from torch import Tensor, nn

from hhi_core.features import Layout, Normalizer
from hhi_core.learning import TextFeatures
from hhi_core.losses import compute_joint_errors, compute_masked_mean
from hhi_core.motion import FOOT_JOINTS
from hhi_core.nn import make_length_mask
from hhi_core.training import Batch, PooledObjective
from intercmdm.config import FRAMES_PER_TOKEN, PLACEMENT_CHANNEL_COUNT, BlockLossConfig, LossConfig
from intercmdm.denoiser import Denoiser, Latents, get_previous_blocks
from intercmdm.masks import AttentionMask, apply_length_mask, make_teacher_forcing_mask
from intercmdm.model import Model
from intercmdm.vae import Vae

_MIN_LOG_STD = -6


def compute_gaussian_nll(mean_squared_error: Tensor) -> Tensor:
    """Return the per-element Gaussian negative log-likelihood for `mean_squared_error`.

    The standard deviation is the maximum-likelihood estimate, with a soft lower bound of exp(`_MIN_LOG_STD`).
    """
    log_std = _MIN_LOG_STD + F.softplus(0.5 * mean_squared_error.log() - _MIN_LOG_STD)
    return 0.5 * mean_squared_error * (-2 * log_std).exp() + log_std + 0.5 * math.log(2 * math.pi)


class VaeObjective(PooledObjective):
    """The reconstruction, joint and KL losses of the VAE.

    A batch holds normalised single-person `windows`, their `lengths`, the posterior's `noise`, and a perturbation of
    the latents (`latent_perturbation`) that is scaled by `config.latent_noise`.
    """

    def __init__(self, vae: Vae, normalizer: Normalizer, layout: Layout, config: LossConfig) -> None:
        super().__init__()
        self.vae = vae
        self.normalizer = normalizer
        self.layout = layout
        self.config = config

    def compute_clip_outputs(self, batch: Batch) -> Batch:
        """Return the per-frame errors, the KL divergence and the length of each window in `batch`."""
        windows = batch["windows"]
        config = self.config
        mean, log_variance = posterior = self.vae.encoder(windows)
        reconstruction = self.vae.decoder(
            posterior.sample(batch["noise"]) + config.latent_noise * batch["latent_perturbation"]
        )
        residual = reconstruction - windows
        errors = {
            "reconstruction": (residual.square() if config.reconstruction == "gaussian" else residual.abs()).mean(-1)
        }
        if config.joint or config.pose or config.step or config.foot_step:
            errors |= compute_joint_errors(
                *(
                    self.layout.compute_joints(self.normalizer.denormalize(features))
                    for features in (reconstruction, windows)
                )
            )
        kl = 0.5 * (mean.square() + log_variance.exp() - 1 - log_variance).flatten(1).sum(dim=1)
        return errors | {"kl": kl, "lengths": batch["lengths"]}

    def reduce_losses(self, clip_outputs: Batch) -> Batch:
        """Average `clip_outputs` over valid frames. Return each term, and their weighted sum under the key `loss`."""
        config = self.config
        frame_count = clip_outputs["reconstruction"].shape[1]
        kl = clip_outputs["kl"].mean()
        length_mask = make_length_mask(clip_outputs["lengths"], frame_count)
        error_names = [name for name in clip_outputs if name not in ("kl", "lengths")]
        losses = {
            name: compute_masked_mean(clip_outputs[name], length_mask[:, -clip_outputs[name].shape[1] :])
            for name in error_names
        }
        if config.reconstruction == "gaussian":
            losses["reconstruction"] = compute_gaussian_nll(losses["reconstruction"])
        element_loss = sum(
            loss * (1 if name == "reconstruction" else getattr(config, name)) for name, loss in losses.items()
        )
        return {"loss": element_loss * (frame_count * self.layout.feature_dim) + config.kl * kl, **losses, "kl": kl}


def _add_flow_noise(latents: Latents, noise: Latents, times: Float[Tensor, "batch 2 blocks"]) -> Latents:
    return noise.lerp(latents, times.repeat_interleave(latents.shape[2] // times.shape[2], dim=2)[..., None])


class DenoiserObjective(nn.Module):
    """The flow-matching loss of the denoiser.

    A batch holds scaled `latents`, their `lengths`, `noise`, flow `times`, the token embeddings (`text`) with the index
    of the pooled token (`pooled_index`), and the attention mask (`attention_mask`). Tokens before the indices in
    `first_target_indices` are only context, and `mean_count` is the mean number of target tokens per clip.
    Teacher forcing adds `past_noise`.
    """

    def __init__(self, denoiser: Denoiser) -> None:
        super().__init__()
        self.denoiser = denoiser

    def forward(self, batch: Batch) -> Batch:
        """Return the mean squared error over the target tokens of `batch` under the key `loss`."""
        latents = batch["latents"]
        noise = batch["noise"]
        times = batch["times"]
        config = self.denoiser.config
        token_count = latents.shape[2]
        input_pos = torch.arange(latents.shape[2], device=latents.device)
        loss_mask = (input_pos >= batch["first_target_indices"][:, None]) & (input_pos < batch["lengths"][:, None])
        input_latents = _add_flow_noise(latents, noise, times)
        attention_mask = apply_length_mask(batch["attention_mask"], batch["lengths"])
        previous_blocks = get_previous_blocks(latents + batch.get("past_noise", 0), config.block)
        if "past_noise" in batch:
            context_latents = previous_blocks[:, :, config.block :]
            input_latents = torch.cat([context_latents, input_latents], dim=2)
            previous_blocks = torch.cat([previous_blocks[:, :, : -config.block], previous_blocks], dim=2)
            times = torch.cat([torch.ones_like(times[..., 1:]), times], dim=2)
            input_pos = torch.cat([input_pos[: -config.block], input_pos])
            attention_mask = make_teacher_forcing_mask(attention_mask, config.block)
        text_kv, text_mask = self.denoiser.compute_text_kv(TextFeatures(batch["text"], batch["pooled_index"]))
        modulations = self.denoiser.compute_modulations(times)
        model_output = self.denoiser(
            input_latents, input_pos, modulations, text_kv, text_mask, attention_mask, previous_blocks
        )
        prediction = model_output[:, :, -token_count:]
        target = latents - noise if config.prediction == "velocity" else latents
        errors = (prediction - target).square().mean(dim=(1, 3))
        # `mean_count` is from the full batch, so that micro-batch losses average to the full batch's loss.
        return {"loss": ((errors * loss_mask).sum(dim=1) / batch["mean_count"]).mean()}


def predict_block(
    denoiser: Denoiser,
    latents: Latents,
    noise: Latents,
    times: Float[Tensor, "batch 2 1"],
    context: Float[Tensor, "batch 2 1 channels"],
    text: TextFeatures,
    attention_mask: AttentionMask,
) -> Latents:
    """Return the egocentric `denoiser`'s prediction of the block `latents` from its mixture with `noise` at `times`."""
    return denoiser(
        _add_flow_noise(latents, noise, times),
        torch.arange(latents.shape[2], device=latents.device),
        denoiser.compute_modulations(times),
        *denoiser.compute_text_kv(text),
        attention_mask,
        context,
    )


class EgocentricObjective(nn.Module):
    """The loss of an egocentric denoiser: a pseudo-Huber error of the latents, and displacement errors in metres.

    A batch holds one block of `latents`, with the arguments of `predict_block`, the mask of its `foot_contacts`, and
    whether it `is_placement`.
    """

    def __init__(self, model: Model, config: BlockLossConfig) -> None:
        super().__init__()
        self.config = config
        assert model.denoiser is not None
        self.denoiser = model.denoiser
        with torch.no_grad():
            # The decoder is linear, so the joint errors are a fixed linear function of the latent errors.
            latent_count = model.config.vae.latent
            basis = torch.eye(latent_count + 1, latent_count, device=model.normalizer.std.device)[:, None]
            joints = model.layout.compute_joints(model.normalizer.denormalize(model.vae.decoder(basis)))
        self.joint_basis = nn.Buffer((joints[:-1] - joints[-1]).flatten(1), persistent=False)

    def forward(self, batch: Batch) -> Batch:
        """Return each loss term of `batch`, and their weighted sum under the key `loss`."""
        latents = batch["latents"]
        text = TextFeatures(batch["text"], batch["pooled_index"])
        prediction = predict_block(
            self.denoiser, latents, batch["noise"], batch["times"], batch["context"], text, batch["attention_mask"]
        )
        with torch.autocast(latents.device.type, enabled=False):
            # The sampler ignores the prediction for a clean actor.
            errors = (prediction - latents) * (batch["times"] < 1)[..., None] / self.denoiser.latent_scale
            weights = torch.ones_like(errors)
            placement_weights = torch.where(batch["is_placement"], self.config.placement, 1.0)
            weights[:, :, 1, :PLACEMENT_CHANNEL_COUNT] = placement_weights[:, None, None]
            errors = errors * weights
            latent_loss = ((errors.square().mean(dim=(2, 3)) + self.config.delta**2).sqrt() - self.config.delta).mean()
            motion_errors = errors * ~batch["is_placement"][:, None, None, None]
            joint_errors = (motion_errors @ self.joint_basis).view(
                len(errors), 2, errors.shape[2] * FRAMES_PER_TOKEN, -1
            )
            # The frame before the block is given, so it has no error.
            step_errors = joint_errors.diff(dim=2, prepend=torch.zeros_like(joint_errors[:, :, :1])).abs()
            foot_errors = step_errors.unflatten(-1, (-1, 3))[..., FOOT_JOINTS, :] * batch["foot_contacts"][..., None]
        step_loss = step_errors.mean()
        foot_step_loss = foot_errors.mean()
        return {
            "loss": latent_loss + self.config.step * step_loss + self.config.foot_step * foot_step_loss,
            "latent": latent_loss,
            "step": step_loss,
            "foot_step": foot_step_loss,
        }

"""Steer DHVAE towards constraints: the best of several seeds, then its noise, and then its latents are optimised."""

from collections.abc import Callable
from functools import partial

import torch
import torch.nn.functional as F
from einops import rearrange
from jaxtyping import Float
from torch import Tensor

from dhvae.denoiser import Condition
from dhvae.model import Model
from dhvae.sampler import iter_ddim_steps
from dhvae.vae import Latents
from hhi_core.constraints import ConstraintSet, Guide, Points, StageErrors, SteeringStage, select_candidate, steer
from hhi_core.learning import require_denoiser

CANDIDATE_COUNT = 16
_DIFFERENTIABLE_STEP_COUNT = 4
# Noise that moves further from its start meets the constraints better, but no longer gives the prompt's action.
_NOISE_STAGE = SteeringStage(iterations=10, learning_rate=0.04, anchor_weight=0.3)
_LATENT_STAGE = SteeringStage(iterations=20, anchor_weight=0.01)


def _decode_joints(model: Model, frame_count: int, latents: Latents) -> Points:
    """Return the body joints of `latents`, linearly resampled to `frame_count` frames."""
    features = model.vae.decoder(latents, frame_count=model.config.vae.get_input_frame_count(frame_count))
    joints = model.layout.compute_joints(model.normalizer.denormalize(features))
    signals = rearrange(joints, "batch people frames joints xyz -> batch (people joints xyz) frames")
    signals = F.interpolate(signals, frame_count, mode="linear", align_corners=True)
    return rearrange(signals, "batch (people joints xyz) frames -> batch people frames joints xyz", people=2, xyz=3)


@torch.no_grad()
def steer_latents(
    model: Model,
    noise: Latents,
    candidates: Latents,
    condition: Float[Tensor, "1 condition"],
    null_condition: Condition,
    guidance_scale: float,
    constraints: ConstraintSet,
    plan_guide: Callable[[Latents], Guide],
) -> tuple[Latents, StageErrors]:
    """Return the latents of one clip near `constraints`, and its errors after the placement and the noise stage.

    `candidates` are the full sampler's results for `noise`. `plan_guide` returns the guide of a clip's latents.
    """
    denoiser = require_denoiser(model.denoiser)
    decode_joints = partial(_decode_joints, model, constraints.frame_count)

    def sample_in_few_steps(initial_noise: Latents) -> Latents:
        *_, scaled_latents = iter_ddim_steps(
            denoiser,
            initial_noise,
            condition.float(),
            null_condition.float(),
            step_count=_DIFFERENTIABLE_STEP_COUNT,
            guidance_scale=guidance_scale,
        )
        return scaled_latents / denoiser.token_scales

    def compute_errors(latents: Latents) -> list[float]:
        return constraints.compute_errors(constraints.place(decode_joints(latents)))[0].tolist()

    index = select_candidate(decode_joints(candidates), constraints)
    noise, latents = noise[[index]], candidates[[index]].clone()
    stage_errors = {"placement": compute_errors(latents)}

    # The few-step sampler only supplies the change, so that the first iterate is the full sampler's clip.
    residual = latents - sample_in_few_steps(noise)
    noise = steer(noise, lambda noise: decode_joints(sample_in_few_steps(noise) + residual), constraints, _NOISE_STAGE)
    latents = sample_in_few_steps(noise) + residual
    stage_errors["noise"] = compute_errors(latents)

    # A model of little data maps all noise to a few modes. The decoder spans the motion between and around them.
    # Sparse constraints would be met by leaning the body, so the latents follow a plan for every joint.
    guide = plan_guide(latents)
    scale = latents.std()
    latents = scale * steer(latents / scale, lambda latents: decode_joints(scale * latents), guide, _LATENT_STAGE)
    return latents, stage_errors

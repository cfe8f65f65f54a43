"""The cosine noise schedule, and its two solvers with classifier-free guidance."""

import math
from collections.abc import Callable
from functools import cache

import numpy as np
import torch
import torch.nn.functional as F
from jaxtyping import Float, Int
from torch import Tensor

from hhi_core.nn import apply_guidance, compute_ddim_step, make_length_mask
from interact_hoi.config import DIFFUSION_STEP_COUNT, SamplingConfig
from interact_hoi.generator.denoiser import Condition, Denoiser, KnownMotion
from interact_hoi.generator.state import State

OFFICIAL_GUIDANCE_STEP = 50
CONSTRAINT_STEPS = 500, 200, 0


@cache
def compute_alphas_cumprod() -> Float[Tensor, " 1000"]:
    """Return ᾱ at each training timestep, in float64."""
    times = torch.linspace(0, 1, DIFFUSION_STEP_COUNT + 1, dtype=torch.float64)
    cosine_schedule = ((times + 0.008) / 1.008 * math.pi / 2).cos().square()
    return (cosine_schedule[1:] / cosine_schedule[:-1]).clamp(min=0.001).cumprod(0)


def make_timesteps(step_count: int) -> list[int]:
    """Return `step_count` evenly spaced timesteps in descending order, from 999 to 0."""
    return np.linspace(DIFFUSION_STEP_COUNT - 1, 0, step_count).round().astype(int).tolist()


def compute_reverse_step(
    clean_state: State, noisy_state: State, timestep: int, next_timestep: int, *, is_ancestral: bool
) -> tuple[State, float]:
    """Return the mean and variance of the state at `next_timestep`, which is -1 for the final step.

    The variance is zero unless `is_ancestral` is set.
    """
    alphas_cumprod = compute_alphas_cumprod()
    next_alpha_cumprod = float(alphas_cumprod[next_timestep]) if next_timestep >= 0 else 1.0
    return compute_ddim_step(
        clean_state, noisy_state, float(alphas_cumprod[timestep]), next_alpha_cumprod, is_ancestral=is_ancestral
    )


def predict_clean_state(
    denoiser: Denoiser,
    noisy_state: State,
    timestep: Int[Tensor, " batch"],
    condition: Condition,
    null_condition: Condition,
    *known_tensors: Tensor,
    guidance_scale: float,
) -> State:
    """Predict the clean state with classifier-free guidance at scale `guidance_scale`.

    Both branches run as one batch, with no device synchronisation, so that a CUDA graph can capture the call.
    """
    if guidance_scale == 1:
        return denoiser(noisy_state, timestep, condition, KnownMotion(*known_tensors))
    noisy_state, timestep, *repeated_tensors = (
        torch.cat([tensor, tensor]) for tensor in (noisy_state, timestep, *known_tensors)
    )
    unconditional_state, conditional_state = denoiser(
        noisy_state, timestep, torch.cat([null_condition, condition]), KnownMotion(*repeated_tensors)
    ).chunk(2)
    return apply_guidance(conditional_state, unconditional_state, guidance_scale)


def apply_low_pass_filter(state: State, lengths: Int[Tensor, " batch"]) -> State:
    """Filter `state` along time with (-1, 4, 10, 4, -1) / 16, preserving linear motion, also at clip boundaries."""
    interior_mask = make_length_mask(lengths, state.shape[1])[:, 2:]
    return state - F.pad(state.diff(n=2, dim=1) * interior_mask[..., None], (0, 0, 2, 2)).diff(n=2, dim=1) / 16


def sample_state(
    denoise: Callable[[State, Int[Tensor, " batch"]], State],
    sample_noise: Callable[[], State],
    config: SamplingConfig,
    apply_contact_guidance: Callable[[State], State],
    apply_constraint_guidance: Callable[[State], State] | None = None,
) -> State:
    """Run the reverse diffusion process from `sample_noise()` and return the final state.

    With `config.contact="field"`, `apply_contact_guidance` is applied to the clean estimates in the second half of the
    process. With "official", it is applied once, to the posterior mean at the timestep nearest to 50.
    `apply_constraint_guidance` is applied to the clean estimates at the timesteps nearest to `CONSTRAINT_STEPS`.
    """
    timesteps = make_timesteps(config.steps)
    state = sample_noise()
    guidance_timestep, *constraint_timesteps = (
        timesteps[np.abs(np.subtract(timesteps, step)).argmin()] for step in (OFFICIAL_GUIDANCE_STEP, *CONSTRAINT_STEPS)
    )
    for timestep, next_timestep in zip(timesteps, [*timesteps[1:], -1], strict=True):
        clean_state = denoise(state, torch.full((len(state),), timestep, device=state.device))
        if config.contact == "field" and next_timestep < DIFFUSION_STEP_COUNT // 2:
            clean_state = apply_contact_guidance(clean_state)
        if apply_constraint_guidance is not None and timestep in constraint_timesteps:
            clean_state = apply_constraint_guidance(clean_state)
        state, variance = compute_reverse_step(
            clean_state, state, timestep, next_timestep, is_ancestral=config.solver == "ancestral"
        )
        if config.contact == "official" and timestep == guidance_timestep:
            state = apply_contact_guidance(state)
        if variance:
            state = state + math.sqrt(variance) * sample_noise()
    return state

"""Block-wise denoising of a window: Euler steps of a flow, with guidance and a KV cache of finished blocks."""

from collections import defaultdict
from collections.abc import Callable, Generator, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from functools import lru_cache, partial

import torch
import torch.nn.functional as F
from jaxtyping import Float, Int
from torch import Tensor

from hhi_core.learning import TextFeatures
from hhi_core.nn import apply_guidance
from hhi_core.runtime import GraphedFunction, autocast, pad_batch, round_up_to_power_of_two, uses_cuda_graphs
from intercmdm.config import SamplingConfig
from intercmdm.denoiser import (
    Denoiser,
    KVCache,
    Latents,
    Modulations,
    NullOutputs,
    TextKV,
    TextMask,
    get_previous_blocks,
)
from intercmdm.masks import AttentionMask, MaskSpec, apply_length_mask

_MIN_TEXT_TOKENS = 16
"""With CUDA graphs, prompts are padded to a power of two of at least this length, which limits the graph count."""


@dataclass(frozen=True)
class Condition:
    """The text condition: every layer's cross-attention keys and values, and their mask."""

    text_kv: TextKV
    text_mask: TextMask


@dataclass(frozen=True)
class _WindowSchedule:
    """The progress of a window at each denoiser call. Index 0 of the counts is the state before the first call."""

    step_counts: Int[Tensor, "calls+1 blocks"]
    """The Euler steps that each block has completed."""
    step_sizes: Float[Tensor, "calls tokens 1"]
    finished_token_counts: list[int]
    started_token_counts: list[int]


def compute_step_schedule(sampling: SamplingConfig, block_count: int) -> Int[Tensor, "calls+1 blocks"]:
    """Return the Euler steps that each of `block_count` blocks has completed, before each call and after the last."""
    delay = {"pyramid": sampling.delay, "autoregressive": sampling.steps, "full-sequence": 0}[sampling.schedule]
    delays = (torch.arange(block_count, dtype=torch.float64) * min(delay, sampling.steps)).long()
    return (torch.arange(sampling.steps + int(delays[-1]) + 1)[:, None] - delays).clamp(0, sampling.steps)


@torch.inference_mode()
def _run_denoiser(
    denoiser: Denoiser,
    null_outputs: NullOutputs,
    kv_cache: KVCache | None,
    latents: Latents,
    input_pos: Tensor,
    modulations: Modulations,
    text_kv: TextKV,
    text_mask: TextMask,
    attention_mask: AttentionMask,
    previous_blocks: Latents,
    *,
    is_guided: bool,
) -> Latents:
    """Return the prediction for `latents`. If `is_guided`, the second half of the batch is unconditional."""
    noisy_latents = latents.repeat(1 + is_guided, 1, 1, 1)
    previous_blocks = previous_blocks.repeat(1 + is_guided, 1, 1, 1)
    return denoiser(
        noisy_latents,
        input_pos,
        modulations,
        text_kv,
        text_mask,
        attention_mask,
        previous_blocks,
        kv_cache,
        null_outputs if is_guided else None,
    )


def _compute_modulation_table(
    denoiser: Denoiser, dtype: torch.dtype, step_count: int, is_first_person_fixed: bool
) -> Modulations:
    """Return the modulations at the `step_count + 1` flow times, which index the blocks axis."""
    times = torch.arange(step_count + 1, device=denoiser.latent_mean.device) / step_count
    with autocast(times.device, dtype):
        return denoiser.compute_modulations(
            torch.stack([torch.ones_like(times) if is_first_person_fixed else times, times])[None]
        )


class Sampler:
    """A block-wise Euler sampler that reuses KV caches and CUDA graphs across requests."""

    def __init__(self, denoiser: Denoiser, dtype: torch.dtype = torch.float32, *, use_kv_cache: bool = True) -> None:
        """Wrap `denoiser` to run in `dtype`. If `use_kv_cache` is false, every call computes the whole window."""
        self.denoiser = denoiser
        self.config = denoiser.config
        self.dtype = dtype
        self._use_kv_cache = use_kv_cache
        self.device = denoiser.latent_mean.device
        with torch.no_grad(), autocast(self.device, dtype):
            self._run_denoiser = partial(_run_denoiser, denoiser, denoiser.compute_null_outputs())
        self._uncached_predictor = GraphedFunction(partial(self._run_denoiser, None))
        self._get_modulation_table = lru_cache(4)(partial(_compute_modulation_table, denoiser, dtype))
        self._predictor_pools: defaultdict[int, list[tuple[KVCache, GraphedFunction]]] = defaultdict(list)

    def build_condition(self, text: TextFeatures) -> Condition:
        """Return the condition for `text`. With CUDA graphs, its batch and token axes are padded."""
        token_embeddings = pad_batch(text.token_embeddings)
        pooled_index = pad_batch(text.pooled_index)
        if uses_cuda_graphs(self.device) and (token_count := token_embeddings.shape[1]) > 1:
            padded_token_count = max(_MIN_TEXT_TOKENS, round_up_to_power_of_two(token_count))
            token_embeddings = F.pad(token_embeddings, (0, 0, 0, padded_token_count - token_count))
        with autocast(self.device, self.dtype):
            return Condition(*self.denoiser.compute_text_kv(TextFeatures(token_embeddings, pooled_index)))

    @contextmanager
    def _acquire_predictor(self, batch_size: int, *, use_kv_cache: bool) -> Generator[GraphedFunction]:
        """Yield a denoiser callable, with an exclusive KV cache if `use_kv_cache`.

        A CUDA graph is bound to its cache's memory, so the two are returned to the pool together.
        """
        if not use_kv_cache:
            yield self._uncached_predictor
            return
        if pool := self._predictor_pools[batch_size]:
            kv_cache, predictor = pool.pop()
            kv_cache.zero_()
        else:
            kv_cache = self.denoiser.allocate_kv_cache(batch_size, self.dtype)
            predictor = GraphedFunction(partial(self._run_denoiser, kv_cache))
        try:
            yield predictor
        finally:
            if uses_cuda_graphs(self.device):
                pool.append((kv_cache, predictor))

    def _build_schedule(
        self, sampling: SamplingConfig, clean_token_count: int, token_count: int, padded_token_count: int
    ) -> _WindowSchedule:
        """Return the schedule of a window whose clean blocks are already finished and whose padding never starts."""
        block_size = self.config.block
        step_counts = compute_step_schedule(sampling, (token_count - clean_token_count) // block_size)
        step_counts = F.pad(step_counts, (clean_token_count // block_size, 0), value=sampling.steps)
        step_counts = F.pad(step_counts, (0, (padded_token_count - token_count) // block_size))
        # A step covers 1 / steps of a velocity, or 1 / (remaining steps) of the distance to a predicted sample.
        is_velocity = self.config.prediction == "velocity"
        divisor = sampling.steps if is_velocity else (sampling.steps - step_counts[:-1]).clamp(min=1)
        step_sizes = (step_counts.diff(dim=0) / divisor).repeat_interleave(block_size, dim=1)[..., None]
        return _WindowSchedule(
            step_counts=step_counts.to(self.device),
            step_sizes=step_sizes.to(self.device),
            finished_token_counts=(block_size * (step_counts == sampling.steps).sum(dim=1)).tolist(),
            started_token_counts=(block_size * (step_counts > 0).sum(dim=1)).tolist(),
        )

    def _can_use_kv_cache(self, mask: MaskSpec, sampling: SamplingConfig) -> bool:
        if not self._use_kv_cache or self.config.egocentric or mask.has_lookahead(self.config):
            return False
        # A CUDA graph needs fixed shapes, which a cache gives only if one block is in progress at a time.
        return not uses_cuda_graphs(self.device) or sampling.schedule == "autoregressive"

    def denoise(
        self,
        latents: Latents,
        clean_token_count: int,
        lengths: Int[Tensor, " batch"],
        condition: Condition,
        mask: MaskSpec,
        sampling: SamplingConfig,
        *,
        is_first_person_fixed: bool = False,
        context: Float[Tensor, "batch 2 1 channels"] | None = None,
        edit_prediction: Callable[[Latents], Latents] | None = None,
    ) -> Iterator[int]:
        """Denoise `latents` in place after the first `clean_token_count` tokens, yielding the finished token count.

        A finished block enters the KV cache in the next denoiser call, which receives its final latents at time 1.
        An egocentric model needs the `context` of its one block. `edit_prediction` maps each guided prediction, which
        spans the blocks in progress, to the one that the Euler step uses.
        """
        block_size = self.config.block
        batch_size, _, token_count, _ = latents.shape
        has_fixed_shapes = uses_cuda_graphs(self.device)
        is_guided = sampling.guidance != 1
        use_kv_cache = self._can_use_kv_cache(mask, sampling)
        # A CUDA graph takes a full batch and window. The mask hides the padding and the unwritten cache slots.
        padded_token_count = self.config.window if has_fixed_shapes and context is None else token_count
        state = F.pad(pad_batch(latents), (0, 0, 0, padded_token_count - token_count))
        attention_mask = apply_length_mask(
            mask.build_attention_mask(self.config, padded_token_count).to(self.device),
            pad_batch(lengths.clamp(max=token_count)).repeat(1 + is_guided),
        )
        schedule = self._build_schedule(sampling, clean_token_count, token_count, padded_token_count)
        finished_counts = schedule.finished_token_counts
        modulation_table = self._get_modulation_table(sampling.steps, is_first_person_fixed)
        input_pos = torch.arange(padded_token_count, device=self.device)
        generated_people = slice(int(is_first_person_fixed), 2)
        start = 0
        with self._acquire_predictor(len(attention_mask), use_kv_cache=use_kv_cache) as predictor:
            step_predictor = predictor.select_callable(len(schedule.step_sizes))
            for call_index, step_sizes in enumerate(schedule.step_sizes):
                stop = schedule.started_token_counts[call_index + 1] if use_kv_cache else padded_token_count
                span = slice(start, stop)
                step_counts = schedule.step_counts[call_index, start // block_size : stop // block_size]
                inputs = (
                    state[:, :, span],
                    input_pos[span],
                    modulation_table[:, :, :, step_counts],
                    condition.text_kv,
                    condition.text_mask,
                    attention_mask[:, span, :, : padded_token_count if has_fixed_shapes else stop],
                    get_previous_blocks(state, block_size)[:, :, span] if context is None else pad_batch(context),
                )
                # The prefill runs once per window and has any length, so it is not captured.
                is_prefill = use_kv_cache and stop - start > 2 * block_size
                with autocast(self.device, self.dtype):
                    model_output = (predictor.function if is_prefill else step_predictor)(*inputs, is_guided=is_guided)
                if is_guided:
                    model_output = apply_guidance(*model_output.chunk(2), scale=sampling.guidance)
                if edit_prediction is not None:
                    model_output = pad_batch(edit_prediction(model_output[:batch_size].clone()).detach())
                direction = model_output - state[:, :, span] if self.config.prediction == "sample" else model_output
                state[:, generated_people, span] += step_sizes[span] * direction[:, generated_people]
                start = finished_counts[call_index] if use_kv_cache else 0
                if finished_counts[call_index + 1] > finished_counts[call_index]:
                    latents.copy_(state[:batch_size, :, :token_count])
                    yield finished_counts[call_index + 1]

"""Attention masks between the two people. Tokens are ordered by time, then by person."""

from dataclasses import dataclass

import torch
from einops import rearrange
from jaxtyping import Bool, Int
from torch import Tensor

from hhi_core.nn import make_length_mask
from intercmdm.config import DenoiserConfig, Mode

AttentionMask = Bool[Tensor, "*batch queries people keys people"]


@dataclass(frozen=True)
class MaskSpec:
    """The parameters of an attention mask. `lag` is in tokens, and applies to the leader-follower mode."""

    mode: Mode = "simultaneous"
    lag: int = 3
    reactor_index: int = 1
    """The index of the reactor in the reactive mode. In the leader-follower mode, person 0 is always the leader."""
    is_causal: bool = False
    """Whether to use the variant of the mode that never attends to a later block."""

    def has_lookahead(self, config: DenoiserConfig) -> bool:
        """Return whether any token attends to a later block in a denoiser with `config`."""
        is_mode_noncausal = (
            self.mode in ("reactive", "leader-follower") and config.attention == "released" and not self.is_causal
        )
        return is_mode_noncausal or config.attention == "bidirectional"

    def get_partner_visibility(self) -> Bool[Tensor, " people"]:
        """Return whether each person attends to the earlier blocks of their partner."""
        return torch.tensor([self.mode in ("simultaneous", "reactive"), self.mode != "independent"])

    def get_actor_mask(self) -> Bool[Tensor, " people"]:
        """Return whether each person is the actor of the reactive mode."""
        return torch.tensor([self.mode == "reactive" and self.reactor_index != index for index in (0, 1)])

    def build_attention_mask(self, config: DenoiserConfig, token_count: int) -> AttentionMask:
        """Return the mask for `token_count` tokens per person, True where a query may attend to a key."""
        positions = torch.arange(token_count)
        block_offsets = positions // config.block - positions[:, None] // config.block
        attention_mask = (block_offsets <= 0).repeat(2, 2, 1, 1)
        if config.attention == "bidirectional":
            attention_mask[:] = True
        elif self.mode == "independent":
            attention_mask[0, 1] = attention_mask[1, 0] = False
        elif self.mode == "leader-follower":
            attention_mask[0, 1] = False
            is_within_lag = (positions - positions[:, None]).abs() < self.lag
            attention_mask[1, 0] = is_within_lag & ((block_offsets <= 0) | self.has_lookahead(config))
        elif self.mode == "reactive" and self.has_lookahead(config):
            attention_mask[:, 1 - self.reactor_index] = True
        elif self.mode == "reactive":
            # Within a block, the reactor attends to the actor, but the actor does not attend to the reactor.
            attention_mask[1 - self.reactor_index, self.reactor_index] = block_offsets < 0
        return rearrange(attention_mask, "query_people key_people queries keys -> queries query_people keys key_people")


def apply_length_mask(attention_mask: AttentionMask, lengths: Int[Tensor, " batch"]) -> AttentionMask:
    """Return `attention_mask` for each clip, with the keys past its entry of `lengths` masked out."""
    length_mask = make_length_mask(lengths, attention_mask.shape[-2])
    return attention_mask & length_mask[:, None, None, :, None]


def make_teacher_forcing_mask(attention_mask: AttentionMask, block_size: int) -> AttentionMask:
    """Extend `attention_mask` to a sequence of clean tokens (all but the last block) followed by the noisy tokens.

    A noisy block attends to itself and to the clean copies of earlier blocks. Clean tokens attend only to clean tokens.
    """
    block_indices = torch.arange(attention_mask.shape[-2], device=attention_mask.device) // block_size
    is_same_block = (block_indices[:, None] == block_indices)[:, None, :, None]
    clean_query_mask = torch.cat([attention_mask[..., :-block_size, :], torch.zeros_like(attention_mask)], dim=-2)
    clean_query_mask = clean_query_mask[..., :-block_size, :, :, :]
    context_key_mask = (attention_mask & ~is_same_block)[..., :-block_size, :]
    noisy_query_mask = torch.cat([context_key_mask, attention_mask & is_same_block], dim=-2)
    return torch.cat([clean_query_mask, noisy_query_mask], dim=-4)

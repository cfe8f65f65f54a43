"""Captions of the form "one person X while the other Y", whose clauses X and Y are embedded separately."""

import math

import torch
from jaxtyping import Float
from torch import Tensor

from hhi_core.motion.clauses import join_clauses, split_clauses

__all__ = ["concatenate_clause_embeddings", "join_clauses", "split_clauses"]


def concatenate_clause_embeddings(
    first_embedding: Float[Tensor, "*batch channels"], second_embedding: Float[Tensor, "*batch channels"]
) -> Float[Tensor, "*batch 2*channels"]:
    """Return the unit-length concatenation of two unit-length embeddings."""
    return torch.cat([first_embedding, second_embedding], dim=-1) * math.sqrt(0.5)

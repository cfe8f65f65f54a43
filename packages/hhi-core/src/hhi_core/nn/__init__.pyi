from .diffusion import add_noise, apply_guidance, compute_ddim_step
from .dropout import Dropout, compute_attention
from .embeddings import compute_sinusoidal_embedding, compute_sinusoidal_frequencies
from .heads import merge_heads, split_heads
from .masks import make_length_mask
from .posterior import Posterior
from .principal_components import fit_principal_components

__all__ = [
    "Dropout",
    "Posterior",
    "add_noise",
    "apply_guidance",
    "compute_attention",
    "compute_ddim_step",
    "compute_sinusoidal_embedding",
    "compute_sinusoidal_frequencies",
    "fit_principal_components",
    "make_length_mask",
    "merge_heads",
    "split_heads",
]

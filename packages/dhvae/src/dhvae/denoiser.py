"""The text head, and the AdaLN transformer that denoises the latent tokens."""

import torch
import torch.nn.functional as F
from einops import rearrange, repeat
from jaxtyping import Float, Int
from torch import Tensor, nn

from dhvae.config import DenoiserConfig, ModelConfig, TextConfig
from dhvae.layers import TransformerLayer, TransformerStack
from dhvae.vae import Latents
from hhi_core.learning import TextFeatures
from hhi_core.nn import compute_sinusoidal_embedding, merge_heads, split_heads

Condition = Float[Tensor, "*batch condition"]
Modulation = Float[Tensor, "*batch vectors width"]
"""Six vectors for each block (two gates, two scales, two shifts), then the output's scale and shift if it has any,
then an embedding of each role if `DenoiserConfig.width` is set."""


def _apply_layer_norm(x: Latents) -> Latents:
    return F.layer_norm(x, x.shape[-1:], eps=1e-6)


def _build_mlp(width: int) -> nn.Sequential:
    return nn.Sequential(nn.Linear(width, width), nn.SiLU(), nn.Linear(width, width))


class TextHead(nn.Module):
    """Trained layers on top of the frozen text encoder. As in the release, they also attend to padding tokens."""

    def __init__(self, config: TextConfig, condition_width: int) -> None:
        super().__init__()
        layer_sizes = (config.width, config.heads, config.feedforward, config.dropout)
        self.layers = TransformerStack(
            TransformerLayer("self", *layer_sizes, use_gelu=True) for _ in range(config.layers)
        )
        self.norm = nn.LayerNorm(config.width)
        self.projection = nn.Identity() if condition_width == config.width else nn.Linear(config.width, condition_width)

    def forward(self, text: TextFeatures) -> Condition:
        """Return the float32 condition vector of each element of `text`, which is the output at its summary token."""
        x = text.token_embeddings.float()
        pooled_output = text.get_pooled_embedding().float()
        for layer in self.layers:
            if layer is self.layers[-1]:
                # The last layer computes only the summary token, as no other output is used.
                queries = TextFeatures(x, text.pooled_index).get_pooled_embedding()[:, None]
                pooled_output = layer(x, queries=queries)[:, 0]
            else:
                x = layer(x)
        return self.projection(self.norm(pooled_output)).float()


class AdaLNBlock(nn.Module):
    """A pre-norm transformer block with adaptive layer normalisation and gated residual branches."""

    def __init__(self, config: DenoiserConfig, width: int) -> None:
        super().__init__()
        self.head_count = config.heads
        # The release uses a quarter of the usual logit scale.
        self.logit_scale = 0.25 * (width // config.heads) ** -0.5
        self.qkv = nn.Linear(width, 3 * width)
        self.out_proj = nn.Linear(width, width)
        self.up_proj = nn.Linear(width, config.feedforward)
        self.down_proj = nn.Linear(config.feedforward, width)
        nn.init.zeros_(self.qkv.bias)

    def forward(self, x: Latents, modulation: Float[Tensor, "batch 6 width"]) -> Latents:
        """Apply self-attention and the MLP, each with its gate, scale and shift from `modulation`."""
        attention_gate, mlp_gate, attention_scale, mlp_scale, attention_shift, mlp_shift = modulation.split(1, dim=1)
        qkv = self.qkv(attention_shift.addcmul(_apply_layer_norm(x), 1 + attention_scale))
        query, key, value = split_heads(qkv, 3 * self.head_count).chunk(3, dim=1)
        attention_output = F.scaled_dot_product_attention(query, key, value, scale=self.logit_scale)
        x = x.addcmul(attention_gate, self.out_proj(merge_heads(attention_output)))
        hidden_states = self.up_proj(mlp_shift.addcmul(_apply_layer_norm(x), 1 + mlp_scale))
        return x.addcmul(mlp_gate, self.down_proj(F.gelu(hidden_states, approximate="tanh")))


class Denoiser(nn.Module):
    """The latent diffusion transformer.

    The text and the timestep act only through the modulation, so a sampler can compute it for all its steps at once.
    """

    token_scales: Float[Tensor, "latent_tokens 1"]
    position_embeddings: Float[Tensor, "latent_tokens width"]

    def __init__(self, model_config: ModelConfig) -> None:
        super().__init__()
        config = model_config.denoiser
        latent_width = model_config.vae.width
        width = config.width or latent_width
        token_count = model_config.vae.latent_token_count
        self.config = config
        self.width = width
        self.tokens_per_segment = model_config.vae.tokens
        segment_count = token_count // self.tokens_per_segment
        self.text_head = TextHead(model_config.text, config.condition_width)
        self.time_mlp = _build_mlp(config.condition_width)
        self.blocks = nn.ModuleList(AdaLNBlock(config, width) for _ in range(config.blocks))
        skip_count = config.blocks // 2 if config.skips else 0
        self.skip_projections = nn.ModuleList(nn.Linear(2 * width, width) for _ in range(skip_count))
        vector_counts = [6] * config.blocks + ([] if config.skips else [2])
        self.modulators = nn.ModuleList(
            nn.Linear(config.condition_width, vector_count * width) for vector_count in vector_counts
        )
        if config.zero_init:
            for parameter in self.modulators.parameters():
                nn.init.zeros_(parameter)
        if config.segment_encoding:
            self.segment_embeddings = nn.Parameter(nn.init.normal_(torch.empty(segment_count, latent_width)))
            self.segment_mlp = _build_mlp(latent_width)
        if config.width is not None:
            segment_width = self.tokens_per_segment * latent_width
            self.input_projection = nn.Linear(segment_width, width)
            # This gives each role its own view of the text, so that the two people can do different actions.
            self.modulators.append(nn.Linear(config.condition_width, segment_count * width))
            self.output_mlp = nn.Sequential(
                nn.Linear(width, config.feedforward), nn.GELU("tanh"), nn.Linear(config.feedforward, segment_width)
            )
        self.register_buffer("token_scales", torch.ones(token_count, 1))
        # This table is stored with the weights, as the release can learn it.
        positions = torch.arange(token_count, device="cpu")
        self.register_buffer(
            "position_embeddings", compute_sinusoidal_embedding(positions, latent_width, frequency_dtype=torch.float64)
        )

    def embed_time(self, timesteps: Int[Tensor, " *batch"]) -> Condition:
        """Return the embedding of each of the diffusion `timesteps`, which is added to the text condition."""
        embedding = compute_sinusoidal_embedding(
            timesteps, self.config.condition_width, channel_order="cos_first", frequency_dtype=torch.float64
        )
        return self.time_mlp(embedding)

    def compute_modulation(self, condition: Condition, timesteps: Int[Tensor, " *batch"]) -> Modulation:
        """Return the AdaLN vectors of all blocks. The batch axes of `condition` and `timesteps` broadcast."""
        embedding = F.silu(condition + self.embed_time(timesteps))
        modulation = torch.cat([modulator(embedding) for modulator in self.modulators], dim=-1)
        return rearrange(modulation, "... (vectors width) -> ... vectors width", width=self.width)

    def compute_position_encoding(self) -> Float[Tensor, "latent_tokens width"]:
        """Return the encoding that is added to the noisy latents: each token's position, plus its segment's."""
        if not self.config.segment_encoding:
            return self.position_embeddings
        segment_encoding = self.segment_mlp(self.segment_embeddings)
        return self.position_embeddings + repeat(
            segment_encoding, "segments width -> (segments tokens) width", tokens=self.tokens_per_segment
        )

    def predict(self, x: Latents, modulation: Modulation) -> Latents:
        """Return the noise or the clean latents, as `config.prediction` selects.

        `x` is the sum of the noisy latents and the position encoding.
        """
        if self.config.width is None:
            return self._apply_blocks(x, modulation)
        segments = x.unflatten(1, (-1, self.tokens_per_segment)).flatten(2)
        modulation, role_embeddings = modulation.tensor_split([-segments.shape[1]], dim=1)
        hidden_states = self._apply_blocks(self.input_projection(segments) + role_embeddings, modulation)
        return self.output_mlp(hidden_states).reshape(x.shape)

    def _apply_blocks(self, x: Latents, modulation: Modulation) -> Latents:
        skips = []
        skip_count = len(self.skip_projections)
        block_modulations = modulation.split(6, dim=1)
        for index, block in enumerate(self.blocks):
            if skips and index > skip_count:
                x = self.skip_projections[index - skip_count - 1](torch.cat([x, skips.pop()], dim=-1)).float()
            x = block(x, block_modulations[index])
            if index < skip_count:
                skips.append(x)
        if self.config.skips:
            return x
        scale, shift = block_modulations[-1].split(1, dim=1)
        return shift.addcmul(_apply_layer_norm(x), 1 + scale)

    def forward(self, noisy_latents: Latents, timesteps: Int[Tensor, " batch"], condition: Condition) -> Latents:
        """Return the prediction for `noisy_latents` at `timesteps`; see `predict`."""
        x = noisy_latents + self.compute_position_encoding()
        return self.predict(x, self.compute_modulation(condition, timesteps))

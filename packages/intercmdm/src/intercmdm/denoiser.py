"""The dual-stream, block-causal diffusion transformer.

Inputs that are constant across sampling steps have their own methods: `compute_modulations` and `compute_text_kv`.
Hidden states have the people on their first axis, so that one batched product applies each person's weights.
"""

from typing import Any

import torch
import torch.nn.functional as F
from einops import rearrange
from jaxtyping import Bool, Complex, Float, Int
from torch import Tensor, nn

from hhi_core.learning import TextFeatures
from hhi_core.nn import compute_sinusoidal_embedding, compute_sinusoidal_frequencies, merge_heads, split_heads
from intercmdm.config import DenoiserConfig, ModelConfig
from intercmdm.masks import AttentionMask

Latents = Float[Tensor, "batch 2 tokens latent"]
HiddenStates = Float[Tensor, "people batch blocks block width"]
Modulations = Float[Tensor, "layers people batch blocks channels"]
"""Each layer's AdaLN vectors or, with `condition_width`, the flow time's term of the AdaLN condition."""
TextKV = Float[Tensor, "layers people batch text_tokens channels"]
"""Each layer's keys and values of the text. For a sentence embedding it is the output of the cross-attention, and with
`condition_width` it is the text's term of the AdaLN condition."""
TextMask = Bool[Tensor, "batch text_tokens"]
"""True for the text tokens that may be attended to."""
NullOutputs = Float[Tensor, "layers people 1 1 1 width"]
"""Each layer's cross-attention output for the null condition. Its keys are all equal, so the query has no effect."""
KVCache = Float[Tensor, "layers 2 batch heads slots head_dim"]
"""The self-attention keys and values of a window's tokens."""
FreqsCis = Complex[Tensor, "blocks block 1 frequencies"]
"""The rotary embedding of each position, as complex numbers of unit length."""
_TIME_EMBEDDING_DIM = 256
_EPSILON = 1e-6


def get_previous_blocks(latents: Latents, block_size: int) -> Latents:
    """Return `latents` delayed by one block of `block_size` tokens, with zeros in the first block."""
    return F.pad(latents, (0, 0, block_size, -block_size))


def compute_freqs_cis(input_pos: Int[Tensor, " tokens"], block_size: int, head_dim: int) -> FreqsCis:
    """Return the rotary embedding of the token positions `input_pos`, grouped into blocks."""
    angles = input_pos.view(-1, block_size, 1, 1) * compute_sinusoidal_frequencies(head_dim, input_pos.device)
    return torch.complex(angles.cos(), angles.sin())


def apply_rotary_emb(x: HiddenStates, freqs_cis: FreqsCis) -> HiddenStates:
    """Rotate each adjacent pair of channels in every head of the float32 `x` by the angle of its position."""
    pairs = torch.view_as_complex(x.unflatten(-1, (-1, freqs_cis.shape[-1], 2)))
    return torch.view_as_real(pairs * freqs_cis).flatten(-3)


def _apply_layer_norm(x: HiddenStates) -> HiddenStates:
    return F.layer_norm(x, x.shape[-1:], eps=_EPSILON)


class PersonLinear(nn.Module):
    """A linear layer with weights for each person along the first axis, or shared weights if `copy_count` is 1.

    It fuses `fused_count` projections of `out_features` each, and initialises each as a separate layer.
    """

    def __init__(self, copy_count: int, in_features: int, out_features: int, fused_count: int = 1) -> None:
        super().__init__()
        bound = (6 / (in_features + out_features)) ** 0.5
        weight = torch.empty(copy_count, fused_count * out_features, in_features)
        self.weight = nn.Parameter(nn.init.uniform_(weight, -bound, bound))
        self.bias = nn.Parameter(torch.zeros(copy_count, fused_count * out_features))

    def forward(self, x: Float[Tensor, "people *batch in_features"]) -> Float[Tensor, "people *batch out_features"]:
        """Apply each person's weights to their slice of `x`, in one batched product."""
        flat_input = x.reshape(len(self.weight), -1, x.shape[-1])
        return torch.baddbmm(self.bias[:, None], flat_input, self.weight.mT).view(*x.shape[:-1], -1)


class _PersonRMSNorm(nn.Module):
    """Root-mean-square normalisation over the channels of all heads together, with a gain for each person."""

    def __init__(self, copy_count: int, width: int) -> None:
        super().__init__()
        # The optimizer would take a two-dimensional parameter named `weight` for a matrix, and give it to Muon.
        self.gain = nn.Parameter(torch.ones(copy_count, width))

    def forward(self, x: Float[Tensor, "people *batch width"]) -> Float[Tensor, "people *batch width"]:
        x = F.rms_norm(x.float(), x.shape[-1:], eps=_EPSILON)
        return x * self.gain.view(len(self.gain), *[1] * (x.ndim - 2), -1)


class _TokenCrossAttention(nn.Module):
    """Cross-attention to a sequence of text tokens."""

    def __init__(self, copy_count: int, width: int, head_count: int) -> None:
        super().__init__()
        self.head_count = head_count
        self.gain = nn.Parameter(torch.ones(copy_count, width))
        self.shift = nn.Parameter(torch.zeros(copy_count, width))
        self.q = PersonLinear(copy_count, width, width)
        self.kv = PersonLinear(copy_count, width, width, fused_count=2)
        self.out_proj = PersonLinear(copy_count, width, width)
        self.norm_q = _PersonRMSNorm(copy_count, width)
        self.norm_k = _PersonRMSNorm(copy_count, width)

    def compute_text_kv(
        self, text: Float[Tensor, "people batch text_tokens width"]
    ) -> Float[Tensor, "people batch text_tokens 2*width"]:
        """Return the normalised keys and the values of `text`, concatenated along the channel axis."""
        key, value = self.kv(text).chunk(2, dim=-1)
        return torch.cat([self.norm_k(key).to(value), value], dim=-1)

    def compute_single_token_output(self, text: HiddenStates) -> HiddenStates:
        """Return the attention output for the single token `text`, which is the same for every query."""
        _, value = self.kv(text).chunk(2, dim=-1)
        return self.out_proj(value)

    def forward(self, x: HiddenStates, text_kv: Tensor, text_mask: TextMask) -> HiddenStates:
        x = torch.addcmul(self.shift[:, None, None, None], _apply_layer_norm(x), self.gain[:, None, None, None])
        query = self.norm_q(self.q(x)).flatten(2, 3).to(text_kv)
        key, value = text_kv.chunk(2, dim=-1)
        query, key, value = (
            split_heads(projection.flatten(0, 1), self.head_count) for projection in (query, key, value)
        )
        attention_output = F.scaled_dot_product_attention(query, key, value, text_mask.repeat(len(x), 1)[:, None, None])
        return self.out_proj(merge_heads(attention_output).reshape(x.shape))


class _SentenceCrossAttention(nn.Module):
    """Cross-attention to a single sentence embedding, whose output depends on no query and no key."""

    def __init__(self, copy_count: int, width: int) -> None:
        super().__init__()
        self.value = PersonLinear(copy_count, width, width)
        self.out_proj = PersonLinear(copy_count, width, width)

    def compute_single_token_output(
        self, text: Float[Tensor, "people *batch width"]
    ) -> Float[Tensor, "people *batch width"]:
        """Return the attention output for the single token `text`, which is the same for every query."""
        return self.out_proj(self.value(text))

    compute_text_kv = compute_single_token_output

    def forward(self, x: HiddenStates, text_kv: Tensor, text_mask: TextMask) -> HiddenStates:
        return text_kv[:, :, None]


class TransformerBlock(nn.Module):
    """Self-attention over the tokens of both people, cross-attention to the text, and an MLP."""

    def __init__(self, config: ModelConfig, copy_count: int) -> None:
        super().__init__()
        width = config.denoiser.width
        self.head_count = config.denoiser.heads
        attention_width = config.denoiser.attention_width or width
        self.modulation = PersonLinear(copy_count, config.denoiser.condition_width or width, 6 * width)
        nn.init.zeros_(self.modulation.weight)
        self.qkv = PersonLinear(copy_count, width, attention_width, fused_count=3)
        self.out_proj = PersonLinear(copy_count, attention_width, width)
        self.norm_q = _PersonRMSNorm(copy_count, attention_width)
        self.norm_k = _PersonRMSNorm(copy_count, attention_width)
        self.cross_attention: _SentenceCrossAttention | _TokenCrossAttention | None = None
        if config.text.kind == "tokens":
            self.cross_attention = _TokenCrossAttention(copy_count, width, self.head_count)
        elif config.denoiser.condition_width is None:
            self.cross_attention = _SentenceCrossAttention(copy_count, width)
        self.up_proj = PersonLinear(copy_count, width, config.denoiser.feedforward)
        self.down_proj = PersonLinear(copy_count, config.denoiser.feedforward, width)

    def _streams_to_heads(self, x: HiddenStates) -> Float[Tensor, "batch heads slots head_dim"]:
        """Split the heads of `x`, and interleave the people's tokens so that the slots are in temporal order."""
        # people batch blocks block (heads dim) -> batch heads (blocks block people) dim, without einops' call overhead.
        return x.unflatten(-1, (self.head_count, -1)).permute(1, 4, 2, 3, 0, 5).flatten(2, 4)

    def _apply_self_attention(
        self, x: HiddenStates, freqs_cis: FreqsCis, mask: Tensor, kv_cache: Tensor | None, cache_slots: Tensor
    ) -> HiddenStates:
        query, key, value = self.qkv(x).chunk(3, dim=-1)
        query = self._streams_to_heads(apply_rotary_emb(self.norm_q(query), freqs_cis).to(value.dtype))
        key = self._streams_to_heads(apply_rotary_emb(self.norm_k(key), freqs_cis).to(value.dtype))
        value = self._streams_to_heads(value)
        if kv_cache is not None:
            kv_cache.index_copy_(3, cache_slots, torch.stack([key, value]))
            key, value = kv_cache[:, :, :, : mask.shape[-1]]
        attention_output = F.scaled_dot_product_attention(query, key, value, mask)
        # batch heads (tokens people) dim -> people batch tokens heads dim
        attention_output = attention_output.unflatten(2, (-1, len(x))).permute(3, 0, 2, 1, 4)
        return self.out_proj(attention_output.reshape(*x.shape[:-1], -1))

    def forward(
        self,
        x: HiddenStates,
        modulation: Float[Tensor, "people batch blocks channels"],
        text_kv: Float[Tensor, "people batch text_tokens channels"],
        text_mask: TextMask,
        null_output: Float[Tensor, "people 1 1 1 width"] | None,
        freqs_cis: FreqsCis,
        mask: Bool[Tensor, "*batch 1 queries keys"],
        kv_cache: Float[Tensor, "2 batch heads slots head_dim"] | None,
        cache_slots: Int[Tensor, " queries"],
    ) -> HiddenStates:
        """Apply the block, given this layer's slice of each argument of `Denoiser.forward`.

        The keys and values of `x` are written to `cache_slots` of `kv_cache`.
        """
        if self.cross_attention is None:
            text_term = text_kv
            if null_output is not None:
                text_term = torch.cat([text_kv, null_output[:, 0].expand_as(text_kv)], dim=1)
            modulation = self.modulation(F.silu(modulation + text_term))
        vectors = modulation[:, :, :, None].chunk(6, dim=-1)
        attention_shift, attention_scale, attention_gate, mlp_shift, mlp_scale, mlp_gate = vectors
        attention_input = attention_shift.addcmul(_apply_layer_norm(x), 1 + attention_scale)
        attention_output = self._apply_self_attention(attention_input, freqs_cis, mask, kv_cache, cache_slots)
        x = x.addcmul(attention_gate, attention_output)
        if self.cross_attention is not None and null_output is None:
            x = x + self.cross_attention(x, text_kv, text_mask)
        elif self.cross_attention is not None and null_output is not None:
            conditional_prediction, unconditional_prediction = x.chunk(2, dim=1)
            conditional_prediction = conditional_prediction + self.cross_attention(
                conditional_prediction, text_kv, text_mask
            )
            x = torch.cat([conditional_prediction, unconditional_prediction + null_output], dim=1)
        hidden_states = self.up_proj(mlp_shift.addcmul(_apply_layer_norm(x), 1 + mlp_scale))
        return x.addcmul(mlp_gate, self.down_proj(F.gelu(hidden_states, approximate="tanh")))


class _PreviousBlockSkip(nn.Module):
    """Linear skip connections from a person's previous block to the hidden states and to the output.

    A small model is slow to learn this dependence through attention. The output term initially repeats the previous
    block's last token.
    """

    def __init__(self, block_size: int, channel_count: int, width: int) -> None:
        super().__init__()
        self.hidden_proj = PersonLinear(1, block_size * channel_count, width, block_size)
        self.output_proj = PersonLinear(1, block_size * channel_count, channel_count, block_size)
        with torch.no_grad():
            self.hidden_proj.weight.mul_(0.5)
            last_token_selector = F.pad(torch.eye(channel_count), ((block_size - 1) * channel_count, 0))
            self.output_proj.weight.copy_(last_token_selector.repeat(block_size, 1))

    def forward(self, previous_blocks: HiddenStates) -> tuple[HiddenStates, HiddenStates]:
        with torch.autocast(previous_blocks.device.type, enabled=False):
            flat_blocks = previous_blocks.flatten(-2)
            hidden_skip = self.hidden_proj(flat_blocks).view(*previous_blocks.shape[:-1], -1)
            return hidden_skip, self.output_proj(flat_blocks).view(previous_blocks.shape)


def count_age_channels(config: DenoiserConfig) -> int:
    """Return the width of an egocentric model's code for the prompt's age: see `egocentric.encode_ages`."""
    return 2 * (config.window // config.block) + 1


class _TextConditionMlp(nn.Module):
    """The map from a text embedding to each person's term of the AdaLN condition.

    With clause embeddings, a person receives only their own clause, so any two single-person actions can be combined.
    """

    def __init__(self, config: ModelConfig, stream_count: int, condition_width: int) -> None:
        super().__init__()
        width = config.denoiser.width
        self.clause_count = stream_count if config.text.kind == "clauses" else 1
        self.up_proj = PersonLinear(1, config.text.width // self.clause_count, width)
        self.person_embeddings = nn.Parameter(0.5 * torch.randn(stream_count, 1, 1, width))
        self.down_proj = PersonLinear(1, width, condition_width)

    def forward(self, text: Float[Tensor, "batch 1 text_width"]) -> Float[Tensor, "people batch 1 condition_width"]:
        clauses = torch.stack(text.float().chunk(self.clause_count, dim=-1))
        hidden_states = self.up_proj(F.rms_norm(clauses, clauses.shape[-1:], eps=_EPSILON)) + self.person_embeddings
        return self.down_proj(F.silu(hidden_states))


class Denoiser(nn.Module):
    """The flow-matching transformer over the latent tokens of two people, with a flow time for each block."""

    def __init__(self, config: ModelConfig) -> None:
        super().__init__()
        width = config.denoiser.width
        streams = config.denoiser.streams
        layer_count = config.denoiser.layers
        self.config = config.denoiser
        self.head_dim = (self.config.attention_width or width) // self.config.heads
        self.text_width = config.text.width
        self.stream_count = 1 if streams == "single" else 2
        people_per_stream = 2 // self.stream_count
        self.patch_size = self.config.block if self.config.egocentric else 1
        """The number of latent tokens in one transformer token."""
        channel_count = people_per_stream * self.patch_size * config.vae.latent
        condition_width = self.config.condition_width
        self.embed = PersonLinear(1, channel_count, width)
        self.embed_text: Any = (
            PersonLinear(1, config.text.width, width)
            if condition_width is None
            else _TextConditionMlp(config, self.stream_count, condition_width)
        )
        time_width = condition_width or width
        self.time_mlp: Any = nn.Sequential(
            PersonLinear(1, people_per_stream * _TIME_EMBEDDING_DIM, time_width),
            nn.SiLU(),
            PersonLinear(1, time_width, time_width),
            nn.SiLU() if condition_width is None else nn.Identity(),
        )
        dual_layer_count = {"dual": layer_count, "hybrid": (layer_count + 1) // 2}.get(streams, 0)
        self.layers: Any = nn.ModuleList(
            TransformerBlock(config, copy_count=2 if index < dual_layer_count else 1) for index in range(layer_count)
        )
        # With shared weights, only this embedding distinguishes the tokens of the two people.
        self.person_embeddings = nn.Parameter(0.5 * torch.randn(2, 1, 1, 1, width)) if streams == "shared" else None
        self.out_proj = PersonLinear(1, width, channel_count)
        has_skip = self.config.carry and not self.config.egocentric
        self.previous_block_skip = _PreviousBlockSkip(self.config.block, channel_count, width) if has_skip else None
        if self.config.egocentric:
            context_width = (self.config.block + 1) * config.vae.latent
            self.embed_context = PersonLinear(1, context_width + count_age_channels(self.config), width)
            self.context_mean = nn.Buffer(torch.zeros(self.config.block + 1, config.vae.latent))
            self.context_scale = nn.Buffer(torch.ones(self.config.block + 1, config.vae.latent))
            self.latent_std = nn.Buffer(torch.ones(self.config.block, config.vae.latent))
        for index in (0, 2):
            nn.init.normal_(self.time_mlp[index].weight, std=0.02)
        nn.init.zeros_(self.out_proj.weight)
        self.latent_mean = nn.Buffer(torch.zeros(config.vae.latent))
        self.latent_scale = nn.Buffer(torch.ones(()))

    def _people_to_streams(
        self, x: Float[Tensor, "batch 2 length channels"]
    ) -> Float[Tensor, "people batch length stream_channels"]:
        """Move the people of `x` to the first axis or, for a single stream, concatenate their channels."""
        return x.transpose(0, 1) if self.stream_count == 2 else torch.cat(x.unbind(1), dim=-1)[None]

    def _streams_to_people(self, x: Float[Tensor, "people batch tokens stream_channels"]) -> Latents:
        """Invert `_people_to_streams`."""
        return x.transpose(0, 1) if self.stream_count == 2 else torch.stack(x[0].chunk(2, dim=-1), dim=1)

    def embed_times(self, times: Float[Tensor, "batch 2 blocks"]) -> Float[Tensor, "people batch blocks width"]:
        """Return the embedding of the flow `times`, after the SiLU that precedes every layer's modulation."""
        embedding = compute_sinusoidal_embedding(times, _TIME_EMBEDDING_DIM, channel_order="cos_first")
        return self.time_mlp(self._people_to_streams(embedding))

    def compute_modulations(self, times: Float[Tensor, "batch 2 blocks"]) -> Modulations:
        """Return every layer's AdaLN vectors for flow `times`, which run from 0 (noise) to 1 (clean)."""
        time_embedding = self.embed_times(times)
        if self.config.condition_width is not None:
            return time_embedding.expand(len(self.layers), *time_embedding.shape)
        return torch.stack([layer.modulation(time_embedding) for layer in self.layers])

    def compute_text_kv(self, text: TextFeatures) -> tuple[TextKV, TextMask]:
        """Return every layer's keys and values of `text`, and the mask of the tokens up to its summary token."""
        x = self.embed_text(text.token_embeddings).expand(self.stream_count, -1, -1, -1)
        text_mask = torch.arange(x.shape[2], device=x.device) <= text.pooled_index[:, None]
        if self.config.condition_width is not None:
            return x.expand(len(self.layers), *x.shape), text_mask
        return torch.stack([layer.cross_attention.compute_text_kv(x) for layer in self.layers]), text_mask

    def compute_null_outputs(self) -> NullOutputs:
        """Return every layer's cross-attention output for the null condition, whose text embeddings are zero."""
        if self.config.condition_width is not None:
            x = self.embed_text(self.latent_mean.new_zeros(1, 1, self.text_width))[:, None]
            return x.expand(len(self.layers), *x.shape)
        x = self.embed_text.bias.expand(self.stream_count, 1, 1, 1, -1)
        return torch.stack([layer.cross_attention.compute_single_token_output(x) for layer in self.layers])

    def get_step_linears(self) -> list[nn.Module]:
        """Return the linear modules in the transformer blocks that run at every sampling step."""
        linears = []
        for layer in self.layers:
            linears += [layer.qkv, layer.out_proj, layer.up_proj, layer.down_proj]
            if isinstance(layer.cross_attention, _TokenCrossAttention):
                linears += [layer.cross_attention.q, layer.cross_attention.out_proj]
        return linears

    @torch.inference_mode(False)
    def allocate_kv_cache(self, batch_size: int, dtype: torch.dtype) -> KVCache:
        """Return a zeroed one-window cache for `batch_size`. It is no inference tensor, so requests can reuse it."""
        config = self.config
        slot_count = self.stream_count * config.window
        shape = (config.layers, 2, batch_size, config.heads, slot_count, self.head_dim)
        return self.latent_mean.new_zeros(shape, dtype=dtype)

    def forward(
        self,
        latents: Latents,
        input_pos: Int[Tensor, " tokens"],
        modulations: Modulations,
        text_kv: TextKV,
        text_mask: TextMask,
        mask: AttentionMask,
        previous_blocks: Latents | None = None,
        kv_cache: KVCache | None = None,
        null_outputs: NullOutputs | None = None,
    ) -> Latents:
        """Return the prediction for `latents`, whole blocks of tokens at the positions `input_pos` in the window.

        A model with `config.carry` requires `previous_blocks`, which holds the block before each one. For an
        egocentric model, `latents` is one block, and `previous_blocks` is the result of `egocentric.build_context`.
        With `kv_cache`, the tokens' keys and values are written to it, and the keys of `mask` are its first slots.
        With `null_outputs`, the text conditions the first half of the batch, and the second half is unconditional.
        """
        stream_count = self.stream_count
        patch_size = self.patch_size
        block_size = self.config.block // patch_size
        if self.config.egocentric:
            # A channel whose signal is far below the noise would only add noise to the hidden states.
            latents = latents * (self.latent_std / (1 + self.latent_std))
        patches = self._people_to_streams(latents).unflatten(2, (-1, patch_size)).flatten(-2)
        x = self.embed(patches).float().unflatten(2, (-1, block_size))
        input_pos = input_pos[::patch_size]
        if self.config.egocentric:
            assert previous_blocks is not None
            x = x + self.embed_context(self._people_to_streams(previous_blocks))[:, :, None]
        if self.person_embeddings is not None:
            x = x + self.person_embeddings
        output_skip = 0
        if self.previous_block_skip is not None:
            assert previous_blocks is not None
            previous_streams = self._people_to_streams(previous_blocks).unflatten(2, (-1, block_size))
            hidden_skip, output_skip = self.previous_block_skip(previous_streams)
            x = x + hidden_skip

        freqs_cis = compute_freqs_cis(input_pos, block_size, self.head_dim)
        mask = rearrange(
            mask[..., ::patch_size, :stream_count, ::patch_size, :stream_count],
            "... queries query_people keys key_people -> ... 1 (queries query_people) (keys key_people)",
        )
        stream_indices = torch.arange(stream_count, device=input_pos.device)
        cache_slots = (stream_count * input_pos[:, None] + stream_indices).flatten()
        # Iteration unbinds a tensor once. Indexing would give each layer's slice a gradient as large as the whole.
        for index, (layer, modulation, layer_text_kv) in enumerate(zip(self.layers, modulations, text_kv, strict=True)):
            layer_cache = None if kv_cache is None else kv_cache[index]
            null_output = None if null_outputs is None else null_outputs[index]
            x = layer(x, modulation, layer_text_kv, text_mask, null_output, freqs_cis, mask, layer_cache, cache_slots)

        # Latents hold positions on the floor, which half precision would round to centimetres.
        with torch.autocast(x.device.type, enabled=False):
            model_output = (self.out_proj(x) + output_skip).flatten(2, 3)
        prediction = self._streams_to_people(model_output).reshape(latents.shape)
        return prediction * self.latent_std.sqrt() if self.config.egocentric else prediction

"""The hierarchical VAE, which encodes a two-person clip as per-person (z_a, z_b) and interaction (z_o) latents."""

import math
from typing import Literal

import torch
import torch.nn.functional as F
from einops import rearrange
from jaxtyping import Float, Int
from torch import Tensor, nn

from dhvae.config import VaeConfig
from dhvae.foot_planting import FootPlanting
from dhvae.layers import CoTransformer, HiddenStates, KeyMask, ResidualMlp, TransformerLayer, TransformerStack
from dhvae.transform_coding import TransformCodec
from hhi_core.features import Normalizer, layout_named
from hhi_core.nn import Posterior, make_length_mask

Clips = Float[Tensor, "batch 2 frames features"]
"""The normalised features of both people."""
Latents = Float[Tensor, "batch latent_tokens width"]
Lengths = Int[Tensor, " batch"] | None
"""The number of valid frames in each clip, or None if no clip is padded."""


def _prepend_tokens(tokens: Float[Tensor, "tokens width"], x: HiddenStates) -> HiddenStates:
    return torch.cat([tokens.expand(len(x), -1, -1), x], dim=1)


class _StreamTransformer(nn.Module):
    """The base of the encoder and the decoder: a transformer for each person, or one for both in a flat VAE."""

    def __init__(
        self, config: VaeConfig, attention_kind: Literal["self", "both"], depth: int, prefix_length: int
    ) -> None:
        super().__init__()
        self.config = config
        self.stream_count = 1 if config.latents == "flat" else 2
        self.people_per_stream = 2 // self.stream_count
        self.feature_width = layout_named(config.layout).feature_dim
        self.token_width = self.people_per_stream * config.frames_per_token * self.feature_width
        self.layer_sizes = (config.width, config.heads, config.feedforward, config.dropout)
        max_length = self.count_tokens(config.fixed_frames or config.max_frames) + prefix_length
        table_count = self.stream_count if config.positions_per_person else 1
        self.position_embeddings = nn.Parameter(
            nn.init.normal_(torch.empty(table_count, max_length, config.width), std=config.position_std)
        )
        self.stacks = nn.ModuleList(
            TransformerStack(TransformerLayer(attention_kind, *self.layer_sizes) for _ in range(depth))
            for _ in range(self.stream_count)
        )
        self.codec = TransformCodec(config) if config.transform_coding else None

    def _make_frame_tokens(
        self, clips: Clips, lengths: Lengths, stream_index: int
    ) -> Float[Tensor, "batch tokens token_width"]:
        """Return the frames of stream `stream_index` in groups of `frames_per_token`, zero-padded."""
        frame_count = clips.shape[2]
        frames_per_token = self.config.frames_per_token
        features = clips[:, stream_index] if self.stream_count == 2 else torch.cat(clips.unbind(1), dim=-1)
        if lengths is not None and frames_per_token > 1:
            features = features * make_length_mask(lengths, frame_count)[..., None]
        features = F.pad(features, (0, 0, 0, -frame_count % frames_per_token))
        return rearrange(
            features, "batch (tokens frames) features -> batch tokens (frames features)", frames=frames_per_token
        )

    def count_tokens(self, frame_count: int) -> int:
        """Return the number of tokens that hold `frame_count` frames, counting a partly filled last token."""
        return math.ceil(frame_count / self.config.frames_per_token)

    def _add_position_embeddings(self, x: HiddenStates, stream_index: int) -> HiddenStates:
        return x + self.position_embeddings[stream_index % len(self.position_embeddings), : x.shape[1]]

    def _make_key_mask(self, lengths: Lengths, frame_count: int, prefix_length: int) -> KeyMask:
        """Return a mask that allows `prefix_length` leading tokens and each token whose first frame is valid."""
        if lengths is None:
            return None
        token_mask = make_length_mask(lengths, frame_count)[:, :: self.config.frames_per_token]
        return F.pad(token_mask, (prefix_length, 0), value=True)


class Encoder(_StreamTransformer):
    """The map from a clip to the posterior of its latent tokens."""

    def __init__(self, config: VaeConfig) -> None:
        # Each latent token has two queries, whose outputs are its mean and its log-variance.
        query_count = 2 * (config.latent_token_count if config.latents == "flat" else config.tokens)
        super().__init__(config, "self", config.encoder_layers, query_count)
        width = config.width
        self.queries = nn.Parameter(nn.init.normal_(torch.empty(self.stream_count, query_count, width)))
        self.embed = nn.ModuleList(nn.Linear(self.token_width, width) for _ in range(self.stream_count))
        if "interaction" in config.roles:
            self.interaction_queries = nn.Parameter(nn.init.normal_(torch.empty(query_count, width)))
            self.co_transformer = (
                ResidualMlp(config.co_blocks, width, config.feedforward, config.dropout)
                if config.interaction_encoder == "mlp"
                else CoTransformer(config.co_blocks, *self.layer_sizes)
            )
            self.interaction_head = (
                nn.Linear(2 * width, width)
                if config.interaction_head == "linear"
                else nn.Sequential(nn.Linear(3 * width, width), nn.SiLU(), nn.Linear(width, width))
            )
        if self.codec is not None:
            self.residual_scale = nn.Parameter(torch.zeros(()))

    def encode_stream(self, clips: Clips, lengths: Lengths, stream_index: int) -> HiddenStates:
        """Return the hidden states of stream `stream_index`: those of its queries, then those of its frame tokens."""
        tokens = self._make_frame_tokens(clips, lengths, stream_index)
        x = _prepend_tokens(self.queries[stream_index], self.embed[stream_index](tokens))
        x = self._add_position_embeddings(x, stream_index)
        return self.stacks[stream_index](x, self._make_key_mask(lengths, clips.shape[2], self.queries.shape[1]))

    def encode_interaction(
        self, x_a: HiddenStates, x_b: HiddenStates, lengths: Lengths, frame_count: int
    ) -> HiddenStates:
        """Return the interaction latent's means, then its log-variances, from the hidden states of both people."""
        queries = self.interaction_queries
        query_count = len(queries)
        if self.config.interaction_head == "linear":
            x_a = _prepend_tokens(queries, x_a)
            x_b = _prepend_tokens(queries, x_b)
            mask = self._make_key_mask(lengths, frame_count, 2 * query_count)
            x_a, x_b = self.co_transformer(x_a, x_b, mask, query_count)
            return self.interaction_head(torch.cat([x_a, x_b], dim=-1))
        mask = self._make_key_mask(lengths, frame_count, query_count)
        x_a, x_b = self.co_transformer(x_a, x_b, mask, query_count)
        return self.interaction_head(torch.cat([x_a, x_b, queries.expand(len(x_a), -1, -1)], dim=-1))

    def compute_posterior(self, streams: list[HiddenStates], clips: Clips, lengths: Lengths) -> Posterior:
        """Return the float32 posterior of the latents of `clips`, given each stream's `encode_stream` output."""
        query_outputs = [x[:, : self.queries.shape[1]] for x in streams]
        if "interaction" in self.config.roles:
            query_outputs.append(self.encode_interaction(streams[0], streams[1], lengths, clips.shape[2]))
        means, log_variances = zip(
            *(query_output.float().chunk(2, dim=1) for query_output in query_outputs), strict=True
        )
        mean = torch.cat(means, dim=1)
        if self.codec is not None:
            with torch.autocast(clips.device.type, enabled=False):
                mean = self.codec.encode(clips) + self.residual_scale * mean
        return Posterior(mean, torch.cat(log_variances, dim=1) + self.config.log_variance_offset)

    def forward(self, clips: Clips, lengths: Lengths = None) -> Posterior:
        """Return the posterior of the latent tokens of `clips`. Frames past `lengths` have no effect."""
        streams = [self.encode_stream(clips, lengths, index) for index in range(self.stream_count)]
        return self.compute_posterior(streams, clips, lengths)


class Decoder(_StreamTransformer):
    """The map from latent tokens to the normalised features of a clip."""

    def __init__(self, config: VaeConfig) -> None:
        is_hierarchical = "interaction" in config.roles and config.decoder == "hierarchical" and config.co_blocks > 0
        super().__init__(config, "both", config.decoder_layers, config.tokens if is_hierarchical else 0)
        self.co_transformer = CoTransformer(config.co_blocks, *self.layer_sizes) if is_hierarchical else None
        self.projection = nn.ModuleList(nn.Linear(config.width, self.token_width) for _ in range(self.stream_count))
        if self.codec is not None:
            self.embed = nn.Linear(self.token_width, config.width)
            self.foot_planting = FootPlanting()
        if config.zero_init:
            for parameter in self.projection.parameters():
                nn.init.zeros_(parameter)

    def make_queries(self, latents: Latents, frame_count: int, lengths: Lengths) -> list[HiddenStates]:
        """Return the input of each stream's transformer. With a CoTransformer, interaction tokens come first."""
        x = latents.new_zeros(len(latents), self.count_tokens(frame_count), self.config.width)
        if self.co_transformer is None:
            return [self._add_position_embeddings(x, index) for index in range(self.stream_count)]
        x = torch.cat([latents[:, self.config.get_role_slice("interaction")], x], dim=1)
        mask = self._make_key_mask(lengths, frame_count, self.config.tokens)
        return list(self.co_transformer(self._add_position_embeddings(x, 0), self._add_position_embeddings(x, 1), mask))

    def _select_memory(self, latents: Latents, stream_index: int) -> HiddenStates:
        """Return the latent tokens that a stream attends to: the interaction's and its person's; all in a flat VAE."""
        roles = self.config.roles
        if not roles:
            return latents
        return torch.cat(
            [latents[:, self.config.get_role_slice(role)] for role in (*roles[2:], roles[stream_index])], dim=1
        )

    def forward(self, latents: Latents, lengths: Lengths = None, *, frame_count: int) -> Clips:
        """Decode `latents` to clips of `frame_count` frames, in float32. Frames past `lengths` are zero."""
        token_count = self.count_tokens(frame_count)
        mask = self._make_key_mask(lengths, frame_count, 0)
        with torch.autocast(latents.device.type, enabled=False):
            base_clips = None if self.codec is None else self.codec.decode(latents, self.foot_planting)
        outputs = []
        for index, queries in enumerate(self.make_queries(latents, frame_count, lengths)):
            x = queries[:, -token_count:]
            if base_clips is not None:
                x = x + self.embed(self._make_frame_tokens(base_clips, None, index))
            x = self.stacks[index](x, mask, self._select_memory(latents, index))
            # Half precision would round positions to millimetres or worse, which shows as jitter.
            with torch.autocast(x.device.type, enabled=False):
                tokens = self.projection[index](x.float())
            features = rearrange(
                tokens,
                "batch tokens (frames people features) -> batch people (tokens frames) features",
                people=self.people_per_stream,
                features=self.feature_width,
            )
            outputs.append(features)
        clips = torch.cat(outputs, dim=1)[:, :, :frame_count]
        clips = clips if base_clips is None else clips + base_clips
        return clips if lengths is None else clips * make_length_mask(lengths, frame_count)[:, None, :, None]


class Vae(nn.Module):
    """The encoder and the decoder of the first training stage."""

    def __init__(self, config: VaeConfig) -> None:
        super().__init__()
        self.config = config
        self.encoder = Encoder(config)
        self.decoder = Decoder(config)

    def fit_codec(self, clips: Clips, normalizer: Normalizer) -> None:
        """Fit the transform codec of the encoder and the decoder to `clips`, which `normalizer` has normalised."""
        assert self.encoder.codec is not None and self.decoder.codec is not None
        self.encoder.codec.fit(clips, normalizer)
        self.decoder.codec.load_state_dict(self.encoder.codec.state_dict())

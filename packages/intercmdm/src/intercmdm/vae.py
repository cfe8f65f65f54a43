"""The causal VAE, which encodes every four frames of one person as a latent token."""

import torch
import torch.nn.functional as F
from jaxtyping import Float
from torch import Tensor, nn

from hhi_core.features import layout_named
from hhi_core.nn import Posterior
from intercmdm.config import VaeConfig
from intercmdm.linear_vae import LinearDecoder, LinearEncoder

TimeSeries = Float[Tensor, "*batch time channels"]
DecoderState = Float[Tensor, "*batch state"]
"""The last inputs of all the decoder's convolutions, flattened. Zeros represent the start of a clip."""


class _ConvCache:
    """The left context of each convolution in call order, and the contexts that the next call will need."""

    def __init__(self, state: DecoderState | None = None) -> None:
        self._state = state
        self._offset = 0
        self.next_contexts: list[Tensor] = []

    def prepend_context(self, x: TimeSeries, context_length: int) -> TimeSeries:
        """Return `x` after the `context_length` inputs that precede it, which are zeros if there is no state."""
        if self._state is None:
            return F.pad(x, (0, 0, context_length, 0))
        start = self._offset
        self._offset += context_length * x.shape[-1]
        context = self._state[..., start : self._offset].unflatten(-1, (context_length, -1))
        x = torch.cat([context.to(x), x], dim=-2)
        self.next_contexts.append(x[..., -context_length:, :].flatten(-2))
        return x


class _CausalConv(nn.Module):
    """A causal convolution as one matrix product over concatenated taps, which is faster than Conv1d on short input."""

    def __init__(
        self, in_channels: int, out_channels: int, kernel_size: int = 3, *, stride: int = 1, dilation: int = 1
    ) -> None:
        super().__init__()
        self.linear = nn.Linear(kernel_size * in_channels, out_channels)
        self.kernel_size = kernel_size
        self.stride = stride
        self.dilation = dilation
        self.context_length = (kernel_size - 1) * dilation + 1 - stride

    def forward(self, x: TimeSeries, cache: _ConvCache) -> TimeSeries:
        output_length = x.shape[-2] // self.stride
        x = cache.prepend_context(x, self.context_length)
        taps = [
            x[..., tap_index * self.dilation :: self.stride, :][..., :output_length, :]
            for tap_index in range(self.kernel_size)
        ]
        return self.linear(torch.cat(taps, dim=-1))


class _ResidualStack(nn.Module):
    """Residual blocks of a dilated and a pointwise convolution. The dilation falls by a factor of 3 in each block."""

    def __init__(self, config: VaeConfig) -> None:
        super().__init__()
        width = config.width
        self.dilated_convs = nn.ModuleList(
            _CausalConv(width, width, dilation=3**exponent) for exponent in reversed(range(config.depth))
        )
        self.pointwise_convs = nn.ModuleList(nn.Linear(width, width) for _ in range(config.depth))

    def forward(self, x: TimeSeries, cache: _ConvCache) -> TimeSeries:
        for dilated_conv, pointwise_conv in zip(self.dilated_convs, self.pointwise_convs, strict=True):
            x = x + pointwise_conv(dilated_conv(x.relu(), cache).relu())
        return x


class Encoder(nn.Module):
    """The map from normalised features to the posterior of their latent tokens. No token depends on a later frame."""

    def __init__(self, config: VaeConfig, feature_width: int) -> None:
        super().__init__()
        width = config.width
        self.config = config
        self.conv_in = _CausalConv(feature_width, width)
        self.conv_out = _CausalConv(width, width)
        self.downsample_convs = nn.ModuleList(_CausalConv(width, width, 4, stride=2) for _ in range(2))
        self.stacks = nn.ModuleList(_ResidualStack(config) for _ in range(2))
        self.projection = nn.Linear(width, 2 * config.latent)

    def forward(self, features: TimeSeries) -> Posterior:
        """Return the float32 posterior of one token for every four frames of `features`."""
        cache = _ConvCache()
        x = self.conv_in(features, cache).relu()
        for downsample_conv, stack in zip(self.downsample_convs, self.stacks, strict=True):
            x = stack(downsample_conv(x, cache), cache)
        mean, log_variance = self.projection(self.conv_out(x, cache)).float().chunk(2, dim=-1)
        return Posterior(mean, (log_variance + self.config.log_variance_offset).clamp(-30, 20))


class Decoder(nn.Module):
    """The map from latent tokens to normalised features. No frame depends on a later token."""

    def __init__(self, config: VaeConfig, feature_width: int) -> None:
        super().__init__()
        width = config.width
        self.projection = nn.Linear(config.latent, width)
        self.conv_in = _CausalConv(width, width)
        self.stacks = nn.ModuleList(_ResidualStack(config) for _ in range(2))
        self.upsample_convs = nn.ModuleList(_CausalConv(width, width) for _ in range(2))
        self.conv_hidden = _CausalConv(width, width)
        self.conv_out = _CausalConv(width, feature_width)
        self.state_size = width * sum(conv.context_length for conv in self.modules() if isinstance(conv, _CausalConv))

    def _decode_latents(self, latents: TimeSeries, cache: _ConvCache) -> TimeSeries:
        x = self.conv_in(self.projection(latents), cache).relu()
        for stack, upsample_conv in zip(self.stacks, self.upsample_convs, strict=True):
            x = upsample_conv(stack(x, cache).repeat_interleave(2, dim=-2), cache)
        x = self.conv_hidden(x, cache).relu()
        # Half precision would round positions to millimetres or worse, which shows as jitter.
        with torch.autocast(x.device.type, enabled=False):
            return self.conv_out(x.float(), cache)

    def forward(self, latents: TimeSeries) -> TimeSeries:
        """Decode `latents` from the start of a clip, to four float32 frames for each token."""
        return self._decode_latents(latents, _ConvCache())

    def decode_incremental(self, latents: TimeSeries, state: DecoderState) -> Float[Tensor, "*batch state_and_frames"]:
        """Decode the `latents` that follow `state`.

        The result holds the `state_size` values of the next state, then the flattened frames. It is a single tensor
        so that the call can be captured as a CUDA graph.
        """
        cache = _ConvCache(state)
        features = self._decode_latents(latents, cache)
        return torch.cat([*cache.next_contexts, features.flatten(-2)], dim=-1)


class Vae(nn.Module):
    """The encoder and the decoder of the first training stage."""

    def __init__(self, config: VaeConfig) -> None:
        super().__init__()
        feature_width = layout_named(config.layout).feature_dim
        is_linear = config.kind == "linear"
        self.encoder = (LinearEncoder if is_linear else Encoder)(config, feature_width)
        self.decoder = (LinearDecoder if is_linear else Decoder)(config, feature_width)

"""The configuration of the model, its sampling and its training. The defaults are the official release's."""

from dataclasses import dataclass, field, replace
from typing import Literal, Self

from hhi_core.augmentation import AugmentationConfig
from hhi_core.learning import TextEncoderConfig, TextKind
from hhi_core.settings import require
from hhi_core.training import LoopConfig, NormalizationConfig

FRAMES_PER_TOKEN = 4
MAX_SAMPLING_STEPS = 500
MAX_WINDOW = 1024
PLACEMENT_CHANNEL_COUNT = 4
"""The latent channels of an egocentric model that hold a person's initial position and heading."""

Mode = Literal["simultaneous", "reactive", "leader-follower", "independent"]
MODES: tuple[Mode, ...] = ("simultaneous", "reactive", "leader-follower", "independent")
Schedule = Literal["pyramid", "autoregressive", "full-sequence"]
Strategy = Literal["latent", "reencode", "stitch"]


@dataclass(frozen=True)
class VaeConfig:
    """The architecture of the causal VAE."""

    layout: Literal["interhuman", "interx"] = "interhuman"
    """The feature layout. Training sets it from the dataset."""
    width: int = 1024
    latent: int = 64
    depth: int = 3
    """The number of residual blocks in a stack. Their dilations decrease by factors of 3 to 1."""
    log_variance_offset: float = 0.0
    """Added to the posterior's log-variance. A negative value reduces the latent noise early in training."""
    kind: Literal["convolutional", "linear"] = "convolutional"
    """`linear` is not in the paper: it projects each token's frames onto principal components, and ignores `width`
    and `depth`."""

    def __post_init__(self) -> None:
        require(
            min(self.width, self.latent) >= 1 and 1 <= self.depth <= 5,
            f"width={self.width} and latent={self.latent} must be at least 1, and depth={self.depth} from 1 to 5",
        )


@dataclass(frozen=True)
class TextConfig(TextEncoderConfig):
    """The frozen text encoder."""

    encoder: str = "distilbert/distilbert-base-uncased"
    kind: TextKind = "tokens"
    width: int = 768


@dataclass(frozen=True)
class DenoiserConfig:
    """The architecture of the block-causal diffusion transformer."""

    width: int = 512
    layers: int = 8
    heads: int = 4
    feedforward: int = 1024
    block: int = 3
    """The number of tokens that share a noise level and are emitted together."""
    window: int = 75
    """The number of tokens per person in the attention window."""
    streams: Literal["dual", "hybrid", "shared", "single"] = "dual"
    """Each person has their own weights in all layers, the first half, or none. `single` has one token for both."""
    attention: Literal["released", "causal", "bidirectional"] = "released"
    """The release's reactive and leader-follower masks attend to later blocks; `causal` ones never do."""
    prediction: Literal["velocity", "sample"] = "velocity"
    carry: bool = False
    """Not in the paper: predict a block as a residual on a linear prediction from the previous, denoised block."""
    latent_spread: float | None = None
    """Scale the latents to this standard deviation. Values above 1 emphasise fine detail in training."""
    egocentric: bool = False
    """Not in the paper: denoise one block at a time, as one transformer token per person in that person's own frame.
    The context is the previous block, and `window` is the number of tokens for which a prompt's age is counted."""
    attention_width: int | None = None
    """The total width of the self-attention heads; by default `width`."""
    condition_width: int | None = None
    """Not in the paper: condition on the text through AdaLN vectors of this width, instead of cross-attention."""

    def __post_init__(self) -> None:
        layer_sizes = self.width, self.layers, self.heads, self.feedforward, self.block
        require(
            min(layer_sizes) >= 1, f"width, layers, heads, feedforward and block must be at least 1, not {layer_sizes}"
        )
        for name in ("width", "attention_width"):
            width = getattr(self, name)
            require(
                width is None or (width > 0 and width % (2 * self.heads) == 0),
                f"{name}={width} must be a multiple of 2 * heads = {2 * self.heads}",
            )
        require(
            self.condition_width is None or self.condition_width >= 1,
            f"condition_width must be at least 1, not {self.condition_width}",
        )
        supports_egocentric = (
            self.carry and self.block >= 2 and self.streams != "single" and self.prediction == "sample"
        )
        require(
            supports_egocentric or not self.egocentric,
            "egocentric needs carry=true, prediction=sample, a block of at least 2, and streams other than single",
        )
        is_window_valid = self.window % self.block == 0 and 2 * self.block <= self.window <= MAX_WINDOW
        require(
            is_window_valid,
            f"window={self.window} must be a multiple of block={self.block}, from {2 * self.block} to {MAX_WINDOW}",
        )
        require(
            self.latent_spread is None or self.latent_spread > 0,
            f"latent_spread must be positive, not {self.latent_spread}",
        )


@dataclass(frozen=True)
class SamplingConfig:
    """The default sampling settings."""

    schedule: Schedule = "pyramid"
    """A block starts `delay` calls after the one before it, when that one is finished, or together with it."""
    steps: int = 50
    delay: float = 1.0
    guidance: float = 3.0
    """The guidance scale w in null + w (text - null)."""
    temperature: float = 1.0
    """The initial noise scale after the first block. Lower values give more stable, less varied motion."""
    opening_temperature: float = 1.0
    """The initial noise scale of the first block."""
    lag: int = 3
    """The distance in tokens within which the follower attends to the leader."""

    def __post_init__(self) -> None:
        require(
            1 <= self.steps <= MAX_SAMPLING_STEPS,
            f"sampling steps must be from 1 to {MAX_SAMPLING_STEPS}, not {self.steps}",
        )
        require(0 <= self.guidance <= 100, f"guidance must be from 0 to 100, not {self.guidance}")
        require(
            0 <= self.temperature <= 2 and 0 <= self.opening_temperature <= 2,
            f"temperature={self.temperature} and opening_temperature={self.opening_temperature} must be from 0 to 2",
        )
        require(
            0 <= self.delay <= MAX_SAMPLING_STEPS, f"delay must be from 0 to {MAX_SAMPLING_STEPS}, not {self.delay}"
        )
        require(1 <= self.lag <= MAX_WINDOW, f"lag must be from 1 to {MAX_WINDOW}, not {self.lag}")


@dataclass(frozen=True)
class RolloutConfig:
    """The settings for generation beyond one window."""

    context: int = 30
    """The number of tokens that are kept when the window slides."""
    reach: float = 1.0
    """The drift from the origin, in metres plus radians, above which the pair is recentred."""
    stream_steps: int = 6
    """The denoising steps per block in a stream, whose default schedule is autoregressive."""
    lock_feet: bool = False
    """For an egocentric model: hold slow, grounded feet still in the decoded frames. The context is not changed."""

    def __post_init__(self) -> None:
        require(
            self.reach >= 0 and self.stream_steps >= 1,
            f"reach={self.reach} must be at least 0, and stream_steps={self.stream_steps} at least 1",
        )


@dataclass(frozen=True)
class ModelConfig:
    """The configuration that is stored in a checkpoint."""

    vae: VaeConfig = field(default_factory=VaeConfig)
    text: TextConfig = field(default_factory=TextConfig)
    denoiser: DenoiserConfig = field(default_factory=DenoiserConfig)
    sampling: SamplingConfig = field(default_factory=SamplingConfig)
    rollout: RolloutConfig = field(default_factory=RolloutConfig)

    def __post_init__(self) -> None:
        context_length = self.rollout.context
        block_size = self.denoiser.block
        is_context_valid = context_length % block_size == 0 and 0 < context_length < self.denoiser.window
        require(
            is_context_valid,
            f"rollout.context={context_length} must be a positive multiple of denoiser.block={block_size}, "
            f"and less than denoiser.window={self.denoiser.window}",
        )
        has_clean_context = self.sampling.schedule == "autoregressive" and self.denoiser.attention == "causal"
        require(
            has_clean_context or not self.denoiser.carry,
            "a model with denoiser.carry needs the autoregressive schedule and causal attention",
        )
        require(self.text.kind != "clip", "text.kind must be tokens, sentence or clauses, not clip")
        require(
            self.denoiser.condition_width is None or self.text.kind != "tokens",
            "denoiser.condition_width needs one embedding for the text, so text.kind cannot be tokens",
        )
        has_linear_joint_latents = self.vae.kind == "linear" and self.vae.layout == "interhuman"
        require(
            not self.denoiser.egocentric or (has_linear_joint_latents and self.vae.latent >= PLACEMENT_CHANNEL_COUNT),
            "denoiser.egocentric needs InterHuman's features, vae.kind=linear, "
            f"and vae.latent of at least {PLACEMENT_CHANNEL_COUNT}",
        )


@dataclass(frozen=True)
class LossConfig:
    """The VAE's loss terms, per window. The release uses only `gaussian` and `kl`."""

    reconstruction: Literal["gaussian", "l1"] = "gaussian"
    """`gaussian` is the negative log-likelihood, with one standard deviation fitted to the batch."""
    kl: float = 1 / 256
    """The release's weight is one over its batch size."""
    joint: float = 0.0
    """The weight of the joint position error, in metres."""
    pose: float = 0.0
    """The weight of the joint position error relative to the pelvis."""
    step: float = 0.0
    """The weight of the error of the joint displacements between frames."""
    foot_step: float = 0.0
    """The weight of the displacement error of planted feet."""
    latent_noise: float = 0.0
    """The scale of noise shared by a block's tokens, which makes the decoder robust to discontinuities."""
    decoder_only: bool = False
    """Freeze the encoder, to train a VAE's decoder with more latent noise without changing the latents."""

    def __post_init__(self) -> None:
        weights = self.kl, self.joint, self.pose, self.step, self.foot_step, self.latent_noise
        require(min(weights) >= 0, f"kl, joint, pose, step, foot_step and latent_noise cannot be negative: {weights}")


@dataclass(frozen=True)
class BlockLossConfig:
    """The loss of an egocentric denoiser."""

    delta: float = 0.15
    """The root mean square error of a person's latents, in metres, above which its loss grows linearly."""
    step: float = 0.5
    """The weight of the error of the joint displacements between frames."""
    foot_step: float = 1.5
    """The weight of the displacement error of planted feet."""
    placement: float = 4.0
    """The factor on the error of a person's initial position and heading."""

    def __post_init__(self) -> None:
        require(
            self.delta > 0 and min(self.step, self.foot_step, self.placement) >= 0,
            f"delta={self.delta} must be positive, and step, foot_step and placement cannot be negative",
        )


@dataclass(frozen=True)
class DataConfig:
    """The sampling and augmentation of training clips, captions and attention masks."""

    augmentation: AugmentationConfig = field(default_factory=lambda: AugmentationConfig(random_window=True))
    balance: bool = False
    """Sample each subdirectory of the dataset equally often."""
    splice: bool = False
    """Not in the paper: crossfade clips, so that the model learns to continue an action and to switch actions."""
    splice_shares: tuple[float, float] = (0.25, 0.35)
    """The fractions of sequences that begin at a clip's start, and that switch actions."""
    favourites: str = ""
    """Subdirectories to oversample, joined by +. Each fills an extra eighth of every batch."""
    favourite_share: float | None = None
    """The fraction of every batch that the `favourites` fill together, instead of an eighth each."""
    vae_frames: int = 64
    latent_views: int = 4
    """Augmented views of each clip whose posteriors are cached for the denoiser. 4 covers every mirror and swap.
    The total is limited to 65,536, which take about 3 minutes to splice. A clip with several crops gets more."""
    second_swap: float = 0.5
    """The probability of swapping the people again after canonicalisation."""
    caption_dropout: float = 0.1
    caption_noise: float = 0.0
    """Noise on the frozen text features, relative to their norm. It improves generalisation to paraphrases."""
    mask_mix: tuple[float, float, float, float] = (0.6, 0.2, 0.1, 0.1)
    """The sampling weights of the simultaneous, reactive, leader-follower and independent masks."""
    lags: tuple[int, int] = (10, 30)
    """The minimum and maximum lag of the leader-follower mask."""
    teacher_forcing: bool = False
    """Not in the paper: condition each noisy block on clean context, as in sampling, and oversample early times."""
    past_drift: float = 0.0
    """The maximum scale of a constant offset on that context, which trains the model to recover from drift.
    For an egocentric model, it is the maximum fraction of another sequence's motion in the context."""
    time_exponent: float = 4.0
    """An egocentric model's flow times are uniform samples to this power. It learns when to move only near time 0."""
    generated_history: float = 0.0
    """For an egocentric model, the fraction of sequences whose context the initial checkpoint generates."""

    def __post_init__(self) -> None:
        require(self.latent_views >= 1, f"latent_views must be at least 1, not {self.latent_views}")
        require(
            self.vae_frames >= 8 and self.vae_frames % 4 == 0,
            f"vae_frames must be a multiple of 4 and at least 8, not {self.vae_frames}",
        )
        require(
            min(self.mask_mix) >= 0 and sum(self.mask_mix) > 0,
            f"mask_mix must be non-negative with a positive sum, not {self.mask_mix}",
        )
        require(
            min(self.splice_shares) >= 0 and sum(self.splice_shares) <= 1,
            f"splice_shares must be non-negative and sum to at most 1, not {self.splice_shares}",
        )
        require(
            0 <= self.generated_history <= 1 and 0 <= (self.favourite_share or 0) <= 1,
            f"generated_history={self.generated_history} and favourite_share={self.favourite_share} "
            "must be from 0 to 1",
        )
        require(self.time_exponent > 0, f"time_exponent must be positive, not {self.time_exponent}")
        require(1 <= self.lags[0] <= self.lags[1], f"lags must satisfy 1 <= minimum <= maximum, not {self.lags}")


_RELEASE_LOOP = LoopConfig(batch_size=64, learning_rate=2e-4, beta2=0.99, warmup_epochs=0.25)
_VAE_LOOP = replace(_RELEASE_LOOP, batch_size=256, epochs=100, schedule="tenths", clip_norm=1.0, average_decay=0.0)
_DENOISER_LOOP = replace(_RELEASE_LOOP, epochs=500, schedule="thirds", weight_decay=1e-5, average_decay=0.9999)


@dataclass(frozen=True)
class Config(ModelConfig):
    """The model configuration together with the training settings."""

    data: DataConfig = field(default_factory=DataConfig)
    normalization: NormalizationConfig = field(default_factory=NormalizationConfig)
    loss: LossConfig = field(default_factory=LossConfig)
    block_loss: BlockLossConfig = field(default_factory=BlockLossConfig)
    vae_loop: LoopConfig = _VAE_LOOP
    denoiser_loop: LoopConfig = _DENOISER_LOOP

    def __post_init__(self) -> None:
        super().__post_init__()
        is_causal = self.denoiser.attention == "causal"
        require(is_causal or not self.data.teacher_forcing, "data.teacher_forcing needs denoiser.attention=causal")
        require(self.data.teacher_forcing or not self.denoiser.carry, "denoiser.carry needs data.teacher_forcing")
        require(self.vae.layout == "interhuman" or not self.data.splice, "data.splice needs InterHuman's features")

    @property
    def model(self) -> ModelConfig:
        """The part of this configuration that is stored in a checkpoint."""
        return ModelConfig(self.vae, self.text, self.denoiser, self.sampling, self.rollout)

    def adapt_to_interx(self) -> Self:
        """Return a copy with Inter-X's features, clip length and guidance, and no mirroring or swapping."""
        augmentation = replace(self.data.augmentation, mirror=False, swap=False, resize=0.0)
        block_size = self.denoiser.block
        window_size = -(-39 // block_size) * block_size
        return replace(
            self,
            vae=replace(self.vae, layout="interx"),
            denoiser=replace(self.denoiser, window=window_size, egocentric=False),
            sampling=replace(self.sampling, guidance=1.5),
            rollout=replace(
                self.rollout, context=min(self.rollout.context, window_size // block_size // 2 * block_size)
            ),
            data=replace(self.data, augmentation=augmentation, second_swap=0.0, splice=False, latent_views=1),
        )

    def adapt_to_checkpoint(self, model_config: ModelConfig, *, with_denoiser: bool) -> Self:
        """Return a copy with the VAE of `model_config` or, if `with_denoiser`, all of its model settings."""
        config = self.adapt_to_interx() if model_config.vae.layout == "interx" else self
        if not with_denoiser:
            is_egocentric = config.denoiser.egocentric and model_config.vae.kind == "linear"
            return replace(config, vae=model_config.vae, denoiser=replace(config.denoiser, egocentric=is_egocentric))
        uses_teacher_forcing = model_config.denoiser.carry or (
            config.data.teacher_forcing and model_config.denoiser.attention == "causal"
        )
        return replace(
            config,
            **vars(replace(model_config, text=replace(model_config.text, blend=None))),
            data=replace(config.data, teacher_forcing=uses_teacher_forcing),
        )

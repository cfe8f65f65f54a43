"""The configuration of the model and its training. The defaults are the official release's."""

from dataclasses import dataclass, field, replace
from typing import Literal, Self

from hhi_core.augmentation import AugmentationConfig
from hhi_core.learning import TextEncoderConfig
from hhi_core.settings import require
from hhi_core.training import LoopConfig, NormalizationConfig

Role = Literal["a", "b", "interaction"]
MAX_SAMPLING_STEPS = 500


@dataclass(frozen=True)
class VaeConfig:
    """The architecture of the hierarchical VAE."""

    layout: Literal["interhuman", "interx"] = "interhuman"
    """The feature layout. Training sets it from the dataset."""
    width: int = 256
    heads: int = 4
    feedforward: int = 1024
    dropout: float = 0.1
    encoder_layers: int = 4
    decoder_layers: int = 4
    co_blocks: int = 3
    """Depth of each CoTransformer: odd, or 0 for none."""
    tokens: int = 1
    """The number of tokens for each person's latent (z_a, z_b) and the interaction latent (z_o)."""
    latents: Literal["hierarchical", "individual", "flat"] = "hierarchical"
    """`individual` has no z_o and no CoTransformer. `flat` is one VAE over both people, with as many tokens."""
    decoder: Literal["hierarchical", "cat"] = "hierarchical"
    """`cat` has no CoTransformer in the decoder: the interaction latent reaches it only as memory."""
    interaction_head: Literal["linear", "mlp"] = "linear"
    """`linear` (release): u_o goes through the CoTransformer. `mlp` (paper): it joins the outputs in an MLP."""
    positions_per_person: bool = False
    """Use separate position embeddings for each person."""
    position_std: float = 0.02
    """The initial standard deviation of the position embeddings."""
    zero_init: bool = False
    """Zero-initialise the output projection, so that the untrained decoder outputs the mean pose."""
    log_variance_offset: float = 0.0
    """Added to the posterior's log-variance. A negative value reduces the latent noise early in training."""
    max_frames: int = 299
    frames_per_token: int = 1
    fixed_frames: int | None = None
    """Resample every clip to this many frames, and the output to the requested length."""
    interaction_encoder: Literal["co-transformer", "mlp"] = "co-transformer"
    """`mlp` replaces the encoder's CoTransformer with a residual MLP of `co_blocks` layers."""
    transform_coding: bool = False
    """Not in the paper: the transformers learn the residual of a codec that is fitted by PCA before training."""

    def __post_init__(self) -> None:
        layer_sizes = self.width, self.heads, self.feedforward, self.encoder_layers, self.decoder_layers, self.tokens
        require(
            min(*layer_sizes, self.frames_per_token) >= 1,
            "width, heads, feedforward, encoder_layers, decoder_layers, tokens and frames_per_token "
            f"must be at least 1, not {(*layer_sizes, self.frames_per_token)}",
        )
        require(
            min(self.max_frames, self.fixed_frames or 15) >= 15,
            f"max_frames={self.max_frames} and fixed_frames={self.fixed_frames} must be 15 or more",
        )
        require(
            self.width % (2 * self.heads) == 0, f"width={self.width} must be a multiple of 2 * heads = {2 * self.heads}"
        )
        require(0 <= self.dropout < 1, f"dropout must be in [0, 1), not {self.dropout}")
        require(
            self.co_blocks == 0 or (self.co_blocks > 0 and self.co_blocks % 2 == 1),
            f"co_blocks must be odd or 0, not {self.co_blocks}",
        )
        is_interaction_constant = (
            self.latents == "hierarchical" and self.co_blocks == 0 and self.interaction_head == "linear"
        )
        require(
            not is_interaction_constant,
            "with co_blocks=0, z_o does not depend on the clip; also set vae.interaction_head=mlp",
        )
        supports_mlp_encoder = self.latents == "hierarchical" and self.co_blocks > 0 and self.interaction_head == "mlp"
        require(
            supports_mlp_encoder or self.interaction_encoder != "mlp",
            "interaction_encoder=mlp needs vae.latents=hierarchical, vae.interaction_head=mlp and co_blocks above 0",
        )
        if self.transform_coding:
            require(
                self.layout == "interhuman" and self.latents == "hierarchical" and self.fixed_frames is not None,
                "transform_coding needs InterHuman's features, vae.latents=hierarchical and vae.fixed_frames",
            )
            require(
                self.tokens * self.width <= 8 * (self.fixed_frames or 0),
                f"with transform_coding, tokens * width = {self.tokens * self.width} must be at most 8 * fixed_frames",
            )

    @property
    def roles(self) -> tuple[Role, ...]:
        """The role of each consecutive group of `tokens` latent tokens. It is empty for a flat VAE."""
        return ("a", "b", "interaction")[: {"hierarchical": 3, "individual": 2, "flat": 0}[self.latents]]

    @property
    def latent_token_count(self) -> int:
        """The number of latent tokens for one clip."""
        return self.tokens * (len(self.roles) or 3)

    def get_role_slice(self, role: Role) -> slice:
        """Return the slice of the latent token axis that belongs to `role`."""
        start = self.roles.index(role) * self.tokens
        return slice(start, start + self.tokens)

    def get_input_frame_count(self, frame_count: int) -> int:
        """Return the number of frames to which a clip of `frame_count` frames is resampled for the VAE."""
        return self.fixed_frames or min(frame_count, self.max_frames)


@dataclass(frozen=True)
class TextConfig(TextEncoderConfig):
    """The frozen text encoder and the trained transformer head that processes its output."""

    encoder: str = "openai/clip-vit-large-patch14-336"
    kind: Literal["sentence", "clauses", "clip"] = "clip"
    width: int = 768
    layers: int = 2
    """Depth of the trained head."""
    heads: int = 8
    feedforward: int = 2048
    dropout: float = 0.1

    def __post_init__(self) -> None:
        require(
            min(self.width, self.heads, self.feedforward) >= 1 and self.layers >= 0,
            f"width={self.width}, heads={self.heads} and feedforward={self.feedforward} must be at least 1, "
            f"and layers={self.layers} at least 0",
        )
        require(self.width % self.heads == 0, f"width={self.width} must be a multiple of heads={self.heads}")


@dataclass(frozen=True)
class DenoiserConfig:
    """The architecture of the latent denoiser and its sampling defaults."""

    blocks: int = 9
    heads: int = 4
    feedforward: int = 1024
    condition_width: int = 768
    skips: bool = False
    """U-Net skip connections; needs an odd number of blocks."""
    zero_init: bool = False
    """AdaLN-zero: every block starts as the identity."""
    segment_encoding: bool = False
    """The paper's segment position encoding: a learned embedding for each role."""
    token_scales: tuple[float, float, float] | None = (1.0, 1.0, 5.0)
    """Factors on the two people's and the interaction latents before noising. None uses 1 / std on the training set."""
    prediction: Literal["noise", "sample"] = "noise"
    guidance: float = 3.5
    """The default guidance scale w in uncond + w (cond - uncond)."""
    sampling_steps: int = 50
    width: int | None = None
    """Not in the paper: project each role's latent tokens to one token of this width, and back with an MLP."""
    penalty: Literal["squared", "distance"] = "squared"
    """The training loss. `distance`, not in the paper, is each role's RMS error: ambiguous samples weigh less."""

    def __post_init__(self) -> None:
        layer_sizes = self.blocks, self.heads, self.feedforward, self.condition_width
        require(
            min(layer_sizes) >= 1,
            f"blocks, heads, feedforward and condition_width must be at least 1, not {layer_sizes}",
        )
        require(self.width is None or self.width >= 1, f"width must be at least 1, not {self.width}")
        require(self.condition_width % 2 == 0, f"condition_width must be even, not {self.condition_width}")
        require(
            not self.skips or self.blocks % 2 == 1, f"skips=true requires an odd number of blocks, not {self.blocks}"
        )
        require(min(self.token_scales or [1]) > 0, f"token_scales must be positive, not {self.token_scales}")
        require(
            1 <= self.sampling_steps <= MAX_SAMPLING_STEPS,
            f"sampling steps must be from 1 to {MAX_SAMPLING_STEPS}, not {self.sampling_steps}",
        )
        require(0 <= self.guidance <= 100, f"guidance must be from 0 to 100, not {self.guidance}")


@dataclass(frozen=True)
class ModelConfig:
    """The configuration that is stored in a checkpoint."""

    vae: VaeConfig = field(default_factory=VaeConfig)
    text: TextConfig = field(default_factory=TextConfig)
    denoiser: DenoiserConfig = field(default_factory=DenoiserConfig)

    def __post_init__(self) -> None:
        width_name = "vae.width" if self.denoiser.width is None else "denoiser.width"
        width = self.denoiser.width or self.vae.width
        require(
            width % self.denoiser.heads == 0,
            f"{width_name}={width} must be a multiple of denoiser.heads={self.denoiser.heads}",
        )


@dataclass(frozen=True)
class LossConfig:
    """The weights of the VAE's loss terms. The reconstruction term has weight 1."""

    joint: float = 1.0
    kl: float = 1e-4
    triplet: float = 1e-4
    margin: float = 3.0
    contact_shift: float = 0.05
    """The scale of the triplet shifts in metres, for clips with contact."""
    free_shift: float = 0.3
    """The scale of the triplet shifts in metres, for clips without contact."""
    shift_axes: Literal["xz", "xy"] = "xz"
    """`xz` is horizontal, as in the paper. `xy`, as in the release, also shifts the second person vertically."""
    pose: float = 0.0
    """Not in the paper: error of the joints relative to the pelvis, in metres."""
    step: float = 0.0
    """Not in the paper: the error of the joint displacements between frames, in metres."""
    foot_step: float = 0.0
    """Not in the paper: the displacement error of planted feet, which reduces foot skating."""
    latent_noise: float = 0.0
    """Not in the paper: the greatest scale of extra noise on the latents, for robustness to the denoiser's errors."""

    def __post_init__(self) -> None:
        weights = self.joint, self.kl, self.triplet, self.pose, self.step, self.foot_step, self.latent_noise
        require(
            min(weights) >= 0, f"joint, kl, triplet, pose, step, foot_step, latent_noise cannot be negative: {weights}"
        )
        require(
            0 < self.contact_shift <= 1 and 0 < self.free_shift <= 1,
            f"contact_shift={self.contact_shift} and free_shift={self.free_shift} must be above 0 and at most 1 m",
        )


@dataclass(frozen=True)
class DataConfig:
    """The sampling and augmentation of training clips and captions."""

    augmentation: AugmentationConfig = field(default_factory=AugmentationConfig)
    balance: bool = False
    """Sample each subdirectory of the dataset equally often."""
    second_swap: bool = True
    """For the denoiser, swap the people again after canonicalisation, as the release does."""
    latent_views: int = 8
    """Augmented views of each clip whose posteriors are cached for the denoiser. 8 covers every mirror and swap."""
    caption_dropout: float = 0.1
    caption_noise: float = 0.0
    """Noise on the frozen text features, relative to their norm. It improves generalisation to paraphrases."""

    def __post_init__(self) -> None:
        require(self.latent_views >= 1, f"latent_views must be at least 1, not {self.latent_views}")


@dataclass(frozen=True)
class Config(ModelConfig):
    """The model configuration together with the training settings."""

    data: DataConfig = field(default_factory=DataConfig)
    normalization: NormalizationConfig = field(default_factory=NormalizationConfig)
    loss: LossConfig = field(default_factory=LossConfig)
    vae_loop: LoopConfig = field(default_factory=lambda: LoopConfig(batch_size=32, epochs=1000))
    denoiser_loop: LoopConfig = field(default_factory=lambda: LoopConfig(batch_size=64, epochs=3000))

    @property
    def model(self) -> ModelConfig:
        """The part of this configuration that is stored in a checkpoint."""
        return ModelConfig(self.vae, self.text, self.denoiser)

    def adapt_to_interx(self) -> Self:
        """Return a copy with Inter-X's features and clip length and, as in its pipeline, no mirroring or swapping."""
        augmentation = replace(self.data.augmentation, mirror=False, swap=False, resize=0.0)
        data_config = replace(self.data, augmentation=augmentation, second_swap=False)
        vae_config = replace(self.vae, layout="interx", max_frames=150, transform_coding=False)
        return replace(self, vae=vae_config, data=data_config)

    def adapt_to_checkpoint(self, model_config: ModelConfig, *, with_denoiser: bool) -> Self:
        """Return a copy with the VAE of `model_config` and, if `with_denoiser`, its text encoder and denoiser."""
        config = replace(self, vae=model_config.vae)
        if not with_denoiser:
            return config
        return replace(config, text=replace(model_config.text, blend=None), denoiser=model_config.denoiser)

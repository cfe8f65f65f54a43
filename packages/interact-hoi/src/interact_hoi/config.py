"""The configuration of the generator and its training. The defaults are those of the official text model."""

from dataclasses import dataclass, field, replace
from typing import Literal, Self, get_args

from hhi_core.learning import TextEncoderConfig, TextKind
from hhi_core.settings import require
from hhi_core.training import LoopConfig

Task = Literal["text", "action", "object-to-human", "human-to-object", "prediction"]
TASKS: tuple[Task, ...] = get_args(Task)
PROMPT_TASKS: tuple[Task, ...] = ("text", "action")
"""The tasks that are not conditioned on motion."""
Solver = Literal["ddim", "ancestral"]
ContactGuidance = Literal["field", "official", "none"]
HumanRepresentation = Literal["markers", "joints", "smpl"]
Recipe = Literal["multitask", "release"]
MeshUpAxis = Literal["x", "y", "z", "-x", "-y", "-z"]
DIFFUSION_STEP_COUNT = 1000
MIN_FRAMES = 15


@dataclass(frozen=True)
class TextConfig(TextEncoderConfig):
    """The text encoder. `tokens` pass through the interaction-aware encoder; other kinds are used directly."""

    encoder: str = "distilbert/distilbert-base-uncased"
    kind: TextKind = "tokens"
    width: int = 768

    def __post_init__(self) -> None:
        require(self.kind != "clauses", "text.kind=clauses describes two people; use tokens, sentence or clip")


@dataclass(frozen=True)
class StateConfig:
    """The representation on which diffusion operates."""

    kind: Literal["raw", "local"] = "raw"
    """`raw`: the 962 unnormalised features. `local`: normalised, relative to the person's position and heading."""
    interaction: bool = True
    """Include the paper's η, the vectors from the markers to the object."""
    stride: int = 1
    """Generate one frame in every `stride`, and interpolate the others with a cubic spline."""
    object_axes: Literal["own", "standing"] = "own"
    """`own`: the mesh's axes, with a shape code of its vertices. `standing`: the object's initial upright axes, with a
    code of surface samples, which is invariant to a scan's axes and tessellation."""
    basis_points: int = 1024
    max_frames: int = 300
    human: HumanRepresentation = "markers"
    """`markers`: 77 surface markers. `joints`: 52 joint positions. `smpl`: the pelvis position, 52 parent-relative
    joint rotations and the bone offsets."""
    interaction_kind: Literal["continuous", "discrete"] = "continuous"
    """`continuous`: the interaction block holds vectors. `discrete`: it holds a binary contact label per marker."""
    object_encoder: Literal["bps", "pointnet"] = "bps"
    """`bps`: an MLP on the basis point set encoding. `pointnet`: PointNet++ on the object's sample points."""

    def __post_init__(self) -> None:
        require(1 <= self.stride <= 6, f"stride must be from 1 to 6, not {self.stride}")
        require(self.basis_points >= 1, f"basis_points must be at least 1, not {self.basis_points}")
        require(
            self.max_frames >= 2 * MIN_FRAMES, f"max_frames must be {2 * MIN_FRAMES} or more, not {self.max_frames}"
        )
        require(
            self.interaction or self.interaction_kind == "continuous",
            "interaction_kind=discrete has no effect with interaction=false; set only one of them",
        )

    @property
    def has_interaction_vectors(self) -> bool:
        """Whether the state includes the continuous marker-to-object interaction vectors."""
        return self.interaction and self.interaction_kind == "continuous"


@dataclass(frozen=True)
class DenoiserConfig:
    """The architecture of the denoising transformer."""

    width: int = 512
    heads: int = 4
    feedforward: int = 1024
    dropout: float = 0.1
    first_layers: int = 4
    """The number of layers in each stream before mutual attention."""
    mutual_layers: int = 2
    last_layers: int = 4
    frames_per_token: int = 1
    norm_first: bool = False
    """Normalise before each sublayer and zero-initialise the output, which allows a higher learning rate."""
    locality: bool = False
    """Not in the paper: bias attention towards nearby frames, and add the condition and phase to every token."""
    mask_padding: bool = False
    """Mask padding in attention. The release does not, so its output depends on the longest clip in the batch."""

    def __post_init__(self) -> None:
        layer_sizes = self.width, self.heads, self.feedforward, self.first_layers, self.mutual_layers, self.last_layers
        require(
            min(*layer_sizes, self.frames_per_token) >= 1,
            "width, heads, feedforward, frames_per_token and the layer counts must be at least 1",
        )
        require(
            self.width % (2 * self.heads) == 0, f"width={self.width} must be a multiple of 2 * heads = {2 * self.heads}"
        )
        require(0 <= self.dropout < 1, f"dropout must be in [0, 1), not {self.dropout}")


@dataclass(frozen=True)
class SamplingConfig:
    """The solver and guidance settings for sampling."""

    solver: Solver = "ddim"
    """The release uses `ancestral` with 1,000 steps."""
    steps: int = 25
    guidance: float = 2.5
    """The classifier-free guidance scale w in uncond + w (cond - uncond), for a prompt or an action."""
    contact: ContactGuidance = "field"
    """`field`: project hands and object into contact with the distance field. `official`: one gradient step."""
    steady: bool = False
    """Low-pass filter each estimate, to remove the frame-to-frame oscillation that two-frame tokens cause."""

    def __post_init__(self) -> None:
        require(
            1 <= self.steps <= DIFFUSION_STEP_COUNT, f"steps must be from 1 to {DIFFUSION_STEP_COUNT}, not {self.steps}"
        )
        require(0 <= self.guidance <= 100, f"guidance must be from 0 to 100, not {self.guidance}")
        require(
            self.solver in get_args(Solver), f"solver must be one of {', '.join(get_args(Solver))}, not {self.solver!r}"
        )
        require(
            self.contact in get_args(ContactGuidance),
            f"contact must be one of {', '.join(get_args(ContactGuidance))}, not {self.contact!r}",
        )


@dataclass(frozen=True)
class ModelConfig:
    """The configuration that is stored in a checkpoint."""

    text: TextConfig = field(default_factory=TextConfig)
    state: StateConfig = field(default_factory=StateConfig)
    denoiser: DenoiserConfig = field(default_factory=DenoiserConfig)
    sampling: SamplingConfig = field(default_factory=SamplingConfig)
    tasks: tuple[Task, ...] = ("text",)
    """The tasks that the model was trained on."""
    actions: tuple[str, ...] = ()
    """The action labels that the model has embeddings for."""


@dataclass(frozen=True)
class LossConfig:
    """The weights of the mean squared errors of the state's blocks, and of three geometric losses."""

    markers: float = 1.0
    """The person's pose, whichever `state.human` represents it."""
    marker_velocities: float = 0.1
    heights: float = 0.1
    path: float = 1.0
    """The person's floor position and heading, in the `local` state."""
    object_pose: float = 0.9
    object_velocities: float = 0.1
    interaction: float = 0.9
    foot_step: float = 0.0
    """Not in the paper: the error of the feet's displacement per frame, in metres. It reduces foot skating."""
    object_step: float = 0.0
    """Not in the paper: the error of the object's displacement per frame. It keeps a resting object stationary."""
    grip: float = 0.0
    """Not in the paper: the error of the hands' position in the object's frame during contact, in metres."""

    def __post_init__(self) -> None:
        require(
            min(vars(self).values()) >= 0, f"loss weights cannot be negative, but one is {min(vars(self).values())}"
        )


@dataclass(frozen=True)
class DataConfig:
    """The task mixture and data augmentation for training."""

    shares: tuple[float, float, float, float, float] = (4, 1, 2, 2, 2)
    """The sampling weights of the tasks: text, action, object-to-human, human-to-object, prediction."""
    augmented: bool = True
    """Also train on the variants that `augment` wrote, named NAME_aug0.npz and so on."""
    mirror: bool = False
    tempo: float = 0.0
    """The maximum relative change in playback speed."""
    resize: float = 0.0
    """The maximum relative change in scene scale."""
    caption_dropout: float = 0.1
    caption_noise: float = 0.0
    """The noise on the frozen text features, relative to their magnitude. It improves robustness to paraphrases."""
    shape_noise: float = 0.0
    """The maximum noise on the shape code, in metres. It prevents overfitting to the codes of a few objects."""
    favourites: str = ""
    """Phrases joined by +. Each one found in a clip's caption doubles its sampling weight for text and action."""

    def __post_init__(self) -> None:
        require(min(self.shares) >= 0 and sum(self.shares) > 0, f"shares={self.shares} cannot be negative, or all zero")
        require(
            0 <= self.tempo <= 0.5 and 0 <= self.resize <= 0.5,
            f"tempo and resize must be from 0 to 0.5, not {self.tempo} and {self.resize}",
        )
        require(0 <= self.caption_dropout <= 1, f"caption_dropout must be from 0 to 1, not {self.caption_dropout}")


@dataclass(frozen=True)
class Config:
    """The configuration of a model and of its training."""

    text: TextConfig = field(default_factory=TextConfig)
    state: StateConfig = field(default_factory=StateConfig)
    denoiser: DenoiserConfig = field(default_factory=DenoiserConfig)
    sampling: SamplingConfig = field(default_factory=SamplingConfig)
    data: DataConfig = field(default_factory=DataConfig)
    loss: LossConfig = field(default_factory=LossConfig)
    loop: LoopConfig = field(default_factory=lambda: LoopConfig(64, steps=200_000, schedule="constant"))
    recipe: Recipe = "multitask"
    """`release`: use the released text model's clip selection, crops, padding and weight initialisation."""

    def to_model_config(self, tasks: tuple[Task, ...], actions: tuple[str, ...]) -> ModelConfig:
        """Return the checkpoint configuration of a model that is trained on `tasks` and the labels `actions`."""
        # Contact guidance displaces markers, so it is undefined for the other human representations.
        sampling_config = self.sampling if self.state.human == "markers" else replace(self.sampling, contact="none")
        return ModelConfig(self.text, self.state, self.denoiser, sampling_config, tasks, actions)

    def replace_architecture(self, model_config: ModelConfig) -> Self:
        """Return this configuration with the text, state, denoiser and sampling sections of `model_config`."""
        text_config = replace(model_config.text, blend=None)
        return replace(
            self,
            text=text_config,
            state=model_config.state,
            denoiser=model_config.denoiser,
            sampling=model_config.sampling,
        )

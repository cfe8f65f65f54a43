"""A transform codec from clips to latent tokens, fitted in closed form. The VAE's transformers learn its residual.

It is not in the paper. It makes a small VAE reconstruct unseen motion after minutes of training instead of days.
The interaction latent holds both people's paths and headings. A person's latent holds their pose relative to those.
"""

import torch
import torch.nn.functional as F
from einops import rearrange
from jaxtyping import Float
from torch import Tensor, nn

from dhvae.config import VaeConfig
from dhvae.foot_planting import FootPlanting
from hhi_core.features import (
    FEATURE_DIM,
    POSITION_CHANNELS,
    Features,
    Normalizer,
    Tracks,
    get_joint_positions,
    interhuman,
)
from hhi_core.motion import JOINT_INDEX
from hhi_core.nn import fit_principal_components

Trajectories = Float[Tensor, "batch 2 frames 4"]
"""The pelvis's x and z, then the x and z of the direction to the person's left, times `_HEADING_WEIGHT`."""

_HEADING_WEIGHT = 0.4
_ROTATION_WEIGHT = 0.04
"""The position error, in metres, that costs as much as a unit error in a rotation matrix's entry."""
_TRACK_CHANNEL_COUNT = 192
_POSE_COMPONENT_COUNT = 72
_MIN_COEFFICIENT_STD = 0.01
_LEFT_JOINTS = [JOINT_INDEX["left_hip"], JOINT_INDEX["left_shoulder"]]
_RIGHT_JOINTS = [JOINT_INDEX["right_hip"], JOINT_INDEX["right_shoulder"]]


class SeparableCodec(nn.Module):
    """The `code_size` coefficients of greatest variance in the product of a channel basis and a temporal basis."""

    mean: Float[Tensor, " channels"]
    channel_basis: Float[Tensor, "components channels"]
    temporal_basis: Float[Tensor, "frequencies frames"]
    coefficient_indices: Float[Tensor, "2 code"]
    """The frequency and the component of each coefficient. Floats hold them exactly, also in half precision."""
    scales: Float[Tensor, " code"]

    def __init__(self, frame_count: int, channel_count: int, component_count: int, code_size: int) -> None:
        super().__init__()
        self.register_buffer("mean", torch.zeros(channel_count))
        self.register_buffer("channel_basis", torch.zeros(component_count, channel_count))
        self.register_buffer("temporal_basis", torch.zeros(frame_count, frame_count))
        self.register_buffer("coefficient_indices", torch.zeros(2, code_size))
        self.register_buffer("scales", torch.ones(code_size))

    def _flatten_indices(self) -> Tensor:
        frequency_indices, component_indices = self.coefficient_indices.long()
        return frequency_indices * len(self.channel_basis) + component_indices

    def fit(self, signals: Float[Tensor, "batch frames channels"]) -> None:
        """Fit the bases to `signals`, and select and scale the coefficients."""
        self.mean, self.channel_basis, _ = fit_principal_components(signals.flatten(0, 1), len(self.channel_basis))
        components = (signals - self.mean) @ self.channel_basis.T
        self.temporal_basis = fit_principal_components(components.mT.flatten(0, 1), signals.shape[1]).components
        stds = (self.temporal_basis @ components).square().mean(dim=0).sqrt()
        selected_stds, flat_indices = stds.flatten().topk(len(self.scales))
        self.coefficient_indices = torch.stack(torch.unravel_index(flat_indices, stds.shape)).to(signals)
        # Whitening would weight noise like the gross motion, and no scaling would hide the detail from the denoiser.
        selected_stds = selected_stds.clamp(min=_MIN_COEFFICIENT_STD)
        self.scales = (selected_stds * selected_stds.mean()).sqrt()

    def encode(self, signals: Float[Tensor, "*batch frames channels"]) -> Float[Tensor, "*batch code"]:
        """Return the scaled coefficients of `signals`, whose mean square on the fitted data is about 1."""
        coefficients = self.temporal_basis @ ((signals - self.mean) @ self.channel_basis.T)
        return coefficients.flatten(-2)[..., self._flatten_indices()] / self.scales

    def decode(self, code: Float[Tensor, "*batch code"]) -> Float[Tensor, "*batch frames channels"]:
        """Return the signals whose scaled coefficients are `code`."""
        shape = len(self.temporal_basis), len(self.channel_basis)
        coefficients = code.new_zeros(*code.shape[:-1], shape[0] * shape[1])
        coefficients = coefficients.index_copy(-1, self._flatten_indices(), code * self.scales).unflatten(-1, shape)
        return self.temporal_basis.T @ coefficients @ self.channel_basis + self.mean


def _compute_trajectories(tracks: Tracks) -> Trajectories:
    horizontal_positions = get_joint_positions(tracks)[..., ::2]
    left_vectors = (horizontal_positions[..., _LEFT_JOINTS, :] - horizontal_positions[..., _RIGHT_JOINTS, :]).sum(-2)
    return torch.cat([horizontal_positions[..., 0, :], _HEADING_WEIGHT * F.normalize(left_vectors, dim=-1)], dim=-1)


def _build_frames(trajectories: Trajectories) -> tuple[Float[Tensor, "*batch 3 3"], Float[Tensor, "*batch 1 3"]]:
    """Return the axes, as rows, and the origin of the local frame at each point of `trajectories`."""
    x, z = trajectories[..., :2].unbind(-1)
    cos, sin = F.normalize(trajectories[..., 2:], dim=-1).unbind(-1)
    zeros = torch.zeros_like(x)
    axes = torch.stack([cos, zeros, sin, zeros, zeros + 1, zeros, -sin, zeros, cos], dim=-1).unflatten(-1, (3, 3))
    return axes, torch.stack([x, zeros, z], dim=-1)[..., None, :]


def _tracks_to_poses(tracks: Tracks, trajectories: Trajectories) -> Tracks:
    axes, origins = _build_frames(trajectories)
    positions = (get_joint_positions(tracks) - origins) @ axes.mT
    return torch.cat([positions.flatten(-2), _ROTATION_WEIGHT * tracks[..., POSITION_CHANNELS.stop :]], dim=-1)


def _poses_to_tracks(poses: Tracks, trajectories: Trajectories) -> Tracks:
    axes, origins = _build_frames(trajectories)
    positions = get_joint_positions(poses) @ axes + origins
    return torch.cat([positions.flatten(-2), poses[..., POSITION_CHANNELS.stop :] / _ROTATION_WEIGHT], dim=-1)


class TransformCodec(nn.Module):
    """A frozen map between the normalised InterHuman features of a clip and its latent tokens."""

    def __init__(self, config: VaeConfig) -> None:
        super().__init__()
        assert config.fixed_frames is not None
        self.width = config.width
        self.normalizer = Normalizer(FEATURE_DIM)
        code_size = config.tokens * config.width
        self.trajectory_codec = SeparableCodec(config.fixed_frames, 4, 4, code_size // 2)
        self.pose_codec = SeparableCodec(config.fixed_frames, _TRACK_CHANNEL_COUNT, _POSE_COMPONENT_COUNT, code_size)

    def _encode_trajectories(self, features: Features) -> tuple[Float[Tensor, "batch 2 code"], Tracks]:
        """Return the code of the trajectories, and the poses relative to its decoding, which absorb its error."""
        tracks = interhuman.features_to_tracks(self.normalizer.denormalize(features))
        code = self.trajectory_codec.encode(_compute_trajectories(tracks))
        return code, _tracks_to_poses(tracks, self.trajectory_codec.decode(code))

    @torch.no_grad()
    def fit(self, features: Float[Tensor, "batch 2 frames channels"], normalizer: Normalizer) -> None:
        """Fit the codec to the clips `features`, which `normalizer` has normalised."""
        self.normalizer.load_state_dict(normalizer.state_dict())
        self.trajectory_codec.fit(_compute_trajectories(normalizer.denormalize(features)).flatten(0, 1))
        self.pose_codec.fit(self._encode_trajectories(features)[1].flatten(0, 1))

    def encode(self, features: Features) -> Float[Tensor, "batch latent_tokens width"]:
        """Return the latent tokens of person A, person B and the interaction."""
        trajectory_code, poses = self._encode_trajectories(features)
        code = torch.cat([self.pose_codec.encode(poses).flatten(1), trajectory_code.flatten(1)], dim=1)
        return code.unflatten(1, (-1, self.width))

    def decode(self, latents: Float[Tensor, "batch latent_tokens width"], plant_feet: FootPlanting) -> Features:
        """Return the features that `latents` encode. Foot contacts are not encoded, and have their mean value."""
        code = rearrange(latents, "batch (roles tokens) width -> batch roles (tokens width)", roles=3)
        trajectories = self.trajectory_codec.decode(code[:, 2].unflatten(1, (2, -1)))
        tracks = _poses_to_tracks(self.pose_codec.decode(code[:, :2]), trajectories)
        positions = plant_feet(get_joint_positions(tracks)).flatten(-2)
        velocities = positions.diff(dim=2, append=2 * positions[:, :, -1:] - positions[:, :, -2:-1])
        contacts = self.normalizer.mean[interhuman.CHANNEL_SLICES["contacts"]].expand(*tracks.shape[:-1], -1)
        return self.normalizer(torch.cat([positions, velocities, tracks[..., POSITION_CHANNELS.stop :], contacts], -1))

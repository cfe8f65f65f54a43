"""The solver state of a character, whose corrections are much larger than those of refinement."""

import torch
from jaxtyping import Float
from scipy.ndimage import gaussian_filter1d
from torch import Tensor

from hhi_core.body.rotvecs import rotmat_to_rotvec, rotvec_to_rotmat
from hhi_core.body.solver import KinematicState, SolverStepConfig

# In radians. It is below the limit at which the base class scales the whole step.
_MAX_JOINT_STEP = 0.39


class CharacterState(KinematicState):
    """A `KinematicState` that bounds the step of each joint separately."""

    def apply_step(self, step: Float[Tensor, "frames dofs"], step_config: SolverStepConfig) -> None:
        """Apply `step`. Scaling a whole frame's step for the sake of an arm would leave its feet behind."""
        rotvecs = step.unflatten(1, (-1, 3))[:, -len(step_config.free_joints) :]
        rotvecs *= (_MAX_JOINT_STEP / rotvecs.norm(dim=-1, keepdim=True)).clamp(max=1)
        super().apply_step(step, step_config)

    def smooth_corrections(
        self, initial_rotations: Float[Tensor, "frames joints 3 3"], joints: list[int], seconds: float
    ) -> None:
        """Apply a Gaussian filter of `seconds` to the rotations of `joints` relative to `initial_rotations`."""
        corrections = rotmat_to_rotvec(initial_rotations[:, joints].mT @ self.local_rotations[:, joints])
        corrections = torch.from_numpy(gaussian_filter1d(corrections.numpy(), seconds * self.fps, axis=0))
        self.local_rotations[:, joints] = initial_rotations[:, joints] @ rotvec_to_rotmat(corrections)
        self.update_kinematics()

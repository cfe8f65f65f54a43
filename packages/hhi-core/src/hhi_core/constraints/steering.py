"""Steer a generator towards constraints: choose among its samples, and optimize its noise or latents."""

import math
from collections.abc import Callable
from dataclasses import dataclass
from itertools import combinations

import torch
from jaxtyping import Float
from torch import Tensor

from hhi_core.constraints.constraint_set import ConstraintSet
from hhi_core.constraints.guide import Guide
from hhi_core.constraints.points import Points
from hhi_core.motion import BODY_JOINT_COUNT, FOOT_JOINTS, JOINT_INDEX, STANDARD_SKELETON, load_standard_rest_joints

_PARENT_JOINTS = list(STANDARD_SKELETON.parents[1:BODY_JOINT_COUNT])
_RELATION_JOINTS = [
    JOINT_INDEX[name] for name in ("pelvis", "head", "left_shoulder", "right_shoulder", "left_wrist", "right_wrist")
]
# The weights convert each prior to the constraints' unit, m².
_SKATING_WEIGHT = 0.3
_BONE_WEIGHT = 10.0
_HEIGHT_WEIGHT = 3.0
_POSE_WEIGHT = 0.3
_JERK_WEIGHT = 1e-6
_RELATION_WEIGHT = 3.0
_RELATION_DISTANCE = 0.8
# A foot counts as planted fully below the first of these heights above its rest height, and not above the second.
_STANCE_HEIGHTS = (0.015, 0.04)


@dataclass(frozen=True)
class SteeringStage:
    """The settings of one run of `steer`."""

    iterations: int
    learning_rate: float | None = None
    """Adam's initial step, in the unit of the variables. It decays along a cosine.

    None selects L-BFGS, which converges faster and more smoothly if the decoder is nearly linear.
    """
    anchor_weight: float = 0.0
    """The weight of the variables' mean squared distance from their initial values."""
    should_place: bool = True
    """Whether the sample is moved rigidly onto the constraints before each evaluation of the loss."""


def _compute_mean_square(values: Float[Tensor, "batch *shape"]) -> Float[Tensor, " batch"]:
    return values.square().flatten(1).mean(dim=1)


def _compute_skating_loss(joints: Points, stance_joints: Points, fps: float) -> Float[Tensor, " batch"]:
    """Return the loss on the horizontal velocities of the feet of `joints`, where those of `stance_joints` are low."""
    rest_heights = joints.new_tensor(load_standard_rest_joints()[FOOT_JOINTS, 1])
    heights = stance_joints[..., FOOT_JOINTS, 1].detach() - rest_heights
    weights = ((_STANCE_HEIGHTS[1] - heights) / (_STANCE_HEIGHTS[1] - _STANCE_HEIGHTS[0])).clamp(0, 1)
    velocities = joints[..., FOOT_JOINTS, ::2].diff(dim=2) * fps
    return _SKATING_WEIGHT * _compute_mean_square(velocities * weights[:, :, 1:].minimum(weights[:, :, :-1])[..., None])


class _MotionPrior:
    """A loss that keeps steered joints plausible, and as similar to `reference` as the constraints allow."""

    def __init__(self, reference: Points, fps: float, *, has_fixed_stances: bool) -> None:
        self._has_fixed_stances = has_fixed_stances
        self._fps = fps
        self._reference = reference
        self._bone_lengths, self._relations = self._measure_joints(reference)
        self._relation_weights = [(-distances / _RELATION_DISTANCE).exp() for distances in self._relations]

    @staticmethod
    def _measure_joints(joints: Points) -> tuple[Tensor, list[Tensor]]:
        """Return the bone lengths of `joints`, and for each pair of people the distances between their upper bodies."""
        bone_lengths = (joints[..., 1:, :] - joints[..., _PARENT_JOINTS, :]).norm(dim=-1)
        pairs = combinations(joints[..., _RELATION_JOINTS, :].unbind(1), 2)
        return bone_lengths, [(first[..., None, :] - second[..., None, :, :]).norm(dim=-1) for first, second in pairs]

    def compute_jerk_loss(self, joints: Points) -> Float[Tensor, " batch"]:
        """Return the loss on the jerk that steering has added to `joints`."""
        return _JERK_WEIGHT * _compute_mean_square((joints - self._reference).diff(n=3, dim=2) * self._fps**3)

    def compute_loss(self, joints: Points) -> Float[Tensor, " batch"]:
        """Return the loss of the body `joints` of each sample."""
        bone_lengths, relations = self._measure_joints(joints)
        displacements = joints - self._reference
        loss = (
            _compute_skating_loss(joints, self._reference if self._has_fixed_stances else joints, self._fps)
            + _BONE_WEIGHT * _compute_mean_square(bone_lengths - self._bone_lengths)
            + _HEIGHT_WEIGHT * _compute_mean_square(displacements[..., FOOT_JOINTS, 1].unflatten(-1, (2, 2)).amin(-2))
            + _POSE_WEIGHT * _compute_mean_square(displacements - displacements[..., :1, :])
        )
        for distances, reference_distances, weights in zip(
            relations, self._relations, self._relation_weights, strict=True
        ):
            loss = loss + _RELATION_WEIGHT * _compute_mean_square(weights * (distances - reference_distances))
        return loss


def _select_body_joints(points: Points, objective: ConstraintSet | Guide) -> Points:
    return points[:, : objective.person_count, :, :BODY_JOINT_COUNT]


@torch.no_grad()
def select_candidate(points: Points, constraints: ConstraintSet, *, should_place: bool = True) -> int:
    """Return the index of the sample of `points` that is nearest to `constraints` and skates least."""
    joints = _select_body_joints(points, constraints)
    constraint_loss = constraints.compute_loss(constraints.place(points) if should_place else points)
    return int((constraint_loss + _compute_skating_loss(joints, joints, constraints.fps)).nan_to_num(math.inf).argmin())


@torch.enable_grad()
def steer(
    variables: Float[Tensor, "batch *shape"],
    decode: Callable[[Tensor], Points],
    objective: ConstraintSet | Guide,
    stage: SteeringStage,
) -> Float[Tensor, "batch *shape"]:
    """Optimize `variables`, such as noise or latents, so that the differentiable `decode` of them meets `objective`.

    Constraints leave most joints free, so their loss also keeps the feet planted, the bone lengths, and the contacts
    between people. Each sample's result is its iterate with the lowest loss, so it is never worse than the start.
    """
    initial_variables = variables.detach().clone()
    variables = initial_variables.clone().requires_grad_()
    best_variables = initial_variables.clone()
    best_losses = variables.new_full((len(variables),), math.inf)
    prior = None

    def evaluate_loss() -> Tensor:
        nonlocal prior
        points = decode(variables).float()
        joints = _select_body_joints(points, objective)
        # A line search needs a loss that is consistent with its gradient, and the stance weights have none.
        prior = prior or _MotionPrior(joints.detach(), objective.fps, has_fixed_stances=stage.learning_rate is None)
        losses = prior.compute_jerk_loss(joints)
        if isinstance(objective, Guide):
            losses = losses + objective.compute_loss(points)
        else:
            placed_points = objective.place(points) if stage.should_place else points
            losses = losses + objective.compute_loss(placed_points) + prior.compute_loss(joints)
        losses = losses + stage.anchor_weight * _compute_mean_square(variables - initial_variables)
        improved_mask = losses.detach() < best_losses
        best_variables[improved_mask] = variables.detach()[improved_mask]
        best_losses[improved_mask] = losses.detach()[improved_mask]
        (gradient,) = torch.autograd.grad(losses.sum(), variables)
        variables.grad = gradient.contiguous()
        return losses.sum().detach()

    if stage.learning_rate is None:
        evaluation_count = stage.iterations + 1
        torch.optim.LBFGS(
            [variables], max_iter=evaluation_count, max_eval=evaluation_count, line_search_fn="strong_wolfe"
        ).step(evaluate_loss)
        return best_variables
    optimizer = torch.optim.Adam([variables], stage.learning_rate, betas=(0.8, 0.95), eps=1e-12)
    for iteration in range(stage.iterations + 1):
        progress = iteration / max(stage.iterations, 1)
        optimizer.param_groups[0]["lr"] = stage.learning_rate * math.cos(math.pi / 2 * progress)
        optimizer.step(evaluate_loss)
    return best_variables


@torch.no_grad()
def project_onto_guide(
    variables: Float[Tensor, "1 people *shape"], decode: Callable[[Tensor], Points], guide: Guide, anchor_weight: float
) -> Float[Tensor, "1 people *shape"]:
    """Return the exact minimum of `steer`'s loss for `guide`, if `decode` is affine and decodes each person separately.

    The frames before the guide's are taken to be unchanged, so the correction starts smoothly.
    """
    variable_count = variables[0, 0].numel()
    basis = torch.eye(variable_count + 1, variable_count).to(variables).view(-1, 1, *variables.shape[2:])
    # The last row of the basis is zero, and gives the unchanged joints.
    joints = decode(variables + basis).float()
    jacobian = (joints[:-1] - joints[-1]).transpose(0, 1)
    jerks = jacobian.diff(n=3, dim=2, prepend=torch.zeros_like(jacobian[:, :, :3])).flatten(2) * guide.fps**3
    weighted_jacobian = (jacobian * guide.weights.to(jacobian)[:, None]).flatten(2) / jacobian.shape[2]
    hessian = weighted_jacobian @ jacobian.flatten(2).mT + _JERK_WEIGHT / jerks.shape[2] * jerks @ jerks.mT
    hessian += anchor_weight / variable_count * basis[:-1].flatten(1)
    residuals = (guide.positions.to(joints) - joints[-1]).flatten(1)
    return variables + torch.linalg.solve(hessian, weighted_jacobian @ residuals[..., None]).view_as(variables)

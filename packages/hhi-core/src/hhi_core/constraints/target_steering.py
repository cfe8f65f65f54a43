"""Steer a stream of blocks to a target position, by turning and shifting its output.

The generator's own state is left alone: a small model that is fed steered poses drifts away from its action.
"""

from dataclasses import replace

import numpy as np

from hhi_core.motion import Motion, heading_to_rotmat

# Speeds are in m/s, and the turn rate in rad/s.
_MAX_TURN_RATE = np.radians(50)
_MAX_SIDEWAYS_SPEED = 0.25
_MIN_SPEED = 0.25
_WALKING_SPEED = 0.5
_ARRIVAL_SECONDS = 0.8
_ARRIVAL_DISTANCES = (0.4, 1.0)


def _limit_length(vector: complex, max_length: float) -> complex:
    return vector * min(1, max_length / max(abs(vector), 1e-9))


class TargetSteering:
    """The rigid transform that a stream has accumulated, and its rates. Floor positions are complex, z + ix."""

    def __init__(self) -> None:
        self._heading = 0.0
        self._shift = 0j
        self._turn_rate = 0.0
        self._added_velocity = 0j

    def _compute_rates(self, position: complex, velocity: complex, target: complex) -> tuple[float, complex]:
        """Return the turn rate and the added velocity that lead from `position` and `velocity` to `target`."""
        offset = target - position
        far_weight = np.interp(abs(offset), _ARRIVAL_DISTANCES, (0, 1))
        turn_fraction = far_weight * min(abs(velocity) / _WALKING_SPEED, 1) ** 2
        turn_rate = np.clip(np.angle(offset * velocity.conjugate()) / _ARRIVAL_SECONDS, -_MAX_TURN_RATE, _MAX_TURN_RATE)
        target_velocity = _limit_length(offset / _ARRIVAL_SECONDS, max(abs(velocity), _MIN_SPEED))
        # Far from the target, turning does the work, and little sliding is allowed. Near it, sliding does.
        correction = target_velocity - velocity
        added_velocity = correction + far_weight * (_limit_length(correction, _MAX_SIDEWAYS_SPEED) - correction)
        return turn_rate * turn_fraction, added_velocity

    def steer_block(self, block: Motion, target: tuple[float, float] | None) -> Motion:
        """Return the next `block` of the stream, with the people's midpoint led towards `target`, (x, z), if any."""
        if target is None and not (self._heading or self._shift):
            return block
        midpoints = block.joints[:, :, 0].mean(axis=0, dtype=float) @ [1j, 0, 1]
        rotation = np.exp(1j * self._heading)
        velocity = rotation * (midpoints[-1] - midpoints[0]) * block.fps / max(block.num_frames - 1, 1)
        turn_rate, added_velocity = 0.0, 0j
        if target is not None:
            start_position = rotation * midpoints[0] + self._shift
            turn_rate, added_velocity = self._compute_rates(start_position, velocity, complex(target[1], target[0]))
        # The rates change linearly over the block, so velocities are continuous.
        fractions = np.arange(1, block.num_frames + 1) / block.num_frames
        headings = self._heading + (self._turn_rate + fractions * (turn_rate - self._turn_rate)).cumsum() / block.fps
        added_velocities = self._added_velocity + fractions * (added_velocity - self._added_velocity)
        # Each frame's turn is about that frame's midpoint.
        turn_shifts = -np.diff(np.exp(1j * headings), prepend=rotation) * midpoints
        shifts = self._shift + (added_velocities / block.fps + turn_shifts).cumsum()
        self._heading, self._shift = headings[-1], shifts[-1]
        self._turn_rate, self._added_velocity = turn_rate, added_velocity
        rotmats = heading_to_rotmat(headings)
        rotations = block.rotations.copy()
        rotations[:, :, 0] = rotmats @ rotations[:, :, 0]
        translations = np.stack([shifts.imag, 0 * headings, shifts.real], axis=-1)
        return replace(block, joints=block.joints @ rotmats.mT + translations[:, None], rotations=rotations)

"""Tests of logged propensities against the frequencies of the logged actions.

Each statistic is a sum of martingale differences if the propensities are correct, so it holds for
any behavior policy, also one that is deterministic, adapts, or gives some actions probability 0.
"""

from __future__ import annotations

from typing import NamedTuple

import numpy as np
from jaxtyping import Float, Int

from jaxfqe._core.arrays import as_float, namespace, take
from jaxfqe._core.indexing import segment_sum
from jaxfqe._core.typing import Array

_MAX_ROWS = 1 << 15  # they reveal any deviation beyond the tolerances, unless an action is rare
_MAX_TRACED_ACTIONS = 256  # under a trace, actions with larger ids are not tested
_MIN_PROPENSITY = 1e-12  # the square of its inverse must fit in float32
# Smaller deviations, as fractions of all rows, can come from a rounded column.
_WEIGHT_TOLERANCE, _FREQUENCY_TOLERANCE = 0.1, 0.02


class Calibration(NamedTuple):
    """The two statistics of each action, and the z-scores by which they are violated."""

    mean_weight: Float[Array, " A"]  # of the policy that always takes the action
    weight_z_score: Float[Array, " A"]
    expected_fraction: Float[Array, " A"]  # of rows that deviate from it where it is likely
    logged_fraction: Float[Array, " A"]  # of rows with another action that is unlikely
    frequency_z_score: Float[Array, " A"]

    @property
    def z_score(self) -> Float[Array, ""]:
        return namespace(self).maximum(self.weight_z_score, self.frequency_z_score).max()

    def describe_violation(self) -> str:
        """Describe the clearest violation in a concrete calibration."""
        if self.weight_z_score.max() >= self.z_score / 2:
            action = self.weight_z_score.argmax()
            return (
                f"the importance weights of action id {action} average "
                f"{self.mean_weight[action]:.3g} instead of 1"
            )
        action = self.frequency_z_score.argmax()
        return (
            f"where it favors action id {action}, it implies another action in "
            f"{self.expected_fraction[action]:.1%} of all rows, but "
            f"{self.logged_fraction[action]:.1%} have one with a propensity below 0.5"
        )


def compute_calibration(
    action: Int[Array, " N"], propensity: Float[Array, " N"], weight: Float[Array, " N"]
) -> Calibration:
    """Test the propensities of the rows with a positive `weight`."""
    xp, stride = namespace(action, propensity, weight), len(action) // _MAX_ROWS
    if stride > 1:  # a random row of each stride cannot alias with a periodic assignment
        offsets = np.random.default_rng(0).integers(stride, size=len(action) // stride)
        rows = stride * np.arange(len(offsets)) + offsets
        action, propensity, weight = take((action, propensity, weight), rows)
    size = min(max(int(action.max()) + 1, 2), len(action) + 2) if xp is np else _MAX_TRACED_ACTIONS
    action, fraction = action.clip(0, size), weight / weight.sum().clip(1e-30)
    propensity = xp.where(weight > 0, propensity, 1).clip(_MIN_PROPENSITY)

    def sum_by_action(values: Array) -> Array:
        return segment_sum(xp.asarray(action), fraction * values, size)

    def standardize(excess: Array, variance: Array, tolerance: float) -> Array:
        return xp.where(excess > tolerance, excess / xp.sqrt(xp.maximum(variance, 1e-30)), 0)

    # The mean of 1{action} / propensity is the probability that the action is possible.
    odds = (1 - propensity) / propensity
    mean_weight, variance_terms = sum_by_action(1 + odds), fraction * odds / propensity
    weight_z_score = standardize(mean_weight - 1, sum_by_action(variance_terms), _WEIGHT_TOLERANCE)

    # A mean below 1 proves nothing, so propensities that are too high need another test.
    is_likely, is_unlikely = as_float(propensity > 0.5), as_float(propensity < 0.5)
    expected = sum_by_action(odds * is_likely)
    logged = (fraction * is_unlikely).sum() - sum_by_action(is_unlikely)
    variance = xp.maximum(
        sum_by_action(variance_terms * is_likely), (fraction**2 * is_unlikely).sum()
    )
    # With two actions, each unlikely one deviates from the other, so the fractions must be equal.
    is_binary = ((action <= 1) | (weight == 0)).all() & (np.arange(size) <= 1)
    excess = xp.where(is_binary, abs(expected - logged), expected - logged)
    frequency_z_score = standardize(excess, 2 * variance, _FREQUENCY_TOLERANCE)
    return Calibration(mean_weight, weight_z_score, expected, logged, frequency_z_score)

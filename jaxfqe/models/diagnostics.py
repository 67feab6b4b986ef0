"""Diagnostics of a fit, from which its warnings follow."""

from __future__ import annotations

import dataclasses
from collections.abc import Sequence
from typing import Any

import chex
import jax
import jax.numpy as jnp
import numpy as np

from jaxfqe._core.arrays import namespace, safe_divide
from jaxfqe._core.typing import Array, Scalar

MIN_TRANSITION_COUNT = 5  # a step with fewer logged transitions has low support
UNMEASURED = np.float32(np.nan)


@jax.tree_util.register_pytree_with_keys_class
@dataclasses.dataclass(frozen=True, eq=False)
class Diagnostics:
    """Scalars that describe a fit. NaN means that the model does not measure the quantity.

    An unmeasured field is not a leaf of the pytree, so `jax_debug_nans` accepts a whole result.

    Attributes:
        unseen_share: Fraction of the target policy's (discounted) steps that have no support.
        thin_share: Fraction that has support, but from fewer than five transitions.
        unseen_probability: The (discounted) probability that an episode reaches a step without
            support.
        supported_value: The target policy's return before it reaches such a step.
        effective_sample_size: Kish's effective number of transitions for the target policy.
        bellman_residual: Root mean square of `reward + V(next) - Q` under the target policy.
        value_spread: Standard deviation of the fitted values under the target policy,
            within each step of a per-step fit.
        growth: Factor by which the fit can amplify an error over the horizon.
        lowest_return: Minimum return of an episode whose rewards lie in the logged range.
        highest_return: Maximum return of such an episode.
        converged: False if an iterative fit stopped before convergence.
        num_events: Number of episodes whose sum of rewards differs from the median one.
        model_error: Size of the approximation error for which the intervals allow.
    """

    unseen_share: Scalar = UNMEASURED
    thin_share: Scalar = UNMEASURED
    unseen_probability: Scalar = UNMEASURED
    supported_value: Scalar = UNMEASURED
    effective_sample_size: Scalar = UNMEASURED
    bellman_residual: Scalar = UNMEASURED
    value_spread: Scalar = UNMEASURED
    growth: Scalar = UNMEASURED
    lowest_return: Scalar = UNMEASURED
    highest_return: Scalar = UNMEASURED
    converged: Scalar = True
    num_events: Scalar = UNMEASURED
    model_error: Scalar = UNMEASURED

    def open_range(
        self, lowest: float | None = None, highest: float | None = None
    ) -> tuple[Array, Array]:
        """Return the identification bounds of the value, without an allowance for sampling noise.

        Args:
            lowest: Minimum return from a step without support on. By default it follows from the
                logged rewards and the horizon.
            highest: Maximum return from such a step on, with the same default.

        Returns:
            `(low, high)`, the values that are consistent with the steps without support. Both are
            NaN if the model does not measure `unseen_probability`.
        """
        xp = namespace(self)
        probability = xp.asarray(self.unseen_probability)
        bounds = (
            xp.minimum(self.lowest_return, 0) if lowest is None else lowest,
            xp.maximum(self.highest_return, 0) if highest is None else highest,
        )
        low, high = (
            self.supported_value + probability * xp.where(probability > 0, bound, 0)
            for bound in bounds
        )
        return low, high

    def __getattribute__(self, name: str) -> Any:
        value = super().__getattribute__(name)
        # In a batch of results, an unmeasured field has the shape of the others.
        if value is UNMEASURED and (shape := getattr(vars(self)["converged"], "shape", ())):
            return np.broadcast_to(value, shape)
        return value

    def tree_flatten_with_keys(self) -> tuple[list[tuple[Any, Scalar | None]], None]:
        return [
            (jax.tree_util.GetAttrKey(name), value if is_measured(value) else None)
            for name, value in vars(self).items()
        ], None

    @classmethod
    def tree_unflatten(cls, _: None, values: Sequence[Scalar | None]) -> Diagnostics:
        return cls(*(UNMEASURED if value is None else value for value in values))


def is_measured(value: Scalar) -> bool:
    """Return false for a Python or NumPy scalar that is NaN, also if it is broadcast to a batch."""
    if isinstance(value, np.ndarray) and value.ndim and value.size and not any(value.strides):
        value = value.flat[0]
    return not (isinstance(value, float | np.floating) and np.isnan(value))


def center_by_step(next_value: Array, occupancy: Array) -> Array:
    """Subtract each step's mean from `next_value` [T, ...]; the steps' levels are not noise."""
    axes, weight = tuple(range(1, next_value.ndim)), jnp.abs(occupancy)
    total = jnp.where(weight > 0, weight * next_value, 0).sum(axes, keepdims=True)
    return next_value - safe_divide(total, weight.sum(axes, keepdims=True))


def compute_transition_diagnostics(
    count: Array, importance: Array, next_value: Array, squared_residual: Array
) -> Diagnostics:
    """Compute the diagnostics that follow from arrays with one entry per distinct transition.

    Args:
        count: Weighted number of such transitions in the log.
        importance: Derivative of the value with respect to the reward of one of them.
        next_value: Fitted value of the next observation; 0 after termination.
        squared_residual: Square of `reward + discount * next_value - Q`.
    """
    chex.assert_equal_shape([count, importance, next_value, squared_residual])
    occupancy = count * jnp.abs(importance)
    occupancy = safe_divide(occupancy, occupancy.sum())

    def compute_mean(values: Array) -> jax.Array:
        return jnp.where(occupancy > 0, occupancy * values, 0).sum()

    return Diagnostics(
        effective_sample_size=safe_divide(
            (count * importance).sum() ** 2, (count * importance**2).sum()
        ),
        bellman_residual=jnp.sqrt(compute_mean(squared_residual)),
        value_spread=jnp.sqrt(compute_mean((next_value - compute_mean(next_value)) ** 2)),
    )

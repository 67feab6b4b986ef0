"""The evaluation problem that a model receives: log, policy, horizon and initial states."""

from __future__ import annotations

import dataclasses
import numbers

import jax
import numpy as np
from jaxtyping import Float, Shaped

from jaxfqe._core.arrays import as_array, as_arrays, as_float, get_float_dtype
from jaxfqe._core.pytree import pytree, static
from jaxfqe._core.typing import Array, PyTree, Scalar, StatusCode
from jaxfqe._core.validation import (
    OK,
    Status,
    require,
    require_distributions,
    require_finite,
    require_ids,
)
from jaxfqe.episodes import Episodes
from jaxfqe.policies import ActionDistribution, Policy, PolicyInputs

_NEGLIGIBLE_DISCOUNT = 1e-3


@pytree
class Starts:
    """A distribution over n initial observations.

    Attributes:
        mass: Unnormalized probabilities [n].
        is_logged: Whether the observations are those of the K episodes, and follow their weights.
    """

    mass: Float[Array, " n"]
    is_logged: bool = static()

    def shares(self, weights: Float[Array, "*batch K"]) -> Float[Array, "... n"]:
        """Compute the probability of each initial observation.

        Args:
            weights: Episode weights [..., K].

        Returns:
            Probabilities that sum to 1 along the last axis: [..., n] if `is_logged`, else [n].
        """
        mass = weights * self.mass[(None,) * (weights.ndim - 1)] if self.is_logged else self.mass
        return mass / mass.sum(-1, keepdims=True)


@dataclasses.dataclass(frozen=True)
class Task:
    """The validated arguments of `evaluate`.

    Attributes:
        data: The log, which ends in padding episodes of weight 0.
        weights: Episode weights [K] of the estimate, around which replicates vary.
        policy: Target policy.
        horizon: Number of steps, or None to evaluate until termination.
        discount: Discount factor.
        initial: The `initial` argument, which `starts` interprets.
    """

    data: Episodes
    weights: Float[Array, " K"]
    policy: Policy
    horizon: int | None
    discount: Float[Array, ""]
    initial: PyTree | None

    def starts(self, has_state_ids: bool = False) -> tuple[PolicyInputs, Starts, StatusCode]:
        """Get the initial observations and their distribution.

        If the states are ids, a float vector as `initial` is a distribution over them. Any other
        value is one observation, or a sample of observations.

        Args:
            has_state_ids: Whether the states are ids even if their dtype is not an integer one.

        Returns:
            The n initial observations, their distribution, and `Status` flags.

        Raises:
            ValueError: If a concrete `initial` is invalid, or the log has no initial observation.
        """
        data = self.data
        if self.initial is None:
            return self._get_logged_starts()
        initial, logged = as_arrays(self.initial), jax.tree.leaves(data.observation)[0]
        has_ids = logged is data.observation and logged.ndim == 1 and logged.dtype.kind in "iub"
        if (has_state_ids or has_ids) and getattr(initial, "ndim", None) == 1:
            if initial.dtype.kind == "f":
                mass = as_float(initial)
                status = require_distributions("initial", mass[None], lambda _: "as given")
                inputs = PolicyInputs(np.arange(len(mass), dtype=np.int32), "initial[{}]".format)
                return inputs, Starts(mass, False), status
            _reject_integer_one_hot(initial, logged)
        sample = jax.tree.map(_as_sample, initial, data.observation)
        inputs = PolicyInputs(sample, "initial[{}]".format)
        status = require_finite("initial", sample, inputs.format_location)
        return inputs, Starts(np.ones(inputs.size, get_float_dtype()), False), status

    def _get_logged_starts(self) -> tuple[PolicyInputs, Starts, StatusCode]:
        data = self.data
        is_initial = data.from_start & data.is_episode
        status = require(
            (is_initial & (self.weights != 0)).any(),
            Status.BAD_EPISODES,
            lambda: "no episode in the log has its first step. Pass the states as `initial`.",
        )
        inputs = PolicyInputs.from_observations(data, data.start * is_initial.astype(np.int32))
        return inputs, Starts(as_float(is_initial), True), status

    def require_actions(self, distribution: ActionDistribution) -> StatusCode:
        """Check that the logged actions are in the policy's action space.

        Args:
            distribution: A result of `Policy.choose`.

        Returns:
            The `Status` flags of traced actions.

        Raises:
            ValueError: If the shapes differ, or a concrete action id is out of range.
        """
        data = self.data
        if distribution.action is None:
            num_actions = distribution.probability.shape[1]
            space = f"the policy's {num_actions} actions"
            return require_ids(
                "action", data.action, num_actions, space, data.format_row_location, ~data.valid
            )
        if distribution.action.shape[2:] != data.action.shape[1:]:
            raise ValueError(
                f"the policy's actions have shape {distribution.action.shape[2:]} but the logged "
                f"ones have {data.action.shape[1:]}. The shapes must be equal."
            )
        return OK

    def get_num_steps(self, model_name: str) -> int:
        """Get the number of time steps of a per-step computation.

        Args:
            model_name: Name of the computation, for the error message.

        Returns:
            The horizon, or without one the length of the longest episode.

        Raises:
            ValueError: If there is no horizon and the log is traced.
        """
        num_steps = self.horizon or self.data.max_length
        if num_steps is None:
            raise ValueError(
                f"under jit, {model_name} needs a `horizon`. Use the longest episode's length."
            )
        return num_steps


def require_whole_episodes(data: Episodes, model_name: str) -> StatusCode:
    """Check that the time step of every row is known, which `model_name` requires."""
    return require(
        data.from_start | (data.length == 0),
        Status.BAD_EPISODES,
        lambda index: (
            f"{model_name} needs each row's time step, but episode "
            f"{data.labels.get_episode_label(index)!r} lacks its first steps. Use complete "
            "episodes, or a model that pools the steps."
        ),
    )


def can_fit_per_step(task: Task) -> bool:
    """Return whether a concrete log has every row's step, and reaches all the steps that count."""
    data = task.data
    max_length = int(data.length.max())
    is_open = np.any((data.length == max_length) & ~np.asarray(data.terminated)[data.last])
    has_later_steps = is_open and (task.horizon or np.inf) > max_length
    is_complete = not has_later_steps or float(task.discount) ** max_length < _NEGLIGIBLE_DISCOUNT
    return bool(is_complete and np.all(data.from_start | (data.length == 0)))


def validate_horizon(horizon: Scalar | None) -> int | None:
    """Return `horizon` as an int or None. It may be a float or an array with an integer value."""
    if horizon is None:
        return None
    value: object = as_array(horizon)[()]
    if not isinstance(value, numbers.Real) or not 1 <= float(value) < 2**31 or value % 1 != 0:
        raise ValueError(
            f"horizon is {horizon!r}, but must be an integer from 1 to 2**31 - 1, or None to "
            "evaluate until termination. Under jit, make it a static argument."
        )
    return int(float(value))


def to_weight_units(count: float, weights: Float[Array, " K"]) -> Float[Array, ""]:
    """Return the weight of `count` transitions, scaled down if all `weights` are below 1."""
    return jax.lax.stop_gradient(as_array(count * weights.max().clip(max=1), weights.dtype))


def _reject_integer_one_hot(initial: Shaped[Array, " n"], logged: Shaped[Array, " N"]) -> None:
    """Raise if a concrete `initial` could be a distribution. A traced one is always a sample."""
    is_shorter_than_table = (len(initial) <= 1) | (as_float(logged.max()) >= len(initial))
    require(
        is_shorter_than_table | (as_float(initial).sum() != 1),
        Status.BAD_PROBABILITIES,
        lambda: (
            "initial contains integers that sum to 1, so it could be a distribution or a sample "
            "of states. Write a distribution in floats, such as [1.0, 0.0]."
        ),
    )


def _as_sample(initial: Array, logged: Shaped[Array, "N ..."]) -> Shaped[Array, "n ..."]:
    """Return one observation or a sample of them with a leading axis, like `logged`."""
    sample = initial[None] if initial.shape == logged.shape[1:] else initial
    if sample.shape[1:] != logged.shape[1:] or sample.ndim != logged.ndim or len(sample) == 0:
        raise ValueError(
            f"initial has shape {sample.shape}, but an observation has {logged.shape[1:]}. "
            "Pass one observation, or several along a leading axis."
        )
    return as_array(sample, logged.dtype) if logged.dtype.kind == "f" else sample

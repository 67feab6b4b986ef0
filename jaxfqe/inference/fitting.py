"""From a caller's arguments to a validated task, and from a task to fitted estimators."""

from __future__ import annotations

import dataclasses
from typing import Any

import chex
import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Float

from jaxfqe._core.arrays import as_array, as_float, namespace, pad
from jaxfqe._core.compat import get_unoptimized_options, is_concrete, is_eager
from jaxfqe._core.devices import get_device_profile
from jaxfqe._core.jit_cache import jit
from jaxfqe._core.padding import get_padded_episode_count
from jaxfqe._core.typing import Array, ArrayLike, PyTree, Scalar, StatusCode
from jaxfqe._core.validation import Status, get_status, raise_on_status, require
from jaxfqe.episodes import Episodes
from jaxfqe.models import Estimator, FitResult, Task
from jaxfqe.models.task import validate_horizon
from jaxfqe.policies import PolicyLike, as_policy


def build_task(
    data: Episodes,
    policy: PolicyLike,
    horizon: int | None,
    discount: Scalar,
    initial: PyTree | None,
    weights: ArrayLike | None = None,
) -> tuple[Task, StatusCode]:
    """Validate the arguments of `evaluate`, and return their task with its status."""
    if not isinstance(data, Episodes):
        raise TypeError(
            f"data is a {type(data).__name__}, not Episodes. Build it with "
            "`Episodes.from_transitions`, or with `jaxfqe.read` from a table."
        )
    padded_count, data = len(data.length), data.remove_padding()
    status = data.validate()
    raise_on_status(status)
    discount = as_float(discount)
    if discount.ndim:
        raise ValueError(f"discount has shape {discount.shape}. Pass a scalar, or use `vmap`.")
    status |= require(
        (discount >= 0) & (discount <= 1),
        Status.OUT_OF_RANGE,
        lambda: f"discount is {discount:g}, but must be a number from 0 to 1.",
    )
    episode_weights = as_float(data.is_episode)
    if weights is not None:
        episode_weights, weights_status = _validate_weights(weights, episode_weights, padded_count)
        status |= weights_status
    if is_concrete(data.length):
        data = data.pad_episodes(get_padded_episode_count(len(episode_weights)))
        episode_weights = pad(episode_weights, len(data.length))
    horizon = validate_horizon(horizon)
    return Task(data, episode_weights, as_policy(policy), horizon, discount, initial), status


def _validate_weights(
    given: ArrayLike, mask: Float[Array, " K"], padded_count: int
) -> tuple[Float[Array, " K"], StatusCode]:
    weights = as_float(given)
    if weights.shape not in (mask.shape, (padded_count,)):
        raise ValueError(
            f"weights has shape {weights.shape}, but the log has {len(mask)} episodes. "
            "Pass one weight per episode."
        )
    weights = weights[: len(mask)] * mask
    status = require(
        (weights >= 0) & (weights < np.inf),
        Status.OUT_OF_RANGE,
        lambda index: f"weights[{index}] is {weights[index]}, but must be finite and at least 0.",
    )
    message = "all weights are 0, but at least one episode must have a positive weight."
    return weights, status | require(weights.any(), Status.TOO_FEW_EPISODES, lambda: message)


def fit_estimator(estimator: Estimator, task: Task, input_status: StatusCode) -> FitResult:
    """Compute the estimate, which is NaN unless its status is OK. A concrete failure raises."""
    arguments = estimator, task.weights, input_status
    if not estimator.compiled:
        with jax.debug_nans(False):  # its influences are NaN if it has no derivative
            fit = _analyze(*arguments)
    elif estimator.cost.is_negligible and get_device_profile().is_cpu and is_eager(arguments):
        fit = _analyze_unoptimized(*arguments)
    else:
        fit = _analyze_compiled(*arguments)
    if is_concrete(fit.value, fit.influence):  # one synchronization; parameters stay on the device
        fit = jax.device_get(fit._replace(parameters=None))._replace(parameters=fit.parameters)
    raise_on_status(fit.status)
    return fit


def count_events(task: Task) -> Array:
    """Count the episodes whose sum of rewards differs from the median one."""
    returns, is_counted = task.data.returns(1.0, task.horizon), task.weights > 0
    xp = namespace(returns, is_counted)
    median = xp.sort(xp.where(is_counted, returns, np.inf))[is_counted.sum() // 2]
    return as_float(is_counted & (returns != median)).sum()


def compute_return_range(task: Task) -> tuple[Array, Array]:
    """Return the minimum and maximum return of an episode with rewards in the logged range."""
    data, discount = task.data, task.discount
    xp = namespace(data.reward, data.terminated, data.length, discount)
    horizon = task.horizon or np.inf
    is_discounted = discount < 1
    discounted_steps = (1 - discount**horizon) / xp.where(is_discounted, 1 - discount, 1)
    num_steps = xp.where(is_discounted, discounted_steps, horizon)

    def compute_max_return(reward: Array) -> Array:
        max_reward = xp.where(data.valid, reward, -np.inf).max()
        is_one_step = (max_reward == 0) | (max_reward < 0) & data.terminated.any()
        return as_array(max_reward * xp.where(is_one_step, 1, num_steps), reward.dtype)

    return -compute_max_return(-data.reward), compute_max_return(data.reward)


def _analyze(
    estimator: Estimator, weights: Float[Array, " K"], input_status: StatusCode
) -> FitResult:
    fit = estimator.analyze(weights)
    name = type(estimator).__name__
    chex.assert_rank(fit.value, 0, custom_message=f"{name} must estimate a scalar")
    chex.assert_shape(fit.influence, weights.shape, custom_message=f"{name} has wrong influences")
    # An input validation status takes precedence over the solver's status.
    status = jnp.where(input_status == 0, jnp.int32(fit.status), jnp.int32(input_status))
    status = jnp.where(status == 0, get_status(jnp.isfinite(fit.value), Status.DIVERGED), status)
    # A product, unlike `where`, makes the gradient of a failed fit NaN too.
    nan_multiplier = jnp.where(status == 0, 1, np.nan).astype(weights.dtype)

    def propagate_nan(leaf: Any) -> Any:
        is_float = isinstance(leaf, jax.Array) and jnp.issubdtype(leaf.dtype, jnp.floating)
        return leaf * nan_multiplier.astype(leaf.dtype) if is_float else leaf

    diagnostics = jax.tree.map(lambda leaf: jnp.asarray(leaf, weights.dtype), fit.diagnostics)
    return FitResult(
        propagate_nan(jnp.asarray(fit.value, weights.dtype)),
        propagate_nan(jnp.where(weights > 0, fit.influence, 0)),
        dataclasses.replace(diagnostics, converged=jnp.asarray(fit.diagnostics.converged, bool)),
        jax.tree.map(propagate_nan, fit.parameters),
        status,
        jax.lax.stop_gradient(fit.residuals),
    )


_analyze_compiled = jit(_analyze)
_analyze_unoptimized = jit(_analyze, get_options=get_unoptimized_options)

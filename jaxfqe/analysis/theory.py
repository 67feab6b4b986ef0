"""Quantities from the two papers that explain an estimate's error. Both are its derivatives."""

from __future__ import annotations

import dataclasses
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Float

from jaxfqe._core.arrays import as_array, as_float, namespace, pad, take
from jaxfqe._core.jit_cache import jit
from jaxfqe._core.typing import Array, PyTree, Scalar
from jaxfqe._core.validation import Status, require
from jaxfqe.analysis.batch import build_model_batch
from jaxfqe.episodes import Episodes
from jaxfqe.inference.evaluation import evaluate
from jaxfqe.inference.fitting import build_task
from jaxfqe.models import Estimator, Model, QFunction, Task
from jaxfqe.models.importance.ratios import get_candidate_actions
from jaxfqe.models.transitions import PolicyOutputs
from jaxfqe.policies import PolicyLike

_LINEARITY_TOLERANCE = 1e-2  # relative to the sum of the terms' magnitudes


class MarginalWeights(NamedTuple):
    """FQE as marginal importance sampling (Wang et al., 2.3).

    Attributes:
        weights: Discounted weights [N] of the log's rows, as in (9). The estimate is
            `(weights * data.reward).sum() / data.num_episodes`, which is (8).
        kappa: The mean weight under the target policy. It is 1 on-policy, and grows with the
            distribution shift. For an undiscounted per-step fit to episodes of equal length, it
            is (11).
    """

    weights: Float[Array, " N"]
    kappa: Float[Array, ""]


def marginal_weights(
    model: Model,
    data: Episodes,
    policy: PolicyLike,
    horizon: int | None = None,
    discount: Scalar = 1.0,
    initial: PyTree | None = None,
) -> MarginalWeights:
    """Compute the weight of each logged reward in `evaluate` with the same arguments.

    Args:
        model: A model that is linear in the rewards, such as `Tabular`, `Linear` or `Sieve`.
        data: Logged episodes.
        policy: Target policy. See `evaluate` for the accepted types.
        horizon: Number of steps, or None to evaluate until termination. Static under `jit`.
        discount: Discount factor in [0, 1].
        initial: Initial state distribution [S] or observations. None uses the logged ones.

    Returns:
        The weights [N] and their mean under the target policy.

    Raises:
        ValueError: If a concrete input is invalid, or the estimate is not linear in the rewards.
            Under a trace, these make the weights NaN instead.

    Examples:
        >>> import jaxfqe as fqe
        >>> data = fqe.Episodes.from_transitions(
        ...     episode=[0, 1, 2, 3],
        ...     observation=[0, 0, 0, 0],
        ...     action=[0, 0, 0, 1],
        ...     reward=[0.0, 1.0, 2.0, 4.0],
        ...     next_observation=[0, 0, 0, 0],
        ...     terminated=[True, True, True, True],
        ... )
        >>> result = fqe.theory.marginal_weights(fqe.Tabular(1, 2), data, [[0.5, 0.5]], 1)
        >>> [f"{weight:.2f}" for weight in result.weights]
        ['0.67', '0.67', '0.67', '2.00']
    """
    fit = evaluate(model, data, policy, horizon, discount, initial)  # raises on invalid inputs
    task, _ = build_task(data, policy, horizon, discount, initial)
    message = (
        f"model is a {type(model).__name__}, whose estimate is not a weighted sum of the rewards, "
        "so it has no marginal weights. Use Tabular, Linear or Sieve."
    )

    def compute_value(reward: Float[Array, " N"]) -> Float[Array, ""]:
        perturbed = dataclasses.replace(task, data=dataclasses.replace(task.data, reward=reward))
        estimator, _ = model.prepare(perturbed, model.summarize(perturbed))
        if not estimator.compiled:
            raise ValueError(message)
        return _solve_estimator(estimator, task.weights)

    reward = namespace(task.data).where(task.data.valid, task.data.reward, 0)
    gradient = as_array(jax.grad(compute_value)(reward))
    terms = gradient * reward
    is_linear = abs(terms.sum() - fit.value) <= _LINEARITY_TOLERANCE * abs(terms).sum()
    status = as_array(fit.status | require(is_linear, Status.DIVERGED, lambda: message))
    weights = pad(gradient, len(data.reward)) * _count_episodes(data)
    weights = namespace(weights, status).where(status == 0, weights, np.nan)
    return MarginalWeights(weights, (weights**2).sum() / weights.sum())


def asymptotic_variance(
    model: Model,
    data: Episodes,
    policy: PolicyLike,
    horizon: int | None = None,
    discount: Scalar = 1.0,
    initial: PyTree | None = None,
) -> Float[Array, ""]:
    """Compute the variance of `evaluate`'s estimate by (A.4) of Hao et al., their sigma^2 / N.

    It is also their efficiency bound on the variance of any regular estimator. It treats
    transitions as uncorrelated, so it holds only if the observations are Markov states.

    Args:
        model: A model that fits a Q-function.
        data: Logged episodes.
        policy: Target policy. See `evaluate` for the accepted types.
        horizon: Number of steps, or None to evaluate until termination. Static under `jit`.
        discount: Discount factor in [0, 1].
        initial: Initial state distribution [S] or observations. None uses the logged ones, and
            includes their sampling variance.

    Returns:
        The variance, a scalar.

    Raises:
        ValueError: If a concrete input is invalid, or the model fits no Q-function.
    """
    arguments = policy, horizon, discount, initial
    fit = evaluate(model, data, *arguments)
    model = fit.selection.model or model
    if fit.q is None:
        raise ValueError(
            f"model is a {type(model).__name__}, which fits no Q-function, but (A.4) is the "
            "variance of a fitted Q's value. Use `bootstrap(...).analytic_variance`."
        )
    if model.per_step:  # splitting the episodes would lose the time steps
        gradient = marginal_weights(model, data, *arguments).weights / _count_episodes(data)
        task, _ = build_task(data, *arguments)
        influence = _compute_per_step_influence(model, task, fit.q, fit.value, gradient)
    else:
        influence = evaluate(model, data.split_into_transitions(), *arguments).influence
    return (influence**2).sum()


@jit
def _solve_estimator(estimator: Estimator, weights: Float[Array, " K"]) -> Float[Array, ""]:
    return estimator.solve(weights)


def _count_episodes(data: Episodes) -> Float[Array, ""]:
    """Count the episodes without padding, which `num_episodes` includes under a trace."""
    return as_float(data.is_episode.sum())


def _compute_per_step_influence(
    model: Model,
    task: Task,
    q: QFunction,
    value: Float[Array, ""],
    reward_gradient: Float[Array, " N"],
) -> Float[Array, "T K"]:
    """Multiply each transition's residual by its reward gradient, and add the initial terms."""
    batch, num_steps = build_model_batch(model, task), task.get_num_steps("a per-step fit")
    rows = batch.transitions, reward_gradient[: len(task.data.reward)]
    start, length, rows = jax.tree.map(jnp.asarray, (task.data.start, task.data.length, rows))

    def compute_step_influence(step: Array) -> Float[Array, " K"]:
        is_active = step < length
        transitions, gradient = take(rows, jnp.where(is_active, start + step, 0))
        next_value = _compute_state_values(q, transitions.next_policy, step + 1)
        next_value = jnp.where(transitions.is_nonterminal & (step + 1 < num_steps), next_value, 0)
        targets = transitions.reward + batch.discount * next_value
        residual = targets - q(transitions.observation, transitions.action, step=step)
        return jnp.where(is_active & (gradient != 0), gradient * residual, 0)

    influence = jax.lax.map(compute_step_influence, jnp.arange(num_steps, dtype=jnp.int32))
    if not batch.starts.is_logged:
        return influence
    initial_values = _compute_state_values(q, batch.initial_policy, 0)
    return influence.at[0].add(batch.starts.shares(task.weights) * (initial_values - value))


def _compute_state_values(
    q: QFunction, outputs: PolicyOutputs, step: Array | int
) -> Float[Array, " n"]:
    """Average `q` over the target policy's actions at n observations."""
    actions = get_candidate_actions(outputs.distribution)
    q_values = jax.vmap(lambda action: q(outputs.observation, action, step=step), 1, 1)(actions)
    return (q_values * outputs.probability).sum(1)

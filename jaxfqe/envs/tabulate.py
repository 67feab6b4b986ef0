"""Conversion of any policy to a table [S, A], and the standard policies of a Q-function."""

from __future__ import annotations

import numpy as np
from jaxtyping import Float

from jaxfqe._core.arrays import as_array, namespace
from jaxfqe._core.typing import Array, ArrayLike, Scalar, StatusCode
from jaxfqe._core.validation import Status, require, require_ids
from jaxfqe.policies import ActionTable, Policy, PolicyInputs, Sampler, Table


def epsilon_greedy(q: ArrayLike, epsilon: Scalar = 0.0) -> Float[Array, "S A"]:
    """Build the epsilon-greedy policy of a Q-function. Ties go to the lowest action id.

    Args:
        q: Q-values [S, A].
        epsilon: Probability of a uniformly random action.

    Returns:
        Probabilities [S, A].

    Raises:
        ValueError: If `q` is not a matrix or contains NaN, or `epsilon` is outside [0, 1].

    Examples:
        >>> from jaxfqe import envs
        >>> envs.epsilon_greedy([[1.0, 2.0]], epsilon=0.5).tolist()
        [[0.25, 0.75]]
    """
    values, xp = _validate_q(q), namespace(q, epsilon)
    require(
        (epsilon >= 0) & (epsilon <= 1),
        Status.OUT_OF_RANGE,
        lambda: f"epsilon is {epsilon}, but must be a number from 0 to 1.",
    )
    num_actions = values.shape[1]
    is_greedy = xp.argmax(values, 1, keepdims=True) == np.arange(num_actions)[None]
    return (1 - epsilon) * is_greedy.astype(values.dtype) + epsilon / num_actions


def softmax(q: ArrayLike, temperature: Scalar = 1.0) -> Float[Array, "S A"]:
    """Build the policy whose probabilities are proportional to `exp(q / temperature)`.

    Args:
        q: Q-values [S, A].
        temperature: A positive number.

    Returns:
        Probabilities [S, A].

    Raises:
        ValueError: If `q` is not a matrix or contains NaN, or `temperature` is not positive.
    """
    values, xp = _validate_q(q), namespace(q, temperature)
    require(
        temperature > 0,
        Status.OUT_OF_RANGE,
        lambda: f"temperature is {temperature}, but must be positive. For 0, use `epsilon_greedy`.",
    )
    weights = xp.exp((values - values.max(1, keepdims=True)) / temperature)
    return weights / weights.sum(1, keepdims=True)


def tabulate_policy(
    policy: Policy, num_states: int, num_actions: int, step: int = 0
) -> tuple[Float[Array, "S A"], StatusCode]:
    """Return the action probabilities of `policy` in every state at `step`, and a status."""
    match policy:
        case Sampler():
            raise ValueError(
                "a Sampler does not provide probabilities. Pass the policy as a table or a "
                "function, or use `monte_carlo_value`."
            )
        case Table(rows) | ActionTable(rows) if len(rows) != num_states:
            raise ValueError(
                f"the policy has {len(rows)} states but the env has {num_states}. "
                "Pass one row per state."
            )
    inputs = PolicyInputs(np.arange(num_states, dtype=np.int32), "state {}".format, step)
    (probability, candidates), status = policy.choose(inputs)
    if candidates is None:
        require_num_actions(probability.shape[1], num_actions)
        return probability, status
    space, action_ids = f"the env's {num_actions} actions", np.arange(num_actions, dtype=np.int32)
    table: Array = np.zeros((num_states, num_actions), probability.dtype)
    for action, mass in zip(candidates.swapaxes(0, 1), probability.T, strict=True):
        status |= require_ids("action", action, num_actions, space, inputs.format_location)
        one_hot = action.astype(np.int32)[:, None] == action_ids[None]
        table = table + mass[:, None] * one_hot.astype(table.dtype)
    return table, status


def require_num_actions(policy_num_actions: int, env_num_actions: int) -> None:
    """Raise `ValueError` unless the policy and the env have the same number of actions."""
    if policy_num_actions != env_num_actions:
        raise ValueError(
            f"the policy has {policy_num_actions} actions but the env has {env_num_actions}. "
            "Provide one probability per action."
        )


def _validate_q(q: ArrayLike) -> Float[Array, "S A"]:
    values = as_array(q)
    values = values if values.dtype.kind in "fV" else values.astype(float)
    if values.ndim != 2:
        raise ValueError(f"q has shape {values.shape}, but must be [states, actions].")
    require(
        ~namespace(values).isnan(values),
        Status.NOT_FINITE,
        "q is NaN in state {}, action {}. Use a number, or -inf to exclude the action.".format,
    )
    return values

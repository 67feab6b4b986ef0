"""Episodes and Monte Carlo values from a jittable env."""

from __future__ import annotations

import dataclasses
import functools
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Float, Int, Shaped

from jaxfqe._core.arrays import namespace
from jaxfqe._core.typing import Array, PRNGKey, Scalar
from jaxfqe._core.validation import Status, require, require_finite
from jaxfqe.envs.base import Env
from jaxfqe.envs.simulation import simulate_chunks
from jaxfqe.envs.vector_env import TransitionChunk
from jaxfqe.episodes import Episodes
from jaxfqe.policies import PolicyLike


class MonteCarloValue(NamedTuple):
    """The result of `monte_carlo_value`.

    Attributes:
        value: Mean of the simulated returns.
        standard_error: Standard error of that mean.
    """

    value: Float[Array, ""]
    standard_error: Float[Array, ""]


def rollout(
    key: PRNGKey, env: Env, policy: PolicyLike, num_episodes: int, horizon: int
) -> Episodes:
    """Simulate episodes of a policy. It runs under `jit` and `vmap`, with the same episodes.

    Args:
        key: JAX PRNG key.
        env: A jittable simulator.
        policy: Behavior policy. See `jaxfqe.evaluate` for the accepted types.
        num_episodes: Number of episodes. Static under `jit`.
        horizon: Number of steps after which an episode is truncated. Static under `jit`.

    Returns:
        The log. Under a trace it is padded to `num_episodes * horizon` rows.

    Raises:
        ValueError: If an argument is invalid, or the policy does not suit the env. Invalid traced
            values set the log's `status` instead.

    Examples:
        >>> import jax
        >>> from jaxfqe import envs
        >>> corridor, move_right = envs.gridworld("S.G"), [1, 1, 1]
        >>> envs.rollout(jax.random.key(0), corridor, move_right, num_episodes=4, horizon=10)
        Episodes(4 episodes, 8 transitions; 4 terminated, 0 truncated)
    """
    chunks = list(simulate_chunks(key, env, policy, num_episodes, horizon))
    if isinstance(chunks[0].episode, np.ndarray):
        return _assemble_episodes(chunks, num_episodes)
    (chunk,) = chunks
    episode, columns = jax.tree.map(
        lambda leaf: leaf.swapaxes(0, 1), (chunk.episode, chunk.columns)
    )
    data = Episodes.from_padded(valid=episode < int(num_episodes), **columns)
    return dataclasses.replace(data, status=data.status | jnp.bitwise_or.reduce(chunk.status))


def monte_carlo_value(
    key: PRNGKey,
    env: Env,
    policy: PolicyLike,
    num_episodes: int,
    horizon: int,
    discount: Scalar = 1.0,
) -> MonteCarloValue:
    """Average the returns of the episodes of `rollout`, without keeping them in memory.

    Args:
        key: JAX PRNG key.
        env: A jittable simulator.
        policy: Target policy. See `jaxfqe.evaluate` for the accepted types.
        num_episodes: Number of episodes, at least 2. Static under `jit`.
        horizon: Number of steps. Static under `jit`.
        discount: Discount factor in [0, 1].

    Returns:
        The mean discounted return and its standard error.

    Raises:
        ValueError: If an argument is invalid, or a return is not finite. Invalid traced values
            make the result NaN instead.
    """
    chunks = simulate_chunks(key, env, policy, num_episodes, horizon)
    status = require(
        (discount >= 0) & (discount <= 1),
        Status.OUT_OF_RANGE,
        lambda: f"discount is {discount}, but must be a number from 0 to 1.",
    )
    if num_episodes < 2:
        raise ValueError("num_episodes is 1, but a standard error needs at least 2.")
    returns: Array = np.zeros(num_episodes + 1)  # the last entry accumulates the padding
    for chunk in chunks:
        xp = namespace(chunk, discount)
        # With an integer exponent, the gradient is finite at a discount of 0.
        with jax.numpy_dtype_promotion("standard"):
            factor = xp.power(xp.asarray(discount, float), chunk.step)
        discounted = chunk.columns["reward"] * factor
        if xp is np:
            np.add.at(np.asarray(returns), chunk.episode.ravel(), discounted.ravel())
        else:
            returns = jnp.asarray(returns).at[chunk.episode].add(discounted)
            status |= jnp.bitwise_or.reduce(chunk.status)
    returns = returns[:-1]
    status |= require_finite("the return", returns, "episode {}".format)
    returns = xp.where(status == 0, returns, np.nan)
    return MonteCarloValue(returns.mean(), returns.std(ddof=1) / int(num_episodes) ** 0.5)


def _assemble_episodes(chunks: list[TransitionChunk], num_episodes: int) -> Episodes:
    """Order the transitions by a counting sort. `chunks` is emptied to release its memory."""
    length = np.zeros(num_episodes + 1, np.intp)
    for chunk in chunks:
        np.add.at(length, chunk.episode.ravel(), 1)
    start = np.cumsum(length) - length
    row_count = start[-1]

    def allocate_column(leaf: np.ndarray) -> np.ndarray:
        return np.empty((row_count + 1, *leaf.shape[2:]), leaf.dtype)  # the last row is for padding

    columns = jax.tree.map(allocate_column, chunks[0].columns)
    while chunks:
        chunk = chunks.pop()
        rows = np.minimum(start[chunk.episode] + chunk.step, row_count)
        jax.tree.map(functools.partial(_scatter_rows, rows), columns, chunk.columns)
    return Episodes.from_transitions(
        episode=np.repeat(np.arange(num_episodes, dtype=np.int32), length[:-1]),
        **jax.tree.map(lambda column: column[:row_count], columns),
    )


def _scatter_rows(
    rows: Int[np.ndarray, "T E"],
    column: Shaped[np.ndarray, "N ..."],
    values: Shaped[np.ndarray, "T E ..."],
) -> None:
    if column.ndim > 1 and column.size:  # NumPy copies rows far faster as single items
        row_dtype = np.dtype((np.void, column[0].nbytes))
        column, values = (np.ravel(array).view(row_dtype) for array in (column, values))
    column[rows.ravel()] = values.reshape(rows.size, *column.shape[1:])

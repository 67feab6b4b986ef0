"""Textbook FQE in NumPy, one fit at a time and in batches: the baselines of the CPU benchmarks.

A `log` has the arrays `episode` (from 0, sorted), `observation`, `action`, `reward`,
`next_observation` and `terminated`, as `jaxfqe.Episodes` has.
"""

from __future__ import annotations

from collections.abc import Callable, Iterator
from types import SimpleNamespace

import numpy as np
from numpy import ndarray as Array
from numpy.random import Generator
from scipy import sparse, stats


def fit_tabular(
    log: SimpleNamespace,
    weights: Array,
    policy: Array,
    initial: Array,
    horizon: int,
    discount: float = 1.0,
    unseen: str = "zero",
) -> float:
    """Fit once under episode `weights`. `unseen` is "zero" or "pool"."""
    num_states, num_actions = policy.shape
    state, next_state, weight = log.observation, log.next_observation, weights[log.episode]
    pair = state * num_actions + log.action
    pair_total = np.bincount(pair, weight, policy.size)
    state_total = np.bincount(state, weight, num_states)
    fraction = weight * policy.ravel()[pair] / np.maximum(pair_total, 1e-300)[pair]
    if unseen == "pool":
        unsupported = (policy * (pair_total.reshape(policy.shape) == 0)).sum(1)
        fraction += weight * (unsupported / np.maximum(state_total, 1e-300))[state]
    reward = np.bincount(state, fraction * log.reward, num_states)
    continuation = discount * fraction * ~log.terminated
    if num_states > 200:
        transition = sparse.csr_array((continuation, (state, next_state)), (num_states, num_states))
    else:
        transition = np.bincount(state * num_states + next_state, continuation, num_states**2)
        transition = transition.reshape(num_states, num_states)
    value = np.zeros(num_states)
    for _ in range(horizon):
        value = reward + transition @ value
        if unseen == "pool":
            value[state_total == 0] = state_total @ value / state_total.sum()
    return initial @ value


def fit_linear(
    phi: Array,
    next_phi: Array,
    reward: Array,
    weights: Array,
    initial_phi: Array,
    horizon: int,
    ridge: float,
) -> float:
    """Fit by (A.1) and (A.2) of Hao et al. Arrays are [episode, step, ...].

    `next_phi` is 0 after a terminal transition.
    """
    d = phi.shape[-1]
    weighted = (phi * weights[:, None, None]).reshape(-1, d).T
    sigma = weighted @ phi.reshape(-1, d) + ridge * np.eye(d)
    m = np.linalg.solve(sigma, weighted @ next_phi.reshape(-1, d))
    r = np.linalg.solve(sigma, weighted @ reward.ravel())
    w = np.zeros(d)
    for _ in range(horizon):
        w = r + m @ w
    return initial_phi @ w


def bootstrap_scipy(
    rng: Generator, fit: Callable[[Array], float], num_episodes: int, num_replicates: int
) -> Array:
    """Run `scipy.stats.bootstrap` around `fit(weights)`."""
    return stats.bootstrap(
        (np.arange(num_episodes),),
        lambda indices: fit(np.bincount(indices, minlength=num_episodes).astype(float)),
        n_resamples=num_replicates,
        vectorized=False,
        method="basic",
        rng=rng,
    ).bootstrap_distribution


def draw_weight_batches(
    rng: Generator, num_episodes: int, num_replicates: int, batch_size: int
) -> Iterator[Array]:
    for start in range(0, num_replicates, batch_size):
        row_count = min(batch_size, num_replicates - start)
        indices = rng.integers(num_episodes, size=(row_count, num_episodes))
        indices += num_episodes * np.arange(row_count)[:, None]
        counts = np.bincount(indices.ravel(), minlength=indices.size)
        yield counts.reshape(indices.shape).astype("f4")


def _build_sum_matrix(groups: Array, num_groups: int) -> sparse.csr_array:
    ones = np.ones(len(groups), "f4")
    return sparse.csr_array((ones, (groups, np.arange(len(groups)))), (num_groups, len(groups)))


def bootstrap_tabular(
    rng: Generator,
    log: SimpleNamespace,
    policy: Array,
    initial: Array,
    horizon: int,
    num_replicates: int,
) -> Array:
    """Refit from float32 counts per episode, with many replicates per matrix product."""
    (num_states, num_actions), num_episodes = policy.shape, log.episode[-1] + 1
    next_state = np.where(log.terminated, num_states, log.next_observation)
    rewards, reward_index = np.unique(log.reward, return_inverse=True)
    # Continuous rewards are summed by state-action pair, since few transitions repeat.
    if has_continuous_rewards := len(rewards) > len(reward_index) / 2:
        entries = log.observation * num_actions + log.action, log.episode
        shape = policy.size, num_episodes
        reward_sums = sparse.csr_array((log.reward.astype("f4"), entries), shape)
        rewards, reward_index = np.zeros(1), 0 * reward_index
    shape = (policy.size, num_states + 1, len(rewards))
    key = np.ravel_multi_index(
        (log.observation * num_actions + log.action, next_state, reward_index), shape
    )
    unique_keys, key_index = np.unique(key, return_inverse=True)
    pair, next_state, reward_index = np.unravel_index(unique_keys, shape)
    counts = sparse.csr_array((np.ones(len(key_index), "f4"), (key_index, log.episode)))
    if counts.nnz > 0.02 * len(unique_keys) * num_episodes:
        counts = counts.toarray()
    edge_key = pair // num_actions * (num_states + 1) + next_state
    edges, edge_index = np.unique(edge_key, return_inverse=True)
    source, destination = np.divmod(edges, num_states + 1)
    sum_by_pair = _build_sum_matrix(pair, policy.size)
    sum_by_edge = _build_sum_matrix(edge_index, len(edges))
    sum_by_source = _build_sum_matrix(source, num_states + 1)
    probability = policy.ravel()[pair].astype("f4")[:, None]
    unique_reward = rewards[reward_index].astype("f4")[:, None]
    values, batch_size = [], 500 if num_states < 200 else 25
    for weights in draw_weight_batches(rng, num_episodes, num_replicates, batch_size):
        count = counts @ weights.T
        total = np.maximum(sum_by_pair @ count, 1)
        fraction = count * probability / total[pair]
        reward = sum_by_source @ (sum_by_edge @ (fraction * unique_reward))
        transition = sum_by_edge @ fraction
        if has_continuous_rewards:
            mean_rewards = (reward_sums @ weights.T / total).reshape(num_states, num_actions, -1)
            reward[:-1] = np.einsum("sab,sa->sb", mean_rewards, policy.astype("f4"))
        value = np.zeros_like(reward)
        for _ in range(horizon):
            value = reward + sum_by_source @ (transition * value[destination])
        values.append(initial @ value[:-1])
    return np.concatenate(values)


def bootstrap_per_step(
    rng: Generator, log: SimpleNamespace, policy: Array, horizon: int, num_replicates: int
) -> Array:
    """Refit one table per step. All episodes must have `horizon` steps."""
    columns = log.observation, log.action, log.reward.astype("f4"), log.next_observation
    state, action, reward, next_state = (column.reshape(-1, horizon).T for column in columns)
    sum_by_pair = [
        _build_sum_matrix(pair, policy.size) for pair in state * policy.shape[1] + action
    ]
    probability, values = policy.astype("f4")[..., None], []
    for weights in draw_weight_batches(rng, state.shape[1], num_replicates, 100):
        weights = weights.T.copy()
        value = np.zeros((len(policy), weights.shape[1]), "f4")
        for t in reversed(range(horizon)):
            total = sum_by_pair[t] @ (weights * (reward[t, :, None] + value[next_state[t]]))
            q = total / np.maximum(sum_by_pair[t] @ weights, 1)
            value = (probability * q.reshape(*policy.shape, -1)).sum(1)
        values.append((weights * value[state[0]]).mean(0))
    return np.concatenate(values)


def bootstrap_linear(
    rng: Generator,
    phi: Array,
    next_phi: Array,
    reward: Array,
    initial_phi: Array,
    horizon: int,
    ridge: float,
    num_replicates: int,
) -> Array:
    """Refit from float32 moments per episode, with many replicates per matrix product."""
    num_episodes, _, d = phi.shape
    columns = np.concatenate([phi, next_phi, reward[..., None]], 2, dtype="f4")
    moments = (columns[..., :d].transpose(0, 2, 1) @ columns).reshape(num_episodes, -1)
    values = []
    for weights in draw_weight_batches(rng, num_episodes, num_replicates, 250):
        total = (weights @ moments).reshape(len(weights), d, -1)
        solution = np.linalg.solve(total[..., :d] + ridge * np.eye(d, dtype="f4"), total[..., d:])
        w = np.zeros((len(weights), d, 1), "f4")
        for _ in range(horizon):
            w = solution[..., -1:] + solution[..., :-1] @ w
        values.append(w[..., 0] @ initial_phi)
    return np.concatenate(values)

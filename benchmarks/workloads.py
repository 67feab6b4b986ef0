"""Bootstraps that jaxfqe and its baselines all compute, from arrays in memory to replicates.

The `scale` of a builder multiplies its numbers of episodes and replicates.
"""

from __future__ import annotations

import dataclasses
import functools
from collections.abc import Callable
from types import SimpleNamespace
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from numpy import ndarray as Array

import jaxfqe as fqe
from benchmarks import baselines
from jaxfqe import envs

type Log = dict[str, Array]  # the arguments of `Episodes.from_transitions`

COLUMNS = ("episode", "observation", "action", "reward", "next_observation", "terminated")
_MIN_SCALED_SIZE = 20


@dataclasses.dataclass(frozen=True)
class Workload:
    log: Log
    model: Any
    policy: Any
    horizon: int
    num_replicates: int
    fit_numpy: Callable[[Array], float]  # one fit under episode weights
    bootstrap_numpy: Callable[[int], Array]  # takes the number of replicates
    bootstrap_torch: Callable[[int], Array]  # takes the number of replicates; imports PyTorch
    flops: float = 0.0  # of the matrix products that any batched bootstrap needs

    @property
    def num_episodes(self) -> int:
        return int(self.log["episode"][-1]) + 1

    def build_episodes(self) -> fqe.Episodes:
        return fqe.Episodes.from_transitions(**self.log)

    def bootstrap(self, data: fqe.Episodes | None = None, **options: Any) -> fqe.Bootstrap:
        data = self.build_episodes() if data is None else data
        options = {"num_replicates": self.num_replicates, "progress": False} | options
        key = jax.random.key(0)
        return fqe.bootstrap(key, self.model, data, self.policy, self.horizon, **options)

    def bootstrap_scipy(self, num_replicates: int) -> Array:
        rng = np.random.default_rng(0)
        return baselines.bootstrap_scipy(rng, self.fit_numpy, self.num_episodes, num_replicates)


def get_gymnasium_id(stem: str) -> str:
    """Return the id of the latest version of the Gymnasium environment `stem`."""
    import gymnasium

    return max(name for name in gymnasium.registry if name.startswith(stem))


def get_columns(data: fqe.Episodes) -> Log:
    return {name: np.array(getattr(data, name)) for name in COLUMNS}


def _scale_sizes(scale: float, *sizes: int) -> list[int]:
    return [max(round(scale * size), min(size, _MIN_SCALED_SIZE)) for size in sizes]


def build_tabular(
    log: Log, env: envs.FiniteMDP, policy: Array, horizon: int, num_replicates: int
) -> Workload:
    rng, task = np.random.default_rng(0), (policy, env.initial, horizon)
    columns = SimpleNamespace(**log)

    def bootstrap_torch(num_replicates: int) -> Array:
        from benchmarks import torch_baselines

        return torch_baselines.bootstrap_tabular(columns, *task, num_replicates)

    return Workload(
        log,
        fqe.Tabular(*policy.shape),
        policy,
        horizon,
        num_replicates,
        lambda weights: baselines.fit_tabular(columns, weights, *task),
        functools.partial(baselines.bootstrap_tabular, rng, columns, *task),
        bootstrap_torch,
    )


def build_cliff(
    seed: int = 0, num_episodes: int = 1000, num_replicates: int = 10_000, scale: float = 1.0
) -> Workload:
    num_episodes, num_replicates = _scale_sizes(scale, num_episodes, num_replicates)
    env = envs.cliff()
    q = envs.optimal_q(env, 100)
    data = envs.rollout(jax.random.key(seed), env, envs.epsilon_greedy(q, 0.3), num_episodes, 100)
    return build_tabular(get_columns(data), env, envs.epsilon_greedy(q, 0.1), 100, num_replicates)


def build_sepsis(
    seed: int = 0, num_episodes: int = 10_000, num_replicates: int = 1000, scale: float = 1.0
) -> Workload:
    num_episodes, num_replicates = _scale_sizes(scale, num_episodes, num_replicates)
    env, clinician_policy = envs.icu_sepsis()
    data = envs.rollout(jax.random.key(seed), env, clinician_policy, num_episodes, 100)
    return build_tabular(get_columns(data), env, clinician_policy, 100, num_replicates)


def build_random_mdp(
    num_episodes: int = 2000,
    horizon: int = 20,
    num_states: int = 50,
    num_actions: int = 4,
    reward_noise: float = 0.0,
    extra_episode_length: int = 0,
    num_replicates: int = 2000,
    scale: float = 1.0,
) -> Workload:
    """Log a uniform behavior policy. A positive `extra_episode_length` appends one episode."""
    num_episodes, num_replicates = _scale_sizes(scale, num_episodes, num_replicates)
    key, uniform = jax.random.key(0), np.full((num_states, num_actions), 1 / num_actions)
    env = envs.random_mdp(key, num_states, num_actions, reward_noise=reward_noise)
    log = get_columns(envs.rollout(key, env, uniform, num_episodes, horizon))
    if extra_episode_length:
        extra_episode = get_columns(envs.rollout(key, env, uniform, 1, extra_episode_length))
        extra_episode["episode"] += num_episodes
        log = {name: np.concatenate([log[name], extra_episode[name]]) for name in log}
    policy = np.random.default_rng(0).dirichlet(np.ones(num_actions), num_states)
    return build_tabular(log, env, policy, horizon, num_replicates)


def build_linear(
    seed: int = 0,
    num_episodes: int = 1000,
    num_replicates: int = 2000,
    num_features: int = 64,
    horizon: int = 50,
    scale: float = 1.0,
) -> Workload:
    """Simulate eight autoregressive coordinates and two actions, with random cosine features."""
    num_episodes, num_replicates = _scale_sizes(scale, num_episodes, num_replicates)
    rng, ridge = np.random.default_rng(seed), 1e-3
    action = rng.integers(2, size=(num_episodes, horizon))
    state = rng.normal(size=(num_episodes, horizon + 1, 8))
    for t in range(horizon):
        state[:, t + 1] = 0.7 * state[:, t] + 0.5 * state[:, t + 1] + 0.2 * action[:, t, None]
    state, target = state.astype("f4"), np.array([0.3, 0.7], "f4")
    reward = state[:, 1:, 0] + action
    projection = rng.normal(0, 0.4, (8, num_features)).astype("f4")
    phase = rng.uniform(0, 6.28, (2, num_features)).astype("f4")

    def featurize_jax(observation: jax.Array, action: jax.Array) -> jax.Array:
        # A GPU's default precision would round the operands to 10 bits.
        angle = jnp.matmul(observation, projection, precision="highest")
        return jnp.cos(angle + jnp.asarray(phase)[action])

    def featurize_numpy() -> tuple[Array, ...]:
        features = np.cos((state @ projection)[:, :, None] + phase)
        logged = np.take_along_axis(features[:, :-1], action[..., None, None], 2)[:, :, 0]
        expected = target @ features
        return logged, expected[:, 1:], reward, expected[:, 0].mean(0)

    @functools.cache
    def get_float64_features() -> list[Array]:
        return [array.astype(float) for array in featurize_numpy()]

    def fit_numpy(weights: Array) -> float:
        phi, next_phi, reward, initial_phi = get_float64_features()
        return baselines.fit_linear(phi, next_phi, reward, weights, initial_phi, horizon, ridge)

    def bootstrap_numpy(num_replicates: int) -> Array:
        return baselines.bootstrap_linear(rng, *featurize_numpy(), horizon, ridge, num_replicates)

    def bootstrap_torch(num_replicates: int) -> Array:
        from benchmarks import torch_baselines

        features = torch_baselines.featurize(state, action, reward, projection, phase, target)
        return torch_baselines.bootstrap_linear(*features, horizon, ridge, num_replicates)

    episode = np.repeat(np.arange(num_episodes), horizon)
    observation, next_observation = state[:, :-1].reshape(-1, 8), state[:, 1:].reshape(-1, 8)
    columns = episode, observation, action.ravel(), reward.ravel(), next_observation, episode < 0
    return Workload(
        dict(zip(COLUMNS, columns, strict=True)),
        fqe.Linear(featurize_jax, ridge=ridge),
        lambda _: jnp.asarray(target),
        horizon,
        num_replicates,
        fit_numpy,
        bootstrap_numpy,
        bootstrap_torch,
        flops=3 * num_features**2 * num_episodes * (num_replicates + horizon),
    )

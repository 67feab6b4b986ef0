"""Measure the steps per second of `envs.rollout` and of the same Gymnasium environment.

The warm eager call of jaxfqe samples the actions and returns validated `Episodes` on the host.
Gymnasium only steps, on presampled actions, and records nothing. Both policies are uniform.
"""

from __future__ import annotations

import time
from typing import Any

import gymnasium
import jax
import jax.numpy as jnp
import numpy as np

from benchmarks.workloads import get_gymnasium_id
from jaxfqe import envs

NUM_STEPS, NUM_GYMNASIUM_STEPS, HORIZON, NUM_REPEATS = 4_000_000, 50_000, 200, 3


def measure_gymnasium_rate(name: str) -> float:
    env = gymnasium.make(name, max_episode_steps=HORIZON)
    actions = np.random.default_rng(0).integers(env.action_space.n, size=NUM_GYMNASIUM_STEPS)
    env.reset(seed=0)
    start_time = time.perf_counter()
    for action in actions.tolist():
        _, _, terminated, truncated, _ = env.step(action)
        if terminated or truncated:
            env.reset()
    return NUM_GYMNASIUM_STEPS / (time.perf_counter() - start_time)


def measure_rollout_rate(env: envs.Env, policy: Any, num_episodes: int) -> float:
    start_time = time.perf_counter()
    data = envs.rollout(jax.random.key(0), env, policy, num_episodes, HORIZON)
    return data.num_transitions / (time.perf_counter() - start_time)


def run_race(name: str, env: Any) -> None:
    def apply_uniform_policy(observation: jax.Array) -> jax.Array:
        return jnp.full(env.num_actions, 1 / env.num_actions)

    pilot = envs.rollout(jax.random.key(1), env, apply_uniform_policy, 1000, HORIZON)
    num_episodes = NUM_STEPS * 1000 // pilot.num_transitions
    first, *warm = (
        measure_rollout_rate(env, apply_uniform_policy, num_episodes)
        for _ in range(1 + NUM_REPEATS)
    )
    baseline_rate = max(measure_gymnasium_rate(name) for _ in range(NUM_REPEATS))
    warm_rate = max(warm)
    print(
        f"{name:24}{baseline_rate:12,.0f}{first:14,.0f}{warm_rate:14,.0f}"
        f"{warm_rate / baseline_rate:8.0f}x"
    )


def main() -> None:
    print(f"{'steps per second':24}{'Gymnasium':>12}{'first call':>14}{'warm':>14}{'ratio':>9}")
    for stem in ("CliffWalkingSlippery-", "FrozenLake-", "Taxi-"):
        name = get_gymnasium_id(stem)
        run_race(name, envs.FiniteMDP.from_gymnasium(name))
    run_race("MountainCar-v0", envs.MountainCar())


if __name__ == "__main__":
    main()

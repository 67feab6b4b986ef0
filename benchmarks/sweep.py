"""Time a coverage study of the cliff, simulation included, against the same study in NumPy.

python -m benchmarks.sweep [DATASETS [EPISODES [REPLICATES]]]

The baselines run on a subset of the datasets, and their times are scaled.
"""

from __future__ import annotations

import sys
from types import SimpleNamespace

import jax
import numpy as np
from numpy import ndarray as Array
from numpy.random import Generator

import jaxfqe as fqe
from benchmarks import baselines, timing
from benchmarks.workloads import COLUMNS
from jaxfqe import envs

HORIZON = 100
ENV = envs.cliff()
Q = envs.optimal_q(ENV, HORIZON)
BEHAVIOR_POLICY, TARGET_POLICY = envs.epsilon_greedy(Q, 0.3), envs.epsilon_greedy(Q, 0.1)


def simulate_log(rng: Generator, num_episodes: int) -> SimpleNamespace:
    """Simulate a log in NumPy, stepping all active episodes at once."""

    def sample_categorical(cdf: Array) -> Array:
        return (rng.random((len(cdf), 1)) * cdf[:, -1:] >= cdf).sum(1)

    action_cdf, outcome_cdf = BEHAVIOR_POLICY.cumsum(1), ENV.probability.cumsum(2)
    episode, state = np.arange(num_episodes), rng.choice(len(Q), num_episodes, p=ENV.initial)
    steps = []
    while len(episode) and len(steps) < HORIZON:
        action = sample_categorical(action_cdf[state])
        index = state, action, sample_categorical(outcome_cdf[state, action])
        next_state, is_terminal = ENV.next_state[index], ENV.terminated[index]
        steps.append((episode, state, action, ENV.reward[index], next_state, is_terminal))
        episode, state = episode[~is_terminal], next_state[~is_terminal]
    columns = [np.concatenate(column) for column in zip(*steps, strict=True)]
    order = np.argsort(columns[0], kind="stable")
    log = {name: column[order] for name, column in zip(COLUMNS, columns, strict=True)}
    return SimpleNamespace(**log)


def run_numpy_study(
    is_batched: bool, num_datasets: int, num_episodes: int, num_replicates: int
) -> float:
    """Return the coverage of the basic interval."""
    rng, covered_count = np.random.default_rng(0), 0
    truth = envs.exact_value(ENV, TARGET_POLICY, HORIZON)
    for _ in range(num_datasets):
        log = simulate_log(rng, num_episodes)

        def fit_log(weights: Array, log: SimpleNamespace = log) -> float:
            return baselines.fit_tabular(log, weights, TARGET_POLICY, ENV.initial, HORIZON)

        if is_batched:
            task = log, TARGET_POLICY, ENV.initial.astype("f4"), HORIZON
            replicates = baselines.bootstrap_tabular(rng, *task, num_replicates)
        else:
            replicates = baselines.bootstrap_scipy(rng, fit_log, num_episodes, num_replicates)
        low, high = 2 * fit_log(np.ones(num_episodes)) - np.quantile(replicates, [0.95, 0.05])
        covered_count += low <= truth <= high
    return covered_count / num_datasets


def main(num_datasets: int = 1000, num_episodes: int = 100, num_replicates: int = 1000) -> None:
    def run_sweep() -> fqe.Sweep:
        problem = fqe.Problem(
            ENV, {"0.3-greedy": BEHAVIOR_POLICY}, {"0.1-greedy": TARGET_POLICY}, [HORIZON]
        )
        sizes = {"num_datasets": num_datasets, "num_replicates": num_replicates}
        return fqe.sweep(
            jax.random.key(0), {"cliff": problem}, num_episodes, progress=False, **sizes
        )

    def time_baseline(is_batched: bool, subset_size: int) -> float:
        durations = timing.measure_timing(
            lambda: run_numpy_study(is_batched, subset_size, num_episodes, num_replicates), 1
        )
        return min(durations) * num_datasets / subset_size

    (first, warm), peak = timing.measure_timing(run_sweep, 2, timeout=60), timing.get_peak_gib()
    print(f"jaxfqe        {warm:7.2f} s  first call {first:.2f} s  peak memory {peak:.2f} GiB")
    for name, is_batched, subset_size in (("batched NumPy", True, 100), ("SciPy loop", False, 5)):
        seconds = time_baseline(is_batched, subset_size)
        speedups = f"{seconds / warm:.1f}x warm, {seconds / first:.1f}x first call"
        print(f"{name:14}{seconds:7.2f} s  {speedups}")


if __name__ == "__main__":
    main(*map(int, sys.argv[1:]))

"""Measure 90% intervals with estimated propensities, for the table in docs/cross-checks.md.

python -m benchmarks.propensities [SCENARIO ...]
"""

from __future__ import annotations

import functools
import sys
from collections.abc import Callable

import jax
import jax.numpy as jnp
import numpy as np

import jaxfqe as fqe

NUM_DATASETS, TARGET_PROBABILITY = 100, 0.9


def simulate_discrete(
    rng: np.random.Generator, num_episodes: int, target_probability: float | None = None
) -> list[np.ndarray]:
    """Simulate 4 steps of 3 states. The behavior policy reads the state and the previous action."""
    state, action, steps = rng.integers(3, size=num_episodes), 0, []
    for step in range(4):
        probability = target_probability or 0.35 + 0.15 * state + 0.15 * action
        action = (rng.random(num_episodes) < probability).astype(int)
        increment = 1 * (rng.random(num_episodes) < 0.2 + 0.3 * action)
        next_state = (state + increment - (rng.random(num_episodes) < 0.3)).clip(0, 2)
        reward = 0.3 * action - 0.5 * state + rng.normal(size=num_episodes)
        steps.append((state, action, reward, next_state, np.full(num_episodes, step == 3)))
        state = next_state
    return [np.stack(column, 1) for column in zip(*steps, strict=True)]


def simulate_confounded(
    compute_risk: Callable,
    num_columns: int,
    rng: np.random.Generator,
    num_episodes: int,
    target_probability: float | None = None,
) -> list[np.ndarray]:
    """Simulate one step, in which high-risk observations are mostly treated and earn less."""
    observation = rng.normal(size=(num_episodes, num_columns))
    risk = compute_risk(observation)
    action = (rng.random(num_episodes) < (target_probability or 0.15 + 0.7 * risk)).astype(int)
    reward = 0.3 * action - 2 * risk + 0.5 * observation[:, 1] + rng.normal(size=num_episodes)
    columns = observation, action, reward, observation, np.ones(num_episodes, bool)
    return [column[:, None] for column in columns]


def make_confounded_scenario(
    compute_risk: Callable, num_columns: int, num_episodes: int
) -> tuple[Callable, int, fqe.Linear]:
    simulate = functools.partial(simulate_confounded, compute_risk, num_columns)
    return simulate, num_episodes, fqe.Linear(fqe.features.Polynomial(degree=1))


SCENARIOS = {
    "discrete": (simulate_discrete, 1000, fqe.Tabular(3, 2)),
    "threshold": make_confounded_scenario(lambda x: x[:, 0] > 0.5, 8, 500),
    "interaction": make_confounded_scenario(lambda x: (x[:, :2] > 0).all(1), 8, 1000),
    "oblique": make_confounded_scenario(lambda x: x.sum(1) > 0.5, 2, 5000),
}


def get_target_probabilities(observation: jax.Array) -> jax.Array:
    return jnp.array([1 - TARGET_PROBABILITY, TARGET_PROBABILITY])


def measure_scenario(name: str) -> None:
    (simulate, num_episodes, q_model), rng = SCENARIOS[name], np.random.default_rng(0)
    truth = simulate(rng, 1_000_000, TARGET_PROBABILITY)[2].sum(1).mean()
    models = {
        "Q alone": q_model,
        "doubly robust": fqe.DoublyRobust(q_model),
        "weighted sampling": fqe.ImportanceSampling(weighted=True),
        "sampling": fqe.ImportanceSampling(),
    }
    rows = {model_name: [] for model_name in models}
    for key in jax.random.split(jax.random.key(0), NUM_DATASETS):
        names = "observation", "action", "reward", "next_observation", "terminated"
        columns = dict(zip(names, simulate(rng, num_episodes), strict=True))
        data = fqe.Episodes.from_padded(valid=np.ones_like(columns["terminated"]), **columns)
        for model_name, model in models.items():
            result = fqe.bootstrap(
                key, model, data, get_target_probabilities, data.max_length, num_replicates=300
            )
            rows[model_name].append((result.estimate, *result.interval(), bool(result.warnings)))
    for model_name, results in rows.items():
        estimate, low, high, has_warning = np.array(results).T
        print(
            f"{name:12}{model_name:18} coverage {((low <= truth) & (truth <= high)).mean():.2f}  "
            f"width {np.median(high - low):.2f}  ideal {3.29 * estimate.std():.2f}  "
            f"bias {estimate.mean() - truth:+.3f}  warnings {has_warning.mean():.2f}",
            flush=True,
        )


if __name__ == "__main__":
    for scenario_name in sys.argv[1:] or SCENARIOS:
        measure_scenario(scenario_name)

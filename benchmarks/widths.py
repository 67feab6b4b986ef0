"""Measure the width and coverage of 90% intervals from FQE and its cross-checks, on the same logs.

python -m benchmarks.widths
"""

from __future__ import annotations

import jax
import numpy as np

import jaxfqe as fqe
from benchmarks import timing
from benchmarks.papers.hao_problems import HORIZON, build_cliff
from jaxfqe import envs

NUM_DATASETS, NUM_EPISODES, CLIFF = 200, 500, build_cliff()
TARGET, TABULAR = CLIFF.get_greedy_policy(), CLIFF.build_model()
MODELS = {
    "FQE": TABULAR,
    "Doubly robust": fqe.DoublyRobust(TABULAR),
    "Weighted doubly robust": fqe.DoublyRobust(TABULAR, weighted=True),
    "Weighted importance sampling": fqe.ImportanceSampling(weighted=True),
    "Importance sampling": fqe.ImportanceSampling(),
}


def compute_intervals(key: jax.Array) -> dict[str, tuple[float, float]]:
    simulation_key, bootstrap_key = jax.random.split(key)
    data = envs.rollout(
        simulation_key, CLIFF.env, CLIFF.get_greedy_policy(0.1), NUM_EPISODES, HORIZON
    )
    results = {
        name: fqe.bootstrap(bootstrap_key, model, data, TARGET, HORIZON, num_replicates=500)
        for name, model in MODELS.items()
    }
    importance_sampling = results["Importance sampling"]
    return {name: result.interval() for name, result in results.items()} | {
        "Importance sampling, Student's t": fqe.bounds.student_t(importance_sampling),
        "Importance sampling, Bernstein": fqe.bounds.empirical_bernstein(importance_sampling),
        "Duan-Wang": fqe.bounds.duan_wang(TABULAR, data, TARGET, HORIZON),
    }


if __name__ == "__main__":
    dataset_intervals = [
        compute_intervals(key) for key in jax.random.split(jax.random.key(6), NUM_DATASETS)
    ]
    truth = envs.exact_value(CLIFF.env, TARGET, HORIZON)
    timing.print_header("Method", "Median width", "Coverage")
    for name in dataset_intervals[0]:
        low, high = np.transpose([intervals[name] for intervals in dataset_intervals])
        is_covered = (low <= truth) & (truth <= high)
        timing.print_row(name, f"{np.median(high - low):.3g}", f"{is_covered.mean():.2f}")

"""Hao et al. on MountainCar: linear FQE's bootstrap interval and the Duan-Wang bound (C.1)."""

from __future__ import annotations

import jax
import numpy as np
import pandas as pd
from matplotlib.figure import Figure
from tqdm import tqdm

import jaxfqe as fqe
from benchmarks.papers.common import Experiment, add_legend, create_axes_grid
from benchmarks.papers.hao_problems import HORIZON, LEVEL
from jaxfqe import envs

ENV = envs.MountainCar()
BEHAVIOR_POLICY, TARGET_POLICY = ENV.policy(0.1), ENV.policy(0.0)
MODEL = fqe.Linear(fqe.features.RadialBasis(num_centers=32))
METHODS = ("FQE, our defaults", "FQE, the paper's interval", "Duan-Wang")


def compute_intervals(key: jax.Array, num_episodes: int) -> list[tuple[float, float]]:
    """Return the interval of each of `METHODS` on one log."""
    simulation_key, bootstrap_key = jax.random.split(key)
    data = envs.rollout(simulation_key, ENV, BEHAVIOR_POLICY, num_episodes, HORIZON)
    result = fqe.bootstrap(bootstrap_key, MODEL, data, TARGET_POLICY, HORIZON, num_replicates=200)
    bound = fqe.bounds.duan_wang(MODEL, data, TARGET_POLICY, HORIZON, level=LEVEL)
    return [result.interval(LEVEL), result.interval(LEVEL, "basic"), bound]


def run_experiment(experiment: Experiment) -> pd.DataFrame:
    key, num_datasets, rows = jax.random.key(11), experiment.select_size(5, 200), []
    truth = envs.monte_carlo_value(key, ENV, TARGET_POLICY, 200_000, HORIZON).value
    for num_episodes in experiment.select_size([30], [10, 30, 100, 300]):
        keys = jax.random.split(jax.random.fold_in(key, num_episodes), num_datasets)
        intervals = [
            compute_intervals(dataset_key, num_episodes) for dataset_key in tqdm(keys, leave=False)
        ]
        low, high = np.array(intervals).T
        for method, is_covered, width in zip(
            METHODS, (low <= truth) & (truth <= high), high - low, strict=True
        ):
            coverage = is_covered.mean(), is_covered.std() / num_datasets**0.5
            rows.append((num_episodes, method, *coverage, np.median(width), truth))
    columns = ["num_episodes", "method", "coverage", "coverage_se", "median_width", "truth"]
    return pd.DataFrame(rows, columns=columns)


def plot_results(table: pd.DataFrame) -> Figure:
    figure, ((left, right),) = create_axes_grid(1, 2, sharex=True)
    for method, line in table.groupby("method", sort=False):
        left.errorbar(line.num_episodes, line.coverage, 2 * line.coverage_se, marker=".")
        right.loglog(line.num_episodes, line.median_width, marker=".", label=method)
    left.axhline(LEVEL, color="black", linestyle=":")
    left.set(xlabel="episodes", ylabel="coverage")
    right.set(xlabel="episodes", ylabel="median width")
    add_legend(figure)
    return figure


if __name__ == "__main__":
    experiment = Experiment.from_arguments("hao-mountain-car", __doc__)
    table = run_experiment(experiment)
    experiment.save_results(table, plot_results(table))

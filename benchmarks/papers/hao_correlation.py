"""Figure 8 of Hao et al.: the error of the correlation between two policies' estimates.

The same logs also show whether the intervals for differences cover.
"""

from __future__ import annotations

import jax
import numpy as np
import pandas as pd
from matplotlib.figure import Figure
from tqdm import tqdm

import jaxfqe as fqe
from benchmarks.papers.common import Experiment, create_axes_grid
from benchmarks.papers.hao_problems import HORIZON, LEVEL, build_cliff
from jaxfqe import envs

CLIFF = build_cliff()
POLICIES = {"optimal": CLIFF.get_greedy_policy(), "0.1-greedy": CLIFF.get_greedy_policy(0.1)}
TRUE_DIFFERENCE = np.subtract(
    *(envs.exact_value(CLIFF.env, policy, HORIZON) for policy in POLICIES.values())
)
BASELINES = {"0.1-greedy": "coverage_minus_fqe", "logged": "coverage_minus_logged"}


def run_trial(key: jax.Array, num_episodes: int) -> list[float]:
    """Return both estimates, their correlation, the coverage flags and the silent-miss flag."""
    simulation_key, bootstrap_key = jax.random.split(key)
    data = envs.rollout(simulation_key, CLIFF.env, POLICIES["0.1-greedy"], num_episodes, HORIZON)
    comparison = fqe.compare(
        bootstrap_key, CLIFF.build_model(), data, POLICIES, HORIZON, num_replicates=1000
    )
    differences = [comparison.difference("optimal", baseline) for baseline in BASELINES]
    is_covered = [
        low <= TRUE_DIFFERENCE <= high
        for low, high in (difference.interval(LEVEL) for difference in differences)
    ]
    is_silent_miss = not (is_covered[0] or differences[0].warnings)
    return [*comparison.estimates, comparison.correlation[0, 1], *is_covered, is_silent_miss]


def run_experiment(experiment: Experiment) -> pd.DataFrame:
    num_datasets, rows = experiment.select_size(40, 1000), []
    for num_episodes in experiment.select_size([50, 500], [20, 50, 100, 300, 1000]):
        keys = jax.random.split(jax.random.fold_in(jax.random.key(8), num_episodes), num_datasets)
        trials = [run_trial(key, num_episodes) for key in tqdm(keys, leave=False)]
        optimal, greedy, correlation, *is_covered = np.array(trials).T
        truth = np.corrcoef(optimal, greedy)[0, 1]
        errors = abs(np.nan_to_num(correlation) - truth)  # constant replicates give 0
        error = errors.mean(), errors.std() / num_datasets**0.5
        rows.append((num_episodes, truth, *error, *np.mean(is_covered, 1)))
    columns = ["num_episodes", "true_correlation", "error", "error_se", *BASELINES.values()]
    columns += ["silent_miss_minus_fqe"]
    return pd.DataFrame(rows, columns=columns).assign(num_datasets=num_datasets)


def plot_results(table: pd.DataFrame) -> Figure:
    figure, ((left, right),) = create_axes_grid(1, 2, sharex=True)
    left.errorbar(table.num_episodes, table.error, 2 * table.error_se, marker=".")
    left.set(xscale="log", xlabel="episodes", ylabel="mean error of the correlation", ylim=0)
    for baseline, column in BASELINES.items():
        coverage = table[column]
        error = 2 * np.sqrt(coverage * (1 - coverage) / table.num_datasets)
        right.errorbar(
            table.num_episodes, coverage, error, marker=".", label=f"optimal - {baseline}"
        )
    right.axhline(LEVEL, color="black", linestyle=":")
    right.set(xlabel="episodes", ylabel="coverage of the difference", ylim=(0.5, 1))
    right.legend(frameon=False, loc="lower right")
    return figure


if __name__ == "__main__":
    experiment = Experiment.from_arguments("hao-correlation", __doc__)
    table = run_experiment(experiment)
    experiment.save_results(table, plot_results(table))

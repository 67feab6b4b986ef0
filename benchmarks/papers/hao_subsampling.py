"""Figure 9 of Hao et al.: coverage and time of the subsampled bootstrap with s = K ** gamma."""

from __future__ import annotations

import timeit

import jax
import pandas as pd
from matplotlib.figure import Figure

import jaxfqe as fqe
from benchmarks.papers.common import Experiment, add_legend, create_axes_grid
from benchmarks.papers.hao_problems import HORIZON, LEVEL, build_cliff
from jaxfqe import envs

CLIFF = build_cliff()
BEHAVIOR_POLICY, KEY, NUM_REPLICATES = CLIFF.get_greedy_policy(0.1), jax.random.key(9), 500
INTERVALS = {"our default interval": "bca", "the paper's interval": "basic"}


def build_resampling(gamma: float) -> fqe.ByEpisode | fqe.Subsampled:
    return fqe.ByEpisode() if gamma == 1 else fqe.Subsampled(gamma)


def time_bootstrap(data: fqe.Episodes, gamma: float) -> float:
    """Return the seconds of the fastest warm call."""
    model, policy = CLIFF.build_model(), CLIFF.get_greedy_policy()
    arguments = KEY, model, data, policy, HORIZON, 1.0, None, NUM_REPLICATES
    options = {"resampling": build_resampling(gamma), "progress": False}
    return min(timeit.repeat(lambda: fqe.bootstrap(*arguments, **options), number=1, repeat=4))


def run_experiment(experiment: Experiment) -> pd.DataFrame:
    gammas = experiment.select_size([0.6, 1], [0.3, 0.4, 0.5, 0.6, 0.7, 0.8, 1])
    num_episodes = experiment.select_size(1000, 10_000)
    table = fqe.sweep(
        KEY,
        {
            "cliff": CLIFF.build_problem(
                {"0.1-greedy": BEHAVIOR_POLICY}, {"tabular": CLIFF.build_model()}
            )
        },
        num_episodes,
        resamplings={str(gamma): build_resampling(gamma) for gamma in gammas},
        intervals=INTERVALS,
        levels=LEVEL,
        num_datasets=experiment.select_size(20, 300),
        num_replicates=NUM_REPLICATES,
        folder=experiment.get_checkpoint_directory(),
    ).to_frame()
    data = envs.rollout(KEY, CLIFF.env, BEHAVIOR_POLICY, num_episodes, HORIZON)
    table["gamma"] = table.resampling.astype(float)
    table["seconds"] = table.gamma.map({gamma: time_bootstrap(data, gamma) for gamma in gammas})
    return table[["gamma", "interval", "coverage", "coverage_se", "relative_width", "seconds"]]


def plot_results(table: pd.DataFrame) -> Figure:
    figure, ((left, right),) = create_axes_grid(1, 2, sharex=True)
    for interval, line in table.groupby("interval", sort=False):
        left.errorbar(line.gamma, line.coverage, 2 * line.coverage_se, marker=".", label=interval)
    right.plot(line.gamma, 1000 * line.seconds, marker=".", color="black")
    left.axhline(LEVEL, color="black", linestyle=":")
    left.set(xlabel=r"$\gamma$", ylabel="coverage")
    right.set(xlabel=r"$\gamma$", ylabel="milliseconds", ylim=0)
    add_legend(figure)
    return figure


if __name__ == "__main__":
    experiment = Experiment.from_arguments("hao-subsampling", __doc__)
    table = run_experiment(experiment)
    experiment.save_results(table, plot_results(table))

"""Figures 1 and 3 to 7 of Wang, Qi and Wong: the sieve's error against episodes and horizon."""

from __future__ import annotations

import jax
import numpy as np
import pandas as pd
from matplotlib.figure import Figure

import jaxfqe as fqe
from benchmarks.papers.common import Experiment, create_axes_grid

ENV = fqe.envs.SplineMDP()
TARGETS = {name: ENV.policy(name) for name in "abc"}
MODELS = {"leave-one-out": fqe.Sieve("cv"), "3 n^(1/5)": fqe.Sieve("rule")}
INITIAL_STATES = (np.arange(1000) + 0.5) / 250 - 2  # U(-2, 2), which the paper takes as known
AXES = {"horizon": "num_episodes", "num_episodes": "horizon"}  # the varied axis, and the fixed one
COLUMNS = ["model", "target", "num_episodes", "horizon", "truth", "mae", "mae_se", "bias"]
COLUMNS += ["warned", "failed"]


def run_experiment(experiment: Experiment) -> pd.DataFrame:
    horizons = experiment.select_size((20, 60), (20, 60, 200))
    problem = fqe.Problem(
        ENV, {"a": TARGETS["a"]}, TARGETS, horizons, MODELS, initial=INITIAL_STATES, truth=ENV.value
    )
    result = fqe.sweep(
        jax.random.key(2024),
        {"spline": problem},
        experiment.select_size((200, 600), (200, 600, 2000)),
        num_datasets=experiment.select_size(10, 200),
        num_replicates=0,
        folder=experiment.get_checkpoint_directory(),
    )
    return add_slopes(result.to_frame()[COLUMNS].sort_values(COLUMNS[:4], ignore_index=True))


def add_slopes(table: pd.DataFrame) -> pd.DataFrame:
    """Add to each row the log-log slopes of its two curves."""
    for axis, fixed in AXES.items():
        for _, curve in table.groupby(["model", "target", fixed]):
            slope = np.polyfit(np.log(curve[axis]), np.log(curve.mae), 1)[0]
            table.loc[curve.index, f"slope_in_{axis}"] = slope
    return table


def plot_results(table: pd.DataFrame) -> Figure:
    figure, axes = create_axes_grid(len(MODELS) * len(AXES), len(TARGETS))
    rows = [(model, axis) for model in MODELS for axis in AXES]
    for (model, axis), row in zip(rows, axes, strict=True):
        for target, ax in zip(TARGETS, row, strict=True):
            cells = table[(table.model == model) & (table.target == target)]
            for value, curve in cells.groupby(AXES[axis]):
                slope = curve[f"slope_in_{axis}"].iloc[0]
                label = f"{'n' if axis == 'horizon' else 'T'} = {value}: slope {slope:.1f}"
                ax.errorbar(curve[axis], curve.mae, 2 * curve.mae_se, marker=".", label=label)
            ax.set(xscale="log", yscale="log", title=f"({target}), K by {model}")
            ax.set_xlabel("horizon T" if axis == "horizon" else "episodes n")
            ticks = cells[axis].unique()
            ax.set_xticks(ticks, map(str, ticks))
            ax.set_xticks([], minor=True)
            ax.legend(fontsize="x-small", frameon=False)
        row[0].set_ylabel("mean absolute error")
    return figure


if __name__ == "__main__":
    experiment = Experiment.from_arguments("wang", __doc__)
    table = run_experiment(experiment)
    experiment.save_results(table, plot_results(table))

"""Figure 7 of Hao et al.: coverage and width on the cliff, under three behavior policies."""

from __future__ import annotations

import jax
import pandas as pd
from matplotlib.figure import Figure

import jaxfqe as fqe
from benchmarks.papers.common import Experiment, add_legend, create_axes_grid
from benchmarks.papers.hao_problems import LEVEL, build_cliff
from jaxfqe import envs

COLUMNS = ["logger", "num_episodes", "method", "coverage", "coverage_se", "lower_too_high"]
COLUMNS += ["width", "true_width", "warned"]
DEFAULT_METHOD = "FQE, our defaults"


def run_experiment(experiment: Experiment) -> pd.DataFrame:
    cliff = build_cliff()
    behavior_policies = {
        "on-policy": None,
        "0.1-greedy": cliff.get_greedy_policy(0.1),
        "softmax": envs.softmax(cliff.q),
    }
    bounds = {"Student's t": fqe.bounds.student_t, "Bernstein": fqe.bounds.empirical_bernstein}
    fqe_replicates = experiment.select_size(200, 1000)
    studies = [  # a closed-form bound uses no replicates
        (cliff.build_model(), {DEFAULT_METHOD: "bca"}, fqe_replicates),
        (cliff.build_model(unseen="zero"), {"FQE, as in the paper": "basic"}, fqe_replicates),
        (fqe.ImportanceSampling(), {f"IS, {name}": bound for name, bound in bounds.items()}, 1),
    ]
    tables = [
        fqe.sweep(
            jax.random.key(7),
            {"cliff": cliff.build_problem(behavior_policies, {"model": model})},
            experiment.select_size([20, 100], [10, 20, 50, 100, 200, 500]),
            intervals=intervals,
            levels=LEVEL,
            num_datasets=experiment.select_size(30, 1000),
            num_replicates=num_replicates,
            folder=experiment.get_checkpoint_directory(str(index)),
        ).to_frame()
        for index, (model, intervals, num_replicates) in enumerate(studies)
    ]
    return pd.concat(tables).rename(columns={"interval": "method"})[COLUMNS]


def plot_results(table: pd.DataFrame) -> Figure:
    figure, axes = create_axes_grid(2, 3, sharex=True, sharey="row")
    for (top, bottom), (behavior_name, rows) in zip(
        axes.T, table.groupby("logger", sort=False), strict=True
    ):
        for method, line in rows.groupby("method", sort=False):
            top.errorbar(line.num_episodes, line.coverage, 2 * line.coverage_se, marker=".")
            bottom.loglog(line.num_episodes, line.width, marker=".", label=method)
        reference = rows[rows.method == DEFAULT_METHOD]
        bottom.plot(
            reference.num_episodes, reference.true_width, "k--", label="FQE, Monte Carlo interval"
        )
        top.axhline(LEVEL, color="black", linestyle=":")
        top.set_title(f"{behavior_name} log")
        bottom.set_xlabel("episodes")
    axes[0, 0].set_ylabel("coverage")
    axes[1, 0].set_ylabel("mean width")
    add_legend(figure)
    return figure


if __name__ == "__main__":
    experiment = Experiment.from_arguments("hao-coverage", __doc__)
    table = run_experiment(experiment)
    experiment.save_results(table, plot_results(table))

"""Measure the coverage of default 90% intervals, and how often a miss has no warning.

python -m benchmarks.coverage [PROBLEM ...] [--datasets 1000] [--output build/coverage]

Finished cells are checkpointed, so an interrupted run resumes. The figure shows every
saved table.
"""

from __future__ import annotations

import argparse
import dataclasses
from collections.abc import Callable
from pathlib import Path
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import pandas as pd
from matplotlib.figure import Figure

import jaxfqe as fqe
from benchmarks.papers.common import COLORS, add_legend, create_axes_grid
from benchmarks.workloads import get_gymnasium_id
from jaxfqe import envs

LEVEL = 0.9
COLUMNS = ["problem", "logger", "target", "num_episodes", "coverage", "coverage_se"]
COLUMNS += ["lower_too_high", "relative_width", "warned", "silent_miss"]
COLUMNS += ["variance", "bootstrap_variance", "analytic_variance"]


def build_problem(
    env: envs.FiniteMDP, horizon: int, temperature: float, epsilon: float = 0.1, **options: Any
) -> fqe.Problem:
    """Evaluate the optimal policy on-policy, and under two exploratory behavior policies."""
    q = envs.optimal_q(env, horizon)
    behavior_policies = {
        "on-policy": None,
        "epsilon-greedy": envs.epsilon_greedy(q, epsilon),
        "softmax": envs.softmax(q, temperature),
    }
    return fqe.Problem(
        env, behavior_policies, {"optimal": envs.epsilon_greedy(q)}, [horizon], **options
    )


def load_gymnasium_env(stem: str) -> envs.FiniteMDP:
    return envs.FiniteMDP.from_gymnasium(get_gymnasium_id(stem))


def build_linear_mdp() -> fqe.Problem:
    env, table = envs.linear_mdp(jax.random.key(1), 100, 3, 6, termination=0.05)
    model = fqe.Linear(lambda state, action: jnp.asarray(table, float)[state, action])
    return build_problem(env, 10, 0.2, 0.3, models={"linear": model})


def build_sepsis(target: str) -> fqe.Problem:
    env, clinician_policy = envs.icu_sepsis()
    if target == "optimal":
        optimal_policy = envs.optimal_policy(env, 100)
        return fqe.Problem(
            env, {"clinicians": clinician_policy}, {"optimal": optimal_policy}, [100]
        )
    return fqe.Problem(env, {"on-policy": None}, {"clinicians": clinician_policy}, [100])


def select_behavior_policy(behavior_name: str, problem: fqe.Problem) -> fqe.Problem:
    return dataclasses.replace(problem, loggers={behavior_name: problem.loggers[behavior_name]})


class Study(NamedTuple):
    problem: Callable[[], fqe.Problem]
    episode_counts: tuple[int, ...]
    large_episode_counts: tuple[int, ...] = ()  # only for the epsilon-greedy behavior policy
    num_replicates: int = 1000


EPISODE_COUNTS = (10, 20, 50, 100, 1000)
STUDIES = {
    "cliff": Study(lambda: build_problem(envs.cliff(), 60, 1.0), EPISODE_COUNTS, (10_000,)),
    "FrozenLake": Study(
        lambda: build_problem(load_gymnasium_env("FrozenLake-"), 100, 0.05), EPISODE_COUNTS
    ),
    "random": Study(
        lambda: build_problem(envs.random_mdp(jax.random.key(0), 10, 3), 10, 0.2, 0.3),
        EPISODE_COUNTS,
    ),
    "linear": Study(build_linear_mdp, (10, 50, 1000)),
    "Taxi": Study(
        lambda: build_problem(load_gymnasium_env("Taxi-"), 50, 0.5), (100, 1000), (), 256
    ),
    "sepsis": Study(lambda: build_sepsis("clinicians"), (100, 1000, 10_000), (), 256),
    "sepsis-optimal": Study(lambda: build_sepsis("optimal"), (1000,)),
}


def run_study(name: str, num_datasets: int, output_directory: Path) -> pd.DataFrame:
    study = STUDIES[name]
    subproblems = [(study.problem(), study.episode_counts)]
    if study.large_episode_counts:
        subproblems.append(
            (select_behavior_policy("epsilon-greedy", study.problem()), study.large_episode_counts)
        )
    tables = [
        fqe.sweep(
            jax.random.key(2027),
            {name: problem},
            episode_counts,
            levels=LEVEL,
            num_datasets=num_datasets,
            num_replicates=study.num_replicates,
            folder=output_directory / "cells" / f"{name}-{num_datasets}-{index}",
        ).to_frame()
        for index, (problem, episode_counts) in enumerate(subproblems)
    ]
    return pd.concat(tables)[COLUMNS].sort_values(["logger", "num_episodes"])


def plot_results(table: pd.DataFrame) -> Figure:
    """Plot each cell's coverage, with a hollow marker if over half of its datasets warn."""
    names = table.problem.str.removesuffix("-optimal")
    problems = table.groupby(names, sort=False)
    figure, axes = create_axes_grid(-(-len(problems) // 3), 3, sharex=True, sharey=True)
    colors = dict(zip(table.logger.unique(), COLORS, strict=False))
    for ax, (name, cells) in zip(axes.flat, problems, strict=False):
        for behavior_name, line in cells.groupby("logger"):
            x, y, color = line.num_episodes, line.coverage, colors[behavior_name]
            ax.errorbar(x, y, 2 * line.coverage_se, color=color, label=f"{behavior_name} log")
            face_colors = ["white" if fraction > 0.5 else color for fraction in line.warned]
            ax.scatter(x, y, c=face_colors, edgecolors=color, zorder=3)
        ax.axhline(LEVEL, color="black", linestyle=":")
        ax.set(title=name, xscale="log")
    figure.supxlabel("episodes (hollow: most datasets warn)")
    figure.supylabel("coverage of the 90% interval")
    add_legend(figure, 4)
    return figure


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("problems", nargs="*", choices=STUDIES)
    parser.add_argument("--datasets", type=int, default=1000)
    parser.add_argument("--output", type=Path, default=Path("build/coverage"))
    options = parser.parse_args()
    for name in options.problems or STUDIES:
        table = run_study(name, options.datasets, options.output)
        table.to_csv(options.output / f"{name}.csv", index=False)
        print(table.to_string(index=False, float_format="{:.3g}".format), flush=True)
    table_paths = [path for name in STUDIES if (path := options.output / f"{name}.csv").exists()]
    table = pd.concat(map(pd.read_csv, table_paths), ignore_index=True)
    plot_results(table).savefig(options.output / "all.png")


if __name__ == "__main__":
    main()

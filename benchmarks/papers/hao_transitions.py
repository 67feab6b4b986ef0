"""The table and Figure 10 of Hao et al.: resampling episodes, against resampling transitions.

It runs on Markov data, and again with a hidden offset on all the rewards of each episode.
"""

from __future__ import annotations

import dataclasses
import itertools

import jax
import numpy as np
import pandas as pd
from matplotlib.figure import Figure
from tqdm import tqdm

import jaxfqe as fqe
from benchmarks.papers.common import Experiment, add_legend, create_axes_grid
from benchmarks.papers.hao_problems import HORIZON, LEVEL, SolvedMDP, build_cliff, build_taxi
from jaxfqe import envs

NUM_EPISODES = 1500  # at which the cliff's interval is as wide as the paper's
OFFSETS = {"Markov": 0.0, "hidden offsets": 0.5}
RESAMPLINGS = {"by episodes": fqe.ByEpisode(), "by transitions": fqe.ByTransition()}
TRUE_DISTRIBUTION = "true distribution"

type Errors = dict[tuple[str, str], dict[str, np.ndarray]]  # by problem and data, then by method


def simulate_errors(experiment: Experiment, mdp: SolvedMDP) -> dict[str, dict[str, np.ndarray]]:
    """Return the errors of estimates over many logs, and of replicates pooled over a few."""
    task = (mdp.get_greedy_policy(), HORIZON, 1.0, mdp.env.initial)
    truth = envs.exact_value(mdp.env, mdp.get_greedy_policy(), HORIZON)
    errors = {
        variant: {name: [] for name in (TRUE_DISTRIBUTION, *RESAMPLINGS)} for variant in OFFSETS
    }
    for seed in tqdm(range(experiment.select_size(100, 1000)), leave=False):
        simulation_key, bootstrap_key = jax.random.split(jax.random.key(seed))
        log = envs.rollout(
            simulation_key, mdp.env, mdp.get_greedy_policy(0.1), NUM_EPISODES, HORIZON
        )
        signs = np.random.default_rng(seed).choice(np.float32([-1, 1]), NUM_EPISODES)
        for variant, offset in OFFSETS.items():
            data = dataclasses.replace(log, reward=log.reward + offset * signs[log.episode])
            arguments = (mdp.build_model(), data, *task)
            errors[variant][TRUE_DISTRIBUTION].append([fqe.evaluate(*arguments).value - truth])
            if seed >= experiment.select_size(1, 20):
                continue
            for name, resampling in RESAMPLINGS.items():
                result = fqe.bootstrap(
                    bootstrap_key, *arguments, 500, resampling=resampling, progress=False
                )
                errors[variant][name].append(result.replicates - result.estimate)
    return {
        variant: {name: np.concatenate(arrays) for name, arrays in methods.items()}
        for variant, methods in errors.items()
    }


def summarize_errors(errors: Errors) -> pd.DataFrame:
    quantiles = [(1 - LEVEL) / 2, (1 + LEVEL) / 2]
    rows = [
        (*case, method, values.var(ddof=1), *np.quantile(values, quantiles))
        for case, methods in errors.items()
        for method, values in methods.items()
    ]
    return pd.DataFrame(rows, columns=["problem", "data", "method", "variance", "low", "high"])


def plot_results(errors: Errors) -> Figure:
    figure, axes = create_axes_grid(2, 2)
    for ax, (case, methods) in zip(axes.flat, errors.items(), strict=True):
        bins = np.linspace(-4, 4, 33) * methods[TRUE_DISTRIBUTION].std()
        ax.hist(
            methods[TRUE_DISTRIBUTION], bins, density=True, color="0.8", label=TRUE_DISTRIBUTION
        )
        for name in RESAMPLINGS:
            ax.hist(methods[name], bins, density=True, histtype="step", linewidth=1.5, label=name)
        ax.set(title=", ".join(case), xlabel="error", yticks=[])
    add_legend(figure)
    return figure


if __name__ == "__main__":
    experiment = Experiment.from_arguments("hao-transitions", __doc__)
    by_problem = {
        "cliff": simulate_errors(experiment, build_cliff()),
        "Taxi": simulate_errors(experiment, build_taxi()),
    }
    errors = {
        (name, variant): by_problem[name][variant]
        for name, variant in itertools.product(by_problem, OFFSETS)
    }
    experiment.save_results(summarize_errors(errors), plot_results(errors))

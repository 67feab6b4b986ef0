"""The contents of the `.fqe` fixtures in this directory, which every later release must read.

`python -m tests.io.saved.samples NAME...` writes new fixtures. Those that a release wrote are
never rewritten.
"""

import dataclasses
import sys
from pathlib import Path

import jax
import numpy as np

import jaxfqe as fqe
from jaxfqe import features
from jaxfqe.io.storage import VERSION
from jaxfqe.labels import Labels


def get_fixture_path(name, version=VERSION):
    return Path(__file__).with_name(f"{name}-v{version}.fqe")


def make_episodes():
    """Action 0 has reward 1 and action 1 has reward 2. One episode is truncated."""
    action = np.array([0, 1, 0, 1, 1, 0])
    return fqe.Episodes.from_transitions(
        episode=["Zoë", "Zoë", "007", "$x$", "$x$", "王"],
        observation=[0, 1, 1, 0, 1, 0],
        action=action,
        reward=action + 1,
        next_observation=[1, 1, 0, 1, 0, 1],
        terminated=[0, 1, 1, 0, 1, 0],
        propensity=np.full(6, 0.5),
        labels=Labels(
            states=np.array(["ill", "well"], object),
            actions=np.array(["wait", "treat"]),
            rows=np.arange(2, 8),
            notes=("Ends: as the column says.",),
        ),
    )


def make_results():
    """With horizon 1, "wait" has value 1 and "treat" has value 2."""
    model, data = fqe.Tabular(2, 2), make_episodes()
    policies = {"wait": np.array([0, 0]), "treat": np.array([1, 1]), 0.25: [[0.75, 0.25]] * 2}
    key, clusters = jax.random.key(0), fqe.ByCluster(["a", "b", "a", "c"])
    return {
        "fit": fqe.evaluate(model, data, policies["treat"], horizon=1),
        "bootstrap": fqe.bootstrap(key, model, data, policies[0.25], 2, num_replicates=100),
        "comparison": fqe.compare(
            key, model, data, policies, 1, 1.0, None, 100, resampling=clusters
        ),
    }


def make_fits():
    """A fit with each kind of linear Q-function, with some arguments and their Q-values."""
    rng = np.random.default_rng(0)
    state, ids = rng.integers(5, size=120), rng.integers(2, size=120)
    cases = {
        "one-hot": (fqe.Linear(features.OneHot()), ids),
        "polynomial": (fqe.Linear(features.Polynomial(2)), ids),
        "splines": (fqe.Linear(features.Splines(4)), ids),
        "tiles": (fqe.Linear(features.TileCoding(3, 2)), ids),
        "bumps": (fqe.Linear(features.RadialBasis(3)), ids),
        "waves, continuous actions": (fqe.Linear(features.RandomFourier(4)), ids / 2),
        "per step": (fqe.Linear(features.Polynomial(1), per_step=True), ids),
        "sieve": (fqe.Sieve(), ids),
    }

    def fit_model(model, action):
        data = fqe.Episodes.from_transitions(
            episode=np.arange(120) // 2,
            observation=state,
            action=action,
            reward=state * (action + 1),
            next_observation=np.roll(state, -1),
            terminated=np.arange(120) % 2,
        )
        fit = fqe.evaluate(model, data, fqe.policies.Deterministic(lambda _: action[0]), horizon=2)
        return fit, (state[:6], action[:6]), fit(state[:6], action[:6])

    return {name: fit_model(*case) for name, case in cases.items()}


def make_random_episodes():
    """30 episodes of 3 steps, with 3 states and 2 actions."""
    rng = np.random.default_rng(1)
    state, action = rng.integers(3, size=(30, 4)), rng.integers(2, size=90)
    return fqe.Episodes.from_transitions(
        episode=np.arange(90) // 3,
        observation=state[:, :-1].ravel(),
        action=action,
        reward=state[:, :-1].ravel() + action + rng.normal(size=90),
        next_observation=state[:, 1:].ravel(),
        terminated=np.arange(90) % 3 == 2,
        propensity=np.full(90, 0.5),
    )


POLICY = np.array([[0.25, 0.75], [0.5, 0.5], [0.875, 0.125]])
RESAMPLINGS = {
    "episodes": fqe.ByEpisode(),
    "exponential": fqe.Exponential(),
    "transitions": fqe.ByTransition(),
    "clusters": fqe.ByCluster(np.arange(30) // 2),
    "subsampled": fqe.Subsampled(0.8),
}


def run_bootstrap(name, num_replicates, extend=None):
    """A bootstrap with `RESAMPLINGS[name]`, or a comparison if `name` is "comparison"."""
    arguments = jax.random.key(5), fqe.Tabular(3, 2), make_random_episodes()
    options = {"horizon": 3, "num_replicates": num_replicates, "extend": extend}
    if name == "comparison":
        return fqe.compare(*arguments, {"a": POLICY, "b": POLICY[::-1]}, **options)
    return fqe.bootstrap(*arguments, POLICY, resampling=RESAMPLINGS[name], **options)


def make_extensions():
    """Results with 20 replicates, each paired with its extension to 30."""
    results = {name: run_bootstrap(name, 20) for name in (*RESAMPLINGS, "comparison")}
    return {name: (result, run_bootstrap(name, 10, result)) for name, result in results.items()}


def make_step_fits():
    """Per-step fits, each with the arguments of its Q-function and the values [3, 6] by step."""
    models = {
        "tabular": fqe.Tabular(3, 2, per_step=True),
        "linear": fqe.Linear(features.OneHot(), per_step=True),
        "splines": fqe.Linear(features.Splines(4), per_step=True),
        "sieve": fqe.Sieve(),
    }
    data, arguments = make_random_episodes(), (np.arange(6) // 2, np.arange(6) % 2)
    fits = {name: fqe.evaluate(model, data, POLICY, 3, 0.9) for name, model in models.items()}
    return {
        name: (fit, arguments, np.stack([fit.q(*arguments, step=step) for step in range(3)]))
        for name, fit in fits.items()
    }


def make_selected_fits():
    """Fits with a selection or a history, each with the arguments and values of its Q-function."""
    ids = make_random_episodes()
    columns = dataclasses.replace(
        ids, observation=ids.observation / 2, next_observation=ids.next_observation / 2
    )
    cases = {
        "auto": (fqe.Auto(), columns),
        "table": (fqe.WithHistory(fqe.Tabular(3, 2)), ids),
        "linear": (fqe.WithHistory(fqe.Linear(features.Polynomial(1)), 2), columns),
    }

    def fit_model(model, data):
        fit = fqe.evaluate(model, data, lambda _: POLICY[0], 3)
        arguments = data.observation[:6], data.action[:6]
        return fit, arguments, fit(*arguments)

    return {name: fit_model(*case) for name, case in cases.items()}


def make_sweep():
    """One cell with 3 datasets of 1-step episodes, whose reward is always 2."""
    env = fqe.envs.FiniteMDP.from_arrays(np.ones((1, 1, 1)), np.full((1, 1), 2.0), np.ones(1))
    problem = fqe.Problem(env, {"on-policy": None}, {"only": np.ones((1, 1))}, [1])
    return fqe.sweep(jax.random.key(0), {"bandit": problem}, 10, num_datasets=3, num_replicates=50)


def make_values():
    """A value of every kind that is not a class."""
    return {
        "key": jax.random.key(3),
        "literals": [None, True, 2**80, 0.1, np.nan, -np.inf, "Zoë"],
        "scalars": (np.float32(0.1), np.int8(-3), np.str_("a")),
        ("tuple", 1): {2: np.arange(6, dtype=np.uint8).reshape(2, 3).T},
        "objects": np.array([1, "1", 1.5, None, (2, 3)], object),
        "dates": np.array(["2024-02-01"], "datetime64[D]"),
    }


SAMPLES = {
    "episodes": make_episodes,
    "results": make_results,
    "fits": make_fits,
    "extensions": make_extensions,
    "step-fits": make_step_fits,
    "selected-fits": make_selected_fits,
    "values": make_values,
    "sweep": make_sweep,
}

if __name__ == "__main__":
    for name in sys.argv[1:]:
        fqe.save(get_fixture_path(name), SAMPLES[name]())

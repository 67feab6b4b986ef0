"""Small sweeps for the tests and for their subprocesses."""

import os
import subprocess
import sys
from pathlib import Path

import jax
import numpy as np

import jaxfqe as fqe
from jaxfqe import envs

KEY, HORIZON, NUM_EPISODES = jax.random.key(0), 4, 40
ENV = envs.gridworld(["S.G"], slip=0.4)
TARGET, UNIFORM = envs.epsilon_greedy(envs.optimal_q(ENV), 0.2), np.full((3, 4), 0.25)


def make_problem(**overrides):
    """On-policy data and its mean return, which is the fastest model to compile."""
    axes = {"loggers": {"on-policy": None}, "targets": {"greedy": TARGET}, "horizons": [HORIZON]}
    return fqe.Problem(ENV, **axes | {"models": {"mean": fqe.LoggedReturn()}} | overrides)


def run_sweep(corridor=None, key=KEY, num_episodes=NUM_EPISODES, **options):
    options = {"num_datasets": 7, "num_replicates": 100, "progress": False} | options
    return fqe.sweep(key, {"corridor": corridor or make_problem()}, num_episodes, **options)


def run_many_cells(directory):
    return run_sweep(
        make_problem(loggers={f"logger {n}": None for n in range(12)}), folder=directory
    )


def run_distributed_workload(key=KEY, **options):
    """Run replicates and datasets in counts that are not divisible by 2 or 4."""
    data = envs.rollout(KEY, ENV, UNIFORM, NUM_EPISODES, HORIZON)
    result = fqe.bootstrap(key, fqe.Tabular(3, 4), data, TARGET, HORIZON, num_replicates=37)
    table = run_sweep(**options).datasets()
    return {"replicates": result.replicates, "datasets": table[["low", "high"]].to_numpy()}


def start_subprocess(code, **environment):
    """Start a Python subprocess that runs `code`."""
    environment |= {"JAX_PLATFORMS": "cpu"}
    root = Path(__file__).parents[2]
    return subprocess.Popen([sys.executable, "-c", code], cwd=root, env=os.environ | environment)

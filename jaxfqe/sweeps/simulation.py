"""Simulating, fitting and bootstrapping one dataset of a cell."""

from __future__ import annotations

import dataclasses

import jax

from jaxfqe._core.pytree import pytree, static
from jaxfqe._core.typing import Array, PRNGKey, PyTree
from jaxfqe.envs import Env, rollout
from jaxfqe.episodes import Episodes
from jaxfqe.inference import Bootstrap, Fit, bootstrap, evaluate
from jaxfqe.inference.resampling import Resampling
from jaxfqe.models import Model
from jaxfqe.policies import Policy, as_policy
from jaxfqe.sweeps.grid import Cell, Grid


@pytree
class SimulationConfig:
    """A cell's settings, as a pytree: cells that differ only in arrays share compiled code."""

    key: PRNGKey
    env: Env
    behavior_policy: Policy
    target_policy: Policy
    discount: Array | float
    initial: PyTree | None
    model: Model = static()
    resampling: Resampling = static()
    horizon: int | None = static()
    log_horizon: int = static()
    num_episodes: int = static()
    num_replicates: int = static()

    @classmethod
    def from_cell(cls, grid: Grid, cell: Cell) -> SimulationConfig:
        """Look up the settings of `cell` in `grid`."""
        problem = grid.problems[cell.problem]
        behavior, target = problem.loggers[cell.logger], problem.targets[cell.target]
        log_horizon = problem.log_horizon or cell.horizon
        assert log_horizon is not None
        return cls(
            # Targets, models and resamplings share datasets, so their differences are paired.
            grid.derive_key(cell.problem, cell.logger, log_horizon, cell.num_episodes),
            problem.env,
            as_policy(target if behavior is None else behavior),
            as_policy(target),
            problem.discount,
            problem.initial,
            problem.models[cell.model],
            grid.resamplings[cell.resampling],
            cell.horizon,
            log_horizon,
            cell.num_episodes,
            grid.num_replicates,
        )

    def simulate_dataset(self, dataset_index: Array | int) -> Episodes:
        """Simulate a dataset, which does not depend on `num_datasets` or on other cells."""
        key = jax.random.fold_in(self.key, 2 * dataset_index)
        return rollout(key, self.env, self.behavior_policy, self.num_episodes, self.log_horizon)

    def fit_dataset(self, dataset_index: Array | int, data: Episodes) -> Bootstrap | Fit:
        """Bootstrap `data`, or only fit it if `num_replicates` is 0."""
        arguments = self.model, data, self.target_policy, self.horizon, self.discount, self.initial
        if not self.num_replicates:
            return dataclasses.replace(evaluate(*arguments), q=None)
        key = jax.random.fold_in(self.key, 2 * dataset_index + 1)
        return bootstrap(
            key, *arguments, self.num_replicates, resampling=self.resampling, progress=False
        )

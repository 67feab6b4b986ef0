"""Two ways to run a cell: as one compiled program over many datasets, or eagerly one by one.

The program has no overhead per dataset, but is padded for the longest episodes and for every
transition that could occur. Eager fits have the sizes of each log, and suit every model.
"""

from __future__ import annotations

from collections.abc import Iterator

import jax
import numpy as np
from jaxtyping import Int

from jaxfqe._core.arrays import take
from jaxfqe._core.devices import get_device_profile
from jaxfqe._core.executor import CostEstimate, map_batches, plan_execution
from jaxfqe._core.typing import Array
from jaxfqe.envs import FiniteMDP
from jaxfqe.inference import Bootstrap, ByEpisode, Exponential, Fit
from jaxfqe.models import Linear, Tabular
from jaxfqe.policies import ActionTable, Table
from jaxfqe.sweeps.grid import Grid
from jaxfqe.sweeps.outcomes import (
    FIT_FAILURE_FLAGS,
    Outcomes,
    compute_outcomes,
    concatenate_outcomes,
    make_failed_outcome,
)
from jaxfqe.sweeps.simulation import SimulationConfig

_MIN_COMPILED_DATASETS = 200  # fewer do not amortize the compilation
_CPU_DATASETS_PER_CALL = 16
_MAX_ACCELERATOR_BATCH_SIZE = 256
_ROWS_PER_REPLICATE = 16  # a replicate's memory, in rows of a log


def run_eagerly(grid: Grid, config: SimulationConfig, dataset_indices: range) -> Iterator[Outcomes]:
    """Yield the outcome of each of the `dataset_indices`, in order."""
    return (_run_dataset(grid, config, index) for index in dataset_indices)


def _run_dataset(grid: Grid, config: SimulationConfig, dataset_index: int) -> Outcomes:
    data = config.simulate_dataset(dataset_index)
    try:
        result = config.fit_dataset(dataset_index, data)
    except ValueError as error:  # the dataset failed input validation, or its fit failed
        return make_failed_outcome(grid, str(error) or repr(error))
    return compute_outcomes(grid, jax.tree.map(lambda leaf: np.asarray(leaf)[None], result))


def should_compile(config: SimulationConfig, num_datasets: int) -> bool:
    """Return whether `run_compiled` is faster than `run_eagerly` for `num_datasets`."""
    profile, policies = get_device_profile(), (config.behavior_policy, config.target_policy)
    if (
        num_datasets < _MIN_COMPILED_DATASETS
        or config.num_episodes * config.log_horizon > profile.sweep_rows
        or type(config.resampling) not in (ByEpisode, Exponential)
        or not isinstance(config.env, FiniteMDP)
        or any(type(policy) not in (Table, ActionTable) for policy in policies)
    ):
        return False
    match config.model:
        case Tabular(per_step=False | None, bounds=bounds):
            return (bounds.transitions or np.inf) <= profile.sweep_unique_transitions
        case Linear():
            return True
    return False


def run_compiled(
    grid: Grid, config: SimulationConfig, dataset_indices: range
) -> Iterator[Outcomes]:
    """Yield the outcomes of `run_eagerly`, computed in batches on all devices."""
    profile, num_rows = get_device_profile(), config.num_episodes * config.log_horizon
    if profile.is_cpu:
        batch_size, batches_per_call = 1, _CPU_DATASETS_PER_CALL
    else:
        rows_per_dataset = max(num_rows, _ROWS_PER_REPLICATE * config.num_replicates)
        batch_size = min(
            max(1, profile.sweep_rows // rows_per_dataset), _MAX_ACCELERATOR_BATCH_SIZE
        )
        batches_per_call = 1
    cost, count = CostEstimate(num_rows), len(dataset_indices)
    plan = plan_execution("compiled", cost, count, batch_size, batches_per_call)
    if type(config.model) is Tabular:
        batches = map_batches(_fit_datasets, config, dataset_indices, plan)
    else:  # a user's function is traced for each cell, since its closure may have changed
        batches = map_batches(lambda _, i: _fit_datasets(config, i), None, dataset_indices, plan)
    for batch in batches:
        yield _get_outcomes(grid, config, dataset_indices[: len(batch.status)], batch)
        dataset_indices = dataset_indices[len(batch.status) :]


def _fit_datasets(config: SimulationConfig, indices: Int[Array, " B"]) -> Bootstrap | Fit:
    def fit_dataset(index: Array) -> Bootstrap | Fit:
        return config.fit_dataset(index, config.simulate_dataset(index))

    if len(indices) == 1:  # `vmap` would evaluate both branches of every conditional
        return jax.tree.map(lambda leaf: leaf[None], jax.jit(fit_dataset)(indices[0]))
    return jax.vmap(fit_dataset)(indices)


def _get_outcomes(
    grid: Grid, config: SimulationConfig, indices: range, batch: Bootstrap | Fit
) -> Outcomes:
    outcomes = compute_outcomes(grid, batch)
    # Only an eager run can describe an invalid input, or replace a model that failed a check.
    needs_eager_run = np.asarray(batch.status) & ~FIT_FAILURE_FLAGS != 0
    if "step" in batch.checks and config.model.get_per_step_model():
        needs_eager_run |= np.asarray(batch.checks["step"].failed)
    if not needs_eager_run.any():
        return outcomes
    return concatenate_outcomes(
        _run_dataset(grid, config, index) if needs_eager_run[row] else take(outcomes, [row])
        for row, index in enumerate(indices)
    )

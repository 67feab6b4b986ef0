"""Running a grid, cell by cell."""

from __future__ import annotations

import functools
import itertools
import os
import time
import warnings
from collections.abc import Callable, Mapping, Sequence

import numpy as np

from jaxfqe._core.devices import get_local_devices, is_multi_host, use_devices
from jaxfqe._core.hosts import all_gather_hosts, get_host_shard, require_same_on_all_hosts
from jaxfqe._core.progress import create_progress_bar
from jaxfqe._core.typing import PRNGKey
from jaxfqe._core.validation import explain_status, require_integer
from jaxfqe._version import __version__
from jaxfqe.inference import ByEpisode
from jaxfqe.inference.resampling import Resampling
from jaxfqe.sweeps import engines
from jaxfqe.sweeps.checkpoints import CheckpointDirectory, compute_cell_fingerprints
from jaxfqe.sweeps.fingerprints import compute_fingerprint
from jaxfqe.sweeps.grid import (
    Cell,
    Grid,
    IntervalMethod,
    Problem,
    normalize_axis,
    require_named_values,
)
from jaxfqe.sweeps.outcomes import (
    FIT_FAILURE_FLAGS,
    Outcomes,
    concatenate_outcomes,
    count_datasets,
    make_nan_outcomes,
    truncate_outcomes,
)
from jaxfqe.sweeps.result import CellResult, Sweep, get_version_warnings, get_versions
from jaxfqe.sweeps.simulation import SimulationConfig


def sweep(
    key: PRNGKey,
    problems: Mapping[str, Problem],
    num_episodes: int | Sequence[int],
    *,
    resamplings: Mapping[str, Resampling] | None = None,
    intervals: str | Sequence[str] | Mapping[str, IntervalMethod] = "bca",
    levels: float | Sequence[float] = 0.9,
    num_datasets: int = 1000,
    num_replicates: int = 1000,
    folder: str | os.PathLike[str] | None = None,
    compiled: bool | None = None,
    progress: bool = True,
) -> Sweep:
    """Simulate, fit and bootstrap `num_datasets` datasets in every cell of a grid.

    Args:
        key: JAX PRNG key. A dataset's draws depend on it, on the dataset's index and size, on
            the names of its problem and behavior policy, and on the step at which episodes are
            truncated. So targets, models and resamplings are compared on the same datasets.
        problems: Problems by name, each with its policies, horizons and models.
        num_episodes: Number of episodes per dataset, or several such numbers.
        resamplings: Resampling schemes by name. The default is `{"episodes": ByEpisode()}`.
        intervals: Methods of `Bootstrap.interval`, or a dict from names to such methods or to
            functions `(result, level) -> (low, high)`. All use the same replicates.
        levels: Confidence levels, between 0 and 1.
        num_datasets: Number of datasets per cell.
        num_replicates: Number of bootstrap replicates per dataset. 0 computes only the errors.
        folder: Checkpoint directory. Each finished cell is saved there, and is reused by any
            later call whose grid contains it with the same settings.
        compiled: Whether a cell's datasets run as one compiled program, or eagerly one by one.
            The results agree up to rounding. None selects the faster for each cell.
        progress: Whether a long run shows a progress bar.

    Returns:
        A `Sweep` with the outcomes of every dataset, and tables of their coverage and errors.

    Raises:
        ValueError: If an argument is invalid, all datasets of a cell fail input validation, or
            `folder` holds a cell of this grid that is damaged or has other settings.
        TypeError: If a value of `problems` or `resamplings` has the wrong type.

    Warns:
        UserWarning: If the result mixes datasets computed by several versions of jaxfqe.

    Examples:
        >>> import jax
        >>> import jaxfqe as fqe
        >>> env = fqe.envs.gridworld(["S.G"], slip=0.3)
        >>> policy = fqe.envs.epsilon_greedy(fqe.envs.optimal_q(env, 5), 0.2)
        >>> problem = fqe.Problem(env, {"on-policy": None}, {"greedy": policy}, horizons=[5])
        >>> result = fqe.sweep(
        ...     jax.random.key(0), {"corridor": problem}, 50, levels=[0.8, 0.9], num_datasets=3
        ... )
        >>> [(row["model"], row["level"], row["num_datasets"]) for row in result.table()]
        [('tabular', 0.8, 3), ('tabular', 0.9, 3)]
    """
    if not isinstance(intervals, Mapping):
        intervals = {method: method for method in normalize_axis("intervals", intervals)}
    grid = Grid(
        key,
        problems,
        tuple(
            require_integer("num_episodes", n) for n in normalize_axis("num_episodes", num_episodes)
        ),
        {"episodes": ByEpisode()} if resamplings is None else resamplings,
        intervals if num_replicates else {},
        normalize_axis("levels", levels),
        require_integer("num_datasets", num_datasets),
        num_replicates and require_integer("num_replicates", num_replicates),
    )
    require_named_values("problems", grid.problems, Problem)
    require_named_values("resamplings", grid.resamplings, Resampling)
    if is_multi_host():
        _require_same_grid_on_all_hosts(grid)
    checkpoints = None if folder is None else CheckpointDirectory(folder, grid)
    results = _run_cells(grid, checkpoints, compiled, progress)
    return Sweep(results, tuple(itertools.product(grid.intervals, grid.levels)))


def _require_same_grid_on_all_hosts(grid: Grid) -> None:
    fingerprints = compute_cell_fingerprints(grid)
    settings: dict[str, object] = {"cells": list(fingerprints), "num_datasets": grid.num_datasets}
    for name in next(iter(fingerprints.values())):
        settings[name] = [by_name[name] for by_name in fingerprints.values()]
    require_same_on_all_hosts(
        **{name: np.array(compute_fingerprint(value)) for name, value in settings.items()}
    )


def _run_cells(
    grid: Grid, checkpoints: CheckpointDirectory | None, compiled: bool | None, progress: bool
) -> dict[Cell, CellResult]:
    """Reuse the stored datasets of each cell, and run the missing ones."""

    @functools.cache
    def get_true_value(problem: str, target: str, horizon: int | None) -> tuple[float, float]:
        key = grid.derive_key(problem, target, horizon)
        return grid.problems[problem].compute_true_value(key, target, horizon)

    def extend_cell(cell: Cell, advance: Callable[[int], object]) -> CellResult:
        reused = results.get(cell)
        truth = reused[:2] if reused else get_true_value(cell.problem, cell.target, cell.horizon)
        dataset_indices = range(_count_stored_datasets(reused), grid.num_datasets)
        start_time = time.perf_counter()
        outcomes = _run_datasets(grid, cell, dataset_indices, compiled, advance)
        seconds = time.perf_counter() - start_time
        if reused:
            # A diagnostic that is newer than the stored datasets is NaN for them.
            defaults = make_nan_outcomes(grid, dataset_indices.start)
            outcomes = concatenate_outcomes([defaults | reused.outcomes, outcomes])
            seconds += reused.seconds
        _require_valid_dataset(outcomes)
        return CellResult(*truth, seconds, outcomes)

    cells = list(grid.iterate_cells())
    stored = {cell: checkpoints.load_cell(cell) if checkpoints else None for cell in cells}
    results = _select_reusable_datasets(stored, grid.num_datasets)
    pending = [
        cell for cell in cells if _count_stored_datasets(results.get(cell)) < grid.num_datasets
    ]
    versions = {*get_versions(results.values()), *([__version__] if pending else [])}
    for message in get_version_warnings(sorted(versions)):
        warnings.warn(message, stacklevel=3)
    total, initial = (
        len(cells) * grid.num_datasets,
        sum(map(_count_stored_datasets, results.values())),
    )
    with create_progress_bar(total, " datasets", progress, initial=initial) as bar:
        for cell in pending:
            bar.set_description(f"{cell.problem}, {cell.num_episodes:,} episodes", refresh=False)
            try:
                results[cell] = extend_cell(cell, bar.update)
            except Exception as error:
                error.add_note(f"In the cell {cell}")
                raise
            # This host's file can hold more datasets than those of the other hosts.
            if checkpoints and _count_stored_datasets(stored[cell]) < grid.num_datasets:
                checkpoints.save_cell(cell, results[cell])
    return {cell: results[cell] for cell in cells}


def _count_stored_datasets(result: CellResult | None) -> int:
    return 0 if result is None else count_datasets(result.outcomes)


def _select_reusable_datasets(
    stored: Mapping[Cell, CellResult | None], num_datasets: int
) -> dict[Cell, CellResult]:
    """Keep at most `num_datasets` per cell, and only those that every host has stored."""
    local_counts = [min(_count_stored_datasets(result), num_datasets) for result in stored.values()]
    counts = np.min([host["counts"] for host in all_gather_hosts({"counts": local_counts})], 0)
    return {
        cell: result._replace(outcomes=truncate_outcomes(result.outcomes, count))
        for (cell, result), count in zip(stored.items(), counts, strict=True)
        if result and count
    }


def _run_datasets(
    grid: Grid,
    cell: Cell,
    dataset_indices: range,
    compiled: bool | None,
    advance: Callable[[int], object],
) -> Outcomes:
    config, host_indices = SimulationConfig.from_cell(grid, cell), get_host_shard(dataset_indices)
    if compiled is None:
        compiled = engines.should_compile(config, len(dataset_indices))
    run = engines.run_compiled if compiled else engines.run_eagerly
    batches = []
    with use_devices(get_local_devices()):  # each host runs its own datasets
        for batch in run(grid, config, host_indices):
            batches.append(batch)
            advance(count_datasets(batch))
    advance(len(dataset_indices) - len(host_indices))
    outcomes = concatenate_outcomes(all_gather_hosts(concatenate_outcomes(batches)))
    return truncate_outcomes(outcomes, len(dataset_indices))


def _require_valid_dataset(outcomes: Outcomes) -> None:
    """If validation rejects every dataset, the settings are wrong, not the estimator."""
    failures = outcomes["failure"]
    if not np.isin(failures, ["", *explain_status(FIT_FAILURE_FLAGS)]).any():
        raise ValueError(
            f"All {len(failures)} datasets failed input validation. First error: {failures[0]}"
        )

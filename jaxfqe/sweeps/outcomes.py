"""The few numbers kept of each dataset, so that memory is independent of `num_replicates`."""

from __future__ import annotations

import operator
from collections.abc import Iterable

import jax
import numpy as np

from jaxfqe._core.validation import Status
from jaxfqe._version import __version__
from jaxfqe.inference import Bootstrap, Fit
from jaxfqe.io.schema import SCHEMAS
from jaxfqe.sweeps.grid import Grid

# Arrays [datasets], except "low" and "high" [datasets, intervals * levels]. The keys are stored
# in checkpoints, and are the columns of `Sweep.datasets()`.
type Outcomes = dict[str, np.ndarray]

FIT_FAILURE_FLAGS = Status.NO_FIXED_POINT | Status.DIVERGED  # the other flags mean invalid input
_DIAGNOSTIC_ATTRIBUTES = SCHEMAS["Diagnostics"].attributes


def compute_outcomes(grid: Grid, batch: Bootstrap | Fit) -> Outcomes:
    """Return the outcomes of a `batch` of results, whose host arrays have a leading axis."""
    is_ok = np.asarray(batch.status) == 0
    results = [jax.tree.map(operator.itemgetter(index), batch) for index in range(len(is_ok))]
    values = {key: getattr(batch.diagnostics, name) for key, name in _DIAGNOSTIC_ATTRIBUTES.items()}
    if isinstance(batch, Fit):
        values["estimate"] = batch.value
    else:
        limits = [
            np.transpose([method(result, level) for result in results])
            if callable(method)
            else batch.interval(level, method)  # ty: ignore[invalid-argument-type]
            for method in grid.intervals.values()
            for level in grid.levels
        ]
        values["low"], values["high"] = np.transpose(limits, (1, 2, 0))
        values |= {
            "estimate": batch.estimate,
            "standard_error": batch.standard_error,
            "analytic_error": batch.analytic_variance**0.5,
            "failed_refits": batch.num_failed,
        }
    outcomes = make_nan_outcomes(grid, len(results))
    for name, array in values.items():
        outcomes[name][is_ok] = array[is_ok]
    failures = [" ".join(result.warnings) if result.status else "" for result in results]
    return outcomes | {
        "warned": np.array([bool(result.warnings) for result in results]),
        "failure": np.array(failures),
    }


def make_failed_outcome(grid: Grid, message: str) -> Outcomes:
    """Return the outcome of one dataset whose fit raised an error with `message`."""
    return make_nan_outcomes(grid, 1) | {"warned": np.array([True]), "failure": np.array([message])}


def make_nan_outcomes(grid: Grid, num_datasets: int) -> Outcomes:
    """Return the numeric outcomes filled with NaN, and the current version."""
    scalars = "estimate", "standard_error", "analytic_error", "failed_refits"
    outcomes = {name: np.full(num_datasets, np.nan) for name in (*scalars, *_DIAGNOSTIC_ATTRIBUTES)}
    limits_shape = num_datasets, len(grid.intervals) * len(grid.levels)
    limits = {name: np.full(limits_shape, np.nan) for name in ("low", "high")}
    return outcomes | limits | {"version": np.full(num_datasets, __version__)}


def count_datasets(outcomes: Outcomes) -> int:
    """Return the length of the leading axis of `outcomes`."""
    return len(outcomes["estimate"])


def concatenate_outcomes(batches: Iterable[Outcomes]) -> Outcomes:
    """Concatenate `batches` with the same keys along their leading axis."""
    batches = list(batches)
    return {name: np.concatenate([batch[name] for batch in batches]) for name in batches[0]}


def truncate_outcomes(outcomes: Outcomes, num_datasets: int) -> Outcomes:
    """Return the `outcomes` of the first `num_datasets` datasets."""
    return {name: values[:num_datasets] for name, values in outcomes.items()}

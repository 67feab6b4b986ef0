"""The columns of a sweep's table, computed from the outcomes of a cell's datasets."""

from __future__ import annotations

import math

import numpy as np
from jaxtyping import Bool, Float

from jaxfqe.sweeps.outcomes import Outcomes


def compute_interval_statistics(
    outcomes: Outcomes, truth: float, interval_index: int, level: float
) -> dict[str, float]:
    """Return the coverage and width columns of the interval at `interval_index`."""
    low, high = outcomes["low"][:, interval_index], outcomes["high"][:, interval_index]
    # A zero-width interval around an estimate that is exact up to rounding covers the truth.
    tolerance = 1e-5 * abs(truth)
    is_covered = (low <= truth + tolerance) & (high >= truth - tolerance)
    with np.errstate(invalid="ignore"):
        widths = (high - low)[~np.isnan(high - low)]
    true_width = _compute_central_width(_compute_errors(outcomes, truth), level)
    has_ratio = len(widths) and true_width > tolerance
    return {
        **_estimate_proportion("coverage", is_covered),
        **_estimate_proportion("lower_too_high", low > truth + tolerance),
        **_estimate_proportion("upper_too_low", high < truth - tolerance),
        **_estimate_proportion("silent_miss", ~is_covered & ~outcomes["warned"]),
        **_estimate_mean("width", widths),
        "true_width": true_width,
        "relative_width": float(widths.mean()) / true_width if has_ratio else np.nan,
    }


def compute_error_statistics(outcomes: Outcomes, truth: float) -> dict[str, float]:
    """Return the columns that describe the point estimates and their estimated variances."""
    errors = _compute_errors(outcomes, truth)
    mse, mse_se = _estimate_mean("mse", errors**2).values()
    columns = {
        **_estimate_proportion("warned", outcomes["warned"]),
        **_estimate_proportion("failed", outcomes["failure"] != ""),
        **_estimate_mean("bias", errors),
        **_estimate_mean("mae", abs(errors)),
        "rmse": mse**0.5,
        "rmse_se": mse_se / (2 * mse**0.5) if mse else 0.0,
        "variance": float(errors.var(ddof=1)) if len(errors) > 1 else np.nan,
    }
    if outcomes["low"].shape[1]:  # the sweep has replicates
        for method, name in (("bootstrap", "standard_error"), ("analytic", "analytic_error")):
            variances = outcomes[name] ** 2
            columns |= _estimate_mean(f"{method}_variance", variances[~np.isnan(variances)])
    return columns


def _compute_errors(outcomes: Outcomes, truth: float) -> Float[np.ndarray, " n"]:
    return outcomes["estimate"][outcomes["failure"] == ""] - truth


def _compute_central_width(errors: Float[np.ndarray, " n"], level: float) -> float:
    tail = (1 - level) / 2
    return float(np.ptp(np.quantile(errors, [tail, 1 - tail]))) if len(errors) else np.nan


def _estimate_proportion(name: str, events: Bool[np.ndarray, " n"]) -> dict[str, float]:
    proportion = float(events.mean())
    return {name: proportion, f"{name}_se": math.sqrt(proportion * (1 - proportion) / len(events))}


def _estimate_mean(name: str, values: Float[np.ndarray, " n"]) -> dict[str, float]:
    has_error = len(values) > 1 and np.isfinite(values).all()
    standard_error = float(values.std(ddof=1)) / len(values) ** 0.5 if has_error else np.nan
    return {name: float(values.mean()) if len(values) else np.nan, f"{name}_se": standard_error}

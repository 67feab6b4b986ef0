"""One-sided confidence limits from replicates. Every function works along the last axis.

A *limit at p* lies above the true value with probability p, so a 90% interval runs from the limit
at 0.05 to the limit at 0.95. A failed replicate counts as lying beyond the requested limit.
"""

from __future__ import annotations

import statistics

import jax
import numpy as np
from jaxtyping import Float

from jaxfqe._core.arrays import as_array, namespace
from jaxfqe._core.compat import is_concrete
from jaxfqe._core.tracing import is_known_true
from jaxfqe._core.typing import Array, Scalar

_MAX_BIAS_CORRECTION = 1.0  # beyond it, both limits converge to the most extreme replicate


def validate_level(level: Scalar) -> Array:
    """Return the confidence `level` as an array, or raise `ValueError` unless it is in (0, 1)."""
    array = as_array(level)
    if is_known_true(~((array > 0) & (array < 1)).all()):
        raise ValueError(f"level is {level}, but must be between 0 and 1, such as 0.9.")
    return array


def compute_normal_cdf(z: Array) -> Array:
    if is_concrete(z):
        return np.vectorize(statistics.NormalDist().cdf, otypes=[float])(z)
    return jax.scipy.special.ndtr(z)


def compute_normal_quantile(p: Array) -> Array:
    if is_concrete(p):
        return np.vectorize(statistics.NormalDist().inv_cdf, otypes=[float])(p)
    return jax.scipy.special.ndtri(p)


def compute_quantile(values: Float[Array, "... B"], p: Array, is_nan_high: Array) -> Array:
    """Return the `p` quantile, with NaN as plus infinity if `is_nan_high`, else minus infinity."""
    xp = namespace(values, p, is_nan_high)
    extreme = xp.where(is_nan_high, np.inf, -np.inf).astype(values.dtype)
    extreme = xp.broadcast_to(extreme, values.shape[:-1])[..., None]
    ordered = xp.sort(xp.where(xp.isnan(values), extreme, values), axis=-1)
    rank = xp.broadcast_to(xp.nan_to_num(p) * (values.shape[-1] - 1), values.shape[:-1])
    below, above = (
        xp.take_along_axis(ordered, round_rank(rank).astype(np.int32)[..., None], -1)[..., 0]
        for round_rank in (xp.floor, xp.ceil)
    )
    is_finite = xp.isfinite(below) & xp.isfinite(above)
    gap = xp.where(is_finite, above, 0) - xp.where(is_finite, below, 0)
    interpolated = below + (rank - xp.floor(rank)).astype(values.dtype) * gap
    return xp.where(is_finite, interpolated, xp.where(xp.isfinite(below), above, below))


def compute_percentile_limit(replicates: Float[Array, "... B"], p: Array) -> Array:
    return compute_quantile(replicates, p, p > 0.5)


def compute_basic_limit(estimate: Array, replicates: Float[Array, "... B"], p: Array) -> Array:
    """Reflect the errors of the replicates, as in Hao et al., A.6."""
    return 2 * estimate - compute_quantile(replicates, 1 - p, p < 0.5)


def apply_t_correction(z: Array, num_units: Array) -> Array:
    """Turn the normal quantile `z` into sqrt(K / (K - 1)) times Student's, to first order in 1 / K.

    Replicates of K units underestimate the standard error by the first factor, and that estimate
    is itself noisy.
    """
    degrees = namespace(z, num_units).maximum(num_units - 1, 1).astype(z.dtype)
    return z + z * (z**2 + 3) / (4 * degrees)


def compute_bca_limit(
    estimate: Array, replicates: Float[Array, "... B"], influence: Float[Array, "... K"], z: Array
) -> Array:
    """Return Efron's bias-corrected and accelerated limit at the normal quantile `z`."""
    xp = namespace(estimate, replicates, influence, z)
    bias = compute_bias_correction(estimate, replicates)
    bias = xp.clip(bias, -_MAX_BIAS_CORRECTION, _MAX_BIAS_CORRECTION)
    shifted = bias + z
    # The influences are NaN if the model does not compute them.
    acceleration = xp.nan_to_num(compute_normalized_power_sum(influence, 3)) / 6
    denominator = xp.maximum(1 - acceleration * shifted, 1e-3)
    return compute_quantile(replicates, compute_normal_cdf(bias + shifted / denominator), z > 0)


def compute_studentized_limit(
    estimate: Array,
    standard_error: Array,
    replicates: Float[Array, "... B"],
    replicate_standard_errors: Float[Array, "... B"],
    p: Array,
) -> Array:
    """Return the bootstrap-t limit."""
    xp = namespace(estimate, replicates, replicate_standard_errors)
    floor = 1e-3 * standard_error[..., None] + float(np.finfo(replicates.dtype).tiny) ** 0.5
    pivots = (replicates - estimate[..., None]) / xp.maximum(replicate_standard_errors, floor)
    pivot = compute_quantile(pivots, 1 - p, p < 0.5)
    return estimate - xp.where(standard_error > 0, pivot, 0) * standard_error


def compute_bias_correction(estimate: Array, replicates: Float[Array, "... B"]) -> Array:
    """Return BCa's z0: the normal quantile of the fraction of replicates below the estimate."""
    xp, num_replicates = namespace(estimate, replicates), replicates.shape[-1]
    error = replicates - estimate[..., None]
    is_tie = xp.abs(error) <= 8 * np.finfo(error.dtype).eps * xp.abs(estimate[..., None])
    balance = xp.where(is_tie | xp.isnan(error), 0, -xp.sign(error)).sum(-1)
    return compute_normal_quantile(0.5 + balance / (2 * num_replicates + 2))


def compute_selection_scale(
    estimates: Float[Array, "... P"], replicates: Float[Array, "... P B"]
) -> Array:
    """Return how much wider the first estimate's lower limit must be if it is the winner.

    That is the 95% quantile of the largest standardized error among the estimates that could have
    won, relative to that of a single one.
    """
    xp = namespace(estimates, replicates)

    def center(values: Array) -> tuple[Array, Array]:
        values = xp.nan_to_num(values)
        values = values - values.mean(-1, keepdims=True)
        return values, xp.sqrt((values**2).mean(-1))

    errors, scale = center(replicates - estimates[..., None])
    gap_scale = center(errors - errors[..., :1, :])[1]
    # Among P equal policies, the best and the worst lie about this far apart.
    max_gap = 2 + 2 * float(np.sqrt(np.log(estimates.shape[-1])))
    is_contender = estimates[..., :1] - estimates <= max_gap * gap_scale
    z_scores = errors / xp.where(scale > 0, scale, 1)[..., None]
    largest = xp.quantile(
        xp.where(is_contender[..., None], z_scores, -np.inf).max(-2), 0.95, axis=-1
    )
    own = xp.quantile(z_scores[..., 0, :], 0.95, axis=-1)
    return xp.maximum(largest / xp.where(own > 0, own, np.inf), 1)


def compute_normalized_power_sum(influence: Float[Array, "... K"], order: int) -> Array:
    """Sum `influence ** order` after scaling it to a sum of squares of 1."""
    xp = namespace(influence)
    max_magnitude = xp.abs(influence).max(-1, keepdims=True)
    scaled = influence / xp.where(max_magnitude > 0, max_magnitude, 1)  # no power then overflows
    return (scaled**order).sum(-1) / xp.maximum((scaled**2).sum(-1), 1) ** (order / 2)

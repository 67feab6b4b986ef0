"""Closed-form intervals, to compare with the bootstrap's. Each limit holds at (1 + level) / 2."""

from __future__ import annotations

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Float

from jaxfqe._core.arrays import as_array, namespace
from jaxfqe._core.compat import is_concrete
from jaxfqe._core.typing import Array, Scalar
from jaxfqe._core.validation import Status, require
from jaxfqe.analysis.duan_wang import duan_wang
from jaxfqe.inference.intervals import validate_level
from jaxfqe.inference.result import Bootstrap

__all__ = ["duan_wang", "empirical_bernstein", "student_t"]

# Beyond this, the rounding error in float32 exceeds the difference from the normal quantile.
_MAX_DEGREES_OF_FREEDOM = 1000
_NUM_BISECTIONS = 30


def student_t(result: Bootstrap, level: float = 0.9) -> tuple[Array, Array]:
    """Compute Student's t interval from the per-episode estimates, without the replicates.

    If the estimate is not a mean over episodes, their influences replace those estimates.

    Args:
        result: A result of `bootstrap`, or a difference from `compare`.
        level: Confidence level between 0 and 1.

    Returns:
        `(low, high)`, each with the shape of `result.estimate`.

    Raises:
        TypeError: If `result` is not a `Bootstrap`.
        ValueError: If `level` is out of range.

    Examples:
        >>> import jax
        >>> import jaxfqe as fqe
        >>> data = fqe.Episodes.from_transitions(
        ...     episode=[0, 1, 2, 3],
        ...     observation=[0, 0, 0, 0],
        ...     action=[0, 0, 0, 0],
        ...     reward=[1.0, 2.0, 3.0, 4.0],
        ...     next_observation=[0, 0, 0, 0],
        ...     terminated=[True, True, True, True],
        ... )
        >>> result = fqe.bootstrap(jax.random.key(0), fqe.LoggedReturn(), data, [0])
        >>> print("{:.2f} to {:.2f}".format(*fqe.bounds.student_t(result)))
        0.98 to 4.02
    """
    num_units, variance = _compute_sample_variance(result)
    quantile = _compute_t_quantile((1 + validate_level(level)) / 2, num_units - 1)
    return _build_interval(result, quantile * (variance / num_units) ** 0.5)


def empirical_bernstein(
    result: Bootstrap, level: float = 0.9, span: float | None = None
) -> tuple[Array, Array]:
    """Compute the interval of Maurer and Pontil's inequality, without the replicates.

    Args:
        result: A result of `bootstrap`, or a difference from `compare`.
        level: Confidence level between 0 and 1.
        span: Maximum possible difference between two per-episode estimates. With it, the interval
            of unweighted importance sampling holds at any sample size. None uses the logged span.

    Returns:
        `(low, high)`, each with the shape of `result.estimate`.

    Raises:
        TypeError: If `result` is not a `Bootstrap`.
        ValueError: If `level` is out of range, or `span` is below the logged span. Under a trace,
            the latter makes both limits NaN instead.
    """
    num_units, variance = _compute_sample_variance(result)
    influence = result.unit_influence
    logged_span = num_units * (influence.max(-1) - influence.min(-1))
    status = require(
        span is None or span >= logged_span * (1 - 1e-4),
        Status.OUT_OF_RANGE,
        lambda *index: (
            f"span is {span}, but the per-episode estimates already differ by "
            f"{np.asarray(logged_span)[index]:.6g}. Use at least that value."
        ),
    )
    xp = namespace(result, level, span)
    log_term = as_array(xp.log(4 / (1 - validate_level(level))), variance.dtype)
    range_term = 7 * (logged_span if span is None else span) * log_term / (3 * (num_units - 1))
    radius = (2 * variance * log_term / num_units) ** 0.5 + range_term
    return _build_interval(result, xp.where(status == 0, radius, np.nan))


def _compute_sample_variance(result: Bootstrap) -> tuple[Array, Array]:
    """Return the number of independent units, and the sample variance of their estimates."""
    if not isinstance(result, Bootstrap):
        raise TypeError(
            f"result is a {type(result).__name__}, not a Bootstrap. Pass the result of `bootstrap`."
        )
    variance = as_array(result.analytic_variance)
    num_units = as_array(result.draws.num_units, variance.dtype)
    return num_units, variance * num_units**2 / (num_units - 1)


def _build_interval(result: Bootstrap, radius: Array) -> tuple[Array, Array]:
    estimate = as_array(result.estimate)
    radius = as_array(radius, estimate.dtype)
    return estimate - radius, estimate + radius


def _compute_t_quantile(probability: Scalar, degrees_of_freedom: Array) -> Float[Array, "..."]:
    """Compute the quantile of Student's t distribution at a `probability` above one half."""
    if is_concrete(probability, degrees_of_freedom):
        from scipy import special

        return special.stdtrit(np.asarray(degrees_of_freedom, float), probability)
    degrees = jnp.minimum(degrees_of_freedom, _MAX_DEGREES_OF_FREEDOM)
    central_probability = jnp.asarray(2 * probability - 1, degrees.dtype)

    def bisect(angle: jax.Array, step_size: jax.Array) -> tuple[jax.Array, None]:
        """Bisect on arctan(t / sqrt(degrees)), since JAX has no inverse of `betainc`."""
        mass = jax.scipy.special.betainc(0.5, degrees / 2, jnp.sin(angle) ** 2)
        return angle + jnp.where(mass < central_probability, step_size, -step_size), None

    shape = jnp.broadcast_shapes(central_probability.shape, degrees.shape)
    step_sizes = jnp.asarray(np.pi / 2.0 ** (np.arange(_NUM_BISECTIONS) + 3), degrees.dtype)
    angle, _ = jax.lax.scan(bisect, jnp.full(shape, np.pi / 4, degrees.dtype), step_sizes)
    return jnp.sqrt(degrees) * jnp.tan(angle)

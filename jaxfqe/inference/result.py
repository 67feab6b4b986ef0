"""A bootstrap result: the estimate, its replicates, and the intervals that follow from them."""

from __future__ import annotations

import dataclasses
import functools
from collections.abc import Iterator
from typing import Any, Literal, get_args

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Float, Int

from jaxfqe._core.arrays import as_array, matmul, namespace, pad
from jaxfqe._core.compat import is_eager
from jaxfqe._core.executor import CostEstimate, concatenate_results, map_batches, plan_execution
from jaxfqe._core.formatting import make_number_formatter
from jaxfqe._core.padding import get_padded_episode_count
from jaxfqe._core.pytree import host_only, pytree
from jaxfqe._core.typing import Array, Scalar, StatusCode
from jaxfqe.inference import intervals, warning_rules
from jaxfqe.inference.display import Report, Row, format_selection
from jaxfqe.inference.intervals import validate_level
from jaxfqe.inference.resampling import ResamplingState
from jaxfqe.labels import Labels
from jaxfqe.models import Diagnostics, ModelCheck, Selection
from jaxfqe.models.diagnostics import is_measured

type IntervalMethod = Literal["bca", "basic", "percentile", "normal", "studentized"]

# The assumed size of an outcome that the log lacks, in `value_spread`s. See docs/intervals.md.
_UNOBSERVED_OUTCOME_SCALE = 4.0


@pytree
class Bootstrap(Report):
    """The result of `bootstrap`. Under `vmap` or `scan`, every array gains leading axes.

    Attributes:
        estimate: The policy's estimated value.
        replicates: The values [B] of the refits, with NaN where one failed.
        influence: Derivative [K] of `estimate` with respect to each episode's weight.
        diagnostics: The quantities behind `warnings`.
        status: `Status` flags. They are nonzero only if a traced call failed.
        num_episodes: K, the number of episodes in the log.
        draws: The state from which the weights of the replicates can be drawn again.
        labels: The labels of the log.
        checks: The outcome of each model check that applies, by name: "step", "history",
            "function_class", "drift" and "repeat_users".
        selection: The model that was fitted, and why it was selected.
        lower_tail_scale: For the difference of a comparison's winner from a baseline, the factor by
            which lower limits move away from the estimate to allow for its selection; else None.
        upper_tail_scale: The same for the upper limits, if the comparison minimizes.
    """

    estimate: Float[Array, ""]
    replicates: Float[Array, " B"]
    influence: Float[Array, " K"]
    diagnostics: Diagnostics
    status: StatusCode
    num_episodes: Int[Array, ""]
    draws: ResamplingState
    labels: Labels = host_only(default=Labels())
    checks: dict[str, ModelCheck] = dataclasses.field(default_factory=dict)
    selection: Selection = host_only(default=Selection())
    lower_tail_scale: Array | None = None
    upper_tail_scale: Array | None = None

    @property
    def num_failed(self) -> Array:
        """The number of failed refits. Moments exclude them, and intervals widen for them."""
        return namespace(self.replicates).isnan(self.replicates).sum(-1)

    def moment(self, order: float, absolute: bool = False) -> Array:
        """Estimate a moment of the estimation error from the replicates (Hao et al., A.6).

        Args:
            order: The exponent.
            absolute: Whether to take the absolute value of the error first.

        Returns:
            The mean of `(replicate - estimate) ** order` over the successful refits.
        """
        errors = self._errors
        errors = namespace(errors).abs(errors) if absolute else errors
        return self._compute_mean(errors**order)

    @property
    def bias(self) -> Array:
        """The mean of the replicates minus the estimate."""
        return self.moment(1)

    @property
    def variance(self) -> Array:
        """The sample variance of the replicates."""
        with np.errstate(over="ignore"):  # inf is correct if a refit diverged
            return self.standard_error**2

    @property
    def standard_error(self) -> Array:
        """The sample standard deviation of the replicates."""
        xp, count = namespace(self), self._num_successful
        deviations = self._errors - self.bias[..., None]
        scale = xp.nan_to_num(xp.abs(deviations)).max(-1)  # no square then overflows
        mean_square = self._compute_mean(
            (deviations / xp.where(scale > 0, scale, 1)[..., None]) ** 2
        )
        return scale * (mean_square * (count / xp.maximum(count - 1, 1))) ** 0.5

    @property
    def analytic_variance(self) -> Array:
        """The sum of squared influences, which is the first-order variance without any refit."""
        return (self.unit_influence**2).sum(-1)

    @property
    def unit_influence(self) -> Float[Array, " K"]:
        """The centered influence of each resampled episode or cluster, padded with zeros."""
        influence = self.draws.sum_by_unit(as_array(self.influence))
        count = as_array(self.draws.num_units)
        indices = np.arange(influence.shape[-1], dtype=count.dtype)[(None,) * count.ndim]
        mean = influence.sum(-1) / namespace(count).maximum(count, 1).astype(influence.dtype)
        xp = namespace(count, influence)
        return xp.where(indices < count[..., None], influence - mean[..., None], 0)

    def interval(
        self, level: Scalar = 0.9, method: IntervalMethod = "bca", *, small_sample: bool = True
    ) -> tuple[Array, Array]:
        """Compute a two-sided confidence interval for the policy's value.

        Args:
            level: Confidence level in (0, 1).
            method: "bca", "basic", "percentile", "normal" or "studentized".
            small_sample: Whether a BCa interval widens as Student's t does, and allows for an
                outcome too rare to occur in the log. The other methods have no such correction.

        Returns:
            `(low, high)`, which are NaN if `status` is nonzero.

        Raises:
            ValueError: If `level` or `method` is invalid.
        """
        tail = (1 - validate_level(level)) / 2
        low, high = (self._compute_limit(p, method, small_sample) for p in (tail, 1 - tail))
        return low, high

    def lower_bound(self, level: Scalar = 0.95, method: IntervalMethod = "bca") -> Array:
        """Compute a one-sided lower confidence bound.

        Args:
            level: Confidence level in (0, 1).
            method: As for `interval`.

        Returns:
            A value that the true value exceeds with probability `level`.

        Raises:
            ValueError: If `level` or `method` is invalid.
        """
        return self._compute_limit(1 - validate_level(level), method, True)

    def upper_bound(self, level: Scalar = 0.95, method: IntervalMethod = "bca") -> Array:
        """Compute a one-sided upper confidence bound.

        Args:
            level: Confidence level in (0, 1).
            method: As for `interval`.

        Returns:
            A value that exceeds the true value with probability `level`.

        Raises:
            ValueError: If `level` or `method` is invalid.
        """
        return self._compute_limit(validate_level(level), method, True)

    def most_influential(self, count: int = 5) -> list[tuple[Any, float]]:
        """List the episodes with the largest absolute influence on the estimate.

        Args:
            count: Maximum number of episodes.

        Returns:
            Pairs of an episode's label and its influence, largest first.
        """
        return warning_rules.rank_influences(self.influence, self.labels, count)

    @functools.cached_property
    def warnings(self) -> tuple[str, ...]:
        """Reasons to distrust the result, each with a remedy; empty if there are none."""
        return warning_rules.collect_warnings(self, Bootstrap._get_warnings)

    def table(self, level: float = 0.9) -> list[Row]:
        """Summarize the result as table rows.

        Args:
            level: Confidence level of the interval.

        Returns:
            One row, or one for each result of a batch, with the keys "estimate", "low", "high" and
            "standard_error".
        """
        names = ("estimate", "low", "high", "standard_error")
        values = (self.estimate, *self.interval(level), self.standard_error)
        return [dict(zip(names, map(float, row), strict=True)) for row in np.broadcast(*values)]

    def _get_warnings(self) -> Iterator[str]:
        standard_error = self.analytic_variance**0.5
        yield from warning_rules.get_fit_warnings(self.estimate, standard_error, self.diagnostics)
        yield from warning_rules.get_check_warnings(self.checks)
        yield from warning_rules.get_sample_warnings(
            int(self.draws.num_units), self.unit_influence, self.most_influential(1)[0][0]
        )
        with np.errstate(invalid="ignore"):  # an infinite replicate gives NaN, which passes
            bootstrap_error = self.standard_error
        yield from warning_rules.get_resolution_warnings(
            self.estimate, bootstrap_error, self.diagnostics.num_events
        )
        yield from warning_rules.get_replicate_warnings(
            self.estimate, self.replicates, standard_error
        )

    def _format_summary(self) -> list[str]:
        (row,) = self.table()
        format_number = make_number_formatter(row["estimate"], row["high"] - row["low"])
        return [
            f"Estimate        {format_number(row['estimate'])}",
            f"90% interval    {format_number(row['low'])} to {format_number(row['high'])}",
            f"Standard error  {format_number(row['standard_error'])}",
            f"From {int(self.num_episodes):,} episodes and {len(self.replicates):,} replicates",
            *format_selection(self.selection),
        ]

    @property
    def _errors(self) -> Array:
        return as_array(self.replicates) - as_array(self.estimate)[..., None]

    @property
    def _num_successful(self) -> Array:
        return as_array(self.replicates.shape[-1] - self.num_failed, self.replicates.dtype)

    def _compute_mean(self, values: Float[Array, "... B"]) -> Array:
        xp, count = namespace(values), self._num_successful
        total = xp.where(xp.isnan(as_array(self.replicates)), 0, values).sum(-1)
        return total / xp.where(count > 0, count, np.nan)

    def _compute_limit(self, p: Array, method: IntervalMethod, small_sample: bool) -> Array:
        estimate, replicates = as_array(self.estimate), as_array(self.replicates)
        xp = namespace(self, p)
        z = intervals.compute_normal_quantile(p)
        z = z if xp is np else jnp.asarray(z, estimate.dtype)
        match method:
            case "bca":
                z = intervals.apply_t_correction(z, self.draws.num_units) if small_sample else z
                limit = intervals.compute_bca_limit(estimate, replicates, self.unit_influence, z)
                limit = self._widen_for_unobserved_outcomes(limit, p) if small_sample else limit
            case "basic":
                limit = intervals.compute_basic_limit(estimate, replicates, p)
            case "percentile":
                limit = intervals.compute_percentile_limit(replicates, p)
            case "normal":
                limit = estimate + z * self.analytic_variance**0.5
            case "studentized":
                standard_error = xp.asarray(self.analytic_variance**0.5)
                limit = intervals.compute_studentized_limit(
                    estimate, standard_error, replicates, self._compute_standard_errors(), p
                )
            case _:
                methods = get_args(IntervalMethod.__value__)
                raise ValueError(f"method is {method!r}, but must be one of {methods}.")
        if is_measured(model_error := self.diagnostics.model_error):
            limit = estimate + xp.sign(z) * xp.hypot(limit - estimate, z * model_error)
        for is_in_tail, scale in (p < 0.5, self.lower_tail_scale), (p > 0.5, self.upper_tail_scale):
            if scale is not None:
                limit = xp.where(is_in_tail, estimate + (limit - estimate) * scale, limit)
        return xp.where(self.status == 0, limit, np.nan).astype(estimate.dtype)[()]

    def _widen_for_unobserved_outcomes(self, limit: Array, p: Array) -> Array:
        """An outcome of probability -log(p) / K is absent from a fraction p of logs of size K."""
        xp, spread = namespace(self, p), self.diagnostics.value_spread
        if not is_measured(spread):
            return limit
        num_units = xp.maximum(self.draws.num_units, 1).astype(limit.dtype)
        probability = -xp.log(2 * xp.minimum(p, 1 - p)) / num_units
        margin = probability * _UNOBSERVED_OUTCOME_SCALE * spread
        low = xp.minimum(limit, self.estimate - margin)
        high = xp.maximum(limit, self.estimate + margin)
        return xp.where(margin > 0, xp.where(p < 0.5, low, high), limit)

    def _compute_standard_errors(self) -> Float[Array, "... B"]:
        """Return each replicate's standard error, from the influences under its weights."""
        if np.ndim(self.estimate):
            return jax.vmap(Bootstrap._compute_standard_errors)(self)
        influence, indices = self.unit_influence, range(len(self.replicates))
        influence = pad(influence, get_padded_episode_count(len(influence)))
        operands = dataclasses.replace(self.draws, cluster=None), influence
        mode: Any = "compiled" if is_eager(operands) else "traced"
        plan = plan_execution(mode, CostEstimate(4 * len(influence)), len(indices))
        return concatenate_results(map_batches(_compute_weighted_errors, operands, indices, plan))


def _compute_weighted_errors(
    operands: tuple[ResamplingState, Float[Array, " K"]], indices: Int[Array, " B"]
) -> Float[Array, " B"]:
    state, influence = operands
    powers = jnp.stack([jnp.ones_like(influence), influence, influence**2], 1)
    weights = state.draw_weights(len(influence), indices).astype(powers.dtype)
    total_weight, total, total_square = matmul(weights, powers).T
    return jnp.sqrt(jnp.maximum(total_square - total**2 / total_weight, 0))

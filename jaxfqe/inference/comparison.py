"""Several policies refitted under the same weights, so that their errors are paired."""

from __future__ import annotations

import dataclasses
import functools
import operator
from collections.abc import Hashable, Mapping

import numpy as np
from jaxtyping import Float

from jaxfqe._core.arrays import matmul, namespace
from jaxfqe._core.formatting import make_number_formatter, sanitize_text
from jaxfqe._core.pytree import host_only, pytree, static
from jaxfqe._core.tracing import get_static_size
from jaxfqe._core.typing import Array, PRNGKey, PyTree, Scalar, StatusCode
from jaxfqe._core.validation import Status, require
from jaxfqe.episodes import Episodes
from jaxfqe.inference.bootstrapping import append_replicates
from jaxfqe.inference.display import Report, Row, format_selection
from jaxfqe.inference.intervals import compute_normalized_power_sum, compute_selection_scale
from jaxfqe.inference.replication import build_config, run_bootstrap
from jaxfqe.inference.resampling import Resampling
from jaxfqe.inference.result import Bootstrap
from jaxfqe.inference.selection import ModelWithPolicies
from jaxfqe.labels import Labels
from jaxfqe.models import Diagnostics, LoggedReturn, Model, ModelCheck, Selection
from jaxfqe.models.diagnostics import is_measured
from jaxfqe.policies import PolicyLike, as_policy

# How two policies' diagnostics give those of their difference. The others do not apply to it.
_DIFFERENCE_REDUCTIONS = {
    "unseen_share": "fmax",
    "thin_share": "fmax",
    "bellman_residual": "fmax",
    "value_spread": "fmax",
    "growth": "fmax",
    "effective_sample_size": "fmin",
    "converged": "logical_and",
    "unseen_probability": "fmax",
    "num_events": "fmin",
    "model_error": "hypot",
}
_NORMAL_QUANTILE_95 = 1.645
_DIAGNOSTICS_IN_VALUE_UNITS = ("bellman_residual", "value_spread", "model_error")


@pytree
class Comparison(Report):
    """The result of `compare`. `comparison[name]` is that policy's `Bootstrap`.

    Attributes:
        results: One result for each of the P policies.
        logged: The mean logged return, or None if no episode in the log has its first step.
        names: The policies' names, in the order of every axis P.
        labels: The labels of the log.
        minimize: Whether the best policy is the one with the lowest value.
    """

    results: tuple[Bootstrap, ...]
    logged: Bootstrap | None
    names: tuple[Hashable, ...] = static()
    labels: Labels = host_only(default=Labels())
    minimize: bool = static(default=False)

    def __getitem__(self, name: Hashable) -> Bootstrap:
        if name in self.names:
            return self.results[self.names.index(name)]
        if name == "logged" and self.logged is not None:
            return self.logged
        raise KeyError(f"no policy is named {name!r}. The names are {self.names}.")

    @property
    def status(self) -> StatusCode:
        """The `Status` flags of all policies."""
        return functools.reduce(operator.or_, (result.status for result in self.results))

    @property
    def estimates(self) -> Float[Array, " P"]:
        """The estimate [P] of each policy."""
        return namespace(self).stack([result.estimate for result in self.results], -1)

    @property
    def replicates(self) -> Float[Array, "P B"]:
        """The replicates [P, B] of each policy."""
        return namespace(self).stack([result.replicates for result in self.results], -2)

    def difference(self, name: Hashable, baseline: Hashable = "logged") -> Bootstrap:
        """Estimate the value of one policy minus that of another, from paired replicates.

        The winner among similar policies has had luck. So if `name` has the highest estimate or is
        `best()`, the lower limits hold whichever of the policies close to it had won. With
        `minimize`, that applies to the lowest estimate and the upper limits.

        Args:
            name: Name of a policy.
            baseline: Name of a policy, or "logged" for the mean logged return.

        Returns:
            A `Bootstrap` of the difference.

        Raises:
            KeyError: If a name is unknown.
        """
        return self._allow_for_selection(self._subtract(name, baseline), name, baseline)

    def ratio(self, name: Hashable, baseline: Hashable = "logged") -> Bootstrap:
        """Estimate the value of one policy divided by that of another, such as a risk ratio.

        It allows for the selection of a winner as `difference` does.

        Args:
            name: Name of a policy.
            baseline: Name of a policy with a positive value, or "logged".

        Returns:
            A `Bootstrap` of the ratio. A replicate fails if its denominator is not positive.

        Raises:
            KeyError: If a name is unknown.
            ValueError: If the concrete estimate of `baseline` is not positive. A traced one sets
                `status` instead.
        """
        xp, result, reference = namespace(self), self[name], self[baseline]
        status = require(
            ~(reference.estimate <= 0),
            Status.OUT_OF_RANGE,
            lambda *_: f"a ratio needs a positive value of {baseline!r}. Use `difference`.",
        )
        denominator, denominators = (
            xp.where(values > 0, values, np.nan)
            for values in (reference.estimate, reference.replicates)
        )
        estimate = result.estimate / denominator
        # The delta method gives the influences, and the biases that the checks estimate.
        linearized = _subtract_results(
            _scale_errors(result, 1 / denominator), _scale_errors(reference, estimate / denominator)
        )
        ratio = dataclasses.replace(
            linearized,
            estimate=estimate,
            replicates=result.replicates / denominators,
            status=linearized.status | status,
        )
        return self._allow_for_selection(ratio, name, baseline)

    def _allow_for_selection(
        self, contrast: Bootstrap, name: Hashable, baseline: Hashable
    ) -> Bootstrap:
        rivals = [other for other in self.names if other not in (name, baseline)]
        if not rivals or name not in self.names:
            return contrast
        xp, reference, results = namespace(self), self[baseline], [self[n] for n in (name, *rivals)]
        estimates = xp.stack([result.estimate - reference.estimate for result in results], -1)
        replicates = xp.stack([result.replicates - reference.replicates for result in results], -2)
        estimates, replicates = self._sign * estimates, self._sign * replicates
        is_winner = estimates.argmax(-1) == 0
        if xp is np and estimates.ndim == 1 and not (is_winner := is_winner or name == self.best()):
            return contrast
        scale = compute_selection_scale(estimates, replicates)
        scale = xp.where(is_winner & (scale > 1), _widen_to_t_quantile(scale, contrast), 1)
        if self.minimize:
            return dataclasses.replace(contrast, upper_tail_scale=scale)
        return dataclasses.replace(contrast, lower_tail_scale=scale)

    @property
    def _sign(self) -> int:
        return -1 if self.minimize else 1

    @property
    def selection(self) -> Selection:
        """The model that was fitted for the policies, and why it was selected."""
        return self.results[0].selection

    def _subtract(self, name: Hashable, baseline: Hashable) -> Bootstrap:
        return _subtract_results(self[name], self[baseline])

    @property
    def covariance(self) -> Float[Array, "P P"]:
        """The covariance [P, P] of the estimates, from the replicates in which no refit failed."""
        xp, replicates = namespace(self), self.replicates
        is_complete = ~xp.isnan(replicates).any(-2, keepdims=True)
        count = is_complete.sum(-1, keepdims=True).astype(replicates.dtype)
        mean = xp.where(is_complete, replicates, 0).sum(-1, keepdims=True) / count
        errors = xp.where(is_complete, replicates - mean, 0)
        multiply = np.matmul if xp is np else matmul
        return multiply(errors, errors.swapaxes(-1, -2)) / (count - 1)

    @property
    def correlation(self) -> Float[Array, "P P"]:
        """The correlation [P, P] of the estimates; NaN for a policy with constant replicates."""
        xp, covariance = namespace(self), self.covariance
        scale = xp.diagonal(covariance, 0, -2, -1) ** 0.5
        scale = xp.where(scale > 0, scale, np.nan)
        return covariance / scale[..., None] / scale[..., None, :]

    @property
    def probability_best(self) -> Float[Array, " P"]:
        """The fraction [P] of replicates in which each policy is best, with ties split evenly."""
        xp, replicates = namespace(self), self._sign * self.replicates
        is_best = replicates == replicates.max(-2, keepdims=True)  # false beside a failed refit
        wins = is_best.astype(float if xp is np else replicates.dtype)
        return (wins / xp.maximum(wins.sum(-2, keepdims=True), 1)).mean(-1)

    def simultaneous_intervals(
        self, level: float = 0.9, baseline: Hashable | None = None
    ) -> dict[Hashable, tuple[Array, Array]]:
        """Compute intervals that cover all the true values at once.

        Args:
            level: Joint confidence level in (0, 1).
            baseline: Name of a policy, or "logged", for intervals of the differences from it.

        Returns:
            `(low, high)` by policy name, without `baseline`.

        Raises:
            KeyError: If `baseline` is unknown.
        """
        results = {
            name: self[name] if baseline is None else self._subtract(name, baseline)
            for name in self.names
            if name != baseline
        }
        xp = namespace(self)
        replicates = xp.stack([result.replicates for result in results.values()])
        count = replicates.shape[-1]
        # The level of the narrowest percentile intervals that would contain each replicate.
        rank = xp.argsort(xp.argsort(replicates, axis=-1), axis=-1)
        min_levels = (abs(2 * rank + 1 - count).astype(replicates.dtype) / count).max(0)
        bonferroni_level = 1 - (1 - level) / len(results)
        marginal_level = xp.quantile(min_levels, level, axis=-1).clip(level, bonferroni_level)
        return {name: result.interval(marginal_level) for name, result in results.items()}

    def best(self, level: float = 0.95) -> Hashable:
        """Select the policy with the highest lower bound, among those without warnings.

        With `minimize`, it is the policy with the lowest upper bound.

        Args:
            level: Confidence level of the bounds.

        Returns:
            The policy's name. If every policy has warnings, it is selected among all of them.
        """
        get_bound = Bootstrap.upper_bound if self.minimize else Bootstrap.lower_bound
        ranks = [
            (not result.warnings, self._sign * float(get_bound(result, level)))
            for result in self.results
        ]
        return self.names[ranks.index(max(ranks))]

    @property
    def warnings(self) -> tuple[str, ...]:
        """Each distinct warning, after the names of the policies to which it applies."""
        names_by_warning: dict[str, list[str]] = {}
        for name, result in zip(self.names, self.results, strict=True):
            for warning in result.warnings:
                names_by_warning.setdefault(warning, []).append(str(name))
        return tuple(f"{', '.join(names)}: {text}" for text, names in names_by_warning.items())

    def table(self, level: float = 0.9) -> list[Row]:
        """Summarize the comparison as table rows.

        Args:
            level: Confidence level of each interval.

        Returns:
            One row per policy: that of `Bootstrap.table`, with "policy" and "probability_best".
        """
        rows = zip(self.names, self.results, self.probability_best, strict=True)
        return [
            {"policy": name, **result.table(level)[0], "probability_best": float(probability)}
            for name, result, probability in rows
        ]

    def _format_winner(self) -> list[str]:
        winner, rivals = self.best(), set(self.names) - {"logged"}
        has_logged = self.logged is not None or "logged" in self.names
        if not has_logged or len(rivals) < 2 or winner == "logged":
            return []
        low, high = map(float, self.difference(winner).interval())
        format_number = make_number_formatter(low, high - low)
        return [
            f"Best: {sanitize_text(winner)}. Allowing for its selection, its value minus the "
            f"logged return is {format_number(low)} to {format_number(high)}"
        ]

    def _format_summary(self) -> list[str]:
        result = self.results[0]
        return [
            *super()._format_summary(),
            f"90% intervals from {int(result.num_episodes):,} episodes "
            f"and {len(result.replicates):,} replicates",
            *self._format_winner(),
            *format_selection(self.selection),
        ]


def _widen_to_t_quantile(scale: Array, contrast: Bootstrap) -> Array:
    """Correct the selection's `scale` for a standard error that rests on few episodes.

    A winner also tends to have too small a standard error, which matters far out in the tail.
    """
    # For n equally weighted normal outcomes, this power sum is 3 / n.
    inverse_count = (compute_normalized_power_sum(contrast.unit_influence, 4) / 3).clip(max=0.2)
    return scale * (1 + ((_NORMAL_QUANTILE_95 * scale) ** 2 + 1) * inverse_count / 4)


def _subtract_results(result: Bootstrap, reference: Bootstrap) -> Bootstrap:
    return dataclasses.replace(
        result,
        estimate=result.estimate - reference.estimate,
        replicates=result.replicates - reference.replicates,
        influence=result.influence - reference.influence,
        diagnostics=_combine_diagnostics(result.diagnostics, reference.diagnostics),
        status=result.status | reference.status,
        checks=_combine_checks(result.checks, reference.checks),
    )


def _scale_errors(result: Bootstrap, factor: Array) -> Bootstrap:
    """Multiply the influences, biases and diagnostics that have the value's units by `factor`."""
    diagnostics = {
        name: value * abs(factor)
        for name in _DIAGNOSTICS_IN_VALUE_UNITS
        if is_measured(value := getattr(result.diagnostics, name))
    }
    return dataclasses.replace(
        result,
        influence=result.influence * factor[..., None],
        diagnostics=dataclasses.replace(result.diagnostics, **diagnostics),
        checks={name: c._replace(bias=c.bias * factor) for name, c in result.checks.items()},
    )


def _combine_checks(
    left: dict[str, ModelCheck], right: dict[str, ModelCheck]
) -> dict[str, ModelCheck]:
    """Return the checks of `left` minus `right`, each of which fails if it does for either."""
    xp, checks = namespace(left, right), dict(left)
    for name, (bias, z_score, failed) in right.items():
        own = left.get(name, ModelCheck(0 * bias, z_score, failed))
        bias = xp.maximum(own.bias, bias) if name == "repeat_users" else xp.subtract(own.bias, bias)
        checks[name] = ModelCheck(
            bias, xp.maximum(own.z_score, z_score), xp.logical_or(own.failed, failed)
        )
    return checks


def _combine_diagnostics(left: Diagnostics, right: Diagnostics) -> Diagnostics:
    """Return the worse of each diagnostic."""
    xp, fields = namespace(left, right), {}
    for name, reduction in _DIFFERENCE_REDUCTIONS.items():
        if values := list(filter(is_measured, (getattr(left, name), getattr(right, name)))):
            fields[name] = functools.reduce(getattr(xp, reduction), values)
    return Diagnostics(**fields)


def compare(
    key: PRNGKey,
    model: Model,
    data: Episodes,
    policies: Mapping[Hashable, PolicyLike],
    horizon: int | None = None,
    discount: Scalar = 1.0,
    initial: PyTree | None = None,
    num_replicates: int = 2000,
    *,
    minimize: bool = False,
    resampling: Resampling | None = None,
    extend: Comparison | None = None,
    batch_size: int | None = None,
    progress: bool = True,
) -> Comparison:
    """Bootstrap several policies with shared resampling weights, so differences are paired.

    The work that does not depend on the policy is done once.

    Args:
        key: JAX PRNG key.
        model: Estimator family, such as `Tabular(num_states, num_actions)`.
        data: Logged episodes.
        policies: Mapping from name to target policy. See `evaluate` for the accepted types.
        horizon: Number of steps, or None to evaluate until termination. Static under `jit`.
        discount: Discount factor in [0, 1].
        initial: Initial state distribution [S] or observations. None uses the logged ones.
        num_replicates: Number of bootstrap replicates. Static under `jit`.
        minimize: Whether a lower value is better, as for a cost or a risk. Values keep their sign.
        resampling: Resampling scheme. The default is `ByEpisode()`.
        extend: Earlier result of the same call, to which the new replicates are appended.
        batch_size: Replicates per batch. None selects it for the device.
        progress: Whether a long eager call shows a progress bar in a terminal or notebook.

    Returns:
        A `Comparison` with one `Bootstrap` per policy, each with `replicates` [num_replicates].

    Raises:
        TypeError: If `key`, `model`, `data` or `resampling` has the wrong type.
        ValueError: If `policies` is empty, a concrete input is invalid or a fit fails. Under a
            trace, the last two set `status` instead.

    Examples:
        >>> import jax
        >>> import jaxfqe as fqe
        >>> env = fqe.envs.random_mdp(jax.random.key(0), 4, 2)
        >>> uniform = [[0.5, 0.5]] * 4
        >>> data = fqe.envs.rollout(jax.random.key(1), env, uniform, 500, horizon=5)
        >>> greedy = fqe.envs.epsilon_greedy(fqe.envs.optimal_q(env, horizon=5))
        >>> policies = {"uniform": uniform, "greedy": greedy}
        >>> result = fqe.compare(jax.random.key(2), fqe.Tabular(4, 2), data, policies, horizon=5)
        >>> result.best(), bool(result.difference("greedy", "uniform").lower_bound() > 0)
        ('greedy', True)
    """
    if not isinstance(policies, Mapping) or not policies:
        raise ValueError("policies must be a dict of at least one policy, such as {'new': table}.")
    if extend is not None and extend.names != tuple(policies):
        raise ValueError(f"extend compares {extend.names}. Pass the same policies, in that order.")
    earlier = () if extend is None else (*extend.results, *filter(None, [extend.logged]))
    config = build_config(
        key, num_replicates, resampling, earlier[0] if earlier else None, batch_size, progress
    )
    models = [ModelWithPolicies(model, [as_policy(policy) for policy in policies.values()])]
    has_initial_steps = get_static_size(np.count_nonzero, data.from_start, 1) > 0
    if has_initial_steps and not config.resampling.splits_episodes:
        models.append(ModelWithPolicies(LoggedReturn(), models[0].policies[:1]))
    results = run_bootstrap(config, models, data, horizon, discount, initial)
    if earlier:
        results = list(map(append_replicates, earlier, results))
    logged = results.pop() if len(models) > 1 else None
    return Comparison(tuple(results), logged, tuple(policies), data.labels, bool(minimize))

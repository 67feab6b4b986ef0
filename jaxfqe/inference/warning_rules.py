"""The rules that turn diagnostics into warnings. docs/intervals.md justifies each threshold."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Iterator, Mapping
from typing import Any

import jax
import numpy as np
from jaxtyping import Float

from jaxfqe._core.formatting import format_count
from jaxfqe._core.tracing import require_concrete
from jaxfqe._core.typing import Array, Scalar
from jaxfqe._core.validation import explain_status
from jaxfqe.inference import intervals
from jaxfqe.labels import Labels
from jaxfqe.models import Diagnostics, ModelCheck
from jaxfqe.models.checks import MIN_Z_SCORE
from jaxfqe.models.diagnostics import MIN_TRANSITION_COUNT, is_measured

# Pairs of a fraction of steps without support, and their plausible effect in interval widths.
UNSUPPORTED_LIMITS = ((0.0, 1.0), (0.02, 0.25), (0.1, -1.0))
MAX_UNSUPPORTED_FRACTION = 0.02  # for a model that does not measure their effect
MAX_LOW_COUNT_FRACTION, MAX_HIGH_LEVERAGE_FRACTION = 0.15, 0.6
MIN_EVENTS = 10
MIN_EFFECTIVE_SAMPLE_SIZE = 30
MAX_ERROR_AMPLIFICATION = 3.0
MIN_UNITS = 30
MIN_INFLUENTIAL_UNITS = 1.2
MAX_BIAS_CORRECTION = 0.5
MIN_REPLICATES = 100

_SUPPORT_REMEDY = "Log more episodes, or evaluate a policy closer to the behavior policy."
_STANDARD_ERRORS_PER_WIDTH = 3.29  # of a 90% interval
_CHECK_WARNINGS = {
    "step": (
        "Rewards or dynamics depend on the time step, which this fit pools",
        "Use `per_step=True`, with a `horizon` that the log reaches.",
    ),
    "history": (
        "Earlier steps predict outcomes beyond the observation, so it is not Markov",
        "Use `WithHistory(model)` or `Auto()`, or log the missing state.",
    ),
    "function_class": (
        "The model misses how outcomes depend on the observation",
        "Use richer features or `Auto()`, or cross-check with `DoublyRobust`.",
    ),
    "drift": (
        "Both the behavior policy and the outcomes drift over the log, unless it is sorted by them",
        "Use `Auto()`, or evaluate each period separately.",
    ),
}


def collect_warnings(result: Any, get_warnings: Callable[[Any], Iterable[str]]) -> tuple[str, ...]:
    """Return the warnings of a result, or of all results in a batch; its status if it failed."""
    require_concrete(
        result, "warnings are text. Return the result from jit, and read them outside."
    )
    if np.ndim(result.status) == 0:
        return explain_status(result.status) or tuple(get_warnings(result))
    batch = jax.device_get(result)
    members = (jax.tree.map(lambda leaf, i=i: leaf[i], batch) for i in range(len(batch.status)))
    texts = (text for member in members for text in collect_warnings(member, get_warnings))
    return tuple(dict.fromkeys(texts))


def rank_influences(
    influence: Float[Array, " K"], labels: Labels, count: int
) -> list[tuple[Any, float]]:
    """Return the labels and influences of the `count` episodes with the largest magnitude."""
    influence = np.asarray(influence)
    order = np.argsort(-abs(influence), kind="stable")[:count]
    return [(labels.get_episode_label(episode), float(influence[episode])) for episode in order]


def get_check_warnings(checks: Mapping[str, ModelCheck]) -> Iterator[str]:
    """Yield a warning with its remedy for each failed check."""
    # A dependence on the step also fails other checks, so its warning comes first.
    for name in sorted(checks, key=lambda name: (name != "step", name)):
        bias, z_score, failed = checks[name]
        if failed and name == "repeat_users":
            yield (
                f"Adjacent episodes are correlated (z = {z_score:.1f}), as those of one user would "
                f"be, so the standard error is too small by about {bias:.2g}. Pass "
                "`resampling=ByCluster(ids)`."
            )
        elif failed and name == "history" and z_score <= MIN_Z_SCORE:
            yield (
                "Termination becomes rarer with the step than the observation explains, as it does "
                "when episodes have hidden types. The log cannot rule out a bias that matters; its "
                f"estimate is {bias:+.2g}. {_CHECK_WARNINGS[name][1]}"
            )
        elif failed:
            finding, remedy = _CHECK_WARNINGS[name]
            yield f"{finding} (z = {z_score:.1f}). The estimated bias is {bias:+.2g}. {remedy}"


def get_fit_warnings(
    value: Array, standard_error: Scalar, diagnostics: Diagnostics
) -> Iterator[str]:
    """Yield the warnings about one fit. An unmeasured diagnostic is NaN, and passes every rule."""
    diagnostics, estimate = jax.tree.map(float, (diagnostics, value))
    if _lacks_support(diagnostics, _STANDARD_ERRORS_PER_WIDTH * float(standard_error)):
        yield _format_support_warning(diagnostics)
    if diagnostics.effective_sample_size < MIN_EFFECTIVE_SAMPLE_SIZE:
        yield (
            "The effective sample size for this policy is only "
            f"{diagnostics.effective_sample_size:.0f} transitions. {_SUPPORT_REMEDY}"
        )
    if diagnostics.growth > MAX_ERROR_AMPLIFICATION:
        yield (
            "The fit is unstable: over the horizon it can amplify an error "
            f"{diagnostics.growth:.3g} times. Use other features, a shorter `horizon` or a smaller "
            "`discount`."
        )
    low, high = float(diagnostics.lowest_return), float(diagnostics.highest_return)
    tolerance = 0.01 * (high - low if np.isfinite(high - low) else 0) + 1e-3 * abs(estimate)
    if estimate < low - tolerance or estimate > high + tolerance:
        yield (
            f"The estimate lies outside {low:.4g} to {high:.4g}, the range of returns that the "
            "logged rewards allow, so the fit extrapolates or is unstable. Use another model."
        )
    if not diagnostics.converged:
        yield "The fit stopped before it converged. Allow it more steps, or lower `discount`."


def _lacks_support(diagnostics: Diagnostics, width: float) -> bool:
    residual = float(diagnostics.bellman_residual)
    # High leverage, unlike a low count, is common with many features and widens the interval.
    is_counted = is_measured(diagnostics.supported_value) or not is_measured(residual)
    limit = MAX_LOW_COUNT_FRACTION if is_counted else MAX_HIGH_LEVERAGE_FRACTION
    if diagnostics.unseen_share + diagnostics.thin_share > limit:
        return True
    # A step without data plausibly changes the return by as much as a logged outcome does.
    scale = np.hypot(float(diagnostics.value_spread), residual)
    effect = np.fmax(diagnostics.unseen_probability, diagnostics.unseen_share) * scale
    if np.isnan(effect + width):
        return bool(diagnostics.unseen_share > MAX_UNSUPPORTED_FRACTION)
    return any(
        diagnostics.unseen_share > fraction + 1e-6 and effect >= widths * width
        for fraction, widths in UNSUPPORTED_LIMITS
    )


def _format_support_warning(diagnostics: Diagnostics) -> str:
    num_decimals = 3 if 0 < diagnostics.unseen_share < 1e-3 else 1
    text = f"{diagnostics.unseen_share:.{num_decimals}%} of the policy's steps have no data"
    if diagnostics.thin_share > 0:
        text += (
            f", and {diagnostics.thin_share:.1%} have fewer than {MIN_TRANSITION_COUNT} transitions"
        )
    text += ", so the error may exceed the interval."
    low, high = map(float, diagnostics.open_range())
    if -np.inf < low < high < np.inf:
        text += f" With rewards in the logged range, the value can be {low:.4g} to {high:.4g}."
    return f"{text} {_SUPPORT_REMEDY}"


def get_sample_warnings(
    num_units: int, influence: Float[Array, " K"], top_episode: Any
) -> Iterator[str]:
    """Yield the warnings about the resampled units. `top_episode` has the largest influence."""
    if num_units < MIN_UNITS:
        yield (
            f"The log has only {num_units} independent episodes or clusters, and may lack outcomes "
            f"that matter, so the interval can be too narrow. Log at least {MIN_UNITS}."
        )
    elif intervals.compute_normalized_power_sum(influence, 4) * MIN_INFLUENTIAL_UNITS > 1:
        yield (
            f"Nearly all the variance comes from one episode or cluster (episode {top_episode!r} "
            "has the largest influence). Check it for errors, and log more episodes."
        )


def get_resolution_warnings(
    estimate: Array, standard_error: Array, num_events: Scalar
) -> Iterator[str]:
    """Yield the warnings about an interval that rests on few events, or that rounding distorts."""
    spacing = abs(np.spacing(np.asarray(estimate)))
    if num_events < MIN_EVENTS:
        yield (
            f"The return differs from the median in {format_count(int(num_events), 'episode')}, so "
            "the interval can be too narrow, or have no width. Unless outcomes are deterministic, "
            f"log episodes until at least {MIN_EVENTS} differ."
        )
    elif standard_error == 0:
        yield (
            "All refits are equal, so the interval shows no sampling noise. Unless this policy's "
            "outcomes are deterministic, the log lacks the rare ones. Log more episodes."
        )
    elif standard_error < 4 * spacing:
        yield (
            f"The standard error is near the rounding error of {spacing:.2g}. Unless outcomes are "
            "deterministic, subtract a constant from the rewards, or set `jax_enable_x64`."
        )


def get_replicate_warnings(
    estimate: Array, replicates: Float[Array, " B"], analytic_standard_error: Array
) -> Iterator[str]:
    """Yield the warnings about the bootstrap distribution."""
    estimate, replicates = np.asarray(estimate), np.asarray(replicates)
    if num_failed := np.isnan(replicates).sum():
        yield (
            f"{num_failed:,} of {len(replicates):,} refits failed. Intervals count them as extreme "
            "values; the standard error excludes them. Use a simpler model or a shorter horizon."
        )
    if len(replicates) < MIN_REPLICATES:
        yield f"{len(replicates)} replicates are too few for an interval. Use 1,000 or more."
    elif analytic_standard_error > 1e-5 * abs(estimate) and (
        abs(float(intervals.compute_bias_correction(estimate, replicates))) > MAX_BIAS_CORRECTION
    ):
        yield (
            "The refits lie mostly to one side of the estimate, so it is biased by a large "
            "fraction of its standard error. Log more episodes, or use a simpler model."
        )

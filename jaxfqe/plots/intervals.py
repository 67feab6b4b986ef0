"""Plots of confidence intervals: a histogram of replicates, and a forest plot."""

from __future__ import annotations

from collections.abc import Hashable, Mapping

import numpy as np
from jaxtyping import Bool, Float

from jaxfqe._core.formatting import make_number_formatter
from jaxfqe.inference import Bootstrap, Comparison
from jaxfqe.inference.result import IntervalMethod
from jaxfqe.plots import style
from jaxfqe.plots.style import BLUE, GRAY, ORANGE, RED, SKY_BLUE, VERBATIM, Axes
from jaxfqe.plots.validation import get_named_results, require_success

_OUTLIER_DISTANCE = 8  # in interquartile ranges; a farther replicate would dominate the axis


def distribution(
    result: Bootstrap,
    level: float = 0.9,
    method: IntervalMethod = "bca",
    *,
    truth: float | None = None,
    ax: Axes | None = None,
) -> Axes:
    """Plot a histogram of the replicates, with the estimate and its interval.

    The axis label counts the failed replicates, the outliers that are not drawn, and the warnings.

    Args:
        result: A result of `bootstrap`.
        level: Confidence level.
        method: Interval method, as in `Bootstrap.interval`.
        truth: The true value, if it is known.
        ax: Axes to draw on. None creates a figure.

    Returns:
        The axes.

    Raises:
        ValueError: If `result` is failed, traced, batched or of another type.
    """
    require_success(result, Bootstrap)
    estimate = float(result.estimate)
    low, high = map(float, result.interval(level, method))
    replicates = np.asarray(result.replicates, float)
    finite_replicates = replicates[np.isfinite(replicates)]
    edges = _compute_bin_edges(finite_replicates, estimate, high - low)
    ax = style.get_or_create_axes(ax, (6.4, 3.6))
    bin_counts, *_ = ax.hist(finite_replicates, edges.tolist(), color=SKY_BLUE, zorder=2)

    reference = estimate if truth is None else float(truth)
    limits = _compute_axis_limits([edges[0], edges[-1], estimate, low, high, reference])
    estimate_text, interval_text = _format_estimate(estimate, low, high)
    ax.axvline(estimate, color="black", label=f"Estimate {estimate_text}", zorder=3)
    label = f"{style.format_level(level)} {interval_text}"
    ax.axvspan(*np.clip([low, high], *limits), color=BLUE, alpha=0.15, lw=0, zorder=2, label=label)
    if truth is not None:
        label = f"Truth {_format_estimate(reference, low, high)[0]}"
        ax.axvline(reference, color=RED, linestyle="--", label=label, zorder=3)

    counts = {
        "Failed refits": result.num_failed,
        "Refits off the axis": len(replicates) - result.num_failed - int(np.sum(bin_counts)),
        "Warnings": len(result.warnings),
    }
    caption = ". ".join(f"{name}: {count:,}" for name, count in counts.items() if count)
    ax.set(xlim=limits, xlabel=f"Value\n{caption}".strip(), ylabel="Replicates")
    ax.spines[["top", "right"]].set_visible(False)
    style.draw_legend(ax)
    return ax


def forest(
    results: Comparison | Mapping[Hashable, Bootstrap],
    level: float = 0.9,
    method: IntervalMethod = "bca",
    *,
    baseline: Hashable | None = None,
    ax: Axes | None = None,
) -> Axes:
    """Plot each policy's estimate and interval. A result with warnings has a hollow marker.

    Args:
        results: A comparison, or bootstrap results by name.
        level: Confidence level of each interval, without a correction for multiplicity.
        method: Interval method, as in `Bootstrap.interval`.
        baseline: A policy of the comparison, or "logged", to plot the paired differences from.
        ax: Axes to draw on. None creates a figure.

    Returns:
        The axes.

    Raises:
        ValueError: If `results` is empty, traced, batched or of another type, or if `baseline` is
            set and `results` is not a comparison.
    """
    named = get_named_results(results, Bootstrap)
    if baseline is not None:
        named = _compute_differences(results, baseline)
    intervals = np.array(
        [[result.estimate, *result.interval(level, method)] for result in named.values()], float
    )
    ax = style.prepare_row_axes(ax, list(named))
    reference = np.nan if baseline is None else 0.0
    if baseline is None and isinstance(results, Comparison) and results.logged is not None:
        reference = float(results.logged.estimate)
    if np.isfinite(reference):
        label = "Logged return" if baseline is None else None
        ax.axvline(reference, color=GRAY, linestyle="--", linewidth=1, label=label)
    ax.set_xlim(_compute_axis_limits([*intervals.ravel(), reference]))

    has_warnings = np.array([bool(result.warnings) for result in named.values()])
    label = style.format_level(level)
    _draw_intervals(ax, intervals, ~has_warnings, label, BLUE, BLUE)
    _draw_intervals(ax, intervals, has_warnings, f"{label}, in doubt", ORANGE, "white")
    for row, interval in enumerate(intervals):
        text = "{} ({})".format(*_format_estimate(*interval))
        style.draw_margin_note(ax, row, text if np.isfinite(interval[0]) else "failed")
    label = "Value" if baseline is None else f"Difference from {style.format_labels([baseline])[0]}"
    ax.set_xlabel(label, **VERBATIM)
    style.draw_legend(ax)
    return ax


def _compute_differences(results: object, baseline: Hashable) -> dict[Hashable, Bootstrap]:
    if not isinstance(results, Comparison):
        raise ValueError("`baseline` needs paired replicates. Pass the result of `compare`.")
    names = (name for name in results.names if name != baseline)
    return get_named_results(
        {name: results.difference(name, baseline) for name in names}, Bootstrap
    )


def _draw_intervals(
    ax: Axes,
    intervals: Float[np.ndarray, "P 3"],
    is_selected: Bool[np.ndarray, " P"],
    label: str,
    color: str,
    face_color: str,
) -> None:
    """Draw the selected rows of (estimate, low, high). Infinite bounds are clipped to the axis."""
    rows = np.flatnonzero(is_selected & np.isfinite(intervals[:, 0]))
    if len(rows):
        low, high = np.clip(intervals[rows, 1:].T, *ax.get_xlim())
        ax.hlines(rows, low, high, color, linewidth=2)
        ax.plot(intervals[rows, 0], rows, "o", color=color, mfc=face_color, mew=1.5, label=label)


def _format_estimate(estimate: float, low: float, high: float) -> tuple[str, str]:
    """Format an estimate and its interval, with the precision that the interval's width needs."""
    format_number = make_number_formatter(estimate, high - low)
    return format_number(estimate), f"{format_number(low)} to {format_number(high)}"


def _compute_axis_limits(values: list[float]) -> tuple[float, float]:
    """Return the limits of an axis that contains all finite `values`."""
    finite_values = [value for value in values if np.isfinite(value)] or [0.0]
    margin = 0.05 * (np.ptp(finite_values) or abs(finite_values[0]) or 1)
    return min(finite_values) - margin, max(finite_values) + margin


def _compute_bin_edges(
    values: Float[np.ndarray, " B"], estimate: float, interval_width: float
) -> Float[np.ndarray, " edges"]:
    if not len(values) or not np.ptp(values):
        center = values[0] if len(values) else estimate
        scale = interval_width if 0 < interval_width < np.inf else abs(center) or 1
        return center + scale * np.array([-0.01, 0.01])
    lower_quartile, upper_quartile = np.quantile(values, [0.25, 0.75])
    margin = _OUTLIER_DISTANCE * (upper_quartile - lower_quartile) or np.inf
    values = values[(values >= lower_quartile - margin) & (values <= upper_quartile + margin)]
    num_bins, value_range = int(np.clip(len(values) ** 0.5, 10, 60)), np.ptp(values)
    # Means of counts lie on a lattice, and bins that are not aligned with it cause aliasing.
    gaps = np.diff(np.unique(values))
    gaps = gaps[gaps > 1e-6 * abs(values).max()]  # smaller ones are rounding errors
    spacing = gaps[gaps < 1.5 * gaps.min()].mean() if len(gaps) else value_range
    bin_width = spacing * np.ceil(value_range / num_bins / spacing)
    if bin_width > value_range / 5:  # few distinct values, each of which gets a narrow bar
        bin_width = min(bin_width, spacing) / np.ceil(10 * spacing / value_range)
    start = values.min() - min(bin_width, spacing) / 2
    return start + bin_width * np.arange((values.max() - start) // bin_width + 2)

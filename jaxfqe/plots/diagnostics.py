"""Diagnostic plots: the model checks, the support of a policy, and the influence of episodes."""

from __future__ import annotations

from collections.abc import Hashable, Mapping

import numpy as np

from jaxfqe._core.validation import require_integer
from jaxfqe.inference import Bootstrap, Comparison, Fit
from jaxfqe.inference.result import IntervalMethod
from jaxfqe.models.diagnostics import MIN_TRANSITION_COUNT
from jaxfqe.plots import style
from jaxfqe.plots.style import BLUE, ORANGE, RED, SKY_BLUE, Axes
from jaxfqe.plots.validation import get_named_results, require_success

_CHECK_MARKERS = {
    "step": "o",
    "history": "s",
    "function_class": "D",
    "drift": "^",
    "repeat_users": "v",
}


def checks(
    results: Bootstrap | Comparison | Mapping[Hashable, Bootstrap],
    level: float = 0.9,
    method: IntervalMethod = "bca",
    *,
    ax: Axes | None = None,
) -> Axes:
    """Plot the bias that each model check estimates, beside the errors that the interval covers.

    A failed check is filled in red. "Repeat users" marks how much too small the standard error is.

    Args:
        results: One result, a comparison, or results by name.
        level: Confidence level of each interval.
        method: Interval method, as in `Bootstrap.interval`.
        ax: Axes to draw on. None creates a figure.

    Returns:
        The axes.

    Raises:
        ValueError: If `results` is empty, traced, batched or of another type.
    """
    named = get_named_results(results, Bootstrap)
    ax = style.prepare_row_axes(ax, list(named))
    ax.use_sticky_edges = False
    offsets = np.linspace(-0.24, 0.24, len(_CHECK_MARKERS))
    for row, result in enumerate(named.values()):
        if result.status != 0 or not result.checks:
            style.draw_placeholder(ax, row, "failed" if result.status else "no check applies")
            continue
        errors = float(result.estimate) - np.array(result.interval(level, method), float)
        if np.isfinite(errors).all():
            label = style.format_level(level)
            ax.barh(row, np.ptp(errors), 0.7, errors.min(), color=BLUE, alpha=0.15, label=label)
        failures = []
        for (name, marker), offset in zip(_CHECK_MARKERS.items(), offsets, strict=True):
            if (check := result.checks.get(name)) is not None:
                label = name.replace("_", " ")
                color, face_color = (RED, RED) if check.failed else (BLUE, "none")
                position = float(check.bias), row + offset
                ax.plot(
                    *position, marker, color=color, mfc=face_color, ms=5, label=label.capitalize()
                )
                failures += [label] * bool(check.failed)
        style.draw_margin_note(ax, row, f"failed: {', '.join(failures)}" if failures else "passed")
    ax.axvline(0, color="black", linewidth=0.8)
    ax.set_xlabel("Estimated bias of the value")
    style.draw_legend(ax)
    return ax


def support(
    results: Bootstrap | Fit | Comparison | Mapping[Hashable, Bootstrap | Fit],
    *,
    ax: Axes | None = None,
) -> Axes:
    """Plot the fractions of each policy's steps that have no, low and sufficient support.

    Args:
        results: One result, a comparison, or results by name.
        ax: Axes to draw on. None creates a figure.

    Returns:
        The axes.

    Raises:
        ValueError: If `results` is empty, traced, batched or of another type.
    """
    named: dict[Hashable, Bootstrap | Fit] = get_named_results(results, Bootstrap, Fit)
    diagnostics = [result.diagnostics for result in named.values()]
    fractions = np.array([[entry.unseen_share, entry.thin_share] for entry in diagnostics], float)
    has_failed = np.array([result.status != 0 for result in named.values()])
    rows = np.flatnonzero(np.isfinite(fractions[:, 0]) & ~has_failed)
    unsupported, low_support = 100 * np.nan_to_num(fractions[rows].T)
    segments = [
        ("No data", RED, 0, unsupported),
        (f"Under {MIN_TRANSITION_COUNT} transitions", ORANGE, unsupported, low_support),
        (
            "More",
            SKY_BLUE,
            unsupported + low_support,
            np.maximum(100 - unsupported - low_support, 0),
        ),
    ]
    ax = style.prepare_row_axes(ax, list(named))
    for label, color, left, width in segments if len(rows) else []:
        ax.barh(rows, width, 0.6, left, color=color, label=label)
    for row, entry in enumerate(diagnostics):
        if row not in rows:
            reason = "failed" if has_failed[row] else "not measured by this model"
            style.draw_placeholder(ax, row, reason)
        if np.isfinite(sample_size := float(entry.effective_sample_size)) and not has_failed[row]:
            style.draw_margin_note(ax, row, f"worth {sample_size:,.0f} transitions")
    ax.set(xlim=(0, 100), xlabel="The policy's steps, by the data behind them (%)")
    style.draw_legend(ax)
    return ax


def influence(result: Bootstrap | Fit, count: int = 10, *, ax: Axes | None = None) -> Axes:
    """Plot the most influential episodes, each with its fraction of the variance.

    Removing an episode changes the estimate by approximately the negative of its influence.

    Args:
        result: A result of `bootstrap` or `evaluate`.
        count: Maximum number of episodes.
        ax: Axes to draw on. None creates a figure.

    Returns:
        The axes.

    Raises:
        ValueError: If `count` < 1, or `result` is failed, traced, batched or of another type.
    """
    require_integer("count", count)
    require_success(result, Bootstrap, Fit)
    labels, values = zip(*result.most_influential(count), strict=True)
    ax = style.prepare_row_axes(ax, labels)
    colors = [BLUE if value > 0 else ORANGE for value in values]
    ax.barh(range(len(values)), values, 0.6, color=colors)
    ax.axvline(0, color="black", linewidth=0.8)
    is_clustered = isinstance(result, Bootstrap) and result.draws.cluster is not None
    variance = np.square(np.asarray(result.influence, float)).sum()
    if variance and not is_clustered:  # a clustered variance is not a sum over episodes
        for row, value in enumerate(values):
            style.draw_margin_note(ax, row, f"{value**2 / variance:.1%} of variance")
    limit = 1.05 * abs(values[0]) or 1
    ax.set(xlim=(-limit, limit), xlabel="Influence on the estimate", ylabel="Episode")
    return ax

"""A plot of each policy's cumulative value by step."""

from __future__ import annotations

import itertools
from collections.abc import Mapping

import numpy as np

from jaxfqe.inference import Bootstrap, Comparison
from jaxfqe.inference.result import IntervalMethod
from jaxfqe.plots import style
from jaxfqe.plots.style import BLUE, GRAY, GREEN, ORANGE, RED, SKY_BLUE, Axes
from jaxfqe.plots.validation import get_named_results

_COLORS = (BLUE, RED, GREEN, ORANGE, SKY_BLUE, GRAY)
_LINE_STYLES = ("-", "--", ":", "-.")


def curves(
    comparisons: Mapping[int, Comparison],
    level: float = 0.9,
    method: IntervalMethod = "bca",
    *,
    ax: Axes | None = None,
) -> Axes:
    """Plot each policy's cumulative value by step, which for events is its risk curve.

    A hollow marker is a result with warnings.

    Args:
        comparisons: A result of `compare_by_step`.
        level: Confidence level of the band at each step, without a correction for multiplicity.
        method: Interval method, as in `Bootstrap.interval`.
        ax: Axes to draw on. None creates a figure.

    Returns:
        The axes.

    Raises:
        ValueError: If `comparisons` is empty or of another type.
    """
    values = list(comparisons.values()) if isinstance(comparisons, Mapping) else []
    if not values or not all(isinstance(value, Comparison) for value in values):
        raise ValueError("there are no comparisons by step. Pass a result of `compare_by_step`.")
    named = [get_named_results(comparison, Bootstrap) for comparison in values]
    ax, steps, lines = style.get_or_create_axes(ax, (6.4, 4)), np.array([0, *comparisons]), []
    line_styles = itertools.cycle(itertools.product(_LINE_STYLES, _COLORS))
    for name, (line_style, color) in zip(named[0], line_styles, strict=False):
        results = [results_by_name[name] for results_by_name in named]
        rows = [(result.estimate, *result.interval(level, method)) for result in results]
        estimate, low, high = np.array([(0, 0, 0), *rows], float).T
        ax.fill_between(steps, low, high, color=color, alpha=0.15, linewidth=0)
        lines += ax.plot(steps, estimate, line_style, color=color)
        face_colors = ["white" if result.warnings else color for result in results]
        ax.scatter(steps[1:], estimate[1:], 18, facecolors=face_colors, edgecolors=color, zorder=3)
    ax.set(xlabel="Steps", ylabel=f"Cumulative value, with its {style.format_level(level)}")
    ax.locator_params(axis="x", integer=True)
    ax.spines[["top", "right"]].set_visible(False)
    # Matplotlib omits a label that starts with "_", so the texts are set afterwards.
    legend = ax.legend(lines, ["policy"] * len(lines), frameon=False, fontsize="small")
    for text, label in zip(legend.get_texts(), style.format_labels(list(named[0])), strict=True):
        text.set(text=label, **style.VERBATIM)
    return ax

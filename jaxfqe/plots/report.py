"""A figure with all the plots and warnings of a result."""

from __future__ import annotations

from jaxfqe.inference import Bootstrap, Comparison
from jaxfqe.inference.display import format_warning_lines
from jaxfqe.inference.result import IntervalMethod
from jaxfqe.plots import style
from jaxfqe.plots.diagnostics import checks, influence, support
from jaxfqe.plots.intervals import distribution, forest
from jaxfqe.plots.style import Figure, compute_row_plot_height
from jaxfqe.plots.validation import get_named_results, require_success

_LINE_HEIGHT, _CHARACTER_WIDTH = 0.17, 0.07  # of the warnings, in inches
_NUM_INFLUENTIAL_EPISODES = 6


def summary(
    result: Bootstrap | Comparison,
    level: float = 0.9,
    method: IntervalMethod = "bca",
    *,
    figure: Figure | None = None,
) -> Figure:
    """Draw the plots that apply to a result, above its warnings.

    Args:
        result: A result of `bootstrap` or `compare`.
        level: Confidence level of each interval.
        method: Interval method, as in `Bootstrap.interval`.
        figure: An empty figure, which is resized to fit. None creates one.

    Returns:
        The figure.

    Raises:
        ValueError: If `result` is traced, batched, of another type, or one failed bootstrap.
    """
    if isinstance(result, Comparison):
        names = list(get_named_results(result, Bootstrap))
        heights = [compute_row_plot_height(len(names))] * 2
    else:
        require_success(result, Bootstrap)
        names = [label for label, _ in result.most_influential(_NUM_INFLUENTIAL_EPISODES)]
        influence_height = compute_row_plot_height(_NUM_INFLUENTIAL_EPISODES) - 0.6
        heights = [3, compute_row_plot_height(1), influence_height]
    has_checks = any(member.checks for member in get_named_results(result, Bootstrap).values())
    heights += [heights[1] + 0.2] * has_checks
    width = style.compute_row_plot_width(names) + 0.6
    lines = format_warning_lines(result, int(width / _CHARACTER_WIDTH))
    if figure is None:
        from matplotlib import pyplot

        figure = pyplot.figure()
    figure.set_size_inches(width, sum(heights) + _LINE_HEIGHT * len(lines))
    figure.set_layout_engine("constrained", w_pad=0.1, h_pad=0.06)
    axes = figure.subplots(len(heights), height_ratios=[height - 1 for height in heights])
    if isinstance(result, Comparison):
        forest(result, level, method, ax=axes[0])
    else:
        distribution(result, level, method, ax=axes[0])
        influence(result, _NUM_INFLUENTIAL_EPISODES, ax=axes[2])
    support(result, ax=axes[1])
    if has_checks:
        checks(result, level, method, ax=axes[-1])
    if lines:
        figure.supxlabel("\n".join(lines), x=0.01, ha="left", size="small", **style.VERBATIM)
    return figure

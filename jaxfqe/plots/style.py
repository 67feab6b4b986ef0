"""Colors, axes and text that the plots share. Matplotlib is imported only to draw."""

from __future__ import annotations

from collections.abc import Hashable, Sequence
from typing import TYPE_CHECKING, Any

from jaxfqe._core.formatting import sanitize_text

if TYPE_CHECKING:
    import matplotlib.axes
    import matplotlib.figure

# Aliases are lazy, so `inspect.signature` works on the plots although Matplotlib is not imported.
type Axes = matplotlib.axes.Axes
type Figure = matplotlib.figure.Figure

# From Okabe and Ito's palette, whose colors are distinguishable with color blindness.
BLUE, SKY_BLUE, ORANGE, RED, GREEN = "#0072B2", "#56B4E9", "#E69F00", "#D55E00", "#009E73"
GRAY = "#999999"

# Options for user-provided text, in which "$" and "_" are not markup.
VERBATIM: dict[str, Any] = {"parse_math": False, "usetex": False}

_MAX_LABEL_LENGTH = 48


def get_or_create_axes(ax: Axes | None, size: tuple[float, float]) -> Axes:
    """Return `ax`, or the axes of a new pyplot figure whose `size` is in inches."""
    if ax is not None:
        return ax
    from matplotlib import pyplot

    return pyplot.subplots(figsize=size, layout="compressed")[1]


def prepare_row_axes(ax: Axes | None, names: Sequence[Hashable]) -> Axes:
    """Return axes with one labeled row per name, from top to bottom."""
    ax = get_or_create_axes(
        ax, (compute_row_plot_width(names), compute_row_plot_height(len(names)))
    )
    ax.set_yticks(range(len(names)), format_labels(names), **VERBATIM)
    ax.set_ylim(len(names) - 0.4, -0.6)
    ax.tick_params(axis="y", length=0)
    ax.spines[["top", "right", "left"]].set_visible(False)
    return ax


def compute_row_plot_height(row_count: int) -> float:
    """Return the height in inches of `row_count` rows with their axis and legend."""
    return 1.3 + 0.3 * row_count


def compute_row_plot_width(names: Sequence[Hashable]) -> float:
    """Return the width in inches of rows with these `names` and their margin notes."""
    return 6.4 + 0.08 * max(map(len, format_labels(names)))


def format_labels(names: Sequence[Hashable]) -> list[str]:
    """Put each name on one line, and elide the middle of long ones if they stay distinct."""
    labels, half = [sanitize_text(name) for name in names], _MAX_LABEL_LENGTH // 2
    elided = [
        label if len(label) <= _MAX_LABEL_LENGTH else f"{label[: half - 1]}…{label[-half:]}"
        for label in labels
    ]
    return elided if len(set(elided)) == len(set(labels)) else labels


def format_level(confidence_level: float) -> str:
    """Return text such as "90% interval"."""
    return f"{100 * confidence_level:g}% interval"


def draw_legend(ax: Axes) -> None:
    """Draw the legend in a row above the axes, where it hides no data."""
    handles, labels = ax.get_legend_handles_labels()
    if entries := dict(zip(labels, handles, strict=True)):  # one entry for a repeated label
        ax.legend(
            entries.values(),
            entries.keys(),
            ncols=min(len(entries), 3),
            frameon=False,
            fontsize="small",
            loc="lower left",
            bbox_to_anchor=(0, 1),
            borderaxespad=0.1,
            columnspacing=1.2,
            handlelength=1.4,
            handletextpad=0.5,
        )


def draw_placeholder(ax: Axes, row: int, text: str) -> None:
    """Write `text` in the center of a `row` that has no data."""
    transform = ax.get_yaxis_transform()
    ax.text(0.5, row, text, transform=transform, ha="center", va="center", color=GRAY)


def draw_margin_note(ax: Axes, row: int, text: str) -> None:
    """Write `text` to the right of a `row`."""
    ax.text(1.02, row, text, transform=ax.get_yaxis_transform(), va="center", size="small")

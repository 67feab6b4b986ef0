"""Results as text, as HTML tables in a notebook, and as data frames."""

from __future__ import annotations

import abc
import html
import math
import textwrap
from typing import TYPE_CHECKING, Any

import jax
import numpy as np

from jaxfqe._core.compat import is_concrete
from jaxfqe._core.formatting import format_text_table, make_number_formatter, sanitize_text
from jaxfqe.models import Selection

if TYPE_CHECKING:
    import pandas

type Row = dict[str, Any]

_NAME_COLUMN = "policy"  # it holds users' names, which may be numbers


class Report(abc.ABC):
    """The base class of results, which displays them."""

    status: Any
    warnings: Any

    @abc.abstractmethod
    def table(self) -> list[Row]:
        """Return the main figures as rows of plain Python values."""

    def to_frame(self, *args: Any, **kwargs: Any) -> pandas.DataFrame:
        """Convert `table` to a data frame.

        Args:
            *args: Passed to `table`.
            **kwargs: Passed to `table`.

        Returns:
            A pandas data frame with one row for each row of `table`.
        """
        import pandas

        rows = self.table(*args, **kwargs)
        frame = pandas.DataFrame(rows)
        if len({type(row.get(_NAME_COLUMN)) for row in rows}) > 1:  # pandas would cast 1 to 1.0
            frame[_NAME_COLUMN] = pandas.Series([row[_NAME_COLUMN] for row in rows], dtype=object)
        return frame

    def _format_summary(self) -> list[str]:
        return format_text_table(_format_cells(self.table()))

    def __str__(self) -> str:
        leaves = jax.tree.leaves(self)
        if not (is_concrete(leaves) and all(hasattr(leaf, "dtype") for leaf in leaves[:1])):
            return f"{type(self).__name__}(<traced>)"
        if np.ndim(self.status):
            return f"{type(self).__name__}(<batch of shape {np.shape(self.status)}>)"
        return "\n".join([*self._format_summary(), *format_warning_lines(self, 96)])

    __repr__ = __str__

    def _repr_html_(self) -> str | None:
        if not is_concrete(self) or np.ndim(self.status):
            return None
        header, *body = _format_cells(self.table())
        header = [f"{name} (90%)" if name in ("low", "high") else name for name in header]
        rows = [_format_elements("th", header), *(_format_elements("td", cells) for cells in body)]
        table = "<table>" + "".join(f"<tr>{row}</tr>" for row in rows) + "</table>"
        warnings = _format_elements("p", [f"Warning: {warning}" for warning in self.warnings])
        # These classes keep notebooks from reading a dollar sign in a name as mathematics.
        return f'<div class="tex2jax_ignore mathjax_ignore">{table}{warnings}</div>'


def format_selection(selection: Selection) -> list[str]:
    """Return the lines that say what was selected from the log and why, if anything was."""
    if not selection.description:
        return []
    wrap = textwrap.TextWrapper(96, initial_indent="  ", subsequent_indent="    ").wrap
    reasons = [line for reason in selection.reasons for line in wrap(sanitize_text(reason))]
    return [f"Selected: {sanitize_text(selection.description)}", *reasons]


def format_warning_lines(result: Report, width: int) -> list[str]:
    """Return the warnings of `result`, wrapped to `width` characters."""
    wrap = textwrap.TextWrapper(width, subsequent_indent="  ").wrap
    return [line for text in result.warnings for line in wrap(sanitize_text(f"Warning: {text}"))]


def _format_cells(rows: list[Row]) -> list[list[str]]:
    return [[column.replace("_", " ") for column in rows[0]], *map(_format_row, rows)]


def _format_row(row: Row) -> list[str]:
    values = dict.fromkeys(("value", "low", "high"), math.nan) | row
    center, width = values.get("estimate", values["value"]), values["high"] - values["low"]
    format_number = make_number_formatter(center, width)

    def format_cell(column: str, value: Any) -> str:
        if column == _NAME_COLUMN or not isinstance(value, float):
            return sanitize_text(value)
        return f"{value:.0%}" if column.startswith("probability") else format_number(value)

    return [format_cell(*item) for item in row.items()]


def _format_elements(tag: str, texts: list[str]) -> str:
    return "".join(f"<{tag}>{html.escape(sanitize_text(text))}</{tag}>" for text in texts)

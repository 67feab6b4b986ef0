"""Values, lists, numbers and tables as text for messages and reports."""

from __future__ import annotations

import math
import unicodedata
from collections.abc import Callable, Collection, Sequence
from typing import SupportsInt

_CONTROL_CATEGORIES = ("Cc", "Cs", "Zl", "Zp")  # Unicode controls, surrogates and line separators


def format_value(value: object, max_length: int = 60) -> str:
    """Quote a user's `value` on one line, with control characters escaped."""
    if isinstance(value, str) and len(value) > max_length:
        return repr(value[:max_length] + "...")
    return repr(value)


def format_list(values: Collection[object], conjunction: str = "and", max_length: int = 12) -> str:
    """Join the first `max_length` of `values`, as in "'a', 'b' and 'c'"."""
    words = [format_value(value) for value in list(values)[:max_length]]
    if len(values) > max_length:
        words.append(f"{len(values) - max_length:,} more")
    return f" {conjunction} ".join(filter(None, [", ".join(words[:-1]), *words[-1:]]))


def format_count(count: SupportsInt, noun: str) -> str:
    """Return text such as "1 row" or "1,000 rows"."""
    return f"{int(count):,} {noun}{'' if count == 1 else 's'}"


def sanitize_text(value: object) -> str:
    """Return `str(value)` with spaces in place of line breaks and terminal control codes."""
    return "".join(
        " " if unicodedata.category(char) in _CONTROL_CATEGORIES else char for char in str(value)
    )


def make_number_formatter(value: float, width: float) -> Callable[[float], str]:
    """Return a formatter with enough digits to show an interval of `width` around `value`."""
    scale = width if 0 < width < math.inf else abs(value) / 10
    if not 0 < scale < math.inf:
        return "{:g}".format
    scale = max(scale, abs(value) * 1e-5)
    if not 1e-7 < scale < 1e12:
        return "{:.4g}".format
    return f"{{:,.{max(0, 2 - math.floor(math.log10(scale)))}f}}".format


def format_text_table(rows: Sequence[Sequence[str]], separator: str = "  ") -> list[str]:
    """Return one line per row, with the first column left-aligned and the others right-aligned."""
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    return [
        separator.join([first.ljust(widths[0]), *map(str.rjust, others, widths[1:])]).rstrip()
        for first, *others in rows
    ]

"""Parsing of a time column as sort keys."""

from __future__ import annotations

import re

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from jaxfqe.io.tables.parsing import (
    MISSING_PATTERN,
    is_number,
    parse_numbers,
    parse_scalars,
    try_cast,
)
from jaxfqe.io.tables.raw_table import Column, ParsedValues, to_numpy
from jaxfqe.io.tables.variables import parse_labels

_DAY_AND_MONTH = re.compile(r"(\d{1,2})[./-](\d{1,2})[./-](\d{4}|\d{2})(?!\d)(.*)")
_PREFIXED_INTEGER = re.compile(r"([^\W\d]+[ _#-]*)(\d+)")  # "week 10" sorts after "week 9"


def parse_times(column: Column, day_first: bool | None) -> tuple[list[ParsedValues], bool]:
    """Return the sort keys of each valid interpretation, and whether the times are numeric."""
    cells = column.cells
    if isinstance(cells, pa.Array) and pa.types.is_temporal(cells.type):
        return [_convert_timestamps(column, cells)], False
    if column.ranks is not None and not pa.types.is_primitive(cells.type):
        ranks = to_numpy(column.ranks).astype(float)
        ranks = np.where(np.isnan(ranks), np.nan, np.unique(ranks, return_inverse=True)[1])
        return [ParsedValues.from_numbers(column, ranks)], True
    sample_text = _get_sample_text(column)
    if sample_text is None or is_number(sample_text):
        times = parse_numbers(column)  # integers stay integers, because nanoseconds need 64 bits
        times = times if times.ndim == 1 else parse_scalars(column)
        return [ParsedValues.from_numbers(column, times)], True
    for data_type in (pa.timestamp("ns"), pa.timestamp("ns", "UTC")):
        if (timestamps := try_cast(cells, data_type)) is not None:
            return [_convert_timestamps(column, timestamps)], False
    values = parse_labels([column], verbatim=True)[0]
    matches = [_PREFIXED_INTEGER.fullmatch(text) for text in values.label_texts]
    if all(matches) and len({match[1].casefold() for match in matches if match}) == 1:
        keys = np.array([int(match[2]) for match in matches if match])
        return [values._replace(array=keys[values.array], labels=None)], True
    return _parse_dates(values, day_first), False


def _get_sample_text(column: Column) -> str | None:
    texts = column.cells[:1000].to_pylist() if column.is_text else []
    texts = [text for text in texts if text and not re.fullmatch(MISSING_PATTERN, text.strip())]
    return texts[len(texts) // 2] if texts else None


def _convert_timestamps(column: Column, cells: pa.Array) -> ParsedValues:
    ticks = cells.view(pa.int64() if cells.type.bit_width == 64 else pa.int32())
    ticks = ticks.fill_null(0) if cells.null_count else ticks
    return ParsedValues(to_numpy(ticks), to_numpy(pc.is_null(cells))[:, None], [column])


def _parse_dates(values: ParsedValues, day_first: bool | None) -> list[ParsedValues]:
    import pandas as pd

    distinct_texts = dict.fromkeys(
        tuple(_format_year_first(text, is_day_first) for text in values.label_texts)
        for is_day_first in ((True, False) if day_first is None else (day_first,))
    )
    candidates, invalid_masks = [], []
    for texts in distinct_texts:
        dates = pd.to_datetime(list(texts), format="mixed", errors="coerce", utc=True)
        invalid_masks.append(dates.isna()[values.array] & ~values.is_blank)
        if not invalid_masks[-1].any():
            ticks = dates.tz_localize(None).to_numpy().astype(np.int64)
            candidates.append(values._replace(array=ticks[values.array], labels=None))
    if not candidates:
        values.columns[0].raise_if_invalid(
            min(invalid_masks, key=np.sum),
            ", which is not a number or date like the other cells. Correct it, or select another "
            "`time` column.",
        )
    return candidates


def _format_year_first(text: str, day_first: bool) -> str:
    """Rewrite a date in ISO order, because pandas swaps day and month wherever one exceeds 12."""
    match = _DAY_AND_MONTH.fullmatch(text)
    if not match:
        return text if re.search(r"\d", text) else ""
    day, month = (int(match[group]) for group in ((1, 2) if day_first else (2, 1)))
    year = int(match[3])
    year += 0 if len(match[3]) == 4 else 2000 if year < 69 else 1900
    return f"{year}-{month:02}-{day:02}{match[4]}" if month <= 12 else ""

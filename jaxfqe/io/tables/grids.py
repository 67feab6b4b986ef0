"""The table in a grid of text cells, which may also have titles and blank rows."""

from __future__ import annotations

import re
from collections.abc import Collection, Sequence
from typing import NamedTuple

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from jaxtyping import Int

from jaxfqe._core.formatting import format_count, format_value
from jaxfqe.io.layout import Layout, as_names, normalize_name
from jaxfqe.io.tables.parsing import is_number
from jaxfqe.io.tables.raw_table import RawTable, get_default_names, to_numpy

SAMPLE_ROW_COUNT = 200  # the header must be among these first rows


class HeaderScore(NamedTuple):
    """The evidence that a row is the header, in descending priority."""

    match_count: int  # of expected names
    width: int  # the median number of cells in the grid's rows
    has_all_columns: bool
    is_not_title: bool
    negative_row: int  # so that the first of equal rows wins

    @property
    def row(self) -> int:
        return -self.negative_row


def find_header(
    records: Sequence[Sequence[str]], expected_names: Collection[str]
) -> HeaderScore | None:
    """Return the score of the most probable header in `records`, or None if all are blank."""
    expected_stems = set(map(_get_stem, expected_names)) - {""}
    cell_counts = [sum(bool(cell.strip()) for cell in record) for record in records]
    rows = np.flatnonzero(cell_counts).tolist()
    width = int(np.median([len(records[row]) for row in rows])) if rows else 0

    def score_row(row: int) -> HeaderScore:
        match_count = len(set(map(_get_stem, records[row])) & expected_stems)
        is_title = cell_counts[row] == 1 < max(cell_counts)
        # A single match may be a coincidence in a title or a data row.
        match_count *= match_count > 1
        return HeaderScore(match_count, width, len(records[row]) >= width, not is_title, -row)

    return max(map(score_row, rows), default=None)


def convert_grid(
    cells: pa.Table, row_numbers: Int[np.ndarray, " R"], layout: Layout, decimal: str | None
) -> RawTable:
    """Convert the text `cells` from the header, or from the first row if there is none."""
    header = [column[0].as_py().strip() for column in cells.columns]
    skipped_count = int(row_numbers[0]) - 1
    if names := as_names(layout.names):
        if len(names) != len(header):
            raise ValueError(f"`names` lists {len(names)} columns, but the file has {len(header)}.")
        has_header = list(map(normalize_name, names)) == list(map(normalize_name, header))
    else:
        has_header = _is_header(header)
    if has_header:
        cells, row_numbers = cells.slice(1), row_numbers[1:]
    else:
        header = names or get_default_names(len(header))
    cells, row_numbers = _drop_blank_rows(cells, row_numbers)
    if len(cells):
        _reject_total_row(cells, row_numbers)
    note = f"Skipped {format_count(skipped_count, 'row')} above the table."
    return RawTable(
        [(name, column.combine_chunks) for name, column in zip(header, cells.columns, strict=True)],
        row_numbers,
        decimal,
        (note,) if skipped_count else (),
    )


def _get_stem(name: str) -> str:
    """Return a column name without its numeric suffix, as "dose" for "dose_2"."""
    return normalize_name(name).rstrip("_0123456789")


def _is_header(cells: list[str]) -> bool:
    """Return whether a first row is a header. That of an unnamed pandas index is empty."""
    return not all(map(is_number, cells[:1] + [cell for cell in cells if cell]))


def _drop_blank_rows(table: pa.Table, row_numbers: np.ndarray) -> tuple[pa.Table, np.ndarray]:
    is_blank = np.ones(len(table), bool)
    for cells in table.columns:
        if is_blank.any():
            lengths = pc.binary_length(pc.utf8_trim_whitespace(cells))
            is_blank &= to_numpy(lengths.combine_chunks()) == 0
    if not is_blank.any():
        return table, row_numbers
    return table.filter(pa.array(~is_blank)), row_numbers[~is_blank]


def _reject_total_row(table: pa.Table, row_numbers: np.ndarray) -> None:
    """Raise for a last row of totals, which could be read as an episode or action "Total"."""
    for cells in table.columns:
        label = cells[-1].as_py()
        is_total = re.fullmatch(r"(grand_)?totals?|sum", normalize_name(label))
        if is_total and pc.index(cells, label).as_py() == len(table) - 1:
            raise ValueError(
                f"row {row_numbers[-1]} is a row of totals ({format_value(label)}). Delete it."
            )

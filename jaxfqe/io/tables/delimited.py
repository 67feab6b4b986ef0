"""CSV and other delimited files. All cells are read as text, so that no type is inferred."""

from __future__ import annotations

import contextlib
import csv
import io
import itertools
import re
from collections.abc import Callable, Collection
from pathlib import Path
from typing import NamedTuple

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.csv
from jaxtyping import Int

from jaxfqe._core.formatting import format_count, format_value
from jaxfqe.io.layout import Layout
from jaxfqe.io.limits import require_column_count
from jaxfqe.io.tables.grids import SAMPLE_ROW_COUNT, convert_grid, find_header
from jaxfqe.io.tables.parsing import infer_decimal_mark, is_number
from jaxfqe.io.tables.raw_table import RawTable, to_numpy
from jaxfqe.io.tables.text import copy_to_arrow, read_text

_DELIMITERS = ",;\t| "
_SAMPLE_CHARACTER_COUNT = 1 << 20
_LINE_END = re.compile(r"[\r\n]")


class _Dialect(NamedTuple):
    """The delimiter of a file and the position of its table."""

    delimiter: str
    header_row: int  # from 0
    header_offset: int  # in characters
    sample_records: list[list[str]]  # the header and the first rows after it


def read_delimited(path: Path, layout: Layout, expected_names: Collection[str]) -> RawTable:
    """Read the table in a text file, whose header probably contains some `expected_names`."""
    text = read_text(path, layout.encoding, is_delimited=True)
    sample_end = _LINE_END.search(text, _SAMPLE_CHARACTER_COUNT)
    dialect = _detect_dialect(text[: sample_end.end()] if sample_end else text, expected_names)
    require_column_count(len(dialect.sample_records[0]))
    content = text[dialect.header_offset :].encode()
    del text
    cells, row_numbers = _parse_rows(content, dialect)
    sample_cells = itertools.chain(*dialect.sample_records)
    decimal = layout.decimal or infer_decimal_mark(sample_cells, dialect.delimiter)
    table = convert_grid(cells, row_numbers, layout, decimal)
    if b'"' in content:
        _reject_unclosed_quote(cells.slice(1), row_numbers[1:], dialect.delimiter)
    return table


def _detect_dialect(sample: str, expected_names: Collection[str]) -> _Dialect:
    """Select the delimiter that gives the best header."""
    best_dialect, best_score = None, None
    lines = io.StringIO(sample, newline="").readlines()
    for delimiter in _DELIMITERS:
        records, line_indices = _parse_sample(lines, delimiter)
        if delimiter == " " and not all(map(is_number, records[-1] if records else ())):
            continue  # a space delimits only numbers, as in `numpy.savetxt`
        require_column_count(len(records[0]) if records else 0)
        score = find_header(records, expected_names)
        if score is not None and (best_score is None or score > best_score):
            offset = sum(map(len, lines[: line_indices[score.row]]))
            best_dialect = _Dialect(delimiter, score.row, offset, records[score.row :])
            best_score = score
    if best_dialect is None and len(sample.strip()) > csv.field_size_limit():
        raise ValueError(
            f"the first row has a cell that exceeds the limit of {csv.field_size_limit():,} "
            "characters. The file must have a header and one line per step."
        )
    if best_dialect is None:
        raise ValueError("the file is empty, but must have a header and one row per step.")
    return best_dialect


def _parse_sample(lines: list[str], delimiter: str) -> tuple[list[list[str]], list[int]]:
    """Return the first records, and the index of the line on which each starts."""
    reader = csv.reader(lines, delimiter=delimiter)
    records, line_indices = [], [0]
    # A cell may exceed the size limit of `csv`. The records before it suffice.
    with contextlib.suppress(csv.Error):
        for record in itertools.islice(reader, SAMPLE_ROW_COUNT):
            records.append(record)
            line_indices.append(reader.line_num)
    return records, line_indices


def _parse_rows(content: bytes, dialect: _Dialect) -> tuple[pa.Table, Int[np.ndarray, " R"]]:
    """Return all rows from the header on, and their row numbers as in a spreadsheet."""
    content = content if content.endswith(b"\n") else content + b"\n"
    first_number = dialect.header_row + 1
    with contextlib.suppress(pa.ArrowInvalid):
        table = _read_csv(content, dialect)
        return table, np.arange(first_number, first_number + len(table))
    blank_indices, ragged_rows = [], []

    def handle_invalid_row(row: pyarrow.csv.InvalidRow) -> str:
        if row.text.replace(dialect.delimiter, "").strip():
            ragged_rows.append(row)
            return "error"
        blank_indices.append(row.number - 1)
        return "skip"

    try:
        table = _read_csv(content, dialect, handle_invalid_row)
    except pa.ArrowInvalid as error:
        if not ragged_rows:
            raise ValueError(
                f"a quote is not closed, or the file is not a table: {error}"
            ) from None
        row = ragged_rows[0]
        raise ValueError(
            f"row {dialect.header_row + row.number} has "
            f"{format_count(row.actual_columns, 'column')}, but row {first_number} has "
            f"{row.expected_columns}: {format_value(row.text)}. Give every row all its cells, and "
            f"quote values that contain {dialect.delimiter!r}."
        ) from None
    indices = np.delete(np.arange(len(table) + len(blank_indices)), blank_indices)
    return table, first_number + indices


def _read_csv(
    content: bytes, dialect: _Dialect, handle_invalid_row: Callable[..., str] | None = None
) -> pa.Table:
    names = [str(index) for index in range(len(dialect.sample_records[0]))]
    use_threads = handle_invalid_row is None  # Arrow reports row numbers only with one thread
    return pyarrow.csv.read_csv(
        pa.BufferReader(copy_to_arrow(content)),
        pyarrow.csv.ReadOptions(
            column_names=names, use_threads=use_threads, block_size=1 << (20 if use_threads else 24)
        ),
        pyarrow.csv.ParseOptions(
            delimiter=dialect.delimiter,
            newlines_in_values=b'"' in content,
            ignore_empty_lines=False,
            invalid_row_handler=handle_invalid_row,
        ),
        pyarrow.csv.ConvertOptions(
            column_types=dict.fromkeys(names, pa.large_string()), check_utf8=False
        ),
    )


def _reject_unclosed_quote(table: pa.Table, row_numbers: np.ndarray, delimiter: str) -> None:
    """Raise for a cell that contains whole rows, which would otherwise be lost."""
    escaped, delimiter_count = re.escape(delimiter), min(max(table.num_columns - 1, 1), 100)
    row_pattern = rf"[\r\n]([^\r\n{escaped}]*{escaped}){{{delimiter_count}}}"
    for column_number, cells in enumerate(table.columns, 1):
        if pc.any(contains_row := pc.match_substring_regex(cells, row_pattern)).as_py():
            row_number = row_numbers[to_numpy(contains_row.combine_chunks()).argmax()]
            raise ValueError(
                f"row {row_number}, column {column_number} opens a quote that extends over the "
                "next rows. Close the quote or delete it."
            )

"""Excel workbooks. Their cells become text, and are then parsed like those of a CSV file."""

from __future__ import annotations

import dataclasses
import warnings
import zipfile
import zlib
from collections.abc import Collection
from pathlib import Path
from typing import Any

import numpy as np
import pyarrow as pa

from jaxfqe._core.formatting import format_list, format_value
from jaxfqe.io.layout import Layout
from jaxfqe.io.numpy_files import require_archive_size
from jaxfqe.io.tables.grids import SAMPLE_ROW_COUNT, convert_grid, find_header
from jaxfqe.io.tables.parsing import infer_decimal_mark
from jaxfqe.io.tables.raw_table import RawTable

type _Rows = list[list[object]]


def read_workbook(path: Path, layout: Layout, expected_names: Collection[str]) -> RawTable:
    """Read `layout.sheet`, or else the sheet whose header has the most `expected_names`."""
    sheets = {sheet.title: sheet for sheet in _load_sheets(path)}
    if layout.sheet is not None and layout.sheet not in sheets:
        raise ValueError(
            f"`sheet` is {format_value(layout.sheet)}, but must be {format_list(sheets, 'or')}."
        )
    rows = {name: _get_rows(sheets[name]) for name in sheets if layout.sheet in (None, name)}
    headers = {
        name: header
        for name in rows
        if (header := find_header(_format_rows(rows[name][:SAMPLE_ROW_COUNT]), expected_names))
    }
    if not headers:
        raise ValueError("the sheet is empty, but must have a header and one row per step.")
    max_count = max(header.match_count for header in headers.values())
    name, *tied_names = (name for name in headers if headers[name].match_count == max_count)
    if tied_names:
        raise ValueError(
            f"the sheets {format_list([name, *tied_names])} could each be the table. Select one "
            "with `sheet`."
        )
    header_row = headers[name].row
    table = _convert_rows(rows[name][header_row:], header_row, layout)
    notes = (f"Read the sheet {format_value(name)}.",) if len(sheets) > 1 else ()
    return dataclasses.replace(table, notes=notes + table.notes)


def _load_sheets(path: Path) -> list[Any]:
    import openpyxl

    try:
        with path.open("rb") as file, warnings.catch_warnings():
            warnings.filterwarnings("ignore", module="openpyxl")  # about formatting that it drops
            require_archive_size(zipfile.ZipFile(file))
            return openpyxl.load_workbook(file, data_only=True, keep_links=False).worksheets
    except (zipfile.BadZipFile, zlib.error, KeyError, SyntaxError, EOFError) as error:
        raise ValueError(f"the file is corrupt or not in the .xlsx format: {error}") from None


def _get_rows(sheet: Any) -> _Rows:
    """Return the cell values, with that of a merged range in each of its rows."""
    rows = list(map(list, sheet.iter_rows(values_only=True)))
    for merged in sheet.merged_cells.ranges:
        for row in rows[merged.min_row : merged.max_row]:
            row[merged.min_col - 1] = rows[merged.min_row - 1][merged.min_col - 1]
    return rows


def _convert_rows(rows: _Rows, header_row: int, layout: Layout) -> RawTable:
    # Only the numbers that are stored as text depend on the decimal mark.
    texts = (cell for row in rows[:SAMPLE_ROW_COUNT] for cell in row if isinstance(cell, str))
    decimal = layout.decimal or infer_decimal_mark(texts, ",")
    columns = [
        pa.array(cells, pa.large_string())
        for cells in zip(*_format_rows(rows, decimal or "."), strict=True)
        if any(cells)
    ]
    grid = pa.table(columns, names=list(map(str, range(len(columns)))))
    return convert_grid(grid, header_row + 1 + np.arange(len(rows)), layout, decimal)


def _format_rows(rows: _Rows, decimal: str = ".") -> list[list[str]]:
    def format_cell(value: object) -> str:
        if isinstance(value, float):
            return repr(value).removesuffix(".0").replace(".", decimal)
        return "" if value is None else str(value)

    return [list(map(format_cell, row)) for row in rows]

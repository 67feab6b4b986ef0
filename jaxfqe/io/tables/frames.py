"""Conversion of in-memory tables to `RawTable`."""

from __future__ import annotations

import collections
import functools
import re
import sys
from collections.abc import Iterable, Iterator, Mapping
from typing import TYPE_CHECKING, Any

import numpy as np
import pyarrow as pa
from jaxtyping import Int

from jaxfqe._core.formatting import format_value
from jaxfqe.io.limits import require_row_count
from jaxfqe.io.tables.raw_table import Cells, ColumnLoader, RawTable

if TYPE_CHECKING:
    import pandas as pd


def convert_frame(source: Any) -> RawTable:
    """Convert a data frame, a mapping of columns, a structured array or a list of records."""
    if "pandas" in sys.modules and isinstance(source, sys.modules["pandas"].DataFrame):
        return _convert_pandas(source)
    if isinstance(source, Mapping):
        return _convert_columns(dict(_flatten_mapping(_drop_row_keys(source))))
    if isinstance(source, np.ndarray) and source.dtype.names:
        return _convert_columns({name: source[name] for name in source.dtype.names})
    if isinstance(source, list) and all(isinstance(row, Mapping) for row in source):
        return convert_records(source, np.arange(len(source)))
    if hasattr(source, "__arrow_c_stream__"):
        table = flatten_structs(pa.table(source))
        require_row_count(len(table))
        columns = zip(table.column_names, table.columns, strict=True)
        return _build_table(columns, np.arange(len(table)))
    raise ValueError(
        f"cannot read a {type(source).__name__}. Pass the path of a file, a pandas, polars or "
        "Arrow table, a dictionary of columns or a list of rows."
    )


def convert_records(records: list[Any], row_numbers: Int[np.ndarray, " R"]) -> RawTable:
    """Convert a list with one mapping per row."""
    return _build_table(_transpose_records(records), row_numbers)


def flatten_structs(table: pa.Table) -> pa.Table:
    """Replace each struct column "a" with one column "a.b" per field."""
    while any(pa.types.is_struct(field.type) for field in table.schema):
        table = table.flatten()
    return table


def _transpose_records(records: list[Any], prefix: str = "") -> Iterator[tuple[str, list[Any]]]:
    for name in {name: None for record in records for name in record}:
        values = [record.get(name) for record in records]
        if isinstance(next((value for value in values if value is not None), None), Mapping):
            nested_records = [value if isinstance(value, Mapping) else {} for value in values]
            yield from _transpose_records(nested_records, f"{prefix}{name}.")
        else:
            yield f"{prefix}{name}", values


def _convert_pandas(frame: pd.DataFrame) -> RawTable:
    index = frame.index
    levels = [(name or "", index.get_level_values(i)) for i, name in enumerate(index.names)]
    index_columns = [(name, cells) for name, cells in levels if name not in frame.columns]
    return _build_table([*index_columns, *frame.items()], np.arange(len(frame)))


def _convert_columns(entries: dict[str, Any]) -> RawTable:
    """Convert the entries that are arrays, and skip scalars such as a dataset's description."""
    columns = {
        name: values
        for name, values in entries.items()
        if hasattr(values, "__len__")
        and not isinstance(values, str | bytes)
        and getattr(values, "ndim", None) != 0
    }
    # Nested groups may contain other data, such as the weights of the behavior policy.
    top_level_lengths = [len(values) for name, values in columns.items() if "." not in name]
    length_counts = collections.Counter(top_level_lengths or map(len, columns.values()))
    row_count = max(length_counts, key=length_counts.__getitem__, default=0)
    require_row_count(row_count)
    return _build_table(columns.items(), np.arange(row_count))


def _drop_row_keys(mapping: Mapping[Any, Any]) -> Mapping[Any, Any]:
    """Convert `{column: {row key: cell}}`, the default of pandas' `to_json`, to lists."""
    columns = {name: cells for name, cells in mapping.items() if not np.isscalar(cells)}
    if not all(isinstance(cells, Mapping) for cells in columns.values()):
        return mapping
    first_cells = [next(iter(cells.values()), None) for cells in columns.values()]
    if not any(cell is None or np.isscalar(cell) for cell in first_cells):
        return mapping  # groups of arrays
    keys = {key: None for cells in columns.values() for key in cells}
    return {name: list(map(cells.get, keys)) for name, cells in columns.items()}


def _flatten_mapping(mapping: Mapping[Any, Any], prefix: str = "") -> Iterator[tuple[str, Any]]:
    for name, value in mapping.items():
        if isinstance(value, Mapping):
            yield from _flatten_mapping(value, f"{prefix}{name}.")
        else:
            yield f"{prefix}{name}", value


def _build_table(columns: Iterable[tuple[Any, Any]], row_numbers: np.ndarray) -> RawTable:
    def make_loader(key: object, values: Any) -> ColumnLoader:
        name = "_".join(map(str, key)) if isinstance(key, tuple) else str(key)
        return name, functools.cache(lambda: _as_cells(name, values))

    return RawTable([make_loader(key, values) for key, values in columns], row_numbers)


def _as_cells(name: str, values: Any) -> Cells:
    if not isinstance(values, pa.Array | pa.ChunkedArray):
        if not isinstance(values, list) and not hasattr(values, "isna"):
            values = np.asarray(values)
        if getattr(values, "ndim", 1) == 1:
            values = _convert_sequence(name, values)
    if isinstance(values, np.ndarray):
        return values
    if isinstance(values, pa.ChunkedArray):
        values = values.combine_chunks()
    if isinstance(values, pa.FixedShapeTensorArray):
        return values.storage if values.null_count else values.to_numpy_ndarray()
    if getattr(values.type, "extension_name", None) == "pandas.period":
        return values.storage  # consecutive periods are consecutive integers
    if pa.types.is_dictionary(values.type):
        categories = _as_cells(name, values.dictionary)
        return pa.DictionaryArray.from_arrays(
            values.indices, categories, ordered=values.type.ordered
        )
    return values.cast(_normalize_type(values.type))


def _normalize_type(data_type: pa.DataType) -> pa.DataType:
    """Map text and decimals, which may be long ids, to one text type, and widen the others."""
    if pa.types.is_float16(data_type) or pa.types.is_null(data_type):
        return pa.float64()
    is_text = re.fullmatch(r"(large_)?(string|binary)(_view)?", str(data_type))
    return pa.large_string() if is_text or pa.types.is_decimal(data_type) else data_type


def _convert_sequence(name: str, values: Any) -> Cells:
    if isinstance(values, np.ndarray) and values.dtype.kind == "S":
        values = np.strings.decode(values, "utf-8")
    try:
        return pa.array(values, from_pandas=True)
    except (pa.ArrowException, OverflowError):
        values = list(values)
    if not any(isinstance(value, list | tuple | np.ndarray) for value in values):
        # As text, cells of mixed types are validated like those of a CSV file.
        return pa.array([None if value is None else str(value) for value in values])
    try:
        return np.stack(values)
    except ValueError:
        raise ValueError(
            f"the cells of column {format_value(name)} differ in shape or type, but must not."
        ) from None

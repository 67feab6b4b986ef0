"""A table of unparsed cells with their source locations, and the values parsed from its columns."""

from __future__ import annotations

import dataclasses
import fnmatch
import functools
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import numpy as np
import pyarrow as pa
from jaxtyping import Bool, Int, Shaped

from jaxfqe._core.arrays import get_float_dtype
from jaxfqe._core.formatting import format_list, format_value
from jaxfqe.io.layout import normalize_name

type Cells = Any  # an Arrow array, which has no type stubs, or a NumPy array of vectors
type ColumnLoader = tuple[str, Callable[[], Cells]]


def get_default_names(column_count: int) -> list[str]:
    """Return the column names of a table without a header."""
    return [f"column_{index + 1}" for index in range(column_count)]


def to_numpy(array: pa.Array) -> np.ndarray:
    """Convert an Arrow array of numbers, whose nulls become NaN, or of non-null booleans."""
    if array.null_count:
        return array.to_numpy(zero_copy_only=False)
    if pa.types.is_boolean(array.type):
        return np.from_dlpack(array.cast(pa.uint8())).astype(bool)
    return np.from_dlpack(array)


@dataclasses.dataclass(frozen=True)
class RawTable:
    """Named columns that are loaded on demand, so that an unused column cannot cause an error."""

    loaders: Sequence[ColumnLoader]
    row_numbers: Int[np.ndarray, " R"]  # as the source counts them, for messages
    decimal: str | None = "."  # None if the file does not determine the decimal mark
    notes: tuple[str, ...] = ()
    stages: Int[np.ndarray, " R"] | None = None  # if the source table is wide
    constant_columns: frozenset[str] = frozenset()  # of a wide table: those without a stage

    @property
    def names(self) -> list[str]:
        return [name for name, _ in self.loaders]

    @property
    def row_count(self) -> int:
        return len(self.row_numbers)

    @property
    def has_header(self) -> bool:
        return self.names != get_default_names(len(self.loaders))

    @functools.cached_property
    def _loaders_by_name(self) -> dict[str, list[Callable[[], Cells]]]:
        loaders: dict[str, list[Callable[[], Cells]]] = {}
        for name, load in self.loaders:
            loaders.setdefault(name, []).append(load)
        return loaders

    def match_names(self, pattern: str) -> list[str]:
        """Return the column names that match `pattern`, exactly or after normalization."""
        if pattern in self._loaders_by_name:
            return [pattern]
        pattern = normalize_name(pattern)
        return [name for name in self.names if fnmatch.fnmatchcase(normalize_name(name), pattern)]

    def resolve_names(self, patterns: Sequence[str], option: str) -> list[str]:
        """Return the column names that `option` selects, or raise if a pattern is unresolved."""
        names = []
        for pattern in patterns:
            matches = self.match_names(pattern)
            if not matches and "," in pattern:
                matches = self.resolve_names(pattern.split(","), option)
            elif not matches or (len(matches) > 1 and "*" not in pattern):
                raise ValueError(
                    f"`{option}` is {format_value(pattern)}, but the table has "
                    f"{'several columns' if matches else 'no column'} of that name. "
                    f"Its columns are {format_list(self.names, max_length=30)}."
                )
            names += matches
        return list(dict.fromkeys(names))

    def load_column(self, name: str) -> Column:
        loaders = self._loaders_by_name.get(name, [])
        if len(loaders) > 1:
            raise ValueError(
                f"{len(loaders)} columns are named {format_value(name)}. Rename all but one."
            )
        cells = loaders[0]()
        if len(cells) != self.row_count:
            raise ValueError(
                f"column {format_value(name)} has {len(cells):,} rows, but most columns have "
                f"{self.row_count:,}. Each column needs one entry per step."
            )
        if isinstance(cells, pa.DictionaryArray):
            ranks = cells.indices if cells.type.ordered else None
            return Column(name, cells.dictionary_decode(), self, ranks)
        return Column(name, cells, self)

    def load_columns(self, names: Sequence[str]) -> list[Column]:
        return [self.load_column(name) for name in names]


@dataclasses.dataclass(frozen=True)
class Column:
    """The cells of one column, which can report errors by location."""

    name: str
    cells: Cells
    table: RawTable
    ranks: Cells | None = None  # of the cells, if they are ordered categories

    @property
    def is_text(self) -> bool:
        return isinstance(self.cells, pa.Array) and pa.types.is_large_string(self.cells.type)

    @property
    def is_nested(self) -> bool:
        """Whether each cell is itself an array or a structure."""
        return isinstance(self.cells, np.ndarray) or pa.types.is_nested(self.cells.type)

    @property
    def is_constant(self) -> bool:
        """Whether the column comes from a wide table, where it has one value for all stages."""
        return self.name in self.table.constant_columns

    def make_cell_error(self, index: int | np.integer, problem: str) -> ValueError:
        """Return an error such as "row 7, column 'dose' is 'x'", followed by `problem`."""
        location = f"row {self.table.row_numbers[index]}, column {format_value(self.name)}"
        if self.table.stages is not None and not self.is_constant:
            location += f" of stage {self.table.stages[index]}"
        cell = self.cells[int(index)]
        value = cell.as_py() if isinstance(cell, pa.Scalar) else cell.tolist()
        content = "empty" if value in (None, "") else format_value(str(value))
        return ValueError(f"{location} is {content}{problem}")

    def raise_if_invalid(self, is_invalid: Bool[np.ndarray, " R"], problem: str) -> None:
        """Raise the error of the first invalid cell, if there is one."""
        if is_invalid.any():
            raise self.make_cell_error(is_invalid.argmax(), problem)


class ParsedValues(NamedTuple):
    """The values of one or more columns, with a mask of the missing cells."""

    array: Shaped[np.ndarray, "R ..."]  # ids if there are labels; 0 where missing
    is_missing: Bool[np.ndarray, "R columns"]
    columns: Sequence[Column]
    labels: np.ndarray | None = None

    @classmethod
    def from_numbers(cls, column: Column, numbers: Shaped[np.ndarray, "R ..."]) -> ParsedValues:
        """Wrap the `numbers` of `column`, in which NaN marks a missing cell."""
        if numbers.dtype.kind != "f":
            return cls(numbers, np.zeros((len(numbers), 1), bool), [column])
        rows = numbers.reshape(len(numbers), -1)
        is_overflow = (abs(rows) > np.finfo(get_float_dtype()).max).any(1)
        column.raise_if_invalid(is_overflow, ", which is too large or infinite. Correct the cell.")
        is_missing = np.isnan(rows).any(1, keepdims=True)
        return cls(np.nan_to_num(numbers) if is_missing.any() else numbers, is_missing, [column])

    @property
    def label_texts(self) -> list[str]:
        return [] if self.labels is None else self.labels.tolist()

    @property
    def is_blank(self) -> Bool[np.ndarray, " R"]:
        """Whether all cells of each row are missing."""
        return np.asarray(self.is_missing.all(1))

    @property
    def is_complete(self) -> Bool[np.ndarray, " R"]:
        """Whether no cell of each row is missing."""
        return ~np.asarray(self.is_missing.any(1))

    def require_rows(
        self, rows: Int[np.ndarray, " n"] | slice = slice(None), remedy: str = "Fill it in."
    ) -> np.ndarray:
        """Return the values in `rows`, or raise if one is missing."""
        if self.is_missing.any() and (is_missing := self.is_missing[rows]).any():
            index, column_index = np.argwhere(is_missing)[0]
            problem = ", but a value is required"
            if (row_count := is_missing.any(1).sum()) > 1:
                problem += f" ({row_count:,} rows lack one)"
            problem += f". {remedy}"
            if self.labels is not None:
                problem += " `categorical` reads words such as 'NA' as labels."
            row = np.arange(len(self.array))[rows][index]
            raise self.columns[int(column_index)].make_cell_error(row, problem)
        return self.array[rows]

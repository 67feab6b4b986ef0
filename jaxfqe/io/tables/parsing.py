"""Parsing of cells as numbers and flags. An invalid cell raises, and never becomes a default."""

from __future__ import annotations

import re
from collections.abc import Iterable

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from jaxtyping import Bool, Float, Shaped

from jaxfqe.io.tables.raw_table import Column, to_numpy

MISSING_PATTERN = r"(?i:|na|#?n/a|#nv|nan|nat|null|<na>|-+|\?|\.)"
FORMULA_ERROR_PATTERN = r"(?i:#n/a|#nv|#[a-z/0_]+[!?])"  # of a spreadsheet, such as #DIV/0!
_TRUE_WORDS = ("true", "t", "yes", "y", "1", "1.0", "1,0", "x", "wahr", "vrai", "verdadero")
_FALSE_WORDS = ("false", "f", "no", "n", "0", "0.0", "0,0", "falsch", "faux", "falso")
_GROUP_SEPARATORS = " \u00a0\u202f'\u2019"  # between thousands, besides "." and ","
_EXPONENT_PATTERN = r"([eE][+-]?[0-9]+)?"
_ACCOUNTING_PATTERN = r"^\(([0-9][0-9.,]*)\)$|^([0-9][0-9.,]*)-$"  # negative: (1.5) or 1.5-
_NUMBER_PATTERNS = {
    mark: rf"[+-]?(([0-9]+|[1-9][0-9]{{0,2}}([{separator}{_GROUP_SEPARATORS}][0-9]{{3}})+)"
    rf"([{mark}][0-9]*)?|[{mark}][0-9]+){_EXPONENT_PATTERN}"
    for mark, separator in (".,", ",.")
}


def is_number(text: str) -> bool:
    return bool(_get_decimal_marks(text))


def _get_decimal_marks(text: str) -> list[str]:
    """Return the decimal marks with which `text` is a valid number."""
    text = text.strip().replace("\u2212", "-")
    return [mark for mark, pattern in _NUMBER_PATTERNS.items() if re.fullmatch(pattern, text)]


def infer_decimal_mark(cells: Iterable[str], delimiter: str) -> str | None:
    """Return the decimal mark that a sample of a file's `cells` determines, or None."""
    marks_by_cell = {cell: marks for cell in set(cells) if (marks := _get_decimal_marks(cell))}
    implied_marks = {marks[0] for marks in marks_by_cell.values() if len(marks) == 1}
    if not implied_marks and delimiter != ";" and not any("," in cell for cell in marks_by_cell):
        return "."
    return implied_marks.pop() if len(implied_marks) == 1 else None


def match_cells(texts: pa.Array, pattern: str) -> Bool[np.ndarray, " R"]:
    """Return whether each text matches `pattern` in full. Nulls do not match."""
    is_match = pc.match_substring_regex(texts, f"^(?:{pattern})$")
    return to_numpy(is_match.fill_null(False) if is_match.null_count else is_match)


def try_cast(texts: pa.Array, data_type: pa.DataType) -> pa.Array | None:
    """Cast `texts` with Arrow's strict parser, or return None if it rejects any."""
    try:
        texts[:1000].cast(data_type)  # a failing cast is slow, so fail early
        return texts.cast(data_type)
    except pa.ArrowInvalid:
        return None


def parse_numbers(column: Column) -> Shaped[np.ndarray, "R ..."]:
    """Return integers or floats, with NaN for missing cells."""
    cells = column.cells
    if isinstance(cells, np.ndarray):
        if cells.dtype.kind not in "biuf":
            raise column.make_cell_error(0, ", which is not an array of numbers.")
        return cells.reshape(-1) if cells[0].size == 1 else cells
    if column.is_text:
        return _parse_text_numbers(column)
    if column.is_nested:
        return _parse_vectors(column, cells)
    if pa.types.is_boolean(cells.type):
        cells = cells.cast(pa.int8())
    if not (pa.types.is_integer(cells.type) or pa.types.is_floating(cells.type)):
        raise column.make_cell_error(0, ", which is not a number.")
    return to_numpy(cells)


def _parse_text_numbers(column: Column) -> np.ndarray:
    table_mark = column.table.decimal
    for data_type in (pa.int64(), pa.float64()) if table_mark == "." else (pa.int64(),):
        if (numbers := try_cast(column.cells, data_type)) is not None:
            return to_numpy(numbers)
    texts = pc.replace_substring(pc.utf8_trim_whitespace(column.cells.fill_null("")), "\u2212", "-")
    is_missing = match_cells(texts, f"{MISSING_PATTERN}|(?i:none)")
    if match_cells(texts, r"(?s)\[.*\]")[is_missing.argmin()]:
        spaced_texts = pc.replace_substring_regex(texts, r"[\[\],\s]+", " ")
        lists = pc.utf8_split_whitespace(pc.utf8_trim_whitespace(spaced_texts))
        return _parse_vectors(column, pc.if_else(is_missing, None, lists))
    if (match_cells(texts, "(?i)true|false") | is_missing).all():
        return np.where(is_missing, np.nan, match_cells(texts, "(?i)true"))

    texts = pc.replace_substring_regex(texts, _ACCOUNTING_PATTERN, r"-\1\2")
    is_valid = {
        mark: match_cells(texts, pattern) | is_missing for mark, pattern in _NUMBER_PATTERNS.items()
    }
    column.raise_if_invalid(
        ~(is_valid["."] | is_valid[","]), ", which is not a number. Correct the cell."
    )
    marks = [mark for mark in is_valid if is_valid[mark].all()]
    if not marks:
        common_mark = table_mark or max(is_valid, key=lambda mark: is_valid[mark].sum())
        column.raise_if_invalid(
            ~is_valid[common_mark],
            f", but other numbers have the decimal mark {common_mark!r}. Use one mark.",
        )
    if table_mark in marks:
        marks = [table_mark]
    candidates = [_parse_with_mark(pc.if_else(is_missing, None, texts), mark) for mark in marks]
    column.raise_if_invalid(
        (candidates[0] != candidates[-1]) & ~is_missing,
        ", whose separator may be a decimal mark or a thousands separator. "
        'Pass `decimal="."` or `decimal=","`.',
    )
    return candidates[0]


def _parse_with_mark(texts: pa.Array, mark: str) -> Float[np.ndarray, " R"]:
    digits = pc.replace_substring_regex(texts, f"[^0-9eE+{mark}-]", "")
    return pc.replace_substring(digits, mark, ".").cast(pa.float64()).to_numpy(False)


def _parse_vectors(column: Column, lists: pa.Array) -> Float[np.ndarray, "R ..."]:
    """Stack cells that contain lists, or nested lists, of one shape."""
    problem = ", which is not a list of numbers."
    is_present = to_numpy(lists.is_valid())
    source_rows, shape, values = np.flatnonzero(is_present), [], lists.drop_null()
    while pa.types.is_nested(values.type):
        if not hasattr(values.type, "value_type") or values.null_count or not len(values):
            raise column.make_cell_error(is_present.argmax(), problem)
        lengths = to_numpy(pc.list_value_length(values))
        if (is_ragged := lengths != lengths[0]).any():
            raise column.make_cell_error(
                source_rows[is_ragged.argmax()], f", but other cells have {lengths[0]} numbers."
            )
        shape.append(int(lengths[0]))
        source_rows, values = np.repeat(source_rows, lengths[0]), values.flatten()
    if pa.types.is_large_string(values.type) or pa.types.is_string(values.type):
        pattern = rf"[+-]?([0-9]+\.?[0-9]*|\.[0-9]+){_EXPONENT_PATTERN}|(?i:nan)"
        if (is_invalid := ~match_cells(values, pattern)).any():
            raise column.make_cell_error(source_rows[is_invalid.argmax()], problem)
    vectors = np.full((len(lists), *shape), np.nan)
    vectors[is_present] = values.cast(pa.float64(), safe=False).to_numpy(False).reshape(-1, *shape)
    return vectors.reshape(-1) if vectors[0].size == 1 else vectors


def parse_scalars(column: Column) -> Float[np.ndarray, " R"]:
    """Return one float per row, with NaN for missing cells."""
    numbers = parse_numbers(column)
    if numbers.ndim > 1:
        raise column.make_cell_error(
            0,
            ", but must be one number, because each row is one step. For arrays with a time axis, "
            "use `jaxfqe.Episodes.from_padded` or `jaxfqe.io.from_rollout`.",
        )
    return numbers.astype(float, copy=False)


def parse_flags(column: Column) -> Float[np.ndarray, " R"]:
    """Return 1 or 0 for each row, with NaN for missing cells."""
    if column.is_text:
        encoded = pc.dictionary_encode(column.cells, null_encoding="encode")
        flags = np.array([_parse_flag(text or "") for text in encoded.dictionary.to_pylist()])
        flags = flags[to_numpy(encoded.indices)]
    else:
        flags = parse_scalars(column)
    column.raise_if_invalid(
        (flags != 0) & (flags != 1) & ~np.isnan(flags),
        ", which is not a flag. Use true/false, yes/no or 1/0.",
    )
    return flags


def _parse_flag(text: str) -> float:
    """Return the flag's value, NaN if it is missing, or a number besides 0 and 1 if invalid."""
    word = text.strip().casefold()
    if word in _TRUE_WORDS or word in _FALSE_WORDS:
        return float(word in _TRUE_WORDS)
    if "." in _get_decimal_marks(word) and not re.search(f"[,{_GROUP_SEPARATORS}\u2212]", word):
        return float(word)
    return np.nan if re.fullmatch(f"{MISSING_PATTERN}|none", word) else -1.0

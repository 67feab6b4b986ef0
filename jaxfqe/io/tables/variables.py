"""Encoding of columns as labeled ids, and of column groups as observations or actions."""

from __future__ import annotations

import collections
import dataclasses
import decimal
import re
import unicodedata
from collections.abc import Collection, Sequence

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from jaxtyping import Bool, Int, Shaped

from jaxfqe._core.arrays import get_float_dtype
from jaxfqe._core.formatting import format_value, sanitize_text
from jaxfqe.io.encoding import MAX_CATEGORY_COUNT, factorize_rows, is_integer_valued, join_labels
from jaxfqe.io.layout import normalize_label
from jaxfqe.io.tables.parsing import (
    FORMULA_ERROR_PATTERN,
    MISSING_PATTERN,
    is_number,
    match_cells,
    parse_numbers,
    try_cast,
)
from jaxfqe.io.tables.raw_table import Column, ParsedValues, to_numpy
from jaxfqe.io.tables.roles import detect_columns

MISSING_LABEL = "(missing)"
_MAX_INDICATOR_COUNT = 200
_FLAG_OR_VECTOR = re.compile(r"(?is)true|false|\[[^a-df-z]*\]")


def parse_labels(columns: Sequence[Column], verbatim: bool) -> list[ParsedValues]:
    """Encode `columns` as ids into one sorted list of labels.

    With `verbatim`, only empty cells are missing, and labels may differ by case alone.
    """
    encoded = [pc.dictionary_encode(_as_text(column), null_encoding="encode") for column in columns]
    dictionaries = [
        [normalize_label(text or "") for text in array.dictionary.to_pylist()] for array in encoded
    ]
    is_missing = re.compile("" if verbatim else MISSING_PATTERN).fullmatch
    labels = sorted({text for texts in dictionaries for text in texts if not is_missing(text)})
    if labels and all(re.fullmatch(r"-?[0-9]+\.?[0-9]*", label) for label in labels):
        labels.sort(key=decimal.Decimal)
    label_ids = {label: index for index, label in enumerate(labels)}
    column_ids = [
        np.array([label_ids.get(text, -1) for text in texts], np.int32)[to_numpy(array.indices)]
        for array, texts in zip(encoded, dictionaries, strict=True)
    ]
    if not verbatim:
        _reject_formula_errors(labels, columns, column_ids)
        _reject_near_duplicates(labels, columns, column_ids)
    label_array = np.array(labels, object)
    return [
        ParsedValues(np.maximum(ids, 0), (ids < 0)[:, None], [column], label_array)
        for ids, column in zip(column_ids, columns, strict=True)
    ]


def _as_text(column: Column) -> pa.Array:
    if column.is_text:
        return column.cells
    if column.is_nested:
        numbers = parse_numbers(column)
        if numbers.ndim > 1:
            raise column.make_cell_error(0, ", but a label must be a single value.")
        return pa.array(numbers, from_pandas=True).cast(pa.large_string())
    if isinstance(column.cells.type, pa.BaseExtensionType):  # such as UUID
        return pa.array([None if cell is None else str(cell) for cell in column.cells.to_pylist()])
    return column.cells.cast(pa.large_string())


def _reject_formula_errors(
    labels: list[str], columns: Sequence[Column], column_ids: list[np.ndarray]
) -> None:
    for label_id, label in enumerate(labels):
        if label.startswith("#") and re.fullmatch(FORMULA_ERROR_PATTERN, label):
            for column, ids in zip(columns, column_ids, strict=True):
                column.raise_if_invalid(
                    ids == label_id, ", which is an error. Correct the formula."
                )


def _reject_near_duplicates(
    labels: list[str], columns: Sequence[Column], column_ids: list[np.ndarray]
) -> None:
    """Raise for labels such as "Mild" and "mild", which are more often typos than two states."""
    first_ids: dict[str, int] = {}
    for label_id, label in enumerate(labels):
        canonical = re.sub(r"\.0*$", "", unicodedata.normalize("NFKC", label).casefold())
        if (first_id := first_ids.setdefault(canonical, label_id)) != label_id:
            rare_id, common_id = sorted(
                (label_id, first_id), key=lambda i: sum((ids == i).sum() for ids in column_ids)
            )
            for column, ids in zip(columns, column_ids, strict=True):
                column.raise_if_invalid(
                    ids == rare_id,
                    f", and other rows have {format_value(labels[common_id])}. Use one spelling, "
                    f'or pass `categorical="{sanitize_text(column.name)}"` if they are distinct.',
                )


def parse_identifiers(column: Column, verbatim: bool) -> ParsedValues:
    """Parse a column of identifiers: integers as they are, and other values as labels."""
    if verbatim:
        return parse_labels([column], verbatim=True)[0]
    if column.is_text:
        integers = try_cast(column.cells, pa.int64())
        # "007" and "7" are distinct identifiers.
        if integers is not None and integers.cast(pa.large_string()).equals(column.cells):
            column = dataclasses.replace(column, cells=integers)
    data_type = getattr(column.cells, "type", pa.float64())
    is_numeric = pa.types.is_integer(data_type) or pa.types.is_floating(data_type)
    if is_numeric and not getattr(column.cells, "null_count", 0):
        numbers = parse_numbers(column)
        if numbers.ndim == 1 and is_integer_valued(numbers) and numbers.max() < 2**63:
            return ParsedValues.from_numbers(column, numbers.astype(np.int64))
    return parse_labels([column], verbatim=False)[0]


def combine_ids(
    id_arrays: Sequence[Int[np.ndarray, " R"]], label_arrays: Sequence[np.ndarray | None]
) -> tuple[Int[np.ndarray, " R"], np.ndarray]:
    """Return the id of each row's combination of ids, and the label of each combination."""
    combined_ids, representatives = factorize_rows(id_arrays)
    components = [
        ids[representatives] if labels is None else labels[ids[representatives]]
        for ids, labels in zip(id_arrays, label_arrays, strict=True)
    ]
    return combined_ids, components[0] if len(components) == 1 else join_labels(components)


def has_text_labels(column: Column) -> bool:
    """Return whether most cells are words. A few words among numbers are more likely errors."""
    if not column.is_text:
        return False
    for cells in (column.cells[:2000], column.cells):
        counts = collections.Counter(normalize_label(text or "") for text in cells.to_pylist())
        if texts := [text for text in counts if not re.fullmatch(MISSING_PATTERN, text)]:
            words = [
                text for text in texts if not (is_number(text) or _FLAG_OR_VECTOR.fullmatch(text))
            ]
            return 2 * sum(counts[word] for word in words) > sum(counts[text] for text in texts)
    return False


def parse_variables(
    groups: Sequence[Sequence[Column]],
    categorical: Collection[str],
    is_used: Bool[np.ndarray, "groups R"] | None = None,
) -> list[ParsedValues]:
    """Parse each group of columns as one array, with the same encoding for all groups.

    One column gives ids or numbers. Several give a vector, in which text is one-hot encoded. If
    some are text and none is a measurement, each combination of their values is one id instead.

    In the rows that `is_used` marks, a missing id gets a label of its own. A missing number gets
    the median, and an indicator column at the end of the vector.
    """
    components = [
        _parse_component(columns, categorical, is_vector=len(groups[0]) > 1)
        for columns in zip(*groups, strict=True)
    ]
    arrays = [_concatenate_groups(component) for component in components]
    label_arrays = [component[0].labels for component in components]
    is_discrete = all(array.ndim == 1 and is_integer_valued(array) for array in arrays)
    masks = np.hstack([np.vstack([v.is_missing for v in component]) for component in components])
    is_categorical = is_discrete and _is_categorical(arrays, label_arrays)
    indicators = []
    if is_used is not None:
        is_categorical = is_categorical or (is_discrete and _is_state_column(arrays, groups[0]))
        for index, column in enumerate(groups[0]):
            is_missing = masks[:, index] & is_used.ravel()
            if arrays[index].ndim > 1 or not is_missing.any():
                continue  # an array in one cell must be complete
            is_present = ~masks[:, index]
            if is_categorical:
                arrays[index], label_arrays[index] = _add_missing_label(
                    arrays[index], label_arrays[index], is_present, is_missing
                )
            else:
                fill = _get_fill_value(arrays[index][is_present], label_arrays[index], column)
                arrays[index] = np.where(is_missing, fill, arrays[index])
                indicators.append(is_missing[:, None])
            masks[is_missing, index] = False
    labels = None
    if len(arrays) == 1 and not indicators:
        array, labels = arrays[0].astype(np.int64) if is_discrete else arrays[0], label_arrays[0]
    elif is_categorical:
        array, labels = combine_ids([array.astype(np.int64) for array in arrays], label_arrays)
    else:
        blocks = list(map(_encode_as_block, arrays, label_arrays, groups[0]))
        array = np.concatenate(blocks + indicators, axis=1, dtype=get_float_dtype())
    fields = zip(np.split(array, len(groups)), np.split(masks, len(groups)), groups, strict=True)
    return [ParsedValues(*group_fields, labels) for group_fields in fields]


def _parse_component(
    columns: Sequence[Column], categorical: Collection[str], is_vector: bool
) -> list[ParsedValues]:
    """Parse the columns of one component, such as a state and its next state, with one encoding."""
    verbatim = columns[0].name in categorical
    if verbatim or has_text_labels(columns[0]):
        return parse_labels(columns, verbatim)
    try:
        arrays = list(map(parse_numbers, columns))
    except ValueError as error:
        if "not a number" not in str(error):
            raise
        raise ValueError(
            f"{error} If the column contains labels, pass "
            f'`categorical="{sanitize_text(columns[0].name)}"`.'
        ) from None
    if any(_has_long_ids(*pair, is_vector) for pair in zip(columns, arrays, strict=True)):
        return parse_labels(columns, verbatim=False)
    return list(map(ParsedValues.from_numbers, columns, arrays))


def _has_long_ids(column: Column, numbers: np.ndarray, is_vector: bool) -> bool:
    """Return whether `column` contains integers that a conversion to floats could merge."""
    if numbers.ndim > 1:
        return False
    magnitude = max(float(np.fmax.reduce(numbers)), -float(np.fmin.reduce(numbers)))
    if magnitude >= 2**53:
        if column.is_text:
            pattern = rf"\s*([+-]?[0-9]+(\.0*)?|{MISSING_PATTERN})\s*"
            return bool(match_cells(column.cells.fill_null(""), pattern).all())
        if column.is_nested:
            return numbers.dtype.kind != "f"
        return pa.types.is_integer(column.cells.type)  # its numbers are floats if one is missing
    if not (is_vector and magnitude > 2**24):
        return False
    # A vector is stored as floats. With many distinct values, the column is a measurement.
    distinct = np.unique(numbers[~np.isnan(numbers)])
    is_merged = len(np.unique(distinct.astype(get_float_dtype()))) < len(distinct)
    return is_merged and len(distinct) <= _MAX_INDICATOR_COUNT and is_integer_valued(distinct)


def _is_state_column(arrays: list[np.ndarray], columns: Sequence[Column]) -> bool:
    """Return whether the integers in `arrays` are one column of ids rather than measurements."""
    return len(arrays) == 1 and (
        bool(detect_columns("observation", [columns[0].name]))
        or len(np.unique(arrays[0])) <= MAX_CATEGORY_COUNT
    )


def _add_missing_label(
    array: Shaped[np.ndarray, " n"],
    labels: np.ndarray | None,
    is_present: Bool[np.ndarray, " n"],
    is_missing: Bool[np.ndarray, " n"],
) -> tuple[Int[np.ndarray, " n"], np.ndarray]:
    """Return ids and their labels, the last of which stands for the rows in `is_missing`."""
    if labels is None:
        distinct = np.unique(array[is_present])
        array = np.where(is_present, np.searchsorted(distinct, array), 0)
        labels = join_labels([distinct])
    return np.where(is_missing, len(labels), array), np.array([*labels, MISSING_LABEL], object)


def _get_fill_value(present: np.ndarray, labels: np.ndarray | None, column: Column) -> float:
    """Return the lower median, which keeps integers integer, or an id that matches no label."""
    if not len(present):
        raise ValueError(
            f"column {format_value(column.name)} has no values. Omit it from `observation`."
        )
    return np.quantile(present, 0.5, method="lower") if labels is None else -1


def _is_categorical(arrays: list[np.ndarray], label_arrays: list[np.ndarray | None]) -> bool:
    """Return whether some columns are text, and the others have few distinct values."""
    numeric = [array for array, labels in zip(arrays, label_arrays, strict=True) if labels is None]
    return len(numeric) < len(arrays) and all(
        len(np.unique(array)) <= MAX_CATEGORY_COUNT for array in numeric
    )


def _concatenate_groups(component: list[ParsedValues]) -> np.ndarray:
    reference, *others = component
    arrays = [reference.array]
    for values in others:
        arrays.append(np.zeros_like(reference.array) if values.is_blank.all() else values.array)
        if arrays[-1].shape != reference.array.shape:
            raise values.columns[0].make_cell_error(
                0, f", whose shape differs from that of {format_value(reference.columns[0].name)}."
            )
    return np.concatenate(arrays)


def _encode_as_block(
    array: np.ndarray, labels: np.ndarray | None, column: Column
) -> Shaped[np.ndarray, "R width"]:
    if labels is None:
        return array.reshape(len(array), -1)
    if len(labels) > _MAX_INDICATOR_COUNT:
        raise ValueError(
            f"column {format_value(column.name)} has {len(labels):,} labels, but at most "
            f"{_MAX_INDICATOR_COUNT} are one-hot encoded next to numeric columns. Group its "
            "values, or omit it from `observation`."
        )
    return array[:, None] == np.arange(len(labels))

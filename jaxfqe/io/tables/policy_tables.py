"""Target policies from a file, array or mapping with a decision rule for each state."""

from __future__ import annotations

import dataclasses
import functools
import os
import sys
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np
import pyarrow as pa
from jaxtyping import Float, Int

from jaxfqe._core.arrays import get_float_dtype
from jaxfqe._core.formatting import format_count, format_list, format_value
from jaxfqe.episodes import Episodes
from jaxfqe.io.encoding import factorize_rows
from jaxfqe.io.layout import Layout, as_names, normalize_name
from jaxfqe.io.limits import convert_resource_errors, require_row_count
from jaxfqe.io.numpy_files import read_npy, read_npz
from jaxfqe.io.tables.files import get_format_suffix, load_table
from jaxfqe.io.tables.json_rows import parse_json
from jaxfqe.io.tables.parsing import parse_scalars
from jaxfqe.io.tables.policy_columns import (
    ProbabilityRows,
    is_probability_name,
    parse_action_ids,
    parse_joint_labels,
    parse_probabilities,
    parse_probability_columns,
)
from jaxfqe.io.tables.raw_table import Cells, Column, ParsedValues, RawTable, get_default_names
from jaxfqe.io.tables.roles import detect_columns, get_conventional_names
from jaxfqe.io.tables.text import read_text
from jaxfqe.io.tables.variables import has_text_labels
from jaxfqe.io.vocabulary import Vocabulary

_ROLE_NAMES = (*get_conventional_names("observation"), *get_conventional_names("action"))
_ACTION_NAMES = (
    *get_conventional_names("action"),
    "policy",
    "target",
    "best_action",
    "target_action",
)


@convert_resource_errors()
def read_policy_table(source: Any, data: Episodes, layout: Layout) -> Float[np.ndarray, "S A"]:
    """Read the action probabilities of each state. `layout` names the columns of `data`."""
    states, actions = Vocabulary.from_states(data), Vocabulary.from_actions(data)
    table = _load_policy_source(source, layout, as_names(data.labels.actions))
    if not table.has_header:
        table = _infer_header(table, states)
    state_names, action_names, other_names = _assign_columns(table, layout, states, actions)
    state_keys = _parse_state_keys(table.load_columns(state_names), states) if state_names else None
    rules, state_keys = _parse_rules(table, state_keys, action_names, other_names, actions)
    return _index_by_state(rules, state_keys, states)


def _load_policy_source(source: Any, layout: Layout, action_labels: list[str]) -> RawTable:
    """Load an array as columns without a header, and `{state: rule}` with a state column."""
    role_names = [*as_names(layout.observation), *as_names(layout.action), *_ROLE_NAMES]
    if isinstance(source, str | os.PathLike):
        path = Path(source).expanduser()
        if get_format_suffix(path) == ".json":
            source = parse_json(read_text(path, layout.encoding))
        elif get_format_suffix(path) in (".npy", ".npz"):
            source = _load_numpy_file(path)
    if "pandas" in sys.modules and isinstance(source, sys.modules["pandas"].Series):
        source = source.to_dict()
    if isinstance(source, Mapping):
        source = _convert_mapping(source, role_names)
    elif _is_array(source):
        source = _convert_array(source)
    expected_names = [*role_names, *filter(str.isalpha, action_labels), "probability"]
    return load_table(source, layout, expected_names)


def _load_numpy_file(path: Path) -> np.ndarray | dict[str, np.ndarray]:
    with path.open("rb") as file:
        if file.read(2) != b"PK":  # the signature of a ZIP archive
            file.seek(0)
            return read_npy(file, path.stat().st_size)
    arrays = read_npz(path)
    return next(iter(arrays.values())) if len(arrays) == 1 else arrays


def _is_array(source: object) -> bool:
    if isinstance(source, list):
        return not any(isinstance(row, Mapping) for row in source)
    return hasattr(source, "__array__") and not hasattr(source, "columns")


def _convert_array(source: Any) -> dict[str, np.ndarray]:
    try:
        array = np.asarray(source)
    except ValueError:
        raise ValueError(
            "the policy's rows differ in length, but each must have one entry per action."
        ) from None
    if array.ndim not in (1, 2):
        raise ValueError(
            f"the policy has shape {array.shape}, but must be probabilities [states, actions] or "
            "actions [states]."
        )
    columns = array[None] if array.ndim == 1 else array.T
    require_row_count(len(columns))  # an empty array may have any width
    return dict(zip(get_default_names(len(columns)), columns, strict=True))


def _convert_mapping(
    mapping: Mapping[Any, Any], role_names: list[str]
) -> Mapping[Any, Any] | list[dict[str, Any]]:
    """Convert `{state: action}`, `{state: [p, ...]}` or `{state: {action: p}}` to records.

    A mapping of columns is unchanged.
    """
    names = {normalize_name(name) for name in role_names if len(name) > 1}
    columns = [value for key, value in mapping.items() if normalize_name(str(key)) in names]
    if any(isinstance(column, Mapping) or np.ndim(column) for column in columns):
        return mapping
    records = []
    for state, rule in mapping.items():
        if isinstance(rule, list | tuple | np.ndarray):
            rule = dict(enumerate(rule))
        if isinstance(rule, Mapping):
            records.append({"state": str(state)} | {f"p_{name}": p for name, p in rule.items()})
        else:
            records.append({"state": str(state), "action": rule})
    return records


def _infer_header(table: RawTable, states: Vocabulary) -> RawTable:
    """Name the columns of a table of probabilities or actions, which may start with the state."""
    loaders = [load for _, load in table.loaders]
    columns, width = table.load_columns(table.names), len(loaders)
    if width == 1 and has_text_labels(columns[0]):
        return dataclasses.replace(table, loaders=[("action", loaders[0])])
    matrix = np.nan_to_num(np.stack([parse_scalars(column) for column in columns], axis=1))
    # pandas writes the column indices as a header.
    if (matrix[0] == np.arange(width)).all() and len(matrix) > (1 if width > 2 else states.size):
        if width <= 2:
            raise ValueError(
                "the first row may be a header or the rule for state 0. Add a column 'state', and "
                "name the others 'action', or 'p_0' and 'p_1'."
            )
        loaders = [functools.partial(_load_without_first_row, load) for load in loaders]
        table, matrix = dataclasses.replace(table, row_numbers=table.row_numbers[1:]), matrix[1:]
    is_distribution = (matrix <= 1).all(1) & (abs(matrix.sum(1) - 1) < 0.1) | ~matrix.any(1)
    if width == 1 and states.size == 1 < len(matrix):
        names = ["probability", "action"]
        loaders.append(functools.partial(pa.array, range(len(matrix))))
    elif width == 1:
        names = ["action"]
    elif np.mean(is_distribution) > 0.5 or len(np.unique(matrix[:, 0])) < len(matrix):
        names = [f"p_{index}" for index in range(width)]
    else:
        names = ["state", *(["action"] if width == 2 else [f"p_{i}" for i in range(width - 1)])]
    return dataclasses.replace(table, loaders=list(zip(names, loaders, strict=True)))


def _load_without_first_row(load: Callable[[], Cells]) -> Cells:
    return load()[1:]


def _assign_columns(
    table: RawTable, layout: Layout, states: Vocabulary, actions: Vocabulary
) -> tuple[list[str], list[str], list[str]]:
    """Return the names of the state columns, of the action columns and of the others."""
    state_names = _match_all(table, as_names(layout.observation))
    state_names = state_names or detect_columns("observation", table.names)
    other_names = [name for name in table.names if name not in state_names]
    action_names = _match_all(table, as_names(layout.action)) or [
        name
        for name in other_names
        if normalize_name(name) in _ACTION_NAMES and actions.find_id(name) < 0
    ]
    action_names = action_names[: actions.num_components]
    other_names = [name for name in other_names if name not in action_names]
    if not state_names and states.size > 1:
        state_names = _find_leading_columns(other_names, actions, has_actions=bool(action_names))
        state_names = state_names[: states.num_components]
        if not state_names and not action_names:
            state_names = [n for n in other_names[-1:] if has_text_labels(table.load_column(n))]
    other_names = [name for name in other_names if normalize_name(name) and name not in state_names]
    return state_names, action_names, other_names


def _match_all(table: RawTable, patterns: Sequence[str]) -> list[str]:
    """Return the columns that match `patterns`, or [] if any pattern has no match."""
    matches = [table.match_names(pattern) for pattern in patterns]
    return [name for names in matches for name in names] if all(matches) else []


def _find_leading_columns(names: list[str], actions: Vocabulary, has_actions: bool) -> list[str]:
    """Return the columns that can only be the state: the named ones, or else an unnamed index."""

    def is_rule_column(name: str) -> bool:
        is_named_after_action = not has_actions and actions.find_id_in_header(name) >= 0
        return is_probability_name(name) or is_named_after_action

    candidates = [
        name
        for name in (names if has_actions else names[:-1])
        if not (normalize_name(name) and is_rule_column(name))
    ]
    return list(filter(normalize_name, candidates)) or candidates


def _parse_state_keys(columns: list[Column], states: Vocabulary) -> ParsedValues:
    """Parse state labels, with one key for all spellings of a state, such as "mild" and "Mild"."""
    keys = parse_joint_labels(columns)
    state_ids = states.find_ids(keys.label_texts)
    unknown_ids = np.where(state_ids < 0, np.arange(len(state_ids)), -1)
    group_ids, representatives = factorize_rows([state_ids, unknown_ids])
    return keys._replace(array=representatives[group_ids][keys.array])


def _parse_rules(
    table: RawTable,
    state_keys: ParsedValues | None,
    action_names: list[str],
    other_names: list[str],
    actions: Vocabulary,
) -> tuple[ProbabilityRows, ParsedValues | None]:
    """Return the action probabilities of each decision rule, and the state of each."""
    probability_names = [name for name in other_names if is_probability_name(name)]
    if action_names and len(probability_names) == 1:
        action_ids = parse_action_ids(table.load_columns(action_names), actions)
        column = table.load_column(probability_names[0])
        return _pivot_state_action_rows(state_keys, action_ids, column, actions)
    if not probability_names and (action_names or len(other_names) == 1):
        names = action_names or other_names
        action_ids = parse_action_ids(table.load_columns(names), actions)
        all_ids = np.arange(max(actions.size, action_ids.array.max() + 1))
        one_hot = (action_ids.array[:, None] == all_ids) & action_ids.is_complete[:, None]
        return ProbabilityRows(one_hot, table.row_numbers, names), state_keys
    names = probability_names or [n for n in other_names if actions.find_id_in_header(n) >= 0]
    if not names:
        raise ValueError(
            f"cannot identify the policy among the columns {format_list(table.names)}. Add a "
            f"column 'action', or a probability column for each of {actions.format_logged()}."
        )
    return parse_probability_columns(table.load_columns(names), actions), state_keys


def _pivot_state_action_rows(
    state_keys: ParsedValues | None, action_ids: ParsedValues, column: Column, actions: Vocabulary
) -> tuple[ProbabilityRows, ParsedValues | None]:
    """Convert one row per state and action to one rule per state."""
    row_count = column.table.row_count
    keys = np.zeros(row_count, int) if state_keys is None else state_keys.require_rows()
    pair_ids, representatives = factorize_rows([keys, action_ids.require_rows()])
    action_ids.columns[0].raise_if_invalid(
        representatives[pair_ids] != np.arange(row_count),
        ", as is a later row for the same state. Delete one.",
    )
    rule_ids, representatives = factorize_rows([keys])
    matrix = np.zeros((len(representatives), max(actions.size, action_ids.array.max() + 1)))
    matrix[rule_ids, action_ids.array] = parse_probabilities(column)
    if state_keys is not None:
        is_missing = state_keys.is_missing[representatives]
        state_keys = state_keys._replace(array=keys[representatives], is_missing=is_missing)
    row_numbers = column.table.row_numbers[representatives]
    return ProbabilityRows(matrix, row_numbers, [column.name]), state_keys


def _index_by_state(
    rules: ProbabilityRows, state_keys: ParsedValues | None, states: Vocabulary
) -> Float[np.ndarray, "S A"]:
    """Return each state's rule. A state without a logged action defaults to the mean rule."""
    rule_indices = _get_rule_indices(rules, state_keys, states)
    if len(missing_ids := states.logged_ids[rule_indices[states.logged_ids] < 0]):
        labels = format_list([states.get_label(index) for index in missing_ids], max_length=5)
        hint = ""
        if state_keys is not None:
            hint = f", in column {format_value(state_keys.columns[0].name)}"
            if unknown := [text for text in state_keys.label_texts if states.find_id(text) < 0]:
                hint += f". Its rows for {format_list(unknown, max_length=3)} match no state"
        raise ValueError(
            f"the policy has no rule for {format_count(len(missing_ids), 'state')} of the log, "
            f"{labels}. Add a row for each{hint}."
        )
    has_rule = (rule_indices >= 0) & np.asarray(rules.matrix.any(1))[rule_indices]
    has_rule[states.logged_ids] = True
    probabilities = rules.require_rows(rule_indices[has_rule])
    table = np.tile(probabilities.mean(0), (len(rule_indices), 1))
    table[has_rule] = probabilities
    return table.astype(get_float_dtype())


def _get_rule_indices(
    rules: ProbabilityRows, state_keys: ParsedValues | None, states: Vocabulary
) -> Int[np.ndarray, " S"]:
    """Return the index of each state's rule, or -1."""
    rule_count = len(rules.row_numbers)
    if state_keys is not None:
        state_ids = states.find_ids(state_keys.label_texts)[state_keys.require_rows()]
    elif rule_count == 1:
        return np.zeros(states.size, int)
    else:
        state_ids = states.find_ids(list(map(str, range(rule_count))))
        if np.count_nonzero(state_ids >= 0) < states.size:
            raise ValueError(
                f"the policy has {format_count(rule_count, 'row')} and no column 'state', but the "
                f"log's states are {states.format_logged()}. Add that column, or a row for every "
                "integer from 0 to the last state."
            )
    state_ids[state_ids >= states.size + rule_count] = -1  # far beyond the logged states
    is_known = state_ids >= 0
    rule_indices = np.full(max(states.size, int(state_ids.max()) + 1), -1)
    rule_indices[state_ids[is_known]] = np.flatnonzero(is_known)
    if (is_duplicate := is_known & (rule_indices[state_ids] != np.arange(rule_count))).any():
        rule_index = is_duplicate.argmax()
        state_id = int(state_ids[rule_index])
        raise ValueError(
            f"rows {rules.row_numbers[rule_index]} and {rules.row_numbers[rule_indices[state_id]]} "
            f"are both for state {format_value(states.get_label(state_id))}. Delete one, or add "
            "the policy's other inputs to the log's `observation`."
        )
    return rule_indices

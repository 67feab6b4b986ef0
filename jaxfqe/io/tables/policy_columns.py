"""Parsing of columns as action distributions, and target policies from the columns of a log."""

from __future__ import annotations

import re
from collections.abc import Callable, Sequence
from typing import NamedTuple

import jax
import numpy as np
from jaxtyping import Bool, Float, Int, Shaped

from jaxfqe._core.arrays import get_float_dtype
from jaxfqe._core.formatting import format_count, format_list, format_value
from jaxfqe._core.typing import Array
from jaxfqe.episodes import Episodes
from jaxfqe.io.encoding import is_id_array
from jaxfqe.io.layout import normalize_name
from jaxfqe.io.tables.log import Provenance
from jaxfqe.io.tables.parsing import FORMULA_ERROR_PATTERN, match_cells, parse_scalars
from jaxfqe.io.tables.raw_table import Column, ParsedValues
from jaxfqe.io.tables.roles import find_next_columns
from jaxfqe.io.tables.variables import combine_ids, parse_labels, parse_variables
from jaxfqe.io.vocabulary import Vocabulary
from jaxfqe.policies import ActionDistribution
from jaxfqe.policies.base import normalize_probabilities
from jaxfqe.policies.columns import Columns

_PROBABILITY_NAME = re.compile(r"(.*_)?(p|pi|probs?|probability|probabilities)(_.*|\d+)?")


class ProbabilityRows(NamedTuple):
    """The action probabilities in R rows of a table, before validation."""

    matrix: Shaped[np.ndarray, "R A"]  # 0 where a cell is empty
    row_numbers: Int[np.ndarray, " R"]
    column_names: Sequence[str]

    def require_rows(self, rows: Int[np.ndarray, " n"]) -> Float[Array, "n A"]:
        """Return the probabilities in `rows`, or raise unless each row sums to 1."""
        names = format_list(self.column_names, max_length=4)
        return normalize_probabilities(
            self.matrix[rows], lambda index: f"row {self.row_numbers[rows[index]]} of {names}"
        )[0]


class _PolicyRows(NamedTuple):
    is_defined: Bool[np.ndarray, " R"]
    require_rows: Callable[[np.ndarray], ActionDistribution]


def read_column_policy(data: Episodes, provenance: Provenance, patterns: Sequence[str]) -> Columns:
    """Read a policy from one probability column per action, or from columns of actions."""
    table = provenance.table
    names = table.resolve_names(patterns, "policy")
    has_action_shape = len(names) == len(provenance.roles["action"])
    has_actions = has_action_shape and not is_probability_name(names[0])

    def parse_rows(column_names: list[str]) -> _PolicyRows:
        columns = table.load_columns(column_names)
        if has_actions or not is_id_array(data.action):
            return _parse_action_rows(data, columns)
        probabilities = parse_probability_columns(columns, Vocabulary.from_actions(data), names)
        return _PolicyRows(
            np.asarray(probabilities.matrix.any(1)),
            lambda rows: ActionDistribution(probabilities.require_rows(rows)),
        )

    policy_rows = parse_rows(names)
    if next_names := find_next_columns(names, table.names):
        next_policy_rows, next_rows = parse_rows(next_names), provenance.rows
    else:
        next_policy_rows, next_rows = policy_rows, provenance.next_rows
    has_next = ~data.terminated & (next_rows >= 0) & next_policy_rows.is_defined[next_rows]
    distribution = policy_rows.require_rows(provenance.rows)
    next_distribution = jax.tree.map(np.copy, distribution)
    if has_next.any():
        defined_leaves = jax.tree.leaves(next_policy_rows.require_rows(next_rows[has_next]))
        for leaf, values in zip(jax.tree.leaves(next_distribution), defined_leaves, strict=True):
            leaf[has_next] = values
    return Columns.from_distributions(data, distribution, next_distribution, has_next)


def _parse_action_rows(data: Episodes, columns: list[Column]) -> _PolicyRows:
    if is_id_array(data.action):
        values = parse_action_ids(columns, Vocabulary.from_actions(data))
    else:
        (values,) = parse_variables([columns], ())
        if values.labels is not None or values.array.shape[1:] != data.action.shape[1:]:
            raise ValueError(
                f"each logged action is {format_count(data.action[0].size, 'number')}, but "
                f"{format_list([column.name for column in columns])} differs in shape or type. "
                "Select the target's actions, or encode the logged ones as ids with `categorical`."
            )

    def require_rows(rows: np.ndarray) -> ActionDistribution:
        action = values.require_rows(rows).astype(data.action.dtype)[:, None]
        return ActionDistribution(np.ones((len(rows), 1), get_float_dtype()), action)

    return _PolicyRows(values.is_complete, require_rows)


def is_probability_name(name: str) -> bool:
    """Return whether a column name, such as "p_wait", denotes probabilities."""
    return bool(_PROBABILITY_NAME.fullmatch(normalize_name(name)))


def parse_joint_labels(columns: Sequence[Column]) -> ParsedValues:
    """Encode the combinations of the cells of `columns` as ids with joined labels."""
    components = [parse_labels([column], verbatim=True)[0] for column in columns]
    label_arrays = [np.array(values.label_texts or [""], object) for values in components]
    ids, labels = combine_ids([values.array for values in components], label_arrays)
    is_missing = np.hstack([values.is_missing for values in components])
    return ParsedValues(ids, is_missing, columns, labels)


def parse_action_ids(columns: Sequence[Column], actions: Vocabulary) -> ParsedValues:
    """Return the ids of the actions that `columns` name."""
    values = parse_joint_labels(columns)
    ids = actions.find_ids(values.label_texts)[values.array]
    columns[0].raise_if_invalid(
        _is_unknown_action(ids, actions) & values.is_complete,
        f", which is not an action of the log. Use one of {actions.format_logged()}.",
    )
    return values._replace(array=np.where(values.is_complete, ids, 0), labels=None)


def _is_unknown_action(ids: Int[np.ndarray, " n"], actions: Vocabulary) -> Bool[np.ndarray, " n"]:
    """Mark failed lookups, and ids far beyond the logged ones, which would need a huge table."""
    return (ids < 0) | (ids > 2 * actions.size + 1000)


def parse_probabilities(column: Column) -> Float[np.ndarray, " R"]:
    """Return the probabilities in `column`, with 0 for empty cells."""
    if column.is_text:
        is_error = match_cells(column.cells, rf"\s*{FORMULA_ERROR_PATTERN}\s*")
        column.raise_if_invalid(is_error, ", but must be a probability. Correct the formula.")
    values = parse_scalars(column)
    column.raise_if_invalid((values < 0) | (values > 1), ", but must be a probability from 0 to 1.")
    return np.nan_to_num(values)


def parse_probability_columns(
    columns: Sequence[Column], actions: Vocabulary, headers: Sequence[str] | None = None
) -> ProbabilityRows:
    """Parse one column per action, as `headers` or its name specifies. One of two may be absent."""
    names, table = [column.name for column in columns], columns[0].table
    action_ids = _find_header_actions(headers or names, actions)
    matrix = np.zeros((table.row_count, max(actions.size, action_ids.max() + 1)))
    for action_id, column in zip(action_ids, columns, strict=True):
        matrix[:, action_id] = parse_probabilities(column)
    if len(columns) == 1 and len(actions.logged_ids) == 2:
        other_id = np.setdiff1d(actions.logged_ids, action_ids)[0]
        matrix[:, other_id] = np.nan_to_num(1 - parse_scalars(columns[0]))
    return ProbabilityRows(matrix, table.row_numbers, names)


def _find_header_actions(names: Sequence[str], actions: Vocabulary) -> Int[np.ndarray, " n"]:
    ids = np.array([actions.find_id_in_header(name) for name in names])
    is_invalid = _is_unknown_action(ids, actions)
    is_invalid |= np.array([action_id in ids[:index] for index, action_id in enumerate(ids)])
    # Unlogged actions together with omitted ones indicate 1-based against 0-based ids.
    if len(np.setdiff1d(actions.logged_ids, ids)):
        is_invalid |= ~np.isin(ids, actions.logged_ids)
    if is_invalid.any():
        raise ValueError(
            f"cannot identify the action of column {format_value(names[int(is_invalid.argmax())])}."
            f" Name each probability column after one of the actions {actions.format_logged()}."
        )
    return ids

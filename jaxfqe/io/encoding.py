"""Integer encoding of states and actions, with labels for the original values."""

from __future__ import annotations

import dataclasses
from collections.abc import Iterable, Sequence

import numpy as np
from jaxtyping import Int, Shaped

from jaxfqe._core.typing import PyTree
from jaxfqe.episodes import Episodes

LABEL_SEPARATOR = " | "  # between the components of a label from several columns
MAX_CATEGORY_COUNT = 20  # a numeric column with more distinct values is a measurement


def is_integer_valued(values: np.ndarray) -> bool:
    """Return whether every value is an integer that its dtype represents exactly."""
    if values.dtype.kind != "f":
        return True
    # The first rows reject most continuous columns.
    return all(((x == x.round()) & (abs(x) <= 2**53)).all() for x in (values[:100], values))


def is_id_array(values: PyTree) -> bool:
    """Return whether `values` is an array with one integer per row."""
    return isinstance(values, np.ndarray) and values.ndim == 1 and values.dtype.kind in "iu"


def factorize(
    values: Shaped[np.ndarray, " N"],
) -> tuple[Shaped[np.ndarray, " m"], Int[np.ndarray, " N"]]:
    """Return the sorted distinct values, and the index of each value among them."""
    if values.dtype.kind == "i" and len(values):
        min_value = int(values.min())
        if int(values.max()) - min_value <= 4 * len(values):  # counting is faster than sorting
            offsets = values.astype(np.intp) - min_value
            is_present = np.bincount(offsets) > 0
            return np.flatnonzero(is_present) + min_value, (np.cumsum(is_present) - 1)[offsets]
    return np.unique(values, return_inverse=True)


def factorize_rows(
    columns: Sequence[Shaped[np.ndarray, " N"]],
) -> tuple[Int[np.ndarray, " N"], Int[np.ndarray, " m"]]:
    """Return the id of each row's combination of values, and a representative row of each id."""
    distinct, ids = factorize(columns[0])
    for column in columns[1:]:
        column_values, column_ids = factorize(column)
        distinct, ids = factorize(ids * len(column_values) + column_ids)
    representatives = np.empty(len(distinct), np.intp)
    representatives[ids] = np.arange(len(ids))
    return ids, representatives


def join_labels(columns: Iterable[Iterable[object]]) -> np.ndarray:
    """Return one label per row of `columns`, such as "ward | 3"."""
    rows = zip(*columns, strict=True)
    return np.array([LABEL_SEPARATOR.join(map(format_label, row)) for row in rows], object)


def format_label(value: object) -> str:
    """Return `value` as text, with floats in positional notation and without trailing zeros."""
    if isinstance(value, float | np.floating):
        return np.format_float_positional(value + 0, trim="-")  # adding 0 turns -0.0 into 0.0
    return str(value)


def number_states(data: Episodes) -> Episodes:
    """Encode each distinct observation as an integer state id.

    Args:
        data: Concrete episodes whose observations are one array [N, ...].

    Returns:
        The episodes with ids [N] in sorted order of the values, which `labels.states` lists.

    Examples:
        >>> import jaxfqe as fqe
        >>> log = {"state": [2.5, 0.5, 2.5], "action": [0, 1, 1], "reward": [0, 1, 2]}
        >>> data = fqe.io.number_states(fqe.read(log))
        >>> data.observation.tolist(), data.labels.states.tolist()
        ([1, 0, 1], ['0.5', '2.5'])
    """
    is_terminal = data.terminated.reshape(-1, *[1] * (data.observation.ndim - 1))
    next_values = np.where(is_terminal, data.observation, data.next_observation)
    ids, state_labels = _encode_rows(np.concatenate([data.observation, next_values]))
    observation, next_observation = np.split(ids, 2)
    labels = dataclasses.replace(data.labels, states=state_labels)
    return dataclasses.replace(
        data, observation=observation, next_observation=next_observation, labels=labels
    )


def number_actions(data: Episodes) -> Episodes:
    """Encode each distinct action as an integer id.

    Args:
        data: Concrete episodes.

    Returns:
        The episodes with ids [N] in sorted order of the values, which `labels.actions` lists.
    """
    action, action_labels = _encode_rows(np.asarray(data.action))
    labels = dataclasses.replace(data.labels, actions=action_labels)
    return dataclasses.replace(data, action=action, labels=labels)


def _encode_rows(values: np.ndarray) -> tuple[Int[np.ndarray, " N"], np.ndarray]:
    rows = values.reshape(len(values), -1)
    ids, representatives = factorize_rows(list(rows.T))
    if values.ndim == 1 and values.dtype.kind != "f":
        return ids.astype(np.int32), values[representatives]
    return ids.astype(np.int32), join_labels(rows[representatives].T)

"""Classification of a log's observations and actions as discrete or continuous."""

from __future__ import annotations

import dataclasses

import numpy as np

from jaxfqe._core.arrays import as_float
from jaxfqe._core.typing import PyTree
from jaxfqe.episodes import Episodes
from jaxfqe.io import number_actions, number_states
from jaxfqe.io.encoding import (
    MAX_CATEGORY_COUNT,
    factorize,
    factorize_rows,
    is_id_array,
    is_integer_valued,
)

_SMALL_SPACE_SIZE = 50  # this many states or actions are discrete in a log of any size
_SMALL_ID_COUNT = 1000  # this many integer ids are accepted in a log of any size
_MIN_ROWS_PER_STATE = 20  # with this many, a table is as accurate as function approximation
_MIN_MEASUREMENT_VALUES = 12  # fewer values of a constant column are categories
_MAX_TABLE_SIZE = 100_000_000


def encode_actions(data: Episodes) -> Episodes:
    """Encode the actions as compact ids from 0, unless they are continuous."""
    row_count = len(data.action)
    if not is_id_array(data.action):
        max_count = min(_SMALL_SPACE_SIZE, row_count // 2)
        return number_actions(data) if _has_few_values(data.action, max_count) else data
    actions = factorize(np.asarray(data.action))[0]
    if len(actions) > max(_SMALL_ID_COUNT, row_count // 2):
        raise ValueError(
            f"the log has {len(actions):,} distinct actions in {row_count:,} steps, so few of them "
            "repeat. Check `action`, or group its values."
        )
    is_compact = actions[0] >= 0 and actions[-1] < 2 * len(actions) + 8
    return data if is_compact else number_actions(data)


def has_discrete_states(data: Episodes) -> bool:
    """Return whether the observations are ids, or few combinations of values that repeat often."""
    values = data.observation
    if not isinstance(values, np.ndarray):
        return False
    if is_id_array(values):
        return True
    max_count = len(values) // _MIN_ROWS_PER_STATE
    columns = values.reshape(len(values), -1).T
    if not all(_has_few_values(column, MAX_CATEGORY_COUNT) for column in columns):
        return is_integer_valued(values.ravel()) and _has_few_values(values, max_count)
    if is_integer_valued(values.ravel()):
        max_count = max(max_count, _SMALL_SPACE_SIZE)
    return _has_few_values(values, max_count)


def is_measurement(data: Episodes, column_name: str) -> bool:
    """Return whether an integer observation, such as a pulse, is sparse and ordered.

    A column that changes is ordered if it is autocorrelated, and a constant one, such as an age, if
    it fills a range that does not start at 0 or 1. Ids of a grid are autocorrelated too, so a
    column with the conventional name of a state is never a measurement.
    """
    from jaxfqe.io.tables.roles import detect_columns

    values = data.observation
    is_labeled = data.labels.states is not None
    if not is_id_array(values) or is_labeled or detect_columns("observation", [column_name]):
        return False
    has_changed = ~data.terminated & (values != data.next_observation)
    min_count = _SMALL_SPACE_SIZE if has_changed.any() else _MIN_MEASUREMENT_VALUES
    if _has_few_values(values, max(min_count, len(values) // _MIN_ROWS_PER_STATE)):
        return False
    if not has_changed.any():
        return bool(values.min() > 1 and np.ptp(values) < 4 * len(np.unique(values)))
    increments = (data.next_observation - values.astype(float))[has_changed]
    return len(increments) > _SMALL_SPACE_SIZE and bool(np.mean(increments**2) < values.var())


def encode_states(data: Episodes, allow_sparse_ids: bool) -> Episodes:
    """Encode the observations as the state ids of a table, or raise if there are too many."""
    values, row_count = data.observation, len(data.reward)
    has_ids = is_id_array(values)
    max_count = (
        max(_SMALL_ID_COUNT, row_count // 2) if has_ids else max(_SMALL_SPACE_SIZE, row_count // 4)
    )
    if not (allow_sparse_ids and has_ids) and not _has_few_values(values, max_count):
        raise ValueError(
            f"the {row_count:,} steps have more than {max_count:,} distinct observations, which is "
            "too many for a table. For measurements use `model=linear` or `model=sieve`, with a "
            "policy from columns of the log; or group the values, or select another `observation`."
        )
    is_compact = False
    if has_ids:
        states = np.concatenate([values, data.next_observation[~data.terminated]])
        is_compact = states.min() >= 0 and states.max() < len(states) + 10_000
    data = data if is_compact else number_states(data)
    num_states, num_actions = int(data.observation.max()) + 1, int(data.action.max()) + 1
    if num_states * num_actions > _MAX_TABLE_SIZE:
        raise ValueError(
            f"a table of {num_states:,} states and {num_actions:,} actions has more than "
            f"{_MAX_TABLE_SIZE:,} entries. Group the values, or select another `observation` or "
            "`action`."
        )
    return data


def encode_measurements(data: Episodes) -> Episodes:
    """Convert integer observations to floats, so that no model reads them as state ids."""
    if not is_id_array(data.observation):
        return data
    observation, next_observation = as_float(data.observation), as_float(data.next_observation)
    return dataclasses.replace(data, observation=observation, next_observation=next_observation)


def _has_few_values(values: PyTree, max_count: int) -> bool:
    """Return whether `values` is an array [N, ...] with at most `max_count` distinct rows."""
    if not isinstance(values, np.ndarray):
        return False
    rows = values.reshape(len(values), -1)
    # The first rows reject a continuous column without a sort of all rows.
    first_rows = rows[: 2 * max_count + 2]
    samples = (first_rows[:, :1], first_rows, rows)
    return all(len(factorize_rows(list(sample.T))[1]) <= max_count for sample in samples)

"""Conversion of a table to episodes, with the source rows of each transition."""

from __future__ import annotations

import dataclasses
from typing import Any

import numpy as np
from jaxtyping import Bool, Float, Int, Shaped

from jaxfqe._core.formatting import format_count
from jaxfqe.episodes import Episodes
from jaxfqe.io.assembly import append_note, assemble_episodes, select_transitions
from jaxfqe.io.encoding import is_id_array, number_actions
from jaxfqe.io.layout import Layout, as_names
from jaxfqe.io.tables.ends import classify_ends, parse_end_flags
from jaxfqe.io.tables.files import load_table
from jaxfqe.io.tables.grouping import group_rows, mark_run_starts
from jaxfqe.io.tables.parsing import parse_scalars
from jaxfqe.io.tables.raw_table import ParsedValues, RawTable
from jaxfqe.io.tables.roles import Roles, assign_roles, format_roles, get_expected_names
from jaxfqe.io.tables.steps import find_steps, parse_observations
from jaxfqe.io.tables.variables import parse_identifiers, parse_variables
from jaxfqe.io.tables.wide import melt_wide_table
from jaxfqe.labels import Labels

_MISSING_REWARD_REMEDY = (
    "Fill it in, or, if follow-up ended there, make it the last row of its episode and flag it in "
    "a column 'censored'."
)


@dataclasses.dataclass(frozen=True)
class Provenance:
    """The table from which N transitions were read, and their rows in it."""

    table: RawTable
    roles: Roles
    rows: Int[np.ndarray, " N"]  # the row of each observation
    next_rows: Int[np.ndarray, " N"]  # the next row of the same episode, or -1
    time_limit: int | None  # if it was specified or inferred


def read_table(source: Any, layout: Layout) -> tuple[Episodes, Provenance]:
    """Read the episodes in a file or data frame."""
    table, layout = melt_wide_table(load_table(source, layout, get_expected_names(layout)), layout)
    roles = assign_roles(table, layout)
    categorical = table.resolve_names(as_names(layout.categorical), "categorical")
    flags = parse_end_flags(table, roles)
    is_flagged = np.any([flag.array == 1 for flag in flags.values()], axis=0) if flags else None
    reward = _parse_scalar_column(table, roles["reward"][0])
    index = group_rows(table, roles, layout, categorical, is_flagged)
    (action,) = parse_variables([table.load_columns(roles["action"])], categorical)
    observations = parse_observations(table, roles, layout, categorical, index)
    steps = find_steps(index, action, reward, layout)
    ends = classify_ends(flags, index, steps, observations, layout)

    episode = index.episode[steps.positions]
    is_start = mark_run_starts(episode)
    is_last = np.roll(is_start, -1)
    terminated = is_last & ends.terminated[episode]
    is_required = terminated | ~is_last
    reward.require_rows(steps.reward_rows[is_required & ~steps.has_reward], _MISSING_REWARD_REMEDY)
    next_rows = np.where(np.roll(index.is_start, -1), -1, np.roll(index.rows, -1))[steps.positions]
    has_next = observations.has_next(index.rows[steps.positions], next_rows) & steps.has_reward
    # The first observation of an episode without a transition is still an initial state.
    is_initial_only = is_start & ~terminated & ~has_next & index.from_start[episode]
    is_transition, exclusion_notes = select_transitions(
        is_start=is_start & ~is_initial_only,
        terminated=terminated,
        has_next=has_next,
        num_empty_episodes=index.num_episodes - int(np.count_nonzero(is_start)),
    )
    # Only the selected steps are validated, so the cells of the others may be empty.
    selected = np.flatnonzero(is_transition | is_initial_only)
    # The unused cells of a row without a transition are copies of the first transition's.
    sources = np.where(is_initial_only[selected], is_transition.argmax(), selected)
    episode, terminated, next_rows, is_initial_only = (
        array[selected] for array in (episode, terminated, next_rows, is_initial_only)
    )
    rows = index.rows[steps.positions[selected]]
    action_rows = index.rows[steps.positions[sources] + steps.action_lag]
    is_nonterminal = ~terminated & ~is_initial_only
    observations = observations.keep_missing(rows, next_rows, is_nonterminal, categorical)
    next_observation = observations.require_next(rows, next_rows, is_nonterminal)
    columns = {
        "observation": _downcast_ids(observations.current.require_rows(rows)),
        "action": _downcast_ids(action.require_rows(action_rows)),
        "reward": steps.reward[sources],
        "next_observation": _downcast_ids(next_observation),
        "terminated": terminated,
        "propensity": _parse_propensities(table, roles, action, action_rows),
        "from_start": index.from_start[episode],
    }
    notes = (*table.notes, format_roles(roles), *index.notes, *observations.notes, *steps.notes)
    labels = Labels(
        states=observations.current.labels,
        actions=action.labels,
        rows=table.row_numbers[rows],
        notes=notes + exclusion_notes,
    )
    data = assemble_episodes(columns, episode=episode, labels=labels, end_reason=ends.reason)
    labels = dataclasses.replace(data.labels, episodes=index.labels[data.labels.episodes])
    data = dataclasses.replace(data, labels=labels)
    if is_id_array(data.action) and data.action.min() < 0:
        data = number_actions(data)
    provenance = Provenance(table, roles, rows, next_rows, ends.time_limit)
    if is_initial_only.any():
        return _keep_only_initial_states(data, provenance, is_initial_only[data.start])
    return data, provenance


def read_episode_values(
    data: Episodes, provenance: Provenance, name: str
) -> Shaped[np.ndarray, " K"]:
    """Return the one id or label that each episode has in the column `name`."""
    column = provenance.table.load_column(provenance.table.resolve_names([name], "cluster")[0])
    values = parse_identifiers(column, verbatim=False)
    row_ids = values.require_rows(provenance.rows)
    episode_ids = row_ids[data.start]
    if (is_conflict := row_ids != episode_ids[data.episode]).any():
        raise column.make_cell_error(
            provenance.rows[is_conflict.argmax()],
            ", which differs from the first row of its episode. Use one value per episode.",
        )
    return episode_ids if values.labels is None else values.labels[episode_ids]


def _keep_only_initial_states(
    data: Episodes, provenance: Provenance, is_empty: Bool[np.ndarray, " K"]
) -> tuple[Episodes, Provenance]:
    """Give a length of 0 to the one-row episodes in `is_empty`, and move their rows to the end."""
    data = dataclasses.replace(data, length=np.where(is_empty, 0, data.length))
    episodes = np.arange(len(is_empty))
    order = data.get_row_indices(episodes)
    note = (
        f"Kept the initial state of {format_count(is_empty.sum(), 'episode')} without a complete "
        "step."
    )
    return append_note(data.select(episodes), note), dataclasses.replace(
        provenance, rows=provenance.rows[order], next_rows=provenance.next_rows[order]
    )


def _parse_scalar_column(table: RawTable, name: str) -> ParsedValues:
    column = table.load_column(name)
    return ParsedValues.from_numbers(column, parse_scalars(column))


def _downcast_ids(values: np.ndarray) -> np.ndarray:
    """Convert int64 ids to JAX's default int32, if they are in its range."""
    is_in_range = values.dtype == np.int64 and max(-values.min(), values.max()) < 2**31
    return values.astype(np.int32) if is_in_range else values


def _parse_propensities(
    table: RawTable, roles: Roles, action: ParsedValues, rows: Int[np.ndarray, " N"]
) -> Float[np.ndarray, " N"] | None:
    if not roles["propensity"]:
        return None
    values = _parse_scalar_column(table, roles["propensity"][0])
    is_density = action.array.ndim > 1 or action.array.dtype.kind == "f"
    propensities = values.array[rows]
    if (is_invalid := (propensities <= 0) | (propensities > (np.inf if is_density else 1))).any():
        raise values.columns[0].make_cell_error(
            rows[is_invalid.argmax()],
            ", but must be a probability above 0 and at most 1. Correct it, or pass "
            "`propensity=False`, as only importance sampling uses it.",
        )
    return propensities

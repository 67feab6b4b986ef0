"""Grouping of rows into episodes, each in time order."""

from __future__ import annotations

import dataclasses
import functools
from collections.abc import Collection

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from jaxtyping import Bool, Int, Shaped

from jaxfqe._core.formatting import format_count, format_value, sanitize_text
from jaxfqe.io.assembly import Notes
from jaxfqe.io.encoding import is_integer_valued
from jaxfqe.io.layout import Layout, normalize_name
from jaxfqe.io.tables.dates import parse_times
from jaxfqe.io.tables.raw_table import Column, ParsedValues, RawTable, to_numpy
from jaxfqe.io.tables.roles import Roles, get_unused_names, is_censoring_name, is_step_index_name
from jaxfqe.io.tables.variables import combine_ids, parse_identifiers


@dataclasses.dataclass(frozen=True)
class EpisodeIndex:
    """K episodes as runs in `rows`, a permutation of the table's R rows.

    A position is an index into `rows`, and a row is an index into the table.
    """

    rows: Int[np.ndarray, " R"]
    is_start: Bool[np.ndarray, " R"]  # by position
    labels: Shaped[np.ndarray, " K"]
    from_start: Bool[np.ndarray, " K"]
    ends_at_gap: Bool[np.ndarray, " K"]
    notes: Notes = ()

    @classmethod
    def from_runs(
        cls, rows: np.ndarray, is_start: np.ndarray, labels: np.ndarray, *notes: str
    ) -> EpisodeIndex:
        """Index episodes that have no missing steps."""
        from_start = np.ones(len(labels), bool)
        return cls(rows, is_start, labels, from_start, ~from_start, notes)

    @property
    def num_episodes(self) -> int:
        return len(self.labels)

    @functools.cached_property
    def first_positions(self) -> Int[np.ndarray, " K"]:
        return np.flatnonzero(self.is_start)

    @functools.cached_property
    def last_positions(self) -> Int[np.ndarray, " K"]:
        return np.append(self.first_positions[1:], len(self.rows)) - 1

    @functools.cached_property
    def episode(self) -> Int[np.ndarray, " R"]:
        """The episode at each position."""
        return np.cumsum(self.is_start, dtype=np.int32) - 1


def mark_run_starts(values: Shaped[np.ndarray, " n"]) -> Bool[np.ndarray, " n"]:
    """Return a mask of the first entry of each run of equal `values`."""
    return np.append(True, values[1:] != values[:-1])


def group_rows(
    table: RawTable,
    roles: Roles,
    layout: Layout,
    categorical: Collection[str],
    is_flagged: Bool[np.ndarray, " R"] | None,
) -> EpisodeIndex:
    """Group the rows into episodes. `is_flagged` marks the rows with any end flag."""
    if not roles["episode"]:
        return _group_without_ids(table, roles, layout, is_flagged)
    components = [
        parse_identifiers(column, verbatim=column.name in categorical)
        for column in table.load_columns(roles["episode"])
    ]
    ids, labels = combine_ids(
        [values.require_rows() for values in components], [values.labels for values in components]
    )
    is_unique = len(labels) == len(ids)
    if is_unique and layout.episode is None and _is_row_id(roles, is_flagged):
        return _group_without_ids(table, roles, layout, is_flagged)
    if not roles["time"] or is_unique:
        rows = np.argsort(ids, kind="stable")
        return EpisodeIndex.from_runs(rows, mark_run_starts(ids[rows]), labels)

    column = table.load_column(roles["time"][0])
    time_candidates, is_numeric = parse_times(column, layout.day_first)
    rows = _sort_rows(ids, time_candidates)
    index = EpisodeIndex.from_runs(rows, mark_run_starts(ids[rows]), labels)
    time = time_candidates[0].array[rows]
    if (is_duplicate := ~mark_run_starts(time) & ~index.is_start).any():
        position = int(is_duplicate.argmax())
        raise column.make_cell_error(
            rows[position],
            f", as is row {table.row_numbers[rows[position - 1]]} of the same episode, "
            f"{format_value(labels.item(index.episode[position]))}. Delete the duplicate, select "
            "a finer `time` column, or pass `time=False` to keep the order of the file.",
        )
    if is_numeric and is_integer_valued(time):
        return _split_at_time_gaps(index, time, column, layout)
    return index


def _is_row_id(roles: Roles, is_flagged: Bool[np.ndarray, " R"] | None) -> bool:
    """Return whether a detected column of unique ids identifies steps rather than subjects."""
    name = roles["episode"][0]
    if normalize_name(name) != "id" or _has_censoring(roles):
        return False
    has_step_index = any(map(is_step_index_name, roles["time"]))
    if is_flagged is None or roles["next_observation"] or has_step_index:
        return True
    if roles["terminated"] and roles["observation"] and not is_flagged.all():
        raise ValueError(
            f"column {format_value(name)} may identify subjects or steps. Pass "
            f'`episode="{sanitize_text(name)}"` if each row is a subject, or `episode=False` if '
            "an episode ends at each flag."
        )
    return False


def _has_censoring(roles: Roles) -> bool:
    return any(map(is_censoring_name, roles["truncated"]))


def _sort_rows(
    ids: Int[np.ndarray, " R"], time_candidates: list[ParsedValues]
) -> Int[np.ndarray, " R"]:
    """Sort by episode and then by time. All `time_candidates` must give the same order."""
    grouped_rows = np.argsort(ids, kind="stable")
    is_start = mark_run_starts(ids[grouped_rows])[1:]
    orders = []
    for candidate in time_candidates:
        time = candidate.require_rows(grouped_rows)
        is_sorted = (is_start | (time[1:] > time[:-1])).all()
        orders.append(grouped_rows if is_sorted else np.lexsort((candidate.array, ids)))
    if (is_ambiguous := orders[0] != orders[-1]).any():
        column = time_candidates[0].columns[0]
        raise column.make_cell_error(
            orders[0][is_ambiguous.argmax()],
            ", and the order of its episode depends on whether day or month comes first. Pass "
            "`day_first=True` or `day_first=False`.",
        )
    return orders[0]


def _split_at_time_gaps(
    index: EpisodeIndex, time: Int[np.ndarray, " R"], column: Column, layout: Layout
) -> EpisodeIndex:
    """Handle the episodes that skip steps or lack their first steps. `time` is by position."""
    is_gap = (np.diff(time, prepend=time[0]) > 1) & ~index.is_start
    is_timestamp = 2 * is_gap.sum() > (~index.is_start).sum()
    if layout.gaps == "ignore" or (is_timestamp and layout.gaps is None):
        return index
    if is_gap.any() and layout.gaps is None:
        position = int(is_gap.argmax())
        raise column.make_cell_error(
            index.rows[position],
            f", but the previous step of its episode is {int(time[position - 1])}. Pass "
            '`gaps="cut"` if steps are missing, or `gaps="ignore"` if there was no action between.',
        )
    is_late, notes = _find_late_starts(time[index.first_positions], column)
    if is_gap.any():
        notes += (f"Episodes were truncated and split at {format_count(is_gap.sum(), 'gap')}.",)
    is_start = index.is_start | is_gap
    source_episode, follows_gap = index.episode[is_start], is_gap[is_start]
    return EpisodeIndex(
        index.rows,
        is_start,
        index.labels[source_episode],
        from_start=~is_late[source_episode] & ~follows_gap,
        ends_at_gap=np.append(follows_gap[1:], False),
        notes=notes,
    )


def _find_late_starts(
    start_times: Int[np.ndarray, " K"], column: Column
) -> tuple[Bool[np.ndarray, " K"], Notes]:
    """Return a mask of the episodes whose first steps are missing, and a note."""
    is_late = start_times > start_times.min()
    if not is_late.any() or not is_step_index_name(column.name):
        return np.zeros_like(is_late), ()
    if 2 * is_late.sum() >= len(is_late):
        note = "Most episodes start at later steps, so the first row of each is an initial state."
        return np.zeros_like(is_late), (note,)
    note = (
        f"{format_count(is_late.sum(), 'episode')} started after step {int(start_times.min())}: "
        "their transitions are used, but their first rows are initial states only with "
        '`gaps="ignore"`.'
    )
    return is_late, (note,)


def _group_without_ids(
    table: RawTable, roles: Roles, layout: Layout, is_flagged: np.ndarray | None
) -> EpisodeIndex:
    """Split the rows at flags and at restarts of the step index, or else into single rows."""
    if _has_censoring(roles):
        is_flagged = None  # an episode that is not censored may end without a flag
    rows, is_restart = _sort_without_ids(table, roles, layout, is_flagged)
    if is_flagged is not None:
        is_start = np.append(True, is_flagged[rows][:-1])
        is_start |= False if is_restart is None else is_restart
        rule = "an episode ends at each flag"
    elif is_restart is not None:
        is_start, rule = is_restart, "an episode starts wherever the step index restarts"
    else:
        is_start, rule = np.ones(len(rows), bool), "each row is an episode of one step"
    if layout.episode is None:
        _reject_undetected_ids(table, roles, rows, is_start)
    note = f"No column identifies episodes, so {rule}."
    return EpisodeIndex.from_runs(rows, is_start, np.arange(is_start.sum()), note)


def _sort_without_ids(
    table: RawTable, roles: Roles, layout: Layout, is_flagged: np.ndarray | None
) -> tuple[Int[np.ndarray, " R"], Bool[np.ndarray, " R"] | None]:
    """Return the rows in time order, and a mask of the restarts of a step index, if any."""
    rows = np.arange(table.row_count)
    is_step_index = any(
        layout.time or is_step_index_name(name) or _has_censoring(roles) for name in roles["time"]
    )
    if not (is_step_index or (roles["time"] and is_flagged is not None)):
        return rows, None
    column = table.load_column(roles["time"][0])
    time_candidates, is_numeric = parse_times(column, layout.day_first)
    time = time_candidates[0].require_rows()
    if len(np.unique(time)) == len(rows):
        # Episodes that overlap in time may still be contiguous in the table.
        if is_flagged is None or any(
            (is_flagged[:-1] | (np.diff(candidate.array) > 0)).all()
            for candidate in time_candidates
        ):
            return rows, None
        return _sort_rows(np.zeros_like(rows), time_candidates), None
    if not (is_numeric and is_step_index):
        return rows, None
    is_restart = (time == time.min()) | (rows == 0)
    column.raise_if_invalid(
        ~is_restart & (np.diff(time, prepend=time[0]) != 1),
        ", which does not follow the previous row. Select an `episode` column, or pass "
        "`time=False`.",
    )
    return rows, is_restart


def _reject_undetected_ids(
    table: RawTable, roles: Roles, rows: np.ndarray, is_start: np.ndarray
) -> None:
    """Raise for a probable episode column, since ignoring it gives a plausible but wrong value."""
    remedy = "Select the column that identifies episodes with `episode`, or pass `episode=False`."
    for name in get_unused_names(table, roles):
        try:
            column = table.load_column(name)
        except ValueError:
            continue  # an unused entry need not be a valid column
        if column.is_nested or _find_unique_runs(column.cells[:1000]) is None:
            continue
        if (is_run_start := _find_unique_runs(column.cells)) is None:
            continue
        is_conflict = is_start.all() or (is_run_start[rows] & ~is_start).any()
        if is_conflict and 2 <= is_run_start.sum() <= 0.9 * len(rows):
            raise ValueError(
                f"column {format_value(name)} groups the rows as episode ids would, but has no "
                f"conventional name. {remedy}"
            )
    has_flags = roles["terminated"] or roles["truncated"]
    if is_start.all() and roles["next_observation"] and not has_flags:
        raise ValueError(f"the table does not mark the starts of episodes. {remedy}")


def _find_unique_runs(cells: pa.Array) -> Bool[np.ndarray, " R"] | None:
    """Return a mask of the run starts if each distinct value forms one run, and otherwise None."""
    encoded = pc.dictionary_encode(cells, null_encoding="encode")
    is_run_start = mark_run_starts(to_numpy(encoded.indices))
    return is_run_start if is_run_start.sum() == len(encoded.dictionary) else None

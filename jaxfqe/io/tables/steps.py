"""The observation, action and reward of each step, which may be on different rows."""

from __future__ import annotations

from collections.abc import Collection
from typing import NamedTuple

import numpy as np
from jaxtyping import Bool, Float, Int

from jaxfqe._core.formatting import format_count, format_list, format_value
from jaxfqe.io.assembly import Notes
from jaxfqe.io.layout import Layout
from jaxfqe.io.tables.grouping import EpisodeIndex
from jaxfqe.io.tables.raw_table import ParsedValues, RawTable
from jaxfqe.io.tables.roles import Roles, get_unused_names, make_missing_role_error
from jaxfqe.io.tables.variables import MISSING_LABEL, parse_variables

LZ4_BASE64_PREFIX = "BCJNG"  # of the compressed pickles that RLlib writes
_MIN_REPEAT_COUNT = 20  # fewer repetitions of a reward may be a coincidence


class Observations(NamedTuple):
    """The observations in each row of a table."""

    current: ParsedValues
    next: ParsedValues | None  # None if the table has no columns for the next observation
    notes: Notes = ()

    def has_next(
        self, rows: Int[np.ndarray, " n"], next_rows: Int[np.ndarray, " n"]
    ) -> Bool[np.ndarray, " n"]:
        """Return whether the table has an observation after each of the steps in `rows`."""
        return next_rows >= 0 if self.next is None else (next_rows >= 0) | ~self.next.is_blank[rows]

    def keep_missing(
        self,
        rows: Int[np.ndarray, " N"],
        next_rows: Int[np.ndarray, " N"],
        is_nonterminal: Bool[np.ndarray, " N"],
        categorical: Collection[str],
    ) -> Observations:
        """Encode the missing cells of the observations in `rows` and of their successors."""
        groups = [self.current] if self.next is None else [self.current, self.next]
        if not any(values.is_missing.any() for values in groups):
            return self
        is_used = np.zeros((len(groups), len(self.current.array)), bool)
        is_used[0, rows] = True
        is_used[-1, (next_rows if self.next is None else rows)[is_nonterminal]] = True
        is_missing = np.stack([values.is_missing for values in groups]) & is_used[..., None]
        if not is_missing.any():
            return self
        current, *others = parse_variables([v.columns for v in groups], categorical, is_used)
        counts = [
            f"{count:,} in {format_value(column.name)}"
            for values, counts in zip(groups, is_missing.sum(1).tolist(), strict=True)
            for column, count in zip(values.columns, counts, strict=True)
            if count
        ]
        encoding = (
            "Each is filled in, and marked by an indicator column at the end of the observation"
            if current.labels is None
            else f"They have the label {format_value(MISSING_LABEL)}"
        )
        total = format_count(is_missing.sum(), "missing value")
        note = f"Kept {total} as missing: {', '.join(counts)}. {encoding}."
        return Observations(current, others[0] if others else None, (*self.notes, note))

    def require_next(
        self,
        rows: Int[np.ndarray, " N"],
        next_rows: Int[np.ndarray, " N"],
        is_nonterminal: Bool[np.ndarray, " N"],
    ) -> np.ndarray:
        """Return the next observations. One that is missing after termination is the current."""
        values, source_rows = (self.next, rows) if self.next else (self.current, next_rows)
        is_present = (source_rows >= 0) & values.is_complete[source_rows]
        indices = np.flatnonzero(is_nonterminal | is_present)
        next_observation = self.current.array[rows]
        next_observation[indices] = values.require_rows(source_rows[indices])
        return next_observation


class Steps(NamedTuple):
    """The n rows whose observation has an action."""

    positions: Int[np.ndarray, " n"]  # in the `EpisodeIndex`
    reward: Float[np.ndarray, " n"]  # 0 where it is missing
    has_reward: Bool[np.ndarray, " n"]
    reward_rows: Int[np.ndarray, " n"]
    is_dropout: Bool[np.ndarray, " K"]  # whether it lacks the final outcome that others have
    action_lag: int  # the number of rows from an observation to its action
    has_final_row: Bool[np.ndarray, " K"]  # whether the last row has only the final observation
    notes: Notes


def parse_observations(
    table: RawTable, roles: Roles, layout: Layout, categorical: Collection[str], index: EpisodeIndex
) -> Observations:
    if not roles["observation"]:
        return _build_single_state(table, roles, layout, index)
    groups = [
        table.load_columns(roles[role])
        for role in ("observation", "next_observation")
        if roles[role]
    ]
    for column in groups[0]:
        if column.is_text and (column.cells[0].as_py() or "").startswith(LZ4_BASE64_PREFIX):
            raise column.make_cell_error(
                0, ", a compressed pickle, which is never loaded. Write uncompressed columns."
            )
    current, *next_values = parse_variables(groups, categorical)
    return Observations(current, next_values[0] if next_values else None)


def _build_single_state(
    table: RawTable, roles: Roles, layout: Layout, index: EpisodeIndex
) -> Observations:
    note = "No column contains observations, so all rows have the same state."
    if layout.observation is None and (unused_names := get_unused_names(table, roles)):
        if not index.is_start.all():
            raise make_missing_role_error(table, "observation")
        note += (
            f" If the logged actions depended on {format_list(unused_names, 'or', 3)}, select "
            "those as `observation`."
        )
    states = np.zeros(table.row_count, np.int32)
    return Observations(ParsedValues(states, np.zeros((len(states), 1), bool), []), None, (note,))


def find_steps(
    index: EpisodeIndex, action: ParsedValues, reward: ParsedValues, layout: Layout
) -> Steps:
    """Locate the steps in the episodes, and read their rewards."""
    column = reward.columns[0]
    is_outcome = layout.paid == "once" or column.is_constant
    lagged = layout.lagged or _infer_lag(index, action, reward, is_outcome)
    if lagged:
        has_final_row = np.ones(index.num_episodes, bool)
        notes: Notes = (_format_lag_note(lagged, index, reward),)
    else:
        has_final_row, notes = _find_final_rows(index, action, reward, is_outcome)
    positions = np.delete(np.arange(len(index.rows)), index.last_positions[has_final_row])
    if not len(positions):
        raise ValueError("no episode has a second row, so `lagged` leaves no step. Omit it.")
    episode = index.episode[positions]
    has_next_step = np.append(episode[1:] == episode[:-1], False)
    name = format_value(column.name)
    if is_outcome:
        reward_rows = _find_outcome_rows(index, reward)[episode]
        notes += (f"{name} is one outcome per episode, the reward of its last step.",)
    else:
        reward_rows = index.rows[positions + bool(lagged)]
    rewards, has_reward = reward.array[reward_rows], ~reward.is_blank[reward_rows]
    is_dropout = np.zeros(index.num_episodes, bool)
    if has_next_step.any() and has_reward.any():
        if is_outcome or not has_reward[has_next_step].any():
            rewards, has_reward = np.where(has_next_step, 0, rewards), has_reward | has_next_step
            is_dropout[episode[~has_reward]] = True
            if not is_outcome:
                notes += (f"{name} has values only at last steps; other rewards are 0.",)
        elif layout.paid is None:
            _reject_repeated_outcome(rewards, has_next_step & np.roll(has_reward, -1), name)
    action_lag = int(lagged == "both")
    return Steps(
        positions, rewards, has_reward, reward_rows, is_dropout, action_lag, has_final_row, notes
    )


def _infer_lag(
    index: EpisodeIndex, action: ParsedValues, reward: ParsedValues, is_outcome: bool
) -> str | None:
    """Infer the option `lagged` from the blank cells in the first and last rows of episodes."""
    if index.is_start.all():
        return None
    first_rows, last_rows = index.rows[index.first_positions], index.rows[index.last_positions]
    has_first_rewards = reward.array[first_rows].any()
    if action.is_blank[first_rows].all() and (is_outcome or not has_first_rewards):
        return "both"
    if is_outcome or has_first_rewards or not action.is_blank[last_rows].all():
        return None
    is_shifted = reward.is_blank[first_rows].all() and not reward.is_blank[last_rows].any()
    return "reward" if is_shifted or reward.array[last_rows].any() else None


def _format_lag_note(lagged: str, index: EpisodeIndex, reward: ParsedValues) -> str:
    subject = "action and reward belong" if lagged == "both" else "reward belongs"
    note = f"Each row's {subject} to the observation of the previous row."
    if unused_count := np.count_nonzero(reward.array[index.rows[index.first_positions]]):
        note += f" That leaves {format_count(unused_count, 'reward')} on first rows unused."
    return note


def _find_final_rows(
    index: EpisodeIndex, action: ParsedValues, reward: ParsedValues, is_outcome: bool
) -> tuple[Bool[np.ndarray, " K"], Notes]:
    last_rows = index.rows[index.last_positions]
    has_final_row = action.is_blank[last_rows] & (index.first_positions != index.last_positions)
    if not is_outcome:
        # A reward of 0 counts as blank only if all episodes end with a blank action.
        is_regular = has_final_row.all()
        has_final_row &= reward.array[last_rows] == 0 if is_regular else reward.is_blank[last_rows]
    episodes = format_count(has_final_row.sum(), "episode")
    note = f"In {episodes} the last row contains only the final observation."
    return has_final_row, (note,) if has_final_row.any() else ()


def _reject_repeated_outcome(
    rewards: Float[np.ndarray, " n"], has_next_reward: Bool[np.ndarray, " n"], name: str
) -> None:
    current, successors = rewards[has_next_reward], rewards[1:][has_next_reward[:-1]]
    is_repeated = len(current) >= _MIN_REPEAT_COUNT and (current == successors).all()
    if is_repeated and current.min() < current.max():
        raise ValueError(
            f"column {name} differs between episodes but never within one. Pass "
            '`paid="once"` if it repeats a final outcome, and `paid="each_step"` otherwise.'
        )


def _find_outcome_rows(index: EpisodeIndex, reward: ParsedValues) -> Int[np.ndarray, " K"]:
    """Return a row with the one value in the non-blank reward cells of each episode, if any."""
    positions = np.where(reward.is_blank[index.rows], -1, np.arange(len(index.rows)))
    positions = np.maximum.reduceat(positions, index.first_positions)
    rows = index.rows[np.where(positions < 0, index.last_positions, positions)]
    values = reward.array[index.rows]
    if (is_conflict := (values != 0) & (values != reward.array[rows][index.episode])).any():
        raise reward.columns[0].make_cell_error(
            index.rows[is_conflict.argmax()],
            ', which differs from the last row of its episode, but `paid="once"` requires one '
            "outcome per episode.",
        )
    return rows

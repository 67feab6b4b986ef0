"""Classification of each episode as terminated or truncated, with the reason for a note."""

from __future__ import annotations

from typing import NamedTuple

import numpy as np
from jaxtyping import Bool, Int

from jaxfqe._core.formatting import format_value
from jaxfqe.io.layout import Layout
from jaxfqe.io.tables.grouping import EpisodeIndex
from jaxfqe.io.tables.parsing import parse_flags
from jaxfqe.io.tables.raw_table import ParsedValues, RawTable
from jaxfqe.io.tables.roles import Roles, is_censoring_name, is_done_name
from jaxfqe.io.tables.steps import Observations, Steps

_MIN_TIME_LIMIT = 10  # shorter episodes of equal length are more often the stages of a trial

type EndFlags = dict[str, ParsedValues]  # "terminated" and "truncated", if the table has them


class EpisodeEnds(NamedTuple):
    terminated: Bool[np.ndarray, " K"]
    reason: str
    time_limit: int | None = None


class _LastSteps(NamedTuple):
    """The last step of each episode."""

    length: Int[np.ndarray, " K"]
    has_final_row: Bool[np.ndarray, " K"]  # whether a row with only an observation follows
    has_next: Bool[np.ndarray, " K"]  # whether the table contains the next observation
    is_sink: Bool[np.ndarray, " K"] | None  # for state ids: the next state has no logged action
    is_atypical: Bool[np.ndarray, " K"]  # whether the reward or next observation marks an end


def parse_end_flags(table: RawTable, roles: Roles) -> EndFlags:
    return {
        role: ParsedValues.from_numbers(column, parse_flags(column))
        for role in ("terminated", "truncated")
        for column in table.load_columns(roles[role])
    }


def classify_ends(
    flags: EndFlags, index: EpisodeIndex, steps: Steps, observations: Observations, layout: Layout
) -> EpisodeEnds:
    """Determine which episodes terminated: from `layout`, else from `flags`, else by inference."""
    last_steps = _inspect_last_steps(index, steps, observations)
    if layout.ends:
        ends = EpisodeEnds(np.full(index.num_episodes, layout.ends == "terminated"), "by `ends`")
    elif flags:
        ends = _classify_by_flags(flags, index, last_steps, layout)
    elif steps.is_dropout.any():
        ends = EpisodeEnds(~steps.is_dropout, "as an episode without its outcome is censored")
    else:
        ends = _classify_without_flags(last_steps, layout)
    if (limit := layout.time_limit) is not None:
        if last_steps.length.max() > limit:
            raise ValueError(
                f"`time_limit` is {limit}, but an episode has {last_steps.length.max()} steps. "
                "Use the environment's maximum number of steps."
            )
        reason = f"with a time limit of {limit} steps"
        ends = _apply_time_limit(ends.terminated, limit, last_steps, reason)
    return ends._replace(terminated=ends.terminated & ~index.ends_at_gap)


def _inspect_last_steps(
    index: EpisodeIndex, steps: Steps, observations: Observations
) -> _LastSteps:
    current, has_final_row = observations.current, steps.has_final_row
    length = index.last_positions - index.first_positions + 1 - has_final_row
    last_step_rows = index.rows[_get_last_step_positions(index, has_final_row)]
    if observations.next:
        final_values, final_rows = observations.next, last_step_rows
    else:
        final_values, final_rows = current, index.rows[index.last_positions]
    has_next = ~final_values.is_blank[final_rows] & (has_final_row | bool(observations.next))
    final = final_values.array[final_rows]

    last_indices = np.cumsum(length) - 1
    last_rewards = steps.reward[last_indices]
    other_rewards = np.delete(steps.reward, last_indices[length > 0])
    min_reward, max_reward = other_rewards.min(initial=np.inf), other_rewards.max(initial=-np.inf)
    is_atypical = (last_rewards < min_reward) | (last_rewards > max_reward)
    # If rewards vary, up to two extreme values may be a coincidence.
    is_atypical &= min_reward == max_reward or is_atypical.sum() > 2
    if final.ndim == 1 and final.dtype.kind == "i":
        is_sink = has_next & ~np.isin(final, current.array[index.rows[steps.positions]])
        return _LastSteps(length, has_final_row, has_next, is_sink, is_atypical)
    # Zeros or a copy of the observation are placeholders for a terminal state.
    final, previous = (x.reshape(len(final), -1) for x in (final, current.array[last_step_rows]))
    is_atypical |= has_next & ~(final.any(1) & (final != previous).any(1))
    return _LastSteps(length, has_final_row, has_next, None, is_atypical)


def _get_last_step_positions(
    index: EpisodeIndex, has_final_row: Bool[np.ndarray, " K"]
) -> Int[np.ndarray, " K"]:
    return np.maximum(index.last_positions - has_final_row, index.first_positions)


def _classify_without_flags(last_steps: _LastSteps, layout: Layout) -> EpisodeEnds:
    terminated, reason = np.ones(len(last_steps.length), bool), "as the table has no end flags"
    if last_steps.length.max() == 1 or layout.wide:
        return EpisodeEnds(terminated, reason)
    if last_steps.is_sink is not None and last_steps.has_next.any():
        reason += (
            ": an episode terminated if its final state has no logged action. `ends` overrides this"
        )
        return EpisodeEnds(last_steps.is_sink | ~last_steps.has_next, reason)
    limit = _infer_length_limit(last_steps.length, terminated)
    if limit >= _MIN_TIME_LIMIT and not last_steps.is_atypical[last_steps.length == limit].any():
        reason = (
            f'assuming a time limit of {limit} steps. If there is none, pass `ends="terminated"`'
        )
        return _apply_time_limit(terminated, limit, last_steps, reason)
    return EpisodeEnds(terminated, f'{reason}. If they were truncated, pass `ends="cut_off"`')


def _classify_by_flags(
    flags: EndFlags, index: EpisodeIndex, last_steps: _LastSteps, layout: Layout
) -> EpisodeEnds:
    is_set = {
        role: _get_episode_flags(values, index, last_steps.has_final_row)
        for role, values in flags.items()
    }
    names = [values.columns[0].name for values in flags.values()]
    reason = "by " + " and ".join(map(format_value, names))
    if "terminated" not in is_set:
        return EpisodeEnds(~is_set["truncated"], reason)
    is_done = is_set["terminated"]
    if "truncated" in is_set and (is_done_name(names[0]) or is_censoring_name(names[1])):
        return EpisodeEnds(is_done & ~is_set["truncated"], reason)
    if not is_done_name(names[0]):
        return EpisodeEnds(is_done, reason)
    limit = _infer_length_limit(last_steps.length, is_done)
    if limit < _MIN_TIME_LIMIT or layout.time_limit:
        return EpisodeEnds(is_done, reason)
    if layout.terminated or last_steps.is_atypical[last_steps.length == limit].any():
        reason += f". If those of {limit} steps were truncated, pass `time_limit={limit}`"
        return EpisodeEnds(is_done, reason)
    reason += (
        f", assuming a time limit of {limit} steps. If there is none, select the column as "
        "`terminated`"
    )
    return _apply_time_limit(is_done, limit, last_steps, reason)


def _get_episode_flags(
    flag: ParsedValues, index: EpisodeIndex, has_final_row: Bool[np.ndarray, " K"]
) -> Bool[np.ndarray, " K"]:
    """Return whether `flag` is set at the end of each episode, and raise if it is set earlier."""
    column, is_set = flag.columns[0], flag.array[index.rows] == 1
    last_step_positions = _get_last_step_positions(index, has_final_row)
    is_early = is_set.copy()
    is_early[index.last_positions] = is_early[last_step_positions] = False
    if is_early.any() and not column.is_constant:
        raise column.make_cell_error(
            index.rows[is_early.argmax()],
            ", but its episode continues. Check that `episode` identifies the episodes and that "
            "`time` orders their rows, or flag only last rows.",
        )
    # An empty cell is false only in a column without explicit false values.
    if flag.is_missing.any() and ((flag.array == 0) & ~flag.is_blank).any():
        is_required = np.ones(len(is_set), bool)
        is_required[index.first_positions[has_final_row]] = False
        is_required[index.last_positions[has_final_row]] = False
        flag.require_rows(index.rows[is_required])
    return is_set[index.last_positions] | is_set[last_step_positions]


def _infer_length_limit(length: Int[np.ndarray, " K"], has_ended: Bool[np.ndarray, " K"]) -> int:
    """Return the maximum `length` if far more episodes end there than just before it, or else 0."""
    max_length = int(length.max())
    limit_count = np.count_nonzero(has_ended & (length == max_length))
    window = min(3, max_length // 4 + 1)
    nearby_count = np.count_nonzero(length >= max_length - window) - limit_count
    return max_length if limit_count >= 3 + 2 * nearby_count else 0


def _apply_time_limit(
    terminated: Bool[np.ndarray, " K"], limit: int, last_steps: _LastSteps, reason: str
) -> EpisodeEnds:
    """Truncate the episodes of `limit` steps, unless their final state has no logged action."""
    is_sink = False if last_steps.is_sink is None else last_steps.is_sink
    return EpisodeEnds(terminated & ((last_steps.length < limit) | is_sink), reason, limit)

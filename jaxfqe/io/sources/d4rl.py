"""The flat arrays of D4RL, in which episode ends are flagged or unmarked."""

from __future__ import annotations

from collections.abc import Collection, Mapping
from typing import Any

import jax
import numpy as np
from jaxtyping import Bool, Shaped

from jaxfqe._core.arrays import as_arrays
from jaxfqe._core.formatting import format_count, format_list
from jaxfqe._core.typing import PyTree
from jaxfqe._core.validation import require_integer
from jaxfqe.episodes import Episodes
from jaxfqe.io.assembly import Notes, get_note_if_any, get_step_indices
from jaxfqe.io.sources import hdf5
from jaxfqe.io.sources.continuity import Continuity
from jaxfqe.io.sources.steps import (
    as_ids,
    convert_steps,
    get_next_rows,
    get_previous_rows,
    is_id_column,
    mark_unequal_rows,
    select_rows,
    validate_flags,
)
from jaxfqe.labels import Labels

_REQUIRED_KEYS = ("observations", "actions", "rewards", "terminals")
_FLAG_KEYS = ("terminals", "timeouts", "episode_terminals")  # the last is d3rlpy 1's, for any end
_KEYS = (*_REQUIRED_KEYS, *_FLAG_KEYS[1:], "next_observations")


def from_d4rl(source: Any, *, time_limit: int | None = None) -> Episodes:
    """Convert a D4RL dataset.

    An episode is truncated at `timeouts`, where `next_observations` differs from the observation
    of the next row, and after `time_limit` steps. Where the observations show that an end had
    no reset, the next row is not an initial state. `labels.notes` states what was inferred.

    Args:
        source: A dictionary from `get_dataset` or `qlearning_dataset`, or the path of an HDF5 file.
        time_limit: Maximum number of steps of an episode, for data without `timeouts`. It is
            inferred if the observations jump at a constant interval.

    Returns:
        The episodes.

    Raises:
        ValueError: If an array is missing or invalid, or the rows are not in time order.

    Examples:
        >>> import jaxfqe as fqe
        >>> arrays = {"observations": [0, 1, 0], "actions": [1, 1, 0], "rewards": [0, 1, 2]}
        >>> fqe.io.from_d4rl(arrays | {"terminals": [0, 1, 1]}).length.tolist()
        [2, 1]
    """
    if time_limit is not None:
        time_limit = require_integer("`time_limit`", time_limit)
    arrays = _load_arrays(source)
    observation, next_observation = arrays["observations"], arrays.get("next_observations")
    flags = {key: _as_flags(key, arrays[key]) for key in _FLAG_KEYS if key in arrays}
    terminated, is_flagged = flags["terminals"], np.any(list(flags.values()), axis=0)
    is_last = np.arange(len(is_flagged)) == len(is_flagged) - 1
    reasons, notes = [f"`{key}`" for key in flags], []

    next_row_observation = get_next_rows(observation)
    is_discontinuous = np.zeros_like(is_last)
    if next_observation is not None:
        is_discontinuous = ~is_last & mark_unequal_rows(next_observation, next_row_observation)
    is_gap = is_discontinuous & ~is_flagged
    is_end = is_flagged | is_gap
    lacks_reset = np.zeros_like(is_end)  # ends whose next row is not an initial state
    if is_gap.any():
        _require_time_order(is_gap)
        reasons.append(f"{format_count(is_gap.sum(), 'gap')} in `next_observations`")
        if len(flags) > 1:
            lacks_reset |= is_gap
            notes.append("The row after an unflagged gap is not used as an initial state.")
    continuity = Continuity(observation, is_end)
    is_timeout = flags.get("timeouts", is_flagged & ~terminated)
    if len(flags) == 1:  # `qlearning_dataset` removes each timeout's row, also after a terminal one
        is_timeout = is_discontinuous
    if time_limit is None and not is_gap.any():
        time_limit, jump_notes = _find_unflagged_resets(
            continuity, is_end | is_last, not (is_timeout & ~terminated).any()
        )
        notes += jump_notes
    if time_limit is not None:
        is_limit = (get_step_indices(get_previous_rows(is_end)) + 1) % time_limit == 0
        is_end, is_timeout = is_end | is_limit, is_timeout | is_limit
        reasons.append(f"a time limit of {time_limit} steps")
    elif len(flags) == 1 and not is_discontinuous.any():
        notes.append("No array marks truncations. If the env had a time limit, pass `time_limit`.")
    is_continued, continuity_notes = _find_missing_resets(continuity, terminated, is_timeout)
    lacks_reset |= is_continued
    notes += continuity_notes

    if next_observation is None:
        next_observation, has_next = next_row_observation, (~is_end | is_continued) & ~is_last
    else:
        # If `next_observations` is only a shifted copy, its rows at episode ends are resets.
        has_next = ~is_end | is_continued | is_discontinuous.any() | ~(is_end & ~is_last).any()
    columns: dict[str, Any] = {
        "observation": observation,
        "action": arrays["actions"],
        "reward": _as_scalars("rewards", arrays["rewards"]),
        "next_observation": select_rows(terminated, observation, next_observation),
        "terminated": terminated,
        "from_start": ~get_previous_rows(lacks_reset & ~is_last),
    }
    for names in (["observation", "next_observation"], ["action"]):
        if all(is_id_column(columns[name]) for name in names):
            columns |= {name: as_ids(columns[name]) for name in names}
    return convert_steps(
        columns,
        is_start=get_previous_rows(is_end | is_last),
        has_next=has_next,
        end_reason="by " + " and ".join(reasons),
        labels=Labels(notes=tuple(notes)),
    )


def has_d4rl_names(names: Collection[object]) -> bool:
    """Return whether `names` are those of D4RL, with no other column such as an episode id."""
    stems = {str(name).partition("/")[0] for name in names}
    allowed_stems = {*_KEYS, "infos", "metadata", "discrete_action", "version"}
    return set(_REQUIRED_KEYS) <= stems <= allowed_stems


def _load_arrays(source: Any) -> dict[str, PyTree]:
    if hdf5.is_path(source):
        with hdf5.open_file(source) as file:
            return _load_arrays({key: hdf5.load_node(file[key]) for key in file if key in _KEYS})
    if not isinstance(source, Mapping):
        raise ValueError(f"cannot read a {type(source).__name__}. Pass a D4RL dictionary or file.")
    if missing_keys := [key for key in _REQUIRED_KEYS if source.get(key) is None]:
        raise ValueError(
            f"D4RL data has {format_list(_REQUIRED_KEYS)}, but the source lacks "
            f"{format_list(missing_keys)}. Use `jaxfqe.read` for other names."
        )
    arrays = {key: as_arrays(source[key]) for key in _KEYS if source.get(key) is not None}
    shapes = jax.tree.map(np.shape, arrays)
    step_shape = shapes["rewards"][:1]
    if step_shape in ((), (0,)):
        raise ValueError("`rewards` has no steps, but must have at least one.")
    for key, tree in arrays.items():
        leaves = jax.tree.leaves(tree)
        if any(leaf.shape[:1] != step_shape or leaf.dtype.kind in "OSU" for leaf in leaves):
            raise ValueError(
                f"`{key}` has shape {shapes[key]}, but must have numbers for each of the "
                f"{step_shape[0]:,} steps in `rewards`."
            )
    if shapes.get("next_observations", shapes["observations"]) != shapes["observations"]:
        raise ValueError(
            f"`observations` and `next_observations` differ in shape ({shapes['observations']} "
            f"and {shapes['next_observations']}), but must not."
        )
    return arrays


def _as_scalars(key: str, values: np.ndarray) -> Shaped[np.ndarray, " N"]:
    if values.shape[1:] not in ((), (1,)):
        raise ValueError(f"`{key}` has shape {values.shape}, but must have one number per step.")
    return values.reshape(-1)


def _as_flags(key: str, values: np.ndarray) -> Bool[np.ndarray, " N"]:
    return np.asarray(validate_flags(f"`{key}`", _as_scalars(key, values), "row {}".format)[0])


def _require_time_order(is_gap: Bool[np.ndarray, " N"]) -> None:
    if is_gap.mean() > 0.5:
        raise ValueError(
            f"`next_observations` differs from the next row's observation in {is_gap.sum():,} of "
            f"{len(is_gap):,} rows, as in shuffled data. Sort the rows by time, or mark the ends "
            "of episodes with `timeouts`."
        )


def _find_unflagged_resets(
    continuity: Continuity, is_end: Bool[np.ndarray, " N"], may_infer_time_limit: bool
) -> tuple[int | None, Notes]:
    """Return the time limit that the jumps of the observations imply, or a note on them."""
    is_jump, period = continuity.find_jumps(np.flatnonzero(get_previous_rows(is_end)))
    if period and may_infer_time_limit:
        note = (
            f"The observation jumps every {period:,} steps, which is read as a reset at a time "
            "limit. Pass `time_limit` to override this."
        )
        return period, (note,)
    note = (
        f"The observation jumps to an initial one without an end flag after "
        f"{format_count(is_jump.sum(), 'row')}, first after row {is_jump.argmax()}. They are read "
        "as transitions. If the env was reset there, mark them in `timeouts`."
    )
    return None, get_note_if_any(is_jump, note)


def _find_missing_resets(
    continuity: Continuity, terminated: Bool[np.ndarray, " N"], is_timeout: Bool[np.ndarray, " N"]
) -> tuple[Bool[np.ndarray, " N"], Notes]:
    """Return a mask of the ends after which the env continued, and notes on them."""
    timeout_rows, lacks_reset = np.flatnonzero(is_timeout[:-1]), np.zeros_like(terminated)
    start_rows, notes = np.append(0, timeout_rows + 1), []
    if continuity.is_continuous_after(timeout_rows, start_rows[:1]):  # as in Maze2D
        lacks_reset, start_rows = is_timeout, start_rows[:1]
        notes.append(
            "The env was not reset at the truncations, so no initial state follows them. If few "
            "remain, pass `initial`."
        )
    # An agent that stays at its goal, as in AntMaze, gives runs of terminal rows.
    repeated_rows = np.flatnonzero((terminated & ~is_timeout)[:-1] & terminated[1:])
    has_runs = 2 * len(repeated_rows) > terminated.sum()
    if has_runs and continuity.is_continuous_after(repeated_rows, start_rows):
        lacks_reset = lacks_reset | terminated & ~is_timeout
        notes.append("The env was not reset at `terminals`, so no initial state follows them.")
    return lacks_reset, tuple(notes)

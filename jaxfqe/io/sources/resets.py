"""The episode boundaries in a rollout of autoresetting envs, and the rows that are steps."""

from __future__ import annotations

from typing import NamedTuple

import numpy as np
from jaxtyping import Bool, Float, Int

from jaxfqe._core.arrays import as_array, as_float, namespace, take
from jaxfqe._core.typing import Array, ArrayLike, PyTree, StatusCode
from jaxfqe._core.validation import OK, Status, require, require_integer
from jaxfqe.io.assembly import Notes, get_note_if_any, get_step_indices
from jaxfqe.io.sources.steps import get_previous_rows, validate_flags


class RolloutIndex(NamedTuple):
    """The env and time of the N = E * T rows of a rollout, in env-major order."""

    env: Int[np.ndarray, " N"]
    time: Int[np.ndarray, " N"]
    num_filled: Int[Array, ""]  # the rows of each env after these are padding

    @classmethod
    def from_shape(cls, shape: tuple[int, ...], num_filled: ArrayLike | None) -> RolloutIndex:
        """Index a rollout of shape [T] or [T, E]."""
        env, time = np.divmod(np.arange(np.prod(shape), dtype=np.int32), shape[0])
        count = as_array(shape[0] if num_filled is None else num_filled, np.int32)
        return cls(env, time, namespace(count).minimum(count, shape[0]))

    @property
    def is_filled(self) -> Bool[Array, " N"]:
        return self.time < self.num_filled

    @property
    def is_last(self) -> Bool[Array, " N"]:
        return self.time == self.num_filled - 1

    def format_location(self, row: int) -> str:
        return f"step {self.time[row]} of env {self.env[row]}"


class Resets(NamedTuple):
    """Masks of the rows of a rollout, with notes on their interpretation."""

    is_start: Bool[Array, " N"]
    terminated: Bool[Array, " N"]
    returns_reset: Bool[Array, " N"]  # whether the step returned the next episode's observation
    from_start: Bool[Array, " N"]
    is_step: Bool[Array, " N"]
    status: StatusCode
    end_reason: str
    notes: Notes


def get_autoreset_name(autoreset: object) -> str:
    """Return a name such as "next_step" for Gymnasium's `AutoresetMode`, its name or its value."""
    name = str(getattr(autoreset, "name", autoreset)).lower()
    return {"nextstep": "next_step", "samestep": "same_step"}.get(name, name)


def find_resets(
    columns: dict[str, PyTree],
    index: RolloutIndex,
    autoreset: object,
    from_start: ArrayLike,
    time_limit: int | None,
) -> Resets:
    """Locate the resets by the flags in `columns`. See `from_rollout` for the other arguments."""
    mode = get_autoreset_name(autoreset)
    if mode not in ("same_step", "next_step"):
        raise ValueError(f'autoreset is {autoreset!r}, but must be "same_step" or "next_step".')
    if time_limit is not None:
        time_limit = require_integer("`time_limit`", time_limit)
    is_end, terminated, end_reason, status = _read_end_flags(columns, index, time_limit)
    is_first = index.time == 0
    is_start, is_step = get_previous_rows(is_end) | is_first, index.is_filled
    # The rows of an episode that was in progress at the start of the rollout.
    is_partial = ~_expand_to_rows(from_start, index) & (get_step_indices(is_start) == index.time)
    notes = get_note_if_any(is_partial, "An episode in progress at row 0 gives no initial state.")
    if mode == "next_step":
        status |= _require_reset_rows(
            as_float(columns["reward"]), is_start & ~is_first & is_step, is_start, is_end, index
        )
        is_reset = is_start & (~is_first | is_partial)  # row 0 may be a pending reset
        is_start = (is_start & ~is_reset) | get_previous_rows(is_reset)
        is_step = is_step & ~is_reset
        notes += get_note_if_any(is_partial, "Its first row is excluded, as it may be a reset.")
    if time_limit is not None:
        length = get_step_indices(is_start) + 1
        status |= require(
            (length <= time_limit) | ~is_step,
            Status.BAD_EPISODES,
            lambda row: (
                f"`time_limit` is {time_limit}, but an episode is longer in "
                f"{index.format_location(row)}. Use the environment's maximum number of steps."
            ),
        )
        terminated, is_step = terminated & (length < time_limit), is_step & ~is_partial
        notes += get_note_if_any(
            is_partial, "It is excluded, as its length cannot determine whether it was truncated."
        )
    returns_reset = is_end & (mode == "same_step")
    return Resets(
        is_start, terminated, returns_reset, ~is_partial, is_step, status, end_reason, notes
    )


def _require_reset_rows(
    reward: Float[Array, " N"],
    is_reset: Bool[Array, " N"],
    is_start: Bool[Array, " N"],
    is_end: Bool[Array, " N"],
    index: RolloutIndex,
) -> StatusCode:
    """Check that the rows `is_reset` have no end flag, and a reward of 0 or a transform of it."""
    # A vector `TransformReward` gives resets one value. If steps have it too, that is no evidence.
    has_reset_reward = reward == take(reward, is_reset.argmax())
    is_exclusive = ~(has_reset_reward & ~is_start & index.is_filled).any()
    is_transformed = has_reset_reward & is_exclusive & ((has_reset_reward & is_reset).sum() > 1)
    return require(
        ~is_reset | ((reward == 0) | is_transformed) & ~is_end,
        Status.BAD_EPISODES,
        lambda row: (
            f"{index.format_location(row)} follows the end of an episode, but has a reward or an "
            'end flag, so it is probably not a reset. Pass `autoreset="same_step"` only if the env '
            "resets in the step that ends an episode. If a wrapper such as `TransformReward` "
            "changed the reward of resets, set it to 0 in those rows, or use `jaxfqe.io.record`."
        ),
    )


def _read_end_flags(
    columns: dict[str, PyTree], index: RolloutIndex, time_limit: int | None
) -> tuple[Bool[Array, " N"], Bool[Array, " N"], str, StatusCode]:
    """Return the masks of all ends and of terminations, the reason for a note, and a status."""
    flags, status, is_filled = {}, OK, index.is_filled
    for name in ("terminated", "done", "truncated"):
        if columns[name] is not None:
            flag, flag_status = validate_flags(
                name, columns[name], index.format_location, ~is_filled
            )
            flags[name] = flag & is_filled
            status |= flag_status
    names = [*flags] if time_limit is None else [*flags, "time_limit"]
    reason = "by " + " and ".join(f"`{name}`" for name in names)
    truncated = flags.get("truncated", np.False_)
    if names in (["terminated"], ["terminated", "truncated"]):
        return flags["terminated"] | truncated, flags["terminated"], reason, status
    if names in (["done", "truncated"], ["done", "time_limit"]):
        return flags["done"] | truncated, flags["done"] & ~truncated, reason, status
    raise ValueError(
        f"cannot distinguish terminations from truncations {reason if names else 'without flags'}. "
        "Pass `terminated`, with `truncated` if the env has a time limit; or `done`, with one of "
        "`truncated` and `time_limit`."
    )


def _expand_to_rows(from_start: ArrayLike, index: RolloutIndex) -> Bool[Array, "..."]:
    flags, num_envs = as_array(from_start, bool), int(index.env[-1]) + 1
    if flags.shape not in ((), (num_envs,)):
        raise ValueError(
            f"from_start has shape {flags.shape}, but must be one flag, or one for each of "
            f"{num_envs} envs."
        )
    return take(flags, index.env) if flags.ndim else flags

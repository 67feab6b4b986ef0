"""Rollouts of autoresetting envs, as `[time, env]` arrays. All of this runs under `jit`."""

from __future__ import annotations

import dataclasses
import enum
from collections.abc import Callable
from typing import Any

import jax
import numpy as np
from jaxtyping import Bool

from jaxfqe._core.arrays import as_array, as_arrays, namespace, take
from jaxfqe._core.typing import Array, ArrayLike, PyTree, StatusCode
from jaxfqe._core.validation import OK, Status, require, require_finite
from jaxfqe.episodes import Episodes
from jaxfqe.io.assembly import get_note_if_any
from jaxfqe.io.sources.resets import RolloutIndex, find_resets
from jaxfqe.io.sources.steps import convert_steps, get_next_rows, mark_unequal_rows, select_rows
from jaxfqe.labels import Labels

_VECTOR_COLUMNS = ("observation", "action", "next_observation", "final_observation")


def from_rollout(
    *,
    observation: PyTree,
    action: ArrayLike,
    reward: ArrayLike,
    autoreset: str | enum.Enum,
    from_start: ArrayLike,
    terminated: ArrayLike | None = None,
    truncated: ArrayLike | None = None,
    done: ArrayLike | None = None,
    time_limit: int | None = None,
    next_observation: PyTree | None = None,
    final_observation: PyTree | None = None,
    propensity: ArrayLike | None = None,
    num_steps: ArrayLike | None = None,
    max_episodes: int | None = None,
) -> Episodes:
    """Convert T steps of E autoresetting envs. The arrays of one env need no env axis.

    It runs under `jit`, `vmap` and `scan`.

    Args:
        observation: Observations [T, E, ...] before each action, or a dict or tuple of such arrays.
        action: Action ids [T, E], or continuous actions [T, E, ...].
        reward: Rewards [T, E].
        autoreset: "same_step" if the step that ends an episode returns the first observation of
            the next one (gymnax, brax). "next_step" if the following step does, and is not a
            transition (Gymnasium's default, EnvPool). Gymnasium's `AutoresetMode` and its values
            are accepted.
        from_start: Whether row 0 starts an episode, as one flag or as flags [E]. If it does not,
            its observation is not an initial state.
        terminated: Flags [T, E] that are true where an episode terminated.
        truncated: Flags [T, E] that are true where an episode was truncated.
        done: Flags [T, E] that include truncations, instead of `terminated`. They require
            `truncated` or `time_limit`.
        time_limit: Episodes that are `done` after this many steps were truncated.
        next_observation: Observations [T, E, ...] that each step returned. Without them, the last
            row is used only as the next observation of the previous row.
        final_observation: Observations [T, E, ...] before a same-step reset. Without them, the
            last step of each truncated episode is excluded.
        propensity: Probabilities [T, E] of the logged actions, for importance sampling.
        num_steps: Number of rows, out of T, that are filled. It may be traced.
        max_episodes: Upper bound on the number of episodes under `jit`. The default, T * E, is
            slow.

    Returns:
        The episodes, ordered by env and then by time.

    Raises:
        ValueError: If a shape or a concrete value is invalid, or the flags cannot distinguish
            terminations from truncations. Invalid traced values set `status` instead.

    Examples:
        >>> import jaxfqe as fqe
        >>> data = fqe.io.from_rollout(
        ...     observation=[0, 1, 0],
        ...     action=[1, 1, 0],
        ...     reward=[0.0, 1.0, 2.0],
        ...     terminated=[False, True, True],
        ...     autoreset="same_step",
        ...     from_start=True,
        ... )
        >>> data.length.tolist()
        [2, 1]
    """
    arguments = {
        "observation": observation,
        "action": action,
        "reward": reward,
        "terminated": terminated,
        "truncated": truncated,
        "done": done,
        "next_observation": next_observation,
        "final_observation": final_observation,
        "propensity": propensity,
    }
    arrays = {name: as_arrays(value) for name, value in arguments.items()}
    columns = _flatten_envs(arrays)
    index = RolloutIndex.from_shape(arrays["reward"].shape, num_steps)
    resets = find_resets(columns, index, autoreset, from_start, time_limit)
    for name in ("observation", "action", "reward"):
        # This locates a concrete error by env. `Episodes` sets the status of a traced one.
        require_finite(name, columns[name], index.format_location, ~resets.is_step)

    next_values, has_next, status = _get_next_observations(columns, index, resets.returns_reset)
    is_step, notes = resets.is_step, resets.notes
    if next_observation is None:
        # Keeping only the terminal steps of the last row would bias the termination probability.
        is_incomplete = (is_step & index.is_last & ~has_next & ~resets.terminated).any()
        is_step = is_step & ~(index.is_last & is_incomplete)
        notes += get_note_if_any(
            is_incomplete,
            "Without `next_observation`, the last row is used only as a next observation.",
        )
    data = convert_steps(
        {name: columns[name] for name in ("observation", "action", "reward", "propensity")}
        | {"next_observation": next_values}
        | {"terminated": resets.terminated, "from_start": resets.from_start},
        is_start=resets.is_start,
        has_next=has_next,
        is_step=is_step,
        end_reason=resets.end_reason,
        labels=Labels(rows=index.time, notes=notes),
        max_episodes=max_episodes,
    )
    return dataclasses.replace(data, status=data.status | resets.status | status)


def from_flashbax(
    state: Any, columns: Callable[[PyTree], dict[str, PyTree]] = dict, **options: Any
) -> Episodes:
    """Convert the state of a flashbax flat buffer, trajectory buffer or queue. It runs under `jit`.

    Args:
        state: Buffer state. Until the buffer is full, its first steps are initial states. Of a
            queue, the unread steps are converted; pass `from_start` if it was read or is full.
        columns: Function from the buffer's experience to arrays [E, T, ...], keyed by the argument
            names of `from_rollout`.
        **options: Other arguments of `from_rollout`. `autoreset` defaults to "same_step".

    Returns:
        The episodes, ordered by env and then by time.

    Raises:
        ValueError: As for `from_rollout`.
    """
    arrays = as_arrays(columns(state.experience))
    is_full, capacity = as_array(state.is_full, bool), jax.tree.leaves(arrays)[0].shape[1]
    is_queue, slots = hasattr(state, "read_index"), np.arange(capacity, dtype=np.int32)
    write_index = as_array(state.write_index if is_queue else state.current_index, np.int32)
    xp = namespace(write_index, is_full)
    if is_queue:
        first_index = as_array(state.read_index, np.int32)
        # The indices wrap around, so only unwritten slots show that nothing was read.
        is_unwritten = _are_slots_zero(state.experience, slots >= write_index)
        from_start = options.pop("from_start", ~is_full & (first_index == 0) & is_unwritten)
    else:
        first_index = xp.where(is_full, write_index, 0)
        from_start = ~is_full & as_array(options.pop("from_start", True), bool)
    time_order = (slots + first_index) % capacity
    options.setdefault("autoreset", "same_step")
    return from_rollout(
        **take(jax.tree.map(lambda leaf: leaf.swapaxes(0, 1), arrays), time_order),
        from_start=from_start,
        num_steps=xp.where(is_full, capacity, (write_index - first_index) % capacity),
        **options,
    )


def _are_slots_zero(experience: PyTree, mask: Bool[Array, " T"]) -> Bool[Array, ""]:
    leaves = [as_array(leaf, bool).swapaxes(0, 1) for leaf in jax.tree.leaves(experience)]
    is_nonzero = namespace(leaves).stack([leaf.reshape(len(leaf), -1).any(1) for leaf in leaves])
    return ~(is_nonzero.any(0) & mask).any()


def _flatten_envs(arrays: dict[str, PyTree]) -> dict[str, PyTree]:
    """Validate the shapes of `arrays`, and flatten [T, E, ...] to [E * T, ...]."""
    shape = arrays["reward"].shape
    if len(shape) not in (1, 2) or 0 in shape:
        raise ValueError(
            f"reward has shape {shape}, but must be [time, env] with at least one step."
        )
    for name, tree in arrays.items():
        for leaf in jax.tree.leaves(tree):
            if (leaf.shape[: len(shape)] if name in _VECTOR_COLUMNS else leaf.shape) != shape:
                raise ValueError(
                    f"{name} has shape {leaf.shape}, but reward has shape {shape}. "
                    "Each array must have one entry per step, as [time, env]."
                )
    expected_shapes = jax.tree.map(np.shape, arrays["observation"])
    for name in ("next_observation", "final_observation"):
        if (shapes := jax.tree.map(np.shape, arrays[name])) not in (None, expected_shapes):
            raise ValueError(
                f"{name} has shape {shapes}, but must have that of observation, {expected_shapes}."
            )

    def flatten_leaf(leaf: Array) -> Array:
        env_major = leaf.swapaxes(0, len(shape) - 1)
        return env_major.reshape(arrays["reward"].size, *leaf.shape[len(shape) :])

    return jax.tree.map(flatten_leaf, arrays)


def _get_next_observations(
    columns: dict[str, PyTree], index: RolloutIndex, returns_reset: Bool[Array, " N"]
) -> tuple[PyTree, Bool[Array, " N"], StatusCode]:
    """Return the next observation of each step, a mask of the known ones, and a status."""
    next_observation = get_next_rows(columns["observation"])
    has_next, status = ~returns_reset & ~index.is_last, OK
    if columns["next_observation"] is not None:
        is_discontinuous = mark_unequal_rows(columns["next_observation"], next_observation)
        is_discontinuous = is_discontinuous & index.is_filled & ~index.is_last
        status = require(
            ~is_discontinuous | returns_reset,
            Status.BAD_EPISODES,
            lambda row: (
                f"next_observation in {index.format_location(row)} is not the observation of the "
                "next step, but the episode continues. Pass [time, env] arrays in which each "
                "observation precedes the action of its row, and flag every reset."
            ),
        )
        # A discontinuity at any reset shows that the column was recorded before the resets.
        next_observation = columns["next_observation"]
        has_next = ~returns_reset | (is_discontinuous & returns_reset).any()
    if columns["final_observation"] is not None:
        next_observation = select_rows(
            returns_reset, columns["final_observation"], next_observation
        )
        has_next = has_next | returns_reset
    return next_observation, has_next, status

"""Operations that the converters share, on steps in time order with contiguous episodes."""

from __future__ import annotations

import dataclasses
import functools
import operator
from collections.abc import Sequence

import jax
import numpy as np
from jaxtyping import Bool, Int, Shaped

from jaxfqe._core.arrays import as_array, namespace
from jaxfqe._core.typing import Array, PyTree, StatusCode
from jaxfqe._core.validation import OK, LocationFormatter, Status, require
from jaxfqe.episodes import Episodes
from jaxfqe.io.assembly import assemble_episodes, select_transitions
from jaxfqe.io.encoding import is_integer_valued
from jaxfqe.labels import Labels


def convert_steps(
    columns: dict[str, PyTree],
    *,
    is_start: Bool[Array, " N"],
    has_next: Bool[Array, " N"] | None = None,
    is_step: Bool[Array, " N"] | None = None,
    end_reason: str,
    labels: Labels,
    max_episodes: int | None = None,
) -> Episodes:
    """Build episodes from the `columns` of `Episodes.from_transitions`, except `episode`.

    The masks are those of `select_transitions`, and None is all true. `labels.episodes` has one id
    per episode, and is used if the ids are distinct.
    """
    if has_next is not None:
        next_observation = select_rows(
            has_next, columns["next_observation"], columns["observation"]
        )
        columns = columns | {"next_observation": next_observation}
        is_step, notes = select_transitions(
            is_start=is_start, terminated=columns["terminated"], has_next=has_next, is_step=is_step
        )
        labels = dataclasses.replace(labels, notes=labels.notes + notes)
    episode = namespace(is_start).cumsum(is_start, dtype=np.int32) - 1
    if (ids := labels.episodes) is not None and len(np.unique(ids)) == len(ids):
        episode = ids[episode]
    return assemble_episodes(
        columns,
        episode=episode,
        labels=labels,
        end_reason=end_reason,
        valid=is_step,
        max_episodes=max_episodes,
    )


def validate_flags(
    name: str,
    values: Shaped[Array, " N"],
    format_location: LocationFormatter,
    is_exempt: Array | bool = False,
) -> tuple[Bool[Array, " N"], StatusCode]:
    """Return `values` as booleans, and the status of the check that each is 0 or 1."""
    if values.dtype == bool:
        return values, OK
    status = require(
        (values == 0) | (values == 1) | is_exempt,
        Status.BAD_EPISODES,
        lambda row: (
            f"{name} is {values[row]} in {format_location(row)}, but must be true/false or 1/0."
        ),
    )
    return values.astype(bool), status


def select_rows(mask: Bool[Array, " N"], if_true: PyTree, if_false: PyTree) -> PyTree:
    """Apply `where` to the rows of two pytrees."""

    def select_leaf_rows(true_leaf: Array, false_leaf: Array) -> Array:
        row_mask = mask.reshape(-1, *[1] * (true_leaf.ndim - 1))
        return namespace(mask, true_leaf, false_leaf).where(row_mask, true_leaf, false_leaf)

    with jax.numpy_dtype_promotion("standard"):  # the user's columns may differ in dtype
        return jax.tree.map(select_leaf_rows, if_true, if_false)


def get_next_rows(tree: PyTree) -> PyTree:
    """Return row `i + 1` of each leaf at index `i`, cyclically."""
    return jax.tree.map(lambda leaf: namespace(leaf).roll(leaf, -1, 0), tree)


def get_previous_rows(array: Array) -> Array:
    """Return row `i - 1` at index `i`, cyclically."""
    return namespace(array).roll(array, 1, 0)


def mark_unequal_rows(left: PyTree, right: PyTree) -> Bool[Array, " N"]:
    """Compare two pytrees by row, ignoring NaN. Leaves of different dtypes compare in float32."""

    def compare_leaves(left_leaf: Array, right_leaf: Array) -> Array:
        if left_leaf.dtype != right_leaf.dtype:
            left_leaf, right_leaf = (
                as_array(left_leaf, np.float32),
                as_array(right_leaf, np.float32),
            )
        is_unequal = (left_leaf < right_leaf) | (left_leaf > right_leaf)
        return is_unequal.reshape(len(left_leaf), -1).any(1)

    masks = jax.tree.leaves(jax.tree.map(compare_leaves, left, right))
    return functools.reduce(operator.or_, masks)


def mark_episode_starts(lengths: Sequence[int]) -> Bool[np.ndarray, " N"]:
    """Return a mask of the first row of each episode. All `lengths` must be positive."""
    is_start = np.zeros(sum(lengths), bool)
    is_start[np.cumsum(lengths) - lengths] = True
    return is_start


def concatenate_episodes(name: str, episode_columns: Sequence[PyTree]) -> PyTree:
    """Concatenate the column `name` of all episodes."""
    try:
        return jax.tree.map(lambda *leaves: np.concatenate(leaves), *episode_columns)
    except ValueError as error:
        raise ValueError(
            f"the {name} of all episodes must have the same structure and row shape: {error}"
        ) from None


def is_id_column(array: PyTree) -> bool:
    """Return whether `array` is one column of non-negative int32 values, in any numeric dtype."""
    return (
        isinstance(array, np.ndarray)
        and array.shape[1:] in ((), (1,))
        and array.dtype.kind in "iuf"
        and is_integer_valued(array)
        and bool(0 <= array.min(initial=0) <= array.max(initial=0) < 2**31)
    )


def as_ids(id_column: np.ndarray) -> Int[np.ndarray, " N"]:
    return id_column.reshape(-1).astype(np.int32)


def require_array_actions(action: PyTree) -> None:
    if not isinstance(action, np.ndarray):
        raise ValueError(
            f"each action is a {type(action).__name__} of several components. "
            "Concatenate them into one array, or encode them as integers."
        )

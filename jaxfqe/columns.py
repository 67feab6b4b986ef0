"""The columns of a log as a user passes them: their shapes, row order and dtypes."""

from __future__ import annotations

import jax
import numpy as np
from jaxtyping import Bool, Int, Shaped

from jaxfqe._core.arrays import as_float, get_nonzero_indices, take
from jaxfqe._core.typing import Array, PyTree

COLUMNS = ("observation", "action", "reward", "next_observation", "terminated", "propensity")


def validate_shapes(episode: Shaped[Array, " N"], columns: dict[str, PyTree]) -> None:
    """Raise `ValueError` unless every column is numeric and has one entry per transition."""
    for name, column in {"episode": episode, **columns}.items():
        is_scalar = name not in ("observation", "action", "next_observation")
        for leaf in jax.tree.leaves(column):
            if leaf.ndim == 0 or (is_scalar and leaf.ndim > 1):
                raise ValueError(f"{name} has shape {leaf.shape}. Pass one entry per transition.")
            if len(leaf) != len(episode):
                raise ValueError(
                    f"{name} has {len(leaf)} rows but episode has {len(episode)}. "
                    "Pass one entry per transition in every column."
                )
            if name != "episode" and leaf.dtype.kind in "OSUTMm":
                raise ValueError(
                    f"{name} has dtype {leaf.dtype}, but must be numeric. Encode it, "
                    "or load the table with `jaxfqe.read`, which keeps its labels."
                )
    shape, next_shape = (
        jax.tree.map(lambda leaf: list(leaf.shape), columns[name])
        for name in ("observation", "next_observation")
    )
    if shape != next_shape:
        raise ValueError(
            f"observation has shape {shape} but next_observation has {next_shape}. "
            "Their shapes must be equal."
        )


def get_row_order(
    episode: Shaped[Array, " N"], is_valid: Bool[Array, " N"] | None
) -> Int[Array, " n"] | None:
    """Return the indices of the valid rows, sorted by episode, or None for the identity."""
    order: Array | None
    try:
        is_sorted = isinstance(episode, np.ndarray) and np.all(episode[1:] >= episode[:-1])
        order = None if is_sorted else episode.argsort(stable=True)
    except TypeError:
        raise ValueError(
            "episode has missing ids, or ids that cannot be compared. "
            "Give every row an id, either all numbers or all strings."
        ) from None
    if is_valid is None:
        return order
    if order is None:
        return get_nonzero_indices(is_valid)
    return take(order, get_nonzero_indices(take(is_valid, order)))


def cast_floats(array: Array) -> Array:
    """Convert a floating-point `array` to the float dtype, and return any other unchanged."""
    return as_float(array) if array.dtype.kind in "fV" else array  # bfloat16 has the kind "V"


def standardize_dtypes(columns: dict[str, PyTree]) -> dict[str, PyTree]:
    """Return the `COLUMNS` with the dtypes in which `Episodes` stores them."""
    casts = {"reward": as_float, "propensity": as_float, "terminated": lambda x: x.astype(bool)}
    return {name: jax.tree.map(casts.get(name, cast_floats), columns[name]) for name in COLUMNS}

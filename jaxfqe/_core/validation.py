"""Input validation, which raises on concrete values and sets status flags on traced ones."""

from __future__ import annotations

import enum
import numbers
from collections.abc import Callable
from typing import Any, SupportsInt

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Float

from jaxfqe._core.arrays import namespace
from jaxfqe._core.compat import is_concrete
from jaxfqe._core.typing import Array, PyTree, Scalar, StatusCode

type LocationFormatter = Callable[[int], str]  # describes the entry at an index, for messages

OK: StatusCode = np.int32(0)


class Status(enum.IntFlag):
    """Flags in a result's `status` array. Any flag makes the estimate NaN.

    Attributes:
        OK: No flag is set.
        NOT_FINITE: An input contains NaN or an infinite value.
        OUT_OF_RANGE: A state, action, weight or discount is out of range, or a bound is exceeded.
        BAD_PROBABILITIES: Probabilities are negative or do not sum to 1.
        BAD_EPISODES: The rows do not form the episodes that the call requires.
        TOO_FEW_EPISODES: An estimate needs 1 episode, and an interval 2.
        NO_FIXED_POINT: Without a horizon, the fitted sum of rewards does not converge.
        DIVERGED: The fit diverged or is singular.
    """

    OK = 0
    NOT_FINITE = enum.auto()
    OUT_OF_RANGE = enum.auto()
    BAD_PROBABILITIES = enum.auto()
    BAD_EPISODES = enum.auto()
    TOO_FEW_EPISODES = enum.auto()
    NO_FIXED_POINT = enum.auto()
    DIVERGED = enum.auto()


_EXPLANATIONS = {
    Status.NOT_FINITE: "An input contains NaN or an infinite value. Call outside jit to locate it.",
    Status.OUT_OF_RANGE: (
        "A state, action, weight or discount is out of range. Call outside jit to locate it."
    ),
    Status.BAD_PROBABILITIES: (
        "Some probabilities are negative or do not sum to 1. Call outside jit to locate them."
    ),
    Status.BAD_EPISODES: (
        "The rows do not form episodes that this call can use. Call outside jit for the cause."
    ),
    Status.TOO_FEW_EPISODES: "The log has too few episodes: an estimate needs 1, an interval 2.",
    Status.NO_FIXED_POINT: (
        "The value has no fixed point: as fitted from this log, the policy's sum of rewards does "
        "not converge. Set `horizon` to a number of steps or `discount` below 1, and check that "
        "`terminated` marks the episodes that ended."
    ),
    Status.DIVERGED: (
        "The fit diverged or is singular. Use fewer or smoother features, the default `ridge`, "
        "a shorter `horizon` or a smaller `discount`."
    ),
}


def explain_status(status: SupportsInt) -> tuple[str, ...]:
    """Return a message with a remedy for each flag in `status`."""
    return tuple(_EXPLANATIONS[flag] for flag in Status(int(status)))


def raise_on_status(status: StatusCode) -> None:
    """Raise `ValueError` if `status` is concrete and has a flag set."""
    if is_concrete(status) and status:
        raise ValueError(" ".join(explain_status(status)))


def get_status(is_ok: Scalar, flag: Status) -> jax.Array:
    """Return `flag` where `is_ok` is false, and 0 elsewhere."""
    return jnp.where(is_ok, jnp.int32(0), jnp.int32(flag))


def require(is_ok: Scalar, flag: Status, format_message: Callable[..., str]) -> StatusCode:
    """Check that `is_ok` is true everywhere, and return a status.

    Raises:
        ValueError: If `is_ok` is concrete, with `format_message(*index)` of its first false entry.
    """
    if not is_concrete(is_ok):
        return get_status(jnp.all(is_ok), flag)
    is_ok = np.asarray(is_ok)
    if not is_ok.all():
        index = np.unravel_index(np.argmin(is_ok), is_ok.shape)
        raise ValueError(format_message(*map(int, index)))
    return OK


def require_finite(
    name: str, tree: PyTree, format_location: LocationFormatter, is_exempt: Array | bool = False
) -> StatusCode:
    """Check that the rows of `tree` are finite, except where `is_exempt`."""
    status = OK
    for path, leaf in jax.tree.leaves_with_path(tree):
        if not jnp.issubdtype(leaf.dtype, jnp.inexact):
            continue
        is_finite = namespace(leaf).isfinite(leaf)
        if is_concrete(is_finite) and is_finite.all():
            continue

        def format_message(row: int, name: str = name + jax.tree_util.keystr(path)) -> str:
            location = format_location(row)
            return f"{name} is NaN or infinite in {location}. Fix the value or drop its episode."

        is_finite_row = is_finite.reshape(len(leaf), -1).all(1)
        status |= require(is_finite_row | is_exempt, Status.NOT_FINITE, format_message)
    return status


def require_ids(
    name: str,
    ids: PyTree,
    size: int,
    description: str,
    format_location: LocationFormatter,
    is_exempt: Array | bool = False,
) -> StatusCode:
    """Check that `ids` [n] are integers in [0, `size`), the range that `description` names."""
    if not isinstance(ids, np.ndarray | jax.Array) or ids.ndim != 1:
        raise ValueError(
            f"each {name} must be one integer from 0 to {size - 1} to index {description}, but "
            f"has shape {jax.tree.map(lambda leaf: leaf.shape[1:], ids)}. Encode them as integers, "
            "or use a model and a policy that take vectors."
        )
    is_narrow = ids.dtype.kind in "biu" and ids.dtype.itemsize < 4  # `size` would wrap around
    values = ids.astype(np.int32) if is_narrow else ids
    is_ok = (values >= 0) & (values < size)
    if jnp.issubdtype(ids.dtype, jnp.floating):
        is_ok &= ids == ids.round()
    return require(
        is_ok | is_exempt,
        Status.OUT_OF_RANGE,
        lambda row: (
            f"{name} {ids[row]} in {format_location(row)} is outside {description}. "
            f"Use integers from 0 to {size - 1}, or a larger size."
        ),
    )


def require_distributions(
    name: str, probabilities: Float[Array, "n m"], format_location: LocationFormatter
) -> StatusCode:
    """Check that each row of `probabilities` is non-negative and sums to 1."""
    totals = probabilities.sum(1)
    # The tolerance admits a table saved with four decimals; callers renormalize it.
    is_ok = (abs(totals - 1) <= 2e-3) & (probabilities >= 0).all(1)
    return require(
        is_ok,
        Status.BAD_PROBABILITIES,
        lambda row: (
            f"{name} must be non-negative and sum to 1, but {format_location(row)} they sum to "
            f"{totals[row]:.6g} and the minimum is {probabilities[row].min():.6g}. Normalize them."
        ),
    )


def require_integer(name: str, value: Any, min_value: int = 1, max_value: int | None = None) -> int:
    """Return `value` as an int, or raise `ValueError` unless it is a static integer in range."""
    is_integer = isinstance(value, numbers.Integral) and not isinstance(value, bool)
    if not is_integer or value < min_value or (max_value is not None and value > max_value):
        bounds = f"from {min_value} to {max_value:,}" if max_value else f"of at least {min_value}"
        hint = "" if is_concrete(value) else " Under jit, make it a static argument."
        raise ValueError(f"{name} is {value!r}, but must be an integer {bounds}.{hint}")
    return int(value)


def require_fraction(name: str, value: float) -> float:
    """Return `value` as a float, or raise `ValueError` unless it lies in [0, 1]."""
    if not 0 <= value <= 1:
        raise ValueError(f"{name} is {value}, but must be a number from 0 to 1.")
    return float(value)

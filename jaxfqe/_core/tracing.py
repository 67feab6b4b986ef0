"""Decisions that can read concrete values, but must do without them under a trace."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import jax
import numpy as np

from jaxfqe._core.compat import is_concrete
from jaxfqe._core.typing import Array, PyTree, Scalar


def get_static_size[Bound](
    reduce: Callable[[np.ndarray], Any], array: Array, bound: Bound
) -> int | Bound:
    """Return `reduce(array)` as an int, or the static `bound` if `array` is traced."""
    return int(reduce(np.asarray(array))) if is_concrete(array) else bound


def is_known_true(condition: Scalar) -> bool:
    """Return `condition`, or false if it is traced."""
    return is_concrete(condition) and bool(condition)


def require_concrete(tree: PyTree, message: str) -> None:
    """Raise `ValueError(message)` if any leaf of `tree` is traced."""
    if not is_concrete(tree):
        raise ValueError(message)


def stop_gradient[Tree](tree: Tree) -> Tree:
    """Stop the gradient of the traced leaves, and leave the others on the host."""
    return jax.tree.map(lambda x: x if is_concrete(x) else jax.lax.stop_gradient(x), tree)

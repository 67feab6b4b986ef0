"""Array helpers that let the same code serve NumPy on the host and JAX under a trace.

Concrete data is indexed with NumPy, which knows exact sizes, sorts faster and needs no compilation.
Traced data takes the same steps in `jax.numpy`, with worst-case sizes.
"""

from __future__ import annotations

from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.typing import DTypeLike
from jaxtyping import Bool, Int

from jaxfqe._core.compat import is_concrete
from jaxfqe._core.typing import Array, PyTree, Scalar


def namespace(*trees: PyTree) -> Any:
    """Return the array library that can process `trees`.

    Args:
        *trees: Pytrees of arrays of any shape.

    Returns:
        `numpy` if all values are concrete, and `jax.numpy` if any is traced.
    """
    return np if is_concrete(*trees) else jnp


def get_float_dtype() -> np.dtype:
    """Return float32, or float64 if the user has enabled it in JAX."""
    return jax.dtypes.canonicalize_dtype(np.float64)


def as_array(value: Any, dtype: DTypeLike | None = None) -> Array:
    """Convert `value` to a NumPy array, unless it is traced."""
    with np.errstate(over="ignore"):  # an overflow becomes inf, which validation reports by row
        return namespace(value).asarray(value, dtype)


def as_float(value: Any) -> Array:
    """Convert `value` to the float dtype. Strict dtype promotion needs it for masks and counts."""
    return as_array(value, get_float_dtype())


def as_arrays(tree: PyTree) -> PyTree:
    """Apply `as_array` to a pytree whose lists are arrays and whose dicts and tuples are nodes."""
    return jax.tree.map(as_array, tree, is_leaf=lambda node: isinstance(node, list))


def take[Tree](tree: Tree, index: Any) -> Tree:
    """Index the leading axis of every array in `tree`."""
    is_integer_array = isinstance(index, np.ndarray) and index.dtype.kind == "i"

    def take_leaf(leaf: Array) -> Array:
        leaf = namespace(leaf, index).asarray(leaf)
        # NumPy's `take` is several times faster than its indexing, but copies strided arrays whole.
        is_contiguous = isinstance(leaf, np.ndarray) and leaf.flags.c_contiguous
        return leaf.take(index, 0) if is_integer_array and is_contiguous else leaf[index]

    return jax.tree.map(take_leaf, tree)


def pad(array: Array, size: int, fill_value: Scalar = 0) -> Array:
    """Extend the leading axis of `array` to `size`."""
    xp = namespace(array)
    padding = xp.full((size - len(array), *array.shape[1:]), fill_value, array.dtype)
    return xp.concatenate([array, padding])


def count_true(mask: Bool[Array, " n"]) -> Int[Array, ""]:
    """Return the number of true entries, as int32 in both precisions."""
    return namespace(mask).sum(mask, dtype=np.int32)


def get_nonzero_indices(mask: Bool[Array, " n"], size: int | None = None) -> Int[Array, " m"]:
    """Return the indices where `mask` is true. Under a trace they are padded to `size` with 0."""
    if is_concrete(mask):
        return np.flatnonzero(mask)
    return jnp.flatnonzero(mask, size=len(mask) if size is None else size)


def safe_divide(numerator: Scalar, denominator: Scalar) -> jax.Array:
    """Divide, with a result of 0 and a finite gradient where `denominator` is 0."""
    is_defined = denominator != 0
    return jnp.where(is_defined, jnp.divide(numerator, jnp.where(is_defined, denominator, 1)), 0)


def matmul(left: Array, right: Array) -> jax.Array:
    """Multiply in full precision; the default is TF32 on GPUs and bfloat16 on TPUs."""
    return jnp.matmul(left, right, precision=jax.lax.Precision.HIGHEST)


def einsum(subscripts: str, *operands: Array) -> jax.Array:
    """Compute `jnp.einsum` in full precision."""
    return jnp.einsum(subscripts, *operands, precision=jax.lax.Precision.HIGHEST)

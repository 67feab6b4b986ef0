"""A log's observations as flat vectors, and scalings fitted to them."""

from __future__ import annotations

from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Bool, Float, Int

from jaxfqe._core.arrays import as_array, as_float, namespace, take
from jaxfqe._core.pytree import pytree
from jaxfqe._core.typing import Array, PyTree

_SAMPLE_SIZE = 4096


def as_vector(tree: PyTree) -> Float[Array, " p"]:
    """Flatten and concatenate the arrays of one observation."""
    return as_vectors(jax.tree.map(lambda leaf: jnp.asarray(leaf)[None], tree))[0]


def as_vectors(tree: PyTree) -> Float[Array, "n p"]:
    """Flatten and concatenate the arrays [n, ...] of `tree`, row by row."""
    leaves = [as_float(leaf) for leaf in jax.tree.leaves(tree)]
    return namespace(leaves).concatenate([leaf.reshape(len(leaf), -1) for leaf in leaves], 1)


@pytree
class Scaling:
    """An affine transformation of each column."""

    origin: Float[Array, " p"]
    scale: Float[Array, " p"]  # infinite for a constant column, which maps every value to 0

    def __call__(self, vector: Float[Array, "*batch p"]) -> Float[Array, "*batch p"]:
        batch_axes = (None,) * (vector.ndim - self.origin.ndim)
        return (vector - self.origin[batch_axes]) / self.scale[batch_axes]


class FeatureInputs(NamedTuple):
    """The vectors to which features are fitted."""

    rows: Float[Array, "N p"]
    num_valid: Int[Array, ""] | np.integer  # later rows are padding
    num_action_columns: int = 0  # the last columns hold a continuous action

    @property
    def num_columns(self) -> int:
        return self.rows.shape[1]

    @property
    def valid(self) -> Bool[Array, "N 1"]:
        row_indices = np.arange(len(self.rows), dtype=np.int32)
        return row_indices[:, None] < as_array(self.num_valid, np.int32)

    def fit_min_max_scaling(self) -> Scaling:
        """Return the scaling that maps the range of each column to [0, 1]."""
        xp = namespace(self)
        rows = xp.where(self.valid, self.rows, self.rows[:1])
        minimum, maximum = rows.min(0), rows.max(0)
        return Scaling(minimum, xp.where(maximum > minimum, maximum - minimum, np.inf))

    def fit_standard_scaling(self) -> Scaling:
        """Return the scaling that gives each column mean 0 and variance 1."""
        xp, min_max = namespace(self), self.fit_min_max_scaling()  # so squares cannot overflow
        # NumPy uses pairwise summation only along a contiguous axis.
        columns = xp.where(self.valid, min_max(self.rows), 0).T.copy()
        row_count = xp.asarray(self.num_valid, columns.dtype)
        mean = columns.sum(1) / row_count
        variance = (xp.where(self.valid.T, columns - mean[:, None], 0) ** 2).sum(1) / row_count
        is_varying = xp.isfinite(min_max.scale)
        return Scaling(
            min_max.origin + mean * xp.where(is_varying, min_max.scale, 0),
            min_max.scale * xp.sqrt(xp.where(is_varying, variance, 1)),
        )

    def sample_rows(self) -> Float[Array, "4096 p"]:
        """Return a low-discrepancy sample of the valid rows, whose size is fixed."""
        # A stride of the golden ratio cannot alias with the length of the episodes.
        fractions = (np.arange(_SAMPLE_SIZE) * (5**0.5 - 1) / 2 % 1).astype(np.float32)
        return take(self.rows, (fractions * as_array(self.num_valid, np.float32)).astype(np.int32))

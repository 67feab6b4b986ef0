"""Regularized least squares with banded Gram matrices, at a cost linear in their size."""

from __future__ import annotations

from typing import NamedTuple

import chex
import jax
import jax.numpy as jnp
from jaxtyping import Float

from jaxfqe._core.typing import Array
from jaxfqe._linalg.dense import Solver

type _Rows = tuple[Array, ...]  # the last w - 1 rows that a scan produced, the latest first


class BandedGram(NamedTuple):
    """`DenseGram` for w bands. `entries[i, j]` is the entry (i, i + j) of the matrices."""

    entries: Float[Array, "k w A B"]

    @property
    def diagonal(self) -> Float[Array, "k A B"]:
        return self.entries[:, 0]

    def factorize(self, shift: Float[Array, "k A B"]) -> Solver:
        """Return a solver for the matrices with `shift` added to their diagonals."""
        inverse_pivots, upper = self._compute_ldl(shift)
        bands = enumerate(upper.swapaxes(0, 1), 1)
        lower = jnp.stack([shift_rows(band, offset) for offset, band in bands], 1)

        def solve(vectors: Array) -> Array:
            scaled = inverse_pivots * _solve_unit_triangular(lower, vectors)
            return _solve_unit_triangular(upper, scaled, reverse=True)

        return solve

    def invert(self, shift: Float[Array, "k A B"]) -> BandedGram:
        """Compute the entries of the inverses within the band, by Takahashi's recursion."""

        def compute_row(next_rows: _Rows, factors: tuple[Array, Array]) -> tuple[_Rows, Array]:
            inverse_pivot, upper = factors
            off_diagonal = [
                -sum(u * next_rows[min(i, j)][abs(i - j)] for j, u in enumerate(upper))
                for i in range(len(upper))
            ]
            products = (u * entry for u, entry in zip(upper, off_diagonal, strict=True))
            row = jnp.stack([inverse_pivot - sum(products), *off_diagonal])
            return (row, *next_rows[:-1]), row

        zeros: _Rows = (jnp.zeros_like(self.entries[0]),) * (self.entries.shape[1] - 1)
        factors = self._compute_ldl(shift)
        return BandedGram(jax.lax.scan(compute_row, zeros, factors, reverse=True)[1])

    def _compute_ldl(self, shift: Array) -> tuple[Float[Array, "k A B"], Float[Array, "k w-1 A B"]]:
        """Factorize as U' D U, and return 1 / D and the bands above the unit diagonal of U."""
        chex.assert_equal_shape([shift, self.diagonal])

        def eliminate_row(previous_rows: _Rows, row: Array) -> tuple[_Rows, Array]:
            for offset, previous in enumerate(previous_rows, 1):
                row -= (previous[offset] / previous[0])[None] * shift_rows(previous, -offset)
            return (row, *previous_rows[:-1]), row

        identity_row = jnp.zeros_like(self.entries[0]).at[0].set(1)
        initial: _Rows = (identity_row,) * (self.entries.shape[1] - 1)
        shifted = jnp.asarray(self.entries).at[:, 0].add(shift)
        rows = jax.lax.scan(eliminate_row, initial, shifted)[1]
        inverse_pivots = jnp.where(rows[:, 0] > 0, 1 / rows[:, 0], jnp.nan)
        return inverse_pivots, rows[:, 1:] * inverse_pivots[:, None]


def shift_rows(array: Array, offset: int) -> jax.Array:
    """Move `array` by `offset` along its leading axis, and fill the gap with zeros."""
    padding = [(offset, -offset, 0)] + [(0, 0, 0)] * (array.ndim - 1)
    return jax.lax.pad(array, jnp.zeros((), array.dtype), padding)


def _solve_unit_triangular(
    bands: Float[Array, "k w-1 A B"], vectors: Float[Array, "k A B"], reverse: bool = False
) -> Float[Array, "k A B"]:
    def solve_row(solved: _Rows, row: tuple[Array, Array]) -> tuple[_Rows, Array]:
        entry = row[1] - sum(band * value for band, value in zip(row[0], solved, strict=True))
        return (entry, *solved[:-1]), entry

    zeros: _Rows = (jnp.zeros_like(vectors[0]),) * bands.shape[1]
    return jax.lax.scan(solve_row, zeros, (bands, vectors), reverse=reverse)[1]

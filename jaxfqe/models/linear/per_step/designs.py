"""Design matrices of n rows and k features, with the products that a regression needs.

Each row belongs to one of A blocks of coefficients, and B replicates lie along the last axis.
"""

from __future__ import annotations

import functools
import itertools
import math
import operator
from collections.abc import Iterable, Sequence
from typing import NamedTuple

import chex
import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Float, Int

from jaxfqe._core.arrays import einsum, pad
from jaxfqe._core.devices import get_device_profile
from jaxfqe._core.typing import Array
from jaxfqe._linalg.banded import BandedGram, shift_rows
from jaxfqe._linalg.dense import DenseGram
from jaxfqe._linalg.moments import get_packed_indices, sum_outer_products
from jaxfqe._linalg.sparse import gather
from jaxfqe.features.splines import ORDER, SplineBasis, compute_nonzero_splines

type Gram = DenseGram | BandedGram

_MAX_ROWS_PER_SUM = 1 << 13  # float32 loses accuracy in longer running sums
_CHUNKS_PER_PRODUCT = 4
_MAX_UNROLLED_BLOCKS = 4
_SIMD_WIDTH = 16
_BAND_PAIRS = list(itertools.combinations_with_replacement(range(ORDER), 2))


class DenseDesign(NamedTuple):
    """Any features."""

    values: Float[Array, "n k"]

    def predict(
        self, coefficients: Float[Array, "k A B"], block: Int[Array, " n"]
    ) -> Float[Array, "n B"]:
        """Predict each row with the coefficients of its `block`."""
        probability = jax.nn.one_hot(block, coefficients.shape[1], dtype=coefficients.dtype)
        return self.predict_mixture(coefficients, probability)

    def predict_mixture(
        self, coefficients: Float[Array, "k A B"], probability: Float[Array, "n A"]
    ) -> Float[Array, "n B"]:
        """Sum the predictions of all blocks, weighted by `probability`."""
        chex.assert_shape(probability, (len(self.values), coefficients.shape[1]))
        return einsum("nak,kab->nb", probability[:, :, None] * self.values[:, None], coefficients)

    def project(
        self, block: Int[Array, " n"], num_blocks: int, targets: Float[Array, "n B"]
    ) -> Float[Array, "k A B"]:
        """Sum the features times `targets` in each block."""
        return _sum_by_block(self.values, block, num_blocks, targets)

    def compute_gram(
        self, block: Int[Array, " n"], num_blocks: int, weights: Float[Array, "n B"]
    ) -> DenseGram:
        num_rows, size = self.values.shape
        if weights.shape[1] == 1:
            entries = self.project(block, num_blocks, weights * self.values)
            return DenseGram(entries.swapaxes(1, 2)[..., None])
        # The products of pairs of features serve all replicates, but are too many to hold at once.
        left, right = np.triu_indices(size)
        max_elements = _CHUNKS_PER_PRODUCT * get_device_profile().chunk_elements
        num_chunks = -(-num_rows * num_blocks * len(left) // max_elements)
        padded_rows = -(-num_rows // num_chunks) * num_chunks

        def add_chunk(total: Array, chunk: tuple[Array, ...]) -> tuple[Array, None]:
            values, block, weights = chunk
            products = values[:, left] * values[:, right]
            return total + _sum_by_block(products, block, num_blocks, weights), None

        chunks = tuple(
            pad(rows, padded_rows).reshape(num_chunks, -1, *rows.shape[1:])
            for rows in (self.values, block, weights)
        )
        zeros: Array = jnp.zeros((len(left), num_blocks, weights.shape[1]), weights.dtype)
        return DenseGram(jax.lax.scan(add_chunk, zeros, chunks)[0][get_packed_indices(size)])

    def compute_leverage(self, inverse_gram: Gram, block: Int[Array, " n"]) -> Float[Array, " n"]:
        """Return x' G^-1 x with one replicate's `inverse_gram` of each row's `block`."""
        leverages = self.compute_block_leverages(inverse_gram)
        return jnp.take_along_axis(leverages, block[:, None], 1)[:, 0]

    def compute_block_leverages(self, inverse_gram: Gram) -> Float[Array, "n A"]:
        """Return `compute_leverage` for every block."""
        products = einsum("ni,ija->naj", self.values, inverse_gram.entries[..., 0])
        return (products * self.values[:, None]).sum(2)


class BandedDesign(NamedTuple):
    """`DenseDesign` for four consecutive nonzero features per row, at a cost independent of k."""

    first_column: Int[Array, " n"]
    values: Sequence[Float[Array, " n"]]  # XLA is several times slower on one array [n, 4]
    size: int

    def predict(self, coefficients: Array, block: Array) -> Float[Array, "n B"]:
        return _add_all(
            value[:, None] * self._gather(coefficients, block, offset)
            for offset, value in enumerate(self.values)
        )

    def predict_mixture(self, coefficients: Array, probability: Array) -> Float[Array, "n B"]:
        chex.assert_shape(probability, (len(self.first_column), coefficients.shape[1]))

        def add_block(total: Array, block: Array) -> tuple[Array, None]:
            return total + probability[:, block, None] * self.predict(coefficients, block), None

        zeros: Array = jnp.zeros((len(probability), coefficients.shape[2]), probability.dtype)
        blocks = np.arange(probability.shape[1], dtype=np.int32)
        return jax.lax.scan(add_block, zeros, blocks, unroll=len(blocks) <= _MAX_UNROLLED_BLOCKS)[0]

    def project(self, block: Array, num_blocks: int, targets: Array) -> Float[Array, "k A B"]:
        sums = self._sum_by_cell(self._stack_values(np.arange(ORDER)), block, num_blocks, targets)
        return _add_all(shift_rows(sums[:, :, offset], offset) for offset in range(ORDER))

    def compute_gram(self, block: Array, num_blocks: int, weights: Array) -> BandedGram:
        # A single replicate has only the pairs with which to fill a CPU's vector registers.
        num_pairs = _SIMD_WIDTH if weights.shape[1] == 1 else len(_BAND_PAIRS)
        left, right = np.resize(_BAND_PAIRS, (num_pairs, 2)).T
        products = self._stack_values(left) * self._stack_values(right)
        sums = self._sum_by_cell(products, block, num_blocks, weights)
        bands = [
            _add_all(
                shift_rows(sums[:, :, pair], i)
                for pair, (i, j) in enumerate(_BAND_PAIRS)
                if j - i == offset
            )
            for offset in range(ORDER)
        ]
        return BandedGram(jnp.stack(bands, 1))

    def compute_leverage(self, inverse_gram: Gram, block: Array) -> Float[Array, " n"]:
        values, bands = self.values, inverse_gram.entries[..., 0]
        return _add_all(
            (1 if i == j else 2) * values[i] * values[j] * self._gather(bands[:, j - i], block, i)
            for i, j in _BAND_PAIRS
        )

    def compute_block_leverages(self, inverse_gram: Gram) -> Float[Array, "n A"]:
        blocks = np.arange(inverse_gram.entries.shape[2], dtype=np.int32)
        return jax.vmap(self.compute_leverage, (None, 0))(inverse_gram, blocks).T

    def _gather(
        self, table: Float[Array, "k A ..."], block: Array, offset: int
    ) -> Float[Array, "n ..."]:
        cell = (self.first_column + offset) * table.shape[1] + block
        return gather(table.reshape(-1, *table.shape[2:]), cell)

    def _stack_values(self, offsets: Int[np.ndarray, " m"]) -> Float[Array, "n m"]:
        """Stack the values at `offsets`, in a form that XLA vectorizes."""
        return _add_all(
            jnp.where(offsets[None] == offset, value[:, None], 0)
            for offset, value in enumerate(self.values)
        )

    def _sum_by_cell(
        self, values: Float[Array, "n m"], block: Array, num_blocks: int, weights: Array
    ) -> Float[Array, "k A m B"]:
        """Sum `values` times `weights` [n, B] by `first_column` and `block`."""
        chunk = np.arange(len(values), dtype=np.int32) // _MAX_ROWS_PER_SUM
        shape = int(chunk[-1]) + 1, self.size, num_blocks
        cell = (chunk * self.size + self.first_column) * num_blocks + block
        terms = values[:, :, None] * weights[:, None]
        sums = jax.ops.segment_sum(terms, cell, math.prod(shape), mode="promise_in_bounds")
        return sums.reshape(*shape, *terms.shape[1:]).sum(0)


type StepDesign = DenseDesign | BandedDesign


def build_design(basis: SplineBasis | None, inputs: Float[Array, "n p"]) -> StepDesign:
    """Evaluate `basis` at `inputs`. Without a basis, the inputs are the features."""
    if basis is None:
        return DenseDesign(inputs)
    if not is_banded(basis):
        return DenseDesign(jax.vmap(basis)(inputs))
    evaluate_rows = jax.vmap(compute_nonzero_splines, (0, None, None))
    first_column, values = evaluate_rows(inputs[:, 0], basis.knots[0], basis.degree)
    return BandedDesign(first_column, values, basis.padded_size)


def is_banded(basis: SplineBasis | None) -> bool:
    return basis is not None and basis.knots.shape[-2] == 1 and basis.padded_size >= ORDER


def _sum_by_block(
    values: Float[Array, "n m"], block: Array, num_blocks: int, weights: Float[Array, "n B"]
) -> Float[Array, "m A B"]:
    mask = jax.nn.one_hot(block, num_blocks, dtype=values.dtype)
    block_weights = (mask[:, :, None] * weights[:, None]).reshape(len(values), -1)
    return sum_outer_products(values, block_weights).reshape(values.shape[1], num_blocks, -1)


def _add_all(terms: Iterable[Array]) -> Array:
    return functools.reduce(operator.add, terms)

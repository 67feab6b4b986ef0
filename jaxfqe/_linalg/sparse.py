"""Sparse matrices that multiply a batch of replicates, which lie along the last axis.

A layout depends on few, coarsely padded sizes, so that logs share compiled programs. On a CPU, the
product with a batch skips the padding at run time.
"""

from __future__ import annotations

import functools
import operator
from typing import Any

import chex
import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Bool, Float, Int, Shaped

from jaxfqe._core.arrays import matmul, namespace, pad, take
from jaxfqe._core.compat import is_concrete
from jaxfqe._core.devices import get_device_profile
from jaxfqe._core.indexing import (
    get_max_tile_count,
    segment_sum,
    sum_duplicates,
    tile_segments,
    tile_whole_segments,
)
from jaxfqe._core.padding import get_power_of_two
from jaxfqe._core.pytree import pytree, static
from jaxfqe._core.tracing import get_static_size
from jaxfqe._core.typing import Array

_MIN_VECTORIZED_BATCH = 8
_MAX_WIDTH = 16
_MAX_ROW_PADDING, _FREE_ENTRIES = 2.5, 1024  # up to which one tile per row is faster
_MIN_NARROW_ROWS = 2048  # with fewer rows, tiles of width 1 or 2 save nothing
_MIN_ENTRIES = 1 << 13  # smaller logs share one layout
_TILES_PER_SUM = 256  # float32 loses accuracy in longer running sums
# The mean row length, padding included, from which each tile width is fastest.
_MIN_ROW_LENGTHS = {8: 6, 4: 2.5, 2: 0}
_MEAN_FILL = 0.7  # of an axis that is padded to a power of two
_MAX_CHUNKS, _MIN_CHUNK_TILES = 32, 256
_MAX_DENSE_COLUMNS = 1 << 15
_DENSE_ENTRIES_PER_NONZERO = 8  # at which both products take the same time


@pytree
class SparseMatrix:
    """A matrix whose rows are split into T tiles, so that a product is gathers and few scatters."""

    column: Int[Array, "T width"]
    value: Float[Array, "T width B"]  # B matrices with the same pattern; B = 1 is broadcast
    segments: tuple[Array, ...]  # sorted ids that sum the tiles to rows; empty if they are the rows
    num_tiles: Int[Array, ""]  # the others are padding
    num_rows: int = static()
    chunk_size: int | None = static(default=None)  # None if there are too few tiles to skip any

    def __matmul__(self, dense: Float[Array, "columns B"]) -> Float[jax.Array, "rows B"]:
        chex.assert_rank(dense, 2)
        is_batch = dense.shape[1] >= _MIN_VECTORIZED_BATCH
        if self.chunk_size and is_batch and get_device_profile().is_cpu:
            return _multiply_in_chunks(self, dense)
        return _multiply_all_tiles(self, dense)

    @property
    def elements_per_column(self) -> int:
        """The size of a product's largest intermediate array, for one replicate."""
        return max(len(self.column), self.num_rows)

    @property
    def expected_entries(self) -> float:
        """The typical number of entries that a product reads for one replicate."""
        return self.column.size * (_MEAN_FILL if self.segments else 1)


@pytree
class DenseMatrix:
    """A matrix with too few zeros to gain from `SparseMatrix`."""

    value: Float[Array, "rows columns"]

    def __matmul__(self, dense: Float[Array, "columns B"]) -> Float[jax.Array, "rows B"]:
        return matmul(self.value, dense)

    @property
    def elements_per_column(self) -> int:
        return len(self.value)


def gather(array: Array, indices: Array) -> jax.Array:
    """Return `array[indices]` for indices that are known to be in range."""
    return jnp.asarray(array).at[indices].get(mode="promise_in_bounds", wrap_negative_indices=False)


def _multiply_all_tiles(matrix: SparseMatrix, dense: Array) -> jax.Array:
    return _sum_segments(_multiply_tiles(matrix.column, matrix.value, dense), matrix, 0)


@jax.custom_jvp
def _multiply_in_chunks(matrix: SparseMatrix, dense: Array) -> jax.Array:
    assert matrix.chunk_size is not None
    chunk_size: int = matrix.chunk_size

    def add_chunk(index: jax.Array, total: jax.Array) -> jax.Array:
        start = index * chunk_size
        column, value, segment = (
            jax.lax.dynamic_slice_in_dim(x, start, chunk_size, allow_negative_indices=False)
            for x in (matrix.column, matrix.value, matrix.segments[0])
        )
        options: dict[str, Any] = {"mode": "promise_in_bounds", "wrap_negative_indices": False}
        tiles = _multiply_tiles(column, value, dense)
        return total.at[segment].add(tiles, indices_are_sorted=True, **options)

    size = len(matrix.segments[1]) if matrix.segments[1:] else matrix.num_rows
    zeros = jnp.zeros((size, dense.shape[1]), dense.dtype)
    num_chunks = (matrix.num_tiles + chunk_size - 1) // chunk_size
    return _sum_segments(jax.lax.fori_loop(0, num_chunks, add_chunk, zeros), matrix, 1)


# A loop of dynamic length has no reverse-mode derivative.
_multiply_in_chunks.defjvp(functools.partial(jax.jvp, _multiply_all_tiles))


def _multiply_tiles(column: Array, value: Array, dense: Array) -> Float[jax.Array, "T B"]:
    if dense.shape[1] < _MIN_VECTORIZED_BATCH:
        return jnp.sum(value * gather(dense, column), 1)
    # XLA fuses the unrolled sum into one vectorized pass; as a reduction it is 5x slower.
    terms = (gather(dense, column[:, i]) * value[:, i] for i in range(column.shape[1]))
    return functools.reduce(operator.add, terms)


def _sum_segments(total: jax.Array, matrix: SparseMatrix, first_stage: int) -> jax.Array:
    sizes = (*map(len, matrix.segments[1:]), matrix.num_rows)
    for ids, size in zip(matrix.segments[first_stage:], sizes[first_stage:], strict=False):
        total = jax.ops.segment_sum(
            total, ids, size, indices_are_sorted=True, mode="promise_in_bounds"
        )
    return total


def build_matrix(
    row: Int[Array, " n"],
    column: Int[Array, " n"],
    value: Float[Array, " n"],
    shape: tuple[int, int],
    is_valid: Bool[Array, " n"],
) -> SparseMatrix | DenseMatrix:
    """Build the matrix that sums the valid entries, which may repeat and come in any order."""
    size, may_be_dense = shape[0] * shape[1], shape[1] <= _MAX_DENSE_COLUMNS
    if (
        not is_concrete(row, column, is_valid)
        and may_be_dense
        and size <= min(16 * len(row), 1 << 28)
    ):
        zeros = jnp.zeros(shape, value.dtype)  # cheaper than sorting under a trace
        return DenseMatrix(
            zeros.at[jnp.where(is_valid, row, shape[0]), column].add(value, mode="drop")
        )
    row, column, value, is_valid = sum_duplicates(row, column, value, shape, is_valid)
    num_entries = len(row)
    if is_concrete(row):
        # The entries per column barely change as a log grows, so its padding adds no programs.
        per_column = -(-num_entries // max(int(column.max()) + 1, shape[1] // 2))
        num_entries = min(max(get_power_of_two(per_column) * shape[1], _MIN_ENTRIES), size)
        # The minimum size is excluded, since it says nothing about the density.
        min_entries = num_entries / 2 if num_entries > _MIN_ENTRIES else min(shape)
        if may_be_dense and is_concrete(value) and size <= _DENSE_ENTRIES_PER_NONZERO * min_entries:
            dense = np.zeros(shape, value.dtype)
            dense[row[is_valid], column[is_valid]] = value[is_valid]
            return DenseMatrix(dense)
    return _build_tiled(
        _count_by_row(row, is_valid, shape[0]), column, value, num_entries, shape[1]
    )


def build_sorted_matrix(
    row: Int[Array, " n"],
    column: Int[Array, " n"],
    value: Shaped[Array, " n"],
    shape: tuple[int, int],
    is_valid: Bool[Array, " n"],
    max_row_length: int,
) -> SparseMatrix:
    """Build the matrix of entries that are sorted by row, with the valid ones first.

    n must be a padded size. `max_row_length` bounds the entries of one row under a trace.
    """
    lengths, num_rows = _count_by_row(row, is_valid, shape[0]), shape[0]
    longest = get_static_size(np.max, lengths, min(max_row_length, len(row)))
    num_entries = get_static_size(np.sum, lengths, len(row))
    width = get_power_of_two(longest, 1 if num_rows > _MIN_NARROW_ROWS else 4)
    if width > _MAX_WIDTH or width * num_rows > _MAX_ROW_PADDING * num_entries + _FREE_ENTRIES:
        return _build_tiled(lengths, column, value, len(row), longest)
    indices, is_entry, _ = tile_whole_segments(lengths, width)
    return SparseMatrix(
        *_gather_tiles(column, value, indices, is_entry), (), np.array(num_rows, np.int32), num_rows
    )


def _count_by_row(row: Array, is_valid: Array, num_rows: int) -> Int[Array, " rows"]:
    ids = namespace(row, is_valid).where(is_valid, row, num_rows)
    return segment_sum(ids, is_valid.astype(np.int32), num_rows)


def _build_tiled(
    lengths: Int[Array, " rows"], column: Array, value: Array, max_entries: int, max_length: int
) -> SparseMatrix:
    num_rows = len(lengths)
    width = next(w for w, length in _MIN_ROW_LENGTHS.items() if max_entries >= length * num_rows)
    indices, is_entry, segment = tile_segments(lengths, width, max_entries, lambda n: max(n, 1))
    padded_count = get_max_tile_count(num_rows, width, max_entries)
    num_chunks, chunk_size = min(padded_count // _MIN_CHUNK_TILES, _MAX_CHUNKS), None
    if num_chunks > 1:
        chunk_size = -(-padded_count // num_chunks)
        padded_count = num_chunks * chunk_size
    padded_column, padded_value = _gather_tiles(column, value, indices, is_entry, padded_count)
    segment = pad(segment, padded_count, num_rows - 1)
    is_long = max_length > 4 * width * _TILES_PER_SUM
    segments = _split_long_sums(segment, num_rows) if is_long else (segment,)
    num_tiles = namespace(lengths).asarray((-(-lengths // width)).sum(), np.int32)
    return SparseMatrix(padded_column, padded_value, segments, num_tiles, num_rows, chunk_size)


def _gather_tiles(
    column: Array, value: Array, indices: Array, is_entry: Array, padded_count: int = 0
) -> tuple[Int[Array, "T width"], Shaped[Array, "T width 1"]]:
    def gather_entries(entries: Array) -> Array:
        tiles = take(entries, indices) * is_entry.astype(entries.dtype)
        return pad(tiles, max(padded_count, len(tiles)))

    return gather_entries(column.astype(np.int32)), gather_entries(value)[..., None]


def _split_long_sums(segment: Int[Array, " T"], num_rows: int) -> tuple[Array, Array]:
    """Return ids that first sum each row within blocks of tiles, and ids that sum the blocks."""
    xp, num_tiles = namespace(segment), len(segment)
    block = segment + np.arange(num_tiles, dtype=np.int32) // _TILES_PER_SUM
    blocks = np.arange(num_rows + num_tiles // _TILES_PER_SUM, dtype=np.int32)
    return block, segment[xp.minimum(xp.searchsorted(block, blocks), num_tiles - 1)]

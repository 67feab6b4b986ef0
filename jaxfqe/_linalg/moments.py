"""Sums of outer products of a log's rows, as linear functions of the episode weights.

A `MomentSource` stores each episode's sum, recomputes the sums chunk by chunk, or streams the rows
from the host. The choice depends only on what fits in memory.
"""

from __future__ import annotations

import dataclasses
import functools
import math
from collections.abc import Callable, Iterable
from typing import Protocol

import chex
import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Bool, Float, Int, Shaped

from jaxfqe._core.arrays import einsum, matmul, pad, take
from jaxfqe._core.compat import is_concrete
from jaxfqe._core.devices import get_device_profile
from jaxfqe._core.indexing import tile_segments, tile_whole_segments
from jaxfqe._core.padding import get_padded_size, get_power_of_two
from jaxfqe._core.pytree import pytree, static
from jaxfqe._core.typing import Array, PyTree

_MAX_CHUNK_ELEMENTS = 1 << 24
_MIN_TILES_PER_CHUNK = 32  # with fewer, memory bandwidth bounds the update of the sums
_MAX_STORED_ELEMENTS = 1 << 26
_MAX_STORED_EPISODES = 1 << 15
_MAX_TERMS_PER_SUM = 1 << 12  # a matrix product may add its terms sequentially in float32
_EPISODES_PER_PRODUCT = 500  # XLA's product on a CPU slows down as its inner axis grows
_PREFIX_FRACTIONS = 5 / 8, 13 / 16, 1
_MIN_PADDED_ROWS, _MAX_COARSE_ROWS = 1 << 10, 1 << 13  # few rows are padded to a power of two
_MAX_EPISODE_PADDING = 1.3  # up to which one tile per episode is faster


class MomentSource[Result](Protocol):
    """Moments that are linear in the episode weights."""

    def compute_moments(self, weights: Float[Array, "B K"]) -> Result:
        """Return the moments under each of B weight vectors, along the leading axis."""


@pytree
class ChunkIndex:
    """The log's rows in C chunks of t tiles of L rows. Each tile lies within one episode."""

    row: Int[Array, "C t L"]
    is_valid: Bool[Array, "C t L"]
    episode: Int[Array, "C t"]
    sample_weight: Float[Array, "C t L"] | None
    num_episodes: Int[Array, ""]  # the later episodes are padding
    max_episodes: int = static()  # K
    has_one_tile_per_episode: bool = static()

    def reshape_to_chunks(self, values: Shaped[Array, "n ..."]) -> Shaped[Array, "C t L ..."]:
        """Reshape `values` that are in the order of `row.ravel()`."""
        return values.reshape(*self.row.shape, *values.shape[1:])

    def get_row_weights(self, weights: Float[Array, " K"]) -> Float[jax.Array, "C t L"]:
        row_weights = jnp.where(self.is_valid, jnp.asarray(weights)[self.episode][..., None], 0)
        return row_weights if self.sample_weight is None else row_weights * self.sample_weight


def build_chunk_index(
    lengths: Int[Array, " K"],
    num_rows: int,
    num_features: int,
    sample_weight: Float[Array, " N"] | None = None,
) -> ChunkIndex:
    """Index consecutive episodes, whose `lengths` sum to at most `num_rows`."""
    chunk_elements = max(
        get_device_profile().chunk_elements,
        min(_MIN_TILES_PER_CHUNK * num_features**2, _MAX_CHUNK_ELEMENTS),
    )
    num_episodes, max_length = len(lengths), num_rows
    if is_concrete(lengths):
        num_episodes, max_length = int(np.flatnonzero(lengths)[-1]) + 1, int(lengths.max())
        # A length that all episodes share is a constant of the task, like the horizon.
        if num_episodes == 1 or num_episodes * max_length != num_rows:
            max_length = min(get_padded_size(max_length), get_power_of_two(max_length))
    has_one_tile_per_episode = (
        max_length * num_episodes <= _MAX_EPISODE_PADDING * num_rows
        and max_length * num_features <= chunk_elements
    )
    if has_one_tile_per_episode:
        num_tiles = get_padded_count(num_episodes, max_length)  # K is padded more coarsely
        tiles = tile_whole_segments(lengths[:num_tiles], max_length)
    else:
        target_width = min(num_rows / num_episodes / 4, chunk_elements / num_features)
        width = 1 << max(0, round(math.log2(target_width)))
        tiles = tile_segments(lengths, width, num_rows, lambda n: get_padded_count(n, width))

    num_tiles, width = tiles.indices.shape
    num_elements = num_tiles * num_features * max(width, num_features)
    tiles_per_chunk = -(-num_tiles // min(num_tiles, -(-num_elements // chunk_elements)))
    shape = -(-num_tiles // tiles_per_chunk), tiles_per_chunk
    row, is_valid, episode = (
        pad(array, math.prod(shape)).reshape(*shape, *array.shape[1:]) for array in tiles
    )
    return ChunkIndex(
        row,
        is_valid,
        episode,
        take(sample_weight, row),
        np.array(num_episodes, np.int32),
        len(lengths),
        has_one_tile_per_episode,
    )


def get_padded_count(count: int, rows_per_item: float = 1) -> int:
    """Pad a number of rows, tiles or episodes; coarsely if so few rows take negligible time."""
    width = get_power_of_two(round(rows_per_item))
    if count * width <= _MAX_COARSE_ROWS:
        return get_power_of_two(count, _MIN_PADDED_ROWS // width)
    return min(get_padded_size(count), get_power_of_two(count))


@pytree
class PerEpisodeMoments:
    """Each episode's moments, flattened. A batch of replicates is then one matrix product."""

    sums: Float[Array, "k m"]
    num_episodes: Int[Array, ""]  # the later rows are zero
    is_coarsely_padded: bool = static()

    def compute_moments(self, weights: Float[Array, "B K"]) -> Float[Array, "B m"]:
        chex.assert_rank(weights, 2)
        size = len(self.sums)
        weights = pad(weights.T[:size], size)
        if weights.shape[1] == 1:
            return sum_outer_products(weights, self.sums)
        if get_device_profile().is_cpu:
            if size >= 4 * _EPISODES_PER_PRODUCT:
                return _multiply_in_blocks(weights, self.sums, self.num_episodes)
            if self.is_coarsely_padded:
                return _multiply_prefix(weights, self.sums, self.num_episodes)
        return matmul(weights.T, self.sums)


@dataclasses.dataclass(frozen=True)
class ChunkedMoments:
    """The sums of `outer(left, right)` over rows, whose factors are recomputed for each chunk.

    Attributes:
        index: The layout of the rows.
        chunks: Arrays [C, t, L, ...].
        compute_factors: Maps one chunk to `left` [t, L, a] and `right` [t, L, b].
        is_symmetric: Whether the factors are equal, so that only `pack_symmetric` is summed.
    """

    index: ChunkIndex
    chunks: PyTree
    compute_factors: Callable[[PyTree], tuple[Array, Array]]
    is_symmetric: bool = False

    def compute_moments(self, weights: Float[Array, "B K"]) -> Float[Array, "B m"]:
        chex.assert_rank(weights, 2)
        index = self.index

        def sum_rows(chunk: PyTree, row_weights: Array) -> Array:
            left, right = self._compute_weighted_factors(chunk, row_weights)
            rows = (factor.reshape(-1, factor.shape[-1]) for factor in (left, right))
            return self._flatten(sum_outer_products(*rows)[None])

        def sum_tiles(chunk: PyTree, sample_weight: Array | None, episode: Array) -> Array:
            tile_sums = self._compute_tile_sums(chunk, sample_weight)
            return sum_outer_products(weights[:, episode].T, tile_sums)

        if len(weights) == 1:  # one replicate does not need the sum of each tile
            return sum_chunks(sum_rows, self.chunks, index.get_row_weights(weights[0]))
        return sum_chunks(sum_tiles, self.chunks, index.sample_weight, index.episode)

    def precompute(self) -> PerEpisodeMoments | None:
        """Sum the rows of each episode, or return None if the result is too large to store."""
        index, chunks = self.index, (self.chunks, self.index.sample_weight)
        tile_sums = jax.eval_shape(self._compute_tile_sums, *_get_first_chunk(chunks))
        shape = index.max_episodes, tile_sums.shape[1]
        if math.prod(shape) > _MAX_STORED_ELEMENTS or shape[0] > _MAX_STORED_EPISODES:
            return None

        def add_chunk(total: jax.Array, inputs: tuple[Array, PyTree]) -> tuple[jax.Array, None]:
            episode, chunk = inputs
            sums = self._compute_tile_sums(*chunk)
            return total.at[episode].add(sums, mode="promise_in_bounds"), None

        if index.has_one_tile_per_episode:
            sums = jax.lax.map(lambda chunk: self._compute_tile_sums(*chunk), chunks)
        else:
            zeros = jnp.zeros(shape, tile_sums.dtype)
            sums = jax.lax.scan(add_chunk, zeros, (index.episode, chunks))[0]
        is_coarse = not index.has_one_tile_per_episode and shape[0] == get_power_of_two(shape[0])
        return PerEpisodeMoments(sums.reshape(-1, shape[1]), index.num_episodes, is_coarse)

    def _compute_weighted_factors(
        self, chunk: PyTree, row_weights: Array | None
    ) -> tuple[Array, Array]:
        left, right = self.compute_factors(chunk)
        return left, right if row_weights is None else right * row_weights[..., None]

    def _compute_tile_sums(self, chunk: PyTree, sample_weight: Array | None) -> Float[Array, "t m"]:
        factors = self._compute_weighted_factors(chunk, sample_weight)
        return self._flatten(einsum("tli,tlj->tij", *factors))

    def _flatten(self, matrices: Float[Array, "t a b"]) -> Float[Array, "t m"]:
        return (
            pack_symmetric(matrices) if self.is_symmetric else matrices.reshape(len(matrices), -1)
        )


@dataclasses.dataclass(frozen=True)
class HostStreamedMoments[Result]:
    """The sum over shards of a log, of which the device holds one at a time; not traceable."""

    load_shards: Callable[[], Iterable[MomentSource[Result]]]

    def compute_moments(self, weights: Float[Array, "B K"]) -> Result:
        def add(total: Result, moments: Result) -> Result:
            # Blocking keeps the host from enqueuing more shards than the device can hold.
            return jax.block_until_ready(jax.tree.map(jnp.add, total, moments))

        weights = jnp.asarray(weights)
        return functools.reduce(add, (each.compute_moments(weights) for each in self.load_shards()))


def sum_outer_products(
    left: Float[Array, "n a"], right: Float[Array, "n b"]
) -> Float[Array, "a b"]:
    """Compute `left.T @ right` in blocks of rows, so that rounding errors do not accumulate."""
    chex.assert_equal_shape_prefix([left, right], 1)
    num_blocks = get_power_of_two(-(-len(left) // _MAX_TERMS_PER_SUM))
    if num_blocks == 1:
        return matmul(left.T, right)
    size = -(-len(left) // num_blocks) * num_blocks
    blocks = (pad(rows, size).reshape(num_blocks, -1, rows.shape[1]) for rows in (left, right))
    return einsum("cna,cnb->cab", *blocks).sum(0)


def sum_chunks(compute_term: Callable[..., Array], *chunks: PyTree) -> Array:
    """Sum `compute_term` over the leading axis of `chunks`, with low memory in reverse mode."""
    term = jax.eval_shape(compute_term, *_get_first_chunk(chunks))
    add_chunk = jax.checkpoint(
        lambda total, chunk: (total + compute_term(*chunk), None), prevent_cse=False
    )
    return jax.lax.scan(add_chunk, jnp.zeros(term.shape, term.dtype), chunks)[0]


def pack_symmetric(matrices: Float[Array, "... D D"]) -> Float[jax.Array, "... m"]:
    """Return the m = D (D + 1) / 2 entries of the upper triangle."""
    size = matrices.shape[-1]
    index = np.ravel_multi_index(np.triu_indices(size), (size, size)).astype(np.int32)
    entries = jnp.reshape(matrices, (*matrices.shape[:-2], -1))
    return entries.at[..., index].get(mode="promise_in_bounds")


def unpack_symmetric(triangle: Float[Array, "... m"]) -> Float[jax.Array, "... D D"]:
    """Invert `pack_symmetric`."""
    index = get_packed_indices(math.isqrt(2 * triangle.shape[-1]))
    return jnp.asarray(triangle).at[..., index].get(mode="promise_in_bounds")


def get_packed_indices(size: int) -> Int[np.ndarray, "size size"]:
    """Return the index of each entry of a symmetric matrix in its `pack_symmetric`."""
    index = np.zeros((size, size), np.int32)
    index[np.triu_indices(size)] = np.arange(size * (size + 1) // 2)
    return np.maximum(index, index.T)


def _get_first_chunk(chunks: PyTree) -> PyTree:
    return jax.tree.map(lambda leaf: jax.ShapeDtypeStruct(leaf.shape[1:], leaf.dtype), chunks)


def _multiply_prefix(left: Array, right: Array, num_rows: Array) -> Array:
    """Compute `left.T @ right` on the shortest of a few prefixes that include `num_rows`."""
    sizes = sorted({max(int(fraction * len(left)), 1) for fraction in _PREFIX_FRACTIONS})
    products = [lambda size=size: matmul(left[:size].T, right[:size]) for size in sizes]
    return jax.lax.switch((num_rows > np.array(sizes, np.int32)).sum(), products)


@jax.custom_jvp
def _multiply_in_blocks(left: Array, right: Array, num_rows: Array) -> Array:
    """Compute `left.T @ right`, skipping the blocks after `num_rows`, which are zero."""

    def multiply_block(start: Array | int, size: int) -> jax.Array:
        first, second = (jax.lax.dynamic_slice_in_dim(x, start, size) for x in (left, right))
        return matmul(first.T, second)

    def add_block(index: jax.Array, total: jax.Array) -> jax.Array:
        return total + multiply_block(offset + index * size, size)

    size = _EPISODES_PER_PRODUCT
    offset = len(left) % size
    num_blocks = (num_rows - offset + size - 1) // size
    return jax.lax.fori_loop(0, num_blocks, add_block, multiply_block(0, offset))


# A loop of dynamic length has no reverse-mode derivative.
_multiply_in_blocks.defjvp(functools.partial(jax.jvp, lambda left, right, _: matmul(left.T, right)))

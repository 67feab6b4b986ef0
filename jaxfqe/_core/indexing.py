"""Grouping of entries by key, with exact sizes on the host and worst-case sizes under a trace."""

from __future__ import annotations

from collections.abc import Callable
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Bool, Float, Int, Shaped

from jaxfqe._core.arrays import count_true, get_nonzero_indices, namespace, pad, take
from jaxfqe._core.compat import is_concrete
from jaxfqe._core.padding import get_padded_size
from jaxfqe._core.typing import Array, Scalar


class Groups(NamedTuple):
    """n entries in m groups, sorted by key. Padding groups follow the valid ones."""

    ids: Int[Array, " n"]  # each entry's group; m for an excluded entry
    representative: Int[Array, " m"]  # one entry of each group
    is_valid: Bool[Array, " m"]
    num_valid: Int[Array, ""]  # exceeds m if `max_size` was too low

    @property
    def size(self) -> int:
        return len(self.representative)

    def pad(self, size: int) -> Groups:
        """Pad to `size` groups on the host. Traced groups already have their worst-case size."""
        if not is_concrete(self):
            return self
        has_excluded = self.ids.max() == self.size
        ids = np.where(self.ids == self.size, size, self.ids) if has_excluded else self.ids
        return Groups(ids, pad(self.representative, size), pad(self.is_valid, size), self.num_valid)


def factorize_pairs(
    major: Int[Array, " n"],
    minor: Int[Array, " n"],
    shape: tuple[int, int],
    is_valid: Bool[Array, " n"],
    max_size: int | None = None,
) -> Groups:
    """Group the valid entries by the pair of ids (`major`, `minor`), which lies within `shape`.

    Under a trace there are at most `max_size` groups, and the entries of further ones are excluded.
    """
    xp, num_keys = namespace(major, minor, is_valid), shape[0] * shape[1]
    factorize = (
        _factorize_by_table if num_keys <= min(8 * len(major), 2**30) else _factorize_by_sort
    )
    ids, representative, count = factorize(
        xp.asarray(major), xp.asarray(minor), xp.asarray(is_valid), shape
    )
    if xp is np:
        representative = pad(representative, max(int(count), 1))
    else:
        representative = representative[: min(num_keys, max_size or num_keys)]
        ids = jnp.minimum(ids, len(representative))
    size = len(representative)
    is_valid_group = xp.arange(size, dtype=count.dtype) < count
    return Groups(xp.where(is_valid, ids, size), representative, is_valid_group, count)


def _factorize_by_table(
    major: Array, minor: Array, is_valid: Array, shape: tuple[int, int]
) -> tuple[Array, Array, Array]:
    xp, num_keys = namespace(major), shape[0] * shape[1]
    major, minor = (xp.asarray(ids, np.int32) for ids in (major, minor))
    key = xp.where(is_valid, major * shape[1] + minor, num_keys)
    entry_indices = xp.arange(len(key), dtype=np.int32)
    entry_of_key = scatter_set(xp.full(num_keys + 1, -1, np.int32), key, entry_indices)
    is_present = entry_of_key[:-1] >= 0
    present_keys = get_nonzero_indices(is_present, min(num_keys, len(key)))
    rank = xp.cumsum(entry_of_key >= 0, dtype=np.int32) - 1
    representative = xp.maximum(entry_of_key[present_keys], 0)
    return take(rank, key), representative, count_true(is_present)


def _factorize_by_sort(
    major: Array, minor: Array, is_valid: Array, shape: tuple[int, int]
) -> tuple[Array, Array, Array]:
    xp = namespace(major)
    order: Array
    if xp is np:
        num_keys = shape[0] * shape[1]
        key = np.where(is_valid, major.astype(np.int64) * shape[1] + minor, num_keys)
        key, order = _sort_with_order(key, num_keys)
        is_new_key = key[1:] != key[:-1]
    else:
        operands = jnp.where(is_valid, major, shape[0]), jnp.asarray(minor), jnp.arange(len(major))
        major, minor, order = jax.lax.sort(operands, num_keys=2)
        is_new_key = (major[1:] != major[:-1]) | (minor[1:] != minor[:-1])
    is_first = xp.concatenate([xp.ones(1, bool), is_new_key])
    is_first &= xp.arange(len(order)) < is_valid.sum()
    rank = xp.cumsum(is_first, dtype=np.int32) - 1
    ids = scatter_set(xp.zeros(len(order), np.int32), order, rank)
    return ids, order[get_nonzero_indices(is_first)].astype(np.int32), count_true(is_first)


def _sort_with_order(key: np.ndarray, max_key: int) -> tuple[np.ndarray, np.ndarray]:
    index_bits = len(key).bit_length()
    if int(max_key).bit_length() + index_bits > 63:
        order = np.argsort(key)
        return key[order], order
    # NumPy's `sort` is several times faster than its `argsort`.
    packed = np.sort(key << index_bits | np.arange(len(key)))
    return packed >> index_bits, packed & ((1 << index_bits) - 1)


def sum_duplicates(
    row: Array, column: Array, value: Array, shape: tuple[int, int], is_valid: Array
) -> tuple[Array, Array, Array, Array]:
    """Sort the valid entries [n] of a matrix and sum duplicates, as in the COO format.

    Returns:
        The rows, columns and values of the distinct entries, and a mask of the valid ones.
    """
    has_int32_keys = shape[0] * shape[1] < 1 << 31
    if is_concrete(row, column, value, is_valid) and has_int32_keys and (value == 1).all():
        # Counting needs no order, and NumPy sorts short integers fastest.
        key = np.asarray(row, np.int32) * shape[1] + np.asarray(column, np.int32)
        keys, counts = np.unique(key[is_valid], return_counts=True)
        if len(keys):
            row, column = np.divmod(keys, shape[1])
            return row, column, counts.astype(value.dtype), np.ones(len(keys), bool)
    entries = factorize_pairs(row, column, shape, is_valid)
    total = segment_sum(entries.ids, value, entries.size)
    return *take((row, column), entries.representative), total, entries.is_valid


def scatter_set(array: Array, index: Array | tuple[Array, ...], values: Scalar) -> Array:
    """Return `array` with `values` at `index`. A NumPy array is modified in place."""
    if isinstance(array, np.ndarray) and is_concrete(index, values):
        array[index] = values
        return array
    return jnp.asarray(array).at[index].set(values)


def segment_sum(
    ids: Int[Array, " n"], values: Shaped[Array, " n"], num_segments: int
) -> Shaped[Array, " num_segments"]:
    """Sum `values` by their `ids`, excluding those whose id is `num_segments`."""
    if is_concrete(ids, values):
        return np.bincount(ids, values, num_segments + 1)[:num_segments].astype(values.dtype)
    return jax.ops.segment_sum(values, ids, num_segments)


def segment_max(
    ids: Int[Array, " n"], values: Float[Array, " n"], num_segments: int, initial: float
) -> Float[Array, " num_segments"]:
    """Return the maximum of `initial` and the `values` with each id."""
    maxima = np.full(num_segments, initial, values.dtype)
    if is_concrete(ids, values):
        np.maximum.at(maxima, ids, values)
        return maxima
    return jnp.asarray(maxima).at[ids].max(values)


def cumulative_max(values: Shaped[Array, " n"]) -> Shaped[Array, " n"]:
    if is_concrete(values):
        return np.maximum.accumulate(values)
    return jax.lax.cummax(jnp.asarray(values))


class Tiles(NamedTuple):
    """Segments of entries, split into T tiles of one width to make ragged data rectangular."""

    indices: Int[Array, "T width"]  # of the entries; 0 on padding
    is_valid: Bool[Array, "T width"]
    segment: Int[Array, " T"]  # sorted


def tile_segments(
    lengths: Int[Array, " segments"],
    width: int,
    num_entries: int,
    get_size: Callable[[int], int] = get_padded_size,
) -> Tiles:
    """Tile consecutive segments, whose `lengths` sum to at most `num_entries`.

    On the host, the tiles are padded to `get_size` of their number.
    """
    xp = namespace(lengths)
    tile_counts = -(-xp.asarray(lengths, np.int32) // width)
    segments = np.arange(len(lengths), dtype=np.int32)
    if xp is np:
        num_tiles = get_size(int(tile_counts.sum()))
        segment = pad(np.repeat(segments, tile_counts), num_tiles, len(lengths) - 1)
    else:
        num_tiles = get_max_tile_count(len(lengths), width, num_entries)
        segment = jnp.repeat(segments, tile_counts, total_repeat_length=num_tiles)
    first_tile = xp.cumsum(tile_counts, dtype=np.int32) - tile_counts
    offset = (xp.arange(num_tiles, dtype=np.int32) - first_tile[segment]) * width
    return _build_tiles(lengths, segment, offset, width)


def get_max_tile_count(num_segments: int, width: int, num_entries: int) -> int:
    """Return the number of tiles that suffices for any division of the entries into segments."""
    return min(num_entries // width + num_segments, num_entries)


def tile_whole_segments(lengths: Int[Array, " segments"], width: int) -> Tiles:
    """Give each segment one tile. No entry of `lengths` may exceed `width`."""
    segment = np.arange(len(lengths), dtype=np.int32)
    return _build_tiles(lengths, segment, 0 * segment, width)


def _build_tiles(lengths: Array, segment: Array, offset: Array, width: int) -> Tiles:
    xp = namespace(lengths)
    lengths = xp.asarray(lengths, np.int32)
    start, length = take((xp.cumsum(lengths, dtype=np.int32) - lengths, lengths), segment)
    index_in_segment = offset[:, None] + np.arange(width, dtype=np.int32)[None]
    is_valid = index_in_segment < length[:, None]
    return Tiles((start[:, None] + index_in_segment) * is_valid.astype(np.int32), is_valid, segment)

"""Deterministic samples and chunks of weighted rows. No result depends on padding rows."""

from __future__ import annotations

import math
from collections.abc import Callable

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Bool, Float, Int

from jaxfqe._core.arrays import get_nonzero_indices, namespace, pad, take
from jaxfqe._core.devices import get_device_profile
from jaxfqe._core.padding import get_power_of_two
from jaxfqe._core.typing import Array, PyTree, Scalar
from jaxfqe.models.transitions import Transitions
from jaxfqe.policies.base import count_rows

_MIN_PADDING_UNIT = 512
_GOLDEN_RATIO_MULTIPLIER = 0x9E3779B9  # 2**32 over the golden ratio


def sample_systematic(
    weights: Float[Array, " N"], sample_size: int, offset: Scalar = 0.5
) -> Int[jax.Array, " sample_size"]:
    """Return sorted row indices, each with a frequency proportional to its weight."""
    cumulative = jnp.cumsum(weights)
    spacing = cumulative[-1] / sample_size
    thresholds = (jnp.arange(sample_size, dtype=weights.dtype) + offset) * spacing
    last_row = jnp.where(weights > 0, jnp.arange(len(weights), dtype=jnp.int32), 0).max()
    indices = jnp.searchsorted(cumulative, thresholds, side="right").astype(jnp.int32)
    return jnp.minimum(indices, last_row)


def hash_fibonacci(counter: Int[Array, "*shape"], num_bits: int) -> Int[jax.Array, "*shape"]:
    """Map consecutive integers evenly to [0, 2**num_bits), without aliasing with any period."""
    product = jnp.asarray(counter, jnp.uint32) * jnp.uint32(_GOLDEN_RATIO_MULTIPLIER)
    return (product >> 32 - num_bits).astype(jnp.int32)


def select_episodes(transitions: Transitions, masks: Bool[Array, "n K"]) -> list[Transitions]:
    """Select the rows of each mask's episodes, padded to one length with copies of row 0."""
    xp = namespace(transitions.valid, transitions.episode, masks)
    row_masks = xp.asarray(masks)[:, transitions.episode] & transitions.valid[None]
    row_count = int(row_masks.sum(1).max()) if xp is np else len(transitions.reward)
    # Training compiles slowly, so there are only two padded sizes per doubling.
    unit = max(get_power_of_two(row_count) // 4, _MIN_PADDING_UNIT)
    padded_size = -(-row_count // unit) * unit
    return [
        take(transitions, pad(get_nonzero_indices(mask), padded_size))._replace(
            valid=np.arange(padded_size, dtype=np.int32) < mask.sum(dtype=np.int32)
        )
        for mask in row_masks
    ]


def split_into_chunks(rows: PyTree) -> PyTree:
    """Reshape padded `rows` [N, ...] to [chunks, rows per chunk, ...] for the current device."""
    row_count, max_size = count_rows(rows), get_device_profile().network_chunk_rows
    chunk_size = row_count if row_count <= max_size else math.gcd(row_count, max_size)
    return jax.tree.map(lambda leaf: leaf.reshape(-1, chunk_size, *leaf.shape[1:]), rows)


def map_chunks(function: Callable[[PyTree], PyTree], rows: PyTree) -> PyTree:
    """Apply a row-wise `function` to one chunk of `rows` at a time."""
    results = jax.lax.map(function, split_into_chunks(rows))
    return jax.tree.map(lambda leaf: leaf.reshape(-1, *leaf.shape[2:]), results)

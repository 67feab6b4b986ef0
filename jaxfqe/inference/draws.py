"""Random weights that depend only on a key, the replicate index and the unit index.

A `key` here is the data of a JAX key, which seeds a counter-based integer hash. JAX's own generator
takes longer than a tabular refit, and half a second to compile. Saved results are extended with
this stream, so it must never change.
"""

from __future__ import annotations

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Float, Int, UInt32

from jaxfqe._core.arrays import get_float_dtype
from jaxfqe._core.devices import get_device_profile
from jaxfqe._core.jit_cache import jit_without_fusion
from jaxfqe._core.typing import Array

_GOLDEN_RATIO = 0x9E3779B9  # keeps a key of zeros away from the hash's fixed point
_NUM_CPU_CHUNKS = 16
_ROW_PADDING = 64  # absorbs surplus draws, and avoids the cache conflicts of a power-of-two stride
_POISSON_TABLE_SIZE = 256  # its stride exceeds 1 only for means above 400


def draw_multinomial(
    key: Array, indices: Int[Array, " B"], num_units: Array, size: int
) -> Float[Array, "B size"]:
    """Count how often each of the first `num_units` units occurs in `num_units` draws."""
    is_cpu, seeds = get_device_profile().is_cpu, _derive_seeds(key, indices)
    # The draws are made in chunks, so that a CPU skips those of the padding.
    chunk_size = -(-size // _NUM_CPU_CHUNKS) if is_cpu else size
    stride = size + _ROW_PADDING
    row_starts = stride * jnp.arange(len(indices), dtype=jnp.int32)[:, None]

    def add_chunk(index: jax.Array, counts: jax.Array) -> jax.Array:
        draws = jnp.int32(index * chunk_size) + jnp.arange(chunk_size, dtype=jnp.int32)
        bits = _generate_bits(seeds, draws)
        units = _multiply_high(bits, jnp.asarray(num_units, jnp.uint32)).astype(jnp.int32)
        units = jnp.where(draws[None] < num_units, units, size)
        return counts.at[(row_starts + units).ravel()].add(
            counts.dtype.type(1), mode="promise_in_bounds", wrap_negative_indices=False
        )

    # A byte cannot overflow: 256 draws of one unit have a probability below 1e-500.
    zeros = jnp.zeros(len(indices) * stride, jnp.uint8 if is_cpu else jnp.int32)
    counts = jax.lax.fori_loop(0, -(-num_units // chunk_size) if is_cpu else 1, add_chunk, zeros)
    return counts.reshape(len(indices), stride)[:, :size].astype(get_float_dtype())


def draw_exponential(
    key: Array, indices: Int[Array, " B"], num_units: Array, size: int
) -> Float[Array, "B size"]:
    """Draw standard exponential weights for the first `num_units` units."""
    weights = -jnp.log(_draw_uniform(key, indices, size))
    return jnp.where(_get_unit_mask(num_units, size), weights, 0)


def draw_poisson(
    key: Array, indices: Int[Array, " B"], num_units: Array, mean: Array, size: int
) -> Float[Array, "B size"]:
    """Draw Poisson weights for the first `num_units` units, multinomial given their sum."""
    stride = jnp.ceil(12 * jnp.sqrt(mean) / _POISSON_TABLE_SIZE)
    min_value = jnp.maximum(jnp.round(mean) - stride * _POISSON_TABLE_SIZE / 2, 0)
    values = min_value + stride * jnp.arange(_POISSON_TABLE_SIZE, dtype=mean.dtype)
    cdf = jax.scipy.special.gammaincc(values + (stride + 1) / 2, mean)
    uniform = _draw_uniform(key, indices, size)
    weights = values[jnp.searchsorted(cdf[:-1], uniform, method="scan_unrolled")]
    return jnp.where(_get_unit_mask(num_units, size), weights, 0)


def _get_unit_mask(num_units: Array, size: int) -> jax.Array:
    return jnp.arange(size, dtype=np.int32)[None] < num_units


def _draw_uniform(key: Array, indices: Array, size: int) -> Float[jax.Array, "B size"]:
    """Draw numbers strictly between 0 and 1."""
    bits = _generate_bits(_derive_seeds(key, indices), jnp.arange(size, dtype=jnp.int32))
    return ((bits >> 9).astype(get_float_dtype()) + 0.5) / (1 << 23)


def _generate_bits(
    seeds: tuple[jax.Array, jax.Array], counters: Int[jax.Array, " n"]
) -> UInt32[jax.Array, "B n"]:
    offset, mask = seeds
    return _hash(_hash(counters.astype(jnp.uint32)[None] + offset[:, None]) ^ mask[:, None])


@jit_without_fusion
def _derive_seeds(key: Array, indices: Array) -> tuple[jax.Array, jax.Array]:
    """Return two words [B], from a Feistel network over the replicate index."""
    left, right = jnp.asarray(indices, jnp.uint32), jnp.zeros(len(indices), jnp.uint32)
    for word in (*key, *key):
        left, right = right ^ _hash(_hash(left + jnp.uint32(_GOLDEN_RATIO)) + word), left
    return left, right


def _multiply_high(left: jax.Array, right: jax.Array) -> jax.Array:
    """Return the upper 32 bits of the product of two uint32."""
    # `mulhi` is faster, but JAX 0.11 cannot compile it in a sharded program.
    if get_device_profile().is_cpu and jax.device_count() == 1:
        return jax.lax.mulhi(left, jnp.full_like(left, right))
    (left_high, left_low), (right_high, right_low) = ((x >> 16, x & 0xFFFF) for x in (left, right))
    middle = left_high * right_low + (left_low * right_low >> 16)
    carry = (left_low * right_high + (middle & 0xFFFF)) >> 16
    return left_high * right_high + (middle >> 16) + carry


def _hash(x: jax.Array) -> jax.Array:
    """A bijection of uint32 in which every bit affects every other (Wellons' `lowbias32`)."""
    x = (x ^ (x >> 16)) * jnp.uint32(0x7FEB352D)
    x = (x ^ (x >> 15)) * jnp.uint32(0x846CA68B)
    return x ^ (x >> 16)

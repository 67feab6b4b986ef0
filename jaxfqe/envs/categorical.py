"""Categorical sampling by inverse CDF, with 32 random bits and a binary search per sample."""

from __future__ import annotations

import itertools

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Float, Int, UInt32

from jaxfqe._core.arrays import namespace
from jaxfqe._core.typing import Array, PRNGKey

_SCALE = 2.0**31  # not 2**32, so that a cumulative probability of 1 fits in a uint32
_MAX_UNROLLED_TERMS = 8


def compute_cdf(probabilities: Float[Array, "*batch m"]) -> UInt32[Array, "*batch m"]:
    """Return the cumulative probabilities in fixed point, which can be finer than float32."""
    xp = namespace(probabilities)
    cumulative: Array
    if xp is np:
        cumulative = np.cumsum(probabilities, -1)
    elif probabilities.shape[-1] <= _MAX_UNROLLED_TERMS:  # XLA fuses these sums, but no `cumsum`
        terms = jnp.unstack(jax.lax.stop_gradient(probabilities), axis=-1)
        cumulative = jnp.stack(list(itertools.accumulate(terms)), -1)
    else:
        cumulative = jnp.cumsum(probabilities, -1)
        # A parallel scan rounds each prefix differently, which could give mass to a zero entry.
        masked = jnp.where(probabilities > 0, jax.lax.stop_gradient(cumulative), 0)
        cumulative = jax.lax.cummax(masked, masked.ndim - 1)
    total = cumulative[..., -1:]
    return (xp.where(cumulative < total, cumulative / total, 1) * _SCALE).astype(np.uint32)


def sample_index(
    key: PRNGKey, cdf: UInt32[Array, "*rows m"], row: Int[Array, ""] | int = 0
) -> Int[jax.Array, ""]:
    """Sample from one `row` of a result of `compute_cdf`, and return the flat index into `cdf`."""
    uniform = jax.random.bits(key, dtype=jnp.uint32) >> 1
    size = cdf.shape[-1]
    flat_cdf, index = jnp.ravel(cdf), jnp.int32(row) * size
    while size > 1:
        half = size // 2
        index = jnp.where(take_flat(flat_cdf, index + (half - 1)) <= uniform, index + half, index)
        size -= half
    return index


def take_flat(table: Array, index: Int[Array, "..."]) -> jax.Array:
    """Return the entries of `table` at a flat `index`, which must not be negative."""
    return jnp.ravel(table).at[index].get(mode="clip", wrap_negative_indices=False)

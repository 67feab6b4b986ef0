"""The sum r + M r + M^2 r + ... that FQE computes: by Bellman backups, or by repeated squaring."""

from __future__ import annotations

import math
from collections.abc import Callable
from typing import Literal, get_args

import chex
import jax
import jax.numpy as jnp
from jaxtyping import Float

from jaxfqe._core.arrays import matmul
from jaxfqe._core.devices import get_device_profile
from jaxfqe._core.typing import Array

type Method = Literal["recursion", "plug_in"]
type Backup = Callable[[Array], Array]

_STEPS_PER_CONVERGENCE_CHECK = 32
_KERNELS_PER_SQUARING = 3  # relative to one backup


def validate_method(method: Method | None) -> None:
    if method is not None and method not in get_args(Method.__value__):
        raise ValueError(f"method is {method!r}, but must be 'recursion', 'plug_in' or None.")


def is_plug_in_faster(size: int, backup_cost: float, num_steps: int, batch_size: int) -> bool:
    """Return whether squaring `batch_size` matrices [size, size] beats `num_steps` backups.

    `backup_cost` is the number of matrix entries that one backup of one replicate reads.
    """
    profile = get_device_profile()
    min_cost = profile.min_kernel_elements
    squaring_cost = max(
        batch_size * size**3 / profile.dense_speedup, _KERNELS_PER_SQUARING * min_cost
    )
    return math.log2(num_steps + 1) * squaring_cost < num_steps * max(
        batch_size * backup_cost, min_cost
    )


def iterate_backup(backup: Backup, values: Array, num_steps: int) -> Array:
    """Apply `backup` to `values` `num_steps` times (Hao et al., Algorithm 2)."""
    step = jax.checkpoint(lambda values, _: (backup(values), None), prevent_cse=False)
    return jax.lax.scan(step, values, length=num_steps)[0]


def iterate_until_converged(backup: Backup, values: Array, max_steps: Array | int) -> Array:
    """Apply `backup` until nothing changes. `max_steps` may be traced. It has no gradient."""

    def run_steps(state: tuple[Array, Array]) -> tuple[Array, Array]:
        remaining_steps, values = state
        num_steps = jnp.minimum(remaining_steps, _STEPS_PER_CONVERGENCE_CHECK - 1)
        # Consecutive iterates are compared, so that a cycle is not mistaken for a fixed point.
        previous, current = jax.lax.fori_loop(
            0, num_steps, lambda _, pair: (pair[1], backup(pair[1])), (values, values)
        )
        return jnp.where(jnp.all(previous == current), 0, remaining_steps - num_steps), current

    initial_state: tuple[Array, Array] = jnp.int32(max_steps), values
    return jax.lax.while_loop(lambda state: state[0] > 0, run_steps, initial_state)[1]


def sum_matrix_powers(
    matrix: Float[Array, "... d d"], reward: Float[Array, "... d"], num_steps: Array | int
) -> Float[Array, "... d"]:
    """Compute (I + M + ... + M^(n - 1)) r in log(n) products (Hao et al., A.2). n may be traced."""
    chex.assert_shape(matrix, (*reward.shape, reward.shape[-1]))

    def add_bit(state: tuple[Array, ...], bit: Array) -> tuple[tuple[Array, ...], None]:
        power, partial_sum, total = state
        higher_bits = jnp.int32(num_steps) >> bit
        total = jnp.where(higher_bits & 1 == 1, partial_sum + multiply_vector(power, total), total)
        return (*_square_if(higher_bits > 1, power, partial_sum), total), None

    is_static = isinstance(num_steps, int)
    bits = jnp.arange(int(num_steps).bit_length() if is_static else 31, dtype=jnp.int32)
    # Unrolling makes the conditions constant; an accelerator would synchronize on each one.
    unroll = is_static and not get_device_profile().is_cpu
    initial_state: tuple[Array, ...] = matrix, reward, jnp.zeros_like(reward)
    return jax.lax.scan(add_bit, initial_state, bits, unroll=unroll)[0][2]


def sum_neumann_series(
    matrix: Float[Array, "... d d"], reward: Float[Array, "... d"]
) -> Float[Array, "... d"]:
    """Compute `sum_matrix_powers` over all steps, or NaN where the series does not converge."""
    chex.assert_shape(matrix, (*reward.shape, reward.shape[-1]))
    precision = jnp.finfo(reward.dtype)

    def has_converged(power: Array, total: Array) -> Array:
        tail = jnp.maximum(abs(multiply_vector(power, total)), abs(multiply_vector(power, reward)))
        return tail.max(-1) <= 8 * precision.eps * jnp.abs(total).max(-1)

    def double_steps(state: tuple[Array, Array], _: None) -> tuple[tuple[Array, Array], None]:
        is_active = ~has_converged(*state) & jnp.isfinite(state[1]).all(-1)
        return _square_if(jnp.any(is_active), *state), None

    # Beyond 1 / (16 eps) steps, rounding alone would make a divergent series appear to converge.
    power, total = jax.lax.scan(double_steps, (matrix, reward), length=precision.nmant - 4)[0]
    is_converged = has_converged(power, total) & jnp.isfinite(total).all(-1)
    return jnp.where(is_converged[..., None], total, jnp.nan)


def estimate_log_spectral_radius(matrix: Float[Array, "d d"]) -> Float[Array, ""]:
    """Estimate it by repeated squaring, since accelerators have no `eigvals`."""

    def square(state: tuple[Array, Array], _: None) -> tuple[tuple[Array, Array], Array]:
        power, log_norm = matmul(state[0], state[0]), state[1]
        norm = jnp.maximum(abs(power).max(), float(jnp.finfo(power.dtype).tiny) ** 0.5)
        return (power / norm, 2 * log_norm + jnp.log(norm)), log_norm + jnp.log(norm)

    # The last output is the log growth from the power 2**11 to the power 2**12.
    initial_state: tuple[Array, Array] = matrix, jnp.zeros((), matrix.dtype)
    return jax.lax.scan(square, initial_state, length=12)[1][-1] / 2**11


def multiply_vector(
    matrix: Float[Array, "... m n"], vector: Float[Array, "... n"]
) -> Float[jax.Array, "... m"]:
    return matmul(matrix, vector[..., None])[..., 0]


def _square_if(condition: Array, power: Array, total: Array) -> tuple[Array, Array]:
    """Double the number of steps that `power` and `total` cover, if `condition` is true."""
    return jax.lax.cond(
        condition,
        lambda: (matmul(power, power), total + multiply_vector(power, total)),
        lambda: (power, total),
    )

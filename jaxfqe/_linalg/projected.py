"""The projected Bellman operator of a linear fit: from moments to coefficients and a value."""

from __future__ import annotations

import dataclasses
import math
from typing import NamedTuple

import chex
import jax
import jax.numpy as jnp
from jaxtyping import Float

from jaxfqe._core.devices import get_device_profile
from jaxfqe._core.pytree import pytree, static
from jaxfqe._core.typing import Array
from jaxfqe._linalg.bellman import (
    Method,
    estimate_log_spectral_radius,
    is_plug_in_faster,
    iterate_backup,
    sum_matrix_powers,
    sum_neumann_series,
)
from jaxfqe._linalg.dense import solve_cholesky, solve_richardson

_CACHE_ELEMENTS = 1 << 17
_DENSE_ENTRY_COST = 0.8  # in a backup, relative to an entry of a sparse matrix
_MIN_BACKUPS_PER_SQUARING = 3  # the time of one squaring, however small the matrix is


class Moments(NamedTuple):
    """The sufficient statistics of B linear fits. They are additive over episodes."""

    gram: Float[Array, "B D D"]  # sum of outer(features, features)
    cross: Float[Array, "B D+1 D"]  # sum of outer([next features, reward / reward_scale], features)
    initial_features: Float[Array, "B D"]  # sum over the initial states
    initial_mass: Float[Array, " B"]  # their total weight


class Solution(NamedTuple):
    """One fit."""

    operator: Float[Array, "D+1 D"]
    coefficients: Float[Array, " D"]  # of Q with the whole horizon ahead
    next_coefficients: Float[Array, " D"]  # with one step fewer


@pytree
class BellmanSolver:
    """Solves linear FQE in a basis in which the Gram matrix is close to the identity.

    An operator [D + 1, D] maps `[discount * coefficients, reward_scale]` to the coefficients with
    one more step ahead.
    """

    penalty: Float[Array, "D D"]  # added to the Gram matrix
    damping: Float[Array, ""]  # as for `solve_cholesky`
    reward_scale: Float[Array, ""]  # makes the reward's row of an operator as large as the others
    reference: Float[Array, "D+1 D"]  # the estimate's operator, from which replicates start
    discount: Float[Array, ""]
    horizon: int | None = static()
    method: Method | None = static()

    def fit_reference(self, moments: Moments) -> BellmanSolver:
        """Return this solver with the operator of one replicate's `moments` as its reference."""
        solver, moments = jax.lax.stop_gradient((self, moments))
        return dataclasses.replace(self, reference=solver.solve_operator(moments)[0])

    def solve_operator(self, moments: Moments) -> Float[Array, "B D+1 D"]:
        gram = moments.gram + self.penalty[None]
        return solve_cholesky(gram, moments.cross, self.reference, self.damping)

    def solve(self, moments: Moments) -> tuple[Float[Array, ""], Solution]:
        """Return the value, which is differentiable, and the fit of one replicate's `moments`."""
        chex.assert_shape(moments.cross, (1, *self.reference.shape))
        operator = self.solve_operator(moments)
        next_coefficients = self.compute_coefficients(operator, self.horizon and self.horizon - 1)
        coefficients = self._apply_backup(operator, next_coefficients)
        solution = Solution(operator[0], coefficients[0], next_coefficients[0])
        return _compute_values(moments, coefficients)[0], solution

    def solve_batch(self, moments: Moments) -> Float[Array, " B"]:
        """Return the values of replicates that are close to the reference."""
        chex.assert_shape(moments.cross, (None, *self.reference.shape))

        def refit(block: tuple[Array, Array]) -> Array:
            gram, cross = block[0] + self.penalty[None], block[1]
            operator = solve_richardson(gram, cross, self.reference, self.damping)
            return self.compute_coefficients(operator, self.horizon)

        # Moments are summed fastest in large batches, but a CPU solves faster within its cache.
        block_size = batch_size = len(moments.gram)
        if get_device_profile().is_cpu:
            max_size = 1 << (_CACHE_ELEMENTS // self.reference.size).bit_length()
            block_size = math.gcd(batch_size, max_size)
        blocks = tuple(x.reshape(-1, block_size, *x.shape[1:]) for x in moments[:2])
        return _compute_values(moments, jax.lax.map(refit, blocks).reshape(batch_size, -1))

    def compute_coefficients(
        self, operator: Float[Array, "B D+1 D"], num_steps: int | None
    ) -> Float[Array, "B D"]:
        """Return the coefficients of Q with `num_steps` ahead; None means until termination."""
        reward = self.reward_scale * operator[:, -1]
        if num_steps is not None and not self._uses_plug_in(len(operator), num_steps):
            return iterate_backup(lambda x: self._apply_backup(operator, x), 0 * reward, num_steps)
        matrix = self.discount * operator[:, :-1].swapaxes(1, 2)
        if num_steps is None:
            return sum_neumann_series(matrix, reward)
        return sum_matrix_powers(matrix, reward, num_steps)

    def estimate_log_growth(self, operator: Float[Array, "D+1 D"]) -> Float[Array, ""]:
        """Estimate the log of the factor, at least 1, by which a backup amplifies an error."""
        return jnp.maximum(estimate_log_spectral_radius(self.discount * operator[:-1]), 0)

    def _apply_backup(self, operator: Array, coefficients: Array) -> Array:
        scale = jnp.full_like(coefficients[:, :1], self.reward_scale)
        inputs = jnp.concatenate([self.discount * coefficients, scale], 1)
        return (inputs[..., None] * operator).sum(1)  # on a CPU, 5x faster than `matmul`

    def _uses_plug_in(self, batch_size: int, num_steps: int) -> bool:
        if self.method is not None:
            return self.method == "plug_in"
        size = len(self.penalty)
        is_long = num_steps > _MIN_BACKUPS_PER_SQUARING * math.log2(num_steps + 1)
        backup_cost = _DENSE_ENTRY_COST * size**2
        return is_long and is_plug_in_faster(size, backup_cost, num_steps, batch_size)


def _compute_values(moments: Moments, coefficients: Float[Array, "B D"]) -> Float[Array, " B"]:
    return (moments.initial_features / moments.initial_mass[:, None] * coefficients).sum(1)

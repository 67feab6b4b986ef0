"""Regularized least squares with dense Gram matrices, for many replicates at once."""

from __future__ import annotations

from collections.abc import Callable
from typing import NamedTuple

import chex
import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Float

from jaxfqe._core.arrays import matmul
from jaxfqe._core.typing import Array

type Solver = Callable[[Float[Array, "k A B"]], Float[Array, "k A B"]]

_MAX_ITERATIONS = 6  # more would cost as much as a factorization


class DenseGram(NamedTuple):
    """The Gram matrices of A blocks of k features in B replicates."""

    entries: Float[Array, "k k A B"]

    @property
    def diagonal(self) -> Float[Array, "k A B"]:
        return self.entries[np.diag_indices(len(self.entries))]

    def factorize(self, shift: Float[Array, "k A B"]) -> Solver:
        """Return a solver for the matrices with `shift` added to their diagonals."""
        factors = _map_matrices(_compute_cholesky, self._stack_shifted(shift))

        def solve(vectors: Array) -> Array:
            solutions = _map_matrices(_solve_factored, factors, vectors.reshape(len(vectors), -1).T)
            return solutions.T.reshape(vectors.shape)

        return solve

    def invert(self, shift: Float[Array, "k A B"]) -> DenseGram:
        """Invert the matrices with `shift` added to their diagonals."""
        identity = jnp.eye(len(shift), dtype=shift.dtype)
        inverses = _map_matrices(
            lambda matrix: _solve_factored(_compute_cholesky(matrix), identity),
            self._stack_shifted(shift),
        )
        return DenseGram(inverses.T.reshape(self.entries.shape))

    def _stack_shifted(self, shift: Array) -> Float[Array, "A*B k k"]:
        chex.assert_shape(shift, self.entries.shape[1:])
        size = len(shift)
        diagonals = jnp.where(np.eye(size, dtype=bool)[:, :, None, None], shift[None], 0)
        return (self.entries + diagonals).reshape(size, size, -1).T


def solve_cholesky(
    gram: Float[Array, "B D D"],
    cross: Float[Array, "B m D"],
    reference: Float[Array, "m D"],
    damping: Float[Array, ""],
) -> Float[Array, "B m D"]:
    """Solve X `gram` = `cross`. X keeps to `reference` where `gram` is far below `damping`."""
    chex.assert_shape(cross, (len(gram), *reference.shape))
    identity = jnp.eye(gram.shape[-1], dtype=gram.dtype)

    def invert(matrix: Array) -> Array:
        factor = _compute_cholesky(matrix + damping * identity)
        root = jax.scipy.linalg.solve_triangular(factor, identity, lower=True)
        return matmul(root.T, root)

    inverse = _map_matrices(invert, gram)
    update = matmul(cross - matmul(reference[None], gram), inverse)

    def refine_update() -> Array:
        """Take two more steps, each of which leaves a residual of `damping` times itself."""
        return update + damping * matmul(update + damping * matmul(update, inverse), inverse)

    return reference[None] + jax.lax.cond(damping > 0, refine_update, lambda: update)


class _RichardsonState(NamedTuple):
    iteration: Array
    solution: Float[Array, "B m D"]
    squared_norm: Float[Array, " B"]  # of the last residual
    rate: Float[Array, " B"]  # its ratio to the previous one


def solve_richardson(
    gram: Float[Array, "B D D"],
    cross: Float[Array, "B m D"],
    reference: Float[Array, "m D"],
    damping: Float[Array, ""],
) -> Float[Array, "B m D"]:
    """Compute `solve_cholesky` by Richardson iteration, unless that converges too slowly.

    It takes only a few products if `gram` is close to the identity.
    """
    tolerance = (32 * jnp.finfo(gram.dtype).eps) ** 2 * reference.size

    def iterate(state: _RichardsonState) -> _RichardsonState:
        residual = cross - matmul(state.solution, gram)
        squared_norm = (residual**2).sum((1, 2))
        rate = jnp.where(squared_norm > 0, squared_norm / state.squared_norm, 0)
        return _RichardsonState(state.iteration + 1, state.solution + residual, squared_norm, rate)

    def is_accurate(squared_norm: Array, rate: Array) -> Array:
        return (squared_norm <= tolerance / 64) | (squared_norm * rate <= tolerance) & (rate < 0.25)

    def should_continue(state: _RichardsonState) -> Array:
        iteration, _, squared_norm, rate = state
        final_norm = squared_norm * rate ** (_MAX_ITERATIONS - iteration).astype(rate.dtype)
        has_converged = is_accurate(squared_norm, rate)
        will_converge = (has_converged | is_accurate(final_norm, rate)).all()
        return (iteration < 2) | (
            iteration < _MAX_ITERATIONS
        ) & will_converge & ~has_converged.all()

    ones = jnp.ones(len(gram), gram.dtype)
    state = _RichardsonState(jnp.int32(0), jnp.broadcast_to(reference, cross.shape), ones, ones)
    state = jax.lax.while_loop(should_continue, iterate, state)
    return jax.lax.cond(
        is_accurate(state.squared_norm, state.rate).all(),
        lambda: state.solution,
        lambda: solve_cholesky(gram, cross, reference, damping),
    )


def _map_matrices(function: Callable[..., Array], *stacks: Array) -> Array:
    """Apply `vmap`, or a loop on a CPU, where batched LAPACK calls from threads can deadlock."""
    return jax.lax.platform_dependent(
        *stacks,
        cpu=lambda *arrays: jax.lax.map(lambda items: function(*items), arrays),
        default=jax.vmap(function),
    )


def _compute_cholesky(matrix: Array) -> Array:
    return jnp.linalg.cholesky(matrix, symmetrize_input=False)


def _solve_factored(factor: Array, right_side: Array) -> Array:
    return jax.scipy.linalg.cho_solve((factor, True), right_side)

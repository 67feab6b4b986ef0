"""One step's regression of targets on features, for B replicates at once."""

from __future__ import annotations

from collections.abc import Callable
from typing import NamedTuple

import chex
import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Float, Int

from jaxfqe._core.arrays import as_float, matmul, safe_divide
from jaxfqe._core.pytree import pytree, static
from jaxfqe._core.typing import Array
from jaxfqe._linalg.banded import shift_rows
from jaxfqe.features.splines import SplineBasis
from jaxfqe.models.linear.per_step.designs import DenseGram, Gram, StepDesign, build_design
from jaxfqe.models.linear.per_step.layout import RegressionRows, StateInputs
from jaxfqe.models.task import to_weight_units


class StepFit(NamedTuple):
    """Q at one step: an intercept plus a linear function of the features in the action's block."""

    basis: SplineBasis | None
    intercept: Float[Array, " B"]
    coefficients: Float[Array, "k A+1 B"]  # the last block serves all further action ids

    def compute_values(self, states: StateInputs) -> Float[Array, "n B"]:
        """Return the target policy's value of `states`."""
        inputs, probability = states.flatten()
        values = build_design(self.basis, inputs).predict_mixture(self.coefficients, probability)
        values += probability.sum(1, keepdims=True) * self.intercept[None]
        return values.reshape(len(states.probability), -1, values.shape[1]).sum(1)


class RegressionResult(NamedTuple):
    """A `StepFit`, with the design and Gram matrices of its rows."""

    fit: StepFit
    design: StepDesign
    gram: Gram

    def compute_residuals(
        self, block: Int[Array, " n"], targets: Float[Array, "n B"]
    ) -> Float[Array, "n B"]:
        predictions = self.design.predict(self.fit.coefficients[:, :-1], block)
        return targets - self.fit.intercept[None] - predictions


@pytree
class Regression:
    """Regularized least squares in each of `num_blocks` blocks.

    With `pooling`, a block shrinks toward the fit of all blocks together, and that toward the mean
    target; `ridge` is the number of transitions below which the shrinkage dominates. Without it,
    this is ridge regression, which shrinks toward 0.
    """

    ridge: Float[Array, ""]
    num_blocks: int = static()
    pooling: bool = static()

    @classmethod
    def from_ridge(
        cls, ridge: float | None, pooling_count: float, num_blocks: int, weights: Array
    ) -> Regression:
        """Return ridge regression, or pooling below `pooling_count` transitions if it is None."""
        if ridge is None:
            return cls(to_weight_units(pooling_count, weights), num_blocks, True)
        return cls(as_float(ridge), num_blocks, False)

    def build_zero_fit(
        self, basis: SplineBasis | None, inputs: Float[Array, "n p"], batch_size: int
    ) -> StepFit:
        """Return Q = 0, in the shapes of a fit to `inputs`."""
        size = inputs.shape[1] if basis is None else jax.eval_shape(basis.__call__, inputs[0]).size
        zeros = jnp.zeros((size, self.num_blocks + 1, batch_size), inputs.dtype)
        return StepFit(basis, zeros[0, 0], zeros)

    def fit(
        self,
        basis: SplineBasis | None,
        rows: RegressionRows,
        weights: Float[Array, "n B"],
        targets: Float[Array, "n B"],
    ) -> RegressionResult:
        chex.assert_equal_shape([weights, targets])
        design, block = build_design(basis, rows.inputs), rows.block
        gram = design.compute_gram(block, self.num_blocks, weights)
        intercept = self._fit_intercept(weights, targets)
        has_pooled_block = self.pooling and self.num_blocks > 1

        def append_pooled_block(blocks: Array) -> Array:
            total = [blocks.sum(-2, keepdims=True)] if has_pooled_block else []
            return jnp.concatenate([blocks, *total], -2)

        def multiply_gram(coefficients: Array) -> Array:
            """Multiply through the rows, where the derivative in their weights is cheap."""
            terms = [(coefficients[:, : self.num_blocks], block)]
            terms += [(coefficients[:, -1:], 0 * block)] if has_pooled_block else []
            sums = [design.project(b, c.shape[1], weights * design.predict(c, b)) for c, b in terms]
            return jnp.concatenate(sums, 1)

        moments = design.project(block, self.num_blocks, weights * (targets - intercept[None]))
        all_grams = type(gram)(append_pooled_block(jax.lax.stop_gradient(gram.entries)))
        coefficients = self._solve(all_grams, multiply_gram, append_pooled_block(moments))
        if not has_pooled_block:
            fallback = coefficients[:, :1] if self.pooling else jnp.zeros_like(coefficients[:, :1])
            coefficients = jnp.concatenate([coefficients, fallback], 1)
        return RegressionResult(StepFit(basis, intercept, coefficients), design, gram)

    def compute_shift(self, gram: Gram) -> Float[Array, "k A B"]:
        """Return what the ridge adds to the diagonal of `gram`."""
        diagonal = jax.lax.stop_gradient(gram.diagonal)
        if self.pooling:  # rounding in a large Gram matrix can outweigh the ridge
            # It is worst in a dense one of repeated rows, whose errors all have one sign.
            margin = 1024 if isinstance(gram, DenseGram) else 64
            return self.ridge + margin * jnp.finfo(diagonal.dtype).eps * diagonal
        # A feature that is 0 on all rows gets the coefficient 0, even without a ridge.
        return self.ridge + ((diagonal == 0) & (self.ridge == 0)).astype(diagonal.dtype)

    def _fit_intercept(self, weights: Array, targets: Array) -> Float[Array, " B"]:
        if not self.pooling:
            return jnp.zeros_like(targets[0])
        ones = jnp.ones(len(weights), weights.dtype)  # XLA multiplies faster than it sums columns
        return safe_divide(matmul(ones, weights * targets), matmul(ones, weights))

    def _solve(self, gram: Gram, multiply_gram: Callable[[Array], Array], moments: Array) -> Array:
        """Iterate ridge fits that shrink toward the previous one, in their own or the pooled block.

        Where there is data, a second fit squares the ridge's bias. Where there is none, the
        coefficients keep their previous values.
        """
        shift = self.compute_shift(gram)
        solve = gram.factorize(shift)
        num_fits = (2 if self.num_blocks == 1 else 4) if self.pooling else 1
        uses_pooled_prior = np.arange(num_fits) == 2

        def compute_prior_term(previous: Array, is_pooled: Array) -> Array:
            return shift * jnp.where(is_pooled, previous[:, -1:], previous)

        def refit(previous: Array, inputs: tuple[Array, Array]) -> tuple[Array, Array]:
            coefficients = solve(inputs[0] + compute_prior_term(previous, inputs[1]))
            return coefficients, coefficients

        def solve_fits(moments: Array) -> Array:
            zeros: Array = jnp.zeros_like(shift)
            return jax.lax.scan(refit, zeros, (moments, uses_pooled_prior))[1]

        def compute_moments(fits: Array) -> Array:
            products = jax.vmap(lambda fit: multiply_gram(fit) + shift * fit)(fits)
            return products - jax.vmap(compute_prior_term)(shift_rows(fits, 1), uses_pooled_prior)

        return jax.lax.custom_linear_solve(
            compute_moments,
            jnp.broadcast_to(moments, (num_fits, *moments.shape)),
            lambda _, right_side: solve_fits(right_side),
            lambda _, right_side: jax.vjp(solve_fits, right_side)[1](right_side)[0],
        )[-1]

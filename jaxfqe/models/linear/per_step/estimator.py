"""FQE with one regression per step (Wang et al., (5) and (6)), as a function of episode weights."""

from __future__ import annotations

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Float

from jaxfqe._core.arrays import namespace, safe_divide, take
from jaxfqe._core.executor import CostEstimate
from jaxfqe._core.pytree import pytree
from jaxfqe._core.typing import Array, PyTree
from jaxfqe.episodes import Episodes
from jaxfqe.features.splines import ORDER, SplineBasis
from jaxfqe.models.base import Estimator, FitResult
from jaxfqe.models.checks import Residuals, scatter_residuals
from jaxfqe.models.linear.per_step.designs import build_design, is_banded
from jaxfqe.models.linear.per_step.diagnostics import (
    RowStatistics,
    compute_diagnostics,
    compute_support,
    invert_gram,
)
from jaxfqe.models.linear.per_step.layout import (
    LengthBucket,
    RegressionRows,
    StateInputs,
    scan_backward,
)
from jaxfqe.models.linear.per_step.regression import Regression, StepFit
from jaxfqe.models.task import Starts

_MAX_NEGLIGIBLE_ELEMENTS = 1 << 16  # in the features of all rows


@pytree
class PerStepEstimator(Estimator):
    """Its `parameters` are a `StepFit` [T, ...], whose intercept is inf at steps without data."""

    buckets: tuple[LengthBucket, ...]
    bases: tuple[SplineBasis | None, ...]  # [T, ...] for each bucket; None if inputs are features
    regression: Regression
    initial_states: StateInputs
    starts: Starts
    discount: Float[Array, ""]
    horizon: Float[Array, ""]  # only the diagnostics read it, so it does not select the program

    @property
    def cost(self) -> CostEstimate:
        size = jax.eval_shape(lambda: self._build_zero_fit(1).coefficients).shape[0]
        nonzeros_per_row = ORDER if is_banded(self.bases[0]) else size
        next_states = self.buckets[0].rows.next_state
        row_elements = max(next_states.probability[0].size, self.initial_states.probability.size)
        gram_elements = (self.regression.num_blocks + 1) * nonzeros_per_row * size
        num_rows = sum(bucket.is_valid.size for bucket in self.buckets)
        return CostEstimate(
            8 * row_elements + 4 * gram_elements,
            is_negligible=num_rows * nonzeros_per_row < _MAX_NEGLIGIBLE_ELEMENTS,
        )

    def solve(self, weights: Float[Array, " K"]) -> Float[Array, ""]:
        return self.solve_batch(weights[None])[0]

    def solve_batch(self, tally: Float[Array, "B K"]) -> Float[Array, " B"]:
        def fit_step(
            next_fit: StepFit, rows: RegressionRows, weights: Array, basis: SplineBasis | None
        ) -> tuple[StepFit, None]:
            targets = self.compute_targets(next_fit, rows)
            return self.regression.fit(basis, rows, weights, targets).fit, None

        zero_fit = self._build_zero_fit(len(tally))
        first_fit, _ = scan_backward(fit_step, zero_fit, self.buckets, tally.T, self.bases)
        return self._compute_values(first_fit, tally)

    def analyze(self, weights: Float[Array, " K"]) -> FitResult:
        perturbations = [jnp.zeros_like(bucket.rows.reward) for bucket in self.buckets]
        (value, (initial_support, outputs)), (influence, occupancies) = jax.value_and_grad(
            self._solve_with_statistics, (0, 1), has_aux=True
        )(weights, perturbations)
        fits, statistics = zip(*outputs, strict=True)
        arguments = self.starts.shares(weights), initial_support, statistics, occupancies
        diagnostics = compute_diagnostics(
            *jax.lax.stop_gradient((*arguments, self.discount, self.horizon))
        )
        fit = jax.tree.map(lambda *buckets: jnp.concatenate(buckets), *fits)
        has_data = jnp.concatenate([bucket.weight.any(1) for bucket in statistics])
        intercept = jnp.where(has_data[:, None], fit.intercept, jnp.inf)
        residuals = [
            (bucket.residual, safe_divide(occupancy, bucket.weight))
            for bucket, occupancy in zip(statistics, occupancies, strict=True)
        ]
        fit = fit._replace(intercept=intercept)
        return FitResult(value, influence, diagnostics, fit, residuals=residuals)

    def get_residuals(self, data: Episodes, residuals: list[tuple[Array, Array]]) -> Residuals:
        buckets, first_step = [], 0
        for bucket, values in zip(self.buckets, residuals, strict=True):
            step = np.arange(first_step, first_step + len(bucket.is_valid), dtype=np.int32)
            row = take(data.start, bucket.episode)[None] + step[:, None]
            buckets.append([array.ravel() for array in (row, bucket.is_valid, *values)])
            first_step += len(step)
        arrays = (namespace(parts).concatenate(parts) for parts in zip(*buckets, strict=True))
        return scatter_residuals(data, *arrays)

    def compute_targets(self, next_fit: StepFit, rows: RegressionRows) -> Float[Array, "n B"]:
        return rows.reward[:, None] + self.discount * next_fit.compute_values(rows.next_state)

    def _solve_with_statistics(
        self, weights: Array, reward_perturbations: list[Float[Array, "T n"]]
    ) -> tuple[Array, PyTree]:
        """Return the value, the initial states' support, and each step's fit and statistics."""

        def fit_step(carry: PyTree, rows: RegressionRows, weights: Array, inputs: PyTree) -> PyTree:
            (next_fit, next_inverse_gram), (basis, perturbation) = carry, inputs
            next_value = next_fit.compute_values(rows.next_state)
            targets = (rows.reward + perturbation)[:, None] + self.discount * next_value
            result = self.regression.fit(basis, rows, weights, targets)
            statistics = RowStatistics(
                weights[:, 0],
                next_value[:, 0],
                result.compute_residuals(rows.block, targets)[:, 0],
                compute_support(next_fit.basis, next_inverse_gram, rows.next_state),
            )
            return (result.fit, invert_gram(result.gram)), (result.fit, statistics)

        zero_fit, rows = self._build_zero_fit(1), take(self.buckets[0].rows, 0)
        gram = jax.eval_shape(
            lambda: build_design(zero_fit.basis, rows.inputs).compute_gram(
                rows.block, self.regression.num_blocks, rows.reward[:, None]
            )
        )
        carry = zero_fit, jax.tree.map(lambda leaf: jnp.full_like(leaf, jnp.inf), gram)
        inputs = list(zip(self.bases, reward_perturbations, strict=True))
        (first_fit, inverse_gram), outputs = scan_backward(
            fit_step, carry, self.buckets, weights[:, None], inputs
        )
        initial_support = compute_support(first_fit.basis, inverse_gram, self.initial_states)
        return self._compute_values(first_fit, weights[None])[0], (initial_support, outputs)

    def _build_zero_fit(self, batch_size: int) -> StepFit:
        basis, inputs = take((self.bases[0], self.buckets[0].rows.inputs), 0)
        return self.regression.build_zero_fit(basis, inputs, batch_size)

    def _compute_values(
        self, first_fit: StepFit, weights: Float[Array, "B K"]
    ) -> Float[Array, " B"]:
        probability = jnp.atleast_2d(self.starts.shares(weights))
        return (first_fit.compute_values(self.initial_states).T * probability).sum(1)

"""Cross-fitting: two networks, each trained on one fold of the episodes and corrected on the other.

Features that are trained on a log fit some of its noise, which biases a fit to that log in a way
that replicates cannot show. A fit to the held-out fold alone has no such bias, but less support.
So both fits use the whole log, with a first-order correction toward their held-out folds.
"""

from __future__ import annotations

import dataclasses
from collections.abc import Callable, Sequence
from typing import Any

import chex
import jax
import jax.numpy as jnp
from jaxtyping import Bool, Float, Int

from jaxfqe._core.arrays import as_array, matmul, take
from jaxfqe._core.compat import is_eager
from jaxfqe._core.executor import CostEstimate
from jaxfqe._core.jit_cache import jit
from jaxfqe._core.pytree import pytree, static
from jaxfqe._core.threads import create_thread_pool
from jaxfqe._core.typing import Array, PyTree
from jaxfqe.episodes import Episodes
from jaxfqe.models.base import Estimator, FitResult, QFunction
from jaxfqe.models.checks import Residuals, scatter_residuals
from jaxfqe.models.neural.estimator import LastLayerEstimator
from jaxfqe.models.neural.sampling import hash_fibonacci

_MIN_FOLD_FRACTION = 0.25  # of the weighted transitions


@jit
def assign_folds(weights: Float[Array, " K"], length: Int[Array, " K"]) -> Bool[jax.Array, "2 K"]:
    """Mask the training episodes of each network. Both get all if one fold would be too small."""
    chex.assert_equal_shape([weights, length])
    is_second = hash_fibonacci(jnp.cumsum(weights > 0), 1) == 0
    folds = jnp.stack([~is_second, is_second])
    weighted_length = weights * length.astype(weights.dtype)
    fold_sizes = jnp.where(folds, weighted_length[None], 0).sum(1)
    return folds | (fold_sizes.min() < _MIN_FOLD_FRACTION * weighted_length.sum())


def map_concurrently[Result](
    function: Callable[..., Result], arguments: Sequence[tuple[PyTree, ...]], use_scan: bool = False
) -> list[Result]:
    """Call `function` on each tuple of `arguments`, in threads if the calls are eager.

    Under a trace, `use_scan` compiles one loop instead of one copy per call.
    """
    if is_eager(arguments):
        with create_thread_pool(len(arguments)) as pool:
            return list(pool.map(lambda args: jax.block_until_ready(function(*args)), arguments))
    if not use_scan:
        return [function(*args) for args in arguments]
    results = jax.lax.map(lambda args: function(*args), _stack_trees(arguments))
    return [take(results, index) for index in range(len(arguments))]


@pytree
class CrossFittedEstimator(Estimator):
    """The mean of two fits, plus the correction toward their held-out folds."""

    fits: LastLayerEstimator  # both, along a leading axis of every array
    episode_corrections: Float[Array, " K"]  # their weighted mean is the correction
    fit_cost: CostEstimate = static()

    @classmethod
    def from_fits(
        cls,
        fits: Sequence[LastLayerEstimator],
        folds: Bool[Array, "2 K"],
        weights: Float[Array, " K"],
    ) -> CrossFittedEstimator:
        stacked = _stack_trees(fits)
        corrections = _compute_corrections(*jax.lax.stop_gradient((stacked.linear, folds, weights)))
        return cls(stacked, corrections, fits[0].cost)

    @property
    def cost(self) -> CostEstimate:
        return self.fit_cost

    def solve(self, weights: Float[Array, " K"]) -> Float[Array, ""]:
        values = jax.lax.map(lambda fit: fit.solve(weights), self.fits)
        return values.mean() + self._compute_correction(weights)

    def solve_batch(self, tally: Float[Array, "B K"]) -> Float[Array, " B"]:
        values = jax.lax.map(lambda fit: fit.solve_batch(tally), self.fits)
        return values.mean(0) + self._compute_correction(tally)

    def analyze(self, weights: Float[Array, " K"]) -> FitResult:
        results = jax.lax.map(lambda fit: fit.analyze(weights), self.fits)
        correction, gradient = jax.value_and_grad(self._compute_correction)(weights)
        worst_diagnostics = dataclasses.replace(
            jax.tree.map(jnp.max, results.diagnostics),
            effective_sample_size=results.diagnostics.effective_sample_size.min(),
            converged=results.diagnostics.converged.all(),
        )
        return FitResult(
            results.value.mean() + correction,
            results.influence.mean(0) + gradient,
            worst_diagnostics,
            CrossFittedQ(results.parameters, correction),
            results.status[0] | results.status[1],
            jax.tree.map(lambda leaf: leaf.mean(0), results.residuals),
        )

    def get_residuals(self, data: Episodes, residuals: tuple[Array, Array]) -> Residuals:
        linear: Any = self.fits.linear
        index = linear.batch.design.index  # the same for both fits
        row, is_valid = (as_array(array)[0] for array in (index.row, index.is_valid))
        # Training has fitted these rows, so they cannot test the network's capacity.
        return scatter_residuals(data, row, is_valid, *residuals)._replace(is_saturated=True)

    def _compute_correction(self, weights: Float[Array, "*batch K"]) -> Float[Array, "*batch"]:
        return matmul(weights, self.episode_corrections) / weights.sum(-1)


@pytree
class CrossFittedQ:
    """The mean of two Q-functions, plus the correction of their value."""

    members: QFunction  # both, along a leading axis of every array
    correction: Float[Array, ""]

    def __call__(self, observation: PyTree, action: Array, step: Array | int = 0) -> Array:
        """Evaluate Q as `QFunction` specifies. All steps are pooled, so `step` is ignored."""
        return jax.vmap(lambda q: q(observation, action))(self.members).mean(0) + self.correction


@jit
def _stack_trees(trees: Sequence[PyTree]) -> PyTree:
    return jax.tree.map(lambda *leaves: jnp.stack(leaves), *trees)


@jit
def _compute_corrections(
    fits: Estimator, folds: Bool[Array, "2 K"], weights: Float[Array, " K"]
) -> Float[jax.Array, " K"]:
    """Compute each episode's influence on the fit that holds it out, minus its mean influence."""
    influences = jax.lax.map(lambda fit: jax.grad(fit.solve)(weights), fits)
    signs = folds[::-1].astype(weights.dtype) - folds.astype(weights.dtype)
    return jnp.where(weights > 0, weights.sum() * (signs * influences).mean(0), 0)

"""The estimate of one trained network, as a function of episode weights."""

from __future__ import annotations

import dataclasses

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Bool, Float

from jaxfqe._core.arrays import matmul
from jaxfqe._core.devices import get_device_profile
from jaxfqe._core.executor import CostEstimate
from jaxfqe._core.pytree import pytree
from jaxfqe._core.typing import Array
from jaxfqe.models.base import Estimator, FitResult
from jaxfqe.models.linear import LinearQ
from jaxfqe.models.neural.last_layer import fit_coefficients
from jaxfqe.models.neural.training import (
    RegressionDataset,
    Trainer,
    TrainingLoopState,
    TrainState,
)
from jaxfqe.models.support import SupportDiagnostics
from jaxfqe.models.transitions import TransitionBatch

_REFIT_UPDATE_SCALES = (8.0, 2.0)  # one per round, relative to the final scale of the training
_REFIT_CPU_BATCH_SIZE = 4


@pytree
class LastLayerEstimator(Estimator):
    """Linear FQE on the trained network's features. Replicates refit only its coefficients."""

    linear: Estimator
    q: LinearQ  # with placeholder coefficients
    has_converged: Bool[Array, ""]
    support: SupportDiagnostics  # from counts, since smooth features hide missing data

    @property
    def cost(self) -> CostEstimate:
        return self.linear.cost

    def solve(self, weights: Float[Array, " K"]) -> Float[Array, ""]:
        return self.linear.solve(weights)

    def solve_batch(self, tally: Float[Array, "B K"]) -> Float[Array, " B"]:
        # Each policy has its own features, so policies share no statistics.
        return self.linear.solve_batch(self.linear.tally(tally))

    def analyze(self, weights: Float[Array, " K"]) -> FitResult:
        fit = self.linear.analyze(weights)
        support = self.support.merge(SupportDiagnostics.from_diagnostics(fit.diagnostics))
        diagnostics = dataclasses.replace(
            fit.diagnostics, converged=self.has_converged, **support.as_diagnostics()
        )
        q = dataclasses.replace(self.q, coefficients=fit.parameters)
        return fit._replace(diagnostics=diagnostics, parameters=q)


@pytree
class NetworkEstimator(LastLayerEstimator):
    """The same fit, whose replicates continue to train all layers under their own weights."""

    trainer: Trainer  # with the transitions of one fold
    loop_state: TrainingLoopState
    batch: TransitionBatch  # of the whole log

    @property
    def cost(self) -> CostEstimate:
        sizes = [np.size(leaf) for leaf in jax.tree.leaves((self.loop_state, self.batch))]
        return CostEstimate(4 * sum(sizes), _REFIT_CPU_BATCH_SIZE)

    def solve(self, weights: Float[Array, " K"]) -> Float[Array, ""]:
        return self.solve_batch(weights[None])[0]

    def solve_batch(self, tally: Float[Array, "B K"]) -> Float[Array, " B"]:
        """Vectorize the gradient steps, but loop over the linear fits, to limit memory."""
        trainer, (trained, update_scale, step_count, _) = self.trainer, self.loop_state
        run_gradient_steps = jax.vmap(trainer.run_gradient_steps, (0, 0, None, None, None))

        def build_dataset(replicate: tuple[TrainState, Array]) -> RegressionDataset:
            state, weights = replicate[0], trainer.transitions.get_row_weights(replicate[1])
            features = trainer.build_features(state, weights)
            return trainer.build_dataset(features, weights, step_count)

        def run_round(states: TrainState, scale: Array) -> tuple[TrainState, None]:
            datasets = jax.lax.map(build_dataset, (states, tally))
            num_steps = trainer.steps_per_round
            return run_gradient_steps(states, datasets, scale, step_count, num_steps), None

        states = jax.tree.map(lambda x: jnp.broadcast_to(x, (len(tally), *x.shape)), trained)
        scales = update_scale * jnp.array(_REFIT_UPDATE_SCALES, update_scale.dtype)
        states, _ = jax.lax.scan(run_round, states, scales)
        return jax.lax.map(lambda replicate: self._compute_value(*replicate), (states, tally))

    def _compute_value(self, state: TrainState, weights: Float[Array, " K"]) -> Float[Array, ""]:
        trainer, batch = self.trainer, self.batch
        features = trainer.build_features(state, trainer.transitions.get_row_weights(weights))
        row_weights = batch.transitions.get_row_weights(weights)
        coefficients = fit_coefficients(
            features, batch.transitions, row_weights, batch.discount, trainer.target_horizons[-1]
        )
        chunk_size = min(get_device_profile().network_chunk_rows, len(batch.starts.mass))
        initial_features = jax.lax.map(
            features.compute_expectation, batch.initial_policy, batch_size=chunk_size
        )
        return matmul(batch.starts.shares(weights), matmul(initial_features, coefficients))

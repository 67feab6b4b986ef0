"""The linear estimate that pools all steps (Hao et al.), as a function of episode weights."""

from __future__ import annotations

import dataclasses

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Bool, Float

from jaxfqe._core.arrays import as_arrays, as_float, matmul, safe_divide, take
from jaxfqe._core.compat import is_concrete
from jaxfqe._core.executor import CostEstimate
from jaxfqe._core.indexing import segment_sum
from jaxfqe._core.jit_cache import jit
from jaxfqe._core.pytree import pytree, static
from jaxfqe._core.typing import Array, PyTree, StatusCode
from jaxfqe._core.validation import OK, Status, get_status, require_finite
from jaxfqe._linalg.bellman import Method
from jaxfqe._linalg.moments import ChunkedMoments, PerEpisodeMoments, sum_outer_products
from jaxfqe._linalg.projected import BellmanSolver, Moments, Solution
from jaxfqe._linalg.whitening import WhiteningTransform
from jaxfqe.episodes import Episodes
from jaxfqe.models.base import Estimator, FitResult
from jaxfqe.models.checks import Residuals, scatter_residuals
from jaxfqe.models.diagnostics import Diagnostics, compute_transition_diagnostics
from jaxfqe.models.linear.design import Design, build_ridge, fit_design, index_features
from jaxfqe.models.linear.featurize import FeatureFunction, compute_expected_features
from jaxfqe.models.linear.leverage import POOLED_LOW_SUPPORT_LEVERAGE, POOLED_UNSUPPORTED_LEVERAGE
from jaxfqe.models.task import Starts
from jaxfqe.models.transitions import LocationFormatters, TransitionBatch

_DEFAULT_FORMATTERS = "row {}".format, "initial state {}".format
_CPU_BATCH_SIZE = 256
_DAMPING_EXPONENT = 0.43  # of the machine epsilon


@pytree
class LinearQ:
    """A Q-function that is linear in features, with the whole horizon ahead."""

    features: FeatureFunction
    basis: WhiteningTransform
    coefficients: Float[Array, " D"]  # in `basis`
    action_rank: int = static()

    def __call__(self, observation: PyTree, action: Array, step: Array | int = 0) -> Array:
        """Evaluate Q as `QFunction` specifies. All steps are pooled, so `step` is ignored."""
        observation, action = jax.tree.map(jnp.asarray, as_arrays((observation, action)))
        if action.ndim > self.action_rank:
            return jax.vmap(self)(observation, action)
        features = jnp.asarray(self.features(observation, action), self.coefficients.dtype)
        return matmul(self.basis(features, jnp.array(True)), self.coefficients)


@pytree
class FeatureBatch:
    """A `TransitionBatch` in feature space, which is a `MomentSource` of `Moments`."""

    design: Design
    next_features: Float[Array, "n d"]  # expected under the policy, in the order of the design
    is_nonterminal: Bool[Array, "C t L"]
    reward: Float[Array, "C t L"]
    initial_features: Float[Array, "m d"]  # expected under the policy
    starts: Starts
    reward_scale: Float[Array, ""]
    episode_cross_moments: PerEpisodeMoments | None = None

    @classmethod
    def from_transitions(
        cls, batch: TransitionBatch, features: FeatureFunction, design: Design
    ) -> FeatureBatch:
        transitions, initial = batch.transitions, batch.initial_policy
        index, size = design.index, design.features.shape[1]
        next_policy = take(transitions.next_policy, index.row.ravel())
        reward, is_nonterminal = take((transitions.reward, transitions.is_nonterminal), index.row)
        return cls(
            design,
            compute_expected_features(
                features, size, next_policy.observation, next_policy.distribution
            ),
            is_nonterminal & index.is_valid,
            reward * as_float(index.is_valid),
            compute_expected_features(features, size, initial.observation, initial.distribution),
            batch.starts,
            as_float(1),
        )

    @property
    def chunks(self) -> tuple[Array, ...]:
        next_features = self.design.index.reshape_to_chunks(self.next_features)
        return *self.design.chunks, next_features, self.is_nonterminal, self.reward

    @property
    def chunked_cross_moments(self) -> ChunkedMoments:
        def compute_factors(chunk: tuple[Array, ...]) -> tuple[Array, Array]:
            features, is_valid, next_features, is_nonterminal, reward = chunk
            basis = self.design.basis
            targets = [basis(next_features, is_nonterminal), reward[..., None] / self.reward_scale]
            return jnp.concatenate(targets, -1), basis(features, is_valid)

        return ChunkedMoments(self.design.index, self.chunks, compute_factors)

    def compute_moments(
        self, weights: Float[Array, "B K"], gram: Float[Array, "B D D"] | None = None
    ) -> Moments:
        """Compute the moments under `weights`, with their `gram` if that is already known."""
        gram = self.design.compute_gram(weights) if gram is None else gram
        cross = (self.episode_cross_moments or self.chunked_cross_moments).compute_moments(weights)
        batch_size, size, _ = gram.shape
        mass = self.starts.mass[None]
        mass = weights * mass if self.starts.is_logged else mass
        initial = self.design.basis(self.initial_features, self.starts.mass > 0)
        return Moments(
            gram,
            cross.reshape(batch_size, size + 1, size),
            jnp.broadcast_to(sum_outer_products(mass.T, initial), (batch_size, size)),
            jnp.broadcast_to(mass.sum(1), (batch_size,)),
        )

    def is_finite(self) -> Bool[Array, ""]:
        arrays = self.design.features, self.initial_features, self.next_features
        return jnp.stack([jnp.isfinite(array).all() for array in arrays]).all()

    def require_finite(self, is_finite: Array, formatters: LocationFormatters) -> StatusCode:
        """Check the result of `is_finite`. Only an error copies the features to the host."""
        if not is_concrete(is_finite):
            return get_status(is_finite, Status.NOT_FINITE)
        if not is_finite:
            rows, name = self.design.index.row.ravel(), "a feature of the policy's action"
            format_row, format_initial = formatters
            features, initial_features, next_features = jax.device_get(
                jax.lax.stop_gradient(
                    (self.design.features, self.initial_features, self.next_features)
                )
            )
            require_finite("a feature", features, lambda index: format_row(int(rows[index])))
            require_finite(name, initial_features, format_initial)
            require_finite(name, next_features, lambda index: format_row(int(rows[index])))
        return OK


@pytree
class LinearEstimator(Estimator):
    """Linear FQE. Its `parameters` are the coefficients of a `LinearQ`."""

    batch: FeatureBatch
    solver: BellmanSolver

    @property
    def cost(self) -> CostEstimate:
        return CostEstimate(6 * self.solver.reference.size, _CPU_BATCH_SIZE)

    def tally(self, weights: Float[Array, "B K"]) -> tuple[Array, Array]:
        return weights, self.batch.design.compute_gram(weights)

    def solve_batch(self, tally: tuple[Array, Array]) -> Float[Array, " B"]:
        return self.solver.solve_batch(self.batch.compute_moments(*tally))

    def solve(self, weights: Float[Array, " K"]) -> Float[Array, ""]:
        return self.solver.solve(self.batch.compute_moments(weights[None]))[0]

    def analyze(self, weights: Float[Array, " K"]) -> FitResult:
        moments, pull_back = jax.vjp(lambda row: self.batch.compute_moments(row[None]), weights)
        fit, gradient = self.analyze_moments(moments, weights)
        return fit._replace(influence=pull_back(gradient)[0])

    def analyze_moments(
        self, moments: Moments, weights: Float[Array, " K"]
    ) -> tuple[FitResult, Moments]:
        """Return the fit without influences, and the gradient of its value in `moments`.

        The diagnostics come from this estimator's rows under `weights`, which may be a sample.
        """
        solver = self.solver
        (value, solution), gradient = jax.value_and_grad(solver.solve, has_aux=True)(moments)
        # Its product with a transition's features is that transition's importance weight.
        reward_gradient = gradient.cross[0, -1] / solver.reward_scale
        diagnostics, residuals = _compute_diagnostics(
            *jax.lax.stop_gradient((self, weights, reward_gradient, solution))
        )
        status = OK
        if solver.horizon is None:
            is_singular = ~jnp.isfinite(solution.operator).all()
            status = get_status(jnp.isfinite(value) | is_singular, Status.NO_FIXED_POINT)
        influence = jnp.zeros_like(weights)
        fit = FitResult(value, influence, diagnostics, solution.coefficients, status, residuals)
        return fit, gradient

    def get_residuals(self, data: Episodes, residuals: tuple[Array, Array]) -> Residuals:
        index = self.batch.design.index
        return scatter_residuals(data, index.row, index.is_valid, *residuals)


def build_linear_estimator(
    batch: TransitionBatch,
    features: FeatureFunction,
    ridge: float | None,
    weights: Float[Array, " K"],
    horizon: int | None,
    method: Method | None = None,
    formatters: LocationFormatters = _DEFAULT_FORMATTERS,
) -> tuple[LinearEstimator, LinearQ, StatusCode]:
    """Build a pooled linear fit, by weighted least squares if the batch has a `sample_weight`.

    Args:
        batch: Transitions that are sorted by episode, with any padding last.
        features: A callable pytree from one observation and action to a vector [d].
        ridge: As for `Linear`.
        weights: Episode weights [K] of the estimate.
        horizon: Number of steps, or None to evaluate until termination.
        method: As for `Linear`.
        formatters: Describe a row and an initial state by their index, for error messages.

    Returns:
        The estimator; its Q-function with zero `coefficients`, to be replaced by the `parameters`
        of `analyze`; and the status of the features.

    Raises:
        ValueError: If concrete features are not a finite vector.
    """
    rows = batch.transitions
    lengths = segment_sum(rows.episode, rows.valid.astype(np.int32), len(weights))
    index, values = index_features(features, rows, lengths, rows.sample_weight)
    design = fit_design(index, values, build_ridge(ridge, features, weights), weights)
    estimator, status = build_from_design(
        batch, features, design, weights, horizon, method, formatters
    )
    coefficients = np.zeros(len(design.basis.transform), values.dtype)
    return estimator, LinearQ(features, design.basis, coefficients, rows.action.ndim - 1), status


def build_from_design(
    batch: TransitionBatch,
    features: FeatureFunction,
    design: Design,
    weights: Float[Array, " K"],
    horizon: int | None,
    method: Method | None,
    formatters: LocationFormatters,
) -> tuple[LinearEstimator, StatusCode]:
    """Do the part of `build_linear_estimator` that depends on the policy."""
    rows = FeatureBatch.from_transitions(batch, features, design)
    solver, cross_moments, is_finite = _precompute(rows, weights, batch.discount, horizon, method)
    rows = dataclasses.replace(
        rows, reward_scale=solver.reward_scale, episode_cross_moments=cross_moments
    )
    return LinearEstimator(rows, solver), rows.require_finite(is_finite, formatters)


def _compute_solver_inputs(
    batch: FeatureBatch, weights: Array, discount: Array, horizon: int | None, method: Method | None
) -> tuple[BellmanSolver, PerEpisodeMoments | None, Array]:
    """Return the solver, each episode's cross moments, and whether the features are finite."""
    design, dtype = batch.design, batch.reward.dtype
    reward, row_weights = jax.lax.stop_gradient(
        (batch.reward, design.index.get_row_weights(weights))
    )
    max_reward = jnp.abs(reward).max()
    norm = max_reward * jnp.sqrt((row_weights * safe_divide(reward, max_reward) ** 2).sum())
    batch = dataclasses.replace(batch, reward_scale=jnp.where(norm > 0, norm, 1))
    cross_moments = batch.chunked_cross_moments.precompute()
    batch = dataclasses.replace(batch, episode_cross_moments=cross_moments)

    # The paper's ridge makes every replicate solvable, and damping would change its estimator.
    is_damped = jnp.asarray(design.ridge.intercept or design.ridge.strength == 0, dtype)
    damping = float(jnp.finfo(dtype).eps) ** _DAMPING_EXPONENT * is_damped
    penalty = design.basis.compute_penalty(design.ridge)
    zeros = jnp.zeros((len(penalty) + 1, len(penalty)), dtype)
    solver = BellmanSolver(penalty, damping, batch.reward_scale, zeros, discount, horizon, method)
    solver = solver.fit_reference(batch.compute_moments(weights[None]))
    return solver, cross_moments, batch.is_finite()


_precompute = jit(_compute_solver_inputs, static_argnames=("horizon", "method"))


def _compute_diagnostics(
    estimator: LinearEstimator, weights: Array, reward_gradient: Array, solution: Solution
) -> tuple[Diagnostics, tuple[Array, Array]]:
    """Return the diagnostics, and the residual and importance of the rows in their chunks."""
    batch, solver, basis = estimator.batch, estimator.solver, estimator.batch.design.basis
    vectors = reward_gradient, solution.coefficients, solution.next_coefficients
    columns = matmul(basis.projection, jnp.stack(vectors, 1))

    def evaluate_chunk(chunk: tuple[Array, ...]) -> tuple[Array, ...]:
        features, is_valid, next_features, is_nonterminal, reward = chunk
        predictions = matmul(basis.standardize(features, is_valid), columns[:, :2])
        next_value = matmul(basis.standardize(next_features, is_nonterminal), columns[:, 2])
        residual = reward + solver.discount * next_value - predictions[..., 1]
        leverage = basis.compute_leverage(next_features, is_nonterminal)
        return predictions[..., 0], next_value, residual, leverage

    importance, next_value, residual, leverage = jax.lax.map(evaluate_chunk, batch.chunks)
    row_weights = batch.design.index.get_row_weights(weights)
    # Each step is an initial one, or follows a logged row in proportion to that row's importance.
    has_next_step = batch.is_nonterminal & (solver.horizon != 1)
    next_occupancy = jnp.where(has_next_step, solver.discount * row_weights * abs(importance), 0)
    occupancy = jnp.concatenate([batch.starts.shares(weights), next_occupancy.ravel()])
    initial_leverage = basis.compute_leverage(batch.initial_features, batch.starts.mass > 0)
    leverage = jnp.concatenate([initial_leverage, leverage.ravel()])
    unsupported, below_min_support = (
        safe_divide(jnp.where(leverage > threshold, occupancy, 0).sum(), occupancy.sum())
        for threshold in (POOLED_UNSUPPORTED_LEVERAGE, POOLED_LOW_SUPPORT_LEVERAGE)
    )
    diagnostics = dataclasses.replace(
        compute_transition_diagnostics(row_weights, importance, next_value, residual**2),
        unseen_share=unsupported,
        thin_share=below_min_support - unsupported,
        unseen_probability=jnp.minimum(unsupported * occupancy.sum(), 1),
    )
    if solver.horizon is not None:
        log_growth = (solver.horizon - 1) * solver.estimate_log_growth(solution.operator)
        diagnostics = dataclasses.replace(diagnostics, growth=jnp.exp(log_growth))
    sample_weight = batch.design.index.sample_weight
    return diagnostics, (residual, importance * (1 if sample_weight is None else sample_weight))

"""The tabular estimate as a function of episode weights."""

from __future__ import annotations

import dataclasses
import functools
from collections.abc import Callable

import jax
import jax.numpy as jnp
from jaxtyping import Float

from jaxfqe._core.arrays import namespace, safe_divide, take
from jaxfqe._core.executor import CostEstimate
from jaxfqe._core.jit_cache import jit, jit_without_fusion
from jaxfqe._core.pytree import pytree, static
from jaxfqe._core.typing import Array, PyTree
from jaxfqe._core.validation import OK, Status, get_status
from jaxfqe._linalg.bellman import Method, is_plug_in_faster
from jaxfqe.episodes import Episodes
from jaxfqe.models.base import Estimator, FitResult
from jaxfqe.models.checks import Residuals
from jaxfqe.models.diagnostics import (
    MIN_TRANSITION_COUNT,
    Diagnostics,
    center_by_step,
    compute_transition_diagnostics,
)
from jaxfqe.models.tabular.absorption import AbsorptionAnalysis, analyze_absorption
from jaxfqe.models.tabular.counts import EpisodeCounts, WeightedCounts
from jaxfqe.models.tabular.process import DecisionRule, MarkovRewardProcess, build_process

_CACHE_ELEMENTS = 1 << 19  # of one CPU core
_NEGLIGIBLE_ELEMENTS = 1 << 18
_TYPICAL_STEPS = 100

type Tally = tuple[WeightedCounts, Float[Array, "states B"]]  # with the initial mass
type RewardTransform = Callable[[MarkovRewardProcess, WeightedCounts, DecisionRule], Array]


@pytree
class TabularEstimator(Estimator):
    counts: EpisodeCounts
    rules: DecisionRule  # with a leading axis of one rule, or of one per time step
    discount: Array
    pooling: Array
    absorption: AbsorptionAnalysis | None  # for evaluation until termination
    horizon: int | None = static()
    method: Method | None = static()
    expected_steps: int | None = static()  # selects the method; None if it is traced

    @property
    def cost(self) -> CostEstimate:
        graph, plug_in = self.counts.graph, self._uses_plug_in(1)
        size = (4 * self.counts.num_time_steps + 6) * len(graph.transition_pair)
        size += self.counts.transitions.elements_per_column
        size += 4 * len(graph.state) ** 2 if plug_in else 0
        # Each backup reads the edges, which should stay cached.
        num_cached = _CACHE_ELEMENTS // graph.edges.expected_entries
        work = graph.edges.column.size * (self.horizon or _TYPICAL_STEPS) + size
        return CostEstimate(
            size,
            64 if num_cached >= 64 else 32 if num_cached >= 32 else 16,
            not plug_in and work < _NEGLIGIBLE_ELEMENTS,
        )

    def tally(self, weights: Float[Array, "B K"]) -> Tally:
        return self.counts.apply_weights(weights.T), self.counts.get_initial_mass(weights.T)

    def solve_batch(self, tally: Tally) -> Float[Array, " B"]:
        counts, initial_mass = tally
        return _compute_mean(initial_mass, self._compute_values(counts, self.pooling)[0])

    def solve(self, weights: Float[Array, " K"]) -> Float[Array, ""]:
        return self.solve_batch(self.tally(weights[None]))[0]

    def parameters_batch(self, weights: Float[Array, "B K"]) -> PyTree:
        counts = _apply_weights(self.counts, weights.T)
        return self._fit_q(counts, *self._compute_values(counts, self.pooling, keep_next=True))

    def analyze(self, weights: Float[Array, " K"]) -> FitResult:
        """Solve two fits in one batch: the estimate, and one that stops at an unsupported step.

        The expected number of steps of some type is the derivative of the value with respect to a
        perturbation of their rewards.
        """
        pooling = self.pooling * jnp.array([[1, 0]], weights.dtype)

        def solve_both(tally: Tally, perturbation: Array) -> tuple[Array, tuple[Array, ...]]:
            counts, initial_mass = jax.tree.map(_append_constant_copy, tally)
            perturb_reward = functools.partial(self._perturb_reward, perturbation)
            values, next_values = self._compute_values(counts, pooling, perturb_reward, True)
            means = _compute_mean(initial_mass, values)
            return means.sum(), (means, values[:, :1], next_values[..., :1])

        tally, pull_back = jax.vjp(lambda weights: self.tally(weights[None]), weights)
        (tally_gradient, step_counts), (means, *values) = jax.grad(
            solve_both, (0, 1), has_aux=True
        )(tally, jnp.zeros((3, 2), weights.dtype))
        importance = tally_gradient[0].reward_sum
        constants: PyTree = jax.lax.stop_gradient((self, tally[0], importance, *values))
        diagnostics, parameters, residuals = TabularEstimator._diagnose_fit(*constants)
        total, low_support, unsupported = jax.lax.stop_gradient(step_counts)
        diagnostics = dataclasses.replace(
            diagnostics,
            unseen_share=unsupported[0] / total[0],
            thin_share=low_support[0] / total[0],
            unseen_probability=unsupported[1],
            supported_value=jax.lax.stop_gradient(means[1]),
        )
        status = OK
        if self.absorption is not None:
            is_divergent = self.absorption.has_no_fixed_point & (tally[1][:, 0] > 0)
            status = get_status(~jnp.any(is_divergent), Status.NO_FIXED_POINT)
        influence = pull_back(tally_gradient)[0]
        return FitResult(means[0], influence, diagnostics, parameters, status, residuals)

    def get_residuals(self, data: Episodes, residuals: tuple[Array, Array]) -> Residuals:
        num_steps, size = residuals[0].shape
        xp, index = namespace(data, self.counts.row_transition), self.counts.row_transition
        index = xp.minimum(index, size - 1)
        if num_steps > 1:
            index += xp.clip(data.step, 0, num_steps - 1) * size
        offset, importance = take((residuals[0].ravel(), residuals[1].ravel()), index)
        if num_steps > 1:
            importance = namespace(importance).where(data.step < num_steps, importance, 0)
        return Residuals(data.reward + offset, importance, is_saturated=True)

    @jit
    def analyze_absorption(self, weights: Float[Array, " K"]) -> AbsorptionAnalysis:
        self, weights = jax.lax.stop_gradient((self, weights))
        graph = self.counts.graph
        counts, rule = _get_time_step((self.counts.apply_weights(weights[:, None]), self.rules), 0)
        support = graph.sum_by_state @ (rule.pair_probability[:, None] * counts.by_pair)
        build = functools.partial(build_process, graph, counts, rule, self.discount)
        return analyze_absorption(build, self.pooling, support[:, 0])

    def _uses_plug_in(self, batch_size: int) -> bool:
        if self.method is not None or self.expected_steps is None:
            return self.method == "plug_in"
        size, entries = len(self.counts.graph.state), self.counts.graph.edges.expected_entries
        return is_plug_in_faster(size, entries, self.expected_steps, batch_size)

    def _compute_values(
        self,
        counts: WeightedCounts,
        pooling: Array,
        get_reward: RewardTransform = lambda process, *_: process.reward,
        keep_next: bool = False,
    ) -> tuple[Float[Array, "states B"], Float[Array, "T states B"]]:
        """Return the values at step 0 and, if `keep_next`, the values after each time step."""
        graph, masks = self.counts.graph, self.absorption.masks if self.absorption else None
        plug_in = self._uses_plug_in(counts.by_state.shape[-1])

        def build_step(step: Array | int, is_single_use: bool = False) -> MarkovRewardProcess:
            step_counts, rule = _get_time_step((counts, self.rules), step)
            process = build_process(
                graph, step_counts, rule, self.discount, pooling, masks, is_single_use
            )
            return process._replace(reward=get_reward(process, step_counts, rule))

        if self.absorption is not None:
            values = build_step(0).compute_values(self.absorption.num_steps, plug_in)
            return values, values[None]
        assert self.horizon is not None
        if self.counts.num_time_steps == len(self.rules.pair_probability) == 1:
            process = build_step(0)
            values = process.compute_values(self.horizon - keep_next, plug_in)
            return process.apply_backup(values) if keep_next else values, values[None]

        def apply_backup(values: Array, step: Array) -> tuple[Array, Array]:
            return build_step(step, True).apply_backup(values), values if keep_next else values[:0]

        zeros, steps = jnp.zeros_like(counts.by_state[0]), jnp.arange(self.horizon)
        values, next_values = jax.lax.scan(jax.checkpoint(apply_backup), zeros, steps, reverse=True)
        return values, next_values[: self.counts.num_time_steps]

    def _diagnose_fit(
        self, counts: WeightedCounts, importance: Array, values: Array, next_values: Array
    ) -> tuple[Diagnostics, PyTree, tuple[Array, Array]]:
        """Return the diagnostics, the parameters of Q, and the arrays of `get_residuals`."""
        pair = self.counts.graph.transition_pair
        next_value, target_sum = self._sum_targets(counts, next_values)
        q = safe_divide(target_sum, counts.by_pair)
        mean, variance = self.counts.reward_moments[..., None]
        offset, importance = self.discount * next_value - q[:, pair], importance[:, pair]
        next_value = center_by_step(next_value, counts.by_transition * importance)
        diagnostics = compute_transition_diagnostics(
            counts.by_transition, importance, next_value, (mean + offset) ** 2 + variance
        )
        arrays = self._fit_q(counts, values, next_values), (offset, importance)
        parameters, residuals = jax.tree.map(lambda leaf: leaf[..., 0], arrays)
        return diagnostics, parameters, residuals

    def _sum_targets(
        self, counts: WeightedCounts, next_values: Float[Array, "T states B"]
    ) -> tuple[Float[Array, "T transitions B"], Float[Array, "T pairs B"]]:
        """Return each transition's next value, and each pair's sum of Bellman targets."""
        graph = self.counts.graph
        next_value = next_values[:, graph.transition_next_state]
        next_value = jnp.where(graph.is_nonterminal[None, :, None], next_value, 0)
        next_sum = jax.vmap(graph.sum_by_pair.__matmul__)(counts.by_transition * next_value)
        return next_value, counts.reward_sum + self.discount * next_sum

    def _fit_q(
        self, counts: WeightedCounts, values: Array, next_values: Array
    ) -> tuple[Float[Array, "T pairs B"], Float[Array, "T states B"]]:
        """Return Q of the logged pairs, and Q of each state's actions without data."""
        graph, target_sum = self.counts.graph, self._sum_targets(counts, next_values)[1]
        q = safe_divide(target_sum, counts.by_pair)
        state_mean = safe_divide(
            jax.vmap(graph.sum_by_state.__matmul__)(target_sum), counts.by_state
        )
        pool_mean = jnp.concatenate([values[None], next_values[:-1]])[:, -1:]
        default = jnp.where(counts.by_state > 0, state_mean, pool_mean) * self.pooling
        if self.absorption is not None:
            is_divergent = self.absorption.has_no_fixed_point[None, :, None]
            default = jnp.where(is_divergent, jnp.nan, default)
            q = jnp.where(is_divergent[:, graph.pair_state], jnp.nan, q)
        return jnp.where(counts.by_pair > 0, q, default[:, graph.pair_state]), default

    def _perturb_reward(
        self,
        perturbation: Float[Array, "3 B"],
        process: MarkovRewardProcess,
        counts: WeightedCounts,
        rule: DecisionRule,
    ) -> Float[Array, "states B"]:
        """Add `perturbation` to every step, to one with low support, and to one with none."""
        has_low_support = (counts.by_pair > 0) & (counts.by_pair < MIN_TRANSITION_COUNT)
        probability = jnp.where(has_low_support, rule.pair_probability[:, None], 0)
        low_support = (self.counts.graph.sum_by_state @ probability) * (1 - process.is_unsupported)
        unsupported = jnp.maximum(process.is_unsupported, process.unsupported_probability)
        low_support, unsupported = jax.lax.stop_gradient((low_support, unsupported))
        offset = perturbation[:1] + perturbation[1:2] * low_support + perturbation[2:] * unsupported
        return process.reward + offset


_apply_weights = jit_without_fusion(EpisodeCounts.apply_weights)


def _append_constant_copy(column: Array) -> Array:
    return jnp.concatenate([column, jax.lax.stop_gradient(column)], -1)


def _get_time_step[Tree](tree: Tree, step: Array | int) -> Tree:
    """Return entry `step` of each array, or its only entry."""
    return jax.tree.map(lambda leaf: jnp.asarray(leaf)[0 if len(leaf) == 1 else step], tree)


def _compute_mean(mass: Array, values: Array) -> Array:
    return (mass * values).sum(0) / mass.sum(0)

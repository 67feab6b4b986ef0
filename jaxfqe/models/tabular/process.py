"""The Markov reward process of a policy in the fitted model, for B replicates at once."""

from __future__ import annotations

import dataclasses
from collections.abc import Callable
from typing import Any, NamedTuple

import chex
import jax
import jax.numpy as jnp
from jaxtyping import Bool, Float

from jaxfqe._core.arrays import matmul, safe_divide
from jaxfqe._core.jit_cache import jit_without_fusion
from jaxfqe._core.typing import Array
from jaxfqe._linalg.bellman import (
    Backup,
    iterate_backup,
    iterate_until_converged,
    sum_matrix_powers,
)
from jaxfqe._linalg.sparse import SparseMatrix, gather
from jaxfqe.models.tabular.counts import WeightedCounts
from jaxfqe.models.tabular.graph import TransitionGraph

_MAX_UNCHECKED_STEPS = 128  # shorter horizons do not repay a convergence check
_MAX_DIFFERENTIATED_BATCH = 2  # larger batches are replicates, which need no gradient


class DecisionRule(NamedTuple):
    """A policy at one time step."""

    pair_probability: Float[Array, " pairs"]  # of each logged pair's action
    unlogged_probability: Float[Array, " states"]  # of the actions that the log lacks there


class StateMasks(NamedTuple):
    """Which states' logged transitions a fit uses."""

    uses_own_data: Bool[Array, " states"]
    is_in_pool: Bool[Array, " states"]  # whose mean value the states without data take


class _TransitionOperator(NamedTuple):
    """The transition matrix in factored form, which is faster than building it for a single use."""

    graph: TransitionGraph
    transition_count: Float[Array, "transitions B"]
    rate: Float[Array, "pairs B"]  # the discounted probability of each of a pair's transitions

    @jit_without_fusion
    def __matmul__(self, values: Float[Array, "states B"]) -> Float[jax.Array, "states B"]:
        graph = self.graph
        next_value = gather(values, graph.transition_next_state)
        next_value = jnp.where(graph.is_nonterminal[:, None], next_value, 0)
        next_sum = graph.sum_by_pair @ (self.transition_count * next_value)
        return graph.sum_by_state @ (self.rate * next_sum)

    def build_matrix(self) -> SparseMatrix:
        graph = self.graph
        probability = self.transition_count * gather(self.rate, graph.transition_pair)
        edge = graph.sum_by_edge @ probability
        return dataclasses.replace(graph.edges, value=gather(edge, graph.edges.value[..., 0]))


class MarkovRewardProcess(NamedTuple):
    """One step of the policy. A state without data takes the mean value under `pool`."""

    reward: Float[Array, "states B"]
    transition_matrix: SparseMatrix | _TransitionOperator  # discounted
    is_unsupported: Float[Array, "states B"]  # 1 for a state without data
    pool: Float[Array, "states B"]  # sums to 1, or to 0 without pooling
    unsupported_probability: Float[Array, "states B"]  # of the actions without data

    def impute_unsupported(self, values: Float[Array, "states B"]) -> Float[Array, "states B"]:
        return values + self.is_unsupported * self._compute_pool_mean(values)

    def apply_transition(self, values: Float[Array, "states B"]) -> Float[Array, "states B"]:
        """Return the expected discounted `values` of the next state."""
        return self.impute_unsupported(self.transition_matrix @ values)

    def apply_backup(self, values: Float[Array, "states B"]) -> Float[Array, "states B"]:
        return self.reward + self.apply_transition(values)

    def compute_values(self, num_steps: int | Array, plug_in: bool) -> Float[Array, "states B"]:
        """Sum the rewards of `num_steps`. An array of steps stands for an infinite horizon."""
        zeros = jnp.zeros_like(self.reward)
        if plug_in:
            identity = jnp.eye(len(zeros), dtype=zeros.dtype)[..., None] + zeros[None]
            matrix = jax.vmap(self.apply_transition)(identity).T
            return sum_matrix_powers(matrix, self.reward.T, num_steps).T
        needs_gradient = zeros.shape[1] <= _MAX_DIFFERENTIATED_BATCH
        if isinstance(num_steps, int) and (num_steps <= _MAX_UNCHECKED_STEPS or needs_gradient):
            return self._sum_rewards(iterate_backup, self.reward, num_steps) if num_steps else zeros
        if not needs_gradient:
            return self._sum_rewards(iterate_until_converged, self.reward, num_steps)

        def solve_transposed(operator: Backup, reward: Array) -> Array:
            return iterate_until_converged(lambda x: reward + (x - operator(x)), zeros, num_steps)

        # A loop of dynamic length has no gradient, but the equation that it solves has one.
        return jax.lax.custom_linear_solve(
            lambda x: x - self.apply_transition(x),
            self.reward,
            lambda _, reward: self._sum_rewards(iterate_until_converged, reward, num_steps),
            solve_transposed,
        )

    def _sum_rewards(
        self, iterate: Callable[[Backup, Array, Any], Array], reward: Array, num_steps: int | Array
    ) -> Array:
        """Run the backups with the imputation before the transition, so that each is one pass."""
        next_reward = self.transition_matrix @ reward
        to_unsupported = self.transition_matrix @ self.is_unsupported

        def apply_backup(values: Array) -> Array:
            imputed = to_unsupported * self._compute_pool_mean(values)
            return next_reward + self.transition_matrix @ values + imputed

        values = iterate(apply_backup, jnp.zeros_like(reward), num_steps - 1)
        return reward + self.impute_unsupported(values)

    def _compute_pool_mean(self, values: Array) -> Float[Array, "1 B"]:
        # On a CPU this product is several times faster than a sum.
        return matmul(jnp.ones((1, len(values)), values.dtype), self.pool * values)


def build_process(
    graph: TransitionGraph,
    counts: WeightedCounts,
    rule: DecisionRule,
    discount: Array,
    pooling: Array,
    masks: StateMasks | None = None,
    is_single_use: bool = False,
) -> MarkovRewardProcess:
    """Build the process of one time step.

    Args:
        graph: The indices of the log.
        counts: The counts of this step, without the axis T.
        rule: The policy at this step.
        discount: Discount factor.
        pooling: 1 to pool where there is no data, or 0 for Q = 0 there. A scalar, or [1, B].
        masks: The states whose data is used; None for all.
        is_single_use: Whether the transition matrix will be applied only once.
    """
    chex.assert_rank(list(counts), 2)
    own_counts = pool = counts.by_state
    probability = rule.pair_probability[:, None]
    unsupported_probability = rule.unlogged_probability[:, None] + graph.sum_by_state @ jnp.where(
        counts.by_pair > 0, 0, probability
    )
    pooled_rate = safe_divide(pooling * unsupported_probability, counts.by_state)
    rate = safe_divide(probability, counts.by_pair) + gather(pooled_rate, graph.pair_state)
    if masks is not None:
        rate = jnp.where(gather(masks.uses_own_data, graph.pair_state)[:, None], rate, 0)
        own_counts, pool = (jnp.where(mask[:, None], counts.by_state, 0) for mask in masks)
    operator = _TransitionOperator(graph, counts.by_transition, discount * rate)
    process = MarkovRewardProcess(
        graph.sum_by_state @ (rate * counts.reward_sum),
        operator if is_single_use else operator.build_matrix(),
        (own_counts == 0).astype(rate.dtype),
        pooling * safe_divide(pool, pool.sum(0, keepdims=True)),
        unsupported_probability,
    )
    return process._replace(reward=process.impute_unsupported(process.reward))

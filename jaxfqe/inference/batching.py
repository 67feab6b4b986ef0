"""Refits of several estimators under shared random weights, one batch of replicates at a time."""

from __future__ import annotations

import itertools
from collections.abc import Callable, Iterator, Sequence

import chex
import jax
import jax.numpy as jnp
import numpy as np
from jax.tree_util import Partial
from jaxtyping import Float, Int

from jaxfqe._core.arrays import get_float_dtype
from jaxfqe._core.compat import is_concrete
from jaxfqe._core.executor import CostEstimate, map_batches, plan_execution
from jaxfqe._core.jit_cache import jit_without_fusion
from jaxfqe._core.pytree import PyTreeSequence, get_signature
from jaxfqe._core.typing import Array, PyTree
from jaxfqe.models import Estimator

type EstimatorGroups = Sequence[Sequence[Estimator]]  # those of a group share their tally


def solve_replicates(
    groups: EstimatorGroups,
    draw_weights: Callable[[Array], Array],
    num_episodes: int,
    indices: range,
    batch_size: int | None,
) -> Iterator[Float[Array, "B P"]]:
    """Yield the values of all P estimators for consecutive runs of the replicate `indices`.

    `draw_weights` is a `Partial` that maps indices [B] to episode weights [B, `num_episodes`].
    """
    costs = [group[0].cost for group in groups]
    cost = CostEstimate(
        max(cost.elements_per_item for cost in costs) + 4 * num_episodes,
        min(cost.cpu_batch_size for cost in costs),
    )
    is_traced = not is_concrete(groups, draw_weights)
    if not all(group[0].compiled for group in groups):
        plan = plan_execution("host", cost, len(indices), batch_size)
        return map_batches(_solve_on_host, (groups, draw_weights), indices, plan)
    # Policies whose estimators have equal shapes share one loop, so they are compiled once.
    sequences = [
        [PyTreeSequence.from_trees(list(run)) for _, run in itertools.groupby(group, get_signature)]
        for group in groups
    ]
    plan = plan_execution("traced" if is_traced else "compiled", cost, len(indices), batch_size)
    return map_batches(_solve_compiled, (sequences, draw_weights), indices, plan)


def _solve_compiled(
    operands: tuple[list[list[PyTreeSequence]], Partial], indices: Int[Array, " B"]
) -> Float[Array, "B P"]:
    groups, draw_weights = operands
    weights, values = _draw_weights(draw_weights, indices), []
    for sequences in groups:
        tally = _compute_tally(sequences[0].get_tree(0), weights)
        values += [sequence.map(Partial(_solve_batch, tally)) for sequence in sequences]
    chex.assert_shape(values, (None, len(indices)), custom_message="solve_batch must return [B]")
    return jnp.concatenate(values).T


def _solve_on_host(
    operands: tuple[EstimatorGroups, Partial], indices: Int[Array, " B"]
) -> Float[Array, "B P"]:
    groups, draw_weights = operands
    weights = _draw_weights(draw_weights, indices)
    values: list[Array] = []
    for group in groups:
        if group[0].compiled:
            tally = _compute_tally(group[0], weights)
            values += [_solve_batch(tally, estimator) for estimator in group]
        else:
            tally = group[0].tally(np.asarray(weights).T)
            values += [estimator.solve_batch(tally) for estimator in group]
    return np.stack(values, 1).astype(get_float_dtype())


@jit_without_fusion
def _draw_weights(draw_weights: Partial, indices: Int[Array, " B"]) -> Float[Array, "K B"]:
    """Sparse products need the replicates on the last axis, and dense ones accept either layout."""
    return draw_weights(indices).T


@jit_without_fusion
def _compute_tally(estimator: Estimator, weights: Float[Array, "K B"]) -> PyTree:
    return estimator.tally(weights.T)


@jit_without_fusion
def _solve_batch(tally: PyTree, estimator: Estimator) -> jax.Array:
    return jnp.asarray(estimator.solve_batch(tally), get_float_dtype())

"""Support diagnostics for models that extrapolate to actions without data.

The logged observations approximate those that the target policy would visit.
"""

from __future__ import annotations

from typing import NamedTuple

import jax
import numpy as np
from jaxtyping import Float, Int

from jaxfqe._core.arrays import as_float, namespace, take
from jaxfqe._core.indexing import segment_sum
from jaxfqe._core.typing import Array, PyTree
from jaxfqe.features.inputs import FeatureInputs, as_vectors
from jaxfqe.models.diagnostics import MIN_TRANSITION_COUNT, Diagnostics
from jaxfqe.models.transitions import TransitionBatch, are_state_ids

_NUM_QUERIES = 400
_MAX_SEARCH_ROWS = 20_000
_NEIGHBORS_PER_ACTION = 50
_ACTIONS_PER_CONTINUOUS_COLUMN = 8


class SupportDiagnostics(NamedTuple):
    """Lower bounds on the fractions of the target policy's actions that lack data."""

    unsupported_fraction: Float[Array, ""]  # without any transition
    low_count_fraction: Float[Array, ""]  # with fewer than `MIN_TRANSITION_COUNT`, or none

    @classmethod
    def from_diagnostics(cls, diagnostics: Diagnostics) -> SupportDiagnostics:
        unsupported, low_support = as_float(diagnostics.unseen_share), diagnostics.thin_share
        return cls(unsupported, unsupported + low_support)

    def merge(self, other: SupportDiagnostics) -> SupportDiagnostics:
        """Return the larger of the two bounds on each fraction."""
        return jax.tree.map(namespace(self, other).fmax, self, other)

    def as_diagnostics(self) -> dict[str, Array]:
        """Return the corresponding fields of `Diagnostics`."""
        unsupported, low_count = self
        return {"unseen_share": unsupported, "thin_share": low_count - unsupported}


def estimate_support_from_counts(
    batch: TransitionBatch, weights: Float[Array, " K"], horizon: int | None, per_step: bool = False
) -> SupportDiagnostics:
    """Count the transitions of each state and action, at each time step if `per_step`.

    Only ids and one-hot vectors count as distinct states, since no fit can generalize across them.
    """
    transitions, num_actions = batch.transitions, batch.num_actions
    if num_actions is None:
        return _get_trivial_bounds()
    xp = namespace(batch, weights)
    state, initial_state, next_state = _get_state_ids(
        transitions.observation,
        batch.initial_policy.observation,
        transitions.next_policy.observation,
    )
    if per_step:
        time_step = transitions.time_step
        stride = time_step.max() + 2
        state, initial_state = state * stride + time_step, initial_state * stride
        next_state = next_state * stride + time_step + 1
    keys = state * num_actions + transitions.action
    sorted_keys = xp.sort(keys)
    row_weights = transitions.get_row_weights(weights)
    counts = segment_sum(xp.searchsorted(sorted_keys, keys), row_weights, len(keys))
    query_state, actions = xp.concatenate([initial_state, next_state]), np.arange(num_actions)
    query_keys = query_state[:, None] * num_actions + actions.astype(np.int32)[None]
    index = xp.minimum(xp.searchsorted(sorted_keys, query_keys), len(keys) - 1)
    query_counts = xp.where(sorted_keys[index] == query_keys, counts[index], 0)
    return _compute_fractions(query_counts, _get_query_weights(batch, weights, horizon, per_step))


def estimate_support_from_neighbors(
    batch: TransitionBatch, weights: Float[Array, " K"], horizon: int | None
) -> SupportDiagnostics:
    """Compare a sample of the target policy's actions with those of their nearest logged rows."""
    transitions, num_actions, rng = batch.transitions, batch.num_actions, np.random.default_rng(0)
    if are_state_ids(transitions.observation) and num_actions:
        return _get_trivial_bounds()
    query_weights = _get_query_weights(batch, weights, horizon)
    probabilities = query_weights.ravel() / query_weights.sum(dtype=float)
    sample = rng.choice(query_weights.size, _NUM_QUERIES, p=probabilities)
    query_index, candidate = np.divmod(sample, query_weights.shape[1])
    outputs = batch.initial_policy, transitions.next_policy
    queries = np.concatenate([as_vectors(output.observation) for output in outputs])[query_index]

    rows = rng.permutation(np.flatnonzero(transitions.get_row_weights(weights)))[:_MAX_SEARCH_ROWS]
    points, action = map(as_vectors, take((transitions.observation, transitions.action), rows))
    scaling = FeatureInputs(points, np.int32(len(points))).fit_standard_scaling()
    points, queries = np.asarray(scaling(points)), np.asarray(scaling(queries))
    action_count = num_actions or _ACTIONS_PER_CONTINUOUS_COLUMN * action.shape[1]
    num_neighbors = min(len(points), max(_NEIGHBORS_PER_ACTION * action_count, len(points) // 20))
    distances = (points**2).sum(1) - 2 * queries @ points.T  # squared, up to a constant per query
    neighbor_action = action[np.argpartition(distances, num_neighbors - 1)[:, :num_neighbors]]
    if num_actions is None:
        candidates = np.concatenate([np.asarray(output.action) for output in outputs])
        offset = neighbor_action - as_vectors(candidates[query_index, candidate])[:, None]
        # Interpolation needs neighbors on both sides, in every column.
        counts = np.minimum((offset <= 0).sum(1), (offset >= 0).sum(1)).min(1)
    else:
        counts = (neighbor_action[..., 0] == candidate[:, None]).sum(1)
    return _compute_fractions(counts, np.ones(_NUM_QUERIES))


def _get_trivial_bounds() -> SupportDiagnostics:
    return SupportDiagnostics(as_float(0), as_float(0))


def _get_state_ids(logged: PyTree, *others: PyTree) -> list[Int[Array, " n"]]:
    """Return ids for each set of observations; all 0 unless the `logged` ones identify states."""
    if are_state_ids(logged):
        return [observation.astype(np.int32) for observation in (logged, *others)]
    vectors = [as_vectors(observation) for observation in (logged, *others)]
    is_one_hot = ((vectors[0] == 0) | (vectors[0] == 1)).all() & (vectors[0].sum(1) <= 1).all()
    return [rows.argmax(1).astype(np.int32) * is_one_hot.astype(np.int32) for rows in vectors]


def _get_query_weights(
    batch: TransitionBatch, weights: Float[Array, " K"], horizon: int | None, per_step: bool = False
) -> Float[Array, "n+N m"]:
    """Weight each candidate action at the n initial observations and the N next ones."""
    transitions = batch.transitions
    next_step = transitions.time_step + 1 if per_step else 1
    is_within_horizon = as_float(horizon is None or next_step < horizon)
    initial_weights = weights.sum() * batch.starts.shares(weights)
    next_weights = transitions.get_row_weights(weights) * is_within_horizon * batch.discount
    return namespace(batch, weights).concatenate(
        [
            initial_weights[:, None] * batch.initial_policy.probability,
            next_weights[:, None] * transitions.next_policy.probability,
        ]
    )


def _compute_fractions(counts: Array, query_weights: Array) -> SupportDiagnostics:
    masks = counts == 0, counts < MIN_TRANSITION_COUNT
    total = query_weights.sum()
    return SupportDiagnostics(
        *(as_float((query_weights * as_float(mask)).sum() / total) for mask in masks)
    )

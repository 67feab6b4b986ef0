"""The behavior policy at state ids, estimated from the action counts of the other episodes."""

from __future__ import annotations

from typing import NamedTuple

import numpy as np
from jaxtyping import Float, Int

from jaxfqe._core.arrays import as_float, namespace, pad, take
from jaxfqe._core.indexing import factorize_pairs, segment_sum
from jaxfqe._core.tracing import get_static_size
from jaxfqe._core.typing import Array
from jaxfqe.episodes import Episodes

_PRIOR_ROW_COUNT = 10  # with which a finer context's prediction shrinks toward a coarser one's
_MIN_LOG_LIKELIHOOD_GAIN = 3.0  # on held-out episodes, for a finer context


class CountPolicy(NamedTuple):
    """The rows of a log, grouped into contexts that share their action probabilities."""

    propensity: Float[Array, " N"]
    context: Int[Array, " N"]
    action: Int[Array, " N"]
    weight: Float[Array, " N"]

    def mark_unsupported(self, candidates: Int[Array, "N m"]) -> Array:
        """Return a mask [N, m] of the actions that no row with the same context has."""
        xp, row_count = namespace(self, candidates), len(self.action)
        pairs = _combine_ids(
            xp.concatenate([self.context, self.context.repeat(candidates.shape[1])]),
            xp.concatenate([self.action, candidates.astype(np.int32).ravel()]),
        )
        totals = _sum_within_groups(pairs, pad(self.weight, len(pairs)))
        return totals[row_count:].reshape(candidates.shape) == 0


def fit_count_policy(
    data: Episodes, state: Int[Array, " N"], weight: Float[Array, " N"]
) -> CountPolicy:
    """Count the actions by state, and by previous action and step where those predict them."""
    xp = namespace(data, state, weight)
    action, context = data.action.astype(np.int32), state.astype(np.int32)
    unit = weight.sum() / as_float(weight > 0).sum()
    weight = weight / unit

    def count_other_episodes(groups: Array) -> Array:
        own_totals = _sum_within_groups(_combine_ids(groups, data.episode), weight)
        return xp.maximum(_sum_within_groups(groups, weight) - own_totals, 0)

    def count_actions(context: Array) -> Array:
        groups = _combine_ids(context, action), _combine_ids(context, 0 * context)
        return xp.stack(list(map(count_other_episodes, groups)))

    counts = count_actions(context)
    prediction = (counts[0] + 0.5) / (counts[1] + 1)
    previous_action = xp.where(data.step > 0, xp.roll(action, 1) + 1, 0)
    for column in () if data.max_length == 1 else (previous_action, data.step):
        finer_context = _combine_ids(context, column)
        finer_counts = count_actions(finer_context)
        finer_prediction = (finer_counts[0] + _PRIOR_ROW_COUNT * prediction) / (
            finer_counts[1] + _PRIOR_ROW_COUNT
        )
        gain = (weight * xp.log(finer_prediction / prediction)).sum()
        is_better = gain > _MIN_LOG_LIKELIHOOD_GAIN
        context = xp.where(is_better, finer_context, context)
        counts = xp.where(is_better, finer_counts, counts)
        prediction = xp.where(is_better, finer_prediction, prediction)
    # The row itself is the pseudo-count, which makes the inverse propensity nearly unbiased.
    pseudo_count = xp.where(weight > 0, weight, 1)
    propensity = (counts[0] + pseudo_count) / (counts[1] + pseudo_count)
    return CountPolicy(propensity.clip(max=1), context, action, weight)


def _combine_ids(first: Int[Array, " n"], second: Int[Array, " n"]) -> Int[Array, " n"]:
    """Return an id below n for each distinct pair."""
    first, second = first - first.min(), second - second.min()
    max_id = np.iinfo(np.int32).max - 1
    shape = get_static_size(np.max, first, max_id) + 1, get_static_size(np.max, second, max_id) + 1
    return factorize_pairs(first, second, shape, np.ones(len(first), bool)).ids


def _sum_within_groups(groups: Int[Array, " n"], values: Float[Array, " n"]) -> Float[Array, " n"]:
    return take(segment_sum(groups, values, len(groups)), groups)

"""Importance ratios of the target policy to the behavior policy, and their normalization.

Rows with the same normalizer form a group. The normalizer of group 0 is the number of episodes,
and that of group t + 1 is the sum of the ratios at time step t.
"""

from __future__ import annotations

from typing import NamedTuple

import chex
import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Bool, Float, Int, Shaped

from jaxfqe._core.arrays import as_float, namespace, take
from jaxfqe._core.indexing import cumulative_max, segment_max, segment_sum
from jaxfqe._core.padding import get_padded_size
from jaxfqe._core.pytree import pytree
from jaxfqe._core.tracing import stop_gradient
from jaxfqe._core.typing import Array, StatusCode
from jaxfqe._linalg.sparse import DenseMatrix, SparseMatrix, build_matrix
from jaxfqe.models.diagnostics import Diagnostics
from jaxfqe.models.importance.propensities import Propensities
from jaxfqe.models.task import Task, require_whole_episodes
from jaxfqe.policies import ActionDistribution, PolicyInputs

_MAX_LOG_RATIO = 30  # the square of a ratio must fit in float32
_EMPTY_LOG_SCALE = -1e30  # finite, so that the difference of two is not NaN
_MIN_Z_SCORE = 3  # of a mean ratio below 1, to count as missing support


class ImportanceRatios(NamedTuple):
    """The cumulative importance ratios of the log's rows, up to the horizon."""

    log_ratio: Float[Array, " N"]  # of the product up to and including the row; may be -inf
    time_step: Int[Array, " N"]  # 0 on excluded rows
    is_included: Bool[Array, " N"]  # false on padding and beyond the horizon
    length: Int[Array, " K"]  # in included rows
    last_row: Int[Array, " K"]  # the last included one
    is_truncated: Bool[Array, " K"]  # whether the log lacks steps within the horizon
    num_steps: int  # at least the maximum length
    unsupported_fraction: Float[Array, ""] | None = None  # by an estimated behavior policy


def compute_ratios(
    task: Task, propensities: Propensities
) -> tuple[ImportanceRatios, ActionDistribution, StatusCode]:
    """Compute the ratios, and return them with the target policy's distribution at each row."""
    data = task.data
    if task.initial is not None:
        raise ValueError(
            "initial is set, but importance sampling supports only the logged initial "
            "observations. Omit `initial`."
        )
    status = propensities.status | require_whole_episodes(data, "importance sampling")
    inputs = PolicyInputs.from_observations(data, np.arange(len(data.reward)))
    distribution, policy_status = task.policy.choose(inputs)
    status |= policy_status | task.require_actions(distribution)
    _require_discrete_actions(distribution)
    probability, propensity = distribution.get_probability(data.action), propensities.values

    max_length, num_steps = _count_steps(task)
    time_step, xp = data.step, namespace(probability, propensity, data.length)
    is_included = data.valid & (time_step < max_length)
    is_possible = is_included & (probability > 0)
    log_target, log_behavior = (
        xp.log(xp.where(is_possible, values, 1)) for values in (probability, propensity)
    )
    log_ratio = xp.where(is_possible, log_target - log_behavior, -np.inf)

    length = data.length.clip(max=max_length)
    last_row = (data.start + length - 1).clip(0)
    is_truncated = data.is_episode & ((length == 0) | ~take(data.terminated, last_row))
    if task.horizon is not None:
        is_truncated &= length < task.horizon
    ratios = ImportanceRatios(
        _accumulate_within_episodes(log_ratio, time_step, max_length),
        namespace(time_step, is_included).where(is_included, time_step, 0),
        is_included,
        length,
        last_row,
        is_truncated,
        num_steps,
    )
    if propensities.estimate is not None:
        is_unsupported = propensities.estimate.mark_unsupported(get_candidate_actions(distribution))
        unsupported_mass = (distribution.probability * as_float(is_unsupported)).sum(1)
        fraction = _compute_unsupported_fraction(task, ratios, unsupported_mass)
        ratios = ratios._replace(unsupported_fraction=fraction)
    return ratios, distribution, status


def get_candidate_actions(distribution: ActionDistribution) -> Shaped[Array, "n m ..."]:
    """Return the candidates of `distribution`, also if they are the implicit ids."""
    if distribution.action is not None:
        return distribution.action
    shape = distribution.probability.shape
    return np.broadcast_to(np.arange(shape[1], dtype=np.int32), shape)


def _compute_unsupported_fraction(
    task: Task, ratios: ImportanceRatios, unsupported_mass: Float[Array, " N"]
) -> Float[Array, ""]:
    """Average the target's mass on unsupported actions over the steps that it reaches."""
    xp, time_step = namespace(ratios.log_ratio, task.weights, task.discount), ratios.time_step
    log_ratio = xp.where(time_step > 0, xp.roll(ratios.log_ratio, 1), 0)
    occupancy = xp.exp(xp.minimum(log_ratio, _MAX_LOG_RATIO)) * task.discount ** as_float(time_step)
    occupancy *= take(task.weights, task.data.episode) * as_float(ratios.is_included)
    return (occupancy * unsupported_mass).sum() / occupancy.sum()


def compute_ratio_diagnostics(
    task: Task, ratios: ImportanceRatios, is_truncation_unsupported: bool
) -> Diagnostics:
    """Measure the support by the mean ratio, which is 1 if the log covers the target policy."""
    weights, discount = task.weights, task.discount
    xp = namespace(ratios.log_ratio, weights, discount)
    ratio = xp.exp(xp.minimum(ratios.log_ratio, _MAX_LOG_RATIO))
    # This is each episode's discounted mean ratio. Its last ratio holds for all later steps.
    row_terms = (1 - discount) * discount ** as_float(ratios.time_step) * ratio
    last_ratio = xp.where(ratios.length > 0, take(ratio, ratios.last_row), 1)
    tail_terms = discount ** as_float(ratios.length) * last_ratio
    episode_ratio = segment_sum(task.data.episode, row_terms, len(weights)) + tail_terms

    total_weight = weights.sum()
    mean, mean_square = ((weights * episode_ratio**power).sum() / total_weight for power in (1, 2))
    standard_error = xp.sqrt(xp.maximum(mean_square - mean**2, 0) / total_weight)
    unsupported_fraction = xp.where(1 - mean > _MIN_Z_SCORE * standard_error, 1 - mean, 0)
    if ratios.unsupported_fraction is not None:
        unsupported_fraction = xp.maximum(unsupported_fraction, ratios.unsupported_fraction)
    if is_truncation_unsupported:
        truncated_terms = weights * tail_terms * as_float(ratios.is_truncated)
        unsupported_fraction += truncated_terms.sum() / total_weight
    return Diagnostics(
        unseen_share=xp.minimum(unsupported_fraction, 1),
        thin_share=0 * unsupported_fraction,
        effective_sample_size=total_weight * mean**2 / xp.where(mean_square > 0, mean_square, 1),
    )


@pytree
class RatioSums:
    """The sum of the ratios at each of T time steps. An ended episode keeps its last ratio.

    Ratios can exceed the range of floats, so each step's are scaled by their maximum, and those of
    the ended episodes by the maximum among them.
    """

    active: SparseMatrix | DenseMatrix  # [T, K]
    newly_ended: SparseMatrix | DenseMatrix  # [T, K], at the step after each episode's last
    ended_decay: Float[Array, " T"]  # the ended episodes' previous scale over their current one
    ended_scale: Float[Array, " T"]  # their current scale over that of the step

    def __call__(self, weights: Float[Array, "K B"]) -> Float[Array, "T B"]:
        def accumulate(total: Array, inputs: tuple[Array, Array]) -> tuple[Array, Array]:
            decay, newly_ended = inputs
            total = decay * total + newly_ended
            return total, total

        inputs = self.ended_decay, self.newly_ended @ weights
        _, ended = jax.lax.scan(accumulate, 0 * weights[0], inputs)
        return self.active @ weights + self.ended_scale[:, None] * ended


class ImportanceWeights(NamedTuple):
    """Each reward is multiplied by `row_weight`, and divided by the normalizer of its `group`."""

    row_weight: Float[Array, " N"]  # includes the discount
    group: Int[Array, " N"]
    num_groups: int
    ratio_sums: RatioSums | None  # the normalizers of the groups from 1 on


def build_importance_weights(
    task: Task, ratios: ImportanceRatios, is_self_normalized: bool
) -> ImportanceWeights:
    """Discount the ratios, and assign each row to its normalization group."""
    discounts = task.discount ** as_float(ratios.time_step) * as_float(ratios.is_included)
    if is_self_normalized:
        scaled_ratio, sums = _scale_ratios(task, ratios)
        group, num_groups = ratios.time_step + 1, ratios.num_steps + 1
        return ImportanceWeights(discounts * scaled_ratio, group, num_groups, sums)
    with np.errstate(over="ignore"):  # an overflow makes the estimate infinite, which is an error
        row_weight = discounts * namespace(ratios.log_ratio).exp(ratios.log_ratio)
    return ImportanceWeights(row_weight, 0 * ratios.time_step, 1, None)


def compute_normalizers(
    ratio_sums: RatioSums | None, weights: Float[Array, "K B"]
) -> Float[Array, "groups B"]:
    chex.assert_rank(weights, 2)
    total = weights.sum(0, keepdims=True)
    return total if ratio_sums is None else jnp.concatenate([total, ratio_sums(weights)])


def _require_discrete_actions(distribution: ActionDistribution) -> None:
    actions = distribution.action
    if actions is not None and (actions.ndim > 2 or actions.dtype.kind == "f"):
        raise ValueError(
            "importance sampling needs the target policy's probability of each logged action, but "
            "the policy returns continuous actions. Encode the actions as integers, or use a model "
            "such as Linear."
        )


def _count_steps(task: Task) -> tuple[int, int]:
    """Return a bound on the episode length within the horizon, and its padded size."""
    data, horizon = task.data, task.horizon or np.iinfo(np.int32).max
    if (max_length := data.max_length) is None:
        num_steps = min(len(data.reward), horizon)
        return num_steps, num_steps
    max_length = min(max_length, horizon)
    return max_length, min(get_padded_size(max_length), horizon)


def _accumulate_within_episodes(
    values: Float[Array, " N"], time_step: Int[Array, " N"], max_length: int
) -> Float[Array, " N"]:
    """Compute cumulative sums by doubling; differences of one global sum would lose accuracy."""
    xp = namespace(values, time_step)
    for power in range((max_length - 1).bit_length()):
        values = values + xp.where(time_step >= 1 << power, xp.roll(values, 1 << power), 0)
    return values


def _scale_ratios(task: Task, ratios: ImportanceRatios) -> tuple[Float[Array, " N"], RatioSums]:
    """Divide each ratio by the maximum at its time step, and build their sums."""
    xp, episode = namespace(ratios.log_ratio, task.weights), task.data.episode
    num_steps, has_weight = ratios.num_steps, task.weights > 0
    log_ratio = xp.where(ratios.is_included & take(has_weight, episode), ratios.log_ratio, -np.inf)
    ends_early = has_weight & (ratios.length > 0) & (ratios.length < num_steps)
    final_log_ratio = xp.where(ends_early, take(log_ratio, ratios.last_row), -np.inf)
    end_step = namespace(ends_early).where(ends_early, ratios.length, 0)

    ended_log_scale = cumulative_max(_compute_log_scales(end_step, final_log_ratio, num_steps))
    log_scale = xp.maximum(
        _compute_log_scales(ratios.time_step, log_ratio, num_steps), ended_log_scale
    )
    scaled_ratio = xp.exp(log_ratio - take(log_scale, ratios.time_step))
    scaled_final_ratio = xp.exp(final_log_ratio - take(ended_log_scale, end_step))
    shape, episodes = (num_steps, len(has_weight)), np.arange(len(has_weight), dtype=np.int32)
    return scaled_ratio, RatioSums(
        build_matrix(ratios.time_step, episode, scaled_ratio, shape, ratios.is_included),
        build_matrix(end_step, episodes, scaled_final_ratio, shape, ends_early),
        xp.exp(-xp.diff(ended_log_scale, prepend=ended_log_scale[:1])),
        xp.exp(ended_log_scale - log_scale),
    )


def _compute_log_scales(
    steps: Int[Array, " n"], log_ratio: Float[Array, " n"], num_steps: int
) -> Float[Array, " num_steps"]:
    return segment_max(steps, stop_gradient(log_ratio), num_steps, _EMPTY_LOG_SCALE)

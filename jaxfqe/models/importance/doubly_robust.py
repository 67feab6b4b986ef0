"""Doubly robust estimation: importance sampling with a fitted Q-function as control variate."""

from __future__ import annotations

import dataclasses
import math
from collections.abc import Sequence
from typing import NamedTuple

import chex
import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Bool, Float, Int

from jaxfqe._core.arrays import as_float, namespace, pad, safe_divide, take
from jaxfqe._core.compat import is_concrete
from jaxfqe._core.executor import CostEstimate
from jaxfqe._core.indexing import Groups, factorize_pairs, segment_sum, tile_segments
from jaxfqe._core.jit_cache import jit_without_fusion
from jaxfqe._core.padding import get_padded_size
from jaxfqe._core.pytree import PartitionedPyTree, partition, pytree, static
from jaxfqe._core.typing import Array, PyTree, StatusCode
from jaxfqe._core.validation import Status, require, require_integer
from jaxfqe._linalg.sparse import DenseMatrix, SparseMatrix, build_matrix
from jaxfqe.episodes import Episodes
from jaxfqe.features.inputs import as_vectors
from jaxfqe.models.base import Estimator, FitResult, Model, Selection
from jaxfqe.models.importance.propensities import (
    Propensities,
    PropensitySource,
    get_propensities,
    select_source,
    validate_source,
)
from jaxfqe.models.importance.ratios import (
    ImportanceRatios,
    build_importance_weights,
    compute_normalizers,
    compute_ratio_diagnostics,
    compute_ratios,
    get_candidate_actions,
)
from jaxfqe.models.importance.sampling import ImportanceEstimator
from jaxfqe.models.tabular import Tabular
from jaxfqe.models.task import Task
from jaxfqe.models.transitions import are_state_ids
from jaxfqe.policies import ActionDistribution, Policy, PolicyInputs

_MAX_TILE_WIDTH = 512
_MIN_TILE_COUNT = 16  # approximate; the count is padded, which must add little
_MAX_FOLD_CHI_SQUARED = 12
_ONE_EPISODE_MESSAGE = (
    "the log has 1 episode with a positive weight, but DoublyRobust needs at least 2, because it "
    "evaluates each episode with a Q-function that is fitted to the others."
)


@jax.tree_util.register_static
@dataclasses.dataclass(frozen=True)
class DoublyRobust(Model):
    """The value of a fitted Q-function, plus per-decision importance sampling of its residuals.

    Each episode is evaluated with a Q-function that is fitted without it, and refitted in every
    replicate. With correct propensities, the unweighted estimate is unbiased for any Q-function.
    Its gradient holds Q and estimated propensities constant.

    Args:
        model: The model that fits Q, such as `Tabular(num_states, num_actions)`. Its Q-function
            receives `step` only if the model has a true attribute `per_step`.
        weighted: Whether to normalize the ratios at each step, as in `ImportanceSampling`.
        num_folds: Number of folds, to which the episodes are assigned round-robin unless the log
            repeats with that period. Each fold needs one fit per replicate.
        propensity: The source of the propensities, as in `ImportanceSampling`.

    Raises:
        TypeError: If `model` is not a `Model`.
        ValueError: If `num_folds` is not an integer of at least 2, or `propensity` is unknown.

    Examples:
        >>> import jaxfqe as fqe
        >>> data = fqe.Episodes.from_transitions(
        ...     episode=[0, 1, 2, 3],
        ...     observation=[0, 0, 0, 0],
        ...     action=[0, 0, 1, 1],
        ...     reward=[0.0, 1.0, 2.0, 4.0],
        ...     next_observation=[0, 0, 0, 0],
        ...     terminated=[True, True, True, True],
        ...     propensity=[0.5, 0.5, 0.5, 0.5],
        ... )
        >>> fit = fqe.evaluate(fqe.DoublyRobust(fqe.Tabular(1, 2)), data, [[0.0, 1.0]])
        >>> print(f"{fit.value:.2f}")
        3.00
    """

    model: Model
    weighted: bool = False
    num_folds: int = 2
    propensity: PropensitySource = dataclasses.field(default="auto", kw_only=True)

    def __post_init__(self) -> None:
        if not isinstance(self.model, Model):
            raise TypeError(
                f"model is {self.model!r}, but must be a model such as `jaxfqe.Tabular(S, A)`."
            )
        require_integer("num_folds", self.num_folds, 2)
        validate_source(self.propensity)

    def select(self, task: Task, policies: Sequence[Policy]) -> Selection:
        source, explanation = select_source(task, self.propensity)
        selection = self.model.select(task, policies)
        assert selection.model is not None
        # The correction removes the error of Q, so the intervals need no allowance for it.
        model = selection.model.wrap(
            lambda inner: dataclasses.replace(self, model=inner, propensity=source)
        )
        selection = Selection(model, selection.description, selection.reasons)
        if explanation.description:
            return selection.extend(model, explanation.description, *explanation.reasons)
        return selection

    def summarize(self, task: Task) -> Propensities:
        return get_propensities(task, self.propensity)

    def prepare(self, task: Task, summary: Propensities) -> tuple[Estimator, StatusCode]:
        ratios, distribution, status = compute_ratios(task, summary)
        has_weight = task.weights > 0
        status |= require(
            has_weight.sum() >= 2, Status.TOO_FEW_EPISODES, lambda: _ONE_EPISODE_MESSAGE
        )
        importance = build_importance_weights(task, ratios, self.weighted)
        observation, terms, policy_status = _build_terms(
            task, ratios, distribution, importance.row_weight
        )
        is_per_step, num_half_steps = bool(self.model.per_step), 1
        if self.weighted or is_per_step:
            num_half_steps = 2 * ratios.num_steps + 1
        else:  # all steps have one Q-function and one normalizer, so their queries can be merged
            terms = terms._replace(half_step=0 * terms.half_step)
        pair_ids, num_pairs = _assign_pair_ids(observation, terms, self.model)
        if are_state_ids(observation):  # they need no table, whose size would select the program
            state = take(observation, terms.observation_index)
            observation, terms = None, terms._replace(observation_index=state)

        fold_ids, folds = _assign_folds(task.data, has_weight, self.num_folds), []
        masks = [has_weight & (fold_ids == fold_index) for fold_index in range(self.num_folds)]
        fold_queries = _build_queries(terms, pair_ids, (num_half_steps, num_pairs), masks)
        for is_held_out, queries in zip(masks, fold_queries, strict=True):
            training_task = dataclasses.replace(task, weights=task.weights * as_float(~is_held_out))
            refit, model_status = _Refit.from_task(self.model, training_task, is_per_step)
            folds.append(_Fold(refit, queries))
            status |= model_status
        diagnostics = compute_ratio_diagnostics(task, ratios, is_truncation_unsupported=False)
        sampling = ImportanceEstimator.from_task(task, importance, diagnostics)
        return _DoublyRobustEstimator(sampling, observation, tuple(folds)), status | policy_status


def _assign_folds(data: Episodes, has_weight: Bool[Array, " K"], num_folds: int) -> Array:
    """Assign folds round-robin, with a pseudorandom start in each round if the log is periodic."""
    xp, rank = namespace(data, has_weight), has_weight.cumsum(dtype=np.int32) - 1
    rows = data.start.clip(max=len(data.reward) - 1)
    columns = as_vectors(take((data.observation, data.action), rows))
    weight = as_float(has_weight)[:, None]
    columns = xp.where(weight > 0, columns - columns[:1], 0)
    columns = weight * (columns - columns.sum(0, keepdims=True) / weight.sum())
    imbalance = (as_float(rank % num_folds == 0)[:, None] * columns).sum(0)
    is_periodic = (num_folds * imbalance**2 > _MAX_FOLD_CHI_SQUARED * (columns**2).sum(0)).any()
    offsets = np.random.default_rng(0).integers(num_folds, size=len(rank), dtype=np.int32)
    return (rank + xp.where(is_periodic, take(offsets, rank // num_folds), 0)) % num_folds


class _ControlVariateTerms(NamedTuple):
    """n terms `coefficient * Q`. Each step adds V at its observation and subtracts a Q-value."""

    observation_index: Int[Array, " n"]
    action: Int[Array, " n"]
    coefficient: Float[Array, " n"]
    episode_index: Int[Array, " n"]
    half_step: Int[Array, " n"]  # 2 t for a term of V at step t, and 2 t + 1 for the Q-value


class _QValueQueries(NamedTuple):
    """The distinct arguments of Q in some terms, in T tiles of one half step each."""

    observation_index: Int[Array, "T width"]
    action: Int[Array, "T width"]
    half_step: Int[Array, " T"]
    coefficients: SparseMatrix | DenseMatrix  # [T * width, K]


@pytree
class _Refit:
    """A model that is prepared on some episodes, and is refitted under their weights."""

    estimator: Estimator
    is_training_episode: Bool[Array, " K"]
    summary: PartitionedPyTree
    model: Model = static()
    is_per_step: bool = static()

    @classmethod
    def from_task(cls, model: Model, task: Task, is_per_step: bool) -> tuple[_Refit, StatusCode]:
        summary = model.summarize(task)
        estimator, status = model.prepare(task, summary)
        if not estimator.compiled:
            raise ValueError(
                f"model is a {type(model).__name__}, which runs on the host, but DoublyRobust "
                "refits it in compiled code. Use a model such as Tabular or Linear."
            )
        return cls(estimator, task.weights > 0, partition(summary), model, is_per_step), status

    def fit_parameters(self, weights: Float[Array, "B K"]) -> PyTree:
        """Fit the parameters of Q, with a trailing axis of size B."""
        return self.estimator.parameters_batch(_mask_weights(weights.T, self.is_training_episode).T)

    def compute_q_values(
        self, parameters: PyTree, observation: PyTree, action: Int[Array, " n"], step: Array
    ) -> Float[Array, " n"]:
        q = self.model.fitted_q(self.summary.combine(), parameters)
        if q is None:
            raise ValueError(
                f"model is a {type(self.model).__name__}, which fits no Q-function. Pass a model "
                "such as Tabular or Linear to DoublyRobust."
            )
        # A user's pooled Q-function need not accept `step`.
        return q(observation, action, step=step) if self.is_per_step else q(observation, action)


@pytree
class _Fold:
    refit: _Refit  # on the other folds
    queries: _QValueQueries

    def compute_control_variate(
        self,
        observation: PyTree,
        weights: Float[Array, "B K"],
        normalizers: Float[Array, "groups B"],
    ) -> Float[Array, " B"]:
        # To first order, the error of Q does not affect the estimate, so it needs no gradient.
        refit, fixed_weights = jax.lax.stop_gradient((self.refit, weights))
        parameters, queries = refit.fit_parameters(fixed_weights), self.queries

        def sum_tile(tile: tuple[Array, ...]) -> Array:
            observation_index, action, half_step, coefficients = tile
            rows = (
                observation_index if observation is None else take(observation, observation_index)
            )
            arguments = rows, action, half_step // 2
            q_values = jax.vmap(lambda row: refit.compute_q_values(row, *arguments), -1, -1)(
                parameters
            )
            chex.assert_equal_shape([q_values, coefficients])
            # Any Q-function is a valid control variate, so 0 replaces a failed fit.
            q_values = jnp.where(jnp.isfinite(q_values), q_values, 0)
            normalizer = jnp.asarray(normalizers).at[(half_step + 1) // 2].get(mode="clip")
            return safe_divide((coefficients * q_values).sum(0), normalizer)

        coefficients = (queries.coefficients @ weights.T).reshape(*queries.action.shape, -1)
        tiles = queries.observation_index, queries.action, queries.half_step, coefficients
        return jax.lax.map(sum_tile, tiles).sum(0)


@pytree
class _DoublyRobustEstimator(Estimator):
    sampling: ImportanceEstimator
    observation: PyTree | None  # indexed by the queries; None if their indices are the state ids
    folds: tuple[_Fold, ...]

    @property
    def cost(self) -> CostEstimate:
        refit_cost, queries = self.folds[0].refit.estimator.cost, self.folds[0].queries
        num_elements = self.sampling.cost.elements_per_item + refit_cost.elements_per_item
        return CostEstimate(num_elements + 4 * queries.action.size, refit_cost.cpu_batch_size)

    def solve(self, weights: Float[Array, " K"]) -> Float[Array, ""]:
        return self.solve_batch(weights[None])[0]

    def solve_batch(self, tally: Float[Array, "B K"]) -> Float[Array, " B"]:
        normalizers = compute_normalizers(self.sampling.ratio_sums, tally.T)
        control_variates = (
            fold.compute_control_variate(self.observation, tally, normalizers)
            for fold in self.folds
        )
        return sum(control_variates, self.sampling.solve_batch(tally))

    def analyze(self, weights: Float[Array, " K"]) -> FitResult:
        return Estimator.analyze(self, weights)._replace(diagnostics=self.sampling.diagnostics)


@jit_without_fusion
def _mask_weights(weights: Float[Array, "K B"], mask: Bool[Array, " K"]) -> Float[Array, "K B"]:
    """Zero the weights outside `mask`, with the replicates last, as sparse products read them."""
    return jnp.where(mask[:, None], weights, 0)


def _build_terms(
    task: Task,
    ratios: ImportanceRatios,
    distribution: ActionDistribution,
    row_weight: Float[Array, " N"],
) -> tuple[PyTree, _ControlVariateTerms, StatusCode]:
    """Return the observations, the terms that index them, and a status.

    The observations are those of the rows, then each episode's final one, whose V replaces the
    steps that truncation removed.
    """
    data, last_row = task.data, ratios.last_row
    # A `TransitionBatch` would query the policy at N next observations, of which only K are needed.
    inputs = PolicyInputs.from_next_observations(data)
    observation, step, is_ignored = take(
        (inputs.observation, inputs.step, inputs.is_ignored), last_row
    )
    final_inputs = inputs._replace(
        observation=observation,
        format_location=lambda episode: data.format_row_location(int(last_row[episode])),
        step=step,
        row=last_row,
        is_ignored=is_ignored,
    )
    final_distribution, status = task.policy.choose(final_inputs)

    xp, time_step = namespace(row_weight, ratios.time_step), ratios.time_step
    value_weight = xp.where(time_step == 0, 1, task.discount * xp.roll(row_weight, 1))
    value_weight = xp.where(ratios.is_included | (data.step == 0), value_weight, 0)
    final_weight = (
        task.discount
        * take(row_weight, last_row)
        * as_float(ratios.is_truncated & (ratios.length > 0))
    )
    rows, episodes = (np.arange(size, dtype=np.int32) for size in (len(time_step), len(last_row)))
    logged_action = data.action.astype(np.int32)
    terms = _concatenate(
        _build_value_terms(rows, distribution, value_weight, data.episode, time_step),
        _ControlVariateTerms(rows, logged_action, -row_weight, data.episode, 2 * time_step + 1),
        _build_value_terms(
            len(rows) + episodes, final_distribution, final_weight, episodes, ratios.length
        ),
    )
    num_observations = len(rows) + len(episodes)
    indices = pad(np.arange(num_observations), get_padded_size(num_observations))
    return take(_concatenate(data.observation, observation), indices), terms, status


def _build_value_terms(
    observation_index: Int[Array, " n"],
    distribution: ActionDistribution,
    weight: Float[Array, " n"],
    episode_index: Int[Array, " n"],
    time_step: Int[Array, " n"],
) -> _ControlVariateTerms:
    """Expand `weight * V` into one term for each candidate action of the target policy."""
    num_candidates = distribution.probability.shape[1]
    return _ControlVariateTerms(
        observation_index.repeat(num_candidates),
        get_candidate_actions(distribution).astype(np.int32).ravel(),
        (weight[:, None] * distribution.probability).ravel(),
        episode_index.repeat(num_candidates),
        2 * time_step.repeat(num_candidates),
    )


def _assign_pair_ids(
    observation: PyTree, terms: _ControlVariateTerms, model: Model
) -> tuple[Int[Array, " n"], int]:
    """Return ids that terms with the same state and action share, and the number of ids."""
    if isinstance(model, Tabular) and model.num_states * model.num_actions < 1 << 30:
        state, shape = observation.astype(np.int32), (model.num_states, model.num_actions)
    elif are_state_ids(observation) and is_concrete(observation, terms.action):
        states, state = np.unique(observation, return_inverse=True)
        shape = len(states), int(terms.action.max()) + 1
    else:
        return np.arange(len(terms.action), dtype=np.int32), len(terms.action)
    pair_ids = take(state, terms.observation_index) * shape[1] + terms.action
    return pair_ids.clip(0, math.prod(shape) - 1), math.prod(shape)


def _build_queries(
    terms: _ControlVariateTerms,
    pair_ids: Int[Array, " n"],
    shape: tuple[int, int],
    fold_masks: list[Bool[Array, " K"]],
) -> list[_QValueQueries]:
    """Merge each fold's terms by half step and pair id, which lie within `shape`.

    All folds get the same tile shape, so that fewer combinations of shapes are compiled.
    """
    num_half_steps, num_episodes = shape[0], len(fold_masks[0])
    term_masks = [take(mask, terms.episode_index) & (terms.coefficient != 0) for mask in fold_masks]
    fold_groups = [factorize_pairs(terms.half_step, pair_ids, shape, mask) for mask in term_masks]
    max_groups, xp = max(groups.size for groups in fold_groups), namespace(fold_groups)
    mean_length = max_groups // max(num_half_steps, _MIN_TILE_COUNT)
    width = min(1 << 2 * (mean_length.bit_length() // 2), _MAX_TILE_WIDTH)  # a power of 4

    def count_groups(groups: Groups) -> Int[Array, " half_steps"]:
        half_step = take(terms.half_step, groups.representative)
        half_step = xp.where(groups.is_valid, half_step, num_half_steps)
        return segment_sum(half_step, groups.is_valid.astype(np.int32), num_half_steps)

    fold_lengths = list(map(count_groups, fold_groups))

    def get_tile_count(_: int) -> int:
        return get_padded_size(max(int((-(-lengths // width)).sum()) for lengths in fold_lengths))

    def tile_groups(groups: Groups, lengths: Array, is_valid: Array) -> _QValueQueries:
        tiles, padding = tile_segments(lengths, width, max_groups, get_tile_count), -lengths % width
        offsets = xp.cumsum(padding, dtype=np.int32) - padding
        entries = (
            groups.ids + take(offsets, terms.half_step),
            terms.episode_index,
            terms.coefficient,
        )
        term_index = take(groups.representative, tiles.indices)
        return _QValueQueries(
            *take((terms.observation_index, terms.action), term_index),
            tiles.segment,
            build_matrix(*entries, (tiles.indices.size, num_episodes), is_valid),
        )

    return list(map(tile_groups, fold_groups, fold_lengths, term_masks))


def _concatenate(*trees: PyTree) -> PyTree:
    with jax.numpy_dtype_promotion("standard"):  # the two observation columns may differ in dtype
        return jax.tree.map(lambda *leaves: namespace(leaves).concatenate(leaves), *trees)

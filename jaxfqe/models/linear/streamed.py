"""Pooled linear FQE on a log whose features do not fit on one device."""

from __future__ import annotations

import dataclasses
import functools
from collections.abc import Callable, Iterator, Sequence
from typing import ClassVar, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Float, Int

from jaxfqe._core.arrays import as_float, pad, take
from jaxfqe._core.compat import is_eager
from jaxfqe._core.executor import CostEstimate
from jaxfqe._core.jit_cache import jit
from jaxfqe._core.padding import get_padded_size
from jaxfqe._core.typing import Array, PyTree, StatusCode
from jaxfqe._core.validation import require_integer
from jaxfqe._linalg.moments import ChunkIndex, HostStreamedMoments
from jaxfqe._linalg.projected import BellmanSolver, Moments
from jaxfqe._linalg.whitening import (
    Ridge,
    WhiteningTransform,
    fit_whitening_from_qr,
    update_qr_factor,
)
from jaxfqe.models.base import Estimator, FitResult, Model, QFunction, Selection
from jaxfqe.models.linear.design import Design, build_ridge, index_features
from jaxfqe.models.linear.featurize import FeatureFunction, build_feature_function, count_features
from jaxfqe.models.linear.model import (
    Linear,
    build_pooled_batch,
    require_nonnegative_actions,
)
from jaxfqe.models.linear.pooled import FeatureBatch, LinearEstimator, LinearQ, build_from_design
from jaxfqe.models.task import Task
from jaxfqe.models.transitions import get_location_formatters
from jaxfqe.policies import Policy

_SHARD_ELEMENTS = 1 << 24  # in the features of one shard, by default
_CPU_BATCH_SIZE = 2048  # each batch of replicates costs a pass over the log


class StreamedSummary(NamedTuple):
    """The whole log's basis, and its partition into shards of episodes."""

    features: FeatureFunction
    ridge: Ridge
    basis: WhiteningTransform
    shards: list[Int[np.ndarray, " k"]]
    action_rank: int

    def build_design(self, shard_task: Task) -> Design:
        index, values = index_features(self.features, shard_task.data, shard_task.data.length)
        return Design(index, values, self.ridge, self.basis)


@jax.tree_util.register_static
@dataclasses.dataclass(frozen=True)
class Streamed(Model):
    """A linear model whose log stays on the host, and is copied to the device one shard at a time.

    The estimate, influences and replicates are those of `model`, up to rounding. The diagnostics
    are estimated from one shard. It does not run under `jit`, `vmap` or `grad`.

    Args:
        model: A `Linear` without `per_step=True`, or a `WithHistory` of one. It pools the steps.
        part_size: Approximate number of transitions in a shard. By default, their features have 16
            million elements. An episode is never split.

    Raises:
        ValueError: If `model` is of another kind, or `part_size` is not a positive integer.
    """

    model: Model
    part_size: int | None = None

    def __post_init__(self) -> None:
        if isinstance(self.model, Model):
            self.model.wrap(_require_pooled_linear)
        else:
            _require_pooled_linear(self.model)
        if self.part_size is not None:
            require_integer("part_size", self.part_size)

    def select(self, task: Task, policies: Sequence[Policy]) -> Selection:
        return Selection(self.model.wrap(lambda inner: dataclasses.replace(self, model=inner)))

    def summarize(self, task: Task) -> StreamedSummary:
        if not is_eager(vars(task)):
            raise ValueError("Streamed reads its log on the host. Call it outside jit and grad.")
        require_nonnegative_actions(task.data)
        model = _require_pooled_linear(self.model)
        features = build_feature_function(model.features, task.data)
        num_rows = self.part_size or _SHARD_ELEMENTS // count_features(features, task.data)
        shards = _partition_episodes(task, num_rows)
        ridge = build_ridge(model.ridge, features, task.weights)
        state: tuple[Array, Array] | None = None
        for episodes in shards:
            shard = _select_episodes(task, episodes)
            index, values = index_features(features, shard.data, shard.data.length)
            state = jax.block_until_ready(_update_qr_state(state, index, values, shard.weights))
        assert state is not None
        basis = _fit_whitening_from_qr(*state, ridge)
        return StreamedSummary(features, ridge, basis, shards, task.data.action.ndim - 1)

    def prepare(self, task: Task, summary: StreamedSummary) -> tuple[Estimator, StatusCode]:
        status = task.starts()[2]
        sample = _select_episodes(task, summary.shards[0])
        total_rows, sample_rows = (t.weights @ t.data.length for t in (task, sample))
        sample_weights = sample.weights * float(total_rows / sample_rows)
        estimator, _ = build_from_design(
            build_pooled_batch(sample)[0],
            summary.features,
            summary.build_design(sample),
            sample_weights,
            task.horizon,
            _require_pooled_linear(self.model).method,
            get_location_formatters(sample),
        )
        load_shards = functools.partial(_load_shards, task, summary, estimator.solver.reward_scale)
        moments = HostStreamedMoments[Moments](load_shards).compute_moments(task.weights[None])
        estimator = LinearEstimator(
            dataclasses.replace(estimator.batch, episode_cross_moments=None),
            _fit_reference(estimator.solver, moments),
        )
        return StreamedEstimator(
            load_shards, task.weights, moments, estimator, sample_weights
        ), status

    def fitted_q(self, summary: StreamedSummary, parameters: PyTree) -> QFunction:
        return LinearQ(summary.features, summary.basis, parameters, summary.action_rank)


def _require_pooled_linear(model: object) -> Linear:
    if not isinstance(model, Linear) or model.per_step:
        raise ValueError(
            f"model is {model!r}, but must be a `Linear` with per_step=False. `Tabular` needs no "
            "streaming, since it counts transitions on the host."
        )
    return model


class Shard(NamedTuple):
    """Some episodes on the device: a `MomentSource` under the whole log's weights."""

    episodes: Int[Array, " k"]  # their indices in the log; those of padding are out of range
    batch: FeatureBatch
    initial_weight: Float[Array, ""]  # 0 if its initial states are placeholders, and otherwise 1

    @jit
    def compute_moments(self, weights: Float[Array, "B K"]) -> Moments:
        batch = self.batch
        if len(weights) > 1:
            grams = batch.design.chunked_grams.precompute()
            batch = dataclasses.replace(
                batch,
                design=dataclasses.replace(batch.design, episode_grams=grams),
                episode_cross_moments=batch.chunked_cross_moments.precompute(),
            )
        moments = batch.compute_moments(
            jnp.take(weights, self.episodes, axis=1, mode="fill", fill_value=0)
        )
        return moments._replace(
            initial_features=self.initial_weight * moments.initial_features,
            initial_mass=self.initial_weight * moments.initial_mass,
        )

    @jit
    def compute_influence(self, weights: Array, gradient: Moments) -> Float[Array, " K"]:
        """Return the influences, which are 0 outside this shard, from the moments' `gradient`."""
        return jax.vjp(self.compute_moments, weights[None])[1](gradient)[0][0]


@dataclasses.dataclass(frozen=True)
class StreamedEstimator(Estimator):
    """Each of its methods makes a pass over the shards."""

    compiled: ClassVar[bool] = False

    load_shards: Callable[[], Iterator[Shard]]
    weights: Float[Array, " K"]  # of the estimate
    moments: Moments  # under `weights`
    sample: LinearEstimator  # the first shard's rows for diagnostics, and the whole log's solver
    sample_weights: Float[Array, " k"]  # scaled to the size of the whole log

    @property
    def cost(self) -> CostEstimate:
        return self.sample.cost._replace(cpu_batch_size=_CPU_BATCH_SIZE)

    def solve(self, weights: Float[Array, " K"]) -> Float[Array, ""]:
        return self.solve_batch(weights[None])[0]

    def solve_batch(self, tally: Float[Array, "B K"]) -> Float[Array, " B"]:
        moments = HostStreamedMoments[Moments](self.load_shards).compute_moments(tally)
        return _solve_batch(self.sample.solver, moments)

    def analyze(self, weights: Float[Array, " K"]) -> FitResult:
        moments = self.moments
        if not np.array_equal(weights, self.weights):
            moments = HostStreamedMoments[Moments](self.load_shards).compute_moments(weights[None])
        fit, gradient = _analyze_moments(self.sample, moments, self.sample_weights)
        influences = (shard.compute_influence(weights, gradient) for shard in self.load_shards())
        return fit._replace(influence=functools.reduce(np.add, map(np.asarray, influences)))


_analyze_moments = jit(LinearEstimator.analyze_moments)
_fit_reference = jit(BellmanSolver.fit_reference)
_fit_whitening_from_qr = jit(fit_whitening_from_qr)
_is_finite = jit(FeatureBatch.is_finite)
_solve_batch = jit(BellmanSolver.solve_batch)


def _load_shards(task: Task, summary: StreamedSummary, reward_scale: Array) -> Iterator[Shard]:
    for episodes in summary.shards:
        shard = _select_episodes(task, episodes)
        transitions, design = build_pooled_batch(shard)[0], summary.build_design(shard)
        batch = FeatureBatch.from_transitions(transitions, summary.features, design)
        batch.require_finite(_is_finite(batch), get_location_formatters(shard))
        yield Shard(
            pad(episodes.astype(np.int32), len(shard.weights), len(task.weights)),
            dataclasses.replace(batch, reward_scale=reward_scale),
            as_float(shard.initial is task.initial),
        )


def _partition_episodes(task: Task, num_rows: int) -> list[Int[np.ndarray, " k"]]:
    """Divide the episodes of positive weight into shards of about `num_rows` transitions.

    They are shuffled first, so that each shard is a random sample and all have similar shapes.
    """
    episodes = np.random.default_rng(0).permutation(np.flatnonzero(task.weights))
    row_ends = np.cumsum(np.asarray(task.data.length)[episodes], dtype=np.int64)
    num_shards = -(-row_ends[-1] // num_rows)
    shard_index = (row_ends - 1).clip(0) * num_shards // row_ends[-1]
    boundaries = np.flatnonzero(np.diff(shard_index)) + 1
    return [np.sort(shard) for shard in np.split(episodes, boundaries)]


def _select_episodes(task: Task, episodes: np.ndarray) -> Task:
    """Restrict `task` to `episodes`, with placeholder initial states if they have none."""
    size, data = get_padded_size(len(episodes)), task.data.select(episodes)
    needs_placeholder = task.initial is None and not data.from_start.any()
    return dataclasses.replace(
        task,
        data=data.pad_episodes(size),
        weights=pad(task.weights[episodes], size),
        policy=task.policy.select(task.data.get_row_indices(episodes)),
        initial=take(data.observation, slice(2)) if needs_placeholder else task.initial,
    )


@jit
def _update_qr_state(
    state: tuple[Array, Array] | None, index: ChunkIndex, features: Array, weights: Array
) -> tuple[Array, Array]:
    """Add a shard to the QR factor and origin in `state`. The first shard sets the origin."""
    row_weights, size = index.get_row_weights(weights).ravel(), features.shape[1] + 1
    factor, origin = state or (
        jnp.zeros((size, size), features.dtype),
        features[row_weights.argmax()],
    )
    return update_qr_factor(factor, features - origin[None], row_weights), origin

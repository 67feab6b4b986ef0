"""Resampling schemes, each of which plans the weights of its replicates."""

from __future__ import annotations

import dataclasses
import functools
from collections.abc import Iterator
from typing import ClassVar, Literal, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax.tree_util import Partial
from jaxtyping import Float, Int, UInt32

from jaxfqe._core.arrays import as_array, count_true, get_float_dtype, namespace, pad
from jaxfqe._core.compat import is_concrete
from jaxfqe._core.indexing import factorize_pairs, segment_sum
from jaxfqe._core.pytree import pytree, static
from jaxfqe._core.typing import Array, ArrayLike, PRNGKey
from jaxfqe.episodes import Episodes
from jaxfqe.inference.draws import draw_exponential, draw_multinomial, draw_poisson
from jaxfqe.inference.fitting import build_task
from jaxfqe.models import Task

_DISTRIBUTIONS = {"multinomial": draw_multinomial, "exponential": draw_exponential}


@pytree
class ResamplingState:
    """Everything that determines the weights of a bootstrap, so that they can be drawn again."""

    key: UInt32[Array, " words"]  # from `jax.random.key_data`
    num_units: Int[Array, ""]  # the independent episodes or clusters
    cluster: Int[Array, " K"] | None  # each episode's unit; None if episodes are the units
    distribution: Literal["multinomial", "exponential", "subsampled"] = static()

    def draw_weights(self, size: int, indices: Int[Array, " B"]) -> Float[Array, "B size"]:
        """Draw the weights of `size` episodes, padding included, for the replicate `indices`."""
        if self.distribution not in _DISTRIBUTIONS:
            raise ValueError(
                "a subsampled bootstrap has no weights on the whole log. Use method='bca'."
            )
        draw = _DISTRIBUTIONS[self.distribution]
        if self.cluster is None:
            return draw(self.key, indices, self.num_units, size)
        weights = draw(self.key, indices, self.num_units, size + 1)
        return jnp.take(weights, pad(self.cluster, size, size), axis=1, mode="clip")

    def sum_by_unit(self, values: Float[Array, "... K"]) -> Float[Array, "... K"]:
        """Sum the episodes' `values` within each unit."""
        if self.cluster is None:
            return values
        sum_segments = functools.partial(segment_sum, num_segments=values.shape[-1])
        vectorize = namespace(self.cluster, values).vectorize
        return vectorize(sum_segments, signature="(k),(k)->(k)")(self.cluster, values)


class ReplicateGroup(NamedTuple):
    """Replicates that refit the same episodes."""

    task: Task  # of the whole log, or of a subset
    draw_weights: Partial  # from indices [B] to weights [B, K]
    indices: range
    # The rows of a subset. Its first index is then a reference fit, not a replicate.
    subset_rows: Int[Array, " rows"] | None = None
    output: slice = slice(None)  # the replicates that were requested


class Resampling:
    """The base class of the resampling schemes."""

    is_traceable: ClassVar[bool] = True
    splits_episodes: ClassVar[bool] = False

    def create_state(self, key: PRNGKey, data: Episodes) -> ResamplingState:
        """Return the state that determines the weights of `data` under `key`."""
        if not (hasattr(key, "dtype") and key.shape == (() if _is_typed_key(key) else (2,))):
            raise TypeError(f"key is {key!r}, but must be one JAX key such as `jax.random.key(0)`.")
        words = as_array(jax.random.key_data(key) if _is_typed_key(key) else key)
        return ResamplingState(words, count_true(data.is_episode), None, "multinomial")

    def plan_replicates(
        self, state: ResamplingState, task: Task, indices: range
    ) -> Iterator[ReplicateGroup]:
        """Yield the groups that compute the replicate `indices`, in order."""
        if state.cluster is not None:  # logs of similar sizes then share a program
            size = len(task.weights)
            state = dataclasses.replace(state, cluster=pad(state.cluster, size, size))
        yield ReplicateGroup(task, Partial(_draw_like, state, task.weights), indices)


@dataclasses.dataclass(frozen=True)
class ByEpisode(Resampling):
    """Resample the K episodes with replacement. This is the default."""


@dataclasses.dataclass(frozen=True)
class Exponential(Resampling):
    """Give each episode a standard exponential weight: the Bayesian bootstrap."""

    def create_state(self, key: PRNGKey, data: Episodes) -> ResamplingState:
        return dataclasses.replace(super().create_state(key, data), distribution="exponential")


@dataclasses.dataclass(frozen=True)
class ByTransition(Resampling):
    """Resample the N transitions with replacement.

    Its intervals are too narrow when episodes differ in ways that the observations do not show.
    """

    splits_episodes: ClassVar[bool] = True


@dataclasses.dataclass(frozen=True, eq=False)
class ByCluster(Resampling):
    """Resample whole clusters of episodes, such as all the stays of one patient.

    Args:
        cluster: Cluster ids [K], numbers or text, in the order of the log's sorted episode ids.
    """

    cluster: ArrayLike

    def create_state(self, key: PRNGKey, data: Episodes) -> ResamplingState:
        ids, is_valid = as_array(self.cluster), data.is_episode
        if ids.shape not in (is_valid.shape, (data.num_episodes,)):
            raise ValueError(
                f"cluster has shape {ids.shape}, but the log has {data.num_episodes} episodes. "
                "Pass one id per episode."
            )
        if is_concrete(ids):
            if (missing := np.flatnonzero(ids != ids)).size:
                raise ValueError(f"cluster[{missing[0]}] is missing. Every episode needs an id.")
            ids = np.unique(ids, return_inverse=True)[1]
        else:
            ids = jnp.unique(ids, return_inverse=True, size=len(ids))[1]
        is_valid = is_valid[: len(ids)]
        units = factorize_pairs(ids, 0 * ids, (len(ids), 1), is_valid)
        return dataclasses.replace(
            super().create_state(key, data),
            num_units=count_true(units.is_valid),
            cluster=namespace(units).where(is_valid, units.ids, len(ids)).astype(np.int32),
        )


@dataclasses.dataclass(frozen=True)
class Subsampled(Resampling):
    """Draw about K episodes from a subset of K ** `gamma`, so that a refit costs less.

    A replicate's error is its value minus the value of its subset. It does not run under `jit`.

    Args:
        gamma: Exponent of the subset size, in (0, 1].

    Raises:
        ValueError: If `gamma` is out of range.
    """

    gamma: float = 0.6
    is_traceable: ClassVar[bool] = False

    def __post_init__(self) -> None:
        if not 0 < self.gamma <= 1:
            raise ValueError(f"gamma is {self.gamma}, but must be above 0 and at most 1.")

    def create_state(self, key: PRNGKey, data: Episodes) -> ResamplingState:
        return dataclasses.replace(super().create_state(key, data), distribution="subsampled")

    def draw_subset(self, state: ResamplingState, subset_index: int) -> np.ndarray:
        """Return the sorted episode indices of one subset."""
        rng = np.random.default_rng([*state.key.tolist(), subset_index])
        return np.sort(rng.choice(int(state.num_units), self._get_size(state), replace=False))

    def plan_replicates(
        self, state: ResamplingState, task: Task, indices: range
    ) -> Iterator[ReplicateGroup]:
        size = self._get_size(state)
        # Preparing a subset is costly, and a large one varies little, so more replicates share it.
        group_size = min(max(1 << size.bit_length() - 1, 64), 512) - 1
        weights = np.full(size, state.num_units / size, get_float_dtype())
        for subset_index in range(indices[0] // group_size, indices[-1] // group_size + 1):
            episodes, start = self.draw_subset(state, subset_index), subset_index * group_size
            arguments = task.policy, task.horizon, task.discount, task.initial, weights
            subtask, _ = build_task(task.data.select(episodes), *arguments)
            yield ReplicateGroup(
                subtask,
                Partial(_draw_subset_weights, state.key, subtask.weights, np.int32(start - 1)),
                range(start - 1, start + group_size),
                task.data.get_row_indices(episodes),
                slice(max(indices.start - start, 0), indices.stop - start),
            )

    def _get_size(self, state: ResamplingState) -> int:
        return max(2, round(int(state.num_units) ** self.gamma))


def _draw_like(state: ResamplingState, weights: Array, indices: Array) -> Array:
    return state.draw_weights(len(weights), indices)


def _draw_subset_weights(key: Array, mean: Array, reference_index: Array, indices: Array) -> Array:
    """Draw weights around the `mean` weights, which `reference_index` gets unchanged."""
    weights = draw_poisson(key, indices, jnp.sum(mean > 0, dtype=np.int32), mean[0], len(mean))
    return jnp.where(indices[:, None] == reference_index, mean[None], weights)


def _is_typed_key(key: PRNGKey) -> bool:
    return jax.dtypes.issubdtype(key.dtype, jax.dtypes.prng_key)

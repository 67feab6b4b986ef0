"""An integer-coded log, reduced to the count of each unique transition in each episode.

The axis T has one entry per time step, or a single entry if the steps are pooled.
"""

from __future__ import annotations

from typing import NamedTuple

import jax
import numpy as np
from jaxtyping import Float, Int

from jaxfqe._core.arrays import as_float, get_float_dtype, namespace, take
from jaxfqe._core.compat import is_concrete
from jaxfqe._core.indexing import Groups, segment_sum
from jaxfqe._core.pytree import host_only, pytree, static
from jaxfqe._core.typing import Array
from jaxfqe._linalg.sparse import DenseMatrix, SparseMatrix, build_matrix
from jaxfqe.models.tabular.graph import IndexedLog, TransitionGraph, get_state_index
from jaxfqe.models.task import Starts, Task

_MAX_COUNTS = 1 << 27  # per replicate, without padding


class WeightedCounts(NamedTuple):
    """Transition counts and reward sums under B sets of episode weights."""

    by_transition: Float[Array, "T transitions B"]
    by_pair: Float[Array, "T pairs B"]
    by_state: Float[Array, "T states B"]
    reward_sum: Float[Array, "T pairs B"]


@pytree
class EpisodeCounts:
    """The matrices that map episode weights to `WeightedCounts`."""

    graph: TransitionGraph
    transitions: SparseMatrix | DenseMatrix  # [T * transitions, K]
    constant_reward: Float[Array, " transitions"]  # 0 where the reward varies
    varying_reward: SparseMatrix | DenseMatrix | None  # [T * pairs, K]
    reward_moments: Float[Array, "2 T transitions"]  # mean and variance, with the task's weights
    initial: SparseMatrix | DenseMatrix | Array  # [states, K], or a known distribution [states]
    num_time_steps: int = static()
    # Each row's unique transition. Compiled code never sees it, so N does not select a program.
    row_transition: Int[Array, " N"] | None = host_only(default=None)

    def apply_weights(self, weights: Float[Array, "K B"]) -> WeightedCounts:
        shape = (self.num_time_steps, -1, weights.shape[1])
        sum_by_pair = jax.vmap(self.graph.sum_by_pair.__matmul__)
        by_transition = (self.transitions @ weights).reshape(shape)
        by_pair = sum_by_pair(by_transition)
        reward_sum = sum_by_pair(by_transition * self.constant_reward[None, :, None])
        if self.varying_reward is not None:
            reward_sum += (self.varying_reward @ weights).reshape(shape)
        by_state = jax.vmap(self.graph.sum_by_state.__matmul__)(by_pair)
        return WeightedCounts(by_transition, by_pair, by_state, reward_sum)

    def get_initial_mass(self, weights: Float[Array, "K B"]) -> Float[Array, "states B"]:
        """Return the initial state distribution, without normalization."""
        if isinstance(self.initial, SparseMatrix | DenseMatrix):
            return self.initial @ weights
        return self.initial[:, None]


def count_transitions(
    task: Task,
    log: IndexedLog,
    num_time_steps: int | None,
    initial_states: Int[Array, " n"],
    starts: Starts,
) -> EpisodeCounts:
    """Count the transitions of each episode. `num_time_steps=None` pools the steps."""
    data, num_steps = task.data, num_time_steps or 1
    graph, pairs, transitions = log
    num_unique = int(transitions.num_valid) if is_concrete(transitions) else transitions.size
    if num_steps * num_unique > _MAX_COUNTS:
        raise ValueError(
            f"per_step=True needs {num_steps:,} steps x {num_unique:,} unique transitions, more "
            f"than the limit of {_MAX_COUNTS:,}. Use per_step=False, or a shorter horizon."
        )
    step = 0 if num_time_steps is None else data.step
    is_valid, num_episodes = data.valid & (step < num_steps), len(task.weights)
    transition = step * transitions.size + transitions.ids
    shape = num_steps * transitions.size, num_episodes
    ones = np.ones(len(transition), get_float_dtype())
    transition_counts = build_matrix(transition, data.episode, ones, shape, is_valid)

    constant_reward, varying_rows = _split_rewards(data.reward, transitions)
    reward, episode, transition, pair, is_valid = take(
        (data.reward, data.episode, transition, step * pairs.size + pairs.ids, is_valid),
        varying_rows,
    )
    weight = take(task.weights, episode) * as_float(is_valid)
    moments = _compute_moments(transition, reward, weight, shape[0]).reshape(2, num_steps, -1)
    moments += namespace(constant_reward).stack([constant_reward, 0 * constant_reward])[:, None]
    shape = num_steps * pairs.size, num_episodes
    varying_reward = build_matrix(pair, episode, reward, shape, is_valid) if len(reward) else None

    initial: SparseMatrix | DenseMatrix | Array
    state, num_states = get_state_index(graph.state, initial_states), len(graph.state)
    if starts.is_logged:
        episodes = np.arange(num_episodes, dtype=np.int32)
        shape = num_states, num_episodes
        initial = build_matrix(state, episodes, starts.mass, shape, starts.mass > 0)
    else:
        initial = segment_sum(state, starts.mass, num_states)
    return EpisodeCounts(
        graph,
        transition_counts,
        constant_reward,
        varying_reward,
        moments,
        initial,
        num_steps,
        transitions.ids,
    )


def _split_rewards(
    reward: Float[Array, " N"], transitions: Groups
) -> tuple[Float[Array, " transitions"], Array | slice]:
    """Return the reward of each unique transition where it is constant, and the other rows.

    In most logs it is constant, which saves each replicate a second pass over the episodes.
    """
    if not is_concrete(reward, transitions):
        return np.zeros(transitions.size, get_float_dtype()), slice(None)
    first_reward = np.asarray(reward)[transitions.representative]
    is_varying = np.zeros(transitions.size + 1, bool)  # the last id is that of invalid rows
    is_varying[transitions.ids[reward != first_reward.take(transitions.ids, mode="clip")]] = True
    is_varying[-1] = False
    return first_reward * ~is_varying[:-1], np.flatnonzero(take(is_varying, transitions.ids))


def _compute_moments(ids: Array, values: Array, weight: Array, size: int) -> Float[Array, "2 size"]:
    """Return the weighted mean and variance of `values` for each of the `ids`."""
    xp = namespace(ids, values, weight)
    ids, values = xp.where(weight > 0, ids, size), xp.where(weight > 0, values, 0)
    total = segment_sum(ids, weight, size)
    total = xp.where(total > 0, total, 1)
    mean = segment_sum(ids, weight * values, size) / total
    deviation = values - take(mean, xp.minimum(ids, size - 1))
    return xp.stack([mean, segment_sum(ids, weight * deviation**2, size) / total])

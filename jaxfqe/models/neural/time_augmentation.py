"""Observations that include the time step, so that one network represents Q at every step."""

from __future__ import annotations

from typing import NamedTuple

import jax.numpy as jnp
import numpy as np
from jaxtyping import Float

from jaxfqe._core.arrays import as_float, get_float_dtype
from jaxfqe._core.pytree import pytree, static
from jaxfqe._core.typing import Array, PyTree
from jaxfqe.models.base import QFunction
from jaxfqe.models.transitions import PolicyOutputs, TransitionBatch


class TimeAugmentedObservation(NamedTuple):
    observation: PyTree
    time_step: Float[Array, "..."]


def terminate_at_horizon(batch: TransitionBatch, horizon: int) -> TransitionBatch:
    """End every episode at `horizon`. Later rows remain, as examples of a Q-value of 0."""
    transitions = batch.transitions
    time_step, next_policy = transitions.time_step, transitions.next_policy
    probability = next_policy.probability * as_float(time_step < horizon - 1)[:, None]
    transitions = transitions._replace(
        reward=transitions.reward * as_float(time_step < horizon),
        next_policy=next_policy._replace(probability=probability),
    )
    return batch._replace(transitions=transitions)


def augment_with_time_step(batch: TransitionBatch, horizon: int) -> TransitionBatch:
    """Add the time step, clipped to `horizon`, to every observation of `batch`."""

    def augment(outputs: PolicyOutputs, time_step: Array) -> PolicyOutputs:
        observation = TimeAugmentedObservation(outputs.observation, time_step)
        return outputs._replace(observation=observation)

    transitions, initial_policy = batch.transitions, batch.initial_policy
    time_step = as_float(transitions.time_step.clip(0, horizon))
    transitions = transitions._replace(
        observation=TimeAugmentedObservation(transitions.observation, time_step),
        next_policy=augment(transitions.next_policy, time_step + 1),
    )
    initial_step = np.zeros(len(initial_policy.probability), get_float_dtype())
    return batch._replace(
        transitions=transitions, initial_policy=augment(initial_policy, initial_step)
    )


@pytree
class TimeAugmentedQ:
    """The Q-function of a per-step `Neural` fit."""

    q: QFunction  # of a `TimeAugmentedObservation`
    action_rank: int = static()

    def __call__(self, observation: PyTree, action: Array, step: Array | int = 0) -> Array:
        """Evaluate Q as `QFunction` specifies."""
        batch_shape = np.shape(action)[: np.ndim(action) - self.action_rank]
        time_step = jnp.full(batch_shape, step, get_float_dtype())
        return self.q(TimeAugmentedObservation(observation, time_step), action)

"""From a transition batch to the rows of per-step regressions, and from their fits to Q."""

from __future__ import annotations

import abc
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Float

from jaxfqe._core.arrays import as_arrays, as_float, namespace, take
from jaxfqe._core.pytree import pytree, static
from jaxfqe._core.typing import Array, PyTree, StatusCode
from jaxfqe._core.validation import LocationFormatter, Status, require, require_finite
from jaxfqe.models.linear.per_step.estimator import PerStepEstimator
from jaxfqe.models.linear.per_step.layout import RegressionRows, StateInputs, build_buckets
from jaxfqe.models.linear.per_step.regression import Regression, StepFit
from jaxfqe.models.task import Task, require_whole_episodes
from jaxfqe.models.transitions import (
    PolicyOutputs,
    build_transition_batch,
    get_location_formatters,
    sum_by_action,
)

_PER_STEP = "a per-step fit"


class Encoding(abc.ABC):
    """A pytree that maps observations and actions to the inputs of a regression."""

    num_actions: int | None  # set if each action has its own block, and is not part of the inputs

    @abc.abstractmethod
    def encode_pairs(self, observation: PyTree, action: Array) -> Float[Array, "n p"]:
        """Encode n observations and actions."""

    @abc.abstractmethod
    def encode_candidates(
        self, policy: PolicyOutputs
    ) -> tuple[Float[Array, "n m p"], Float[Array, "n m"]]:
        """Return inputs and probabilities that represent `policy`, if there is only one block."""

    def encode_states(self, policy: PolicyOutputs) -> StateInputs:
        """Encode n states with the target policy's actions."""
        if self.num_actions is None:
            inputs, probability = self.encode_candidates(policy)
            blocks = namespace(probability).stack([probability, 0 * probability], 2)
            return StateInputs(inputs, blocks)
        inputs = self.encode_pairs(policy.observation, np.zeros(len(policy.probability), np.int32))
        probability = _get_block_probabilities(policy, self.num_actions)
        return StateInputs(inputs[:, None], probability[:, None])


@pytree
class PerStepQ:
    """A Q-function with separate coefficients at each step."""

    encoding: Encoding
    fits: StepFit  # with the leading axis T
    action_rank: int = static()

    def __call__(self, observation: PyTree, action: Array, step: Array | int = 0) -> Array:
        """Evaluate Q as `QFunction` specifies. It is NaN at a `step` without logged rows."""
        observation, action = jax.tree.map(jnp.asarray, as_arrays((observation, action)))
        if action.ndim > self.action_rank:
            return jax.vmap(self, (0, 0, None))(observation, action, step)
        policy = PolicyOutputs(take(observation, None), as_float([[1]]), action[None, None])
        state = jax.tree.map(jnp.asarray, self.encoding.encode_states(policy))
        fit = jax.tree.map(lambda leaf: jnp.asarray(leaf)[step], self.fits)
        is_fitted = (step >= 0) & (step < len(self.fits.intercept)) & jnp.isfinite(fit.intercept[0])
        return jnp.where(is_fitted, fit.compute_values(state)[0, 0], jnp.nan)


class PerStepSummary(NamedTuple):
    """The part of a per-step fit that does not depend on the policy."""

    encoding: Encoding
    inputs: Float[Array, "N p"]
    regression: Regression
    action_rank: int
    status: StatusCode

    @classmethod
    def from_task(
        cls,
        task: Task,
        encoding: Encoding,
        inputs: Array,
        regression: Regression,
        status: StatusCode,
    ) -> PerStepSummary:
        status |= require_whole_episodes(task.data, _PER_STEP)
        return cls(encoding, inputs, regression, task.data.action.ndim - 1, status)

    def build_estimator(self, task: Task) -> tuple[PerStepEstimator, StatusCode]:
        """Build the estimator whose features are the inputs, and return it with a status."""
        horizon = task.get_num_steps(_PER_STEP)
        batch, status = build_transition_batch(task, dense=False, require_termination=False)
        transitions = batch.transitions
        format_row, format_initial = get_location_formatters(task)
        initial_states = self.encoding.encode_states(batch.initial_policy)
        next_states = self.encoding.encode_states(transitions.next_policy)
        status |= _require_valid_states(initial_states, format_initial)
        status |= _require_valid_states(next_states, format_row)

        block = transitions.action if self.encoding.num_actions else 0 * transitions.episode
        block = block.astype(np.int32).clip(0, self.regression.num_blocks - 1)
        rows = RegressionRows(self.inputs, block, transitions.reward, next_states)
        buckets = build_buckets(task.data, rows, task.horizon)
        estimator = PerStepEstimator(
            buckets,
            (None,) * len(buckets),
            self.regression,
            initial_states,
            batch.starts,
            batch.discount,
            as_float(horizon),
        )
        return estimator, self.status | status

    def build_q(self, fits: StepFit) -> PerStepQ:
        return PerStepQ(self.encoding, fits, self.action_rank)


def _require_valid_states(states: StateInputs, format_location: LocationFormatter) -> StatusCode:
    status = require_finite("a feature of the policy's action", states.inputs, format_location)
    return status | require(
        states.probability >= 0,
        Status.OUT_OF_RANGE,
        lambda index, *_: (
            f"the policy's action id in {format_location(index)} is negative or fractional, but "
            "must be an integer from 0."
        ),
    )


def _get_block_probabilities(policy: PolicyOutputs, num_blocks: int) -> Float[Array, "n A+1"]:
    """Return the probability of each block and of all further ids; NaN for an invalid id."""
    xp, probability = namespace(policy.distribution), policy.probability
    if policy.action is None:
        blocks, further = probability[:, :num_blocks], probability[:, num_blocks:]
        blocks = xp.pad(blocks, ((0, 0), (0, num_blocks - blocks.shape[1])))
        return xp.concatenate([blocks, further.sum(1, keepdims=True)], 1)
    ids = as_float(policy.action)
    is_valid = (ids >= 0) & (ids % 1 == 0)
    block = xp.where(is_valid, xp.minimum(ids, num_blocks), 0)
    totals = sum_by_action(probability, block, num_blocks + 1)
    return xp.where(is_valid.all(1, keepdims=True), totals, np.nan)

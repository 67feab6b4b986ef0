"""A task as a batch of transitions, with the target policy's outputs at initial and next states."""

from __future__ import annotations

from typing import NamedTuple

import numpy as np
from jaxtyping import Bool, Float, Int, Shaped

from jaxfqe._core.arrays import as_float, namespace, take
from jaxfqe._core.tracing import get_static_size
from jaxfqe._core.typing import Array, PyTree, StatusCode
from jaxfqe._core.validation import (
    OK,
    LocationFormatter,
    Status,
    explain_status,
    require,
    require_ids,
)
from jaxfqe.features.blocks import count_actions
from jaxfqe.models.task import Starts, Task, require_whole_episodes
from jaxfqe.policies import ActionDistribution, PolicyInputs

type LocationFormatters = tuple[LocationFormatter, LocationFormatter]  # rows and initial states


class PolicyOutputs(NamedTuple):
    """n observations, and the target policy's distribution over m candidate actions at each."""

    observation: PyTree
    probability: Float[Array, "n m"]
    action: Shaped[Array, "n m ..."] | None  # None stands for the ids 0 to m - 1

    @property
    def distribution(self) -> ActionDistribution:
        return ActionDistribution(self.probability, self.action)

    @property
    def is_active(self) -> Bool[Array, " n"]:
        """False where the policy takes no action: after termination, and on padding."""
        return (self.probability != 0).any(1)


class Transitions(NamedTuple):
    """N transitions. Every array has the leading axis N, so `take` selects rows."""

    observation: PyTree
    action: Shaped[Array, "N ..."]
    reward: Float[Array, " N"]
    next_policy: PolicyOutputs  # its probabilities are 0 after termination and on padding
    episode: Int[Array, " N"]
    valid: Bool[Array, " N"]  # false on padding
    time_step: Int[Array, " N"]  # the row's index in its episode
    sample_weight: Float[Array, " N"] | None = None  # multiplies the episode's weight

    @property
    def is_nonterminal(self) -> Bool[Array, " N"]:
        return self.next_policy.is_active

    def get_row_weights(self, episode_weights: Float[Array, " K"]) -> Float[Array, " N"]:
        """Return each row's regression weight, which is 0 on padding."""
        xp = namespace(self.episode, self.valid, episode_weights)
        weights = xp.where(self.valid, xp.asarray(episode_weights)[self.episode], 0)
        return weights if self.sample_weight is None else weights * self.sample_weight


class TransitionBatch(NamedTuple):
    """All inputs of fitted Q-iteration."""

    transitions: Transitions
    initial_policy: PolicyOutputs
    starts: Starts
    discount: Float[Array, ""]

    @property
    def num_actions(self) -> int | None:
        """The number of action ids, or None if the policy's outputs are candidate actions."""
        policy = self.initial_policy
        return policy.probability.shape[1] if policy.action is None else None


def build_transition_batch(
    task: Task,
    num_actions: int | None = None,
    *,
    dense: bool = True,
    require_termination: bool = True,
) -> tuple[TransitionBatch, StatusCode]:
    """Query the policy at the initial and next states of `task`, and return them with a status.

    Args:
        task: The validated arguments of `evaluate`.
        num_actions: The number of action ids. None reads it from the policy and the log.
        dense: Whether discrete actions become int32 ids, and candidate ids a distribution over all
            ids. Otherwise both stay as given, and `num_actions` is not needed, even under `jit`.
        require_termination: Whether to reject an undiscounted infinite sum of logged rewards, which
            an iterative fit would detect only after its last iteration.
    """
    data = task.data
    initial_inputs, starts, status = task.starts()
    inputs = initial_inputs, PolicyInputs.from_next_observations(data)
    distributions, statuses = zip(*map(task.policy.choose, inputs), strict=True)
    status |= statuses[0] | statuses[1] | task.require_actions(distributions[0])
    if require_termination:
        status |= _require_termination(task)

    action = data.action
    if dense:
        num_actions, count_status = _count_actions(task, distributions, num_actions)
        status |= count_status
    outputs = []
    for policy_inputs, distribution in zip(inputs, distributions, strict=True):
        if dense and num_actions:
            probability, ids_status = get_dense_probabilities(
                distribution, num_actions, policy_inputs.format_location
            )
            distribution, status = ActionDistribution(probability), status | ids_status
        outputs.append(PolicyOutputs(policy_inputs.observation, *distribution))
    if dense and num_actions:
        action = action.astype(np.int32)

    initial_policy, next_policy = outputs
    is_nonterminal = as_float(~data.terminated & data.valid)
    next_policy = next_policy._replace(
        probability=as_float(next_policy.probability) * is_nonterminal[:, None]
    )
    reward = as_float(data.reward)
    transitions = Transitions(
        data.observation, action, reward, next_policy, data.episode, data.valid, data.step
    )
    return TransitionBatch(transitions, initial_policy, starts, task.discount), status


def get_dense_probabilities(
    distribution: ActionDistribution, num_actions: int, format_location: LocationFormatter
) -> tuple[Float[Array, "n A"], StatusCode]:
    """Return the probability of each action id, and the status of the candidate ids.

    A distribution without candidates is already dense, and is returned whatever its width.
    """
    probability, candidates = distribution
    if candidates is None:
        return probability, OK
    num_candidates = candidates.shape[1]
    status = require_ids(
        "the policy's action",
        candidates.reshape(-1, *candidates.shape[2:]),
        num_actions,
        f"the model's {num_actions} actions",
        lambda index: format_location(index // num_candidates),
    )
    return sum_by_action(probability, candidates, num_actions), status


def sum_by_action(
    probability: Float[Array, "n m"], candidates: Shaped[Array, "n m"], num_actions: int
) -> Float[Array, "n A"]:
    """Sum the probabilities of the `candidates` by their id. Ids out of range are not counted."""
    ids = np.arange(num_actions, dtype=np.int32)
    is_action = candidates.astype(np.int32)[..., None] == ids[None, None]
    return (as_float(probability)[..., None] * as_float(is_action)).sum(1)


def get_location_formatters(task: Task) -> LocationFormatters:
    """Return functions that describe a row and an initial state of `task`, for error messages."""
    return task.data.format_row_location, lambda index: task.starts()[0].format_location(index)


def get_logged_horizon(task: Task) -> tuple[int, StatusCode]:
    """Return the number of steps of a per-step fit, and the status of whether the log has them."""
    data, horizon = task.data, task.get_num_steps("a per-step fit")
    max_length = data.length.max()
    is_truncated = (data.length == max_length) & ~take(data.terminated, data.last)
    return horizon, require_whole_episodes(data, "a per-step fit") | require(
        (max_length >= horizon) | ~is_truncated.any(),
        Status.BAD_EPISODES,
        lambda: (
            f"horizon is {horizon}, but the log is truncated after {max_length} steps. Use a "
            "shorter horizon, or pool the steps with `per_step=False`."
        ),
    )


def are_state_ids(observation: PyTree) -> bool:
    """Return whether each of the observations [n, ...] is one integer."""
    return getattr(observation, "ndim", None) == 1 and observation.dtype.kind in "iu"


def _count_actions(
    task: Task, distributions: tuple[ActionDistribution, ...], given: int | None
) -> tuple[int | None, StatusCode]:
    """Return the number of action ids, or None if the actions are continuous."""
    if distributions[0].action is None:
        return distributions[0].probability.shape[1], OK
    num_actions, status = count_actions(task.data, given)
    candidates = [each.action for each in distributions if each.action is not None]
    if given is None and num_actions:
        num_actions = max(num_actions, *(get_static_size(np.max, ids, 0) + 1 for ids in candidates))
    return num_actions, status


def _require_termination(task: Task) -> StatusCode:
    if task.horizon is not None:
        return OK
    data, flag = task.data, Status.NO_FIXED_POINT
    is_finite_sum = (data.terminated & data.valid).any() | ~((data.reward != 0) & data.valid).any()
    return require(is_finite_sum | (task.discount < 1), flag, lambda: explain_status(flag)[0])

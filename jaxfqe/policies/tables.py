"""Policies over integer-coded states."""

from __future__ import annotations

import numpy as np
from jaxtyping import Bool, Float, Int, Shaped

from jaxfqe._core.arrays import as_float, get_float_dtype, take
from jaxfqe._core.pytree import pytree
from jaxfqe._core.typing import Array, StatusCode
from jaxfqe._core.validation import LocationFormatter, require_ids
from jaxfqe.policies.base import ActionDistribution, Policy, PolicyInputs, normalize_probabilities


@pytree
class Table(Policy):
    """A stochastic policy over state ids.

    Args:
        probabilities: Probability [S, A] of each action in each state.
    """

    probabilities: Float[Array, "S A"]

    def choose(self, inputs: PolicyInputs) -> tuple[ActionDistribution, StatusCode]:
        table, table_status = normalize_probabilities(self.probabilities, "state {}".format)
        states, input_status = get_state_indices(inputs, len(table))
        return ActionDistribution(take(table, states)), table_status | input_status


@pytree
class ActionTable(Policy):
    """A deterministic policy over state ids.

    Args:
        actions: Action id [S] in each state.
    """

    actions: Int[Array, " S"]

    def choose(self, inputs: PolicyInputs) -> tuple[ActionDistribution, StatusCode]:
        table, table_status = build_point_masses(self.actions, "policy[{}]".format)
        states, input_status = get_state_indices(inputs, len(self.actions))
        action = take(table.action, states)  # the probabilities stay concrete under a trace
        probability = np.ones((inputs.size, 1), get_float_dtype())
        return ActionDistribution(probability, action), table_status | input_status


def get_state_indices(inputs: PolicyInputs, num_states: int) -> tuple[Int[Array, " n"], StatusCode]:
    """Validate the observations as state ids, and clip them to indices into a table."""
    space = f"the policy's {num_states} states"
    status = require_ids(
        "state", inputs.observation, num_states, space, inputs.format_location, inputs.is_ignored
    )
    return inputs.observation.astype(np.int32).clip(0, num_states - 1), status


def build_point_masses(
    actions: Shaped[Array, " n"],
    format_location: LocationFormatter,
    is_ignored: Bool[Array, " n"] | bool = False,
) -> tuple[ActionDistribution, StatusCode]:
    """Validate `actions` as ids, and give each of them probability 1."""
    max_id = np.iinfo(np.int32).max
    if actions.dtype.itemsize < 4:  # JAX would cast `max_id` to the narrow dtype
        actions = as_float(actions) if actions.dtype.kind in "fV" else actions.astype(np.int32)
    status = require_ids("action", actions, max_id, "the action ids", format_location, is_ignored)
    action = actions.astype(np.int32)[:, None]
    return ActionDistribution(np.ones(action.shape, get_float_dtype()), action), status

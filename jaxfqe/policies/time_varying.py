"""Policies that depend on the time step."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any, ClassVar

import numpy as np
from jaxtyping import Float, Int

from jaxfqe._core.arrays import as_array, namespace, take
from jaxfqe._core.pytree import pytree, static
from jaxfqe._core.typing import Array, PyTree, StatusCode
from jaxfqe.policies.base import (
    ActionDistribution,
    Policy,
    PolicyInputs,
    build_action_distribution,
    map_rows,
)
from jaxfqe.policies.tables import build_point_masses, get_state_indices


@pytree
class TimeVarying(Policy):
    """A policy with one decision rule per time step, from 0. The last rule applies to later steps.

    Args:
        rule: A table of probabilities [T, S, A], a table of actions [T, S], or
            `function(step, observation) -> probabilities [A]`, written in JAX.
        horizon: T, for a function that is undefined from step T on.
    """

    rule: Array | Callable[[Int[Array, ""], PyTree], Float[Array, " A"]]
    horizon: int | None = static(default=None)

    depends_on_step: ClassVar[bool] = True

    def choose(self, inputs: PolicyInputs) -> tuple[ActionDistribution, StatusCode]:
        step = namespace(inputs.step).broadcast_to(inputs.step, (inputs.size,))
        if callable(self.rule):
            rule: Any = self.rule
            probabilities = map_rows(rule, self.get_rule_index(step), inputs.observation)
            return build_action_distribution(probabilities, inputs)
        table = as_array(self.rule)
        if table.dtype.kind in "OSU" or table.ndim not in (2, 3) or 0 in table.shape:
            raise ValueError(
                "TimeVarying takes a [T, S, A] table of probabilities, a [T, S] table of actions "
                f"or a function of the step and one observation, but rule has shape {table.shape}."
            )
        states, input_status = get_state_indices(inputs, table.shape[1])
        entries = take(table, (self.get_rule_index(step).astype(np.int32), states))
        if table.ndim == 3:
            distribution, status = build_action_distribution(entries, inputs)
        else:
            distribution, status = build_point_masses(
                entries, inputs.format_location, inputs.is_ignored
            )
        return distribution, status | input_status

    def get_rule_index(self, step: Int[Array, "*shape"] | int) -> Int[Array, "*shape"]:
        """Map time steps to the decision rules that apply at them.

        Args:
            step: Time steps of any shape.

        Returns:
            Indices from 0 to T - 1, in the shape of `step`.

        Raises:
            ValueError: If `horizon` is below 1.
        """
        if self.horizon is not None and self.horizon < 1:
            raise ValueError(
                f"TimeVarying's horizon is {self.horizon}, but must be at least 1, or None."
            )
        num_rules = self.horizon or np.iinfo(np.int32).max
        if not callable(self.rule):
            num_rules = min(num_rules, len(self.rule))
        return namespace(step).clip(step, 0, num_rules - 1)

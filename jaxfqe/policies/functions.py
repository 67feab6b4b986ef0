"""Policies that are functions from an observation to action probabilities."""

from __future__ import annotations

from collections.abc import Callable

from jaxtyping import Float

from jaxfqe._core.pytree import pytree
from jaxfqe._core.typing import Array, PyTree, StatusCode
from jaxfqe.policies.base import ActionDistribution, Policy, PolicyInputs, build_action_distribution
from jaxfqe.policies.untraced import map_observations


@pytree
class Function(Policy):
    """A policy over action ids that is given by a function.

    Args:
        function: `function(observation) -> probabilities [A]`, written in JAX.
    """

    function: Callable[[PyTree], Float[Array, " A"]]

    def choose(self, inputs: PolicyInputs) -> tuple[ActionDistribution, StatusCode]:
        return build_action_distribution(map_observations(self.function, inputs), inputs)

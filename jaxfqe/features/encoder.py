"""Features of the output of a user's fixed encoder."""

from __future__ import annotations

import dataclasses
from collections.abc import Callable

import jax
from jaxtyping import Float

from jaxfqe._core.pytree import pytree, static
from jaxfqe._core.typing import Array, PyTree
from jaxfqe._core.validation import require_finite
from jaxfqe.episodes import Episodes
from jaxfqe.features.base import FeatureMap, Features
from jaxfqe.features.polynomial import Polynomial
from jaxfqe.policies import PolicyInputs, map_rows


@pytree
class Encoder(Features):
    """Features of `function(observation)`, such as the last hidden layer of a trained network.

    Args:
        function: A JAX function from one observation to an array. Bind large parameters with
            `jax.tree_util.Partial`, so that they do not become constants of the compiled program.
        head: Features of the encoding and the action. The default is linear in the encoding, with
            one block per action id, or multiplied by a quadratic in a continuous action.
        num_actions: A, for the default `head` under `jit`.
    """

    function: Callable[[PyTree], Array]
    head: Features | None = None
    num_actions: int | None = static(default=None, kw_only=True)

    def fit(self, data: Episodes) -> FeatureMap:
        function = self.function
        if not isinstance(function, jax.tree_util.Partial):
            function = jax.tree_util.Partial(function)
        encoding = map_rows(function, data.observation)
        require_finite("the encoding", encoding, data.format_row_location, ~data.valid)
        next_encoding = map_rows(function, PolicyInputs.from_next_observations(data).observation)
        encoded_data = dataclasses.replace(
            data, observation=encoding, next_observation=next_encoding
        )
        head = self.head or Polynomial(1, action_degree=2, num_actions=self.num_actions)
        return EncodedFeatureMap(function, head.fit(encoded_data))


@pytree
class EncodedFeatureMap(FeatureMap):
    """The composition of an encoder `function` and a fitted `head`."""

    function: Callable[[PyTree], Array]
    head: FeatureMap

    @property
    def num_blocks(self) -> int:
        return self.head.num_blocks

    @property
    def ridge(self) -> float:
        return self.head.ridge

    def block(self, observation: PyTree) -> Float[Array, " k"]:
        return self.head.block(self.function(observation))

    def __call__(self, observation: PyTree, action: Array) -> Float[Array, " d"]:
        return self.head(self.function(observation), action)

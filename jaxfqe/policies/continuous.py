"""Policies that return actions rather than probabilities, as continuous actions require."""

from __future__ import annotations

from collections.abc import Callable

import jax
import numpy as np

from jaxfqe._core.pytree import pytree, static
from jaxfqe._core.typing import Array, PRNGKey, PyTree, StatusCode
from jaxfqe._core.validation import require_integer
from jaxfqe.policies.base import (
    ActionDistribution,
    Policy,
    PolicyInputs,
    build_uniform_distribution,
    map_rows,
)
from jaxfqe.policies.untraced import map_observations


@pytree
class Deterministic(Policy):
    """A policy that takes one action at each observation.

    Args:
        function: `function(observation) -> action`, written in JAX.
    """

    function: Callable[[PyTree], Array]

    def choose(self, inputs: PolicyInputs) -> tuple[ActionDistribution, StatusCode]:
        return build_uniform_distribution(map_observations(self.function, inputs)[:, None], inputs)


@pytree
class Sampler(Policy):
    """A stochastic policy whose expectations are means over sampled actions.

    The samples depend only on `key` and the observation's row, so every call uses the same ones.

    Args:
        function: `function(key, observation) -> action`, written in JAX.
        key: JAX PRNG key.
        num_samples: Number of actions per observation.
    """

    function: Callable[[PRNGKey, PyTree], Array]
    key: PRNGKey
    num_samples: int = static(default=16)

    def choose(self, inputs: PolicyInputs) -> tuple[ActionDistribution, StatusCode]:
        num_samples = require_integer("num_samples", self.num_samples)
        # Observations, next observations and inputs outside the log have independent streams.
        stream_key = jax.random.fold_in(self.key, 2 if inputs.row is None else int(inputs.is_next))

        def sample_actions(row: Array, observation: PyTree) -> Array:
            keys = jax.random.split(jax.random.fold_in(stream_key, row), num_samples)
            return jax.vmap(self.function, (0, None))(keys, observation)

        rows = np.arange(inputs.size, dtype=np.int32) if inputs.row is None else inputs.row
        actions = map_rows(sample_actions, rows, inputs.observation)
        return build_uniform_distribution(actions, inputs)

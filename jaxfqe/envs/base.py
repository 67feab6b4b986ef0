"""The simulator interface: a pure `reset` and a pure `step`."""

from __future__ import annotations

import abc
from typing import NamedTuple

from jaxtyping import Bool, Float

from jaxfqe._core.typing import Array, PRNGKey, PyTree


class Step(NamedTuple):
    """The outcome of one action.

    Attributes:
        next_state: A pytree with the shapes and dtypes of the state.
        reward: Scalar reward.
        terminated: Whether the episode has terminated.
    """

    next_state: PyTree
    reward: Float[Array, ""]
    terminated: Bool[Array, ""]


class Env(abc.ABC):
    """A fully observed simulator of one episode, which `rollout` vectorizes."""

    @abc.abstractmethod
    def reset(self, key: PRNGKey) -> PyTree:
        """Sample an initial state.

        Args:
            key: JAX PRNG key.

        Returns:
            One state, which may be any pytree of arrays.
        """

    @abc.abstractmethod
    def step(self, key: PRNGKey, state: PyTree, action: Array) -> Step:
        """Sample one transition.

        Args:
            key: JAX PRNG key.
            state: One state.
            action: One action.

        Returns:
            The next state, the reward and the termination flag.
        """

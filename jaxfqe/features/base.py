"""The feature interface: a specification that is fitted to a log, and the resulting map."""

from __future__ import annotations

import abc

from jaxtyping import Float

from jaxfqe._core.typing import Array, PyTree
from jaxfqe.episodes import Episodes


class FeatureMap(abc.ABC):
    """The function phi(observation, action), as a pytree of its fitted parameters."""

    @abc.abstractmethod
    def __call__(self, observation: PyTree, action: Array) -> Float[Array, " d"]:
        """Compute the features of one observation and action.

        Args:
            observation: One observation.
            action: One action.

        Returns:
            The features [d].
        """

    @property
    def num_blocks(self) -> int:
        """A if action a puts `block(observation)` in the a-th of A blocks, and otherwise 1."""
        return 1

    @property
    def ridge(self) -> float:
        """Default ridge penalty, in transitions, for features of unit magnitude."""
        return 0.0

    def block(self, observation: PyTree) -> Float[Array, " k"]:
        """Compute the features that one observation has in its action's block.

        Args:
            observation: One observation.

        Returns:
            The features [d / A].

        Raises:
            NotImplementedError: If the map does not have one block per action.
        """
        raise NotImplementedError(f"{type(self).__name__} does not have one block per action.")


class Features(abc.ABC):
    """A specification of features, to pass to `Linear`."""

    @abc.abstractmethod
    def fit(self, data: Episodes) -> FeatureMap:
        """Scale the features to a log. It runs under `jit`, and ignores padding rows.

        Args:
            data: Logged episodes.

        Returns:
            The fitted map.

        Raises:
            ValueError: If an option is invalid, or does not suit `data`.
        """

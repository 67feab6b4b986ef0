"""The labels that a log's episodes, states and actions had before integer coding."""

from __future__ import annotations

import dataclasses
from collections.abc import Hashable
from typing import overload

import numpy as np
from jaxtyping import Int, Shaped

from jaxfqe._core.typing import Array


@dataclasses.dataclass(frozen=True, eq=False)
class Labels:
    """Labels by integer id, for messages and plots. Where a field is None, the id is the label.

    Args:
        episodes: Label [K] of each episode.
        states: Label [S] of each state.
        actions: Label [A] of each action.
        rows: Row index [N] of each transition in the input.
        notes: How a reader interpreted the input, such as where episodes end.
    """

    episodes: Shaped[np.ndarray, " K"] | None = None
    states: Shaped[np.ndarray, " S"] | None = None
    actions: Shaped[np.ndarray, " A"] | None = None
    rows: Int[np.ndarray, " N"] | None = None
    notes: tuple[str, ...] = ()

    def get_episode_label(self, index: int) -> Hashable:
        """Look up the label of an episode.

        Args:
            index: Episode index, from 0 to K - 1.

        Returns:
            The label as a Python value.
        """
        return _get_label(self.episodes, index)

    def get_state_label(self, index: int) -> Hashable:
        """Look up the label of a state.

        Args:
            index: State id, from 0 to S - 1.

        Returns:
            The label as a Python value.
        """
        return _get_label(self.states, index)

    def get_action_label(self, index: int) -> Hashable:
        """Look up the label of an action.

        Args:
            index: Action id, from 0 to A - 1.

        Returns:
            The label as a Python value.
        """
        return _get_label(self.actions, index)

    @overload
    def get_source_rows(self, rows: int) -> int: ...
    @overload
    def get_source_rows(self, rows: Int[Array, " n"]) -> Int[np.ndarray, " n"]: ...
    def get_source_rows(self, rows: Int[Array, " n"] | int) -> Int[Array, " n"] | int:
        """Map rows of the log to rows of the input.

        Args:
            rows: One row index, or [n] of them.

        Returns:
            The input's row indices, in the shape of `rows`.
        """
        return rows if self.rows is None else self.rows[rows]

    def select(self, episodes: Int[Array, " k"], rows: Int[Array, " n"]) -> Labels:
        """Restrict the labels to a subset of the log.

        Args:
            episodes: Indices [k] of the subset's episodes.
            rows: Indices [n] of its rows.

        Returns:
            The labels of the subset.
        """
        labels = np.asarray(episodes) if self.episodes is None else self.episodes[episodes]
        return dataclasses.replace(self, episodes=labels, rows=self.get_source_rows(rows))


def _get_label(labels: np.ndarray | None, index: int) -> Hashable:
    return int(index) if labels is None else labels[index : index + 1].tolist()[0]

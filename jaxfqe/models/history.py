"""Summaries of an episode's earlier steps, as additional columns of each observation."""

from __future__ import annotations

from typing import NamedTuple

import numpy as np
from jaxtyping import Float

from jaxfqe._core.arrays import as_float, namespace, take
from jaxfqe._core.typing import Array, PyTree
from jaxfqe.episodes import Episodes
from jaxfqe.features.inputs import as_vectors

MAX_ONE_HOT_SIZE = 64  # larger sets of states are left out of the history


class History(NamedTuple):
    """An observation with its history. Before an episode's first step, all `columns` are 0."""

    observation: PyTree
    state: Float[Array, " S"]  # the observation as a one-hot vector if it is an id, else empty
    columns: Float[Array, " h"]


class HistoryEncoding(NamedTuple):
    """Which earlier values become columns, and how."""

    num_lags: int
    num_states: int | None  # None unless the observations are ids
    num_actions: int | None  # None if the actions are continuous
    use_position: bool

    def encode(self, data: Episodes) -> tuple[History, History, list[str]]:
        """Return the history of each row's observation and next observation, and column names."""
        values, names = self._get_step_values(data)
        xp, step, is_valid = namespace(data, values), data.step[:, None], data.valid[:, None]
        values = xp.where(is_valid, values, 0)
        mean = values.sum(0, keepdims=True) / as_float(is_valid).sum()
        centered = xp.where(is_valid, values - mean, 0)
        # An indicator is 0 before the first step, and any other value is at its mean.
        values = xp.where(np.array(["=" in name for name in names])[None], values, centered)
        total = xp.cumsum(centered, 0, dtype=float if xp is np else None)
        total = as_float(total - take(total - centered, take(data.start, data.episode)))
        lags = [xp.where(step >= lag, xp.roll(values, lag, 0), 0) for lag in range(self.num_lags)]
        after = [xp.ones_like(values[:, :1]), *lags, total / as_float(xp.maximum(step + 1, 1))]
        next_columns = xp.concatenate(after, 1)
        columns = xp.where(step > 0, xp.roll(next_columns, 1, 0), 0)
        labels = ["has history"]
        labels += [f"{name} at lag {lag + 1}" for lag in range(self.num_lags) for name in names]
        labels += [f"mean of {name}" for name in names]
        if self.use_position:
            position = (as_float(data.episode[:, None]) + 0.5) / as_float(
                data.is_episode
            ).sum() - 0.5
            columns, next_columns = (
                xp.concatenate([x, position], 1) for x in (columns, next_columns)
            )
            labels.append("position in the log")
        return (
            self.attach(data.observation, columns),
            self.attach(data.next_observation, next_columns),
            labels,
        )

    def attach(self, observation: PyTree, columns: Float[Array, "... h"]) -> History:
        """Combine observations [...] with the `columns` of their histories."""
        if self.num_states is None or self.num_states > MAX_ONE_HOT_SIZE:
            return History(observation, columns[..., :0], columns)
        return History(observation, encode_one_hot(observation, self.num_states), columns)

    def _get_step_values(self, data: Episodes) -> tuple[Float[Array, "N v"], list[str]]:
        action, observation = (
            as_vectors(data.action),
            self.attach(data.observation, data.reward[:, None]).state,
        )
        action_names = [f"action[{index}]" for index in range(action.shape[1])]
        if self.num_actions is not None:
            action = encode_one_hot(data.action, self.num_actions)
            action_names = [f"action={index}" for index in range(self.num_actions)]
        names = [f"state={index}" for index in range(observation.shape[1])]
        if self.num_states is None:
            observation = as_vectors(data.observation)
            names = [f"observation[{index}]" for index in range(observation.shape[1])]
        return as_vectors((action, data.reward, observation)), [*action_names, "reward", *names]


def encode_one_hot(ids: Array, size: int) -> Float[Array, "... size"]:
    indices = np.arange(size, dtype=np.int32)[(None,) * ids.ndim]
    return as_float(ids.astype(np.int32)[..., None] == indices)

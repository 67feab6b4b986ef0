"""A log of ragged episodes, stored as one row per transition."""

from __future__ import annotations

import dataclasses

import jax
import numpy as np
from jaxtyping import Bool, Float, Int, Shaped

from jaxfqe._core.arrays import as_array, as_arrays, get_nonzero_indices, namespace, pad, take
from jaxfqe._core.compat import is_concrete
from jaxfqe._core.indexing import segment_sum
from jaxfqe._core.pytree import host_only, pytree
from jaxfqe._core.tracing import get_static_size, is_known_true
from jaxfqe._core.typing import Array, ArrayLike, PyTree, Scalar, StatusCode
from jaxfqe._core.validation import Status, require, require_finite
from jaxfqe.columns import COLUMNS, get_row_order, standardize_dtypes, validate_shapes
from jaxfqe.labels import Labels

_EMPTY_LOG_MESSAGE = "the log is empty, but must have at least one transition."


@pytree
class Episodes:
    """N transitions in K episodes. The rows of an episode are contiguous and in time order.

    Build it with `from_transitions`, `from_padded` or `jaxfqe.read`. Under a trace, shapes cannot
    depend on values, so padding rows (`valid` is false) and padding episodes (`length` is 0) may
    follow the valid ones. They never affect a result.

    An episode that was truncated before its first transition also has a `length` of 0, but counts
    as an initial state and is resampled. Its observation is in a row after the valid ones.

    Attributes:
        observation: State ids [N], arrays [N, ...], or a pytree of them.
        action: Action ids [N], or continuous actions [N, ...].
        reward: Rewards [N].
        next_observation: Like `observation`; ignored where `terminated`.
        terminated: Flags [N]. An episode whose last row is not terminated was truncated.
        propensity: The behavior policy's probabilities [N] of `action`, or None.
        episode: Episode index [N] of each row, from 0 to K - 1.
        start: Index [K] of each episode's first row.
        length: Row count [K] of each episode.
        from_start: Flags [K], false where the log lacks an episode's first steps.
        status: `Status` flags of a traced construction.
        labels: The original labels, which JAX transformations drop.
    """

    observation: PyTree
    action: Shaped[Array, "N ..."]
    reward: Float[Array, " N"]
    next_observation: PyTree
    terminated: Bool[Array, " N"]
    propensity: Float[Array, " N"] | None
    episode: Int[Array, " N"]
    start: Int[Array, " K"]
    length: Int[Array, " K"]
    from_start: Bool[Array, " K"]
    status: StatusCode
    labels: Labels = host_only(default=Labels())

    @classmethod
    def from_transitions(
        cls,
        *,
        episode: ArrayLike,
        observation: PyTree,
        action: ArrayLike,
        reward: ArrayLike,
        next_observation: PyTree,
        terminated: ArrayLike,
        propensity: ArrayLike | None = None,
        from_start: ArrayLike | None = None,
        valid: ArrayLike | None = None,
        max_episodes: int | None = None,
        labels: Labels | None = None,
    ) -> Episodes:
        """Group rows into episodes, which are indexed in the order of their sorted ids.

        Args:
            episode: Ids [N], numbers or strings. Episodes may interleave, each in time order.
            observation: State ids [N], arrays [N, ...], or a dict or tuple of them.
            action: Action ids [N] from 0, or continuous actions [N, ...].
            reward: Rewards [N].
            next_observation: Like `observation`.
            terminated: Flags [N], true on the last row of an episode unless it was truncated.
            propensity: The behavior policy's probabilities [N] of the logged actions. Only
                importance sampling and `DoublyRobust` use them, and estimate them if None.
            from_start: Flags [N], false on the rows of episodes whose first steps are missing.
                Their transitions are used, but their first observations are not initial states.
            valid: Flags [N], false on padding rows.
            max_episodes: Under `jit`, an upper bound on K. The default, N, is slow.
            labels: Labels of the states and actions, for messages and plots.

        Returns:
            The validated log.

        Raises:
            ValueError: If shapes disagree, or a concrete value is invalid. Invalid traced values
                set `status` instead.

        Examples:
            >>> import jaxfqe as fqe
            >>> data = fqe.Episodes.from_transitions(
            ...     episode=["a", "b", "a"],
            ...     observation=[0, 0, 1],
            ...     action=[1, 0, 1],
            ...     reward=[1.0, 5.0, 2.0],
            ...     next_observation=[1, 1, 0],
            ...     terminated=[False, False, True],
            ... )
            >>> data
            Episodes(2 episodes, 3 transitions; 1 terminated, 1 truncated)
            >>> data.returns(discount=0.5).tolist()
            [2.0, 5.0]
        """
        ids = as_array(episode)
        values = (observation, action, reward, next_observation, terminated, propensity)
        arguments = dict(zip(COLUMNS, values, strict=True), from_start=from_start, valid=valid)
        columns = {name: as_arrays(column) for name, column in arguments.items()}
        validate_shapes(ids, columns)
        is_valid = jax.tree.map(lambda flags: flags.astype(bool), columns.pop("valid"))
        labels = labels or Labels()
        status = require_finite("episode", ids, "row {}".format)
        order = get_row_order(ids, is_valid)
        if order is not None:
            ids, columns = take((ids, columns), order)

        xp, row_count = namespace(ids, is_valid), len(ids)
        if row_count == 0:
            raise ValueError(_EMPTY_LOG_MESSAGE)
        num_valid = np.int32(row_count) if is_valid is None else is_valid.sum(dtype=np.int32)
        is_episode_start = xp.concatenate([xp.ones(1, bool), ids[1:] != ids[:-1]])
        if xp is not np:
            is_episode_start &= xp.arange(row_count, dtype=np.int32) < num_valid
        start = get_nonzero_indices(is_episode_start, max_episodes).astype(np.int32)
        num_episodes = is_episode_start.sum(dtype=np.int32)
        status |= require(num_episodes <= len(start), Status.BAD_EPISODES, str)
        start = xp.where(xp.arange(len(start), dtype=np.int32) < num_episodes, start, num_valid)
        if xp is np:
            source_rows = labels.rows if order is None else labels.get_source_rows(order)
            labels = dataclasses.replace(labels, episodes=np.asarray(ids[start]), rows=source_rows)

        has_first_steps = xp.ones(len(start), bool)
        if from_start is not None:
            has_first_steps = take(columns["from_start"], start).astype(bool)
        data = cls(
            **standardize_dtypes(columns),
            episode=xp.minimum(xp.cumsum(is_episode_start, dtype=np.int32) - 1, len(start) - 1),
            start=start,
            length=xp.diff(start, append=num_valid),
            from_start=has_first_steps,
            status=status,
            labels=labels,
        )
        flags = columns["terminated"]
        status |= require(
            (flags == data.terminated.astype(flags.dtype)) | ~data.valid,
            Status.BAD_EPISODES,
            lambda row: (
                f"terminated is {flags[row]} in {data.format_row_location(row)}, but must be "
                "true/false or 1/0."
            ),
        )
        return dataclasses.replace(data, status=status | data.validate())

    @classmethod
    def from_padded(cls, *, valid: ArrayLike, **columns: PyTree) -> Episodes:
        """Build a log from K episodes that are padded to T steps.

        Args:
            valid: Flags [K, T], false on padding.
            **columns: The columns [K, T, ...] of `from_transitions`, except `episode`.

        Returns:
            The validated log.

        Raises:
            ValueError: As `from_transitions` does.
        """
        is_valid = as_array(valid, bool)
        num_episodes, num_steps = is_valid.shape
        flat_columns = jax.tree.map(
            lambda leaf: leaf.reshape(-1, *leaf.shape[2:]),
            {name: as_arrays(column) for name, column in columns.items()},
        )
        return cls.from_transitions(
            episode=np.repeat(np.arange(num_episodes, dtype=np.int32), num_steps),
            valid=is_valid.reshape(-1),
            max_episodes=num_episodes,
            **flat_columns,
        )

    @property
    def num_episodes(self) -> int:
        """K. Under a trace it includes padding episodes."""
        return get_static_size(np.count_nonzero, self.is_episode, len(self.length))

    @property
    def is_episode(self) -> Bool[Array, " K"]:
        """Flags [K], false on padding episodes, whose `start` is not a row of their own."""
        start = as_array(self.start).clip(max=len(self.episode) - 1)
        return take(self.episode, start) == np.arange(len(start), dtype=np.int32)

    @property
    def num_transitions(self) -> int:
        """N. Under a trace it includes padding rows."""
        return get_static_size(np.sum, self.length, len(self.reward))

    @property
    def max_length(self) -> int | None:
        """Length of the longest episode, or None under a trace."""
        return get_static_size(np.max, self.length, None)

    @property
    def valid(self) -> Bool[Array, " N"]:
        """Flags [N], false on padding rows."""
        row_count, num_valid = len(self.reward), as_array(self.length).sum(dtype=np.int32)
        if is_known_true(num_valid == row_count):
            return np.ones(row_count, bool)
        return np.arange(row_count, dtype=np.int32) < num_valid

    @property
    def step(self) -> Int[Array, " N"]:
        """Time step [N] of each row in its episode, from 0."""
        return np.arange(len(self.reward), dtype=np.int32) - take(self.start, self.episode)

    @property
    def last(self) -> Int[Array, " K"]:
        """Index [K] of each episode's last row."""
        return as_array(self.start) + self._row_counts - 1

    @property
    def _row_counts(self) -> Int[Array, " K"]:
        """The `length`, but 1 for an episode that has only its initial observation."""
        is_episode = self.is_episode.astype(np.int32)
        return namespace(self.length, is_episode).maximum(as_array(self.length), is_episode)

    def returns(self, discount: Scalar = 1.0, horizon: int | None = None) -> Float[Array, " K"]:
        """Compute the logged return of each episode.

        Args:
            discount: Discount factor.
            horizon: Number of steps to sum, or None for all.

        Returns:
            The discounted sums [K] of rewards.
        """
        xp, step = namespace(self, discount), self.step
        is_included = self.valid if horizon is None else self.valid & (step < horizon)
        # With an integer exponent, the gradient is finite at a discount of 0.
        with jax.numpy_dtype_promotion("standard"):
            factor = xp.asarray(discount, float) ** xp.where(is_included, step, 0)
        discounted = xp.where(is_included, xp.asarray(self.reward, float) * factor, 0)
        return segment_sum(self.episode, discounted, len(self.length)).astype(self.reward.dtype)

    def format_row_location(self, row: int) -> str:
        """Describe where a row was in the input, for messages.

        Args:
            row: Row index in this log.

        Returns:
            Text such as "episode 'p12', row 340".
        """
        if not is_concrete(self.episode):
            return f"row {row}"
        label = self.labels.get_episode_label(int(self.episode[row]))
        return f"episode {label!r}, row {self.labels.get_source_rows(row)}"

    def validate(self) -> StatusCode:
        """Validate the values.

        Returns:
            The `Status` flags of the traced values.

        Raises:
            ValueError: If a concrete value is invalid.
        """
        is_padding, format_location = ~self.valid, self.format_row_location
        status = self.status | require(
            self.length.max() > 0, Status.TOO_FEW_EPISODES, lambda: _EMPTY_LOG_MESSAGE
        )
        for name in ("observation", "action", "reward"):
            status |= require_finite(name, getattr(self, name), format_location, is_padding)
        status |= require_finite(
            "next_observation", self.next_observation, format_location, is_padding | self.terminated
        )
        has_next_row = (self.episode[1:] == self.episode[:-1]) & ~is_padding[1:]
        status |= require(
            ~(self.terminated[:-1] & has_next_row),
            Status.BAD_EPISODES,
            lambda row: (
                f"terminated is true in {format_location(row)}, but the episode has further rows. "
                "Give each episode its own id, and put its rows in time order."
            ),
        )
        if (propensity := self.propensity) is not None:
            is_density = self.action.ndim > 1 or self.action.dtype.kind == "f"
            is_bounded = propensity < np.inf if is_density else propensity <= 1
            status |= require(
                (propensity > 0) & is_bounded | is_padding,
                Status.BAD_PROBABILITIES,
                lambda row: (
                    f"propensity is {propensity[row]!s} in {format_location(row)}, but must be the "
                    "behavior policy's probability of the logged action, above 0 and at most 1."
                ),
            )
        return status

    def remove_padding(self) -> Episodes:
        """Copy the log to the host, without padding rows and episodes.

        Returns:
            The log as NumPy arrays. Traced arrays are unchanged.
        """
        data = dataclasses.replace(jax.tree.map(as_array, self), labels=self.labels)
        if not is_concrete(data.length, data.start, data.episode) or data.num_episodes == 0:
            return data
        rows, episodes = slice(data._row_counts.sum()), slice(data.num_episodes)
        return dataclasses.replace(
            data,
            **{name: take(getattr(data, name), rows) for name in (*COLUMNS, "episode")},
            start=data.start[episodes],
            length=data.length[episodes],
            from_start=data.from_start[episodes],
        )

    def pad_episodes(self, size: int) -> Episodes:
        """Append empty episodes, so that similar logs share compiled programs.

        Args:
            size: Padded number of episodes, at least K.

        Returns:
            The padded log.
        """
        return dataclasses.replace(
            self,
            start=pad(self.start, size),
            length=pad(self.length, size),
            from_start=pad(self.from_start, size),
        )

    def get_row_indices(self, episodes: Int[Array, " k"]) -> Int[np.ndarray, " n"]:
        """List the rows of some episodes of a concrete log.

        Args:
            episodes: Episode indices [k].

        Returns:
            Their row indices [n], in the order of `episodes`. Rows with only an initial
            observation come last.
        """
        length, start = np.asarray(self.length)[episodes], np.asarray(self.start)[episodes]
        rows = np.repeat(start - (np.cumsum(length) - length), length) + np.arange(length.sum())
        is_empty = (length == 0) & np.asarray(self.is_episode)[episodes]
        return np.concatenate([rows, start[is_empty]]) if is_empty.any() else rows

    def select(self, episodes: ArrayLike) -> Episodes:
        """Extract some episodes of a concrete log.

        Args:
            episodes: Episode indices [k], which may repeat.

        Returns:
            A log of those k episodes, in that order.
        """
        indices = np.asarray(episodes)
        rows, length = self.get_row_indices(indices), np.asarray(self.length)[indices]
        empty = np.flatnonzero((length == 0) & np.asarray(self.is_episode)[indices])
        episode = np.repeat(np.arange(len(length), dtype=np.int32), length)
        start = np.cumsum(length, dtype=np.int32) - length
        start[empty] = len(episode) + np.arange(len(empty))
        return dataclasses.replace(
            self,
            **{name: take(getattr(self, name), rows) for name in COLUMNS},
            episode=np.concatenate([episode, empty], dtype=np.int32),
            start=start,
            length=length,
            from_start=take(self.from_start, indices),
            labels=self.labels.select(indices, rows),
        )

    def split_into_transitions(self) -> Episodes:
        """Make each transition an episode of its own.

        Returns:
            A log of N episodes of length 1, and those that have only an initial observation.
        """
        rows = np.arange(len(self.reward), dtype=np.int32)
        is_used = rows < self._row_counts.sum(dtype=np.int32)
        return dataclasses.replace(
            self,
            episode=rows,
            start=rows * is_used.astype(np.int32),
            length=self.valid.astype(np.int32),
            from_start=take(self.from_start, self.episode) & (self.step == 0),
            labels=self.labels.select(self.episode, rows) if is_concrete(self) else Labels(),
        )

    def __repr__(self) -> str:
        if not (isinstance(self.length, np.ndarray | jax.Array) and self.length.ndim == 1):
            return "Episodes(<batched>)"
        size = f"{self.num_episodes:,} episodes, {self.num_transitions:,} transitions"
        if not is_concrete(self):
            return f"Episodes(at most {size})"
        num_terminated = np.count_nonzero(np.asarray(self.terminated) & self.valid)
        num_truncated = self.num_episodes - num_terminated
        return f"Episodes({size}; {num_terminated:,} terminated, {num_truncated:,} truncated)"

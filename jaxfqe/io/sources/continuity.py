"""Evidence for and against resets, from the coordinates of observations that vary slowly."""

from __future__ import annotations

import jax
import numpy as np
from jaxtyping import Bool, Float, Int

from jaxfqe._core.typing import PyTree
from jaxfqe.io.assembly import get_step_indices
from jaxfqe.io.sources.steps import get_previous_rows

_MAX_COORDINATES, _MAX_SAMPLE_ROWS = 64, 4096
_MIN_EVIDENCE_COUNT = 3  # of rows, below which a pattern may be a coincidence

type _Mask = Bool[np.ndarray, " N"]
type _Rows = Int[np.ndarray, " n"]


class Continuity:
    """The change of each coordinate between rows, relative to its change within an episode."""

    def __init__(self, observation: PyTree, is_end: _Mask) -> None:
        leaves = [leaf.reshape(len(leaf), -1) for leaf in jax.tree.leaves(observation)]
        self.leaves = [leaf[:, :: leaf.shape[1] // _MAX_COORDINATES + 1] for leaf in leaves]
        self.is_inner = np.append(~is_end[:-1], False)
        rows, rng = np.flatnonzero(self.is_inner), np.random.default_rng(0)
        rows = rng.choice(rows, min(len(rows), _MAX_SAMPLE_ROWS), replace=False)
        self.step_distances = self._compute_distances(rows, rows + 1)
        self.random_distances = self._compute_distances(rows, np.roll(rows, 1))

    def is_continuous_after(self, rows: _Rows, start_rows: _Rows) -> bool:
        """Return whether the successors of `rows` are close to them, and far from `start_rows`."""
        if not len(rows) or not len(self.step_distances):
            return False
        distance = self._compute_distances(rows, rows + 1).mean(0)
        if not distance.any():  # equality needs no metric, so it also serves state ids
            starts = set(map(bytes, self._get_coordinates(start_rows)))
            successors = map(bytes, self._get_coordinates(rows + 1))
            return len(rows) >= _MIN_EVIDENCE_COUNT and starts.isdisjoint(successors)
        step_distance = self.step_distances.mean(0)
        is_slow = step_distance < 0.1 * self.random_distances.mean(0)
        for index in np.flatnonzero(is_slow):  # a clock or a row counter runs through resets
            is_slow[index] = self._compute_changes(index).min() < 0
        start_distance = self._compute_distances(rows + 1, np.resize(start_rows, len(rows))).mean(0)
        is_stationary, is_far = distance <= 3 * step_distance, start_distance > 10 * step_distance
        return bool(is_stationary[is_slow].all() and is_far[is_slow].any())

    def find_jumps(self, start_rows: _Rows) -> tuple[_Mask, int | None]:
        """Find the rows within episodes after which a slow coordinate jumps.

        Returns:
            A mask of the jumps that end among the observations of `start_rows`, and the number of
            steps after which episodes jump, if that is constant.
        """
        is_jump = np.zeros_like(self.is_inner)
        if not len(self.step_distances):
            return is_jump, None
        scale = np.quantile(self.step_distances, 0.8, axis=0)
        is_slow = (scale > 0) & (scale < 0.5 * self.random_distances.mean(0))
        for index in np.flatnonzero(is_slow):
            is_jump[:-1] |= abs(self._compute_changes(index)) > 5 * scale[index]
        rows = np.flatnonzero(is_jump := is_jump & self.is_inner)
        if not len(rows):
            return is_jump, None
        period = self._find_period(is_jump)
        # A cyclic coordinate, such as the hour, jumps alone.
        if (self._compute_distances(rows, rows + 1).mean(0) < 2 * scale)[is_slow].any():
            period = None
        starts, successors = self._get_coordinates(start_rows), self._get_coordinates(rows + 1)
        excess = np.maximum(starts.min(0) - successors, successors - starts.max(0))
        is_jump[rows] = (excess < 2 * scale)[:, is_slow].all(1)
        return is_jump, period

    def _find_period(self, is_jump: _Mask) -> int | None:
        is_start = get_previous_rows(~self.is_inner)
        lengths = get_step_indices(is_start | get_previous_rows(is_jump))[is_jump] + 1
        period = int(np.bincount(lengths).argmax())
        is_limit = self.is_inner & ((get_step_indices(is_start) + 1) % period == 0)
        count = np.count_nonzero(is_limit & is_jump)
        is_periodic = 2 * count > max(is_limit.sum(), is_jump.sum())
        return period if is_periodic and period > 1 and count >= _MIN_EVIDENCE_COUNT else None

    def _compute_changes(self, index: int | np.integer) -> Float[np.ndarray, " N-1"]:
        columns = [column for leaf in self.leaves for column in leaf.T]
        return np.diff(columns[index].astype(float))

    def _get_coordinates(self, rows: _Rows) -> Float[np.ndarray, "n p"]:
        return np.concatenate([leaf[rows] for leaf in self.leaves], 1, dtype=float)

    def _compute_distances(self, rows: _Rows, other_rows: _Rows) -> Float[np.ndarray, "n p"]:
        return abs(self._get_coordinates(rows) - self._get_coordinates(other_rows))

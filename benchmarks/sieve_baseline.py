"""Sieve FQE as Wang, Qi and Wong (2024) describe it, in plain NumPy and SciPy.

It is the baseline of `sieve.py` and a test oracle. Logs are [T, n] arrays of one state column.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import NamedTuple

import jax
import numpy as np
from scipy.interpolate import BSpline

import jaxfqe as fqe


class Log(NamedTuple):
    state: np.ndarray  # [T + 1, n]
    action: np.ndarray  # [T, n]
    reward: np.ndarray  # [T, n]
    probability: np.ndarray  # [T + 1, n, A], of the target policy

    @classmethod
    def from_episodes(cls, data: fqe.Episodes, policy: Callable[[jax.Array], jax.Array]) -> Log:
        """Convert episodes of equal length."""
        state, action, reward, next_state = (
            np.asarray(column, float).reshape(data.num_episodes, -1).T.copy()
            for column in (data.observation, data.action, data.reward, data.next_observation)
        )
        state = np.vstack([state, next_state[-1]])
        return cls(state, action, reward, np.asarray(jax.vmap(jax.vmap(policy))(state), float))

    def select(self, episodes: np.ndarray) -> Log:
        return Log(*(array[:, episodes] for array in self))


def compute_knots(state: np.ndarray, size: int) -> tuple[np.ndarray, int]:
    """Return the knots at quantiles that give `size` B-splines, and their degree."""
    degree = min(size - 1, 3)
    return np.pad(np.quantile(state, np.linspace(0, 1, size - degree + 1)), degree, "edge"), degree


def fit_spline_regression(
    state: np.ndarray, action: np.ndarray, target: np.ndarray, size: int, num_actions: int
) -> tuple[Callable[[np.ndarray], np.ndarray], float]:
    """Return Q, from states [n] to values [n, A], and its squared leave-one-out error."""
    knots, degree = compute_knots(state, size)
    design = BSpline.design_matrix(state, knots, degree).toarray()
    coefficients, error = np.zeros((size, num_actions)), 0.0
    for a in range(num_actions):
        x, y = design[action == a], target[action == a]
        projection = x @ np.linalg.inv(x.T @ x + 1e-9 * np.eye(size))
        coefficients[:, a] = y @ projection
        leverage = np.einsum("ij,ij->i", projection, x)
        error += (((y - x @ coefficients[:, a]) / (1 - leverage)) ** 2).sum()
    spline = BSpline(knots, coefficients, degree)
    return lambda points: spline(points.clip(knots[0], knots[-1])), error


def fit_sieve(log: Log, sizes: Sequence[Sequence[int]]) -> tuple[float, list[int]]:
    """Return the value, and the size that leave-one-out selects from each step's `sizes`."""
    value, selected_sizes = np.zeros(log.state.shape[1]), []
    for step in reversed(range(len(log.action))):
        state, probability = log.state[step], log.probability[step]
        rows = state, log.action[step], log.reward[step] + value
        fits = {
            size: fit_spline_regression(*rows, size, probability.shape[1]) for size in sizes[step]
        }
        best_size = min(fits, key=lambda size: fits[size][1])
        value = (fits[best_size][0](state) * probability).sum(1)
        selected_sizes.append(best_size)
    return float(value.mean()), selected_sizes[::-1]

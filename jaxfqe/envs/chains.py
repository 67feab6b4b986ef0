"""The expected total reward of a sparse Markov reward process."""

from __future__ import annotations

from typing import TYPE_CHECKING

import numpy as np
from jaxtyping import Bool, Float

if TYPE_CHECKING:
    from scipy.sparse import csr_array

_MAX_DIRECT_STATES = 2000  # beyond this, the LU factors of a well-mixed chain become dense


def compute_chain_values(
    transition: csr_array, reward: Float[np.ndarray, " S"], can_terminate: Bool[np.ndarray, " S"]
) -> Float[np.ndarray, " S"]:
    """Solve `v = reward + transition @ v`, with NaN where the rewards may never stop.

    Args:
        transition: Discounted transition probabilities [S, S].
        reward: Expected rewards [S].
        can_terminate: Flags [S], true where a row of `transition` sums to less than 1.
    """
    has_reward = _can_reach(transition, reward != 0)  # other states have value 0, even in a cycle
    is_divergent = _can_reach(transition, ~_can_reach(transition, can_terminate | ~has_reward))
    value = np.where(is_divergent, np.nan, 0.0)
    states = np.flatnonzero(has_reward & ~is_divergent)
    if len(states):
        value[states] = _solve_bellman_equation(transition[states][:, states], reward[states])
    return value


def _can_reach(transition: csr_array, is_target: Bool[np.ndarray, " S"]) -> Bool[np.ndarray, " S"]:
    """Return whether each state has a path to a target state."""
    from scipy.sparse import csgraph

    reversed_graph = (transition > 0).T.tocsr()
    distance = csgraph.dijkstra(reversed_graph, indices=np.flatnonzero(is_target), min_only=True)
    return np.isfinite(distance)


def _solve_bellman_equation(
    transition: csr_array, reward: Float[np.ndarray, " S"]
) -> Float[np.ndarray, " S"]:
    from scipy import sparse
    from scipy.sparse import linalg

    matrix = sparse.eye_array(len(reward)) - transition
    if len(reward) > _MAX_DIRECT_STATES:
        value, error_code = linalg.gmres(matrix, reward, rtol=1e-12, restart=50, maxiter=6)
        if not error_code:
            return value
    return linalg.spsolve(matrix.tocsc(), reward)  # a slowly mixing chain has sparse factors

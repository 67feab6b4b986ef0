"""Exact values of finite MDPs, by dynamic programming in float64 on the host.

It shares no numerical code with the estimators, so it is an independent oracle for them.
"""

from __future__ import annotations

import itertools
from collections.abc import Iterator

import numpy as np
from jaxtyping import Float

from jaxfqe._core.tracing import require_concrete
from jaxfqe._core.typing import PyTree
from jaxfqe._core.validation import require_fraction, require_integer
from jaxfqe.envs.chains import compute_chain_values
from jaxfqe.envs.finite import FiniteMDP
from jaxfqe.envs.tabulate import epsilon_greedy, tabulate_policy
from jaxfqe.policies import Policy, PolicyLike, Table, TimeVarying, as_policy

_TOLERANCE = 1e-14  # of the last change in value iteration, relative to the largest value
_TIE_TOLERANCE = 1e-10  # the relative difference below which two Q-values are tied


def exact_value(
    env: FiniteMDP, policy: PolicyLike, horizon: int | None = None, discount: float = 1.0
) -> float:
    """Compute the expected discounted return of a policy.

    Args:
        env: The MDP.
        policy: Any policy except a `Sampler`.
        horizon: Number of steps, or None to evaluate until termination.
        discount: Discount factor in [0, 1].

    Returns:
        The value under the MDP's initial distribution.

    Raises:
        ValueError: If an argument is invalid or traced, or the value has no fixed point.

    Examples:
        >>> from jaxfqe import envs
        >>> cliff = envs.cliff(slip=0.0)
        >>> round(envs.exact_value(cliff, envs.optimal_policy(cliff)), 6)
        -13.0
    """
    operator, policy = _BellmanOperator(env, horizon, discount), as_policy(policy)
    is_initial = operator.initial > 0
    value = operator.compute_state_values(policy, first_step=0)
    _require_fixed_point(np.where(is_initial, value, 0))
    return float(operator.initial[is_initial] @ value[is_initial])


def exact_q(
    env: FiniteMDP, policy: PolicyLike, horizon: int | None = None, discount: float = 1.0
) -> Float[np.ndarray, "S A"]:
    """Compute the Q-function of a policy at the first step.

    Args:
        env: The MDP.
        policy: Any policy except a `Sampler`.
        horizon: Number of steps, or None to evaluate until termination.
        discount: Discount factor in [0, 1].

    Returns:
        Q-values [S, A].

    Raises:
        ValueError: If an argument is invalid or traced, or the value has no fixed point.
    """
    operator = _BellmanOperator(env, horizon, discount)
    q = operator.compute_q(operator.compute_state_values(as_policy(policy), first_step=1))
    _require_fixed_point(q.sum(1))
    return q


def optimal_q(
    env: FiniteMDP, horizon: int | None = None, discount: float = 1.0
) -> Float[np.ndarray, "S A"]:
    """Compute the optimal Q-function at the first step, by value iteration.

    Args:
        env: The MDP.
        horizon: Number of steps, or None to optimize until termination.
        discount: Discount factor in [0, 1].

    Returns:
        Q-values [S, A].

    Raises:
        ValueError: If an argument is invalid or traced, or the value has no fixed point.
    """
    operator = _BellmanOperator(env, horizon, discount)
    if horizon is None:
        return operator.compute_optimal_fixed_point()
    return next(itertools.islice(operator.iterate_optimal_q(), horizon - 1, None))


def optimal_policy(
    env: FiniteMDP, horizon: int | None = None, discount: float = 1.0
) -> Float[np.ndarray, "S A"]:
    """Compute a deterministic policy that is greedy with respect to `optimal_q`.

    Args:
        env: The MDP.
        horizon: Number of steps, or None. With a horizon, the policy is optimal at the first step.
        discount: Discount factor in [0, 1].

    Returns:
        One-hot probabilities [S, A].

    Raises:
        ValueError: If an argument is invalid or traced, or the value has no fixed point.
    """
    q = optimal_q(env, horizon, discount)
    if horizon is None and discount == 1:
        q = _mask_improper_actions(env, q)
    return np.asarray(epsilon_greedy(q))


def optimal_schedule(env: FiniteMDP, horizon: int, discount: float = 1.0) -> TimeVarying:
    """Compute the time-varying policy that is optimal at every step of a horizon.

    Args:
        env: The MDP.
        horizon: Number of steps, T.
        discount: Discount factor in [0, 1].

    Returns:
        A policy with a table of actions [T, S].

    Raises:
        ValueError: If an argument is invalid or traced.
    """
    iterates = _BellmanOperator(
        env, require_integer("horizon", horizon), discount
    ).iterate_optimal_q()
    return TimeVarying(np.stack([q.argmax(1) for q in itertools.islice(iterates, horizon)][::-1]))


class _BellmanOperator:
    """The evaluation and optimality operators of one MDP, horizon and discount."""

    def __init__(self, env: FiniteMDP, horizon: int | None, discount: float) -> None:
        from scipy import sparse

        if not isinstance(env, FiniteMDP):
            raise ValueError(
                f"env is a {type(env).__name__}, but exact values need a FiniteMDP. "
                "Use `FiniteMDP.from_gymnasium`, or `monte_carlo_value`."
            )
        _require_concrete(env, discount)
        self.env, self.discount = env, require_fraction("discount", discount)
        self.horizon = None if horizon is None else require_integer("horizon", horizon)
        self.initial = np.asarray(env.initial, float)
        probability, terminated = np.asarray(env.probability, float), np.asarray(env.terminated)
        self.reward = (probability * np.asarray(env.reward)).sum(2)  # [S, A]
        self.can_terminate = (terminated & (probability > 0)).any(2) | (self.discount < 1)  # [S, A]
        weight = self.discount * probability * ~terminated
        state, action, _ = outcome = np.nonzero(weight)
        indices = state * env.num_actions + action, np.asarray(env.next_state)[outcome]
        shape = self.reward.size, env.num_states
        self.transition = sparse.csr_array((weight[outcome], indices), shape)  # discounted

    def compute_q(self, next_value: Float[np.ndarray, " S"]) -> Float[np.ndarray, "S A"]:
        """Apply one Bellman backup to the state values of the next step."""
        return self.reward + (self.transition @ next_value).reshape(self.reward.shape)

    def compute_state_values(self, policy: Policy, first_step: int) -> Float[np.ndarray, " S"]:
        """Return the values from `first_step` on, with NaN where they have no limit."""
        if self.horizon is None:
            return self._solve_fixed_point(policy)
        value = np.zeros(self.env.num_states)
        table = None
        for step in reversed(range(first_step, self.horizon)):
            if table is None or policy.depends_on_step:
                table = self._tabulate_policy(policy, step)
            value = (table * self.compute_q(value)).sum(1)
        return value

    def iterate_optimal_q(self) -> Iterator[Float[np.ndarray, "S A"]]:
        """Yield the optimal Q-function with 1, 2, ... remaining steps."""
        q = self.reward
        while True:
            yield q
            q = self.compute_q(q.max(1))

    def compute_optimal_fixed_point(self) -> Float[np.ndarray, "S A"]:
        """Return the limit of `iterate_optimal_q`."""
        # The change can stay constant while termination propagates along the longest path.
        divergence_check_interval = self.env.num_states + 1000
        never_terminates, previous_change = not self.can_terminate.any(), np.inf
        for iteration, (previous_q, q) in enumerate(
            itertools.pairwise(self.iterate_optimal_q()), 1
        ):
            change = q - previous_q
            max_change = abs(change).max()
            if max_change <= _TOLERANCE * abs(q).max():
                return q
            if never_terminates and (change.min() > 0 or change.max() < 0):
                break
            if self.discount == 1 and iteration % divergence_check_interval == 0:
                if max_change > (1 - 1e-6) * previous_change:
                    break
                previous_change = max_change
        raise _make_divergence_error("the optimal policy", int(abs(change).max(1).argmax()))

    def _solve_fixed_point(self, policy: Policy) -> Float[np.ndarray, " S"]:
        from scipy import sparse

        if policy.depends_on_step:
            raise ValueError("a time-varying policy has no fixed point. Set `horizon`.")
        table = self._tabulate_policy(policy, 0)
        row_offsets = np.arange(0, table.size + 1, table.shape[1])
        policy_matrix = sparse.csr_array((table.ravel(), np.arange(table.size), row_offsets))
        reward, can_terminate = (table * self.reward).sum(1), self.can_terminate & (table > 0)
        return compute_chain_values(policy_matrix @ self.transition, reward, can_terminate.any(1))

    def _tabulate_policy(self, policy: Policy, step: int) -> Float[np.ndarray, "S A"]:
        table, _ = tabulate_policy(policy, self.env.num_states, self.env.num_actions, step)
        _require_concrete(table)
        match policy:  # `tabulate_policy` has validated a user's table, but rounded it to float32
            case Table(probabilities):
                table = probabilities
            case TimeVarying(rule) if not callable(rule) and np.ndim(rule) == 3:
                table = np.asarray(rule)[policy.get_rule_index(step)]
        exact_table = np.asarray(table, float)
        return exact_table / exact_table.sum(1, keepdims=True)


def _mask_improper_actions(env: FiniteMDP, q: Float[np.ndarray, "S A"]) -> Float[np.ndarray, "S A"]:
    """Keep the optimal actions that approach termination. Undiscounted, cycles tie with them."""
    is_optimal = q >= q.max(1, keepdims=True) - _TIE_TOLERANCE * abs(q).max()
    is_possible = is_optimal[..., None] & (np.asarray(env.probability) > 0)
    terminated, next_state = np.asarray(env.terminated), np.asarray(env.next_state)
    q, is_visited = q.copy(), np.zeros(len(q), bool)
    while True:  # a breadth-first search, backward from termination
        is_proper = (is_possible & (terminated | is_visited[next_state])).any(2)
        is_frontier = is_proper.any(1) & ~is_visited
        if not is_frontier.any():
            return q
        q[is_frontier[:, None] & ~is_proper] = -np.inf
        is_visited |= is_frontier


def _require_concrete(*inputs: PyTree) -> None:
    require_concrete(
        inputs, "exact values are computed on the host. Call this outside jit and vmap."
    )


def _require_fixed_point(value: Float[np.ndarray, " S"]) -> None:
    if np.isnan(value).any():
        raise _make_divergence_error("the policy", int(np.isnan(value).argmax()))


def _make_divergence_error(policy_name: str, state: int) -> ValueError:
    return ValueError(
        f"the value has no fixed point: from state {state}, {policy_name}'s sum of rewards may not "
        "converge. Set `horizon` to a number of steps or `discount` below 1."
    )

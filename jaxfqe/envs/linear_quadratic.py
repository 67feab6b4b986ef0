"""A linear system with quadratic costs, in which linear policies have closed-form values."""

from __future__ import annotations

import dataclasses
from types import ModuleType
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Float

from jaxfqe._core.arrays import matmul
from jaxfqe._core.pytree import pytree
from jaxfqe._core.typing import Array, ArrayLike, PRNGKey
from jaxfqe._core.validation import require_fraction, require_integer
from jaxfqe.envs.base import Env, Step
from jaxfqe.policies import Deterministic, Sampler


def _make_matrix_field(*rows: list[float]) -> Any:
    return dataclasses.field(default_factory=lambda: np.array(rows))


@pytree
class LinearQuadratic(Env):
    """x' = Ax + Bu + Gaussian noise, with the reward -(x'Qx + u'Ru) and no termination.

    The defaults define a damped oscillator, with a force on its second coordinate.

    Args:
        dynamics: A [n, n].
        control: B [n, m].
        state_cost: Q [n, n].
        action_cost: R [m, m].
        noise: Standard deviation of each coordinate's noise.
        initial_scale: Standard deviation of each initial coordinate.
    """

    dynamics: Float[Array, "n n"] = _make_matrix_field([0.9, 0.2], [-0.1, 0.8])
    control: Float[Array, "n m"] = _make_matrix_field([0.0], [0.5])
    state_cost: Float[Array, "n n"] = _make_matrix_field([1.0, 0.0], [0.0, 1.0])
    action_cost: Float[Array, "m m"] = _make_matrix_field([0.5])
    noise: float = 0.1
    initial_scale: float = 1.0

    def reset(self, key: PRNGKey) -> Float[Array, " n"]:
        return self.initial_scale * jax.random.normal(key, (len(self.dynamics),))

    def step(self, key: PRNGKey, state: Float[Array, " n"], action: Float[Array, " m"]) -> Step:
        a, b, q, r = self._get_matrices(jnp)
        state, action = jnp.asarray(state, float), jnp.asarray(action, float)
        if action.shape != b.shape[1:]:
            raise ValueError(f"the action has shape {action.shape}, but must have {b.shape[1:]}.")
        noise = self.noise * jax.random.normal(key, state.shape)
        cost = matmul(state, matmul(q, state)) + matmul(action, matmul(r, action))
        return Step(matmul(a, state) + matmul(b, action) + noise, -cost, jnp.zeros((), bool))

    def policy(self, gain: ArrayLike) -> Deterministic:
        """Build the linear feedback policy u = -gain x.

        Args:
            gain: Feedback gain [m, n].

        Returns:
            The policy.

        Raises:
            ValueError: If `gain` has the wrong shape.
        """
        return Deterministic(
            jax.tree_util.Partial(_compute_feedback, self._validate_gain(gain, jnp))
        )

    def gaussian_policy(
        self, key: PRNGKey, gain: ArrayLike, action_noise: float, num_samples: int = 16
    ) -> Sampler:
        """Build the policy u ~ N(-gain x, action_noise^2 I).

        Args:
            key: JAX PRNG key of the `Sampler`.
            gain: Feedback gain [m, n].
            action_noise: Standard deviation of each action coordinate.
            num_samples: Number of actions per observation in an expectation.

        Returns:
            The policy.

        Raises:
            ValueError: If `gain` has the wrong shape.
        """
        gain = self._validate_gain(gain, jnp)
        return Sampler(
            jax.tree_util.Partial(_sample_feedback, gain, action_noise), key, num_samples
        )

    def value(
        self,
        gain: ArrayLike,
        action_noise: float = 0.0,
        horizon: int | None = None,
        discount: float = 1.0,
    ) -> float:
        """Compute the exact value of `policy(gain)`, or of `gaussian_policy`.

        Args:
            gain: Feedback gain [m, n].
            action_noise: Standard deviation of each action coordinate.
            horizon: Number of steps, or None for an infinite horizon.
            discount: Discount factor in [0, 1].

        Returns:
            The expected discounted return.

        Raises:
            ValueError: If an argument is invalid, or the infinite-horizon cost diverges.
        """
        discount = require_fraction("discount", discount)
        (a, b, q, r), k = self._get_matrices(np), self._validate_gain(gain, np)
        closed_loop, cost = a - b @ k, q + k.T @ r @ k
        covariance: Array = self.initial_scale**2 * np.eye(len(a))
        noise_covariance = self.noise**2 * np.eye(len(a)) + action_noise**2 * b @ b.T
        noise_cost = action_noise**2 * float(np.trace(r))
        if horizon is None:
            p = _solve_cost_matrix(closed_loop, cost, discount)
            step_cost = discount * np.trace(p @ noise_covariance) + noise_cost
            if step_cost and discount == 1:
                raise ValueError(
                    "the value has no fixed point, because noise adds a cost at every step. "
                    "Set `horizon` to a number of steps or `discount` below 1."
                )
            total_noise_cost = step_cost / (1 - discount) if step_cost else 0
            return -float(np.trace(p @ covariance) + total_noise_cost)
        total_cost = 0.0
        for step in range(require_integer("horizon", horizon)):
            total_cost += discount**step * (np.trace(cost @ covariance) + noise_cost)
            covariance = closed_loop @ covariance @ closed_loop.T + noise_covariance
        return -float(total_cost)

    def optimal_gain(self, discount: float = 1.0) -> Float[np.ndarray, "m n"]:
        """Solve the Riccati equation for the optimal infinite-horizon gain.

        Args:
            discount: Discount factor in [0, 1].

        Returns:
            The gain [m, n].

        Raises:
            ValueError: If `discount` is out of range.
        """
        from scipy.linalg import solve_discrete_are

        a, b, q, r = self._get_matrices(np)
        a, b = (require_fraction("discount", discount) ** 0.5 * matrix for matrix in (a, b))
        p = solve_discrete_are(a, b, q, r)
        return np.linalg.solve(r + b.T @ p @ b, b.T @ p @ a)

    def _get_matrices(self, xp: ModuleType) -> list[Array]:
        """Return A, B, Q and R as arrays of the library `xp`, after checking their shapes."""
        names = ("dynamics", "control", "state_cost", "action_cost")
        matrices = [xp.asarray(getattr(self, name), float) for name in names]
        n, m = len(xp.atleast_2d(matrices[0])), xp.atleast_2d(matrices[1]).shape[1]
        shapes = [(n, n), (n, m), (n, n), (m, m)]
        for name, matrix, shape in zip(names, matrices, shapes, strict=True):
            if matrix.shape != shape:
                raise ValueError(f"{name} has shape {matrix.shape}, but must have {shape}.")
        return matrices

    def _validate_gain(self, gain: ArrayLike, xp: ModuleType) -> Float[Array, "m n"]:
        matrix, shape = xp.asarray(gain, float), self._get_matrices(xp)[1].shape[::-1]
        if matrix.shape != shape:
            raise ValueError(
                f"gain has shape {matrix.shape}, but must be [actions, states], here {shape}."
            )
        return matrix


def _compute_feedback(gain: Float[Array, "m n"], state: Float[Array, " n"]) -> Float[Array, " m"]:
    return -matmul(jnp.asarray(gain, float), jnp.asarray(state, float))


def _sample_feedback(
    gain: Float[Array, "m n"], action_noise: float, key: PRNGKey, state: Float[Array, " n"]
) -> Float[Array, " m"]:
    return _compute_feedback(gain, state) + action_noise * jax.random.normal(key, gain.shape[:1])


def _solve_cost_matrix(
    closed_loop: Float[Array, "n n"], cost: Float[Array, "n n"], discount: float
) -> Float[np.ndarray, "n n"]:
    """Return P, such that x'Px is the discounted cost of the noise-free trajectory from x."""
    from scipy.linalg import solve_discrete_lyapunov

    if discount * abs(np.linalg.eigvals(closed_loop)).max() ** 2 >= 1:
        raise ValueError(
            "the value has no fixed point, because the gain leaves the system unstable. "
            "Set `horizon` to a number of steps, or use a smaller `discount`."
        )
    return solve_discrete_lyapunov(discount**0.5 * closed_loop.T, cost)

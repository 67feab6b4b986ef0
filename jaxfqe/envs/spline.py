"""The simulation model of Wang, Qi and Wong (2024), section 4."""

from __future__ import annotations

import functools
from collections.abc import Callable
from typing import TYPE_CHECKING

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Float, Int

from jaxfqe._core.arrays import as_float
from jaxfqe._core.jit_cache import jit
from jaxfqe._core.pytree import pytree, static
from jaxfqe._core.typing import Array, PRNGKey
from jaxfqe._core.validation import require_integer
from jaxfqe.envs.base import Env, Step

if TYPE_CHECKING:
    from scipy.interpolate import BSpline

_KNOTS = (-2, -2, -2, -2, -1, 0, 1, 2, 2, 2, 2)
_NUM_CELLS = 1 << 16

# Each policy's probability of action 1, as a function of f(s).
_ACTION_PROBABILITIES: dict[str, Callable[[Array], Array]] = {
    "a": lambda f: jnp.full_like(f, 0.5),
    "b": jax.nn.sigmoid,
    "c": lambda f: (f > 0).astype(f.dtype),
}


@pytree
class SplineMDP(Env):
    """An MDP with s' = (2a - 1) f(s) and reward 2 s', for actions a of 0 or 1 and s ~ U(-2, 2).

    It never terminates. f is the cubic B-spline with knots at -2, -1, 0, 1 and 2.

    Args:
        coefficients: The 7 B-spline coefficients, from -2 to 2. The paper shows its f only as a
            figure, so the defaults are not the paper's.

    Raises:
        ValueError: If `coefficients` has another length or range.
    """

    coefficients: tuple[float, ...] = static(default=(-1.2, 1.9, -1.6, 0.4, 1.8, -1.0, 1.1))

    def __post_init__(self) -> None:
        if np.shape(self.coefficients) != (7,) or not np.all(np.abs(self.coefficients) <= 2):
            raise ValueError(
                f"coefficients is {self.coefficients}, but must be 7 numbers from -2 to 2, "
                "which keeps the states in that range."
            )
        object.__setattr__(self, "coefficients", tuple(map(float, self.coefficients)))

    @property
    def num_actions(self) -> int:
        """The number of actions, 2."""
        return 2

    def f(self, state: Float[Array, "*shape"]) -> Float[Array, "*shape"]:
        """Evaluate the spline.

        Args:
            state: States of any shape.

        Returns:
            f(state), in the same shape.
        """
        state = jnp.asarray(state, float)
        left = jnp.clip(jnp.floor(state), -2, 1)
        polynomials = jnp.asarray(as_float(_get_polynomials(self.coefficients)))
        terms = polynomials[:, left.astype(jnp.int32) + 2]
        return functools.reduce(lambda total, term: total * (state - left) + term, terms)

    def reset(self, key: PRNGKey) -> Float[Array, ""]:
        return jax.random.uniform(key, minval=-2, maxval=2)

    def step(self, key: PRNGKey, state: Float[Array, ""], action: Int[Array, ""]) -> Step:
        next_state = jnp.where(jnp.asarray(action, float) == 1, 1, -1) * self.f(state)
        return Step(next_state, 2 * next_state, jnp.zeros((), bool))

    def policy(self, name: str) -> Callable[[Array], Array]:
        """Build one of the paper's policies.

        Args:
            name: "a" (uniform, its behavior policy), "b" (logistic in f) or "c" (1 where f > 0).

        Returns:
            A function from a state to probabilities [2].

        Raises:
            ValueError: If `name` is unknown.
        """
        if name not in _ACTION_PROBABILITIES:
            raise ValueError(f"there is no policy {name!r}. Use 'a', 'b' or 'c'.")
        return _SplinePolicy(self, name)

    def value(self, name: str, horizon: int) -> float:
        """Compute a policy's value to six digits, by dynamic programming on a fine grid.

        Args:
            name: The argument of `policy`.
            horizon: Number of steps.

        Returns:
            The expected undiscounted return.

        Raises:
            ValueError: If `name` or `horizon` is invalid.
        """
        grid = np.linspace(-2, 2, _NUM_CELLS + 1)
        f_values = _build_spline(self.coefficients)(grid)
        probability = np.asarray(jax.vmap(self.policy(name))(grid), float)[:, 1]
        values = np.zeros_like(grid)
        for _ in range(require_integer("horizon", horizon)):
            q_one, q_zero = (
                2 * state + np.interp(state, grid, values) for state in (f_values, -f_values)
            )
            values = probability * q_one + (1 - probability) * q_zero
        return float(np.trapezoid(values, grid) / 4)


@pytree
class _SplinePolicy:
    env: SplineMDP
    name: str = static()

    @jit
    def __call__(self, state: Float[Array, ""]) -> Float[Array, " 2"]:
        probability = _ACTION_PROBABILITIES[self.name](self.env.f(state))
        return jnp.stack([1 - probability, probability])


@functools.cache
def _get_polynomials(coefficients: tuple[float, ...]) -> Float[np.ndarray, "4 4"]:
    """Return each interval's coefficients, by descending power of the offset from its knot."""
    from scipy.interpolate import PPoly

    return PPoly.from_spline(_build_spline(coefficients)).c[:, 3:7]


def _build_spline(coefficients: tuple[float, ...]) -> BSpline:
    from scipy.interpolate import BSpline

    return BSpline(_KNOTS, coefficients, 3)

"""MountainCar with a random force, as in Hao et al. (2021), C.1."""

from __future__ import annotations

from collections.abc import Callable

import jax
import jax.numpy as jnp
from jaxtyping import Float, Int

from jaxfqe._core.pytree import pytree
from jaxfqe._core.typing import Array, PRNGKey
from jaxfqe._core.validation import require_fraction
from jaxfqe.envs.base import Env, Step

_MIN_POSITION, _GOAL_POSITION, _MAX_POSITION = -1.2, 0.5, 0.6


@pytree
class MountainCar(Env):
    """A car whose state is (position, velocity), with a reward of -1 per step until the goal.

    The actions 0, 1 and 2 accelerate left, do not accelerate, and accelerate right.

    Args:
        force: Acceleration by the engine.
        gravity: Maximum acceleration by the slope.
        max_speed: Bound on the absolute velocity.
        noise: Standard deviation of the random force, as a multiple of `force`.
    """

    force: float = 0.008
    gravity: float = 0.008
    max_speed: float = 0.2
    noise: float = 0.1**0.5

    @property
    def num_actions(self) -> int:
        """The number of actions, 3."""
        return 3

    def reset(self, key: PRNGKey) -> Float[Array, " 2"]:
        return jnp.array([jax.random.uniform(key, minval=-0.6, maxval=-0.4), 0])

    def step(self, key: PRNGKey, state: Float[Array, " 2"], action: Int[Array, ""]) -> Step:
        position, velocity = jnp.asarray(state, float)
        thrust = jnp.asarray(action, float) - 1 + self.noise * jax.random.normal(key)
        velocity += self.force * thrust - self.gravity * jnp.cos(3 * position)
        velocity = jnp.clip(velocity, -self.max_speed, self.max_speed)
        position = jnp.clip(position + velocity, _MIN_POSITION, _MAX_POSITION)
        velocity = jnp.where(position == _MIN_POSITION, jnp.maximum(velocity, 0), velocity)
        # Otherwise XLA repeats the computation above in the `stack`, without vector instructions.
        position, velocity = jax.lax.optimization_barrier((position, velocity))
        is_at_goal = (position >= _GOAL_POSITION) & (velocity >= 0)
        return Step(jnp.stack([position, velocity]), -jnp.ones_like(position), is_at_goal)

    def policy(self, epsilon: float = 0.0) -> Callable[[Array], Array]:
        """Build the energy-pumping policy, which accelerates in the direction of the velocity.

        Args:
            epsilon: Probability of a uniformly random action.

        Returns:
            A function from a state [2] to probabilities [3].

        Raises:
            ValueError: If `epsilon` is outside [0, 1].
        """
        return jax.tree_util.Partial(
            _compute_pumping_probabilities, require_fraction("epsilon", epsilon)
        )


def _compute_pumping_probabilities(epsilon: float, state: Float[Array, " 2"]) -> Float[Array, " 3"]:
    return (1 - epsilon) * jax.nn.one_hot(jnp.where(state[1] > 0, 2, 0), 3) + epsilon / 3

"""A fitted table of Q-values that stores only the logged states and pairs."""

from __future__ import annotations

import jax
import jax.numpy as jnp
from jaxtyping import Float, Int

from jaxfqe._core.pytree import pytree, static
from jaxfqe._core.typing import Array, ArrayLike
from jaxfqe.models.tabular.graph import get_state_index


@pytree
class TabularQ:
    """The fitted Q with the whole horizon ahead, or at each time step of a per-step fit."""

    state: Int[Array, " states"]
    pair_state: Int[Array, " pairs"]
    pair_action: Int[Array, " pairs"]
    pair_q: Float[Array, "T pairs"]
    default_q: Float[Array, "T states"]  # for the actions without data
    shape: tuple[int, int] = static()

    def __call__(self, observation: ArrayLike, action: ArrayLike, step: Array | int = 0) -> Array:
        """Evaluate Q.

        Args:
            observation: State ids [...].
            action: Action ids, whose shape broadcasts with that of `observation`.
            step: Time step of a per-step fit, which may be traced. A pooled fit ignores it.

        Returns:
            Q-values [...], with NaN where an id or a traced `step` is out of range.

        Raises:
            ValueError: If `step` is a Python integer that the per-step fit does not cover.
        """
        state, action = jnp.broadcast_arrays(jnp.asarray(observation), jnp.asarray(action))
        num_steps = len(self.pair_q)
        step = 0 if num_steps == 1 else step
        if isinstance(step, int) and not 0 <= step < num_steps:
            raise ValueError(f"step is {step}, but this fit has Q for {num_steps} steps.")
        default, logged = (jnp.asarray(values)[step] for values in (self.default_q, self.pair_q))
        table = jnp.repeat(default[:, None], self.shape[1], 1)
        table = table.at[self.pair_state, self.pair_action].set(logged, mode="drop")
        state, action = state.astype(jnp.int32), action.astype(jnp.int32)
        is_known = (state >= 0) & (state < self.shape[0]) & (action >= 0) & (action < self.shape[1])
        is_known &= (step >= 0) & (step < num_steps)
        return jnp.where(is_known, table[get_state_index(self.state, state), action], jnp.nan)

    def table(self, step: Array | int = 0) -> Float[jax.Array, "S A"]:
        """Evaluate Q at every state and action.

        Args:
            step: Time step of a per-step fit.

        Returns:
            Q-values [S, A].
        """
        states, actions = map(jnp.arange, self.shape)
        return jnp.asarray(self(states[:, None], actions[None], step))

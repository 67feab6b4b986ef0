"""Evaluation until termination: whether the sum of rewards converges, and in how many steps."""

from __future__ import annotations

from collections.abc import Callable
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jaxtyping import Bool, Float, Int

from jaxfqe._core.typing import Array
from jaxfqe.models.diagnostics import MIN_TRANSITION_COUNT
from jaxfqe.models.tabular.process import MarkovRewardProcess, StateMasks

_MAX_STEPS = 1 << 21


class AbsorptionAnalysis(NamedTuple):
    """The termination structure of the whole log, which the replicates take as given."""

    masks: StateMasks
    has_no_fixed_point: Bool[Array, " states"]
    num_steps: Int[Array, ""]  # after which the remaining rewards are below rounding


def analyze_absorption(
    build_process: Callable[[Array, StateMasks | None], MarkovRewardProcess],
    pooling: Array,
    support: Float[Array, " states"],
) -> AbsorptionAnalysis:
    """Analyze `build_process(pooling, masks)`, whose states have `support` logged transitions.

    A state with few transitions can appear recurrent by chance. The log then does not determine
    its value, so it is pooled like a state without data.
    """
    unpooled = build_process(0 * pooling, None)
    is_recurrent = _classify_states(unpooled)[1][:, 0]
    has_pool = (pooling > 0) & jnp.any(~is_recurrent & (unpooled.is_unsupported[:, 0] == 0))
    is_pooled = is_recurrent & (support < MIN_TRANSITION_COUNT) & has_pool
    masks = StateMasks(~is_pooled, ~is_recurrent)
    process = build_process(pooling, masks)
    has_future_reward, is_recurrent = _classify_states(process)
    is_divergent = _can_reach(process, is_recurrent)
    tolerance = jnp.finfo(process.reward.dtype).eps / 4

    initial_state: tuple[Array, Array] = (
        jnp.int32(1),
        (has_future_reward & ~is_divergent).astype(process.reward.dtype),
    )
    num_steps, survival = jax.lax.while_loop(
        lambda state: (state[1].max() > tolerance) & (state[0] < _MAX_STEPS),
        lambda state: (state[0] + 1, process.apply_transition(state[1])),
        initial_state,
    )
    return AbsorptionAnalysis(masks, (is_divergent | (survival > tolerance))[:, 0], num_steps)


def _classify_states(process: MarkovRewardProcess) -> tuple[jax.Array, jax.Array]:
    """Return masks [states, 1] of the states that can reach a reward, and that always will."""
    has_future_reward = _can_reach(process, process.reward != 0)
    survival = process.apply_transition(jnp.ones_like(process.reward))
    can_terminate = survival < 1 - 8 * jnp.finfo(survival.dtype).eps
    return has_future_reward, ~_can_reach(process, can_terminate | ~has_future_reward)


def _can_reach(process: MarkovRewardProcess, is_goal: Bool[Array, "states 1"]) -> jax.Array:
    def add_predecessors(state: tuple[jax.Array, jax.Array]) -> tuple[jax.Array, jax.Array]:
        mask = state[1]
        return mask, mask | (process.apply_transition(mask.astype(process.reward.dtype)) > 0)

    initial_state = jnp.zeros_like(is_goal), jnp.asarray(is_goal)
    return jax.lax.while_loop(lambda s: jnp.any(s[0] != s[1]), add_predecessors, initial_state)[1]

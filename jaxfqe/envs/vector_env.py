"""The simulation loop: E envs step together, and each starts a new episode when its own ends.

Every random key depends only on the episode and the time step, so E never changes a result.
"""

from __future__ import annotations

from typing import NamedTuple

import jax
import jax.numpy as jnp
from jaxtyping import Bool, Int, UInt32

from jaxfqe._core.arrays import get_float_dtype
from jaxfqe._core.typing import Array, PRNGKey, PyTree, StatusCode
from jaxfqe.envs.actors import Actor
from jaxfqe.envs.base import Env, Step
from jaxfqe.policies import PolicyInputs


class EnvAndActor(NamedTuple):
    """An env, and the actor of a policy in it."""

    env: Env
    actor: Actor


class EpisodeQueue(NamedTuple):
    """The K episodes to simulate. Their arrays may be padded, so that K need not be static."""

    keys: PRNGKey
    initial_states: PyTree
    num_episodes: Int[Array, ""]
    horizon: Int[Array, ""]


class VectorEnvState(NamedTuple):
    """The state of E envs."""

    episode: Int[Array, " E"]  # K in an idle env, for which no episode remains
    step: Int[Array, " E"]
    state: PyTree
    num_started: Int[Array, ""]


class TransitionChunk(NamedTuple):
    """The transitions of E envs in T steps."""

    episode: Int[Array, "T E"]  # K on padding
    step: Int[Array, "T E"]
    columns: dict[str, PyTree]  # [T, E, ...], named as in `Episodes.from_transitions`
    status: Int[Array, " T"] | StatusCode  # of the policy


def reset_vector_env(
    key: PRNGKey, env: Env, num_episodes: int, horizon: int, queue_size: int, num_envs: int
) -> tuple[EpisodeQueue, VectorEnvState]:
    """Create the queue, and start its first episodes. `queue_size` and `num_envs` are static."""
    key = _wrap_threefry_key(jax.random.bits(key, (2,), jnp.uint32))
    keys = jax.vmap(jax.random.fold_in, (None, 0))(key, jnp.arange(queue_size))
    initial = jax.vmap(env.reset)(keys)
    initial = jax.tree.map(lambda leaf: leaf.astype(leaf.dtype), initial)  # drops weak types
    queue = EpisodeQueue(keys, initial, jnp.int32(num_episodes), jnp.int32(horizon))
    episode = jnp.minimum(jnp.arange(num_envs, dtype=jnp.int32), queue.num_episodes)
    state = jax.tree.map(lambda leaf: leaf[:num_envs], initial)
    return queue, VectorEnvState(episode, jnp.zeros_like(episode), state, jnp.int32(num_envs))


def run_vector_env(
    system: EnvAndActor, queue: EpisodeQueue, envs: VectorEnvState, num_steps: int
) -> tuple[VectorEnvState, TransitionChunk]:
    """Step all envs `num_steps` times, or until all are idle."""
    step_envs = jax.jit(lambda envs: step_vector_env(system, queue, envs))  # traced only once
    _, shapes = step_envs.eval_shape(envs)
    chunk = jax.tree.map(lambda leaf: jnp.zeros((num_steps, *leaf.shape), leaf.dtype), shapes)
    chunk = chunk._replace(episode=jnp.full_like(chunk.episode, queue.num_episodes))

    def is_running(carry: _Carry) -> Array:
        index, envs, _ = carry
        return (index < num_steps) & (envs.episode.min() < queue.num_episodes)

    def record_step(carry: _Carry) -> _Carry:
        index, envs, chunk = carry
        envs, transitions = step_envs(envs)
        chunk = jax.tree.map(lambda buffer, row: buffer.at[index].set(row), chunk, transitions)
        return index + 1, envs, chunk

    return jax.lax.while_loop(is_running, record_step, (jnp.int32(0), envs, chunk))[1:]


type _Carry = tuple[jax.Array, VectorEnvState, TransitionChunk]


def step_vector_env(
    system: EnvAndActor, queue: EpisodeQueue, envs: VectorEnvState
) -> tuple[VectorEnvState, TransitionChunk]:
    """Step all envs once. The chunk has no time axis."""
    is_idle = envs.episode == queue.num_episodes
    policy_keys, env_keys = derive_step_keys(queue.keys[envs.episode], envs.step)
    inputs = PolicyInputs(envs.state, "vector env {}".format, envs.step, is_ignored=is_idle)
    action, propensity, status = system.actor(policy_keys, inputs)
    outcome = Step(*jax.vmap(system.env.step)(env_keys, envs.state, action))
    _validate_step(envs.state, outcome)
    terminated = outcome.terminated.astype(bool)
    columns = {
        "observation": envs.state,
        "action": action,
        "reward": outcome.reward.astype(get_float_dtype()),
        "next_observation": outcome.next_state,
        "terminated": terminated,
        "propensity": propensity,
    }
    next_envs = envs._replace(step=envs.step + 1, state=outcome.next_state)
    is_done = terminated | (next_envs.step >= queue.horizon) | is_idle
    chunk = TransitionChunk(envs.episode, envs.step, columns, status)
    return _start_next_episodes(queue, next_envs, is_done), chunk


def derive_step_keys(episode_keys: PRNGKey, step: Int[Array, " n"]) -> tuple[PRNGKey, PRNGKey]:
    """Return the keys [n] of the policy and of the env at one time step of each episode."""
    # Threefry gives independent streams to any distinct keys, so a counter can replace a hash.
    high, low = jax.random.key_data(episode_keys).T
    low += 2 * step.astype(jnp.uint32)
    policy_data, env_data = jnp.stack([high, low + 1], 1), jnp.stack([high, low + 2], 1)
    return _wrap_threefry_key(policy_data), _wrap_threefry_key(env_data)


def _wrap_threefry_key(key_data: UInt32[jax.Array, "... 2"]) -> PRNGKey:
    return jax.random.wrap_key_data(key_data, impl="threefry2x32")


def _start_next_episodes(
    queue: EpisodeQueue, envs: VectorEnvState, is_done: Bool[Array, " E"]
) -> VectorEnvState:
    num_started = envs.num_started + jnp.cumsum(is_done, dtype=jnp.int32)
    num_started = jnp.minimum(num_started, queue.num_episodes + 1)
    episode = jnp.where(is_done, num_started - 1, envs.episode)

    def reset_leaf(initial: Array, state: Array) -> Array:
        return jnp.where(is_done.reshape(-1, *[1] * (state.ndim - 1)), initial[episode], state)

    state = jax.tree.map(reset_leaf, queue.initial_states, envs.state)
    return VectorEnvState(episode, jnp.where(is_done, 0, envs.step), state, num_started[-1])


def _validate_step(state: PyTree, outcome: Step) -> None:
    state_type, next_state_type = jax.tree.map(
        lambda leaf: f"{leaf.dtype}{list(leaf.shape[1:])}", (state, outcome.next_state)
    )
    if state_type != next_state_type:
        raise ValueError(
            f"env.reset returns {state_type} but env.step returns {next_state_type}. "
            "The shapes and dtypes of the states must be equal."
        )
    if outcome.reward.ndim != 1 or outcome.terminated.ndim != 1:
        raise ValueError(
            f"env.step returns a reward of shape {outcome.reward.shape[1:]} and a terminated flag "
            f"of shape {outcome.terminated.shape[1:]}, but both must be scalars."
        )

"""Running the vector env: chunk by chunk when eager, and in one loop under a trace."""

from __future__ import annotations

import dataclasses
import functools
from collections.abc import Iterator

import jax
import jax.numpy as jnp
import numpy as np

from jaxfqe._core.arrays import take
from jaxfqe._core.compat import is_eager
from jaxfqe._core.devices import get_device_profile
from jaxfqe._core.jit_cache import get_program_key, jit
from jaxfqe._core.padding import get_padded_size, get_power_of_two
from jaxfqe._core.pytree import PartitionedPyTree, partition
from jaxfqe._core.typing import PRNGKey
from jaxfqe._core.validation import raise_on_status, require_integer
from jaxfqe.envs.actors import Actor, build_actor
from jaxfqe.envs.base import Env
from jaxfqe.envs.finite import FiniteMDP
from jaxfqe.envs.vector_env import (
    EnvAndActor,
    EpisodeQueue,
    TransitionChunk,
    VectorEnvState,
    derive_step_keys,
    reset_vector_env,
    run_vector_env,
    step_vector_env,
)
from jaxfqe.policies import PolicyInputs, PolicyLike, as_policy

_STEPS_PER_CHUNK = 128
_TRACED_TYPES = (jax.Array, np.ndarray, np.generic, float)


def simulate_chunks(
    key: PRNGKey, env: Env, policy: PolicyLike, num_episodes: int, horizon: int
) -> Iterator[TransitionChunk]:
    """Return chunks on the host, or under a trace one chunk in which env k runs episode k."""
    if not (hasattr(env, "reset") and hasattr(env, "step")) or hasattr(env, "action_space"):
        raise ValueError(
            f"env is a {type(env).__name__}, not a jittable `Env`. For a Gymnasium env, use "
            "`collect` or `FiniteMDP.from_gymnasium`."
        )
    num_episodes = require_integer("num_episodes", num_episodes)
    horizon = require_integer("horizon", horizon)
    actor = build_actor(env, as_policy(policy))
    system = EnvAndActor(env.get_simulator() if isinstance(env, FiniteMDP) else env, actor)
    partitioned = jax.tree.map(jnp.asarray, partition(system, _TRACED_TYPES))
    if is_eager((key, partitioned)) and (cacheable := _attach_cache_key(partitioned)):
        return _iterate_chunks(key, cacheable, num_episodes, horizon)
    system = partitioned.combine()
    queue, envs = reset_vector_env(key, system.env, num_episodes, horizon, *[num_episodes] * 2)
    return iter([run_vector_env(system, queue, envs, horizon)[1]])


def _attach_cache_key(system: PartitionedPyTree) -> PartitionedPyTree | None:
    """Key `system` by the program of one step. Return None if it closes over tracers.

    `jit` identifies a user's function by object identity, and would miss changes to its closure.
    """
    if all(leaf is None for leaf in system.objects):
        return system

    def step_once(partitioned: PartitionedPyTree) -> tuple[VectorEnvState, TransitionChunk]:
        system = partitioned.combine()
        return step_vector_env(system, *reset_vector_env(jax.random.key(0), system.env, 1, 1, 1, 1))

    cache_key = get_program_key(step_once, system)
    return None if cache_key is None else dataclasses.replace(system, cache_key=cache_key)


def _iterate_chunks(
    key: PRNGKey, system: PartitionedPyTree, num_episodes: int, horizon: int
) -> Iterator[TransitionChunk]:
    # A padding env costs a step in every iteration, but a padding episode only one reset.
    queue_size = get_power_of_two(num_episodes)
    num_envs = min(get_padded_size(num_episodes), queue_size, get_device_profile().num_vector_envs)
    queue, envs = _reset(key, system, num_episodes, horizon, queue_size, num_envs)
    envs, pending = _run_chunk(system, queue, envs)
    is_running = True
    while is_running:
        chunk = jax.tree.map(np.asarray, pending)
        if chunk.status.any():
            _raise_policy_error(system.combine().actor, queue, chunk)
        if is_running := np.asarray(envs.episode).min() < num_episodes:
            envs, pending = _run_chunk(system, queue, envs)  # runs while the caller reads `chunk`
        yield chunk


@functools.partial(jit, static_argnames=("queue_size", "num_envs"))
def _reset(
    key: PRNGKey,
    system: PartitionedPyTree,
    num_episodes: int,
    horizon: int,
    queue_size: int,
    num_envs: int,
) -> tuple[EpisodeQueue, VectorEnvState]:
    return reset_vector_env(key, system.combine().env, num_episodes, horizon, queue_size, num_envs)


@jit
def _run_chunk(
    system: PartitionedPyTree, queue: EpisodeQueue, envs: VectorEnvState
) -> tuple[VectorEnvState, TransitionChunk]:
    return run_vector_env(system.combine(), queue, envs, _STEPS_PER_CHUNK)


def _raise_policy_error(actor: Actor, queue: EpisodeQueue, chunk: TransitionChunk) -> None:
    """Repeat the first failed step eagerly, so that the policy's error names its location."""
    status = np.asarray(chunk.status)
    index = int(np.flatnonzero(status)[0])
    is_active = chunk.episode[index] < int(queue.num_episodes)
    columns = chunk.episode, chunk.step, chunk.columns["observation"]
    episode, step, observation = take(columns, (index, is_active))
    inputs = PolicyInputs(
        observation, lambda row: f"episode {episode[row]}, step {step[row]}", step
    )
    actor(derive_step_keys(queue.keys[episode], step)[0], inputs)
    raise_on_status(status[index])

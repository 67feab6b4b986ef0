"""Episodes from Gymnasium envs."""

from __future__ import annotations

import functools
import itertools
from collections.abc import Callable, Iterator
from typing import TYPE_CHECKING, Any

import jax
import numpy as np
from jaxtyping import Float

from jaxfqe._core.arrays import as_array, take
from jaxfqe._core.typing import Array, PyTree
from jaxfqe._core.validation import require_integer
from jaxfqe.envs.actors import is_discrete
from jaxfqe.envs.gym_spaces import get_discrete_size, make_action_decoder, make_observation_encoder
from jaxfqe.envs.gym_tables import open_env
from jaxfqe.envs.tabulate import require_num_actions, tabulate_policy
from jaxfqe.episodes import Episodes
from jaxfqe.policies import Policy, PolicyInputs, PolicyLike, Sampler, as_policy

if TYPE_CHECKING:
    import gymnasium

_MAX_EPISODE_STEPS = 1_000_000  # without a horizon, a longer episode is assumed never to end

type _ActionWithPropensity = tuple[Array | int, float | None]
type _HostActor = Callable[[PyTree, int, int], _ActionWithPropensity]  # observation, step, episode


def collect(
    env: gymnasium.Env | str,
    policy: PolicyLike,
    num_episodes: int,
    seed: int = 0,
    *,
    horizon: int | None = None,
    **options: Any,
) -> Episodes:
    """Run a policy in a Gymnasium env.

    The values of `Discrete` spaces become ids from 0, whatever their `start`.

    Args:
        env: One Gymnasium env, or its id.
        policy: Behavior policy. See `jaxfqe.evaluate` for the accepted types.
        num_episodes: Number of episodes.
        seed: Seed of the env and of the policy's actions.
        horizon: Maximum number of steps. An episode is truncated there or at the env's time limit,
            unless it terminates on that step.
        **options: Arguments of `gymnasium.make`, if `env` is an id.

    Returns:
        The log, with propensities unless the actions are continuous or come from a `Sampler`.

    Raises:
        ValueError: If the policy does not suit the env's spaces, or an episode does not end.
    """
    num_episodes = require_integer("num_episodes", num_episodes)
    horizon = None if horizon is None else require_integer("horizon", horizon)
    rng = np.random.default_rng([seed, 1])  # the env's generator is seeded with `seed` alone
    with open_env(env, **options) as gym_env:
        if not hasattr(gym_env, "action_space") or hasattr(gym_env, "num_envs"):
            raise ValueError(
                f"env is a {type(gym_env).__name__}, but must be one Gymnasium env or its id. "
                "For a jittable env, use `rollout`."
            )
        actor = _build_host_actor(gym_env, as_policy(policy), rng)
        episodes = []
        for index in range(num_episodes):
            rows = _iterate_transitions(gym_env, actor, index, None if index else seed, horizon)
            episodes.append(jax.tree.map(lambda *leaves: np.array(leaves), *rows))
    columns = jax.tree.map(lambda *leaves: np.concatenate(leaves), *episodes)
    return Episodes.from_transitions(**columns)


def _iterate_transitions(
    env: gymnasium.Env, actor: _HostActor, episode: int, seed: int | None, horizon: int | None
) -> Iterator[dict[str, PyTree]]:
    encode_observation = make_observation_encoder(env.observation_space)
    decode_action = make_action_decoder(env.action_space)
    observation = encode_observation(env.reset(seed=seed)[0])
    for step in itertools.count():
        action, propensity = actor(observation, step, episode)
        raw_observation, reward, terminated, truncated, _ = env.step(decode_action(action))
        next_observation = encode_observation(raw_observation)
        yield {
            "episode": episode,
            "observation": observation,
            "action": action,
            "reward": float(reward),
            "next_observation": next_observation,
            "terminated": bool(terminated),
            "propensity": propensity,
        }
        if terminated or truncated or step + 1 == horizon:
            return
        if horizon is None and step == _MAX_EPISODE_STEPS:
            raise ValueError(f"episode {episode} has not ended in {step:,} steps. Set `horizon`.")
        observation = next_observation


def _build_host_actor(env: gymnasium.Env, policy: Policy, rng: np.random.Generator) -> _HostActor:
    num_states = get_discrete_size(env.observation_space)
    num_actions = get_discrete_size(env.action_space)
    if isinstance(policy, Sampler):
        return functools.partial(_call_sampler, policy, rng)
    if num_states and num_actions and not policy.depends_on_step:
        table = np.asarray(tabulate_policy(policy, num_states, num_actions)[0], float)
        return lambda state, *_: _sample_categorical(rng, table[state])
    return functools.partial(_sample_action, policy, num_actions, rng)


def _call_sampler(
    policy: Sampler, rng: np.random.Generator, observation: PyTree, *_: int
) -> _ActionWithPropensity:
    key = jax.random.key(rng.integers(1 << 31))
    key = jax.random.fold_in(key, rng.integers(1 << 31))  # one seed has too few bits
    return as_array(policy.function(key, jax.tree.map(jax.numpy.asarray, observation))), None


def _sample_action(
    policy: Policy,
    num_actions: int | None,
    rng: np.random.Generator,
    observation: PyTree,
    step: int,
    episode: int,
) -> _ActionWithPropensity:
    batch = jax.tree.map(lambda leaf: np.asarray(leaf)[None], observation)
    inputs = PolicyInputs(batch, lambda _: f"episode {episode}, step {step}", step)
    (probability, candidates), _ = policy.choose(inputs)
    index, propensity = _sample_categorical(rng, np.asarray(probability[0], float))
    if candidates is not None:
        return take(candidates[0], index), propensity if is_discrete(candidates[0]) else None
    if num_actions is None:
        raise ValueError(
            "the policy returns probabilities, but the env's actions are not Discrete. "
            "Wrap a function that returns actions in `Deterministic` or `Sampler`."
        )
    require_num_actions(probability.shape[1], num_actions)
    return index, propensity


def _sample_categorical(
    rng: np.random.Generator, probabilities: Float[np.ndarray, " m"]
) -> tuple[int, float]:
    cumulative = probabilities.cumsum()
    index = int(cumulative.searchsorted(rng.random() * cumulative[-1], side="right"))
    return index, float(probabilities[index])

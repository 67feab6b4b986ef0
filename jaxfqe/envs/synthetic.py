"""Random finite MDPs. They are sampled on the host, so their structure holds in float64."""

from __future__ import annotations

import jax
import numpy as np
from jaxtyping import Float

from jaxfqe._core.typing import PRNGKey
from jaxfqe._core.validation import require_fraction, require_integer
from jaxfqe.envs.finite import FiniteMDP


def random_mdp(
    key: PRNGKey,
    num_states: int,
    num_actions: int,
    *,
    branching: int = 5,
    termination: float = 0.0,
    reward_noise: float = 0.0,
) -> FiniteMDP:
    """Sample an MDP with uniform initial states, and a reward from U(0, 1) for each outcome.

    Args:
        key: JAX PRNG key.
        num_states: S.
        num_actions: A.
        branching: Number of next states of each pair, sampled with replacement.
        termination: Probability that a step terminates the episode.
        reward_noise: Standard deviation of Gaussian noise on each reward.

    Returns:
        The MDP.

    Raises:
        ValueError: If a size or a probability is out of range.
    """
    rng = _create_generator(key)
    pairs = require_integer("num_states", num_states), require_integer("num_actions", num_actions)
    shape = (*pairs, require_integer("branching", branching))
    probability = rng.dirichlet(np.ones(branching), pairs)
    next_state, reward = rng.integers(num_states, size=shape), rng.random(shape)
    return _build_terminating_mdp(probability, next_state, reward, termination, reward_noise)


def linear_mdp(
    key: PRNGKey,
    num_states: int,
    num_actions: int,
    dimension: int,
    *,
    branching: int = 5,
    termination: float = 0.0,
    reward_noise: float = 0.5,
) -> tuple[FiniteMDP, Float[np.ndarray, "S A d"]]:
    """Sample an MDP whose transitions and mean rewards are linear in known features.

    The features of a pair are its probabilities of d latent states. Each latent state has a mean
    reward from U(0, 1) and a distribution over next states. The features therefore sum to 1, and
    every policy's Q-function is linear in them.

    Args:
        key: JAX PRNG key.
        num_states: S.
        num_actions: A.
        dimension: Number of features, d.
        branching: Number of next states of each latent state, sampled with replacement.
        termination: Probability that a step terminates the episode.
        reward_noise: Standard deviation of Gaussian noise on each reward.

    Returns:
        The MDP, and its features [S, A, d].

    Raises:
        ValueError: If a size or a probability is out of range.
    """
    rng = _create_generator(key)
    pairs = require_integer("num_states", num_states), require_integer("num_actions", num_actions)
    shape = require_integer("dimension", dimension), require_integer("branching", branching)
    # A small concentration keeps the pairs distinct, and so the features well conditioned.
    features = rng.dirichlet(np.full(dimension, min(1, 2 / dimension)), pairs)
    next_state, outcome = np.unique(rng.integers(num_states, size=shape), return_inverse=True)
    latent_transition = np.zeros((dimension, len(next_state)))
    latent = np.arange(dimension)[:, None]
    np.add.at(latent_transition, (latent, outcome), rng.dirichlet(np.ones(branching), dimension))
    probability, reward = features @ latent_transition, features @ rng.random((dimension, 1))
    mdp = _build_terminating_mdp(probability, next_state, reward, termination, reward_noise)
    return mdp, features


def _create_generator(key: PRNGKey) -> np.random.Generator:
    return np.random.default_rng(np.asarray(jax.random.bits(key, (4,), np.uint32)))


def _build_terminating_mdp(
    probability: Float[np.ndarray, "S A M"],
    next_state: np.ndarray,
    reward: np.ndarray,
    termination: float,
    reward_noise: float,
) -> FiniteMDP:
    """Build the MDP in which each outcome has a copy that terminates the episode."""
    termination = require_fraction("termination", termination)
    weights = [1 - termination, termination] if termination else [1]
    probability, next_state, reward = np.broadcast_arrays(probability, next_state, reward)
    num_states, _, num_outcomes = probability.shape
    return FiniteMDP.from_outcomes(
        probability=np.concatenate([weight * probability for weight in weights], 2),
        next_state=np.tile(next_state, len(weights)),
        reward=np.tile(reward, len(weights)),
        terminated=np.arange(len(weights) * num_outcomes) >= num_outcomes,
        initial=np.full(num_states, 1 / num_states),
        reward_noise=reward_noise,
    )

"""Logs from Gymnasium's own envs."""

import gymnasium
import jax
import jax.numpy as jnp
import numpy as np
import pytest

from jaxfqe import envs
from jaxfqe.policies import Deterministic, Sampler

UNIFORM = np.full((16, 4), 0.25)


def test_returns_average_to_the_exact_value_within_the_time_limit():
    lake = envs.FiniteMDP.from_gymnasium("FrozenLake-v1")
    policy = envs.epsilon_greedy(envs.optimal_q(lake, discount=0.95), 0.05)
    log = envs.collect("FrozenLake-v1", policy, 500, max_episode_steps=25)
    returns = log.returns()
    assert abs(returns.mean() - envs.exact_value(lake, policy, 25)) < 5 * returns.std() / 500**0.5
    np.testing.assert_array_equal(log.terminated, np.isin(log.next_observation, [5, 7, 11, 12, 15]))
    assert (log.length[~log.terminated[log.last]] == 25).all()
    np.testing.assert_allclose(log.propensity, policy[log.observation, log.action], 1e-6)


def test_the_seed_determines_the_log():
    first, repeated, reseeded = (
        envs.collect("FrozenLake-v1", UNIFORM, 10, seed) for seed in (1, 1, 2)
    )
    assert (
        first.observation.tolist() == repeated.observation.tolist() != reseeded.observation.tolist()
    )


def test_vector_and_tuple_observations():
    log = envs.collect("CartPole-v1", lambda x: jnp.array([x[2] <= 0, x[2] > 0]), 2, horizon=5)
    np.testing.assert_array_equal(log.action, log.observation[:, 2] > 0)
    np.testing.assert_array_equal(log.observation[1:5], log.next_observation[:4])
    hands = envs.collect("Blackjack-v1", lambda hand: jnp.array([hand[0] > 16, hand[0] < 17]), 10)
    np.testing.assert_array_equal(hands.action, hands.observation[0] < 17)


def test_continuous_actions():
    log = envs.collect("Pendulum-v1", Deterministic(lambda x: -x[1:2]), 1, horizon=4)
    np.testing.assert_array_equal(log.action, -log.observation[:, 1:2])
    policy = Sampler(lambda key, _: jax.random.uniform(key, (1,)), jax.random.key(0))
    log = envs.collect("Pendulum-v1", policy, 2, horizon=4)
    assert len(np.unique(log.action)) == 8
    assert log.propensity is None


@pytest.mark.parametrize(
    ("env", "policy", "message"),
    [
        ("Pendulum-v1", lambda _: jnp.ones(2) / 2, "actions are not Discrete"),
        ("CartPole-v1", lambda _: jnp.ones(3) / 3, "3 actions but the env has 2"),
        ("CartPole-v1", lambda _: jnp.ones(2), "in episode 0, step 0 they sum to 2"),
        ("CartPole-v1", Deterministic(lambda _: 2), "action 2 is outside"),
        (envs.cliff(), UNIFORM, "use `rollout`"),
        (gymnasium.make_vec("CartPole-v1", 2), UNIFORM, "must be one Gymnasium env"),
    ],
)
def test_errors_describe_the_mismatch(env, policy, message):
    with pytest.raises(ValueError, match=message):
        envs.collect(env, policy, 1)

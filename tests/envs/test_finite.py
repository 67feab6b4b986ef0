"""Building finite MDPs: from maps, arrays, Gymnasium's tables, at random, and ICU-Sepsis."""

import gymnasium
import jax
import numpy as np
import pytest

from jaxfqe import envs
from jaxfqe.envs import FiniteMDP


def get_dense_transitions(env):
    """Return the transition probabilities [S, A, S]."""
    return np.einsum("sam,samt->sat", env.probability, np.eye(env.num_states)[env.next_state])


def test_the_cliff_matches_the_paper():
    row, column = np.divmod(np.arange(48), 12)
    next_state = np.stack(
        [
            (row + row_offset).clip(0, 3) * 12 + (column + column_offset).clip(0, 11)
            for row_offset, column_offset in [(-1, 0), (0, 1), (1, 0), (0, -1)]
        ],
        1,
    )
    intended = np.eye(48)[next_state]
    env = envs.cliff()
    np.testing.assert_allclose(
        get_dense_transitions(env), 0.85 * intended + 0.15 * intended.mean(1, keepdims=True)
    )
    np.testing.assert_array_equal(env.terminated, env.next_state > 36)
    is_fall = (env.next_state > 36) & (env.next_state < 47)
    np.testing.assert_array_equal(env.reward, np.where(is_fall, -50, -1))
    assert env.initial[36] == 1
    assert env.shape == (4, 12)


def test_walls_block_and_symbols_can_be_added():
    env = envs.gridworld(["S # G", ". $ ."], rewards={"$": 0.5})
    assert env.next_state[0, 1, 1] == 0
    assert envs.exact_value(env, [2, 0, 0, 1, 1, 0]) == pytest.approx(-1 + 0.5 - 1 - 1)


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ((["S.", "G"],), "row 1 of text_map has 1 cells"),
        (("S?G",), "row 0 of text_map contains '\\?'"),
        (("..G",), "no start"),
        (("",), "no start"),
        (("SG", 1.5), "slip is 1.5"),
    ],
)
def test_errors_describe_the_invalid_map(arguments, message):
    with pytest.raises(ValueError, match=message):
        envs.gridworld(*arguments)


@pytest.mark.parametrize("shape", [(5,), (5, 2), (5, 2, 5)])
def test_arrays_keep_their_transitions_and_rewards(shape):
    rng = np.random.default_rng(0)
    transition = rng.random((5, 2, 5)) * (rng.random((5, 2, 5)) < 0.5) + np.eye(5)[:, None]
    transition /= transition.sum(2, keepdims=True)
    reward = rng.normal(size=shape)
    env = FiniteMDP.from_arrays(transition, reward, np.full(5, 0.2))
    np.testing.assert_allclose(get_dense_transitions(env), transition)
    expected_reward = reward[..., None] if len(shape) == 2 else reward
    np.testing.assert_allclose(
        (env.probability * env.reward).sum(2), (transition * expected_reward).sum(2)
    )


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"transition": np.full((2, 1, 2), 0.4)}, "in state 0, action 0 they sum to 0.8"),
        ({"transition": np.full((2, 1, 2), np.nan)}, "in state 0, action 0"),
        ({"transition": np.ones((2, 2))}, "transition has shape"),
        ({"reward": [0, np.inf]}, "reward is NaN or infinite in state 0, action 0"),
        ({"reward": np.zeros(3)}, "reward has shape"),
        ({"initial": [1, 1]}, "`initial` must be non-negative and sum to 1"),
        ({"reward_noise": -1}, "reward_noise is -1"),
    ],
)
def test_errors_name_the_invalid_array(changes, message):
    arrays = {"transition": np.full((2, 1, 2), 0.5), "reward": np.zeros(2), "initial": [1, 0]}
    with pytest.raises(ValueError, match=message):
        FiniteMDP.from_arrays(**arrays | changes)


def test_gymnasium_tables_give_the_published_values():
    lake = FiniteMDP.from_gymnasium("FrozenLake-v1")
    assert envs.exact_value(lake, envs.optimal_policy(lake)) == pytest.approx(14 / 17)
    name = next(name for name in gymnasium.registry if name.startswith("Taxi-"))
    taxi = FiniteMDP.from_gymnasium(gymnasium.make(name))
    assert envs.exact_value(taxi, envs.optimal_policy(taxi)) == pytest.approx(7.93)


def test_an_env_without_a_table_raises():
    with pytest.raises(ValueError, match="use `collect`"):
        FiniteMDP.from_gymnasium("CartPole-v1")


def test_a_random_mdp_terminates_at_its_rate():
    env = envs.random_mdp(jax.random.key(0), 6, 2, termination=0.25)
    np.testing.assert_allclose((env.probability * env.terminated).sum(2), 0.25)


def test_q_is_linear_in_the_features_of_a_linear_mdp():
    env, features = envs.linear_mdp(jax.random.key(0), 20, 3, 4, termination=0.1)
    policy = np.random.default_rng(0).dirichlet(np.ones(3), 20)
    q, features = envs.exact_q(env, policy).ravel(), features.reshape(-1, 4)
    np.testing.assert_allclose(features @ np.linalg.lstsq(features, q)[0], q)


def test_the_clinicians_policy_has_its_published_value():
    env, clinicians = envs.icu_sepsis()
    assert envs.exact_value(env, clinicians) == pytest.approx(0.782, abs=5e-4)

"""Dynamic programming against dense linear algebra and closed-form values."""

import itertools

import jax
import numpy as np
import pytest

from jaxfqe import envs
from jaxfqe.policies import TimeVarying


def build_problem(seed, num_states=6):
    rng = np.random.default_rng(seed)
    transition = rng.dirichlet(np.ones(num_states), (num_states, 2))
    reward, initial = rng.normal(size=(num_states, 2)), rng.dirichlet(np.ones(num_states))
    terminal = np.arange(num_states) == 0
    env = envs.FiniteMDP.from_arrays(transition, reward, initial, terminal)
    return env, transition * ~terminal, reward, rng


@pytest.mark.parametrize("seed", range(3))
@pytest.mark.parametrize("discount", [0.0, 0.9, 1.0])
@pytest.mark.parametrize("horizon", [1, 7, None])
@pytest.mark.quick
def test_values_match_dense_algebra(seed, discount, horizon):
    env, nonterminal_transition, reward, rng = build_problem(seed)
    policy = rng.dirichlet(np.ones(2), 6)
    operator = discount * np.einsum("sat,tb->satb", nonterminal_transition, policy).reshape(12, 12)
    tail = 0 if horizon is None else np.linalg.matrix_power(operator, horizon)
    q = np.linalg.solve(np.eye(12) - operator, (np.eye(12) - tail) @ reward.ravel()).reshape(6, 2)
    np.testing.assert_allclose(envs.exact_q(env, policy, horizon, discount), q, atol=1e-11)
    value = env.initial @ (policy * q).sum(1)
    assert envs.exact_value(env, policy, horizon, discount) == pytest.approx(value, abs=1e-11)


@pytest.mark.parametrize("discount", [0.9, 1.0])
def test_the_optimal_policy_has_the_maximum_value(discount):
    env, *_ = build_problem(0, num_states=4)
    tables = itertools.product(range(2), repeat=4)
    max_value = max(envs.exact_value(env, list(table), None, discount) for table in tables)
    policy = envs.optimal_policy(env, discount=discount)
    assert envs.exact_value(env, policy, None, discount) == pytest.approx(max_value)
    assert env.initial @ envs.optimal_q(env, discount=discount).max(1) == pytest.approx(max_value)


def test_the_optimal_schedule_has_the_maximum_value():
    env, *_ = build_problem(1, num_states=3)
    tables = np.reshape(list(itertools.product(range(2), repeat=6)), (-1, 2, 3))
    max_value = max(envs.exact_value(env, TimeVarying(table), 2) for table in tables)
    assert envs.exact_value(env, envs.optimal_schedule(env, 2), 2) == pytest.approx(max_value)


def test_the_cliff_has_its_known_optimal_value():
    env = envs.cliff()
    assert envs.exact_value(env, envs.optimal_policy(env, 100), 100) == pytest.approx(-20.24, 1e-3)


def test_an_optimal_policy_terminates_despite_zero_reward_cycles():
    env = envs.gridworld("S..G", rewards={"S": 0, ".": 0, "G": 1})
    assert envs.exact_value(env, envs.optimal_policy(env)) == pytest.approx(1)
    assert envs.exact_value(env, np.zeros(4, int)) == 0


def test_divergent_returns_raise():
    with pytest.raises(ValueError, match=r"no fixed point.*`horizon`.*`discount`"):
        envs.exact_value(envs.cliff(slip=0), np.zeros(48, int))
    with pytest.raises(ValueError, match="no fixed point"):
        envs.optimal_q(envs.gridworld("S.G", rewards={".": 1}))


def test_a_long_corridor_is_solved_exactly():
    env = envs.gridworld("S" + "." * 2500 + "G")
    assert envs.exact_value(env, np.ones(2502, int)) == pytest.approx(-2501)


def test_epsilon_greedy_and_softmax():
    q = np.array([[0.0, np.log(3)], [1.0, 1.0]])
    np.testing.assert_allclose(envs.epsilon_greedy(q, 0.2), [[0.1, 0.9], [0.9, 0.1]])
    np.testing.assert_allclose(envs.softmax(q), [[0.25, 0.75], [0.5, 0.5]])
    np.testing.assert_allclose(jax.jit(envs.softmax)(q * 1e6, 1e6), envs.softmax(q), 1e-6)


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda env: envs.exact_value(env, np.zeros(5, int)), "5 states but the env has 48"),
        (lambda env: envs.exact_value(env, np.ones((48, 1))), "1 actions but the env has 4"),
        (lambda env: envs.exact_value(env, np.full(48, 4)), "action 4 in state 0"),
        (lambda env: envs.optimal_q(env, horizon=0), "horizon is 0"),
        (lambda env: envs.optimal_q(env, discount=1.1), "discount is 1.1"),
        (lambda env: envs.optimal_q(envs.MountainCar()), "need a FiniteMDP"),
        (lambda env: envs.epsilon_greedy(np.ones((2, 2)), 2), "epsilon is 2"),
        (lambda env: envs.softmax(np.ones((2, 2)), 0), "temperature is 0"),
    ],
)
def test_errors_name_the_invalid_argument(call, message):
    with pytest.raises(ValueError, match=message):
        call(envs.cliff())

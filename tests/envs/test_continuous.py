"""The simulators with continuous states, against Gymnasium, SciPy and closed forms."""

import gymnasium
import jax
import numpy as np
import pytest
from scipy.interpolate import BSpline

from jaxfqe import envs

KEY = jax.random.key(0)


def test_mountain_car_without_noise_matches_gymnasium():
    reference = gymnasium.make("MountainCar-v0").unwrapped
    reference.force, reference.gravity, reference.max_speed = 0.008, 0.008, 0.2
    rng = np.random.default_rng(0)
    states, actions = rng.uniform([-1.2, -0.2], [0.6, 0.2], (300, 2)), rng.integers(3, size=300)
    step = jax.jit(jax.vmap(envs.MountainCar(noise=0.0).step, (None, 0, 0)))
    actual = jax.tree.map(np.asarray, step(KEY, states, actions))
    for state, action, next_state, *outcome in zip(states, actions, *actual, strict=True):
        reference.state = state
        expected = reference.step(action)
        np.testing.assert_allclose(next_state, expected[0], atol=1e-6)
        assert tuple(outcome) == expected[1:3]


def test_mountain_car_random_force_has_variance_one_tenth():
    step = jax.jit(jax.vmap(envs.MountainCar().step, (0, None, None)))
    velocity = step(jax.random.split(KEY, 20_000), np.array([-0.5, 0]), 1).next_state[:, 1]
    assert np.var(velocity / 0.008) == pytest.approx(0.1, 0.05)


def test_the_pumping_policy_reaches_the_goal():
    env = envs.MountainCar()
    log = envs.rollout(KEY, env, env.policy(0.1), 100, 200)
    assert log.terminated[log.last].all()


@pytest.mark.quick
def test_the_spline_mdp_matches_the_scipy_spline():
    env = envs.SplineMDP()
    f = BSpline([-2] * 4 + [-1, 0, 1] + [2] * 4, env.coefficients, 3)
    log = envs.rollout(KEY, env, env.policy("b"), 500, 4)
    f_values = f(log.observation)
    np.testing.assert_allclose(log.next_observation, (2 * log.action - 1) * f_values, atol=1e-5)
    np.testing.assert_allclose(log.reward, 2 * log.next_observation)
    np.testing.assert_allclose(log.propensity, 1 / (1 + np.exp(-log.next_observation)), 1e-5)


def test_policy_c_has_its_known_value():
    env = envs.SplineMDP()
    value, _ = envs.monte_carlo_value(KEY, env, env.policy("c"), 5000, 100)
    assert value == pytest.approx(184.0, abs=0.2)


@pytest.mark.parametrize("action_noise", [0.0, 0.5])
def test_the_linear_quadratic_value_matches_simulation(action_noise):
    env, gain = envs.LinearQuadratic(), [[0.2, 0.6]]
    policy = env.gaussian_policy(KEY, gain, action_noise) if action_noise else env.policy(gain)
    value, error = envs.monte_carlo_value(KEY, env, policy, 20_000, 10, 0.9)
    assert abs(value - env.value(gain, action_noise, 10, 0.9)) < 5 * error
    infinite_horizon_value = env.value(gain, action_noise, None, 0.9)
    assert infinite_horizon_value == pytest.approx(env.value(gain, action_noise, 400, 0.9))


def test_the_optimal_gain_is_a_local_maximum():
    env = envs.LinearQuadratic()
    gain = env.optimal_gain(0.9)
    for perturbation in np.random.default_rng(0).normal(0, 0.02, (10, 1, 2)):
        assert env.value(gain + perturbation, discount=0.9) < env.value(gain, discount=0.9)


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: envs.LinearQuadratic().value([[0, 0]]), "noise adds a cost"),
        (lambda: envs.LinearQuadratic().value([[0, -9]], discount=0.9), "unstable"),
        (lambda: envs.LinearQuadratic().value([0, 0]), "gain has shape"),
        (lambda: envs.SplineMDP((3,) * 7), "7 numbers from -2 to 2"),
        (lambda: envs.SplineMDP().policy("d"), "no policy 'd'"),
    ],
)
def test_errors_name_the_invalid_argument(call, message):
    with pytest.raises(ValueError, match=message):
        call()

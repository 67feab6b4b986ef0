"""Simulated logs follow the MDP and the policy, eagerly and under a trace."""

import dataclasses

import jax
import jax.numpy as jnp
import numpy as np
import pytest

from jaxfqe import envs
from jaxfqe._core.validation import Status
from jaxfqe.envs.categorical import compute_cdf, sample_index
from jaxfqe.policies import Deterministic, TimeVarying

KEY, NUM_EPISODES, HORIZON = jax.random.key(0), 3000, 30  # more episodes than vector envs
CLIFF = envs.cliff()
POLICY = envs.epsilon_greedy(envs.optimal_q(CLIFF), 0.2)
traced_rollout = jax.jit(
    lambda key, policy: envs.rollout(key, CLIFF, policy, NUM_EPISODES, HORIZON)
)


@pytest.fixture(scope="module")
def log():
    return envs.rollout(KEY, CLIFF, POLICY, NUM_EPISODES, HORIZON)


@pytest.mark.quick
def test_episodes_are_contiguous_and_terminated_or_truncated(log):
    assert log.num_episodes == NUM_EPISODES
    assert (log.observation[log.start] == 36).all()
    non_final_rows = np.setdiff1d(np.arange(log.num_transitions), log.last)
    np.testing.assert_array_equal(
        log.next_observation[non_final_rows], log.observation[non_final_rows + 1]
    )
    is_truncated = ~log.terminated[log.last]
    assert is_truncated.any()
    assert (log.length[is_truncated] == HORIZON).all()
    assert log.length.max() == HORIZON
    np.testing.assert_allclose(log.propensity, POLICY[log.observation, log.action], 1e-6)


@pytest.mark.quick
def test_monte_carlo_is_the_mean_return_and_matches_the_exact_value(log):
    value, error = envs.monte_carlo_value(KEY, CLIFF, POLICY, NUM_EPISODES, HORIZON, 0.95)
    assert value == pytest.approx(log.returns(0.95).mean(), 1e-5)
    assert error == pytest.approx(log.returns(0.95).std(ddof=1) / NUM_EPISODES**0.5, 1e-4)
    assert abs(value - envs.exact_value(CLIFF, POLICY, HORIZON, 0.95)) < 5 * error


def test_a_trace_gives_the_same_episodes(log):
    traced = traced_rollout(KEY, POLICY).remove_padding()
    assert traced.status == 0
    for name in ("episode", "observation", "action", "reward", "terminated"):
        np.testing.assert_array_equal(getattr(traced, name), getattr(log, name))


def test_an_invalid_policy_raises_or_sets_the_status():
    with pytest.raises(ValueError, match="in state 0 they sum to 2"):
        envs.rollout(KEY, CLIFF, 2 * POLICY, NUM_EPISODES, HORIZON)
    assert traced_rollout(KEY, 2 * POLICY).status == Status.BAD_PROBABILITIES


def test_monte_carlo_runs_under_vmap():
    env = envs.random_mdp(KEY, 4, 2, termination=0.1, reward_noise=1.0)
    policies = np.random.default_rng(0).dirichlet(np.ones(2), (3, 4))
    values, errors = jax.jit(
        jax.vmap(lambda table: envs.monte_carlo_value(KEY, env, table, 2000, 5))
    )(policies)
    exact = np.array([envs.exact_value(env, policy, 5) for policy in policies])
    assert (abs(values - exact) < 5 * errors).all()


def test_a_time_varying_policy_receives_the_step():
    policy = TimeVarying(np.repeat([[0], [1], [3]], 48, 1))
    log = envs.rollout(KEY, envs.cliff(slip=0), policy, 2, 4)
    np.testing.assert_array_equal(log.action, [0, 1, 3, 3] * 2)


class Counter(envs.Env):
    """A user's env, which is not a pytree, with a dict as its state."""

    def reset(self, key):
        return {"count": jnp.int32(0)}

    def step(self, key, state, action):
        count = state["count"] + action
        return envs.Step({"count": count}, jnp.float32(1), count >= 3)


def test_a_users_env_and_a_policy_whose_closure_changes():
    env, probabilities = Counter(), np.array([0.0, 1.0])

    def policy(observation):
        return jnp.array(probabilities)

    assert envs.rollout(KEY, env, policy, 2, 5).length.tolist() == [3, 3]
    probabilities = np.array([1.0, 0.0])
    assert envs.rollout(KEY, env, policy, 2, 5).length.tolist() == [5, 5]


@dataclasses.dataclass
class Drift(envs.Env):
    """A user's env that is mutable and unhashable."""

    velocity: np.ndarray

    def reset(self, key):
        return jnp.zeros(2)

    def step(self, key, state, action):
        return envs.Step(state + self.velocity, state.sum(), jnp.zeros((), bool))


def test_unhashable_envs_are_keyed_by_their_values():
    env, policy = Drift(np.ones(2)), Deterministic(jnp.negative)
    assert envs.rollout(KEY, env, policy, 1, 2).reward.tolist() == [0, 2]
    env.velocity = np.full(2, 2.0)
    assert envs.rollout(KEY, env, policy, 1, 2).reward.tolist() == [0, 4]


def test_episode_counts_share_programs_and_their_first_episodes(log, compilations):
    for num_episodes, is_cached in [(104, False), (81, True), (2049, True), (4096, True)]:
        compilations.clear()
        data = envs.rollout(KEY, CLIFF, POLICY, num_episodes, HORIZON)
        assert data.num_episodes == num_episodes
        row_count = min(data.num_transitions, log.num_transitions)
        for name in ("episode", "action", "next_observation"):
            actual, expected = getattr(data, name), getattr(log, name)
            np.testing.assert_array_equal(actual[:row_count], expected[:row_count])
        assert not (is_cached and compilations)


def test_a_policy_error_names_the_episode_and_step():
    policy = TimeVarying(lambda step, _: jnp.where(step < 2, jnp.array([1.0, 0.0]), 1))
    with pytest.raises(ValueError, match="in episode 0, step 2 they sum to 2"):
        envs.rollout(KEY, Counter(), policy, 3, 5)


def test_all_envs_trace_with_strict_promotion_in_the_current_precision(tolerance):
    car, spline, system = envs.MountainCar(), envs.SplineMDP(), envs.LinearQuadratic()
    problems = [
        (CLIFF, POLICY.argmax(1)),
        (car, car.policy(0.1)),
        (spline, spline.policy("c")),
        (system, system.gaussian_policy(KEY, [[0, 1]], 0.5)),
    ]
    dtype = jnp.zeros(()).dtype
    with jax.numpy_dtype_promotion("strict"), jax.numpy_rank_promotion("raise"):
        assert jax.eval_shape(CLIFF.step, KEY, 0, 0).reward.dtype == dtype
        for env, policy in problems:
            for simulate in (envs.rollout, envs.monte_carlo_value):
                result = jax.eval_shape(lambda: simulate(KEY, env, policy, 3, 2))  # noqa: B023
                assert (result.reward if simulate is envs.rollout else result.value).dtype == dtype


def test_sample_frequencies_match_the_probabilities_including_zeros():
    probabilities = np.array([0, 0.2, 0, 0.5, 0.3, 0])
    samples = jax.jit(jax.vmap(sample_index, (0, None)))(
        jax.random.split(KEY, 40_000), compute_cdf(probabilities)
    )
    frequencies = np.bincount(samples, minlength=6) / 40_000
    np.testing.assert_allclose(frequencies, probabilities, rtol=0.05)


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ((CLIFF, POLICY, 0, 5), "num_episodes is 0"),
        ((CLIFF, POLICY, 5, None), "horizon is None"),
        (("FrozenLake-v1", POLICY, 5, 5), "use `collect`"),
    ],
)
def test_errors_name_the_invalid_argument(arguments, message):
    with pytest.raises(ValueError, match=message):
        envs.rollout(KEY, *arguments)

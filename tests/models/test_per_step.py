"""Per-step fits: `Sieve`, and `Linear` and `Tabular` with `per_step`."""

import dataclasses

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from scipy.interpolate import BSpline

import jaxfqe as fqe
from benchmarks.sieve_baseline import Log, compute_knots, fit_sieve
from jaxfqe import envs
from jaxfqe.features.splines import SplineBasis
from jaxfqe.models.linear.per_step.layout import RegressionRows
from jaxfqe.models.linear.per_step.regression import Regression
from jaxfqe.models.linear.spline_selection import compute_leave_one_out_error
from jaxfqe.policies import TimeVarying
from tests import oracles

KEY, ENV = jax.random.key(0), envs.SplineMDP()


def sample_spline_log(num_episodes, horizon):
    return envs.rollout(KEY, ENV, ENV.policy("a"), num_episodes, horizon)


def encode_one_hot(state, action):
    return jax.nn.one_hot(2 * state + action, 6)


@pytest.mark.parametrize(
    "model", [fqe.Tabular(3, 2, per_step=True), fqe.Linear(encode_one_hot, per_step=True)], ids=type
)
def test_a_time_varying_policy_on_ragged_episodes_matches_the_oracle(model):
    log = oracles.draw_log(0, num_episodes=600, num_states=3, num_actions=2, max_length=5)
    rules = np.stack([oracles.draw_policy(seed, 3, 2) for seed in range(3)])
    fit = fqe.evaluate(model, oracles.build_episodes(log), TimeVarying(rules), 3)
    assert fit.value == pytest.approx(
        oracles.compute_per_step_value(log, rules, np.ones(600)), 1e-4
    )


@pytest.mark.quick
def test_padded_steps_do_not_change_the_fit_and_leave_no_nan():
    log = oracles.draw_log(0, num_episodes=600, num_states=3, num_actions=2, max_length=5)
    policy, model = oracles.draw_policy(0, 3, 2), fqe.Linear(encode_one_hot, per_step=True)
    fit = fqe.evaluate(model, oracles.build_episodes(log), policy)
    expected = oracles.compute_per_step_value(log, np.stack([policy] * 5), np.ones(600))
    assert fit.value == pytest.approx(expected, 1e-4)
    assert not any(np.isnan(leaf).any() for leaf in jax.tree.leaves((fit.q, fit.diagnostics)))
    q_values = jax.jit(jax.vmap(lambda step: fit.q(1, 0, step)))(np.arange(-1, 9))
    np.testing.assert_array_equal(np.isfinite(q_values), [False] + [True] * 5 + [False] * 4)


def test_the_papers_sieve_matches_one_written_with_scipy(tolerance):
    data, sizes = sample_spline_log(400, 4), (2, 5, 9, 16)
    expected, _ = fit_sieve(Log.from_episodes(data, ENV.policy("b")), [sizes] * 4)
    fit = fqe.evaluate(fqe.Sieve(sizes, ridge=0), data, ENV.policy("b"), 4)
    assert fit.value == pytest.approx(expected, max(tolerance, 1e-7))  # the oracle has a ridge


def test_leave_one_out_matches_brute_force():
    rng = np.random.default_rng(0)
    state, action, target = rng.random(90), rng.integers(2, size=90), rng.normal(size=90)
    design = BSpline.design_matrix(state, *compute_knots(state, 5)).toarray()

    def compute_error(row):
        is_included = (action == action[row]) & (np.arange(90) != row)
        return (
            target[row] - design[row] @ np.linalg.lstsq(design[is_included], target[is_included])[0]
        )

    with jax.enable_x64():
        basis = SplineBasis.from_quantiles(np.sort(state)[None], np.int32(90), np.int32(5), 5, True)
        rows = RegressionRows(state[:, None], action.astype(np.int32), target, None)
        regression, weights = Regression(jnp.zeros(()), 2, False), np.ones((90, 1))
        _, error = jax.jit(compute_leave_one_out_error)(
            regression, rows, weights, target[:, None], basis
        )
    assert error == pytest.approx(sum(compute_error(row) ** 2 for row in range(90)), 1e-8)


def test_the_default_is_stable_where_the_papers_size_is_not():
    arguments, expected = (sample_spline_log(2000, 100), ENV.policy("c"), 100), ENV.value("c", 100)
    fit, fixed_size_fit = (
        fqe.evaluate(model, *arguments) for model in (fqe.Sieve(), fqe.Sieve(13, ridge=0))
    )
    assert fit.value == pytest.approx(expected, 0.05) and fit.warnings == ()
    assert any("unstable" in warning for warning in fixed_size_fit.warnings)


def test_the_sieve_is_invariant_to_units_and_reward_offsets_with_ties_and_constant_columns():
    rng, data = np.random.default_rng(0), sample_spline_log(300, 3)
    flag = rng.integers(2, size=900)

    def estimate_value(scale, offset):
        def build_columns(state):
            return np.stack([scale * (state.round(1) + 7), flag, 0 * flag], 1, dtype="f4")

        columns = {
            name: build_columns(getattr(data, name)) for name in ("observation", "next_observation")
        }
        changed = dataclasses.replace(data, reward=data.reward + offset, **columns)
        return fqe.evaluate(fqe.Sieve(), changed, lambda _: jnp.array([0.3, 0.7]), 3).value

    assert estimate_value(1024, 5) == pytest.approx(estimate_value(1, 0) + 15, abs=2e-3)


def test_q_is_constant_outside_the_logged_range_and_unlogged_steps_warn():
    data = sample_spline_log(400, 4)
    fit = fqe.evaluate(fqe.Sieve(5), data, ENV.policy("b"), 6)
    assert fit(50.0, 1) == fit(2.5, 1) and np.isfinite(fit(50.0, 1))
    assert "steps have no data" in fit.warnings[0]

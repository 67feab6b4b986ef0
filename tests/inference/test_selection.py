"""`per_step=None` follows the log, and a constant in the rewards only shifts a bootstrap."""

import jax
import numpy as np
import pytest

import jaxfqe as fqe
from jaxfqe import features
from tests.models.logs import NUM_STEPS, build_log, draw_trial

STATE, ACTION, NOISE = draw_trial()
REWARD = np.round(16 * (1 + ACTION + NOISE)) / 16  # exact in float32, also with the offset
OFFSET, POLICY = 1e5, np.array([[0.25, 0.75]] * 2)


def run_bootstrap(model, data, extend=None):
    arguments = jax.random.key(0), model, data, POLICY, NUM_STEPS
    return fqe.bootstrap(*arguments, num_replicates=100, extend=extend)


@pytest.mark.quick
def test_episodes_that_all_end_at_the_horizon_give_the_mean_return():
    state, action, noise = draw_trial(shape=(500, 10))
    data = build_log(state, 0 * action, 0.6 + noise / 4)
    fit = fqe.evaluate(fqe.Tabular(2, 1), data, [0, 0], horizon=10)
    assert fit.value == pytest.approx(data.returns().mean(), 1e-5)
    assert fit.selection.model == fqe.Tabular(2, 1, per_step=True)
    assert "one fit per step" in repr(fit) and fit.warnings == ()


@pytest.mark.parametrize("terminated", [True, False])
@pytest.mark.parametrize("family", [fqe.Tabular, fqe.Linear])
def test_replicates_are_per_step_only_if_the_step_matters(family, terminated):
    arguments = (2, 2) if family is fqe.Tabular else (features.OneHot(),)
    data = build_log(STATE, ACTION, REWARD, terminated)
    actual = run_bootstrap(family(*arguments), data)
    expected = run_bootstrap(family(*arguments, per_step=terminated), data)
    assert actual.estimate == expected.estimate and actual.warnings == ()
    np.testing.assert_array_equal(actual.replicates, expected.replicates)


def test_log_that_is_shorter_than_the_horizon_stays_pooled_and_warns():
    data = build_log(STATE, ACTION, REWARD - np.arange(NUM_STEPS), terminated=False)
    fit = fqe.evaluate(fqe.Tabular(2, 2), data, POLICY, horizon=6)
    assert not fit.selection.model.per_step and "depend on the time step" in fit.warnings[0]


@pytest.fixture(scope="module")
def jitted_bootstrap():
    return jax.jit(lambda data: run_bootstrap(fqe.Tabular(2, 2), data))


def test_failed_step_check_warns_under_a_trace(jitted_bootstrap):
    fixed, truncated = (build_log(STATE, ACTION, REWARD, flag) for flag in (True, False))
    with jax.debug_nans():
        result = jitted_bootstrap(fixed)
    expected = run_bootstrap(fqe.Tabular(2, 2, per_step=False), fixed)
    assert result.estimate == pytest.approx(expected.estimate, 1e-5)
    np.testing.assert_allclose(result.checks["step"], expected.checks["step"], 1e-3)
    assert "depend on the time step" in result.warnings[0]
    assert jitted_bootstrap(truncated).warnings == ()


def test_extension_continues_the_fit_of_the_earlier_result(jitted_bootstrap):
    model, data = fqe.Tabular(2, 2), build_log(STATE, ACTION, REWARD)
    with jax.debug_nans():
        pooled, per_step = jitted_bootstrap(data), run_bootstrap(model, data)
    assert pooled.estimate < 0.8 * per_step.estimate
    for earlier in (pooled, per_step):
        added = run_bootstrap(model, data, earlier).replicates[100:]
        assert added.mean() == pytest.approx(float(earlier.estimate), 0.01)


def assert_only_shifted(run, terminated, tolerance, method="bca"):
    plain, shifted = (run(build_log(STATE, ACTION, REWARD + c, terminated)) for c in (0, OFFSET))
    shift = NUM_STEPS * OFFSET
    assert float(shifted.estimate) - shift == pytest.approx(float(plain.estimate), abs=tolerance)
    limits = np.array(shifted.interval(0.9, method), float) - shift
    np.testing.assert_allclose(limits, plain.interval(0.9, method), atol=2 * tolerance)
    assert shifted.analytic_variance == pytest.approx(plain.analytic_variance, 1e-3)


@pytest.mark.parametrize(
    ("model", "terminated"),
    [
        (fqe.Tabular(2, 2), False),
        (fqe.Tabular(2, 2), True),
        (fqe.Linear(features.OneHot()), False),
        (fqe.Linear(features.OneHot(), per_step=True), True),
        (fqe.Sieve(), True),
        (fqe.Auto(), True),
    ],
    ids=["table", "table per step", "linear", "linear per step", "sieve", "auto"],
)
def test_constant_in_the_rewards_only_shifts_the_result(model, terminated):
    assert_only_shifted(lambda data: run_bootstrap(model, data), terminated, 1e-3)


def test_constant_in_traced_rewards_shifts_the_result_up_to_rounding(jitted_bootstrap):
    spacing = float(np.spacing(np.float32(NUM_STEPS * OFFSET)))
    # BCa counts replicates within a few `spacing`s of the estimate as ties, which here is all.
    assert_only_shifted(jitted_bootstrap, False, spacing, "percentile")
    result = jitted_bootstrap(build_log(STATE, ACTION, REWARD + OFFSET, terminated=False))
    assert "near the rounding error" in " ".join(result.warnings)

"""Each model check fails on its defect with the right bias, and passes on a healthy log."""

import jax
import numpy as np
import pytest

import jaxfqe as fqe
from jaxfqe import features
from tests.models.logs import NUM_EPISODES, NUM_STEPS, build_log, draw_trial, shift_steps

STATE, ACTION, NOISE = draw_trial()
POOLED, PER_STEP = (fqe.Tabular(2, 2, per_step=per_step) for per_step in (False, True))
TREAT = np.array([[0.0, 1.0]] * 2)
UNIFORM_DRAWS = np.random.default_rng(1).random(ACTION.shape)


def get_failed_checks(result):
    return [name for name, check in result.checks.items() if check.failed]


@pytest.mark.quick
@pytest.mark.parametrize("model", [POOLED, PER_STEP], ids=["pooled", "per step"])
def test_healthy_log_passes_every_check(model):
    data = build_log(STATE, ACTION, STATE[:, :-1] + ACTION + NOISE, terminated=False)
    fit = fqe.evaluate(model, data, TREAT, NUM_STEPS)
    assert set(fit.checks) == {"history", "drift", "repeat_users"} | (
        set() if model.per_step else {"step"}
    )
    assert get_failed_checks(fit) == [] and fit.warnings == ()


@pytest.mark.quick
def test_step_check_measures_the_bias_of_pooling_a_fixed_length():
    data = build_log(STATE, ACTION, 1 + ACTION + NOISE / 4)
    fit = fqe.evaluate(POOLED, data, TREAT, NUM_STEPS)
    assert fit.value == pytest.approx(2 * (1 + 2 / 3 + 4 / 9), 0.05)
    assert fit.checks["step"].failed
    assert fit.checks["step"].bias == pytest.approx(fit.value - 6, 0.05)
    assert "per_step=True" in fit.warnings[0]


@pytest.mark.parametrize("effect", [2, -2])
def test_history_check_measures_the_ignored_effect_of_the_previous_action(effect):
    data = build_log(STATE, ACTION, effect * shift_steps(ACTION) + NOISE / 4)
    fit = fqe.evaluate(PER_STEP, data, TREAT, NUM_STEPS)
    assert get_failed_checks(fit) == ["history"]
    assert fit.checks["history"].bias == pytest.approx(fit.value - 2 * effect, 0.25)
    assert "WithHistory" in fit.warnings[0]


def test_function_class_check_measures_a_confounded_quadratic_term():
    x = np.random.default_rng(2).uniform(-2, 2, STATE.shape)
    action = (0.2 + 0.15 * x[:, :-1] ** 2 > UNIFORM_DRAWS).astype(int)
    data = build_log(x, action, x[:, :-1] ** 2 + NOISE / 4, terminated=False)

    def fit_polynomial(degree):
        model = fqe.Linear(features.Polynomial(degree), per_step=False)
        return fqe.evaluate(model, data, lambda _: TREAT[0], NUM_STEPS)

    line, parabola = fit_polynomial(1), fit_polynomial(2)
    assert get_failed_checks(line) == ["function_class"] and get_failed_checks(parabola) == []
    assert line.checks["function_class"].bias == pytest.approx(line.value - 4, 0.3)
    assert "richer features" in line.warnings[0]


@pytest.mark.parametrize("is_confounded", [True, False])
def test_drift_check_fails_only_if_the_behavior_policy_drifts_too(is_confounded):
    position = np.linspace(-1, 1, NUM_EPISODES)[:, None]
    action = (0.5 + 0.4 * position * is_confounded > UNIFORM_DRAWS).astype(int)
    fit = fqe.evaluate(PER_STEP, build_log(STATE, action, position / 2 + NOISE), TREAT, NUM_STEPS)
    assert fit.checks["drift"].failed == is_confounded
    assert fit.checks["drift"].bias == pytest.approx(0.4 * is_confounded, abs=0.12)


def test_repeat_users_check_measures_the_missing_standard_error():
    user = np.arange(NUM_EPISODES) // 4
    data = build_log(STATE, ACTION, NOISE[user, :1] + NOISE[::-1] / 4)
    arguments = jax.random.key(0), PER_STEP, data, np.full((2, 2), 0.5), NUM_STEPS
    plain, clustered = (
        fqe.bootstrap(*arguments, num_replicates=100, resampling=resampling)
        for resampling in (fqe.ByEpisode(), fqe.ByCluster(user))
    )
    expected = clustered.analytic_variance**0.5 - plain.analytic_variance**0.5
    assert get_failed_checks(plain) == ["repeat_users"] and "ByCluster" in plain.warnings[0]
    assert plain.checks["repeat_users"].bias == pytest.approx(expected, 0.3)
    assert "repeat_users" not in clustered.checks and clustered.warnings == ()

"""Each rule warns when its threshold is exceeded, and a well-supported log has no warnings."""

import dataclasses

import jax
import numpy as np
import pytest

import jaxfqe as fqe
from jaxfqe import envs, features
from tests import oracles
from tests.models.logs import build_log, draw_trial

SAMPLE = np.random.default_rng(0).normal(size=200)


@pytest.fixture(scope="module")
def baseline():
    return oracles.bootstrap_mean(SAMPLE)


@pytest.mark.quick
def test_well_supported_log_has_no_warnings(baseline):
    assert baseline.warnings == ()


@pytest.mark.parametrize(
    ("diagnostic", "message"),
    [
        ({"unseen_share": 0.25}, "25.0% of the policy's steps have no data"),
        ({"thin_share": 0.5}, "50.0% have fewer than 5 transitions"),
        (
            {"effective_sample_size": 4.0},
            "effective sample size for this policy is only 4 transitions",
        ),
        ({"growth": 80.0}, "amplify an error 80 times"),
        ({"lowest_return": 5.0, "highest_return": 6.0}, "outside 5 to 6"),
        ({"converged": False}, "before it converged"),
    ],
)
@pytest.mark.quick
def test_diagnostic_beyond_its_threshold_warns(baseline, diagnostic, message):
    diagnostics = dataclasses.replace(baseline.diagnostics, **diagnostic)
    (warning,) = dataclasses.replace(baseline, diagnostics=diagnostics).warnings
    assert message in warning


def test_warning_names_the_outlier_episode():
    result = oracles.bootstrap_mean(np.where(np.arange(200) == 17, 1000, SAMPLE))
    assert result.most_influential(1)[0][0] == 17
    assert "episode 17" in result.warnings[0]


def test_few_episodes_and_few_replicates_warn(baseline):
    warnings = oracles.bootstrap_mean(SAMPLE[:12]).warnings
    assert any("only 12 independent" in warning for warning in warnings)
    (warning,) = dataclasses.replace(baseline, replicates=baseline.replicates[:20]).warnings
    assert "20 replicates are too few" in warning


def test_biased_replicates_warn(baseline):
    shifted = baseline.replicates + 2 * baseline.standard_error
    assert "to one side" in dataclasses.replace(baseline, replicates=shifted).warnings[0]


def test_optimal_sepsis_policy_lacks_support_in_the_clinicians_log():
    env, clinicians = envs.icu_sepsis()
    data = envs.rollout(jax.random.key(0), env, clinicians, 1000, 100)
    fit = fqe.evaluate(fqe.Tabular(*clinicians.shape), data, envs.optimal_policy(env, 100), 100)
    assert "have no data" in fit.warnings[0]
    low, high = fit.diagnostics.open_range(0, 1)
    assert 0 <= low < fit.value < high <= 1


def test_rare_unlogged_actions_warn_beside_a_narrow_interval():
    env = envs.cliff(slip=0)
    q = envs.optimal_q(env, 30)
    data = envs.rollout(jax.random.key(0), env, envs.epsilon_greedy(q), 100, 30)
    fit = fqe.evaluate(fqe.Tabular(48, 4), data, envs.epsilon_greedy(q, 0.02), 30)
    assert fit.diagnostics.unseen_share < 0.02 and "have no data" in fit.warnings[0]


@pytest.mark.parametrize("num_events", [0, 3])
def test_few_events_warn(num_events):
    result = oracles.bootstrap_mean(1.0 * (np.arange(200) < num_events))
    assert f"differs from the median in {num_events} episodes" in " ".join(result.warnings)


@pytest.mark.parametrize(
    "model",
    [fqe.Sieve(), fqe.Linear(features.Polynomial(1)), fqe.Auto()],
    ids=lambda model: type(model).__name__,
)
def test_randomized_log_with_many_columns_has_no_warnings(model):
    _, action, noise = draw_trial(shape=(500, 1))
    x = np.random.default_rng(1).normal(size=(500, 2, 40))
    data = build_log(x, action, x[:, :1, 0] + action + noise)
    assert fqe.evaluate(model, data, lambda _: np.float32([0, 1])).warnings == ()

"""`Auto` on each kind of log and argument. Noiseless rewards make the expected values exact."""

import dataclasses

import jax
import numpy as np
import pytest

import jaxfqe as fqe
from jaxfqe import policies
from tests.models import logs
from tests.models.logs import NUM_EPISODES, NUM_STEPS, build_log, shift_steps

STATE, ACTION, NOISE = logs.draw_trial()
X = np.random.default_rng(1).normal(size=(*STATE.shape, 2))
DATA, NOISY_DATA = (build_log(X, ACTION, 1 + 2 * ACTION + scale * NOISE) for scale in (0, 1))
PROBABILITIES, STEP_VALUE = np.float32([0.25, 0.75]), 2.5
KEY = jax.random.key(0)


def choose_action(observation):
    return PROBABILITIES


def fit_auto(data=DATA, policy=choose_action, horizon=NUM_STEPS, **options):
    return fqe.evaluate(fqe.Auto(), data, policy, horizon, **options)


def run_bootstrap(model, data=NOISY_DATA, num_replicates=100, **options):
    arguments = KEY, model, data, choose_action, NUM_STEPS
    return fqe.bootstrap(*arguments, num_replicates=num_replicates, **options)


OBSERVATIONS = {
    "vector": lambda x: x,
    "id": lambda x: (x[:, 0] > 0).astype(int),
    "dict": lambda x: {"scalar": x[:, 0], "vector": x[:, 1:]},
    "tuple": lambda x: (x[:, 0], x[:, 1] > 0),
    "bool": lambda x: x > 0,
    "int8": lambda x: (3 * x).astype(np.int8),
    "constant": lambda x: 0 * x,
}


@pytest.mark.parametrize("kind", OBSERVATIONS)
def test_every_kind_of_observation_gives_the_exact_value(kind):
    names = "observation", "next_observation"
    observations = {name: OBSERVATIONS[kind](getattr(DATA, name)) for name in names}
    fit = fit_auto(dataclasses.replace(DATA, **observations))
    assert fit.value == pytest.approx(3 * STEP_VALUE, 1e-4)
    assert fit.selection.description in repr(fit) and fit.selection.reasons


@pytest.mark.parametrize(
    ("options", "expected"),
    [
        ({"discount": 0.5}, 1.75 * STEP_VALUE),
        ({"horizon": None}, 3 * STEP_VALUE),
        ({"initial": np.zeros(2)}, 3 * STEP_VALUE),
        ({"policy": policies.Host(lambda x: np.tile(PROBABILITIES, (len(x), 1)))}, 3 * STEP_VALUE),
        ({"policy": logs.build_column_policy(DATA, PROBABILITIES)}, 3 * STEP_VALUE),
        ({"policy": policies.TimeVarying(lambda step, _: jax.nn.one_hot(step % 2, 2))}, 5),
        ({"data": build_log(X, ACTION, 1 + 0 * NOISE)}, 3),
        ({"data": build_log(X, 0 * ACTION, 2 + 0 * NOISE), "policy": lambda _: np.ones(1)}, 6),
        (
            {
                "data": build_log(X, NOISE, 1 + 2 * NOISE),
                "policy": policies.Deterministic(lambda _: 0.75),
            },
            3 * STEP_VALUE,
        ),
    ],
    ids=[
        "discount",
        "no-horizon",
        "initial",
        "host",
        "columns",
        "time-varying",
        "constant",
        "one-action",
        "real",
    ],
)
def test_arguments_give_the_exact_value(options, expected):
    assert fit_auto(**options).value == pytest.approx(expected, 1e-4)


@pytest.mark.parametrize("has_start", [True, np.arange(ACTION.size) % 6 < 3], ids=["all", "half"])
def test_truncated_log_extends_beyond_its_length(has_start):
    from_start = np.broadcast_to(has_start, ACTION.size)
    data = build_log(X, ACTION, 1 + 2 * ACTION, terminated=False, from_start=from_start)
    assert fit_auto(data, horizon=6).value == pytest.approx(6 * STEP_VALUE, 1e-4)


def test_episodes_of_weight_zero_are_ignored():
    weights = np.arange(NUM_EPISODES) % 3
    data = build_log(X, ACTION, np.where(weights[:, None] > 0, 1 + 2 * ACTION, 100 * NOISE))
    assert fit_auto(data, weights=weights).value == pytest.approx(3 * STEP_VALUE, 1e-4)


@pytest.mark.parametrize("num_episodes", [2, 5])
def test_few_episodes_give_a_finite_value_and_a_warning(num_episodes):
    fit = fit_auto(NOISY_DATA.select(np.arange(num_episodes)))
    assert np.isfinite(fit.value) and "effective sample size" in " ".join(fit.warnings)


@pytest.mark.quick
def test_effect_of_the_previous_action_selects_the_history():
    fit = fit_auto(build_log(X, ACTION, 2 * shift_steps(ACTION)))
    assert fit.value == pytest.approx(3, 1e-4) and "history" in fit.selection.description


def test_weak_cost_of_all_earlier_actions_is_included_or_allowed_for():
    # A test at z = 3 rarely finds this cost, and its term nearly doubles the standard error.
    num_covered, num_datasets, rng = 0, 24, np.random.default_rng(0)
    state = np.zeros((1000, 10), int)
    for _ in range(num_datasets):
        action = rng.integers(2, size=state.shape)
        reward = rng.normal(-0.005 * (action.cumsum(1) - action))
        flags = {"valid": state == 0, "terminated": state != 0}
        data = fqe.Episodes.from_padded(
            observation=state, action=action, reward=reward, next_observation=state, **flags
        )
        fit = fit_auto(data, [1], 10)
        standard_error = np.hypot(np.linalg.norm(fit.influence), fit.selection.model_error)
        num_covered += abs(fit.value + 0.005 * 45) < 1.645 * standard_error
        assert "the mean earlier action" in " ".join(fit.selection.reasons)
    assert num_covered >= 0.6 * num_datasets


def test_selected_model_gives_the_same_value_under_jit():
    fit = fit_auto(NOISY_DATA)

    def compute_value(model, data):
        return fqe.evaluate(model, data, choose_action, NUM_STEPS).value

    with jax.debug_nans():
        value = jax.jit(compute_value)(fit.selection.model, NOISY_DATA)
    assert value == pytest.approx(fit.value, 1e-4)
    with pytest.raises(ValueError, match=r"selection\.model"):
        jax.jit(compute_value)(fqe.Auto(), NOISY_DATA)


@pytest.mark.parametrize(
    "resampling",
    [
        fqe.ByEpisode(),
        fqe.Exponential(),
        fqe.ByCluster(np.arange(NUM_EPISODES) // 2),
        fqe.Subsampled(0.9),
    ],
    ids=lambda resampling: type(resampling).__name__,
)
def test_replicates_refit_the_selected_model(resampling):
    result = run_bootstrap(fqe.Auto(), resampling=resampling)
    expected = run_bootstrap(result.selection.model, resampling=resampling)
    np.testing.assert_array_equal(result.replicates, expected.replicates)
    assert result.standard_error == pytest.approx(result.analytic_variance**0.5, 0.3)
    assert result.warnings == ()


def test_extension_and_comparison_equal_one_bootstrap():
    expected = run_bootstrap(fqe.Auto(), num_replicates=200)
    extended = run_bootstrap(fqe.Auto(), extend=run_bootstrap(fqe.Auto()))
    np.testing.assert_allclose(extended.replicates, expected.replicates, 1e-5)
    assert extended.selection.description == expected.selection.description
    targets = {"mixed": choose_action, "never": lambda _: np.float32([1, 0])}
    comparison = fqe.compare(KEY, fqe.Auto(), DATA, targets, NUM_STEPS, num_replicates=100)
    np.testing.assert_allclose(comparison.estimates, [3 * STEP_VALUE, 3], 1e-4)


def test_doubly_robust_corrects_the_selected_model():
    fit = fqe.evaluate(fqe.DoublyRobust(fqe.Auto()), DATA, choose_action, NUM_STEPS)
    assert fit.value == pytest.approx(3 * STEP_VALUE, 1e-4)
    assert fit.selection.description == fit_auto().selection.description


def test_more_lags_than_auto_selects_raise():
    with pytest.raises(ValueError, match="selects its own history"):
        fqe.evaluate(fqe.WithHistory(fqe.Auto(), 2), DATA, choose_action, NUM_STEPS)

"""`WithHistory` on every model, against logs whose history is added by hand."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from sklearn.linear_model import LinearRegression

import jaxfqe as fqe
from jaxfqe import features
from jaxfqe.policies import TimeVarying
from tests.models import logs
from tests.models.logs import NUM_STEPS, build_log, shift_steps

STATE, ACTION, NOISE = logs.draw_trial()
POLICY = np.array([[0.25, 0.75]] * 2)
# Without noise, a model that is linear in the previous action is exact.
DATA = build_log(STATE, ACTION, ACTION + 2 * shift_steps(ACTION))
VALUE = 3 * 0.75 + 2 * 2 * 0.75
LINEAR = fqe.Linear(features.OneHot(), per_step=True)


def augment_states(num_lags):
    """Return ids [K, T + 1] whose lowest bit is the state, and higher digits the earlier pairs."""
    digit = 1 + STATE + 2 * np.pad(ACTION, ((0, 0), (0, 1)))
    return STATE + sum(2 * 5**lag * shift_steps(digit, lag + 1) for lag in range(num_lags))


@pytest.mark.parametrize("num_lags", [pytest.param(1, marks=pytest.mark.quick), 2])
def test_table_equals_that_of_a_log_with_augmented_states(num_lags):
    reward = NOISE + shift_steps(ACTION) * shift_steps(STATE[:, :-1], 2)
    policy, num_states = np.array([[0.25, 0.75], [0.5, 0.5]]), 2 * 5**num_lags
    model = fqe.WithHistory(fqe.Tabular(2, 2, per_step=True), num_lags)
    actual = fqe.evaluate(model, build_log(STATE, ACTION, reward), policy, NUM_STEPS)
    expected = fqe.evaluate(
        fqe.Tabular(num_states, 2, per_step=True),
        build_log(augment_states(num_lags), ACTION, reward),
        policy[np.arange(num_states) % 2],
        NUM_STEPS,
    )
    assert actual.value == pytest.approx(expected.value, 1e-5)
    np.testing.assert_allclose(actual.influence, expected.influence, atol=1e-6)
    pairs = np.divmod(np.arange(4), 2)
    np.testing.assert_allclose(actual(*pairs), expected(*pairs), 1e-5)


@pytest.mark.parametrize(
    "model",
    [
        fqe.WithHistory(fqe.Tabular(2, 2)),
        fqe.WithHistory(LINEAR),
        fqe.WithHistory(fqe.Linear(lambda _, action: jnp.stack([action]), per_step=True), 2),
        fqe.WithHistory(fqe.Sieve()),
        fqe.WithHistory(fqe.Regressor(LinearRegression(), per_step=True, n_jobs=1)),
        fqe.WithHistory(fqe.DoublyRobust(LINEAR)),
        fqe.DoublyRobust(fqe.WithHistory(fqe.Tabular(2, 2, per_step=True))),
    ],
    ids=["table", "features", "function", "sieve", "regressor", "outside DR", "inside DR"],
)
def test_effect_of_the_previous_action_is_recovered(model):
    fit = fqe.evaluate(model, DATA, POLICY, NUM_STEPS)
    assert fit.value == pytest.approx(VALUE, 1e-3)
    assert fit.warnings == ()
    if fit.q is not None:
        np.testing.assert_allclose(fit(np.arange(2), np.arange(2)), [3, 6], 1e-3)


def test_network_recovers_the_effect_of_the_previous_action():
    fit = fqe.evaluate(fqe.WithHistory(fqe.Neural((16,), per_step=True)), DATA, POLICY, NUM_STEPS)
    assert fit.value == pytest.approx(VALUE, 0.02)


def test_streaming_inside_or_outside_changes_nothing():
    linear = fqe.Linear(features.OneHot(), per_step=False)
    data = build_log(STATE, ACTION, ACTION + 2 * shift_steps(ACTION), terminated=False)
    inside, outside = fqe.WithHistory(fqe.Streamed(linear)), fqe.Streamed(fqe.WithHistory(linear))
    for model in (inside, outside):
        assert fqe.evaluate(model, data, POLICY, NUM_STEPS).value == pytest.approx(VALUE, 1e-3)


def test_importance_sampling_is_unchanged():
    model = fqe.ImportanceSampling()
    plain, wrapped = (fqe.evaluate(m, DATA, POLICY).value for m in (model, fqe.WithHistory(model)))
    assert wrapped == plain


@pytest.mark.parametrize("model", [fqe.Tabular(2, 2, per_step=True), LINEAR], ids=["ids", "linear"])
def test_policies_and_initial_states_are_those_without_history(model):
    reward = ACTION + 2 * shift_steps(ACTION) + 10 * STATE[:, :-1] * (np.arange(NUM_STEPS) == 0)
    data = build_log(STATE, ACTION, reward)

    def compute_value(policy, initial):
        return fqe.evaluate(fqe.WithHistory(model), data, policy, NUM_STEPS, initial=initial).value

    assert compute_value(POLICY, [0.25, 0.75]) == pytest.approx(VALUE + 7.5, 1e-4)
    first_only = TimeVarying(np.array([[1, 1], [0, 0]]))
    assert compute_value(first_only, [1.0, 0.0]) == pytest.approx(3, 1e-4)
    columns = logs.build_column_policy(data, POLICY[0])
    assert compute_value(columns, [1.0, 0.0]) == pytest.approx(VALUE, 1e-4)
    assert compute_value(columns, None) == pytest.approx(VALUE + 10 * STATE[:, 0].mean(), 1e-4)


def test_columns_of_a_traced_log_give_the_eager_value():
    linear = fqe.Linear(features.OneHot(2, 2), per_step=True)

    def compute_value(data, **sizes):
        return fqe.evaluate(fqe.WithHistory(linear, **sizes), data, POLICY, NUM_STEPS).value

    value = jax.jit(lambda data: compute_value(data, num_states=2, num_actions=2))(DATA)
    assert value == pytest.approx(VALUE, 1e-3)
    with pytest.raises(ValueError, match="num_states"):
        jax.jit(lambda data: compute_value(data, num_actions=2))(DATA)


@pytest.mark.quick
@pytest.mark.parametrize(
    ("arguments", "options", "message"),
    [
        (("tabular",), {}, "not a model"),
        ((LINEAR, 0), {}, "num_lags is 0"),
        ((fqe.WithHistory(LINEAR),), {}, "already has a history"),
        ((fqe.Tabular(100, 10), 3), {}, "Use fewer lags"),
        ((fqe.Tabular(2, 2),), {"use_position": True}, "use_position"),
    ],
)
def test_invalid_arguments_raise(arguments, options, message):
    with pytest.raises((TypeError, ValueError), match=message):
        fqe.WithHistory(*arguments, **options)

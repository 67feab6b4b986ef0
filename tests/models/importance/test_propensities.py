import dataclasses

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jaxfqe as fqe
from jaxfqe._core.arrays import as_float
from jaxfqe.inference.fitting import build_task
from jaxfqe.models.importance.propensities import get_propensities, select_source

SAMPLING, ALWAYS_1 = fqe.ImportanceSampling(), np.array([[0.0, 1.0]] * 3)


def build_log(observation, action, reward=None, propensity=None, num_steps=1):
    rows = np.arange(len(action))
    return fqe.Episodes.from_transitions(
        episode=rows // num_steps,
        observation=observation,
        action=np.asarray(action, int),
        reward=np.ones(len(rows)) if reward is None else reward,
        next_observation=np.roll(observation, -1, 0),
        terminated=rows % num_steps == num_steps - 1,
        propensity=propensity,
    )


def build_confounded_log(row_count=600):
    """Return a log without propensities, and the probability of action 1 in each row."""
    rng = np.random.default_rng(0)
    state = rng.integers(2, size=row_count)
    probability = 0.2 + 0.6 * state
    action = rng.random(row_count) < probability
    return build_log(state, action, 3 * state + action + rng.normal(size=row_count)), probability


def get_task(data):
    return build_task(data, ALWAYS_1, None, 1.0, None)[0]


def treat_all(observation):
    return jnp.array([0.0, 1.0])


@pytest.mark.quick
def test_estimated_counts_give_the_stratified_mean_also_under_jit():
    data, _ = build_confounded_log()
    weights = np.arange(600) % 3
    means = [
        np.average(data.reward, weights=weights * (data.observation == state) * data.action)
        for state in (0, 1)
    ]
    expected = np.average(np.take(means, data.observation), weights=weights)
    fit = fqe.evaluate(SAMPLING, data, ALWAYS_1, weights=weights)
    assert fit.value == pytest.approx(expected, rel=1e-5) and not fit.warnings
    assert "Selected: estimated propensities" in str(fit)
    traced = jax.jit(lambda data: fqe.evaluate(SAMPLING, data, ALWAYS_1, 1, weights=weights))(data)
    assert traced.value == pytest.approx(expected, rel=1e-5)


@pytest.mark.parametrize("dependence", ["none", "step", "previous action"])
@pytest.mark.parametrize("has_state_ids", [True, False])
def test_step_and_previous_action_are_inputs_where_they_predict(dependence, has_state_ids):
    rng = np.random.default_rng(0)
    action, expected = np.zeros((2, 2000, 3))
    for step in range(3):
        previous_action = action[:, step - 1]
        is_high = {"none": 0, "step": step == 1, "previous action": previous_action}[dependence]
        probability = 0.3 + 0.5 * is_high
        action[:, step] = rng.random(2000) < probability
        expected[:, step] = np.where(action[:, step], probability, 1 - probability)
    state = rng.integers(2, size=6000) if has_state_ids else rng.normal(size=(6000, 2))
    data = build_log(state, action.ravel(), num_steps=3)
    assert abs(get_propensities(get_task(data), "auto").values - expected.ravel()).mean() < 0.03


@pytest.mark.parametrize(
    "compute_risk",
    [lambda x: x[:, 0] > 0.5, lambda x: (x[:, :2] > 0).all(1), lambda x: x[:, :3].sum(1) > 0.5],
    ids=["threshold", "interaction", "oblique"],
)
def test_estimated_propensities_follow_boundaries(compute_risk):
    rng = np.random.default_rng(0)
    observation = rng.normal(size=(4000, 5))
    probabilities = np.where(compute_risk(observation)[:, None], [0.1, 0.7, 0.2], [0.7, 0.1, 0.2])
    action = (rng.random((4000, 1)) > probabilities.cumsum(1)).sum(1)
    estimate = get_propensities(get_task(build_log(observation, action)), "auto").values
    # A logistic regression on the columns has errors of 0.1 or more.
    assert abs(estimate - probabilities[np.arange(4000), action]).mean() < 0.05


@pytest.mark.parametrize("has_state_ids", [True, False])
def test_poor_overlap_warns(has_state_ids):
    rng = np.random.default_rng(0)
    risk = rng.random(2000)
    observation = (risk < 0.05).astype(int) if has_state_ids else risk[:, None]
    data = build_log(observation, (risk >= 0.05) & (rng.random(2000) < 0.5), risk)
    fit = fqe.evaluate(SAMPLING, data, treat_all)
    assert fit.diagnostics.unseen_share == pytest.approx((risk < 0.05).mean(), abs=0.015)
    assert "have no data" in fit.warnings[0]


def test_doubly_robust_estimates_propensities_from_the_history():
    rng = np.random.default_rng(0)
    observation = rng.normal(size=(3000, 2))
    is_high = np.stack([np.zeros(3000), observation[:, 0] > 0], 1)
    action = rng.random((3000, 2)) < 0.25 + 0.5 * is_high
    data = build_log(observation.reshape(-1, 1), action.ravel(), 4 * is_high.ravel(), num_steps=2)
    model = fqe.WithHistory(fqe.DoublyRobust(fqe.Linear(fqe.features.Polynomial(degree=1))))
    fit = fqe.evaluate(model, data, treat_all, 2)
    assert abs(fit.value - 4 * is_high[:, 1].mean()) < 4 * np.linalg.norm(fit.influence) < 0.5
    assert "estimated propensities" in fit.selection.description


def test_vector_observations_need_propensities_under_jit():
    data = build_log(np.arange(8.0)[:, None], np.arange(8) % 2)
    with pytest.raises(ValueError, match="only for state ids"):
        jax.jit(lambda data: fqe.evaluate(SAMPLING, data, treat_all, 1))(data)
    with pytest.raises(ValueError, match="propensity is 'fitted'"):
        fqe.ImportanceSampling(propensity="fitted")


@pytest.mark.parametrize("model", [SAMPLING, fqe.DoublyRobust(fqe.Tabular(3, 2))])
def test_probabilities_of_treatment_are_converted(model):
    data, probability = build_confounded_log()
    correct = np.where(data.action, probability, 1 - probability)
    fit, expected = (
        fqe.evaluate(model, dataclasses.replace(data, propensity=np.float32(p)), 1 - ALWAYS_1)
        for p in (probability, correct)
    )
    assert fit.value == pytest.approx(expected.value, rel=1e-5)
    assert "P(treated)" in fit.selection.description and not expected.selection.description


def test_a_constant_probability_of_treatment_is_detected_though_its_weights_average_below_1():
    data = build_log(np.zeros(300, int), np.arange(300) % 10 < 7, propensity=np.full(300, 0.7))
    assert select_source(get_task(data), "auto")[0] == "treatment"


@pytest.mark.parametrize(
    ("value", "message"), [(0.2, r"weights of action id \d average 2\.\d"), (0.8, "it favors")]
)
def test_wrong_propensities_raise_or_set_the_status(value, message):
    data = dataclasses.replace(build_confounded_log()[0], propensity=as_float([value] * 600))
    with pytest.raises(ValueError, match=message):
        fqe.evaluate(SAMPLING, data, ALWAYS_1)
    fit = jax.jit(lambda data: fqe.evaluate(SAMPLING, data, ALWAYS_1, 1))(data)
    assert fit.status == fqe.Status.BAD_PROBABILITIES


@pytest.mark.parametrize(
    "behavior",
    [
        [[0.5, 0.5], [0.3, 0.7]],
        [[1, 0], [0, 1]],
        [[0.999, 0.001], [0.002, 0.998]],
        [[0.6, 0.4, 0], [0, 0, 1]],
        [[0.9, 0, 0.1], [0.02, 0.49, 0.49]],
    ],
)
def test_correct_propensities_pass(behavior):
    rng, behavior = np.random.default_rng(0), np.array(behavior, float)
    for row_count in [5, 30, 200, 2000] * 15:
        state = rng.integers(2, size=row_count)
        action = (rng.random((row_count, 1)) > behavior[state].cumsum(1)).sum(1)
        data = build_log(state, action, propensity=behavior[state, action])
        assert select_source(get_task(data), "auto")[0] == "logged"


def test_a_large_log_with_alternating_actions_passes_only_with_its_propensities():
    data = build_log(np.zeros(1 << 17, int), np.arange(1 << 17) % 2, propensity=[0.5] * (1 << 17))
    assert select_source(get_task(data), "auto")[0] == "logged"
    with pytest.raises(ValueError, match=r"average 2\.[45]"):
        select_source(get_task(dataclasses.replace(data, propensity=data.propensity / 2.5)), "auto")

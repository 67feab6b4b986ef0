import dataclasses

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from scipy import stats

import jaxfqe as fqe
from jaxfqe import bounds, theory

NUM_STATES, NUM_ACTIONS, NUM_EPISODES, HORIZON = 5, 2, 300, 4
RNG = np.random.default_rng(0)
FEATURES = RNG.normal(size=(NUM_STATES, NUM_ACTIONS, 3))
ONE_HOT = np.eye(NUM_STATES * NUM_ACTIONS).reshape(NUM_STATES, NUM_ACTIONS, -1)
TARGET = RNG.dirichlet(np.ones(NUM_ACTIONS), NUM_STATES)
INITIAL = RNG.dirichlet(np.ones(NUM_STATES))
RIDGE = fqe.Linear(lambda s, a: jnp.asarray(FEATURES)[s, a], ridge=0.5)
TABULAR = fqe.Tabular(NUM_STATES, NUM_ACTIONS)
PER_STEP = dataclasses.replace(TABULAR, per_step=True)


@pytest.fixture(scope="module")
def data():
    state = RNG.integers(NUM_STATES, size=(NUM_EPISODES, HORIZON + 1))
    shape = (NUM_EPISODES, HORIZON)
    return fqe.Episodes.from_padded(
        valid=np.ones(shape, bool),
        observation=state[:, :-1],
        action=RNG.integers(NUM_ACTIONS, size=shape),
        reward=RNG.random(shape) + state[:, 1:] - 1,
        next_observation=state[:, 1:],
        terminated=np.zeros(shape, bool),
        propensity=np.full(shape, 1 / NUM_ACTIONS),
    )


def compute_paper_terms(data, features, ridge, per_step=False):
    """Return nu_h' Sigma^-1 phi [H, N], Q_h's residuals [H, N], and nu_h' Sigma^-1 nu_h [H]."""
    policy_features = np.einsum("sa,sad->sd", TARGET, features)
    phi, next_phi = features[data.observation, data.action], policy_features[data.next_observation]
    rows = [phi * (data.step == h)[:, None] if per_step else phi for h in range(HORIZON)]
    inverses = [np.linalg.inv(x.T @ x + ridge * np.eye(phi.shape[1])) for x in rows]
    nu, gradients, norms = INITIAL @ policy_features, [], []
    for x, inverse in zip(rows, inverses, strict=True):
        gradients.append(x @ inverse @ nu)
        norms.append(nu @ inverse @ nu)
        nu = gradients[-1] @ next_phi
    coefficients, residuals = np.zeros(phi.shape[1]), []
    for x, inverse in zip(rows[::-1], inverses[::-1], strict=True):
        target = data.reward + next_phi @ coefficients
        coefficients = inverse @ x.T @ target
        residuals.insert(0, target - phi @ coefficients)
    return np.array(gradients), np.array(residuals), np.array(norms)


CASES = {
    "ridge": (RIDGE, (FEATURES, 0.5)),
    "tabular": (TABULAR, (ONE_HOT, 0)),
    "per step": (PER_STEP, (ONE_HOT, 0, True)),
}


@pytest.mark.parametrize(
    "case", ["ridge", pytest.param("tabular", marks=pytest.mark.quick), "per step"]
)
def test_weights_and_variance_match_the_papers_formulas(data, case):
    model, settings = CASES[case]
    gradients, residuals, norms = compute_paper_terms(data, *settings)
    arguments = (model, data, TARGET, HORIZON, 1.0, INITIAL)
    weights, kappa = theory.marginal_weights(*arguments)
    np.testing.assert_allclose(weights, NUM_EPISODES * gradients.sum(0), rtol=1e-4, atol=1e-5)
    value = fqe.evaluate(*arguments).value
    assert weights @ data.reward / NUM_EPISODES == pytest.approx(value, rel=1e-4)
    expected = ((gradients * residuals).sum(0) ** 2).sum()
    assert theory.asymptotic_variance(*arguments) == pytest.approx(expected, rel=1e-4)
    if case == "per step":
        assert kappa == pytest.approx(NUM_EPISODES * norms.mean(), rel=1e-4)


def test_per_step_variance_includes_that_of_the_logged_initial_states(data):
    # With one step, each episode is one transition, so episode and transition influences agree.
    fit = fqe.evaluate(PER_STEP, data, TARGET, 1)
    variance = theory.asymptotic_variance(PER_STEP, data, TARGET, 1)
    assert variance == pytest.approx((fit.influence**2).sum(), rel=1e-4)


def test_the_weights_of_importance_sampling_are_its_ratios(data):
    ratios = (TARGET[data.observation, data.action] * NUM_ACTIONS).reshape(-1, HORIZON).cumprod(1)
    actual = theory.marginal_weights(fqe.ImportanceSampling(), data, TARGET, HORIZON)
    np.testing.assert_allclose(actual.weights, ratios.ravel(), rtol=1e-5)


def test_variance_needs_a_fitted_q(data):
    with pytest.raises(ValueError, match="LoggedReturn, which fits no Q"):
        theory.asymptotic_variance(fqe.LoggedReturn(), data, TARGET)


@pytest.mark.quick
@pytest.mark.parametrize(
    ("model", "features", "ridge"), [(RIDGE, FEATURES, 0.5), (TABULAR, ONE_HOT, 1)]
)
def test_duan_wang_matches_the_formula_on_rescaled_features(data, model, features, ridge):
    scale = np.linalg.norm(features, axis=2).max()
    ridge, count, num_features = ridge / scale**2, data.num_transitions, features.shape[2]
    gradients, _, norms = compute_paper_terms(data, features / scale, ridge)
    log_term = np.log(3 * count**2 * HORIZON / 0.1)
    deviation = (2 * ridge) ** 0.5 + 4 / 3 * log_term
    deviation += (
        2 * (2 * num_features * np.log(1 + count / (ridge * num_features)) * log_term) ** 0.5
    )
    radius = 6 * np.arange(HORIZON, 0, -1) @ norms**0.5 * deviation
    low, high = bounds.duan_wang(model, data, TARGET, HORIZON, 1, INITIAL, reward_range=(-1, 5))
    assert (high - low) / 2 == pytest.approx(radius, rel=1e-5)
    assert (high + low) / 2 == pytest.approx(gradients.sum(0) @ data.reward, rel=1e-4)


def test_duan_wang_reads_float_states_of_a_tabular_model_as_ids(data):
    columns = {
        name: getattr(data, name).astype("f4") for name in ("observation", "next_observation")
    }
    actual, expected = (
        bounds.duan_wang(TABULAR, log, TARGET, HORIZON, initial=INITIAL)
        for log in (dataclasses.replace(data, **columns), data)
    )
    assert actual == expected


@pytest.mark.parametrize(
    ("model", "options", "message"),
    [
        (PER_STEP, {}, "without `per_step`"),
        (TABULAR, {"horizon": None}, "horizon is None"),
        (TABULAR, {"reward_range": (0, 1)}, "logged rewards range from"),
        (fqe.Tabular(2, NUM_ACTIONS), {}, "outside the model's 2 states"),
    ],
)
def test_duan_wang_raises_outside_its_assumptions(data, model, options, message):
    with pytest.raises(ValueError, match=message):
        bounds.duan_wang(model, data, TARGET, **{"horizon": HORIZON} | options)


@pytest.mark.parametrize("count", [2, 7, NUM_EPISODES])
def test_student_and_bernstein_match_their_formulas(data, count):
    data = data.select(np.arange(count))
    returns = data.returns().astype(float)
    result = fqe.bootstrap(jax.random.key(0), fqe.LoggedReturn(), data, TARGET, num_replicates=1)
    expected = stats.ttest_1samp(returns, 0).confidence_interval(0.8)
    np.testing.assert_allclose(bounds.student_t(result, 0.8), expected, rtol=1e-4)
    np.testing.assert_allclose(jax.jit(bounds.student_t)(result, 0.8), expected, rtol=1e-3)
    for span in (None, 30):
        log_term = np.log(2 / 0.05)
        radius = (2 * returns.var(ddof=1) * log_term / count) ** 0.5
        radius += 7 * (span or np.ptp(returns)) * log_term / (3 * (count - 1))
        actual = bounds.empirical_bernstein(result, span=span)
        np.testing.assert_allclose(actual, returns.mean() + np.array([-radius, radius]), rtol=1e-4)
    with pytest.raises(ValueError, match="already differ"):
        bounds.empirical_bernstein(result, span=np.ptp(returns) / 2)
    assert np.isnan(jax.jit(bounds.empirical_bernstein)(result, 0.9, 0.0)).all()

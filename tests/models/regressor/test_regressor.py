import jax
import numpy as np
import pytest
from sklearn.ensemble import HistGradientBoostingRegressor, RandomForestRegressor
from sklearn.linear_model import LinearRegression, LogisticRegression
from sklearn.neighbors import KNeighborsRegressor
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import PolynomialFeatures
from sklearn.tree import DecisionTreeRegressor

import jaxfqe as fqe
from jaxfqe.policies import Sampler, TimeVarying
from tests import oracles
from tests.models.neural.problems import ENV, build_quadratic_log

LOG = oracles.draw_log(3, num_episodes=120, num_states=4, num_actions=2, max_length=6)
DATA, POLICY, KEY = oracles.build_episodes(LOG), oracles.draw_policy(3, 4, 2), jax.random.key(0)
WEIGHTS = np.arange(120) % 3
TREE = fqe.Regressor(DecisionTreeRegressor(), n_jobs=1)


class LeastSquares:
    """A regressor that takes no weights, and is not scikit-learn's."""

    def fit(self, features, targets):
        self.coefficients = np.linalg.lstsq(features.astype(float), targets)[0]

    def predict(self, features):
        return features @ self.coefficients


@pytest.mark.quick
@pytest.mark.parametrize(
    "model",
    [
        TREE,
        fqe.Regressor(DecisionTreeRegressor(), per_action=False),
        fqe.Regressor(make_pipeline(PolynomialFeatures(1), DecisionTreeRegressor())),
        fqe.Regressor(LeastSquares()),
    ],
)
def test_saturated_regressor_matches_the_tabular_fit(model):
    fit = fqe.evaluate(model, DATA, POLICY, 4, 0.9, weights=WEIGHTS)
    assert fit.value == pytest.approx(
        oracles.compute_tabular_value(LOG, POLICY, 4, 0.9, WEIGHTS), 1e-5
    )
    expected = oracles.compute_tabular_q(LOG, POLICY, 4, 0.9, WEIGHTS)
    np.testing.assert_allclose(fit(*np.indices((4, 2))), expected, 1e-5)
    assert fit(2, 1) == pytest.approx(expected[2, 1], 1e-5)
    assert fit.warnings == ()


def test_shared_linear_regression_matches_the_linear_oracle():
    state, action = np.indices((4, 2))
    table = np.concatenate([np.eye(4)[state], np.eye(2)[action]], -1)
    fit = fqe.evaluate(fqe.Regressor(LeastSquares(), per_action=False), DATA, POLICY, 4)
    assert fit.value == pytest.approx(oracles.compute_linear_value(LOG, table, POLICY, 4), 1e-5)


def test_infinite_horizon_converges_to_the_fixed_point_or_warns():
    fit = fqe.evaluate(fqe.Regressor(LeastSquares()), DATA, POLICY)
    assert fit.value == pytest.approx(oracles.compute_tabular_value(LOG, POLICY, 2000), 2e-3)
    assert fit.warnings == ()
    unconverged = fqe.evaluate(fqe.Regressor(LeastSquares(), max_iterations=5), DATA, POLICY)
    assert "before it converged" in unconverged.warnings[0]


def test_per_step_fit_has_a_q_function_at_each_step():
    rules = np.stack([POLICY, POLICY[::-1]])
    fit = fqe.evaluate(fqe.Regressor(LeastSquares(), per_step=True), DATA, TimeVarying(rules), 2)
    assert fit.value == pytest.approx(
        oracles.compute_per_step_value(LOG, rules, np.ones(120)), 1e-5
    )
    is_last_step = (DATA.step == 1) & (DATA.observation == 2) & (DATA.action == 1)
    assert fit(2, 1, step=1) == pytest.approx(DATA.reward[is_last_step].mean(), 1e-5)
    assert np.isnan(fit(2, 1, step=2))


def test_continuous_actions_give_the_closed_form_of_a_noiseless_system():
    (data, initial), gain = build_quadratic_log(), [[0.2, 0.6]]
    model = fqe.Regressor(make_pipeline(PolynomialFeatures(2), LinearRegression()))
    fit = fqe.evaluate(model, data, ENV.policy(gain), 5, initial=initial)
    assert fit.value == pytest.approx(ENV.value(gain, horizon=5), 1e-4)
    # A backup at the mean action would omit the cost of the noise.
    noisy = fqe.evaluate(model, data, ENV.gaussian_policy(KEY, gain, 1.0, 512), 5, initial=initial)
    assert noisy.value == pytest.approx(ENV.value(gain, 1.0, 5), 0.03)


def test_sampled_action_ids_are_averaged():
    policy = Sampler(lambda key, state: jax.random.bernoulli(key, 0.25).astype(int), KEY, 256)
    expected = oracles.compute_tabular_value(LOG, np.tile([0.75, 0.25], (4, 1)), 4)
    assert fqe.evaluate(TREE, DATA, policy, 4).value == pytest.approx(expected, 0.01)


def test_gradient_boosting_approximates_the_tabular_fit():
    model = fqe.Regressor(HistGradientBoostingRegressor(max_iter=12, learning_rate=0.5))
    expected = oracles.compute_tabular_value(LOG, POLICY, 2)
    assert fqe.evaluate(model, DATA, POLICY, 2).value == pytest.approx(expected, 0.01)


def test_parallel_replicates_equal_serial_ones_and_leave_the_estimator_unfitted():
    forest = RandomForestRegressor(2)
    serial, parallel = (
        fqe.bootstrap(KEY, fqe.Regressor(forest, n_jobs=n), DATA, POLICY, 2, num_replicates=6)
        for n in (1, 2)
    )
    np.testing.assert_array_equal(parallel.replicates, serial.replicates)
    low, high = parallel.interval(0.8)
    assert low < high and not hasattr(forest, "estimators_")


def test_unsupported_action_warns():
    fit = fqe.evaluate(TREE, DATA, np.tile([0.4, 0.4, 0.2], (4, 1)), 4)
    assert fit.warnings[0].startswith("20.0% of the policy's steps have no data")


def test_diverging_fit_warns_and_then_raises():
    # From 1 to 2 and from 2 to 2: a line through the origin grows by 6/5 in each backup.
    data = fqe.Episodes.from_transitions(
        episode=np.arange(100),
        observation=np.tile([1.0, 2.0], 50),
        action=np.zeros(100, int),
        reward=np.ones(100),
        next_observation=np.full(100, 2.0),
        terminated=np.zeros(100, bool),
    )
    arguments = fqe.Regressor(LeastSquares()), data, lambda _: np.ones(1)
    assert "unstable" in fqe.evaluate(*arguments, 30).warnings[0]
    with pytest.raises(ValueError, match="diverged"):
        fqe.evaluate(*arguments, None, 0.99)


@pytest.mark.parametrize("estimator", [LogisticRegression(), LinearRegression, "boosting"])
def test_estimator_must_be_a_regressor_instance(estimator):
    with pytest.raises(TypeError, match="must be a regressor"):
        fqe.Regressor(estimator)


def test_invalid_calls_raise_with_a_remedy():
    with pytest.raises(ValueError, match="n_jobs is 0"):
        fqe.Regressor(LeastSquares(), n_jobs=0)
    with pytest.raises(ValueError, match="takes no `sample_weight`"):
        fqe.evaluate(fqe.Regressor(KNeighborsRegressor()), DATA, POLICY, 2, weights=WEIGHTS / 4)
    with pytest.raises(ValueError, match="per_step=True"):
        fqe.evaluate(TREE, DATA, TimeVarying(POLICY[None]), 2)
    with pytest.raises(ValueError, match="refits it in compiled code"):
        fqe.evaluate(fqe.DoublyRobust(TREE), DATA, POLICY, 2)
    with pytest.raises(ValueError, match="not under jit"):
        jax.jit(lambda policy: fqe.evaluate(TREE, DATA, policy, 2))(POLICY)

"""`Linear` with all steps pooled."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jaxfqe as fqe
from jaxfqe._core import devices
from jaxfqe._core.padding import get_padded_episode_count
from jaxfqe._core.pytree import get_signature
from jaxfqe._linalg import moments
from jaxfqe.inference.fitting import build_task
from jaxfqe.models.linear import build_linear_estimator
from jaxfqe.models.transitions import build_transition_batch
from tests import oracles

LOG, POLICY, KEY = oracles.draw_log(0), oracles.draw_policy(0), jax.random.key(0)
NONTERMINATING_LOG = LOG | {"terminated": np.zeros_like(LOG["terminated"])}
TABLE = np.random.default_rng(0).normal(size=(6, 3, 5)).astype("f4").astype(float)


def build_model(table=TABLE, **options):
    return fqe.Linear(lambda state, action: jnp.asarray(table)[state, action], **options)


def estimate_value(model, log=LOG, horizon=9, discount=0.9):
    return fqe.evaluate(model, oracles.build_episodes(log), POLICY, horizon, discount).value


def build_design(log):
    task, _ = build_task(oracles.build_episodes(log), POLICY, 9, 0.9, None)
    return build_model().summarize(task).design


def assert_replicates_match_oracle(log):
    data = oracles.build_episodes(log)
    result = fqe.bootstrap(KEY, build_model(), data, POLICY, 9, 0.9, num_replicates=2)
    weights = np.asarray(result.draws.draw_weights(data.num_episodes, np.arange(2)))
    expected = [
        oracles.compute_linear_value(log, TABLE, POLICY, 9, 0.9, weights=row) for row in weights
    ]
    np.testing.assert_allclose(result.replicates, expected, 1e-4)
    assert result.estimate == pytest.approx(
        oracles.compute_linear_value(log, TABLE, POLICY, 9, 0.9), 1e-4
    )


@pytest.mark.parametrize(
    ("method", "ridge"),
    [pytest.param("recursion", None, marks=pytest.mark.quick), ("plug_in", 2.0)],
)
def test_both_methods_match_the_oracle(method, ridge, tolerance):
    expected = oracles.compute_linear_value(LOG, TABLE, POLICY, 9, 0.9, ridge=ridge)
    model = build_model(method=method, ridge=ridge)
    assert estimate_value(model) == pytest.approx(expected, tolerance)


def test_a_million_transitions_keep_their_accuracy(tolerance):
    log = oracles.draw_log(2, num_episodes=225_000)
    expected = oracles.compute_linear_value(log, TABLE, POLICY, 9, 0.9)
    assert estimate_value(build_model(), log) == pytest.approx(expected, tolerance)


def test_no_horizon_is_the_limit_of_long_horizons_and_leaves_no_nan():
    fit = fqe.evaluate(build_model(), oracles.build_episodes(LOG), POLICY)
    assert fit.value == pytest.approx(oracles.compute_linear_value(LOG, TABLE, POLICY, 2000), 1e-4)
    assert not np.isnan(jax.tree.leaves(fit.diagnostics)).any()


def test_rewards_without_termination_have_no_fixed_point():
    with pytest.raises(ValueError, match="no fixed point"):
        estimate_value(build_model(), NONTERMINATING_LOG, horizon=None, discount=1.0)


def test_one_hot_features_give_the_tabular_q_at_any_step():
    model = build_model(np.eye(18).reshape(6, 3, 18))
    fit = fqe.evaluate(model, oracles.build_episodes(LOG), POLICY, 9)
    states, actions = np.divmod(np.arange(18), 3)
    expected = oracles.compute_tabular_q(LOG, POLICY, 9).ravel()
    np.testing.assert_allclose(fit(states, actions), expected, 1e-4)
    np.testing.assert_allclose(jax.jit(lambda t: fit.q(states, actions, t))(3), expected, 1e-4)


def test_the_estimate_is_invariant_to_units_offsets_and_collinear_features():
    expected = oracles.compute_linear_value(LOG, TABLE[..., :3], POLICY, 9, 0.9)
    a, b, c = np.moveaxis(TABLE[..., :3], -1, 0)
    for columns in (
        [1e-12 * a, 1e12 * b, c + 100, 0 * a, 0 * a + 7],
        [a, b, c, a + b, a],
        [a, a + b / 100, c, 3 * c, 0 * a],
    ):
        assert estimate_value(build_model(np.stack(columns, -1))) == pytest.approx(expected, 1e-4)


def test_a_constant_reward_adds_its_sum_over_the_horizon():
    logs = NONTERMINATING_LOG, NONTERMINATING_LOG | {"reward": LOG["reward"] + 100}
    value, shifted_value = (estimate_value(build_model(), log, discount=1.0) for log in logs)
    assert shifted_value - value == pytest.approx(900, 1e-5)


def test_integer_sample_weights_equal_repeated_rows():
    task, _ = build_task(oracles.build_episodes(LOG), POLICY, 9, 0.9, None)
    counts = np.random.default_rng(0).integers(1, 4, len(LOG["reward"]))
    batch, _ = build_transition_batch(task)
    transitions = batch.transitions._replace(sample_weight=counts.astype("f4"))
    features = jax.tree_util.Partial(build_model().features)
    estimator, _, status = build_linear_estimator(
        batch._replace(transitions=transitions), features, 2.0, task.weights, 9
    )
    repeated = {name: np.repeat(column, counts, 0) for name, column in LOG.items()}
    expected = oracles.compute_linear_value(repeated, TABLE, POLICY, 9, 0.9, ridge=2.0)
    assert status == 0 and jax.jit(estimator.solve)(task.weights) == pytest.approx(expected, 1e-4)


def test_chunked_moments_match_the_oracle(monkeypatch):
    monkeypatch.setattr(moments, "_MAX_STORED_ELEMENTS", 0)
    monkeypatch.setattr(devices, "CPU_PROFILE", devices.CPU_PROFILE._replace(chunk_elements=256))
    design = build_design(LOG)
    assert design.episode_grams is None and len(design.index.row) > 1
    assert_replicates_match_oracle(LOG)


def test_refits_of_a_long_log_match_the_oracle_in_each_backends_layout(monkeypatch):
    log, chunk_counts = oracles.draw_log(1, num_episodes=6000), []
    for profile in devices.CPU_PROFILE, devices.ACCELERATOR_PROFILE:
        for name in "CPU_PROFILE", "ACCELERATOR_PROFILE":  # whichever device runs the test
            monkeypatch.setattr(devices, name, profile)
        chunk_counts.append(len(build_design(log).index.row))
        assert_replicates_match_oracle(log)
    assert chunk_counts[0] > chunk_counts[1] == 1


@pytest.mark.parametrize("is_log_uniform", [False, True])
def test_new_layouts_become_rare_over_logs_of_random_sizes(is_log_uniform):
    rng, signatures = np.random.default_rng(0), []
    for quantile in rng.random(1000):
        size = int(20 * 500**quantile if is_log_uniform else 20 + 9980 * quantile)
        lengths = np.zeros(get_padded_episode_count(size), np.int32)
        lengths[:size] = rng.integers(1, 9, size)
        index = moments.build_chunk_index(lengths, lengths.sum(), 64)
        signatures.append(get_signature((index, lengths)))
    first_half = set(signatures[:500])
    assert len(set(signatures) - first_half) <= len(first_half) / 10


def test_a_diverging_fit_warns_or_raises():
    """Tsitsiklis and Van Roy's two states: each backup multiplies the coefficient by 6 / 5."""
    data = fqe.Episodes.from_transitions(
        episode=[0, 0],
        observation=[1.0, 2.0],
        action=[0, 0],
        reward=[1.0, 0.0],
        next_observation=[2.0, 2.0],
        terminated=[False, False],
    ).select(np.zeros(50, int))
    model, policy = fqe.Linear(lambda x, _: x[None], ridge=0.0), lambda _: jnp.ones(1)
    assert any("unstable" in text for text in fqe.evaluate(model, data, policy, 40).warnings)
    with pytest.raises(ValueError, match="diverged"):
        fqe.evaluate(model, data, policy, 4000)


def test_errors_name_invalid_features_and_settings():
    with pytest.raises(ValueError, match=r"a feature is NaN or infinite in episode \d+, row \d+"):
        estimate_value(build_model(np.where(np.arange(6)[:, None, None] == 4, np.nan, TABLE)))
    log = LOG | {"action": LOG["action"] % 2}
    with pytest.raises(ValueError, match=r"feature of the policy's action is NaN .* episode \d+"):
        estimate_value(build_model(np.where(np.arange(3)[:, None] == 2, np.nan, TABLE)), log)
    with pytest.raises(ValueError, match="must return a vector"):
        estimate_value(build_model(TABLE[..., 0]))
    with pytest.raises(ValueError, match="ridge is -1"):
        build_model(ridge=-1)


def test_built_in_features_get_a_small_ridge_and_an_unpenalized_intercept():
    env = fqe.envs.MountainCar()
    data = fqe.envs.rollout(KEY, env, env.policy(0.3), 100, 100)
    feature_map = fqe.features.RadialBasis().fit(data)

    def append_constant(observation, action):  # so large that the ridge does not shrink it
        return jnp.append(feature_map(observation, action), 1e3)

    models = fqe.Linear(feature_map), fqe.Linear(append_constant, ridge=0.01)
    fit, expected = (fqe.evaluate(model, data, env.policy(0.1), 100) for model in models)
    assert fit.value == pytest.approx(expected.value, 1e-3) and fit.warnings == ()

"""The contract of every model. Add a new model to `CASES`."""

import functools
import re
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from sklearn.linear_model import LinearRegression

import jaxfqe as fqe
from jaxfqe.inference.resampling import Resampling
from tests import oracles

LOG = oracles.draw_log(3, num_episodes=120, num_states=4, num_actions=2, max_length=6)
POLICY, KEY, HORIZON = oracles.draw_policy(3, 4, 2), jax.random.key(0), 4
FEATURE_TABLE = np.random.default_rng(0).normal(size=(4, 2, 3)).astype("f4")


class Case(NamedTuple):
    model: fqe.models.Model
    tolerance: float = 1e-4  # between two fits that should be equal
    is_traceable: bool = True  # under jit and vmap
    is_differentiable: bool = True  # with respect to the policy and the weights
    reads_policy: bool = True
    has_q: bool = True
    is_per_step: bool = False
    resampling: Resampling = fqe.ByEpisode()


# The log's termination depends on the step, so `per_step=None` could fit each step.
LINEAR = fqe.Linear(lambda state, action: jnp.asarray(FEATURE_TABLE)[state, action], per_step=False)
HOST_ONLY = {"is_traceable": False, "is_differentiable": False}
CASES = {
    "tabular": Case(fqe.Tabular(4, 2, per_step=False)),
    "tabular per step": Case(fqe.Tabular(4, 2, per_step=True), is_per_step=True),
    "linear": Case(LINEAR),
    "linear per step": Case(fqe.Linear(LINEAR.features, per_step=True), is_per_step=True),
    "streamed": Case(fqe.Streamed(LINEAR, part_size=150), **HOST_ONLY),
    "sieve": Case(fqe.Sieve(3, num_actions=2), is_per_step=True),
    "neural": Case(fqe.Neural((16,), per_step=False), 1e-2, is_differentiable=False),
    "regressor": Case(fqe.Regressor(LinearRegression(), n_jobs=1), **HOST_ONLY),
    "importance sampling": Case(fqe.ImportanceSampling(weighted=True), has_q=False),
    # Its gradient treats Q as constant, and a refit with zero weights would assign other folds.
    "doubly robust": Case(
        fqe.DoublyRobust(fqe.Tabular(4, 2)),
        is_differentiable=False,
        has_q=False,
        resampling=fqe.Exponential(),
    ),
    "logged return": Case(fqe.LoggedReturn(), reads_policy=False, has_q=False),
}
QUICK_CASES = {"tabular", "logged return"}


def parametrize_cases(required_field=None, quick=False):
    """Run a test on the cases whose `required_field` is true."""
    cases = [
        pytest.param(case, id=name, marks=[pytest.mark.quick] * (quick and name in QUICK_CASES))
        for name, case in CASES.items()
        if required_field is None or getattr(case, required_field)
    ]
    return pytest.mark.parametrize("case", cases)


def fit_model(case, policy=POLICY, data=None, **options):
    data = oracles.build_episodes(LOG) if data is None else data
    return fqe.evaluate(case.model, data, policy, HORIZON, 0.9, **options)


def run_bootstrap(case, key=KEY, policy=POLICY, discount=0.9, data=None):
    data = oracles.build_episodes(LOG) if data is None else data
    arguments = case.model, data, policy, HORIZON, discount
    return fqe.bootstrap(key, *arguments, num_replicates=16, resampling=case.resampling)


def run_comparison(case, key=KEY, policy=POLICY, data=None, **options):
    data = oracles.build_episodes(LOG) if data is None else data
    arguments = case.model, data, {"target": policy}, HORIZON, 0.9
    return fqe.compare(key, *arguments, num_replicates=16, resampling=case.resampling, **options)


def assert_no_nan(case, results):
    """Check the NumPy leaves too, which `jax_debug_nans` never sees."""
    leaves = jax.tree.leaves_with_path(results)
    paths = [jax.tree_util.keystr(path) for path, leaf in leaves if np.any(leaf != leaf)]
    # A regressor has no derivative, so its influences are NaN.
    is_regressor = isinstance(case.model, fqe.Regressor)
    assert [path for path in paths if not (is_regressor and path.endswith(".influence"))] == []


@parametrize_cases(quick=True)
def test_integer_weights_equal_repeated_episodes(case):
    # Episodes are repeated in pairs, so that two round-robin folds keep their members.
    pair_weights = np.random.default_rng(0).permutation(np.arange(60) % 3)
    indices = np.arange(120).reshape(60, 2).repeat(pair_weights, axis=0).ravel()
    expected = fit_model(case, data=oracles.build_episodes(LOG).select(indices)).value
    weights = pair_weights.repeat(2)
    assert fit_model(case, weights=weights).value == pytest.approx(expected, case.tolerance)


@parametrize_cases(quick=True)
def test_replicates_equal_weighted_refits_at_any_batch_size_and_hold_no_nan(case):
    with jax.debug_nans():
        result, comparison = run_bootstrap(case), run_comparison(case, batch_size=7)
        weights = np.asarray(result.draws.draw_weights(120, np.arange(2)))
        refits = [fit_model(case, weights=row) for row in weights]
        assert_no_nan(case, (refits, result, comparison, comparison.difference("target")))
    expected = [refit.value for refit in refits]
    np.testing.assert_allclose(result.replicates[:2], expected, case.tolerance)
    np.testing.assert_allclose(comparison["target"].replicates, result.replicates, case.tolerance)


@parametrize_cases()
def test_float32_agrees_with_float64(case):
    single = fit_model(case).value
    with jax.enable_x64():
        double = fit_model(case).value
    assert (single.dtype, double.dtype) == (np.float32, np.float64)
    assert single == pytest.approx(double, case.tolerance)


@parametrize_cases(quick=True)
def test_q_takes_observation_action_and_step(case):
    q = fit_model(case).q
    assert (q is not None) == case.has_q
    if q is None:
        return
    states, actions = np.divmod(np.arange(8, dtype=np.int32), 2)
    first = q(states, actions)
    last = q(observation=states, action=actions, step=HORIZON - 1)
    assert first.shape == last.shape == (8,)
    np.testing.assert_array_equal(q(states, actions, 0), first)
    np.testing.assert_allclose(q(states[3], actions[3], HORIZON - 1), last[3], 1e-5)
    assert np.array_equal(first, last) != case.is_per_step
    if case.is_traceable:
        traced = jax.jit(lambda q, step: q(states, actions, step))(q, HORIZON - 1)
        np.testing.assert_allclose(traced, last, 1e-5)


@parametrize_cases("is_traceable", quick=True)
def test_new_policies_discounts_and_keys_do_not_recompile(case, compilations):
    estimate, key = run_bootstrap(case).estimate, jax.random.key(1)
    compilations.clear()
    assert run_bootstrap(case, key, POLICY[::-1], 0.5).estimate != estimate
    assert compilations == []


@parametrize_cases("is_traceable")
def test_model_runs_under_jit_scan_and_vmap_and_flags_invalid_input(case):
    @jax.jit
    def run_all(data, policies):
        def run_policy(key, policy):
            return key, (fit_model(case, policy, data), run_comparison(case, key, policy, data))

        fits, comparisons = jax.vmap(lambda row: jax.lax.scan(run_policy, KEY, row)[1])(policies)
        results = comparisons["target"]
        return results, results.interval(0.8), fits, comparisons, comparisons.difference("target")

    data = oracles.build_episodes(LOG)
    valid_policies = np.stack([POLICY, POLICY[::-1]])
    with jax.debug_nans():
        results, (low, high), fits, *_ = run_all(data, np.stack([valid_policies] * 2))
    eager = run_bootstrap(case, policy=POLICY[::-1])
    assert fits.value[0, 1] == pytest.approx(eager.estimate, case.tolerance)
    np.testing.assert_allclose(results.replicates[0, 1], eager.replicates, case.tolerance)
    np.testing.assert_allclose([low[0, 1], high[0, 1]], eager.interval(0.8), 10 * case.tolerance)
    if case.reads_policy:
        invalid_policies = np.stack([POLICY * 2, POLICY * np.nan])
        mixed, (low, _), *_ = run_all(data, np.stack([valid_policies, invalid_policies]))
        np.testing.assert_array_equal(mixed.replicates[0], results.replicates[0])
        assert (mixed.status[0] == 0).all() and (mixed.status[1] != 0).all()
        assert np.isnan(mixed.estimate[1]).all() and np.isnan(low[1]).all()


@parametrize_cases("is_differentiable")
def test_gradients_and_influences_match_finite_differences(case):
    rng, step = np.random.default_rng(0), 1e-5
    logits, logit_direction = rng.normal(size=(2, 4, 2))
    weight_direction = rng.normal(size=120)

    def compute_value(logits):
        return fit_model(case, jax.nn.softmax(logits)).value

    with jax.enable_x64():
        above, below = (compute_value(logits + h * logit_direction) for h in (step, -step))
        derivative = np.vdot(jax.grad(compute_value)(logits), logit_direction)
        assert derivative == pytest.approx((above - below) / (2 * step), 1e-5)
        above, below = (fit_model(case, weights=1 + h * weight_direction) for h in (step, -step))
        derivative = fit_model(case).influence @ weight_direction
        assert derivative == pytest.approx((above.value - below.value) / (2 * step), 1e-5)


@parametrize_cases("is_traceable")
def test_model_lowers_for_accelerators_with_full_precision_and_no_callback(case):
    traced = jax.jit(functools.partial(run_bootstrap, case)).trace(
        KEY, POLICY, 0.9, oracles.build_episodes(LOG)
    )
    for platform in ("cuda", "tpu"):
        text = traced.lower(lowering_platforms=(platform,)).as_text()
        products = re.findall(r"stablehlo\.dot_general.*", text)
        assert products or not case.reads_policy
        assert all("precision = [HIGHEST, HIGHEST]" in line for line in products)
        assert "callback" not in text


@pytest.mark.skipif(jax.default_backend() == "cpu", reason="requires an accelerator")
@parametrize_cases()
def test_accelerator_agrees_with_cpu(case):
    actual = run_bootstrap(case)
    with jax.default_device(jax.devices("cpu")[0]):
        expected = run_bootstrap(case, jax.random.key(0))
    np.testing.assert_allclose(actual.estimate, expected.estimate, 1e-4)
    np.testing.assert_allclose(actual.replicates, expected.replicates, 1e-4)
    scale = np.abs(expected.influence).max()
    np.testing.assert_allclose(actual.influence, expected.influence, 1e-4, 1e-4 * scale)

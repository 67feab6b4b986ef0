import dataclasses

import jax
import numpy as np
import pytest

import jaxfqe as fqe
from tests import oracles
from tests.plots.results import build_normal

LOG, KEY, MODEL = oracles.draw_log(0, 200), jax.random.key(0), fqe.Tabular(6, 3, per_step=False)
DATA = oracles.build_episodes(LOG)
POLICIES = {name: oracles.draw_policy(seed) for seed, name in enumerate("abc")}


@pytest.fixture(scope="module")
def comparison():
    return fqe.compare(KEY, MODEL, DATA, POLICIES, 8)


@pytest.mark.quick
def test_each_result_equals_the_bootstrap_of_its_policy(comparison):
    for name, policy in POLICIES.items():
        expected = fqe.bootstrap(KEY, MODEL, DATA, policy, 8)
        np.testing.assert_allclose(comparison[name].replicates, expected.replicates, 1e-5)


@pytest.mark.quick
def test_logged_return_uses_the_shared_weights(comparison):
    weights = np.asarray(comparison.logged.draws.draw_weights(200, np.arange(2000)))
    returns = np.bincount(LOG["episode"], LOG["reward"])
    difference = comparison.difference("a")
    assert difference.estimate == pytest.approx(comparison["a"].estimate - returns.mean(), 1e-5)
    expected = comparison["a"].replicates - weights @ returns / 200
    np.testing.assert_allclose(difference.replicates, expected, atol=1e-4)


def test_policies_of_equal_and_different_shapes_match_the_oracle_in_order():
    horizon, policies = 3, list(POLICIES.values())
    actions = policies[0].argmax(1)
    # The time-varying policy has other shapes, so it splits the tables into two loops.
    varying = fqe.policies.TimeVarying([policies[1]] * horizon)
    targets = {"a": policies[0], "greedy": actions, "varying": varying, "c": policies[2]}
    tables = policies[0], np.eye(3)[actions], policies[1], policies[2]
    result = fqe.compare(KEY, MODEL, DATA, targets, horizon, num_replicates=3)
    weights = np.asarray(result["a"].draws.draw_weights(200, np.arange(3)))
    expected = [
        [
            oracles.compute_tabular_value(LOG, table, horizon, weights=row)
            for row in (None, *weights)
        ]
        for table in tables
    ]
    actual = np.column_stack([result.estimates, result.replicates])
    np.testing.assert_allclose(actual, expected, 1e-5)


@pytest.mark.quick
def test_summaries_follow_from_the_replicates(comparison):
    replicates = comparison.replicates
    np.testing.assert_allclose(comparison.covariance, np.cov(replicates), 1e-4)
    np.testing.assert_allclose(comparison.correlation, np.corrcoef(replicates), 1e-4)
    win_fractions = np.bincount(replicates.argmax(0), minlength=3) / 2000
    np.testing.assert_allclose(comparison.probability_best, win_fractions, atol=1e-3)
    assert comparison.best() == max(POLICIES, key=lambda name: comparison[name].lower_bound())


def test_simultaneous_intervals_of_independent_arms_follow_sidak():
    reward = np.random.default_rng(0).normal(size=900)
    data, arms = (
        oracles.build_one_step_log(reward, np.arange(900) % 3),
        {arm: [arm] for arm in range(3)},
    )
    arm_comparison = fqe.compare(KEY, fqe.Tabular(1, 3), data, arms, 1)
    for arm, interval in arm_comparison.simultaneous_intervals(0.9).items():
        expected = arm_comparison[arm].interval(0.9 ** (1 / 3))
        assert interval == pytest.approx(
            expected, abs=0.2 * float(arm_comparison[arm].standard_error)
        )


def test_comparison_can_be_extended_and_traced(comparison):
    def run_comparison(policies, **options):
        return fqe.compare(KEY, MODEL, DATA, policies, 8, num_replicates=1000, **options)

    extended = run_comparison(POLICIES, extend=jax.jit(run_comparison)(POLICIES))
    np.testing.assert_allclose(extended.replicates, comparison.replicates, 1e-5)


def test_invalid_names_and_policies_raise(comparison):
    with pytest.raises(KeyError, match="no policy is named 'd'"):
        comparison.difference("a", "d")
    with pytest.raises(ValueError, match="must be a dict"):
        fqe.compare(KEY, MODEL, DATA, list(POLICIES.values()))


def test_ratio_follows_from_the_paired_replicates_and_the_delta_method():
    data = dataclasses.replace(DATA, reward=abs(DATA.reward))
    comparison = fqe.compare(KEY, MODEL, data, POLICIES, 8)
    ratio, top, bottom = comparison.ratio("a", "b"), comparison["a"], comparison["b"]
    assert ratio.estimate == pytest.approx(top.estimate / bottom.estimate)
    np.testing.assert_allclose(ratio.replicates, top.replicates / bottom.replicates, 1e-6)
    assert ratio.analytic_variance**0.5 == pytest.approx(ratio.standard_error, rel=0.1)
    traced = jax.jit(lambda result: result.ratio("a", "b").estimate)(comparison)
    assert traced == pytest.approx(ratio.estimate)
    negative = fqe.compare(KEY, MODEL, dataclasses.replace(DATA, reward=-data.reward), POLICIES, 8)
    with pytest.raises(ValueError, match="needs a positive value of 'b'"):
        negative.ratio("a", "b")


def test_minimizing_a_cost_mirrors_maximizing_its_negative(comparison):
    costs = dataclasses.replace(DATA, reward=-DATA.reward)
    minimizing = fqe.compare(KEY, MODEL, costs, POLICIES, 8, minimize=True)
    assert minimizing.best() == comparison.best()
    np.testing.assert_allclose(minimizing.probability_best, comparison.probability_best)
    assert comparison.difference(comparison.best()).lower_tail_scale > 1
    for name in POLICIES:
        high, low = -np.array(comparison.difference(name).interval())
        assert minimizing.difference(name).interval() == pytest.approx((low, high), abs=2e-3)


def test_winner_of_50_equal_policies_rarely_beats_the_log():
    # Arms of equal size have normal means, and the log is their average. The margin of an interval
    # is then the same in every dataset, so one comparison gives the rate for all of them.
    rng = np.random.default_rng(0)
    estimates, errors = np.split(rng.standard_normal((50, 10_001), np.float32), [1], axis=1)
    estimates, errors = (np.vstack([array, array.mean(0)]) for array in (estimates, errors))
    results = [
        build_normal(estimate, replicates=estimate + row)
        for (estimate,), row in zip(estimates, errors, strict=True)
    ]
    comparison = fqe.Comparison(tuple(results), None, (*range(50), "logged"))
    difference = comparison.difference(int(estimates.argmax()))
    naive = dataclasses.replace(difference, lower_tail_scale=None)
    datasets = rng.standard_normal((20_000, 50))
    gains = datasets.max(1) - datasets.mean(1)
    assert 0.02 < np.mean(gains > difference.estimate - difference.interval()[0]) <= 0.07
    assert np.mean(gains > naive.estimate - naive.interval()[0]) > 0.8


def test_printed_winner_allows_for_selection_with_logged_among_the_policies(comparison):
    worse = dataclasses.replace(comparison.logged, replicates=comparison.logged.replicates - 9)
    merged = fqe.Comparison((*comparison.results, worse), None, (*POLICIES, "logged"))
    assert f"Best: {comparison.best()}. Allowing for its selection" in str(merged)


def test_each_subgroup_has_the_value_of_its_own_episodes():
    labels, clusters = np.array(["x", "y"] * 100), fqe.ByCluster(np.arange(200) // 4)
    results = fqe.compare_subgroups(KEY, MODEL, DATA, POLICIES, labels, 8, resampling=clusters)
    assert list(results) == ["x", "y"]
    for label, result in results.items():
        expected = fqe.evaluate(MODEL, DATA, POLICIES["a"], 8, weights=labels == label)
        assert result["a"].estimate == pytest.approx(expected.value, rel=1e-4)
        assert result["a"].draws.num_units == 50
    for labels, message in [
        ([0, 1], "one label per episode"),
        ([0] + [1] * 199, "subgroup 0 has 1 episode"),
        ([np.nan] * 200, r"subgroups\[0\] is missing"),
        (np.arange(200) // 2, "100 subgroups, but the limit is 50"),
    ]:
        with pytest.raises(ValueError, match=message):
            fqe.compare_subgroups(KEY, MODEL, DATA, POLICIES, labels, 8)


def test_curve_of_a_pooled_model_has_the_value_of_each_horizon(comparison):
    results = fqe.compare_by_step(KEY, MODEL, DATA, POLICIES, 8, steps=[8, 3])
    assert list(results) == [3, 8]
    np.testing.assert_array_equal(results[8].replicates, comparison.replicates)
    expected = fqe.evaluate(MODEL, DATA, POLICIES["b"], 3).value
    assert results[3]["b"].estimate == pytest.approx(expected, rel=1e-5)
    with pytest.raises(ValueError, match="each step is 9"):
        fqe.compare_by_step(KEY, MODEL, DATA, POLICIES, 8, steps=[9])


def test_curve_of_a_per_step_model_is_kaplan_meier_and_compiles_once(compilations):
    # Of 8 episodes, 2 have an event at step 1. Of 4 at risk, 1 has it at step 2, and 1 of 3 at 3.
    lengths, events = np.array([1, 1, 1, 1, 2, 3, 3, 3]), np.array([1, 1, 0, 0, 1, 1, 0, 0])
    episode, is_censored = np.repeat(np.arange(8), lengths), (lengths == 1) & (events == 0)
    is_last, zeros = np.diff(episode, append=8) > 0, np.zeros_like(episode)
    data = fqe.Episodes.from_transitions(
        episode=episode,
        observation=zeros,
        action=zeros,
        reward=is_last * events[episode],
        next_observation=zeros,
        terminated=is_last & ~is_censored[episode],
    )
    arguments = KEY, fqe.Tabular(1, 1, per_step=True), data, {"only": [0]}, 3
    fqe.compare(*arguments)
    compilations.clear()
    results = fqe.compare_by_step(*arguments)
    risks = [float(result["only"].estimate) for result in results.values()]
    assert risks == pytest.approx(1 - np.cumprod([6 / 8, 3 / 4, 2 / 3]))
    assert compilations == []

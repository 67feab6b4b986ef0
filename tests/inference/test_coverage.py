"""A small `benchmarks.coverage`. Each check has a false positive rate of 1 in 10,000 seeds."""

import jax
import pytest
from scipy import stats

import jaxfqe as fqe
from benchmarks.coverage import STUDIES, select_behavior_policy
from benchmarks.workloads import get_gymnasium_id
from jaxfqe import envs

NUM_DATASETS, SIGNIFICANCE_LEVEL = 400, 1e-4


def is_plausible(fraction, min_rate=0.0, max_rate=1.0):
    limits = stats.binomtest(round(fraction * NUM_DATASETS), NUM_DATASETS).proportion_ci(
        1 - SIGNIFICANCE_LEVEL
    )
    return limits.low <= max_rate and limits.high >= min_rate


def run_study(name, num_episodes):
    problems = {name: select_behavior_policy("epsilon-greedy", STUDIES[name].problem())}
    sizes = {"num_datasets": NUM_DATASETS, "num_replicates": 256}
    return fqe.sweep(jax.random.key(0), problems, num_episodes, progress=False, **sizes).table()[0]


def test_well_supported_log_has_nominal_coverage_no_warnings_and_consistent_variances():
    row = run_study("random", 100)
    assert is_plausible(row["coverage"], 0.88, 0.93)
    assert is_plausible(row["lower_too_high"], max_rate=0.07)
    assert is_plausible(row["warned"], max_rate=0.05)
    assert row["bootstrap_variance"] == pytest.approx(row["analytic_variance"], 0.1)
    assert row["bootstrap_variance"] == pytest.approx(
        row["variance"], 4 * (2 / NUM_DATASETS) ** 0.5
    )


def test_twenty_cliff_episodes_have_85_percent_coverage_and_always_warn():
    row = run_study("cliff", 20)
    assert is_plausible(row["coverage"], min_rate=0.85)
    assert row["warned"] == 1


@pytest.mark.parametrize(
    ("name_prefix", "time_limit", "horizon"),
    [("CliffWalkingSlippery-", 60, 100), ("FrozenLake-", 100, 100), ("Taxi-", 200, 200)],
)
def test_logs_from_gymnasium_with_time_limits_are_covered(name_prefix, time_limit, horizon):
    name = get_gymnasium_id(name_prefix)
    env = envs.FiniteMDP.from_gymnasium(name)
    q = envs.optimal_q(env, discount=0.99)
    target = envs.epsilon_greedy(q)
    data = envs.collect(name, envs.epsilon_greedy(q, 0.1), 1500, seed=0, horizon=time_limit)
    result = fqe.bootstrap(jax.random.key(0), fqe.Tabular(*q.shape), data, target, horizon)
    low, high = result.interval(1 - SIGNIFICANCE_LEVEL, "normal")
    assert low < envs.exact_value(env, target, horizon) < high
    assert high - low < 0.3 * abs(result.estimate)

"""With one state, one action and one step, FQE is a sample mean, so SciPy is the oracle."""

import dataclasses

import jax
import numpy as np
import pytest
from scipy import stats

import jaxfqe as fqe
from tests import oracles

pytestmark = pytest.mark.quick

SAMPLE = np.random.default_rng(0).exponential(size=60).astype("f4").astype(float)


@pytest.fixture(scope="module")
def result():
    return oracles.bootstrap_mean(SAMPLE)


@pytest.mark.parametrize("method", ["bca", "basic", "percentile"])
@pytest.mark.parametrize("level", [0.8, 0.95])
def test_intervals_match_scipy_on_the_same_replicates(result, method, level):
    scipy_result = stats.bootstrap((SAMPLE,), np.mean, n_resamples=2, method="basic")
    scipy_result.bootstrap_distribution = result.replicates.astype(float)
    expected = stats.bootstrap(
        (SAMPLE,),
        np.mean,
        n_resamples=0,
        confidence_level=level,
        method=method,
        bootstrap_result=scipy_result,
    )
    actual = result.interval(level, method, small_sample=False)
    assert actual == pytest.approx(expected.confidence_interval, 3e-3)
    assert result.standard_error == pytest.approx(expected.standard_error, 1e-5)


def test_default_is_bca_with_the_t_correction(result):
    level = 2 * stats.norm.cdf((60 / 59) ** 0.5 * stats.t.ppf(0.95, 59)) - 1
    assert result.interval() == pytest.approx(result.interval(level, small_sample=False), 1e-3)


def test_default_widens_for_unobserved_outcomes(result):
    diagnostics = dataclasses.replace(result.diagnostics, value_spread=np.float32(10))
    margin = -np.log(0.1) / 60 * 4 * 10
    actual = dataclasses.replace(result, diagnostics=diagnostics).interval(0.9)
    assert actual == pytest.approx([result.estimate - margin, result.estimate + margin], 1e-5)


def test_normal_and_studentized_intervals_match_their_formulas(result):
    error = SAMPLE.std() / 60**0.5
    assert result.interval(0.9, "normal") == pytest.approx(
        stats.norm.interval(0.9, SAMPLE.mean(), error), 1e-5
    )
    weights = np.asarray(result.draws.draw_weights(len(SAMPLE), np.arange(2000)), int)
    resamples = np.array([np.repeat(SAMPLE, row) for row in weights])
    pivots = (resamples.mean(1) - SAMPLE.mean()) / (resamples.std(1) / 60**0.5)
    expected = SAMPLE.mean() - np.quantile(pivots, [0.95, 0.05]) * error
    assert result.interval(0.9, "studentized") == pytest.approx(expected, 3e-3)


def test_one_sided_bounds_are_interval_limits(result):
    bounds = result.lower_bound(0.95), result.upper_bound(0.95)
    assert bounds == pytest.approx(result.interval(0.9))


def test_moments_are_those_of_the_errors(result):
    errors = result.replicates.astype(float) - result.estimate
    assert result.bias == pytest.approx(errors.mean(), abs=1e-6)
    assert result.moment(3) == pytest.approx((errors**3).mean(), 1e-3)
    assert result.moment(1, absolute=True) == pytest.approx(abs(errors).mean(), 1e-5)


@pytest.mark.parametrize("method", ["bca", "basic", "percentile", "normal", "studentized"])
def test_traced_intervals_equal_eager_intervals(result, method):
    traced = jax.jit(lambda result: result.interval(0.9, method))(result)
    assert traced == pytest.approx(result.interval(0.9, method), 1e-4)


def test_failed_refits_widen_the_interval_and_are_reported(result):
    def fail_replicates(num_failed):
        replicates = np.where(np.arange(2000) < num_failed, np.nan, result.replicates)
        return dataclasses.replace(result, replicates=replicates)

    (low, high), (wide_low, wide_high) = result.interval(), fail_replicates(40).interval()
    assert wide_low < low < high < wide_high
    assert "40 of 2,000 refits failed" in fail_replicates(40).warnings[0]
    assert fail_replicates(400).interval() == (-np.inf, np.inf)


@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize("scale", [1e-30, 1e30])
def test_standard_error_is_accurate_when_the_variance_overflows_or_underflows(result, scale):
    scaled = {
        name: getattr(result, name) * np.float32(scale) for name in ("estimate", "replicates")
    }
    error = dataclasses.replace(result, **scaled).standard_error
    assert error / scale == pytest.approx(np.std(result.replicates, ddof=1), 1e-4)


def test_constant_sample_has_an_interval_of_zero_width():
    constant = oracles.bootstrap_mean(np.full(60, 0.3))
    assert constant.interval() == pytest.approx((0.3, 0.3), 1e-6)


def test_invalid_arguments_raise(result):
    with pytest.raises(ValueError, match="level is 90"):
        result.interval(90)
    with pytest.raises(ValueError, match="method is 'BC'"):
        result.interval(0.9, "BC")
    with pytest.raises(ValueError, match="at least 2 episodes"):
        oracles.bootstrap_mean(SAMPLE[:1])
    with pytest.raises(TypeError, match="must be one JAX key"):
        fqe.bootstrap(0, fqe.Tabular(1, 1), oracles.build_one_step_log(SAMPLE), [0])

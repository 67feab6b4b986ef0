import hashlib

import jax
import numpy as np
import pytest
from scipy import stats

import jaxfqe as fqe
from jaxfqe._core import devices
from jaxfqe.inference import draws
from tests import oracles

SAMPLE = np.random.default_rng(0).normal(size=60)
MIN_P_VALUE = 1e-6  # the false positive rate of each statistical test


@pytest.mark.parametrize("key_data", [(0, 0), (0, 1), (7, 2**32 - 1)])
def test_weights_follow_their_distributions(key_data):
    key, indices = np.array(key_data, np.uint32), np.arange(4000, dtype=np.int32)
    weights = np.asarray(draws.draw_multinomial(key, indices, 50, 56))
    assert (weights.sum(1) == 50).all() and not weights[:, 50:].any()
    assert stats.chisquare(weights[:, :50].sum(0)).pvalue > MIN_P_VALUE
    np.testing.assert_allclose(np.cov(weights[:, :50].T), np.eye(50) - 1 / 50, atol=0.15)
    assert abs(np.corrcoef(weights[1:, :50].ravel(), weights[:-1, :50].ravel())[0, 1]) < 0.012
    weights = np.asarray(draws.draw_exponential(key, indices, 50, 56))[:, :50]
    assert stats.kstest(weights.ravel(), "expon").pvalue > MIN_P_VALUE
    for mean in np.float32([1.5, 100, 5000]):
        weights = np.asarray(draws.draw_poisson(key, indices, 50, mean, 56), float)[:, :50]
        assert (weights.mean(), weights.var()) == pytest.approx((mean, mean), 0.025)


@pytest.mark.quick
@pytest.mark.parametrize("profile", [devices.CPU_PROFILE, devices.ACCELERATOR_PROFILE])
def test_random_stream_is_that_of_stored_results(profile, monkeypatch):
    """`extend` appends to results that version 1 files store, so these values must not change."""
    monkeypatch.setattr(devices, "CPU_PROFILE", profile)
    key, indices = np.uint32([7, 2**32 - 1]), np.int32([0, 1, 1999])
    expected = [[0, 0, 2, 1, 2, 0, 3, 0], [1, 1, 1, 0, 2, 1, 1, 1], [1, 0, 1, 0, 2, 1, 1, 2]]
    weights = draws.draw_multinomial(key, indices, np.int32(8), 11)
    np.testing.assert_array_equal(weights, np.pad(expected, [(0, 0), (0, 3)]))

    key, indices = np.uint32([1, 2]), np.arange(16, dtype=np.int32)
    weights = np.asarray(draws.draw_multinomial(key, indices, np.int32(70_001), 81_920), np.uint8)
    assert hashlib.sha256(weights[:, :70_001].tobytes()).hexdigest()[:16] == "6aa92c5e5ec31a33"
    assert not weights[:, 70_001:].any()
    weights = draws.draw_exponential(key, np.int32([5]), np.int32(3), 4)
    np.testing.assert_allclose(weights, [[0.92652601, 0.33137140, 0.60578746, 0]], 1e-6)


@pytest.mark.parametrize("resampling", [fqe.ByEpisode(), fqe.Exponential(), fqe.ByTransition()])
def test_standard_error_of_a_mean_matches_its_formula(resampling):
    result = oracles.bootstrap_mean(SAMPLE, resampling=resampling)
    assert result.standard_error == pytest.approx(SAMPLE.std() / 60**0.5, 0.08)


def test_subsampled_bootstrap_has_the_standard_error_of_the_full_log():
    sample = np.random.default_rng(0).normal(size=5000)
    result = oracles.bootstrap_mean(sample, resampling=fqe.Subsampled(0.6))
    assert result.estimate == pytest.approx(sample.mean(), abs=1e-6)
    assert result.standard_error == pytest.approx(sample.std() / 5000**0.5, 0.1)


def test_duplicates_within_a_cluster_do_not_narrow_the_interval():
    cluster_ids = [f"patient {i % 60:02}" for i in range(240)]
    copies = oracles.bootstrap_mean(np.tile(SAMPLE, 4), resampling=fqe.ByCluster(cluster_ids))
    originals = oracles.bootstrap_mean(SAMPLE)
    np.testing.assert_allclose(copies.replicates, originals.replicates, atol=1e-6)
    assert copies.interval() == pytest.approx(originals.interval(), abs=1e-5)
    assert copies.analytic_variance == pytest.approx(originals.analytic_variance, 1e-4)
    with pytest.raises(ValueError, match="one id per episode"):
        oracles.bootstrap_mean(SAMPLE, resampling=fqe.ByCluster(cluster_ids))


def test_resampling_transitions_ignores_correlation_within_episodes():
    zeros = np.zeros(240, int)
    log = dict.fromkeys(["observation", "action", "next_observation", "terminated"], zeros)
    data = oracles.build_episodes(
        log | {"episode": np.arange(240) // 4, "reward": SAMPLE.repeat(4)}
    )

    def compute_error(resampling):
        task = fqe.Tabular(1, 1), data, [0], 1, 1.0, [0]
        return fqe.bootstrap(jax.random.key(0), *task, resampling=resampling).standard_error

    ratio = compute_error(fqe.ByTransition()) / compute_error(fqe.ByEpisode())
    assert ratio == pytest.approx(0.5, 0.12)


@pytest.mark.parametrize("resampling", [fqe.ByEpisode(), fqe.Subsampled(0.9)])
def test_extended_bootstrap_equals_a_longer_one(resampling):
    def run_bootstrap(num_replicates, **options):
        return oracles.bootstrap_mean(
            SAMPLE, num_replicates=num_replicates, resampling=resampling, **options
        )

    extended = run_bootstrap(100, extend=run_bootstrap(100))
    np.testing.assert_allclose(extended.replicates, run_bootstrap(200).replicates, atol=1e-6)
    with pytest.raises(ValueError, match="another call"):
        run_bootstrap(100, extend=extended, seed=1)

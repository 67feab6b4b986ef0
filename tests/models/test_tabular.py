import functools

import jax
import numpy as np
import pytest

import jaxfqe as fqe
from jaxfqe._core import devices
from tests import oracles

LOG, POLICY = oracles.draw_log(0), oracles.draw_policy(0)
SPARSE_LOG = oracles.draw_log(
    1, num_episodes=9, num_states=30
)  # it lacks many pairs and some states


def build_chain_log(rewards, terminated, next_states=None):
    """Return one episode through the states 0, 1, ... with one action."""
    num_steps = len(rewards)
    return fqe.Episodes.from_transitions(
        episode=np.zeros(num_steps, int),
        observation=np.arange(num_steps),
        action=np.zeros(num_steps, int),
        reward=rewards,
        next_observation=np.arange(1, num_steps + 1) if next_states is None else next_states,
        terminated=np.arange(num_steps) == (num_steps - 1 if terminated else num_steps),
    )


@pytest.mark.parametrize("method", ["recursion", "plug_in"])
@pytest.mark.quick
def test_both_methods_match_the_oracle(method, tolerance):
    policy = oracles.draw_policy(1, num_states=30)
    for unseen in ("pool", "zero"):
        model = fqe.Tabular(30, 3, unseen, method=method)
        fit = fqe.evaluate(model, oracles.build_episodes(SPARSE_LOG), policy, 13, 0.9)
        arguments = SPARSE_LOG, policy, 13, 0.9, None, unseen == "pool"
        assert fit.value == pytest.approx(oracles.compute_tabular_value(*arguments), tolerance)
        np.testing.assert_allclose(fit.q.table(), oracles.compute_tabular_q(*arguments), tolerance)


@pytest.mark.parametrize("method", ["recursion", "plug_in"])
def test_fit_of_a_million_transitions_is_accurate(method, tolerance):
    log = oracles.draw_log(2, num_episodes=225_000)
    assert len(log["reward"]) > 1e6
    fit = fqe.evaluate(fqe.Tabular(6, 3, method=method), oracles.build_episodes(log), POLICY, 10)
    assert fit.value == pytest.approx(oracles.compute_tabular_value(log, POLICY, 10), tolerance)


@pytest.mark.parametrize(("horizon", "discount"), [(13, 1.0), (None, 0.9)])
def test_accelerator_profile_compiles_other_programs_that_match_the_oracle(
    horizon, discount, monkeypatch, compilations
):
    arguments = jax.random.key(0), fqe.Tabular(6, 3), oracles.build_episodes(LOG), POLICY, horizon
    monkeypatch.setattr(devices, "CPU_PROFILE", devices.ACCELERATOR_PROFILE)
    compilations.clear()
    result = fqe.bootstrap(*arguments, discount, num_replicates=20)
    assert compilations or jax.default_backend() != "cpu"
    weights = np.asarray(result.draws.draw_weights(40, np.arange(20)))
    compute_expected = functools.partial(
        oracles.compute_tabular_value, LOG, POLICY, horizon or 200, discount
    )
    assert result.estimate == pytest.approx(compute_expected(), 1e-5)
    np.testing.assert_allclose(result.replicates, list(map(compute_expected, weights)), 1e-5)


@pytest.mark.parametrize("dtype", [np.int8, np.int64, np.float16])
def test_column_dtypes_do_not_change_eager_or_traced_values(dtype):
    log = LOG | {"reward": LOG["reward"].round()}
    names = "observation", "action", "reward", "next_observation", "terminated"
    data = oracles.build_episodes(log | {name: log[name].astype(dtype) for name in names})
    actions, weights = POLICY.argmax(1).astype(np.int8), np.arange(40, dtype=dtype) % 3

    def compute_value(data, actions, weights):
        return fqe.evaluate(fqe.Tabular(6, 3), data, actions, 7, weights=weights).value

    expected = oracles.compute_tabular_value(log, np.eye(3)[actions], 7, weights=weights)
    for function in (compute_value, jax.jit(compute_value)):
        assert function(data, actions, weights) == pytest.approx(expected, 1e-5)


def test_random_logs_and_weights_match_the_oracle():
    for seed in range(30):
        rng, log = np.random.default_rng(seed), oracles.draw_log(seed, 9, num_states=30)
        policy, weights = (
            oracles.draw_policy(seed, 30),
            rng.integers(3, size=9) + np.eye(9)[0],
        )
        discount = rng.random()
        fit = fqe.evaluate(
            fqe.Tabular(30, 3), oracles.build_episodes(log), policy, 13, discount, weights=weights
        )
        expected = oracles.compute_tabular_value(log, policy, 13, discount, weights)
        assert fit.value == pytest.approx(expected, 1e-4)


@pytest.mark.parametrize("discount", [0.95, 1.0])
def test_infinite_horizon_is_the_limit_of_long_horizons(discount, tolerance):
    fit = fqe.evaluate(fqe.Tabular(6, 3), oracles.build_episodes(LOG), POLICY, discount=discount)
    assert fit.value == pytest.approx(
        oracles.compute_tabular_value(LOG, POLICY, 900, discount), tolerance
    )


def test_the_plug_in_reaches_a_horizon_of_a_billion():
    fit = fqe.evaluate(fqe.Tabular(6, 3), oracles.build_episodes(LOG), POLICY, 10**9)
    assert fit.value == pytest.approx(oracles.compute_tabular_value(LOG, POLICY, 900), 1e-4)


def test_truncation_differs_from_termination():
    def compute_value(terminated):
        data = build_chain_log([1.0, 2.0], terminated, next_states=[1, 0])
        return fqe.evaluate(fqe.Tabular(2, 1), data, np.zeros(2, int), 5).value

    assert (compute_value(terminated=True), compute_value(terminated=False)) == (3, 7)


def test_recurrent_rewards_have_no_fixed_point():
    data, model = build_chain_log([1.0] * 6, False, np.zeros(6, int)), fqe.Tabular(6, 1)
    data, policy = data.select(np.zeros(6, int)), np.ones((6, 1))
    with pytest.raises(ValueError, match=r"no fixed point.*`horizon`.*`discount`"):
        fqe.evaluate(model, data, policy)
    assert fqe.evaluate(model, data, policy, discount=0.5).value == pytest.approx(2)
    fit = jax.jit(lambda data: fqe.evaluate(model, data, policy))(data)
    assert np.isnan(fit.value) and fit.status == fqe.Status.NO_FIXED_POINT


def test_initial_may_be_a_distribution_a_state_or_a_sample():
    values = (POLICY * oracles.compute_tabular_q(LOG, POLICY, 7)).sum(1)
    cases = [
        (np.full(6, 1 / 6), values.mean()),
        (4, values[4]),
        ([2, 2, 5], values[[2, 2, 5]].mean()),
    ]
    for initial, expected in cases:
        fit = fqe.evaluate(
            fqe.Tabular(6, 3), oracles.build_episodes(LOG), POLICY, 7, initial=initial
        )
        assert fit.value == pytest.approx(expected, 1e-5)


def test_support_is_measured_under_the_target_policy():
    data = build_chain_log([1.0, 2.0, 4.0], True).select(np.zeros(5, int))
    policy = np.array([[1, 0], [0.75, 0.25], [1, 0]])
    diagnostics = fqe.evaluate(fqe.Tabular(3, 2), data, policy, 3).diagnostics
    assert diagnostics.unseen_share == pytest.approx(0.25 / 3)
    assert diagnostics.unseen_probability == pytest.approx(0.25)
    assert diagnostics.open_range(0, 10) == pytest.approx((1 + 0.75 * 6, 1 + 0.75 * 6 + 2.5))
    assert diagnostics.thin_share == diagnostics.bellman_residual == 0


def test_pooling_recovers_the_clinicians_value_on_icu_sepsis():
    pytest.importorskip("icu_sepsis", exc_type=ImportError)
    env, clinicians = fqe.envs.icu_sepsis()
    logs = [fqe.envs.rollout(jax.random.key(i), env, clinicians, 1000, 200) for i in range(20)]

    def compute_mean(**options):
        model = fqe.Tabular(*clinicians.shape, **options)
        return np.mean([fqe.evaluate(model, data, clinicians, 200).value for data in logs])

    assert compute_mean() == pytest.approx(0.782, abs=0.015)
    assert compute_mean(unseen="zero") == pytest.approx(0.41, abs=0.03)


@pytest.mark.parametrize(
    ("overrides", "message"),
    [
        ({"model": fqe.Tabular(5, 3)}, r"state 5 in episode \d+, row \d+ is outside"),
        ({"model": fqe.Tabular(6, 2)}, r"action 2 in episode \d+, row \d+ is outside"),
        ({"policy": POLICY * 0.9}, "sum to 0.9"),
        ({"policy": POLICY[:4]}, "outside"),
        ({"policy": np.full((6, 4), 0.25)}, "the policy has 4 actions but the model has 3"),
        ({"discount": 1.5}, "discount is 1.5"),
        ({"horizon": 0}, "horizon is 0"),
        ({"initial": np.full(6, 0.5)}, "initial must be non-negative and sum to 1"),
        ({"initial": [0, 1, 0, 0, 0, 0]}, "could be a distribution or a sample"),
        ({"weights": np.ones(3)}, "one weight per episode"),
        ({"weights": -np.ones(40)}, r"weights\[0\] is -1"),
    ],
)
@pytest.mark.quick
def test_errors_name_the_invalid_argument(overrides, message):
    valid_arguments = {
        "model": fqe.Tabular(6, 3),
        "data": oracles.build_episodes(LOG),
        "policy": POLICY,
    }
    with pytest.raises(ValueError, match=message):
        fqe.evaluate(**valid_arguments | {"horizon": 7} | overrides)

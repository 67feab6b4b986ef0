"""The default network on state ids, for which the tabular fit is the exact solution."""

import jax
import numpy as np
import pytest

import jaxfqe as fqe
from jaxfqe._core import devices
from jaxfqe.models.neural.sampling import split_into_chunks
from jaxfqe.policies import TimeVarying
from tests import oracles

LOG = oracles.draw_log(3, num_episodes=120, num_states=4, num_actions=2, max_length=6)
POLICY, MODEL = oracles.draw_policy(3, 4, 2), fqe.Neural((16,), per_step=False)


def fit_model(model=MODEL, policy=POLICY, **columns):
    return fqe.evaluate(model, oracles.build_episodes(LOG | columns), policy, 4, 0.9)


@pytest.mark.parametrize("seed", range(3))
def test_q_matches_the_tabular_q_of_a_stochastic_policy(seed):
    fit = fit_model(fqe.Neural((16,), per_step=False, seed=seed))
    assert fit.value == pytest.approx(oracles.compute_tabular_value(LOG, POLICY, 4, 0.9), 2e-3)
    expected = oracles.compute_tabular_q(LOG, POLICY, 4, 0.9)
    np.testing.assert_allclose(fit(*np.indices((4, 2))), expected, 0.01)
    assert fit.warnings == ()


@pytest.mark.parametrize("scale, offset", [(1e-6, 0), (1e6, 0), (1, 1000), (0, 3), (0, 0)])
def test_fit_is_equivariant_to_the_scale_and_offset_of_rewards(scale, offset):
    columns = {"reward": scale * LOG["reward"] + offset, "terminated": LOG["terminated"] & False}
    fit, shift = fit_model(**columns), offset * (1 - 0.9**4) / 0.1
    expected = oracles.compute_tabular_value(LOG | columns, POLICY, 4, 0.9)
    assert fit.value - shift == pytest.approx(expected - shift, rel=5e-3, abs=1e-5 * offset)
    assert fit.diagnostics.converged


def test_outlier_rewards_have_their_full_weight():
    # A Huber loss would downweight them.
    reward = np.where(np.arange(len(LOG["reward"])) % 23, -1.0, -100.0)
    expected = oracles.compute_tabular_value(LOG | {"reward": reward}, POLICY, 4, 0.9)
    assert fit_model(reward=reward).value == pytest.approx(expected, 0.01)


def test_unsupported_state_action_pair_warns():
    fit = fit_model(action=LOG["action"] * (LOG["observation"] > 0))
    assert "have no data" in fit.warnings[0]


@pytest.mark.quick
@pytest.mark.parametrize(
    "profile, row_count, expected_chunk_size",
    [
        (devices.CPU_PROFILE, 1536, 512),
        (devices.ACCELERATOR_PROFILE, 1536, 1536),
        (devices.ACCELERATOR_PROFILE, 3 << 13, 1 << 13),
        (devices.ACCELERATOR_PROFILE, 3 << 14, 1 << 14),
    ],
)
def test_chunks_follow_the_device_profile(monkeypatch, profile, row_count, expected_chunk_size):
    monkeypatch.setattr(devices, "CPU_PROFILE", profile)
    monkeypatch.setattr(devices, "ACCELERATOR_PROFILE", profile)
    rows = np.arange(row_count)
    np.testing.assert_array_equal(split_into_chunks(rows), rows.reshape(-1, expected_chunk_size))


def test_gradient_in_the_policy_approximates_the_tabular_one():
    direction = np.float32([[1, -1], [-1, 1]] * 2)
    gradient = jax.grad(lambda policy: fit_model(policy=policy).value)(POLICY)
    above, below = (
        oracles.compute_tabular_value(LOG, POLICY + step * direction, 4, 0.9)
        for step in (1e-3, -1e-3)
    )
    assert np.vdot(gradient, direction) == pytest.approx((above - below) / 2e-3, 0.05)


def test_reaching_max_steps_warns():
    assert "before it converged" in fit_model(fqe.Neural((16,), max_steps=40)).warnings[0]


@pytest.mark.quick
def test_infinite_sum_raises_before_training():
    data = oracles.build_episodes(LOG | {"terminated": LOG["terminated"] & False})
    with pytest.raises(ValueError, match="no fixed point"):
        fqe.evaluate(MODEL, data, POLICY)


@pytest.mark.quick
def test_time_varying_policy_requires_per_step():
    with pytest.raises(ValueError, match="per_step=True"):
        fit_model(policy=TimeVarying(POLICY[None]))


@pytest.mark.quick
@pytest.mark.parametrize(
    "setting, value",
    [
        ("network", ()),
        ("network", (64, 0)),
        ("network", jax.nn.relu),
        ("optimizer", 1e-3),
        ("refit", "all"),
        ("batch_size", 0),
        ("max_steps", 1.5),
        ("seed", -1),
    ],
)
def test_invalid_setting_raises_with_its_name(setting, value):
    with pytest.raises((TypeError, ValueError), match=f"^{setting} is"):
        fqe.Neural(**{setting: value})

"""`Streamed`."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jaxfqe as fqe
from tests import oracles

LOG = oracles.draw_log(3, num_episodes=120, num_states=4, num_actions=2, max_length=6)
POLICY, KEY, HORIZON = oracles.draw_policy(3, 4, 2), jax.random.key(0), 4
TABLE = np.random.default_rng(0).normal(size=(4, 2, 3)).astype("f4")
ILL_CONDITIONED = np.concatenate(
    [TABLE[..., :1] * 1e4 + 1e5, TABLE[..., 1:2], 3 * TABLE[..., 1:2]], -1
)


def build_model(table=TABLE, **options):
    return fqe.Linear(lambda state, action: jnp.asarray(table)[state, action], **options)


@pytest.mark.parametrize(
    "table", [TABLE, ILL_CONDITIONED], ids=["well-conditioned", "ill-conditioned"]
)
def test_shards_give_the_whole_logs_estimate_influences_and_replicates(table):
    model, data = fqe.Streamed(build_model(table), part_size=150), oracles.build_episodes(LOG)
    result = fqe.bootstrap(KEY, model, data, POLICY, HORIZON, 0.9, num_replicates=5)

    def compute_expected(weights):
        independent = TABLE if table is TABLE else TABLE[..., :2]
        return oracles.compute_linear_value(
            LOG, independent.astype(float), POLICY, HORIZON, 0.9, weights
        )

    weights = np.asarray(result.draws.draw_weights(120, np.arange(5)))
    assert result.estimate == pytest.approx(compute_expected(None), rel=1e-4)
    np.testing.assert_allclose(result.replicates, list(map(compute_expected, weights)), rtol=1e-4)
    gradient = [
        (compute_expected(1 + step) - compute_expected(1 - step)) / 2e-4
        for step in 1e-4 * np.eye(120)
    ]
    np.testing.assert_allclose(result.influence, gradient, atol=1e-3 * np.abs(gradient).max())
    assert 0.5 < result.diagnostics.effective_sample_size / data.num_transitions < 1.1


def test_shards_without_initial_states_add_only_their_transitions():
    data = oracles.build_episodes(LOG | {"from_start": LOG["episode"] == 7})
    fit = fqe.evaluate(fqe.Streamed(build_model(), part_size=150), data, POLICY, HORIZON, 0.9)
    state = data.observation[data.start[7]]
    np.testing.assert_allclose(fit.value, fit.q([state] * 2, [0, 1]) @ POLICY[state], rtol=1e-4)


def test_errors_name_invalid_features_and_settings():
    data, nan_table = oracles.build_episodes(LOG), TABLE.copy()
    nan_table[LOG["observation"][0], LOG["action"][0]] = np.nan
    with pytest.raises(ValueError, match=r"a feature is NaN or infinite in episode \d+, row"):
        fqe.evaluate(fqe.Streamed(build_model(nan_table), 150), data, POLICY, HORIZON)
    with pytest.raises(ValueError, match="outside jit"):
        jax.jit(lambda: fqe.evaluate(fqe.Streamed(build_model()), data, POLICY, HORIZON))()
    with pytest.raises(ValueError, match="needs no streaming"):
        fqe.Streamed(fqe.Tabular(4, 2))
    with pytest.raises(ValueError, match="part_size is 0"):
        fqe.Streamed(build_model(), 0)

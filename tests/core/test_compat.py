import os
import subprocess
import sys
from pathlib import Path

import jax
import pytest

import jaxfqe as fqe
from jaxfqe._core import compat
from tests import oracles

OPTIMIZED_BOOTSTRAPS = """
import jax, jax.numpy as jnp, numpy as np
import jaxfqe as fqe
from tests import oracles

log, policy = oracles.draw_log(0, 1500), oracles.draw_policy(0)
data = oracles.build_episodes(log)
table = np.random.default_rng(0).normal(size=(6, 3, 4)).astype("f4")
tabular = fqe.Tabular(6, 3, per_step=False)
linear = fqe.Linear(lambda state, action: jnp.asarray(table)[state, action], per_step=False)
for model, compute_expected in [
    (tabular, lambda w: oracles.compute_tabular_value(log, policy, 8, 0.9, w)),
    (linear, lambda w: oracles.compute_linear_value(log, table.astype(float), policy, 8, 0.9, w)),
]:
    result = fqe.bootstrap(jax.random.key(0), model, data, policy, 8, 0.9, num_replicates=40)
    weights = np.asarray(result.draws.draw_weights(1500, np.arange(40)))
    np.testing.assert_allclose(result.estimate, compute_expected(None), 1e-4)
    np.testing.assert_allclose(result.replicates, list(map(compute_expected, weights)), 1e-4)
"""


@pytest.mark.quick
def test_evaluate_works_when_xla_does_not_know_a_flag(monkeypatch, request):
    compat.get_unoptimized_options.cache_clear()
    request.addfinalizer(compat.get_unoptimized_options.cache_clear)
    monkeypatch.setitem(compat._UNOPTIMIZED_FLAGS, "xla_removed_flag", 0)
    # No other test has these sizes, so the program is compiled with the patched flags.
    log, policy = oracles.draw_log(0, num_states=7, num_actions=5), oracles.draw_policy(0, 7, 5)
    fit = fqe.evaluate(fqe.Tabular(7, 5), oracles.build_episodes(log), policy, 3)
    assert fit.value == pytest.approx(oracles.compute_tabular_value(log, policy, 3), 1e-5)
    if jax.default_backend() == "cpu":
        assert compat.get_unoptimized_options.cache_info().misses == 1
    assert compat.get_unoptimized_options() == {}


def test_bootstraps_match_the_oracles_with_default_xla_optimization():
    """The other tests disable LLVM's optimizer; see conftest.py."""
    environment, root = os.environ | {"XLA_FLAGS": ""}, Path(__file__).parents[2]
    command = [sys.executable, "-c", OPTIMIZED_BOOTSTRAPS]
    process = subprocess.run(command, cwd=root, env=environment, capture_output=True, text=True)
    assert process.returncode == 0, process.stderr

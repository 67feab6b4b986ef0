"""The training loop of the docs, which reports an interval at each update of its jitted scan."""

import re
import sys
from pathlib import Path
from types import SimpleNamespace

import gymnasium
import jax
import jax.numpy as jnp
import numpy as np
import pytest

from jaxfqe import envs

PAGE_TEXT = (Path(__file__).parents[3] / "docs" / "sources.md").read_text("utf-8")
LOOP_SOURCE = re.search(r"```py\n(import gymnax\n.*?)```", PAGE_TEXT, re.DOTALL)[1]


class FakeFrozenLake:
    """FrozenLake with gymnax's interface, for the JAX versions that gymnax does not support.

    Its time limit of 25 steps truncates many episodes.
    """

    def reset(self, key, params):
        return jnp.int32(0), (jnp.int32(0), jnp.int32(0))

    def step(self, key, state, action, params):
        offsets = jnp.array([[0, -1], [1, 0], [0, 1], [-1, 0]])
        offset = offsets[(action + jax.random.randint(key, (), -1, 2)) % 4]
        row, column = (jnp.array(divmod(state[0], 4)) + offset).clip(0, 3)
        cell, time_step = 4 * row + column, state[1] + 1
        terminated, truncated = jnp.isin(cell, jnp.array([5, 7, 11, 12, 15])), time_step == 25
        state = tuple(jnp.where(terminated | truncated, 0, field) for field in (cell, time_step))
        reward, info = (cell == 15).astype(float), {"final_observation": cell}
        return state[0], state, reward, terminated, truncated, info


@pytest.mark.parametrize("library", [pytest.param("gymnax", marks=pytest.mark.jax_library), "fake"])
def test_policy_improves_and_intervals_cover_the_exact_values(library, monkeypatch):
    if library == "gymnax":
        pytest.importorskip("gymnax")
    else:
        fake_gymnax = SimpleNamespace(make=lambda _: (FakeFrozenLake(), None))
        monkeypatch.setitem(sys.modules, "gymnax", fake_gymnax)
    exec(LOOP_SOURCE, namespace := {})

    mdp = envs.FiniteMDP.from_gymnasium(gymnasium.make("FrozenLake-v1"))
    policies, lows, highs = (np.asarray(namespace[name]) for name in ("policies", "lows", "highs"))
    expected = np.array([envs.exact_value(mdp, policy, discount=0.99) for policy in policies])
    assert expected[-1] > 10 * expected[0]
    # With 90% coverage, fewer than 12 of 20 intervals cover with probability 1 / 16,000.
    assert np.sum((lows <= expected) & (expected <= highs)) >= 12
    assert np.median((highs - lows) / expected) < 0.6

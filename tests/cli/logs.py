"""Logs whose policy values have references that are independent of the library."""

from pathlib import Path

import numpy as np
import pandas as pd

STATES, ACTIONS = ["mild", "severe"], ["treat", "wait"]
TARGET_POLICY = np.array([[0.0, 1.0], [1.0, 0.0]])  # wait if mild, treat if severe


def make_ward_log(row_count=900):
    """Sample geometric-length episodes. The action of `TARGET_POLICY` has mean reward 2."""
    rng = np.random.default_rng(0)
    terminated = np.append(rng.random(row_count - 1) < 0.3, True)
    patient = np.cumsum(terminated) - terminated
    state, action = rng.integers(2, size=(2, row_count))
    return pd.DataFrame(
        {
            "patient": [f"p{index:03}" for index in patient],
            "state": np.take(STATES, state),
            "action": np.take(ACTIONS, action),
            "reward": (2.0 * (state != action) + rng.normal(size=row_count)).round(3),
            "terminated": terminated,
            "propensity": 0.5,
            "p_treat": TARGET_POLICY[state, 0],
            "advice": np.take(ACTIONS, TARGET_POLICY.argmax(1)[state]),
            "hospital": patient // 5,
        }
    )


def write_ward_files():
    make_ward_log().to_csv("log.csv", index=False)
    Path("policy.csv").write_text("state,action\nmild,wait\nsevere,treat\n")


def compute_reference_value(policy, horizon=500, discount=1.0, log=None):
    """Evaluate `policy` [S, A] in the empirical model of the ward log, by backward recursion."""
    log = make_ward_log() if log is None else log
    state = log.state.map(STATES.index).to_numpy()
    pair = 2 * state + log.action.map(ACTIONS.index).to_numpy()
    values = np.zeros(2)
    for _ in range(horizon):
        returns = log.reward + discount * ~log.terminated * values[np.roll(state, -1)]
        values = ((np.bincount(pair, returns) / np.bincount(pair)).reshape(2, 2) * policy).sum(1)
    return values[state[~log.patient.duplicated()]].mean()


def make_continuous_log(column_count=2, stages=None, continuous=False, num_episodes=300):
    """Sample normal observations in episodes of `stages` steps, or of geometric length."""
    rng = np.random.default_rng(1)
    length = np.full(num_episodes, stages) if stages else rng.geometric(0.3, num_episodes)
    row_count = length.sum()
    log = {f"obs_{index}": rng.normal(size=row_count) for index in range(column_count)}
    action = rng.normal(size=row_count) if continuous else rng.integers(2, size=row_count)
    log |= {"action": action, "advice": 0 * action, "reward": rng.normal(size=row_count)}
    return pd.DataFrame(log | {"episode": np.repeat(np.arange(num_episodes), length)})


def make_regulator_log(num_episodes=200, horizon=10):
    """Simulate x' = x / 2 + u with cost x^2 + u^2, and return the exact value of u = -x / 4 too."""
    rng = np.random.default_rng(2)
    states, steps = [rng.normal(size=num_episodes)], []
    for step in range(horizon):
        x, u = states[-1], rng.normal(size=num_episodes)
        states.append(x / 2 + u)
        row = {"episode": range(num_episodes), "step": step, "obs": x, "next_obs": states[-1]}
        row |= {"action": u, "reward": -(x**2) - u**2}
        steps.append(pd.DataFrame(row | {"advice": -x / 4, "next_advice": -states[-1] / 4}))
    value = -np.mean(states[0] ** 2) * (1 + 1 / 16) * sum(16.0**-step for step in range(horizon))
    return pd.concat(steps), value

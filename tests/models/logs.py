"""Logs of episodes with equal lengths, whose shared sizes let tests share compiled programs."""

import numpy as np

import jaxfqe as fqe
from jaxfqe.policies import ActionDistribution
from jaxfqe.policies.columns import Columns

NUM_EPISODES, NUM_STEPS = 500, 3
SHAPE = NUM_EPISODES, NUM_STEPS


def build_log(observation, action, reward, terminated=True, **options):
    """Build K episodes of T steps from `action` [K, T] and `observation` [K, T + 1, ...]."""
    num_episodes, num_steps = action.shape
    rows = np.arange(action.size)
    before, after = (
        x.reshape(action.size, *x.shape[2:]) for x in (observation[:, :-1], observation[:, 1:])
    )
    return fqe.Episodes.from_transitions(
        episode=np.repeat(np.arange(num_episodes), num_steps),
        observation=before,
        action=action.ravel(),
        reward=reward.ravel(),
        next_observation=after,
        terminated=(rows % num_steps == num_steps - 1) & terminated,
        propensity=np.full(action.size, 0.5),
        **options,
    )


def draw_trial(seed=0, shape=SHAPE):
    """Return independent binary states [K, T + 1] and actions [K, T], and normal noise [K, T]."""
    rng = np.random.default_rng(seed)
    state = rng.integers(2, size=(shape[0], shape[1] + 1))
    return state, rng.integers(2, size=shape), rng.normal(size=shape)


def shift_steps(values, lag=1):
    """Return the `values` [K, T] of `lag` steps earlier, with 0 before the first step."""
    return np.pad(values, ((0, 0), (lag, 0)))[:, :-lag]


def build_column_policy(data, probabilities):
    """Return the policy that a table's columns give, with the same `probabilities` in each row."""
    distribution = ActionDistribution(np.tile(np.float32(probabilities), (len(data.reward), 1)))
    return Columns.from_distributions(data, distribution, distribution, ~data.terminated)

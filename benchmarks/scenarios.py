"""Simulated logs that break the assumptions of a model, by defects of adjustable strength."""

from __future__ import annotations

from collections.abc import Callable
from typing import Literal, NamedTuple

import numpy as np
from numpy import ndarray as Array
from numpy.random import Generator

NUM_STATES = 3

type Columns = dict[str, Array]  # the arguments of `Episodes.from_padded`
# From a generator, a number of episodes, the target's probability of action 1 (None for the
# behavior policy) and the strength of the defect, which is 0 for none.
type Simulator = Callable[[Generator, int, float | None, float], Columns]


class Scenario(NamedTuple):
    simulate: Simulator
    num_episodes: int
    horizon: int | None
    # Who must cover: "healthy" and "default" both modes, "repairable" `Auto`. Others must warn.
    expectation: Literal["healthy", "default", "repairable", "detectable"]
    target_probability: float = 0.8


def stack_steps(steps: list[tuple[Array, ...]]) -> Columns:
    names = "valid", "observation", "action", "reward", "next_observation", "terminated"
    columns = (np.stack(column, 1) for column in zip(*steps, strict=True))
    return dict(zip(names, columns, strict=True))


def make_discrete_simulator(defect: str = "", num_steps: int = 10) -> Simulator:
    """A random walk over three states, which action 1 moves toward higher rewards."""

    def simulate(rng: Generator, size: int, target: float | None, strength: float) -> Columns:
        position, is_loyal = np.linspace(0, 1, size), rng.random(size) < 0.5
        behavior = np.where(position < 0.5, 0.1, 0.9) if defect == "drift" else 0.5
        length = rng.integers(8, 13, size) if defect == "variable-length" else num_steps
        user_effect = rng.normal(0, 0.4, size // 5 + 1).repeat(5)[:size]
        state, valid = np.zeros(size, int), np.ones(size, bool)
        actions, steps = [np.zeros(size)] * 2, []
        for step in range(num_steps):
            action = (rng.random(size) < (target or behavior)).astype(int)
            move = (rng.random(size) < 0.2 + 0.3 * action).astype(int) - (rng.random(size) < 0.2)
            next_state, reward = (
                (state + move).clip(0, NUM_STATES - 1),
                1 + 0.5 * state + 0.3 * action,
            )
            terminated = np.zeros(size, bool)
            match defect:
                case "fixed-length" | "variable-length":
                    terminated |= step == length - 1
                case "hidden-type":
                    hazard = np.where(is_loyal, 0.02, 0.3 + 0.2 * action)
                    common_hazard = 0.16 + 0.1 * action
                    terminated = rng.random(size) < common_hazard + strength * (
                        hazard - common_hazard
                    )
                case "fading-reward":
                    reward *= 0.75 ** (strength * step)
                case "late-effect":
                    reward += strength * action * (1 - 2 * (step < 5))
                case "delayed-cost":
                    reward -= strength * actions[-1]
                case "two-step-delay":
                    reward -= 0.5 * strength * actions[-2]
                case "cumulative-cost":
                    reward -= 0.15 * strength * sum(actions)
                case "drift":
                    reward += 0.3 * strength * (position - 0.5)
                case "repeat-users":
                    reward += strength * user_effect
                case "reward-offset":
                    reward += 1e5 * strength
            steps.append((valid, state, action, rng.normal(reward), next_state, terminated))
            state, valid, actions = next_state, valid & ~terminated, [*actions, action]
        return stack_steps(steps)

    return simulate


def make_confounded_simulator(
    compute_risk: Callable[[Array], Array], num_columns: int, num_steps: int = 1
) -> Simulator:
    """High-risk observations are mostly treated and earn less. All of the risk is logged."""

    def simulate(rng: Generator, size: int, target: float | None, strength: float) -> Columns:
        observation, steps = rng.normal(size=(size, num_columns)), []
        for step in range(num_steps):
            risk = compute_risk(observation)
            action = (rng.random(size) < (target or 0.15 + 0.7 * risk)).astype(int)
            reward = rng.normal(0.3 * action - 2 * strength * risk + 0.5 * observation[:, 1])
            next_observation = 0.7 * observation + 0.7 * rng.normal(size=observation.shape)
            next_observation[:, 0] -= 0.2 * (action - 0.5)
            terminated = np.full(size, step == num_steps - 1)
            steps.append(
                (np.ones(size, bool), observation, action, reward, next_observation, terminated)
            )
            observation = next_observation
        return stack_steps(steps)

    return simulate


def make_binary_reward_simulator(success_rate: float) -> Simulator:
    def simulate(rng: Generator, size: int, target: float | None, strength: float) -> Columns:
        state, ones = rng.integers(NUM_STATES, size=size), np.ones(size, bool)
        reward = (rng.random(size) < success_rate).astype(float)
        return stack_steps([(ones, state, rng.integers(2, size=size), reward, state, ones)])

    return simulate


def make_walk(defect: str, expectation: str, num_episodes: int = 1000) -> Scenario:
    return Scenario(make_discrete_simulator(defect), num_episodes, 10, expectation)


def make_trial(
    compute_risk: Callable[[Array], Array],
    num_columns: int,
    num_episodes: int,
    num_steps: int = 1,
    expectation: str = "repairable",
) -> Scenario:
    simulate = make_confounded_simulator(compute_risk, num_columns, num_steps)
    return Scenario(simulate, num_episodes, num_steps, expectation, 1.0)


def compute_constant_risk(x: Array) -> Array:
    return np.full(len(x), 0.5)


# The thresholds of the checks and of `Auto` were set on these.
DEVELOPMENT_SCENARIOS = {
    "markov": make_walk("", "healthy"),
    "randomized": make_trial(compute_constant_risk, 8, 500, 1, "healthy"),
    "fixed-length": make_walk("fixed-length", "default"),
    "variable-length": Scenario(
        make_discrete_simulator("variable-length", 12), 1000, None, "default"
    ),
    "fading-reward": make_walk("fading-reward", "default"),
    "reward-offset": make_walk("reward-offset", "default", 5000),
    "delayed-cost": make_walk("delayed-cost", "repairable"),
    "cumulative-cost": make_walk("cumulative-cost", "repairable"),
    "hidden-type": make_walk("hidden-type", "repairable"),
    "drift": make_walk("drift", "detectable")._replace(target_probability=1.0),
    "rare-reward": Scenario(make_binary_reward_simulator(0.001), 1000, 1, "detectable", 1.0),
    "rare-failure": Scenario(make_binary_reward_simulator(0.98), 100, 1, "detectable", 1.0),
    "threshold": make_trial(lambda x: x[:, 0] > 0.5, 8, 500),
    "threshold-large": make_trial(lambda x: x[:, 0] > 0.5, 2, 10_000, 3),
    "interaction": make_trial(lambda x: (x[:, :2] > 0).all(1), 8, 500),
    "oblique": make_trial(lambda x: x.sum(1) > 0.5, 2, 5000),
    "ring": make_trial(lambda x: (x[:, :2] ** 2).sum(1) > 1.5, 5, 2000),
    "two-step-delay": make_walk("two-step-delay", "repairable"),
    "logistic": make_trial(lambda x: 1 / (1 + np.exp(1 - 2 * x[:, :3].sum(1))), 6, 2000),
}
HELD_OUT_SCENARIOS = {
    "randomized-wide": make_trial(compute_constant_risk, 40, 500, 1, "healthy"),
    "randomized-steps": make_trial(compute_constant_risk, 4, 500, 3, "healthy"),
    "late-effect": make_walk("late-effect", "default"),
    "repeat-users": make_walk("repeat-users", "detectable"),
    "exclusive-or": make_trial(lambda x: (x[:, 0] > 0.3) ^ (x[:, 2] > -0.3), 6, 1000),
}
SCENARIOS = DEVELOPMENT_SCENARIOS | HELD_OUT_SCENARIOS

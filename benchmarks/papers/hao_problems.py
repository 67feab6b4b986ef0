"""The problems of Hao et al. (2021), C.1. The paper states neither slips nor horizons."""

from __future__ import annotations

from typing import Any, NamedTuple

import numpy as np

import jaxfqe as fqe
from benchmarks.workloads import get_gymnasium_id
from jaxfqe import envs

HORIZON, LEVEL = 100, 0.9


class SolvedMDP(NamedTuple):
    """A finite MDP with its optimal Q. The optimal policy is the target policy."""

    env: envs.FiniteMDP
    q: np.ndarray

    @classmethod
    def from_env(cls, env: envs.FiniteMDP) -> SolvedMDP:
        return cls(env, envs.optimal_q(env, HORIZON))

    def get_greedy_policy(self, epsilon: float = 0.0) -> np.ndarray:
        return envs.epsilon_greedy(self.q, epsilon)

    def build_model(self, **options: Any) -> fqe.Tabular:
        return fqe.Tabular.for_env(self.env, **options)

    def build_problem(
        self, behavior_policies: dict[str, Any], models: dict[str, Any]
    ) -> fqe.Problem:
        targets = {"optimal": self.get_greedy_policy()}
        return fqe.Problem(self.env, behavior_policies, targets, [HORIZON], models)


def build_cliff() -> SolvedMDP:
    """With this slip the optimal value, -20.24, lies within the interval of the paper's table."""
    return SolvedMDP.from_env(envs.cliff(slip=0.15))


def build_taxi(slip: float = 0.1) -> SolvedMDP:
    """Build Gymnasium's Taxi, in which a uniform action replaces the policy's at rate `slip`."""
    env = envs.FiniteMDP.from_gymnasium(get_gymnasium_id("Taxi-"))
    num_actions = env.num_actions
    action_noise = (1 - slip) * np.eye(num_actions) + slip / num_actions
    probability = action_noise[None, :, :, None] * env.probability[:, None]
    outcomes = {
        name: getattr(env, name).reshape(env.num_states, 1, -1)
        for name in ("next_state", "reward", "terminated")
    }
    probability = probability.reshape(env.num_states, num_actions, -1)
    return SolvedMDP.from_env(
        envs.FiniteMDP.from_outcomes(probability=probability, initial=env.initial, **outcomes)
    )

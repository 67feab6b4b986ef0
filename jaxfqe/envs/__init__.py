"""Simulators, logs sampled from them, and their exact values."""

from jaxfqe.envs.base import Env, Step
from jaxfqe.envs.collection import collect
from jaxfqe.envs.exact import exact_q, exact_value, optimal_policy, optimal_q, optimal_schedule
from jaxfqe.envs.finite import FiniteMDP
from jaxfqe.envs.grid import Gridworld, cliff, gridworld
from jaxfqe.envs.linear_quadratic import LinearQuadratic
from jaxfqe.envs.mountain_car import MountainCar
from jaxfqe.envs.rollouts import MonteCarloValue, monte_carlo_value, rollout
from jaxfqe.envs.sepsis import icu_sepsis
from jaxfqe.envs.spline import SplineMDP
from jaxfqe.envs.synthetic import linear_mdp, random_mdp
from jaxfqe.envs.tabulate import epsilon_greedy, softmax

__all__ = [
    "Env",
    "FiniteMDP",
    "Gridworld",
    "LinearQuadratic",
    "MonteCarloValue",
    "MountainCar",
    "SplineMDP",
    "Step",
    "cliff",
    "collect",
    "epsilon_greedy",
    "exact_q",
    "exact_value",
    "gridworld",
    "icu_sepsis",
    "linear_mdp",
    "monte_carlo_value",
    "optimal_policy",
    "optimal_q",
    "optimal_schedule",
    "random_mdp",
    "rollout",
    "softmax",
]

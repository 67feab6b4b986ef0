"""A problem with a closed-form value, for the neural and regressor models."""

import numpy as np

import jaxfqe as fqe
from jaxfqe import envs

ENV = envs.LinearQuadratic(noise=0.0)


def build_quadratic_log(observe=lambda state: state):
    """Return one-step episodes of `ENV`, and four initial states with its initial covariance."""
    rng = np.random.default_rng(0)
    state, action = rng.normal(size=(500, 2)), 1.5 * rng.normal(size=(500, 1))
    data = fqe.Episodes.from_transitions(
        episode=np.arange(500),
        observation=observe(state),
        action=action,
        reward=-(state**2).sum(1) - 0.5 * action[:, 0] ** 2,
        next_observation=observe(state @ ENV.dynamics.T + action @ ENV.control.T),
        terminated=np.zeros(500, bool),
    )
    return data, observe(2**0.5 * np.vstack([np.eye(2), -np.eye(2)]))

"""Support diagnostics, on logs whose fractions have a closed form."""

import jax
import numpy as np
import pytest

import jaxfqe as fqe
from jaxfqe.inference.fitting import build_task
from jaxfqe.models.support import estimate_support_from_counts, estimate_support_from_neighbors
from jaxfqe.models.transitions import build_transition_batch
from jaxfqe.policies import Deterministic

pytestmark = pytest.mark.quick


def build_arguments(observation, action, policy, horizon=None):
    """Return the batch, weights and horizon of episodes that terminate after two steps."""
    rows = np.arange(len(action))
    data = fqe.Episodes.from_transitions(
        episode=rows // 2,
        observation=observation,
        action=action,
        reward=np.ones(len(rows)),
        next_observation=np.roll(observation, -1, 0),
        terminated=rows % 2 == 1,
    )
    task = build_task(data, policy, horizon, 1.0, None)[0]
    return build_transition_batch(task, None)[0], task.weights, horizon


@pytest.mark.parametrize("one_hot", [False, True])
def test_counts_give_the_exact_fractions(one_hot):
    # Action 1 is taken twice in state 0, and never in state 1.
    state, action = np.tile([0, 1], 10), np.isin(np.arange(20), [0, 2]).astype(int)
    observation = np.eye(2, dtype="f4")[state] if one_hot else state
    batch, weights, _ = build_arguments(observation, action, lambda _: np.array([0.75, 0.25]))
    assert estimate_support_from_counts(batch, weights, None) == pytest.approx((0.125, 0.25))
    assert jax.jit(estimate_support_from_counts)(batch, weights, None) == pytest.approx(
        (0.125, 0.25)
    )
    assert estimate_support_from_counts(batch, weights, 1) == pytest.approx((0, 0.25))
    assert estimate_support_from_counts(batch, 3 * weights, None) == pytest.approx((0.125, 0.125))


def test_per_step_counts_separate_the_time_steps():
    step = np.tile([0, 1], 10)
    arguments = build_arguments(np.zeros(20, int), step, np.array([0]))
    assert estimate_support_from_counts(*arguments) == (0, 0)
    assert estimate_support_from_counts(*arguments, per_step=True) == pytest.approx((0.5, 0.5))


def test_neighbors_detect_an_action_that_is_logged_only_in_another_region():
    position = np.random.default_rng(0).uniform(-1, 1, 4000).astype("f4")
    action = (position > 0).astype(int)
    assert estimate_support_from_neighbors(
        *build_arguments(position, action, Deterministic(lambda x: (x > 0).astype(int)))
    ) == (0, 0)
    arguments = build_arguments(position, action, lambda _: np.array([0.0, 1.0]))
    assert estimate_support_from_counts(*arguments) == (0, 0)
    assert estimate_support_from_neighbors(*arguments).unsupported_fraction == pytest.approx(
        0.475, abs=0.1
    )


def test_neighbors_detect_a_continuous_action_outside_the_logged_range():
    position, noise = np.random.default_rng(0).uniform(-1, 1, (2, 4000)).astype("f4")
    action = 5 * position + noise
    assert estimate_support_from_neighbors(
        *build_arguments(position, action, Deterministic(lambda x: 5 * x))
    ) == (0, 0)
    assert (
        estimate_support_from_neighbors(
            *build_arguments(position, action, Deterministic(lambda x: -5 * x))
        ).unsupported_fraction
        > 0.7
    )

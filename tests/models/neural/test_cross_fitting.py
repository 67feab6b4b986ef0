"""Cross-fitting and sample weights, against weighted least squares in NumPy."""

import jax
import numpy as np
import pytest

import jaxfqe as fqe
from jaxfqe.models.neural.cross_fitting import assign_folds
from tests import oracles

LOG = oracles.draw_log(3, num_episodes=120, num_states=40, num_actions=2, max_length=6)
DATA, STATES = oracles.build_episodes(LOG), np.arange(40)
POLICY = np.stack([STATES % 3 / 2, 1 - STATES % 3 / 2], 1)


def compute_value(features, weights):
    """Run three steps of FQE on `features` [S, A, d], with a ridge of 1."""
    state, action = DATA.observation, DATA.action
    sample_weight = np.sqrt(2 * POLICY[state, action]).clip(0.02, 1)
    logged_features, policy_features = (
        features[state, action],
        (POLICY[..., None] * features).sum(1),
    )
    weighted = logged_features.T * sample_weight * weights[DATA.episode]
    scale = 1 / np.linalg.norm(logged_features, axis=0)
    gram = (weighted @ logged_features + np.eye(len(scale))) * np.outer(scale, scale)
    values = np.zeros(40)
    for _ in range(3):
        targets = DATA.reward + np.where(DATA.terminated, 0, values[DATA.next_observation % 40])
        values = policy_features @ (scale * np.linalg.solve(gram, scale * (weighted @ targets)))
    return np.average(values[state[DATA.start]], weights=weights)


def test_each_fit_has_a_first_order_correction_toward_its_held_out_fold():
    fit = fqe.evaluate(fqe.Neural((16,), per_step=False), DATA, POLICY, 3)
    states, actions = np.indices((40, 2)).reshape(2, -1)
    tables = jax.vmap(lambda layer: jax.vmap(layer)(states, actions))(fit.q.members.features)
    folds = np.asarray(assign_folds(np.ones(120), DATA.length))
    values, corrections = [], []
    for table, is_training in zip(
        np.asarray(tables, float).reshape(2, 40, 2, -1), folds, strict=True
    ):
        direction = np.where(is_training, -1, 1)
        upper, lower = (compute_value(table, 1 + step * direction) for step in (1e-4, -1e-4))
        values.append((upper + lower) / 2)
        corrections.append((upper - lower) / 2e-4)
    assert fit.q.correction == pytest.approx(np.mean(corrections), abs=1e-3)
    assert fit.value == pytest.approx(np.mean(values) + np.mean(corrections), abs=1e-3)
    initial_states = DATA.observation[DATA.start]
    q = np.asarray(fit(states, actions)).reshape(40, 2)
    assert (POLICY * q).sum(1)[initial_states].mean() == pytest.approx(fit.value, abs=1e-3)


@pytest.mark.quick
@pytest.mark.parametrize("period", [1, 2, 3, 7])
def test_folds_are_balanced_in_every_residue_class_of_a_periodic_log(period):
    folds = np.asarray(assign_folds(np.ones(420), np.ones(420, int)))
    assert (folds.sum(0) == 1).all()
    np.testing.assert_allclose(folds[0].reshape(-1, period).mean(0), 0.5, atol=0.1)


@pytest.mark.parametrize("length", [[50], [1000, 5, 5, 5]])
def test_both_networks_train_on_all_episodes_if_folds_would_be_unbalanced(length):
    assert assign_folds(np.ones(len(length)), np.array(length)).all()

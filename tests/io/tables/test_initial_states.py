"""Subjects who are censored at their first visit are initial states without a transition."""

import jax
import numpy as np
import pandas as pd
import pytest

import jaxfqe as fqe
from jaxfqe import features

NUM_SUBJECTS = 240
IS_FRAIL = np.arange(NUM_SUBJECTS) % 4 < 2
OUTCOMES = np.where(IS_FRAIL, 2.0, 10.0)
MODELS = {
    "tabular": fqe.Tabular(2, 2, per_step=True),
    "linear": fqe.Linear(features.Polynomial(1), per_step=False),
    "sieve": fqe.Sieve(),
    "auto": fqe.Auto(),
    "doubly robust": fqe.DoublyRobust(fqe.Tabular(2, 2, per_step=True)),
}


def treat(observation):
    return np.array([0.0, 1.0])


def read_cohort(num_visits=2, state_type=int):
    """Half of the subjects are frail, and two thirds of those are censored at once."""
    rows = []
    for subject, (is_frail, outcome) in enumerate(zip(IS_FRAIL, OUTCOMES, strict=True)):
        state, action = state_type(is_frail) + state_type(0.5), subject // 12 % 2
        if is_frail and subject % 3 != 1:
            rows.append((subject, state, None, None, 1, None))
        else:
            rows += [(subject, state, action, 0, 0, 0.5)] * (num_visits - 1)
            rows.append((subject, state, action, outcome, 0, 0.5))
    columns = ["id", "state", "action", "reward", "censored", "propensity"]
    frame = pd.DataFrame(rows, columns=columns).assign(target=1)
    return fqe.io.read_log(frame, paid="each_step")


@pytest.mark.parametrize("name", MODELS)
def test_value_and_replicates_average_over_all_subjects(name):
    num_visits = 1 if name == "linear" else 2
    data = read_cohort(num_visits, float if name in ("linear", "sieve") else int).episodes
    assert (data.num_episodes, np.count_nonzero(data.length)) == (NUM_SUBJECTS, 160)
    result = fqe.bootstrap(
        jax.random.key(0), MODELS[name], data, treat, horizon=2, num_replicates=32
    )
    assert result.estimate == pytest.approx(6, abs=1e-3)
    # The outcome is a function of the state, so a replicate is its weighted mean.
    weights = np.asarray(result.draws.draw_weights(NUM_SUBJECTS, np.arange(32, dtype=np.int32)))
    np.testing.assert_allclose(result.replicates, weights @ OUTCOMES / weights.sum(1), atol=1e-3)


def test_initial_states_survive_selection_storage_and_jit(tmp_path):
    log, model = read_cohort(), MODELS["tabular"]
    data = log.episodes

    def evaluate(data, policy=treat):
        return fqe.evaluate(model, data, policy, horizon=2).value

    assert evaluate(data, log.policy("target")) == pytest.approx(6)
    assert log.per_episode("id").tolist() == list(range(NUM_SUBJECTS))
    episodes = np.array([0, 0, 4, 10, 1, 7, 2])
    assert evaluate(data.select(episodes)) == pytest.approx(OUTCOMES[episodes].mean())
    fqe.save(tmp_path / "log.fqe", data)
    assert evaluate(fqe.load(tmp_path / "log.fqe")) == pytest.approx(6)
    assert jax.jit(evaluate)(data.pad_episodes(256)) == pytest.approx(6)
    transitions = data.split_into_transitions()
    assert (transitions.num_episodes, transitions.from_start.sum()) == (400, NUM_SUBJECTS)

"""Cohort studies: censoring, drop-outs and missing covariates."""

import numpy as np
import pandas as pd
import pytest

import jaxfqe as fqe
from tests.io.tables.logs import join_notes, list_transitions, make_clinic_frame

SUBJECTS = {"treatment": [1, 1, 1, 0, 0], "outcome": [0, 1, 0, 1, 0], "censored": [1, 0, 0, 0, 0]}


@pytest.mark.parametrize(
    "extra",
    [{}, {"id": range(5)}, {"id": range(5), "terminal": [1] * 5}, {"id": range(5), "t": [0] * 5}],
)
def test_censoring_does_not_chain_subjects(extra):
    data = fqe.read(SUBJECTS | extra)
    assert data.max_length == 1
    assert fqe.evaluate(fqe.Tabular(1, 1), *fqe.io.as_logged(data)).value == pytest.approx(0.5)


@pytest.mark.parametrize("flag", ["timeout", "done"])
def test_unique_ids_are_subjects_with_any_flag(flag):
    frame = pd.DataFrame(SUBJECTS).rename(columns={"censored": flag}).assign(id=range(5))
    assert fqe.read(frame).max_length == 1


def test_unique_ids_with_states_and_terminal_flags_are_ambiguous():
    frame = make_clinic_frame()[["state", "action", "reward", "terminated"]].assign(id=range(6))
    with pytest.raises(ValueError, match="'id' may identify subjects or steps"):
        fqe.read(frame)
    assert fqe.read(frame, episode=False).length.tolist() == [3, 1, 1]


def test_censored_cohort_without_ids_is_split_by_its_visits():
    frame = pd.DataFrame(SUBJECTS).assign(visit=[0, 1, 0, 0, 1], censored=[0, 1, 0, 0, 0])
    data = fqe.read(frame)
    assert data.length.tolist() == [1, 1, 2]
    assert data.terminated[data.last].tolist() == [False, True, True]


@pytest.mark.parametrize("has_next_state", [False, True])
def test_only_a_censored_row_may_lack_its_outcome(has_next_state):
    frame = make_clinic_frame().drop(columns=["terminated"] + ["next_state"] * (not has_next_state))
    frame = frame.assign(censored=[0, 0, 0, 0, 0, 1], reward=[1, 2, 3, 4, 5, None])
    data = fqe.read(frame)
    assert data.reward.tolist() == [1, 2, 3, 4, 5]
    assert list_transitions(data)[-1] == ("cy", "mild", "treat", 5, "mild")
    with pytest.raises(ValueError, match=r"row 5, column 'reward' is empty.* column 'censored'"):
        fqe.read(frame.assign(censored=0))


@pytest.mark.parametrize(
    ("content", "layout"),
    [
        ("id,treatment,outcome\n1,0,\n1,1,8\n2,0,\n2,0,\n3,1,\n3,1,4", {}),
        ("id,treatment,outcome\n1,0,8\n1,1,8\n2,0,\n2,0,\n3,1,4\n3,1,4", {"paid": "once"}),
        ("id,A1,A2,outcome\n1,0,1,8\n2,0,0,\n3,1,1,4", {"action": "A"}),
    ],
)
def test_episode_without_the_final_outcome_is_censored(content, layout, read_csv):
    data = read_csv(content, **layout)
    assert data.reward.tolist() == [0, 8, 0, 0, 4]
    assert data.terminated[data.last].tolist() == [True, False, True]
    assert "without its outcome is censored" in join_notes(data)
    with pytest.raises(ValueError, match="column 'outcome' is empty"):
        read_csv(content, ends="terminated", **layout)


@pytest.mark.parametrize("states", [["a", "b"], [3, 7]])
def test_missing_state_is_a_state_of_its_own(states):
    first, second = states
    table = {"id": [1, 1, 1], "state": [first, None, second], "action": [0] * 3, "reward": [1] * 3}
    data = fqe.read(table)
    assert data.labels.states.tolist() == [str(first), str(second), "(missing)"]
    assert data.observation.tolist() == [0, 2, 1]
    assert data.next_observation[:2].tolist() == [2, 1]
    assert "Kept 1 missing value as missing: 1 in 'state'" in join_notes(data)


def test_missing_code_is_a_component_of_the_state(read_csv):
    data = read_csv("ward,bed,a,r\nx,1,0,0\nx,,0,0\nNA,2,0,0", observation=["ward", "bed"])
    labels = data.labels.states[data.observation].tolist()
    assert labels == ["x | 1", "x | (missing)", "(missing) | 2"]


@pytest.mark.quick
@pytest.mark.parametrize("has_next_columns", [False, True])
def test_missing_measurement_gets_the_median_and_an_indicator(has_next_columns):
    frame = pd.DataFrame({"hr": [60.5, None, 80, 70], "sex": ["f", "f", None, "m"], "age": 40})
    if has_next_columns:
        frame = frame.join(frame.shift(-1).add_prefix("next_"))
    frame = frame.assign(id=1, action=0, reward=1, done=[0, 0, 0, 1])
    data = fqe.read(frame, observation=["hr", "sex", "age"])
    assert data.observation.tolist() == [
        [60.5, 1, 0, 40, 0, 0],
        [70, 1, 0, 40, 1, 0],
        [80, 0, 0, 40, 0, 1],
        [70, 0, 1, 40, 0, 0],
    ]
    np.testing.assert_array_equal(data.next_observation[:-1], data.observation[1:])
    assert "1 in 'hr', 1 in 'sex'" in join_notes(data)


def test_blank_state_after_termination_is_not_missing(read_csv):
    data = read_csv("id,state,action,reward,next_state,done\n1,a,x,1,b,0\n1,b,x,1,,1")
    assert data.labels.states.tolist() == ["a", "b"]
    assert "missing" not in join_notes(data)

"""Target policies from files and from columns of the log."""

import json
import re

import numpy as np
import pandas as pd
import pytest

import jaxfqe as fqe
from jaxfqe.policies import PolicyInputs
from tests.io.tables.logs import make_clinic_frame, sample_columns

# The clinic's states are dead, mild, sévère and well; its actions are treat and wait.
STOCHASTIC, DETERMINISTIC = [[0.25, 0.75], [1, 0]], [[0, 1], [1, 0]]
MATRIX = np.array([[0.2, 0.3, 0.5], [1, 0, 0], [0, 0.5, 0.5]])


@pytest.fixture(scope="module")
def labeled_data():
    return fqe.read(make_clinic_frame())


@pytest.fixture(scope="module")
def unlabeled_data():
    return fqe.read({"state": [0, 1, 2], "action": [0, 1, 2], "reward": [0, 0, 0]})


@pytest.mark.quick
@pytest.mark.parametrize(
    ("content", "expected"),
    [
        ("state,action\nsévère,treat\nmild,wait\nunknown,wait", DETERMINISTIC),
        ("Severity;Advice\nMILD;Wait\nsévère;treat", DETERMINISTIC),
        (",state,best action\n0,mild,wait\n1,sévère,treat", DETERMINISTIC),
        ("state,wait,treat\nmild,0.75,0.25\nsévère,,1\ndead,0,0", STOCHASTIC),
        (",treat,wait\nmild,0.25,0.75\nsévère,1,0", STOCHASTIC),
        ("treat,wait,severity\n0.25,0.75,mild\n1,0,sévère", STOCHASTIC),
        ("state;P(wait);P(treat);note\nmild;0,75;0,25;x\nsévère;0;1;y", STOCHASTIC),
        ("state,p_treat\nmild,0.25\nsévère,1", STOCHASTIC),
        ("state,action,prob\nmild,wait,0.75\nsévère,treat,1\nmild,treat,0.25", STOCHASTIC),
        ("treat,wait\n0.25,0.75", [[0.25, 0.75]] * 2),
        ("action,probability\nwait,0.75\ntreat,0.25", [[0.25, 0.75]] * 2),
    ],
)
def test_file_with_labeled_states_and_actions(content, expected, labeled_data, write_file):
    np.testing.assert_allclose(fqe.io.read_policy(write_file(content), labeled_data)[1:3], expected)


@pytest.mark.parametrize(
    ("rules", "expected"),
    [
        ({"mild": "wait", "sévère": "treat"}, DETERMINISTIC),
        ({"mild": {"wait": 0.75, "treat": 0.25}, "sévère": {"treat": 1}}, STOCHASTIC),
        ({"state": ["mild", "sévère"], "action": ["wait", "treat"]}, DETERMINISTIC),
    ],
)
def test_mapping_and_its_json_file(rules, expected, labeled_data, write_file):
    for source in (rules, write_file(json.dumps(rules), "policy.json")):
        np.testing.assert_allclose(fqe.io.read_policy(source, labeled_data)[1:3], expected)


@pytest.mark.parametrize("table", [MATRIX, np.array([2, 0, 1])])
@pytest.mark.parametrize(
    ("name", "write"),
    [
        ("p.npy", np.save),
        ("p.npz", np.savez),
        ("p.txt", np.savetxt),
        ("p.csv", lambda path, table: np.savetxt(path, table, "%g", ",")),
        ("p.csv", lambda path, table: pd.DataFrame(table).to_csv(path)),
        ("p.csv", lambda path, table: pd.DataFrame(table).to_csv(path, header=False)),
        ("p.parquet", lambda path, table: pd.DataFrame(table).rename(columns=str).to_parquet(path)),
        ("p.json", lambda path, table: path.write_text(json.dumps(table.tolist()))),
    ],
)
def test_table_without_header_is_indexed_from_zero(name, write, table, unlabeled_data, tmp_path):
    write(tmp_path / name, table)
    expected = table if table.ndim == 2 else np.eye(3)[table]
    np.testing.assert_allclose(
        fqe.io.read_policy(tmp_path / name, unlabeled_data), expected, atol=1e-7
    )


def test_numeric_header_is_not_read_as_a_rule(unlabeled_data, write_file):
    table = fqe.io.read_policy(write_file(pd.DataFrame(MATRIX).to_csv(index=False)), unlabeled_data)
    np.testing.assert_allclose(table, MATRIX, atol=1e-7)
    with pytest.raises(ValueError, match="may be a header or the rule for state 0"):
        fqe.io.read_policy(write_file("0\n1\n1\n2"), unlabeled_data)


def test_states_of_several_columns(write_file):
    frame = pd.DataFrame({"ward": ["b", "a", "b"], "bed": [1, 2, 1], "action": [0, 1, 1]})
    data = fqe.read(frame.assign(reward=1), observation=["ward", "bed"])
    path = write_file("bed,ward,action\n1.0,b,0\n2.0,a,1")
    table = fqe.io.read_policy(path, data, observation=["ward", "bed"])
    assert table[data.observation].tolist() == [[1, 0], [0, 1], [1, 0]]


@pytest.mark.parametrize(
    ("content", "message"),
    [
        ("state,action\nmild,wait", "no rule for 1 state of the log, 'sévère'"),
        ("state,action\nmild,wiat\nsévère,treat", "row 2, column 'action' is 'wiat', which is"),
        ("state,action\nmild,wait\nsévère,treat\nmild,treat", "rows 2 and 4 are both for state"),
        (
            "state,wait,treat\nmild,0.7,0.2\nsévère,0,1",
            "but in row 2 of 'wait' and 'treat' they sum",
        ),
        ("state,wait,treat\nmild,70,30\nsévère,0,1", "row 2, column 'wait' is '70'"),
        ("state,p0,p1\nmild,1,0\nsévère,0,1", "the action of column 'p0'"),
        ("0.5,0.5\n0.5,0.5", "the action of column 'p_0'"),
    ],
)
def test_invalid_policy_is_reported(content, message, labeled_data, write_file):
    with pytest.raises(ValueError, match=re.escape(message)):
        fqe.io.read_policy(write_file(content), labeled_data)


@pytest.mark.parametrize("column", ["state", "action"])
def test_one_based_ids_are_not_read_as_zero_based(column):
    table = {"state": [0, 1, 2], "action": [0, 1, 2], "reward": [0, 0, 0]} | {column: [1, 2, 3]}
    with pytest.raises(ValueError, match="1, 2 and 3"):
        fqe.io.read_policy(MATRIX, fqe.read(table))


def get_probabilities(policy, inputs):
    distribution, _ = policy.choose(inputs)
    if distribution.action is None:
        return np.asarray(distribution.probability)
    return np.eye(2)[distribution.action[:, 0]]


def make_state_inputs(*states):
    return PolicyInputs(np.array(states), str)


@pytest.mark.parametrize(
    ("columns", "expected"),
    [("p_*", STOCHASTIC), ("p_wait", STOCHASTIC), ("advice", DETERMINISTIC)],
)
def test_policy_columns_are_defined_at_rows_and_at_states(columns, expected):
    frame = make_clinic_frame()[::-1]
    is_mild = frame.state == "mild"
    frame = frame.assign(p_wait=0.75 * is_mild, p_treat=1 - 0.75 * is_mild)
    log = fqe.io.read_log(frame.assign(advice=np.where(is_mild, "wait", "treat")))
    data, policy, expected = log.episodes, log.policy(columns), np.array(expected)
    np.testing.assert_allclose(get_probabilities(policy, make_state_inputs(1, 2)), expected)
    current = get_probabilities(policy, PolicyInputs.from_observations(data, np.arange(6)))
    np.testing.assert_allclose(current, expected[data.observation - 1])
    at_next = get_probabilities(policy, PolicyInputs.from_next_observations(data))[~data.terminated]
    np.testing.assert_allclose(at_next, expected[data.next_observation[~data.terminated] - 1])
    np.testing.assert_allclose(get_probabilities(policy, make_state_inputs(0, 3, 99)).sum(1), 1)


def test_columns_that_vary_within_a_state_give_no_table():
    policy = fqe.io.read_log(make_clinic_frame()).policy("action")
    with pytest.raises(ValueError, match=r"differ between episode 'ann', row \d .* state 'sévère'"):
        policy.choose(make_state_inputs(1, 2))


def test_continuous_log_requires_next_columns_after_truncation():
    table = sample_columns(0, has_vectors=True)
    table["dose"], table["action"] = table["observation"][:, 0], table["reward"]
    log = fqe.io.read_log(table)
    with pytest.raises(ValueError, match="do not say what it does after episode"):
        log.policy("dose").choose(PolicyInputs.from_next_observations(log.episodes))
    for log in (
        fqe.io.read_log(table | {"next_dose": table["next_observation"][:, 0]}),
        fqe.io.read_log(table, next_observation=False),
    ):
        data, policy = log.episodes, log.policy("dose")
        rows = data.get_row_indices(np.array([5, 2, 7]))
        subset = data.select([5, 2, 7])
        distribution, _ = policy.select(rows).choose(PolicyInputs.from_next_observations(subset))
        is_nonterminal = ~subset.terminated
        np.testing.assert_array_equal(
            distribution.action[is_nonterminal, 0], subset.next_observation[is_nonterminal, 0]
        )


def test_named_policies_use_only_logged_actions(labeled_data):
    data = fqe.read({"action": [1, 3, 3], "reward": [0, 0, 0]})
    assert get_probabilities(fqe.io.uniform_policy(data), make_state_inputs(0)).tolist() == [
        [0, 0.5, 0, 0.5]
    ]
    assert get_probabilities(
        fqe.io.constant_policy(labeled_data, "wait"), make_state_inputs(0)
    ).tolist() == [[0, 1]]
    with pytest.raises(ValueError, match=r"'rest' does not occur in the log\. Use one of 'treat'"):
        fqe.io.constant_policy(labeled_data, "rest")

"""Policies that are rules on the columns of a log."""

import itertools

import numpy as np
import pandas as pd
import pytest

import jaxfqe as fqe
from jaxfqe.policies import PolicyInputs

TABLE = pd.DataFrame(
    {
        "patient": [1, 1, 1, 2, 2, 2],
        "visit": [1, 2, 3, 1, 2, 3],
        "age": [40, 41, 42, 60, np.nan, 62],
        "Blood pressure": np.float32([120.1, 150, 130, 160, 140, 110]),
        "sex": list("fffmmm"),
        "site": [3, 3, 3, 10, 10, 10],
        "arm": ["drug", "none", "drug", "none", "none", "drug"],
        "reward": [0.0, 1, 0, 2, 0, 3],
        "weight": 70,
    }
)
OPTIONS = {"observation": ["age", "Blood pressure", "sex", "site"], "categorical": "site"}
LOG = fqe.io.read_log(TABLE, action="arm", **OPTIONS)


def get_actions(data, policy):
    """Return the actions at each observation, and at each next one that is not terminal."""
    inputs = PolicyInputs.from_observations(data, np.arange(len(data.reward)))
    following = policy.choose(PolicyInputs.from_next_observations(data))[0]
    return policy.choose(inputs)[0].action[:, 0], following.action[~data.terminated, 0]


@pytest.mark.quick
@pytest.mark.parametrize(
    ("condition", "expected"),
    [
        ("blood_pressure > 135", "010110"),
        ("column('Blood pressure') == 120.1", "100000"),
        ("125 < blood_pressure <= 150 != 0", "011010"),
        ("sex == 'm' or not blood_pressure / 2 - 5 >= 60", "100111"),
        ("sex in ['f'] and site not in (10, 11)", "111000"),
        ("site == '10' and site > 4", "000111"),
        ("age is None", "000010"),
        ("age is not None and age % 2 == 0", "101101"),
        ("age != 60", "111011"),
        ("sex == 'm' or age > 41", "001111"),
        ("(age > 40 if sex == 'f' else blood_pressure > 150)", "011100"),
        ("max(abs(-blood_pressure), 135, 0) // 10 > 2 ** 2 + 9", "010110"),
        ("step == 1", "010010"),
        ("visit >= 3", "001001"),
        ("previous(arm) == 'none'", "001011"),
        ("previous(action, 2) == 'drug'", "001000"),
        ("step > 0 and previous(reward) > 0", "001010"),
        ("step > 0 and blood_pressure < previous(blood_pressure)", "001011"),
    ],
)
def test_rule_gives_its_action_at_each_state_and_next_state(condition, expected):
    data, policy = fqe.io.apply_rules(LOG, f"'drug' if {condition} else 'none'")
    actions, next_actions = get_actions(data, policy)
    assert "".join("1" if action == 0 else "0" for action in actions) == expected
    assert next_actions.tolist() == actions[data.step > 0].tolist()
    np.testing.assert_array_equal(
        data.next_observation[~data.terminated], data.observation[data.step > 0]
    )


def test_rule_reads_the_next_observation_of_a_truncated_episode():
    table = {"x": [1.5, 2.5], "next_x": [3.5, 4.5], "u": [0.1, 0.2], "v": [0.3, 0.4]}
    table |= {"reward": [0, 1], "episode": [0, 1], "truncated": [1, 1]}
    log = fqe.io.read_log(table, observation="x", action=["u", "v"])
    data, policy = fqe.io.apply_rules(log, "(-x, 1) if x < 4 else (0, x * 2)")
    actions, next_actions = get_actions(data, policy)
    assert actions.tolist() == [[-1.5, 1], [-2.5, 1]]
    assert next_actions.tolist() == [[-3.5, 1], [0, 9]]
    constant = fqe.io.constant_policy(data, "0.5,-1")
    assert get_actions(data, constant)[0].tolist() == [[0.5, -1]] * 2
    with pytest.raises(ValueError, match="each logged action is 2 finite numbers"):
        fqe.io.constant_policy(data, "0.5")


def test_rule_on_earlier_steps_has_its_exact_value(tolerance):
    rows = [  # every sequence of states and actions occurs once, so the table is exact
        {"episode": episode, "state": state, "action": action, "reward": (step + 1) * action}
        for episode, bits in enumerate(itertools.product([0, 1], repeat=6))
        for step, (state, action) in enumerate(zip(bits[:3], bits[3:], strict=True))
    ]
    rule = "state if step < 2 else previous(state, 2) == 1 and previous(action) == 1"
    data, policy = fqe.io.apply_rules(fqe.io.read_log(rows), rule)
    fit = fqe.evaluate(fqe.Tabular(len(data.labels.states), 2), data, policy)
    assert fit.value == pytest.approx(1 / 2 + 2 / 2 + 3 / 4, rel=tolerance)


def test_plain_episodes_have_the_observation_as_a_column():
    data = fqe.read({"obs_0": [0.5, 1.5], "obs_1": [2.5, 0.5], "action": [0, 1], "reward": [0, 1]})
    actions, _ = get_actions(*fqe.io.apply_rules(data, "observation[1] > observation[0]"))
    assert actions.tolist() == [1, 0]


@pytest.mark.parametrize(
    ("rule", "message"),
    [
        ("'drug' if age > 50 else 'none'", "no action in episode 2, row 4.*is None"),
        ("'drug' if previous(site) > 5 else 'none'", "no action in episode 1, row 0"),
        ("'drug' if 1 / (site - 3) > 0 else 'none'", "not finite"),
        ("'drug' if weight > 50 else 'none'", "'weight' is not part of the observation"),
        ("'drug' if reward > 0 else 'none'", "unknown before the action"),
        ("drug if site > 5 else 'none'", "no column 'drug'. Put text in quotes"),
        ("'drug' if sex == 'F' else 'none'", "never 'F'. Its values are 'f' and 'm'"),
        ("'drug' if sex > 1 else 'none'", "'sex' is text, but is used as a number"),
        ("'drug' if sex else 'none'", "is text, not a condition"),
        ("'drug' if sex in 'fm' else 'none'", "Follow `in` with a list"),
        ("'pill' if site > 5 else 'none'", "'pill' does not occur in the log"),
        ("'drug' if site > 5", "syntax is invalid"),
        ("previous(arm, 21)", "must be from 1 to 20"),
        ("('drug', 'none')", "must have size 1"),
        ("open('marker', 'w')", "is not supported"),
        ("sex.upper()", "is not supported"),
        ("[x for x in sex]", "is not supported"),
        ("9 ** 9 ** 9 ** 9", "not finite"),
        pytest.param("1" + "+1" * 4000, "nested more than 100 levels", id="long sum"),
        pytest.param("-" * 9000 + "1", "nested more than 100 levels", id="many signs"),
        pytest.param("1" * 10_001, "the limit is 10,000", id="long text"),
    ],
)
def test_invalid_rule_raises_with_its_cause(rule, message):
    with pytest.raises(ValueError, match=f"^in the rule .*{message}"):
        fqe.io.apply_rules(LOG, rule)


def test_subgroups_are_the_values_at_the_first_step():
    assert fqe.io.assign_subgroups(LOG, "Blood pressure").tolist() == ["120.1", "160"]
    assert fqe.io.assign_subgroups(LOG, "age + weight > 120").tolist() == ["False", "True"]
    with pytest.raises(ValueError, match="unknown before the action"):
        fqe.io.assign_subgroups(LOG, "arm")

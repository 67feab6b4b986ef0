"""Table layouts: the conversion of rows to transitions, and the ends of episodes."""

import numpy as np
import pandas as pd
import pytest

import jaxfqe as fqe
from tests.io.tables.logs import (
    CLINIC_CSV,
    TRANSITIONS,
    assert_same_episodes,
    build_episodes,
    join_notes,
    list_transitions,
    make_clinic_frame,
    sample_columns,
)

TERMINATED_TRANSITIONS = [
    (1, "a", "x", 1.0, "b"),
    (1, "b", "y", 2.0, None),
    (2, "b", "x", 3.0, None),
]
LAYOUTS = {
    "no next state": "id,state,action,reward\n1,a,x,1\n1,b,y,2\n2,b,x,3",
    "interleaved": "id,state,action,reward\n1,a,x,1\n2,b,x,3\n1,b,y,2",
    "final rows": "id,state,action,reward\n1,a,x,1\n1,b,y,2\n1,z,,\n2,b,x,3\n2,z,,",
    "both lagged": "id,state,action,reward\n1,a,,\n1,b,x,1\n1,z,y,2\n2,b,,\n2,z,x,3",
    "reward lagged": "id,state,action,reward\n1,a,x,\n1,b,y,1\n1,z,,2\n2,b,x,\n2,z,,3",
    "primes": "id,s,a,r,s'\n1,a,x,1,b\n1,b,y,2,z\n2,b,x,3,z",
    "wide": "id,state_1,action_1,reward_1,state_2,action_2,reward_2\n1,a,x,1,b,y,2\n2,b,x,3,,,",
    "wide, by letters": "id,S1,A1,R1,S2,A2,R2\n1,a,x,1,b,y,2\n2,b,x,3,NA,NA,NA",
}


@pytest.mark.quick
@pytest.mark.parametrize("name", LAYOUTS)
def test_layout_gives_the_same_transitions(name, read_csv):
    data = read_csv(LAYOUTS[name])
    assert list_transitions(data) == TERMINATED_TRANSITIONS
    assert "Ends: 2 episodes terminated and 0 truncated" in join_notes(data)


def test_lag_without_blank_cells_requires_the_option(read_csv):
    content = "id,state,action,reward\n1,a,x,9\n1,b,x,1\n1,z,y,2\n2,b,x,0\n2,z,x,3"
    data = read_csv(content, lagged="both")
    assert list_transitions(data) == TERMINATED_TRANSITIONS
    assert "leaves 1 reward on first rows unused" in join_notes(data)


def test_options_select_columns_by_name():
    frame = pd.DataFrame(
        {"who": [7, 7], "hr": [60, 70.5], "bp": [9, 8], "dose": [0, 1], "outcome": [0, 1], "a": 5}
    )
    data = fqe.read(frame, episode="who", observation=["hr", "BP"], action="dose")
    assert data.observation.tolist() == [[60, 9], [70.5, 8]]
    assert data.next_observation[0].tolist() == [70.5, 8]
    assert data.action.tolist() == [0, 1]
    with pytest.raises(ValueError, match=r"`reward` is 'gain', but .* no column .* 'who', 'hr'"):
        fqe.read(frame, reward="gain")
    with pytest.raises(ValueError, match="cannot identify the observation column"):
        fqe.read(frame, episode="who", action="dose")


def test_several_columns_form_one_state_or_one_vector():
    frame = pd.DataFrame({"ward": ["b", "a", "b"], "bed": [1, 2, 1], "hr": [60.5, 70, 80]})
    frame = frame.assign(action=0, reward=1)
    data = fqe.read(frame, observation=["ward", "bed"])
    assert data.labels.states[data.observation].tolist() == ["b | 1", "a | 2", "b | 1"]
    data = fqe.read(frame, observation=["ward", "hr"])
    assert data.observation.tolist() == [[0, 1, 60.5], [1, 0, 70], [0, 1, 80]]


def test_word_among_numbers_raises_unless_categorical(read_csv):
    content = "state,action,reward\n1,0,1\n2,0,1\n2o,0,1\n1,0,1"
    with pytest.raises(ValueError, match=r"row 4, column 'state' is '2o'.*categorical"):
        read_csv(content)
    assert read_csv(content, categorical="state").labels.states.tolist() == ["1", "2", "2o"]


def test_negative_actions_are_encoded_from_zero(read_csv):
    data = read_csv("action,reward\n-1,0\n1,0\n0,0")
    assert data.labels.actions[data.action].tolist() == [-1, 1, 0]


def test_log_without_episodes_or_states_is_a_bandit(read_csv):
    data = read_csv("timestamp,item_id,click,pscore\n2024-01-01,3,0,0.5\n2024-01-01,1,1,0.25")
    assert list_transitions(data) == [(0, 0, 3, 0.0, None), (1, 0, 1, 1.0, None)]
    assert data.propensity.tolist() == [0.5, 0.25]
    assert "each row is an episode of one step" in join_notes(data)


@pytest.mark.parametrize("seed", range(5))
@pytest.mark.parametrize("marker", ["step", "truncated", "row number"])
def test_episodes_without_ids_end_at_flags_or_restarts(seed, marker):
    columns = sample_columns(seed)
    table = {name: column for name, column in columns.items() if name != "episode"}
    if marker != "step":
        table["truncated"] = np.roll(table.pop("step") == 0, -1) & ~table["terminated"]
    if marker == "row number":
        table["id"] = np.arange(len(table["reward"]))
    assert_same_episodes(fqe.read(table), build_episodes(columns))


def test_episodes_without_ids_may_overlap_in_time():
    frame = make_clinic_frame()[["state", "action", "reward"]].assign(done=[0, 0, 1, 1, 0, 1])
    assert fqe.read(frame.assign(date=[2, 4, 6, 3, 1, 5])).length.tolist() == [3, 1, 2]
    assert fqe.read(frame.assign(date=range(6))[::-1]).length.tolist() == [3, 1, 2]


def test_undetected_id_column_raises():
    frame = make_clinic_frame().rename(columns={"patient": "who"})[
        ["who", "state", "action", "reward"]
    ]
    with pytest.raises(ValueError, match="column 'who' groups the rows as episode ids would"):
        fqe.read(frame)
    assert fqe.read(frame, episode=False).num_episodes == 6


def test_truncated_row_without_successor_is_only_a_next_state():
    data = fqe.read(make_clinic_frame().drop(columns="next_state"))
    assert list_transitions(data) == TRANSITIONS[:-1]
    assert "last step of 1 truncated episode is used only as a next observation" in join_notes(data)


def test_truncated_episode_of_one_row_is_only_an_initial_state(read_csv):
    data = read_csv("id,state,action,reward,done\n1,a,x,1,1\n2,a,x,2,0\n3,b,x,3,0\n3,a,x,4,1")
    assert data.labels.episodes.tolist() == [1, 2, 3]
    assert data.length.tolist() == [1, 0, 2]
    assert data.labels.rows[data.start].tolist() == [2, 3, 4]
    assert "Kept the initial state of 1 episode without a complete step" in join_notes(data)
    assert "Ends: 2 episodes terminated and 1 truncated" in join_notes(data)
    with pytest.raises(ValueError, match="every episode is truncated after one step"):
        read_csv("episode,state,action,reward\n1,a,x,1\n2,a,x,2", ends="cut_off")


def test_episode_without_flags_terminates_in_a_state_without_actions():
    frame = make_clinic_frame().drop(columns="terminated")
    assert list_transitions(fqe.read(frame)) == TRANSITIONS
    assert not fqe.read(frame, ends="cut_off").terminated.any()
    assert fqe.read(frame, ends="terminated").terminated.sum() == 3


def test_done_is_not_terminated_where_truncated_is_set():
    frame = make_clinic_frame().drop(columns="terminated")
    frame = frame.assign(done=[0, 0, 1, 1, 0, 1], truncated=[0, 0, 0, 0, 0, 1])
    assert list_transitions(fqe.read(frame)) == TRANSITIONS


def test_truncations_in_done_are_distinguished_from_terminations():
    length = np.array([30, 30, 12, 30, 30])
    observations = np.random.default_rng(0).normal(size=length.sum() + 1)
    done = np.isin(np.arange(length.sum()), np.cumsum(length) - 1)
    frame = pd.DataFrame({"obs": observations[:-1], "new_obs": observations[1:], "done": done})
    frame = frame.assign(action=0, reward=1)
    for layout in ({}, {"time_limit": 30}):
        data = fqe.read(frame, **layout)
        assert data.terminated[data.last].tolist() == [False, False, True, False, False]
        assert "time limit" in join_notes(data)
    assert fqe.read(frame, terminated="done").terminated.sum() == 5
    with pytest.raises(ValueError, match="an episode has 30 steps"):
        fqe.read(frame, time_limit=20)


@pytest.mark.parametrize("episode_length", [3, 12])
@pytest.mark.parametrize("has_outcome", [False, True])
def test_long_episodes_of_equal_length_are_truncated_unless_they_have_an_outcome(
    episode_length, has_outcome
):
    step = np.tile(range(episode_length), 40)
    frame = pd.DataFrame({"step": step, "state": step % 2, "action": 0, "reward": 0})
    frame.loc[episode_length - 1, "reward"] = int(has_outcome)
    data = fqe.read(frame)
    assert data.terminated.sum() == (40 if episode_length == 3 or has_outcome else 0)
    assert data.reward.sum() == has_outcome


def test_time_gap_requires_the_gaps_option(read_csv):
    content = CLINIC_CSV.replace("ann,2", "ann,3")
    with pytest.raises(ValueError, match=r"row 4, column 'step' is '3', but the previous step"):
        read_csv(content)
    assert list_transitions(read_csv(content, gaps="ignore")) == TRANSITIONS
    data = read_csv(content, gaps="cut")
    assert data.length.tolist() == [2, 1, 1, 2]
    assert data.from_start.tolist() == [True, False, True, True]


def test_late_start_is_not_an_initial_state(read_csv):
    data = read_csv(CLINIC_CSV.replace("bob,0", "bob,4"))
    assert data.from_start.tolist() == [True, False, True]
    assert "1 episode started after step 0" in join_notes(data)


def test_repeated_outcome_is_not_summed_silently():
    frame = pd.DataFrame({"patient": np.repeat(range(10), 4), "state": 0, "action": 0})
    frame["outcome"] = frame.patient % 2
    with pytest.raises(ValueError, match="differs between episodes but never within one"):
        fqe.read(frame)
    assert fqe.read(frame, paid="once").returns().tolist() == [0, 1] * 5
    assert fqe.read(frame, paid="each_step").returns().tolist() == [0, 4] * 5
    frame.loc[frame.index % 4 < 3, "outcome"] = np.nan
    assert fqe.read(frame).returns().tolist() == [0, 1] * 5


def test_wide_table_has_one_outcome_and_repeats_its_covariates(read_csv):
    content = "age,hr_1,dose_1,hr_2,dose_2,outcome\n40,60.5,0,70,1,5\n50,80,1,,,2"
    data = read_csv(content, observation=["age", "hr"], action="dose")
    assert data.observation.tolist() == [[40, 60.5], [40, 70], [50, 80]]
    assert data.reward.tolist() == [0, 5, 2]
    assert data.terminated.tolist() == [False, True, True]
    with pytest.raises(ValueError, match="row 2, column 'dose' of stage 1 is empty"):
        read_csv(content.replace("60.5,0,", "60.5,,"), observation=["age", "hr"], action="dose")


def test_number_in_an_unused_column_is_not_a_stage(read_csv):
    content = "age,A1,A2,week4pain,week12pain\n51,0,0,5,4\n39,0,1,6,2"
    data = read_csv(content, action="A", reward="week12pain", observation="age")
    assert data.action.tolist() == [0, 0, 0, 1]
    assert data.reward.tolist() == [0, 4, 0, 2]


@pytest.mark.parametrize("names", ["L.1,A.1,Y.1,L.2,A.2,Y.2", "L.0,A.0,Y.1,L.1,A.1,Y.2"])
def test_stage_may_follow_a_period(names, read_csv):
    content = f"id,{names}\n1,a,x,1,b,y,2\n2,b,x,3,NA,NA,NA"
    data = read_csv(content, observation="L", action="A", reward="Y")
    assert list_transitions(data) == TERMINATED_TRANSITIONS


def test_numbered_actions_are_stages_or_components(read_csv):
    content = "state,action_1,action_2,reward\n0,0.5,0.25,1\n1,0.75,0.5,2"
    with pytest.raises(ValueError, match="stages of an episode or the components of one action"):
        read_csv(content)
    assert read_csv(content, wide=False).action.shape == (2, 2)
    assert read_csv(content, wide=True).length.tolist() == [2, 2]


def test_per_episode_reads_another_column():
    log = fqe.io.read_log(make_clinic_frame().assign(site=list("nnnssn")).iloc[:5])
    assert log.per_episode("site").tolist() == ["n", "s", "s"]
    with pytest.raises(ValueError, match="row 1, column 'action' is 'treat', which differs from"):
        log.per_episode("action")

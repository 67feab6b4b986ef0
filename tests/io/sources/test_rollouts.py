"""[time, env] rollouts, eagerly and under `jit`."""

import functools

import jax
import numpy as np
import pytest

from jaxfqe._core.validation import Status
from jaxfqe.io import from_rollout
from tests.io.sources import logs

ROLLOUT_OPTIONS = {"autoreset": "same_step", "from_start": True}
ROLLOUT = logs.build_same_step_rollout()


def omit_columns(*names, columns=ROLLOUT):
    return {name: column for name, column in columns.items() if name not in names}


@functools.partial(jax.jit, static_argnames="max_episodes")
def convert_jitted(columns, max_episodes=30):
    return from_rollout(**columns, **ROLLOUT_OPTIONS, max_episodes=max_episodes)


@pytest.mark.parametrize("seed", range(10))
@pytest.mark.parametrize(
    "convert", [lambda columns: from_rollout(**columns, **ROLLOUT_OPTIONS), convert_jitted]
)
def test_episodes_are_recovered_except_steps_without_next_observation(convert, seed):
    env_episodes = logs.sample_env_episodes(seed)
    columns, log = logs.build_same_step_rollout(env_episodes), logs.concatenate_envs(env_episodes)
    logs.assert_same_episodes(convert(columns), logs.build_expected_episodes(log))
    logs.assert_same_episodes(
        convert(omit_columns("final_observation", columns=columns)),
        logs.build_expected_episodes(log, final_observations=False),
    )


def test_notes_count_excluded_steps_and_episode_ends():
    truncated = [episode for episode in logs.concatenate_envs() if not episode.terminated]
    excluded_note, empty_note, ends_note = from_rollout(
        **omit_columns("final_observation"), **ROLLOUT_OPTIONS
    ).labels.notes
    assert f"The last step of {len(truncated)} truncated episodes" in excluded_note
    assert (
        f"Excluded {sum(len(episode.actions) == 1 for episode in truncated)} episode" in empty_note
    )
    assert f"{24 - len(truncated)} episodes terminated" in ends_note


def test_next_observations_from_before_resets_are_detected():
    columns = omit_columns("final_observation") | {"next_observation": ROLLOUT["final_observation"]}
    logs.assert_same_episodes(
        from_rollout(**columns, **ROLLOUT_OPTIONS), logs.build_expected_episodes()
    )


def test_done_and_truncation_flags_of_brax():
    done = (ROLLOUT["terminated"] | ROLLOUT["truncated"]).astype(np.float32)
    logs.assert_same_episodes(
        from_rollout(**omit_columns("terminated"), done=done, **ROLLOUT_OPTIONS),
        logs.build_expected_episodes(),
    )


def test_time_limit_marks_truncations_and_excludes_an_episode_of_unknown_length():
    steps = {"observation": np.arange(7), "action": np.zeros(7, int), "reward": np.ones(7)}
    steps |= {"final_observation": np.full(7, 9), "done": [0, 1, 0, 0, 1, 0, 1], "time_limit": 3}
    data = from_rollout(**steps, **ROLLOUT_OPTIONS)
    assert data.length.tolist() == [2, 3, 2]
    assert data.terminated[data.last].tolist() == [True, False, True]
    partial_data = from_rollout(**steps, autoreset="same_step", from_start=False)
    assert partial_data.observation.tolist() == [2, 3, 4, 5, 6]
    assert "its length cannot determine" in partial_data.labels.notes[1]


def test_termination_takes_precedence_over_truncation():
    flags = {"terminated": [[1]], "truncated": [[1]]}
    data = from_rollout(observation=[[0]], action=[[0]], reward=[[1]], **flags, **ROLLOUT_OPTIONS)
    assert data.terminated.tolist() == [True]


def test_last_row_without_next_observations_is_excluded_for_all_envs():
    zeros = np.zeros((2, 2), int)
    steps = {"observation": [[0, 1], [2, 3]], "action": zeros, "reward": zeros}
    data = from_rollout(**steps, terminated=[[0, 0], [1, 0]], **ROLLOUT_OPTIONS)
    assert data.next_observation.tolist() == [2, 3]
    assert not data.terminated.any()
    assert (
        from_rollout(**steps, terminated=[[0, 0], [1, 1]], **ROLLOUT_OPTIONS).num_transitions == 4
    )


def test_only_episodes_logged_from_their_start_give_initial_states():
    data = from_rollout(**ROLLOUT, autoreset="same_step", from_start=[True, False, False])
    assert np.flatnonzero(~data.from_start).tolist() == [8, 16]


def test_pending_reset_in_first_row_is_not_a_step():
    steps = {"observation": [9, 0, 1, 8], "action": [0] * 4, "reward": [0, 1, 1, 0]}
    data = from_rollout(**steps, terminated=[0, 0, 1, 0], autoreset="next_step", from_start=False)
    assert data.observation.tolist() == [0, 1]
    assert data.next_observation.tolist() == [1, 8]
    assert data.from_start.tolist() == [False]


def test_pytree_observations_and_continuous_actions():
    def encode_states(states):
        return {"id": states, "parts": (np.eye(logs.NUM_STATES)[states],)}

    columns = {
        name: encode_states(column) if "observation" in name else column
        for name, column in ROLLOUT.items()
    }
    data = from_rollout(**columns | {"action": ROLLOUT["action"][..., None] / 2}, **ROLLOUT_OPTIONS)
    expected = logs.build_expected_episodes()
    np.testing.assert_array_equal(
        data.next_observation["parts"][0].argmax(1), expected.next_observation
    )
    np.testing.assert_array_equal(data.action, expected.action[:, None] / 2)


@pytest.mark.parametrize("dtype", [bool, np.int8, np.float16])
def test_traced_columns_may_have_different_dtypes(dtype):
    dtypes = {"terminated": dtype, "truncated": dtype, "observation": np.int8, "reward": np.float16}
    columns = {name: column.astype(dtypes.get(name, np.int32)) for name, column in ROLLOUT.items()}
    logs.assert_same_episodes(convert_jitted(columns), logs.build_expected_episodes())


def replace_cell(name, value):
    column = ROLLOUT[name].astype(float)
    column[4, 2] = value
    return ROLLOUT | {name: column}


@pytest.mark.parametrize(
    ("columns", "message"),
    [
        (replace_cell("reward", np.nan), "reward is NaN or infinite in step 4 of env 2"),
        (replace_cell("truncated", 0.99), "truncated is 0.99 in step 4 of env 2"),
        (jax.tree.map(np.transpose, ROLLOUT), r"Pass \[time, env\] arrays"),
        (ROLLOUT | {"observation": ROLLOUT["next_observation"]}, "precedes the action"),
        (ROLLOUT | {"autoreset": "next_step"}, "not a reset"),
        (ROLLOUT | {"autoreset": "disabled"}, 'must be "same_step" or "next_step"'),
        (ROLLOUT | {"from_start": [True]}, "one for each of 3 envs"),
        (ROLLOUT | {"action": ROLLOUT["action"][1:]}, r"action has shape \(27, 3\)"),
        (ROLLOUT | {"final_observation": np.zeros((28, 3, 2))}, "must have that of observation"),
        (
            omit_columns("terminated", "truncated") | {"done": ROLLOUT["terminated"]},
            "from truncations",
        ),
        (
            omit_columns("terminated", "truncated")
            | {"done": ROLLOUT["terminated"], "time_limit": 2},
            "an episode is longer",
        ),
        (jax.tree.map(lambda column: column[:0], ROLLOUT), "at least one step"),
    ],
)
def test_invalid_input_is_reported(columns, message):
    with pytest.raises(ValueError, match=message):
        from_rollout(**ROLLOUT_OPTIONS | columns)


def test_invalid_traced_input_sets_the_status():
    assert convert_jitted(replace_cell("reward", np.nan)).status == Status.NOT_FINITE
    assert (
        convert_jitted(ROLLOUT | {"observation": ROLLOUT["next_observation"]}).status
        == Status.BAD_EPISODES
    )
    assert convert_jitted(ROLLOUT, max_episodes=23).status & Status.BAD_EPISODES

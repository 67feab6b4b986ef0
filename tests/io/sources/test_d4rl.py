"""Dictionaries and HDF5 files of D4RL."""

import dataclasses

import numpy as np
import pytest

from jaxfqe.io import from_d4rl
from jaxfqe.io.sources import find_converter
from tests.io.sources import logs

ARRAYS = logs.build_d4rl_arrays()


def omit_columns(*names):
    return {name: array for name, array in ARRAYS.items() if name not in names}


@pytest.mark.parametrize("seed", range(10))
def test_conversion_with_and_without_next_observations(seed):
    log = logs.concatenate_envs(logs.sample_env_episodes(seed))
    arrays = logs.build_d4rl_arrays(log)
    logs.assert_same_episodes(from_d4rl(arrays), logs.build_expected_episodes(log))
    without_final_steps = logs.build_expected_episodes(log, final_observations=False)
    shifted = arrays | {"next_observations": np.roll(arrays["observations"], -1)}
    logs.assert_same_episodes(from_d4rl(shifted), without_final_steps)
    logs.assert_same_episodes(from_d4rl(arrays | {"next_observations": None}), without_final_steps)


def test_float_columns_become_ids_and_flags():
    data = from_d4rl({name: array.astype(np.float32)[:, None] for name, array in ARRAYS.items()})
    logs.assert_same_episodes(data, logs.build_expected_episodes())
    assert data.action.dtype == data.observation.dtype == np.int32


def test_qlearning_dataset_is_split_at_discontinuities():
    is_kept = ~ARRAYS["timeouts"]
    distinct = np.arange(len(is_kept)) + 0.5  # continuous observations never coincide
    arrays = omit_columns("timeouts") | {
        "observations": distinct,
        "next_observations": distinct + 1,
    }
    data = from_d4rl({name: array[is_kept] for name, array in arrays.items()})
    expected = logs.build_expected_episodes(final_observations=False)
    pairs = {"observation": distinct[is_kept], "next_observation": distinct[is_kept] + 1}
    logs.assert_same_episodes(data, dataclasses.replace(expected, **pairs))
    assert "gaps in `next_observations`" in data.labels.notes[-1]


def test_time_limit_truncates_a_log_without_timeouts():
    steps = {"observations": np.arange(9), "actions": np.zeros(9), "rewards": np.ones(9)}
    steps["terminals"] = np.isin(np.arange(9), [1, 8])
    assert "pass `time_limit`" in from_d4rl(steps).labels.notes[0]
    data = from_d4rl(steps, time_limit=3)
    assert data.observation.tolist() == [0, 1, 2, 3, 5, 6, 8]
    assert data.length.tolist() == [2, 2, 2, 1]


def test_row_after_an_unflagged_gap_is_not_an_initial_state():
    steps = {"observations": [0, 1, 5, 6], "next_observations": [1, 2, 6, 7], "actions": [0] * 4}
    data = from_d4rl(steps | {"rewards": [1] * 4, "terminals": [0] * 4, "timeouts": [0, 0, 0, 1]})
    assert data.from_start.tolist() == [True, False]


@pytest.mark.parametrize("is_reset", [False, True])
def test_consecutive_terminals_without_reset_start_no_episodes(is_reset):
    rng, step = np.random.default_rng(0), np.tile(np.arange(150), 4)
    position = np.where(step < 100, step / 100, 0 if is_reset else 1) + rng.normal(0, 1e-3, 600)
    data = from_d4rl(
        {
            "observations": np.stack([position, rng.normal(size=600)], 1),
            "actions": rng.normal(size=(600, 2)),
            "rewards": step >= 99,
            "terminals": (step >= 99) & (step < 149),
            "timeouts": step == 149,
        }
    )
    assert data.from_start.sum() == (200 if is_reset else 4)


def test_hdf5_files(tmp_path):
    h5py = pytest.importorskip("h5py")
    path = tmp_path / "log.hdf5"
    with h5py.File(path, "w") as file:
        file.update(ARRAYS | {"metadata/policy/weight": np.eye(3), "infos/qpos": ARRAYS["rewards"]})
    assert find_converter(path) is find_converter(ARRAYS) is from_d4rl
    assert find_converter(ARRAYS | {"episode": ARRAYS["actions"]}) is None
    logs.assert_same_episodes(from_d4rl(path), logs.build_expected_episodes())
    path.write_bytes(path.read_bytes()[:2000])
    with pytest.raises(ValueError, match="corrupt"):
        from_d4rl(path)
    with pytest.raises(FileNotFoundError):
        from_d4rl(tmp_path / "other.hdf5")


@pytest.mark.parametrize(
    ("arrays", "message"),
    [
        (omit_columns("terminals"), "lacks 'terminals'"),
        (ARRAYS | {"actions": ARRAYS["actions"][1:]}, r"`actions` has shape \(83,\)"),
        (ARRAYS | {"timeouts": ARRAYS["timeouts"] * 2}, r"`timeouts` is 2 in row \d"),
        (ARRAYS | {"rewards": np.ones((84, 2))}, "one number per step"),
        (ARRAYS | {"next_observations": np.ones((84, 2))}, "differ in shape"),
        ({name: array[::-1] for name, array in omit_columns("timeouts").items()}, "shuffled"),
        ({name: array[:0] for name, array in ARRAYS.items()}, "no steps"),
        ([1, 2], "cannot read a list"),
    ],
)
def test_invalid_input_is_reported(arrays, message):
    with pytest.raises(ValueError, match=message):
        from_d4rl(arrays)


def build_path_arrays(position, **flags):
    """Return arrays whose observation has `position` with little noise, and a fast coordinate."""
    rng, size = np.random.default_rng(0), len(position)
    observations = np.stack([position + rng.normal(0, 1e-3, size), rng.normal(size=size)], 1)
    arrays = {"observations": observations, "actions": np.zeros(size), "rewards": np.ones(size)}
    return arrays | {"terminals": np.zeros(size, bool)} | flags


def convert_to_qlearning_layout(arrays):
    """Shift the observations, and remove the last row and the timeouts, as D4RL does."""
    rows = np.flatnonzero(~arrays["timeouts"][:-1])
    kept = {name: array[rows] for name, array in arrays.items() if name != "timeouts"}
    return kept | {"next_observations": arrays["observations"][rows + 1]}


@pytest.mark.parametrize("has_state_ids", [False, True])
@pytest.mark.parametrize("convert", [dict, convert_to_qlearning_layout])
def test_rows_at_the_goal_are_not_initial_states(convert, has_state_ids):
    goal = 4 if has_state_ids else 100
    episode, step = np.divmod(np.arange(8 * 150), 150)
    position = np.minimum(step, np.where(episode % 2, goal, goal // 2))  # half of them arrive
    is_at_goal = position == goal
    arrays = build_path_arrays(
        position / goal, rewards=1.0 * is_at_goal, terminals=is_at_goal, timeouts=step == 149
    )
    data = from_d4rl(convert(arrays | ({"observations": position} if has_state_ids else {})))
    assert "not reset at `terminals`" in data.labels.notes[0]
    assert data.from_start.sum() == 8
    assert data.returns()[data.from_start].mean() == 0.5


@pytest.mark.parametrize("has_next_observations", [False, True])
def test_periodic_resets_without_a_flag_are_truncations(has_next_observations):
    arrays = build_path_arrays(np.tile(np.arange(20) / 20, 10))
    if has_next_observations:
        arrays["next_observations"] = np.roll(arrays["observations"], -1, 0)
    data = from_d4rl(arrays)
    assert data.length.tolist()[:-1] == [19] * 9 and data.from_start.all()
    assert "jumps every 20 steps" in data.labels.notes[0]
    assert from_d4rl(arrays, time_limit=200).num_episodes == 1


def test_irregular_jumps_to_the_start_are_noted():
    position = np.concatenate([np.arange(length) / 20 for length in (30, 41, 25, 37)])
    data = from_d4rl(build_path_arrays(position))
    assert data.num_episodes == 1
    assert "without an end flag after 3 rows, first after row 29" in data.labels.notes[0]


def test_a_cyclic_coordinate_is_not_a_reset():
    arrays = build_path_arrays(np.sin(np.arange(480) / 50))
    arrays["observations"][:, 1] = np.arange(480) % 24
    assert from_d4rl(arrays).num_episodes == 1


@pytest.mark.parametrize("convert", [dict, convert_to_qlearning_layout])
def test_timeouts_without_a_reset_precede_no_initial_state(convert):
    rows = np.arange(1000)
    data = from_d4rl(convert(build_path_arrays(np.sin(rows / 70), timeouts=rows % 100 == 99)))
    assert data.from_start.tolist() == [True] + [False] * 9
    assert data.length[0] == (100 if convert is dict else 99)
    assert "not reset at the truncations" in data.labels.notes[0]

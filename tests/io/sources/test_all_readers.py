"""The same episodes, in the format of each source, give the same estimate and influences."""

import functools
import sys
from types import SimpleNamespace

import numpy as np
import pandas as pd
import pytest
from gymnasium.vector import AutoresetMode

import jaxfqe as fqe
from jaxfqe import io
from tests.io.sources import logs

LOG = logs.concatenate_envs()
FRAME = pd.DataFrame(logs.build_columns(LOG))
POLICY = np.tile([0.3, 0.7], (logs.NUM_STATES, 1))
ROLLOUT_OPTIONS = {"autoreset": "same_step", "from_start": True}


def make_file_reader(name, write, required_module=None):
    def read(directory):
        if required_module:
            pytest.importorskip(required_module)
        write(directory / name)
        return fqe.read(directory / name)

    return read


def write_hdf5(arrays, path):
    import h5py

    with h5py.File(path, "w") as file:
        file.update(arrays)


def build_minari_fields(episode):
    is_last = np.arange(len(episode.actions)) == len(episode.actions) - 1
    ends = is_last & episode.terminated, is_last & (not episode.terminated)
    names = ("observations", "actions", "rewards", "terminations", "truncations")
    return dict(zip(names, (*episode[:3], *ends), strict=True))


def build_d3rlpy_episode(episode):
    """Add one row to a truncated episode, for its final observation."""
    states, actions, rewards, terminated = episode
    size = len(actions) + (not terminated)
    columns = (np.resize(column, (size, 1)) for column in (states, actions, rewards))
    fields = dict(zip(("observations", "actions", "rewards"), columns, strict=True))
    return SimpleNamespace(**fields, terminated=terminated)


def record_episodes(mode):
    envs = io.record(logs.make_vector_env(mode))
    envs.reset()
    for actions in logs.get_vector_actions(mode):
        envs.step(actions)
    return envs.episodes()


def build_buffer_state():
    steps = logs.build_same_step_rollout()
    experience = {name: np.pad(column.T, ((0, 0), (0, 5))) for name, column in steps.items()}
    return SimpleNamespace(experience=experience, current_index=len(steps["reward"]), is_full=False)


MINARI_FILE = {
    f"episode_{index}/{name}": array
    for index, episode in enumerate(LOG)
    for name, array in build_minari_fields(episode).items()
}
READERS = {
    "CSV": make_file_reader("log.csv", FRAME.to_csv),
    "TSV": make_file_reader("log.tsv", functools.partial(FRAME.to_csv, sep="\t", index=False)),
    "Parquet": make_file_reader("log.parquet", FRAME.to_parquet),
    "JSON Lines": make_file_reader(
        "log.jsonl", lambda path: FRAME.to_json(path, orient="records", lines=True)
    ),
    "NPZ": make_file_reader("log.npz", lambda path: np.savez(path, **logs.build_columns(LOG))),
    "HDF5": make_file_reader(
        "log.h5", functools.partial(write_hdf5, logs.build_columns(LOG)), "h5py"
    ),
    "saved": make_file_reader(
        "log.fqe", lambda path: fqe.save(path, logs.build_expected_episodes())
    ),
    "pandas": lambda _: fqe.read(FRAME),
    "polars": lambda _: fqe.read(pytest.importorskip("polars").DataFrame(logs.build_columns(LOG))),
    "D4RL": lambda _: fqe.read(logs.build_d4rl_arrays()),
    "D4RL file": make_file_reader(
        "log.hdf5", functools.partial(write_hdf5, logs.build_d4rl_arrays()), "h5py"
    ),
    "Minari": lambda _: io.from_minari(
        [
            SimpleNamespace(id=index, **build_minari_fields(episode))
            for index, episode in enumerate(LOG)
        ]
    ),
    "Minari file": make_file_reader(
        "main_data.hdf5", functools.partial(write_hdf5, MINARI_FILE), "h5py"
    ),
    "d3rlpy": lambda _: io.from_d3rlpy(list(map(build_d3rlpy_episode, LOG))),
    "RLlib": make_file_reader(
        "output.json", lambda path: logs.write_rllib(path, logs.build_rllib_batches())
    ),
    "rollout": lambda _: io.from_rollout(**logs.build_same_step_rollout(), **ROLLOUT_OPTIONS),
    "flashbax": lambda _: io.from_flashbax(build_buffer_state()),
    "same-step envs": lambda _: record_episodes(AutoresetMode.SAME_STEP),
    "next-step envs": lambda _: record_episodes(AutoresetMode.NEXT_STEP),
}


def evaluate_policy(data):
    return fqe.evaluate(fqe.Tabular(logs.NUM_STATES, logs.NUM_ACTIONS), data, POLICY, discount=0.9)


def compute_reference_value():
    rows = FRAME.assign(pair=FRAME.observation * logs.NUM_ACTIONS + FRAME.action)
    q = np.zeros(POLICY.shape)
    for _ in range(100):
        next_value = (POLICY * q).sum(1)[rows.next_observation] * ~rows.terminated
        q = (rows.reward + 0.9 * next_value).groupby(rows.pair).mean().to_numpy().reshape(q.shape)
    return (POLICY * q).sum(1)[[episode.states[0] for episode in LOG]].mean()


@pytest.fixture(scope="module")
def expected():
    episode_types = {(len(episode.actions) == 1, episode.terminated) for episode in LOG}
    assert (
        len(episode_types) == 4
    )  # one-step and longer episodes, each both terminated and truncated
    return compute_reference_value(), evaluate_policy(logs.build_expected_episodes()).influence


@pytest.mark.quick
@pytest.mark.parametrize("reader", READERS)
def test_reader_gives_the_reference_estimate_and_influences(reader, expected, tmp_path):
    result = evaluate_policy(READERS[reader](tmp_path))
    expected_value, expected_influence = expected
    np.testing.assert_allclose(result.value, expected_value, 1e-5)
    np.testing.assert_allclose(result.influence, expected_influence, atol=1e-6)


@pytest.mark.parametrize("read", [fqe.read, io.from_d4rl, io.from_minari, io.from_d3rlpy])
def test_missing_h5py_error_names_the_extra(read, tmp_path, monkeypatch):
    monkeypatch.setitem(sys.modules, "h5py", None)
    (tmp_path / "log.hdf5").touch()
    with pytest.raises(ModuleNotFoundError, match=r"reading HDF5 needs h5py.*\[hdf5\]"):
        read(tmp_path / "log.hdf5")

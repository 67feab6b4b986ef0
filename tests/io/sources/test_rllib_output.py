"""The directories that RLlib's offline env runners write, with the layout of Ray 2.61."""

import json

import numpy as np
import pyarrow as pa
import pyarrow.parquet
import pytest

import jaxfqe as fqe
from tests.io.sources import logs

LOG, LOG_PROBABILITY = logs.concatenate_envs(), np.float32(np.log(0.25))


def write_runs(directory, rows, is_cumulative, suffix=".parquet"):
    """Write three runs of two files. By default, RLlib repeats the earlier rows in each run."""
    ends = np.linspace(0, len(rows), 4).astype(int)
    for run in range(3):
        path = directory / "replay-v0" / f"run-000001-{run + 1:05}"
        path.mkdir(parents=True)
        run_rows = rows[0 if is_cumulative else ends[run] : ends[run + 1]]
        for index, block in enumerate((run_rows[:5], run_rows[5:])):
            file = path / f"a_{index:06}-0{suffix}"
            if suffix == ".json":
                file.write_text("\n".join(map(json.dumps, block)))
            else:
                pyarrow.parquet.write_table(pa.Table.from_pylist(block), file)
    return directory


def assert_is_log(data):
    logs.assert_same_episodes(data, logs.build_expected_episodes())
    np.testing.assert_allclose(data.propensity, 0.25, 1e-6)


@pytest.mark.parametrize("suffix", [".parquet", ".json"])
@pytest.mark.parametrize("is_cumulative", [False, True])
def test_runs_of_steps(tmp_path, is_cumulative, suffix):
    columns = logs.build_rllib_batches(100)[0]
    rows = pa.table(columns).drop_columns("t").to_pylist()
    rows = [row | {"agent_id": None, "action_logp": float(LOG_PROBABILITY)} for row in rows]
    write_runs(tmp_path, rows, is_cumulative, suffix)
    assert_is_log(fqe.read(tmp_path))
    assert_is_log(fqe.read(tmp_path / "replay-v0"))
    assert_is_log(fqe.io.from_rllib(pa.Table.from_pylist(rows)))


def encode_array(value):
    """Encode a NumPy value as msgpack-numpy does. An object array stands for a pickle."""
    node = {b"nd": isinstance(value, np.ndarray), b"type": value.dtype.str}
    if value.dtype == object:
        return node | {b"kind": b"O", b"shape": value.shape, b"data": b"not to be loaded"}
    layout = {b"kind": b"", b"shape": value.shape} if node[b"nd"] else {}
    return node | layout | {b"data": value.tobytes()}


def generate_episode_rows(build_observation):
    """Yield chunks of two steps with a lookback of one, after an empty chunk."""
    msgpack = pytest.importorskip("msgpack")
    for index, (states, actions, rewards, terminated) in enumerate(LOG):
        chunks = [(0, 0), *((t, min(t + 2, len(rewards))) for t in range(0, len(rewards), 2))]
        for start, stop in chunks:

            def build_buffer(values, stop=stop, start=start):
                data = list(values[max(start - 1, 0) : stop])
                return {"data": data, "lookback": min(start, 1), "finalized": False}

            state = {
                "id_": f"id-{index:02}",
                "observations": build_buffer(list(map(build_observation, states)), stop + 1),
                "actions": build_buffer(actions),
                "rewards": build_buffer(rewards.tolist()),
                "infos": build_buffer([{"note": np.array([None])}] * len(states), stop + 1),
                "extra_model_outputs": {"action_logp": build_buffer([LOG_PROBABILITY] * stop)},
                "is_terminated": stop == len(rewards) and terminated,
                "is_truncated": stop == len(rewards) and not terminated,
                "t_started": start,
            }
            yield {"item": msgpack.packb(state, default=encode_array)}


def test_runs_of_msgpack_episodes(tmp_path):
    assert_is_log(fqe.read(write_runs(tmp_path, list(generate_episode_rows(np.int64)), True)))


@pytest.mark.parametrize(
    "build_observation",
    [lambda s: (s, np.full(2, s / 2)), lambda s: {"a": s, "b": np.full(2, s / 2)}],
)
def test_nested_observations_become_vectors(tmp_path, build_observation):
    data = fqe.read(write_runs(tmp_path, list(generate_episode_rows(build_observation)), False))
    expected = logs.build_expected_episodes().observation[:, None] * [[1, 0.5, 0.5]]
    np.testing.assert_array_equal(data.observation, expected)


def test_batches_with_tuple_observations_or_without_steps():
    batch = logs.build_rllib_batches(100)[0]
    empty = {name: column[:0] for name, column in batch.items() if name != "t"}
    batch |= {name: (batch[name], batch[name] / 2) for name in ("obs", "new_obs")}
    expected = logs.build_expected_episodes().observation[:, None] * [[1, 0.5]]
    np.testing.assert_array_equal(fqe.io.from_rllib([empty, batch]).observation, expected)


def test_pickled_columns_and_corrupt_files_are_reported(tmp_path):
    (run := tmp_path / "run-000001-00001").mkdir()
    metadata = {"ARROW:extension:name": "ray.data.arrow_pickled_object"}
    schema = pa.schema([pa.field("obs", pa.large_binary(), metadata=metadata)])
    tables = {
        "'obs' contains pickles.*output_write_episodes=True": pa.table([[b""]], schema=schema),
        "output_write_episodes=(False|True)": pa.table({"item": [b"\x01"]}),
    }
    for message, table in tables.items():
        pyarrow.parquet.write_table(table, run / "a.parquet")
        with pytest.raises((ValueError, ModuleNotFoundError), match=message):
            fqe.read(tmp_path)
    (run / "a.parquet").write_bytes(b"PAR1")
    with pytest.raises(ValueError, match=r"a\.parquet is corrupt"):
        fqe.read(tmp_path)

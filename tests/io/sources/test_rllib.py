"""Batches and files of RLlib: stand-ins with its layout, and real ones if Ray is installed."""

import json

import numpy as np
import pytest

from jaxfqe.io import from_rllib
from jaxfqe.io.sources import find_converter
from tests.io.sources import logs

BATCHES = logs.build_rllib_batches()


def test_batches_files_and_directories(tmp_path):
    logs.assert_same_episodes(from_rllib(BATCHES), logs.build_expected_episodes())
    logs.assert_same_episodes(
        from_rllib(logs.build_rllib_batches(100)[0]), logs.build_expected_episodes()
    )
    # The tenth file of a worker sorts before its second, and `t` restores the order of the steps.
    for index, batch in enumerate(BATCHES):
        logs.write_rllib(tmp_path / f"output-worker-0_{index}.json", [batch])
    assert find_converter(tmp_path) is from_rllib
    logs.assert_same_episodes(from_rllib(tmp_path), logs.build_expected_episodes())


def test_multi_agent_batch_with_one_policy(tmp_path):
    columns = {name: column.tolist() for name, column in logs.build_rllib_batches(100)[0].items()}
    path = tmp_path / "log.json"
    path.write_text(json.dumps({"type": "MultiAgentBatch", "policy_batches": {"a": columns}}))
    assert find_converter(path) is from_rllib
    logs.assert_same_episodes(from_rllib(path), logs.build_expected_episodes())


def generate_legacy_rows(lengths):
    """Yield rows with `dones`, a constant `t`, and log-probabilities."""
    rng = np.random.default_rng(0)
    for index, length in enumerate(lengths):
        states = rng.normal(size=(length + 1, 2)).tolist()
        for step in range(length):
            row = {"eps_id": 10**17 + index, "t": -1, "obs": states[step], "actions": step % 2}
            row |= {"rewards": 1.0, "new_obs": states[step + 1], "action_logp": np.log(0.25)}
            yield row | {"dones": step + 1 == length}


@pytest.mark.parametrize("time_limit", [None, 30])
def test_truncations_in_dones_are_distinguished_from_terminations(tmp_path, time_limit):
    path = tmp_path / "rows.jsonl"
    path.write_text("\n".join(map(json.dumps, generate_legacy_rows([30, 30, 17, 30, 30]))))
    data = from_rllib(path, time_limit=time_limit)
    assert data.terminated[data.last].tolist() == [False, False, True, False, False]
    assert data.labels.get_episode_label(2) == 10**17 + 2
    np.testing.assert_allclose(data.propensity, 0.25)


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"obs": "BCJNGGhAqgAAAAAAAAA="}, "'obs' in batch 1 is a compressed pickle"),
        ({"new_obs": ["BCJNGGhAqgAAAAAAAAA="] * 7}, "'new_obs' in batch 1 is a compressed pickle"),
        ({"actions": [0]}, "'actions' has 1 entries in batch 1"),
        ({"action_prob": [0.5] * 7}, "'action_prob' has 0 entries in batch 0"),
        ({"policy_batches": {"a": {}, "b": {}}}, "contains the policies 'a' and 'b'"),
    ],
)
def test_invalid_batch_is_reported(changes, message):
    with pytest.raises(ValueError, match=message):
        from_rllib([BATCHES[0], BATCHES[1] | changes])


def test_several_agents_and_invalid_json_are_reported(tmp_path):
    with pytest.raises(ValueError, match="several agents"):
        from_rllib(BATCHES[0] | {"agent_index": np.arange(7) % 2})
    path = logs.write_rllib(tmp_path / "log.json", BATCHES[:2])
    path.write_text(path.read_text()[:-20])
    with pytest.raises(ValueError, match=r"in log\.json, line 2"):
        from_rllib(path)


def test_installed_rllib(tmp_path):
    offline = pytest.importorskip("ray.rllib.offline")
    from ray.rllib.env.single_agent_episode import SingleAgentEpisode
    from ray.rllib.policy.sample_batch import SampleBatch

    batches = [SampleBatch(batch) for batch in BATCHES]
    episodes = [
        SingleAgentEpisode(
            f"id-{index:02}",
            observations=list(states),
            actions=list(actions),
            rewards=list(rewards),
            terminated=terminated,
            len_lookback_buffer=0,
        )
        for index, (states, actions, rewards, terminated) in enumerate(logs.concatenate_envs())
    ]
    episodes.append(SingleAgentEpisode("only-reset", observations=[0], len_lookback_buffer=0))
    for source in (batches, [batch.as_multi_agent() for batch in batches], episodes):
        assert find_converter(source) is from_rllib
        logs.assert_same_episodes(from_rllib(source), logs.build_expected_episodes())
    for name, options in {"plain": {"compress_columns": []}, "compressed": {}}.items():
        writer = offline.JsonWriter(str(tmp_path / name), **options)
        for batch in batches:
            writer.write(batch)
        writer.cur_file.close()
    logs.assert_same_episodes(from_rllib(tmp_path / "plain"), logs.build_expected_episodes())
    with pytest.raises(ValueError, match="compressed pickle"):
        from_rllib(tmp_path / "compressed")

"""Datasets of d3rlpy: stand-ins with its layout, and real ones if it is installed."""

from types import SimpleNamespace

import numpy as np
import pytest

from jaxfqe.io import from_d3rlpy
from jaxfqe.io.sources import find_converter
from tests.io.sources import logs

EXPECTED = logs.build_expected_episodes(final_observations=False)
EPISODES = [
    SimpleNamespace(
        observations=states[:-1, None].astype(np.float32),
        actions=actions[:, None],
        rewards=rewards[:, None],
        terminated=terminated,
    )
    for states, actions, rewards, terminated in logs.concatenate_envs()
]


def test_truncated_episode_has_one_transition_fewer():
    data = from_d3rlpy(EPISODES)
    logs.assert_same_episodes(data, EXPECTED)
    np.testing.assert_array_equal(data.labels.episodes, EXPECTED.labels.episodes)
    assert "is used only as a next observation" in data.labels.notes[0]


def test_dumped_file(tmp_path):
    h5py = pytest.importorskip("h5py")
    with h5py.File(tmp_path / "log.h5", "w") as file:
        file.update(columns=list(vars(EPISODES[0])), num_episodes=len(EPISODES))
        for index, episode in enumerate(EPISODES):
            file.update({f"{key}_{index}": value for key, value in vars(episode).items()})
    assert find_converter(tmp_path / "log.h5") is from_d3rlpy
    logs.assert_same_episodes(from_d3rlpy(tmp_path / "log.h5"), EXPECTED)


def test_invalid_input_is_reported():
    ragged_episode = SimpleNamespace(**vars(EPISODES[1]) | {"rewards": np.ones((9, 1))})
    with pytest.raises(ValueError, match="of episode 1 have shapes"):
        from_d3rlpy([EPISODES[0], ragged_episode])
    with pytest.raises(ValueError, match="has no steps"):
        from_d3rlpy([])
    with pytest.raises(ValueError, match="cannot read a int"):
        from_d3rlpy(3)


def test_installed_d3rlpy(tmp_path):
    d3rlpy = pytest.importorskip("d3rlpy")
    arrays = logs.build_d4rl_arrays()
    states = arrays.pop("observations")
    del arrays["next_observations"]
    dataset = d3rlpy.dataset.MDPDataset(states[:, None], **arrays)
    assert find_converter(dataset) is find_converter(dataset.episodes) is from_d3rlpy
    logs.assert_same_episodes(from_d3rlpy(dataset), EXPECTED)
    assert dataset.transition_count == EXPECTED.num_transitions

    continuous = d3rlpy.ActionSpace.CONTINUOUS
    components = [np.eye(5, dtype=np.float32)[states], states[:, None] / 2]
    dataset = d3rlpy.dataset.MDPDataset(components, **arrays, action_space=continuous)
    assert from_d3rlpy(dataset).action.shape == (EXPECTED.num_transitions, 1)
    with open(tmp_path / "log.h5", "w+b") as file:
        dataset.dump(file)
    data = from_d3rlpy(tmp_path / "log.h5")
    transitions = [
        dataset.transition_picker(*dataset.buffer[i]) for i in range(len(dataset.buffer))
    ]
    np.testing.assert_array_equal(data.terminated, [item.terminal for item in transitions])
    next_observation = np.array([item.next_observation[0] for item in transitions])
    is_nonterminal = ~data.terminated
    np.testing.assert_array_equal(
        data.next_observation[0][is_nonterminal], next_observation[is_nonterminal]
    )

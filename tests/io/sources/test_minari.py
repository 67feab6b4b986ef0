"""Datasets written by Minari."""

import dataclasses

import gymnasium
import numpy as np
import pytest

from jaxfqe.io import from_minari
from jaxfqe.io.sources import find_converter
from tests.io.sources import logs

minari = pytest.importorskip("minari")
pytest.importorskip("h5py")
pytestmark = pytest.mark.filterwarnings("ignore::UserWarning")  # about missing dataset metadata


@pytest.fixture
def directory(tmp_path, monkeypatch):
    monkeypatch.setenv("MINARI_DATASETS_PATH", str(tmp_path))
    return tmp_path / "replay-v0"


def collect_dataset(log, env, start=0, **options):
    collector = minari.DataCollector(env, **options)
    for episode in log:
        collector.reset()
        for action in episode.actions:
            collector.step(action + start)
    return collector.create_dataset("replay-v0")


@pytest.mark.parametrize("start", [0, 3])
def test_dataset_object_directory_and_file(directory, start):
    dataset = collect_dataset(
        logs.concatenate_envs(), logs.ReplayEnv(logs.concatenate_envs(), start), start
    )
    for source in (
        dataset,
        directory,
        directory / "data",
        str(directory / "data" / "main_data.hdf5"),
    ):
        assert find_converter(source) is from_minari
        data = from_minari(source)
        logs.assert_same_episodes(data, logs.build_expected_episodes())
        assert data.labels.get_action_label(1) == 1 + start


def test_filtered_episodes_keep_their_ids(directory):
    log = logs.concatenate_envs()[:8]
    dataset = collect_dataset(log, logs.ReplayEnv(log), data_format="arrow")
    long_ids = [index for index, episode in enumerate(log) if len(episode.actions) > 3]
    subset = dataset.filter_episodes(lambda episode: len(episode) > 3)
    for source in (subset, list(subset)):
        data = from_minari(source)
        logs.assert_same_episodes(data, logs.build_expected_episodes().select(long_ids))
        assert data.labels.episodes.tolist() == long_ids
    with pytest.raises(ValueError, match="load_dataset"):
        from_minari(directory.parent)


@pytest.mark.parametrize("data_format", ["hdf5", "arrow", "parquet"])
def test_discrete_spaces_are_encoded_alike_from_every_source(directory, data_format):
    spaces, log = gymnasium.spaces, logs.concatenate_envs()[:12]
    pair = spaces.Tuple([spaces.Discrete(5, start=1), spaces.Box(0, 5, (2, 3))])
    env = gymnasium.wrappers.TransformObservation(
        logs.ReplayEnv(log, 1),
        lambda state: {"id": state, "pair": (state, np.full((2, 3), state - 1, np.float32))},
        spaces.Dict(id=spaces.Discrete(5, start=1), pair=pair),
    )
    dataset = collect_dataset(log, env, 1, data_format=data_format)

    def nest(state):
        return {"id": state, "pair": (state, np.tile(state[:, None, None], (1, 2, 3)))}

    expected = logs.build_expected_episodes(log)
    expected = dataclasses.replace(
        expected,
        observation=nest(expected.observation),
        next_observation=nest(expected.next_observation),
    )
    for source in (dataset, directory, directory / "data"):
        assert find_converter(source) is from_minari
        logs.assert_same_episodes(from_minari(source), expected)
    options = {"observation_space": env.observation_space, "action_space": env.action_space}
    logs.assert_same_episodes(from_minari(list(dataset), **options), expected)
    assert "pass the dataset or its `action_space`" in from_minari(list(dataset)).labels.notes[1]


@pytest.mark.parametrize("data_format", ["hdf5", "arrow"])
def test_nested_observations_with_text(directory, data_format):
    spaces, log, words = gymnasium.spaces, logs.concatenate_envs()[:4], "abcde"
    pair = spaces.Tuple([spaces.Discrete(5), spaces.Box(0, 5, (2,))])
    env = gymnasium.wrappers.TransformObservation(
        logs.ReplayEnv(log),
        lambda state: {"mission": words[state], "pair": (state, np.full(2, state, np.float32))},
        spaces.Dict(mission=spaces.Text(1), pair=pair),
    )
    expected = logs.build_expected_episodes(log)
    logged_states = np.unique(np.concatenate([episode.states for episode in log]))
    for source in (collect_dataset(log, env, data_format=data_format), directory):
        next_observation = from_minari(source).next_observation
        np.testing.assert_array_equal(
            logged_states[next_observation["mission"]], expected.next_observation
        )
        np.testing.assert_array_equal(next_observation["pair"][0], expected.next_observation)
        np.testing.assert_array_equal(next_observation["pair"][1][:, 1], expected.next_observation)


@pytest.mark.parametrize("data_format", ["hdf5", "arrow"])
def test_jpeg_images_are_not_read_as_vectors(directory, data_format):
    pytest.importorskip("PIL")
    log, shape = logs.concatenate_envs()[:2], (32, 32, 3)
    env = gymnasium.wrappers.TransformObservation(
        logs.ReplayEnv(log),
        lambda state: np.zeros(shape, np.uint8),
        gymnasium.spaces.Box(0, 255, shape, np.uint8),
    )
    assert (
        from_minari(
            collect_dataset(log, env, jpeg_encoding=True, data_format=data_format)
        ).observation.shape[1:]
        == shape
    )
    with pytest.raises(ValueError, match="JPEG"):
        from_minari(directory)


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        (
            {"observations": np.zeros(2)},
            "episode 7 has 2 rewards, so its `observations` must have 3",
        ),
        ({"truncations": np.array([True, False])}, "episode 7 is truncated at step 0"),
        ({"terminations": np.array([True, False])}, "terminated is true in episode 7, row 0"),
        ({"rewards": np.array([1, np.nan])}, "reward is NaN or infinite in episode 7, row 1"),
        ({"actions": {"a": np.zeros(2)}}, "Concatenate them into one array"),
        ({"rewards": np.zeros(0)}, "has no steps"),
    ],
)
def test_invalid_input_is_reported(changes, message):
    pair = np.zeros(2, int)
    episode = minari.EpisodeData(7, np.zeros(3, int), pair, pair, pair, pair, {})
    with pytest.raises(ValueError, match=message):
        from_minari([dataclasses.replace(episode, **changes)])

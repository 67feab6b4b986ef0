"""One log of ragged, terminated and truncated episodes, in the format of each source."""

import itertools
import json
from typing import NamedTuple

import gymnasium
import jax
import numpy as np

from jaxfqe import Episodes

NUM_STATES, NUM_ACTIONS, NUM_ENVS, TIME_LIMIT = 5, 2, 3, 6
LENGTHS = [1, 1, 2, 3, 4, 5, TIME_LIMIT, TIME_LIMIT]


class Episode(NamedTuple):
    states: np.ndarray  # [T + 1]
    actions: np.ndarray
    rewards: np.ndarray
    terminated: bool


def sample_env_episodes(seed):
    """Sample each env's episodes. All envs have equal numbers of steps and resets."""
    rng = np.random.default_rng(seed)

    def sample_episode(length):
        states = rng.integers(NUM_STATES, size=length + 1)
        rewards = rng.integers(1, 9, length) / 4
        terminated = bool(length < TIME_LIMIT and rng.random() < 0.7)
        return Episode(states, rng.integers(NUM_ACTIONS, size=length), rewards, terminated)

    return [
        [sample_episode(length) for length in rng.permutation(LENGTHS)] for _ in range(NUM_ENVS)
    ]


ENV_EPISODES = sample_env_episodes(0)


def concatenate_envs(env_episodes=ENV_EPISODES):
    return list(itertools.chain(*env_episodes))


def build_columns(log):
    """Return the columns of `log`, with one row per step."""
    rows = [
        {
            "episode": index,
            "step": step,
            "observation": episode.states[step],
            "action": episode.actions[step],
            "reward": episode.rewards[step],
            "next_observation": episode.states[step + 1],
            "terminated": step + 1 == len(episode.actions) and episode.terminated,
            "truncated": step + 1 == len(episode.actions) and not episode.terminated,
        }
        for index, episode in enumerate(log)
        for step in range(len(episode.actions))
    ]
    return {name: np.array([row[name] for row in rows]) for name in rows[0]}


def build_expected_episodes(log=None, final_observations=True):
    columns = build_columns(log or concatenate_envs())
    del columns["step"]
    is_excluded = columns.pop("truncated") & (not final_observations)
    return Episodes.from_transitions(
        **{name: column[~is_excluded] for name, column in columns.items()}
    )


def assert_same_episodes(data, expected_data):
    assert data.status == 0
    data, expected_data = data.remove_padding(), expected_data.remove_padding()
    for name in ("length", "from_start", "terminated", "action", "reward", "observation"):
        jax.tree.map(
            np.testing.assert_array_equal, getattr(data, name), getattr(expected_data, name)
        )
    is_nonterminal = ~expected_data.terminated
    jax.tree.map(
        lambda left, right: np.testing.assert_array_equal(
            left[is_nonterminal], right[is_nonterminal]
        ),
        data.next_observation,
        expected_data.next_observation,
    )


def build_same_step_rollout(env_episodes=ENV_EPISODES):
    """Return [time, env] arrays in the format of gymnax."""
    columns = build_columns(concatenate_envs(env_episodes))
    del columns["episode"], columns["step"]
    columns = {name: column.reshape(len(env_episodes), -1).T for name, column in columns.items()}
    final = columns["next_observation"]
    is_end = columns["terminated"] | columns["truncated"]
    returned = np.where(is_end, np.roll(columns["observation"], -1, 0), final)
    return columns | {"next_observation": returned, "final_observation": final}


def build_d4rl_arrays(log=None):
    columns = build_columns(log or concatenate_envs())
    names = {"terminated": "terminals", "truncated": "timeouts"}
    del columns["episode"], columns["step"]
    return {names.get(name, name + "s"): column for name, column in columns.items()}


def build_rllib_batches(size=7):
    """Return batches that split episodes, as the fragments of RLlib do."""
    names = ["eps_id", "t", "obs", "actions", "rewards", "new_obs", "terminateds", "truncateds"]
    columns = dict(zip(names, build_columns(concatenate_envs()).values(), strict=True))
    starts = range(0, len(columns["t"]), size)
    return [
        {name: column[start : start + size] for name, column in columns.items()} for start in starts
    ]


def write_rllib(path, batches):
    records = ({name: column.tolist() for name, column in batch.items()} for batch in batches)
    path.write_text("".join(json.dumps({"type": "SampleBatch"} | row) + "\n" for row in records))
    return path


class ReplayEnv(gymnasium.Env):
    """An env that replays `log` and ignores the actions. Its ids begin at `start`."""

    def __init__(self, log, start=0):
        self.observation_space = gymnasium.spaces.Discrete(NUM_STATES, start=start)
        self.action_space = gymnasium.spaces.Discrete(NUM_ACTIONS, start=start)
        self.log, self.start = itertools.cycle(log), start

    def reset(self, *, seed=None, options=None):
        self.episode, self.time = next(self.log), 0
        return self.episode.states[0] + self.start, {}

    def step(self, action):
        self.time += 1
        states, _, rewards, terminated = self.episode
        is_end = self.time == len(rewards)
        flags = is_end and terminated, is_end and not terminated
        return states[self.time] + self.start, rewards[self.time - 1], *flags, {}


def make_vector_env(mode, start=0):
    env_factories = [lambda log=log: ReplayEnv(log, start) for log in ENV_EPISODES]
    return gymnasium.vector.SyncVectorEnv(env_factories, copy=False, autoreset_mode=mode)


def get_vector_actions(mode):
    """Return the logged actions [time, env], with an extra one for each next-step reset."""
    reset_actions = [0] * (mode.name == "NEXT_STEP")
    return np.transpose(
        [
            [action for episode in log for action in (*episode.actions, *reset_actions)]
            for log in ENV_EPISODES
        ]
    )

"""Example logs, as tables and as the transitions that they encode."""

import io

import numpy as np
import pandas as pd

import jaxfqe as fqe

CLINIC_CSV = """\
patient,step,state,action,reward,next_state,terminated
ann,0,mild,wait,-0.5,sévère,0
ann,1,sévère,treat,-1.25,mild,0
ann,2,mild,treat,1000.5,well,1
bob,0,sévère,wait,-2,dead,1
cy,0,mild,treat,0.25,mild,0
cy,1,mild,wait,-0.5,sévère,0
"""
TRANSITIONS = [
    ("ann", "mild", "wait", -0.5, "sévère"),
    ("ann", "sévère", "treat", -1.25, "mild"),
    ("ann", "mild", "treat", 1000.5, None),
    ("bob", "sévère", "wait", -2.0, None),
    ("cy", "mild", "treat", 0.25, "mild"),
    ("cy", "mild", "wait", -0.5, "sévère"),
]


def make_clinic_frame():
    return pd.read_csv(io.StringIO(CLINIC_CSV))


def list_transitions(data):
    """List the transitions by their labels, with None as the next state of a terminal one."""
    labels = data.labels
    return [
        (
            labels.get_episode_label(data.episode[row]),
            labels.get_state_label(data.observation[row]),
            labels.get_action_label(data.action[row]),
            float(data.reward[row]),
            None if data.terminated[row] else labels.get_state_label(data.next_observation[row]),
        )
        for row in range(data.num_transitions)
    ]


def join_notes(data):
    return " ".join(data.labels.notes)


def sample_columns(seed, num_episodes=30, has_vectors=False):
    """Sample ragged episodes of at least one step, some terminated and some truncated."""
    rng = np.random.default_rng(seed)
    length = np.append(1, rng.integers(1, 7, num_episodes - 1))
    episode = np.repeat(np.arange(num_episodes), length)
    row_count, last_rows = len(episode), np.cumsum(length) - 1
    observations = (
        rng.normal(size=(2, row_count, 3)).round(3)
        if has_vectors
        else rng.integers(0, 4, (2, row_count))
    )
    next_observation = np.roll(observations[0], -1, axis=0)
    next_observation[last_rows] = observations[1][last_rows]
    return {
        "episode": episode,
        "step": np.arange(row_count) - np.repeat(last_rows + 1 - length, length),
        "observation": observations[0],
        "action": rng.integers(0, 2, row_count),
        "reward": rng.normal(size=row_count).round(3),
        "next_observation": next_observation,
        "terminated": np.isin(np.arange(row_count), last_rows[rng.random(num_episodes) < 0.6]),
    }


def build_episodes(columns):
    return fqe.Episodes.from_transitions(
        **{name: column for name, column in columns.items() if name != "step"}
    )


def assert_same_episodes(data, expected):
    for name in ("episode", "observation", "action", "reward", "next_observation", "terminated"):
        np.testing.assert_array_equal(getattr(data, name), getattr(expected, name), name)

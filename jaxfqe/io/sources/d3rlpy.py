"""The episodes of d3rlpy, which have T observations and so lack the final one."""

from __future__ import annotations

import itertools
from typing import Any

import jax
import numpy as np

from jaxfqe._core.typing import PyTree
from jaxfqe.episodes import Episodes
from jaxfqe.io.assembly import get_step_indices
from jaxfqe.io.sources import hdf5
from jaxfqe.io.sources.steps import (
    as_ids,
    concatenate_episodes,
    convert_steps,
    get_next_rows,
    is_id_column,
    mark_episode_starts,
)
from jaxfqe.labels import Labels

_STEP_FIELDS = ("observations", "actions", "rewards")
_FIELDS = (*_STEP_FIELDS, "terminated")


def from_d3rlpy(source: Any) -> Episodes:
    """Convert a d3rlpy dataset.

    As in d3rlpy, a truncated episode of T rows has T - 1 transitions. One column of non-negative
    integers is read as ids, unless the dataset declares continuous actions.

    Args:
        source: An `MDPDataset`, a `ReplayBuffer`, a list of episodes, or the path of a dumped file.

    Returns:
        The episodes.

    Raises:
        ValueError: If `source` has another type, is empty, or has arrays of inconsistent shapes.
    """
    episodes = _read_file(source) if hdf5.is_path(source) else _read_objects(source)
    lengths = [_get_length(index, episode) for index, episode in enumerate(episodes)]
    if not lengths:
        raise ValueError("the d3rlpy dataset has no steps, but must have at least one episode.")
    observation, action, reward = (
        concatenate_episodes(name, [episode[name] for episode in episodes]) for name in _STEP_FIELDS
    )
    action_space = getattr(getattr(source, "dataset_info", None), "action_space", None)
    has_action_ids = is_id_column(action) and getattr(action_space, "name", "") != "CONTINUOUS"
    observation = as_ids(observation) if is_id_column(observation) else observation
    is_start = mark_episode_starts(lengths)
    is_last = get_next_rows(is_start)
    terminated = np.repeat([bool(episode["terminated"]) for episode in episodes], lengths)
    columns = {
        "observation": observation,
        "action": as_ids(action) if has_action_ids else action,
        "reward": reward[:, 0] if reward.shape[1:] == (1,) else reward,
        "next_observation": get_next_rows(observation),
        "terminated": is_last & terminated,
    }
    labels = Labels(rows=np.asarray(get_step_indices(is_start)))
    return convert_steps(
        columns, is_start=is_start, has_next=~is_last, end_reason="by `terminated`", labels=labels
    )


def _read_objects(source: Any) -> list[dict[str, PyTree]]:
    try:
        return [
            {name: _convert_field(getattr(episode, name)) for name in _FIELDS}
            for episode in getattr(source, "episodes", source)
        ]
    except (AttributeError, TypeError) as error:
        raise ValueError(
            f"cannot read a {type(source).__name__} ({error}). "
            "Pass a d3rlpy dataset, a list of its episodes or the path of a dumped file."
        ) from error


def _convert_field(value: Any) -> PyTree:
    """Convert to NumPy. d3rlpy stores the components of a tuple observation in a list."""
    return tuple(map(np.asarray, value)) if isinstance(value, list | tuple) else np.asarray(value)


def _read_file(path: Any) -> list[dict[str, PyTree]]:
    with hdf5.open_file(path) as file:

        def load_field(key: str) -> PyTree:
            keys = itertools.takewhile(file.__contains__, (f"{key}_{i}" for i in itertools.count()))
            components = tuple(hdf5.load_node(file[component_key]) for component_key in keys)
            return components or hdf5.load_node(file[key])

        indices = range(int(file["num_episodes"][()]))
        return [{name: load_field(f"{name}_{index}") for name in _FIELDS} for index in indices]


def _get_length(index: int, episode: dict[str, PyTree]) -> int:
    shapes = [leaf.shape for name in _STEP_FIELDS for leaf in jax.tree.leaves(episode[name])]
    if len({shape[:1] for shape in shapes}) > 1 or shapes[0][:1] in ((), (0,)):
        raise ValueError(
            f"the observations, actions and rewards of episode {index} have shapes {shapes}, but "
            "each must have one row per step, and at least one."
        )
    return shapes[0][0]

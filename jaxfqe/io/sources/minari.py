"""The episodes of Minari, which have T + 1 observations and T rows of the other fields."""

from __future__ import annotations

import json
from collections.abc import Iterable, Iterator, Mapping
from pathlib import Path
from typing import Any

import jax
import numpy as np

from jaxfqe._core.arrays import as_arrays, take
from jaxfqe._core.typing import PyTree
from jaxfqe.episodes import Episodes
from jaxfqe.io.assembly import get_empty_episode_notes, get_step_indices
from jaxfqe.io.sources import hdf5
from jaxfqe.io.sources.steps import (
    concatenate_episodes,
    convert_steps,
    mark_episode_starts,
    require_array_actions,
)
from jaxfqe.labels import Labels

_FIELDS = ("observations", "actions", "rewards", "terminations", "truncations")
_SPACE_NAMES = ("observation_space", "action_space")
_JPEG_SIGNATURE = (0xFF, 0xD8, 0xFF)

type _Episode = tuple[Any, dict[str, PyTree]]  # its id and its fields
type _Space = Mapping[str, Any]  # the attributes of a Gymnasium space


def from_minari(
    source: Any, *, observation_space: Any = None, action_space: Any = None
) -> Episodes:
    """Convert a Minari dataset.

    As in `envs.collect`, the values of `Discrete` spaces are encoded from 0. So is text.

    Args:
        source: A `MinariDataset`, a list of its episodes, or the path of its HDF5 file or
            directory.
        observation_space: The dataset's Gymnasium space, which a list of episodes lacks. It is
            needed only if it contains a `Discrete` space that does not start at 0.
        action_space: Likewise, for the actions.

    Returns:
        The episodes, labeled with their Minari ids.

    Raises:
        ValueError: If `source` has another type, is empty, or has an inconsistent episode.
    """
    if hdf5.is_path(source):
        all_episodes, spaces = _read_file(find_main_file(Path(source).expanduser()))
    else:
        all_episodes = _read_objects(source)
        spaces = [_get_attributes(getattr(source, name, None)) for name in _SPACE_NAMES]
    given_spaces = map(_get_attributes, (observation_space, action_space))
    spaces = [given or space for given, space in zip(given_spaces, spaces, strict=True)]
    episodes = [
        (episode_id, fields) for episode_id, fields in all_episodes if len(fields["rewards"])
    ]
    if not episodes:
        raise ValueError("the Minari dataset has no steps, but must have at least one.")
    for episode_id, fields in episodes:
        _validate_episode(episode_id, fields)
    arrays = {
        name: concatenate_episodes(name, [fields[name] for _, fields in episodes])
        for name in _FIELDS
    }
    require_array_actions(arrays["actions"])
    observations, state_labels = _encode_values(arrays["observations"], spaces[0])
    actions, action_labels = _encode_values(arrays["actions"], spaces[1])

    is_start = mark_episode_starts([len(fields["rewards"]) for _, fields in episodes])
    # Each episode has one more observation than steps.
    observation_rows = np.arange(len(is_start)) + np.cumsum(is_start) - 1
    columns = {
        "observation": take(observations, observation_rows),
        "action": actions,
        "reward": arrays["rewards"],
        "next_observation": take(observations, observation_rows + 1),
        "terminated": arrays["terminations"],
    }
    num_empty = len(all_episodes) - len(episodes)
    labels = Labels(
        episodes=np.array([episode_id for episode_id, _ in episodes]),
        states=state_labels,
        actions=action_labels,
        rows=np.asarray(get_step_indices(is_start)),
        notes=(*get_empty_episode_notes(num_empty), *_get_space_notes(arrays, spaces)),
    )
    return convert_steps(columns, is_start=is_start, end_reason="by `terminations`", labels=labels)


def find_main_file(path: Path) -> Path:
    """Return the HDF5 file or Arrow directory of the dataset at `path`, or else `path`."""
    candidates = (path / "main_data.hdf5", path / "data" / "main_data.hdf5")
    default = path / "data" if is_arrow_directory(path / "data") else path
    return next((candidate for candidate in candidates if candidate.is_file()), default)


def is_arrow_directory(path: Path) -> bool:
    """Return whether `path` has a dataset's metadata, and a directory for each episode."""
    return (path / "metadata.json").is_file() and any(path.glob("[0-9]*/metadata.json"))


def is_episode_name(name: str) -> bool:
    """Return whether `name` is that of an episode's group in a Minari file."""
    return name.startswith("episode_") and name.removeprefix("episode_").isdecimal()


def _read_objects(source: Iterable[Any]) -> list[_Episode]:
    try:
        return [
            (episode.id, {name: as_arrays(getattr(episode, name)) for name in _FIELDS})
            for episode in source
        ]
    except (AttributeError, TypeError) as error:
        raise ValueError(
            f"cannot read a {type(source).__name__} ({error}). "
            "Pass a MinariDataset, a list of its episodes or the path of its HDF5 file."
        ) from error


def _read_file(path: Path) -> tuple[list[_Episode], list[_Space]]:
    """Read the episodes in a file, and the spaces from the metadata in its directory."""
    if is_arrow_directory(path):
        from jaxfqe.io.sources.minari_arrow import read_episode_directories  # imports pyarrow

        metadata, spaces = _read_metadata(path / "metadata.json")
        data_format = "parquet" if metadata.get("data_format") == "parquet" else "arrow"
        return read_episode_directories(path, data_format, spaces), spaces
    if path.is_dir():
        raise ValueError(
            f"{path} has no main_data.hdf5 and no episode directories. Pass the directory of one "
            "dataset, or `minari.load_dataset(...)`."
        )
    with hdf5.open_file(path) as file:
        ids = sorted(int(name.removeprefix("episode_")) for name in file if is_episode_name(name))
        episodes = [
            (index, {name: hdf5.load_node(file[f"episode_{index}/{name}"]) for name in _FIELDS})
            for index in ids
        ]
    for leaf in jax.tree.leaves([fields for _, fields in episodes[:1]]):
        row = leaf[0] if leaf.ndim and len(leaf) else None
        if isinstance(row, np.ndarray) and row.ndim == 1 and tuple(row[:3]) == _JPEG_SIGNATURE:
            raise ValueError(f"{path} contains JPEG images. Pass `minari.load_dataset(...)`.")
    return episodes, _read_metadata(path.with_name("metadata.json"))[1]


def _read_metadata(metadata_path: Path) -> tuple[Mapping[str, Any], list[_Space]]:
    try:
        metadata = json.loads(metadata_path.read_bytes()) if metadata_path.is_file() else {}
        return metadata, [json.loads(metadata.get(name, "{}")) for name in _SPACE_NAMES]
    except (ValueError, TypeError, AttributeError, RecursionError) as error:
        raise ValueError(
            f"{metadata_path} is corrupt ({error}). Download the dataset again."
        ) from None


def _validate_episode(episode_id: object, fields: dict[str, PyTree]) -> None:
    step_count = len(fields["rewards"])
    for name, tree in fields.items():
        expected_count = step_count + (name == "observations")
        for leaf in jax.tree.leaves(tree):
            if leaf.shape[:1] != (expected_count,):
                raise ValueError(
                    f"episode {episode_id} has {step_count} rewards, so its `{name}` must have "
                    f"{expected_count} rows, but has shape {leaf.shape}. Repair or exclude it."
                )
    if np.any(fields["truncations"][:-1]):
        raise ValueError(
            f"episode {episode_id} is truncated at step {fields['truncations'].argmax()}, but "
            "continues. Split it there."
        )


def _get_attributes(space: Any) -> _Space:
    return space if isinstance(space, dict) else getattr(space, "__dict__", {})


def _get_space_notes(arrays: dict[str, PyTree], spaces: list[_Space]) -> Iterator[str]:
    """Yield a note for integers without a space, unless their minimum shows that it starts at 0."""
    for name, space_name, space in zip(_FIELDS, _SPACE_NAMES, spaces, strict=False):
        leaves = [] if space else jax.tree.leaves(arrays[name])
        if any(leaf.ndim == 1 and leaf.dtype.kind in "iu" and leaf.min() for leaf in leaves):
            yield (
                f"The {name} are used as ids unchanged, because their space is unknown. If it does "
                f"not start at 0, pass the dataset or its `{space_name}`."
            )


def _encode_values(values: PyTree, space: _Space) -> tuple[PyTree, np.ndarray | None]:
    """Encode text and the values of a `Discrete` space as ids from 0, and return their labels."""
    if not isinstance(values, np.ndarray):
        # Gymnasium's attribute is `spaces`, and Minari's metadata has `subspaces`.
        subspaces = space.get("spaces") or space.get("subspaces")

        def encode_item(key: Any) -> PyTree:
            return _encode_values(values[key], _get_attributes(subspaces and subspaces[key]))[0]

        if isinstance(values, Mapping):
            return {key: encode_item(key) for key in values}, None
        return tuple(map(encode_item, range(len(values)))), None
    if values.dtype.kind in "OSU":
        distinct, ids = np.unique(values, return_inverse=True)
        labels = [value.decode() if isinstance(value, bytes) else str(value) for value in distinct]
        return ids.astype(np.int32), np.array(labels, object)
    if "n" in space and (start := int(space.get("start", 0))):
        return values - start, start + np.arange(space["n"])
    return values, None

"""Converters from the datasets, buffers and rollouts of RL libraries to `Episodes`.

None of those libraries is imported: each converter reads their objects by attribute.
"""

from __future__ import annotations

from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any

from jaxfqe.episodes import Episodes
from jaxfqe.io.sources import d4rl, hdf5, minari
from jaxfqe.io.sources.d3rlpy import from_d3rlpy
from jaxfqe.io.sources.d4rl import from_d4rl
from jaxfqe.io.sources.minari import from_minari
from jaxfqe.io.sources.rollouts import from_flashbax, from_rollout

__all__ = [
    "find_converter",
    "from_d3rlpy",
    "from_d4rl",
    "from_flashbax",
    "from_minari",
    "from_rllib",
    "from_rollout",
    "record",
]


def from_rllib(source: Any, **options: Any) -> Episodes:
    """Convert the offline data of RLlib.

    Args:
        source: Path of its `output` directory, of a JSON or Parquet file or of a directory of
            them; sample batches; or episodes.
        **options: Options of `jaxfqe.read`. The legacy `dones` column includes truncations, which
            `time_limit` identifies. It is inferred if many episodes have the maximum length.

    Returns:
        The episodes.

    Raises:
        ValueError: If a batch is invalid, has pickled columns, or has several agents.
    """
    from jaxfqe.io.sources.rllib import read_rllib  # imports pyarrow

    return read_rllib(source, options)


def record(envs: Any) -> Any:
    """Wrap a Gymnasium vector env to record its steps, in any autoreset mode.

    Args:
        envs: A `gymnasium.vector.VectorEnv`.

    Returns:
        A vector env whose method `episodes()` returns all steps so far as `Episodes`.

    Raises:
        ValueError: If `envs` is not a vector env.
    """
    from jaxfqe.io.sources.vector_envs import Recorder  # imports gymnasium

    return Recorder(envs)


def find_converter(source: Any) -> Callable[..., Episodes] | None:
    """Return the converter for an object or path in a library's format, or None for a table."""
    if hdf5.is_path(source):
        return _find_file_converter(Path(source).expanduser())
    if isinstance(source, list | tuple) and source:
        module_name = type(source[0]).__module__
    else:
        module_name = type(source).__module__
    if module_name.startswith("ray.rllib."):
        return from_rllib
    if isinstance(source, Mapping):
        return from_d4rl if d4rl.has_d4rl_names(source) else None
    return {"minari": from_minari, "d3rlpy": from_d3rlpy}.get(module_name.partition(".")[0])


def _find_file_converter(path: Path) -> Callable[..., Episodes] | None:
    path = minari.find_main_file(path)
    if minari.is_arrow_directory(path):
        return from_minari
    if path.suffix.lower() not in (".h5", ".hdf5"):
        from jaxfqe.io.sources.rllib import is_rllib_output

        return from_rllib if is_rllib_output(path) else None
    with hdf5.open_file(path) as file:
        names = list(file)
    if names and all(map(minari.is_episode_name, names)):
        return from_minari
    if {"num_episodes", "columns"} <= set(names):
        return from_d3rlpy
    return from_d4rl if d4rl.has_d4rl_names(names) else None

"""The Arrow and Parquet formats of Minari, with one directory per episode."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import pyarrow as pa
import pyarrow.dataset

from jaxfqe._core.typing import PyTree


def read_episode_directories(
    path: Path, data_format: str, spaces: Sequence[Mapping[str, Any]]
) -> list[tuple[int, dict[str, PyTree]]]:
    """Read the id and the fields of each episode, given its observation and action spaces."""
    episodes = []
    for index in sorted(int(child.name) for child in path.iterdir() if child.name.isdecimal()):
        try:
            table = pyarrow.dataset.dataset(
                path / str(index), format=data_format, ignore_prefixes=["_", ".", "metadata.json"]
            ).to_table(use_threads=False)
            steps = table[:-1]  # the last row has only the final observation
            fields = {
                "observations": _decode_column(table["observations"].combine_chunks(), spaces[0]),
                "actions": _decode_column(steps["actions"].combine_chunks(), spaces[1]),
            }
            for name in ("rewards", "terminations", "truncations"):
                fields[name] = steps[name].to_numpy()
        except (pa.ArrowException, OSError, KeyError) as error:
            raise ValueError(
                f"episode {index} in {path} is corrupt ({error}). Download the dataset again."
            ) from None
        episodes.append((index, fields))
    return episodes


def _decode_column(column: pa.Array, space: Mapping[str, Any]) -> PyTree:
    subspaces = space.get("subspaces")
    if isinstance(subspaces, Mapping):
        return {name: _decode_column(column.field(name), item) for name, item in subspaces.items()}
    if subspaces is not None:
        return tuple(_decode_column(column.field(str(i)), item) for i, item in enumerate(subspaces))
    if pa.types.is_binary(column.type):
        raise ValueError("the dataset contains JPEG images. Pass `minari.load_dataset(...)`.")
    if pa.types.is_fixed_size_list(column.type):
        shape = space.get("shape", [column.type.list_size])
        return column.flatten().to_numpy(zero_copy_only=False).reshape(len(column), *shape)
    return column.to_numpy(zero_copy_only=False)

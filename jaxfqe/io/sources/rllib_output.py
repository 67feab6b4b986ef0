"""The output of RLlib's offline env runners: `ENV/run-WORKER-COUNTER/*.parquet`."""

from __future__ import annotations

import re
from collections.abc import Callable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np
import pyarrow as pa

from jaxfqe._core.extras import import_extra
from jaxfqe._core.formatting import format_value

EPISODE_COLUMN = "item"  # of msgpack episodes
_RUN_NAME = re.compile(r"run-\d{6,}-\d{5,}")
_PICKLE_EXTENSION = "ray.data.arrow_pickled_object"


def find_runs(path: Path) -> list[Path]:
    """List the run directories at most two levels below `path`, by worker and in time order."""
    candidates = [path, *path.glob("run-*"), *path.glob("*/run-*")]
    return sorted(run for run in candidates if _RUN_NAME.fullmatch(run.name) and run.is_dir())


def read_runs[Rows: (list[Any], pa.Table)](
    runs: Sequence[Path], read_run: Callable[[Path], Rows]
) -> list[Rows]:
    """Read `runs`, except those that the next one repeats.

    Without `output_max_rows_per_file`, a worker writes all its earlier samples again in each run.
    """
    contents: list[Rows] = []
    for rows in filter(len, map(read_run, runs)):
        previous = contents[-1] if contents else rows
        if len(previous) < len(rows) and rows[: len(previous)] == previous:
            contents.pop()
        contents.append(rows)
    return contents


def read_parquet_files(files: Sequence[Path]) -> pa.Table:
    """Concatenate `files`, with the storage arrays in place of Ray's extension types."""
    import pyarrow.parquet

    tables = []
    for file in files:
        try:
            with pyarrow.parquet.ParquetFile(file) as reader:
                tables.append(remove_extension_types(reader.read()))
        except pa.ArrowException as error:
            raise ValueError(f"{file} is corrupt or not a Parquet file: {error}") from None
    return concatenate_tables(tables)


def concatenate_tables(tables: Sequence[pa.Table]) -> pa.Table:
    try:
        return pa.concat_tables(tables or [pa.table({})], promote_options="permissive")
    except pa.ArrowException as error:
        raise ValueError(
            f"the files have different columns ({error}). Pass the directory of one env."
        ) from None


def remove_extension_types(table: pa.Table) -> pa.Table:
    """Replace extension arrays by their storage, and refuse or drop those that hold pickles."""
    columns = {}
    for field, column in zip(table.schema, table.columns, strict=True):
        extension_name = (field.metadata or {}).get(b"ARROW:extension:name", b"").decode()
        if isinstance(field.type, pa.BaseExtensionType):  # Ray registers them when it is imported
            extension_name = field.type.extension_name
            chunks = [chunk.storage for chunk in column.chunks]
            column = pa.chunked_array(chunks, field.type.storage_type)
        if extension_name != _PICKLE_EXTENSION:
            columns[field.name] = column
        elif field.name in ("obs", "new_obs", "actions", "rewards"):
            raise ValueError(
                f"{format_value(field.name)} contains pickles, which can execute arbitrary code "
                "and are never loaded. Configure RLlib with `output_write_episodes=True`."
            )
    return pa.table(columns)


def unpack_episodes(column: pa.ChunkedArray) -> Iterator[dict[str, Any]]:
    """Yield the batch of each msgpack state of a `SingleAgentEpisode`."""
    purpose = "reading the episodes that RLlib writes with `output_write_episodes=True`"
    msgpack = import_extra("msgpack", "rllib", purpose)
    for index, cell in enumerate(column):
        try:
            options = {"object_hook": _decode_array, "use_list": False, "strict_map_key": False}
            yield _convert_state(msgpack.unpackb(cell.as_py(), **options))
        except (msgpack.UnpackException, ValueError, KeyError, TypeError) as error:
            raise ValueError(
                f"row {index} is not a msgpack episode of RLlib ({error!r}). Write the log again, "
                "or with `output_write_episodes=False`."
            ) from None


def _decode_array(node: dict[Any, Any]) -> Any:
    """Decode the arrays of msgpack-numpy, whose own decoder would unpickle object arrays."""
    if b"nd" not in node:
        return node
    if node.get(b"kind"):  # objects or records, as in `infos`
        return None
    return np.frombuffer(node[b"data"], node[b"type"]).reshape(node.get(b"shape", ()))


def _convert_state(state: Mapping[str, Any]) -> dict[str, Any]:
    def get_cells(buffer: Mapping[str, Any]) -> list[Any]:
        if buffer["finalized"]:
            raise ValueError("its buffers are arrays, but RLlib writes lists")
        return list(buffer["data"][buffer["lookback"] :])  # the lookback repeats earlier steps

    observations, rewards = get_cells(state["observations"]), get_cells(state["rewards"])
    is_last = np.arange(len(rewards)) == len(rewards) - 1
    outputs = state["extra_model_outputs"] or {}
    return {
        "eps_id": [state["id_"]] * len(rewards),
        "t": state["t_started"] + np.arange(len(rewards)),
        "obs": observations[:-1],
        "new_obs": observations[1:],
        "actions": get_cells(state["actions"]),
        "rewards": rewards,
        "terminateds": is_last & bool(state["is_terminated"]),
        "truncateds": is_last & bool(state["is_truncated"]),
    } | {name: get_cells(outputs[name]) for name in ("action_logp",) if outputs.get(name)}

"""The logs of RLlib, whose concatenated batches are read as a table."""

from __future__ import annotations

import dataclasses
import json
import re
from collections.abc import Collection, Iterable, Iterator, Mapping
from pathlib import Path
from typing import Any

import jax
import numpy as np
import pyarrow as pa

from jaxfqe._core.formatting import format_list, format_value
from jaxfqe.episodes import Episodes
from jaxfqe.io.layout import Layout
from jaxfqe.io.sources import rllib_output
from jaxfqe.io.sources.hdf5 import is_path
from jaxfqe.io.tables.files import JSON_SUFFIXES, get_format_suffix
from jaxfqe.io.tables.json_rows import parse_json, split_lines
from jaxfqe.io.tables.log import read_table
from jaxfqe.io.tables.steps import LZ4_BASE64_PREFIX
from jaxfqe.io.tables.text import read_text

_REQUIRED_KEYS = ("obs", "actions", "rewards")
_OPTIONAL_KEYS = ("eps_id", "t", "new_obs", "terminateds", "truncateds", "dones")
_KEYS = (*_REQUIRED_KEYS, *_OPTIONAL_KEYS, "action_prob", "action_logp", "agent_index")
_AGENT_KEYS = ("agent_id", "module_id")
_PARQUET_SUFFIXES = (".parquet", ".pq")


@dataclasses.dataclass(frozen=True)
class _Batch:
    location: str = dataclasses.field(compare=False)  # for messages
    columns: Mapping[str, Any]


def read_rllib(source: Any, options: dict[str, Any]) -> Episodes:
    """Implement `from_rllib`."""
    layout = Layout(**options)
    layout = dataclasses.replace(layout, paid=layout.paid or "each_step")
    if is_path(source):
        source = _read_path(Path(source).expanduser(), layout.encoding)
    elif isinstance(source, pa.Table):
        source = _convert_table(rllib_output.remove_extension_types(source))
    elif not hasattr(source, "__arrow_c_stream__"):
        records = source if isinstance(source, list | tuple) else [source]
        source = _concatenate_records(records)
    return read_table(source, layout)[0]


def is_rllib_output(path: Path) -> bool:
    """Return whether `path` has run directories, or JSON with a batch per line, not a step."""
    if rllib_output.find_runs(path):
        return True
    files = _list_files(path, JSON_SUFFIXES)
    if not files:
        return False
    with pa.input_stream(str(files[0])) as stream:
        sample = stream.read(1 << 16)
    text = sample.decode(json.detect_encoding(sample), "ignore")
    return re.search(r'"type"\s*:\s*"(Sample|MultiAgent)Batch"', text) is not None


def _list_files(path: Path, suffixes: Collection[str]) -> list[Path]:
    """List the files at `path` by name, which is the time order of each worker's files."""
    files = sorted(path.iterdir()) if path.is_dir() else [path]
    return [file for file in files if get_format_suffix(file) in suffixes]


def _read_path(path: Path, encoding: str | None) -> Any:
    """Return the log at `path` as a table, or `path` if only the table reader knows its format."""
    path.stat()  # a missing file raises `FileNotFoundError`
    runs = rllib_output.find_runs(path) or [path]
    if any(_list_files(run, JSON_SUFFIXES) for run in runs):
        contents = rllib_output.read_runs(runs, lambda run: list(_read_json_batches(run, encoding)))
        return _concatenate_batches([batch for batches in contents for batch in batches])
    if not any(_list_files(run, _PARQUET_SUFFIXES) for run in runs):
        return path
    tables = rllib_output.read_runs(
        runs, lambda run: rllib_output.read_parquet_files(_list_files(run, _PARQUET_SUFFIXES))
    )
    return _convert_table(rllib_output.concatenate_tables(tables))


def _convert_table(table: pa.Table) -> Any:
    """Convert a table of steps or of msgpack episodes to columns that `read_table` detects."""
    names = table.column_names
    if names == [rllib_output.EPISODE_COLUMN]:
        return _concatenate_records(rllib_output.unpack_episodes(table[names[0]]))
    for name in set(names) & set(_KEYS):
        _require_uncompressed(name, "row 0", table[name][:1].to_pylist())
    if "action_logp" in names and "action_prob" not in names:
        table = table.append_column("action_prob", [np.exp(table["action_logp"].to_numpy())])
    # In a log of one agent, these are null.
    return table.drop_columns([n for n in names if n in _AGENT_KEYS and table[n].type == pa.null()])


def _read_json_batches(path: Path, encoding: str | None) -> Iterator[_Batch]:
    for file in _list_files(path, JSON_SUFFIXES):
        for line_number, line in split_lines(read_text(file, encoding)).items():
            try:
                record = parse_json(line, line_number)
            except ValueError as error:
                raise ValueError(f"in {file.name}, {error}") from None
            yield _extract_batch(f"line {line_number} of {file.name}", record)


def _concatenate_records(records: Iterable[Any]) -> dict[str, Any]:
    batches = (_extract_batch(f"batch {index}", record) for index, record in enumerate(records))
    return _concatenate_batches(list(batches))


def _extract_batch(location: str, record: Any) -> _Batch:
    """Extract the columns of a batch, an episode or a single step of one policy."""
    if hasattr(record, "get_sample_batch") and hasattr(record, "is_terminated"):
        if not len(record):
            return _Batch(location, {"rewards": []})
        record = record.get_data_dict() | {"new_obs": record.get_observations(slice(1, None))}
    batches = getattr(record, "policy_batches", None)
    if isinstance(record, Mapping):
        batches = record.get("policy_batches", {None: record})
    if not isinstance(batches, Mapping) or not all(
        isinstance(batch, Mapping) for batch in batches.values()
    ):
        raise ValueError(f"{location} is not an RLlib batch. Pass a mapping from names to columns.")
    if len(batches) != 1:
        raise ValueError(
            f"{location} contains the policies {format_list(batches)}. Pass the batches of one, "
            "as `batch.policy_batches[name]`."
        )
    (batch,) = batches.values()
    if missing_keys := [key for key in _REQUIRED_KEYS if key not in batch]:
        raise ValueError(
            f"{location} lacks {format_list(missing_keys)}. Use `jaxfqe.read` for other names."
        )
    # `dict.items` bypasses the indexing of `SampleBatch`, which maps "dones" to "terminateds".
    items = dict.items(batch) if isinstance(batch, dict) else batch.items()
    columns = {key: value for key, value in items if key in _KEYS}
    for key, value in columns.items():
        _require_uncompressed(key, location, value)
    if not hasattr(columns["rewards"], "__len__"):
        columns = {key: [value] for key, value in columns.items()}
    return _Batch(location, columns)


def _require_uncompressed(key: str, location: str, value: Any) -> None:
    """Raise if RLlib compressed a column, as one string or as one string per cell."""
    is_column = isinstance(value, list) or getattr(value, "ndim", 0) > 0
    cell = value[0] if is_column and len(value) else value
    if isinstance(cell, str) and cell.startswith(LZ4_BASE64_PREFIX):
        raise ValueError(
            f"{format_value(key)} in {location} is a compressed pickle, which can execute "
            "arbitrary code and is never loaded. Configure RLlib with `output_compress_columns=[]`."
        )


def _concatenate_batches(batches: list[_Batch]) -> dict[str, Any]:
    """Concatenate `batches` into columns with names that `read_table` detects."""
    # RLlib emits a chunk without steps for an episode that was only reset.
    nonempty = [
        (batch.location, batch.columns) for batch in batches if len(batch.columns["rewards"])
    ]
    if not nonempty:
        raise ValueError("the RLlib log is empty, but must have at least one step.")
    columns: dict[str, Any] = {key: [] for _, batch in nonempty for key in batch}
    for location, batch in nonempty:
        step_count = len(batch["rewards"])
        for key, column in columns.items():
            cells = _split_into_cells(batch.get(key))
            if len(cells) != step_count:
                raise ValueError(
                    f"{format_value(key)} has {len(cells)} entries in {location}, but 'rewards' "
                    f"has {step_count}. All batches must have the same columns, with one entry "
                    "per step."
                )
            column.extend(cells)
    if len(set(map(str, columns.pop("agent_index", ())))) > 1:
        raise ValueError("the log has several agents. Keep the rows of one `agent_index`.")
    if len(set(map(str, columns.get("t", ())))) == 1:  # some writers store a constant
        del columns["t"]
    log_probabilities = columns.pop("action_logp", None)
    if log_probabilities is not None and "action_prob" not in columns:
        columns["action_prob"] = np.exp(np.array(log_probabilities, float))
    if "terminateds" in columns:
        columns.pop("dones", None)
    return columns


def _split_into_cells(column: Any) -> list[Any]:
    """Return one entry per step of a column, which may be a mapping or tuple of columns."""
    if isinstance(column, Mapping):
        rows = zip(*map(_split_into_cells, column.values()), strict=False)
        return [_convert_cell(dict(zip(column, cells, strict=True))) for cells in rows]
    if isinstance(column, tuple):
        return list(map(_convert_cell, zip(*map(_split_into_cells, column), strict=False)))
    if hasattr(column, "tolist") and np.ndim(column):
        return column.tolist()
    if not isinstance(column, list):
        return []
    is_plain = not column or type(column[0]) in (list, float, int, bool, str)
    return column if is_plain else list(map(_convert_cell, column))


def _convert_cell(cell: Any) -> Any:
    """Convert arrays to lists, and a tuple or a mapping that contains arrays to one vector."""
    if isinstance(cell, Mapping):
        cell = {key: _convert_cell(value) for key, value in cell.items()}
        if not any(isinstance(value, list | dict) for value in cell.values()):
            return cell
    if isinstance(cell, tuple | dict):
        return [value for leaf in jax.tree.leaves(cell) for value in np.ravel(leaf).tolist()]
    return cell.tolist() if hasattr(cell, "tolist") else cell

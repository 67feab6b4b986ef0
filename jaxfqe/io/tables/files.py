"""Loading of a `RawTable` from a source in any supported format."""

from __future__ import annotations

import os
import struct
from collections.abc import Collection
from pathlib import Path
from typing import Any

import pyarrow as pa

from jaxfqe._core.extras import import_extra
from jaxfqe.io.layout import Layout
from jaxfqe.io.limits import require_column_count, require_expanded_size, require_row_count
from jaxfqe.io.numpy_files import read_npz
from jaxfqe.io.tables.delimited import read_delimited
from jaxfqe.io.tables.frames import convert_frame
from jaxfqe.io.tables.json_rows import parse_json_table
from jaxfqe.io.tables.raw_table import RawTable
from jaxfqe.io.tables.text import COMPRESSION_BY_SUFFIX, read_text
from jaxfqe.io.tables.workbooks import read_workbook

JSON_SUFFIXES = (".jsonl", ".ndjson", ".json")
_HDF5_SUFFIXES = (".h5", ".hdf5")
_PARQUET_SUFFIXES = (".parquet", ".pq")
_FEATHER_SUFFIXES = (".feather", ".arrow", ".ipc")
_WORKBOOK_SUFFIXES = (".xlsx", ".xlsm")
_UNSUPPORTED_FORMATS = {
    (".pkl", ".pickle", ".pt", ".pth", ".joblib"): (
        "It is a pickle, which can execute arbitrary code. If you trust it, load it yourself, and "
        "pass or save its arrays."
    ),
    (".xls", ".xlsb", ".ods", ".numbers"): "Save the spreadsheet as .xlsx or CSV first.",
    (".zip", ".xz", ".7z", ".tar"): "Extract the archive first.",
}


def get_format_suffix(path: Path) -> str:
    """Return the suffix that identifies the format, as ".csv" for "log.CSV.gz"."""
    is_compressed = path.suffix.lower() in COMPRESSION_BY_SUFFIX
    return (path.with_suffix("") if is_compressed else path).suffix.lower()


def load_table(source: Any, layout: Layout, expected_names: Collection[str] = ()) -> RawTable:
    """Load a file or data frame. `expected_names` locate the header in text or a sheet."""
    if isinstance(source, str | os.PathLike):
        table = _read_file(Path(source).expanduser(), layout, expected_names)
        require_column_count(len(table.loaders))
    else:
        table = convert_frame(source)
    if not table.row_count:
        raise ValueError("the table has no rows, but must have at least one after the header.")
    return table


def _read_file(path: Path, layout: Layout, expected_names: Collection[str]) -> RawTable:
    path.stat()  # raises the same error for a missing file of any format
    suffix = ".parquet" if path.is_dir() else get_format_suffix(path)
    for suffixes, remedy in _UNSUPPORTED_FORMATS.items():
        if suffix in suffixes:
            raise ValueError(f"cannot read a {suffix} file. {remedy}")
    if suffix in _WORKBOOK_SUFFIXES:
        return read_workbook(path, layout, expected_names)
    if suffix in JSON_SUFFIXES:
        return parse_json_table(read_text(path, layout.encoding))
    if suffix not in _BINARY_READERS:
        return read_delimited(path, layout, expected_names)
    try:
        return _BINARY_READERS[suffix](path)
    except MemoryError:  # that of Arrow is also an `ArrowException`
        raise
    except (pa.ArrowException, EOFError, OSError) as error:
        if path.is_dir():
            raise ValueError(
                f"the path is a directory, but not a Parquet dataset: {error} Pass the path of a "
                "file in it."
            ) from None
        raise ValueError(f"the file is corrupt or not in the {suffix} format: {error}") from None


def _read_parquet(path: Path) -> RawTable:
    import pyarrow.parquet

    dataset = pyarrow.parquet.ParquetDataset(path)
    require_row_count(sum(fragment.metadata.num_rows for fragment in dataset.fragments))
    return convert_frame(dataset.read())


def _read_feather(path: Path) -> RawTable:
    import pyarrow.ipc

    with pa.OSFile(str(path)) as file:
        return convert_frame(pyarrow.ipc.open_file(file).read_all())


def _read_stata(path: Path) -> RawTable:
    import pandas as pd

    try:
        frame = pd.read_stata(path)
    except (ValueError, struct.error) as error:
        raise OSError(error) from None
    return convert_frame(frame)


def _read_npz(path: Path) -> RawTable:
    return convert_frame(read_npz(path))


def _read_hdf5(path: Path) -> RawTable:
    h5py = import_extra("h5py", "hdf5", "reading HDF5")

    def load_arrays(node: Any) -> Any:
        if not isinstance(node, h5py.Group):
            require_expanded_size(node.nbytes)
            return node[()]
        if "pandas_type" in node.attrs:
            raise ValueError(
                "the file has the HDF5 layout of pandas, which contains pickles. Open it with "
                "`pandas.read_hdf` and pass the data frame, or save it as Parquet."
            )
        return {name: load_arrays(child) for name, child in node.items()}

    with h5py.File(path, "r") as file:
        return convert_frame(load_arrays(file))


_BINARY_READERS = {
    ".npz": _read_npz,
    ".dta": _read_stata,
    **dict.fromkeys(_FEATHER_SUFFIXES, _read_feather),
    **dict.fromkeys(_PARQUET_SUFFIXES, _read_parquet),
    **dict.fromkeys(_HDF5_SUFFIXES, _read_hdf5),
}

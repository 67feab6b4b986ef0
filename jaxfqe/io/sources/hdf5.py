"""Reading of HDF5 files as pytrees of arrays."""

from __future__ import annotations

import contextlib
import os
from collections.abc import Generator, Mapping
from pathlib import Path
from typing import Any

import numpy as np

from jaxfqe._core.extras import import_extra
from jaxfqe._core.typing import PyTree
from jaxfqe.io.limits import require_expanded_size


def is_path(source: object) -> bool:
    return isinstance(source, str | os.PathLike)


@contextlib.contextmanager
def open_file(path: str | os.PathLike[str]) -> Generator[Mapping[str, Any]]:
    """Open an HDF5 file for reading, and convert the errors of a corrupt one to `ValueError`."""
    h5py = import_extra("h5py", "hdf5", "reading HDF5")
    path = Path(path).expanduser()
    path.stat()  # a missing file raises `FileNotFoundError`
    try:
        with h5py.File(path, "r") as file:
            yield file
    except (OSError, KeyError, RuntimeError) as error:
        raise ValueError(
            f"{path} is corrupt or not an HDF5 file of the expected layout: {error}"
        ) from None


def load_node(node: Any) -> PyTree:
    """Load the arrays under `node`. A group becomes a dict, or a tuple in Minari's encoding."""
    if not isinstance(node, Mapping):
        require_expanded_size(node.nbytes)
        return np.asarray(node[()])
    if "_index_0" in node:
        return tuple(load_node(node[f"_index_{index}"]) for index in range(len(node)))
    return {name: load_node(node[name]) for name in node}

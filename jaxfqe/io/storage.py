"""Saving episodes and results as a ZIP archive of one JSON manifest and `.npy` arrays."""

from __future__ import annotations

import functools
import io
import json
import os
import zipfile
import zlib
from pathlib import Path
from typing import Any

import jax.numpy as jnp
import numpy as np

from jaxfqe._core.typing import Array
from jaxfqe.io.atomic_files import open_atomically
from jaxfqe.io.limits import LimitError, convert_resource_errors
from jaxfqe.io.manifest import NewerFormatError, decode_value, encode_value
from jaxfqe.io.numpy_files import read_npy, require_archive_size

VERSION = 1
_MANIFEST_NAME = "jaxfqe.json"
_ZIP_SIGNATURE = b"PK\x03\x04"
_FIRST_NAME_OFFSET = 30  # of the first member's name in a ZIP file
# What zipfile, json and NumPy raise on corrupt input.
_CORRUPTION_ERRORS = (
    zipfile.BadZipFile,
    zlib.error,
    EOFError,
    OSError,
    RuntimeError,
    LookupError,
    AttributeError,
    TypeError,
    ValueError,
)


def save(path: str | os.PathLike[str], value: object) -> None:
    """Write episodes or results to one file, with their labels and without pickle.

    Args:
        path: The file, to which no extension is added. An existing file is replaced atomically.
        value: `Episodes`, a `Fit`, `Bootstrap`, `Comparison` or `Sweep`, an array of any shape, a
            PRNG key, a number, a string or None, or nested dicts, lists and tuples of those.

    Raises:
        ValueError: If `path` is not the path of a regular file, or `value` contains a tracer, a
            callable or another unsupported type.
        FileNotFoundError: If the parent directory of `path` does not exist.

    Examples:
        >>> import tempfile
        >>> import numpy as np
        >>> import jaxfqe as fqe
        >>> with tempfile.TemporaryDirectory() as directory:
        ...     fqe.save(f"{directory}/run.fqe", {"horizon": 60, "returns": np.array([1.0, 2.5])})
        ...     fqe.load(f"{directory}/run.fqe")
        {'horizon': 60, 'returns': array([1. , 2.5])}
    """
    if not isinstance(path, str | os.PathLike):
        raise ValueError(f"path has type {type(path).__name__}. Call `save(path, value)`.")
    arrays_by_id: dict[int, tuple[int, Array]] = {}

    def add_array(array: Array) -> int:
        """An array with several references, such as the labels of a comparison, is stored once."""
        return arrays_by_id.setdefault(id(array), (len(arrays_by_id), array))[0]

    manifest = json.dumps({"version": VERSION, "value": encode_value(value, add_array)})
    with open_atomically(path) as file, zipfile.ZipFile(file, "w") as archive:
        # A default ZipInfo has a fixed timestamp, so equal values give equal files.
        archive.writestr(zipfile.ZipInfo(_MANIFEST_NAME), manifest)
        for index, array in arrays_by_id.values():
            host_array = np.asarray(array, np.float32 if array.dtype == jnp.bfloat16 else None)
            with archive.open(zipfile.ZipInfo(f"{index}.npy"), "w", force_zip64=True) as member:
                np.save(member, host_array, allow_pickle=False)


@convert_resource_errors()
def load(path: str | os.PathLike[str]) -> Any:
    """Read a file that `save` wrote. No code in the file is executed.

    Args:
        path: The file.

    Returns:
        The saved value. Its arrays are NumPy arrays with their original shapes and dtypes, except
        that bfloat16 becomes float32.

    Raises:
        ValueError: If the file was not written by `save`, is damaged, does not fit in memory, or
            needs a newer jaxfqe.
        OSError: If the file is missing or unreadable.
    """
    path = Path(path).expanduser()
    if not is_saved(path):
        path.open("rb").close()  # raises the OSError of a missing or unreadable file
        raise ValueError(
            f"{path} was not written by `jaxfqe.save`, or its header is damaged. "
            "Use `jaxfqe.read` for a table."
        )
    try:
        with zipfile.ZipFile(path) as archive:
            require_archive_size(archive)
            manifest = json.loads(archive.read(_MANIFEST_NAME))
            if manifest["version"] > VERSION:
                raise NewerFormatError(f"format version {manifest['version']}, not {VERSION}")
            read_array = functools.cache(functools.partial(_read_array, archive))
            return decode_value(manifest["value"], read_array)
    except LimitError:
        raise
    except NewerFormatError as error:
        raise ValueError(
            f"{path} was written by a newer jaxfqe ({error}): upgrade to read it."
        ) from None
    except _CORRUPTION_ERRORS as error:
        raise ValueError(
            f"{path} is damaged ({type(error).__name__}: {error}). Copy or save it again."
        ) from None


def is_saved(source: object) -> bool:
    """Return whether `source` is the path of a file with the header that `save` writes."""
    if not isinstance(source, str | os.PathLike) or not Path(source).expanduser().is_file():
        return False
    name = _MANIFEST_NAME.encode()
    with Path(source).expanduser().open("rb") as file:
        header = file.read(_FIRST_NAME_OFFSET + len(name))
    return header.startswith(_ZIP_SIGNATURE) and header[_FIRST_NAME_OFFSET:] == name


def _read_array(archive: zipfile.ZipFile, index: int) -> np.ndarray:
    content = archive.read(f"{index}.npy")  # a complete read verifies the checksum before parsing
    return read_npy(io.BytesIO(content), len(content))

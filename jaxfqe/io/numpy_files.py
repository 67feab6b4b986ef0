"""Reading of `.npy` and `.npz` content, with sizes checked before any allocation."""

from __future__ import annotations

import math
import tokenize
import zipfile
import zlib
from pathlib import Path
from typing import IO

import numpy as np

from jaxfqe.io.limits import require_expanded_size


def read_npy(file: IO[bytes], size: int) -> np.ndarray:
    """Read the array in a seekable `file` of `size` bytes."""
    npy = np.lib.format
    try:
        is_version_1 = npy.read_magic(file) == (1, 0)
        read_header = npy.read_array_header_1_0 if is_version_1 else npy.read_array_header_2_0
        shape, _, dtype = read_header(file)
        declared_size, actual_size = math.prod(shape) * dtype.itemsize, size - file.tell()
        if dtype.hasobject or declared_size <= actual_size:
            file.seek(0)
            return npy.read_array(file, allow_pickle=False)
    except (ValueError, EOFError, OverflowError, SyntaxError, tokenize.TokenError):
        raise ValueError(  # NumPy's message recommends unpickling
            "the file is corrupt or contains pickled objects, which are never loaded. Save plain "
            "arrays, with text as `array.astype(str)`."
        ) from None
    raise ValueError(
        f"the file is corrupt: an array header declares {declared_size:,} bytes, but "
        f"{actual_size:,} follow it."
    )


def read_npz(path: Path) -> dict[str, np.ndarray]:
    """Read the arrays of an archive by name."""
    arrays = {}
    try:
        with zipfile.ZipFile(path) as archive:
            require_archive_size(archive)
            for member in archive.infolist():
                if member.filename.endswith(".npy"):
                    with archive.open(member) as file:
                        arrays[member.filename[:-4]] = read_npy(file, member.file_size)
    except (zipfile.BadZipFile, zlib.error, RuntimeError) as error:
        raise ValueError(f"the file is corrupt or not in the .npz format: {error}") from None
    return arrays


def require_archive_size(archive: zipfile.ZipFile) -> None:
    """Raise unless all members fit in memory. `zipfile` never reads past a declared size."""
    require_expanded_size(sum(member.file_size for member in archive.infolist()))

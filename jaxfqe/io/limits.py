"""Size limits, which reject a file before it exhausts memory."""

from __future__ import annotations

import contextlib
import functools
import math
import os
import sys
from collections.abc import Generator
from pathlib import Path

MAX_COLUMN_COUNT = 30_000
MAX_LINE_SIZE = 1 << 24  # in bytes, which is the block size of the CSV parser
MAX_JSON_DEPTH = 100
# A lower bound of the peak memory of reading, so that a log that fits is not rejected.
_MIN_BYTES_PER_ROW = 100
_CGROUP_LIMIT_PATHS = ("/sys/fs/cgroup/memory.max", "/sys/fs/cgroup/memory/memory.limit_in_bytes")
_REMEDY = "Use fewer episodes or columns."


class LimitError(ValueError):
    """A file is too large, and not necessarily corrupt."""


@functools.cache
def get_memory_limit() -> float:
    """Return the minimum of physical memory and the container's and process's limits, in bytes."""
    if sys.platform == "win32":
        return math.inf  # it does not overcommit, so an allocation raises `MemoryError`
    import resource

    limits = [os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE")]
    limits += [resource.getrlimit(kind)[0] for kind in (resource.RLIMIT_AS, resource.RLIMIT_DATA)]
    for path in _CGROUP_LIMIT_PATHS:
        with contextlib.suppress(OSError, ValueError):  # absent, or "max"
            limits.append(int(Path(path).read_bytes()))
    return min((limit for limit in limits if limit > 0), default=math.inf)


def require_expanded_size(size: int, copy_count: int = 1) -> None:
    """Raise unless `copy_count` copies of `size` bytes fit in memory."""
    _require_memory(size * copy_count, f"the file expands to at least {size:,} bytes")


def require_row_count(count: int) -> None:
    _require_memory(count * _MIN_BYTES_PER_ROW, f"the table has at least {count:,} rows")


def require_column_count(count: int) -> None:
    if count > MAX_COLUMN_COUNT:
        raise LimitError(
            f"the file has {count:,} columns, but the limit is {MAX_COLUMN_COUNT:,}. Remove unused "
            "columns, or store a vector as one array column of a Parquet or NPZ file."
        )


def _require_memory(size: int, cause: str) -> None:
    if size > (limit := get_memory_limit()):
        raise LimitError(
            f"{cause}, which need more than the {limit / 2**30:.1f} GiB of memory that this "
            f"process can use. {_REMEDY}"
        )


@contextlib.contextmanager
def convert_resource_errors() -> Generator[None]:
    """Raise `ValueError` for a source that passes the checks, but exhausts memory or the stack."""
    try:
        yield
    except MemoryError:
        raise ValueError(f"the source does not fit in memory. {_REMEDY}") from None
    except RecursionError:
        raise ValueError("the source is nested too deeply. Use one value per column.") from None

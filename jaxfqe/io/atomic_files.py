"""Atomic replacement of a file, and removal of the temporary files of killed processes."""

from __future__ import annotations

import contextlib
import os
import secrets
import sys
from collections.abc import Generator
from pathlib import Path
from typing import BinaryIO

_TEMPORARY_NAME = ".jaxfqe-{}.tmp"


@contextlib.contextmanager
def open_atomically(path: str | os.PathLike[str]) -> Generator[BinaryIO]:
    """Yield a temporary file that replaces `path` if the block, which must write, succeeds."""
    target = Path(path).expanduser().resolve()  # preserves a symbolic link to the file
    if target.exists() and not target.is_file():
        raise ValueError(f"{path} is a directory or a device, but must be a regular file.")
    if not target.parent.is_dir():
        raise FileNotFoundError(f"the directory {target.parent} does not exist. Create it first.")
    _remove_orphaned_files(target.parent)
    temporary_path = target.with_name(_TEMPORARY_NAME.format(secrets.token_hex(8)))
    try:
        with temporary_path.open("xb") as file:
            with contextlib.suppress(OSError):  # some file systems have no locks
                _lock_file(file)
            file.truncate(1)  # an empty file may not be locked yet, so it is never removed
            if target.exists():
                temporary_path.chmod(target.stat().st_mode)
            yield file
            file.flush()
            os.fsync(file.fileno())
            if sys.platform == "win32":
                file.close()  # an open file cannot be renamed
            temporary_path.replace(target)
    finally:
        temporary_path.unlink(missing_ok=True)


def _remove_orphaned_files(directory: Path) -> None:
    """Remove the temporary files that no running process has locked."""
    for path in directory.glob(_TEMPORARY_NAME.format("[0-9a-f]" * 16)):
        with contextlib.suppress(OSError):
            if path.stat().st_size:
                with path.open("r+b") as file:
                    _lock_file(file)
                path.unlink()


def _lock_file(file: BinaryIO) -> None:
    """Lock `file` until it is closed, or raise `OSError`. Windows cannot remove an open file."""
    if sys.platform != "win32":
        import fcntl

        fcntl.flock(file, fcntl.LOCK_EX | fcntl.LOCK_NB)

"""The command line's persistent cache of compiled programs."""

from __future__ import annotations

import contextlib
import glob
import os
import re
import warnings
from pathlib import Path
from typing import Any

import jax

_MAX_ENTRY_COUNT = 2000
# The warnings with which JAX reports cache errors.
_READ_ERROR = re.compile("Error reading persistent compilation cache entry for '(?P<program>.+?)'")
_WRITE_ERROR = re.compile("Error writing persistent compilation cache entry")


def enable_compilation_cache() -> None:
    """Cache all programs, in `JAX_COMPILATION_CACHE_DIR` or else in the user's cache directory."""
    # Compilation dominates most runs, and a second run on the same log needs the same programs.
    jax.config.update("jax_persistent_cache_min_compile_time_secs", 0)
    directory = os.environ.get("JAX_COMPILATION_CACHE_DIR")
    if directory is None and (directory := _prepare_default_directory()):
        jax.config.update("jax_compilation_cache_dir", directory)
    if directory:
        _install_error_handler(Path(directory))


def _prepare_default_directory() -> str | None:
    """Create the default directory and evict its oldest entries. Return None if not writable."""
    try:
        root = os.environ.get("XDG_CACHE_HOME") or os.environ.get("LOCALAPPDATA")
        directory = Path(root or Path.home() / ".cache") / "jaxfqe"
        directory.mkdir(0o700, parents=True, exist_ok=True)
        entries = sorted(directory.glob("*-cache"), key=os.path.getmtime)
        for entry in entries[:-_MAX_ENTRY_COUNT]:
            entry.unlink(missing_ok=True)
    except (OSError, RuntimeError):
        return None
    return str(directory) if os.access(directory, os.W_OK) else None


def _install_error_handler(directory: Path) -> None:
    """Delete the entries that JAX fails to read, so that it writes them again.

    JAX neither writes entries atomically nor overwrites them, so a truncated entry would cause a
    recompilation in every run. Its warning precedes the recompilation and the write.
    """
    show_warning = warnings.showwarning

    def handle_warning(message: Warning | str, *args: Any, **kwargs: Any) -> None:
        if match := _READ_ERROR.match(str(message)):
            with contextlib.suppress(OSError):  # an entry that cannot be deleted is reported
                # The warning omits the key's hash, so all entries of this name are deleted.
                for entry in directory.glob(f"{glob.escape(match['program'])}-*-cache"):
                    entry.unlink(missing_ok=True)
                return
        show_warning(message, *args, **kwargs)

    warnings.showwarning = handle_warning  # ty: ignore[invalid-assignment]
    warnings.filterwarnings("always", _READ_ERROR.pattern)
    # A failed write does not affect the result, and a later run replaces the partial entry.
    warnings.filterwarnings("ignore", _WRITE_ERROR.pattern)

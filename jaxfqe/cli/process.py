"""Changes to process-wide state and to the terminal, which only the command line may make."""

from __future__ import annotations

import contextlib
import io
import sys
from collections.abc import Generator

from jaxfqe._core.formatting import sanitize_text
from jaxfqe.cli.compilation_cache import enable_compilation_cache


def set_up() -> None:
    """Escape characters that standard output cannot encode, and enable the compilation cache."""
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(errors="backslashreplace")
    enable_compilation_cache()


@contextlib.contextmanager
def show_activity(text: str) -> Generator[None]:
    """On a terminal, display `text` until the block exits or a progress bar overwrites it."""
    line = f"{sanitize_text(text):.56}..." if sys.stderr.isatty() else ""
    try:
        _overwrite_line(line)
        yield
    finally:
        _overwrite_line(" " * len(line))


def _overwrite_line(line: str) -> None:
    if line:
        print(line, end="\r", file=sys.stderr, flush=True)

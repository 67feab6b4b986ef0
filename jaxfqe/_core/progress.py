"""Progress bars for long runs, displayed only on terminals and in notebooks."""

from __future__ import annotations

import functools
import sys
import threading
from typing import Any

_DELAY_SECONDS = 2


def create_progress_bar(total: int, unit: str, show: bool, **options: Any) -> Any:
    """Return a `tqdm` bar on standard error, for use as a context manager.

    Args:
        total: Number of iterations.
        unit: Name of one iteration.
        show: False disables the bar. So do `TQDM_DISABLE` and a redirected standard error.
        **options: Further arguments of `tqdm`.
    """
    if not (show and _is_interactive(sys.stderr)):
        options["disable"] = True  # an explicit False would override `TQDM_DISABLE`
    options.setdefault("delay", _DELAY_SECONDS)
    return _get_bar_class()(total=total, unit=unit, **options)


def _is_interactive(stream: Any) -> bool:
    """Return whether `stream` writes to a terminal or to a notebook cell."""
    # Jupyter and Colab replace the standard streams with ipykernel's, which are not TTYs.
    kernel_streams = sys.modules.get("ipykernel.iostream")
    if kernel_streams and isinstance(stream, kernel_streams.OutStream):
        return True
    return hasattr(stream, "isatty") and stream.isatty()


@functools.cache
def _get_bar_class() -> Any:
    from tqdm import tqdm

    class ProgressBar(tqdm):
        _lock = threading.RLock()  # tqdm's multiprocessing lock would start a resource tracker

    return ProgressBar

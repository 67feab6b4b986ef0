"""Libraries that only some users need."""

from __future__ import annotations

import importlib
from types import ModuleType


def import_extra(module: str, extra: str, purpose: str) -> ModuleType:
    """Import `module`, or say which extra of this package brings it."""
    try:
        return importlib.import_module(module)
    except ModuleNotFoundError as error:
        package = module.partition(".")[0]
        raise ModuleNotFoundError(
            f"{purpose} needs {package}: run `pip install {package}`, "
            f"or install jaxfqe with its [{extra}] extra"
        ) from error

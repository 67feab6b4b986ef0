"""The package version, which the build backend also reads from this file."""

from __future__ import annotations

__version__ = "0.2.0.dev0"

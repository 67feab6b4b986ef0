"""Array helpers for writing a model: the same code serves NumPy on the host and JAX in a trace."""

from __future__ import annotations

from jaxfqe._core.arrays import namespace

__all__ = ["namespace"]

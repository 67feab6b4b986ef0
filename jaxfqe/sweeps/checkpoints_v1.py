"""Reading version 1 checkpoints, whose cells share the fingerprints in `settings.fqe`."""

from __future__ import annotations

import functools
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import numpy as np

from jaxfqe._core.arrays import get_float_dtype
from jaxfqe.io import load
from jaxfqe.sweeps.fingerprints import compute_fingerprint
from jaxfqe.sweeps.grid import Cell, Grid
from jaxfqe.sweeps.outcomes import count_datasets
from jaxfqe.sweeps.result import CellResult

_PACKAGE_VERSION = "0.1.0"  # the only release that wrote this format


def decode_cell_result(content: Mapping[str, Any]) -> CellResult:
    """Convert the `content` of a version 1 cell file."""
    stored = content["finished"]
    versions = np.full(count_datasets(stored["outcomes"]), _PACKAGE_VERSION)
    outcomes = stored["outcomes"] | {"version": versions}
    return CellResult(stored["truth"], stored["truth_se"], stored["seconds"], outcomes)


class Settings:
    """The comparison of `settings.fqe` in `directory` with the settings of `grid`."""

    def __init__(self, directory: Path, grid: Grid) -> None:
        self._path, self._grid = directory / "settings.fqe", grid
        self._changed_by_problem: dict[str, list[str]] = {}

    def find_changed_settings(self, cell: Cell) -> list[str]:
        """Return the names of the arguments that may have changed since `cell` was computed.

        Raises:
            ValueError: If `settings.fqe` is missing or damaged.
        """
        if cell.problem not in self._changed_by_problem:
            self._changed_by_problem[cell.problem] = self._compare_settings(cell.problem)
        return self._changed_by_problem[cell.problem]

    @functools.cached_property
    def _fingerprints(self) -> dict[str, str]:
        if not self._path.exists():
            raise ValueError(
                f"{self._path.parent} holds version 1 cells but no {self._path.name}: "
                "restore that file, or use another `folder`."
            )
        return load(self._path)

    def _compare_settings(self, problem_name: str) -> list[str]:
        grid, problem = self._grid, self._grid.problems[problem_name]
        prefix = f"problems[{problem_name!r}]"
        candidates: dict[str, list[Any]] = {  # the keys are stored
            "key": [grid.key],
            "the float type": [str(get_float_dtype())],
            "resamplings": _get_prefixes(grid.resamplings),
            "intervals": [grid.intervals],
            "levels": [grid.levels],
            "num_replicates": [grid.num_replicates],
            f"{prefix}.env": [problem.env],
            f"{prefix}.loggers": _get_prefixes(problem.loggers),
            f"{prefix}.targets": _get_prefixes(problem.targets),
            f"{prefix}.models": _get_prefixes(problem.models),
            f"{prefix}.discount": [problem.discount],
            f"{prefix}.initial": [problem.initial],
            f"{prefix}.log_horizon": [problem.log_horizon],
            f"{prefix}.truth": [problem.truth],
        }
        return [
            name
            for name, values in candidates.items()
            if self._fingerprints.get(name, "") not in (compute_fingerprint(v, 1) for v in values)
        ]


def _get_prefixes(axis: Mapping[str, Any]) -> list[dict[str, Any]]:
    """Version 1 hashed a whole axis, which may have gained entries at its end since."""
    items = list(axis.items())
    return [dict(items[:length]) for length in range(len(items), 0, -1)]

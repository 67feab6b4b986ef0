"""A checkpoint directory: one file per finished cell, with the fingerprints of its settings."""

from __future__ import annotations

import os
from pathlib import Path
from typing import Any

from jaxfqe._core.arrays import get_float_dtype
from jaxfqe.io import load, save
from jaxfqe.sweeps import checkpoints_v1
from jaxfqe.sweeps.fingerprints import compute_fingerprint
from jaxfqe.sweeps.grid import Cell, Grid
from jaxfqe.sweeps.result import CellResult

VERSION = 2  # of the files, and of the derivation of datasets from a key

type Fingerprints = dict[str, str]  # by argument name


def compute_cell_fingerprints(grid: Grid) -> dict[Cell, Fingerprints]:
    """Fingerprint the settings that determine each cell's datasets and their outcomes.

    The other cells and `num_datasets` are not among them, so a grid can grow.
    """
    fingerprints_by_id: dict[int, str] = {}  # cells share large environments and policy tables
    dtype_name = str(get_float_dtype())

    def get_fingerprint(value: object) -> str:
        if id(value) not in fingerprints_by_id:
            fingerprints_by_id[id(value)] = compute_fingerprint(value)
        return fingerprints_by_id[id(value)]

    def get_settings(cell: Cell) -> dict[str, object]:
        problem = grid.problems[cell.problem]
        return {  # the keys are stored
            "key": grid.key,
            "dtype": dtype_name,
            "env": problem.env,
            "loggers": problem.loggers[cell.logger],
            "targets": problem.targets[cell.target],
            "models": problem.models[cell.model],
            "discount": problem.discount,
            "initial": problem.initial,
            "log_horizon": problem.log_horizon,
            "truth": problem.truth,
            "resamplings": grid.resamplings[cell.resampling],
            "intervals": grid.intervals,
            "levels": grid.levels,
            "num_replicates": grid.num_replicates,
        }

    return {
        cell: {name: get_fingerprint(value) for name, value in get_settings(cell).items()}
        for cell in grid.iterate_cells()
    }


class CheckpointDirectory:
    """The finished cells of a sweep. Writes are atomic, so the process may be killed at any time.

    Args:
        path: The directory. It is created if it does not exist.
        grid: The settings of the current call.
    """

    def __init__(self, path: str | os.PathLike[str], grid: Grid) -> None:
        self.path = Path(path).expanduser()
        self.path.mkdir(parents=True, exist_ok=True)
        # Computed before any cell runs, which could change the state of a user's objects.
        self._fingerprints = compute_cell_fingerprints(grid)
        self._v1_settings = checkpoints_v1.Settings(self.path, grid)

    def load_cell(self, cell: Cell) -> CellResult | None:
        """Return the stored result of `cell`, with all its datasets, or None if there is none.

        Raises:
            ValueError: If the file is damaged, or was computed with other settings.
        """
        path = self._get_cell_path(cell)
        if not path.exists():
            return None
        try:
            content: dict[str, Any] = load(path)
        except ValueError as error:
            raise ValueError(f"{error} Or delete it to recompute its cell.") from None
        version = content.get("version", 1)
        if version > VERSION:
            raise ValueError(
                f"{path} has checkpoint version {version}, but this jaxfqe reads up to version "
                f"{VERSION}: upgrade jaxfqe, or use another `folder`."
            )
        if version == 1:
            changed = self._v1_settings.find_changed_settings(cell)
            result = checkpoints_v1.decode_cell_result(content)
        else:
            expected, result = self._fingerprints[cell], content["result"]
            changed = [name for name in expected if content["settings"].get(name) != expected[name]]
        if changed:
            raise ValueError(
                f"{path} was computed with other settings (they differ in {', '.join(changed)}) "
                f"for the cell {cell}: pass the original settings, give a changed problem, policy, "
                "model or resampling a new name, or use another `folder`."
            )
        return result

    def save_cell(self, cell: Cell, result: CellResult) -> None:
        """Write the `result` of `cell`, replacing any stored one."""
        content = {"cell": cell, "settings": self._fingerprints[cell], "result": result}
        save(self._get_cell_path(cell), {"version": VERSION} | content)

    def _get_cell_path(self, cell: Cell) -> Path:
        return self.path / f"cell-{compute_fingerprint(tuple(cell))}.fqe"

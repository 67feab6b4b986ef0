"""Measurements in worker processes, which compile concurrently and are timed one at a time.

A process for each row isolates crashes, and can be killed at a deadline.
"""

from __future__ import annotations

import contextlib
import itertools
import multiprocessing
import os
import sys
import time
import traceback
from collections.abc import Callable, Iterator, Sequence
from multiprocessing.connection import Connection
from pathlib import Path

from benchmarks.gpu.measurements import READY, Cells, format_error

type Measurement = Callable[[], Iterator[Cells]]

_PREPARATION_FRACTION = 0.65  # of a group's time; the rest is for its warm calls


def _run_worker(measure: Measurement, connection: Connection, log_path: Path) -> None:
    with log_path.open("a") as log:
        for stream in (sys.stdout, sys.stderr):
            os.dup2(log.fileno(), stream.fileno())
    try:
        for cells in measure():
            connection.send(cells)
            if cells == READY:
                connection.recv()
    except Exception as error:
        print(measure, traceback.format_exc(), sep="\n", flush=True)
        connection.send({"Failure": format_error(error)})
    connection.send(None)


class _Worker:
    def __init__(self, measure: Measurement, log_path: Path) -> None:
        context = multiprocessing.get_context("spawn")  # CUDA does not survive a fork
        self.cells: Cells = {}
        self._connection, child_connection = context.Pipe()
        self._process = context.Process(
            target=_run_worker, args=(measure, child_connection, log_path), daemon=True
        )
        self._process.start()
        child_connection.close()

    def receive_cells(self, deadline: float) -> None:
        """Collect cells until the worker is ready. Kill it when it ends, or at `deadline`."""
        try:
            while self._connection.poll(max(deadline - time.monotonic(), 0)):
                if (cells := self._connection.recv()) == READY:
                    return
                if cells is None:
                    break
                self._add_cells(cells)
            else:
                self._add_cells({"Failure": "timed out"})
        except (EOFError, OSError):
            self._process.join(1)
            self._add_cells({"Failure": f"crashed with exit code {self._process.exitcode}"})
        self._process.kill()
        self._process.join(2)  # the process holds its device memory until then
        self._connection.close()

    def resume(self, deadline: float) -> None:
        """Run the warm calls, unless the worker has failed already."""
        if not self._connection.closed:
            with contextlib.suppress(OSError):  # `receive_cells` reports a crash
                self._connection.send(True)
            self.receive_cells(deadline)

    def _add_cells(self, cells: Cells) -> None:
        if "Failure" in cells and "Failure" in self.cells:
            cells["Failure"] = f"{self.cells['Failure']}; {cells['Failure']}"
        self.cells |= cells


def run_measurements(
    measurements: Sequence[Measurement], num_workers: int, deadline: float, log_path: Path
) -> Iterator[Cells]:
    """Yield the cells of each measurement. `deadline` is a value of `time.monotonic()`."""
    groups = list(itertools.batched(measurements, num_workers))
    for group_index, group in enumerate(groups):
        start_time = time.monotonic()
        timeout = (deadline - start_time) / (len(groups) - group_index)
        workers = [_Worker(measure, log_path) for measure in group]
        for worker in workers:
            worker.receive_cells(start_time + _PREPARATION_FRACTION * timeout)
        for worker in workers:
            # One slow row may take half of the remaining time, so that the others still run.
            now, fraction = time.monotonic(), 1 if worker is workers[-1] else 0.5
            worker.resume(now + fraction * (start_time + timeout - now))
            yield worker.cells

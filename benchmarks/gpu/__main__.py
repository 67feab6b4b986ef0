"""Run the races against PyTorch, the feature timings and the tests, and print one table.

It uses JAX's default device. A row that fails or times out is reported in the table, and makes
the exit status 1. The time that a part does not use passes to the parts after it.
"""

from __future__ import annotations

import argparse
import importlib.metadata
import os
import shlex
import subprocess
import sys
import time
from collections.abc import Iterator
from functools import partial
from pathlib import Path

from benchmarks.cases import DEVICE_FEATURES
from benchmarks.gpu.measurements import RACES, Cells, format_error, measure_feature, measure_race
from benchmarks.gpu.suite import run_tests
from benchmarks.gpu.workers import run_measurements
from benchmarks.timing import format_header, format_row
from jaxfqe._core.threads import count_cpu_cores

TIME_SHARES = {"races": 150, "features": 150, "tests": 220}  # in the order in which the parts run
MEASUREMENTS = {"races": (measure_race, RACES), "features": (measure_feature, DEVICE_FEATURES)}
COLUMNS = ("Part", "Name", "First call", "Warm", "Jitted", "PyTorch", "Speedup", "SD")
COLUMNS += ("PyTorch SD", "Difference from CPU", "Failure")


def parse_arguments() -> argparse.Namespace:
    parser = argparse.ArgumentParser("python -m benchmarks.gpu", description=__doc__)
    add = parser.add_argument
    add("parts", nargs="*", metavar="PART", help="races, features or tests (default: all)")
    add("--output", type=Path, default=Path("build/gpu"), help="directory for the table and logs")
    add("--timeout", type=float, default=520, help="seconds for all parts (default: 520)")
    add("--rows", nargs="+", default=[""], metavar="WORD", help="only rows that contain a word")
    add("--scale", type=float, default=1.0, help="factor on the episodes and replicates")
    # Compilation leaves cores idle, so 1.5 workers per core finish sooner than two groups would.
    num_workers = count_cpu_cores() * 3 // 2
    add("--workers", type=int, default=num_workers, help="maximum processes on the device")
    add("--pytest-args", type=shlex.split, default=[], help='such as --pytest-args="-m quick"')
    arguments = parser.parse_args()
    if unknown := set(arguments.parts) - set(TIME_SHARES):
        parser.error(f"PART is {min(unknown)!r}, but must be one of {', '.join(TIME_SHARES)}.")
    return arguments


def describe_platform() -> str:
    """Name the device and the versions, without a CUDA context in this process."""
    code = "import jax; print(f'{jax.devices()[0].device_kind}, JAX {jax.__version__}')"
    try:
        device = subprocess.check_output([sys.executable, "-c", code], text=True, timeout=45)
    except subprocess.SubprocessError as error:
        device = f"unknown device ({format_error(error)})"
    try:
        torch_version = importlib.metadata.version("torch")
    except importlib.metadata.PackageNotFoundError:
        torch_version = "not installed"
    return f"{device.strip()}, PyTorch {torch_version}, {count_cpu_cores()} CPU cores"


def run_part(part: str, arguments: argparse.Namespace, deadline: float) -> Iterator[Cells]:
    log_path = arguments.output / f"{part}.log"
    log_path.write_text("")
    if part == "tests":
        num_workers = min(arguments.workers, count_cpu_cores())
        yield run_tests(arguments.pytest_args, num_workers, deadline, log_path)
        return
    measure, all_names = MEASUREMENTS[part]
    names = [name for name in all_names if any(word in name for word in arguments.rows)]
    measurements = [partial(measure, name, arguments.scale) for name in names]
    rows = run_measurements(measurements, arguments.workers, deadline, log_path)
    for name, cells in zip(names, rows, strict=True):
        yield {"Name": name} | cells


def run_parts(arguments: argparse.Namespace, deadline: float) -> Iterator[Cells]:
    parts = [part for part in TIME_SHARES if part in (arguments.parts or TIME_SHARES)]
    for index, part in enumerate(parts):
        now = time.monotonic()
        fraction = TIME_SHARES[part] / sum(map(TIME_SHARES.get, parts[index:]))
        try:
            for cells in run_part(part, arguments, now + fraction * (deadline - now)):
                yield {"Part": part} | cells
        except Exception as error:
            yield {"Part": part, "Failure": format_error(error)}


def main() -> int:
    arguments, start_time = parse_arguments(), time.monotonic()
    # Otherwise the first process preallocates most of the GPU's memory.
    os.environ["XLA_PYTHON_CLIENT_PREALLOCATE"] = "false"
    if (platforms := os.environ.get("JAX_PLATFORMS")) and "cpu" not in platforms.split(","):
        os.environ["JAX_PLATFORMS"] += ",cpu"  # for the reference results
    arguments.output.mkdir(parents=True, exist_ok=True)
    has_failed = False
    with (arguments.output / "table.md").open("w") as table:

        def write_line(line: str) -> None:
            for stream in (table, sys.stdout):
                print(line, file=stream, flush=True)

        write_line(f"{describe_platform()}, scale {arguments.scale:g}\n")
        write_line(format_header(*COLUMNS))
        for cells in run_parts(arguments, start_time + arguments.timeout):
            write_line(format_row(cells.get(column, "") for column in COLUMNS))
            has_failed |= "Failure" in cells
        write_line(f"\nTotal time: {time.monotonic() - start_time:.0f} s")
    return int(has_failed)


if __name__ == "__main__":
    sys.exit(main())

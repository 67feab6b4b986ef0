"""Time and memory measurements, and their output as Markdown tables."""

from __future__ import annotations

import concurrent.futures
import resource
import sys
import time
from collections.abc import Callable, Iterable
from typing import Any, NamedTuple

import jax


class Timing(NamedTuple):
    """The seconds of the first call, which compiles, and of a warm call."""

    first: float
    warm: float


def time_call[T](function: Callable[..., T], *arguments: Any, **options: Any) -> tuple[T, float]:
    """Return the result of one call, and the seconds until it was ready."""
    start_time = time.perf_counter()
    result = jax.block_until_ready(function(*arguments, **options))
    return result, time.perf_counter() - start_time


def time_repeated_calls(
    function: Callable[[], object], max_repeats: int, timeout: float
) -> list[float]:
    """Return the seconds of up to `max_repeats` calls. No call starts after `timeout` seconds."""
    durations = [time_call(function)[1]]
    while len(durations) < max_repeats and sum(durations) < timeout:
        durations.append(time_call(function)[1])
    return durations


def measure_timing(
    function: Callable[[], object], max_repeats: int = 3, timeout: float = 4.0
) -> Timing:
    """Time the first call, and the fastest of up to `max_repeats` warm calls."""
    return Timing(time_call(function)[1], min(time_repeated_calls(function, max_repeats, timeout)))


def get_peak_gib() -> float:
    """Return the peak resident memory of this process."""
    peak = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss
    return peak / (2**30 if sys.platform == "darwin" else 2**20)


def run_in_subprocess[T](function: Callable[..., T], *arguments: Any) -> T:
    """Call `function` in a new process, which has no compiled programs and its own peak memory."""
    with concurrent.futures.ProcessPoolExecutor(1, max_tasks_per_child=1) as pool:
        return pool.submit(function, *arguments).result()


def format_row(cells: Iterable[object]) -> str:
    return "| " + " | ".join(str(cell).replace("|", r"\|") for cell in cells) + " |"


def format_header(*names: str) -> str:
    return format_row(names) + "\n|" + "---|" * len(names)


def print_row(*cells: object) -> None:
    print(format_row(cells), flush=True)


def print_header(*names: str) -> None:
    print(format_header(*names), flush=True)


def format_duration(seconds: float) -> str:
    return f"{seconds:.3g} s" if seconds >= 0.9995 else f"{seconds * 1000:.3g} ms"


def format_timing(timing: Timing) -> str:
    return f"{format_duration(timing.warm)} ({format_duration(timing.first)})"

"""The races and feature timings of the GPU table. Each one runs in a worker process.

A measurement is a generator of cells by column name. It yields `READY` after its first calls, and
is resumed for its warm calls once no other worker uses the device.
"""

from __future__ import annotations

import contextlib
import importlib
import statistics
from collections.abc import Callable, Iterator
from functools import partial

import jax
import numpy as np

import jaxfqe as fqe
from benchmarks.cases import DEVICE_FEATURES
from benchmarks.timing import format_duration, time_call, time_repeated_calls
from benchmarks.workloads import Workload, build_cliff, build_linear, build_sepsis

type Cells = dict[str, str]

READY: Cells = {}
MAX_RELATIVE_DIFFERENCE = 1e-4
NUM_CPU_REPLICATES = 16
RACES = {  # seed, episodes, replicates and features
    "cliff": partial(build_cliff, 0, 1000, 10_000),
    "cliff-million-replicates": partial(build_cliff, 0, 1000, 1_000_000),
    "cliff-large-log": partial(build_cliff, 0, 100_000, 10_000),
    "sepsis": partial(build_sepsis, 0, 10_000, 10_000),
    "linear": partial(build_linear, 0, 1000, 2000, 64),
    "linear-large-log": partial(build_linear, 0, 20_000, 10_000, 64),
    "linear-wide": partial(build_linear, 0, 2000, 2000, 256),
}


def format_error(error: BaseException) -> str:
    return " ".join(f"{type(error).__name__}: {error}".split())[:200]


def measure_median(function: Callable[[], object], timeout: float) -> float:
    """Return the median seconds of up to five calls."""
    return statistics.median(time_repeated_calls(function, 5, timeout))


def compare_with_cpu(workload: Workload, result: fqe.Bootstrap) -> Cells:
    """Recompute the estimate and the first replicates on the CPU, from the same key."""
    try:
        with jax.default_device(jax.devices("cpu")[0]):
            cpu_result = workload.bootstrap(num_replicates=NUM_CPU_REPLICATES)
    except Exception as error:
        return {"Failure": f"on the CPU, {format_error(error)}"}
    actual = np.append(result.replicates[:NUM_CPU_REPLICATES], result.estimate)
    expected = np.append(cpu_result.replicates, cpu_result.estimate)
    difference = np.max(np.abs(actual - expected) / np.abs(expected))
    cells = {"Difference from CPU": f"{difference:.1e}"}
    if not difference <= MAX_RELATIVE_DIFFERENCE:
        cells["Failure"] = f"the difference exceeds {MAX_RELATIVE_DIFFERENCE:.0e}"
    return cells


def measure_race(name: str, scale: float) -> Iterator[Cells]:
    """Time jaxfqe and PyTorch from NumPy arrays on the host to replicates on the host."""
    workload = RACES[name](scale=scale)
    result, first_seconds = time_call(workload.bootstrap)
    yield {"First call": format_duration(first_seconds), "SD": f"{np.std(result.replicates):.4g}"}
    yield compare_with_cpu(workload, result)
    with contextlib.suppress(Exception):  # the baseline's own call reports a failure
        importlib.import_module("benchmarks.torch_baselines").to_device(np.zeros(1))
    yield READY

    seconds = measure_median(lambda: np.asarray(workload.bootstrap().replicates), 5)
    yield {"Warm": format_duration(seconds)}
    run_baseline = partial(workload.bootstrap_torch, workload.num_replicates)
    yield {"PyTorch SD": f"{run_baseline().std():.4g}"}
    baseline_seconds = measure_median(run_baseline, 5)
    yield {
        "PyTorch": format_duration(baseline_seconds),
        "Speedup": f"{baseline_seconds / seconds:.2f}x",
    }


def measure_feature(name: str, scale: float) -> Iterator[Cells]:
    """Time a feature eagerly and under `jit`."""
    case = DEVICE_FEATURES[name].build(scale)
    yield {"First call": format_duration(time_call(case.run_eager)[1])}
    calls = {"Warm": case.run_eager}
    try:
        time_call(case.run_jitted)
        calls["Jitted"] = case.run_jitted
    except Exception as error:
        yield {"Failure": f"under jit, {format_error(error)}"}
    yield READY

    for column, function in calls.items():
        yield {column: format_duration(measure_median(function, 1))}

"""Check that compilations, memory and memory maps level off over many bootstraps in one process.

Each log is a new random sample of one pool of episodes, with a log-uniform size. The tabular pool
has cliff episodes of different lengths, and the linear one has 64 features and 50 steps. It reads
/proc, so it needs Linux.
"""

from __future__ import annotations

import argparse
import os
import time
from pathlib import Path

import jax
import numpy as np

from benchmarks import timing, workloads
from jaxfqe._core.jit_cache import count_memory_maps

MIN_EPISODES = 20
WORKLOADS = {"tabular": workloads.build_cliff, "linear": workloads.build_linear}
_COMPILATION_EVENT = "/jax/core/compile/backend_compile_duration"  # a disk cache hit emits it too


def get_resident_gib() -> float:
    num_pages = int(Path("/proc/self/statm").read_text().split()[1])
    return num_pages * os.sysconf("SC_PAGE_SIZE") / 2**30


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model", nargs="?", choices=WORKLOADS, default="tabular")
    parser.add_argument("--calls", type=int, default=1000)
    parser.add_argument("--max-episodes", type=int, default=10_000)
    parser.add_argument("--replicates", type=int, default=2000)
    arguments = parser.parse_args()

    workload = WORKLOADS[arguments.model](0, 2 * arguments.max_episodes, arguments.replicates)
    pool, rng = workload.build_episodes(), np.random.default_rng(0)
    log_sizes = rng.uniform(np.log(MIN_EPISODES), np.log(arguments.max_episodes), arguments.calls)
    halves = np.array_split(np.exp(log_sizes).round().astype(int), 2)
    events: list[str] = []
    jax.monitoring.register_event_duration_secs_listener(
        lambda event, duration, **details: events.append(event)
    )
    timing.print_header("Half", "Calls", "Compilations", "Resident memory", "Memory maps", "Time")
    for name, sizes in zip(("First", "Second"), halves, strict=True):
        events.clear()
        start_time = time.perf_counter()
        for num_episodes in sizes:
            episodes = np.sort(rng.choice(pool.num_episodes, num_episodes, replace=False))
            workload.bootstrap(pool.select(episodes)).interval()
        timing.print_row(
            name,
            len(sizes),
            events.count(_COMPILATION_EVENT),
            f"{get_resident_gib():.2f} GiB",
            f"{count_memory_maps():,}",
            timing.format_duration(time.perf_counter() - start_time),
        )


if __name__ == "__main__":
    main()

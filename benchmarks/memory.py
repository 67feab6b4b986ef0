"""Measure the peak memory of large bootstraps, including the log, each in a new process.

python -m benchmarks.memory
"""

from __future__ import annotations

from functools import partial

from benchmarks import timing, workloads

CASES = {
    "Cliff, 1,000 episodes": workloads.build_cliff,
    "Cliff, a million replicates": partial(workloads.build_cliff, num_replicates=1_000_000),
    "10 million tabular transitions": partial(workloads.build_random_mdp, 100_000, 100),
    "100,000 states": partial(
        workloads.build_random_mdp, 50_000, num_states=100_000, num_replicates=200
    ),
    "A million transitions, d = 64": partial(workloads.build_linear, 0, 20_000),
    "5,000 episodes, d = 512": partial(workloads.build_linear, 0, 5000, 200, 512, 20),
}


def measure_case(name: str) -> list[str]:
    workload = CASES[name]()
    seconds = timing.time_call(lambda: workload.bootstrap().interval())[1]
    return [
        f"{workload.num_replicates:,}",
        f"{timing.get_peak_gib():.2f} GiB",
        timing.format_duration(seconds),
    ]


if __name__ == "__main__":
    timing.print_header("Log", "Replicates", "Peak memory", "First call")
    for name in CASES:
        timing.print_row(name, *timing.run_in_subprocess(measure_case, name))

"""Time three bootstraps against a SciPy loop and batched NumPy, on several seeds and sizes.

python -m benchmarks.race [cliff] [sepsis] [linear]

The loop runs 1% of the replicates, and its time is scaled. `sepsis` needs the package `icu-sepsis`.
"""

from __future__ import annotations

import sys

from benchmarks import timing, workloads
from benchmarks.timing import format_duration, measure_timing

RACES = {  # the builder, and the number of episodes at scale 1
    "cliff": (workloads.build_cliff, 1000),
    "sepsis": (workloads.build_sepsis, 10_000),
    "linear": (workloads.build_linear, 1000),
}
SEEDS_AND_SCALES = ((1, 0.1), (2, 1), (3, 10))


def run_race(name: str, seed: int, scale: float) -> list[str]:
    build_workload, num_episodes = RACES[name]
    workload = build_workload(seed, round(scale * num_episodes))
    library, num_replicates = measure_timing(workload.bootstrap, 5), workload.num_replicates
    batched = measure_timing(lambda: workload.bootstrap_numpy(num_replicates), timeout=2).warm
    loop = measure_timing(lambda: workload.bootstrap_scipy(num_replicates // 100), timeout=2).warm
    return [
        f"{workload.num_episodes:,}",
        f"{num_replicates:,}",
        *map(format_duration, library),
        *(
            f"{format_duration(time)} ({time / library.warm:.1f}x)"
            for time in (batched, 100 * loop)
        ),
    ]


def main(*names: str) -> None:
    timing.print_header(
        "Race", "Episodes", "Replicates", "First call", "Warm", "Batched NumPy", "SciPy loop"
    )
    for name in names or RACES:
        for seed, scale in SEEDS_AND_SCALES:
            timing.print_row(name, *timing.run_in_subprocess(run_race, name, seed, scale))


if __name__ == "__main__":
    main(*sys.argv[1:])

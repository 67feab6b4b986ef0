"""Time the subsampled and the full bootstrap at 100,000 episodes, then measure the coverage.

python -m benchmarks.subsampled [DATASETS]
"""

from __future__ import annotations

import sys
from functools import partial

import jax

import jaxfqe as fqe
from benchmarks import timing, workloads
from benchmarks.coverage import STUDIES, select_behavior_policy

NUM_EPISODES, SUBSAMPLED = 100_000, fqe.Subsampled(0.6)


def run_race(name: str, workload: workloads.Workload) -> None:
    data = workload.build_episodes()
    fit = timing.measure_timing(
        lambda: fqe.evaluate(workload.model, data, workload.policy, workload.horizon)
    ).warm
    for num_replicates in (2000, 10_000):
        run = partial(workload.bootstrap, data, num_replicates=num_replicates)
        full, subsampled = (
            timing.measure_timing(partial(run, resampling=resampling)).warm
            for resampling in (fqe.ByEpisode(), SUBSAMPLED)
        )
        durations = map(timing.format_duration, (fit, full, subsampled))
        timing.print_row(name, f"{num_replicates:,}", *durations, f"{full / subsampled:.1f}x")


def main(num_datasets: int = 200) -> None:
    timing.print_header("Log", "Replicates", "Estimate only", "Full", "Subsampled", "Speedup")
    run_race("Cliff", workloads.build_cliff(0, NUM_EPISODES))
    run_race("Random MDP", workloads.build_random_mdp(NUM_EPISODES, 5))
    if num_datasets:
        problems = {"cliff": select_behavior_policy("epsilon-greedy", STUDIES["cliff"].problem())}
        options = {"resamplings": {"subsampled": SUBSAMPLED}, "num_datasets": num_datasets}
        print(fqe.sweep(jax.random.key(5), problems, NUM_EPISODES, num_replicates=2000, **options))


if __name__ == "__main__":
    main(*map(int, sys.argv[1:]))

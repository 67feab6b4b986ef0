"""Time `Sieve` with cross-validation against NumPy and SciPy, on Wang's spline MDP.

Both select among the same basis sizes. jaxfqe also computes the influences and diagnostics. In
both, a replicate reuses the sizes that were selected on the whole log.
"""

from __future__ import annotations

from collections.abc import Callable

import jax
import numpy as np

import jaxfqe as fqe
from benchmarks.sieve_baseline import Log, fit_sieve
from benchmarks.timing import measure_timing, time_call

NUM_EPISODES, HORIZON, NUM_REPLICATES, NUM_BASELINE_REFITS = 2000, 200, 200, 4
BASIS_SIZES = (
    1,
    2,
    4,
    7,
    12,
    20,
    34,
    58,
    100,
)  # the candidates of `Sieve()` for a log of this size


def print_timing(name: str, run: Callable[[], object], baseline_seconds: float) -> None:
    first, warm = measure_timing(run)
    print(
        f"{name:20}{baseline_seconds:10.2f}{first:12.2f}{warm:8.3f}{baseline_seconds / warm:8.1f}x"
    )


def main() -> None:
    env, key, model = fqe.envs.SplineMDP(), jax.random.key(0), fqe.Sieve()
    data = fqe.envs.rollout(key, env, env.policy("a"), NUM_EPISODES, HORIZON)
    task = model, data, env.policy("b"), HORIZON
    log = Log.from_episodes(data, env.policy("b"))

    (value, selected_sizes), seconds = time_call(fit_sieve, log, [BASIS_SIZES] * HORIZON)
    print(f"{'seconds':20}{'NumPy':>10}{'first call':>12}{'warm':>8}{'ratio':>9}")
    print_timing("one fit", lambda: fqe.evaluate(*task), seconds)

    resamples = np.random.default_rng(0).integers(
        NUM_EPISODES, size=(NUM_BASELINE_REFITS, NUM_EPISODES)
    )
    fixed_sizes = [[size] for size in selected_sizes]
    refit_seconds = min(
        time_call(fit_sieve, log.select(episodes), fixed_sizes)[1] for episodes in resamples
    )
    print_timing(
        f"{NUM_REPLICATES} replicates",
        lambda: fqe.bootstrap(key, *task, num_replicates=NUM_REPLICATES, progress=False),
        seconds + NUM_REPLICATES * refit_seconds,
    )
    print(f"A loop that selects sizes in each replicate: {(1 + NUM_REPLICATES) * seconds:.0f} s")
    estimate, truth = fqe.evaluate(*task).value, env.value("b", HORIZON)
    print(f"Values: jaxfqe {estimate:.3f}, NumPy {value:.3f}, true {truth:.3f}")


if __name__ == "__main__":
    main()

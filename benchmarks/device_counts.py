"""Count what one warm bootstrap of each model asks of an accelerator, without an accelerator.

The bootstrap runs on the CPU with jaxfqe's accelerator profile and the CUDA branch of every
`platform_dependent`. It starts from a log on the host, and ends with the interval on the host.

To device    arrays and scalars, from the log of JAX's transfer guard
To host      distinct device arrays whose values the host reads
Calls        executions of compiled programs, those of single eager operations included
Syncs        reads by a thread that has launched a program since its previous read
Loops        `while` operations in the distinct programs, lowered to StableHLO for CUDA
Loop trips   executions of the bodies of all loops, counted by a callback in each body
"""

from __future__ import annotations

import argparse
from collections.abc import Callable

import jax
import jax.numpy as jnp
import numpy as np

import jaxfqe as fqe
from benchmarks import timing
from benchmarks.instrumentation import install_counters
from jaxfqe._core import devices

NUM_STATES, NUM_ACTIONS, HORIZON = 50, 4, 20
MAX_REGRESSOR_REPLICATES = 20  # its refits run on the host, one at a time
FEATURES = np.random.default_rng(0).normal(size=(NUM_STATES, NUM_ACTIONS, 64)).astype("f4")


def build_tabular(per_step: bool = False) -> fqe.Tabular:
    return fqe.Tabular(NUM_STATES, NUM_ACTIONS, per_step=per_step)


def build_linear(per_step: bool = False) -> fqe.Linear:
    return fqe.Linear(lambda state, action: jnp.asarray(FEATURES)[state, action], per_step=per_step)


def build_regressor() -> fqe.Regressor:
    from sklearn.linear_model import LinearRegression

    return fqe.Regressor(LinearRegression(), n_jobs=1)


MODELS: dict[str, Callable[[], fqe.models.Model]] = {
    "Tabular": build_tabular,
    "Tabular, per step": lambda: build_tabular(per_step=True),
    "Linear": build_linear,
    "Linear, per step": lambda: build_linear(per_step=True),
    "Streamed": lambda: fqe.Streamed(build_linear(), part_size=10_000),
    "Sieve": fqe.Sieve,
    "Neural": fqe.Neural,
    "Regressor": build_regressor,
    "ImportanceSampling": lambda: fqe.ImportanceSampling(weighted=True),
    "DoublyRobust": lambda: fqe.DoublyRobust(build_tabular()),
    "LoggedReturn": fqe.LoggedReturn,
}


def simulate_task(name: str, num_episodes: int) -> tuple[fqe.Episodes, object]:
    """Return a log and a target policy. The models of continuous states get the spline MDP."""
    key = jax.random.key(0)
    if name in ("Sieve", "Neural", "Regressor"):
        env = fqe.envs.SplineMDP()
        behavior_policy, target_policy = env.policy("a"), env.policy("b")
    else:
        env = fqe.envs.random_mdp(key, NUM_STATES, NUM_ACTIONS)
        behavior_policy = np.full((NUM_STATES, NUM_ACTIONS), 1 / NUM_ACTIONS)
        target_policy = np.random.default_rng(0).dirichlet(np.ones(NUM_ACTIONS), NUM_STATES)
    return fqe.envs.rollout(key, env, behavior_policy, num_episodes, HORIZON), target_policy


def count_bootstrap(name: str, num_episodes: int, num_replicates: int) -> list[int]:
    """Return the cells of a row. It patches JAX and jaxfqe, so it needs its own process."""
    jax.config.update("jax_platforms", "cpu")
    counters = install_counters()
    data, policy = simulate_task(name, num_episodes)
    devices.CPU_PROFILE = devices.ACCELERATOR_PROFILE
    if name == "Regressor":
        num_replicates = min(num_replicates, MAX_REGRESSOR_REPLICATES)
    arguments = jax.random.key(1), MODELS[name](), data, policy, HORIZON

    def run_bootstrap() -> np.ndarray:
        result = fqe.bootstrap(*arguments, num_replicates=num_replicates, progress=False)
        return np.asarray(result.interval())

    run_bootstrap()
    counts = counters.measure(run_bootstrap)
    return [
        num_replicates,
        counts.host_to_device,
        counts.device_to_host,
        len(counts.calls),
        counts.synchronizations,
        counts.count_cuda_loops(),
        counts.loop_trips,
    ]


def main() -> None:
    formatter = argparse.RawDescriptionHelpFormatter
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=formatter)
    parser.add_argument("words", nargs="*", help="only the models whose names contain a word")
    parser.add_argument("--episodes", type=int, default=1000)
    parser.add_argument("--replicates", type=int, default=2000)
    arguments = parser.parse_args()
    print(f"JAX {jax.__version__}, {arguments.episodes:,} episodes of {HORIZON} steps\n")
    timing.print_header(
        "Model", "Replicates", "To device", "To host", "Calls", "Syncs", "Loops", "Loop trips"
    )
    for name in MODELS:
        if any(word in name for word in arguments.words or [""]):
            sizes = arguments.episodes, arguments.replicates
            counts = timing.run_in_subprocess(count_bootstrap, name, *sizes)
            timing.print_row(name, *(f"{count:,}" for count in counts))


if __name__ == "__main__":
    main()

"""Time `Neural` against d3rlpy's FQE, on Gymnasium's slippery cliff with one-hot observations.

python -m benchmarks.neural [--d3rlpy PYTHON] [--steps 40000]

PYTHON is the interpreter of an environment that has d3rlpy. Without it, only jaxfqe runs.
"""

from __future__ import annotations

import argparse
import dataclasses
import functools
import json
import subprocess
import tempfile
from pathlib import Path
from typing import Any

import jax
import numpy as np

import jaxfqe as fqe
from benchmarks import timing
from jaxfqe import envs

ENV_ID = "CliffWalkingSlippery-v1"
DISCOUNT, MAX_STEPS, NUM_EPISODES, NUM_SEEDS = 0.99, 200, 500, 5
ENV = envs.FiniteMDP.from_gymnasium(ENV_ID)
Q = envs.optimal_q(ENV, discount=DISCOUNT)
TARGET_TABLE, ONE_HOT = envs.epsilon_greedy(Q).astype(np.float32), np.eye(len(Q), dtype=np.float32)
TIMED_STEPS = 2000  # below the early-stopping threshold, so every step runs
time_discounted_call = functools.partial(timing.time_call, discount=DISCOUNT)


def apply_target_policy(observation: jax.Array) -> jax.Array:
    return observation @ TARGET_TABLE


def encode_one_hot(data: fqe.Episodes) -> fqe.Episodes:
    return dataclasses.replace(
        data, observation=ONE_HOT[data.observation], next_observation=ONE_HOT[data.next_observation]
    )


def time_default_fits(logs: list[fqe.Episodes]) -> float:
    """Return the maximum time of a fit, which is that of the first call."""
    durations = []
    for seed, log in enumerate(logs):
        fit, seconds = time_discounted_call(
            fqe.evaluate, fqe.Neural(seed=seed), encode_one_hot(log), apply_target_policy
        )
        tabular = fqe.evaluate(fqe.Tabular(*Q.shape), log, TARGET_TABLE, discount=DISCOUNT).value
        print(
            f"seed {seed}: Neural {fit.value:.2f}, Tabular {tabular:.2f}, relative difference "
            f"{abs(fit.value / tabular - 1):.2%}, in {seconds:.1f} s",
            *fit.warnings,
        )
        durations.append(seconds)
    return max(durations)


def measure_step_rates(data: fqe.Episodes) -> tuple[float, float]:
    """Return the steps per second of a warm call, and of its gradient steps and targets alone."""

    def time_fit(num_steps: int) -> float:
        model = fqe.Neural((256, 256), batch_size=100, max_steps=num_steps // 2)  # per network
        call = functools.partial(fqe.evaluate, model, data, apply_target_policy, discount=DISCOUNT)
        assert not call().diagnostics.converged
        return timing.measure_timing(call, timeout=10).warm

    call_seconds = time_fit(TIMED_STEPS)
    rates = TIMED_STEPS / call_seconds, TIMED_STEPS / (time_fit(2 * TIMED_STEPS) - call_seconds)
    print("(256, 256), batch 100: {:,.0f} steps per second; {:,.0f} in training".format(*rates))
    return rates


def time_bootstrap(data: fqe.Episodes, refit: str) -> float:
    """Return the seconds of a bootstrap, including its fit and its compilation."""
    jax.clear_caches()
    arguments = jax.random.key(0), fqe.Neural(refit=refit), data, apply_target_policy
    result, seconds = time_discounted_call(
        fqe.bootstrap, *arguments, num_replicates=200, progress=False
    )
    low, high = result.interval(0.9)
    print(f"200 replicates, refit={refit!r}: {low:.2f} to {high:.2f}, in {seconds:.1f} s")
    return seconds


def run_d3rlpy(python: str, data: fqe.Episodes, num_steps: int) -> dict[str, Any]:
    names = "episode", "observation", "action", "reward", "terminated"
    columns = {name: getattr(data, name) for name in names}
    with tempfile.TemporaryDirectory() as directory:
        log_path, result_path = Path(directory, "log.npz"), Path(directory, "result.json")
        np.savez(log_path, **columns, actions=TARGET_TABLE.argmax(1), discount=DISCOUNT)
        script = Path(__file__).with_name("neural_d3rlpy.py")
        command = [python, "-P", script, log_path, str(num_steps), result_path]
        subprocess.run(command, check=True, stdout=subprocess.DEVNULL)
        return json.loads(result_path.read_text())


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--d3rlpy", metavar="PYTHON")
    parser.add_argument("--steps", type=int, default=40_000, help="d3rlpy's gradient steps")
    parser.add_argument("--refit", default="last_layer", choices=["last_layer", "network"])
    options = parser.parse_args()

    print(f"exact value {envs.exact_value(ENV, TARGET_TABLE, discount=DISCOUNT):.2f}")
    behavior_policy = envs.epsilon_greedy(Q, 0.2)
    logs = [
        envs.collect(ENV_ID, behavior_policy, NUM_EPISODES, seed, horizon=MAX_STEPS)
        for seed in range(NUM_SEEDS)
    ]
    data = encode_one_hot(logs[0])
    fit_seconds, rates = time_default_fits(logs), measure_step_rates(data)
    bootstrap_seconds = time_bootstrap(data, options.refit)
    if options.d3rlpy:
        baseline = run_d3rlpy(options.d3rlpy, data, options.steps)
        seconds, baseline_rate = baseline["seconds"], options.steps / baseline["seconds"]
        print(
            f"d3rlpy {baseline['version']} on seed 0: {baseline['value']:.2f} after "
            f"{options.steps:,} steps, in {seconds:.1f} s, at {baseline_rate:,.0f} per second\n"
            f"Of its time, jaxfqe's slowest fit takes {fit_seconds / seconds:.1%} and the interval "
            f"{bootstrap_seconds / seconds:.1%}; jaxfqe's steps are "
            f"{rates[0] / baseline_rate:.1f}x as fast, "
            f"and {rates[1] / baseline_rate:.1f}x in training"
        )


if __name__ == "__main__":
    main()

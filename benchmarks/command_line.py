"""Time the command line on a large CSV file, against a process that only imports and reads.

The log has 100 text states, 4 actions and episodes of about 20 steps. `jaxfqe evaluate` computes a
2,000-replicate tabular interval, with an empty and with a filled compilation cache. The baseline
imports JAX and pandas and calls `pandas.read_csv`. Each time is the fastest of three new
processes. Run `python -m benchmarks.command_line [ROWS ...]`.
"""

from __future__ import annotations

import os
import subprocess
import sys
import tempfile
import time
from pathlib import Path

NUM_STATES, NUM_ACTIONS, NUM_REPEATS = 100, 4, 3


def write_files(directory: Path, num_rows: int) -> None:
    import numpy as np
    import pandas as pd

    rng = np.random.default_rng(0)
    is_terminal = np.append(rng.random(num_rows - 1) < 0.05, True)
    episode = np.cumsum(is_terminal) - is_terminal
    action = rng.integers(NUM_ACTIONS, size=num_rows)
    increments = action + rng.integers(-2, 3, num_rows)
    state = (np.cumsum(increments) - increments) % NUM_STATES
    state_names = np.array([f"s{index}" for index in range(NUM_STATES)])
    log = {
        "episode": episode,
        "step": np.arange(num_rows) - np.searchsorted(episode, episode),
        "state": state_names[state],
        "action": action,
        "reward": (state / NUM_STATES + action + rng.normal(size=num_rows)).round(4),
        "terminated": is_terminal,
    }
    pd.DataFrame(log).to_csv(directory / "log.csv", index=False)
    policy = {"state": state_names, "action": rng.integers(NUM_ACTIONS, size=NUM_STATES)}
    pd.DataFrame(policy).to_csv(directory / "policy.csv", index=False)


def run_python(arguments: list[str], directory: Path, cache_name: str) -> tuple[float, float]:
    """Return the seconds and the peak MiB of one Python process."""
    environment = os.environ | {"JAX_COMPILATION_CACHE_DIR": str(directory / cache_name)}
    start_time = time.perf_counter()
    process = subprocess.Popen(
        [sys.executable, *arguments], cwd=directory, env=environment, stdout=subprocess.DEVNULL
    )
    _, status, usage = os.wait4(process.pid, 0)
    if status:
        raise SystemExit(f"python {arguments} failed with wait status {status}.")
    peak_mib = usage.ru_maxrss / (2**20 if sys.platform == "darwin" else 2**10)
    return time.perf_counter() - start_time, peak_mib


def measure_command(num_rows: int) -> None:
    baseline = ["-c", "import jax, pandas; pandas.read_csv('log.csv')"]
    command = ["-m", "jaxfqe", "evaluate", "log.csv", "--policy", "policy.csv", "--json"]
    with tempfile.TemporaryDirectory() as name:
        directory = Path(name)
        # A subprocess writes the files, because a child's peak memory starts at its parent's.
        run_python([os.path.abspath(__file__), "--write", str(num_rows)], directory, "none")
        measurements = {
            "import and read": min(
                run_python(baseline, directory, "none") for _ in range(NUM_REPEATS)
            ),
            "cold cache": min(
                run_python(command, directory, f"cache{i}") for i in range(NUM_REPEATS)
            ),
            "warm cache": min(run_python(command, directory, "cache0") for _ in range(NUM_REPEATS)),
        }
    for label, (seconds, peak_mib) in measurements.items():
        ratio = seconds / measurements["import and read"][0]
        print(
            f"{num_rows:>12,} rows  {label:<16}{seconds:7.2f} s {ratio:6.2f}x {peak_mib:7.0f} MiB"
        )


if __name__ == "__main__":
    if sys.argv[1:2] == ["--write"]:
        write_files(Path(), int(sys.argv[2]))
    else:
        for row_count in sys.argv[1:] or ("1000000", "10000000"):
            measure_command(int(row_count))

"""Time every feature, eager and jitted, against a baseline and the device's limit.

python -m benchmarks [WORD ...]

With words, it runs only the rows whose names contain one. Without, it also runs the benchmarks in
`SCRIPTS`. It uses JAX's default device.
"""

from __future__ import annotations

import subprocess
import sys

import jax

from benchmarks import timing
from benchmarks.cases import FEATURES
from benchmarks.rows import measure_device_limits, measure_feature

SCRIPTS = ("race", "sieve", "neural", "simulators", "sweep", "command_line")


def main(*words: str) -> None:
    device, flops, bandwidth = timing.run_in_subprocess(measure_device_limits)
    print(f"JAX {jax.__version__}, {device}: {flops / 1e9:.0f} GFLOP/s, {bandwidth / 1e9:.0f} GB/s")
    timing.print_header(
        "Feature", "Eager (first)", "Jitted (first)", "Baseline", "Speedup", "Limit", "Peak GiB"
    )
    for name in FEATURES:
        if not words or any(word in name for word in words):
            cells = timing.run_in_subprocess(measure_feature, name, flops, bandwidth)
            timing.print_row(name, *cells)
    for script in () if words else SCRIPTS:
        print(f"\npython -m benchmarks.{script}", flush=True)
        subprocess.run([sys.executable, "-m", f"benchmarks.{script}"], check=True)


if __name__ == "__main__":
    main(*sys.argv[1:])

"""The test suite under a timeout, as one row of the GPU table."""

from __future__ import annotations

import collections
import contextlib
import os
import re
import signal
import subprocess
import sys
import tempfile
import time
from collections.abc import Sequence
from pathlib import Path

from benchmarks.gpu.measurements import Cells

_REPOSITORY = Path(__file__).parents[2]
_SHUTDOWN_SECONDS = 12  # for pytest to print its tracebacks after an interrupt
_OUTCOME_PATTERN = re.compile(r"^\[gw\d+\] (?:\[ *\d+%\] )?([A-Z]+) ", re.MULTILINE)


def run_tests(arguments: Sequence[str], num_workers: int, deadline: float, log_path: Path) -> Cells:
    """Run pytest until `deadline`, and count the outcomes in its log, which may be incomplete."""
    command = [sys.executable, "-m", "pytest", "-v", "-n", str(num_workers), "--color=no"]
    command += ["--tb=short", "--durations=20", "--continue-on-collection-errors", *arguments]
    start_time, failure = time.monotonic(), ""
    with tempfile.TemporaryDirectory() as cache_directory, log_path.open("w") as log:
        environment = os.environ | {
            # The test data is small, so autotuning would dominate the run time.
            "XLA_FLAGS": f"{os.environ.get('XLA_FLAGS', '')} --xla_gpu_autotune_level=0".strip(),
            "JAX_COMPILATION_CACHE_DIR": cache_directory,
            "JAX_PERSISTENT_CACHE_MIN_COMPILE_TIME_SECS": "0",
            "PYTHONUNBUFFERED": "1",
        }
        process = subprocess.Popen(
            command, cwd=_REPOSITORY, env=environment, stdout=log, stderr=log, process_group=0
        )
        try:
            if exit_code := process.wait(max(deadline - _SHUTDOWN_SECONDS - start_time, 0)):
                failure = f"pytest exited with code {exit_code}"
        except subprocess.TimeoutExpired:
            failure = "timed out"
            os.killpg(process.pid, signal.SIGINT)
            with contextlib.suppress(subprocess.TimeoutExpired):
                process.wait(_SHUTDOWN_SECONDS)
        finally:
            with contextlib.suppress(ProcessLookupError):
                os.killpg(process.pid, signal.SIGKILL)
    text = log_path.read_text(errors="replace")
    counts = collections.Counter(_OUTCOME_PATTERN.findall(text))
    outcomes = ", ".join(f"{count} {outcome.lower()}" for outcome, count in counts.most_common())
    total = match[1] if (match := re.search(r"\[(\d+) items?\]", text)) else "?"
    summary = f"{outcomes or 'none run'} of {total} in {time.monotonic() - start_time:.0f} s"
    return {"Name": summary} | ({"Failure": f"{failure}; see {log_path.name}"} if failure else {})

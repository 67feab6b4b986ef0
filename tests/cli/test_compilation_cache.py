"""The command line's compilation cache, tested in subprocesses since it is process-wide."""

import os
import subprocess
import sys
from pathlib import Path

import pytest

import jaxfqe

COMMAND = ["-m", "jaxfqe", "evaluate", "log.csv", "--policy", "policy.csv", "--replicates", "100"]
# Compiles two programs with the same name, and prints the results and the number of cache hits.
SCRIPT = """
import jax, numpy as np
from jaxfqe.cli.compilation_cache import enable_compilation_cache

enable_compilation_cache()
events = []
jax.monitoring.register_event_listener(lambda event, **_: events.append(event))
results = [int(jax.jit(lambda x: x.sum())(np.arange(size))) for size in (3, 4)]
print(results, events.count("/jax/compilation_cache/cache_hits"))
"""


def run_python(*arguments, **variables):
    """Return standard output, after checking that the process succeeds with no warning."""
    environment = os.environ | {"PYTHONPATH": str(Path(jaxfqe.__file__).parents[1])}
    environment.pop("JAX_COMPILATION_CACHE_DIR", None)
    environment |= {name: str(value) for name, value in variables.items()}
    process = subprocess.run(
        [sys.executable, *arguments], capture_output=True, text=True, env=environment, check=False
    )
    assert (process.returncode, process.stderr) == (0, "")
    return process.stdout


def get_modification_times(directory):
    return {entry: entry.stat().st_mtime_ns for entry in directory.iterdir()}


def test_command_replaces_empty_and_truncated_entries(tmp_path):
    expected = run_python(*COMMAND, XDG_CACHE_HOME=tmp_path)
    directory = tmp_path / "jaxfqe"
    entries = sorted(directory.iterdir())
    assert len(entries) >= 2
    damaged_sizes = {entry: index % 2 * 100 for index, entry in enumerate(entries)}
    for entry, size in damaged_sizes.items():
        os.truncate(entry, size)

    assert run_python(*COMMAND, XDG_CACHE_HOME=tmp_path) == expected
    assert all(entry.stat().st_size > size for entry, size in damaged_sizes.items())

    modification_times = get_modification_times(directory)
    assert run_python(*COMMAND, XDG_CACHE_HOME=tmp_path) == expected
    assert get_modification_times(directory) == modification_times


@pytest.mark.quick
@pytest.mark.skipif(os.name != "posix", reason="requires RLIMIT_FSIZE")
def test_entries_of_failed_writes_are_replaced_in_a_custom_directory(tmp_path):
    directory = tmp_path / "cache"
    limit_file_size = "import resource; resource.setrlimit(resource.RLIMIT_FSIZE, (100, 100))"

    def run_script(prefix=""):
        return run_python("-B", "-c", prefix + SCRIPT, JAX_COMPILATION_CACHE_DIR=directory)

    assert run_script(limit_file_size) == "[3, 6] 0\n"
    assert [entry.stat().st_size for entry in directory.iterdir()] == [100, 100]
    assert run_script() == "[3, 6] 0\n"
    assert run_script() == "[3, 6] 2\n"

import socket

import jax
import numpy as np
import pytest

import jaxfqe as fqe
from jaxfqe._core import executor
from tests import oracles
from tests.sweeps import studies

FOUR_DEVICE_SCRIPT = """
import jax, jaxfqe as fqe
from tests.sweeps import studies

assert len(jax.devices()) == 4
fqe.save({path!r}, studies.run_distributed_workload(compiled=True))
"""

HOST_SCRIPT = """
import jax

jax.distributed.initialize(
    {address!r}, 2, {host}, coordinator_bind_address={address!r},
    cluster_detection_method="deactivate",
)
import pytest, jaxfqe as fqe
from tests.sweeps import studies

with fqe.use_devices(jax.devices()):
    fqe.save({path!r}, studies.run_distributed_workload(folder={output_directory!r}))
    with pytest.raises(ValueError, match="hosts 0 and 1 differ in their key"):
        studies.run_distributed_workload(jax.random.key({host}))
"""


def assert_matches_one_device(processes, paths):
    try:
        with jax.default_device(jax.devices("cpu")[0]):  # like the subprocesses
            expected = studies.run_distributed_workload()
        assert [process.wait(timeout=900) for process in processes] == [0] * len(processes)
    finally:
        for process in processes:
            process.kill()
    for path in paths:
        actual = fqe.load(path)
        for name, values in expected.items():
            np.testing.assert_allclose(actual[name], values, rtol=1e-5, strict=True)


def test_four_devices_give_the_results_of_one(tmp_path):
    path = str(tmp_path / "results.fqe")
    process = studies.start_subprocess(
        FOUR_DEVICE_SCRIPT.format(path=path), JAX_NUM_CPU_DEVICES="4"
    )
    assert_matches_one_device([process], [path])


@pytest.mark.parametrize("workload", ["bootstrap", "compiled sweep"])
def test_threads_do_not_compile_a_program_twice(workload, monkeypatch, compilations):
    monkeypatch.setattr(executor, "count_cpu_cores", lambda: 4)
    # No other test has these sizes, so the programs are not yet compiled.
    if workload == "bootstrap":
        data, policy = (
            oracles.build_episodes(oracles.draw_log(0, num_states=5)),
            oracles.draw_policy(0, 5),
        )
        fqe.bootstrap(studies.KEY, fqe.Tabular(5, 3), data, policy, 2, batch_size=3)
        assert compilations.count("jit(_analyze)") == 1
    else:
        studies.run_sweep(num_episodes=9, num_datasets=64, num_replicates=0, compiled=True)
    assert compilations.count("jit(_run_block)") == 1


def test_two_hosts_give_the_results_of_one_and_reject_different_keys(tmp_path):
    with socket.create_server(("127.0.0.1", 0)) as probe:
        address = f"127.0.0.1:{probe.getsockname()[1]}"
    paths = [str(tmp_path / f"host-{host}.fqe") for host in range(2)]
    scripts = [
        HOST_SCRIPT.format(host=host, path=path, address=address, output_directory=str(tmp_path))
        for host, path in enumerate(paths)
    ]
    assert_matches_one_device(list(map(studies.start_subprocess, scripts)), paths)


@pytest.mark.quick
def test_empty_device_list_raises():
    with (
        pytest.raises(ValueError, match="devices must be a non-empty subset"),
        fqe.use_devices(jax.devices()[:0]),
    ):
        pass

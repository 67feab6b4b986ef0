import contextlib
import os

import jax
import pytest

# The test data is small, so LLVM's optimizer would dominate the run time. XLA_FLAGS="" enables it.
os.environ.setdefault(
    "XLA_FLAGS", "--xla_backend_optimization_level=0 --xla_cpu_parallel_codegen_split_count=1"
)
# Otherwise the first pytest-xdist worker preallocates most of the GPU's memory.
os.environ.setdefault("XLA_PYTHON_CLIENT_PREALLOCATE", "false")
# Subprocesses inherit the variables, and this process has already imported JAX.
for name, value in {
    "jax_numpy_dtype_promotion": "strict",
    "jax_numpy_rank_promotion": "raise",
}.items():
    jax.config.update(name, os.environ.setdefault(name.upper(), value))


def pytest_addoption(parser):
    parser.addoption("--fail-on-skip", action="store_true", help="report skipped tests as failed")


@pytest.hookimpl(wrapper=True)
def pytest_runtest_makereport(item):
    report = yield
    if report.skipped and item.config.getoption("--fail-on-skip"):
        report.outcome = "failed"
        report.longrepr = f"--fail-on-skip does not allow: {report.longrepr}"
    return report


@pytest.fixture(autouse=True)
def relax_promotion_for_jax_libraries(request):
    """Use JAX's default promotion in tests that run other libraries' code."""
    with contextlib.ExitStack() as stack:
        if request.node.get_closest_marker("jax_library"):
            stack.enter_context(jax.numpy_dtype_promotion("standard"))
            stack.enter_context(jax.numpy_rank_promotion("allow"))
        yield


@pytest.fixture(params=["float32", "float64"])
def tolerance(request):
    """Run the test in both precisions, and yield the relative tolerance of each."""
    with jax.enable_x64(request.param == "float64"):
        yield 1e-9 if request.param == "float64" else 1e-4


@pytest.fixture
def compilations():
    """Yield a list to which each XLA compilation appends the name of its function."""
    function_names = []

    def record_compilation(event, duration, **details):
        if event == "/jax/core/compile/backend_compile_duration":
            function_names.append(details.get("fun_name"))

    jax.monitoring.register_event_duration_secs_listener(record_compilation)
    yield function_names
    jax.monitoring.unregister_event_duration_listener(record_compilation)

"""Counters of what a JAX program asks of its device, for `benchmarks.device_counts`.

They patch JAX's private entry points for the rest of the process, so they may need an update with
a new version of JAX. `install_counters` checks them on a program whose counts are known.
"""

from __future__ import annotations

import contextlib
import dataclasses
import os
import tempfile
import threading
from collections.abc import Callable, Iterator
from typing import Any

import jax
import numpy as np
from jax._src import pjit
from jax._src.array import ArrayImpl
from jax._src.interpreters import mlir
from jax._src.lax.control_flow import loops
from jax.extend.core import jaxpr_as_fun
from jax.extend.core.primitives import threefry2x32_p, while_p


@dataclasses.dataclass
class Counts:
    host_to_device: int = 0
    device_to_host: int = 0
    synchronizations: int = 0
    loop_trips: int = 0
    calls: list[tuple[Any, tuple[Any, ...]]] = dataclasses.field(default_factory=list)

    def count_cuda_loops(self) -> int:
        """Count the `while` operations in the distinct programs, lowered for CUDA."""
        traces = (
            jax.jit(jaxpr_as_fun(jaxpr)).trace(*args) for jaxpr, args in dict(self.calls).items()
        )
        modules = (trace.lower(lowering_platforms=("cuda",)).as_text() for trace in traces)
        return sum(module.count("stablehlo.while") for module in modules)


class Counters:
    """The state that the patched entry points share."""

    def __init__(self) -> None:
        self._counts, self._lock = Counts(), threading.Lock()
        self._threads_with_pending_work: set[int] = set()
        self._fetched_arrays: dict[int, jax.Array] = {}  # the references keep the ids unique

    def measure(self, function: Callable[[], object]) -> Counts:
        """Count one call of `function`."""
        counts = self._counts = Counts()
        self._threads_with_pending_work.clear()
        with _log_host_to_device_transfers(counts):
            function()
        jax.effects_barrier()
        self._counts = Counts()
        return counts

    def record_call(self, jaxpr: Any, args: tuple[Any, ...]) -> None:
        self._counts.calls.append((jaxpr, args))
        self._threads_with_pending_work.add(threading.get_ident())

    def record_fetch(self, array: jax.Array) -> None:
        with self._lock:
            if id(array) not in self._fetched_arrays:  # JAX caches the host copy of a GPU array
                self._fetched_arrays[id(array)] = array
                self._counts.device_to_host += 1
                self._counts.synchronizations += (
                    threading.get_ident() in self._threads_with_pending_work
                )
                self._threads_with_pending_work.discard(threading.get_ident())

    def record_loop_trip(self) -> None:
        with self._lock:
            self._counts.loop_trips += 1


@contextlib.contextmanager
def _log_host_to_device_transfers(counts: Counts) -> Iterator[None]:
    """Count the lines that JAX's transfer guard writes to the standard error descriptor."""
    with tempfile.TemporaryFile() as log:
        standard_error = os.dup(2)
        os.dup2(log.fileno(), 2)
        jax.config.update("jax_transfer_guard_host_to_device", "log_explicit")
        try:
            yield
        finally:
            jax.config.update("jax_transfer_guard_host_to_device", "allow")
            os.dup2(standard_error, 2)
            os.close(standard_error)
        log.seek(0)
        counts.host_to_device = log.read().count(b"host-to-device transfer")


def _patch_calls(counters: Counters) -> None:
    run_program = pjit._pjit_call_impl_python

    def run_and_record(*args: Any, jaxpr: Any, **parameters: Any) -> Any:
        counters.record_call(jaxpr, args)
        return run_program(*args, jaxpr=jaxpr, **parameters)

    pjit._pjit_call_impl_python = run_and_record
    pjit._get_fastpath_data = lambda *args, **kwargs: None  # warm calls would stay in C++


def _patch_fetches(counters: Counters) -> None:
    get_value = ArrayImpl._value.fget

    def get_and_record(array: jax.Array) -> np.ndarray:
        counters.record_fetch(array)
        return get_value(array)

    def reject_buffer_request(array: jax.Array, flags: int) -> memoryview:
        raise BufferError("As on a GPU, NumPy must call `__array__`.")

    ArrayImpl._value = property(get_and_record)
    ArrayImpl.__buffer__ = reject_buffer_request


def _patch_loops(counters: Counters) -> None:
    def lower_while(context: Any, *args: Any, body_jaxpr: Any, **parameters: Any) -> Any:
        def run_body(*inputs: jax.Array) -> Any:
            jax.debug.callback(counters.record_loop_trip)
            return jaxpr_as_fun(body_jaxpr)(*inputs)

        counted_jaxpr = jax.make_jaxpr(run_body)(*body_jaxpr.in_avals)
        return loops._while_lowering(context, *args, body_jaxpr=counted_jaxpr, **parameters)

    def call_cuda_branch(*args: Any, default: Any = None, **branches: Any) -> Any:
        return branches.get("cuda", default)(*args)

    # `scan`, `fori_loop` and `map` are all lowered through `while_p`.
    mlir.register_lowering(while_p, lower_while, platform="cpu")
    jax.lax.platform_dependent = call_cuda_branch
    del mlir._platform_specific_lowerings["cpu"][threefry2x32_p]  # it loops only on a CPU


def install_counters() -> Counters:
    """Patch JAX, which must run on the CPU and must not have compiled anything yet."""
    counters = Counters()
    for patch in (_patch_calls, _patch_fetches, _patch_loops):
        patch(counters)

    @jax.jit
    def run_loop(num_trips: jax.Array, value: jax.Array) -> tuple[jax.Array, jax.Array]:
        return jax.lax.fori_loop(0, num_trips, lambda _, x: 2 * x, value), value + 1

    def run_known_program() -> None:
        first, second = run_loop(np.int32(7), jax.device_put(np.ones(3, np.float32)))
        np.asarray(first), jax.device_get((first, second))

    run_known_program()
    counts = counters.measure(run_known_program)
    actual = (counts.host_to_device, counts.device_to_host, counts.synchronizations)
    actual += (len(counts.calls), counts.count_cuda_loops(), counts.loop_trips)
    if actual != (expected := (2, 2, 1, 1, 1, 7)):
        raise RuntimeError(
            f"The counters report {actual} for a program with the counts {expected}. "
            f"Update them for JAX {jax.__version__}."
        )
    return counters

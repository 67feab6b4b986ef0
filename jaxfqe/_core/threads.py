"""Threads that inherit the JAX settings and the device selection of the calling thread."""

from __future__ import annotations

import collections
import concurrent.futures
import contextlib
import contextvars
import os
from collections.abc import Callable, Generator, Iterable, Iterator
from typing import Any

from jaxfqe._core.compat import capture_thread_config


def count_cpu_cores() -> int:
    """Return the number of cores on which this process may run."""
    # Only Linux has CPU affinity, by which Slurm and containers restrict a process.
    return len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1


@contextlib.contextmanager
def create_thread_pool(num_threads: int) -> Generator[concurrent.futures.Executor]:
    """Yield a thread pool that cancels its pending jobs on exit."""
    pool = _ConfiguredThreadPool(num_threads)
    try:
        yield pool
    finally:
        pool.shutdown(cancel_futures=True)


def map_with_prefetch[Item, Result](
    function: Callable[[Item], Result], items: Iterable[Item], num_threads: int
) -> Iterator[Result]:
    """Yield `function(item)` in order, with at most `2 * num_threads` results buffered."""
    with create_thread_pool(num_threads) as pool:
        pending: collections.deque[concurrent.futures.Future[Result]] = collections.deque()
        for item in items:
            pending.append(pool.submit(function, item))
            if len(pending) == 2 * num_threads:
                yield pending.popleft().result()
        while pending:
            yield pending.popleft().result()


@contextlib.contextmanager
def run_in_background[Result](
    job: Callable[[], Result], enabled: bool
) -> Generator[Callable[[], Result]]:
    """Yield a function that waits for the result of `job`, which runs first unless `enabled`."""
    if enabled:
        with create_thread_pool(1) as pool:
            yield pool.submit(job).result
    else:
        result = job()
        yield lambda: result


class _ConfiguredThreadPool(concurrent.futures.ThreadPoolExecutor):
    def submit(self, job: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
        enter_config, context = capture_thread_config(), contextvars.copy_context()

        def run_job() -> Any:
            with enter_config():
                return context.run(job, *args, **kwargs)

        return super().submit(run_job)

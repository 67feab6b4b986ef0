"""Compilation with a bounded number of programs, so that a process can run indefinitely.

`jax.jit` keeps every program that it has compiled. On a CPU, one takes from 10 to 1,000 memory
maps, and LLVM aborts the process when it reaches Linux's default limit of 65,530.
"""

from __future__ import annotations

import dataclasses
import functools
import hashlib
import inspect
import itertools
import threading
from collections.abc import Callable, Hashable, Sequence
from pathlib import Path
from typing import Any, cast

import jax

from jaxfqe._core import compat
from jaxfqe._core.compat import TracedFunction, is_concrete
from jaxfqe._core.devices import get_device_profile
from jaxfqe._core.pytree import get_signature
from jaxfqe._core.typing import Array, PyTree

MAX_PROGRAMS = 192
MAX_MEMORY_MAPS = 1 << 15  # of the whole process; beyond them, fewer programs are kept
_MAX_TRACES = 512
_MIN_PROGRAMS, _MIN_TRACES = 24, 64  # enough for one call, even if the maps are not the library's


@dataclasses.dataclass
class _CacheEntry:
    jitted: Callable[..., Any]
    last_use: int = 0


class _JitCache:
    """An LRU cache of jitted functions, each of which is called with one signature."""

    def __init__(self, min_size: int, max_size: int) -> None:
        self.min_size, self.max_size = min_size, max_size
        self.entries: dict[Hashable, _CacheEntry] = {}

    def get_jitted(self, key: Hashable, create: Callable[[], Any]) -> Callable[..., Any]:
        """Return the function of `key`. Threads share it, so JAX compiles it only once."""
        if (entry := self.entries.get(key)) is None:
            with _lock:
                self.evict(len(self.entries) + 1 - self.max_size)
                _limit_memory_maps()
                entry = self.entries.setdefault(key, _CacheEntry(create(), next(_use_counter)))
        entry.last_use = next(_use_counter)
        return entry.jitted

    def evict(self, count: int) -> None:
        """Remove the `count` least recently used entries, but keep `min_size`."""
        if (count := min(count, len(self.entries) - self.min_size)) > 0:
            for key, _ in sorted(self.entries.items(), key=lambda item: item[1].last_use)[:count]:
                del self.entries[key]


_lock, _use_counter = threading.Lock(), itertools.count()
# Separate caches keep the functions that are traced into a program from evicting programs.
_programs, _traces = _JitCache(_MIN_PROGRAMS, MAX_PROGRAMS), _JitCache(_MIN_TRACES, _MAX_TRACES)


def count_memory_maps() -> int:
    """Return the number of memory maps of this process on Linux, and 0 elsewhere."""
    try:
        return Path("/proc/self/maps").read_bytes().count(b"\n")
    except OSError:
        return 0


def _limit_memory_maps() -> None:
    caches = _programs, _traces  # an eager `grad` or `vmap` compiles the traces too
    while any(len(cache.entries) > cache.min_size for cache in caches):
        if count_memory_maps() <= MAX_MEMORY_MAPS:
            return
        for cache in caches:
            cache.evict(1 + len(cache.entries) // 8)


def jit[Function: Callable[..., Any]](
    function: Function,
    static_argnames: str | Sequence[str] = (),
    get_options: Callable[[], dict[str, Any]] = dict,
) -> Function:
    """Wrap `function` like `jax.jit`, with its programs in the library's LRU cache.

    Args:
        function: A pure function or method, which may read `get_device_profile()`.
        static_argnames: Names of the hashable arguments whose values select the program.
        get_options: Returns further keyword arguments of `jax.jit`.
    """
    names = (static_argnames,) if isinstance(static_argnames, str) else tuple(static_argnames)
    signature, identity = inspect.signature(function), (function, names, get_options)

    def create_jitted() -> Callable[..., Any]:
        # JAX's caches are weakly keyed by the function, so they release a program with its wrapper.
        wrapper = functools.wraps(function)(lambda *args, **kwargs: function(*args, **kwargs))
        return jax.jit(wrapper, static_argnames=names, **get_options())

    @functools.wraps(function)
    def call(*args: Any, **kwargs: Any) -> Any:
        arguments = signature.bind(*args, **kwargs).arguments if names else {}
        static_values = tuple(map(arguments.get, names))
        key = identity, get_signature((args, kwargs)), static_values, get_device_profile()
        cache = _programs if is_concrete(args, kwargs) else _traces
        return cache.get_jitted(key, create_jitted)(*args, **kwargs)

    return cast(Function, call)


def jit_without_fusion[Function: Callable[..., Any]](function: Function) -> Function:
    """Wrap `function` like `jit`, so that its result is computed once inside a larger program.

    XLA would otherwise fuse it into each gather that reads it, and so repeat it for every read.
    """
    return jit(function, get_options=compat.get_no_fusion_options)


def call_with_jaxpr_cache(function: Callable[..., Array], *arguments: PyTree) -> Array:
    """Trace `function(*arguments)`, and run it with the program of any equal earlier trace.

    `jit` identifies a user's function by object identity, so it would miss changes to a closure,
    and would compile each new lambda again.
    """
    traced, constants = compat.trace_function(function, *arguments)
    inputs = jax.tree.leaves(arguments)
    is_cacheable = traced.structure is not None and is_concrete(constants, inputs)
    outputs = _run_traced(traced, constants, inputs) if is_cacheable else traced(constants, inputs)
    return outputs[0]


@functools.partial(jit, static_argnames="traced")
def _run_traced(traced: TracedFunction, constants: list[Array], inputs: list[Array]) -> list[Array]:
    return traced(constants, inputs)


def get_program_key(function: Callable[..., PyTree], *arguments: PyTree) -> Hashable | None:
    """Return a key that changes whenever `function(*arguments)` computes something else.

    Unlike a jaxpr, it covers loops and the values in closures. It is None if one holds a tracer.
    """
    if not is_concrete(compat.trace_function(function, *arguments)[1]):
        return None
    return hashlib.sha256(jax.jit(function).lower(*arguments).as_text().encode()).digest()

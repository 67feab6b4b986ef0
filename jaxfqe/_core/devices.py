"""The devices in use, and every tuning constant that depends on their kind."""

from __future__ import annotations

import contextlib
import contextvars
from collections.abc import Generator, Sequence
from typing import Any, NamedTuple

import jax

from jaxfqe._core.compat import get_default_device

type Device = Any  # `jax.Device` has no type stub


class DeviceProfile(NamedTuple):
    """A CPU is fastest on blocks that fit its cache, and an accelerator on few large kernels."""

    is_cpu: bool
    min_kernel_elements: int  # a kernel on fewer elements takes as long, because of its latency
    dense_speedup: float  # multiplications of a dense product in the time of one sparse entry
    chunk_elements: int  # minimum size of the largest array in one chunk of features
    network_chunk_rows: int  # rows that pass through a network at once, outside training steps
    num_vector_envs: int  # episodes that a simulator steps at once
    sweep_rows: int  # transitions of the logs that a compiled sweep holds at once
    sweep_unique_transitions: int  # beyond them, worst-case sizes make a compiled sweep slower


CPU_PROFILE = DeviceProfile(
    is_cpu=True,
    min_kernel_elements=0,
    dense_speedup=2.5,
    chunk_elements=1 << 19,
    network_chunk_rows=512,
    num_vector_envs=2048,
    sweep_rows=1 << 17,
    sweep_unique_transitions=2048,
)
ACCELERATOR_PROFILE = DeviceProfile(
    is_cpu=False,
    min_kernel_elements=1 << 22,
    dense_speedup=20.0,
    chunk_elements=1 << 24,
    network_chunk_rows=1 << 14,
    num_vector_envs=1 << 16,
    sweep_rows=1 << 22,
    sweep_unique_transitions=1 << 15,
)

_selected: contextvars.ContextVar[tuple[Device, ...]] = contextvars.ContextVar(
    "devices", default=()
)


@contextlib.contextmanager
def use_devices(devices: Sequence[Device]) -> Generator[None]:
    """Run `bootstrap`, `compare` and `sweep` on `devices`, instead of all those of this host.

    After `jax.distributed.initialize()`, `use_devices(jax.devices())` spreads the work over all
    hosts. Every host must then make the same calls, and every host gets the whole result.

    Args:
        devices: Some of `jax.local_devices()`, or at least one device of every host.

    Yields:
        None. The selection applies inside the `with` statement.

    Raises:
        ValueError: If `devices` is empty, or covers other hosts but not all of them.
    """
    hosts = {device.process_index for device in devices}
    if hosts not in ({jax.process_index()}, set(range(jax.process_count()))):
        raise ValueError(
            "devices must be a non-empty subset of `jax.local_devices()` or include a device of "
            f"every host, got {list(devices)}."
        )
    token = _selected.set(tuple(dict.fromkeys(devices)))
    try:
        yield
    finally:
        _selected.reset(token)


def get_local_devices() -> tuple[Device, ...]:
    """Return the devices in use that belong to this host."""
    if selected := _selected.get():
        return tuple(device for device in selected if device.process_index == jax.process_index())
    default = get_default_device()
    if default is None or isinstance(default, str):
        return tuple(jax.local_devices(backend=default))
    return (default,)


def get_device_profile() -> DeviceProfile:
    """Return the tuning constants for the devices in use."""
    return CPU_PROFILE if get_local_devices()[0].platform == "cpu" else ACCELERATOR_PROFILE


def is_multi_host() -> bool:
    """Return whether the devices in use belong to several hosts."""
    return len({device.process_index for device in _selected.get()}) > 1

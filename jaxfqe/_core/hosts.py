"""Work that is divided among the hosts of `jax.distributed`.

Each host computes a range of the replicates or datasets on its own devices. Hosts communicate only
to exchange results, so models that cannot be traced are distributed too.
"""

from __future__ import annotations

import io
from typing import Any

import jax
import numpy as np

from jaxfqe._core.compat import all_gather
from jaxfqe._core.devices import is_multi_host
from jaxfqe._core.padding import get_power_of_two


def get_host_shard(indices: range) -> range:
    """Return this host's part of `indices`. A host whose part is empty repeats the last index."""
    if not is_multi_host():
        return indices
    shard_size = -(-len(indices) // jax.process_count())
    return indices[shard_size * jax.process_index() :][:shard_size] or indices[-1:]


def all_gather_hosts(arrays: dict[str, Any]) -> list[dict[str, np.ndarray]]:
    """Return the `arrays` of each host, in order. They keep their shapes and dtypes."""
    if not is_multi_host():
        return [arrays]
    np.savez(file := io.BytesIO(), allow_pickle=False, **arrays)
    message = np.frombuffer(file.getvalue(), np.uint8)
    sizes = all_gather(np.int32(len(message)))
    padded = np.pad(message, (0, get_power_of_two(sizes.max()) - len(message)))
    messages = zip(all_gather(padded), sizes, strict=True)
    return [dict(np.load(io.BytesIO(message[:size].tobytes()))) for message, size in messages]


def require_same_on_all_hosts(**arrays: Any) -> None:
    """Raise `ValueError` if the hosts differ in `arrays`, since their results must not be mixed."""

    def is_equal(left: np.ndarray, right: np.ndarray) -> bool:
        if left.dtype.kind == "f" and left.shape == right.shape:
            return np.allclose(left, right, 1e-3, 1e-5 * np.nanmax(abs(left)), equal_nan=True)
        return np.array_equal(left, right)

    reference, *others = all_gather_hosts(arrays)
    for host_index, other in enumerate(others, 1):
        if names := [name for name in reference if not is_equal(reference[name], other[name])]:
            raise ValueError(
                f"hosts 0 and {host_index} differ in their {' and '.join(names)}. Under "
                "`use_devices` over several hosts, each must make the same call with the same key "
                "and data."
            )

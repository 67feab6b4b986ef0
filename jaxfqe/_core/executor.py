"""The one way to map a function over integer indices: replicates, datasets or draws.

Under a trace the map is one loop. Eagerly it is sharded over devices and threads, and its results
stream back to the host.
"""

from __future__ import annotations

import functools
from collections.abc import Callable, Iterable, Iterator
from typing import Any, Literal, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax.sharding import Mesh, NamedSharding, PartitionSpec
from jaxtyping import Int

from jaxfqe._core.arrays import get_float_dtype, namespace, pad
from jaxfqe._core.devices import Device, get_device_profile, get_local_devices
from jaxfqe._core.jit_cache import jit
from jaxfqe._core.padding import get_power_of_two
from jaxfqe._core.threads import count_cpu_cores, map_with_prefetch
from jaxfqe._core.typing import Array, PyTree

# A loop in the caller's program, a program of its own, or a Python loop for untraceable code.
type ExecutionMode = Literal["traced", "compiled", "host"]
type BatchFunction = Callable[[PyTree, Int[Array, " B"]], PyTree]

_MAX_THREADS = 16
_ELEMENTS_PER_CALL = 1 << 25  # on a CPU; it keeps the progress bar moving
_CPU_BATCH_BYTES = 1 << 29  # for each thread
_MAX_ACCELERATOR_BATCH_BYTES = 1 << 32
_SIMD_WIDTH = 16
_MAX_SIMD_PADDED_ELEMENTS = 1 << 20  # larger items make padding slower than a partial vector


class CostEstimate(NamedTuple):
    """What one item of a batch costs, from which the executor sizes its batches.

    Attributes:
        elements_per_item: Approximate number of array elements that one item needs at once.
        cpu_batch_size: Largest batch that is efficient on a CPU, whose cache is small.
        is_negligible: Whether one item is so fast that optimizing its program would take longer.
    """

    elements_per_item: int
    cpu_batch_size: int = 128
    is_negligible: bool = False


class ExecutionPlan(NamedTuple):
    """How `map_batches` divides its work."""

    mode: ExecutionMode
    batch_size: int
    batches_per_call: int
    max_batches_per_call: int  # the size of the output buffer; only this one selects the program
    devices: tuple[Device, ...]
    num_threads: int


def plan_execution(
    mode: ExecutionMode,
    cost: CostEstimate,
    num_items: int,
    batch_size: int | None = None,
    max_batches_per_call: int = 32,
) -> ExecutionPlan:
    """Plan a map over `num_items` on the devices in use. `batch_size=None` selects one."""
    is_parallel, is_cpu = mode == "compiled", get_device_profile().is_cpu
    devices = get_local_devices()[: None if is_parallel else 1]
    # XLA runs a batch of small operations on one core, so one CPU device gains from threads.
    is_threaded = is_parallel and is_cpu and len(devices) == 1
    num_threads = min(count_cpu_cores(), _MAX_THREADS) if is_threaded else 1
    items_per_device = -(-num_items // len(devices))
    if batch_size is None:
        batch_size = _select_batch_size(cost, items_per_device, devices[0])
    else:
        batch_size = min(batch_size, items_per_device)

    num_batches = -(-items_per_device // batch_size)
    if not is_parallel:
        limit = 1
    elif is_cpu:
        limit = max(1, _ELEMENTS_PER_CALL // (batch_size * cost.elements_per_item))
    else:
        limit = get_power_of_two(num_batches)
    limit = min(limit, max_batches_per_call)
    calls_per_thread = -(-num_batches // (limit * num_threads))
    batches_per_call = -(-num_batches // (calls_per_thread * num_threads))
    return ExecutionPlan(mode, batch_size, batches_per_call, limit, devices, num_threads)


def _select_batch_size(cost: CostEstimate, num_items: int, device: Device) -> int:
    """Return the largest batch that suits `device`, reduced so that all batches are nearly full."""
    item_bytes = get_float_dtype().itemsize * cost.elements_per_item
    if get_device_profile().is_cpu:
        limit = min(cost.cpu_batch_size, _CPU_BATCH_BYTES // item_bytes)
    else:
        device_bytes = (device.memory_stats() or {}).get("bytes_limit", 1 << 33)
        limit = min(device_bytes // 4, _MAX_ACCELERATOR_BATCH_BYTES) // item_bytes
    is_small = cost.elements_per_item < _MAX_SIMD_PADDED_ELEMENTS
    multiple = _SIMD_WIDTH if limit == _SIMD_WIDTH or (limit > _SIMD_WIDTH and is_small) else 1
    num_batches = -(-num_items // max(1, limit // multiple * multiple))
    return -(-num_items // (num_batches * multiple)) * multiple


def map_batches(
    function: BatchFunction, operands: PyTree, indices: range, plan: ExecutionPlan
) -> Iterator[PyTree]:
    """Apply `function(operands, batch of indices)` to all `indices`.

    Args:
        function: Returns a pytree of arrays [B, ...]. The last batch is padded with the indices
            that follow. Its identity selects the compiled program.
        operands: A pytree of arrays that all batches share.
        indices: Consecutive integers.
        plan: From `plan_execution`.

    Yields:
        The results of consecutive runs of `indices`, without padding. They are NumPy arrays unless
        the mode is "traced", which yields once.
    """
    step = plan.batch_size * len(plan.devices)
    padded = indices.start + np.arange(-(-len(indices) // step) * step, dtype=np.int32)
    batches = padded.reshape(-1, len(plan.devices), plan.batch_size)
    if plan.mode == "traced":
        results = jax.lax.map(functools.partial(function, operands), batches[:, 0])
        yield _flatten_batches(results, 2, len(indices))
        return
    if plan.mode == "host":
        for start, batch in zip(indices[::step], batches[:, 0], strict=True):
            yield _flatten_batches(
                jax.device_get(function(operands, batch)), 1, indices.stop - start
            )
        return
    operands = _replicate(operands, plan.devices)

    def run_call(start: int) -> PyTree:
        block = batches[start : start + plan.batches_per_call]
        block_indices = pad(block, plan.max_batches_per_call).swapaxes(0, 1)
        results = _run_block(function, plan.devices, operands, block_indices, len(block))
        results = jax.tree.map(lambda leaf: leaf.swapaxes(0, 1), jax.device_get(results))
        return _flatten_batches(results, 3, min(block.size, len(indices) - start * step))

    starts = range(0, len(batches), plan.batches_per_call)
    yield from map_with_prefetch(run_call, starts, min(plan.num_threads, len(starts)))


def concatenate_results(results: Iterable[PyTree]) -> PyTree:
    """Join the results of `map_batches` along their leading axis."""
    return jax.tree.map(lambda *parts: namespace(parts).concatenate(parts), *results)


def _flatten_batches(results: PyTree, num_batch_axes: int, count: int) -> PyTree:
    def flatten(leaf: Array) -> Array:
        shape = leaf.shape
        return leaf.reshape(np.prod(shape[:num_batch_axes]), *shape[num_batch_axes:])[:count]

    return jax.tree.map(flatten, results)


@functools.partial(jit, static_argnames=("function", "devices"))
def _run_block(
    function: BatchFunction,
    devices: tuple[Device, ...],
    operands: PyTree,
    indices: Int[Array, "devices batches B"],
    num_batches: int,
) -> PyTree:
    """Run the first `num_batches` batches of each device; their number does not recompile."""

    def run_shard(operands: PyTree, indices: jax.Array, num_batches: jax.Array) -> PyTree:
        run_batch = jax.jit(functools.partial(function, operands))  # traced once for both uses
        shapes = run_batch.eval_shape(indices[0, 0])
        outputs = jax.tree.map(lambda x: jnp.zeros((*indices.shape[:2], *x.shape), x.dtype), shapes)

        def store_batch(index: jax.Array, outputs: PyTree) -> PyTree:
            results = run_batch(indices[0, index])
            return jax.tree.map(lambda out, new: out.at[0, index].set(new), outputs, results)

        return jax.lax.fori_loop(0, num_batches, store_batch, outputs)

    run: Any = run_shard
    if len(devices) > 1:
        whole, sharded = PartitionSpec(), PartitionSpec("items")
        specs: dict[str, Any] = {"in_specs": (whole, sharded, whole), "out_specs": sharded}
        run = jax.shard_map(run_shard, mesh=_create_mesh(devices), check_vma=False, **specs)
    return run(operands, indices, num_batches)


def _replicate(tree: PyTree, devices: tuple[Device, ...]) -> PyTree:
    """Copy `tree` to each device once instead of in every call. Shared leaves stay shared."""
    target = NamedSharding(_create_mesh(devices), PartitionSpec()) if devices[1:] else devices[0]
    arrays = {id(x): x for x in jax.tree.leaves(tree) if isinstance(x, np.ndarray | jax.Array)}
    copies = jax.device_put(arrays, target)
    return jax.tree.map(lambda leaf: copies.get(id(leaf), leaf), tree)


def _create_mesh(devices: tuple[Device, ...]) -> Mesh:
    return Mesh(np.array(devices), ("items",))

import jax
import jax.numpy as jnp
import numpy as np
import pytest

from jaxfqe._core import devices
from jaxfqe._core.executor import CostEstimate, concatenate_results, map_batches, plan_execution
from jaxfqe._core.threads import map_with_prefetch

pytestmark = pytest.mark.quick

OFFSETS = np.int32([100, 200])


def add_offsets(offsets, indices):
    return {"index": indices, "sum": indices[:, None] + offsets[None]}


def assert_results_match(results, indices):
    np.testing.assert_array_equal(results["index"], indices)
    np.testing.assert_array_equal(results["sum"], np.add.outer(indices, OFFSETS))


@pytest.mark.parametrize("mode", ["traced", "compiled", "host"])
@pytest.mark.parametrize(
    ("indices", "batch_size"),
    [(range(12), 4), (range(5, 48), 4), (range(-1, 2), 8), (range(7, 8), None), (range(300), None)],
    ids=["full batches", "ragged", "one partial batch", "one item", "default batch size"],
)
def test_results_are_in_order_without_padding(mode, indices, batch_size):
    plan = plan_execution(mode, CostEstimate(2), len(indices), batch_size, max_batches_per_call=3)

    def run_plan(offsets):
        return concatenate_results(map_batches(add_offsets, offsets, indices, plan))

    results = jax.jit(run_plan)(OFFSETS) if mode == "traced" else run_plan(OFFSETS)
    assert isinstance(results["sum"], jax.Array if mode == "traced" else np.ndarray)
    assert_results_match(results, indices)


def test_host_mode_passes_concrete_batches_of_one_size():
    batches = []

    def record_batch(_, indices):
        batches.append(indices.tolist())
        return indices

    plan = plan_execution("host", CostEstimate(1), 5, 2)
    results = [block.tolist() for block in map_batches(record_batch, None, range(3, 8), plan)]
    assert batches == [[3, 4], [5, 6], [7, 8]]
    assert results == [[3, 4], [5, 6], [7]]


def test_threads_and_item_counts_share_one_program(compilations):
    def add_offsets_again(offsets, indices):  # a new function, which no earlier test has compiled
        return add_offsets(offsets, indices)

    for indices in (range(100), range(9, 50)):
        plan = plan_execution("compiled", CostEstimate(2), len(indices), 4, max_batches_per_call=3)
        blocks = map_batches(add_offsets_again, OFFSETS, indices, plan._replace(num_threads=4))
        assert_results_match(concatenate_results(blocks), indices)
    assert compilations == ["jit(_run_block)"]


@pytest.mark.parametrize("profile", [devices.CPU_PROFILE, devices.ACCELERATOR_PROFILE])
def test_batch_size_is_positive_and_bounds_memory(profile, monkeypatch):
    monkeypatch.setattr(devices, "CPU_PROFILE", profile)
    for num_elements in (1, 10**3, 10**6, 10**7, 10**8, 10**10):
        for num_items in (1, 17, 2000, 10**6):
            plan = plan_execution("compiled", CostEstimate(num_elements), num_items)
            assert 1 <= plan.batch_size < num_items + 16
            assert plan.batch_size == 1 or 4 * plan.batch_size * num_elements <= 1 << 32
            assert 1 <= plan.batches_per_call <= plan.max_batches_per_call


def test_threads_inherit_the_jax_settings_of_their_caller():
    def get_settings(_):
        config = jax.config
        return jnp.result_type(float), config.jax_numpy_rank_promotion, config.jax_debug_nans

    with jax.enable_x64(), jax.numpy_rank_promotion("warn"), jax.debug_nans():
        assert list(map_with_prefetch(get_settings, range(3), 2)) == [(float, "warn", True)] * 3

import threading

import jax
import jax.numpy as jnp
import numpy as np
import pytest

from jaxfqe._core import devices, jit_cache
from jaxfqe._core.jit_cache import call_with_jaxpr_cache, jit
from jaxfqe._core.threads import create_thread_pool

pytestmark = pytest.mark.quick

X = np.float32([1, 2, 3])


@pytest.fixture
def empty_caches(monkeypatch):
    """Replace the library's caches, so that the programs of other tests stay compiled."""
    monkeypatch.setattr(jit_cache, "_programs", jit_cache._JitCache(min_size=1, max_size=3))
    monkeypatch.setattr(jit_cache, "_traces", jit_cache._JitCache(min_size=1, max_size=3))


@jit
def double(x):
    return 2 * x


def count_executables():
    return len(jax.devices()[0].client.live_executables())


def test_least_recently_used_program_is_evicted(empty_caches, compilations):
    def is_compiled_again(size):
        compilations.clear()
        np.testing.assert_array_equal(double(np.ones(size, "f4")), np.full(size, 2))
        return bool(compilations)

    assert all(map(is_compiled_again, (1, 2, 3)))
    assert list(map(is_compiled_again, (1, 4, 3, 1, 2))) == [False, True, False, False, True]


def test_eviction_releases_the_executables(empty_caches):
    initial_count = count_executables()
    for size in range(1, 10):
        double(np.ones(size, "f4"))
    assert count_executables() <= initial_count + 3


def test_too_many_memory_maps_shrink_the_cache_to_its_minimum(empty_caches, monkeypatch):
    monkeypatch.setattr(jit_cache, "count_memory_maps", lambda: jit_cache.MAX_MEMORY_MAPS + 1)
    for size in range(1, 5):
        double(np.ones(size, "f4"))
    assert len(jit_cache._programs.entries) == 2  # the minimum, and the newest program


def test_traced_calls_do_not_evict_programs(empty_caches, compilations):
    double(X)
    for size in range(1, 6):
        jax.eval_shape(double, np.ones(size, "f4"))
    compilations.clear()
    double(X)
    assert compilations == []


def test_concurrent_calls_compile_once(empty_caches, compilations):
    barrier = threading.Barrier(4)

    def call_together(_):
        barrier.wait(timeout=60)
        return double(X)

    with create_thread_pool(4) as pool:
        np.testing.assert_array_equal(list(pool.map(call_together, range(4))), [2 * X] * 4)
    assert compilations == ["jit(double)"]


def test_device_profile_selects_the_program(monkeypatch):
    get_num_envs = jit(lambda x: x + devices.get_device_profile().num_vector_envs)
    for profile in (devices.CPU_PROFILE, devices.ACCELERATOR_PROFILE):
        monkeypatch.setattr(devices, "CPU_PROFILE", profile)
        monkeypatch.setattr(devices, "ACCELERATOR_PROFILE", profile)
        assert get_num_envs(0) == profile.num_vector_envs


def test_new_lambda_over_new_arrays_does_not_recompile(compilations):
    def scale_cosine(table):
        return call_with_jaxpr_cache(lambda x: jnp.cos(x) * table, X)

    scale_cosine(X)
    compilations.clear()
    np.testing.assert_allclose(scale_cosine(X[::-1]), np.cos(X) * X[::-1], 1e-6)
    assert compilations == []


def test_changes_to_a_closure_take_effect():
    def create_jitted_product(table):
        return jax.jit(lambda x: x * table)

    for factor in (2.0, 3.0):
        table = np.full(3, factor, "f4")
        functions = [
            lambda x, factor=factor: x * factor,
            create_jitted_product(table),
            lambda x, table=table: jax.nn.relu(x) * table,
            lambda x, factor=factor: jax.lax.map(lambda element: element * factor, x),
        ]
        for function in functions:
            np.testing.assert_array_equal(call_with_jaxpr_cache(function, X), factor * X)


def test_operand_order_selects_the_program():
    assert call_with_jaxpr_cache(lambda a, b: a - b, X, 0 * X)[0] == 1
    assert call_with_jaxpr_cache(lambda a, b: b - a, X, 0 * X)[0] == -1


def test_closure_values_are_differentiable():
    assert jax.grad(lambda factor: call_with_jaxpr_cache(lambda x: x * factor, X).sum())(1.0) == 6

"""The measurements of one row of `python -m benchmarks`."""

from __future__ import annotations

import jax
import jax.numpy as jnp

from benchmarks.cases import FEATURES
from benchmarks.timing import format_duration, format_timing, get_peak_gib, measure_timing


def measure_device_limits() -> tuple[str, float, float]:
    """Return the device's name, its float32 operations per second, and its bytes per second."""
    matrix, vector = jnp.ones((2048, 2048)), jnp.ones(1 << 27)
    product_seconds = measure_timing(lambda: jnp.matmul(matrix, matrix, precision="highest")).warm
    bandwidth = vector.nbytes / measure_timing(vector.sum).warm
    return jax.devices()[0].device_kind, 2 * 2048**3 / product_seconds, bandwidth


def measure_feature(name: str, flops: float, bandwidth: float) -> list[str]:
    """Return the cells of a row. The peak memory is that of the eager calls and their input."""
    case = FEATURES[name].build()
    eager, peak_gib = measure_timing(case.run_eager, 5), get_peak_gib()
    jitted = format_timing(measure_timing(case.run_jitted, 5)) if case.run_jitted else "-"
    baseline = measure_timing(case.run_baseline, timeout=2).warm * case.num_baseline_calls
    limit = max(case.flops / flops, case.num_bytes / bandwidth)
    return [
        format_timing(eager),
        jitted,
        format_duration(baseline),
        f"{baseline / eager.warm:.1f}x",
        format_duration(limit) if limit else "-",
        f"{peak_gib:.1f}",
    ]

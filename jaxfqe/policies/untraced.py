"""Calls of users' functions that JAX cannot trace."""

from __future__ import annotations

import functools
import sys
from collections.abc import Callable
from typing import Any

import jax
import numpy as np
from jaxtyping import Bool, Shaped

from jaxfqe._core.arrays import as_arrays, take
from jaxfqe._core.typing import Array, PyTree
from jaxfqe.policies.base import PolicyInputs, count_rows, map_rows

_HOST_HINT = (
    "If this policy is written in NumPy, scikit-learn or torch, pass "
    "`jaxfqe.policies.Host(function)`, which calls it on batches of NumPy observations."
)


def map_observations(
    function: Callable[[PyTree], Array], inputs: PolicyInputs
) -> Shaped[Array, "n ..."]:
    """Apply `function` to each observation: vectorized if JAX can trace it, and else in a loop."""
    try:
        return map_rows(function, inputs.observation)
    except Exception as error:  # each library raises its own error on a tracer
        if inputs.is_traced:
            error.add_note(_HOST_HINT)
            raise
    try:
        map_in_loop = functools.partial(_map_in_loop, function)
        return call_on_used_rows(map_in_loop, inputs.observation, inputs.is_ignored)
    except Exception as error:
        error.add_note(_HOST_HINT)
        raise


def _map_in_loop(function: Callable[[PyTree], Array], observation: PyTree) -> np.ndarray:
    if isinstance(observation, np.ndarray) and observation.ndim == 1:
        unique_values, inverse = np.unique(observation, return_inverse=True)
        return np.stack([to_numpy(function(value)) for value in unique_values])[inverse]
    rows = range(count_rows(observation))
    return np.stack([to_numpy(function(take(observation, row))) for row in rows])


def call_on_used_rows(
    function: Callable[[PyTree], np.ndarray],
    observation: PyTree,
    is_ignored: Bool[Array, " n"] | bool,
) -> Shaped[np.ndarray, "n ..."]:
    """Call `function` on a copy of the rows in use. An ignored row gets another row's output."""
    observation = as_arrays(observation)
    is_used = ~np.broadcast_to(is_ignored, count_rows(observation))
    rows = np.flatnonzero(is_used) if is_used.any() else np.zeros(1, int)
    return function(take(observation, rows))[np.maximum(np.cumsum(is_used) - 1, 0)]


def to_numpy(value: Any) -> np.ndarray:
    """Convert a list, a tensor on any device or a categorical torch distribution to an array."""
    value = getattr(value, "probs", value)
    if hasattr(value, "detach"):
        value = value.detach().cpu()
        value = value.double() if value.is_floating_point() else value  # NumPy lacks bfloat16
    return np.asarray(value)


def is_torch_module(value: object) -> bool:
    """Return whether `value` is a `torch.nn.Module`, without importing torch."""
    return "torch" in sys.modules and isinstance(value, sys.modules["torch"].nn.Module)


def call_torch_module(module: Any, observation: PyTree) -> Any:
    """Call `module` in evaluation mode, with `observation` on its device and in its precision."""
    torch = sys.modules["torch"]
    parameter = next(module.parameters(), torch.empty(0))

    def to_tensor(leaf: np.ndarray) -> Any:
        dtype = {"f": parameter.dtype, "i": torch.int64}.get(leaf.dtype.kind)
        return torch.as_tensor(leaf, dtype=dtype, device=parameter.device)

    modes = [(submodule, submodule.training) for submodule in module.modules()]
    module.eval()  # dropout and batch statistics are not part of the policy
    try:
        with torch.no_grad():
            return module(jax.tree.map(to_tensor, observation))
    finally:
        for submodule, is_training in modes:
            submodule.training = is_training

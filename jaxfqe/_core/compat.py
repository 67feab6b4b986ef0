"""Every use of JAX that its API compatibility policy does not cover.

That is `jax.core`, `jax.extend`, `jax.experimental`, inlining hints and XLA's debug flags.
"""

from __future__ import annotations

import contextlib
import dataclasses
import functools
from collections.abc import Callable, Hashable
from typing import Any

import jax
import jax.core
import numpy as np
from jax.extend.core import Literal, jaxprs_in_params

from jaxfqe._core.typing import Array, PyTree

_UNOPTIMIZED_FLAGS = {
    "xla_backend_optimization_level": 0,
    "xla_cpu_parallel_codegen_split_count": 1,
}


def is_concrete(*trees: PyTree) -> bool:
    """Return whether all values can be read now, and none is traced by `jit`, `vmap` or `grad`."""
    return not any(isinstance(leaf, jax.core.Tracer) for leaf in jax.tree.leaves(trees))


def is_eager(arguments: PyTree) -> bool:
    """Return whether a JAX call on `arguments` executes now, and no outer `jit` stages it."""
    return is_concrete(arguments, jax.lax.stop_gradient(np.int32(0)))


def get_no_fusion_options() -> dict[str, Any]:
    """Return the options of `jax.jit` that keep XLA from fusing a function into its caller."""
    return {"inline": jax.Inline.XLA_LATE}


@functools.cache
def get_unoptimized_options() -> dict[str, Any]:
    """Return the options of `jax.jit` that skip LLVM's optimizer, or none if XLA rejects them."""
    options: dict[str, Any] = {"compiler_options": _UNOPTIMIZED_FLAGS}
    try:
        jax.jit(lambda x: x, **options).lower(np.int32(0)).compile()
    except Exception:  # the flags are undocumented, and so is the error for an unknown one
        return {}
    return options


def get_default_device() -> Any:
    """Return the device or platform name that `jax.default_device` selected, or None."""
    return jax.config.jax_default_device


def capture_thread_config() -> Callable[[], contextlib.ExitStack]:
    """Return a function that enters this thread's JAX settings in another thread."""
    settings = [
        (jax.enable_x64, jax.config.jax_enable_x64),
        (jax.default_device, get_default_device()),
        (jax.default_matmul_precision, jax.config.jax_default_matmul_precision),
        (jax.numpy_dtype_promotion, jax.config.jax_numpy_dtype_promotion),
        (jax.numpy_rank_promotion, jax.config.jax_numpy_rank_promotion),
        (jax.debug_nans, jax.config.jax_debug_nans),
    ]

    def enter_config() -> contextlib.ExitStack:
        stack = contextlib.ExitStack()
        for setting, value in settings:
            stack.enter_context(setting(value))
        return stack

    return enter_config


def all_gather(array: Array | np.generic) -> np.ndarray:
    """Return `array` of every host, stacked along a new leading axis."""
    from jax.experimental.multihost_utils import process_allgather

    return process_allgather(array)


@dataclasses.dataclass(frozen=True)
class TracedFunction:
    """A jaxpr without its constants. Instances are equal if they compute the same function."""

    structure: Hashable  # None if the jaxpr cannot be compared with another
    jaxpr: Any = dataclasses.field(compare=False)

    def __call__(self, constants: list[Array], inputs: list[Array]) -> list[Array]:
        return jax.core.eval_jaxpr(self.jaxpr, constants, *inputs)


def trace_function(
    function: Callable[..., PyTree], *arguments: PyTree
) -> tuple[TracedFunction, list[Array]]:
    """Trace `function(*arguments)`, and return it with the arrays that it closes over."""
    traced = jax.make_jaxpr(function)(*arguments)
    # Loops and custom derivatives hold nested jaxprs, which compare by identity.
    is_comparable = all(
        equation.primitive.name == "jit" or not list(jaxprs_in_params(equation.params))
        for equation in traced.eqns
    )
    structure = _get_structure(traced.jaxpr) if is_comparable else None
    return TracedFunction(structure, traced.jaxpr), traced.consts


def _get_structure(jaxpr: Any) -> Hashable:
    outputs = (output for equation in jaxpr.eqns for output in equation.outvars)
    variables = (*jaxpr.constvars, *jaxpr.invars, *outputs)
    indices = {variable: index for index, variable in enumerate(variables)}

    def describe_operand(atom: Any) -> Hashable:
        is_literal = isinstance(atom, Literal)
        return atom.aval, np.asarray(atom.val).tobytes() if is_literal else indices[atom]

    equations = tuple(
        (eqn.primitive, tuple(eqn.params.items()), tuple(map(describe_operand, eqn.invars)))
        for eqn in jaxpr.eqns
    )
    return equations, tuple(map(describe_operand, jaxpr.outvars))

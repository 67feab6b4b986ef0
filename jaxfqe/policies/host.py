"""Policies written in NumPy, scikit-learn or torch."""

from __future__ import annotations

from typing import Any, Literal

import jax
import numpy as np
from jaxtyping import Bool, Shaped

from jaxfqe._core.arrays import get_float_dtype, take
from jaxfqe._core.pytree import pytree, static
from jaxfqe._core.typing import Array, PyTree, StatusCode
from jaxfqe._core.validation import require_integer
from jaxfqe.policies.base import (
    ActionDistribution,
    Policy,
    PolicyInputs,
    build_action_distribution,
    build_uniform_distribution,
    count_rows,
)
from jaxfqe.policies.untraced import call_on_used_rows, call_torch_module, is_torch_module, to_numpy


@pytree
class Host(Policy):
    """A policy that JAX cannot trace. It is called once for each row, in batches.

    Under `jit` and `vmap` it runs as a callback.

    Args:
        function: A function from NumPy observations [n, ...] to probabilities [n, A] or actions
            [n, ...], a fitted scikit-learn estimator, or a torch module.
        returns: "probabilities", "logits" or "actions". By default, one number per row is an
            action, and several are probabilities.
        batch_size: Maximum number of observations in one call.

    Examples:
        >>> import numpy as np
        >>> from jaxfqe.policies import Host, PolicyInputs
        >>> policy = Host(lambda batch: np.zeros((len(batch), 2)), returns="logits")
        >>> distribution, status = policy.choose(PolicyInputs(np.ones((1, 3)), str))
        >>> distribution.probability.tolist()
        [[0.5, 0.5]]
    """

    function: Any = static()
    returns: Literal["probabilities", "logits", "actions"] | None = static(default=None)
    batch_size: int = static(default=4096)

    def choose(self, inputs: PolicyInputs) -> tuple[ActionDistribution, StatusCode]:
        if self.returns not in (None, "probabilities", "logits", "actions"):
            raise ValueError(
                f'returns is {self.returns!r}, but must be "probabilities", "logits" or "actions".'
            )
        require_integer("batch_size", self.batch_size)
        compute_outputs = self._run_callback if inputs.is_traced else self._compute_outputs
        outputs = compute_outputs(inputs.observation, inputs.is_ignored)
        method_name = self._get_method_name()
        has_action_format = outputs.ndim == 1 or method_name == "predict"
        if self.returns == "actions" or (self.returns is None and has_action_format):
            return build_uniform_distribution(outputs[:, None], inputs)
        try:
            distribution, status = build_action_distribution(outputs, inputs)
        except ValueError as error:
            error.add_note('If they are not probabilities, pass `returns="logits"` or "actions".')
            raise
        if method_name == "predict_proba":
            distribution = distribution._replace(action=self._get_classes(outputs.shape))
        return distribution, status

    def _get_method_name(self) -> str | None:
        """Return the scikit-learn method to call, or None for any other `function`."""
        estimator = _get_estimator(self.function)
        if estimator is None:
            return None
        if estimator is not self.function:
            return str(self.function.__name__)
        has_probabilities = hasattr(estimator, "predict_proba") and self.returns != "actions"
        return "predict_proba" if has_probabilities else "predict"

    def _get_classes(self, shape: tuple[int, ...]) -> Shaped[np.ndarray, "n m"]:
        """Return each column's action. A classifier has none for actions outside its training."""
        classes = getattr(_get_estimator(self.function), "classes_", np.arange(shape[1]))
        return np.broadcast_to(_copy_numeric(np.asarray(classes)), shape)

    def _run_callback(self, observation: PyTree, is_ignored: Bool[Array, " n"] | bool) -> Array:
        """Compute the outputs under a trace. One call on a row of zeros determines their shape."""
        zeros = jax.tree.map(lambda leaf: np.zeros((1, *leaf.shape[1:]), leaf.dtype), observation)
        example = self._call_on_batch(zeros)
        shape = jax.ShapeDtypeStruct((count_rows(observation), *example.shape[1:]), example.dtype)
        arguments = jax.lax.stop_gradient((observation, is_ignored))
        return jax.pure_callback(self._compute_outputs, shape, *arguments, vmap_method="sequential")

    def _compute_outputs(self, observation: PyTree, is_ignored: Bool[Array, " n"] | bool) -> Array:
        def call_in_batches(rows: PyTree) -> np.ndarray:
            starts = range(0, count_rows(rows), self.batch_size)
            batches = (take(rows, slice(start, start + self.batch_size)) for start in starts)
            return np.concatenate([self._call_on_batch(batch) for batch in batches])

        return call_on_used_rows(call_in_batches, observation, is_ignored)

    def _call_on_batch(self, batch: PyTree) -> np.ndarray:
        row_count = count_rows(batch)
        if is_torch_module(self.function):
            outputs = call_torch_module(self.function, batch)
        elif method_name := self._get_method_name():
            matrix = np.hstack([leaf.reshape(row_count, -1) for leaf in jax.tree.leaves(batch)])
            outputs = getattr(_get_estimator(self.function), method_name)(matrix)
        else:
            outputs = self.function(batch)
        outputs = to_numpy(outputs)
        if outputs.shape[:1] != (row_count,):
            raise ValueError(
                f"the policy returned shape {outputs.shape} for {row_count} observations, but "
                "`Host` takes a function of a batch. Pass a function of one observation unwrapped."
            )
        if self.returns == "logits":
            outputs = np.exp(outputs - outputs.max(-1, keepdims=True))
            outputs /= outputs.sum(-1, keepdims=True)
        return _copy_numeric(outputs)


def is_host_policy(policy: object) -> bool:
    """Return whether `policy` is a torch module, or a scikit-learn estimator or its method."""
    return is_torch_module(policy) or _get_estimator(policy) is not None


def _get_estimator(function: object) -> object | None:
    """Return the scikit-learn estimator that `function` is or is bound to, or None."""
    owner = getattr(function, "__self__", function)
    return owner if hasattr(owner, "get_params") and hasattr(owner, "predict") else None


def _copy_numeric(values: np.ndarray) -> np.ndarray:
    """Copy `values` to a standard dtype, because the user's function may reuse its buffer."""
    if values.dtype.kind not in "biuf":
        raise ValueError(
            f"the policy returned {values.ravel()[:1].tolist()[0]!r}, which is not a number. "
            "Return action ids, which are indices into `data.labels.actions`."
        )
    return values.astype(get_float_dtype() if values.dtype.kind == "f" else np.int32)

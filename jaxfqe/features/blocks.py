"""From a basis over vectors to features of an observation and an action."""

from __future__ import annotations

import abc
import numbers
from collections.abc import Callable
from typing import ClassVar

import jax.numpy as jnp
import numpy as np
from jaxtyping import Float

from jaxfqe._core.arrays import as_array, as_float, namespace
from jaxfqe._core.jit_cache import jit
from jaxfqe._core.pytree import pytree, static
from jaxfqe._core.typing import Array, PyTree, StatusCode
from jaxfqe._core.validation import OK, require_ids, require_integer
from jaxfqe.episodes import Episodes
from jaxfqe.features.base import FeatureMap, Features
from jaxfqe.features.inputs import FeatureInputs, as_vector, as_vectors

type BasisFunction = Callable[[Float[Array, " p"]], Float[Array, " k"]]  # also a pytree

_MAX_BASIS_SIZE = 4096  # of a basis that grows with the inputs; a fit's cost is cubic in it


@pytree
class PerAction(FeatureMap):
    """One block of `basis` for each action id. The features of any other action are zero."""

    basis: BasisFunction
    status: StatusCode  # of the logged actions; any flag makes the features NaN
    num_actions: int = static()
    ridge: float = static(default=0.0)

    @property
    def num_blocks(self) -> int:
        return self.num_actions

    @jit
    def block(self, observation: PyTree) -> Float[Array, " k"]:
        return jnp.where(self.status == 0, self.basis(as_vector(observation)), jnp.nan)

    @jit
    def __call__(self, observation: PyTree, action: Array) -> Float[Array, " d"]:
        block = self.block(observation)
        is_taken = jnp.ravel(as_float(action)) == jnp.arange(self.num_actions, dtype=float)
        return jnp.outer(is_taken.astype(block.dtype), jnp.asarray(block)).reshape(-1)


@pytree
class Joint(FeatureMap):
    """One `basis` over the concatenation of the observation and a continuous action."""

    basis: BasisFunction
    ridge: float = static(default=0.0)

    @jit
    def __call__(self, observation: PyTree, action: Array) -> Float[Array, " d"]:
        return self.basis(as_vector((observation, action)))


@pytree
class BasisFeatures(Features):
    """Features from a basis: one block per action id, or one over observation and action.

    Args:
        num_actions: A. By default, a column of integers holds ids up to the largest logged one,
            and any other action is continuous. Action ids under `jit` require it.
    """

    num_actions: int | None = static(default=None, kw_only=True)

    # Without it, a fit overfits the few rows at the boundary of the log, and often diverges.
    ridge: ClassVar[float] = 0.01

    @abc.abstractmethod
    def fit_basis(self, inputs: FeatureInputs) -> BasisFunction:
        """Scale the basis to a sample of vectors.

        Args:
            inputs: Vectors [N, p].

        Returns:
            A pytree that maps a vector [p] to its features [k].

        Raises:
            ValueError: If an option is invalid, or the basis would be too large.
        """

    def fit(self, data: Episodes) -> FeatureMap:
        num_valid, observations = as_array(data.length).sum(), as_vectors(data.observation)
        num_actions, status = count_actions(data, self.num_actions)
        if num_actions is not None:
            basis = self.fit_basis(FeatureInputs(observations, num_valid))
            return PerAction(basis, status, num_actions, self.ridge)
        rows = as_vectors((observations, data.action))
        inputs = FeatureInputs(rows, num_valid, rows.shape[1] - observations.shape[1])
        return Joint(self.fit_basis(inputs), self.ridge)


def count_actions(data: Episodes, num_actions: int | None) -> tuple[int | None, StatusCode]:
    """Infer or validate `num_actions`, which is None for continuous ones, and check the log."""
    action = as_array(data.action)
    if num_actions is None:
        if action.ndim > 1 or action.dtype.kind not in "biu":
            return None, OK
        if namespace(action, data.length) is not np:
            raise ValueError("the action count cannot be inferred under jit. Set `num_actions`.")
        labels = data.labels.actions
        num_actions = max(int(action[data.valid].max()) + 1, 1 if labels is None else len(labels))
    require_integer("num_actions", num_actions)
    space = f"the features' {num_actions} actions"
    status = require_ids(
        "action", action, num_actions, space, data.format_row_location, ~data.valid
    )
    return num_actions, status


def require_positive(name: str, value: object) -> None:
    """Raise `ValueError` unless `value` is a positive finite number."""
    if not isinstance(value, numbers.Real) or not 0 < float(value) < np.inf:
        raise ValueError(f"{name} is {value!r}, but must be a positive number.")


def require_basis_size(features: object, size: int, num_columns: int, remedy: str) -> None:
    """Raise `ValueError` if a basis of `size` functions is too large to fit."""
    if size > _MAX_BASIS_SIZE:
        raise ValueError(
            f"{type(features).__name__} would make {size:,} functions of these {num_columns} "
            f"columns, but the limit is {_MAX_BASIS_SIZE:,}. {remedy}"
        )


def compute_tensor_product(factors: Float[Array, "p k"]) -> Float[Array, " k**p"]:
    """Return every product of one entry from each row of `factors`."""
    product = factors[0]
    for factor in factors[1:]:
        product = jnp.outer(product, factor).reshape(-1)
    return product

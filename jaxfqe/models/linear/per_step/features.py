"""The encoding of `Linear(features, per_step=True)`."""

from __future__ import annotations

import dataclasses

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Float

from jaxfqe._core.arrays import as_array, as_float, pad, take
from jaxfqe._core.compat import is_concrete
from jaxfqe._core.jit_cache import jit
from jaxfqe._core.pytree import pytree, static
from jaxfqe._core.typing import Array, PyTree
from jaxfqe._core.validation import require_finite
from jaxfqe._linalg.moments import get_padded_count
from jaxfqe._linalg.whitening import Ridge, WhiteningTransform, fit_whitening
from jaxfqe.features import FeatureMap
from jaxfqe.models.linear.featurize import (
    FeatureFunction,
    compute_expected_features,
    compute_features,
    count_features,
)
from jaxfqe.models.linear.per_step.encoding import Encoding, PerStepSummary
from jaxfqe.models.linear.per_step.regression import Regression
from jaxfqe.models.task import Task
from jaxfqe.models.transitions import PolicyOutputs

_POOLING_COUNT = 1e-3  # in transitions whose features are typical of the whole log


@pytree
class FeatureEncoding(Encoding):
    """A user's features, or one block of them if each action has its own, in an optional basis."""

    features: FeatureFunction
    basis: WhiteningTransform | None
    size: int = static()
    num_actions: int | None = static()

    def encode_pairs(self, observation: PyTree, action: Array) -> Float[Array, "n p"]:
        features = self.compute_features(*_pad_rows((observation, action), len(action)))
        return self.whiten(features)[: len(action)]

    def encode_candidates(self, policy: PolicyOutputs) -> tuple[Array, Array]:
        num_rows = len(policy.probability)
        observation, distribution = _pad_rows((policy.observation, policy.distribution), num_rows)
        mean = compute_expected_features(self.features, self.size, observation, distribution)
        return self.whiten(mean)[:num_rows, None], as_float(policy.is_active)[:, None]

    def compute_features(self, observation: PyTree, action: Array) -> Float[Array, "n size"]:
        function = self.features if self.num_actions is None else self._compute_block
        return compute_features(function, self.size, observation, action)

    def whiten(self, features: Float[Array, "n size"]) -> Float[Array, "n p"]:
        """Apply `basis`, and copy a concrete result to the host."""
        return as_array(features if self.basis is None else _apply_basis(self.basis, features))

    def _compute_block(self, observation: PyTree, _: Array) -> Array:
        assert isinstance(self.features, FeatureMap)
        return self.features.block(observation)


def summarize_per_step(
    task: Task, features: FeatureFunction, ridge: float | None
) -> PerStepSummary:
    """Encode the logged transitions, whose features are whitened if `ridge` is None."""
    data, num_rows = task.data, len(task.data.reward)
    num_blocks = features.num_blocks if isinstance(features, FeatureMap) else 1
    size = count_features(features, data) // num_blocks
    encoding = FeatureEncoding(features, None, size, num_blocks if num_blocks > 1 else None)
    rows = np.arange(num_rows, dtype=np.int32) * data.valid.astype(np.int32)  # row 0 on padding
    rows = _pad_rows(rows, num_rows)
    values = encoding.compute_features(*take((data.observation, data.action), rows))
    status = require_finite("a feature", as_array(values), data.format_row_location)
    if ridge is None:
        row_weights = take(task.weights, data.episode) * as_float(data.valid)
        basis = _fit_basis(values, pad(row_weights, len(rows)))
        encoding = dataclasses.replace(encoding, basis=basis)
    regression = Regression.from_ridge(ridge, _POOLING_COUNT, num_blocks, task.weights)
    inputs = encoding.whiten(values)[:num_rows]
    return PerStepSummary.from_task(task, encoding, inputs, regression, status)


def _pad_rows[Tree](tree: Tree, num_rows: int) -> Tree:
    """Repeat row 0 of concrete data, so that logs of similar sizes share compiled programs."""
    if num_rows == 1 or not is_concrete(tree):
        return tree
    rows = pad(np.arange(num_rows), get_padded_count(num_rows))
    return take(tree, rows)


@jit
def _fit_basis(features: Float[Array, "n d"], weights: Float[Array, " n"]) -> WhiteningTransform:
    """Fit the basis, with an intercept, in which the mean of outer(features, features) is I."""
    features, weights = jax.lax.stop_gradient((features, weights))
    probability, example = weights / weights.sum(), features[weights.argmax()]
    return fit_whitening(
        lambda term: term(features, probability), example, jnp.abs(features).max(0), Ridge()
    )


@jit
def _apply_basis(basis: WhiteningTransform, features: Array) -> Array:
    return basis(features, jnp.ones(len(features), bool))

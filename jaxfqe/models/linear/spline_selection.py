"""The choice of each step's spline basis: by a rule, or by leave-one-out cross-validation."""

from __future__ import annotations

import functools
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Float, Int

from jaxfqe._core.arrays import namespace, take
from jaxfqe._core.compat import is_concrete
from jaxfqe._core.jit_cache import jit
from jaxfqe._core.typing import Array
from jaxfqe.features.splines import SplineBasis, count_functions
from jaxfqe.models.linear.per_step.designs import is_banded
from jaxfqe.models.linear.per_step.estimator import PerStepEstimator
from jaxfqe.models.linear.per_step.layout import LengthBucket, RegressionRows, scan_backward
from jaxfqe.models.linear.per_step.regression import Regression, StepFit

_SINGLE_COLUMN_SIZES = (1, 2, 4, 7, 12, 20, 34, 58, 100, 170, 290, 500)
_MULTI_COLUMN_SIZES = (1, 2, 3, 4, 5, 7, 10, 14, 20)
_MAX_DENSE_FUNCTIONS = 128  # of several columns; the cost of a fit is cubic in their number
_MAX_LEVERAGE = 0.99  # a row with more is interpolated, so its residual is uninformative
# Below either limit, the size of a banded basis adds little to the cost of its rows.
_NEGLIGIBLE_BANDED_SIZE, _ROWS_PER_NEGLIGIBLE_FUNCTION = 7, 64


class CandidateSizes(NamedTuple):
    """Numbers of splines per column, in increasing order."""

    sizes: tuple[int, ...]
    min_rows: tuple[int, ...]  # that a step must have for each size
    is_cross_validated: bool  # otherwise a step takes the largest size that its rows allow


class _SortedInputs(NamedTuple):
    columns: Float[Array, "T p n"]  # each starts with its sorted values of positive weight
    num_rows: Int[Array, " T"]  # of positive weight


def get_rule_sizes(max_rows: int, num_columns: int, is_tensor: bool) -> CandidateSizes:
    """Return Wang et al.'s floor(3 n^(1/5)); a product of p columns has the exponent 1/(4 + p)."""
    sizes = np.arange(1.0, _MAX_DENSE_FUNCTIONS + 1)
    min_rows = np.ceil((sizes / 3) ** (4 + (num_columns if is_tensor else 1)))
    return CandidateSizes(*_filter_sizes(sizes, min_rows, max_rows, num_columns, is_tensor), False)


def get_validation_sizes(
    max_rows: int, num_columns: int, is_tensor: bool, num_blocks: int
) -> CandidateSizes:
    """Return the sizes that leave each coefficient 5 rows, or up to 10 in a large basis."""
    sizes = np.array(_SINGLE_COLUMN_SIZES if num_columns == 1 else _MULTI_COLUMN_SIZES, float)
    function_count = count_functions(sizes, num_columns, is_tensor)
    min_rows = num_blocks * function_count * np.clip(function_count / 4, 5, 10)
    min_rows = np.maximum(min_rows, (sizes / 8) ** 3)  # finer splines gain little and cost time
    return CandidateSizes(*_filter_sizes(sizes, min_rows, max_rows, num_columns, is_tensor), True)


def select_bases(
    estimator: PerStepEstimator,
    weights: Float[Array, " K"],
    candidates: CandidateSizes,
    is_tensor: bool,
) -> tuple[SplineBasis, ...]:
    """Return the bases [T, ...] of each bucket under the episode `weights`."""
    inputs = [_sort_inputs(bucket, weights) for bucket in estimator.buckets]
    bases, max_size = _select_bases(estimator, weights, inputs, candidates, is_tensor)
    if not is_concrete(max_size):
        return tuple(bases)
    # Replicates pay for the unused functions, but each padded size is another program.
    bases, padded_size = jax.device_get(bases) if is_concrete(bases) else bases, int(max_size)
    if is_banded(bases[0]):
        num_rows = len(estimator.buckets[0].episode)
        limit = max(_NEGLIGIBLE_BANDED_SIZE, num_rows // _ROWS_PER_NEGLIGIBLE_FUNCTION)
        padded_size = max([padded_size, *(size for size in candidates.sizes if size <= limit)])
    return tuple(basis.truncate(padded_size) for basis in bases)


def compute_leave_one_out_error(
    regression: Regression,
    rows: RegressionRows,
    weights: Float[Array, "n 1"],
    targets: Float[Array, "n 1"],
    basis: SplineBasis,
) -> tuple[StepFit, Float[Array, ""]]:
    """Return the fit to `targets`, and the weighted sum of its squared leave-one-out errors."""
    result = regression.fit(basis, rows, weights, targets)
    inverse_gram = result.gram.invert(regression.compute_shift(result.gram))
    leverage = weights * result.design.compute_leverage(inverse_gram, rows.block)[:, None]
    residual = result.compute_residuals(rows.block, targets)
    error = jnp.abs(residual) / jnp.maximum(1 - leverage, 1 - _MAX_LEVERAGE)
    intercept_error = jnp.abs(targets - result.fit.intercept[None])
    error = jnp.where(leverage > _MAX_LEVERAGE, jnp.maximum(error, intercept_error), error)
    return result.fit, (weights * error**2).sum()


def _filter_sizes(
    sizes: np.ndarray, min_rows: np.ndarray, max_rows: int, num_columns: int, is_tensor: bool
) -> tuple[tuple[int, ...], tuple[int, ...]]:
    """Keep the sizes that `max_rows` allow. A constant and a line are always allowed."""
    function_count = count_functions(sizes, num_columns, is_tensor)
    is_tractable = (num_columns == 1) | (function_count <= _MAX_DENSE_FUNCTIONS)
    min_rows = np.where(sizes <= 2, 0, np.where(is_tractable, min_rows, np.inf))
    is_allowed = min_rows <= max_rows
    return tuple(map(int, sizes[is_allowed])), tuple(map(int, min_rows[is_allowed]))


def _sort_inputs(bucket: LengthBucket, weights: Array) -> _SortedInputs:
    has_weight = bucket.is_valid & (take(weights, bucket.episode) > 0)[None]
    xp = namespace(has_weight, bucket.rows.inputs)  # NumPy sorts much faster than XLA on a CPU
    columns = xp.sort(xp.where(has_weight[:, None], bucket.rows.inputs.swapaxes(1, 2), np.inf))
    columns = xp.where(has_weight.any(1)[:, None, None], columns, 0)
    return _SortedInputs(columns, has_weight.sum(1, dtype=np.int32))


@functools.partial(jit, static_argnames=("candidates", "is_tensor"))
def _select_bases(
    estimator: PerStepEstimator,
    weights: Array,
    inputs: list[_SortedInputs],
    candidates: CandidateSizes,
    is_tensor: bool,
) -> tuple[list[SplineBasis], Array]:
    """Return the bases, padded to the largest candidate, and the largest selected size."""
    sizes, min_rows = (jnp.array(values, jnp.int32) for values in candidates[:2])
    regression, buckets = estimator.regression, estimator.buckets

    def build_basis(step_inputs: _SortedInputs, size: Array) -> SplineBasis:
        return SplineBasis.from_quantiles(*step_inputs, size, candidates.sizes[-1], is_tensor)

    def select_step(
        next_fit: StepFit, rows: RegressionRows, weights: Array, step_inputs: _SortedInputs
    ) -> tuple[StepFit, Array]:
        targets = estimator.compute_targets(next_fit, rows)
        validate = functools.partial(
            compute_leave_one_out_error, regression, rows, weights, targets
        )
        bases = jax.vmap(build_basis, (None, 0))(step_inputs, sizes)
        # Dense features are too large to hold for all sizes at once.
        fits, errors = (
            jax.vmap(validate)(bases) if is_banded(bases) else jax.lax.map(validate, bases)
        )
        is_allowed = (step_inputs.num_rows >= min_rows) & ~jnp.isnan(errors)
        best = jnp.where(is_allowed, errors, jnp.inf).argmin()
        return take(fits, best), best

    if candidates.is_cross_validated and len(sizes) > 1:
        basis = build_basis(take(inputs[0], 0), sizes[0])
        zero_fit = regression.build_zero_fit(basis, buckets[0].rows.inputs[0], 1)
        indices = scan_backward(select_step, zero_fit, buckets, weights[:, None], inputs)[1]
    else:
        indices = [jnp.searchsorted(min_rows, each.num_rows, "right") - 1 for each in inputs]
    selected = [sizes[index] for index in indices]
    bases = [jax.vmap(build_basis)(*pair) for pair in zip(inputs, selected, strict=True)]
    return bases, jnp.concatenate(selected).max()

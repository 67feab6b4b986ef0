"""Coordinates in which the logged features are orthonormal, so that float32 can solve with them."""

from __future__ import annotations

import dataclasses
from collections.abc import Callable

import jax
import jax.numpy as jnp
from jaxtyping import Bool, Float

from jaxfqe._core.arrays import matmul, safe_divide
from jaxfqe._core.pytree import pytree, static
from jaxfqe._core.typing import Array, Scalar

# Sums `compute_term(features [n, d], weights [n])` over the log, one chunk at a time.
type RowReducer = Callable[[Callable[[Array, Array], Array]], Array]


@pytree
class Ridge:
    """An L2 penalty on the coefficients, and whether there is an unpenalized intercept."""

    strength: Float[Array, ""] | None = None
    intercept: bool = static(default=True)


@pytree
class WhiteningTransform:
    """An affine map from d features to D coordinates: d + 1 with an intercept, and otherwise d."""

    center: Float[Array, " d"]
    inverse_scale: Float[Array, " d"]
    transform: Float[Array, "D D"]
    rank_mask: Bool[Array, " D"]  # false for the directions in which the log does not vary
    intercept: bool = static()

    @property
    def projection(self) -> Float[jax.Array, "D D"]:
        """`transform` with zeros in the directions outside `rank_mask`."""
        return jnp.where(self.rank_mask[None], self.transform, 0)

    def __call__(
        self, features: Float[Array, "... d"], is_valid: Bool[Array, "..."]
    ) -> Float[jax.Array, "... D"]:
        """Return the coordinates, which are 0 where `is_valid` is false."""
        return matmul(self.standardize(features, is_valid), self.projection)

    def standardize(
        self, features: Float[Array, "... d"], is_valid: Bool[Array, "..."]
    ) -> Float[jax.Array, "... D"]:
        """Center and scale `features`, and append the intercept's column."""
        leading_axes = (None,) * (features.ndim - 1)
        scaled = (features - self.center[leading_axes]) * self.inverse_scale[leading_axes]
        if self.intercept:
            scaled = jnp.concatenate([scaled, jnp.ones_like(scaled[..., :1])], -1)
        return jnp.where(is_valid[..., None], scaled, 0)

    def compute_leverage(
        self, features: Float[Array, "... d"], is_valid: Bool[Array, "..."]
    ) -> Float[jax.Array, "..."]:
        """Return x' G^-1 x, about one over the number of logged transitions that support x."""
        return (matmul(self.standardize(features, is_valid), self.transform) ** 2).sum(-1)

    def compute_penalty(self, ridge: Ridge) -> Float[jax.Array, "D D"]:
        """Return what `ridge` adds to the Gram matrix, with 1 outside `rank_mask` for full rank."""
        null_space = jnp.diag(~self.rank_mask).astype(self.transform.dtype)
        return null_space + _transform_ridge(ridge, self.inverse_scale, self.projection)


def fit_whitening(
    sum_rows: RowReducer,
    example: Float[Array, " d"],
    max_magnitude: Float[Array, " d"],
    ridge: Ridge,
) -> WhiteningTransform:
    """Fit the transform in which the weighted Gram matrix plus `ridge` is the identity.

    Args:
        sum_rows: Sums a function of features and weights over the log.
        example: The features of one row that has a positive weight.
        max_magnitude: The maximum absolute value of each feature.
        ridge: The regularization of the fit.
    """
    standardization = _fit_standardization(sum_rows, example, max_magnitude, ridge)
    precision = jnp.finfo(example.dtype)
    eps = float(precision.eps)

    def decompose_gram(transform: Array | None) -> tuple[jax.Array, jax.Array]:
        def compute_gram(features: Array, weights: Array) -> Array:
            rows = standardization.standardize(features, weights > 0)
            rows = rows if transform is None else matmul(rows, transform)
            return matmul((rows * weights[:, None]).T, rows)

        basis = standardization.transform if transform is None else transform
        penalty = _transform_ridge(ridge, standardization.inverse_scale, basis)
        return jnp.linalg.eigh(sum_rows(compute_gram) + penalty)

    eigenvalues, eigenvectors = decompose_gram(None)
    floor = jnp.maximum(eigenvalues[-1] * eps**0.5, float(precision.tiny) ** 0.5)
    first_pass = eigenvectors / jnp.sqrt(jnp.maximum(eigenvalues, floor))[None]

    def refine_transform() -> tuple[jax.Array, jax.Array]:
        """Resolve the eigenvalues below `floor`, which the first pass has scaled up."""
        eigenvalues, eigenvectors = decompose_gram(first_pass)
        directions = matmul(first_pass, eigenvectors)
        noise = 100 * eps * floor * (directions**2).sum(0)
        return directions / jnp.sqrt(jnp.maximum(eigenvalues, noise))[None], eigenvalues > noise

    transform, rank_mask = jax.lax.cond(
        eigenvalues[0] > floor, lambda: (first_pass, eigenvalues > floor), refine_transform
    )
    return dataclasses.replace(standardization, transform=transform, rank_mask=rank_mask)


def update_qr_factor(
    factor: Float[Array, "d+1 d+1"], centered: Float[Array, "n d"], weights: Float[Array, " n"]
) -> Float[jax.Array, "d+1 d+1"]:
    """Add weighted rows (1, `centered`) to the triangular factor R of their Gram matrix R' R.

    Unlike the Gram matrix, R distinguishes nearly collinear features in float32.
    """
    rows = jnp.concatenate([jnp.ones_like(centered[:, :1]), centered], 1)
    return jnp.linalg.qr(jnp.concatenate([factor, jnp.sqrt(weights)[:, None] * rows]), mode="r")


def fit_whitening_from_qr(
    factor: Float[Array, "d+1 d+1"], origin: Float[Array, " d"], ridge: Ridge
) -> WhiteningTransform:
    """Fit the transform of the rows in `factor`, which were centered on `origin`."""
    # These 2 d rows have the same total weight, mean and covariance.
    size, total_weight = len(origin), factor[0, 0] ** 2
    mean = origin + factor[0, 1:] / factor[0, 0]
    deviations = factor[1:, 1:] * jnp.sqrt(size / total_weight)
    rows = mean[None] + jnp.concatenate([deviations, -deviations])
    weights = jnp.full(2 * size, total_weight / (2 * size))
    return fit_whitening(lambda term: term(rows, weights), mean, abs(rows).max(0), ridge)


def _transform_ridge(ridge: Ridge, inverse_scale: Array, transform: Array) -> jax.Array:
    """Express the penalty on the features' coefficients in the coordinates of `transform`."""
    if ridge.strength is None:
        return jnp.zeros_like(transform)
    root = jnp.sqrt(ridge.strength) * inverse_scale[:, None] * transform[: len(inverse_scale)]
    return matmul(root.T, root)


def _fit_standardization(
    sum_rows: RowReducer, example: Array, max_magnitude: Array, ridge: Ridge
) -> WhiteningTransform:
    """Fit the transform that only centers and scales, so that the features' units do not matter."""
    prescale = 1 / jnp.where(max_magnitude > 0, max_magnitude, 1)  # so that no square overflows

    def sum_weighted(function: Callable[[Array], Array]) -> Array:
        return sum_rows(lambda features, weights: matmul(weights, function(features)))

    total_weight: Scalar = 1
    center = 0 * example
    if ridge.intercept:
        total_weight = sum_rows(lambda _, weights: weights.sum())
        center = example + sum_weighted(lambda x: x - example[None]) / total_weight
    variance = sum_weighted(lambda x: ((x - center[None]) * prescale[None]) ** 2) / total_weight
    deviation = jnp.sqrt(variance)
    if ridge.strength is not None:
        scale = jnp.hypot(deviation / prescale, jnp.sqrt(ridge.strength / total_weight))
        inverse_scale = safe_divide(1, scale)
    else:
        is_varying = deviation > 4 * jnp.finfo(example.dtype).eps * abs(center) * prescale
        inverse_scale = safe_divide(prescale, jnp.where(is_varying, deviation, 0))
    size = len(example) + ridge.intercept
    return WhiteningTransform(
        center,
        jnp.where(inverse_scale > 0, inverse_scale, prescale),
        jnp.eye(size, dtype=example.dtype),
        jnp.ones(size, bool),
        ridge.intercept,
    )

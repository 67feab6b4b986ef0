"""Gaussian kernel features: radial basis functions, and random Fourier features."""

from __future__ import annotations

import functools

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Float

from jaxfqe._core.arrays import as_float, matmul, safe_divide
from jaxfqe._core.jit_cache import jit
from jaxfqe._core.pytree import pytree, static
from jaxfqe._core.typing import Array
from jaxfqe._core.validation import require_integer
from jaxfqe.features.blocks import BasisFeatures, BasisFunction, require_positive
from jaxfqe.features.inputs import FeatureInputs, Scaling

_KMEANS_ITERATIONS = 10
_JITTER = 1e-3  # in standard deviations; it, and not rounding, breaks the ties of gridded data


@pytree
class RadialBasis(BasisFeatures):
    """Gaussian kernels at k-means centers of the standardized inputs, normalized to sum to 1.

    They therefore span the constants, and stay bounded far from the data.

    Args:
        num_centers: Number of kernels.
        width: Their standard deviation, relative to the mean distance between neighboring centers.
        num_actions: A. Required for action ids under `jit`, or stored as floats.
    """

    num_centers: int = static(default=64)
    width: float = static(default=0.7)

    def fit_basis(self, inputs: FeatureInputs) -> BasisFunction:
        require_integer("num_centers", self.num_centers)
        require_positive("width", self.width)
        scaling = inputs.fit_standard_scaling()
        centers, spacing = _fit_centers(scaling(inputs.sample_rows()), self.num_centers)
        return NormalizedGaussianBasis(scaling, centers, float(self.width) * spacing)


@pytree
class RandomFourier(BasisFeatures):
    """A constant and cosines of random frequencies, which approximate a Gaussian kernel.

    Args:
        num_features: Number of functions, including the constant.
        length_scale: The kernel's length scale, in standard deviations times the square root of
            the column count.
        seed: Seed of the frequencies and phases.
        num_actions: A. Required for action ids under `jit`, or stored as floats.
    """

    num_features: int = static(default=128)
    length_scale: float = static(default=0.5)
    seed: int = static(default=0)

    def fit_basis(self, inputs: FeatureInputs) -> BasisFunction:
        require_integer("num_features", self.num_features)
        require_positive("length_scale", self.length_scale)
        rng, num_columns = np.random.default_rng(self.seed), inputs.num_columns
        frequency_scale = 1 / (self.length_scale * num_columns**0.5)
        frequency = rng.normal(0, frequency_scale, (self.num_features, num_columns))
        phase = rng.uniform(0, 2 * np.pi, self.num_features)
        frequency[0], phase[0] = 0, 0
        return FourierBasis(inputs.fit_standard_scaling(), as_float(frequency), as_float(phase))


@pytree
class NormalizedGaussianBasis:
    """The softmax of the negative squared distances to k centers."""

    scaling: Scaling
    centers: Float[Array, "k p"]
    width: Float[Array, ""]

    def __call__(self, vector: Float[Array, " p"]) -> Float[Array, " k"]:
        # The squared norm of `vector` is common to all kernels, so it cancels.
        logits = matmul(self.centers, self.scaling(vector)) - (self.centers**2).sum(1) / 2
        values = jax.nn.softmax(logits / self.width**2)
        return jnp.where(values < 1e-12, 0, values)  # products of smaller values are subnormal


@pytree
class FourierBasis:
    """Cosines of k affine functions."""

    scaling: Scaling
    frequency: Float[Array, "k p"]
    phase: Float[Array, " k"]

    def __call__(self, vector: Float[Array, " p"]) -> Float[Array, " k"]:
        return jnp.cos(matmul(self.frequency, self.scaling(vector)) + self.phase)


@functools.partial(jit, static_argnames="num_centers")
def _fit_centers(
    points: Float[Array, "n p"], num_centers: int
) -> tuple[Float[Array, "k p"], Float[Array, ""]]:
    """Return k-means centers, and the mean distance from a center to its nearest neighbor."""
    jitter = np.random.default_rng(0).uniform(-_JITTER, _JITTER, points.shape)
    points = jax.lax.stop_gradient(points) + jitter.astype(points.dtype)

    def add_farthest_point(distance: jax.Array, _: None) -> tuple[jax.Array, Array]:
        center = points[distance.argmax()]
        return jnp.minimum(distance, _compute_squared_distances(points, center[None])[:, 0]), center

    def update_centers(_: int, centers: Array) -> Array:
        assignment = _compute_squared_distances(points, centers).argmin(1)
        membership = jax.nn.one_hot(assignment, num_centers).T
        sizes = membership.sum(1, keepdims=True)
        return jnp.where(sizes > 0, safe_divide(matmul(membership, points), sizes), centers)

    _, centers = jax.lax.scan(
        add_farthest_point, jnp.full(len(points), jnp.inf), length=num_centers
    )
    centers = jax.lax.fori_loop(0, _KMEANS_ITERATIONS, update_centers, centers)
    distances = _compute_squared_distances(centers, centers)
    # Data with few distinct points gives duplicate centers.
    is_distinct = distances > points.shape[1] * (2 * _JITTER) ** 2
    spacing = jnp.sqrt(distances.min(1, where=is_distinct, initial=jnp.inf)).mean()
    return centers, jnp.where(is_distinct.any(), spacing, 1)


def _compute_squared_distances(
    points: Float[Array, "n p"], centers: Float[Array, "k p"]
) -> Float[Array, "n k"]:
    return ((points[:, None] - centers[None]) ** 2).sum(2)

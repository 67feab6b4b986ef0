"""The whitened design matrix: the part of a pooled linear fit that all policies share."""

from __future__ import annotations

import jax
import jax.numpy as jnp
from jaxtyping import Float, Int

from jaxfqe._core.arrays import as_float, take
from jaxfqe._core.jit_cache import jit
from jaxfqe._core.pytree import pytree
from jaxfqe._core.typing import Array
from jaxfqe._linalg.moments import (
    ChunkedMoments,
    ChunkIndex,
    PerEpisodeMoments,
    build_chunk_index,
    sum_chunks,
    unpack_symmetric,
)
from jaxfqe._linalg.whitening import Ridge, WhiteningTransform, fit_whitening
from jaxfqe.episodes import Episodes
from jaxfqe.features import FeatureMap
from jaxfqe.models.linear.featurize import FeatureFunction, compute_features, count_features
from jaxfqe.models.task import to_weight_units
from jaxfqe.models.transitions import Transitions

_MAX_FEATURES = 8192


@pytree
class Design:
    """The features of the logged transitions, and the basis in which they are orthonormal."""

    index: ChunkIndex
    features: Float[Array, "n d"]  # of the rows `index.row.ravel()`
    ridge: Ridge
    basis: WhiteningTransform
    episode_grams: PerEpisodeMoments | None = None

    @property
    def chunks(self) -> tuple[Array, Array]:
        """The arguments of `basis`, by chunk."""
        return self.index.reshape_to_chunks(self.features), self.index.is_valid

    @property
    def chunked_grams(self) -> ChunkedMoments:
        def compute_factors(chunk: tuple[Array, Array]) -> tuple[Array, Array]:
            coordinates = self.basis(*chunk)
            return coordinates, coordinates

        return ChunkedMoments(self.index, self.chunks, compute_factors, is_symmetric=True)

    def compute_gram(self, weights: Float[Array, "B K"]) -> Float[Array, "B D D"]:
        source = self.episode_grams or self.chunked_grams
        return unpack_symmetric(source.compute_moments(weights))


def build_ridge(ridge: float | None, features: FeatureFunction, weights: Array) -> Ridge:
    """Return the penalty of `Linear.ridge`. None adds an intercept and the features' own ridge."""
    if ridge is not None:
        return Ridge(as_float(ridge), intercept=False)
    if isinstance(features, FeatureMap) and features.ridge:
        return Ridge(to_weight_units(features.ridge, weights))
    return Ridge()


def index_features(
    features: FeatureFunction,
    rows: Episodes | Transitions,
    lengths: Int[Array, " K"],
    sample_weight: Float[Array, " N"] | None = None,
) -> tuple[ChunkIndex, Float[Array, "n d"]]:
    """Divide the `rows` of episodes with these `lengths` into chunks, and evaluate `features`."""
    size = count_features(features, rows)
    if size > _MAX_FEATURES:
        raise ValueError(
            f"features returns {size:,} values, but a linear fit takes at most {_MAX_FEATURES:,}. "
            "Use fewer features, or `Tabular` if they are one-hot."
        )
    index = build_chunk_index(lengths, len(rows.reward), size, sample_weight)
    observation, action = take((rows.observation, rows.action), index.row.ravel())
    return index, compute_features(features, size, observation, action)


def fit_design(
    index: ChunkIndex, features: Float[Array, "n d"], ridge: Ridge, weights: Float[Array, " K"]
) -> Design:
    """Whiten the result of `index_features` under the episode `weights`."""
    return Design(index, features, ridge, *_fit_basis(index, features, ridge, weights))


@jit
def _fit_basis(
    index: ChunkIndex, features: Array, ridge: Ridge, weights: Array
) -> tuple[WhiteningTransform, PerEpisodeMoments | None]:
    # The fit is the same in every basis, so the basis needs no gradient.
    values, row_weights, constant_ridge = jax.lax.stop_gradient(
        (features, index.get_row_weights(weights), ridge)
    )
    num_chunks = len(row_weights)
    chunks = values.reshape(num_chunks, -1, values.shape[1]), row_weights.reshape(num_chunks, -1)
    max_magnitude = jax.lax.map(lambda chunk: jnp.abs(chunk).max(0), chunks[0]).max(0)
    example = values[row_weights.argmax()]
    basis = fit_whitening(
        lambda term: sum_chunks(term, *chunks), example, max_magnitude, constant_ridge
    )
    return basis, Design(index, features, ridge, basis).chunked_grams.precompute()

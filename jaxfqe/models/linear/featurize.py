"""A user's features at the logged actions, and in expectation over a policy's actions."""

from __future__ import annotations

import functools
import operator
from collections.abc import Callable

import jax
import jax.numpy as jnp
from jaxtyping import Float

from jaxfqe._core.arrays import get_float_dtype
from jaxfqe._core.devices import get_device_profile
from jaxfqe._core.jit_cache import call_with_jaxpr_cache, jit
from jaxfqe._core.typing import Array, PyTree
from jaxfqe.episodes import Episodes
from jaxfqe.features import FeatureMap, Features
from jaxfqe.models.transitions import Transitions
from jaxfqe.policies import ActionDistribution
from jaxfqe.policies.base import map_blocks

type FeatureFunction = Callable[[PyTree, Array], Array]

# A block bounds the temporary arrays of a user's function.
_CHUNKS_PER_BLOCK, _MAX_BLOCK_ELEMENTS = 16, 1 << 26
_MAX_UNROLLED_CANDIDATES = 8


def build_feature_function(features: Features | FeatureFunction, data: Episodes) -> FeatureFunction:
    """Return `features` as a callable pytree, fitted to `data` if they are a `Features`."""
    if isinstance(features, Features):
        return features.fit(data)
    return features if isinstance(features, FeatureMap) else jax.tree_util.Partial(features)


def count_features(features: FeatureFunction, data: Episodes | Transitions) -> int:
    """Return the length of the feature vector, or raise `ValueError` if it is not a vector."""
    row = jax.tree.map(
        lambda leaf: jax.ShapeDtypeStruct(
            leaf.shape[1:], jax.dtypes.canonicalize_dtype(leaf.dtype)
        ),
        (data.observation, data.action),
    )
    shape = jax.eval_shape(_with_float_output(features), *row).shape
    if len(shape) != 1 or shape == (0,):
        raise ValueError(
            "features(observation, action) must return a vector [d] for one observation and one "
            f"action, but returned shape {shape}. Flatten it with `jnp.ravel`."
        )
    return shape[0]


def compute_features(
    features: FeatureFunction, size: int, observation: PyTree, action: Array
) -> Float[Array, "n size"]:
    """Evaluate `features` at n observations and actions."""
    return _map_rows(_with_float_output(features), (observation, action), size)


def compute_expected_features(
    features: FeatureFunction, size: int, observation: PyTree, distribution: ActionDistribution
) -> Float[Array, "n size"]:
    """Average `features` over the action `distribution` at each of n observations."""
    num_candidates = distribution.probability.shape[1]
    if (
        isinstance(features, FeatureMap)
        and distribution.action is None
        and features.num_blocks == num_candidates > 1
    ):

        def weight_blocks(observation: PyTree, probability: Array) -> Array:
            block = jnp.asarray(features.block(observation), get_float_dtype())
            return jnp.outer(probability, block).ravel()

        return compute_features(weight_blocks, size, observation, distribution.probability)

    def compute_expectation(observation: PyTree, distribution: ActionDistribution) -> Array:
        probability, action = distribution
        action = jnp.arange(num_candidates) if action is None else action
        candidates = jax.vmap(_with_float_output(features), (None, 0))(observation, action)
        return _average_candidates(probability, candidates)

    return _map_rows(compute_expectation, (observation, distribution), size * num_candidates)


def _map_rows(function: Callable[..., Array], arguments: PyTree, elements_per_row: int) -> Array:
    elements = min(_CHUNKS_PER_BLOCK * get_device_profile().chunk_elements, _MAX_BLOCK_ELEMENTS)
    block_size = max(1, elements // elements_per_row)
    return map_blocks(function, arguments, block_size, call_with_jaxpr_cache)


@jit
def _average_candidates(
    probability: Float[Array, " m"], candidates: Float[Array, "m d"]
) -> Float[Array, " d"]:
    # An action of probability 0 may have undefined features.
    is_included = (probability[:, None] > 0) | jnp.isfinite(candidates)
    terms = probability[:, None] * jnp.where(is_included, candidates, 0)
    if len(terms) <= _MAX_UNROLLED_CANDIDATES:
        return functools.reduce(operator.add, terms)
    return terms.sum(0)


def _with_float_output(features: FeatureFunction) -> FeatureFunction:
    return lambda observation, action: jnp.asarray(features(observation, action), get_float_dtype())

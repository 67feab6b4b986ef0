"""The hidden layers of a Q-network, built in or a user's, and the scaling of their inputs."""

from __future__ import annotations

import dataclasses
import itertools
from collections.abc import Callable, Iterable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Float

from jaxfqe._core.arrays import get_float_dtype, matmul, namespace, take
from jaxfqe._core.pytree import pytree, static
from jaxfqe._core.typing import Array, PyTree
from jaxfqe.features.inputs import FeatureInputs, Scaling, as_vector, as_vectors
from jaxfqe.models.neural.time_augmentation import TimeAugmentedObservation
from jaxfqe.models.transitions import Transitions, are_state_ids

_ID_FREQUENCIES, _ID_PHASES = np.arange(1, 65) ** 2 * np.sqrt([[2], [3]]) % 1 * np.pi
_MAX_MONOMIALS = 20  # those of degree 1 and 2 in five inputs


@dataclasses.dataclass(frozen=True)
class MLP:
    """Dense layers with these `widths`, on the flattened inputs."""

    widths: tuple[int, ...]

    def init(self, seed: int, *input_shapes: PyTree) -> PyTree:
        rng, dtype = np.random.default_rng(seed), get_float_dtype()
        widths = jax.eval_shape(_flatten_inputs, input_shapes).size, *self.widths
        return [
            (
                rng.normal(0, (2 / fan_in) ** 0.5, (fan_in, fan_out)).astype(dtype),
                rng.normal(0, 0.5, fan_out).astype(dtype),
            )
            for fan_in, fan_out in itertools.pairwise(widths)
        ]

    def apply(self, parameters: PyTree, *inputs: PyTree) -> Float[Array, " h"]:
        hidden = _flatten_inputs(inputs)
        for kernel, bias in parameters:
            hidden = jax.nn.silu(matmul(hidden, kernel) + bias)
        return hidden


@dataclasses.dataclass(frozen=True, eq=False)
class ModuleAdapter:
    """An adapter for a callable pytree that holds its parameters, such as an Equinox module."""

    module: Any

    def init(self, seed: int, *input_shapes: PyTree) -> PyTree:
        return [leaf if _is_trainable(leaf) else None for leaf in jax.tree.leaves(self.module)]

    def apply(self, parameters: PyTree, *inputs: PyTree) -> Array:
        leaves, structure = jax.tree.flatten(self.module)
        merged = [old if new is None else new for old, new in zip(leaves, parameters, strict=True)]
        return jax.tree.unflatten(structure, merged)(*inputs)


@dataclasses.dataclass(frozen=True, eq=False)
class FunctionAdapter:
    """An adapter for a pair of functions, as in Flax Linen and Haiku."""

    initializer: Callable[..., PyTree]
    apply: Callable[..., Array]

    def init(self, seed: int, *input_shapes: PyTree) -> PyTree:
        return self.initializer(jax.random.key(seed), *jax.tree.map(jnp.zeros_like, input_shapes))


type Network = MLP | ModuleAdapter | FunctionAdapter


def as_network(network: Any) -> Network:
    """Convert `network` to a hashable with `init(seed, *shapes)` and `apply(params, *inputs)`."""
    if isinstance(network, MLP | ModuleAdapter | FunctionAdapter):
        return network
    if hasattr(network, "init") and hasattr(network, "apply"):
        return FunctionAdapter(network.init, network.apply)
    if callable(network) and any(map(_is_trainable, jax.tree.leaves(network))):
        return ModuleAdapter(network)
    if isinstance(network, tuple | list) and len(network) == 2 and all(map(callable, network)):
        return FunctionAdapter(*network)
    if isinstance(network, tuple | list) and network and all(map(_is_width, network)):
        return MLP(tuple(map(int, network)))
    raise TypeError(
        f"network is {network!r}, but must be positive layer widths such as (64, 64), a Flax or "
        "Equinox module, or a pair of functions (init, apply)."
    )


@pytree
class Backbone:
    """The map from an observation, and a continuous action, to the last hidden layer."""

    parameters: PyTree
    scalings: list[Scaling | None]  # for each array in the inputs; None leaves it unscaled
    network: Network = static()
    has_action_input: bool = static()
    num_monomials: int = static(default=0)  # of the inputs, appended to the hidden layer

    def with_parameters(self, parameters: PyTree) -> Backbone:
        return dataclasses.replace(self, parameters=parameters)

    def __call__(self, observation: PyTree, action: Array | None) -> Float[jax.Array, " h+1"]:
        """Compute the last hidden layer at one observation, followed by a constant 1."""
        inputs, dtype = self.scale_inputs(observation, action), get_float_dtype()
        hidden = jnp.ravel(self.network.apply(self.parameters, *inputs)).astype(dtype)
        monomials = [_compute_monomials(inputs)] if self.num_monomials else []
        return jnp.concatenate([hidden, *monomials, jnp.ones(1, dtype)])

    def scale_inputs(self, observation: PyTree, action: Array | None) -> tuple[PyTree, ...]:
        def scale_leaf(leaf: Array, scaling: Scaling | None) -> Array:
            return leaf if scaling is None else scaling(as_vector(leaf)).reshape(leaf.shape)

        inputs = _get_network_inputs(observation, action, self.has_action_input)
        leaves, structure = jax.tree.flatten(inputs)
        return jax.tree.unflatten(structure, map(scale_leaf, leaves, self.scalings))


def initialize_backbones(
    network: Network, seeds: Iterable[int], transitions: Transitions, num_actions: int | None
) -> list[Backbone]:
    """Build an untrained backbone for each seed. `num_actions` is None for continuous actions."""
    columns, is_continuous = (transitions.observation, transitions.action), num_actions is None
    inputs, row_count = _get_network_inputs(*columns, is_continuous), transitions.valid.sum()

    def fit_leaf_scaling(leaf: Array) -> Scaling | None:
        if isinstance(network, MLP):
            is_id = leaf is inputs[0] and are_state_ids(leaf)
        else:
            is_id = leaf.dtype.kind in "iu"  # a user's network may index an embedding with it
        count = row_count.astype(np.int32)
        return None if is_id else _fit_scaling(FeatureInputs(as_vectors(leaf), count))

    scalings = [fit_leaf_scaling(leaf) for leaf in jax.tree.leaves(inputs)]
    backbone = Backbone(None, scalings, network, is_continuous)
    input_shapes = jax.eval_shape(backbone.scale_inputs, *take(columns, 0))
    parameters = [network.init(seed, *input_shapes) for seed in seeds]
    if not isinstance(network, MLP):
        output = jax.eval_shape(network.apply, parameters[0], *input_shapes)
        _require_hidden_layer(output, num_actions)
    elif all(leaf.dtype.kind == "f" for leaf in jax.tree.leaves(input_shapes)):
        num_inputs = jax.eval_shape(as_vector, input_shapes).size
        if (num_monomials := num_inputs * (num_inputs + 3) // 2) <= _MAX_MONOMIALS:
            backbone = dataclasses.replace(backbone, num_monomials=num_monomials)
    return list(map(backbone.with_parameters, parameters))


def _flatten_inputs(inputs: PyTree) -> Float[Array, " p"]:
    """Encode state ids as sinusoids, so that all pairs of ids are about equally far apart."""
    dtype = get_float_dtype()

    def encode_leaf(leaf: Array) -> Array:
        if leaf.dtype.kind == "f":
            return leaf
        return jnp.sin(
            leaf.astype(dtype) * _ID_FREQUENCIES.astype(dtype) + _ID_PHASES.astype(dtype)
        )

    return as_vector(jax.tree.map(encode_leaf, inputs))


def _compute_monomials(inputs: PyTree) -> Float[jax.Array, " m"]:
    """Compute those of degree 1 and 2.

    A network smooths the minimum of a quadratic cost, which is where a good controller operates.
    """
    vector = as_vector(inputs)
    left, right = np.triu_indices(len(vector))
    return jnp.append(vector, vector[left] * vector[right])


def _get_network_inputs(
    observation: PyTree, action: Array | None, has_action_input: bool
) -> tuple[PyTree, ...]:
    is_augmented = isinstance(observation, TimeAugmentedObservation)
    observation, *time_step = observation if is_augmented else [observation]
    return (observation, action, *time_step) if has_action_input else (observation, *time_step)


def _fit_scaling(inputs: FeatureInputs) -> Scaling:
    """Standardize each column, but keep the scale of an indicator, which may be rarely 1."""
    min_max, standard = inputs.fit_min_max_scaling(), inputs.fit_standard_scaling()
    scaled = min_max(inputs.rows)
    is_indicator = ((scaled == 0) | (scaled == 1) | ~inputs.valid).all(0)
    scale = namespace(inputs).where(is_indicator, min_max.scale, standard.scale)
    return Scaling(standard.origin, scale)


def _require_hidden_layer(output: PyTree, num_actions: int | None) -> None:
    """Reject Q-values as features, since refitting only them would give too narrow an interval."""
    if getattr(output, "size", 1) in (1, num_actions):
        raise ValueError(
            f"network returns shape {jax.tree.map(jnp.shape, output)}, but must return its last "
            "hidden layer as one vector, whose width differs from that of the Q-values. Remove the "
            "output layer, which Neural adds."
        )


def _is_trainable(leaf: object) -> bool:
    return isinstance(leaf, jax.Array | np.ndarray) and jnp.issubdtype(leaf.dtype, jnp.floating)


def _is_width(value: object) -> bool:
    return isinstance(value, int | np.integer) and bool(value > 0)

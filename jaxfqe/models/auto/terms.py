"""The features that `Auto` selects. Each term is a product of two factors of the inputs."""

from __future__ import annotations

import enum
from collections.abc import Sequence
from typing import NamedTuple

import jax.numpy as jnp
import numpy as np
from jaxtyping import Float, Int

from jaxfqe._core.arrays import as_float, matmul, namespace, pad
from jaxfqe._core.jit_cache import jit
from jaxfqe._core.padding import get_padded_size, get_power_of_two
from jaxfqe._core.pytree import pytree, static
from jaxfqe._core.typing import Array, PyTree
from jaxfqe.features import FeatureMap
from jaxfqe.features.inputs import as_vector

ALL_ACTIONS = -1
_MIN_TERMS, _MAX_COARSE_TERMS = 8, 64


class Shape(enum.IntEnum):
    """The function that a factor applies to its projection. Files store these values."""

    LINEAR = 0
    STEP = 1
    HINGE = 2
    SIGMOID = 3
    GAUSSIAN = 4


_FUNCTIONS = {
    Shape.LINEAR: lambda xp, z: z,
    Shape.STEP: lambda xp, z: (z > 0).astype(z.dtype),
    Shape.HINGE: lambda xp, z: xp.maximum(z, 0),
    Shape.SIGMOID: lambda xp, z: 0.5 + 0.5 * xp.tanh(z / 2),
    Shape.GAUSSIAN: lambda xp, z: xp.exp(-xp.minimum(z * z / 2, 30)),
}


class Factor(NamedTuple):
    """`shape(weights . inputs[columns] - offset)`. The default is the constant 1."""

    shape: Shape = Shape.LINEAR
    columns: tuple[int, ...] = ()
    weights: tuple[float, ...] = ()
    offset: float = -1.0

    def evaluate(self, inputs: Float[np.ndarray, "n p"]) -> Float[np.ndarray, " n"]:
        projection = np.full(len(inputs), -self.offset, inputs.dtype)
        for column, weight in zip(self.columns, self.weights, strict=True):
            projection += weight * inputs[:, column]
        return _FUNCTIONS[self.shape](np, projection)

    def reflect(self) -> Factor:
        """Return the factor on the other side of its threshold."""
        return self._replace(weights=tuple(-weight for weight in self.weights), offset=-self.offset)


class Term(NamedTuple):
    """A product of factors, which is 0 for any action but `action`."""

    first: Factor = Factor()
    second: Factor = Factor()
    action: int = ALL_ACTIONS

    @property
    def columns(self) -> tuple[int, ...]:
        return self.first.columns + self.second.columns

    def evaluate(self, inputs: Float[np.ndarray, "n p"]) -> Float[np.ndarray, " n"]:
        """Evaluate the factors, without the indicator of the action."""
        values = self.first.evaluate(inputs)
        return values * self.second.evaluate(inputs) if self.second.columns else values


def make_linear_factor(column: int) -> Factor:
    return Factor(Shape.LINEAR, (column,), (1.0,), 0.0)


@pytree
class InputScaling:
    """Standardizes each input column, after clipping it to a little beyond its logged range.

    With `hidden_weights`, the units of a tanh layer of the standardized columns follow them.
    """

    center: Float[Array, " p"]
    inverse_scale: Float[Array, " p"]
    low: Float[Array, " p"]
    high: Float[Array, " p"]
    hidden_weights: Float[Array, "p_1 h"] | None = None  # the last row is the bias

    @property
    def num_outputs(self) -> int:
        return len(self.center) + (
            0 if self.hidden_weights is None else self.hidden_weights.shape[1]
        )

    def __call__(self, inputs: Float[Array, "n p"]) -> Float[Array, "n p_h"]:
        xp, weights = namespace(self, inputs), self.hidden_weights
        clipped = xp.clip(inputs, self.low[None], self.high[None])
        scaled = (clipped - self.center[None]) * self.inverse_scale[None]
        if weights is None:
            return scaled
        hidden = (np.matmul if xp is np else matmul)(scaled, weights[:-1]) + weights[-1:]
        return xp.concatenate([scaled, xp.tanh(hidden)], 1)


@pytree
class SelectedFeatures(FeatureMap):
    """The selected terms as arrays, so that selections of similar sizes share compiled programs."""

    scaling: InputScaling
    shape: Int[Array, "2 d"]
    weights: Float[Array, "2 d p"]
    offset: Float[Array, "2 d"]
    action: Int[Array, " d"]
    reads_action: bool = static()  # whether a continuous action is among the inputs

    @classmethod
    def from_terms(
        cls, terms: Sequence[Term], scaling: InputScaling, reads_action: bool
    ) -> SelectedFeatures:
        is_small = len(terms) <= _MAX_COARSE_TERMS
        size = get_power_of_two(len(terms), _MIN_TERMS) if is_small else get_padded_size(len(terms))
        shape, offset = np.zeros((2, size), np.int32), np.zeros((2, size))
        weights = np.zeros((2, size, scaling.num_outputs))
        for index, term in enumerate(terms):
            for side, factor in enumerate((term.first, term.second)):
                shape[side, index], offset[side, index] = factor.shape, factor.offset
                weights[side, index, list(factor.columns)] = factor.weights
        action = pad(np.array([term.action for term in terms], np.int32), size)
        return cls(scaling, shape, as_float(weights), as_float(offset), action, reads_action)

    @jit
    def __call__(self, observation: PyTree, action: Array) -> Float[Array, " d"]:
        inputs = as_vector((observation, action) if self.reads_action else observation)
        projection = matmul(self.weights, self.scaling(inputs[None])[0]) - self.offset
        factors = jnp.select(
            [self.shape == int(shape) for shape in _FUNCTIONS],
            [function(jnp, projection) for function in _FUNCTIONS.values()],
        )
        values = factors[0] * factors[1]
        if self.reads_action:
            return values
        is_active = (self.action == ALL_ACTIONS) | (self.action == jnp.int32(action))
        return jnp.where(is_active, values, 0)

"""Conversion between the values of Gymnasium's spaces and the arrays of a log."""

from __future__ import annotations

from collections.abc import Callable
from typing import TYPE_CHECKING, Any

import numpy as np

from jaxfqe._core.typing import Array, PyTree

if TYPE_CHECKING:
    import gymnasium


def get_discrete_size(space: gymnasium.Space) -> int | None:
    """Return the size of a `Discrete` space, and None for any other."""
    from gymnasium import spaces

    return int(space.n) if isinstance(space, spaces.Discrete) else None


def make_observation_encoder(space: gymnasium.Space) -> Callable[[Any], PyTree]:
    """Return a function that copies observations, as envs reuse buffers. Ids start at 0."""
    from gymnasium import spaces

    if isinstance(space, spaces.Discrete):
        start = int(space.start)
        return lambda value: np.subtract(value, start, dtype=np.int64)
    if isinstance(space, spaces.Dict):
        by_name = {
            name: make_observation_encoder(subspace) for name, subspace in space.spaces.items()
        }
        return lambda value: {name: encode(value[name]) for name, encode in by_name.items()}
    if isinstance(space, spaces.Tuple):
        encoders = [make_observation_encoder(subspace) for subspace in space.spaces]
        return lambda value: tuple(
            encode(item) for encode, item in zip(encoders, value, strict=True)
        )
    if space.shape is None:
        raise ValueError(
            f"the env's observations, {space}, have no fixed shape. "
            "Encode them with `gymnasium.wrappers.TransformObservation`."
        )
    return lambda value: np.array(value, space.dtype)


def make_action_decoder(space: Any) -> Callable[[Array | int], Any]:
    """Return a function from a logged action to a value of `space`."""
    if (size := get_discrete_size(space)) is not None:
        return lambda action: _decode_action_id(action, size) + int(space.start)
    if space.shape is None:
        raise ValueError(
            f"the env's actions, {space}, are not single arrays. "
            "Decode them from one with `gymnasium.wrappers.TransformAction`."
        )
    return lambda action: _decode_action_array(action, space)


def _decode_action_id(action: Array | int, size: int) -> int:
    if np.ndim(action) != 0 or action not in range(size):
        raise ValueError(
            f"action {action} is outside the env's {size} actions. "
            f"Use integers from 0 to {size - 1}."
        )
    return int(action)


def _decode_action_array(action: Array | int, space: gymnasium.Space) -> np.ndarray:
    if np.size(action) != np.prod(space.shape or ()):
        raise ValueError(
            f"the policy's action has shape {np.shape(action)}, but the env takes {space.shape}. "
            "The shapes must be equal."
        )
    return np.array(action, space.dtype).reshape(space.shape)

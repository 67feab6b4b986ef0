"""Indicator features: one per state, or one per tile."""

from __future__ import annotations

import math

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Float

from jaxfqe._core.arrays import as_array, as_float, namespace
from jaxfqe._core.pytree import pytree, static
from jaxfqe._core.typing import Array
from jaxfqe._core.validation import require_ids, require_integer
from jaxfqe.episodes import Episodes
from jaxfqe.features.base import FeatureMap, Features
from jaxfqe.features.blocks import (
    BasisFeatures,
    BasisFunction,
    PerAction,
    count_actions,
    require_basis_size,
)
from jaxfqe.features.inputs import FeatureInputs, Scaling, as_vectors


@pytree
class OneHot(Features):
    """One feature for each pair of a state id and an action id.

    Args:
        num_states: S, or for an observation of several ids, a tuple with the size of each. The
            default is inferred from the log, which is not possible under `jit`.
        num_actions: A. Its default is inferred in the same way.
    """

    num_states: int | tuple[int, ...] | None = static(default=None)
    num_actions: int | None = static(default=None)

    def fit(self, data: Episodes) -> FeatureMap:
        num_actions, status = count_actions(data, self.num_actions)
        if num_actions is None:
            raise ValueError(
                "OneHot needs action ids, but the actions are continuous. Set `num_actions` if "
                "they are integers, or use TileCoding."
            )
        xp, is_valid = namespace(data), data.valid[:, None]
        has_next = is_valid & ~as_array(data.terminated)[:, None]
        states = xp.where(is_valid, as_vectors(data.observation), 0)
        next_states = xp.where(has_next, as_vectors(data.next_observation), 0)
        sizes = self._get_sizes(xp.maximum(states, next_states).max(0))
        for name, ids in (("state", states), ("next state", next_states)):
            for column, size in zip(ids.T, sizes, strict=True):
                space = f"OneHot's {size} states"
                status |= require_ids(name, column, size, space, data.format_row_location)
        return PerAction(OneHotBasis(sizes), status, num_actions)

    def _get_sizes(self, max_ids: Float[Array, " p"]) -> tuple[int, ...]:
        """Return the number of ids in each column, from `num_states` or else from `max_ids`."""
        if self.num_states is None and namespace(max_ids) is not np:
            raise ValueError("the state count cannot be inferred under jit. Set `num_states`.")
        num_states = max_ids.astype(int) + 1 if self.num_states is None else self.num_states
        sizes = tuple(np.ravel(num_states).tolist())
        if len(sizes) != len(max_ids):
            raise ValueError(
                f"num_states is {num_states} but an observation has {len(max_ids)} columns. "
                "Pass a tuple with one size per column."
            )
        for size in sizes:
            require_integer("num_states", size)
        require_basis_size(self, math.prod(sizes), len(sizes), "Use the Tabular model.")
        return sizes


@pytree
class TileCoding(BasisFeatures):
    """Overlapping grids on the logged range. Inputs beyond it fall in the outermost tiles.

    Args:
        num_tilings: Number of grids, each shifted by a different fraction of a tile.
        num_tiles: Tiles per column in each grid. The default, from 2 to 8, targets 256 features.
        num_actions: A. Required for action ids under `jit`, or stored as floats.
    """

    num_tilings: int = static(default=4)
    num_tiles: int | None = static(default=None)

    def fit_basis(self, inputs: FeatureInputs) -> BasisFunction:
        require_integer("num_tilings", self.num_tilings)
        num_columns, num_tiles = inputs.num_columns, self.num_tiles
        if num_tiles is None:
            num_tiles = int(np.clip(round((256 / self.num_tilings) ** (1 / num_columns)), 2, 8))
        require_integer("num_tiles", num_tiles, min_value=2)
        size = self.num_tilings * num_tiles**num_columns
        require_basis_size(self, size, num_columns, "Lower `num_tiles`, or use RadialBasis.")
        # Shifts by 1, 3, 5, ... units keep the grids off one diagonal (Sutton and Barto, 9.5.4).
        units = np.outer(np.arange(self.num_tilings), 2 * np.arange(num_columns) + 1)
        # An irrational offset keeps round input values off the tile boundaries.
        shifts = as_float((units + 2**-1.5) / self.num_tilings % 1)
        return TileBasis(inputs.fit_min_max_scaling(), shifts, num_tiles)


@pytree
class OneHotBasis:
    """The indicator of each combination of p ids. It is NaN at ids outside `sizes`."""

    sizes: tuple[int, ...] = static()

    def __call__(self, ids: Float[Array, " p"]) -> Float[Array, " k"]:
        is_id = ((ids >= 0) & (ids < np.array(self.sizes, ids.dtype)) & (ids == ids.round())).all()
        index = jnp.ravel_multi_index(tuple(ids.astype(int)), self.sizes, mode="clip")
        return jnp.where(is_id, jax.nn.one_hot(index, math.prod(self.sizes)), jnp.nan)


@pytree
class TileBasis:
    """The indicators of the tiles of all tilings."""

    scaling: Scaling
    shifts: Float[Array, "tilings p"]  # in tiles
    num_tiles: int = static()

    def __call__(self, vector: Float[Array, " p"]) -> Float[Array, " k"]:
        position = jnp.clip(self.scaling(vector), 0, 1)[None] * (self.num_tiles - 1)
        grid = OneHotBasis((self.num_tiles,) * len(vector))
        return jax.vmap(grid)(jnp.floor(position + self.shifts)).reshape(-1)

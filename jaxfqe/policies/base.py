"""The policy interface: observations in, candidate actions and their probabilities out."""

from __future__ import annotations

import abc
import operator
from collections.abc import Callable, Iterator
from typing import ClassVar, NamedTuple

import chex
import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Bool, Float, Int, Shaped

from jaxfqe._core.arrays import as_array, as_float, get_float_dtype, namespace, take
from jaxfqe._core.compat import is_concrete
from jaxfqe._core.devices import get_device_profile
from jaxfqe._core.padding import get_padded_size, get_power_of_two
from jaxfqe._core.typing import Array, PyTree, StatusCode
from jaxfqe._core.validation import LocationFormatter, require_distributions, require_finite
from jaxfqe.columns import cast_floats
from jaxfqe.episodes import Episodes

_MIN_BLOCK_ROWS = 128
_MAX_COARSE_ROWS = 1 << 13  # up to here, dispatch costs more than padding to a power of two
_CPU_BLOCK_ROWS = 1 << 16  # bounds the memory of a policy's hidden layers


class PolicyInputs(NamedTuple):
    """n observations at which a policy is evaluated.

    Attributes:
        observation: A pytree of arrays [n, ...].
        format_location: Describes the observation at an index, for messages.
        step: Time steps [n], or one for all.
        row: Row indices [n] in the log, or None if the observations are not from the log.
        is_next: Whether they are the next observations of those rows.
        is_ignored: Flags [n], true where the observation may be invalid and the output is unused.
    """

    observation: PyTree
    format_location: LocationFormatter
    step: Int[Array, " n"] | int = 0
    row: Int[Array, " n"] | None = None
    is_next: bool = False
    is_ignored: Bool[Array, " n"] | bool = False

    @classmethod
    def from_observations(cls, data: Episodes, rows: Int[Array, " n"]) -> PolicyInputs:
        """Select the observations of some rows of a log.

        Args:
            data: The log.
            rows: Row indices [n].

        Returns:
            Inputs in which padding rows are ignored.
        """
        observation, step, is_valid = take((data.observation, data.step, data.valid), rows)
        is_valid = is_valid | (step == 0)  # an episode may have only its initial observation

        def format_location(index: int) -> str:
            return data.format_row_location(int(rows[index]))

        return cls(observation, format_location, step, rows, is_ignored=~is_valid)

    @classmethod
    def from_next_observations(cls, data: Episodes) -> PolicyInputs:
        """Select the next observation of every row of a log.

        Args:
            data: The log.

        Returns:
            Inputs in which terminal and padding rows are ignored, and hold the first observation.
        """
        is_ignored = as_array(data.terminated) | ~data.valid

        def replace_ignored(next_leaf: Array, leaf: Array) -> Array:
            with jax.numpy_dtype_promotion("standard"):  # the two columns may differ in dtype
                return _replace_rows(next_leaf, is_ignored, take(leaf, slice(1)))

        observation = jax.tree.map(replace_ignored, data.next_observation, data.observation)
        rows = np.arange(len(data.reward), dtype=np.int32)
        return cls(observation, data.format_row_location, data.step + 1, rows, True, is_ignored)

    @property
    def size(self) -> int:
        """The number of observations, n."""
        return count_rows(self.observation)

    @property
    def is_traced(self) -> bool:
        """Whether the observations are unavailable to code on the host."""
        return not is_concrete(self.observation, self.is_ignored)


class ActionDistribution(NamedTuple):
    """A policy's distribution over m candidate actions at each of n observations.

    Attributes:
        probability: Probabilities [n, m].
        action: Candidates [n, m, ...], or None for the action ids 0 to m - 1.
    """

    probability: Float[Array, "n m"]
    action: Shaped[Array, "n m ..."] | None = None

    def get_probability(self, action: Shaped[Array, " n"]) -> Float[Array, " n"]:
        """Look up the probability of one action at each observation.

        Args:
            action: Action ids [n].

        Returns:
            Their probabilities [n].
        """
        probability, candidates = self
        chex.assert_shape(action, probability.shape[:1])
        if candidates is not None:
            with jax.numpy_dtype_promotion("standard"):  # the log's ids may have any dtype
                is_match = candidates == action[:, None]
            return as_float(namespace(self, action).where(is_match, probability, 0).sum(1))
        column = action.astype(np.int32).clip(0, probability.shape[1] - 1)
        return namespace(probability, column).take_along_axis(probability, column[:, None], 1)[:, 0]


class Policy(abc.ABC):
    """A target policy. It is evaluated once, to arrays, so compiled fits never depend on its code.

    Attributes:
        depends_on_step: Whether `choose` reads `inputs.step`.
    """

    depends_on_step: ClassVar[bool] = False

    @abc.abstractmethod
    def choose(self, inputs: PolicyInputs) -> tuple[ActionDistribution, StatusCode]:
        """Compute the action distribution at each observation.

        Args:
            inputs: n observations.

        Returns:
            The distributions [n, m], and the `Status` flags of traced values.

        Raises:
            ValueError: If a concrete input or output is invalid.
        """

    def select(self, rows: Int[Array, " n"]) -> Policy:
        """Restrict the policy to a subset of its log.

        Args:
            rows: Row indices [n] of the subset.

        Returns:
            The policy for the subset, which is `self` unless it stores values by row.
        """
        return self


def count_rows(tree: PyTree) -> int:
    """Return the length of the leading axis that the arrays in `tree` share."""
    return len(jax.tree.leaves(tree)[0])


def map_rows(function: Callable[..., Array], *arguments: PyTree) -> Shaped[Array, "n ..."]:
    """Apply a user's function to each row, in vectorized blocks of bounded size.

    Args:
        function: A JAX function from one row of each argument to a small array.
        *arguments: Pytrees of arrays [n, ...].

    Returns:
        The results [n, ...], on the host unless they are traced.
    """
    row_count = count_rows(arguments)
    max_rows = max(_CPU_BLOCK_ROWS, 16 * get_device_profile().network_chunk_rows)
    if not is_concrete(arguments):
        return map_blocks(function, arguments, max_rows)
    arguments = jax.tree.map(np.asarray, arguments)
    blocks = [
        map_blocks(function, take(arguments, rows), max_rows)
        for rows in _split_into_blocks(row_count, max_rows)
    ]
    results = [as_array(block) for block in blocks]  # after all are dispatched, as this waits
    return (namespace(results).concatenate(results) if results[1:] else results[0])[:row_count]


def _split_into_blocks(row_count: int, max_rows: int) -> Iterator[slice | np.ndarray]:
    """Yield the row indices of each block. The last block is padded with its last row.

    JAX compiles every operation of an eager function for each size, and keeps those programs.
    """
    num_full_blocks, remainder = divmod(row_count, max_rows)
    for index in range(num_full_blocks):
        yield slice(index * max_rows, (index + 1) * max_rows)
    if remainder:
        size = get_power_of_two(remainder, _MIN_BLOCK_ROWS)
        size = size if size <= _MAX_COARSE_ROWS else get_padded_size(remainder)
        yield (row_count - remainder + np.arange(size)).clip(max=row_count - 1)


def map_blocks(
    function: Callable[..., Array],
    arguments: PyTree,
    block_size: int,
    call: Callable[..., Array] = operator.call,
) -> Shaped[Array, "n ..."]:
    """Apply `vmap(function)` to the rows of `arguments`, `block_size` at a time, through `call`.

    It is not jitted here, because a cached trace would miss changes to the function's closure.
    """
    vectorized = jax.vmap(lambda *row: jnp.asarray(function(*row)))
    blocks = (
        take(arguments, slice(start, start + block_size))
        for start in range(0, count_rows(arguments), block_size)
    )
    results = [call(vectorized, *jax.tree.map(jnp.asarray, block)) for block in blocks]
    return results[0] if len(results) == 1 else jnp.concatenate(results)


def build_action_distribution(
    probabilities: Float[Array, "n A"], inputs: PolicyInputs
) -> tuple[ActionDistribution, StatusCode]:
    """Validate and normalize a policy's probabilities of the action ids.

    Args:
        probabilities: Probabilities [n, A].
        inputs: The n observations at which they were computed.

    Returns:
        The distribution, which is uniform at ignored observations, and `Status` flags.

    Raises:
        ValueError: If the rank is wrong, or concrete probabilities are not a distribution.
    """
    if probabilities.ndim != 2:
        raise ValueError(
            "the policy must return a vector of action probabilities, but returned shape "
            f"{probabilities.shape[1:]}. For a single action, return `jax.nn.one_hot(action, A)`."
        )
    uniform = 1 / probabilities.shape[1]
    probabilities = _replace_rows(as_float(probabilities), inputs.is_ignored, uniform)
    probabilities, status = normalize_probabilities(probabilities, inputs.format_location)
    return ActionDistribution(probabilities), status


def build_uniform_distribution(
    actions: Shaped[Array, "n m ..."], inputs: PolicyInputs
) -> tuple[ActionDistribution, StatusCode]:
    """Validate m candidate `actions` per observation, and give them equal probabilities."""
    actions = cast_floats(actions)
    actions = _replace_rows(actions, inputs.is_ignored, actions.dtype.type(0))
    status = require_finite("the policy's action", actions, inputs.format_location)
    probability = np.full(actions.shape[:2], 1 / actions.shape[1], get_float_dtype())
    return ActionDistribution(probability, actions), status


def normalize_probabilities(
    probabilities: Float[Array, "n A"], format_location: LocationFormatter
) -> tuple[Float[Array, "n A"], StatusCode]:
    """Check that each row is a distribution up to rounding, and rescale it to sum to 1."""
    probabilities = as_float(probabilities)
    status = require_finite("the policy", probabilities, format_location)
    status |= require_distributions(
        "the policy's probabilities", probabilities, lambda row: f"in {format_location(row)}"
    )
    return probabilities / probabilities.sum(1, keepdims=True), status


def _replace_rows(array: Array, mask: Bool[Array, " n"] | bool, value: Array | float) -> Array:
    """Return `array` [n, ...] with `value` in the rows where `mask` is true."""
    if mask is False:
        return array
    row_mask = as_array(mask).reshape(-1, *[1] * (array.ndim - 1))
    return namespace(array, mask, value).where(row_mask, value, array)

"""Cubic B-splines with knots at sample quantiles, for one column or several."""

from __future__ import annotations

from typing import Literal

import chex
import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Float, Int

from jaxfqe._core.arrays import namespace, safe_divide
from jaxfqe._core.jit_cache import jit, jit_without_fusion
from jaxfqe._core.pytree import pytree, static
from jaxfqe._core.typing import Array
from jaxfqe._core.validation import require_integer
from jaxfqe.features.blocks import (
    BasisFeatures,
    BasisFunction,
    compute_tensor_product,
    require_basis_size,
)
from jaxfqe.features.inputs import FeatureInputs

Form = Literal["auto", "tensor", "additive"]
ORDER = 4  # the number of cubic B-splines that overlap
# The steps of the Cox-de Boor recursion: the degree that each reaches, and the spline it splits.
_RECURSION_STEPS = [(degree, index) for degree in range(1, ORDER) for index in range(degree)[::-1]]
_MAX_LINEAR_SEARCH_KNOTS = 128  # up to here, a linear search is faster than a binary one


@pytree
class Splines(BasisFeatures):
    """Cubic B-splines with knots at the inputs' quantiles, constant beyond the logged range.

    Args:
        size: Functions per column. 1, 2 and 3 span the constants, lines and parabolas. The default
            is 8, or 5 for a tensor product of more than two columns.
        form: "tensor" multiplies the columns' functions, and "additive" concatenates them. "auto"
            is a tensor product for up to three columns.
        num_actions: A. Required for action ids under `jit`, or stored as floats.
    """

    size: int | None = static(default=None)
    form: Form = static(default="auto")

    def fit_basis(self, inputs: FeatureInputs) -> BasisFunction:
        tensor = is_tensor(self.form, inputs.num_columns)
        default_size = 5 if tensor and inputs.num_columns > 2 else 8
        size = default_size if self.size is None else self.size
        require_spline_size(self, size, inputs.num_columns, tensor)
        xp = namespace(inputs)
        sorted_columns = xp.sort(xp.where(inputs.valid, inputs.rows, np.inf).T, 1)
        return SplineBasis.from_quantiles(sorted_columns, inputs.num_valid, size, size, tensor)


@pytree
class SplineBasis:
    """At most k B-splines of each of p columns. Tied knots make some of them zero."""

    knots: Float[Array, "p knots"]  # max(k, 4) + 4, starting with four copies of the minimum
    degree: Int[Array, ""]  # below 3 only if there is a single span
    padded_size: int = static()  # k
    tensor: bool = static()

    @classmethod
    def from_quantiles(
        cls,
        sorted_columns: Float[Array, "p n"],
        num_valid: Int[Array, ""] | np.integer | int,
        size: Int[Array, ""] | np.integer | int,
        padded_size: int,
        tensor: bool,
    ) -> SplineBasis:
        """Build `size` functions of each column's first `num_valid` values, padded with zeros."""
        xp = namespace(sorted_columns, num_valid, size)
        num_valid, size = xp.asarray(num_valid, np.int32), xp.asarray(size, np.int32)
        degree = xp.minimum(size - 1, ORDER - 1)
        num_spans, max_index = size - degree, xp.maximum(num_valid - 1, 0)
        knot_indices = np.arange(1 - ORDER, max(padded_size, ORDER) + 1, dtype=np.int32)
        rank = xp.clip(knot_indices, 0, num_spans)
        # This is `max_index * rank / num_spans`, in integers that neither round nor overflow.
        carry, remainder = xp.divmod(max_index % num_spans * rank, num_spans)
        index = max_index // num_spans * rank + carry
        lower = xp.take(sorted_columns, index, 1)
        upper = xp.take(sorted_columns, xp.minimum(index + 1, max_index), 1)
        fraction = remainder.astype(lower.dtype) / num_spans.astype(lower.dtype)
        return cls(lower + (upper - lower) * fraction[None], degree, padded_size, tensor)

    def truncate(self, padded_size: int) -> SplineBasis:
        """Return the same basis without the zero functions beyond `padded_size`."""
        knots = self.knots[..., : max(padded_size, ORDER) + ORDER]
        return SplineBasis(knots, self.degree, padded_size, self.tensor)

    def __call__(self, vector: Float[Array, " p"]) -> Float[Array, " d"]:
        """Evaluate the k^p tensor-product or the p * k additive functions at `vector`."""
        chex.assert_shape(vector, self.knots.shape[:1])
        start, values = jax.vmap(compute_nonzero_splines, (0, 0, None))(
            vector, self.knots, self.degree
        )
        offset = np.arange(self.padded_size, dtype=np.int32)[None] - start[:, None]
        terms = [
            jnp.where(offset == index, value[:, None], 0) for index, value in enumerate(values)
        ]
        factors = sum(terms[1:], terms[0])
        return compute_tensor_product(factors) if self.tensor else jnp.ravel(factors)


@jit
def compute_nonzero_splines(
    x: Float[Array, ""], knots: Float[Array, " knots"], degree: Int[Array, ""]
) -> tuple[Int[Array, ""], list[jax.Array]]:
    """Return the index of the first of four B-splines that may be nonzero at `x`, and all four."""
    x = jnp.clip(x, knots[0], knots[-1])
    # The last non-empty span includes its right endpoint.
    span = _search_sorted(jnp.where(knots < knots[-1], knots, jnp.inf)[ORDER:-ORDER], x)
    table = _compute_recursion_table(knots, degree)
    left, slope = table.at[span].get(mode="promise_in_bounds", wrap_negative_indices=False)
    values = [jnp.ones_like(x)] + [jnp.zeros_like(x)] * (ORDER - 1)
    for step, (_, index) in enumerate(_RECURSION_STEPS):
        transfer = values[index] * (x - left[step]) * slope[step]
        values[index], values[index + 1] = values[index] - transfer, values[index + 1] + transfer
    return span, values


@jit_without_fusion
def _compute_recursion_table(
    knots: Float[Array, " knots"], max_degree: Int[Array, ""]
) -> Float[jax.Array, "spans 2 6"]:
    """Return the left knot and the slope of the linear weight of each recursion step and span."""
    degree, index = np.transpose(_RECURSION_STEPS).astype(np.int32)
    right_index = np.add.outer(np.arange(ORDER, len(knots) - ORDER + 1), index)
    left = knots[right_index - degree[None]]
    width = jnp.where(degree[None] <= jnp.int32(max_degree), knots[right_index] - left, 0)
    return jnp.stack([left, safe_divide(1, width)], 1)


def _search_sorted(knots: Float[Array, " knots"], x: Float[Array, ""]) -> Int[Array, ""]:
    """Count the sorted `knots` that are at most `x`."""
    if len(knots) > _MAX_LINEAR_SEARCH_KNOTS:
        return jnp.searchsorted(knots, x, side="right").astype(jnp.int32)

    def count_knot(knot_count: jax.Array, knot: jax.Array) -> tuple[jax.Array, None]:
        return knot_count + (knot <= x).astype(jnp.int32), None

    knots = jnp.pad(knots, (0, -len(knots) % 8), constant_values=jnp.inf)
    return jax.lax.scan(count_knot, jnp.int32(0), knots, unroll=8)[0]


def is_tensor(form: Form, num_columns: int) -> bool:
    """Return whether `form` selects a tensor product."""
    if form not in ("auto", "tensor", "additive"):
        raise ValueError(f"form is {form!r}, but must be 'auto', 'tensor' or 'additive'.")
    return form == "tensor" or (form == "auto" and num_columns <= 3)


def count_functions[Size: (int, np.ndarray, jax.Array)](
    size: Size, num_columns: int, tensor: bool
) -> Size:
    """Return the length of a basis with `size` functions per column."""
    return size**num_columns if tensor else size * num_columns  # ty: ignore[invalid-explicit-return]


def require_spline_size(features: object, size: int, num_columns: int, tensor: bool) -> None:
    """Raise `ValueError` unless `size` is a positive integer whose basis is within the limit."""
    require_integer("size", size)
    remedy = "Lower `size`, or set form='additive'." if tensor else "Lower `size`."
    require_basis_size(features, count_functions(size, num_columns, tensor), num_columns, remedy)

"""Type aliases. Shapes are annotated with jaxtyping, as in `Float[Array, "B K"]`.

The axes are N transitions, K episodes, B replicates, P policies, S states and A actions.
"""

from __future__ import annotations

from typing import Any, TypeAlias

import jax
import numpy as np

# These are not `type` statements, because jaxtyping subscripts them when hints are evaluated.
Array: TypeAlias = jax.Array | np.ndarray  # noqa: UP040
Scalar: TypeAlias = Array | np.number | np.bool | float  # noqa: UP040

type ArrayLike = jax.typing.ArrayLike | np.typing.ArrayLike
type PRNGKey = Array  # from `jax.random.key` or `jax.random.PRNGKey`
type StatusCode = Array | np.integer  # a scalar of `Status` flags, combined with `|`
type PyTree = Any  # a type checker cannot express a registered pytree

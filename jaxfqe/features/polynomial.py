"""Monomials of the standardized inputs."""

from __future__ import annotations

import itertools
import math
from typing import ClassVar

import jax.numpy as jnp
import numpy as np
from jaxtyping import Float, Int

from jaxfqe._core.pytree import pytree, static
from jaxfqe._core.typing import Array
from jaxfqe._core.validation import require_integer
from jaxfqe.features.blocks import BasisFeatures, BasisFunction, require_basis_size
from jaxfqe.features.inputs import FeatureInputs, Scaling


@pytree
class Polynomial(BasisFeatures):
    """Every monomial up to a total degree, including the constant.

    Args:
        degree: Total degree in the observation and a continuous action.
        action_degree: If set, a continuous action does not count toward `degree`. Each monomial of
            the observation is multiplied by each monomial of the action up to this degree.
        num_actions: A. Required for action ids under `jit`, or stored as floats.

    Examples:
        >>> import jaxfqe as fqe
        >>> from jaxfqe.features import Polynomial
        >>> data = fqe.Episodes.from_transitions(
        ...     episode=[0, 1],
        ...     observation=[-1.0, 1.0],
        ...     action=[0, 1],
        ...     reward=[0.0, 0.0],
        ...     next_observation=[0.0, 0.0],
        ...     terminated=[True, True],
        ... )
        >>> Polynomial(2).fit(data)(3.0, 1).tolist()
        [0.0, 0.0, 0.0, 1.0, 3.0, 9.0]
    """

    degree: int = static(default=2)
    action_degree: int | None = static(default=None)

    ridge: ClassVar[float] = 0.0

    def fit_basis(self, inputs: FeatureInputs) -> BasisFunction:
        require_integer("degree", self.degree, min_value=0)
        columns = range(inputs.num_columns)
        groups = [(columns, self.degree)]
        if self.action_degree is not None and inputs.num_action_columns:
            require_integer("action_degree", self.action_degree, min_value=0)
            split = -inputs.num_action_columns
            groups = [(columns[:split], self.degree), (columns[split:], self.action_degree)]
        size = math.prod(math.comb(len(group) + degree, degree) for group, degree in groups)
        require_basis_size(self, size, len(columns), "Lower `degree`, or use RandomFourier.")
        monomials_by_group = (
            itertools.combinations_with_replacement([len(columns), *group], degree)
            for group, degree in groups
        )
        factors = [sum(monomials, ()) for monomials in itertools.product(*monomials_by_group)]
        return MonomialBasis(inputs.fit_standard_scaling(), np.array(factors, np.int32))


@pytree
class MonomialBasis:
    """k products of scaled columns."""

    scaling: Scaling
    factors: Int[Array, "k degree"]  # column indices; p denotes the constant 1

    def __call__(self, vector: Float[Array, " p"]) -> Float[Array, " k"]:
        return jnp.append(self.scaling(vector), 1)[self.factors].prod(1)

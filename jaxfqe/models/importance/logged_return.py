"""The mean logged return, which estimates the value of the behavior policy."""

from __future__ import annotations

import dataclasses

import jax
import jax.numpy as jnp
from jaxtyping import Float

from jaxfqe._core.arrays import as_float, namespace, take
from jaxfqe._core.pytree import pytree
from jaxfqe._core.typing import Array, StatusCode
from jaxfqe.models.base import Estimator, FitResult, Model
from jaxfqe.models.diagnostics import Diagnostics
from jaxfqe.models.task import Starts, Task


@jax.tree_util.register_static
@dataclasses.dataclass(frozen=True)
class LoggedReturn(Model):
    """The Monte Carlo estimate of the behavior policy's value. It ignores `policy` and `initial`.

    Examples:
        >>> import jaxfqe as fqe
        >>> data = fqe.Episodes.from_transitions(
        ...     episode=[0, 0, 1],
        ...     observation=[0, 1, 0],
        ...     action=[0, 0, 0],
        ...     reward=[1.0, 2.0, 5.0],
        ...     next_observation=[1, 1, 1],
        ...     terminated=[False, True, True],
        ... )
        >>> float(fqe.evaluate(fqe.LoggedReturn(), data, [0, 0]).value)
        4.0
    """

    @property
    def is_shift_equivariant(self) -> bool:
        return True

    def prepare(self, task: Task, summary: None) -> tuple[Estimator, StatusCode]:
        data = task.data
        _, initial_distribution, status = dataclasses.replace(task, initial=None).starts()
        xp = namespace(data.length, data.terminated, task.discount)
        is_truncated = ~take(data.terminated, data.last)
        if task.horizon is not None:
            is_truncated &= data.length < task.horizon
        truncation_discount = xp.where(is_truncated, task.discount ** as_float(data.length), 0)
        returns = data.returns(task.discount, task.horizon)
        return _MeanReturnEstimator(returns, truncation_discount, initial_distribution), status


@pytree
class _MeanReturnEstimator(Estimator):
    returns: Float[Array, " K"]
    truncation_discount: Float[Array, " K"]  # of the first step that truncation removed, or 0
    initial_distribution: Starts

    def solve(self, weights: Float[Array, " K"]) -> Float[Array, ""]:
        return jnp.sum(self.initial_distribution.shares(weights) * self.returns)

    def analyze(self, weights: Float[Array, " K"]) -> FitResult:
        fit = Estimator.analyze(self, weights)
        truncated = jnp.sum(self.initial_distribution.shares(weights) * self.truncation_discount)
        diagnostics = Diagnostics(
            unseen_share=truncated, unseen_probability=truncated, supported_value=fit.value
        )
        return fit._replace(diagnostics=diagnostics)

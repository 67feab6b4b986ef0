"""The sieve model: per-step regressions on splines whose size adapts to the data."""

from __future__ import annotations

import dataclasses
from collections.abc import Sequence
from typing import Literal

import jax
import numpy as np
from jaxtyping import Float

from jaxfqe._core.arrays import namespace, take
from jaxfqe._core.compat import is_concrete
from jaxfqe._core.pytree import pytree, static
from jaxfqe._core.typing import Array, PyTree, StatusCode
from jaxfqe.features.blocks import count_actions
from jaxfqe.features.inputs import as_vectors
from jaxfqe.features.splines import Form, is_tensor, require_spline_size
from jaxfqe.models.base import Estimator, Model
from jaxfqe.models.linear.model import validate_ridge
from jaxfqe.models.linear.per_step.encoding import Encoding, PerStepQ, PerStepSummary
from jaxfqe.models.linear.per_step.layout import get_bucket_width
from jaxfqe.models.linear.per_step.regression import Regression
from jaxfqe.models.linear.spline_selection import (
    CandidateSizes,
    get_rule_sizes,
    get_validation_sizes,
    select_bases,
)
from jaxfqe.models.task import Task
from jaxfqe.models.transitions import PolicyOutputs

_POOLING_COUNT = 0.03  # in transitions


@jax.tree_util.register_static
@dataclasses.dataclass(frozen=True)
class Sieve(Model):
    """FQE on cubic B-splines, with a separate fit at each step (Wang, Qi and Wong, 2024).

    The knots are quantiles of that step's observations, and each action id has its own
    coefficients. A continuous action is treated as further columns.

    Args:
        size: Functions per column. "cv" selects it at each step by leave-one-out cross-validation,
            a sequence lists the candidates, and an integer fixes it. "rule" is the paper's
            3 n^(1/5).
        form: "tensor", "additive", or "auto" for a tensor product of up to three columns.
        ridge: By default, where data is scarce an action's fit shrinks toward that of all actions,
            and that toward the step's mean. A number gives ridge regression, and 0 the paper's (5).
        num_actions: The number of action ids. It is required under `jit`, and if ids are floats.

    Raises:
        ValueError: If `size` is an unknown string or is empty, or `ridge` is negative.

    Examples:
        >>> import jax.numpy as jnp
        >>> import jaxfqe as fqe
        >>> data = fqe.Episodes.from_transitions(
        ...     episode=[0, 1, 2, 3],
        ...     observation=[0.0, 1.0, 2.0, 3.0],
        ...     action=[0, 0, 0, 0],
        ...     reward=[0.0, 1.0, 4.0, 9.0],
        ...     next_observation=[0.0, 0.0, 0.0, 0.0],
        ...     terminated=[True, True, True, True],
        ... )
        >>> fit = fqe.evaluate(fqe.Sieve(3, ridge=0), data, lambda observation: jnp.ones(1))
        >>> print(f"{fit.value:.2f} {fit(1.5, 0):.2f}")
        3.50 2.25
    """

    size: Literal["cv", "rule"] | int | Sequence[int] = "cv"
    form: Form = "auto"
    ridge: float | None = None
    num_actions: int | None = None

    per_step = True

    def __post_init__(self) -> None:
        if not isinstance(self.size, str):
            object.__setattr__(self, "size", tuple(np.unique(self.size).tolist()))
        if self.size not in ("cv", "rule") and (isinstance(self.size, str) or not self.size):
            raise ValueError(
                f"size is {self.size!r}, but must be 'cv', 'rule', or one or more integers."
            )
        validate_ridge(self.ridge)

    @property
    def is_shift_equivariant(self) -> bool:
        return self.ridge is None

    def summarize(self, task: Task) -> PerStepSummary:
        num_actions, status = count_actions(task.data, self.num_actions)
        encoding = SieveEncoding(num_actions)
        inputs = encoding.encode_pairs(task.data.observation, task.data.action)
        num_blocks = num_actions or 1
        regression = Regression.from_ridge(self.ridge, _POOLING_COUNT, num_blocks, task.weights)
        return PerStepSummary.from_task(task, encoding, inputs, regression, status)

    def prepare(self, task: Task, summary: PerStepSummary) -> tuple[Estimator, StatusCode]:
        num_columns = summary.inputs.shape[1]
        is_product = is_tensor(self.form, num_columns)
        candidates = self._get_candidates(task, summary, is_product)
        for size in candidates.sizes:
            require_spline_size(self, size, num_columns, is_product)
        estimator, status = summary.build_estimator(task)
        bases = select_bases(estimator, task.weights, candidates, is_product)
        return dataclasses.replace(estimator, bases=bases), status

    def fitted_q(self, summary: PerStepSummary, parameters: PyTree) -> PerStepQ:
        return summary.build_q(parameters)

    def _get_candidates(
        self, task: Task, summary: PerStepSummary, is_product: bool
    ) -> CandidateSizes:
        if isinstance(self.size, tuple):
            return CandidateSizes(self.size, (0,) * len(self.size), is_cross_validated=True)
        max_rows, num_columns = len(task.weights), summary.inputs.shape[1]
        if is_concrete(task.weights):  # padded, since the candidates select the program
            max_rows = get_bucket_width(int(np.count_nonzero(task.weights)))
        if self.size == "rule":
            return get_rule_sizes(max_rows, num_columns, is_product)
        num_blocks = summary.regression.num_blocks
        return get_validation_sizes(max_rows, num_columns, is_product, num_blocks)


@pytree
class SieveEncoding(Encoding):
    """Each element of an observation is a column, and so is each one of a continuous action."""

    num_actions: int | None = static()

    def encode_pairs(self, observation: PyTree, action: Array) -> Float[Array, "n p"]:
        return as_vectors(observation if self.num_actions else (observation, action))

    def encode_candidates(self, policy: PolicyOutputs) -> tuple[Array, Array]:
        num_rows, num_candidates = policy.probability.shape
        action = np.arange(num_candidates)[None] if policy.action is None else policy.action
        action = namespace(action).broadcast_to(action, (num_rows, *action.shape[1:]))
        observation = take(policy.observation, np.arange(num_rows).repeat(num_candidates))
        inputs = self.encode_pairs(observation, action.reshape(num_rows * num_candidates, -1))
        return inputs.reshape(num_rows, num_candidates, -1), policy.probability

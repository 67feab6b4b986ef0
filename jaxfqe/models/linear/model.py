"""The linear model: its settings, and how a task becomes its estimator."""

from __future__ import annotations

import dataclasses
import math
from typing import NamedTuple

import jax

from jaxfqe._core.arrays import as_array
from jaxfqe._core.tracing import is_known_true
from jaxfqe._core.typing import PyTree, Scalar, StatusCode
from jaxfqe._core.validation import OK, Status, require
from jaxfqe._linalg.bellman import Method, validate_method
from jaxfqe.episodes import Episodes
from jaxfqe.features import Features
from jaxfqe.models.base import Estimator, Model, QFunction
from jaxfqe.models.linear.design import Design, build_ridge, fit_design, index_features
from jaxfqe.models.linear.featurize import FeatureFunction, build_feature_function
from jaxfqe.models.linear.per_step.encoding import PerStepSummary
from jaxfqe.models.linear.per_step.features import summarize_per_step
from jaxfqe.models.linear.pooled import LinearQ, build_from_design
from jaxfqe.models.task import Task
from jaxfqe.models.transitions import (
    TransitionBatch,
    build_transition_batch,
    get_location_formatters,
)


class PooledSummary(NamedTuple):
    """The part of a pooled fit that does not depend on the policy."""

    features: FeatureFunction
    design: Design
    action_rank: int
    status: StatusCode


@jax.tree_util.register_static
@dataclasses.dataclass(frozen=True)
class Linear(Model):
    """FQE with `Q(observation, action) = features(observation, action) @ coefficients`.

    Args:
        features: A JAX function from one observation and one action to a vector [d], or a
            built-in feature family from `jaxfqe.features`.
        ridge: None adds an intercept and solves least squares, whatever the features' units and
            however collinear they are. A number gives (A.1) of Hao et al., with no intercept.
        method: "recursion" (their Algorithm 2), "plug_in" (their (A.2), whose cost grows with the
            logarithm of the horizon), or None for the faster one. Both give the same values.
        per_step: Whether each step is fitted on that step's transitions (Wang et al.), instead of
            on all of them (Hao et al.). Time-varying policies require it. None pools the steps
            unless the log shows that the step matters, or `ridge` or `method` is given.

    Raises:
        TypeError: If `features` is neither a function nor a feature family.
        ValueError: If `ridge` is negative, or `method` is unknown or conflicts with `per_step`.

    Examples:
        >>> import jax.numpy as jnp
        >>> import jaxfqe as fqe
        >>> data = fqe.Episodes.from_transitions(
        ...     episode=[0, 1, 2],
        ...     observation=[0.0, 1.0, 2.0],
        ...     action=[0, 0, 0],
        ...     reward=[1.0, 3.0, 5.0],
        ...     next_observation=[0.0, 0.0, 0.0],
        ...     terminated=[True, True, True],
        ... )
        >>> model = fqe.Linear(lambda observation, action: observation[None])
        >>> fit = fqe.evaluate(model, data, lambda observation: jnp.ones(1))
        >>> print(f"{fit.value:.2f} {fit(3.0, 0):.2f}")
        3.00 7.00
    """

    features: Features | FeatureFunction
    ridge: float | None = None
    method: Method | None = None
    per_step: bool | None = None

    def __post_init__(self) -> None:
        if not (callable(self.features) or isinstance(self.features, Features)):
            raise TypeError(
                f"features is a {type(self.features).__name__}, but must be a function "
                "`features(observation, action)` or a feature family from `jaxfqe.features`."
            )
        validate_ridge(self.ridge)
        validate_method(self.method)
        if self.per_step and self.method == "plug_in":
            raise ValueError(
                "method='plug_in' requires per_step=False, got per_step=True. "
                "Use method=None or 'recursion'."
            )

    @property
    def is_shift_equivariant(self) -> bool:
        return self.ridge is None

    def get_per_step_model(self, required: bool = False) -> Linear | None:
        is_open = self.per_step is None and self.method is None and (required or self.ridge is None)
        return dataclasses.replace(self, per_step=True) if is_open else None

    def summarize(self, task: Task) -> PooledSummary | PerStepSummary:
        data = task.data
        features = build_feature_function(self.features, data)
        if self.per_step:
            return summarize_per_step(task, features, self.ridge)
        status = require_nonnegative_actions(data)
        index, values = index_features(features, data, data.length)
        ridge = build_ridge(self.ridge, features, task.weights)
        design = fit_design(index, values, ridge, task.weights)
        return PooledSummary(features, design, data.action.ndim - 1, status)

    def prepare(
        self, task: Task, summary: PooledSummary | PerStepSummary
    ) -> tuple[Estimator, StatusCode]:
        if isinstance(summary, PerStepSummary):
            return summary.build_estimator(task)
        batch, batch_status = build_pooled_batch(task)
        estimator, status = build_from_design(
            batch,
            summary.features,
            summary.design,
            task.weights,
            task.horizon,
            self.method,
            get_location_formatters(task),
        )
        return estimator, summary.status | batch_status | status

    def fitted_q(self, summary: PooledSummary | PerStepSummary, parameters: PyTree) -> QFunction:
        if isinstance(summary, PerStepSummary):
            return summary.build_q(parameters)
        return LinearQ(summary.features, summary.design.basis, parameters, summary.action_rank)


def validate_ridge(ridge: Scalar | None) -> None:
    value = as_array(0 if ridge is None else ridge)
    if is_known_true(~((value >= 0) & (value < math.inf))):
        raise ValueError(f"ridge is {ridge}, but must be a finite number of at least 0, or None.")


def build_pooled_batch(task: Task) -> tuple[TransitionBatch, StatusCode]:
    """Query the policy of `task`, which must be stationary."""
    if task.policy.depends_on_step:
        raise ValueError("a time-varying policy needs `Linear(features, per_step=True)`.")
    # Features take actions as given, and the solver itself detects a sum that does not converge.
    return build_transition_batch(task, dense=False, require_termination=False)


def require_nonnegative_actions(data: Episodes) -> StatusCode:
    """Check that action ids are not negative, since an index would silently wrap around."""
    if data.action.ndim != 1 or data.action.dtype.kind not in "iu":
        return OK
    return require(
        (data.action >= 0) | ~data.valid,
        Status.OUT_OF_RANGE,
        lambda row: (
            f"action {data.action[row]} in {data.format_row_location(row)} is negative. Use action "
            "ids from 0, or floats for continuous actions."
        ),
    )

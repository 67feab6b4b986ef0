"""The model around a user's regressor: its settings, and the construction of its estimator."""

from __future__ import annotations

import dataclasses

import jax
import numpy as np
from jaxtyping import Int

from jaxfqe._core.arrays import as_arrays, take
from jaxfqe._core.tracing import require_concrete
from jaxfqe._core.typing import PyTree, StatusCode
from jaxfqe._core.validation import require_integer
from jaxfqe.models.base import Estimator, Model
from jaxfqe.models.regressor.estimator import RegressionData, RegressorEstimator
from jaxfqe.models.regressor.regression import (
    Encoder,
    RegressorQ,
    SupervisedRegressor,
    build_template,
)
from jaxfqe.models.support import estimate_support_from_counts, estimate_support_from_neighbors
from jaxfqe.models.task import Task
from jaxfqe.models.transitions import (
    Transitions,
    are_state_ids,
    build_transition_batch,
    get_logged_horizon,
)

_MAX_INDICATOR_ELEMENTS = 1 << 28  # rows times states


@jax.tree_util.register_static
@dataclasses.dataclass(frozen=True, eq=False)
class Regressor(Model):
    """FQE that fits a copy of `estimator` in each iteration (Hao et al., Algorithm 2).

    It runs on the host, so not under `jit`, `vmap` or `grad`, and its influences are NaN.

    Args:
        estimator: A regressor or pipeline with scikit-learn's `fit` and `predict`, whose loss is
            the squared error. Its columns are the flattened observation, or one indicator per
            state id, followed by the action if that is continuous.
        per_action: Whether each discrete action has its own fit, instead of an indicator column.
        per_step: Whether each time step is fitted to that step's transitions only (Wang et al.).
            Time-varying policies require it.
        max_iterations: Maximum number of iterations if `horizon` is None.
        n_jobs: Number of processes that refit replicates, or -1 for one per core.

    Raises:
        TypeError: If `estimator` is not a regressor instance.
        ValueError: If `max_iterations` or `n_jobs` is out of range.

    Examples:
        >>> import jaxfqe as fqe
        >>> from sklearn.tree import DecisionTreeRegressor
        >>> data = fqe.Episodes.from_transitions(
        ...     episode=[0, 0, 1, 1],
        ...     observation=[0, 1, 0, 1],
        ...     action=[0, 0, 0, 0],
        ...     reward=[0.0, 1.0, 2.0, 4.0],
        ...     next_observation=[1, 1, 1, 1],
        ...     terminated=[False, True, False, True],
        ... )
        >>> model = fqe.Regressor(DecisionTreeRegressor())
        >>> float(fqe.evaluate(model, data, [0, 0], horizon=2).value)
        3.5
    """

    estimator: SupervisedRegressor
    _: dataclasses.KW_ONLY
    per_action: bool = True
    per_step: bool = False
    max_iterations: int = 2000
    n_jobs: int = -1

    def __post_init__(self) -> None:
        build_template(self.estimator)
        require_integer("max_iterations", self.max_iterations)
        if self.n_jobs != -1:
            require_integer("n_jobs", self.n_jobs)

    def prepare(self, task: Task, summary: None) -> tuple[Estimator, StatusCode]:
        if task.policy.depends_on_step and not self.per_step:
            raise ValueError(
                "policy is time-varying, but per_step is False. Use "
                "`Regressor(estimator, per_step=True)`."
            )
        _require_concrete(task.data, task.weights)
        if self.per_step:
            task = dataclasses.replace(task, horizon=get_logged_horizon(task)[0])
        batch, status = build_transition_batch(task, None)
        _require_concrete(batch)
        batch, weights = as_arrays(batch), np.asarray(task.weights)
        transitions, horizon = batch.transitions, task.horizon
        state_ids, action_rank = _get_state_ids(transitions), transitions.action.ndim - 1
        encoder = Encoder(state_ids, batch.num_actions, action_rank, self.per_action)
        groups, num_iterations = [transitions], horizon or self.max_iterations
        if self.per_step:
            num_iterations = min(num_iterations, int(transitions.time_step.max()) + 1)
            groups = [
                take(transitions, np.flatnonzero(transitions.time_step == step))
                for step in reversed(range(num_iterations))
            ]
        support = estimate_support_from_counts(batch, weights, horizon, self.per_step)
        estimator = RegressorEstimator(
            template=build_template(self.estimator),
            encoder=encoder,
            datasets=[_build_regression_data(encoder, group) for group in groups],
            initial_actions=encoder.encode_candidates(batch.initial_policy),
            initial_distribution=batch.starts,
            discount=float(batch.discount),
            num_iterations=num_iterations,
            stops_on_convergence=horizon is None,
            per_step=self.per_step,
            n_jobs=self.n_jobs,
            support=support.merge(estimate_support_from_neighbors(batch, weights, horizon)),
        )
        return estimator, status

    def fitted_q(self, summary: None, parameters: RegressorQ) -> RegressorQ:
        return parameters


def _require_concrete(*trees: PyTree) -> None:
    require_concrete(
        trees, "Regressor runs on the host, so not under jit, vmap or grad. Use Neural or Linear."
    )


def _build_regression_data(encoder: Encoder, transitions: Transitions) -> RegressionData:
    return RegressionData(
        encoder.encode(transitions.observation, transitions.action),
        np.asarray(transitions.reward, float),
        transitions.episode,
        encoder.encode_candidates(transitions.next_policy),
    )


def _get_state_ids(transitions: Transitions) -> Int[np.ndarray, " S"] | None:
    """Return the distinct logged state ids, or None if the observations are not ids."""
    if not are_state_ids(transitions.observation):
        return None
    state_ids = np.unique(transitions.observation)
    if len(state_ids) * len(transitions.reward) > _MAX_INDICATOR_ELEMENTS:
        raise ValueError(
            f"observation has {len(state_ids):,} distinct integers, too many for one indicator "
            "column each. Use Tabular if they are state ids, or cast them to float if they are "
            "quantities."
        )
    return state_ids

"""One fit: a policy's value, without replicates."""

from __future__ import annotations

import dataclasses
import functools
from collections.abc import Iterator
from typing import Any

import numpy as np
from jaxtyping import Float

from jaxfqe._core.pytree import host_only, pytree
from jaxfqe._core.typing import Array, ArrayLike, PyTree, Scalar, StatusCode
from jaxfqe.episodes import Episodes
from jaxfqe.inference.display import Report, Row, format_selection
from jaxfqe.inference.fitting import build_task
from jaxfqe.inference.selection import ModelWithPolicies, revise_model, select_model
from jaxfqe.inference.warning_rules import (
    collect_warnings,
    get_check_warnings,
    get_fit_warnings,
    rank_influences,
)
from jaxfqe.labels import Labels
from jaxfqe.models import Diagnostics, Model, ModelCheck, QFunction, Selection
from jaxfqe.policies import PolicyLike


@pytree
class Fit(Report):
    """The result of `evaluate`. Calling it calls `q`.

    Attributes:
        value: The policy's estimated value.
        q: The fitted `q(observation, action, step=0)`, or None if the model fits none.
        influence: Derivative [K] of `value` with respect to each episode's weight.
        diagnostics: The quantities behind `warnings`.
        status: `Status` flags. They are nonzero only if a traced call failed.
        labels: The labels of the log.
        checks: The outcome of each model check that applies, by name: "step", "history",
            "function_class", "drift" and "repeat_users".
        selection: The model that was fitted, and why it was selected.
    """

    value: Float[Array, ""]
    q: QFunction | None
    influence: Float[Array, " K"]
    diagnostics: Diagnostics
    status: StatusCode
    labels: Labels = host_only(default=Labels())
    checks: dict[str, ModelCheck] = dataclasses.field(default_factory=dict)
    selection: Selection = host_only(default=Selection())

    def __call__(self, observation: PyTree, action: Array, **options: Any) -> Array:
        if self.q is None:
            raise ValueError("this model fits no Q-function. Use one such as Tabular or Linear.")
        return self.q(observation, action, **options)

    def most_influential(self, count: int = 5) -> list[tuple[Any, float]]:
        """List the episodes with the largest absolute influence on the value.

        Args:
            count: Maximum number of episodes.

        Returns:
            Pairs of an episode's label and its influence, largest first.
        """
        return rank_influences(self.influence, self.labels, count)

    @functools.cached_property
    def warnings(self) -> tuple[str, ...]:
        """Reasons to distrust the value, each with a remedy; empty if there are none."""
        return collect_warnings(self, Fit._get_warnings)

    def _get_warnings(self) -> Iterator[str]:
        standard_error = np.sqrt(np.square(self.influence, dtype=float).sum())
        yield from get_fit_warnings(self.value, standard_error, self.diagnostics)
        checks = {name: check for name, check in self.checks.items() if name != "repeat_users"}
        yield from get_check_warnings(checks)

    def table(self) -> list[Row]:
        """Return the value as a table row, or one row for each result of a batch."""
        return [{"value": float(value)} for value in np.ravel(self.value)]

    def _format_summary(self) -> list[str]:
        return [f"Value  {float(self.value):.6g}", *format_selection(self.selection)]


def evaluate(
    model: Model,
    data: Episodes,
    policy: PolicyLike,
    horizon: int | None = None,
    discount: Scalar = 1.0,
    initial: PyTree | None = None,
    weights: ArrayLike | None = None,
) -> Fit:
    """Estimate the expected return of `policy` by fitting `model` to `data`.

    It runs under `jit`, `vmap`, `scan` and `grad`.

    Args:
        model: Estimator family, such as `Tabular(num_states, num_actions)` or `Linear(features)`.
        data: Logged episodes.
        policy: Target policy: a table of probabilities [S, A], a table of actions [S], a function
            from one observation to action probabilities [A], or a type from `jaxfqe.policies`.
        horizon: Number of steps, or None to evaluate until termination. Static under `jit`.
        discount: Discount factor in [0, 1].
        initial: Initial state distribution [S], one observation, or a sample [n, ...] of them.
            None uses the first observations in the log.
        weights: Episode weights [K]. An integer weight equals that many copies of the episode.

    Returns:
        A `Fit` with the value, the Q-function, the influences and the diagnostics.

    Raises:
        TypeError: If `model` or `data` has the wrong type.
        ValueError: If a concrete input is invalid or the fit fails. Under a trace, these set
            `status` and make the value NaN instead.

    Examples:
        >>> import jaxfqe as fqe
        >>> data = fqe.Episodes.from_transitions(
        ...     episode=[0, 1, 2, 3],
        ...     observation=[0, 0, 0, 0],
        ...     action=[0, 0, 1, 1],
        ...     reward=[0.0, 1.0, 2.0, 4.0],
        ...     next_observation=[0, 0, 0, 0],
        ...     terminated=[True, True, True, True],
        ... )
        >>> float(fqe.evaluate(fqe.Tabular(1, 2), data, [[0.5, 0.5]]).value)
        1.75
    """
    task, status = build_task(data, policy, horizon, discount, initial, weights)
    request = ModelWithPolicies(model, [task.policy])
    prepared = select_model(request, task)
    prepared, ((fit, checks),) = revise_model(
        request, prepared, prepared.fit_all(task, status), task, status
    )
    q = prepared.model.fitted_q(prepared.summary, fit.parameters)
    influence = fit.influence[: data.num_episodes]
    return Fit(
        fit.value,
        q,
        influence,
        fit.diagnostics,
        fit.status,
        data.labels,
        checks,
        prepared.selection,
    )

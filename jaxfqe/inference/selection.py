"""Selecting a model, fitting it, checking it, and replacing it if a check calls for that."""

from __future__ import annotations

import dataclasses
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np

from jaxfqe._core.arrays import as_float, namespace
from jaxfqe._core.compat import is_eager
from jaxfqe._core.tracing import is_known_true
from jaxfqe._core.typing import StatusCode
from jaxfqe.inference.fitting import compute_return_range, count_events, fit_estimator
from jaxfqe.inference.warning_rules import MAX_ERROR_AMPLIFICATION
from jaxfqe.models import Estimator, FitResult, Model, ModelCheck, Selection, Task
from jaxfqe.models.checks import run_checks
from jaxfqe.models.task import can_fit_per_step
from jaxfqe.policies import Policy

# The fraction of the target's steps whose support a revision may cost, by the check that failed.
_MAX_SUPPORT_LOSS = {"step": 0.3, "history": 0.05}


class ModelWithPolicies(NamedTuple):
    """A model, and the policies that share its preprocessing."""

    model: Model
    policies: Sequence[Policy]


class CheckedFit(NamedTuple):
    fit: FitResult
    checks: dict[str, ModelCheck]


class PreparedModel(NamedTuple):
    """The estimators of one model's policies, which share a summary and their tally."""

    model: Model  # as selected
    selection: Selection
    summary: Any
    estimators: Sequence[Estimator]
    statuses: Sequence[StatusCode]

    def fit_all(
        self, task: Task, task_status: StatusCode, has_failed_step_check: bool = False
    ) -> list[CheckedFit]:
        """Fit and check the estimator of each policy."""
        fields: dict[str, Any] = {"num_events": count_events(task)}
        fields["lowest_return"], fields["highest_return"] = compute_return_range(task)
        if self.selection.model_error:
            fields["model_error"] = as_float(self.selection.model_error)
        is_per_step, fits = bool(self.model.per_step), []
        for estimator, status in zip(self.estimators, self.statuses, strict=True):
            fit = fit_estimator(estimator, task, task_status | status)
            residuals = estimator.get_residuals(task.data, fit.residuals)
            checks = {}
            # The checks need influences, which are NaN if the estimator has no derivative.
            if not is_known_true(~namespace(fit.influence).isfinite(fit.influence).all()):
                checks = run_checks(
                    task, fit.value, fit.influence, residuals, is_per_step, has_failed_step_check
                )
            diagnostics = dataclasses.replace(fit.diagnostics, **fields)
            fits.append(CheckedFit(fit._replace(diagnostics=diagnostics, residuals=None), checks))
        return fits


def select_model(request: ModelWithPolicies, task: Task) -> PreparedModel:
    """Let the model make its choices from the log, and prepare the result."""
    if not isinstance(request.model, Model):
        raise TypeError(
            f"model is a {type(request.model).__name__}, not a model such as `jaxfqe.Auto()`. "
            "`evaluate` takes (model, data, policy); `bootstrap` and `compare` take a key first."
        )
    return prepare_model(request.model.select(task, request.policies), request.policies, task)


def prepare_model(selection: Selection, policies: Sequence[Policy], task: Task) -> PreparedModel:
    """Summarize `task` once, and build the estimator of each of the `policies`."""
    model = selection.model
    assert model is not None
    summary = model.summarize(task)
    pairs = [model.prepare(dataclasses.replace(task, policy=p), summary) for p in policies]
    return PreparedModel(model, selection, summary, *zip(*pairs, strict=True))


def revise_model(
    request: ModelWithPolicies,
    prepared: PreparedModel,
    fits: list[CheckedFit],
    task: Task,
    task_status: StatusCode,
    keeps_pooling: bool = False,
) -> tuple[PreparedModel, list[CheckedFit]]:
    """Apply the model's remedy for each failed check, unless the log cannot support it.

    A trace cannot change its shapes, so there the failed checks only become warnings.
    """
    if not is_eager((prepared.estimators, [checked.checks for checked in fits])):
        return prepared, fits
    for name, max_support_loss in _MAX_SUPPORT_LOSS.items():
        if not any(name in checks and checks[name].failed for _, checks in fits):
            continue
        selection = request.model.revise(prepared.selection, name)
        if selection is None or (name == "step" and (keeps_pooling or not can_fit_per_step(task))):
            continue
        try:
            revised = prepare_model(selection, request.policies, task)
            revised_fits = revised.fit_all(task, task_status, name == "step")
        except ValueError:  # it is too large or diverges, so the failed check stays as a warning
            continue
        pairs = zip(fits, revised_fits, strict=True)
        if all(_is_reliable(new.fit, old.fit, max_support_loss) for old, new in pairs):
            prepared, fits = revised, revised_fits
    return prepared, fits


def _is_reliable(fit: FitResult, previous: FitResult, max_support_loss: float) -> bool:
    new, old = fit.diagnostics, previous.diagnostics
    is_unstable = new.growth > np.fmax(old.growth, MAX_ERROR_AMPLIFICATION)
    return not (is_unstable or new.unseen_share > old.unseen_share + max_support_loss)

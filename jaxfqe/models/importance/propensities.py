"""The source of the propensities: the log's column, once it is tested, or an estimate."""

from __future__ import annotations

from typing import Literal, NamedTuple, get_args

import jax
import numpy as np
from jaxtyping import Float

from jaxfqe._core.arrays import as_float, namespace, take
from jaxfqe._core.compat import is_concrete
from jaxfqe._core.formatting import format_list
from jaxfqe._core.tracing import is_known_true, require_concrete, stop_gradient
from jaxfqe._core.typing import Array, StatusCode
from jaxfqe._core.validation import OK, Status, require
from jaxfqe.episodes import Episodes
from jaxfqe.models.base import Selection
from jaxfqe.models.history import History
from jaxfqe.models.importance.calibration import compute_calibration
from jaxfqe.models.importance.counts import CountPolicy, fit_count_policy
from jaxfqe.models.importance.logistic import LogisticPolicy, fit_logistic_policy
from jaxfqe.models.task import Task
from jaxfqe.models.transitions import are_state_ids

type PropensitySource = Literal["auto", "logged", "treatment", "estimated"]

_MAX_Z_SCORE = 5.0  # of a column that is used
_MIN_REPAIR_Z_SCORE, _MAX_REPAIRED_Z_SCORE = 3.5, 2.5


class Propensities(NamedTuple):
    """The probability of each logged action."""

    values: Float[Array, " N"]
    estimate: CountPolicy | LogisticPolicy | None = None
    status: StatusCode = OK


def validate_source(source: PropensitySource) -> None:
    if source not in (sources := get_args(PropensitySource.__value__)):
        raise ValueError(f"propensity is {source!r}, but must be one of {format_list(sources)}.")


def select_source(task: Task, source: PropensitySource) -> tuple[PropensitySource, Selection]:
    """Resolve "auto" unless the column is traced, and describe the result to the user."""
    data = task.data
    if source == "estimated" or (source == "auto" and data.propensity is None):
        reason = (
            "The behavior policy is cross-fitted to the observation, and to the step and previous "
            "action where they predict it. This assumes that it used no unlogged information."
        )
        return "estimated", Selection(None, "estimated propensities", (reason,))
    if source != "auto" or not is_concrete(data.action, data.propensity, data.length, task.weights):
        return source, Selection()
    if not _has_action_ids(data):
        return "logged", Selection()
    action, weight = np.asarray(data.action, np.int32), np.asarray(_get_row_weights(task))
    calibration = compute_calibration(action, np.asarray(data.propensity), weight)
    if calibration.z_score > _MIN_REPAIR_Z_SCORE and action.max() == 1:
        repaired = np.asarray(_convert_treatment_probabilities(data))
        is_valid = (repaired[weight > 0] > 0).all()
        if (
            is_valid
            and compute_calibration(action, repaired, weight).z_score < _MAX_REPAIRED_Z_SCORE
        ):
            reason = (
                "The propensity column fits the log as P(action id 1), but not as the probability "
                f"of the logged action: {calibration.describe_violation()}."
            )
            return "treatment", Selection(None, "propensities read as P(treated)", (reason,))
    if calibration.z_score > _MAX_Z_SCORE:
        raise ValueError(
            "`propensity` is not the probability of the logged action: "
            f"{calibration.describe_violation()} (z = {calibration.z_score:.1f}). The column may "
            "describe another action or policy, or the rows were filtered by action. Correct it, "
            "or omit it to have the propensities estimated. To use it anyway, pass "
            '`propensity="logged"` to the model.'
        )
    return "logged", Selection()


def get_propensities(task: Task, source: PropensitySource) -> Propensities:
    """Read or estimate the propensities. Neither depends on the target policy."""
    data, (source, _) = task.data, select_source(task, source)
    if source == "estimated":
        estimate = _estimate_behavior_policy(task)
        return Propensities(estimate.propensity, estimate)
    if data.propensity is None:
        raise ValueError(
            f"propensity is {source!r}, but the log has no `propensity`. Add that column, or use "
            '`propensity="estimated"`.'
        )
    if source == "treatment":
        values = _convert_treatment_probabilities(data)
        status = require(
            (data.action.astype(np.int32) <= 1) & (values > 0) | ~data.valid,
            Status.BAD_PROBABILITIES,
            lambda row: (
                f'propensity is "treatment", but {data.format_row_location(row)} has action '
                f"{data.action[row]} with P(action 1) = {take(data.propensity, row)!s}. Use two "
                "actions, and a positive probability for the logged one."
            ),
        )
        return Propensities(values, None, status)
    if source == "logged" or not _has_action_ids(data):
        return Propensities(data.propensity)
    propensity = jax.lax.stop_gradient(data.propensity)
    calibration = compute_calibration(
        data.action.astype(np.int32), propensity, _get_row_weights(task)
    )
    status = require(calibration.z_score <= _MAX_Z_SCORE, Status.BAD_PROBABILITIES, str)
    return Propensities(data.propensity, None, status)


def _estimate_behavior_policy(task: Task) -> CountPolicy | LogisticPolicy:
    data, weight, state = task.data, _get_row_weights(task), task.data.observation
    if not _has_action_ids(data):
        raise ValueError(
            "the actions are continuous, but propensities are estimated only for action ids. "
            "Encode the actions as integers, or use a model such as Linear."
        )
    if isinstance(state, History) and not state.state.shape[1]:  # too many ids to be columns
        state = state.observation
    if are_state_ids(state):
        return fit_count_policy(data, state, weight)
    require_concrete(
        (data, weight),
        "the log has no `propensity`, and under a trace they are estimated only for state ids. "
        "Add that column, or call outside jit.",
    )
    return fit_logistic_policy(data, weight)


def _has_action_ids(data: Episodes) -> bool:
    action = data.action
    is_fractional = action.dtype.kind == "f" and is_known_true((action % 1 != 0).any())
    return action.ndim == 1 and not is_fractional


def _get_row_weights(task: Task) -> Float[Array, " N"]:
    """Return the weight of each row's episode, and 0 on padding."""
    return take(stop_gradient(task.weights), task.data.episode) * as_float(task.data.valid)


def _convert_treatment_probabilities(data: Episodes) -> Float[Array, " N"]:
    assert data.propensity is not None
    xp, is_treated = namespace(data.action, data.propensity), data.action.astype(bool)
    return xp.where(is_treated, data.propensity, 1 - data.propensity)

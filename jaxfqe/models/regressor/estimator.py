"""Fitted Q-iteration (Hao et al., Algorithm 2) on the host, as a function of episode weights."""

from __future__ import annotations

import dataclasses
from types import ModuleType
from typing import ClassVar, NamedTuple

import numpy as np
from jaxtyping import Float, Int

from jaxfqe._core.executor import CostEstimate
from jaxfqe._core.extras import import_extra
from jaxfqe._core.typing import Array
from jaxfqe.models.base import Estimator, FitResult
from jaxfqe.models.diagnostics import Diagnostics
from jaxfqe.models.regressor.regression import (
    BlockRegression,
    CandidateActions,
    DesignMatrix,
    Encoder,
    RegressorQ,
    SupervisedRegressor,
)
from jaxfqe.models.support import SupportDiagnostics
from jaxfqe.models.task import Starts

_RELATIVE_TOLERANCE = 2e-3  # on the change of the targets over the last quarter of the iterations
_MIN_CHECK_INTERVAL = 8
_MAX_AMPLIFICATION = 1e6


class RegressionData(NamedTuple):
    """The n transitions of one regression."""

    design: DesignMatrix
    reward: Float[np.ndarray, " n"]
    episode_index: Int[Array, " n"]
    next_actions: CandidateActions


class _IterationResult(NamedTuple):
    regressions: list[BlockRegression]  # by time step if `per_step`, else the final one
    data: RegressionData  # of `regressions[0]`
    next_value: Float[np.ndarray, " n"]  # in the targets of `regressions[0]`
    amplification: float  # the maximum ratio of a value to the bound that the rewards imply
    has_converged: bool

    @property
    def has_diverged(self) -> bool:
        return not self.amplification < _MAX_AMPLIFICATION  # NaN counts as divergence


@dataclasses.dataclass(frozen=True, eq=False)
class RegressorEstimator(Estimator):
    template: SupervisedRegressor
    encoder: Encoder
    datasets: list[RegressionData]  # from the last time step to the first if `per_step`, else one
    initial_actions: CandidateActions
    initial_distribution: Starts
    discount: float
    num_iterations: int
    stops_on_convergence: bool
    per_step: bool
    n_jobs: int
    support: SupportDiagnostics  # under the weights of the estimate

    compiled: ClassVar[bool] = False

    @property
    def cost(self) -> CostEstimate:
        # A batch holds only its weights.
        return CostEstimate(1, 4 * _import_joblib().effective_n_jobs(self.n_jobs))

    def solve(self, weights: Float[Array, " K"]) -> Float[Array, ""]:
        weights = np.asarray(weights, float)
        return self._compute_value(self._run_iterations(weights), weights)

    def solve_batch(self, tally: Float[Array, "B K"]) -> Float[Array, " B"]:
        joblib = _import_joblib()
        jobs = map(joblib.delayed(self.solve), np.asarray(tally))
        return np.array(joblib.Parallel(self.n_jobs)(jobs))

    def analyze(self, weights: Float[Array, " K"]) -> FitResult:
        dtype, weights = weights.dtype, np.asarray(weights, float)
        result = self._run_iterations(weights)
        value = self._compute_value(result, weights).astype(dtype)
        influence = np.full(len(weights), np.nan, dtype)  # a regressor has no derivative
        q = RegressorQ(self.encoder, tuple(result.regressions), self.per_step)
        return FitResult(value, influence, self._compute_diagnostics(result, weights), q)

    def _run_iterations(self, weights: Float[np.ndarray, " K"]) -> _IterationResult:
        regressions: list[BlockRegression] = []
        value_bound, amplification, monitor = 0.0, 0.0, _ConvergenceMonitor()
        max_reward = max(np.abs(data.reward).max(initial=0) for data in self.datasets) or 1.0
        for iteration in range(self.num_iterations):
            data = self.datasets[iteration % len(self.datasets)]
            row_weights = weights[data.episode_index]
            if not row_weights.any():
                continue  # no episode with a positive weight reaches this time step
            next_value = np.zeros(len(data.reward))
            if regressions:
                next_value = data.next_actions.compute_state_values(regressions[0])
            value_bound = max_reward + self.discount * value_bound
            amplification = float(np.maximum(amplification, abs(next_value).max() / value_bound))
            targets = data.reward + self.discount * next_value
            regression = BlockRegression(self.template, data.design, targets, row_weights)
            regressions = [regression, *regressions] if self.per_step else [regression]
            has_converged = self.stops_on_convergence and (
                monitor.has_converged(targets)
                or self.discount**iteration < _RELATIVE_TOLERANCE / 10
            )
            result = _IterationResult(regressions, data, next_value, amplification, has_converged)
            if has_converged or result.has_diverged:
                break
        return result

    def _compute_value(
        self, result: _IterationResult, weights: Float[np.ndarray, " K"]
    ) -> Float[np.ndarray, ""]:
        if result.has_diverged:
            return np.array(np.nan)
        values = self.initial_actions.compute_state_values(result.regressions[0])
        return np.asarray(self.initial_distribution.shares(weights) @ values)

    def _compute_diagnostics(
        self, result: _IterationResult, weights: Float[np.ndarray, " K"]
    ) -> Diagnostics:
        """Average over the logged observations, in place of those of the target policy."""
        if result.has_diverged:
            return Diagnostics()
        data, next_value = result.data, result.next_value
        row_weights = weights[data.episode_index]
        targets = data.reward + self.discount * next_value
        residual = targets - result.regressions[0].predict(data.design)
        deviation = next_value - np.average(next_value, weights=row_weights)
        return Diagnostics(
            **self.support.as_diagnostics(),
            bellman_residual=_compute_rms(residual, row_weights),
            value_spread=_compute_rms(deviation, row_weights),
            growth=result.amplification,
            converged=result.has_converged or not self.stops_on_convergence,
        )


class _ConvergenceMonitor:
    """Detects that the targets have stopped drifting, although each fit may add noise to them."""

    def __init__(self) -> None:
        self._iteration_count, self._next_check = 0, 1
        self._last_checked = self._previous = np.zeros(1)

    def has_converged(self, targets: Float[np.ndarray, " n"]) -> bool:
        """Record the `targets` of one more iteration, and test them at growing intervals."""
        self._iteration_count += 1
        drift, noise = targets - self._last_checked, targets - self._previous
        count, self._previous = self._iteration_count, targets
        if count < self._next_check:
            return False
        self._last_checked, self._next_check = targets, count + max(_MIN_CHECK_INTERVAL, count // 3)
        tolerance = _RELATIVE_TOLERANCE * _compute_rms(targets)
        is_within_noise = _compute_rms(drift) <= max(tolerance, 2 * _compute_rms(noise))
        return count > 1 and is_within_noise and bool(abs(drift.mean()) <= tolerance)


def _compute_rms(values: Array, weights: Array | None = None) -> float:
    return float(np.average(values**2, weights=weights) ** 0.5)


def _import_joblib() -> ModuleType:
    return import_extra("joblib", "sklearn", "refitting a Regressor in parallel")

"""Checks of a fit's assumptions, from its Bellman residuals and the importance of each transition.

If the model is right, the residuals have mean 0 in any cell of transitions that is known before
their outcomes. If they do not, the value is biased by the sum over cells of that mean times the
difference between the fitted importance of the cell and the target policy's mass on it.
"""

from __future__ import annotations

import functools
import math
from collections.abc import Iterator
from typing import NamedTuple

import numpy as np
from jaxtyping import Bool, Float, Int

from jaxfqe._core.arrays import as_array, as_float, matmul, namespace, take
from jaxfqe._core.indexing import scatter_set, segment_sum
from jaxfqe._core.tracing import stop_gradient
from jaxfqe._core.typing import Array, Scalar
from jaxfqe.episodes import Episodes
from jaxfqe.features.inputs import as_vectors
from jaxfqe.models.task import Task
from jaxfqe.models.transitions import are_state_ids

MIN_Z_SCORE = 3.0
# Unless the behavior policy drifts, the drift check's bias is negligible whatever its z-score.
MIN_DRIFT_Z_SCORE = 1.3
MIN_IMBALANCED_Z_SCORE = 2.3  # for the one partition that the importances balance worst
MIN_RELATIVE_BIAS = 0.4  # in standard errors; it lowers the coverage of a 90% interval to 0.87
MIN_ERROR_INFLATION = 0.1  # which lowers it as much

_NUM_BINS, _NUM_STEP_BINS, _NUM_STATE_BINS = 8, 256, 32
_MIN_CELL_SIZE = 10
_ROWS_PER_BIN, _MAX_COLUMN_BINS = 40, 48
_MAX_COLUMNS = 16
_MAX_SORTED_CHANGE_RATE = 0.1  # of the first action between episodes, relative to a shuffled log
_NEAR_LAGS, _FAR_LAG = 4, 40


class ModelCheck(NamedTuple):
    """The outcome of one check of the model's assumptions.

    Attributes:
        bias: Estimate of the estimate minus the true value, in the units of the value. For
            "repeat_users" it is the amount by which the standard error is too small.
        z_score: Strength of the evidence against the assumption, as a normal quantile.
        failed: Whether the evidence is significant and the bias matters beside the interval.
    """

    bias: Scalar
    z_score: Scalar
    failed: Scalar


class Residuals(NamedTuple):
    """What a fit knows about each row of its log.

    Attributes:
        residual: `reward + discount * V(next) - Q` [N].
        importance: Derivative [N] of the value with respect to the reward of one copy of the row.
        is_saturated: Whether the model can represent every function of the observation and action.
    """

    residual: Float[Array, " N"]
    importance: Float[Array, " N"]
    is_saturated: bool = False


def scatter_residuals(
    data: Episodes, row: Array, is_valid: Array, residual: Array, importance: Array
) -> Residuals:
    """Arrange arrays of one shape by their `row` of `data`. Any other row gets zeros."""
    row, is_valid, *arrays = (as_array(x).ravel() for x in (row, is_valid, residual, importance))
    size = len(data.reward)
    index = namespace(row, is_valid).where(is_valid, row, size)
    by_row = [scatter_set(np.zeros(size + 1, x.dtype), index, x)[:size] for x in arrays]
    return Residuals(by_row[0], by_row[1])


class WeightedResiduals(NamedTuple):
    """The per-row terms whose sums over a cell a check needs."""

    weight: Float[Array, " N"]
    weighted_residual: Float[Array, " N"]

    def sum_by_cell(self, cell: Int[Array, " N"], num_cells: int) -> CellSums:
        weight, total = (segment_sum(cell, values, num_cells) for values in self)
        weight_square, square = (segment_sum(cell, values**2, num_cells) for values in self)
        xp = namespace(weight, total)
        # A cell can lack a rare, large residual, so its own variance is not enough.
        pooled_variance = square.sum() / xp.maximum(weight_square.sum(), 1e-30)
        is_valid = (weight**2 >= _MIN_CELL_SIZE * weight_square) & (weight > 0)
        return CellSums(
            weight, total, xp.maximum(square, pooled_variance * weight_square), is_valid
        )


class CellSums(NamedTuple):
    weight: Float[Array, " cells"]
    total: Float[Array, " cells"]
    variance: Float[Array, " cells"]  # of `total`, if the model is right
    is_valid: Bool[Array, " cells"]

    def divide(self, numerator: Array, denominator: Array) -> Array:
        xp, is_defined = namespace(self, numerator), self.is_valid & (denominator > 0)
        return xp.where(is_defined, numerator / xp.where(is_defined, denominator, 1), 0)

    @property
    def z_score(self) -> Array:
        """The chi-squared statistic of the cells' means, as a normal quantile (Wilson-Hilferty)."""
        xp = namespace(self)
        degrees = xp.maximum(as_float(self.is_valid).sum(), 1)
        ratio = self.divide(self.total**2, self.variance).sum() / degrees
        return (xp.cbrt(ratio) - 1 + 2 / (9 * degrees)) / xp.sqrt(2 / (9 * degrees))


def measure_step_dependence(rows: WeightedResiduals, step: Int[Array, " N"]) -> tuple[Array, Array]:
    """Return the z-score of the residuals' dependence on `step`, and a bound on its bias."""
    xp, num_steps = namespace(rows, step), step.max() + 1
    sums = [
        rows.sum_by_cell(step // -(-num_steps // size), size)
        for size in (_NUM_BINS, _NUM_STEP_BINS)
    ]
    excess = xp.maximum(sums[1].total ** 2 - sums[1].variance, 0)
    return xp.maximum(*(each.z_score for each in sums)), xp.sqrt(excess).sum()


def is_sorted_by_action(data: Episodes) -> Array:
    """Return whether the episodes come in long runs of one first action, as in a sorted table."""
    action, is_valid = as_vectors(take(data.action, data.start))[:, 0], data.length > 0
    xp = namespace(action, is_valid)
    num_episodes = is_valid.sum(dtype=np.int32)
    far_index = (np.arange(len(action), dtype=np.int32) + num_episodes // 2) % num_episodes
    near, far = (
        as_float(is_valid & (action != other)).sum()
        for other in (xp.roll(action, 1), take(action, far_index))
    )
    return near < _MAX_SORTED_CHANGE_RATE * far


def run_checks(
    task: Task,
    value: Array,
    influence: Float[Array, " K"],
    residuals: Residuals | None,
    is_per_step: bool,
    has_failed_step_check: bool = False,
) -> dict[str, ModelCheck]:
    """Run the checks that apply to a fit. Without `residuals`, only the influences are checked."""
    weights, value, influence = stop_gradient((task.weights, value, influence))
    xp = namespace(influence, weights)
    standard_error = xp.sqrt((weights * influence**2).sum())
    checks = {"repeat_users": _check_repeat_users(influence * weights, standard_error)}
    if residuals is None:
        return checks
    checker = _Checker(task, residuals, is_per_step, standard_error + 1e-5 * abs(value))
    has_steps = task.data.max_length != 1
    if has_steps and not is_per_step:
        checks["step"] = checker.check_step(value)
    if has_steps and task.horizon != 1:
        is_suspected = has_failed_step_check and checker.has_declining_termination()
        checks["history"] = checker.check_history(is_suspected)
    if not residuals.is_saturated:
        checks["function_class"] = checker.check_function_class()
    checks["drift"] = checker.check_drift()
    return checks


class _Checker:
    def __init__(
        self, task: Task, residuals: Residuals, is_per_step: bool, standard_error: Array
    ) -> None:
        self.horizon, self.standard_error = task.horizon, standard_error
        data, weights, self.discount, residual, importance = stop_gradient(
            (task.data, task.weights, task.discount, residuals.residual, residuals.importance)
        )
        self.data, self.xp = data, namespace(data, weights, residual, importance, standard_error)
        xp, self.step = self.xp, namespace(data).where(data.valid, data.step, 0)
        self.episode_weight = take(weights, data.episode) * as_float(data.valid)
        self.importance = xp.where(self.episode_weight > 0, importance, 0) * self.episode_weight
        # Rows of low importance also show a defect of the model, and add precision.
        weight = self.episode_weight
        if is_per_step and task.horizon is not None:
            weight = xp.where(self.step < task.horizon, weight, 0)
        weight = abs(self.importance) + weight * _divide(abs(self.importance).sum(), weight.sum())
        self.rows = WeightedResiduals(weight, xp.where(weight > 0, weight * residual, 0))

        # The target's mass on a row arrives from the previous row, or from the initial states.
        is_first = self.step == 0
        is_reached = ~is_first
        if is_per_step and task.horizon is not None:
            is_reached &= self.step < task.horizon
        arriving = xp.where(is_reached & data.valid, xp.roll(self.importance, 1), 0)
        first_mass = xp.where(is_first, self.importance, 0)
        if task.initial is None:
            is_initial = is_first & take(data.from_start, data.episode)
            initial = xp.where(is_initial, self.episode_weight, 0)
            first_mass = xp.where(is_initial, _divide(initial, initial.sum()), first_mass)
        # A pooled fit's importances include the last step, after which no mass arrives.
        later_mass = xp.maximum(self.importance.sum() - first_mass.sum(), 0)
        self.excess = self.importance - first_mass - arriving * _divide(later_mass, arriving.sum())

    def check_history(self, is_suspected: Array | bool) -> ModelCheck:
        """If hidden types are suspected, it also fails where it cannot rule out a material bias."""
        bias, noise, z_score = self._measure_partitions(list(self._get_history_cells()))
        check = self._judge_worst(bias, _adjust_for_tests(z_score, len(bias)))
        is_noisy = noise.max() > MIN_RELATIVE_BIAS * self.standard_error
        is_open = is_suspected & is_noisy & self.xp.logical_not(check.failed)
        return ModelCheck(
            self.xp.where(is_open, bias[noise.argmax()], check.bias),
            check.z_score,
            check.failed | is_open,
        )

    def check_function_class(self) -> ModelCheck:
        xp, partitions = self.xp, list(self._get_observation_cells())
        bias, _, z_score = self._measure_partitions([(cell, size) for cell, size, _ in partitions])
        num_tests = as_float([len(partitions) * count for *_, count in partitions])
        # Confounding shows first as an imbalance, which singles out one test without any outcome.
        rows = WeightedResiduals(self.episode_weight.clip(0, 1), self.excess)
        imbalance = xp.stack([rows.sum_by_cell(cell, size).z_score for cell, size, _ in partitions])
        is_singled_out = (imbalance == imbalance.max()) & (imbalance > MIN_Z_SCORE)
        single = (
            _adjust_for_tests(z_score, num_tests / len(partitions))
            + MIN_Z_SCORE
            - MIN_IMBALANCED_Z_SCORE
        )
        return self._judge_worst(
            bias, xp.where(is_singled_out, single, _adjust_for_tests(z_score, num_tests))
        )

    def _measure_partitions(self, partitions: list[tuple[Array, int]]) -> tuple[Array, ...]:
        outcomes = (
            self._measure_bias(
                self.rows.sum_by_cell(cell, size), segment_sum(cell, self.excess, size)
            )
            for cell, size in partitions
        )
        return tuple(map(self.xp.stack, zip(*outcomes, strict=True)))

    def _judge_worst(self, bias: Array, z_score: Array) -> ModelCheck:
        """Judge the largest significant bias, or else the most significant one."""
        worst = self.xp.where(z_score > MIN_Z_SCORE, abs(bias), -1 / (1 + z_score)).argmax()
        return self._judge(bias[worst], z_score[worst], abs(bias[worst]))

    def has_declining_termination(self) -> Array:
        """Return whether termination becomes rarer with the step, as it does among hidden types."""
        step, weight = (
            as_float(self.step),
            self.episode_weight * as_float(self.step < self.step.max()),
        )
        terminated = as_float(self.data.terminated)
        step, terminated = (
            x - _divide((weight * x).sum(), weight.sum()) for x in (step, terminated)
        )
        variance = (weight * step**2).sum() * _divide((weight * terminated**2).sum(), weight.sum())
        return (weight * step * terminated).sum() < -MIN_Z_SCORE * self.xp.sqrt(variance)

    def check_drift(self) -> ModelCheck:
        """Compare the target's mass on each part of the log with that part's share of the log."""
        count = (
            self.data.episode.max() + 1
            if self.xp is np
            else self.data.is_episode.sum(dtype=np.int32)
        )
        cell = self.xp.minimum(self.data.episode // -(-count // _NUM_BINS), _NUM_BINS - 1)
        importance = segment_sum(cell, self.importance, _NUM_BINS)
        share = segment_sum(cell, self.episode_weight, _NUM_BINS)
        excess = importance - importance.sum() * _divide(share, share.sum())
        bias, _, z_score = self._measure_bias(self.rows.sum_by_cell(cell, _NUM_BINS), excess)
        check = self._judge(bias, z_score, abs(bias), MIN_DRIFT_Z_SCORE)
        return check._replace(failed=check.failed & ~is_sorted_by_action(self.data))

    def check_step(self, value: Array) -> ModelCheck:
        """Compare `value` with that of the weighted reward and termination rate of each step."""
        xp, data, weight = self.xp, self.data, abs(self.importance)
        width = -(-xp.maximum(self.step.max() + 1, self.horizon or 0) // _NUM_STEP_BINS)
        sums = [
            segment_sum(self.step // width, values, _NUM_STEP_BINS)
            for values in (
                weight,
                xp.where(weight > 0, weight * data.reward, 0),
                weight * as_float(data.terminated),
            )
        ]
        total, *sums = (xp.where(sums[0] > 0, values, values.sum()) for values in sums)
        reward, survival = (
            _divide(sums[0], total),
            self.discount * (1 - _divide(sums[1], total)).clip(0),
        )
        num_steps = as_float(xp.full(_NUM_STEP_BINS, width))
        if self.horizon is not None:
            num_steps = (self.horizon - num_steps * as_float(np.arange(_NUM_STEP_BINS))).clip(
                0, num_steps
            )
        decay = survival**num_steps
        duration = xp.where(survival < 1 - 1e-6, _divide(1 - decay, 1 - survival), num_steps)
        reached = xp.cumprod(decay)
        total = reward[0] * duration[0] + (reached[:-1] * (reward * duration)[1:]).sum()
        total += reached[-1] * value if self.horizon is None else 0
        is_known = take(data.from_start, data.episode)
        rows = WeightedResiduals(*(xp.where(is_known, values, 0) for values in self.rows))
        z_score, max_bias = measure_step_dependence(rows, self.step)
        # A pooled fit's importances differ from the target's occupancy of each step, even if it
        # is right. So the residuals limit the estimate.
        return self._judge(xp.clip(value - total, -max_bias, max_bias), z_score, max_bias)

    def _get_history_cells(self) -> Iterator[tuple[Array, int]]:
        """Partition by the previous action and observation, and by the earlier importances."""
        xp, data, is_first = self.xp, self.data, self.step == 0

        def get_previous(cell: Array, size: int) -> tuple[Array, int]:
            return xp.where(is_first, size, xp.roll(cell, 1)), size + 1

        yield get_previous(*_bin_values(data.action, data.valid))
        if are_state_ids(data.observation):
            yield get_previous(*_bin_values(data.observation, data.valid))
        else:
            yield get_previous(_bin_column(self._get_important_direction(), _NUM_BINS), _NUM_BINS)
        # The fraction of the earlier steps that resembled the target's.
        weight = abs(self.importance)
        is_typical = (weight * as_float(data.valid).sum() > weight.sum()).astype(np.int32)
        count = xp.cumsum(is_typical, dtype=np.int32) - is_typical
        count -= take(count, take(data.start, data.episode))
        yield xp.where(is_first, 5, 4 * count // xp.maximum(self.step, 1)).clip(0, 5), 6

    def _get_observation_cells(self) -> Iterator[tuple[Array, int, int]]:
        """Yield partitions of the observations, each with the number it was selected from."""
        data, xp = self.data, self.xp
        size = min(max(len(data.reward) // _ROWS_PER_BIN, _NUM_BINS), _MAX_COLUMN_BINS)
        if are_state_ids(data.observation):
            yield *_bin_values(data.observation, data.valid), 1
            return
        columns = self.columns
        yield from ((_bin_column(column, size), size, 1) for column in columns.T)
        if (num_columns := columns.shape[1]) == 1:
            return
        yield _bin_column(self._get_important_direction(), size), size, 1
        signs = xp.sign(columns)
        products = abs(_multiply(signs.T * self.rows.weighted_residual[None], signs))
        best = xp.triu(products, 1).argmax()
        first, second = (
            _bin_column(take(columns.T, index), 2)
            for index in (best // num_columns, best % num_columns)
        )
        yield 2 * first + second, 4, math.comb(num_columns, 2)

    @functools.cached_property
    def columns(self) -> Float[Array, "N p"]:
        """Some of the observation's columns, standardized."""
        columns = as_vectors(self.data.observation)
        return _standardize(columns[:, :: -(-columns.shape[1] // _MAX_COLUMNS)], self.data.valid)

    def _get_important_direction(self) -> Float[Array, " N"]:
        """Project the observations on the direction that predicts the target's kind of action."""
        weight, is_valid = abs(self.importance), self.data.valid
        is_important = as_float(weight * as_float(is_valid).sum() > weight.sum() / 4)
        projection = _multiply(self.columns, _multiply(is_important, self.columns))
        return _standardize(projection[:, None], is_valid)[:, 0]

    def _measure_bias(self, sums: CellSums, excess: Array) -> tuple[Array, Array, Array]:
        """Return the bias, its standard error, and the z-score of the residuals' structure."""
        rate = sums.divide(excess, sums.weight)
        bias, noise = (rate * sums.total).sum(), self.xp.sqrt((rate**2 * sums.variance).sum())
        return (
            bias,
            noise,
            self.xp.maximum(self.xp.maximum(sums.z_score, 0), _divide(abs(bias), noise)),
        )

    def _judge(
        self, bias: Array, z_score: Array, size: Array, min_z_score: float = MIN_Z_SCORE
    ) -> ModelCheck:
        is_failed = (z_score > min_z_score) & (size > MIN_RELATIVE_BIAS * self.standard_error)
        return ModelCheck(as_float(bias), as_float(z_score), is_failed)


def _check_repeat_users(influence: Float[Array, " K"], standard_error: Array) -> ModelCheck:
    """Test whether adjacent episodes have more similar influences than distant ones.

    The distant ones cancel a trend, such as that of a log that is sorted by outcome.
    """
    xp = namespace(influence, standard_error)
    scaled = _divide(influence, standard_error)
    shifted = [
        xp.roll(scaled, lag) - xp.roll(scaled, lag + _FAR_LAG) for lag in range(1, _NEAR_LAGS + 1)
    ]
    products = scaled * shifted[0]
    z_score = _divide(products.sum(), xp.sqrt((products**2).sum()))
    inflation = xp.sqrt(xp.maximum(1 + 2 * (scaled * sum(shifted)).sum(), 1)) - 1
    is_failed = (z_score > MIN_Z_SCORE) & (inflation > MIN_ERROR_INFLATION)
    return ModelCheck(as_float(inflation * standard_error), as_float(z_score), is_failed)


def _adjust_for_tests(z_score: Array, num_tests: Scalar) -> Array:
    """Approximate Bonferroni's correction on the scale of z-scores."""
    xp = namespace(z_score)
    return xp.sqrt(xp.maximum(z_score**2 - 2 * np.log(as_float(num_tests)), 0))


def _bin_values(values: Array, is_valid: Bool[Array, " N"]) -> tuple[Int[Array, " N"], int]:
    """Bin ids, or the first column of other `values`, and return the number of bins too."""
    if are_state_ids(values):
        return values.astype(np.int32) % _NUM_STATE_BINS, _NUM_STATE_BINS
    return _bin_column(
        _standardize(as_vectors(values)[:, :1], is_valid)[:, 0], _NUM_BINS
    ), _NUM_BINS


def _bin_column(standardized: Float[Array, " N"], num_bins: int) -> Int[Array, " N"]:
    # This sigmoid is close to the normal distribution function, and needs no sort.
    quantile = 0.5 + 0.5 * namespace(standardized).tanh(0.85 * standardized)
    return (quantile * num_bins).astype(np.int32).clip(0, num_bins - 1)


def _standardize(columns: Float[Array, "N p"], is_valid: Bool[Array, " N"]) -> Float[Array, "N p"]:
    xp, share = namespace(columns, is_valid), as_float(is_valid) / as_float(is_valid).sum()
    columns = xp.where(is_valid[:, None], columns - columns[:1], 0)
    columns = xp.where(is_valid[:, None], columns - _multiply(share, columns)[None], 0)
    return columns * _divide(1, xp.sqrt(_multiply(share, columns**2)))[None]


def _multiply(left: Array, right: Array) -> Array:
    return left @ right if namespace(left, right) is np else matmul(left, right)


def _divide(numerator: Scalar, denominator: Array) -> Array:
    """`safe_divide` that leaves concrete values on the host."""
    xp, is_defined = namespace(numerator, denominator), denominator != 0
    return xp.where(is_defined, numerator / xp.where(is_defined, denominator, 1), 0)

"""Candidate terms, from cheap scans for thresholds, products and oblique boundaries."""

from __future__ import annotations

import itertools
from collections.abc import Iterator, Sequence
from typing import NamedTuple

import numpy as np
from jaxtyping import Bool, Float, Int

from jaxfqe.models.auto.design import invert_gram
from jaxfqe.models.auto.terms import Factor, Shape, Term, make_linear_factor

MIN_ROWS_PER_TERM = 15
_NUM_BINS = 256
_MAX_SCANNED_COLUMNS = 16
_NUM_SCAN_CANDIDATES, _NUM_PAIRS, _NUM_GAUSSIANS = 8, 2, 8
_SHARPNESS_SCHEDULE = (2.0, 5.0, 12.0, 30.0)  # of a sigmoid, per standard deviation
_GAUSSIAN_GRIDS = (4, 8, 16, 32)  # cells per column


class Axis(NamedTuple):
    """A projection of the inputs, binned by quantile."""

    factor: Factor  # linear
    bin_index: Int[np.ndarray, " N"]
    threshold: Float[np.ndarray, " bins"]  # the lower edge of each bin
    center: Float[np.ndarray, " bins"]


class Signal(NamedTuple):
    """A vector that the terms of one action could explain."""

    values: Float[np.ndarray, " N"]
    is_active: Bool[np.ndarray, " N"]
    action: int


def build_axis(factor: Factor, inputs: np.ndarray) -> Axis:
    values = factor.evaluate(inputs)
    ordered = np.sort(values)
    edges = np.unique(ordered[np.arange(_NUM_BINS) * len(values) // _NUM_BINS])
    bin_index = np.searchsorted(edges, values, "right") - 1
    # Halfway to the next lower value, a threshold does not depend on rounding.
    below = ordered[np.maximum(np.searchsorted(ordered, edges) - 1, 0)]
    threshold = np.resize((edges + below) / 2, _NUM_BINS)
    counts = np.bincount(bin_index, minlength=_NUM_BINS)
    center = np.bincount(bin_index, values, _NUM_BINS) / np.maximum(counts, 1)
    return Axis(factor, bin_index, threshold, center)


def propose_terms(
    signal: Signal, axes: Sequence[Axis], parents: Sequence[Factor], inputs: np.ndarray
) -> Iterator[Term]:
    """Yield the terms along `axes` that best explain `signal`, alone or times one of `parents`."""
    if not axes:
        return
    scores, factors = _scan_thresholds(signal, axes, [Factor()], inputs)
    axes = [axes[i] for i in np.argsort(-scores.max((0, 2)))[:_MAX_SCANNED_COLUMNS]]
    yield from _get_best_terms(scores, factors, [Factor()], signal.action)
    if parents:
        scores, factors = _scan_thresholds(signal, axes, parents, inputs)
        yield from _get_best_terms(scores, factors, parents, signal.action)
    for first, second in _screen_pairs(signal, axes):
        yield Term(first.factor, second.factor, signal.action)
        if first is not second:
            yield from _propose_quadrants(signal, first, second, inputs)
            yield from _propose_gaussians(signal, first, second)


def _scan_thresholds(
    signal: Signal, axes: Sequence[Axis], parents: Sequence[Factor], inputs: np.ndarray
) -> tuple[Float[np.ndarray, "parents axes 2"], np.ndarray]:
    """Find the best step and the best hinge along each axis, beyond a linear trend.

    Returns:
        The sum of squares that each explains, and its `Factor`.
    """
    sums = np.zeros((2, len(parents), len(axes), _NUM_BINS))
    for parent_index, parent in enumerate(parents):
        weight = parent.evaluate(inputs) * signal.is_active
        for moment, values in enumerate((weight * signal.values, weight * weight)):
            sums[moment, parent_index] = [np.bincount(a.bin_index, values, _NUM_BINS) for a in axes]
    total, count = sums
    center, threshold = (
        np.array([getattr(a, name) for a in axes]) for name in ("center", "threshold")
    )

    def sum_above(values: np.ndarray) -> np.ndarray:
        return np.cumsum(values[..., ::-1], -1)[..., ::-1]

    size = np.maximum(count.sum(-1, keepdims=True), 1e-9)
    mean = (count * center).sum(-1, keepdims=True) / size
    x, knot = center - mean, threshold - mean
    n0, n1, n2, s0, s1 = map(sum_above, (count, count * x, count * x * x, total, total * x))
    spread = np.maximum(n2[..., :1], 1e-9)
    # For a step and a hinge: the products with the signal, with itself, with 1 and with x.
    with_signal = np.stack([s0, s1 - knot * s0], -2)
    with_self = np.stack([n0, n2 - 2 * knot * n1 + knot**2 * n0], -2)
    with_one, with_x = np.stack([n0, n1 - knot * n0], -2), np.stack([n1, n2 - knot * n1], -2)
    size, spread = size[..., None], spread[..., None]
    with_signal -= with_one * s0[..., None, :1] / size + with_x * s1[..., None, :1] / spread
    norm = with_self - with_one**2 / size - with_x**2 / spread
    is_supported = np.minimum(n0, n0[..., :1] - n0)[..., None, :] >= MIN_ROWS_PER_TERM
    is_supported = is_supported & (norm > 1e-6 * with_self)
    scores = np.where(is_supported, with_signal**2 / np.where(is_supported, norm, 1), 0)
    factors = np.empty(scores.shape[:-1], object)
    for index, best in np.ndenumerate(scores.argmax(-1)):
        axis, shape = axes[index[1]], (Shape.STEP, Shape.HINGE)[index[2]]
        factors[index] = axis.factor._replace(shape=shape, offset=float(axis.threshold[best]))
    return scores.max(-1), factors


def _get_best_terms(
    scores: np.ndarray, factors: np.ndarray, parents: Sequence[Factor], action: int
) -> Iterator[Term]:
    for flat_index in np.argsort(-scores, None)[:_NUM_SCAN_CANDIDATES]:
        index = np.unravel_index(flat_index, scores.shape)
        factor, parent = factors[index], parents[index[0]]
        if scores[index] > 0:
            yield Term(factor, parent, action)
            if parent.columns:  # without the parent itself, the two sides span different functions
                yield Term(factor.reflect(), parent, action)


def _screen_pairs(signal: Signal, axes: Sequence[Axis]) -> list[tuple[Axis, Axis]]:
    """Return the best square, and the pairs of axes whose values or signs interact most."""
    rows = np.flatnonzero(signal.is_active)
    values = np.array([axis.center[axis.bin_index[rows]] for axis in axes], np.float32)
    scores = np.zeros((len(axes), len(axes)))
    for basis in (values, np.sign(values)):
        basis = basis - basis.mean(1, keepdims=True)
        products = (basis * signal.values[rows].astype(np.float32)) @ basis.T
        scores = np.maximum(scores, products**2 / np.maximum(basis**2 @ basis.T**2, 1e-9))
    pairs = sorted(itertools.combinations(range(len(axes)), 2), key=lambda pair: -scores[pair])
    square = int(np.diag(scores).argmax())
    return [(axes[i], axes[j]) for i, j in [(square, square), *pairs[:_NUM_PAIRS]]]


def _propose_quadrants(
    signal: Signal, first: Axis, second: Axis, inputs: np.ndarray
) -> Iterator[Term]:
    """Yield products of two steps, whose thresholds are optimized in turn."""
    steps = [axis.factor._replace(shape=Shape.STEP) for axis in (first, second)]
    for index in (1, 0, 1):
        other, axis = steps[1 - index], (first, second)[index]
        scores, factors = _scan_thresholds(signal, [axis], [other, other.reflect()], inputs)
        if scores[:, 0, 0].max() > 0:
            steps[index] = factors[scores[:, 0, 0].argmax(), 0, 0]
    sides = ((step, step.reflect()) for step in steps)
    yield from (Term(*pair, signal.action) for pair in itertools.product(*sides))


def _propose_gaussians(signal: Signal, first: Axis, second: Axis) -> Iterator[Term]:
    """Yield local terms over the cells of several grids in which `signal` has the largest sums."""
    rows = np.flatnonzero(signal.is_active)
    values = np.array([axis.center[axis.bin_index[rows]] for axis in (first, second)])
    low, span = values.min(1), np.ptp(values, axis=1)
    if min(np.count_nonzero(first.center), np.count_nonzero(second.center)) < _GAUSSIAN_GRIDS[1]:
        return
    scored: list[tuple[float, Term]] = []
    for size in _GAUSSIAN_GRIDS:
        width = np.maximum(span, 1e-9) / size
        first_cell, second_cell = np.minimum((values - low[:, None]) // width[:, None], size - 1)
        cell = (first_cell * size + second_cell).astype(int)
        count, total = np.bincount(cell), np.bincount(cell, signal.values[rows])
        score = total**2 / np.maximum(count, 1) * (count >= MIN_ROWS_PER_TERM)
        for best in np.argsort(-score)[: _NUM_GAUSSIANS // 2]:
            center = low + width * (np.array(divmod(best, size)) + 0.5)
            factors = (
                Factor(Shape.GAUSSIAN, f.columns, tuple(2 * w / s for w in f.weights), 2 * c / s)
                for f, c, s in zip((first.factor, second.factor), center, width, strict=True)
            )
            scored.append((score[best], Term(*factors, action=signal.action)))
    yield from (term for score, term in sorted(scored, reverse=True)[:_NUM_GAUSSIANS] if score > 0)


def fit_boundaries(
    outcome: Float[np.ndarray, " N"], inputs: np.ndarray, columns: Sequence[int]
) -> list[Factor]:
    """Fit sigmoids of increasing sharpness to `outcome`, along one direction of the `columns`.

    The result is empty unless `outcome` has a linear trend in at least two of them.
    """
    x = np.column_stack([inputs[:, columns], -np.ones(len(inputs))])
    inverse = invert_gram(x.T @ x)
    slope = inverse @ (outcome @ x)
    residual = outcome - x @ slope
    z_squared = slope**2 / np.maximum(np.diag(inverse) * residual.var(), 1e-30)
    is_used = np.append(z_squared[:-1] > 2 * np.log(len(columns)) + 2, True)
    if is_used.sum() < 3:
        return []
    x, columns = x[:, is_used], np.array(columns)[is_used[:-1]].tolist()
    direction, factors = np.append(slope[is_used][:-1], 0), []
    for sharpness in _SHARPNESS_SCHEDULE:
        for _ in range(4):  # Gauss-Newton steps, with a free linear trend
            direction /= (x[:, :-1] @ direction[:-1]).std()
            sigmoid = 0.5 + 0.5 * np.tanh(x @ direction * (sharpness / 2))
            jacobian = x * (sharpness * sigmoid * (1 - sigmoid))[:, None]
            jacobian[:, abs(direction[:-1]).argmax()] = 0  # it fixes the sharpness
            design = np.column_stack([sigmoid, jacobian, x])
            solution = invert_gram(design.T @ design) @ (outcome @ design)
            update = solution[1 : 1 + len(direction)] / (solution[0] or 1)
            direction += update / max(1, sharpness * np.linalg.norm(update))
        *weights, offset = (sharpness * direction / (x[:, :-1] @ direction[:-1]).std()).tolist()
        factors.append(Factor(Shape.SIGMOID, tuple(columns), tuple(weights), offset))
    return factors


def build_column_axes(inputs: np.ndarray, columns: Sequence[int]) -> list[Axis]:
    return [build_axis(make_linear_factor(column), inputs) for column in columns]

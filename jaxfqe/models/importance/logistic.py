"""The behavior policy at any observations, estimated by logistic regressions on selected terms."""

from __future__ import annotations

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
from jaxtyping import Bool, Float, Int

from jaxfqe._core.arrays import as_float, namespace, take
from jaxfqe._core.typing import Array
from jaxfqe.episodes import Episodes
from jaxfqe.features.inputs import as_vectors
from jaxfqe.models.auto.candidates import (
    MIN_ROWS_PER_TERM,
    Signal,
    build_axis,
    build_column_axes,
    fit_boundaries,
    propose_terms,
)
from jaxfqe.models.auto.design import fit_scaling
from jaxfqe.models.auto.terms import ALL_ACTIONS, Factor, Shape, Term, make_linear_factor
from jaxfqe.models.history import MAX_ONE_HOT_SIZE, encode_one_hot

_NUM_FOLDS = 10
_MAX_FIT_ROWS, _MAX_COLUMNS, _MAX_TERMS = 20_000, 128, 32
_MAX_ITERATIONS, _TOLERANCE = 30, 1e-3
_RIDGE = 0.05  # it keeps the coefficients finite where the actions are separable
_NUM_PARENTS = 2
_MIN_SUPPORT_RATIO = 2  # of a supported action's probability to the truncation level
# A spurious term costs little, and a missing one leaves confounding, so these are low.
_MIN_LINEAR_Z_SQUARED, _MIN_Z_SQUARED = 4.0, 10.0


class LogisticPolicy(NamedTuple):
    """The cross-fitted probabilities of the A logged actions."""

    propensity: Float[Array, " N"]
    actions: Int[np.ndarray, " A"]  # sorted
    is_supported: Bool[np.ndarray, "N A"]

    def mark_unsupported(self, candidates: Int[Array, "N m"]) -> Array:
        """Return a mask [N, m] of the actions that the behavior policy all but never takes."""
        xp, candidates = namespace(candidates), candidates.astype(np.int32)
        index = xp.searchsorted(self.actions, candidates).clip(max=len(self.actions) - 1)
        is_supported = xp.take_along_axis(self.is_supported, index, 1)
        return ~is_supported | (take(self.actions, index) != candidates)


def fit_logistic_policy(data: Episodes, weight: Float[Array, " N"]) -> LogisticPolicy:
    """Fit each action against the rarer ones, which makes the probabilities sum to 1."""
    actions, label = np.unique(np.asarray(data.action, np.int32), return_inverse=True)
    inputs, rng = _build_inputs(data, label, len(actions)), np.random.default_rng(0)
    rows = rng.permutation(np.flatnonzero(weight))
    weight = np.asarray(weight, float) / weight[rows].mean()
    fold = (rng.permutation(data.num_episodes) % _NUM_FOLDS)[data.episode]
    frequency = np.bincount(label, weight) / weight.sum()
    # Truncation bounds the weights, and its bias vanishes faster than the noise.
    floor = frequency * min(10 / (len(rows) ** 0.5 * np.log(len(rows) + 1)), 0.25)

    propensity, remainder = np.ones((2, len(label)))
    is_supported = np.zeros((len(label), len(actions)), bool)
    for index in np.argsort(-frequency, kind="stable")[: np.count_nonzero(frequency)]:
        outcome, probability = label == index, remainder
        if not outcome[rows].all():
            sample = rows[:_MAX_FIT_ROWS]
            probability = remainder * _predict_held_out(inputs, outcome, weight, fold, sample)
        propensity[outcome] = probability[outcome].clip(floor[index], 1)
        is_supported[:, index] = probability >= _MIN_SUPPORT_RATIO * floor[index]
        rows, remainder = rows[~outcome[rows]], remainder - probability
    return LogisticPolicy(as_float(propensity), actions, is_supported)


def _build_inputs(data: Episodes, label: np.ndarray, num_actions: int) -> Float[np.ndarray, "N p"]:
    columns = [data.observation, data.step]
    if data.max_length != 1:
        previous_action = np.where(data.step > 0, np.roll(label, 1), -1)
        columns.append(encode_one_hot(previous_action, min(num_actions, MAX_ONE_HOT_SIZE)))
    inputs = np.asarray(as_vectors(columns))
    return np.asfortranarray(fit_scaling(inputs)(inputs))


def _predict_held_out(
    inputs: np.ndarray, outcome: np.ndarray, weight: np.ndarray, fold: np.ndarray, rows: np.ndarray
) -> Float[np.ndarray, " N"]:
    """Select terms on `rows`, and predict each fold with the coefficients of the other folds."""
    terms = _select_terms(np.asfortranarray(inputs[rows]), outcome[rows], weight[rows])
    features = _evaluate_terms(terms, inputs)
    sample, start = (features[rows], outcome[rows]), np.zeros(len(terms))
    start, prediction = _fit_coefficients(*sample, weight[rows], start), np.empty(len(fold))
    for index in np.unique(fold):
        coefficients = _fit_coefficients(*sample, weight[rows] * (fold[rows] != index), start)
        prediction[fold == index] = _compute_sigmoid(features[fold == index] @ coefficients)
    return prediction


def _select_terms(inputs: np.ndarray, outcome: np.ndarray, weight: np.ndarray) -> list[Term]:
    """Add the candidate with the best score test, until none is significant."""
    terms, coefficients = [Term()], np.zeros(1)
    trend = abs((outcome - outcome.mean()) @ inputs)
    columns = [c for c in np.argsort(-trend).tolist() if np.ptp(inputs[:, c])][:_MAX_COLUMNS]
    if not columns:
        return terms
    axes = build_column_axes(inputs, columns)
    continuous = [axis.factor.columns[0] for axis in axes if np.count_nonzero(axis.center) > 2]
    boundaries = fit_boundaries(1.0 * outcome, inputs, continuous) if len(continuous) > 1 else []
    if boundaries:
        axes.append(build_axis(boundaries[-1]._replace(shape=Shape.LINEAR), inputs))
    linear_terms = [Term(make_linear_factor(column)) for column in columns]
    threshold = _MIN_Z_SQUARED + 2 * np.log(len(columns))
    minority_count = min(outcome.sum(), (~outcome).sum())
    while len(terms) < min(_MAX_TERMS, 1 + 3 * minority_count // MIN_ROWS_PER_TERM):
        features = _evaluate_terms(terms, inputs)
        coefficients = _fit_coefficients(features, outcome, weight, coefficients)
        probability = _compute_sigmoid(features @ coefficients)
        signal = Signal(weight * (outcome - probability), np.ones(len(outcome), bool), ALL_ACTIONS)
        proposals = dict.fromkeys(propose_terms(signal, axes, _get_parents(terms), inputs))
        candidates = [*linear_terms, *map(Term, boundaries), *proposals]
        z_squared = _compute_score_tests(
            _evaluate_terms(candidates, inputs),
            features,
            signal.values,
            weight**2 * probability * (1 - probability),
        )
        z_squared[: len(linear_terms)] += threshold - _MIN_LINEAR_Z_SQUARED
        if z_squared.max() < threshold:
            break
        terms.append(candidates[z_squared.argmax()])
        coefficients = np.append(coefficients, 0)
    return terms


def _get_parents(terms: Sequence[Term]) -> list[Factor]:
    """Return both sides of the latest thresholds, with which new terms may interact."""
    steps = [f for term in terms for f in (term.first, term.second) if f.shape == Shape.STEP]
    return [side for step in steps[-_NUM_PARENTS:] for side in (step, step.reflect())]


def _compute_score_tests(
    candidates: Float[np.ndarray, "n c"],
    features: Float[np.ndarray, "n d"],
    residual: Float[np.ndarray, " n"],
    variance: Float[np.ndarray, " n"],
) -> Float[np.ndarray, " c"]:
    weighted = features.T * variance
    gram = weighted @ features + 1e-6 * np.eye(features.shape[1])
    candidates = candidates - features @ np.linalg.solve(gram, weighted @ candidates)
    return (residual @ candidates) ** 2 / (variance @ candidates**2 + 1)


def _fit_coefficients(
    features: np.ndarray, outcome: np.ndarray, weight: np.ndarray, coefficients: np.ndarray
) -> Float[np.ndarray, " d"]:
    """Run Newton's method from `coefficients`, with steps that change a typical logit by 1."""
    for _ in range(_MAX_ITERATIONS):
        probability = _compute_sigmoid(features @ coefficients)
        variance = weight * probability * (1 - probability)
        gradient = (weight * (outcome - probability)) @ features - _RIDGE * coefficients
        hessian = (features.T * variance) @ features + _RIDGE * np.eye(len(gradient))
        update = np.linalg.solve(hessian, gradient)
        decrement = update @ gradient
        coefficients = coefficients + update / max(1, (decrement / (variance.sum() + 1)) ** 0.5)
        if decrement < _TOLERANCE:
            break
    return coefficients


def _evaluate_terms(terms: Sequence[Term], inputs: np.ndarray) -> Float[np.ndarray, "n d"]:
    return np.array([term.evaluate(inputs) for term in terms], float).T


def _compute_sigmoid(logits: np.ndarray) -> np.ndarray:
    return 0.5 + 0.5 * np.tanh(logits / 2)

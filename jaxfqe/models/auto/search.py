"""Forward selection of terms by the two factors of the bias of FQE.

The bias is the sum over the log of (true importance - fitted importance) x Bellman residual. So a
term is added if it predicts the residual, or if the fitted importances leave it imbalanced between
the log and the target policy (double selection).
"""

from __future__ import annotations

import functools
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
from jaxtyping import Float

from jaxfqe.models.auto.candidates import (
    MIN_ROWS_PER_TERM,
    Signal,
    build_axis,
    build_column_axes,
    fit_boundaries,
    propose_terms,
)
from jaxfqe.models.auto.design import Design, HostFit, fit_terms, invert_gram
from jaxfqe.models.auto.terms import ALL_ACTIONS, Factor, Shape, Term

_MAX_ROUNDS = 20
_MAX_SEPARATE_ACTIONS = 3
_NUM_PARENTS = 6
_MAX_LINEAR_CANDIDATES = 160
_MIN_Z_SQUARED = 15.0  # about the 99th percentile of the best of all candidates along one column
_BALANCING_BONUS = 9.0  # selecting by imbalance reads no outcome, so a false positive adds no bias
_MIN_VARIANCE_GAIN = 0.01  # a term that adds less variance cannot remove much bias
_MAX_BALANCING_GAIN = 1.25  # in the standard error, from all balancing terms but the first


class SearchResult(NamedTuple):
    """A fit, and why its terms were added."""

    fit: HostFit
    predictive_terms: tuple[Term, ...] = ()
    balancing_terms: tuple[Term, ...] = ()
    is_complete: bool = True  # false if significant terms remain


def select_separate_actions(design: Design) -> list[int]:
    """Return the actions that get terms of their own: the target's most frequent ones."""
    if (design.num_actions or 1) == 1:
        return []
    mass = design.next_target.probability.sum(0) + design.initial_mass.sum(0)
    mass = mass if mass.any() else design.initial_probability @ design.initial_target.probability
    is_eligible = np.bincount(design.action, minlength=len(mass)) >= 4 * MIN_ROWS_PER_TERM
    actions = [a for a in np.argsort(-mass).tolist() if mass[a] > 0 and is_eligible[a]]
    return actions[:_MAX_SEPARATE_ACTIONS]


class TermSearch:
    """A search among the terms of `columns`. Those of `balanced` may also be added to balance."""

    def __init__(self, design: Design, columns: Sequence[int], balanced: Sequence[int]) -> None:
        self.design, self.balanced = design, set(balanced)
        self.axes = build_column_axes(design.inputs, columns)
        self.threshold = _MIN_Z_SQUARED + 2 * np.log(max(len(columns), 1))
        self.actions = select_separate_actions(design)
        self.boundaries = list(design.boundaries)
        # Of two actions, one determines the other.
        outcomes = [design.action == a for a in self.actions[: (design.num_actions or 1) - 1]] + [
            design.reward
        ]
        continuous = [a.factor.columns[0] for a in self.axes if np.count_nonzero(a.center) > 2]
        continuous = [column for column in continuous if column in self.balanced]
        for outcome in outcomes if len(continuous) > 1 else ():
            if sigmoids := fit_boundaries(outcome.astype(float), design.inputs, continuous):
                self.boundaries += sigmoids
                weights = np.array(sigmoids[-1].weights) / np.linalg.norm(sigmoids[-1].weights)
                direction = Factor(Shape.LINEAR, sigmoids[-1].columns, tuple(weights.tolist()), 0)
                self.axes.append(build_axis(direction, design.inputs))

    def run(self, start: SearchResult, max_terms: int) -> SearchResult:
        """Add terms to `start` until none is significant, or the fit has `max_terms`."""
        result = stable_result = start
        gain = 1.0
        for round_index in range(_MAX_ROUNDS):
            fit, predictive, balancing, _ = result
            if (limit := min(max_terms - len(fit.terms), max(4, len(fit.terms) // 2))) <= 0:
                break
            imbalance = self._compute_imbalance(fit) if gain < _MAX_BALANCING_GAIN else None
            candidates = self._propose(fit, imbalance, round_index)
            new_predictive, new_balancing, gain = self._select(
                fit, candidates, imbalance, limit, gain
            )
            if not new_predictive + new_balancing:
                return stable_result._replace(is_complete=stable_result is result)
            fit = fit_terms(
                self.design, [*fit.terms, *new_predictive, *new_balancing], fit.per_step
            )
            result = SearchResult(fit, (*predictive, *new_predictive), (*balancing, *new_balancing))
            stable_result = result if fit.is_stable else stable_result
        return stable_result._replace(is_complete=False)

    def _compute_imbalance(self, fit: HostFit) -> Float[np.ndarray, "N A"] | None:
        """Return the target's mass on each row's state and each action, minus the fitted mass."""
        design = self.design
        if not (self.actions and self.balanced):
            return None
        is_continued = design.previous_row >= 0
        is_continued &= design.step < design.horizon if fit.per_step and design.horizon else True
        arriving = (fit.importance[:, None] * design.next_target.probability)[design.previous_row]
        arriving *= is_continued[:, None]
        has_source = is_continued | design.initial_mass.any(1)
        # A pooled fit's importances include the last step, after which no mass arrives.
        later_mass = fit.importance[has_source].sum() - design.initial_mass.sum()
        imbalance = design.initial_mass + arriving * (max(later_mass, 0) / (arriving.sum() or 1))
        imbalance[np.arange(len(imbalance)), design.action] -= fit.importance * has_source
        return imbalance

    def _propose(self, fit: HostFit, imbalance: np.ndarray | None, round_index: int) -> list[Term]:
        design, all_rows = self.design, np.ones(len(fit.residual), bool)
        factors = [f for term in fit.terms for f in (term.first, term.second) if f.columns]
        factors = [f for f in dict.fromkeys(factors) if f.shape in (Shape.STEP, Shape.HINGE)]
        order = np.random.default_rng(round_index).permutation(len(factors))
        parents = [
            side for i in order[: _NUM_PARENTS // 2] for side in (factors[i], factors[i].reflect())
        ]
        terms = []
        for action in (ALL_ACTIONS, *self.actions):
            signal = Signal(fit.residual, all_rows & design.get_action_mask(action), action)
            terms += propose_terms(signal, self.axes, parents, design.inputs)
            terms += [Term(boundary, action=action) for boundary in self.boundaries]
        axes = [axis for axis in self.axes if self.balanced.issuperset(axis.factor.columns)]
        if imbalance is not None:
            for action in self.actions:
                signal = Signal(imbalance[:, action], all_rows, action)
                terms += propose_terms(signal, axes, (), design.inputs)
        terms += [
            Term(a.factor, action=action)
            for a in self.axes[:_MAX_LINEAR_CANDIDATES]
            for action in (ALL_ACTIONS, *self.actions)
        ]
        known = set(fit.terms)
        return [term for term in dict.fromkeys(terms) if term not in known]

    def _select(
        self,
        fit: HostFit,
        candidates: list[Term],
        imbalance: np.ndarray | None,
        limit: int,
        gain: float,
    ) -> tuple[list[Term], list[Term], float]:
        """Select up to `limit` candidates by orthogonal least squares.

        Returns:
            The predictive terms, the balancing terms, and `gain` times the factor by which the
            latter raise the standard error.
        """
        design, selected = self.design, ([], [])
        if not candidates:
            return *selected, gain
        # In an orthonormal basis of the fit's terms, float32 suffices.
        features = design.get_features(fit.terms)[0]
        whitening = np.linalg.cholesky(invert_gram(features.T @ features))
        basis = (features @ whitening).astype(np.float32)
        columns, imbalances = self._evaluate_terms(candidates, imbalance)
        squares = columns * columns
        raw_norm = squares.sum(1)
        # Kish's effective number of rows behind each candidate.
        is_eligible = raw_norm**2 >= MIN_ROWS_PER_TERM * np.einsum("jn,jn->j", squares, squares)
        projection = columns @ basis
        columns -= projection @ basis.T
        if imbalance is not None:
            imbalances -= projection @ (self._evaluate_terms(fit.terms, imbalance)[1] @ whitening)
        gram = (columns @ columns.T).astype(float)
        # Rescaling keeps the squares within the range of float32.
        residual = fit.residual / np.sqrt(
            np.mean(fit.residual**2 + 1e-12 * design.reward**2) + 1e-300
        )
        scale = max(fit.noise_gain, 1e-300)
        scores = np.stack([columns @ residual.astype(np.float32), imbalances / scale])
        noise = (np.stack([residual, fit.importance / scale]) ** 2).astype(np.float32)
        np.multiply(columns, columns, squares)
        variances = noise @ squares.T / np.maximum(np.diag(gram), 1e-30)
        variances = np.maximum(variances, [[1], [1 / len(residual)]])
        penalty = np.array([2 * max(len(term.columns) - 2, 0) for term in candidates])
        is_balanced = np.array([self.balanced.issuperset(term.columns) for term in candidates])
        variance = 1.0
        for _ in range(limit):
            norm = np.diag(gram)
            is_eligible &= norm > 1e-4 * raw_norm
            gains = np.where(is_eligible, scores**2 / np.where(is_eligible, norm, 1), 0)
            z_squared = gains / variances - penalty
            new_gain = gain * np.sqrt(1 + gains[1] / variance)
            is_affordable = (new_gain <= _MAX_BALANCING_GAIN) | (gain == 1)
            z_squared[1] *= is_balanced & is_affordable & (gains[1] > _MIN_VARIANCE_GAIN * variance)
            z_squared[1] += _BALANCING_BONUS * (z_squared[1] > 0)
            # Of the significant predictors, an imbalanced one removes the most bias.
            priority = np.sqrt(1 + gains[1] / variances[1])
            z_squared[0] *= np.where(z_squared[0] > self.threshold, priority, 1)
            reason, best = np.unravel_index(z_squared.argmax(), z_squared.shape)
            if z_squared[reason, best] < self.threshold:
                break
            selected[reason].append(candidates[best])
            gain, variance = new_gain[best] if reason else gain, variance + gains[1, best]
            direction = gram[best] / gram[best, best]
            scores -= np.outer(scores[:, best], direction)
            gram = gram - np.outer(gram[best], direction)
        return *selected, float(gain)

    def _evaluate_terms(
        self, terms: Sequence[Term], imbalance: np.ndarray | None
    ) -> tuple[Float[np.ndarray, "terms N"], Float[np.ndarray, " terms"]]:
        """Return the logged values of `terms`, and the imbalance of each."""
        design = self.design
        evaluate = functools.cache(lambda factor: factor.evaluate(design.inputs))
        get_mask = functools.cache(design.get_action_mask)
        columns, totals = (
            np.empty((len(terms), len(design.action)), np.float32),
            np.zeros(len(terms)),
        )
        if imbalance is not None:  # the last row serves ALL_ACTIONS
            imbalance = np.vstack([imbalance.T, imbalance.sum(1)], dtype=np.float32).copy("C")
        for index, (first, second, action) in enumerate(terms):
            np.multiply(evaluate(first), evaluate(second), columns[index])
            totals[index] = 0 if imbalance is None else columns[index] @ imbalance[action]
            columns[index] *= get_mask(action)
        return columns, totals

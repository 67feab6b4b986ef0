"""The structure of a linear model: its terms, and whether each time step has its own fit.

Tests miss weak defects, whose bias can still match the noise. So the safeguards against the most
common ones are added if they move the estimate at all, and otherwise widen its interval.
"""

from __future__ import annotations

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from jaxfqe.models.auto.design import Design, HostFit, fit_terms
from jaxfqe.models.auto.search import SearchResult, TermSearch
from jaxfqe.models.auto.terms import ALL_ACTIONS, Term, make_linear_factor
from jaxfqe.models.checks import MIN_Z_SCORE, WeightedResiduals, measure_step_dependence

_MAX_TERMS, _MAX_WEAK_TERMS, _MAX_HISTORY_TERMS = 208, 32, 32
_SAMPLE_ROWS = 40_000
_ROWS_PER_TERM = 12
_MIN_STEP_ROWS_PER_TERM = 4  # for a per-step fit that the log calls for
# Factors of the standard error. A safeguard beyond the first is costly, and beyond the last unused.
_MAX_SAFEGUARD_GAIN = 1.23
_MAX_PER_STEP_GAIN = 1.12
_MAX_GAIN_AFTER_DEFECT = 1.6  # once the log has shown that the observation is not Markov
_MAX_COSTLY_GAIN = 2.5
_MAX_IGNORED_Z_SCORE, _MAX_IGNORED_COSTLY_Z_SCORE = 1.25, 1.1
_SELECTION_NOISE = 0.5  # in standard errors; without it, errors were 1.1 times too large
_MAX_NOISE_RATIO = 3  # between policies that share one allowance
_MIN_DRIFT_R_SQUARED = 0.03
_MAX_DRIFT_R_SQUARED = 0.2  # beyond it, the log is sorted by the column rather than drifting


class Columns(NamedTuple):
    """The indices of the input columns, by their role."""

    observation: list[int]  # with any continuous action
    previous_action: list[int]
    mean_action: list[int]
    history: list[int]  # all of it, the two above included
    position: list[int]
    is_one_hot: bool


class Safeguards(NamedTuple):
    """Additions to a fit that no test called for."""

    fit: HostFit
    applied: tuple[str, ...] = ()
    omitted: tuple[str, ...] = ()
    allowance: float = 0.0  # for the noise that the omitted ones would have added


class _GuardedFits(NamedTuple):
    """Each policy's fit with the safeguards in `names`, and the gain in its standard error."""

    fits: list[HostFit]
    names: tuple[str, ...]
    gains: np.ndarray

    def compare(self, simpler: _GuardedFits) -> tuple[np.ndarray, np.ndarray]:
        """Return each estimate's distance from that of `simpler`, and its standard error."""
        pairs = list(zip(self.fits, simpler.fits, strict=True))
        errors = ((new.importance - old.importance) * new.residual for new, old in pairs)
        changes = np.array([abs(new.value - old.value) for new, old in pairs])
        return changes, np.array(list(map(np.linalg.norm, errors)))


class Structure(NamedTuple):
    """The selected fit, and the evidence for it."""

    search: SearchResult
    safeguards: Safeguards
    step_z_score: float  # 0 unless the step test selected a per-step fit
    model_error: float  # 0 unless the search is incomplete

    @property
    def selection_noise(self) -> float:
        """The noise of selecting terms, which replicates that keep them do not show."""
        _, predictive, balancing, _ = self.search
        is_adaptive = predictive or len(balancing) > 1
        return _SELECTION_NOISE * self.safeguards.fit.standard_error if is_adaptive else 0.0


def select_structure(
    design: Design,
    policy_designs: Sequence[Design],
    columns: Columns,
    allows_per_step: bool,
    requires_per_step: bool,
) -> Structure:
    """Select the terms of the observation, then step dependence, then the terms of the history.

    Each later stage would otherwise stand in for what an earlier one lacks. The target of `design`
    is the mixture of those of `policy_designs`.
    """
    if columns.position and _is_sort_key(design, columns.position[0]):
        columns = columns._replace(position=[])
    result, step_z_score = _search_observation(design, columns, requires_per_step), 0.0
    if allows_per_step and not requires_per_step:
        weight = abs(result.fit.importance)
        rows = WeightedResiduals(weight, weight * result.fit.residual)
        z_score, max_bias = measure_step_dependence(rows, design.step)
        # An incomplete search leaves structure in the residuals, which the step also predicts.
        tolerance = max(result.fit.standard_error / 2, 10 * _measure_model_error(design, result))
        min_rows = _MIN_STEP_ROWS_PER_TERM * len(_get_base_terms(design, columns, 0))
        is_needed = not result.fit.is_stable or (z_score > MIN_Z_SCORE and max_bias > tolerance)
        if is_needed and (columns.is_one_hot or _count_rows(design, True) >= min_rows):
            result, step_z_score = _search_observation(design, columns, True), float(z_score)

    num_terms = len(result.fit.terms)
    if columns.history and result.is_complete:
        max_terms = min(_get_max_terms(design, result.fit.per_step), num_terms + _MAX_HISTORY_TERMS)
        search = TermSearch(design, columns.history + columns.observation, ())
        result = search.run(result, max(max_terms, num_terms + 2))
    safeguards = Safeguards(result.fit)
    if result.is_complete:
        is_markov = not (step_z_score or uses_columns(result.fit, columns.history))
        max_gain = _MAX_SAFEGUARD_GAIN if is_markov else _MAX_GAIN_AFTER_DEFECT
        safeguards = _add_safeguards(policy_designs, columns, result.fit, allows_per_step, max_gain)
    return Structure(result, safeguards, step_z_score, _measure_model_error(design, result))


def uses_columns(fit: HostFit, columns: Sequence[int]) -> bool:
    return not set(columns).isdisjoint(column for term in fit.terms for column in term.columns)


def _search_observation(design: Design, columns: Columns, per_step: bool) -> SearchResult:
    terms = _get_base_terms(design, columns, _get_max_terms(design, per_step))
    terms += _get_linear_terms([c for c in columns.position if _predicts_action(design, c)])
    inputs = columns.position + ([] if columns.is_one_hot else columns.observation)
    # A small sample finds the strong terms quickly.
    sample = design.sample(_SAMPLE_ROWS)
    max_terms = max(_get_max_terms(sample, per_step), len(terms) + 2)
    result = SearchResult(fit_terms(sample, terms, per_step))
    result = TermSearch(sample, inputs, inputs).run(result, max_terms)
    if sample is design:
        return result
    result = result._replace(fit=fit_terms(design, result.fit.terms, per_step))
    if not result.is_complete:
        return result
    max_terms = min(_get_max_terms(design, per_step), len(result.fit.terms) + _MAX_WEAK_TERMS)
    return TermSearch(design, inputs, inputs).run(result, max_terms)


def _add_safeguards(
    designs: Sequence[Design],
    columns: Columns,
    start: HostFit,
    allows_per_step: bool,
    max_gain: float,
) -> Safeguards:
    """Apply the safeguards that move an estimate, and allow for the others up to `max_gain`."""
    base, cheap, full = _fit_safeguards(designs, columns, start, allows_per_step, max_gain)
    changes, noise = full.compare(cheap)
    if (changes > _MAX_IGNORED_COSTLY_Z_SCORE * noise).any():
        return Safeguards(full.fits[0], full.names)
    changes, noise = cheap.compare(base)
    is_shared = noise.max() <= _MAX_NOISE_RATIO * noise.min()
    is_ignored = is_shared and (changes <= _MAX_IGNORED_Z_SCORE * noise).all()
    kept, allowance = (base, noise.max()) if is_ignored else (cheap, 0.0)
    limits = np.sqrt(max_gain**2 - kept.gains**2) * [fit.standard_error for fit in base.fits]
    allowance = max(allowance, np.minimum(full.compare(kept)[1], limits).min())
    fit = start if is_ignored else cheap.fits[0]
    return Safeguards(fit, kept.names, full.names[len(kept.names) :], float(allowance))


def _fit_safeguards(
    designs: Sequence[Design],
    columns: Columns,
    start: HostFit,
    allows_per_step: bool,
    max_gain: float,
) -> tuple[_GuardedFits, _GuardedFits, _GuardedFits]:
    """Return the fits with no safeguard, with those within `max_gain`, and with costly ones too."""
    last_rows = designs[0].step_slices[-1]
    has_dense_steps = last_rows.stop - last_rows.start >= _ROWS_PER_TERM * len(start.terms)
    options = {
        "a fit per step": ([], allows_per_step and has_dense_steps),
        "the previous action": (_get_linear_terms(columns.previous_action), False),
        "the mean earlier action": (_get_linear_terms(columns.mean_action), False),
    }
    fits = [fit_terms(design, start.terms, start.per_step) for design in designs]
    base = cheap = full = _GuardedFits(fits, (), np.ones(len(designs)))
    for name, (new_terms, per_step) in options.items():
        current = full.fits[0]
        terms = list(dict.fromkeys([*current.terms, *new_terms]))
        changes_step = per_step and not current.per_step
        per_step |= current.per_step
        is_new = changes_step or len(terms) > len(current.terms)
        if not is_new or len(terms) > _get_max_terms(designs[0], per_step):
            continue
        fits = [fit_terms(design, terms, per_step) for design in designs]
        # The residuals of pooled and per-step fits are not comparable.
        new, old = (
            np.array([fit.noise_gain if changes_step else fit.standard_error for fit in each])
            for each in (fits, full.fits)
        )
        gains = full.gains * np.divide(new, old, np.ones(len(old)), where=old > 0)
        limit = _MAX_PER_STEP_GAIN if changes_step else _MAX_COSTLY_GAIN
        if all(fit.is_stable for fit in fits) and gains.max() <= limit:
            full = _GuardedFits(fits, (*full.names, name), gains)
            cheap = full if gains.max() <= max_gain else cheap
    return base, cheap, full


def _measure_model_error(design: Design, result: SearchResult) -> float:
    """Return how much the second half of an incomplete search's terms changed the value."""
    if result.is_complete:
        return 0.0
    terms, per_step = result.fit.terms, result.fit.per_step
    num_added = len(result.predictive_terms + result.balancing_terms)
    fits = [fit_terms(design, terms[: len(terms) - num_added // n], per_step) for n in (2, 4)]
    return float(np.ptp([result.fit.value, *(fit.value for fit in fits if fit.is_stable)]))


def _count_rows(design: Design, per_step: bool) -> float:
    """Return the size of the regression that a typical row belongs to."""
    return float(np.median(np.bincount(design.step)[design.step])) if per_step else len(design.step)


def _get_max_terms(design: Design, per_step: bool) -> int:
    return min(_MAX_TERMS, int(_count_rows(design, per_step) / _ROWS_PER_TERM))


def _predicts_action(design: Design, column: int) -> bool:
    values = design.inputs[:, column] - design.inputs[:, column].mean()
    totals, counts = np.bincount(design.action, values), np.bincount(design.action)
    return bool(
        (totals**2 / np.maximum(counts, 1)).sum() > _MIN_DRIFT_R_SQUARED * (values @ values)
    )


def _get_base_terms(design: Design, columns: Columns, max_terms: int) -> list[Term]:
    """Return the richest of a few fixed sets of terms that has at most `max_terms`."""
    actions = np.unique(design.action).tolist() if design.num_actions else [ALL_ACTIONS]
    intercepts, inputs = [Term(action=action) for action in actions], columns.observation
    separate = intercepts + _get_linear_terms(inputs, actions)
    if columns.is_one_hot:
        return separate
    options = [separate, intercepts + _get_linear_terms(inputs)]
    if design.num_actions is None:  # a linear Q has no interior optimum in the action
        factors = list(map(make_linear_factor, inputs))
        squares = [Term(a, b) for index, a in enumerate(factors) for b in factors[index:]]
        options.insert(0, separate + squares)
    return next((terms for terms in options if len(terms) <= 0.8 * max_terms), intercepts)


def _get_linear_terms(columns: Sequence[int], actions: Sequence[int] = ()) -> list[Term]:
    factors = list(map(make_linear_factor, columns))
    return [
        Term(factor, action=action) for action in actions or [ALL_ACTIONS] for factor in factors
    ]


def _is_sort_key(design: Design, column: int) -> bool:
    """Return whether the log looks sorted by reward, which makes its order a bad control."""
    position, reward = design.inputs[:, column], design.reward - design.reward.mean()
    return bool(
        (position @ reward) ** 2 > _MAX_DRIFT_R_SQUARED * (position @ position) * (reward @ reward)
    )

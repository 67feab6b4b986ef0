"""Linear FQE in NumPy, for a search whose features change too often to compile each fit."""

from __future__ import annotations

import dataclasses
import functools
from collections.abc import Sequence
from typing import NamedTuple

import jax
import numpy as np
from jaxtyping import Bool, Float, Int

from jaxfqe._core.arrays import as_float
from jaxfqe.features.inputs import as_vectors
from jaxfqe.models.auto.terms import ALL_ACTIONS, Factor, InputScaling, Term
from jaxfqe.models.transitions import PolicyOutputs

_RIDGE = 1e-8  # relative to each feature's sum of squares
_CLIPPING_MARGIN = 0.25  # of a column's logged range
_INFINITE_HORIZON = 1 << 20


class TargetInputs(NamedTuple):
    """The inputs at which the target policy acts, for each of its m candidate actions."""

    inputs: Float[np.ndarray, "n_m p"]  # only n rows if the actions are ids
    probability: Float[np.ndarray, "n m"]

    @classmethod
    def from_outputs(cls, outputs: PolicyOutputs, scaling: InputScaling) -> TargetInputs:
        inputs, probability = (
            as_vectors(outputs.observation),
            np.asarray(outputs.probability, float),
        )
        if outputs.action is not None:
            actions = np.reshape(outputs.action, (probability.size, -1))
            inputs = as_vectors((inputs.repeat(probability.shape[1], 0), actions))
        return cls(np.asfortranarray(scaling(inputs), np.float32), probability)

    def select(self, mask: Bool[np.ndarray, " n"]) -> TargetInputs:
        inputs = self.inputs[mask.repeat(len(self.inputs) // len(mask))]
        return TargetInputs(np.asfortranarray(inputs), self.probability[mask])

    def compute_expectation(self, term: Term) -> Float[np.ndarray, " n"]:
        values = term.evaluate(self.inputs).reshape(len(self.probability), -1)
        if term.action != ALL_ACTIONS:
            return values[:, 0] * self.probability[:, term.action]
        return np.einsum(
            "nm,nm->n", np.broadcast_to(values, self.probability.shape), self.probability
        )


@dataclasses.dataclass(frozen=True)
class Design:
    """The rows of a log, sorted by time step, and the columns of the terms evaluated so far."""

    inputs: Float[np.ndarray, "N p"]
    action: Int[np.ndarray, " N"]  # 0 if the actions are continuous
    reward: Float[np.ndarray, " N"]
    step: Int[np.ndarray, " N"]
    sample_size: Int[np.ndarray, " N"]  # the smallest random sample of rows that has the episode
    previous_row: Int[np.ndarray, " N"]  # -1 in the first row of an episode
    initial_mass: Float[np.ndarray, "N m"]  # of the logged initial states and the target's actions
    next_target: TargetInputs
    initial_target: TargetInputs
    initial_probability: Float[np.ndarray, " n"]
    num_actions: int | None
    horizon: int | None
    discount: float
    boundaries: tuple[Factor, ...] = ()  # further candidates
    _columns: dict[Term, tuple[np.ndarray, np.ndarray, float]] = dataclasses.field(
        default_factory=dict
    )

    @functools.cached_property
    def step_slices(self) -> list[slice]:
        ends = np.cumsum(np.bincount(self.step))[: self.horizon]
        return list(map(slice, [0, *ends], ends))

    def sample(self, max_rows: int) -> Design:
        """Return a random sample of whole episodes, with about `max_rows` rows at most."""
        mask = self.sample_size < max_rows
        if mask.all():
            return self
        previous_row = np.where(self.previous_row < 0, -1, (np.cumsum(mask) - 1)[self.previous_row])
        initial_mass = self.initial_mass[mask]
        return dataclasses.replace(
            self,
            **{
                name: getattr(self, name)[mask]
                for name in ("action", "reward", "step", "sample_size")
            },
            inputs=np.asfortranarray(self.inputs[mask]),
            previous_row=previous_row[mask],
            initial_mass=initial_mass / (initial_mass.sum() or 1),
            next_target=self.next_target.select(mask),
            _columns={},
        )

    def get_action_mask(self, action: int) -> Bool[np.ndarray, " N"] | bool:
        return action == ALL_ACTIONS or self.action == action

    def get_features(self, terms: Sequence[Term]) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
        """Return the logged features [N, d], the next ones [N, d] and the mean initial ones [d]."""
        for term in terms:
            if term not in self._columns:
                self._columns[term] = (
                    term.evaluate(self.inputs).astype(float) * self.get_action_mask(term.action),
                    self.discount * self.next_target.compute_expectation(term),
                    self.initial_probability @ self.initial_target.compute_expectation(term),
                )
        features, next_features, initial = map(
            np.array, zip(*map(self._columns.__getitem__, terms), strict=True)
        )
        return features.T, next_features.T, initial


class HostFit(NamedTuple):
    """A linear FQE fit on the host."""

    terms: tuple[Term, ...]
    per_step: bool
    value: float
    residual: Float[np.ndarray, " N"]
    importance: Float[np.ndarray, " N"]  # the derivative of the value with respect to each reward
    is_stable: bool

    @property
    def noise_gain(self) -> float:
        """The standard error of the value if every residual had variance 1."""
        return float(np.linalg.norm(self.importance))

    @property
    def standard_error(self) -> float:
        return float(np.linalg.norm(self.importance * self.residual))


def fit_scaling(inputs: Float[np.ndarray, "N p"]) -> InputScaling:
    low, high, scale = inputs.min(0), inputs.max(0), inputs.std(0, dtype=float)
    margin = _CLIPPING_MARGIN * (high - low)
    inverse_scale = (high > low) / np.where(high > low, scale, 1)
    scaling = InputScaling(inputs.mean(0, dtype=float), inverse_scale, low - margin, high + margin)
    return jax.tree.map(as_float, scaling)


def invert_gram(gram: Float[np.ndarray, "d d"]) -> Float[np.ndarray, "d d"]:
    """Invert a Gram matrix whose features may be collinear or zero."""
    diagonal = np.diag(gram)
    return np.linalg.inv(gram + np.diag(np.where(diagonal > 0, _RIDGE * diagonal, 1)))


def fit_terms(design: Design, terms: Sequence[Term], per_step: bool) -> HostFit:
    """Fit FQE with the features `terms`, on each time step or on all steps together."""
    fit = _fit_per_step if per_step else _fit_pooled
    value, residual, importance, is_stable = fit(design, *design.get_features(terms))
    return HostFit(tuple(terms), per_step, float(value), residual, importance, is_stable)


type _Solution = tuple[float, np.ndarray, np.ndarray, bool]


def _fit_pooled(
    design: Design, features: np.ndarray, next_features: np.ndarray, initial: np.ndarray
) -> _Solution:
    inverse, num_steps = invert_gram(features.T @ features), design.horizon or _INFINITE_HORIZON
    operator, reward = inverse @ (features.T @ next_features), inverse @ (design.reward @ features)
    radius = abs(np.linalg.eigvals(operator)).max()
    is_stable = radius < 1 if design.horizon is None else radius <= 1 + 1 / num_steps
    if not is_stable:  # a damped fit still shows which terms are missing
        operator /= 1.01 * radius
    identity, zeros = np.eye(len(operator)), np.zeros_like(operator)
    block = np.linalg.matrix_power(
        np.block([[operator, identity], [zeros, identity]]), num_steps - 1
    )
    power, total = np.hsplit(block[: len(operator)], 2)
    next_coefficients, coefficients = total @ reward, (total + power) @ reward
    residual = design.reward + next_features @ next_coefficients - features @ coefficients
    importance = features @ (inverse @ (initial @ (total + power)))
    return initial @ coefficients, residual, importance, bool(is_stable)


def _fit_per_step(
    design: Design, features: np.ndarray, next_features: np.ndarray, initial: np.ndarray
) -> _Solution:
    residual, importance = np.zeros((2, len(features)))
    inverses = [invert_gram(features[rows].T @ features[rows]) for rows in design.step_slices]
    steps = list(zip(design.step_slices, inverses, strict=True))
    coefficients = np.zeros(len(initial))
    for rows, inverse in reversed(steps):
        target = design.reward[rows] + next_features[rows] @ coefficients
        coefficients = inverse @ (target @ features[rows])
        residual[rows] = target - features[rows] @ coefficients
    expected_features = initial
    for rows, inverse in steps:
        importance[rows] = features[rows] @ (inverse @ expected_features)
        expected_features = importance[rows] @ next_features[rows]
    return initial @ coefficients, residual, importance, bool(np.isfinite(importance).all())

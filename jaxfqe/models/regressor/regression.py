"""One regression of Bellman targets on observations and actions, by a user's estimator."""

from __future__ import annotations

import copy
import dataclasses
import inspect
from typing import Any, NamedTuple, Protocol

import jax
import numpy as np
from jaxtyping import Float, Int

from jaxfqe._core.arrays import as_arrays, get_float_dtype, take
from jaxfqe._core.typing import Array, PyTree
from jaxfqe.features.inputs import as_vectors
from jaxfqe.models.diagnostics import MIN_TRANSITION_COUNT
from jaxfqe.models.transitions import PolicyOutputs


class SupervisedRegressor(Protocol):
    """The part of scikit-learn's interface that `Regressor` requires."""

    def fit(self, features: Any, targets: Any, /) -> Any: ...

    def predict(self, features: Any, /) -> Any: ...


class DesignMatrix(NamedTuple):
    """n observations with actions, encoded for a regressor."""

    features: Float[Array, "n p"]
    block: Int[Array, " n"]  # selects the fit: the action if `per_action`, else 0


class CandidateActions(NamedTuple):
    """The n actions of positive probability under the target policy, at some observations."""

    design: DesignMatrix
    observation_index: Int[np.ndarray, " n"]
    probability: Float[Array, " n"]
    num_observations: int

    def compute_state_values(self, regression: BlockRegression) -> Float[np.ndarray, " m"]:
        """Average the predicted Q-values over the target policy, at each observation."""
        terms = self.probability * regression.predict(self.design)
        return np.bincount(self.observation_index, terms, self.num_observations)


@dataclasses.dataclass(frozen=True, eq=False)
class Encoder:
    """The map from observations and actions to a design matrix."""

    state_ids: Int[np.ndarray, " S"] | None  # the logged ones, each with an indicator column
    num_actions: int | None  # None if they are continuous
    action_rank: int
    per_action: bool

    def encode(self, observation: PyTree, action: Array) -> DesignMatrix:
        block = np.zeros(len(action), int)
        if len(action) == 0:
            return DesignMatrix(np.zeros((0, 0)), block)
        if self.state_ids is not None:
            observation = observation[:, None] == self.state_ids[None]
        if self.num_actions is None:
            return DesignMatrix(as_vectors((observation, action)), block)
        if self.per_action:
            return DesignMatrix(as_vectors(observation), action.astype(int))
        indicator = action[:, None] == np.arange(self.num_actions)[None]
        return DesignMatrix(as_vectors((observation, indicator)), block)

    def encode_candidates(self, outputs: PolicyOutputs) -> CandidateActions:
        row, column = np.nonzero(outputs.probability)
        action = column if outputs.action is None else outputs.action[row, column]
        design = self.encode(take(outputs.observation, row), action)
        probability = outputs.probability
        return CandidateActions(design, row, probability[row, column], len(probability))


class BlockRegression:
    """One fit per block, made on first use. A block with too few rows uses a fit to all blocks."""

    def __init__(
        self,
        template: SupervisedRegressor,
        design: DesignMatrix,
        targets: Float[Array, " n"],
        weights: Float[Array, " n"],
    ) -> None:
        self._template, self._design = template, design
        self._targets, self._weights = targets, weights
        self._fits: dict[int | None, SupervisedRegressor] = {}

    def predict(self, design: DesignMatrix) -> Float[np.ndarray, " m"]:
        values = np.zeros(len(design.block))
        for block in np.unique(design.block):
            mask = design.block == block
            values[mask] = np.ravel(self._get_fit(block).predict(design.features[mask]))
        return values

    def _get_fit(self, block: int) -> SupervisedRegressor:
        has_weight = self._weights > 0
        is_in_block = has_weight & (self._design.block == block)
        key = block if is_in_block.sum() >= MIN_TRANSITION_COUNT else None
        if key not in self._fits:
            rows = self._design.features, self._targets, self._weights
            mask = has_weight if key is None else is_in_block
            self._fits[key] = _fit_copy(self._template, *(column[mask] for column in rows))
        return self._fits[key]


@dataclasses.dataclass(frozen=True, eq=False)
class RegressorQ:
    """The Q-function of a `Regressor`. It runs on the host, and cannot be traced."""

    encoder: Encoder
    regressions: tuple[BlockRegression, ...]  # by time step if `per_step`, else one
    per_step: bool

    def __call__(self, observation: PyTree, action: Array, step: Array | int = 0) -> Array:
        """Evaluate Q at one observation and action, or at a batch of both along leading axes.

        Args:
            observation: One observation, or a batch [...] of them.
            action: One action, or a batch [...] of them.
            step: Time step of a per-step fit. A pooled fit ignores it.

        Returns:
            Q-values [...], which are NaN if `step` was not fitted.
        """
        observation, action = as_arrays((observation, action))
        batch_shape = action.shape[: action.ndim - self.encoder.action_rank]
        index = int(step) if self.per_step else 0
        if not 0 <= index < len(self.regressions):
            return np.full(batch_shape, np.nan, get_float_dtype())[()]
        rows = jax.tree.map(
            lambda leaf: leaf.reshape(-1, *leaf.shape[len(batch_shape) :]), (observation, action)
        )
        values = self.regressions[index].predict(self.encoder.encode(*rows))
        return values.reshape(batch_shape).astype(get_float_dtype())[()]


def build_template(estimator: Any) -> SupervisedRegressor:
    """Validate `estimator`, and return an unfitted copy with fixed seeds for reproducible fits."""
    has_interface = hasattr(estimator, "fit") and hasattr(estimator, "predict")
    if not has_interface or isinstance(estimator, type) or hasattr(estimator, "predict_proba"):
        raise TypeError(
            f"estimator is {estimator!r}, but must be a regressor instance with `fit` and "
            "`predict`, such as `sklearn.ensemble.HistGradientBoostingRegressor()`."
        )
    if not hasattr(estimator, "__sklearn_clone__"):
        return copy.deepcopy(estimator)
    settings = estimator.get_params().items()
    seeds = {name: 0 for name, seed in settings if name.endswith("random_state") and seed is None}
    return estimator.__sklearn_clone__().set_params(**seeds)


def _fit_copy(
    template: SupervisedRegressor,
    features: Float[Array, "n p"],
    targets: Float[Array, " n"],
    weights: Float[Array, " n"],
) -> SupervisedRegressor:
    estimator, options = copy.deepcopy(template), {}
    if keyword := _get_weight_keyword(estimator):
        options = {keyword: weights}
    elif (weights % 1 == 0).all():
        counts = weights.astype(int)
        features, targets = features.repeat(counts, 0), targets.repeat(counts)
    else:
        raise ValueError(
            f"weights include {weights[weights % 1 != 0][0]:g}, but {type(estimator).__name__}.fit "
            "takes no `sample_weight`, so rows can only be repeated. Use integer weights, or "
            "another regressor."
        )
    estimator.fit(features, targets, **options)
    return estimator


def _get_weight_keyword(estimator: SupervisedRegressor) -> str | None:
    if steps := getattr(estimator, "steps", None):  # a pipeline routes it by the step's name
        name, final_estimator = steps[-1]
        keyword = _get_weight_keyword(final_estimator)
        return keyword and f"{name}__{keyword}"
    accepts_weights = "sample_weight" in inspect.signature(estimator.fit).parameters
    return "sample_weight" if accepts_weights else None

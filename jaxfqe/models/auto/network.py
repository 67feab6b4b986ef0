"""A small network that finds curved boundaries, which products of thresholds only approximate."""

from __future__ import annotations

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
from jaxtyping import Float

from jaxfqe.models.auto.design import Design, HostFit, invert_gram
from jaxfqe.models.auto.search import select_separate_actions
from jaxfqe.models.auto.terms import Factor, Shape

_NUM_HIDDEN_UNITS, _NUM_BOUNDARIES = 12, 2
_MAX_ROWS = 8000
_TRAINING_FRACTION = 0.7
_MIN_CHI_SQUARED = 7.8  # the 90th percentile for four sigmoids
_NUM_ITERATIONS = 300
_WEIGHT_DECAY = 0.02  # relative to the sum of squared standardized errors
_SHARPNESS_FACTORS = (1.0, 3.0)


class BoundaryNetwork(NamedTuple):
    """A hidden layer of the inputs, and sigmoids of it."""

    hidden_weights: Float[np.ndarray, "p_1 h"]  # the last row is the bias
    boundaries: list[Factor]  # of the hidden units, which follow the p inputs


def fit_boundary_network(
    design: Design, fit: HostFit, columns: Sequence[int]
) -> BoundaryNetwork | None:
    """Return a network of `columns`, unless it fails to improve `fit` on held-out episodes.

    A network that only fits noise would add variance that the replicates do not show.
    """
    num_training_rows = min(int(_TRAINING_FRACTION * len(design.reward)), _MAX_ROWS)
    network, parameters = _train_network(design.sample(num_training_rows), columns, None)
    is_held_out = design.sample_size >= num_training_rows
    inputs = design.inputs[is_held_out]
    hidden = np.tanh(inputs @ network.hidden_weights[:-1] + network.hidden_weights[-1])
    units = np.column_stack([f.evaluate(np.hstack([inputs, hidden])) for f in network.boundaries])
    features, residual = design.get_features(fit.terms)[0][is_held_out], fit.residual[is_held_out]
    residual = _remove_span(residual, features)
    remainder = _remove_span(residual, _remove_span(units, features))
    if residual @ residual - remainder @ remainder <= _MIN_CHI_SQUARED * np.mean(fit.residual**2):
        return None
    return _train_network(design.sample(_MAX_ROWS), columns, parameters)[0]


def _remove_span(values: np.ndarray, basis: np.ndarray) -> np.ndarray:
    return values - basis @ (invert_gram(basis.T @ basis) @ (basis.T @ values))


def _train_network(
    design: Design, columns: Sequence[int], start: np.ndarray | None
) -> tuple[BoundaryNetwork, np.ndarray]:
    """Predict the actions and the reward from `columns` through a few shared sigmoids.

    The output layer, with linear terms of its own, is solved exactly in each iteration.
    """
    from scipy import optimize

    ones = np.ones((len(design.reward), 1))
    x = np.hstack([design.inputs[:, columns], ones])
    actions = select_separate_actions(design)
    indicators = (design.action[:, None] == np.array(actions, int)[None]).astype(float)

    # Each target has its own linear terms: the reward also depends on the action.
    bases = [np.hstack([x, indicators]), *[x] * len(actions[: (design.num_actions or 1) - 1])]
    targets = [
        _remove_span(y, basis)
        for y, basis in zip([design.reward, *indicators.T], bases, strict=False)
    ]
    targets = [target / (target.std() or 1) for target in targets]
    shapes = (x.shape[1], _NUM_HIDDEN_UNITS), (_NUM_HIDDEN_UNITS + 1, _NUM_BOUNDARIES)

    def unpack(parameters: np.ndarray) -> list[np.ndarray]:
        parts = np.split(parameters, [np.prod(shapes[0])])
        return [part.reshape(shape) for part, shape in zip(parts, shapes, strict=True)]

    def compute_loss_and_gradient(parameters: np.ndarray) -> tuple[float, np.ndarray]:
        first, second = unpack(parameters)
        hidden = np.hstack([np.tanh(x @ first), ones])
        units = np.tanh(hidden @ second)
        loss, unit_gradient = _WEIGHT_DECAY * parameters @ parameters, np.zeros_like(units)
        for target, basis in zip(targets, bases, strict=True):
            features = _remove_span(units, basis)
            coefficients = invert_gram(features.T @ features) @ (target @ features)
            error = features @ coefficients - target
            loss, unit_gradient = (
                loss + error @ error,
                unit_gradient + 2 * np.outer(error, coefficients),
            )
        unit_gradient *= 1 - units**2
        hidden_gradient = ((unit_gradient @ second.T) * (1 - hidden**2))[:, :-1]
        gradients = (x.T @ hidden_gradient).ravel(), (hidden.T @ unit_gradient).ravel()
        return float(loss), np.concatenate(gradients) + 2 * _WEIGHT_DECAY * parameters

    if start is None:
        start = np.random.default_rng(0).normal(0, 0.5, sum(map(np.prod, shapes)))
    options = {"maxiter": _NUM_ITERATIONS}
    solution = optimize.minimize(
        compute_loss_and_gradient, start, method="L-BFGS-B", jac=True, options=options
    )
    first, second = unpack(solution.x)
    num_inputs = design.inputs.shape[1]
    hidden_weights = np.zeros((num_inputs + 1, _NUM_HIDDEN_UNITS))
    hidden_weights[[*columns, -1]] = first
    hidden_columns = tuple(range(num_inputs, num_inputs + _NUM_HIDDEN_UNITS))
    boundaries = [
        Factor(Shape.SIGMOID, hidden_columns, tuple(weights[:-1].tolist()), -float(weights[-1]))
        for factor in _SHARPNESS_FACTORS
        for weights in 2 * factor * second.T  # tanh(z) is linear in sigmoid(2 z)
    ]
    return BoundaryNetwork(hidden_weights, boundaries), solution.x

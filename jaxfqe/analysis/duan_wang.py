"""The finite-sample bound of Duan and Wang, as (C.1) of Hao et al. states it."""

from __future__ import annotations

import math
from collections.abc import Callable
from typing import TYPE_CHECKING

import numpy as np
from jaxtyping import Float

from jaxfqe._core.arrays import as_float, take
from jaxfqe._core.padding import get_padded_size
from jaxfqe._core.tracing import require_concrete
from jaxfqe._core.typing import Array, PyTree
from jaxfqe.analysis.batch import build_model_batch
from jaxfqe.episodes import Episodes
from jaxfqe.inference.fitting import build_task
from jaxfqe.inference.intervals import validate_level
from jaxfqe.inference.selection import ModelWithPolicies, select_model
from jaxfqe.models import Linear, Model, Tabular
from jaxfqe.models.linear import featurize
from jaxfqe.models.transitions import PolicyOutputs
from jaxfqe.policies import PolicyLike

if TYPE_CHECKING:
    from scipy import sparse

type Matrix = np.ndarray | sparse.csr_array
type FeatureEncoder = Callable[[PolicyOutputs], Matrix]  # the expected features [n, d]


def duan_wang(
    model: Model,
    data: Episodes,
    policy: PolicyLike,
    horizon: int,
    discount: float = 1.0,
    initial: PyTree | None = None,
    level: float = 0.9,
    reward_range: tuple[float, float] | None = None,
) -> tuple[float, float]:
    """Compute an interval that holds at any sample size, if the features can represent every Q.

    It is centered on the ridge estimate (A.1), with the model's `ridge`, or else a ridge of 1 on
    features scaled to a maximum norm of 1. It treats the initial distribution as known, and is
    computed on the host in float64.

    Args:
        model: `Linear` or `Tabular`, without `per_step`.
        data: Logged episodes.
        policy: A stationary target policy. See `evaluate` for the accepted types.
        horizon: Number of steps.
        discount: Discount factor in [0, 1].
        initial: Initial state distribution [S] or observations. None uses the logged ones.
        level: Confidence level between 0 and 1.
        reward_range: Minimum and maximum possible reward. None uses the logged ones.

    Returns:
        `(low, high)`.

    Raises:
        ValueError: If an input is invalid or traced, the bound does not cover the model or policy,
            or `reward_range` excludes a logged reward.
    """
    task, _ = build_task(data, policy, horizon, discount, initial)
    if not isinstance(model, Linear | Tabular) or model.per_step:
        raise ValueError(
            f"model is {model!r}, but the Duan-Wang bound covers only a linear fit that pools the "
            "steps. Use Linear or Tabular without `per_step`."
        )
    if task.horizon is None:
        raise ValueError("horizon is None, but the Duan-Wang bound needs a number of steps.")
    if task.policy.depends_on_step:
        raise ValueError("policy is time-varying, but the Duan-Wang bound needs a stationary one.")
    require_concrete(
        vars(task), "the Duan-Wang bound is computed on the host. Call it outside jit."
    )
    select_model(ModelWithPolicies(model, [task.policy]), task)  # raises on invalid inputs
    reward, failure_probability = np.asarray(task.data.reward, float), 1 - validate_level(level)
    reward_span = _get_reward_span(reward, reward_range)

    batch, encode = build_model_batch(model, task), _build_encoder(model, task.data)
    transitions, ones = batch.transitions, as_float(np.ones((len(reward), 1)))
    features = encode(PolicyOutputs(transitions.observation, ones, transitions.action[:, None]))
    cross_moments = encode(transitions.next_policy).T @ features
    reward_moments = features.T @ reward
    row_count, num_features = features.shape
    max_squared_norm = float((features**2).sum(1).max()) or 1.0
    ridge = getattr(model, "ridge", None) or max_squared_norm
    solve = _build_ridge_solver(features.T @ features, ridge)

    # The bound needs the target policy's mean features at each step, so this runs forward in time.
    initial_probabilities = np.asarray(batch.starts.shares(task.weights), float)
    mean_features = encode(batch.initial_policy).T @ initial_probabilities
    estimate = mismatch = 0.0
    for remaining_steps in np.cumsum(float(discount) ** np.arange(task.horizon))[::-1]:
        solution = solve(mean_features)
        estimate += solution @ reward_moments
        mismatch += remaining_steps * math.sqrt(max(solution @ mean_features, 0))
        mean_features = float(discount) * (cross_moments @ solution)

    ridge /= max_squared_norm
    log_term = math.log(3 * row_count**2 * task.horizon / failure_probability)
    complexity = 2 * num_features * math.log1p(row_count / (ridge * num_features))
    deviation = math.sqrt(2 * ridge) + 2 * math.sqrt(complexity * log_term) + 4 / 3 * log_term
    radius = reward_span * mismatch * deviation
    return float(estimate - radius), float(estimate + radius)


def _get_reward_span(reward: Float[Array, " N"], reward_range: tuple[float, float] | None) -> float:
    """Return the width of the range of rewards, including the 0 that follows termination."""
    low, high = reward_range or (reward.min(), reward.max())
    if not low <= reward.min() <= reward.max() <= high:
        raise ValueError(
            f"reward_range is {reward_range}, but the logged rewards range from {reward.min():g} "
            f"to {reward.max():g}. Use a range that contains them."
        )
    return max(float(high), 0) - min(float(low), 0)


def _build_encoder(model: Linear | Tabular, data: Episodes) -> FeatureEncoder:
    if isinstance(model, Tabular):
        return lambda outputs: _encode_one_hot(model, outputs)
    features = featurize.build_feature_function(model.features, data)
    size = featurize.count_features(features, data)

    def encode(outputs: PolicyOutputs) -> Matrix:
        row_count = len(outputs.probability)
        padded = take(outputs, np.arange(get_padded_size(row_count)).clip(max=row_count - 1))
        values = featurize.compute_expected_features(
            features, size, padded.observation, padded.distribution
        )
        return np.asarray(values, float)[:row_count]

    return encode


def _encode_one_hot(model: Tabular, outputs: PolicyOutputs) -> Matrix:
    from scipy import sparse

    row, column = np.nonzero(outputs.probability)
    action = column if outputs.action is None else outputs.action[row, column]
    pair_index = outputs.observation[row].astype(int) * model.num_actions + action.astype(int)
    shape = len(outputs.probability), model.num_states * model.num_actions
    return sparse.csr_array(
        (outputs.probability[row, column].astype(float), (row, pair_index)), shape
    )


def _build_ridge_solver(gram: Matrix, ridge: float) -> Callable[[np.ndarray], np.ndarray]:
    """Return a solver for `gram + ridge * I`. A sparse `gram` is one-hot features', so diagonal."""
    if isinstance(gram, np.ndarray):
        return np.linalg.inv(gram + ridge * np.eye(len(gram))).__matmul__
    diagonal = gram.diagonal() + ridge
    return lambda vector: vector / diagonal

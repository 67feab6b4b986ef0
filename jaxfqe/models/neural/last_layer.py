"""Linear FQE on a network's last hidden layer, which gives targets for the whole horizon."""

from __future__ import annotations

from typing import NamedTuple

import chex
import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Float, Int

from jaxfqe._core.arrays import as_float, matmul, safe_divide
from jaxfqe._core.jit_cache import jit
from jaxfqe._core.pytree import pytree
from jaxfqe._core.typing import Array, PyTree
from jaxfqe._linalg.bellman import estimate_log_spectral_radius, sum_matrix_powers
from jaxfqe._linalg.moments import sum_chunks
from jaxfqe.features import FeatureMap
from jaxfqe.models.neural.networks import Backbone
from jaxfqe.models.neural.sampling import map_chunks, split_into_chunks
from jaxfqe.models.transitions import PolicyOutputs, Transitions

RIDGE = 1.0  # the scale of each feature then sets the regularization of its coefficient
_MAX_FEATURES = 128  # over all actions; the cost of a replicate is cubic in it
_MAX_COMPONENTS = 48  # per action
_PRIOR_WEIGHT = 0.03  # of the network's own Q-values, in transitions
_OUTPUT_SCALE, _INTERCEPT_SCALE = 10.0, 1e5
_NUM_TARGET_HORIZONS = 6
_INFINITE_HORIZON = 1 << 20


@pytree
class LastLayerFeatures(FeatureMap):
    """The network's Q-values, and one copy of the hidden layer's principal components per action.

    The ridge effectively penalizes only the components, so with little data Q follows the network.
    """

    backbone: Backbone
    output_kernel: Float[Array, "h+1 A J+1"]  # to the Q-values at J horizons, and an intercept
    component_kernel: Float[Array, "h+1 k"]

    @classmethod
    def from_activations(
        cls,
        backbone: Backbone,
        head: Float[Array, "h+1 A J"],
        hidden: Float[Array, "n h+1"],
        mean_row_weight: Float[Array, ""],
    ) -> LastLayerFeatures:
        """Fit the principal components to `hidden`, the backbone's output on a sample of rows."""
        width, num_actions, _ = head.shape
        chex.assert_shape(hidden, (None, width))
        num_components = min(width, _MAX_COMPONENTS, max(1, _MAX_FEATURES // num_actions)) - 1
        # Monomials bypass the projection if they take at most half of the components.
        num_bypassed = backbone.num_monomials if 2 * backbone.num_monomials <= num_components else 0
        mean = hidden[:, :-1].mean(0)
        centered = (hidden[:, :-1] - mean[None])[:, : width - 1 - num_bypassed]
        variances, axes = jnp.linalg.eigh(matmul(centered.T, centered) / len(hidden))
        axes = axes[:, ::-1][:, : num_components - num_bypassed]
        axes *= safe_divide(1, jnp.sqrt(abs(variances).sum()))
        axes = jax.scipy.linalg.block_diag(axes, jnp.eye(num_bypassed, dtype=axes.dtype))
        constant = jnp.zeros(width, head.dtype).at[-1].set(1)
        components = jnp.column_stack([jnp.vstack([axes, -matmul(mean, axes)]), constant])
        intercept = jnp.broadcast_to(constant[:, None, None], (width, num_actions, 1))
        outputs = jnp.concatenate([_OUTPUT_SCALE * head, _INTERCEPT_SCALE * intercept], 2)
        scale = jax.lax.rsqrt(_PRIOR_WEIGHT * mean_row_weight)
        return cls(backbone, scale * outputs, scale * components)

    @jit
    def __call__(self, observation: PyTree, action: Array) -> Float[Array, " d"]:
        return self._project(self.backbone(observation, action), self._encode_action(action))

    def compute_expectation(self, outputs: PolicyOutputs) -> Float[Array, " d"]:
        """Average the features over the target policy's actions at one observation."""
        observation, probability, action = outputs
        if action is None:
            return self._project(self.backbone(observation, None), probability)
        hidden = jax.vmap(self.backbone, (None, 0))(observation, action)
        return self._project(matmul(probability, hidden), self._encode_action(action))

    def _encode_action(self, action: Array) -> Float[jax.Array, " A"]:
        """Return the one-hot vector of the action's output; continuous actions share one."""
        _, num_outputs, _ = self.output_kernel.shape
        if self.backbone.has_action_input:
            return jnp.ones(1, self.output_kernel.dtype)
        action = jnp.asarray(action, jnp.int32)
        return jax.nn.one_hot(action, num_outputs, dtype=self.output_kernel.dtype)

    def _project(
        self, hidden: Float[Array, " h+1"], probability: Float[Array, " A"]
    ) -> Float[jax.Array, " d"]:
        outputs = matmul(hidden, self.output_kernel.reshape(len(hidden), -1))
        mean_outputs = (probability[:, None] * outputs.reshape(len(probability), -1)).sum(0)
        components = jnp.outer(probability, matmul(hidden, self.component_kernel))
        return jnp.append(mean_outputs, components)


def get_target_horizons(horizon: int | None) -> Int[np.ndarray, " J"]:
    """Return the numbers of remaining steps at which the network learns Q, in increasing order."""
    if horizon is None:
        return np.array([_INFINITE_HORIZON], np.int32)
    fractions = (np.arange(1, _NUM_TARGET_HORIZONS + 1) / _NUM_TARGET_HORIZONS) ** 2
    return np.unique(np.ceil(horizon * fractions)).astype(np.int32)


def compute_targets(
    features: LastLayerFeatures,
    transitions: Transitions,
    weights: Float[Array, " n"],
    discount: Float[Array, ""],
    horizons: Int[Array, " J"],
) -> Float[Array, "n J"]:
    """Compute `reward + discount * V(next)` for each horizon, standardized under `weights`."""
    chex.assert_equal_shape([weights, transitions.reward])
    rows = map_chunks(lambda chunk: _compute_feature_rows(features, chunk, discount), transitions)
    operator = _AffineOperator.from_moments(rows.compute_moments(weights))
    # Early features may give an unstable operator, which is applied for few steps only.
    next_horizons = jnp.minimum(horizons - 1, operator.count_stable_steps())
    next_value = matmul(rows.next_features, operator.compute_coefficients(next_horizons))
    targets, probabilities = rows.reward[:, None] + next_value, weights / weights.sum()
    centered = targets - matmul(probabilities, targets)[None]
    rounding_error = 100 * float(jnp.finfo(targets.dtype).eps) * abs(targets).max(0)
    scale = jnp.maximum(jnp.sqrt(matmul(probabilities, centered**2)), rounding_error)
    return safe_divide(centered, scale[None])


def fit_coefficients(
    features: LastLayerFeatures,
    transitions: Transitions,
    weights: Float[Array, " n"],
    discount: Float[Array, ""],
    horizon: Int[Array, ""],
) -> Float[Array, " d"]:
    """Fit the coefficients of Q. They are NaN if an infinite sum does not converge."""

    def compute_moments(chunk: Transitions, chunk_weights: Array) -> Array:
        return _compute_feature_rows(features, chunk, discount).compute_moments(chunk_weights)

    moments = sum_chunks(compute_moments, *split_into_chunks((transitions, weights)))
    operator = _AffineOperator.from_moments(moments)
    is_stable = operator.count_stable_steps() >= _INFINITE_HORIZON
    coefficients = operator.compute_coefficients(horizon[None])[:, 0]
    return jnp.where((horizon != _INFINITE_HORIZON) | is_stable, coefficients, jnp.nan)


class _FeatureRows(NamedTuple):
    features: Float[Array, "n d"]
    next_features: Float[Array, "n d"]  # expected under the target policy, and discounted
    reward: Float[Array, " n"]

    def compute_moments(self, weights: Float[Array, " n"]) -> Float[jax.Array, "d 2*d+1"]:
        """Sum the outer products of the features with [features, next features, reward]."""
        weighted = (self.features * weights[:, None]).T
        blocks = self.features, self.next_features, self.reward[:, None]
        return jnp.concatenate([matmul(weighted, block) for block in blocks], 1)


def _compute_feature_rows(
    features: LastLayerFeatures, transitions: Transitions, discount: Float[Array, ""]
) -> _FeatureRows:
    def compute_row(row: Transitions) -> _FeatureRows:
        next_features = discount * features.compute_expectation(row.next_policy)
        return _FeatureRows(features(row.observation, row.action), next_features, row.reward)

    return jax.vmap(compute_row)(transitions)


class _AffineOperator(NamedTuple):
    """The backup `coefficients -> reward + matrix @ coefficients`, in whitened coordinates.

    Unlike `BellmanSolver`, it needs no earlier pass over the features, which change in every round,
    and it takes traced horizons.
    """

    matrix: Float[Array, "d d"]
    reward: Float[Array, " d"]
    basis: Float[Array, "d d"]  # from these coordinates to those of the features

    @classmethod
    def from_moments(cls, moments: Float[Array, "d 2*d+1"]) -> _AffineOperator:
        size = len(moments)
        gram = moments[:, :size] + RIDGE * jnp.eye(size, dtype=moments.dtype)
        inverse_scale = jax.lax.rsqrt(jnp.diag(gram))
        eigenvalues, eigenvectors = jnp.linalg.eigh(gram * jnp.outer(inverse_scale, inverse_scale))
        rank_mask = eigenvalues > 8 * float(jnp.finfo(gram.dtype).eps) * eigenvalues[-1]
        inverse_root = safe_divide(as_float(rank_mask), jnp.sqrt(abs(eigenvalues)))
        basis = inverse_scale[:, None] * eigenvectors * inverse_root[None]
        cross = matmul(basis.T, moments[:, size:])
        return cls(matmul(cross[:, :-1], basis), cross[:, -1], basis)

    def compute_coefficients(self, horizons: Int[Array, " J"]) -> Float[jax.Array, "d J"]:
        sums = jax.lax.map(lambda n: sum_matrix_powers(self.matrix, self.reward, n), horizons)
        return matmul(self.basis, sums.T)

    def count_stable_steps(self) -> Int[jax.Array, ""]:
        """Count the backups after which an error has grown by a factor of e."""
        log_radius = jnp.maximum(estimate_log_spectral_radius(self.matrix), 1 / _INFINITE_HORIZON)
        return (1 / log_radius).astype(jnp.int32) + 1

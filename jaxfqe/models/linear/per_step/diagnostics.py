"""The support of a per-step fit, and the stability of its backups."""

from __future__ import annotations

import dataclasses
from collections.abc import Sequence
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jaxtyping import Float

from jaxfqe._core.arrays import safe_divide
from jaxfqe._core.typing import Array
from jaxfqe.features.splines import SplineBasis
from jaxfqe.models.diagnostics import Diagnostics, center_by_step, compute_transition_diagnostics
from jaxfqe.models.linear.leverage import (
    PER_STEP_LOW_SUPPORT_LEVERAGE,
    PER_STEP_UNSUPPORTED_LEVERAGE,
)
from jaxfqe.models.linear.per_step.designs import Gram, build_design
from jaxfqe.models.linear.per_step.layout import StateInputs


class RowStatistics(NamedTuple):
    """What the fit of one step computed for each of its n rows."""

    weight: Float[Array, " n"]
    next_value: Float[Array, " n"]
    residual: Float[Array, " n"]
    next_support: Float[Array, "n 3"]  # `compute_support` at the next state


def invert_gram(gram: Gram) -> Gram:
    """Invert one replicate's `gram`. The result is very large in the directions without data."""
    gram = jax.lax.stop_gradient(gram)
    diagonal, eps = gram.diagonal, jnp.finfo(gram.diagonal.dtype).eps
    # Rounding can make a singular matrix indefinite. A larger shift hides more missing directions.
    small, large = (gram.invert(eps * (m * diagonal + diagonal.mean()) + 1e-20) for m in (64, 1024))
    return jax.tree.map(lambda a, b: jnp.where(jnp.isfinite(a).all(), a, b), small, large)


def compute_support(
    basis: SplineBasis | None, inverse_gram: Gram, states: StateInputs
) -> Float[Array, "n 3"]:
    """Return the probability of any action, of one without support, and of one with low support."""
    inputs, probability = jax.lax.stop_gradient(states).flatten()
    leverage = build_design(basis, inputs).compute_block_leverages(inverse_gram)
    leverage = jnp.pad(leverage, ((0, 0), (0, 1)), constant_values=jnp.inf)
    is_supported = leverage < PER_STEP_UNSUPPORTED_LEVERAGE
    masks = True, ~is_supported, is_supported & (leverage > PER_STEP_LOW_SUPPORT_LEVERAGE)
    totals = jnp.stack([jnp.where(mask, probability, 0).sum(1) for mask in masks], 1)
    return totals.reshape(len(states.probability), -1, 3).sum(1)


def compute_diagnostics(
    initial_probability: Float[Array, " m"],
    initial_support: Float[Array, "m 3"],
    statistics: Sequence[RowStatistics],
    occupancies: Sequence[Float[Array, "T n"]],
    discount: Array,
    horizon: Array,
) -> Diagnostics:
    """Compute the diagnostics from each bucket's `statistics` and `occupancies`.

    A row's occupancy is the derivative of the value in its reward: its weight times Wang et al.'s
    (9). It estimates the target policy's probability of the transition, so each step's should sum
    to at most 1. Where large ones of both signs cancel, the backups amplify every error.
    """
    weights, next_values, residuals, next_supports = zip(*statistics, strict=True)
    next_values = tuple(map(center_by_step, next_values, occupancies))
    weight, next_value, residual, occupancy = (
        jnp.concatenate([bucket.ravel() for bucket in buckets])
        for buckets in (weights, next_values, residuals, occupancies)
    )
    step_occupancy = jnp.concatenate([jnp.abs(bucket).sum(1) for bucket in occupancies])
    has_data = jnp.concatenate([bucket.any(1) for bucket in weights] + [jnp.zeros(1, bool)])

    pairs = zip(occupancies, next_supports, strict=True)
    later_support = jnp.concatenate([(jnp.abs(o)[..., None] * s).sum(1) for o, s in pairs])
    first_support = (initial_probability[:, None] * initial_support).sum(0, keepdims=True)
    support = jnp.concatenate([first_support, discount * later_support])  # [T + 1, 3]
    steps_ahead = jnp.maximum(horizon - jnp.arange(len(support), dtype=support.dtype), 0)
    # After the log's last step, an episode may continue without support until the horizon.
    discounted_steps = safe_divide(1 - discount**steps_ahead, 1 - discount)
    duration = jnp.where(has_data, 1, jnp.where(discount < 1, discounted_steps, steps_ahead))
    total, unsupported, low_support = (duration[:, None] * support).sum(0)
    importance = safe_divide(occupancy, weight)
    return dataclasses.replace(
        compute_transition_diagnostics(weight, importance, next_value, residual**2),
        unseen_share=unsupported / total,
        thin_share=low_support / total,
        unseen_probability=jnp.minimum(jnp.where(steps_ahead > 0, support[:, 1], 0).sum(), 1),
        growth=step_occupancy.max(),
    )

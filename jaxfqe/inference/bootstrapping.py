"""A policy's value with its uncertainty."""

from __future__ import annotations

import dataclasses

import numpy as np

from jaxfqe._core.compat import is_concrete
from jaxfqe._core.executor import concatenate_results
from jaxfqe._core.typing import PRNGKey, PyTree, Scalar
from jaxfqe.episodes import Episodes
from jaxfqe.inference.replication import build_config, run_bootstrap
from jaxfqe.inference.resampling import Resampling
from jaxfqe.inference.result import Bootstrap
from jaxfqe.inference.selection import ModelWithPolicies
from jaxfqe.models import Model
from jaxfqe.policies import PolicyLike, as_policy


def bootstrap(
    key: PRNGKey,
    model: Model,
    data: Episodes,
    policy: PolicyLike,
    horizon: int | None = None,
    discount: Scalar = 1.0,
    initial: PyTree | None = None,
    num_replicates: int = 2000,
    *,
    resampling: Resampling | None = None,
    extend: Bootstrap | None = None,
    batch_size: int | None = None,
    progress: bool = True,
) -> Bootstrap:
    """Estimate the value of `policy`, and refit it on resampled episodes for its intervals.

    It runs under `jit`, `vmap` and `scan`. The weights of a replicate depend only on `key`,
    `resampling` and its index, not on the batch size or the devices.

    Args:
        key: JAX PRNG key.
        model: Estimator family, such as `Tabular(num_states, num_actions)`.
        data: Logged episodes.
        policy: Target policy. See `evaluate` for the accepted types.
        horizon: Number of steps, or None to evaluate until termination. Static under `jit`.
        discount: Discount factor in [0, 1].
        initial: Initial state distribution [S] or observations. None uses the logged ones, whose
            sampling noise the intervals then include.
        num_replicates: Number of bootstrap replicates. Static under `jit`.
        resampling: Resampling scheme: `ByEpisode()` by default, or `ByCluster(ids)`,
            `Subsampled(gamma)`, `Exponential()` or `ByTransition()`.
        extend: Earlier result of the same call, to which the new replicates are appended.
        batch_size: Replicates per batch. None selects it for the device.
        progress: Whether a long eager call shows a progress bar in a terminal or notebook.

    Returns:
        A `Bootstrap` with the estimate and its `replicates` [num_replicates].

    Raises:
        TypeError: If `key`, `model`, `data` or `resampling` has the wrong type.
        ValueError: If a concrete input is invalid or the fit fails. Under a trace, these set
            `status` instead.

    Examples:
        >>> import jax
        >>> import jaxfqe as fqe
        >>> env = fqe.envs.random_mdp(jax.random.key(0), 4, 2)
        >>> uniform = [[0.5, 0.5]] * 4
        >>> data = fqe.envs.rollout(jax.random.key(1), env, uniform, 100, horizon=5)
        >>> result = fqe.bootstrap(jax.random.key(2), fqe.Tabular(4, 2), data, uniform, horizon=5)
        >>> low, high = result.interval(0.9)
        >>> result.replicates.shape, bool(low < result.estimate < high)
        ((2000,), True)
    """
    config = build_config(key, num_replicates, resampling, extend, batch_size, progress)
    models = [ModelWithPolicies(model, [as_policy(policy)])]
    (result,) = run_bootstrap(config, models, data, horizon, discount, initial)
    return result if extend is None else append_replicates(extend, result)


def append_replicates(earlier: Bootstrap, later: Bootstrap) -> Bootstrap:
    """Return `later` with the replicates of `earlier` before its own."""
    if is_concrete(earlier, later) and not (
        earlier.draws.distribution == later.draws.distribution
        and np.array_equal(earlier.draws.key, later.draws.key)
        and earlier.draws.num_units == later.draws.num_units
        and np.isclose(earlier.estimate, later.estimate, 1e-4, 1e-3 * earlier.standard_error)
    ):
        raise ValueError(
            "extend is the result of another call. Pass the same key, model, data, policy and "
            "settings that produced it."
        )
    replicates = concatenate_results([earlier.replicates, later.replicates])
    return dataclasses.replace(later, replicates=replicates)

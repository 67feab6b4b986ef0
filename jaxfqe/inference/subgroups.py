"""Comparisons of the same policies within each subgroup of episodes."""

from __future__ import annotations

import dataclasses
from collections.abc import Hashable, Iterator, Mapping
from typing import Any

import jax
import numpy as np

from jaxfqe._core.formatting import format_value
from jaxfqe._core.typing import ArrayLike, PRNGKey, Scalar
from jaxfqe.episodes import Episodes
from jaxfqe.inference.comparison import Comparison, compare
from jaxfqe.inference.resampling import ByCluster
from jaxfqe.models import Model
from jaxfqe.policies import PolicyLike, as_policy

MAX_SUBGROUP_COUNT = 50


def compare_subgroups(
    key: PRNGKey,
    model: Model,
    data: Episodes,
    policies: Mapping[Hashable, PolicyLike],
    subgroups: ArrayLike,
    horizon: int | None = None,
    discount: Scalar = 1.0,
    **options: Any,
) -> dict[Hashable, Comparison]:
    """Compare the policies within each subgroup, with a model of that subgroup's episodes alone.

    The model therefore need not see the subgroup. Differences between policies are paired within a
    subgroup, and the subgroups have independent resampling weights.

    Args:
        key: JAX PRNG key.
        model: Estimator family, such as `Auto()`.
        data: Concrete episodes.
        policies: Mapping from name to target policy.
        subgroups: The label [K] of each episode, which must be known before its first action.
            `io.assign_subgroups` reads it from a column.
        horizon: Number of steps, or None to evaluate until termination.
        discount: Discount factor in [0, 1].
        **options: Other arguments of `compare`, such as `num_replicates` and `minimize`.

    Returns:
        The `Comparison` of each subgroup, in sorted order of the labels.

    Raises:
        ValueError: If `subgroups` has the wrong shape, a missing label or over 50 labels, or if a
            subgroup cannot be evaluated.

    Examples:
        >>> import jax
        >>> import jaxfqe as fqe
        >>> data = fqe.read({"action": [0, 1] * 4, "reward": [0, 1, 0, 3, 0, 5, 0, 7]})
        >>> sex, policies = ["f"] * 4 + ["m"] * 4, {"none": [0], "drug": [1]}
        >>> key, model = jax.random.key(0), fqe.Tabular(1, 2)
        >>> results = fqe.compare_subgroups(key, model, data, policies, sex)
        >>> [float(result.difference("drug", "none").estimate) for result in results.values()]
        [2.0, 6.0]
    """
    data, comparisons = data.remove_padding(), {}
    targets = {name: as_policy(policy) for name, policy in policies.items()}
    for index, (label, episodes) in enumerate(_split_episodes(subgroups, data.num_episodes)):
        rows, subgroup_options = data.get_row_indices(episodes), dict(options)
        if isinstance(resampling := options.get("resampling"), ByCluster):
            cluster = np.asarray(resampling.cluster)[episodes]
            subgroup_options["resampling"] = dataclasses.replace(resampling, cluster=cluster)
        try:
            comparisons[label] = compare(
                jax.random.fold_in(key, index),
                model,
                data.select(episodes),
                {name: policy.select(rows) for name, policy in targets.items()},
                horizon,
                discount,
                **subgroup_options,
            )
        except ValueError as error:
            raise ValueError(f"in subgroup {format_value(label)}: {error}") from None
    return comparisons


def _split_episodes(
    subgroups: ArrayLike, num_episodes: int
) -> Iterator[tuple[Hashable, np.ndarray]]:
    """Yield each label with the indices of its episodes."""
    labels = np.asarray(subgroups)
    if labels.shape != (num_episodes,):
        raise ValueError(
            f"subgroups has shape {labels.shape}, but the log has {num_episodes} episodes. "
            "Pass one label per episode."
        )
    if (missing := np.flatnonzero((labels != labels) | (labels == np.array(None)))).size:
        raise ValueError(f"subgroups[{missing[0]}] is missing. Give every episode a label.")
    distinct, indices, counts = np.unique(labels, return_inverse=True, return_counts=True)
    if len(distinct) > MAX_SUBGROUP_COUNT:
        raise ValueError(
            f"there are {len(distinct):,} subgroups, but the limit is {MAX_SUBGROUP_COUNT}. Group "
            "the values, for example as 'age > 50'."
        )
    if counts.min() < 2:
        raise ValueError(
            f"subgroup {format_value(distinct.item(counts.argmin()))} has 1 episode, but an "
            "interval needs at least 2. Merge it with another subgroup."
        )
    for index, label in enumerate(distinct.tolist()):
        yield label, np.flatnonzero(indices == index)

"""Conversion of the `policy` argument to a `Policy`."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

from jaxfqe._core.arrays import as_array
from jaxfqe._core.typing import ArrayLike
from jaxfqe.policies.base import Policy
from jaxfqe.policies.functions import Function
from jaxfqe.policies.host import Host, is_host_policy
from jaxfqe.policies.tables import ActionTable, Table

# A table [S, A] or [S], a function of one observation, or a fitted classifier or torch module.
type PolicyLike = Policy | ArrayLike | Callable[..., Any]


def as_policy(policy: PolicyLike) -> Policy:
    """Convert a `policy` argument to a `Policy`.

    Args:
        policy: A `Policy`, a table of probabilities [S, A], a table of actions [S], a function from
            one observation to probabilities [A], a scikit-learn estimator or a torch module.

    Returns:
        `policy` itself, or a `Table`, `ActionTable`, `Function` or `Host`.

    Raises:
        ValueError: If `policy` is none of these.

    Examples:
        >>> from jaxfqe.policies import as_policy
        >>> type(as_policy([[0.5, 0.5]])).__name__, type(as_policy([1, 0])).__name__
        ('Table', 'ActionTable')
    """
    if isinstance(policy, Policy):
        return policy
    if is_host_policy(policy):
        return Host(policy)
    if callable(policy):
        return Function(policy)  # ty: ignore[invalid-argument-type]
    table = as_array(policy)
    if table.dtype.kind in "OSU" or table.ndim not in (1, 2):
        raise ValueError(
            "policy must be an [S, A] table of probabilities, an [S] table of actions or a "
            f"function of one observation, but is {type(policy).__name__} of shape {table.shape}."
        )
    return Table(table) if table.ndim == 2 else ActionTable(table)

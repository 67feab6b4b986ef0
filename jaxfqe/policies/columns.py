"""Policies that were precomputed for each row of one log."""

from __future__ import annotations

import dataclasses

import jax
import numpy as np
from jaxtyping import Bool, Int, Shaped

from jaxfqe._core.arrays import take
from jaxfqe._core.pytree import pytree, static
from jaxfqe._core.typing import Array, StatusCode
from jaxfqe._core.validation import OK
from jaxfqe.episodes import Episodes
from jaxfqe.policies.base import ActionDistribution, Policy, PolicyInputs

_TOLERANCE = 1e-3  # between probabilities that were rounded for a file


@pytree
class Columns(Policy):
    """A policy that is defined only at the rows of a log, by columns of its table.

    If its distribution is a function of the state id, it is also defined at state ids.

    Attributes:
        before: Distribution at each row's observation.
        after: Distribution at each row's next observation.
        by_state: Distribution in each state, or None. Its last entry serves all larger ids.
        no_after: The error message if `after` is incomplete.
        no_table: The error message if `by_state` is None.
    """

    distribution: ActionDistribution
    next_distribution: ActionDistribution
    by_state: ActionDistribution | None
    next_error: str = static(default="")
    table_error: str = static(default="")

    @classmethod
    def from_distributions(
        cls,
        data: Episodes,
        distribution: ActionDistribution,
        next_distribution: ActionDistribution,
        has_next: Bool[Array, " N"],
    ) -> Columns:
        """Build the policy from distributions [N, m]. `has_next` marks the valid next ones."""
        is_missing = ~has_next & ~data.terminated & data.valid
        table, table_error = _build_state_table(
            data, distribution, next_distribution, has_next & ~data.terminated
        )
        next_error = ""
        if table is not None:
            next_distribution = _take_clipped(table, data.next_observation)
        elif is_missing.any():
            next_error = (
                "the policy's columns do not say what it does after "
                f"{data.format_row_location(int(is_missing.argmax()))}, where the episode was "
                "truncated. Add columns for the next observation, with the prefix 'next_', or "
                "pass `next_observation=False`."
            )
        return cls(distribution, next_distribution, table, next_error, table_error)

    @property
    def num_actions(self) -> int:
        """The number of action ids that its distributions span."""
        if self.distribution.action is None or self.next_distribution.action is None:
            return self.distribution.probability.shape[1]
        return (
            max(int(self.distribution.action.max()), int(self.next_distribution.action.max())) + 1
        )

    def choose(self, inputs: PolicyInputs) -> tuple[ActionDistribution, StatusCode]:
        if inputs.row is not None:
            if inputs.is_next and self.next_error:
                raise ValueError(self.next_error)
            return _take_clipped(
                self.next_distribution if inputs.is_next else self.distribution, inputs.row
            ), OK
        if self.by_state is None:
            raise ValueError(self.table_error)
        return _take_clipped(self.by_state, inputs.observation), OK

    def select(self, rows: Int[Array, " n"]) -> Columns:
        return dataclasses.replace(
            self,
            distribution=take(self.distribution, rows),
            next_distribution=take(self.next_distribution, rows),
        )


def _take_clipped(table: ActionDistribution, index: Shaped[Array, " n"]) -> ActionDistribution:
    return take(table, index.astype(np.int32).clip(0, len(table.probability) - 1))


def _build_state_table(
    data: Episodes,
    distribution: ActionDistribution,
    next_distribution: ActionDistribution,
    has_next: Bool[Array, " N"],
) -> tuple[ActionDistribution | None, str]:
    """Return the distribution in each state, or None and the reason that there is no such table."""
    next_rows = np.flatnonzero(has_next)
    states = np.concatenate([data.next_observation[next_rows], data.observation])
    has_ids = states.ndim == 1 and states.dtype.kind in "iu"
    if not has_ids or states.min() < 0 or states.max() > 100 * len(states) + 10_000:
        return None, (
            "a policy from columns is defined only at the rows of its log, but is evaluated at "
            "other observations. Omit `initial`, or pass the policy as a table or a function."
        )
    rows = np.concatenate([next_rows, np.arange(len(has_next))])
    entries = jax.tree.map(
        lambda next_leaf, leaf: np.concatenate([next_leaf[next_rows], leaf]),
        next_distribution,
        distribution,
    )
    representative = np.full(int(states.max()) + 2, -1)
    representative[states] = np.arange(len(states))
    table = take(entries, representative)
    for leaf, table_leaf in zip(jax.tree.leaves(entries), jax.tree.leaves(table), strict=True):
        is_different = abs(leaf - table_leaf[states]).reshape(len(states), -1).max(1) > _TOLERANCE
        if is_different.any():
            index = is_different.argmax()
            state = states[index]
            return None, (
                f"the policy's columns differ between {data.format_row_location(rows[index])} and "
                f"{data.format_row_location(rows[representative[state]])}, although both are in "
                f"state {data.labels.get_state_label(state)!r}. Add the policy's other inputs to "
                "`observation`."
            )
    if table.action is None:
        table.probability[representative < 0] = 1 / table.probability.shape[1]
    return table, ""

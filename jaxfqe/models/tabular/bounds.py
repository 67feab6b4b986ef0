"""Bounds on a log's sizes, so that a traced program need not assume the worst case."""

from __future__ import annotations

import dataclasses
from typing import Protocol

import numpy as np

from jaxfqe._core.typing import Array, StatusCode
from jaxfqe._core.validation import OK, Status, require, require_integer


class TabularDynamics(Protocol):
    """The attributes of `envs.FiniteMDP` that bound its logs."""

    @property
    def num_states(self) -> int: ...
    @property
    def num_actions(self) -> int: ...
    @property
    def probability(self) -> Array: ...
    @property
    def next_state(self) -> Array: ...
    @property
    def terminated(self) -> Array: ...
    @property
    def initial(self) -> Array: ...


@dataclasses.dataclass(frozen=True)
class Bounds:
    """Upper bounds on the sizes of a log, which make `Tabular` faster under `jit`.

    None means no bound. Termination counts as one next state. A log that exceeds a bound raises
    `ValueError`, or sets the status under a trace.

    Args:
        successors: Distinct next states of any one state, over all its actions. This bound matters
            most; on a grid it is 4 or 5.
        states: Distinct states in which an action is taken.
        transitions: Distinct triples of a state, an action and a next state.

    Raises:
        ValueError: If a bound is not a positive integer.
    """

    successors: int | None = None
    states: int | None = None
    transitions: int | None = None

    def __post_init__(self) -> None:
        for name, bound in dataclasses.asdict(self).items():
            if bound is not None:
                require_integer(f"the bound on {name}", bound)

    def require(self, name: str, count: Array) -> StatusCode:
        """Check one size of a log.

        Args:
            name: "successors", "states" or "transitions".
            count: That size of the log.

        Returns:
            The status of a traced `count`.

        Raises:
            ValueError: If a concrete `count` exceeds the bound.
        """
        if (bound := getattr(self, name)) is None:
            return OK
        return require(
            count <= bound,
            Status.OUT_OF_RANGE,
            lambda: f"the log has {count} {name}, but the model's bound is {bound}. Increase it.",
        )


def compute_bounds(mdp: TabularDynamics) -> Bounds:
    """Return the bounds that hold for every log of `mdp`."""
    state, action, _ = outcomes = np.nonzero(mdp.probability)
    next_state = np.where(mdp.terminated, mdp.num_states, mdp.next_state)[outcomes].astype(int)
    is_reachable = np.append(np.asarray(mdp.initial) > 0, False)
    is_reachable[next_state] = True
    edge: np.ndarray = state * (mdp.num_states + 1) + next_state
    edge, action = edge[is_reachable[state]], action[is_reachable[state]]
    successors = np.bincount(np.unique(edge) // (mdp.num_states + 1))
    transitions = np.unique(edge * mdp.num_actions + action)
    return Bounds(int(successors.max()), int(is_reachable[:-1].sum()), len(transitions))

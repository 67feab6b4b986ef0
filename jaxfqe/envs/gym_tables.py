"""Opening Gymnasium envs, and reading the transition tables of its toy-text envs."""

from __future__ import annotations

import contextlib
from collections.abc import Generator
from typing import TYPE_CHECKING, Any

import numpy as np

if TYPE_CHECKING:
    import gymnasium

_OUTCOME_FIELDS = ("probability", "next_state", "reward", "terminated")


@contextlib.contextmanager
def open_env(env: gymnasium.Env | str, **options: Any) -> Generator[gymnasium.Env]:
    """Yield `env`, or for an id `gymnasium.make(env, **options)`, which is closed on exit."""
    if isinstance(env, str):
        import gymnasium

        with gymnasium.make(env, **options) as gym_env:
            yield gym_env
    elif options:
        raise ValueError(
            f"{', '.join(options)} cannot apply to an env instance. "
            "Pass the env's id, or pass these options to `gymnasium.make`."
        )
    else:
        yield env


def read_outcomes(env: gymnasium.Env | str, **options: Any) -> dict[str, Any]:
    """Return the arguments of `FiniteMDP.from_outcomes`, from `P[s][a] = [(p, s', r, done)]`."""
    with open_env(env, **options) as gym_env:
        unwrapped = getattr(gym_env, "unwrapped", gym_env)
    if not (hasattr(unwrapped, "P") and hasattr(unwrapped, "initial_state_distrib")):
        raise ValueError(
            f"env {unwrapped} has no `P` and `initial_state_distrib` tables. Build the MDP with "
            "`FiniteMDP.from_arrays`, or use `collect` to log episodes from the env."
        )
    if getattr(unwrapped, "fickle_passenger", False):
        raise ValueError(
            "env has fickle_passenger=True, which its `P` table does not model. "
            "Make it with `fickle_passenger=False`, or use `collect`."
        )
    table: Any = unwrapped.P
    num_states, num_actions = len(table), len(table[0])
    pairs = [table[state][action] for state, action in np.ndindex(num_states, num_actions)]
    num_outcomes = max(map(len, pairs))
    padded = [[*outcomes, *[(0, 0, 0, 0)] * (num_outcomes - len(outcomes))] for outcomes in pairs]
    fields = np.moveaxis(np.array(padded, float), -1, 0).reshape(4, num_states, num_actions, -1)
    return dict(zip(_OUTCOME_FIELDS, fields, strict=True), initial=unwrapped.initial_state_distrib)

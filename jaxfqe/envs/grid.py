"""Stochastic gridworlds, defined by text maps."""

from __future__ import annotations

from collections.abc import Mapping, Sequence

import numpy as np
from jaxtyping import Int, Shaped

from jaxfqe._core.pytree import pytree, static
from jaxfqe._core.validation import require_fraction
from jaxfqe.envs.finite import FiniteMDP

MOVES = ((-1, 0), (0, 1), (1, 0), (0, -1))  # up, right, down, left, as (row, column)
_DEFAULT_REWARDS = {"S": -1.0, ".": -1.0, "G": -1.0, "X": -50.0, "#": 0.0}

_CLIFF_MAP = """
    ............
    ............
    ............
    SXXXXXXXXXXG
"""


@pytree
class Gridworld(FiniteMDP):
    """A `FiniteMDP` whose state `row * columns + column` is that cell of `layout`.

    Build it with `gridworld` or `cliff`.

    Attributes:
        layout: The rows of the map, with one symbol per cell.
    """

    layout: tuple[str, ...] = static(default=())

    @property
    def shape(self) -> tuple[int, int]:
        """The numbers of rows and columns."""
        return len(self.layout), len(self.layout[0])


def gridworld(
    text_map: str | Sequence[str],
    slip: float = 0.0,
    *,
    rewards: Mapping[str, float] | None = None,
    terminal: str = "GX",
) -> Gridworld:
    """Build a grid with the actions up, right, down and left. Walls and edges block a move.

    Args:
        text_map: Rows of `S` (start), `.` (floor), `#` (wall), `G` (goal) and `X` (pit).
        slip: Probability that a uniformly random action replaces the chosen one.
        rewards: Reward for entering a cell, by symbol. It may add symbols. The defaults are -50
            for `X` and -1 for the others.
        terminal: The symbols that terminate the episode.

    Returns:
        The MDP, whose initial distribution is uniform over the `S` cells.

    Raises:
        ValueError: If the map is ragged, has an unknown symbol or has no start.

    Examples:
        >>> from jaxfqe import envs
        >>> maze = envs.gridworld(["S#G", "..."])
        >>> maze.shape, round(envs.exact_value(maze, envs.optimal_policy(maze)), 6)
        ((2, 3), -4.0)
    """
    slip = require_fraction("slip", slip)
    rewards = _DEFAULT_REWARDS | dict(rewards or {})
    layout = _parse_layout(text_map, rewards)
    cells = np.array([list(row) for row in layout])
    symbol = cells.ravel()
    next_state = _compute_next_states(cells)[
        :, None, :
    ]  # each action's outcomes are the four moves
    mdp = FiniteMDP.from_outcomes(
        probability=np.broadcast_to((1 - slip) * np.eye(4) + slip / 4, (cells.size, 4, 4)),
        next_state=next_state,
        reward=np.array([rewards[cell] for cell in symbol])[next_state],
        terminated=np.isin(symbol, [*terminal, "#"])[next_state],
        initial=(symbol == "S") / np.sum(symbol == "S"),
    )
    return Gridworld(**vars(mdp), layout=layout)


def cliff(slip: float = 0.15) -> Gridworld:
    """Build CliffWalking as in Hao et al. (2021), C.1.

    Args:
        slip: Probability that a uniformly random action replaces the chosen one.

    Returns:
        A 4 x 12 grid. A step has reward -1; a fall has reward -50 and terminates the episode.

    Raises:
        ValueError: If `slip` is outside [0, 1].
    """
    return gridworld(_CLIFF_MAP, slip)


def _parse_layout(text_map: str | Sequence[str], symbols: Mapping[str, float]) -> tuple[str, ...]:
    lines = text_map.splitlines() if isinstance(text_map, str) else text_map
    layout = tuple("".join(line.split()) for line in lines if line.strip())
    for index, row in enumerate(layout):
        if len(row) != len(layout[0]):
            raise ValueError(
                f"row {index} of text_map has {len(row)} cells but row 0 has {len(layout[0])}. "
                "Pad it with `#`."
            )
        if unknown := sorted(set(row) - set(symbols)):
            raise ValueError(
                f"row {index} of text_map contains {unknown[0]!r}. Use one of "
                f"{''.join(symbols)!r}, or add the symbol to `rewards`."
            )
    if not any("S" in row for row in layout):
        raise ValueError("text_map has no start. Mark at least one cell with `S`.")
    return layout


def _compute_next_states(cells: Shaped[np.ndarray, "rows columns"]) -> Int[np.ndarray, "S 4"]:
    """Return the destination of each move. Walls are unreachable, and lead to themselves."""
    state = np.arange(cells.size)[:, None]
    row, column = np.divmod(state, cells.shape[1])
    row_offset, column_offset = np.transpose(MOVES)
    target = np.ravel_multi_index(
        (row + row_offset, column + column_offset), cells.shape, mode="clip"
    )
    is_wall = cells.ravel() == "#"
    return np.where(is_wall[target] | is_wall[state], state, target)

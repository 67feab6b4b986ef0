"""A gridworld's map, with values as colors and a policy as arrows."""

from __future__ import annotations

from typing import Any

import numpy as np
from jaxtyping import Bool, Float, Shaped

from jaxfqe._core.typing import ArrayLike
from jaxfqe.envs.grid import MOVES, Gridworld
from jaxfqe.envs.tabulate import tabulate_policy
from jaxfqe.plots.style import GREEN, RED, VERBATIM, Axes, get_or_create_axes
from jaxfqe.policies import PolicyLike, as_policy

_WALL_COLOR, _FLOOR_COLOR = "#333333", "#F2F2F2"
_MIN_ARROW_PROBABILITY = 0.05


def gridworld(
    env: Gridworld,
    values: ArrayLike | None = None,
    policy: PolicyLike | None = None,
    *,
    ax: Axes | None = None,
) -> Axes:
    """Draw the map of a gridworld.

    Args:
        env: A result of `envs.gridworld` or `envs.cliff`.
        values: State values [S], or Q-values [S, A], which are averaged over `policy` or, without
            one, maximized. NaN leaves a cell blank.
        policy: Any policy except a `Sampler`. An arrow's length is the square root of its action's
            probability.
        ax: Axes to draw on. None creates a figure.

    Returns:
        The axes.

    Raises:
        ValueError: If `env` is not a `Gridworld`, or `values` or `policy` has the wrong shape.
    """
    from matplotlib.colors import to_rgb

    if not isinstance(env, Gridworld):
        raise ValueError(f"env is a {type(env).__name__}, which has no map. Pass a `Gridworld`.")
    table = None
    if policy is not None:
        table = np.asarray(tabulate_policy(as_policy(policy), env.num_states, len(MOVES))[0])
    state_values = None if values is None else _compute_state_values(env, values, table)
    symbols = np.array([list(row) for row in env.layout]).ravel()
    num_rows, num_columns = env.shape
    cell_size = min(0.6, 9 / max(env.shape))
    figure_size = cell_size * num_columns + 1.4, max(cell_size * num_rows + 0.3, 1.6)
    ax = get_or_create_axes(ax, figure_size)

    colors = _get_cell_colors(env, symbols)
    is_floor = colors == _FLOOR_COLOR
    ax.imshow(np.reshape([to_rgb(color) for color in colors], (*env.shape, 3)))
    is_dark = ~is_floor
    if state_values is not None:
        masked_values = np.ma.masked_invalid(np.where(is_floor, state_values, np.nan))
        image = ax.imshow(masked_values.reshape(env.shape), cmap="Blues", alpha=1)
        ax.figure.colorbar(image, cax=ax.inset_axes((1.02, 0, 0.3 / num_columns, 1)), label="Value")
        is_dark |= np.ma.filled(np.ma.asarray(image.norm(masked_values)) > 0.6, False)
    foreground = np.where(is_dark, "white", "black")
    if table is not None:
        _draw_arrows(ax, table * is_floor[:, None], foreground, num_columns)
    _draw_symbols(ax, symbols, is_floor & (table is not None), foreground, num_columns)
    ax.hlines(np.arange(1, num_rows) - 0.5, -0.5, num_columns - 0.5, "white", linewidth=0.6)
    ax.vlines(np.arange(1, num_columns) - 0.5, -0.5, num_rows - 0.5, "white", linewidth=0.6)
    ax.set(xticks=[], yticks=[], xlim=(-0.5, num_columns - 0.5), ylim=(num_rows - 0.5, -0.5))
    return ax


def _compute_state_values(
    env: Gridworld, values: ArrayLike, table: Float[np.ndarray, "S A"] | None
) -> Float[np.ndarray, " S"]:
    array = np.asarray(values, float)
    if array.shape == (env.num_states, len(MOVES)):
        return array.max(1) if table is None else np.where(table > 0, table * array, 0).sum(1)
    if array.shape not in ((env.num_states,), env.shape):
        raise ValueError(
            f"values has shape {array.shape}. Pass one value for each of the {env.num_states} "
            f"states, or one for each of their {len(MOVES)} actions."
        )
    return array.ravel()


def _get_cell_colors(env: Gridworld, symbols: Shaped[np.ndarray, " S"]) -> Shaped[np.ndarray, " S"]:
    """Color a terminal cell red if its reward is below that of every nonterminal step."""
    terminated, next_state, reward = map(np.asarray, (env.terminated, env.next_state, env.reward))
    colors = np.full(len(symbols), _FLOOR_COLOR)
    is_pit = (reward < reward[~terminated].min(initial=0)) | (symbols[next_state] == "X")
    colors[next_state[terminated]] = np.where(is_pit[terminated], RED, GREEN)
    colors[symbols == "#"] = _WALL_COLOR
    return colors


def _draw_symbols(
    ax: Axes,
    symbols: Shaped[np.ndarray, " S"],
    has_arrows: Bool[np.ndarray, " S"],
    colors: Shaped[np.ndarray, " S"],
    num_columns: int,
) -> None:
    for state in np.flatnonzero(~np.isin(symbols, [".", "#"])):
        row, column = divmod(state, num_columns)
        offset = 0.32 * has_arrows[state]
        font: dict[str, Any] = {
            "color": colors[state],
            "size": 7 if offset else 10,
            "weight": "bold",
        } | VERBATIM
        ax.text(column - offset, row - offset, symbols[state], ha="center", va="center", **font)


def _draw_arrows(
    ax: Axes, table: Float[np.ndarray, "S A"], colors: Shaped[np.ndarray, " S"], num_columns: int
) -> None:
    state, action = np.nonzero(table >= _MIN_ARROW_PROBABILITY)
    dy, dx = 0.45 * np.sqrt(table[state, action]) * np.array(MOVES)[action].T
    y, x = np.divmod(state, num_columns)
    ax.quiver(
        *(x, y, dx, dy),
        color=colors[state].tolist(),
        units="xy",
        angles="xy",
        scale_units="xy",
        scale=1,
        width=0.04,
        headwidth=4.5,
        headlength=4.5,
        headaxislength=4,
        minshaft=2.5,
    )

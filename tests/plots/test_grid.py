"""The plot of a gridworld."""

import numpy as np
import pytest
from matplotlib.colors import to_hex

from jaxfqe import envs, plots
from jaxfqe.plots.style import GREEN, RED

MAZE = envs.gridworld(["S.#", "$XG"], rewards={"$": 1.0})
Q = np.arange(24.0).reshape(6, 4)
POLICY = np.array([[0, 1, 0, 0], [0.36, 0, 0.64, 0], *[[0, 0, 0, 1]] * 4])


@pytest.mark.quick
def test_the_map_distinguishes_goals_from_pits_and_shows_its_symbols():
    ax = plots.gridworld(MAZE)
    colors = [to_hex(color).upper() for color in ax.images[0].get_array()[1]]
    assert colors[1:] == [RED, GREEN]
    symbols = {text.get_text(): text.get_position() for text in ax.texts}
    assert symbols == {"S": (0, 0), "$": (0, 1), "X": (1, 1), "G": (2, 1)}


@pytest.mark.parametrize(
    ("values", "policy", "expected"),
    [
        (np.arange(6), None, [0, 1, 3]),
        (np.arange(6).reshape(2, 3), None, [0, 1, 3]),
        ([0, np.nan, 2, 3, 4, 5], None, [0, 3]),
        (Q, None, [3, 7, 15]),
        (Q, POLICY, [1, 0.36 * 4 + 0.64 * 6, 15]),
    ],
)
def test_values_color_only_the_floor_cells(values, policy, expected):
    image = plots.gridworld(MAZE, values, policy).images[-1].get_array()
    np.testing.assert_allclose(image.compressed(), expected, 1e-6)


def test_arrows_point_in_the_direction_of_each_likely_action():
    ax = plots.gridworld(MAZE, policy=POLICY)
    arrows = ax.collections[0]
    assert arrows.get_offsets().tolist() == [[0, 0], [1, 0], [1, 0], [0, 1]]
    lengths = np.stack([arrows.U, arrows.V], 1) / arrows.U[0]
    np.testing.assert_allclose(lengths, [[1, 0], [0, -0.6], [0, 0.8], [-1, 0]], 1e-6)
    assert ax.yaxis_inverted()


def test_errors_name_the_invalid_argument():
    with pytest.raises(ValueError, match="each of the 6 states"):
        plots.gridworld(MAZE, np.zeros(5))
    with pytest.raises(ValueError, match="has no map"):
        plots.gridworld(envs.MountainCar())

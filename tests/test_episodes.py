import jax
import numpy as np
import pytest

import jaxfqe as fqe
from tests import oracles

ROWS = {
    "episode": ["b", "a", "b", "c", "a", "b"],
    "observation": [0, 3, 1, 5, 4, 2],
    "action": [0, 1, 0, 1, 0, 1],
    "reward": [1.0, 10.0, 2.0, 7.0, 20.0, 4.0],
    "next_observation": [1, 4, 2, 0, 5, 3],
    "terminated": [False, False, False, True, False, True],
}


@pytest.mark.quick
def test_interleaved_rows_become_ragged_episodes_in_the_order_of_their_ids():
    data = fqe.Episodes.from_transitions(**ROWS)
    assert data.labels.episodes.tolist() == ["a", "b", "c"]
    assert data.length.tolist() == [2, 3, 1]
    assert data.step.tolist() == [0, 1, 0, 1, 2, 0]
    assert data.returns(0.5).tolist() == [20, 3, 7]
    assert data.returns(horizon=1).tolist() == [10, 1, 7]
    assert repr(data) == "Episodes(3 episodes, 6 transitions; 2 terminated, 1 truncated)"


def test_memory_is_linear_in_the_transition_count():
    episode = np.concatenate([np.zeros(5000, int), np.arange(5000)])
    zeros = np.zeros(len(episode), np.int32)
    data = fqe.Episodes.from_transitions(**dict.fromkeys(ROWS, zeros) | {"episode": episode})
    assert sum(leaf.nbytes for leaf in jax.tree.leaves(data)) < 40 * len(episode)


def test_traced_and_eager_grouping_are_equal():
    build = jax.jit(lambda rows: fqe.Episodes.from_transitions(**rows, max_episodes=50))
    log = oracles.draw_log(0)
    for seed in range(5):
        rows = log | {"episode": np.random.default_rng(seed).permutation(40)[log["episode"]]}
        traced, eager = build(rows).remove_padding(), oracles.build_episodes(rows)
        jax.tree.map(np.testing.assert_array_equal, traced, eager)


@pytest.mark.parametrize("dtype", [bool, np.int8, np.int64, np.float16])
def test_columns_of_any_dtype_trace_with_strict_promotion(dtype, tolerance):
    @jax.jit
    def compute_returns(flags):
        data = fqe.Episodes.from_transitions(
            **dict.fromkeys([*ROWS, "propensity", "from_start", "valid"], flags)
            | {"terminated": flags.at[:3].set(dtype(0))}
        )
        return data.returns(0.5), data.status

    with jax.numpy_dtype_promotion("strict"), jax.numpy_rank_promotion("raise"):
        returns, status = compute_returns(np.array([1, 0, 1, 1], dtype))
    assert (returns.tolist(), status) == ([1.75, 0, 0, 0], fqe.Status.OK)


def test_padding_values_are_ignored():
    valid = np.array([[True, True], [True, False]])
    columns = dict.fromkeys(["observation", "action", "next_observation"], np.zeros((2, 2), int))
    data = fqe.Episodes.from_padded(
        valid=valid, reward=[[1.0, 2.0], [4.0, np.nan]], terminated=~valid, **columns
    )
    assert data.returns().tolist() == [3, 4]


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"reward": [1, 1, np.nan, 1, 1, 1]}, "reward is NaN or infinite in episode 'b', row 2"),
        ({"reward": [1, 1, 1, 1e60, 1, 1]}, "reward is NaN or infinite in episode 'c', row 3"),
        ({"action": [0, 1]}, "action has 2 rows but episode has 6"),
        ({"action": list("abcdef")}, "action has dtype .* must be numeric"),
        ({"observation": np.zeros((6, 2))}, "shapes must be equal"),
        ({"terminated": [1, 0, 0, 0, 0, 0]}, "true in episode 'b', row 0, but the episode has"),
        ({"terminated": [0, 0, 0, 2, 0, 0]}, "terminated is 2 in episode 'c', row 3"),
        ({"propensity": [1, 1, 1, 1, 0, 1]}, "propensity is 0.0 in episode 'a', row 4"),
        ({"episode": [0, 0, 1, np.nan, 2, 2]}, "episode is NaN or infinite in row 3"),
        ({name: [] for name in ROWS}, "the log is empty"),
    ],
)
def test_errors_name_the_invalid_column(change, message):
    with pytest.raises(ValueError, match=message):
        fqe.Episodes.from_transitions(**ROWS | change)


@pytest.mark.quick
def test_invalid_columns_set_a_status_under_a_trace():
    build = jax.jit(lambda rows: fqe.Episodes.from_transitions(**rows, max_episodes=40).status)
    log = oracles.draw_log(0)
    assert build(log) == fqe.Status.OK
    assert build(log | {"reward": log["reward"] * np.inf}) == fqe.Status.NOT_FINITE
    assert build(log | {"episode": np.arange(len(log["reward"]))}) == fqe.Status.BAD_EPISODES

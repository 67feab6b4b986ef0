import jax
import numpy as np
import pytest

import jaxfqe as fqe
from jaxfqe._core.padding import get_padded_episode_count, get_padded_size, get_power_of_two
from jaxfqe._core.pytree import get_signature
from jaxfqe.inference.fitting import build_task
from jaxfqe.inference.selection import prepare_model
from jaxfqe.models import Selection
from tests import oracles

pytestmark = pytest.mark.quick

SIZES = np.array([*range(1, 5000), *(2**k + d for k in range(13, 40) for d in (-1, 0, 1))])


@pytest.mark.parametrize(
    ("pad_size", "min_size", "max_ratio", "sizes_per_doubling"),
    [
        (get_padded_size, 8, 1.3, 3),
        (get_power_of_two, 1, 2, 1),
        (get_padded_episode_count, 128, 2, 3),
    ],
)
def test_padding_is_pure_monotone_idempotent_and_bounded(
    pad_size, min_size, max_ratio, sizes_per_doubling
):
    padded = np.array([pad_size(size) for size in SIZES])
    assert [pad_size(size) for size in SIZES[::-1]] == padded[::-1].tolist()
    assert [pad_size(size) for size in padded] == padded.tolist()
    assert pad_size(0) == padded[0] == min_size
    assert (np.diff(padded) >= 0).all()
    assert ((padded >= SIZES) & (padded < max_ratio * np.maximum(SIZES, min_size))).all()
    assert len(set(padded[(SIZES > 2048) & (SIZES <= 4096)])) == sizes_per_doubling


def test_round_sizes_have_little_padding():
    assert list(map(get_padded_size, (100, 1000, 5000, 10_000))) == [104, 1024, 5120, 10_240]


def get_estimator_signature(model, num_episodes):
    data = oracles.build_episodes(oracles.draw_log(num_episodes, num_episodes))
    task, _ = build_task(data, oracles.draw_policy(0), 5, 1.0, None)
    return get_signature(prepare_model(Selection(model), [task.policy], task).estimators)


@pytest.mark.parametrize(
    "model",
    [fqe.Tabular(6, 3), fqe.Linear(lambda state, action: jax.nn.one_hot(3 * state + action, 18))],
    ids=["tabular", "linear"],
)
def test_shapes_do_not_depend_on_the_order_of_calls(model):
    counts = [100, 120, 140, 1100]
    ascending = [get_estimator_signature(model, count) for count in counts]
    descending = [get_estimator_signature(model, count) for count in reversed(counts)]
    assert ascending == descending[::-1]


def test_tabular_logs_of_many_sizes_share_few_shapes():
    counts = np.geomspace(20, 2000, 60).astype(int)
    assert len({get_estimator_signature(fqe.Tabular(6, 3), count) for count in counts}) <= 12

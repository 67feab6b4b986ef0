"""Tables, functions, samplers and time-varying policies, evaluated at the rows of a log."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest

from jaxfqe import Episodes
from jaxfqe._core.validation import Status
from jaxfqe.policies import Deterministic, PolicyInputs, Sampler, TimeVarying, as_policy, map_rows

TABLE = np.array([[0.5, 0.5], [1.0, 0.0], [0.25, 0.75]])
LOG = Episodes.from_transitions(
    episode=["p", "p", "p", "q"],
    observation=[0, 1, 2, 1],
    action=[0, 0, 1, 0],
    reward=[0, 0, 0, 0],
    next_observation=[1, 2, -9, 0],  # invalid successor termination
    terminated=[False, False, True, False],
)
INPUTS, NEXT_INPUTS = (
    PolicyInputs.from_observations(LOG, np.arange(4)),
    PolicyInputs.from_next_observations(LOG),
)
IS_NONTERMINAL = ~LOG.terminated


@pytest.mark.quick
@pytest.mark.parametrize("policy", [TABLE, TABLE.tolist(), lambda state: jnp.array(TABLE)[state]])
def test_probabilities_are_those_of_the_next_state(policy):
    distribution, status = as_policy(policy).choose(NEXT_INPUTS)
    np.testing.assert_allclose(distribution.probability[IS_NONTERMINAL], TABLE[[1, 2, 0]])
    assert distribution.action is None
    assert status == 0


def test_a_table_of_actions_has_probability_one():
    distribution, _ = as_policy([1, 0, 7]).choose(INPUTS)
    assert distribution.action.tolist() == [[1], [0], [7], [0]]
    assert distribution.probability.tolist() == [[1]] * 4


def test_rounded_probabilities_are_rescaled():
    distribution, _ = as_policy(np.full((3, 3), 0.3333)).choose(INPUTS)
    np.testing.assert_allclose(distribution.probability, 1 / 3, 1e-6)


def test_the_next_observation_takes_the_next_steps_rule_and_the_last_rule_repeats():
    actions = np.repeat([[0], [1]], 3, 1)
    assert TimeVarying(actions).choose(INPUTS)[0].action.ravel().tolist() == [0, 1, 1, 0]
    for policy in (
        TimeVarying(np.eye(2)[actions]),
        TimeVarying(lambda step, _: jax.nn.one_hot(step, 2), horizon=2),
    ):
        assert policy.choose(INPUTS)[0].probability[:, 1].tolist() == [0, 1, 1, 0]
        assert policy.choose(NEXT_INPUTS)[0].probability[IS_NONTERMINAL, 1].tolist() == [1, 1, 1]


def test_a_deterministic_policy_returns_its_action():
    distribution, _ = Deterministic(lambda state: jnp.stack([state.astype(float) / 2, 1.0])).choose(
        INPUTS
    )
    assert distribution.action.tolist() == [[[0, 1]], [[0.5, 1]], [[1, 1]], [[0.5, 1]]]


def test_sampled_actions_are_fixed_per_row_and_independent():
    policy = Sampler(
        lambda key, state: state.astype(float) + jax.random.normal(key), jax.random.key(0), 4000
    )
    current, successor = (policy.choose(inputs)[0] for inputs in (INPUTS, NEXT_INPUTS))
    np.testing.assert_allclose(current.probability.sum(1), 1, 1e-5)
    np.testing.assert_allclose(current.action.mean(1), LOG.observation, atol=0.1)
    samples = np.concatenate([current.action, successor.action[IS_NONTERMINAL]])
    np.testing.assert_allclose(np.cov(samples), np.eye(7), atol=0.15)
    reordered, _ = policy.choose(PolicyInputs.from_observations(LOG, np.arange(4)[::-1]))
    np.testing.assert_array_equal(reordered.action[::-1], current.action)


@pytest.mark.parametrize(
    ("policy", "message"),
    [
        (TABLE * 2, "in state 0 they sum to 2"),
        (TABLE[:2], "state 2 in episode 'p', row 2 is outside the policy's 2 states"),
        ([0, 0.5, 1], "action 0.5 in policy\\[1\\]"),
        ("greedy", "policy must be an"),
        (lambda state: state, "must return a vector"),
        (
            lambda state: jnp.where(state != 2, jnp.ones(1), np.inf),
            "NaN or infinite in episode 'p', row 2",
        ),
        (
            Deterministic(lambda state: 1 / state.astype(float)),
            "NaN or infinite in episode 'p', row 0",
        ),
        (Sampler(lambda key, state: state, None, 0), "num_samples is 0"),
        (TimeVarying(np.ones(3)), "TimeVarying takes a"),
        (TimeVarying(TABLE[None], horizon=0), "horizon is 0"),
    ],
)
def test_errors_describe_the_invalid_policy(policy, message):
    with pytest.raises(ValueError, match=message):
        as_policy(policy).choose(INPUTS)


def test_a_traced_policy_reports_a_status():
    status = jax.jit(lambda table: TimeVarying(table).choose(NEXT_INPUTS)[1])
    assert status(TABLE[None]) == 0
    assert status(2 * TABLE[None]) == Status.BAD_PROBABILITIES


@pytest.mark.parametrize("dtype", [bool, np.int8, np.uint8, np.int64, np.float16])
def test_traced_tables_of_any_dtype(dtype, tolerance):
    @jax.jit
    def get_probabilities(actions, states):
        inputs = PolicyInputs(states, str, is_ignored=jnp.zeros(3, bool))
        one_hot = jnp.eye(2, dtype=actions.dtype)[actions.astype(int)]
        policies = [actions, one_hot, TimeVarying(actions[None]), TimeVarying(one_hot[None])]
        results = [as_policy(policy).choose(inputs) for policy in policies]
        return [(result.get_probability(states), status) for result, status in results]

    with jax.numpy_dtype_promotion("strict"), jax.numpy_rank_promotion("raise"):
        results = get_probabilities(np.ones(2, dtype), np.array([1, 0, 1], dtype))
    assert [(result.tolist(), status) for result, status in results] == [([1, 0, 1], 0)] * 4


def test_map_rows_uses_few_block_sizes_and_little_padding(monkeypatch):
    block_sizes = []

    def record_block(function, arguments, block_size):
        block_sizes.append(len(arguments[0]))
        return function(*arguments)

    np.testing.assert_array_equal(map_rows(jnp.negative, np.arange(9000)), -np.arange(9000))
    monkeypatch.setattr("jaxfqe.policies.base.map_blocks", record_block)
    for row_count in np.geomspace(1, 1e6, 200).astype(int):
        rows, num_calls = np.arange(row_count), len(block_sizes)
        np.testing.assert_array_equal(map_rows(np.negative, rows), -rows)
        assert sum(block_sizes[num_calls:]) <= max(1.3 * row_count, 8192)
    assert len(set(block_sizes)) <= 16

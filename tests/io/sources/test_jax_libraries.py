"""Conversion of gymnax and brax rollouts, and of flashbax buffers."""

from types import SimpleNamespace

import jax
import jax.numpy as jnp
import numpy as np
import pytest

from jaxfqe.io import from_flashbax, from_rollout
from tests.io.sources import logs

ROLLOUT_OPTIONS = {"autoreset": "same_step", "from_start": True}


def collect_gymnax_rollout(key, env, params, policy, num_steps, num_envs):
    step_envs = jax.vmap(env.step, (0, 0, 0, None))

    def step(carry, key):
        observation, state = carry
        keys = jax.random.split(key, num_envs + 1)
        action = jax.random.categorical(keys[0], jnp.log(jax.vmap(policy)(observation)))
        next_observation, state, reward, terminated, truncated, info = step_envs(
            keys[1:], state, action, params
        )
        return (next_observation, state), {
            "observation": observation,
            "action": action,
            "reward": reward,
            "terminated": terminated,
            "truncated": truncated,
            "next_observation": next_observation,
            "final_observation": info["final_observation"],
        }

    reset_key, step_key = jax.random.split(key)
    initial_carry = jax.vmap(env.reset, (0, None))(jax.random.split(reset_key, num_envs), params)
    return jax.lax.scan(step, initial_carry, jax.random.split(step_key, num_steps))[1]


@pytest.mark.jax_library
def test_gymnax_cartpole_transitions_match_the_dynamics_across_resets():
    env, params = pytest.importorskip("gymnax").make("CartPole-v1")
    params = params.replace(max_steps_in_episode=20)

    @jax.jit
    def collect_episodes(key):
        steps = collect_gymnax_rollout(key, env, params, lambda _: jnp.full(2, 0.5), 100, 4)
        return from_rollout(**steps, **ROLLOUT_OPTIONS, max_episodes=64)

    data = collect_episodes(jax.random.key(0)).remove_padding()
    assert (data.status, data.num_transitions, data.length.max()) == (0, 400, 20)
    assert abs(data.observation[data.start]).max() <= 0.05
    np.testing.assert_array_equal(data.terminated, abs(data.next_observation[:, 2]) > np.pi / 15)
    position, velocity = data.observation[:, :2].T
    np.testing.assert_allclose(data.next_observation[:, 0], position + 0.02 * velocity, atol=1e-6)


@pytest.mark.jax_library
def test_brax_truncations_are_not_terminal_and_exclude_the_reset_observation():
    envs = pytest.importorskip("brax.envs")
    env = envs.create("fast", episode_length=5, batch_size=2)

    def step(state, _):
        action = jnp.ones((2, 1))
        next_state = env.step(state, action)
        return next_state, {
            "observation": state.obs,
            "action": action,
            "reward": next_state.reward,
            "done": next_state.done,
            "truncated": next_state.info["truncation"],
            "next_observation": next_state.obs,
        }

    steps = jax.lax.scan(step, env.reset(jax.random.PRNGKey(0)), length=12)[1]
    data = from_rollout(**steps, **ROLLOUT_OPTIONS)
    assert data.length.tolist() == [4, 4, 2] * 2
    assert not data.terminated.any()
    assert (data.next_observation > data.observation).all()  # the acceleration is positive


def build_numpy_buffer(steps, capacity):
    """Return a ring buffer state with the memory layout of flashbax."""
    step_count = len(steps["reward"])
    experience = {
        name: np.zeros((logs.NUM_ENVS, capacity), column.dtype) for name, column in steps.items()
    }
    for time_step in range(step_count):
        for name, column in steps.items():
            experience[name][:, time_step % capacity] = column[time_step]
    return SimpleNamespace(
        experience=experience, current_index=step_count % capacity, is_full=step_count >= capacity
    )


def build_flashbax_buffer(steps, capacity):
    flashbax = pytest.importorskip("flashbax")
    buffer = flashbax.make_flat_buffer(capacity * logs.NUM_ENVS, 9, 1, add_batch_size=logs.NUM_ENVS)
    empty_state = buffer.init(jax.tree.map(lambda column: jnp.asarray(column[0, 0]), steps))
    return jax.lax.scan(lambda state, step: (buffer.add(state, step), None), empty_state, steps)[0]


@pytest.mark.parametrize(
    "build_buffer",
    [
        pytest.param(build_numpy_buffer, marks=pytest.mark.quick),
        pytest.param(build_flashbax_buffer, marks=pytest.mark.jax_library),
    ],
)
def test_ring_buffer_is_converted_before_and_after_wraparound(build_buffer):
    @jax.jit
    def convert_buffer(fields):
        return from_flashbax(SimpleNamespace(**fields), max_episodes=30)

    steps = logs.build_same_step_rollout()
    newest_steps = jax.tree.map(lambda column: column[-20:], steps)
    wrapped = from_rollout(**newest_steps, autoreset="same_step", from_start=False)
    for capacity, expected in {40: logs.build_expected_episodes(), 20: wrapped}.items():
        state = build_buffer(steps, capacity)
        logs.assert_same_episodes(from_flashbax(state), expected)
        logs.assert_same_episodes(convert_buffer(vars(state)), expected)


def build_numpy_queue(steps, capacity, read_count):
    state = build_numpy_buffer(steps, capacity)
    return SimpleNamespace(
        experience=state.experience,
        write_index=state.current_index,
        read_index=read_count % capacity,
        is_full=len(steps["reward"]) - read_count == capacity,
    )


def build_flashbax_queue(steps, capacity, read_count):
    queue = pytest.importorskip("flashbax").make_trajectory_queue(
        max_length_time_axis=capacity,
        add_batch_size=logs.NUM_ENVS,
        add_sequence_length=1,
        sample_sequence_length=1,
    )
    state = queue.init(jax.tree.map(lambda column: jnp.asarray(column[0, 0]), steps))
    add, sample = jax.jit(queue.add), jax.jit(queue.sample)
    for time_step in range(len(steps["reward"])):
        state = add(state, {name: column[time_step, :, None] for name, column in steps.items()})
        state = sample(state)[0] if time_step < read_count else state
    return state


@pytest.mark.parametrize(
    "build_queue",
    [build_numpy_queue, pytest.param(build_flashbax_queue, marks=pytest.mark.jax_library)],
)
@pytest.mark.parametrize(("capacity", "read_count"), [(40, 0), (20, 8), (20, 13), (20, 20)])
def test_unread_steps_of_a_queue_are_converted(build_queue, capacity, read_count):
    steps = logs.build_same_step_rollout()
    unread_steps = jax.tree.map(lambda column: column[read_count:], steps)
    expected = from_rollout(**unread_steps, autoreset="same_step", from_start=read_count == 0)
    state = build_queue(steps, capacity, read_count)
    logs.assert_same_episodes(from_flashbax(state), expected)
    if read_count == 0:
        convert = jax.jit(lambda fields: from_flashbax(SimpleNamespace(**fields), max_episodes=30))
        logs.assert_same_episodes(convert(vars(state)), expected)

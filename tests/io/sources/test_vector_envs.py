"""The vector envs of Gymnasium, in every autoreset mode."""

import dataclasses

import gymnasium
import numpy as np
import pytest
from gymnasium.vector import AutoresetMode

from jaxfqe.io import from_rollout, record
from tests.io.sources import logs


@pytest.mark.parametrize("start", [0, -1])
@pytest.mark.parametrize("mode", AutoresetMode)
def test_recorder_returns_the_episodes_of_each_env(mode, start):
    envs = record(logs.make_vector_env(mode, start))
    envs.reset()
    for actions in logs.get_vector_actions(mode):
        _, _, terminated, truncated, _ = envs.step(actions + start)
        if mode is AutoresetMode.DISABLED and (terminated | truncated).any():
            envs.reset(options={"reset_mask": terminated | truncated})
    logs.assert_same_episodes(envs.episodes(), logs.build_expected_episodes())


def collect_columns(envs, mode):
    actions, rows = logs.get_vector_actions(mode), []
    observation = envs.reset()[0].copy()
    for action in actions:
        next_observation, *step_outputs, _ = envs.step(action)
        rows.append(
            [observation, observation := next_observation.copy(), *map(np.copy, step_outputs)]
        )
    names = ("observation", "next_observation", "reward", "terminated", "truncated")
    columns = dict(zip(names, map(np.array, zip(*rows, strict=True)), strict=True))
    return columns | {"action": actions}


@pytest.mark.parametrize("mode", [AutoresetMode.NEXT_STEP, AutoresetMode.SAME_STEP])
@pytest.mark.parametrize("by_value", [False, True])
def test_buffers_filled_by_a_training_loop(mode, by_value):
    columns = collect_columns(logs.make_vector_env(mode), mode)
    data = from_rollout(**columns, autoreset=mode.value if by_value else mode, from_start=True)
    logs.assert_same_episodes(
        data, logs.build_expected_episodes(final_observations=mode is AutoresetMode.NEXT_STEP)
    )


@pytest.mark.parametrize("variant", ["vector_entry_point", "next", "same"])
def test_cartpole_terminates_exactly_at_the_angle_limit(variant):
    options = {"vectorization_mode": "sync" if variant != "vector_entry_point" else variant}
    if variant == "same":
        options["vector_kwargs"] = {"autoreset_mode": AutoresetMode.SAME_STEP}
    envs = record(gymnasium.make_vec("CartPole-v1", 3, max_episode_steps=20, **options))
    rng = np.random.default_rng(0)
    for seed in range(2):  # the second reset truncates the episodes in progress
        envs.reset(seed=seed)
        for _ in range(90):
            envs.step(rng.integers(2, size=3))
    data = envs.episodes()
    assert (data.reward == 1).all()
    assert data.length.max() == 20
    assert abs(data.observation[data.start]).max() <= 0.05
    np.testing.assert_array_equal(data.terminated, abs(data.next_observation[:, 2]) > np.pi / 15)
    position, velocity = data.observation[:, :2].T
    np.testing.assert_allclose(data.next_observation[:, 0], position + 0.02 * velocity, atol=1e-6)


def test_tuple_observations_keep_their_final_values():
    options = {"autoreset_mode": AutoresetMode.SAME_STEP}
    envs = record(gymnasium.make_vec("Blackjack-v1", 2, "sync", options))
    envs.reset(seed=0)
    for _ in range(30):
        envs.step(np.ones(2, int))  # hit until bust
    data = envs.episodes()
    np.testing.assert_array_equal(data.terminated, data.next_observation[0] > 21)


def test_invalid_use_is_reported():
    with pytest.raises(ValueError, match="must be a Gymnasium vector env"):
        record(logs.ReplayEnv(logs.concatenate_envs()))
    envs = record(logs.make_vector_env(AutoresetMode.NEXT_STEP))
    with pytest.raises(ValueError, match="Call `reset`"):
        envs.step(np.zeros(3, int))
    with pytest.raises(ValueError, match="no step has been recorded"):
        envs.episodes()


def record_episodes(envs, mode):
    envs = record(envs)
    envs.reset()
    for actions in logs.get_vector_actions(mode):
        envs.step(actions)
    return envs.episodes()


@pytest.mark.parametrize("mode", [AutoresetMode.NEXT_STEP, AutoresetMode.SAME_STEP])
def test_recorder_ignores_shared_metadata_and_reads_lists_of_infos(mode):
    envs = gymnasium.wrappers.vector.DictInfoToList(logs.make_vector_env(mode))
    # Before Gymnasium 1.4, any later vector env of the same class overwrites this entry.
    envs.unwrapped.metadata = {"autoreset_mode": AutoresetMode.DISABLED}
    logs.assert_same_episodes(record_episodes(envs, mode), logs.build_expected_episodes())


def test_transformed_rewards_of_resets_are_not_steps():
    mode = AutoresetMode.NEXT_STEP
    envs = gymnasium.wrappers.vector.TransformReward(logs.make_vector_env(mode), lambda r: r - 8)
    expected = logs.build_expected_episodes()
    expected = dataclasses.replace(expected, reward=expected.reward - 8)
    columns = collect_columns(envs, mode)
    data = from_rollout(**columns, autoreset=mode.value, from_start=True)
    logs.assert_same_episodes(data, expected)
    columns["reward"][:] = -8
    with pytest.raises(ValueError, match="`TransformReward`"):
        from_rollout(**columns, autoreset=mode, from_start=True)

"""Recording of the steps of a Gymnasium vector env."""

from __future__ import annotations

from typing import Any

import jax
import numpy as np
from gymnasium.vector import VectorEnv, VectorWrapper

from jaxfqe._core.typing import PyTree
from jaxfqe.envs.gym_spaces import make_observation_encoder
from jaxfqe.episodes import Episodes
from jaxfqe.io.sources.resets import get_autoreset_name
from jaxfqe.io.sources.steps import convert_steps, require_array_actions
from jaxfqe.labels import Labels


class Recorder(VectorWrapper):
    """A vector env that records its steps, in any autoreset mode and across calls of `reset`."""

    def __init__(self, env: VectorEnv) -> None:
        if not isinstance(env, VectorEnv):
            raise ValueError(
                f"envs is a {type(env).__name__}, but must be a Gymnasium vector env. "
                "Use `jaxfqe.envs.collect` for a single env."
            )
        super().__init__(env)
        self._autoreset = _get_autoreset_mode(env)
        self._encode_observation = make_observation_encoder(env.single_observation_space)
        self._encode_action = make_observation_encoder(env.single_action_space)
        self._observation: PyTree = None
        self._is_start = np.ones(env.num_envs, bool)
        self._is_reset_pending = np.zeros(env.num_envs, bool)
        self._steps: list[dict[str, PyTree]] = []

    def reset(self, *, seed: Any = None, options: dict[str, Any] | None = None) -> tuple[Any, Any]:
        """Reset the envs, and truncate their episodes in progress."""
        reset_mask = np.array((options or {}).get("reset_mask", True))  # the env removes this key
        observation, info = self.env.reset(seed=seed, options=options)
        self._observation = self._encode_observation(observation)
        self._is_start = self._is_start | reset_mask
        self._is_reset_pending = self._is_reset_pending & ~reset_mask
        return observation, info

    def step(self, actions: Any) -> tuple[Any, Any, Any, Any, Any]:
        """Step the envs, and record the transitions."""
        if self._observation is None:
            raise ValueError("the recorder has no observation. Call `reset` before `step`.")
        action = self._encode_action(actions)
        outputs = observation, reward, terminated, truncated, info = self.env.step(actions)
        is_end = np.logical_or(terminated, truncated)
        next_observation = self._encode_observation(observation)
        if self._autoreset == "same_step":
            for env_index in np.flatnonzero(is_end):
                if isinstance(info, list):  # from `DictInfoToList`
                    final_observation = info[env_index]["final_obs"]
                else:
                    final_observation = info["final_obs"][env_index]
                final_leaves = jax.tree.leaves(self._encode_observation(final_observation))
                for leaf, value in zip(
                    jax.tree.leaves(next_observation), final_leaves, strict=True
                ):
                    leaf[env_index] = value
        self._steps.append(
            {
                "observation": self._observation,
                "action": action,
                "reward": np.array(reward),
                "next_observation": next_observation,
                "terminated": np.array(terminated),
                "is_start": self._is_start & ~self._is_reset_pending,
                "is_step": ~self._is_reset_pending,
            }
        )
        self._observation = self._encode_observation(observation)
        self._is_start = is_end | self._is_reset_pending
        self._is_reset_pending = is_end & (self._autoreset == "next_step")
        return outputs

    def episodes(self) -> Episodes:
        """Return all recorded steps, ordered by env. Episodes in progress are truncated."""
        if not self._steps:
            raise ValueError("no step has been recorded. Call `step` first.")
        columns = jax.tree.map(
            lambda *leaves: np.stack(leaves, 1).reshape(-1, *leaves[0].shape[1:]), *self._steps
        )
        require_array_actions(columns["action"])
        return convert_steps(
            columns,
            is_start=columns.pop("is_start"),
            is_step=columns.pop("is_step"),
            end_reason="by the env's flags",
            labels=Labels(rows=np.tile(np.arange(len(self._steps)), self.num_envs)),
        )


def _get_autoreset_mode(env: VectorEnv) -> str:
    # Gymnasium 1.1 to 1.3 share `metadata` among the envs of a class, so a later vector env
    # overwrites it. Version 1.0 has only the mode "next_step", and does not name it.
    default = env.metadata.get("autoreset_mode", "next_step")
    mode = getattr(env.unwrapped, "autoreset_mode", default)
    if (name := get_autoreset_name(mode)) not in ("next_step", "same_step", "disabled"):
        raise ValueError(f"the env's autoreset_mode is {mode!r}, but must be an `AutoresetMode`.")
    return name

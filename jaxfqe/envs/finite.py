"""Markov decision processes with integer-coded states and actions."""

from __future__ import annotations

import functools
from typing import TYPE_CHECKING, Any

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Bool, Float, Int, UInt32

from jaxfqe._core.arrays import get_float_dtype, namespace
from jaxfqe._core.formatting import format_list
from jaxfqe._core.pytree import pytree, static
from jaxfqe._core.typing import Array, ArrayLike, PRNGKey
from jaxfqe._core.validation import require_distributions, require_finite, require_ids
from jaxfqe.envs.base import Env, Step
from jaxfqe.envs.categorical import compute_cdf, sample_index, take_flat
from jaxfqe.envs.gym_tables import read_outcomes

if TYPE_CHECKING:
    import gymnasium


@pytree
class FiniteMDP(Env):
    """S states and A actions, with M outcomes per pair. Padding outcomes have probability 0.

    Build it with `from_arrays`, `from_outcomes` or `from_gymnasium`. The arrays stay on the host in
    float64, for exact values.

    Attributes:
        probability: Probability [S, A, M] of each outcome.
        next_state: Its next state [S, A, M].
        reward: Its mean reward [S, A, M].
        terminated: Whether it terminates the episode [S, A, M].
        initial: Initial state distribution [S].
        reward_noise: Standard deviation of Gaussian noise on each reward.
    """

    probability: Float[Array, "S A M"]
    next_state: Int[Array, "S A M"]
    reward: Float[Array, "S A M"]
    terminated: Bool[Array, "S A M"]
    initial: Float[Array, " S"]
    reward_noise: float = static(default=0.0)

    @classmethod
    def from_outcomes(
        cls,
        *,
        probability: ArrayLike,
        next_state: ArrayLike,
        reward: ArrayLike,
        initial: ArrayLike,
        terminated: ArrayLike = False,
        reward_noise: float = 0.0,
    ) -> FiniteMDP:
        """Build an MDP from lists of outcomes, in which next states may repeat.

        Args:
            probability: Probabilities [S, A, M].
            next_state: State ids that broadcast to [S, A, M].
            reward: Mean rewards that broadcast to [S, A, M].
            initial: Initial state distribution [S].
            terminated: Flags that broadcast to [S, A, M].
            reward_noise: Standard deviation of Gaussian noise on each reward.

        Returns:
            The MDP, with renormalized probabilities.

        Raises:
            ValueError: If a shape or a value is invalid.
        """
        probability = np.asarray(probability, float)
        shape = probability.shape
        if len(shape) != 3 or 0 in shape:
            raise ValueError(
                f"probability has shape {shape}, but must be [states, actions, outcomes]."
            )
        if not 0 <= reward_noise < np.inf:
            raise ValueError(f"reward_noise is {reward_noise}, but must be finite and at least 0.")

        def format_location(index: int) -> str:
            return "state {}, action {}".format(*np.unravel_index(index, shape))

        next_state = _broadcast_argument("next_state", next_state, shape)
        reward = _broadcast_argument("reward", reward, shape).astype(float)
        space = f"the {shape[0]} states"
        require_ids("next_state", next_state.ravel(), shape[0], space, format_location)
        require_finite("reward", reward.ravel(), format_location)
        return cls(
            _normalize_distributions("probability", probability),
            next_state.astype(np.int32),
            reward,
            _broadcast_argument("terminated", terminated, shape).astype(bool),
            _normalize_distributions("initial", _require_shape("initial", initial, shape[:1])),
            float(reward_noise),
        )

    @classmethod
    def from_arrays(
        cls,
        transition: ArrayLike,
        reward: ArrayLike,
        initial: ArrayLike,
        terminal: ArrayLike | None = None,
        reward_noise: float = 0.0,
    ) -> FiniteMDP:
        """Build an MDP from dense arrays.

        Args:
            transition: Probabilities [S, A, S]. Those of a terminal state may all be 0.
            reward: Rewards [S, A, S] or [S, A], or [S] for entering each state.
            initial: Initial state distribution [S].
            terminal: Flags [S], true where entering the state terminates the episode.
            reward_noise: Standard deviation of Gaussian noise on each reward.

        Returns:
            The MDP, in which M is the largest number of next states of a pair.

        Raises:
            ValueError: If a shape or a value is invalid.

        Examples:
            >>> from jaxfqe import envs
            >>> transition = [[[0.5, 0.5]], [[0.0, 0.0]]]
            >>> mdp = envs.FiniteMDP.from_arrays(transition, [1, 1], [1, 0], terminal=[False, True])
            >>> mdp, envs.exact_value(mdp, [0, 0])
            (FiniteMDP(2 states, 1 actions), 2.0)
        """
        dense = np.array(transition, float)
        shape = dense.shape
        if len(shape) != 3 or shape[0] != shape[2] or 0 in shape:
            raise ValueError(
                f"transition has shape {shape}, but must be [states, actions, states]."
            )
        terminal = np.zeros(shape[0]) if terminal is None else terminal
        is_terminal = _require_shape("terminal", terminal, shape[:1]) != 0
        reward = _require_shape("reward", reward, shape, shape[:2], shape[:1])
        reward = np.broadcast_to(reward[..., None] if reward.ndim == 2 else reward, shape)

        state, action = np.nonzero(is_terminal[:, None] & ~dense.any(2))
        dense[state, action, state] = 1
        dense = _normalize_distributions("transition", dense)
        num_outcomes = np.count_nonzero(dense, axis=2).max()
        next_state = np.argsort(dense == 0, axis=2, kind="stable")[..., :num_outcomes]
        return cls.from_outcomes(
            probability=np.take_along_axis(dense, next_state, 2),
            next_state=next_state,
            reward=np.take_along_axis(reward, next_state, 2),
            terminated=is_terminal[next_state],
            initial=initial,
            reward_noise=reward_noise,
        )

    @classmethod
    def from_gymnasium(cls, env: gymnasium.Env | str, **options: Any) -> FiniteMDP:
        """Build an MDP from the `P` table of a Gymnasium toy-text env.

        The env's time limit is not part of the MDP. Pass it as `horizon` where it matters.

        Args:
            env: A Gymnasium env, or its id.
            **options: Arguments of `gymnasium.make`, if `env` is an id.

        Returns:
            The MDP.

        Raises:
            ValueError: If the env has no complete transition table.
        """
        return cls.from_outcomes(**read_outcomes(env, **options))

    @property
    def num_states(self) -> int:
        """The number of states, S."""
        return self.probability.shape[-3]

    @property
    def num_actions(self) -> int:
        """The number of actions, A."""
        return self.probability.shape[-2]

    def reset(self, key: PRNGKey) -> Int[Array, ""]:
        return self.get_simulator().reset(key)

    def step(self, key: PRNGKey, state: Int[Array, ""], action: Int[Array, ""]) -> Step:
        return self.get_simulator().step(key, state, action)

    def get_simulator(self) -> Env:
        """Convert the MDP to the layout that is fastest to sample from.

        Returns:
            An equivalent env. That of a concrete MDP is cached on the device.
        """
        if namespace(self) is not np:
            return self._build_simulator()
        if (dtype := get_float_dtype()) not in self._simulators_by_dtype:
            with jax.ensure_compile_time_eval():  # cached arrays must not belong to a trace
                simulator = jax.tree.map(jnp.asarray, self._build_simulator())
            self._simulators_by_dtype[dtype] = simulator
        return self._simulators_by_dtype[dtype]

    @functools.cached_property
    def _simulators_by_dtype(self) -> dict[np.dtype, FiniteSimulator]:
        return {}

    def _build_simulator(self) -> FiniteSimulator:
        outcomes = Step(self.next_state, self.reward, self.terminated)
        cdf, initial_cdf = compute_cdf(self.probability), compute_cdf(self.initial)
        return FiniteSimulator(cdf, outcomes, initial_cdf, self.reward_noise)

    def __repr__(self) -> str:
        shape = getattr(self.probability, "shape", ())
        size = "{:,} states, {:,} actions".format(*shape) if len(shape) == 3 else "<batched>"
        return f"{type(self).__name__}({size})"


@pytree
class FiniteSimulator(Env):
    """A `FiniteMDP` with fixed-point CDFs instead of probabilities."""

    cdf: UInt32[Array, "S A M"]
    outcomes: Step  # of arrays [S, A, M]
    initial_cdf: UInt32[Array, " S"]
    reward_noise: float = static()

    def reset(self, key: PRNGKey) -> Int[Array, ""]:
        return sample_index(key, self.initial_cdf)

    def step(self, key: PRNGKey, state: Int[Array, ""], action: Int[Array, ""]) -> Step:
        num_states, num_actions, _ = self.cdf.shape
        state, action = jnp.int32(state), jnp.int32(action)
        index = sample_index(key, self.cdf, state * num_actions + action)
        next_state, reward, terminated = (take_flat(table, index) for table in self.outcomes)
        if self.reward_noise:
            reward += self.reward_noise * jax.random.normal(jax.random.fold_in(key, 1))
        is_valid = (state >= 0) & (state < num_states) & (action >= 0) & (action < num_actions)
        return Step(next_state, jnp.where(is_valid, reward, jnp.nan), terminated)


def _require_shape(name: str, value: ArrayLike, *shapes: tuple[int, ...]) -> np.ndarray:
    """Convert `value` to a float64 array, whose shape must be one of `shapes`."""
    array = np.asarray(value, float)
    if array.shape not in shapes:
        expected = format_list(shapes, "or")
        raise ValueError(f"{name} has shape {array.shape}, but must have shape {expected}.")
    return array


def _broadcast_argument(name: str, value: ArrayLike, shape: tuple[int, ...]) -> np.ndarray:
    array = np.asarray(value)
    try:
        return np.broadcast_to(array, shape)
    except ValueError:
        raise ValueError(
            f"{name} has shape {array.shape}, but must broadcast to probability's shape {shape}."
        ) from None


def _normalize_distributions(name: str, probabilities: np.ndarray) -> np.ndarray:
    """Validate `probabilities` [S] or [S, A, m], and rescale them to sum to exactly 1."""

    def format_location(row: int) -> str:
        if probabilities.ndim == 1:
            return "over the states"
        return "in state {}, action {}".format(*divmod(row, probabilities.shape[1]))

    rows = probabilities.reshape(-1, probabilities.shape[-1])
    require_distributions(f"`{name}`", rows, format_location)
    return probabilities / probabilities.sum(-1, keepdims=True)

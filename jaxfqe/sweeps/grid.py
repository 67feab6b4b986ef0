"""The settings of a sweep, and the grid of cells that they span."""

from __future__ import annotations

import dataclasses
import hashlib
import itertools
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any, NamedTuple

import jax
import numpy as np

from jaxfqe._core.typing import PRNGKey, PyTree, Scalar
from jaxfqe._core.validation import require_fraction, require_integer
from jaxfqe.envs import Env, FiniteMDP, exact_value, monte_carlo_value
from jaxfqe.inference import Bootstrap
from jaxfqe.inference.resampling import Resampling
from jaxfqe.models import Model, Tabular
from jaxfqe.policies import PolicyLike

type IntervalMethod = str | Callable[[Bootstrap, float], tuple[Scalar, Scalar]]

_MONTE_CARLO_EPISODES = 200_000


@dataclasses.dataclass(frozen=True)
class Problem:
    """An environment, with the axes of a sweep that depend on it.

    Args:
        env: A jittable simulator.
        loggers: Behavior policies by name. None means the target policy, for on-policy data.
        targets: Target policies by name. See `evaluate` for the accepted types.
        horizons: Numbers of steps to evaluate. None evaluates until termination.
        models: Models by name. The default for a `FiniteMDP` is `Tabular.for_env(env)`.
        discount: Discount factor in [0, 1].
        initial: Initial state distribution [S] or observations [n, ...], which must describe
            the initial states of `env`. None uses those of each dataset.
        log_horizon: Number of steps at which episodes are truncated. None uses the horizon.
        truth: Function `(target_name, horizon) -> value`. By default the true value is exact for
            a `FiniteMDP`, and otherwise the mean of 200,000 simulated returns.

    Raises:
        ValueError: If an axis is empty, unnamed or has duplicates, a number is out of range, or a
            horizon is None without `log_horizon` or without a way to compute the true value.
        TypeError: If a value of `models` is not a `Model`.
    """

    env: Env
    loggers: Mapping[str, PolicyLike | None]
    targets: Mapping[str, PolicyLike]
    horizons: Sequence[int | None]
    models: Mapping[str, Model] = dataclasses.field(default_factory=dict)
    discount: float = 1.0
    initial: PyTree | None = None
    log_horizon: int | None = None
    truth: Callable[[str, int | None], float] | None = None

    def __post_init__(self) -> None:
        if isinstance(self.env, FiniteMDP) and not self.models:
            object.__setattr__(self, "models", {"tabular": Tabular.for_env(self.env)})
        require_named_values("loggers", self.loggers)
        require_named_values("targets", self.targets)
        require_named_values("models", self.models, Model)
        require_fraction("discount", self.discount)
        horizons = tuple(
            None if horizon is None else require_integer("a horizon", horizon)
            for horizon in normalize_axis("horizons", self.horizons)
        )
        object.__setattr__(self, "horizons", horizons)
        if self.log_horizon is not None:
            require_integer("log_horizon", self.log_horizon)
        elif None in horizons:
            raise ValueError(
                "horizons contains None: set `log_horizon`, the step at which episodes are "
                "truncated."
            )
        if None in horizons and not isinstance(self.env, FiniteMDP) and self.truth is None:
            raise ValueError(
                "horizons contains None, whose true value cannot be simulated: set `truth`."
            )

    def compute_true_value(
        self, key: PRNGKey, target_name: str, horizon: int | None
    ) -> tuple[float, float]:
        """Compute the value of a target policy.

        Args:
            key: JAX PRNG key, for a Monte Carlo value.
            target_name: A key of `targets`.
            horizon: One of `horizons`.

        Returns:
            The value and its standard error, which is 0 unless the value is simulated.
        """
        policy = self.targets[target_name]
        if self.truth is not None:
            return float(self.truth(target_name, horizon)), 0.0
        if isinstance(self.env, FiniteMDP):
            return exact_value(self.env, policy, horizon, self.discount), 0.0
        assert horizon is not None
        value, standard_error = monte_carlo_value(
            key, self.env, policy, _MONTE_CARLO_EPISODES, horizon, self.discount
        )
        return float(value), float(standard_error)


class Cell(NamedTuple):
    """One point of the grid. Its fields are the first columns of the result's tables."""

    problem: str
    logger: str
    target: str
    horizon: int | None
    num_episodes: int
    model: str
    resampling: str

    def __str__(self) -> str:
        return ", ".join(f"{axis}={value!r}" for axis, value in self._asdict().items())


@dataclasses.dataclass(frozen=True)
class Grid:
    """The arguments of `sweep` that determine its result."""

    key: PRNGKey
    problems: Mapping[str, Problem]
    num_episodes: tuple[int, ...]
    resamplings: Mapping[str, Resampling]
    intervals: Mapping[str, IntervalMethod]
    levels: tuple[float, ...]
    num_datasets: int
    num_replicates: int

    def iterate_cells(self) -> Iterator[Cell]:
        """Yield the cells in the order of the result's rows."""
        for name, problem in self.problems.items():
            axes = problem.loggers, problem.targets, problem.horizons, self.num_episodes
            for point in itertools.product(*axes, problem.models, self.resamplings):
                yield Cell(name, *point)

    def derive_key(self, *names: str | int | None) -> PRNGKey:
        """Return a key that depends on `key` and `names`, and not on indices in the grid."""
        words = np.frombuffer(hashlib.sha256(repr(names).encode()).digest(), "<u4")
        return jax.random.fold_in(jax.random.fold_in(self.key, words[0]), words[1])


def normalize_axis(name: str, values: object) -> tuple[Any, ...]:
    """Return one or several `values` as a tuple of Python values, which must be distinct."""
    axis = tuple(np.atleast_1d(np.asarray(values, object)).tolist())
    axis = tuple(value.item() if isinstance(value, np.generic) else value for value in axis)
    if not axis or len(set(axis)) < len(axis):
        raise ValueError(f"{name} is {values!r}, but must be non-empty and have no duplicates.")
    return axis


def require_named_values(name: str, values: object, value_type: type = object) -> None:
    """Raise unless `values` is a non-empty mapping from strings to instances of `value_type`."""
    if not (isinstance(values, Mapping) and values and all(isinstance(k, str) for k in values)):
        raise ValueError(f"{name} must be a dict with string keys and at least one entry.")
    for key, value in values.items():
        if not isinstance(value, value_type):
            raise TypeError(
                f"{name}[{key!r}] has type {type(value).__name__}, but must be a "
                f"{value_type.__name__}."
            )

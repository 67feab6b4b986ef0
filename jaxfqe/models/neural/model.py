"""The neural model: its settings, and the construction of its estimator."""

from __future__ import annotations

import dataclasses
import functools
from typing import TYPE_CHECKING, Any, Literal, get_args

import jax
import numpy as np
from jaxtyping import Bool, Float

from jaxfqe._core.arrays import namespace
from jaxfqe._core.typing import Array, StatusCode
from jaxfqe._core.validation import OK, Status, require, require_integer
from jaxfqe.models.base import Estimator, Model, QFunction
from jaxfqe.models.linear.model import get_location_formatters
from jaxfqe.models.linear.pooled import build_linear_estimator
from jaxfqe.models.neural.cross_fitting import CrossFittedEstimator, assign_folds, map_concurrently
from jaxfqe.models.neural.estimator import LastLayerEstimator, NetworkEstimator
from jaxfqe.models.neural.last_layer import RIDGE, LastLayerFeatures, get_target_horizons
from jaxfqe.models.neural.networks import as_network, initialize_backbones
from jaxfqe.models.neural.sampling import select_episodes
from jaxfqe.models.neural.time_augmentation import (
    TimeAugmentedQ,
    augment_with_time_step,
    terminate_at_horizon,
)
from jaxfqe.models.neural.training import Trainer, TrainingLoopState, train_network
from jaxfqe.models.support import SupportDiagnostics, estimate_support_from_counts
from jaxfqe.models.task import Task
from jaxfqe.models.transitions import TransitionBatch, build_transition_batch, get_logged_horizon
from jaxfqe.policies import PolicyInputs

if TYPE_CHECKING:
    import optax

type RefitMode = Literal["last_layer", "network"]

_MAX_STEPS = 1 << 30  # the step counter is an int32
_MIN_SAMPLE_WEIGHT = 0.02  # keeps a Q-value for the actions that the target policy never takes
_DIVERGED_MESSAGE = (
    "training diverged: the loss increased or was NaN at every step size. Check that the "
    "network's gradients are finite, or use the default `network` and `optimizer`."
)


@jax.tree_util.register_static
@dataclasses.dataclass(frozen=True)
class Neural(Model):
    """FQE with a neural network, whose hidden layers are trained and whose last layer is solved.

    Two networks are trained on one half of the episodes each, and corrected on the other half.

    Args:
        network: The hidden layers, without the output layer: their widths, a Flax or Equinox
            module, or functions `(init, apply)`. It is called with one standardized observation,
            then the action if that is continuous, then the time step if `per_step`.
        optimizer: An optax optimizer. None selects Adam with a learning rate of 0.003.
        refit: What a bootstrap replicate refits: the "last_layer" or the whole "network".
        per_step: Whether Q depends on the time step. Time-varying policies require it. None
            decides from the log.
        batch_size: Number of transitions in one gradient step.
        max_steps: Maximum number of gradient steps per network. Training normally converges
            earlier; if it does not, the result has a warning.
        num_actions: Number of actions. Required only under `jit`, if the policy returns action ids.
        seed: Seed of the initial parameters.

    Raises:
        TypeError: If `network` or `optimizer` has an unsupported type.
        ValueError: If `refit`, `batch_size`, `max_steps` or `seed` is out of range.

    Examples:
        >>> import jaxfqe as fqe
        >>> import optax
        >>> model = fqe.Neural((32, 32), optax.adamw(1e-3), per_step=True)
        >>> model.network
        MLP(widths=(32, 32))
    """

    network: Any = (64, 64)
    optimizer: optax.GradientTransformation | None = None
    _: dataclasses.KW_ONLY
    refit: RefitMode = "last_layer"
    per_step: bool | None = None
    batch_size: int = 256
    max_steps: int = 100_000
    num_actions: int | None = None
    seed: int = 0

    def __post_init__(self) -> None:
        object.__setattr__(self, "network", as_network(self.network))
        if self.optimizer is not None and not hasattr(self.optimizer, "update"):
            raise TypeError(
                f"optimizer is {self.optimizer!r}, but must be an optax optimizer such as "
                "`optax.adam(1e-3)`, or None."
            )
        if self.refit not in get_args(RefitMode.__value__):
            raise ValueError(f"refit is {self.refit!r}, but must be 'last_layer' or 'network'.")
        require_integer("batch_size", self.batch_size)
        require_integer("max_steps", self.max_steps)
        require_integer("seed", self.seed, 0)

    def get_per_step_model(self, required: bool = False) -> Neural | None:
        return dataclasses.replace(self, per_step=True) if self.per_step is None else None

    def summarize(self, task: Task) -> int:
        # Only the rank of an action is independent of the policy.
        return task.data.action.ndim - 1

    def prepare(self, task: Task, summary: int) -> tuple[Estimator, StatusCode]:
        batch, support, status = self._build_batch(task)
        sample_weight, policy_status = _compute_sample_weights(task, batch.num_actions)
        horizon = None if self.per_step else task.horizon  # the batch then terminates at it
        folds = assign_folds(task.weights, task.data.length)
        trainers = self._build_trainers(batch, horizon, folds)
        row_weights = [trainer.transitions.get_row_weights(task.weights) for trainer in trainers]
        # The value is differentiated with the trained features held fixed.
        trainers, row_weights = jax.lax.stop_gradient((trainers, row_weights))
        max_steps = [np.int32(min(self.max_steps, _MAX_STEPS))] * len(trainers)
        arguments = list(zip(trainers, row_weights, max_steps, strict=True))
        trained = map_concurrently(train_network, arguments, use_scan=True)

        # The sample weights apply to the final linear fits, but not to training.
        batch = batch._replace(transitions=batch.transitions._replace(sample_weight=sample_weight))

        def build_fit(
            batch: TransitionBatch,  # an argument, so that its tracers stay in this thread
            trainer: Trainer,
            loop_state: TrainingLoopState,
            features: LastLayerFeatures,
        ) -> tuple[LastLayerEstimator, StatusCode]:
            status = require(~loop_state.has_diverged, Status.DIVERGED, lambda: _DIVERGED_MESSAGE)
            formatters = get_location_formatters(task)
            linear, q, linear_status = build_linear_estimator(
                batch, features, RIDGE, task.weights, horizon, formatters=formatters
            )
            fields, status = (linear, q, loop_state.has_converged, support), status | linear_status
            if self.refit == "last_layer":
                return LastLayerEstimator(*fields), status
            (padded,) = select_episodes(batch.transitions, np.ones((1, len(task.weights)), bool))
            padded_batch = batch._replace(transitions=padded)
            return NetworkEstimator(*fields, trainer, loop_state, padded_batch), status

        pairs = zip(trainers, trained, strict=True)
        networks = [(batch, trainer, *result) for trainer, result in pairs]
        fits, statuses = zip(*map_concurrently(build_fit, networks), strict=True)
        estimator = CrossFittedEstimator.from_fits(fits, folds, task.weights)
        return estimator, status | policy_status | statuses[0] | statuses[1]

    def fitted_q(self, summary: int, parameters: QFunction) -> QFunction:
        return TimeAugmentedQ(parameters, summary) if self.per_step else parameters

    def _build_batch(self, task: Task) -> tuple[TransitionBatch, SupportDiagnostics, StatusCode]:
        if not self.per_step:
            if task.policy.depends_on_step:
                raise ValueError(
                    "policy is time-varying, but per_step is False. Use `Neural(per_step=True)`."
                )
            batch, status = build_transition_batch(task, self.num_actions)
            return batch, estimate_support_from_counts(batch, task.weights, task.horizon), status
        horizon, horizon_status = get_logged_horizon(task)
        batch, status = build_transition_batch(task, self.num_actions, require_termination=False)
        batch = terminate_at_horizon(batch, horizon)
        # The network generalizes across time steps, so the counts pool them.
        support = estimate_support_from_counts(batch, task.weights, None)
        return augment_with_time_step(batch, horizon), support, horizon_status | status

    def _build_trainers(
        self, batch: TransitionBatch, horizon: int | None, folds: Bool[Array, "2 K"]
    ) -> list[Trainer]:
        seeds, transitions = (2 * self.seed, 2 * self.seed + 1), batch.transitions
        backbones = initialize_backbones(self.network, seeds, transitions, batch.num_actions)
        return [
            Trainer(
                backbone,
                fold,
                batch.discount,
                get_target_horizons(horizon),
                batch.num_actions or 1,
                self.optimizer or _get_default_optimizer(),
                self.batch_size,
            )
            for backbone, fold in zip(backbones, select_episodes(transitions, folds), strict=True)
        ]


def _compute_sample_weights(
    task: Task, num_actions: int | None
) -> tuple[Float[Array, " N"] | None, StatusCode]:
    """Downweight the rows whose action the target policy takes less often than a uniform policy.

    Weights that depend only on the observation and the action leave the regression function
    unchanged. Continuous actions have no probabilities, so they get none.
    """
    if num_actions is None:
        return None, OK
    inputs = PolicyInputs.from_observations(task.data, np.arange(len(task.data.reward)))
    distribution, status = task.policy.choose(inputs)
    ratio = num_actions * distribution.get_probability(task.data.action)
    return jax.lax.stop_gradient(namespace(ratio).sqrt(ratio).clip(_MIN_SAMPLE_WEIGHT, 1)), status


@functools.cache
def _get_default_optimizer() -> optax.GradientTransformation:
    import optax

    return optax.adam(3e-3)

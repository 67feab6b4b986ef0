"""Training in rounds: fit the last layer, compute targets from it, and take gradient steps."""

from __future__ import annotations

from typing import TYPE_CHECKING, NamedTuple

import chex
import jax
import jax.numpy as jnp
from jaxtyping import Bool, Float, Int

from jaxfqe._core.arrays import matmul, take
from jaxfqe._core.jit_cache import jit
from jaxfqe._core.pytree import pytree, static
from jaxfqe._core.typing import Array, PyTree
from jaxfqe.models.neural.last_layer import LastLayerFeatures, compute_targets
from jaxfqe.models.neural.networks import Backbone
from jaxfqe.models.neural.sampling import hash_fibonacci, map_chunks, sample_systematic
from jaxfqe.models.transitions import Transitions

if TYPE_CHECKING:
    import optax

_MAX_ROWS_PER_ROUND = 1 << 15  # a longer log is resampled in each round
_POOL_BITS = 16  # minibatches are drawn from a sample of 2**16 rows
_SAMPLE_SIZE = 4096  # for the principal components and the validation loss
_EPOCHS_PER_ROUND = 4
_MIN_STEPS_PER_ROUND, _MAX_STEPS_PER_ROUND = 32, 512
_MIN_IMPROVEMENT = 0.01  # the fraction of the validation loss that a round must remove
_LOSS_OFFSET = 1e-3  # added to the loss, whose targets have variance 1
_MAX_STALLED_ROUNDS = 4
_MIN_UPDATE_SCALE = 2.0**-24

type Parameters = tuple[PyTree, Float[Array, "h+1 A J"]]  # of the backbone, and the output layer


class TrainState(NamedTuple):
    parameters: Parameters
    optimizer_state: PyTree


class RegressionDataset(NamedTuple):
    """n rows with their targets at J horizons."""

    observation: PyTree
    action: Array
    target: Float[Array, "n J"]
    weight: Float[Array, " n"]
    is_validation: Bool[Array, " n"]  # such rows get no gradient steps


class TrainingLoopState(NamedTuple):
    train_state: TrainState
    update_scale: Float[Array, ""]  # multiplies the optimizer's updates
    step_count: Int[Array, ""]
    stalled_round_count: Int[Array, ""]

    @property
    def has_converged(self) -> Bool[Array, ""]:
        return self.stalled_round_count >= _MAX_STALLED_ROUNDS

    @property
    def has_diverged(self) -> Bool[Array, ""]:
        """Whether the loss increased at every scale of the updates."""
        return self.update_scale < _MIN_UPDATE_SCALE


type _LoopCarry = tuple[TrainingLoopState, LastLayerFeatures, Array]  # the last is `is_done`


@pytree
class Trainer:
    """A network, and its N training transitions."""

    backbone: Backbone
    transitions: Transitions
    discount: Float[Array, ""]
    target_horizons: Int[Array, " J"]
    num_outputs: int = static()  # A, or 1 for continuous actions
    optimizer: optax.GradientTransformation = static()
    batch_size: int = static()

    @property
    def steps_per_round(self) -> Int[jax.Array, ""]:
        row_count = jnp.minimum(self.transitions.valid.sum(dtype=jnp.int32), _MAX_ROWS_PER_ROUND)
        step_count = _EPOCHS_PER_ROUND * row_count // self.batch_size
        return jnp.clip(step_count, _MIN_STEPS_PER_ROUND, _MAX_STEPS_PER_ROUND)

    def initialize_state(self) -> TrainState:
        row = take((self.transitions.observation, self.transitions.action), 0)
        hidden = jax.eval_shape(self.backbone.__call__, *row)
        head = jnp.zeros((hidden.size, self.num_outputs, len(self.target_horizons)), hidden.dtype)
        parameters = self.backbone.parameters, head
        return TrainState(parameters, self.optimizer.init(parameters))

    def build_features(self, state: TrainState, weights: Float[Array, " N"]) -> LastLayerFeatures:
        (backbone_parameters, head), transitions = state.parameters, self.transitions
        backbone = self.backbone.with_parameters(backbone_parameters)
        rows = sample_systematic(weights, _SAMPLE_SIZE)
        sample = take((transitions.observation, transitions.action), rows)
        hidden = map_chunks(lambda chunk: jax.vmap(backbone)(*chunk), sample)
        mean_row_weight = weights.sum() / transitions.valid.sum().astype(weights.dtype)
        return LastLayerFeatures.from_activations(backbone, head, hidden, mean_row_weight)

    def build_dataset(
        self, features: LastLayerFeatures, weights: Float[Array, " N"], step_count: Int[Array, ""]
    ) -> RegressionDataset:
        """Compute the targets of one round. `step_count` selects the sample of a long log."""
        rows, transitions = jnp.arange(len(weights), dtype=jnp.int32), self.transitions
        if len(weights) > _MAX_ROWS_PER_ROUND:
            offset = hash_fibonacci(step_count + 1, 8).astype(weights.dtype) / 256
            is_sampled = transitions.valid[_MAX_ROWS_PER_ROUND]  # else the excess is padding
            sample = sample_systematic(weights, _MAX_ROWS_PER_ROUND, offset)
            rows = jnp.where(is_sampled, sample, rows[:_MAX_ROWS_PER_ROUND])
            transitions = take(transitions, rows)
            weights = jnp.where(is_sampled, weights.sum() / _MAX_ROWS_PER_ROUND, weights[rows])
        targets = compute_targets(
            features, transitions, weights, self.discount, self.target_horizons
        )
        is_validation = hash_fibonacci(rows, 3) == 1
        return RegressionDataset(
            transitions.observation, transitions.action, targets, weights, is_validation
        )

    def run_gradient_steps(
        self,
        state: TrainState,
        dataset: RegressionDataset,
        update_scale: Float[Array, ""],
        first_step: Int[Array, ""],
        num_steps: Int[Array, ""],
    ) -> TrainState:
        training_weights = jnp.where(dataset.is_validation, 0, dataset.weight)
        pool = sample_systematic(training_weights, 1 << _POOL_BITS)

        def apply_update(parameter: Array, update: Array) -> Array:
            return (parameter + update_scale * update).astype(parameter.dtype)

        def run_step(step: Array, state: TrainState) -> TrainState:
            counter = step * self.batch_size + jnp.arange(self.batch_size, dtype=step.dtype)
            batch = take(dataset, pool[hash_fibonacci(counter, _POOL_BITS)])
            parameters, optimizer_state = state
            gradient = jax.grad(lambda x: self._compute_squared_errors(x, batch).mean())(parameters)
            # Adam raises a float to an integer power, and a user's parameters may have any dtype.
            with jax.numpy_dtype_promotion("standard"):
                updates, next_state = self.optimizer.update(gradient, optimizer_state, parameters)
                return TrainState(jax.tree.map(apply_update, parameters, updates), next_state)

        return jax.lax.fori_loop(first_step, first_step + num_steps, run_step, state)

    def compute_validation_losses(
        self, dataset: RegressionDataset, *states: TrainState
    ) -> Float[jax.Array, " states"]:
        """Compute the loss of each state, on all rows if the log has no validation row."""
        weights = jnp.where(dataset.is_validation, dataset.weight, 0)
        weights = jnp.where(weights.any(), weights, dataset.weight)
        sample = take(dataset, sample_systematic(weights, _SAMPLE_SIZE))

        def compute_loss(parameters: Parameters) -> Array:
            errors = map_chunks(lambda rows: self._compute_squared_errors(parameters, rows), sample)
            return errors.mean()

        stacked = jax.tree.map(lambda *x: jnp.stack(x), *(state.parameters for state in states))
        return jax.lax.map(compute_loss, stacked)

    def _compute_squared_errors(
        self, parameters: Parameters, dataset: RegressionDataset
    ) -> Float[Array, "n J"]:
        """Only the squared loss has the expected return as its fixed point."""
        backbone, head = self.backbone.with_parameters(parameters[0]), parameters[1]
        hidden = jax.vmap(backbone)(dataset.observation, dataset.action)
        values = matmul(hidden, head.reshape(len(head), -1)).reshape(-1, *head.shape[1:])
        if not backbone.has_action_input:
            values *= jax.nn.one_hot(dataset.action, self.num_outputs, dtype=head.dtype)[..., None]
        return (values.sum(1) - dataset.target) ** 2


@jit
def train_network(
    trainer: Trainer, weights: Float[Array, " N"], max_steps: Int[Array, ""]
) -> tuple[TrainingLoopState, LastLayerFeatures]:
    """Run rounds until the validation loss stops improving, and return the final features."""
    chex.assert_equal_shape([weights, trainer.transitions.reward])

    def advance_loop(carry: _LoopCarry) -> _LoopCarry:
        state = carry[0]
        features = trainer.build_features(state.train_state, weights)
        is_done = state.has_converged | state.has_diverged | (state.step_count >= max_steps)
        arguments = trainer, state, features, weights, max_steps
        next_state = jax.lax.cond(is_done, lambda: state, lambda: _run_round(*arguments))
        return next_state, features, is_done

    zero, train_state = jnp.int32(0), trainer.initialize_state()
    initial_state = TrainingLoopState(train_state, jnp.ones((), weights.dtype), zero, zero)
    # Zeros in the initial carry avoid compiling `build_features` twice.
    shapes = jax.eval_shape(trainer.build_features, train_state, weights)
    carry: _LoopCarry = initial_state, jax.tree.map(jnp.zeros_like, shapes), jnp.array(False)
    return jax.lax.while_loop(lambda carry: ~carry[2], advance_loop, carry)[:2]


def _run_round(
    trainer: Trainer,
    state: TrainingLoopState,
    features: LastLayerFeatures,
    weights: Float[Array, " N"],
    max_steps: Int[Array, ""],
) -> TrainingLoopState:
    """Train on fixed targets. Revert if the loss increases, and halve the updates if it stalls."""
    previous, update_scale, step_count, stalled_round_count = state
    dataset = trainer.build_dataset(features, weights, step_count)
    num_steps = jnp.minimum(trainer.steps_per_round, max_steps - step_count)
    trained = trainer.run_gradient_steps(previous, dataset, update_scale, step_count, num_steps)
    old_loss, loss = trainer.compute_validation_losses(dataset, previous, trained) + _LOSS_OFFSET
    has_improved = loss < (1 - _MIN_IMPROVEMENT) * old_loss
    # A doubled or NaN loss means that the updates are too large, not that training has converged.
    has_stalled = ~has_improved & (loss < 2 * old_loss)
    return TrainingLoopState(
        jax.tree.map(lambda new, old: jnp.where(loss < old_loss, new, old), trained, previous),
        jnp.where(has_improved, update_scale, update_scale / 2),
        step_count + num_steps,
        stalled_round_count + has_stalled.astype(jnp.int32),
    )

"""A log arranged by time step, so that a scan can traverse it backward."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Bool, Float, Int

from jaxfqe._core.arrays import as_array, take
from jaxfqe._core.compat import is_concrete
from jaxfqe._core.devices import get_device_profile
from jaxfqe._core.padding import get_padded_size, get_power_of_two
from jaxfqe._core.pytree import pytree, static
from jaxfqe._core.typing import Array, PyTree
from jaxfqe.episodes import Episodes

_WIDTH_RATIO = 8  # between the episode counts of consecutive buckets
_MIN_SAVED_CELLS = 1 << 17  # of padding, which a further bucket must save to repay its compilation
_MIN_WIDTH, _MAX_COARSE_WIDTH = 32, 128  # up to which the solves dominate the cost of a step


class StateInputs(NamedTuple):
    """n states, whose value under the target policy is a mean over m inputs and A + 1 blocks."""

    inputs: Float[Array, "n m p"]
    probability: Float[Array, "n m A+1"]  # the last block stands for all further action ids

    def flatten(self) -> tuple[Float[Array, "n*m p"], Float[Array, "n*m A+1"]]:
        inputs, probability = (array.reshape(-1, array.shape[-1]) for array in self)
        return inputs, probability


class RegressionRows(NamedTuple):
    """n transitions as the inputs of a regression."""

    inputs: Float[Array, "n p"]
    block: Int[Array, " n"]  # the action if each has its own coefficients, and otherwise 0
    reward: Float[Array, " n"]
    next_state: StateInputs  # its probabilities are 0 after termination


@pytree
class LengthBucket:
    """T consecutive steps of the n longest episodes."""

    episode: Int[Array, " n"]
    is_valid: Bool[Array, "T n"]  # elsewhere, `rows` holds a copy of the log's first row
    rows: RegressionRows  # with the leading axes [T, n]
    has_padded_steps: bool = static()  # whether its last steps may have no valid row


type StepFunction = Callable[[PyTree, RegressionRows, Array, PyTree], tuple[PyTree, PyTree]]


def scan_backward(
    step_function: StepFunction,
    carry: PyTree,
    buckets: Sequence[LengthBucket],
    weights: Float[Array, "K B"],
    step_inputs: Sequence[PyTree],
) -> tuple[PyTree, list[PyTree]]:
    """Scan `step_function(carry, rows, row weights [n, B], inputs)` from the last step to step 0.

    `step_inputs` and the outputs hold arrays [T, ...] for each bucket. A padded step may be
    skipped, with outputs of zero.
    """

    def scan_bucket(bucket: LengthBucket, carry: PyTree, inputs: PyTree) -> tuple[PyTree, PyTree]:
        episode_weights = take(weights, bucket.episode)

        def run_step(carry: PyTree, step: PyTree) -> tuple[PyTree, PyTree]:
            rows, is_valid, inputs = step
            row_weights = jnp.where(is_valid[:, None], episode_weights, 0)
            return step_function(carry, rows, row_weights, inputs)

        def run_unless_padding(carry: PyTree, step: PyTree) -> tuple[PyTree, PyTree]:
            run = jax.jit(run_step)  # traced once for both uses
            zeros = jax.tree.map(jnp.zeros_like, run.eval_shape(carry, step)[1])
            return jax.lax.cond(step[1].any(), run, lambda carry, _: (carry, zeros), carry, step)

        # An accelerator would synchronize on each condition.
        skips_padding = bucket.has_padded_steps and get_device_profile().is_cpu
        # With a checkpoint, a gradient stores no step's features.
        body = jax.checkpoint(run_unless_padding if skips_padding else run_step, prevent_cse=False)
        return jax.lax.scan(body, carry, (bucket.rows, bucket.is_valid, inputs), reverse=True)

    outputs: list[PyTree] = []
    for bucket, inputs in zip(buckets[::-1], step_inputs[::-1], strict=True):
        carry, output = scan_bucket(bucket, carry, inputs)
        outputs.insert(0, output)
    return carry, outputs


def build_buckets(
    data: Episodes, rows: RegressionRows, horizon: int | None
) -> tuple[LengthBucket, ...]:
    """Arrange the N `rows` of `data` within `horizon`, which is required under a trace."""
    lengths = as_array(data.length)

    def build_bucket(episodes: Array, start: int, stop: int, is_padded: bool) -> LengthBucket:
        step = np.arange(start, stop, dtype=np.int32)[:, None]
        first_row, length = take((data.start, lengths), episodes[None])
        is_valid = step < length
        row = (first_row + step) * is_valid.astype(np.int32)
        return LengthBucket(episodes, is_valid, take(rows, row), is_padded)

    if not is_concrete(lengths):
        assert horizon is not None
        return (build_bucket(np.arange(len(lengths), dtype=np.int32), 0, horizon, False),)
    order = np.argsort(-lengths, kind="stable").astype(np.int32)
    num_episodes = data.num_episodes
    num_steps = get_power_of_two(int(lengths.max()))
    num_steps = min(num_steps, horizon or num_steps)
    # The shortest episode decides, since the longest one varies between similar logs.
    has_padded_steps = bool(lengths[order[num_episodes - 1]] < num_steps)
    buckets, start, width = [], 0, min(get_bucket_width(num_episodes), len(lengths))
    while start < num_steps:
        next_width = width // _WIDTH_RATIO
        stop = max(start, get_power_of_two(int(lengths[order[next_width]])))
        if next_width == 0 or (num_steps - stop) * width < _MIN_SAVED_CELLS:
            stop = num_steps
        if stop > start:
            is_padded = has_padded_steps and stop == num_steps
            buckets.append(build_bucket(order[:width], start, stop, is_padded))
        start, width = stop, next_width
    return tuple(buckets)


def get_bucket_width(num_episodes: int) -> int:
    """Return the padded number of episodes at step 0, which sets the cost of a replicate."""
    if num_episodes <= _MAX_COARSE_WIDTH:
        return get_power_of_two(num_episodes, _MIN_WIDTH)
    return get_padded_size(num_episodes)

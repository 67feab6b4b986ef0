"""Subtracting a large constant from the rewards, which float32 would otherwise round away."""

from __future__ import annotations

import dataclasses
from collections.abc import Sequence

import jax
import numpy as np

from jaxfqe._core.arrays import as_float, namespace, take
from jaxfqe._core.typing import Array
from jaxfqe.inference.result import Bootstrap
from jaxfqe.models import Model, Task
from jaxfqe.models.diagnostics import is_measured

_MIN_OFFSET = 30  # in ranges of the rewards; a smaller one costs under five bits


def center_rewards(task: Task, models: Sequence[Model]) -> tuple[Task, Array | None]:
    """Subtract a large constant from the rewards if every episode collects it equally often.

    Returns:
        The task, and the amount by which its values are too low: None for 0, and otherwise in
        float64 unless it is traced.
    """
    data, horizon = task.data, task.horizon
    if not all(isinstance(model, Model) and model.is_shift_equivariant for model in models):
        return task, None
    xp = namespace(data, task.discount)
    offset, length = data.reward[0], data.length[0]
    spread = xp.where(data.valid, abs(data.reward - offset), 0).max()
    is_large = (abs(offset) > _MIN_OFFSET * spread) & (spread > 0)
    if xp is np and not is_large:
        return task, None
    is_terminated, is_padding = take(data.terminated, data.last), data.length == 0
    is_whole = ((data.length == length) & data.from_start | is_padding).all()
    # A fit that pools the steps takes termination at the last one for a chance at every step.
    may_terminate = all(model.per_step is not False for model in models)
    has_all_steps = (is_terminated | is_padding).all() & may_terminate
    if horizon is not None:
        has_all_steps |= ~(is_terminated & ~is_padding).any() & (length >= horizon)
    offset = xp.where(is_large & is_whole & has_all_steps, offset, 0)
    if xp is np and offset == 0:
        return task, None
    offset = offset if xp is np else jax.lax.stop_gradient(offset)
    to_float = np.float64 if xp is np else as_float
    discount, num_steps = to_float(task.discount), to_float(xp.minimum(length, horizon or length))
    is_discounted = discount < 1
    discounted_steps = (1 - discount**num_steps) / xp.where(is_discounted, 1 - discount, 1)
    data = dataclasses.replace(data, reward=data.reward - offset)
    shift = to_float(offset) * xp.where(is_discounted, discounted_steps, num_steps)
    return dataclasses.replace(task, data=data), shift


def shift_result(result: Bootstrap, shift: Array | None) -> Bootstrap:
    """Add back the `shift` of `center_rewards`."""
    if shift is None:
        return result
    if namespace(result) is not np:
        shift = as_float(shift)
    names = ("supported_value", "lowest_return", "highest_return")
    shifted = {
        name: getattr(result.diagnostics, name) + shift
        for name in names
        if is_measured(getattr(result.diagnostics, name))
    }
    estimate = result.estimate + shift
    return dataclasses.replace(
        result,
        estimate=estimate,
        # Around the rounded estimate, so that a BCa interval does not take its rounding for a bias.
        replicates=estimate + (result.replicates - result.estimate),
        diagnostics=dataclasses.replace(result.diagnostics, **shifted),
    )

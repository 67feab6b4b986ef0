"""The transitions of a task, as the analyses of a model's estimate read them."""

from __future__ import annotations

import dataclasses

import numpy as np

from jaxfqe.models import Model, Tabular, Task
from jaxfqe.models.transitions import TransitionBatch, build_transition_batch


def build_model_batch(model: Model, task: Task) -> TransitionBatch:
    """Build the transition batch of a task that `model` has already validated."""
    if isinstance(model, Tabular):  # which reads states of any dtype as ids, in `initial` too
        with np.errstate(invalid="ignore"):  # a next observation may be NaN after termination
            data = dataclasses.replace(
                task.data,
                observation=task.data.observation.astype(np.int32),
                next_observation=task.data.next_observation.astype(np.int32),
            )
        task = dataclasses.replace(task, data=data)
    return build_transition_batch(task, dense=False, require_termination=False)[0]

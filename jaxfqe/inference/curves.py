"""The cumulative value of each policy as a function of the number of steps."""

from __future__ import annotations

import dataclasses
from collections.abc import Hashable, Mapping, Sequence
from typing import Any, NoReturn

import numpy as np

from jaxfqe._core.progress import create_progress_bar
from jaxfqe._core.typing import PRNGKey, Scalar
from jaxfqe._core.validation import require_integer
from jaxfqe.episodes import Episodes
from jaxfqe.inference.comparison import Comparison, compare
from jaxfqe.models import ImportanceSampling, LoggedReturn, Model, Selection, Task
from jaxfqe.models.task import validate_horizon
from jaxfqe.policies import Policy, PolicyLike

_MAX_DEFAULT_STEP_COUNT = 12


def compare_by_step(
    key: PRNGKey,
    model: Model,
    data: Episodes,
    policies: Mapping[Hashable, PolicyLike],
    horizon: int | None = None,
    discount: Scalar = 1.0,
    *,
    steps: Sequence[int] | None = None,
    progress: bool = True,
    **options: Any,
) -> dict[int, Comparison]:
    """Compare the policies' cumulative values over the first n steps, for several n.

    If the reward marks an event that ends the episode, the values are the risk curve. The model is
    selected once, for `horizon`, and all steps share their resampling weights. A model that fits
    each step separately is compiled once; one that pools the steps is compiled for each n.

    Args:
        key: JAX PRNG key.
        model: Estimator family, such as `Auto()`.
        data: Concrete episodes.
        policies: Mapping from name to target policy.
        horizon: Number of steps, or None for the length of the longest episode.
        discount: Discount factor in [0, 1].
        steps: The numbers of steps n, from 1 to `horizon`. The default is all of them, or 12 evenly
            spaced ones.
        progress: Whether a long call shows a progress bar.
        **options: Other arguments of `compare`, such as `num_replicates`.

    Returns:
        The `Comparison` for each n in increasing order, which `plots.curves` draws.

    Raises:
        ValueError: If a step is out of range, or as `compare` does.

    Examples:
        >>> import jax
        >>> import jaxfqe as fqe
        >>> table = {"episode": [0, 0, 1, 1], "action": [0] * 4, "reward": [1, 2, 3, 6]}
        >>> model, data = fqe.Tabular(1, 1, per_step=True), fqe.read(table)
        >>> results = fqe.compare_by_step(jax.random.key(0), model, data, {"only": [0]})
        >>> {step: float(result["only"].estimate) for step, result in results.items()}
        {1: 2.0, 2: 6.0}
    """
    data = data.remove_padding()
    horizon = validate_horizon(horizon) or int(data.length.max())
    if steps is None:
        steps = (
            np.linspace(1, horizon, min(horizon, _MAX_DEFAULT_STEP_COUNT))
            .round()
            .astype(int)
            .tolist()
        )
    step_counts = sorted({require_integer("each step", step, 1, horizon) for step in steps})
    options["progress"] = False
    final = compare(key, model, data, policies, horizon, discount, **options)
    selected = _FixedSelection(final.selection)

    def compare_prefix(step_count: int) -> Comparison:
        if not _separates_steps(final.selection.model):
            return compare(key, selected, data, policies, step_count, discount, **options)
        # Unlike a shorter horizon, rewards of 0 leave every shape unchanged.
        reward = np.where(data.step < step_count, data.reward, 0)
        prefix = dataclasses.replace(data, reward=reward)
        return compare(key, selected, prefix, policies, horizon, discount, **options)

    comparisons = {}
    with create_progress_bar(len(step_counts), " steps", progress, leave=False) as bar:
        for step_count in step_counts:
            comparisons[step_count] = final if step_count == horizon else compare_prefix(step_count)
            bar.update(1)
    return comparisons


@dataclasses.dataclass(frozen=True)
class _FixedSelection(Model):
    """Repeats a selection, with its allowance for model error, and never revises it."""

    selection: Selection

    def select(self, task: Task, policies: Sequence[Policy]) -> Selection:
        return self.selection

    def revise(self, selection: Selection, failed_check: str) -> None:
        return None

    def prepare(self, task: Task, summary: None) -> NoReturn:
        raise TypeError("use the model that `select` returns.")


def _separates_steps(model: Model | None) -> bool:
    """Return whether the rewards of one step never affect the model of another step's rewards."""
    is_model_free = isinstance(model, ImportanceSampling | LoggedReturn)
    return is_model_free or bool(model and model.per_step)

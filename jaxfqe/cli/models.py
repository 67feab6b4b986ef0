"""The model that `--model`, `--features`, `--per-step` and `--estimator` specify."""

from __future__ import annotations

import dataclasses
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import jax
import numpy as np

import jaxfqe as fqe
from jaxfqe import features
from jaxfqe._core.formatting import format_count
from jaxfqe.episodes import Episodes
from jaxfqe.io.encoding import is_id_array
from jaxfqe.models import Model, Selection, Task
from jaxfqe.models.with_history import count_states
from jaxfqe.policies import Policy

MODEL_NAMES = ("auto", "tabular", "linear", "sieve", "neural")
ESTIMATOR_NAMES = ("fqe", "importance-sampling", "doubly-robust")
FEATURES_BY_NAME: dict[str, Callable[[], features.Features]] = {
    "radial": features.RadialBasis,
    "fourier": features.RandomFourier,
    "tiles": features.TileCoding,
    "polynomial": features.Polynomial,
    "splines": features.Splines,
    "one-hot": features.OneHot,
}
_PER_STEP_SUFFIX = ", one fit per step"


@dataclasses.dataclass(frozen=True)
class ModelOptions:
    """The user's constraints on the model. An option that is None is selected from the log."""

    model: str | None = None  # one of `MODEL_NAMES`
    features: str | None = None  # a key of `FEATURES_BY_NAME`
    per_step: bool | None = None

    def __post_init__(self) -> None:
        if self.features and self.model not in (None, "linear"):
            raise ValueError(f"`model` is {self.model}, but only a linear model has `features`.")
        if self.model == "sieve" and self.per_step is False:
            raise ValueError("a sieve model is always fitted per step. Use `model=linear`.")

    @property
    def is_automatic(self) -> bool:
        """Whether neither the model nor its features are specified."""
        return self.model in (None, "auto") and not self.features


class DescribedModel(NamedTuple):
    """A model, and a description of the choices that precede its `select`."""

    model: Model
    description: str = ""
    prefix: str = ""

    def describe(self, selection: Selection) -> str:
        """Describe the model with the choices of its `selection`."""
        return self.prefix + ", ".join(filter(None, [self.description, selection.description]))


def build_model(
    data: Episodes, num_actions: int, options: ModelOptions, estimator_name: str
) -> DescribedModel:
    """Build the estimator `estimator_name`, with the Q-model of `options` if it needs one."""
    if estimator_name == "importance-sampling":
        return DescribedModel(fqe.ImportanceSampling(weighted=True), "weighted importance sampling")
    model, description = _build_q_model(data, num_actions, options)
    if description and model.per_step:
        description += _PER_STEP_SUFFIX
    if estimator_name == "doubly-robust":
        return DescribedModel(fqe.DoublyRobust(model), description, "doubly robust over ")
    return DescribedModel(model, description)


def _build_q_model(data: Episodes, num_actions: int, options: ModelOptions) -> tuple[Model, str]:
    per_step, features_name = options.per_step, options.features
    if options.model == "tabular":
        state_count, action_count = (len(np.unique(ids)) for ids in (data.observation, data.action))
        sizes = f"{format_count(state_count, 'state')} and {format_count(action_count, 'action')}"
        return fqe.Tabular(count_states(data), num_actions, per_step=per_step), f"tabular, {sizes}"
    if data.labels.states is not None and not options.is_automatic:
        _validate_labeled_states(data, options)
        features_name = "one-hot"
    column_count = sum(leaf[0].size for leaf in jax.tree.leaves(data.observation))
    columns = format_count(column_count, "observation column")
    if features_name:
        model = fqe.Linear(FEATURES_BY_NAME[features_name](), per_step=per_step)
        return model, f"linear, {features_name} features of {columns}"
    if options.model == "sieve":
        return fqe.Sieve(), f"sieve, cubic splines of {columns}"
    if options.model == "neural":
        return fqe.Neural(per_step=per_step), f"neural, a network of {columns}"
    if per_step is None and options.is_automatic:
        return fqe.Auto(), ""
    return _ConstrainedAuto(per_step, options.model == "linear"), ""


def _validate_labeled_states(data: Episodes, options: ModelOptions) -> None:
    if not is_id_array(data.action):
        raise ValueError(
            "the states are labels, but the actions are continuous. Omit `model` and `features`, "
            "list the action's column in `categorical`, or supply numeric observations."
        )
    if options.model not in (None, "linear") or options.features not in (None, "one-hot"):
        raise ValueError("the states are labels, which have no metric. Use `model=tabular`.")


@jax.tree_util.register_static
@dataclasses.dataclass(frozen=True)
class _ConstrainedAuto(fqe.Auto):
    """`Auto`, with the choices that the user has made."""

    per_step: bool | None = None
    is_linear: bool = False

    def select(self, task: Task, policies: Sequence[Policy]) -> Selection:
        selection = super().select(task, policies)
        if self.is_linear and isinstance(selection.model, fqe.Neural):
            model = fqe.Linear(features.Polynomial(1))
            selection = Selection(model, "linear in each observation column", selection.reasons)
        if self.per_step is None:
            return selection
        description = selection.description.removesuffix(_PER_STEP_SUFFIX)
        return dataclasses.replace(
            selection,
            model=_set_per_step(selection.model, self.per_step),
            description=description + _PER_STEP_SUFFIX * self.per_step,
        )


def _set_per_step(model: Any, per_step: bool) -> Model:
    if isinstance(model, fqe.WithHistory):
        return dataclasses.replace(model, model=_set_per_step(model.model, per_step))
    return dataclasses.replace(model, per_step=per_step)

"""A model that also reads the earlier steps of each episode."""

from __future__ import annotations

import dataclasses
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Float, Int

from jaxfqe._core.arrays import as_arrays, get_float_dtype, namespace
from jaxfqe._core.pytree import pytree, static
from jaxfqe._core.typing import Array, PyTree, StatusCode
from jaxfqe._core.validation import OK, require_ids, require_integer
from jaxfqe.episodes import Episodes
from jaxfqe.features import FeatureMap, Features
from jaxfqe.features.blocks import count_actions
from jaxfqe.models.auto.terms import SelectedFeatures
from jaxfqe.models.base import Estimator, Model, QFunction, Selection
from jaxfqe.models.history import History, HistoryEncoding, encode_one_hot
from jaxfqe.models.linear import Linear
from jaxfqe.models.linear.featurize import FeatureFunction, build_feature_function
from jaxfqe.models.tabular import Bounds, Tabular
from jaxfqe.models.task import Starts, Task
from jaxfqe.models.transitions import are_state_ids
from jaxfqe.policies import ActionDistribution, Policy, PolicyInputs

_MAX_TABLE_STATES = 2**31 - 2


@pytree
class ColumnCodec:
    """Attaches a history to an observation as columns."""

    encoding: HistoryEncoding = static()
    num_columns: int = static()

    def remove_history(self, observation: History) -> PyTree:
        return observation.observation

    def attach_empty_history(self, observation: PyTree, batch_shape: tuple[int, ...]) -> History:
        columns = np.zeros((*batch_shape, self.num_columns), get_float_dtype())
        return self.encoding.attach(observation, columns)


@pytree
class TableCodec:
    """Attaches a history to a state id as its higher digits, which are 0 if it is empty."""

    num_states: int = static()

    def remove_history(self, observation: Array) -> Array:
        return observation % self.num_states

    def attach_empty_history(self, observation: Array, batch_shape: tuple[int, ...]) -> Array:
        return observation


type _Codec = ColumnCodec | TableCodec


class _Summary(NamedTuple):
    model: Model  # adapted to the augmented observations
    data: Episodes
    codec: _Codec
    inner: Any
    status: StatusCode


@jax.tree_util.register_static
@dataclasses.dataclass(frozen=True)
class WithHistory(Model):
    """Give `model` the earlier steps of each episode, for observations that are not Markov.

    The policy still sees only the current observation. A `Tabular` model gets one state for each
    combination of the last states and actions. Any other model gets the last observations, actions
    and rewards, and the running mean of each, as further columns; `Linear` gives each of them one
    coefficient per action. The fitted Q is that of an observation without earlier steps.

    Args:
        model: Any model. With `DoublyRobust` or `Streamed`, it applies to the model inside.
            `Auto` selects its own history.
        num_lags: Number of earlier steps.
        use_position: Whether to add the episode's position in the log as a column, for a behavior
            policy and rewards that both drift. `Tabular` does not support it.
        num_states: S, if the observations are ids. Needed only under `jit`, and not for `Tabular`.
        num_actions: A, if the actions are ids. Needed only under `jit`, and not for `Tabular`.

    Raises:
        TypeError: If `model` is not a model.
        ValueError: If `num_lags` is not a positive integer, or makes a table too large to index.

    Examples:
        >>> import jaxfqe as fqe
        >>> data = fqe.Episodes.from_transitions(  # the reward follows the previous action
        ...     episode=[0, 0, 1, 1], observation=[0, 0, 0, 0], action=[0, 1, 1, 1],
        ...     reward=[0.0, 0.0, 0.0, 4.0], next_observation=[0, 0, 0, 0],
        ...     terminated=[False, True, False, True],
        ... )
        >>> float(fqe.evaluate(fqe.WithHistory(fqe.Tabular(1, 2)), data, [1]).value)
        4.0
    """

    model: Model
    num_lags: int = 1
    _: dataclasses.KW_ONLY
    use_position: bool = False
    num_states: int | None = None
    num_actions: int | None = None

    def __post_init__(self) -> None:
        if not isinstance(self.model, Model):
            raise TypeError(f"model is {self.model!r}, not a model such as `jaxfqe.Tabular(S, A)`.")
        require_integer("num_lags", self.num_lags)
        if isinstance(_get_innermost(self.model), WithHistory):
            raise ValueError("model already has a history. Increase its `num_lags` instead.")
        if isinstance(table := _get_innermost(self.model), Tabular):
            if self.use_position:
                raise ValueError("use_position=True needs a model of columns, such as `Linear`.")
            _adapt_table(table, self.num_lags)

    @property
    def per_step(self) -> bool | None:
        """The `per_step` of the model inside."""
        return self.model.per_step

    def select(self, task: Task, policies: Sequence[Policy]) -> Selection:
        selection = self.model.select(task, policies)
        assert selection.model is not None
        if not isinstance(model := selection.model, WithHistory):
            return dataclasses.replace(selection, model=dataclasses.replace(self, model=model))
        if model.num_lags < self.num_lags:
            raise ValueError(
                f"num_lags is {self.num_lags}, but {self.model!r} selects its own history, of "
                f"{model.num_lags} lag. Use it alone, or use a model such as `Linear`."
            )
        return selection

    def get_per_step_model(self, required: bool = False) -> Model | None:
        model = self.model.get_per_step_model(required)
        return model and dataclasses.replace(self, model=model)

    def wrap(self, wrapper: Callable[[Model], Model]) -> Model:
        return dataclasses.replace(self, model=wrapper(self.model))

    @property
    def is_shift_equivariant(self) -> bool:
        return self.model.is_shift_equivariant

    def summarize(self, task: Task) -> _Summary:
        codec: _Codec
        if isinstance(table := _get_innermost(self.model), Tabular):
            data, status = _encode_table_history(task.data, table, self.num_lags)
            codec, model = TableCodec(table.num_states), _adapt_table(table, self.num_lags)
        else:
            encoding, status = self.build_encoding(task.data)
            data, codec, _ = attach_history(task.data, encoding)
            model = _adapt_features(table, encoding)
        model = _replace_innermost(self.model, model)
        return _Summary(model, data, codec, model.summarize(wrap_task(task, data, codec)), status)

    def prepare(self, task: Task, summary: _Summary) -> tuple[Estimator, StatusCode]:
        inner_task = wrap_task(task, summary.data, summary.codec)
        estimator, status = summary.model.prepare(inner_task, summary.inner)
        return estimator, status | summary.status

    def fitted_q(self, summary: _Summary, parameters: PyTree) -> QFunction | None:
        q = summary.model.fitted_q(summary.inner, parameters)
        return q and HistoryQ(q, summary.codec, summary.data.action.ndim - 1)

    def build_encoding(self, data: Episodes) -> tuple[HistoryEncoding, StatusCode]:
        """Find the sizes of the id spaces of `data`, and check its ids against them.

        Args:
            data: Logged episodes.

        Returns:
            The encoding of the history, and the `Status` flags of traced ids.

        Raises:
            ValueError: If a size is unknown under `jit`, or a concrete id exceeds it.
        """
        num_actions, status = count_actions(data, self.num_actions)
        num_states = self.num_states
        if num_states is None and are_state_ids(data.observation):
            if namespace(data) is not np:
                raise ValueError("under jit, WithHistory needs `num_states` for state ids.")
            num_states = count_states(data)
        return HistoryEncoding(self.num_lags, num_states, num_actions, self.use_position), status


def count_states(data: Episodes) -> int:
    """Return the number of state ids of a concrete log."""
    next_states = np.asarray(data.next_observation)[~np.asarray(data.terminated)]
    num_labels = 0 if data.labels.states is None else len(data.labels.states)
    return max(int(max(data.observation.max(), next_states.max(initial=0))) + 1, num_labels)


def attach_history(
    data: Episodes, encoding: HistoryEncoding
) -> tuple[Episodes, ColumnCodec, list[str]]:
    """Return `data` with `History` observations, their codec, and the names of their columns."""
    observation, next_observation, names = encoding.encode(data)
    data = dataclasses.replace(data, observation=observation, next_observation=next_observation)
    return data, ColumnCodec(encoding, len(names)), names


def wrap_task(task: Task, data: Episodes, codec: _Codec) -> Task:
    """Return `task` on the log `data`, whose observations `codec` has augmented."""
    policy = _PolicyWithoutHistory(task.policy, codec)
    return _HistoryTask(
        data, task.weights, policy, task.horizon, task.discount, task.initial, task, codec
    )


@dataclasses.dataclass(frozen=True)
class _HistoryTask(Task):
    original: Task
    codec: _Codec

    def starts(self, has_state_ids: bool = False) -> tuple[PolicyInputs, Starts, StatusCode]:
        if self.initial is None:
            return super().starts(has_state_ids)
        inputs, starts, status = self.original.starts(has_state_ids)
        observation = self.codec.attach_empty_history(inputs.observation, (inputs.size,))
        return inputs._replace(observation=observation), starts, status


@dataclasses.dataclass(frozen=True)
class _PolicyWithoutHistory(Policy):
    policy: Policy
    codec: _Codec

    @property
    def depends_on_step(self) -> bool:
        return self.policy.depends_on_step

    def choose(self, inputs: PolicyInputs) -> tuple[ActionDistribution, StatusCode]:
        observation = self.codec.remove_history(inputs.observation)
        return self.policy.choose(inputs._replace(observation=observation))


@pytree
class HistoryQ:
    """The fitted Q of observations without earlier steps."""

    q: QFunction
    codec: _Codec
    action_rank: int = static()

    def __call__(self, observation: PyTree, action: Array, step: Array | int = 0) -> Array:
        observation, action = as_arrays((observation, action))
        batch_shape = action.shape[: action.ndim - self.action_rank]
        return self.q(self.codec.attach_empty_history(observation, batch_shape), action, step)


@dataclasses.dataclass(frozen=True)
class _HistoryFeatures(Features):
    features: Features | FeatureFunction
    num_actions: int | None

    def fit(self, data: Episodes) -> FeatureMap:
        observations = {
            name: getattr(data, name).observation for name in ("observation", "next_observation")
        }
        features = build_feature_function(self.features, dataclasses.replace(data, **observations))
        return HistoryFeatureMap(features, self.num_actions)


@pytree
class HistoryFeatureMap(FeatureMap):
    """The `features` of the current observation, followed by the history once for each action."""

    features: FeatureFunction
    num_actions: int | None = static()

    @property
    def ridge(self) -> float:
        return getattr(self.features, "ridge", 0.0)

    def __call__(self, observation: History, action: Array) -> Float[Array, " d"]:
        current = jnp.asarray(self.features(observation.observation, action), get_float_dtype())
        blocks = encode_one_hot(action, self.num_actions) if self.num_actions else jnp.ones(1)
        return jnp.append(current, jnp.outer(blocks, jnp.asarray(observation.columns)))


def _get_innermost(model: Model) -> Model:
    inner = getattr(model, "model", None)
    is_wrapper = isinstance(inner, Model) and not isinstance(model, WithHistory)
    return _get_innermost(inner) if is_wrapper else model


def _replace_innermost(model: Any, innermost: Model) -> Model:
    if _get_innermost(model) is model:
        return innermost
    return dataclasses.replace(model, model=_replace_innermost(model.model, innermost))


def _adapt_features(model: Model, encoding: HistoryEncoding) -> Model:
    if not isinstance(model, Linear) or isinstance(model.features, SelectedFeatures):
        return model
    features = _HistoryFeatures(model.features, encoding.num_actions)
    return dataclasses.replace(model, features=features)


def _adapt_table(table: Tabular, num_lags: int) -> Tabular:
    num_states = table.num_states * (table.num_states * table.num_actions + 1) ** min(num_lags, 32)
    if num_states > _MAX_TABLE_STATES:
        raise ValueError(
            f"num_lags={num_lags} gives a table of {table.num_states:,} states and "
            f"{table.num_actions:,} actions more than {_MAX_TABLE_STATES:,} histories. Use fewer "
            "lags, or `Linear(features.OneHot())`."
        )
    return dataclasses.replace(table, num_states=num_states, bounds=Bounds())


def _encode_table_history(
    data: Episodes, table: Tabular, num_lags: int
) -> tuple[Episodes, StatusCode]:
    """Give each state id one more digit per lag, in base S x A + 1."""
    size, is_padding, status = table.num_states, ~data.valid, OK
    description, locate = f"the model's {size} states", data.format_row_location
    status |= require_ids("state", data.observation, size, description, locate, is_padding)
    is_exempt = is_padding | data.terminated
    status |= require_ids("next state", data.next_observation, size, description, locate, is_exempt)
    xp, step, base = namespace(data), data.step, size * table.num_actions + 1
    state, next_state = (ids.astype(np.int32) for ids in (data.observation, data.next_observation))
    digit = (
        state * table.num_actions + data.action.astype(np.int32).clip(0, table.num_actions - 1) + 1
    )
    next_history: Int[Array, " N"] = sum(
        xp.where(step >= lag, xp.roll(digit, lag), 0) * (size * base**lag)
        for lag in range(num_lags)
    )
    history = xp.where(step > 0, xp.roll(next_history, 1), 0)
    observations = {"observation": state + history, "next_observation": next_state + next_history}
    return dataclasses.replace(data, **observations), status

"""Target policies and subgroups that are expressions on the columns of a log."""

from __future__ import annotations

import contextlib
import dataclasses
from collections.abc import Generator, Hashable, Mapping, Sequence
from typing import overload

import numpy as np
from jaxtyping import Bool, Float, Int, Shaped

from jaxfqe._core.arrays import as_float, get_float_dtype
from jaxfqe._core.formatting import format_list, format_value
from jaxfqe.episodes import Episodes
from jaxfqe.features.inputs import as_vectors
from jaxfqe.io.assembly import append_note
from jaxfqe.io.encoding import (
    MAX_CATEGORY_COUNT,
    factorize_rows,
    format_label,
    is_id_array,
    join_labels,
)
from jaxfqe.io.reading import Log
from jaxfqe.io.rule_variables import LogVariables
from jaxfqe.io.vocabulary import Vocabulary
from jaxfqe.policies import ActionDistribution, Policy
from jaxfqe.policies.columns import Columns
from jaxfqe.policies.expressions import Expression, Values, Variable

_MAX_INDICATOR_COUNT = 200
_MISSING_LABEL = "(missing)"


@overload
def apply_rules(log: Log | Episodes, rules: str) -> tuple[Episodes, Policy]: ...
@overload
def apply_rules[Name: Hashable](
    log: Log | Episodes, rules: Mapping[Name, str]
) -> tuple[Episodes, dict[Name, Policy]]: ...
def apply_rules[Name: Hashable](
    log: Log | Episodes, rules: str | Mapping[Name, str]
) -> tuple[Episodes, Policy | dict[Name, Policy]]:
    """Build target policies from rules such as `"'drug' if age > 50 else 'none'"`.

    A rule is an expression in Python's syntax, which is parsed and never executed. It may read the
    observation's columns, `step`, and `previous(name, lag)` of an observation, action or reward.

    Args:
        log: A result of `io.read_log`. Plain episodes have only the columns `observation`, `action`
            and `reward`, and `observation[2]` is an element of a vector.
        rules: One rule, or rules by name. The value of a rule is an action.

    Returns:
        The episodes, and the policy or policies for them. If a rule reads `step` or earlier values,
        the observations include those, so that every rule is a function of the model's state.

    Raises:
        ValueError: If a rule is invalid, reads a column that is not part of the observation, or
            gives no logged action in some row.

    Examples:
        >>> import jaxfqe as fqe
        >>> table = {"age": [40, 40, 60, 60], "arm": ["drug", "none"] * 2, "reward": [0, 1, 5, 2]}
        >>> log = fqe.io.read_log(table, observation="age", action="arm")
        >>> data, policy = fqe.io.apply_rules(log, "'drug' if age > 50 else 'none'")
        >>> float(fqe.evaluate(fqe.Tabular(61, 2), data, policy).value)
        3.0
    """
    if isinstance(rules, str):
        data, policies = apply_rules(log, {rules: rules})
        return data, policies[rules]
    variables = LogVariables(log if isinstance(log, Log) else Log(log))
    actions = {name: _evaluate_rule(text, variables) for name, text in rules.items()}
    data = _extend_observations(variables)
    probability = np.ones((len(data.reward), 1), get_float_dtype())

    def build_policy(action: np.ndarray) -> Policy:
        current, following = (ActionDistribution(probability, half[:, None]) for half in action)
        return Columns.from_distributions(data, current, following, variables.is_used[1])

    return data, {name: build_policy(action) for name, action in actions.items()}


def assign_subgroups(log: Log | Episodes, expression: str) -> Shaped[np.ndarray, " K"]:
    """Label each episode with the value of a column or an expression at its first step.

    Args:
        log: A result of `io.read_log`.
        expression: The name of any column except the action and the reward, or an expression such
            as `"age > 50"` in the syntax of `apply_rules`.

    Returns:
        The labels [K] as text, for `compare_subgroups`. Missing values have the label "(missing)".

    Raises:
        ValueError: If `expression` is invalid.

    Examples:
        >>> import jaxfqe as fqe
        >>> log = fqe.io.read_log({"age": [40, 60, None], "action": [0, 1, 1], "reward": [0, 1, 2]})
        >>> fqe.io.assign_subgroups(log, "age > 50").tolist()
        ['False', 'True', '(missing)']
    """
    variables = LogVariables(log if isinstance(log, Log) else Log(log), allow_any_column=True)
    with _prefix_errors("subgroup", expression):
        if variables.has_column(expression):
            values = variables.get_values(Variable(expression))
        else:
            values = Expression.from_text(expression).evaluate(variables.get_values)
    array, is_missing = (
        np.broadcast_to(field, variables.is_used.shape)[0, variables.data.start]
        for field in values[:2]
    )
    return np.where(is_missing, _MISSING_LABEL, join_labels([array]))


@contextlib.contextmanager
def _prefix_errors(kind: str, text: str) -> Generator[None]:
    try:
        yield
    except ValueError as error:
        raise ValueError(f"in the {kind} {format_value(text)}: {error}") from None


def _evaluate_rule(text: str, variables: LogVariables) -> Shaped[np.ndarray, "2 N ..."]:
    """Return the action at each row's observation and next observation."""
    if not isinstance(text, str):
        raise TypeError(f"a rule is text, not a {type(text).__name__}.")
    data, is_used = variables.data, variables.is_used
    vocabulary = Vocabulary.from_actions(data) if is_id_array(data.action) else None
    size = vocabulary.num_components if vocabulary else data.action[0].size
    with _prefix_errors("rule", text):
        expression, components = Expression.from_text(text), []
        for index in range(size):
            values = expression.evaluate(variables.get_values, (index, size))
            _require_defined(values.is_missing & is_used, data)
            array = np.broadcast_to(values.array, is_used.shape)
            components.append(np.where(is_used, array, array[0, 0]).ravel())
        if vocabulary:
            return _find_action_ids(components, vocabulary).reshape(is_used.shape)
        return _as_continuous_actions(components, data).reshape(2, *data.action.shape)


def _require_defined(is_undefined: Bool[np.ndarray, "2 N"], data: Episodes) -> None:
    if is_undefined.any():
        is_next, row = np.argwhere(is_undefined)[0].tolist()
        raise ValueError(
            f"there is no action {'after' if is_next else 'in'} {data.format_row_location(row)}, "
            "where a value that it reads is missing or a result is not finite. Add a case for "
            'that, as in "\'none\' if age is None else ..." or "step > 0 and previous(age) > 50".'
        )


def _find_action_ids(
    components: Sequence[np.ndarray], vocabulary: Vocabulary
) -> Int[np.ndarray, " n"]:
    indices, representatives = factorize_rows(components)
    labels = join_labels([component[representatives] for component in components]).tolist()
    ids = vocabulary.find_ids(labels)
    if (is_unknown := ~np.isin(ids, vocabulary.logged_ids)).any():
        raise ValueError(
            f"action {format_value(labels[is_unknown.argmax()])} does not occur in the log. "
            f"Use one of {vocabulary.format_logged()}."
        )
    return np.asarray(ids[indices], np.int32)


def _as_continuous_actions(
    components: Sequence[np.ndarray], data: Episodes
) -> Float[np.ndarray, "n p"]:
    if any(component.dtype.kind not in "biuf" for component in components):
        raise ValueError("its value is text, but the logged actions are numbers.")
    actions = np.stack(components, 1, dtype=float)
    if abs(actions).max() > np.finfo(get_float_dtype()).max:
        raise ValueError(f"its value {abs(actions).max():g} is too large for an action.")
    return actions.astype(get_float_dtype())


def _extend_observations(variables: LogVariables) -> Episodes:
    """Append the step and the earlier values that the rules read, to keep the process Markov."""
    data, is_used = variables.data, variables.is_used.ravel()
    if not (history := variables.get_history()):
        return data
    columns = [
        Values(np.where(is_used, array.ravel(), array[0, 0]), is_missing.ravel() & is_used)
        for array, is_missing, _ in history.values()
    ]
    note = f"The observation includes {format_list(list(history))}, which a rule reads."
    data = append_note(data, note)
    if is_id_array(data.observation):
        ids = np.where(
            is_used, np.append(data.observation, data.next_observation), data.observation[0]
        )
        labels = data.labels.states
        states = Values(ids if labels is None else labels.astype(str)[ids], np.zeros_like(is_used))
        is_discrete = (
            name == "step" or column.is_text or len(np.unique(column.array)) <= MAX_CATEGORY_COUNT
            for name, column in zip(history, columns, strict=True)
        )
        if all(is_discrete):
            return _replace_observations(data, *_encode_as_ids([states, *columns]))
        vectors = _encode_as_vectors(states._replace(array=states.array.astype(str)))
    else:
        halves = as_vectors(data.observation), as_vectors(data.next_observation)
        vectors = np.concatenate(halves)
    return _replace_observations(data, np.hstack([vectors, *map(_encode_as_vectors, columns)]))


def _encode_as_ids(columns: Sequence[Values]) -> tuple[Int[np.ndarray, " n"], np.ndarray]:
    """Return an id for each combination of values, and the labels of the ids."""
    keys = [np.where(mask, array[0], array) for array, mask, _ in columns]
    ids, rows = factorize_rows([*keys, *(column.is_missing for column in columns)])
    components = [
        np.where(mask[rows], _MISSING_LABEL, list(map(format_label, array[rows])))
        for array, mask, _ in columns
    ]
    return ids.astype(np.int32), join_labels(components)


def _encode_as_vectors(column: Values) -> Float[np.ndarray, "n width"]:
    """One-hot encode text. Give a missing number the mean, and an indicator."""
    array, is_missing, _ = column
    if column.is_text:
        labels = np.unique(array[~is_missing])
        if len(labels) > _MAX_INDICATOR_COUNT:
            raise ValueError(
                f"a rule reads earlier values beside a column of {len(labels):,} labels, but at "
                f"most {_MAX_INDICATOR_COUNT} are one-hot encoded. Group its values."
            )
        return np.asarray(as_float((array[:, None] == labels) & ~is_missing[:, None]))
    mean = array[~is_missing].mean() if not is_missing.all() else 0
    blocks = [np.where(is_missing, mean, array), *[is_missing] * bool(is_missing.any())]
    return np.stack(blocks, 1, dtype=get_float_dtype())


def _replace_observations(
    data: Episodes, values: Shaped[np.ndarray, "2N ..."], labels: np.ndarray | None = None
) -> Episodes:
    observation, next_observation = np.split(values, 2)
    return dataclasses.replace(
        data,
        observation=observation,
        next_observation=next_observation,
        labels=dataclasses.replace(data.labels, states=labels),
    )

"""Target policies from files or by name, with the state and action ids of a log."""

from __future__ import annotations

import dataclasses
import math
from typing import Any

import numpy as np
from jaxtyping import Float, Int

from jaxfqe._core.arrays import as_float, get_float_dtype
from jaxfqe._core.formatting import format_count, format_value
from jaxfqe._core.typing import Array
from jaxfqe.episodes import Episodes
from jaxfqe.io.layout import Layout
from jaxfqe.io.vocabulary import Vocabulary
from jaxfqe.policies import Deterministic, Function, Policy


def read_policy(source: Any, data: Episodes, **layout: Any) -> Float[np.ndarray, "S A"]:
    """Read a table of action probabilities for the states and actions of `data`.

    Args:
        source: A file, data frame, array or dictionary. Each row contains the action of a state,
            the action probabilities of a state, or one state, action and probability.
        data: The log, whose labels map the names in `source` to ids.
        **layout: `observation` and `action` name columns that have no conventional name.
            `encoding` and `decimal` are as in `read`.

    Returns:
        Probabilities [S, A].

    Raises:
        ValueError: If a state in which the log has an action has no row, or a row is invalid.

    Examples:
        >>> import jaxfqe as fqe
        >>> data = fqe.read({"state": ["a", "b"], "action": ["stop", "go"], "reward": [0, 1]})
        >>> fqe.io.read_policy({"a": {"go": 1}, "b": {"go": 0.25, "stop": 0.75}}, data).tolist()
        [[1.0, 0.0], [0.25, 0.75]]
    """
    from jaxfqe.io.tables.policy_tables import read_policy_table

    return read_policy_table(source, data, Layout(**layout))


def uniform_policy(data: Episodes) -> Policy:
    """Build the policy that is uniform over the actions that occur in `data`.

    Args:
        data: Episodes with integer actions.

    Returns:
        A policy that is the same for all observations.

    Raises:
        ValueError: If the actions are not non-negative integer ids.
    """
    actions = Vocabulary.from_actions(data)
    return _build_uniform_policy(actions.logged_ids, actions.size)


def constant_policy(data: Episodes, action: object) -> Policy:
    """Build the policy that always takes one action.

    Args:
        data: Logged episodes.
        action: Label of the action, or its id if `data` has no action labels. A continuous action
            is a number, an array, or text such as "0.5,-1".

    Returns:
        A deterministic policy.

    Raises:
        ValueError: If `action` does not occur in `data`, or is not a finite continuous action.
    """
    if data.action.dtype.kind == "f":
        constant = _parse_continuous_action(action, data.action.shape[1:])
        return Deterministic(lambda observation: constant)
    actions = Vocabulary.from_actions(data)
    action_id = actions.find_id(str(action))
    if action_id not in actions.logged_ids:
        raise ValueError(
            f"action {format_value(action)} does not occur in the log. "
            f"Use one of {actions.format_logged()}."
        )
    return _build_uniform_policy(np.array([action_id]), actions.size)


def as_logged(data: Episodes) -> tuple[Episodes, Policy]:
    """Build a log and a policy whose value is that of the behavior policy.

    A table of the logged action frequencies gives the same estimate, but its interval omits the
    sampling error of those frequencies.

    Args:
        data: Logged episodes.

    Returns:
        The episodes with all actions merged into one, and the policy that takes this action.
    """
    labels = dataclasses.replace(data.labels, actions=np.array(["as logged"], object))
    action = np.zeros(len(data.reward), np.int32)
    data = dataclasses.replace(data, action=action, propensity=None, labels=labels)
    return data, _build_uniform_policy(action[:1], 1)


def _parse_continuous_action(action: Any, shape: tuple[int, ...]) -> Float[Array, "..."]:
    try:
        numbers = np.asarray(action.split(",") if isinstance(action, str) else action, float)
        if (abs(numbers) <= np.finfo(get_float_dtype()).max).all():
            return as_float(numbers.reshape(shape))
    except ValueError:
        pass
    raise ValueError(
        f"action is {format_value(action)}, but each logged action is "
        f"{format_count(math.prod(shape), 'finite number')}. Separate numbers with commas."
    )


def _build_uniform_policy(action_ids: Int[np.ndarray, " n"], num_actions: int) -> Policy:
    probabilities = as_float(np.bincount(action_ids, minlength=num_actions) / len(action_ids))
    return Function(lambda observation: probabilities)

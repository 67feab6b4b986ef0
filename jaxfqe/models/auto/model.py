"""The model that selects another model from the log."""

from __future__ import annotations

import collections
import dataclasses
import math
from collections.abc import Iterator, Sequence
from typing import Any

import jax
import numpy as np

from jaxfqe._core.arrays import as_float, pad, take
from jaxfqe._core.compat import is_eager
from jaxfqe._core.formatting import format_count
from jaxfqe._core.typing import StatusCode
from jaxfqe.features.inputs import as_vectors
from jaxfqe.models.auto.design import Design, TargetInputs, fit_scaling
from jaxfqe.models.auto.network import fit_boundary_network
from jaxfqe.models.auto.structure import Columns, Structure, select_structure, uses_columns
from jaxfqe.models.auto.terms import Factor, InputScaling, SelectedFeatures, Term
from jaxfqe.models.base import Estimator, Model, Selection
from jaxfqe.models.checks import is_sorted_by_action
from jaxfqe.models.diagnostics import MIN_TRANSITION_COUNT
from jaxfqe.models.history import HistoryEncoding
from jaxfqe.models.linear import Linear
from jaxfqe.models.neural import Neural
from jaxfqe.models.tabular import Tabular
from jaxfqe.models.task import Task, can_fit_per_step
from jaxfqe.models.transitions import (
    PolicyOutputs,
    TransitionBatch,
    are_state_ids,
    build_transition_batch,
)
from jaxfqe.models.with_history import WithHistory, attach_history, count_states, wrap_task
from jaxfqe.policies import Policy

_MAX_COLUMNS = 128  # beyond them a network is selected
_MAX_LINEAR_PAIRS = 48  # of a table that is fitted as a linear model, to add terms to it
_MAX_HISTORY_ACTIONS = 16
_MAX_SEARCH_ELEMENTS = 1 << 22  # rows times columns
_MAX_SEARCH_ROWS = 200_000
_MAX_CONTINUOUS_POLICIES = 4
_MAX_SEPARATE_POLICIES = 6  # whose widths limit the safeguards
_MAX_SATURATED_STEPS, _MIN_HISTORY_ROWS = 3, 10
_CURVED_TERM_COUNTS, _MAX_NETWORK_COLUMNS = range(4, 60), 6
_MAX_NAMED_COLUMNS = 6


@jax.tree_util.register_static
@dataclasses.dataclass(frozen=True)
class Auto(Model):
    """Select the function class, its size, step dependence and history from the log.

    It aims to keep the model's error below the noise of the estimate. The result's `selection` says
    what was selected and why. Selecting needs concrete data, but `selection.model` runs under
    `jit`. The policies of one `compare` share a model. Replicates refit it without selecting again.

    Examples:
        >>> import jax
        >>> import jaxfqe as fqe
        >>> env = fqe.envs.cliff()
        >>> policy = fqe.envs.epsilon_greedy(fqe.envs.optimal_q(env, 50), 0.1)
        >>> data = fqe.envs.rollout(jax.random.key(0), env, policy, 100, horizon=50)
        >>> fit = fqe.evaluate(fqe.Auto(), data, policy, horizon=50)
        >>> type(fit.selection.model).__name__
        'Tabular'
    """

    def select(self, task: Task, policies: Sequence[Policy]) -> Selection:
        data = task.data
        if not is_eager((data, task.weights, task.discount, task.initial, policies)):
            raise ValueError(
                "Auto() selects a model from concrete data. Call it once outside jit, and pass "
                "that result's `selection.model` under jit."
            )
        width = sum(leaf[0].size for leaf in jax.tree.leaves(data.observation))
        if width > _MAX_COLUMNS:
            reason = f"The observation has {width:,} columns, too many for a search over terms."
            return Selection(Neural(), "a neural network", (reason,))
        batches = [build_transition_batch(dataclasses.replace(task, policy=p))[0] for p in policies]
        num_actions = max((batch.num_actions or 0 for batch in batches), default=0) or None
        num_states = count_states(data) if are_state_ids(data.observation) else None
        if num_states and num_actions and not _is_dense_table(task, num_states, num_actions):
            return _select_table(num_states, num_actions, False)
        use_position = task.initial is None and not is_sorted_by_action(data)
        encoding = HistoryEncoding(1, num_states, num_actions, use_position)
        return _select_terms(task, batches, encoding, any(p.depends_on_step for p in policies))

    def revise(self, selection: Selection, failed_check: str) -> Selection | None:
        model = selection.model
        if failed_check != "history" or not isinstance(model, Tabular):
            return super().revise(selection, failed_check)
        if model.num_states**2 * model.num_actions >= 2**30:
            return None
        reason = "The residuals depend on the previous step, so it is part of the state."
        return selection.extend(WithHistory(model), "with the previous state and action", reason)

    @property
    def is_shift_equivariant(self) -> bool:
        return True

    def prepare(self, task: Task, summary: Any) -> tuple[Estimator, StatusCode]:
        raise TypeError("Auto() has no estimator of its own. Use the model that `select` returns.")


def _is_dense_table(task: Task, num_states: int, num_actions: int) -> bool:
    """Return whether the table is small, and each state that occurs has data for every action."""
    data = task.data
    if num_states * num_actions > _MAX_LINEAR_PAIRS or data.observation.min() < 0:
        return False
    pairs = data.observation.astype(int) * num_actions + data.action
    is_counted = (take(task.weights, data.episode) > 0) & data.valid
    counts = np.bincount(pairs, is_counted, num_states * num_actions)
    initial, starts, _ = task.starts()
    next_states = np.asarray(data.next_observation)[~data.terminated]
    states = np.concatenate([data.observation, next_states, initial.observation[starts.mass > 0]])
    if states.min() < 0 or states.max() >= num_states:
        return False
    return bool(counts.reshape(num_states, -1)[states].min() >= MIN_TRANSITION_COUNT)


def _select_table(num_states: int, num_actions: int, per_step: bool) -> Selection:
    sizes = f"{format_count(num_states, 'state')} and {format_count(num_actions, 'action')}"
    reason = "The states and actions are ids, for which a table has no approximation error."
    model = Tabular(num_states, num_actions, per_step=per_step or None)
    return Selection(model, f"tabular, {sizes}", (reason,))


def _select_terms(
    task: Task, batches: Sequence[TransitionBatch], encoding: HistoryEncoding, is_time_varying: bool
) -> Selection:
    data, codec, history_names = attach_history(task.data, encoding)
    initial = wrap_task(task, data, codec).starts()[0].observation
    is_continuous = encoding.num_actions is None
    sources = (data.observation, data.action) if is_continuous else data.observation
    inputs = np.asarray(as_vectors(sources))
    names = _get_column_names(data.observation.observation, "observation")
    names += [f"state={index}" for index in range(data.observation.state.shape[1])]
    first_history = len(names)
    names += history_names + (_get_column_names(data.action, "action") if is_continuous else [])
    scaling = fit_scaling(inputs)
    next_observation = jax.tree.map(
        lambda after, before: np.where(
            data.terminated.reshape(-1, *[1] * (after.ndim - 1)), before, after
        ),
        data.next_observation,
        data.observation,
    )
    history = range(first_history, first_history + len(history_names))
    allows_per_step = task.data.max_length != 1 and can_fit_per_step(task)

    def run_selection(
        scaling: InputScaling, boundaries: Sequence[Factor]
    ) -> tuple[Design, Columns, Structure]:
        arguments = task, inputs, scaling, initial, next_observation, encoding.num_actions
        design = dataclasses.replace(
            _build_design(*arguments, batches), boundaries=tuple(boundaries)
        )
        stride = -(-len(batches) // _MAX_SEPARATE_POLICIES)
        designs = (
            [_build_design(*arguments, [b]) for b in batches[::stride]] if batches[1:] else [design]
        )
        columns = _assign_columns(design, names, history, encoding)
        return (
            design,
            columns,
            select_structure(design, designs, columns, allows_per_step, is_time_varying),
        )

    design, columns, structure = run_selection(scaling, ())
    curved = _get_curved_columns(structure, columns)
    if curved and (network := fit_boundary_network(design, structure.search.fit, curved)):
        scaling = dataclasses.replace(scaling, hidden_weights=as_float(network.hidden_weights))
        _, columns, structure = run_selection(scaling, network.boundaries)
        label = f"a network of {', '.join(names[column] for column in curved)}"
        names += [label] * network.hidden_weights.shape[1]

    fit, reasons = structure.safeguards.fit, tuple(_explain_structure(structure, names))
    allowances = structure.model_error, structure.safeguards.allowance, structure.selection_noise
    model_error = math.hypot(*allowances)
    table = None
    if encoding.num_states and encoding.num_actions:
        table = _select_table(encoding.num_states, encoding.num_actions, fit.per_step)
    if table and table.model and not uses_columns(fit, history):
        selection = table
    elif (
        table
        and table.model
        and not uses_columns(fit, columns.position)
        and _has_dense_histories(task)
    ):
        model = WithHistory(table.model, int(task.data.length.max()) - 1)
        reason = "The history matters, and each sequence of states and actions has ample data."
        return table.extend(model, "with the whole history", reason)
    else:
        model = WithHistory(
            Linear(
                SelectedFeatures.from_terms(fit.terms, scaling, is_continuous),
                per_step=fit.per_step,
            ),
            use_position=encoding.use_position,
            num_states=encoding.num_states,
            num_actions=encoding.num_actions,
        )
        label = "the observation" + (" and its history" if uses_columns(fit, history) else "")
        selection = Selection(model, f"linear, {format_count(len(fit.terms), 'term')} of {label}")
    description = selection.description + (", one fit per step" if fit.per_step else "")
    return Selection(selection.model, description, selection.reasons + reasons, model_error)


def _get_curved_columns(structure: Structure, columns: Columns) -> list[int]:
    """Return the columns on which several nonlinear terms suggest a curved boundary."""
    _, predictive, balancing, is_complete = structure.search
    current = set() if columns.is_one_hot else set(columns.observation)
    terms = [term for term in predictive + balancing if current.issuperset(term.columns)]
    counts = collections.Counter(column for term in terms for column in set(term.columns))
    if not is_complete or len(counts) < 2 or len(terms) not in _CURVED_TERM_COUNTS:
        return []
    return sorted(column for column, _ in counts.most_common(_MAX_NETWORK_COLUMNS))


def _has_dense_histories(task: Task) -> bool:
    """Return whether short episodes of ids give ample data for each action after each history."""
    data = task.data
    if data.length.max() > _MAX_SATURATED_STEPS or not can_fit_per_step(task):
        return False
    num_actions, num_states = int(data.action.max()) + 1, count_states(data)
    history = np.zeros(len(data.reward), int)  # the id of the steps before each row
    for step in range(int(data.length.max())):
        rows = np.flatnonzero(data.step == step)
        state = np.unique(history[rows] * num_states + data.observation[rows], return_inverse=True)[
            1
        ]
        pair = state * num_actions + data.action[rows]
        if np.bincount(pair, minlength=(state.max() + 1) * num_actions).min() < _MIN_HISTORY_ROWS:
            return False
        history[(rows + 1) % len(history)] = pair * ~np.isin(rows, data.last)
    return True


def _build_design(
    task: Task,
    inputs: np.ndarray,
    scaling: InputScaling,
    initial_observation: Any,
    next_observation: Any,
    num_actions: int | None,
    batches: Sequence[TransitionBatch],
) -> Design:
    """Sample the episodes for the search, whose target is the even mixture of the policies."""
    data, starts = task.data, batches[0].starts
    episodes = np.random.default_rng(0).permutation(np.flatnonzero(task.weights))
    max_rows = min(_MAX_SEARCH_ROWS, _MAX_SEARCH_ELEMENTS // inputs.shape[1])
    sample_size = np.zeros(len(task.weights), int)
    sample_size[episodes] = np.cumsum(data.length[episodes]) - data.length[episodes]
    episodes = episodes[sample_size[episodes] < max_rows]
    is_sampled = np.isin(np.arange(len(task.weights)), episodes)
    episodes = episodes[data.length[episodes] > 0]
    rows, step = data.get_row_indices(np.sort(episodes)), np.asarray(data.step)
    rows = rows[np.argsort(step[rows], kind="stable")]
    index_of_row = np.zeros(len(step), int)
    index_of_row[rows] = np.arange(len(rows))

    initial = _mix_policies([b.initial_policy for b in batches], initial_observation, num_actions)
    following = _mix_policies(
        [b.transitions.next_policy for b in batches], next_observation, num_actions
    )
    probability = np.asarray(starts.shares(is_sampled.astype(task.weights.dtype)), float)
    initial_mass = np.zeros((len(rows), initial.probability.shape[1]))
    if starts.is_logged:
        initial_mass[index_of_row[data.start[episodes]]] = (
            probability[:, None] * initial.probability
        )[episodes] / (probability[episodes].sum() or 1)
    sources = np.flatnonzero(probability)
    return Design(
        np.asfortranarray(scaling(inputs[rows]), np.float32),
        np.asarray(data.action[rows], int) if num_actions else np.zeros(len(rows), int),
        np.asarray(data.reward[rows], float),
        step[rows],
        sample_size[data.episode[rows]],
        np.where(step[rows] > 0, index_of_row[rows - 1], -1),
        initial_mass,
        TargetInputs.from_outputs(take(following, rows), scaling),
        TargetInputs.from_outputs(take(initial, sources), scaling),
        probability[sources],
        num_actions,
        task.horizon,
        float(task.discount),
    )


def _mix_policies(
    outputs: Sequence[PolicyOutputs], observation: Any, num_actions: int | None
) -> PolicyOutputs:
    if num_actions:
        probabilities = [pad(np.asarray(each.probability).T, num_actions).T for each in outputs]
        return PolicyOutputs(observation, np.mean(probabilities, 0), None)
    outputs = outputs[:_MAX_CONTINUOUS_POLICIES]
    probability = np.concatenate([each.probability for each in outputs], 1) / len(outputs)
    return PolicyOutputs(
        observation, probability, np.concatenate([np.asarray(each.action) for each in outputs], 1)
    )


def _assign_columns(
    design: Design, names: list[str], history: range, encoding: HistoryEncoding
) -> Columns:
    varying = np.flatnonzero(np.ptp(design.inputs[:, : len(names)], axis=0) > 0).tolist()
    states = [c for c in varying if c not in history and names[c].startswith("state=")]
    is_one_hot = bool(encoding.num_states and encoding.num_actions)
    current = [
        c
        for c in varying
        if c not in history and c not in states and (c or not (states or is_one_hot))
    ]
    position = [history[-1]] if encoding.use_position and history[-1] in varying else []
    lagged = [c for c in varying if c in history[: len(history) - encoding.use_position]]
    lagged = lagged if design.step.any() and design.horizon != 1 else []

    def get_action_columns(prefix: str) -> list[int]:
        columns = [c for c in lagged if names[c].startswith(prefix)]
        is_useful = encoding.num_actions != 1 and len(columns) <= _MAX_HISTORY_ACTIONS
        return columns if is_useful else []

    # One indicator of each set follows from the others.
    mean_action = get_action_columns("mean of action")[bool(encoding.num_actions) :]
    return Columns(
        states[1:] + current,
        get_action_columns("action"),
        mean_action,
        lagged,
        position,
        is_one_hot,
    )


def _get_column_names(tree: Any, name: str) -> list[str]:
    return [
        name + jax.tree_util.keystr(path) + (f"[{index}]" if leaf.ndim > 1 else "")
        for path, leaf in jax.tree.leaves_with_path(tree)
        for index in range(leaf[0].size)
    ]


def _explain_structure(structure: Structure, names: list[str]) -> Iterator[str]:
    def describe_terms(terms: Sequence[Term]) -> str:
        columns = list(dict.fromkeys(names[c] for term in terms for c in term.columns))
        shown = columns[:_MAX_NAMED_COLUMNS] + ["..."] * (len(columns) > _MAX_NAMED_COLUMNS)
        return f"{format_count(len(terms), 'term')} of {', '.join(shown)}"

    _, predictive, balancing, _ = structure.search
    if z_score := structure.step_z_score:
        yield f"The residuals of a pooled fit depend on the step (z = {z_score:.1f})."
    if predictive:
        yield f"Added to predict the value: {describe_terms(predictive)}."
    if balancing:
        yield f"Added to balance the log with the target policy: {describe_terms(balancing)}."
    if not predictive + balancing:
        yield "No further term predicts the value, or is imbalanced between the log and the target."
    _, applied, omitted, allowance = structure.safeguards
    if applied:
        yield f"Added as safeguards against weak defects: {', '.join(applied)}."
    if omitted:
        yield (
            f"Safeguards against weak defects ({', '.join(omitted)}) barely move the estimate. "
            f"They are left out, but intervals allow for a model error of {allowance:.3g}."
        )
    if model_error := structure.model_error:
        yield (
            "The search reached its size limit, so intervals also allow for a model error of "
            f"{model_error:.3g}, the change of the estimate over the second half of the terms."
        )

"""Indices for the states, state-action pairs and unique transitions of an integer-coded log.

Only what the log contains gets an index. The last state index stands for every other state.
"""

from __future__ import annotations

from typing import NamedTuple

import numpy as np
from jaxtyping import Bool, Int

from jaxfqe._core.arrays import get_float_dtype, namespace, pad, take
from jaxfqe._core.indexing import Groups, factorize_pairs, segment_sum
from jaxfqe._core.padding import get_padded_size, get_power_of_two
from jaxfqe._core.pytree import pytree
from jaxfqe._core.typing import Array, StatusCode
from jaxfqe._core.validation import Status, require
from jaxfqe._linalg.sparse import SparseMatrix, build_sorted_matrix
from jaxfqe.episodes import Episodes
from jaxfqe.models.tabular.bounds import Bounds

_MIN_STATES, _MAX_COARSE_STATES = 32, 1024
_MIN_TRANSITIONS, _MAX_COARSE_TRANSITIONS = 1024, 8192


@pytree
class TransitionGraph:
    """How the states, pairs and unique transitions of a log refer to each other, by index."""

    state: Int[Array, " states"]  # the sorted state ids; `num_states` on padding
    pair_state: Int[Array, " pairs"]
    pair_action: Int[Array, " pairs"]  # `num_actions` on padding
    transition_pair: Int[Array, " transitions"]
    transition_next_state: Int[Array, " transitions"]
    is_nonterminal: Bool[Array, " transitions"]
    sum_by_pair: SparseMatrix  # [pairs, transitions]
    sum_by_state: SparseMatrix  # [states, pairs]
    sum_by_edge: SparseMatrix  # [edges + 1, transitions]; an edge is a state and a next state
    edges: SparseMatrix  # [states, states]; its values index `sum_by_edge`, whose row 0 is empty


class IndexedLog(NamedTuple):
    """The graph of a log, and the pair and unique transition of each of its rows."""

    graph: TransitionGraph
    pairs: Groups
    transitions: Groups


def get_state_index(states: Int[Array, " states"], ids: Array) -> Array:
    """Return the index of each of the state `ids` in the sorted `states`."""
    xp, last_index = namespace(states, ids), len(states) - 1
    index = xp.minimum(xp.searchsorted(states, ids), last_index)
    return xp.where(take(states, index) == ids, index, last_index).astype(np.int32)


def index_log(
    data: Episodes, shape: tuple[int, int], bounds: Bounds
) -> tuple[IndexedLog, StatusCode]:
    """Index a log of `shape` (states, actions), and check it against the `bounds`."""
    num_states, num_actions = shape
    max_successors = bounds.successors or num_states + 1
    state, action = data.observation.astype(np.int32), data.action.astype(np.int32)
    xp = namespace(data.next_observation, data.terminated)
    next_state = xp.where(data.terminated, num_states, data.next_observation.astype(np.int32))

    max_transitions = bounds.transitions or len(state)
    max_pairs = min(max_transitions, (bounds.states or num_states) * num_actions)
    pairs = factorize_pairs(state, action, shape, data.valid, max_pairs)
    transitions = factorize_pairs(
        pairs.ids,
        next_state,
        (pairs.size, num_states + 1),
        pairs.ids < pairs.size,
        min(max_transitions, pairs.size * max_successors),
    )
    # On the host, the sizes follow from few counts, since each combination is a program.
    num_pairs = num_states * num_actions
    padded_size = _get_padded_transition_count(transitions.size, num_pairs)
    transitions = transitions.pad(min(padded_size, num_pairs * (num_states + 1)))
    pairs = pairs.pad(min(_get_padded_group_count(pairs.size, transitions.size), num_pairs))
    state, action = take((state, action), pairs.representative)
    states = factorize_pairs(state, 0 * state, (num_states, 1), pairs.is_valid, bounds.states)
    states = states.pad(_get_padded_state_count(states.size, num_states))
    pair, next_state = take((pairs.ids, next_state), transitions.representative)
    source = take(states.ids, pair)
    is_nonterminal = transitions.is_valid & (next_state < num_states)
    edge_shape, max_edges = (states.size + 1, num_states), states.size * max_successors
    edges = factorize_pairs(source, next_state, edge_shape, is_nonterminal, max_edges)
    edges = edges.pad(
        min(_get_padded_group_count(edges.size, transitions.size), states.size * num_states)
    )

    xp, size = namespace(transitions), states.size + 1
    state_ids = xp.where(states.is_valid, take(state, states.representative), num_states)
    state_ids = pad(state_ids, size, num_states).astype(np.int32)
    target = get_state_index(state_ids, next_state)
    edge_source, edge_target = take((source, target), edges.representative)
    by_edge = xp.argsort(edges.ids, stable=True).astype(np.int32)
    graph = TransitionGraph(
        state_ids,
        states.ids,
        xp.where(pairs.is_valid, action, num_actions),
        pair,
        target,
        is_nonterminal,
        _build_sum(pair, _arange(transitions), pairs.size, transitions.is_valid, max_successors),
        _build_sum(states.ids, _arange(pairs), size, pairs.is_valid, num_actions),
        _build_sum(
            edges.ids[by_edge] + 1, by_edge, edges.size + 1, is_nonterminal[by_edge], num_actions
        ),
        build_sorted_matrix(
            edge_source,
            edge_target,
            _arange(edges) + 1,
            (size, size),
            edges.is_valid,
            max_successors,
        ),
    )

    num_successors = xp.maximum(
        _get_max_count(pair, transitions.is_valid, pairs.size),
        _get_max_count(edge_source, edges.is_valid, size),
    )
    status = bounds.require("states", states.num_valid)
    status |= bounds.require("successors", num_successors)
    status |= bounds.require("transitions", transitions.num_valid)
    # Under a trace, the counts above exclude the entries that exceeded a size.
    is_complete = xp.stack([axis.num_valid <= axis.size for axis in (pairs, transitions, edges)])
    status |= require(is_complete, Status.OUT_OF_RANGE, str)
    return IndexedLog(graph, pairs, transitions), status


def _get_padded_state_count(count: int, num_states: int) -> int:
    if count > _MAX_COARSE_STATES:
        return min(get_padded_size(count), num_states)
    size = get_power_of_two(count, _MIN_STATES)
    return num_states if num_states <= min(4 * size, _MAX_COARSE_STATES) else min(size, num_states)


def _get_padded_transition_count(count: int, num_pairs: int) -> int:
    if count > _MAX_COARSE_TRANSITIONS:
        return get_padded_size(count)
    # The small logs of a large table differ most, so they share a larger minimum.
    min_size = min(max(num_pairs // 4, _MIN_TRANSITIONS), _MAX_COARSE_TRANSITIONS)
    return get_power_of_two(count, min_size)


def _get_padded_group_count(count: int, num_transitions: int) -> int:
    """Pad the number of pairs or edges, each of which is a group of unique transitions."""
    if count > _MAX_COARSE_TRANSITIONS:
        return get_padded_size(count)
    max_size = min(num_transitions, _MAX_COARSE_TRANSITIONS)
    is_small = count <= max_size // 4 and max_size < _MAX_COARSE_TRANSITIONS
    return max_size // 4 if is_small else max_size


def _arange(groups: Groups) -> np.ndarray:
    return np.arange(groups.size, dtype=np.int32)


def _build_sum(
    row: Array, column: Array, num_rows: int, is_valid: Array, max_row_length: int
) -> SparseMatrix:
    ones = np.ones(len(row), get_float_dtype())
    return build_sorted_matrix(row, column, ones, (num_rows, len(row)), is_valid, max_row_length)


def _get_max_count(ids: Array, is_valid: Array, num_ids: int) -> Array:
    """Return the largest number of valid entries that share one of the `ids`."""
    ids = namespace(ids, is_valid).where(is_valid, ids, num_ids)
    return segment_sum(ids, is_valid.astype(np.int32), num_ids).max()

"""The values of the names in a rule, at each observation and next observation of a log."""

from __future__ import annotations

import numpy as np
from jaxtyping import Bool, Int

from jaxfqe._core.formatting import format_list, format_value
from jaxfqe.io.encoding import join_labels
from jaxfqe.io.reading import Log
from jaxfqe.policies.expressions import Values, Variable

_STEP = "step"
_ROLE_NAMES = ("observation", "action", "reward")


class LogVariables:
    """Looks up variables as arrays [2, N], and records the history that was read.

    Attributes:
        is_used: Flags [2, N], false where a row has no next observation.
    """

    def __init__(self, log: Log, allow_any_column: bool = False) -> None:
        self.data, self._provenance = log.episodes.remove_padding(), log.provenance
        has_next = ~self.data.terminated & self.data.valid
        self.is_used: Bool[np.ndarray, "2 N"] = np.stack([np.ones_like(has_next), has_next])
        self._allow_any_column = allow_any_column
        self._step: Int[np.ndarray, "2 N"] = np.stack([self.data.step, self.data.step + 1])
        self._history: dict[str, Values] = {}
        self._columns: dict[str, tuple[str, Values]] = {}

    def has_column(self, name: str) -> bool:
        return self._provenance is not None and name in self._provenance.table.names

    def get_history(self) -> dict[str, Values]:
        """Return the step and the earlier values that were read, by their expression."""
        return self._history

    def get_values(self, variable: Variable) -> Values:
        name, lag, index = variable
        if name not in self._columns:
            self._columns[name] = self._read_column(name)
        role, values = self._columns[name]
        values = _select_element(values, variable)
        if role in ("action", "reward") and not lag:
            raise ValueError(
                f"{format_value(name)} is the {role}, which is unknown before the action. "
                f"A rule can read previous({name})."
            )
        if (lag or role == _STEP) and not self.data.from_start.all():
            raise ValueError("it reads the step or earlier values, but episodes lack first steps.")
        if role == _STEP:
            self._history[_STEP] = Values(self._step, np.zeros_like(self.is_used))
            return self._shift(values, lag) if lag else values
        text = name if index is None else f"{name}[{index}]"
        # The next state's value at each lag is this state's value at the lag before.
        for each_lag in range(1, lag + 1):
            key = f"previous({text})" if each_lag == 1 else f"previous({text}, {each_lag})"
            self._history[key] = self._shift(values, each_lag)
        return self._shift(values, lag) if lag else values

    def _shift(self, values: Values, lag: int) -> Values:
        """Return the values `lag` steps earlier, which are missing before the first step."""
        rows = np.maximum(np.arange(self._step.shape[1]) - np.array([[lag], [lag - 1]]), 0)
        is_missing = values.is_missing[0, rows] | (self._step < lag)
        return Values(values.array[0, rows], is_missing, values.labels)

    def _read_column(self, name: str) -> tuple[str, Values]:
        """Return the role of the column `name`, and its values."""
        provenance = self._provenance
        if provenance is None or not provenance.table.match_names(name):
            if name == _STEP:
                return _STEP, Values(self._step, np.zeros_like(self.is_used))
            if name in _ROLE_NAMES[bool(provenance) :]:
                return name, self._read_field(name)
            names = provenance.roles["observation"] if provenance else _ROLE_NAMES[:1]
            raise ValueError(
                f"the log has no column {format_value(name)}. Put text in quotes, or use "
                f"{format_list([*names, _STEP], 'or', 30)}."
            )
        name = provenance.table.resolve_names([name], "policy")[0]
        for role in _ROLE_NAMES[1:]:
            if provenance.roles[role] == [name]:
                return role, self._read_field(role)
        values = self._read_cells(name)
        if name in provenance.roles["action"]:
            return "action", values
        if name in provenance.roles["observation"] or self._allow_any_column:
            return "observation", values
        if name in provenance.roles["time"] and not values.is_text:
            offset = values.array[0] - self._step[0]
            if offset.min() == offset.max():
                return _STEP, Values(self._step + offset[0], np.zeros_like(self.is_used))
        raise ValueError(
            f"column {format_value(name)} is not part of the observation, so the model cannot "
            "relate it to the outcomes. Add it to `observation` if it is known before the action."
        )

    def _read_field(self, name: str) -> Values:
        data, labels = self.data, None
        array = following = getattr(data, name)
        if not isinstance(array, np.ndarray):
            raise ValueError(f"the {name} is a {type(array).__name__}, but must be one array.")
        if name == "observation":
            is_used = self.is_used[1].reshape(-1, *[1] * (array.ndim - 1))
            following, labels = np.where(is_used, data.next_observation, array), data.labels.states
        elif name == "action":
            labels = data.labels.actions
        return _build_values(np.stack([array, following]), np.zeros_like(self.is_used), labels)

    def _read_cells(self, name: str) -> Values:
        from jaxfqe.io.tables.variables import parse_variables

        assert self._provenance is not None
        provenance, roles = self._provenance, self._provenance.roles
        next_names = dict(zip(roles["observation"], roles["next_observation"], strict=False))
        names = [name, *filter(None, [next_names.get(name)])]
        groups = [[column] for column in provenance.table.load_columns(names)]
        try:
            parsed = parse_variables(groups, ())
        except ValueError:  # the log was read, so the column must be categorical
            parsed = parse_variables(groups, [name])
        rows = provenance.rows, provenance.rows if name in next_names else provenance.next_rows
        halves = list(zip((parsed[0], parsed[-1]), rows, strict=True))
        array = np.stack([values.array[indices] for values, indices in halves])
        is_missing = np.stack([~values.is_complete[indices] for values, indices in halves])
        return _build_values(array, is_missing, parsed[0].labels)


def _build_values(array: np.ndarray, is_missing: np.ndarray, labels: np.ndarray | None) -> Values:
    if labels is None:
        return Values(array, is_missing)
    texts = join_labels([labels]).astype(str)
    return Values(texts[array], is_missing, frozenset(texts.tolist()))


def _select_element(values: Values, variable: Variable) -> Values:
    name, _, index = variable
    elements = values.array.reshape(*values.is_missing.shape, -1)
    size = elements.shape[-1]
    if (index is None and size > 1) or (index or 0) >= size:
        raise ValueError(
            f"{format_value(name)} has size {size}. Select one of its elements, from {name}[0] to "
            f"{name}[{size - 1}]."
        )
    return values._replace(array=elements[..., index or 0])

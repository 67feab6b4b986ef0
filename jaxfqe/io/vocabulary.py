"""Lookup of a log's state and action ids by the names that a policy uses."""

from __future__ import annotations

import re

import numpy as np
from jaxtyping import Int

from jaxfqe._core.formatting import format_list
from jaxfqe._core.typing import PyTree
from jaxfqe.episodes import Episodes
from jaxfqe.io.encoding import LABEL_SEPARATOR, factorize, format_label, is_id_array
from jaxfqe.io.layout import normalize_label, normalize_name

_SINGLE_NUMBER = re.compile(r"\D*?((?:(?<!\w)-)?\d+(?:\.\d+)?)\D*")
_MAX_ID_COUNT = 1 << 24


class Vocabulary:
    """The states or the actions of a log. Without `labels`, each id is its own name."""

    def __init__(self, labels: np.ndarray | None, logged_ids: Int[np.ndarray, " n"]) -> None:
        self.labels = labels
        self.logged_ids = logged_ids  # sorted
        self.size = int(logged_ids[-1]) + 1 if labels is None else len(labels)
        texts = [] if labels is None else list(map(format_label, labels))
        self._exact_ids = {text: index for index, text in enumerate(texts)}
        self._canonical_ids = {_canonicalize(text): index for index, text in enumerate(texts)}

    @classmethod
    def from_states(cls, data: Episodes) -> Vocabulary:
        """Index the states. `logged_ids` excludes those that occur only as next states."""
        _require_ids(data.observation, "observation", "Supply the policy as columns of the log")
        states = cls(data.labels.states, factorize(data.observation)[0])
        states.size = max(states.size, data.next_observation[~data.terminated].max(initial=0) + 1)
        return states

    @classmethod
    def from_actions(cls, data: Episodes) -> Vocabulary:
        _require_ids(data.action, "action", "Supply the target's actions as columns of the log")
        return cls(data.labels.actions, factorize(np.asarray(data.action))[0])

    @property
    def num_components(self) -> int:
        """The number of columns from which each label was joined."""
        return 1 + min((text.count(LABEL_SEPARATOR) for text in self._exact_ids), default=0)

    def get_label(self, index: int) -> object:
        return int(index) if self.labels is None else self.labels.item(index)

    def format_logged(self) -> str:
        return format_list([self.get_label(index) for index in self.logged_ids])

    def find_id(self, text: str) -> int:
        """Return the id that `text` names, or -1. An unlabeled id need not occur in the log."""
        if self.labels is None:
            canonical = _canonicalize(text)
            return int(canonical) if re.fullmatch("[0-9]{1,9}", canonical) else -1
        return self._exact_ids.get(text, self._canonical_ids.get(_canonicalize(text), -1))

    def find_ids(self, texts: list[str]) -> Int[np.ndarray, " n"]:
        return np.array([self.find_id(text) for text in texts])

    def find_id_in_header(self, name: str) -> int:
        """Return the id in a column name such as "wait", "p_wait" or "P(2)", or -1."""
        number = _SINGLE_NUMBER.fullmatch(name)
        for text in (name, *(number.groups() if number else ())):
            if (index := self.find_id(text)) >= 0:
                return index
        words = f"_{normalize_name(name)}_"
        is_match = words.endswith if number else words.__contains__
        matches = [text for text in self._exact_ids if is_match(f"_{normalize_name(text)}_")]
        return self._exact_ids[max(matches, key=len)] if matches else -1


def _require_ids(values: PyTree, role: str, remedy: str) -> None:
    if not is_id_array(values) or values.min() < 0 or values.max() >= _MAX_ID_COUNT:
        raise ValueError(
            f"this policy requires each logged {role} to be a label or an integer from 0 to "
            f"{_MAX_ID_COUNT - 1:,}. {remedy}, or list the {role}'s columns in `categorical`."
        )


def _canonicalize(label: str) -> str:
    """Remove differences of case and of number format from a label."""
    components = []
    for component in label.split(LABEL_SEPARATOR):
        text = normalize_label(component).casefold()
        if integer := re.fullmatch(r"([+-]?[0-9]+)([.,]0*)?", text):
            text = str(int(integer[1]))
        elif re.fullmatch(r"[+-]?[0-9]*[.,]?[0-9]+(e[+-]?[0-9]{1,2})?", text):
            text = format_label(float(f"{float(text.replace(',', '.')):.7g}"))
        components.append({"true": "1", "false": "0"}.get(text, text))
    return LABEL_SEPARATOR.join(components)

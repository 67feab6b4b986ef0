"""The options of `read`, and the normalization of the names that they match."""

from __future__ import annotations

import dataclasses
import functools
import re
import unicodedata
from collections.abc import Iterable, Sequence
from typing import Any, Literal

from jaxfqe._core.formatting import format_list
from jaxfqe._core.validation import require_integer

type ColumnSelector = str | Sequence[str] | Literal[False] | None

ROLES = (
    "episode",
    "time",
    "observation",
    "action",
    "reward",
    "next_observation",
    "terminated",
    "truncated",
    "propensity",
)


def _define_option(
    help_text: str, value_type: object = ColumnSelector, choices: tuple[str, ...] = ()
) -> Any:
    metadata = {"help": help_text, "type": value_type, "choices": choices}
    return dataclasses.field(default=None, metadata=metadata)


@dataclasses.dataclass(frozen=True)
class Layout:
    """The options of `read` and of the command line. An option that is None is inferred.

    The options from `episode` to `propensity` are column roles. Each takes a column name, a list
    of names, a pattern such as `"lab_*"`, or False if the table has no such column.

    Args:
        episode: Columns that identify an episode.
        time: Step index or timestamp that orders the rows of an episode.
        observation: State, or the columns of an observation vector.
        action: Logged action.
        reward: Logged reward.
        next_observation: Observation after the action. The default is that of the next row.
        terminated: Flag that is true where an episode terminated.
        truncated: Flag that is true where an episode was truncated or censored.
        propensity: Probability of the logged action under the behavior policy.
        categorical: Columns whose cells are labels verbatim, even if they are numbers or "NA".
        ends: "terminated" or "cut_off" (truncated), applied to all episodes.
        time_limit: Number of steps after which the environment truncated an episode.
        lagged: "reward" if each reward is on the row after its observation, and "both" if the
            action is too.
        paid: "each_step" if each row has its own reward, and "once" if the column is one outcome
            per episode.
        gaps: "cut" to split an episode at missing steps, and "ignore" to treat the steps as
            consecutive.
        wide: Whether each row is an episode, with a stage number in the column names.
        names: Column names of a file without a header.
        encoding: Encoding of a text file, such as "cp1252".
        decimal: Decimal mark, "." or ",".
        day_first: Whether the day precedes the month in dates such as 01/02/2024.
        sheet: Name of the sheet in a workbook.

    Raises:
        ValueError: If an option is not one of its choices, or `time_limit` is below 1.
    """

    episode: ColumnSelector = _define_option("the columns that identify an episode")
    time: ColumnSelector = _define_option("the step index or date that orders an episode's rows")
    observation: ColumnSelector = _define_option("the state, or the columns of an observation")
    action: ColumnSelector = _define_option("the logged action")
    reward: ColumnSelector = _define_option("the reward")
    next_observation: ColumnSelector = _define_option("default: the next row's observation")
    terminated: ColumnSelector = _define_option("true where an episode terminated")
    truncated: ColumnSelector = _define_option("true where an episode was truncated or censored")
    propensity: ColumnSelector = _define_option("the behavior policy's probability of the action")
    categorical: ColumnSelector = _define_option("columns whose cells are labels verbatim")
    ends: str | None = _define_option(
        "whether all episodes terminated or were truncated", str, ("terminated", "cut_off")
    )
    time_limit: int | None = _define_option("episodes of this many steps were truncated", int)
    lagged: str | None = _define_option(
        "the reward, or action and reward, are one row after their observation",
        str,
        ("reward", "both"),
    )
    paid: str | None = _define_option(
        "one reward per row, or one outcome per episode", str, ("each_step", "once")
    )
    gaps: str | None = _define_option(
        "split an episode at missing steps, or ignore them", str, ("cut", "ignore")
    )
    wide: bool | None = _define_option("one row per episode, with stages in column names", bool)
    names: ColumnSelector = _define_option("the column names of a file without a header")
    encoding: str | None = _define_option("the encoding of a text file, such as cp1252", str)
    decimal: str | None = _define_option("the decimal mark", str, (".", ","))
    day_first: bool | None = _define_option("whether 01/02/2024 is in February", bool)
    sheet: str | None = _define_option("the name of the sheet in a workbook", str)

    def __post_init__(self) -> None:
        for field in dataclasses.fields(self):
            value, choices = getattr(self, field.name), field.metadata["choices"]
            if choices and value not in (None, *choices):
                raise ValueError(
                    f"`{field.name}` is {value!r}, but must be {format_list(choices, 'or')}."
                )
        if self.time_limit is not None:
            require_integer("`time_limit`", self.time_limit)


def as_names(selector: Iterable[object] | int | None) -> list[str]:
    """Return the names in a `ColumnSelector` as a list."""
    if selector is None or selector is False:
        return []
    return [str(selector)] if isinstance(selector, str | int) else list(map(str, selector))


@functools.lru_cache(1 << 16)  # each role's detection normalizes all names
def normalize_name(name: str) -> str:
    """Remove differences of case, whitespace and punctuation from a column name."""
    name = re.sub(r"(?<=\w)'$", "_prime", unicodedata.normalize("NFKC", name).casefold())
    return re.sub(r"[^\w*]+", "_", name).strip("_")


def normalize_label(text: str) -> str:
    """Apply Unicode normalization to a label, and strip invisible characters from its ends."""
    return unicodedata.normalize("NFC", text).strip(" \t\r\n\0\u00a0\u200b")

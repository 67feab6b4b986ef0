"""The entry point for all log formats. Arrow is imported only when a table is read."""

from __future__ import annotations

import dataclasses
from typing import TYPE_CHECKING, Any

import numpy as np
from jaxtyping import Shaped

from jaxfqe.episodes import Episodes
from jaxfqe.io.layout import ColumnSelector, Layout, as_names
from jaxfqe.io.limits import convert_resource_errors
from jaxfqe.io.sources import find_converter, from_d4rl, from_rllib
from jaxfqe.io.storage import is_saved, load
from jaxfqe.policies import Policy

if TYPE_CHECKING:
    from jaxfqe.io.tables import log as table_log

type Provenance = table_log.Provenance  # lazy, so that type hints resolve without Arrow


@dataclasses.dataclass(frozen=True)
class Log:
    """The result of `read_log`: episodes, with access to the other columns of their table.

    Args:
        episodes: The logged episodes.
        provenance: The table and the source rows of each transition. None for other sources.
    """

    episodes: Episodes
    provenance: Provenance | None = None

    def policy(self, columns: ColumnSelector) -> Policy:
        """Read a target policy from columns of the table.

        Args:
            columns: Names or patterns of one probability column per action, or of columns that
                contain the target's action. With two actions, one probability column suffices.

        Returns:
            A policy that is defined at the rows of `episodes`.

        Raises:
            ValueError: If the source is not a table, or a column is missing or invalid.
        """
        from jaxfqe.io.tables.policy_columns import read_column_policy

        return read_column_policy(self.episodes, self._get_provenance(), as_names(columns))

    def per_episode(self, column: str) -> Shaped[np.ndarray, " K"]:
        """Read a column that is constant within each episode, such as a cluster id.

        Args:
            column: Name of a column of integers or labels.

        Returns:
            The value [K] of each episode.

        Raises:
            ValueError: If the source is not a table, or the column is missing or not constant.
        """
        from jaxfqe.io.tables.log import read_episode_values

        return read_episode_values(self.episodes, self._get_provenance(), column)

    def _get_provenance(self) -> Provenance:
        if self.provenance is None:
            raise ValueError("the log's source is not a table, so it has no other columns.")
        return self.provenance


@convert_resource_errors()
def read_log(source: Any, **layout: Any) -> Log:
    """Read a log as `read` does, and keep its table for access to the other columns.

    Args:
        source: Any source that `read` accepts.
        **layout: Options of `Layout`.

    Returns:
        A `Log` with the episodes.

    Raises:
        ValueError: If the source is invalid or ambiguous.
        OSError: If the file cannot be opened.

    Examples:
        >>> import jaxfqe as fqe
        >>> log = fqe.io.read_log({"action": [0, 1], "reward": [1, 3], "p_1": [0.75, 0.75]})
        >>> float(fqe.evaluate(fqe.Tabular(1, 2), log.episodes, log.policy("p_1")).value)
        2.5
    """
    options = {name: value for name, value in vars(Layout(**layout)).items() if value is not None}
    convert = _load_episodes if is_saved(source) else find_converter(source)
    # D4RL's arrays are also a table, to which every option applies.
    if convert is None or (convert is from_d4rl and set(options) - {"time_limit"}):
        from jaxfqe.io.tables.log import read_table

        return Log(*read_table(source, Layout(**options)))
    if options and convert not in (from_d4rl, from_rllib):
        raise ValueError(f"this format defines its own layout. Omit `{next(iter(options))}`.")
    return Log(convert(source, **options))


def _load_episodes(path: Any) -> Episodes:
    if not isinstance(content := load(path), Episodes):
        raise ValueError(
            f"the file contains a {type(content).__name__}, not episodes. Use `jaxfqe.load`."
        )
    return content


def read(
    source: Any,
    *,
    episode: ColumnSelector = None,
    observation: ColumnSelector = None,
    action: ColumnSelector = None,
    reward: ColumnSelector = None,
    **layout: Any,
) -> Episodes:
    """Read episodes from a table, or from the dataset of a reinforcement learning library.

    Columns with conventional names are detected. Text ids, states and actions are encoded as
    integers in sorted order, and `labels` keeps the text. `labels.notes` states how the table was
    interpreted, in particular which episodes terminated and which were truncated.

    Args:
        source: A CSV, TSV, Excel, Stata, Parquet, Feather, JSON, NPZ or HDF5 file; a directory of
            Parquet files; a pandas, polars or Arrow table; a dictionary of columns or a list of
            rows; a Minari, D4RL, d3rlpy or RLlib dataset; or a file written by `save`.
        episode: Columns that identify an episode. Like the next three arguments, it takes a name,
            a list of names, a pattern such as `"lab_*"`, or False if there is no such column.
        observation: State, or the columns of an observation vector.
        action: Logged action.
        reward: Logged reward.
        **layout: Other options of `jaxfqe.io.Layout`, such as `time` and `terminated`.

    Returns:
        The episodes, as NumPy arrays.

    Raises:
        ValueError: If the source is invalid or ambiguous. The message names the row, the column
            and the option that resolves an ambiguity.
        OSError: If the file cannot be opened.

    Examples:
        >>> import jaxfqe as fqe
        >>> table = {
        ...     "patient": ["ann", "ann", "bob"],
        ...     "severity": ["mild", "severe", "mild"],
        ...     "dose": ["low", "high", "low"],
        ...     "reward": [0.0, 1.0, 2.0],
        ... }
        >>> data = fqe.read(table, observation="severity", action="dose")
        >>> data.length.tolist(), data.labels.actions.tolist()
        ([2, 1], ['high', 'low'])
    """
    roles = {"episode": episode, "observation": observation, "action": action, "reward": reward}
    return read_log(source, **roles, **layout).episodes

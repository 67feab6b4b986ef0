"""The result of a sweep, and its tables."""

from __future__ import annotations

import dataclasses
import html
from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import TYPE_CHECKING, Any, NamedTuple

import numpy as np

from jaxfqe.sweeps.grid import Cell
from jaxfqe.sweeps.outcomes import Outcomes, count_datasets
from jaxfqe.sweeps.statistics import compute_error_statistics, compute_interval_statistics

if TYPE_CHECKING:
    import pandas as pd

_SUMMARY_COLUMNS = (
    "coverage",
    "coverage_se",
    "relative_width",
    "warned",
    "silent_miss",
    "failed",
    "rmse",
)
_NO_MATHJAX_CLASSES = "tex2jax_ignore mathjax_ignore"  # names can contain dollar signs


class CellResult(NamedTuple):
    """The true value, run time and per-dataset outcomes of one cell."""

    truth: float
    truth_se: float
    seconds: float
    outcomes: Outcomes


@dataclasses.dataclass(frozen=True, repr=False)
class Sweep:
    """The result of `sweep`. It prints as a summary table, and `save` and `load` accept it.

    Attributes:
        cells: The result of each cell.
        intervals: The name and confidence level of each interval. Empty without replicates.
    """

    cells: Mapping[Cell, CellResult]
    intervals: tuple[tuple[str, float], ...]

    @property
    def versions(self) -> tuple[str, ...]:
        """The versions of jaxfqe that computed the datasets."""
        return get_versions(self.cells.values())

    @property
    def warnings(self) -> tuple[str, ...]:
        """Warnings about the whole sweep. The column `warned` counts those of its fits."""
        return get_version_warnings(self.versions)

    def table(self) -> list[dict[str, Any]]:
        """Compute the coverage, width and error statistics that docs/sweeps.md defines.

        Returns:
            A dict for each cell, interval and level. Column `x_se` is the standard error of `x`.
        """
        rows = []
        for row, (truth, truth_se, _, outcomes), interval_index in self._iterate_rows():
            if interval_index is not None:
                row |= compute_interval_statistics(outcomes, truth, interval_index, row["level"])
            row |= compute_error_statistics(outcomes, truth)
            row |= {"truth": truth, "truth_se": truth_se, "num_datasets": count_datasets(outcomes)}
            rows.append(row)
        return rows

    def to_frame(self) -> pd.DataFrame:
        """Convert `table()` to pandas.

        Returns:
            A data frame with a row for each cell, interval and level.
        """
        import pandas as pd

        return pd.DataFrame(self.table())

    def datasets(self) -> pd.DataFrame:
        """List the estimate, interval, diagnostics and jaxfqe version of every dataset.

        Returns:
            A data frame with a row for each cell, interval, level and dataset.
        """
        import pandas as pd

        frames = []
        for columns, (truth, _, _, outcomes), interval_index in self._iterate_rows():
            columns |= {"dataset": np.arange(count_datasets(outcomes)), "truth": truth}
            if interval_index is not None:
                columns |= {name: outcomes[name][:, interval_index] for name in ("low", "high")}
            columns |= {name: values for name, values in outcomes.items() if values.ndim == 1}
            frames.append(pd.DataFrame(columns))
        return pd.concat(frames, ignore_index=True)

    def timings(self) -> pd.DataFrame:
        """List the run time of each cell, compilation included, and its jaxfqe versions.

        Returns:
            A data frame with a row for each cell, and the columns `seconds` and `version`.
        """
        import pandas as pd

        return pd.DataFrame(
            cell._asdict()
            | {"seconds": result.seconds, "version": ", ".join(get_versions([result]))}
            for cell, result in self.cells.items()
        )

    def _iterate_rows(self) -> Iterator[tuple[dict[str, Any], CellResult, int | None]]:
        """Yield the axis values, the cell's result and the interval index of each table row."""
        for cell, result in self.cells.items():
            if not self.intervals:
                yield cell._asdict(), result, None
            for index, (name, level) in enumerate(self.intervals):
                yield cell._asdict() | {"interval": name, "level": level}, result, index

    def _build_summary(self) -> pd.DataFrame:
        """Select the axes that vary, and the main statistics."""
        frame = self.to_frame()
        axes = frame.filter([*Cell._fields, "interval", "level"])
        varying_axes = axes.columns[axes.nunique(dropna=False) > 1]
        statistics = _SUMMARY_COLUMNS if self.intervals else ("bias", *_SUMMARY_COLUMNS)
        return frame.filter([*varying_axes, *statistics])

    def __repr__(self) -> str:
        table = self._build_summary().to_string(index=False, float_format="{:.3g}".format)
        return "\n".join([table, *(f"Warning: {message}" for message in self.warnings)])

    def _repr_html_(self) -> str:
        table = self._build_summary().to_html(
            index=False, float_format="{:.3g}".format, classes=_NO_MATHJAX_CLASSES
        )
        return table + "".join(f"<p>Warning: {html.escape(text)}</p>" for text in self.warnings)


def get_versions(results: Iterable[CellResult]) -> tuple[str, ...]:
    """Return the distinct versions of jaxfqe that computed the `results`, sorted as strings."""
    return tuple(sorted({v for result in results for v in result.outcomes["version"].tolist()}))


def get_version_warnings(versions: Sequence[str]) -> tuple[str, ...]:
    """Return a warning if a sweep has several distinct `versions`."""
    if len(versions) < 2:
        return ()
    return (
        f"This sweep mixes datasets computed by jaxfqe {' and '.join(versions)}, whose estimators "
        "may differ. See the column `version` of `timings()` or `datasets()`, or use a new "
        "`folder` to recompute every cell.",
    )

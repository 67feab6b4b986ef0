"""The arguments, output files and figure style that the papers' experiments share."""

from __future__ import annotations

import argparse
import dataclasses
from pathlib import Path
from typing import Any

import pandas as pd
from matplotlib.figure import Figure

# From Okabe and Ito's palette, which is safe for color blindness.
COLORS = ("#0072B2", "#D55E00", "#009E73", "#E69F00", "#CC79A7", "#56B4E9")


@dataclasses.dataclass(frozen=True)
class Experiment:
    """One run of a script, whose output files have the stem `name`."""

    name: str
    is_full: bool
    output_directory: Path

    @classmethod
    def from_arguments(cls, name: str, description: str | None) -> Experiment:
        parser = argparse.ArgumentParser(description=description)
        parser.add_argument("--full", action="store_true", help="the size that the docs report")
        parser.add_argument(
            "--output", type=Path, default=Path("build/papers"), metavar="DIRECTORY"
        )
        arguments = parser.parse_args()
        return cls(name, arguments.full, arguments.output)

    def select_size[T](self, quick: T, full: T) -> T:
        return full if self.is_full else quick

    def get_checkpoint_directory(self, subdirectory: str = "") -> Path:
        """Return the directory from which an interrupted sweep resumes."""
        name = f"{self.name}-{self.select_size('quick', 'full')}"
        return self.output_directory / "cells" / name / subdirectory

    def save_results(self, table: pd.DataFrame, figure: Figure) -> None:
        """Print `table`, and write it and `figure` to the output directory."""
        self.output_directory.mkdir(parents=True, exist_ok=True)
        stem = self.output_directory / (self.name + self.select_size("-quick", ""))
        table.to_csv(f"{stem}.csv", index=False)
        figure.savefig(f"{stem}.png", dpi=100)
        print(table.to_string(index=False, float_format="{:.4g}".format))
        print(f"Wrote {stem}.csv and {stem}.png")


def create_axes_grid(num_rows: int, num_columns: int, **options: Any) -> tuple[Figure, Any]:
    """Return a figure, which needs no display, and its axes [num_rows, num_columns]."""
    figure = Figure((0.6 + 3.1 * num_columns, 0.6 + 2.4 * num_rows), layout="constrained")
    axes = figure.subplots(num_rows, num_columns, squeeze=False, **options)
    for ax in axes.flat:
        ax.spines[["top", "right"]].set_visible(False)
        ax.set_prop_cycle(color=COLORS)
    return figure, axes


def add_legend(figure: Figure, num_columns: int = 3) -> None:
    """Add one legend above all axes, without duplicate labels."""
    entries = {}
    for ax in figure.axes:
        handles, labels = ax.get_legend_handles_labels()
        entries |= dict(zip(labels, handles, strict=True))
    figure.legend(
        entries.values(), entries, loc="outside upper center", ncols=num_columns, frameon=False
    )

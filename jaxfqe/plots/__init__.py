"""Matplotlib plots. Each draws on the axes `ax`, or in a new figure, and returns the axes."""

from jaxfqe.plots.cumulative import curves
from jaxfqe.plots.diagnostics import checks, influence, support
from jaxfqe.plots.grid import gridworld
from jaxfqe.plots.intervals import distribution, forest
from jaxfqe.plots.report import summary

__all__ = [
    "checks",
    "curves",
    "distribution",
    "forest",
    "gridworld",
    "influence",
    "summary",
    "support",
]

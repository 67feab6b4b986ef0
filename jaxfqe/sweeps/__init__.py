"""Simulation studies: coverage and error statistics over a grid of problems and methods."""

from jaxfqe.sweeps.grid import Problem
from jaxfqe.sweeps.result import Sweep
from jaxfqe.sweeps.running import sweep

__all__ = ["Problem", "Sweep", "sweep"]

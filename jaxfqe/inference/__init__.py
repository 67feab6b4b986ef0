"""Estimates, replicates and intervals, written once for every model."""

from jaxfqe.inference.bootstrapping import bootstrap
from jaxfqe.inference.comparison import Comparison, compare
from jaxfqe.inference.curves import compare_by_step
from jaxfqe.inference.evaluation import Fit, evaluate
from jaxfqe.inference.resampling import ByCluster, ByEpisode, ByTransition, Exponential, Subsampled
from jaxfqe.inference.result import Bootstrap
from jaxfqe.inference.subgroups import compare_subgroups

__all__ = [
    "Bootstrap",
    "ByCluster",
    "ByEpisode",
    "ByTransition",
    "Comparison",
    "Exponential",
    "Fit",
    "Subsampled",
    "bootstrap",
    "compare",
    "compare_by_step",
    "compare_subgroups",
    "evaluate",
]

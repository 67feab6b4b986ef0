"""Fitted Q-Evaluation with fast bootstrap confidence intervals."""

from jaxfqe import arrays, envs, features, plots, policies
from jaxfqe._core.devices import use_devices
from jaxfqe._core.validation import Status
from jaxfqe._version import __version__ as __version__
from jaxfqe.analysis import bounds, theory
from jaxfqe.episodes import Episodes
from jaxfqe.inference import (
    Bootstrap,
    ByCluster,
    ByEpisode,
    ByTransition,
    Comparison,
    Exponential,
    Fit,
    Subsampled,
    bootstrap,
    compare,
    compare_by_step,
    compare_subgroups,
    evaluate,
)
from jaxfqe.io import load, read, save
from jaxfqe.models import (
    Auto,
    DoublyRobust,
    ImportanceSampling,
    Linear,
    LoggedReturn,
    Neural,
    Regressor,
    Sieve,
    Streamed,
    Tabular,
    WithHistory,
)
from jaxfqe.models.tabular import Bounds
from jaxfqe.sweeps import Problem, Sweep, sweep

__all__ = [
    "Auto",
    "Bootstrap",
    "Bounds",
    "ByCluster",
    "ByEpisode",
    "ByTransition",
    "Comparison",
    "DoublyRobust",
    "Episodes",
    "Exponential",
    "Fit",
    "ImportanceSampling",
    "Linear",
    "LoggedReturn",
    "Neural",
    "Problem",
    "Regressor",
    "Sieve",
    "Status",
    "Streamed",
    "Subsampled",
    "Sweep",
    "Tabular",
    "WithHistory",
    "arrays",
    "bootstrap",
    "bounds",
    "compare",
    "compare_by_step",
    "compare_subgroups",
    "envs",
    "evaluate",
    "features",
    "load",
    "plots",
    "policies",
    "read",
    "save",
    "sweep",
    "theory",
    "use_devices",
]

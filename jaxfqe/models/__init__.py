"""Models, which estimate a policy's value from a log as a function of episode weights."""

from jaxfqe._core.executor import CostEstimate
from jaxfqe.models.auto.model import Auto
from jaxfqe.models.base import Estimator, FitResult, Model, QFunction, Selection
from jaxfqe.models.checks import ModelCheck, Residuals
from jaxfqe.models.diagnostics import Diagnostics
from jaxfqe.models.importance import DoublyRobust, ImportanceSampling
from jaxfqe.models.importance.logged_return import LoggedReturn
from jaxfqe.models.linear import Linear, Sieve, Streamed
from jaxfqe.models.neural import Neural
from jaxfqe.models.regressor import Regressor
from jaxfqe.models.tabular import Tabular
from jaxfqe.models.task import Starts, Task
from jaxfqe.models.with_history import WithHistory

__all__ = [
    "Auto",
    "CostEstimate",
    "Diagnostics",
    "DoublyRobust",
    "Estimator",
    "FitResult",
    "ImportanceSampling",
    "Linear",
    "LoggedReturn",
    "Model",
    "ModelCheck",
    "Neural",
    "QFunction",
    "Regressor",
    "Residuals",
    "Selection",
    "Sieve",
    "Starts",
    "Streamed",
    "Tabular",
    "Task",
    "WithHistory",
]
